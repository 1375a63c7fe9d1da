"""Nests of tensors and variables, as a worker keeps them: a description, and the tensors."""

from typing import Any

from teletensor._array.rules.conversion import asarray
from teletensor._array.variable import Variable, variable_of
from teletensor._core.dispatch import VariableHandle
from teletensor._core.handle import Handle, VariableInfo
from teletensor._core.nest_json import decode_nest, encode_nest
from teletensor._core.scope import scoped
from teletensor._core.tensor import Tensor, wrap
from teletensor._remote.cluster.requests import pick
from teletensor._remote.tensors.devices import RemoteDevice
from teletensor._wire import dtypes
from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError


def pack_nest(what: str, nest: Any, home: RemoteDevice) -> tuple[Any, list[Handle]]:
    """A nest's description, and a handle on `home` for each of its tensors.

    Tensors on other workers are copied there. A variable has to be there already.
    """
    handles: list[Handle] = []
    leaves: list[Any] = []

    def leaf(value: Any) -> int | str | None:
        if value is None or isinstance(value, str):
            return value
        if isinstance(value, Tensor) and value.device._divides_work:
            if isinstance(value, Variable):
                raise InvalidArgumentError(f"{what}: a variable on a mesh cannot be shared")
            value.device._before_leaving(value._handle, what)
        if isinstance(value, Variable):
            if not _is_beside(value, home) or type(value._stand_in) is not VariableHandle:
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
        return {"nest": encode_nest(what, nest, leaf), "leaves": leaves}, handles


def _is_beside(value: Any, home: RemoteDevice) -> bool:
    """Whether `value` is a tensor on the worker of `home`."""
    device = value.device if isinstance(value, Tensor) else None
    return isinstance(device, RemoteDevice) and device._worker is home._worker


def unpack_nest(description: Any, bundle: Handle, home: RemoteDevice) -> Any:
    """The nest that `pack_nest` described, with its tensors taken from a worker's bundle."""
    devices = home._context.devices_of(home._worker)

    def leaf(number: int | str | None) -> Tensor | str | None:
        if not isinstance(number, int):
            return number
        code, dims, trainable, index = description["leaves"][number]
        dtype, shape = dtypes.from_code(code), None if dims is None else tuple(dims)
        # A worker with a state folder may have come back with fewer devices.
        device = devices[index if index < len(devices) else 0]
        if trainable is None:
            return wrap(pick(device, bundle, number, dtype, shape))
        resource = pick(device, bundle, number, dtypes.resource, ())
        return variable_of(resource, VariableInfo(dtype, shape, trainable, shared=True))

    return decode_nest(description["nest"], leaf)
