"""Iterates over a tensor. Its elements or rows are fetched a block at a time, if any is fetched."""

import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any

from teletensor._array.slicing import along, sliced
from teletensor._array.updates import own_copy
from teletensor._array.views import View
from teletensor._core.device import Device
from teletensor._core.dispatch import EAGER, current_handler, handled_by
from teletensor._core.handle import Handle, Symbol
from teletensor._core.scope import current_scope
from teletensor._core.tensor import Tensor, snapshot
from teletensor._wire.codec import Array
from teletensor._wire.dtypes import DType

_FIRST_BLOCK, _LARGEST_BLOCK = 1024, 1 << 17  # In elements.
_MOST_ROW_BYTES = 1 << 20


class _Block:
    """A copy of a stretch of a vector, so that its elements hold up no write to the vector."""

    def __init__(self, x: Tensor, start: int, size: int) -> None:
        self.start, self.stop = start, start + size
        self.tensor = own_copy(along(snapshot(x), 0, start, self.stop))
        self._ahead = getattr(x, "_ahead", None)
        self._values: Array | None = None

    def values(self, timeout: float | None) -> Array:
        if self._values is None:
            row = self._ahead() if self._ahead else None  # The vector may be one of a matrix's.
            self._values = self.tensor.numpy(timeout=timeout) if row is None else row[self.start :]
        return self._values


class _Rows:
    """Some rows of a tensor, which are fetched together if it has not been written to since."""

    def __init__(self, x: Tensor, start: int, count: int) -> None:
        self.start, self.stop = start, start + count
        self._x, self._source = x, weakref.ref(x._handle)
        self._values: Array | None = None

    def is_current(self) -> bool:
        return self._source() is self._x._handle

    def row(self, index: int) -> Array | None:
        if not self.is_current():
            return None
        if self._values is None:
            with handled_by(EAGER, self._x.device):
                self._values = along(snapshot(self._x), 0, self.start, self.stop).numpy()
        row: Array = self._values[index - self.start]
        return row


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
        return block.values(timeout)[self._index, ...].copy()

    def _scalar(self, target: str) -> Any:
        return self.numpy().item() if self._block else super()._scalar(target)


def _is_usual(x: Tensor) -> bool:
    """Returns whether `x` is a plain tensor on a worker, and ops now run there and at once."""
    handle, device = x._handle, x.device
    is_plain = not (handle.is_variable or isinstance(handle, Symbol))
    is_eager = current_handler() is EAGER and current_scope().device is None
    is_on_workers = device._divides_work or (device._runs_ops and not device._is_custom)
    return is_plain and is_eager and is_on_workers


def iterate(x: Tensor, length: int) -> Iterator[Tensor]:
    """Yields `x[0]`, `x[1]` and so on, each with the value that it has at that moment."""
    return _elements(x, length) if x.ndim == 1 else _rows(x, length)


def _rows(x: Tensor, length: int) -> Iterator[Tensor]:
    rows, width = None, x._handle.known_bytes // max(length, 1)
    most = _MOST_ROW_BYTES // width if width else 0
    for index in range(length):
        row = x[index]
        if most > 1 and isinstance(row, View) and _is_usual(x):
            if rows is None or index >= rows.stop or not rows.is_current():
                # A loop that writes as it goes would fetch each block for one row.
                count = min(4 * (rows.stop - rows.start), most) if rows and rows.is_current() else 2
                rows = _Rows(x, index, count)
            row._ahead = partial(rows.row, index)
        yield row


def _elements(x: Tensor, length: int) -> Iterator[Tensor]:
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
