"""Nests of tensors and variables, as a worker keeps them: a description, and the tensors."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from teletensor._array.rules.conversion import asarray
from teletensor._array.variable import Variable, variable_of
from teletensor._core.handle import Handle, VariableInfo
from teletensor._core.scope import scoped
from teletensor._core.tensor import Tensor, wrap
from teletensor._remote.cluster.requests import pick
from teletensor._remote.tensors.devices import RemoteDevice
from teletensor._wire import dtypes
from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError


def wrap_up(what: str, nest: Any, home: RemoteDevice) -> tuple[Any, list[Handle]]:
    """Tensors on other workers are copied to `home`. A variable has to be there."""
    handles: list[Handle] = []
    leaves: list[Any] = []

    def leaf(value: Any) -> int:
        if isinstance(value, Variable):
            if not _is_beside(value, home) or type(value) is not Variable:
                raise InvalidArgumentError(
                    f"{what}: a variable on {value.device} cannot be kept on {home.address_space}"
                )
            handle, trainable = value._resource._handle, value.trainable
            handle.variable = handle.variable._replace(shared=True)
        else:
            value = value if _is_beside(value, home) else asarray(value, device=home)
            if value.dtype._kind == "opaque":
                raise InvalidTypeError(f"{what}: a {value.dtype} tensor cannot be shared")
            handle, trainable = value._handle, None
        handles.append(handle)
        leaves.append([value.dtype._code, value._handle.shape, trainable, value.device._index])
        return len(leaves) - 1

    with scoped(handler=None, device=None):
        return {"nest": _describe(what, nest, leaf), "leaves": leaves}, handles


# Not closures: one that calls itself is a cycle, and would keep the tensors alive.
def _describe(what: str, part: Any, leaf: Callable[[Any], int]) -> Any:
    if dataclasses.is_dataclass(part) and not isinstance(part, type):
        part = {field.name: getattr(part, field.name) for field in dataclasses.fields(part)}
    if isinstance(part, Mapping):
        if not all(isinstance(key, str | int) for key in part):
            raise InvalidTypeError(f"{what}: a dict's keys must be strings or ints")
        return {"dict": [[key, _describe(what, item, leaf)] for key, item in part.items()]}
    if isinstance(part, list | tuple):
        kind = "list" if isinstance(part, list) else "tuple"
        return {kind: [_describe(what, item, leaf) for item in part]}
    return part if part is None or isinstance(part, str) else leaf(part)


def _build(part: Any, leaf: Callable[[int], Tensor]) -> Any:
    match part:
        case {"dict": items}:
            return {key: _build(item, leaf) for key, item in items}
        case {"list": items}:
            return [_build(item, leaf) for item in items]
        case {"tuple": items}:
            return tuple(_build(item, leaf) for item in items)
    return leaf(part) if isinstance(part, int) else part


def _is_beside(value: Any, home: RemoteDevice) -> bool:
    device = value.device if isinstance(value, Tensor) else None
    return isinstance(device, RemoteDevice) and device._worker is home._worker


def unwrap(description: Any, bundle: Handle, home: RemoteDevice) -> Any:
    devices = home._context._members.of(home._worker)

    def leaf(number: int) -> Tensor:
        code, dims, trainable, index = description["leaves"][number]
        dtype, shape = dtypes.from_code(code), None if dims is None else tuple(dims)
        if trainable is None:
            return wrap(pick(devices[index], bundle, number, dtype, shape))
        resource = pick(devices[index], bundle, number, dtypes.resource, ())
        return variable_of(resource, VariableInfo(dtype, shape, trainable, shared=True))

    return _build(description["nest"], leaf)
