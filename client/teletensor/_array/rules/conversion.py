"""Converts the program's data to tensors, and tensors to another dtype or device."""

from collections.abc import Iterator
from typing import Any

from teletensor._array.rules.layouts import keeping_order
from teletensor._array.rules.ops import cast, context_of, known_shape, op
from teletensor._array.rules.promotion import operands
from teletensor._core.convert import leaf_types, to_array
from teletensor._core.device import Device
from teletensor._core.nest import leaves
from teletensor._core.placement import destination, resolve
from teletensor._core.scope import current_scope, default_context, scoped
from teletensor._core.tensor import Tensor, as_array, move, unwrapped, wrap
from teletensor._wire.dtypes import DType, as_dtype
from teletensor._wire.errors import CopyNeededError, InvalidArgumentError, InvalidTypeError


def target_device(device: Device | str | None) -> Device:
    """Returns the device for a new tensor: the one given, else the scope's, else the default."""
    if device is not None:
        return resolve(device)._as_target()
    device = current_scope().device
    return default_context().default_device if device is None else resolve(device)


def compute_device(device: Device) -> Device:
    """Returns `device` if it runs ops. For the host, which does not, it returns the default one."""
    return device if device._runs_ops else device._context.default_device


def asarray(
    data: Any,
    dtype: Any = None,
    device: Device | str | None = None,
    *,
    copy: bool | None = None,
) -> Tensor:
    """Makes a tensor with a snapshot of `data`: a scalar, nested lists, a NumPy array or a tensor.

    Python floats become the context's `default_float` and ints become `int64`; NumPy arrays keep
    their dtype. Data over 1 MiB is sent before this returns, and anything smaller afterwards.
    """
    wanted = None if dtype is None else as_dtype(dtype)
    data = unwrapped(data)
    if isinstance(data, list | tuple) and any(issubclass(t, Tensor) for t in leaf_types(data)):
        data = _stack(data, wanted, device)
    elif not isinstance(data, Tensor):
        if copy is False:
            raise CopyNeededError("asarray: data cannot reach a device without a copy")
        target = target_device(device)
        array, wanted = to_array(data, wanted, target._context.default_float)
        made = wrap(target._put(current_scope().executor, array, wanted))
        return as_array(keeping_order(made, array))
    result = converted("asarray", data, wanted, device)
    if copy is False and result is not data:
        raise CopyNeededError("asarray: another dtype or device needs a copy")
    return result.__copy__() if copy and result is data else result


def as_tensor(x: Any) -> Tensor:
    """Returns `x` if it is a tensor, and otherwise uploads it with `asarray`."""
    return x if isinstance(x, Tensor) else asarray(x)


def converted(name: str, x: Tensor, dtype: DType | None, device: Device | str | None) -> Tensor:
    """Returns `x` with this dtype and on this device. It is `x` itself if nothing changes."""
    given, target = x, x.device if device is None else destination(device, x.device._context)
    if dtype is not None and dtype is not x.dtype:
        if {"string", "opaque"} & {dtype._kind, x.dtype._kind}:
            raise InvalidTypeError(f"{name}: cannot convert {x.dtype} to {dtype}")
        x = cast(x, dtype)
        if device is None:
            return keeping_order(x, given)
    is_there = target is x.device or target._holds(x._handle)
    result = x if is_there else wrap(move(x._handle, target))
    return result if result is given else keeping_order(result, given)


def _stack(data: Any, dtype: DType | None, device: Device | str | None) -> Tensor:
    """Joins nested lists that have tensors in them into one tensor, on the worker."""
    items = leaves(data)
    tensors, common = operands("asarray", *items)
    anchor = next(item for item in items if isinstance(item, Tensor))
    wanted = device or current_scope().device or anchor.device
    target = resolve(wanted, context_of(anchor))
    with scoped(device=target if target._runs_ops else None):
        return _pack(data, (cast(each, dtype or common) for each in tensors))


def _pack(part: Any, tensors: Iterator[Tensor]) -> Tensor:
    """Stacks `tensors`, which stand for the leaves of `part`, as the lists of `part` are nested."""
    if not isinstance(part, list | tuple):
        return next(tensors)
    rows = [_pack(each, tensors) for each in part]
    shapes = {known_shape(row) for row in rows}
    exact = {shape for shape in shapes if shape is not None and None not in shape}
    if len(exact) > 1 or not rows:
        raise InvalidArgumentError(f"asarray: the data is ragged: it has shapes {sorted(exact)}")
    shape = next(iter(exact or shapes))
    return op("Pack", rows, shape=None if shape is None else (len(rows), *shape))
