"""Iterates over a tensor. A vector's elements are fetched a block at a time, if any is fetched."""

import weakref
from collections.abc import Iterator
from typing import Any

from teletensor._array.slicing import along, sliced
from teletensor._array.updates import own_copy
from teletensor._core.device import Device
from teletensor._core.dispatch import EAGER, current_handler, handled_by
from teletensor._core.handle import Handle, Symbol
from teletensor._core.scope import current_scope
from teletensor._core.tensor import Tensor, snapshot
from teletensor._wire.codec import Array
from teletensor._wire.dtypes import DType

_FIRST_BLOCK, _LARGEST_BLOCK = 1024, 1 << 17  # In elements.


class _Block:
    """A copy of a stretch of a vector, so that its elements hold up no write to the vector."""

    def __init__(self, x: Tensor, start: int, size: int) -> None:
        self.start, self.stop = start, start + size
        self.tensor = own_copy(along(snapshot(x), 0, start, self.stop))
        self.values: Array | None = None


class Element(Tensor, can_be_scalar=True):
    """What iterating over a vector gives. It is cut from its block only when an op needs it."""

    __slots__ = ("_block", "_cut", "_index")

    _block: _Block | None  # None once it has been written to.
    _cut: Handle | None
    _index: int

    @property
    def _handle(self) -> Handle:
        if self._cut is None:
            assert self._block is not None
            with handled_by(EAGER, self.device):  # As things were when it was yielded.
                self._cut = sliced(self._block.tensor, (self._index,))._handle
        return self._cut

    @_handle.setter
    def _handle(self, value: Handle) -> None:
        self._cut, self._block = value, None

    @property
    def dtype(self) -> DType:
        return self._block.tensor.dtype if self._block else super().dtype

    @property
    def device(self) -> Device:
        return self._block.tensor.device if self._block else super().device

    def numpy(self, *, timeout: float | None = None) -> Array:
        if (block := self._block) is None:
            return super().numpy(timeout=timeout)
        if block.values is None:
            block.values = block.tensor.numpy(timeout=timeout)
        return block.values[self._index, ...].copy()

    def _scalar(self, target: str) -> Any:
        return self.numpy().item() if self._block else super()._scalar(target)


def _is_usual(x: Tensor) -> bool:
    """Returns whether `x` is a plain vector on a worker, and ops now run there and at once."""
    handle, device = x._handle, x.device
    is_plain = x.ndim == 1 and not (handle.is_variable or isinstance(handle, Symbol))
    is_eager = current_handler() is EAGER and current_scope().device is None
    return is_plain and is_eager and (device._has_array_ops or device._divides_work)


def iterate(x: Tensor, length: int) -> Iterator[Tensor]:
    """Yields `x[0]`, `x[1]` and so on, each with the value that it has at that moment."""
    block, source, size = None, None, _FIRST_BLOCK
    for index in range(length):
        if not _is_usual(x):
            yield x[index]
            continue
        is_unchanged = source is not None and source() is x._handle
        if block is None or index >= block.stop or not is_unchanged:
            size = min(4 * size, _LARGEST_BLOCK) if is_unchanged else _FIRST_BLOCK
            block, source = _Block(x, index, size), weakref.ref(x._handle)
        element = object.__new__(Element)
        element._block, element._cut, element._index = block, None, index - block.start
        yield element
