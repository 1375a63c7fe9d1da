"""Shares memory with other libraries, through the buffer protocol and DLPack."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from teletensor._array.rules.conversion import asarray, target_device
from teletensor._array.rules.shapes import read_shape
from teletensor._core import dlpack
from teletensor._core.device import Device
from teletensor._core.handle import Handle
from teletensor._core.scope import default_context
from teletensor._core.tensor import Tensor, wrap
from teletensor._wire import codec
from teletensor._wire.codec import Array
from teletensor._wire.dtypes import as_dtype
from teletensor._wire.errors import CopyNeededError, InvalidArgumentError, InvalidTypeError

DLPACK_CPU = dlpack.CPU


class _BorrowedBuffer:
    """Holds the program's buffer, and calls its deleter when the last array over it has gone.

    It is the base of every such array, so it dies with the last of them.
    """

    def __init__(self, memory: Array, deleter: Callable[[], object] | None) -> None:
        self.__array_interface__ = memory.__array_interface__
        weakref.finalize(self, _release, [memory], deleter)


def _release(held: list[Array], deleter: Callable[[], object] | None) -> None:
    held.clear()  # First, so that the deleter can close or resize the buffer.
    if deleter is not None:
        deleter()


def from_buffer(
    buffer: Any, dtype: Any, shape: int | Sequence[int], deleter: Callable[[], object] | None = None
) -> Tensor:
    """Makes a tensor on `ctx.host_device` over existing memory, which is not copied.

    Do not change the memory while the tensor lives: a worker copies it only once. `deleter` is
    called once, with no arguments, after the last use. It is not called if this raises.
    """
    element, dims = as_dtype(dtype), read_shape("from_buffer", shape)
    if element._kind in ("string", "opaque"):
        raise InvalidTypeError(f"from_buffer: {element} elements do not lie in one buffer")
    if isinstance(dtype, str | np.dtype) and element._in_numpy and not np.dtype(dtype).isnative:
        raise CopyNeededError("from_buffer: the byte order is not native; use asarray to copy it")
    if deleter is not None and not callable(deleter):
        raise InvalidTypeError(f"from_buffer: the deleter must be callable, not {deleter!r:.60}")
    host = default_context().host_device
    if dlpack.has_added_dtype(buffer):
        buffer = buffer.view(f"u{buffer.itemsize}")
    try:
        with memoryview(buffer) as view:
            size, contiguous = view.nbytes, view.c_contiguous
    except (TypeError, ValueError) as error:
        raise InvalidTypeError(f"from_buffer: {error}") from None
    if not contiguous:
        raise CopyNeededError("from_buffer: the buffer is not contiguous; use asarray to copy it")
    if size != (needed := codec.least_size(element, dims)):
        raise InvalidArgumentError(
            f"from_buffer: {element} of shape {dims} takes {needed} bytes, not {size}"
        )
    borrowed = _BorrowedBuffer(np.frombuffer(buffer, np.uint8), deleter)
    return wrap(Handle(host, element, np.asarray(borrowed).view(element.dtype).reshape(dims)))


def from_dlpack(
    x: Any, /, *, device: Device | str | None = None, copy: bool | None = None
) -> Tensor:
    """Makes a tensor with the values of another library's array.

    Only `device=ctx.host_device` can share its memory, so any other refuses `copy=False`.
    """
    if isinstance(x, Tensor):
        return asarray(x, device=device, copy=copy)
    if not hasattr(x, "__dlpack__"):
        raise InvalidTypeError(f"from_dlpack: {type(x).__name__} has no __dlpack__; use asarray")
    target = target_device(device)
    if copy is False and target._runs_ops:
        raise CopyNeededError(
            f"from_dlpack: data cannot reach {target} without a copy; "
            "only device=ctx.host_device shares memory"
        )
    array = dlpack.import_array(x, may_copy=copy is not False)
    if copy or target._runs_ops:
        return asarray(array, device=target)
    return wrap(Handle(target, as_dtype(array.dtype), array))


def to_dlpack(
    x: Tensor,
    /,
    *,
    stream: Any = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    """Exports `x` as a DLPack capsule in CPU memory, for `Tensor.__dlpack__`.

    A remote tensor is fetched, so it refuses `copy=False`.
    """
    if dl_device is not None and tuple(dl_device) != DLPACK_CPU:
        raise CopyNeededError(f"__dlpack__: can export only to the CPU, not to device {dl_device}")
    if not dlpack.can_export(x.dtype):
        raise CopyNeededError(f"__dlpack__: cannot export {x.dtype}; use astype first")
    # Tensors are immutable, and only DLPack 1.0 can mark memory as read-only.
    shareable = not x.device._runs_ops and max_version is not None and max_version >= (1, 0)
    if shareable and not copy and x._handle.value is not None:
        array = x._handle.value.view()
        array.flags.writeable = False
    elif copy is False:
        raise CopyNeededError(
            f"__dlpack__: the tensor on {x.device} cannot be exported without a copy"
        )
    else:
        array = x.numpy()
    return dlpack.export_array(array, x.dtype, stream=stream, max_version=max_version)


__all__ = ["from_buffer", "from_dlpack"]
