"""Tensors that are zero but for a few rows, as the gradient of an embedding is.

Such a tensor is made in full only when something reads it. A variable can be updated with its rows
alone, and gets the same bits as from the whole.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar

from teletensor._array.joining import concat
from teletensor._array.rules.ops import known_shape, op, ops, require
from teletensor._array.rules.sizes import scalar, with_axis
from teletensor._array.slicing import along
from teletensor._array.sorting import searchsorted, sort
from teletensor._array.updates import stop_copying_on_read
from teletensor._core.device import Device
from teletensor._core.dispatch import EAGER, current_handler, handled_by
from teletensor._core.handle import Handle
from teletensor._core.tensor import Tensor, snapshot
from teletensor._wire.dtypes import DType

_T = TypeVar("_T")


def deferred(make: Callable[[], _T], device: Device) -> Callable[[], _T]:
    """Returns a function that calls `make` once, under the handlers that there are now."""
    handler = current_handler().as_it_is_now() or EAGER

    @cache
    def call() -> _T:
        with handled_by(handler, device):
            return make()

    return call


class Piece(NamedTuple):
    """Rows, and their int64 numbers. Rows with the same number add up."""

    numbers: Tensor
    values: Tensor


def merged(pieces: Sequence[Piece]) -> Piece:
    """Adds up the rows of each number, in the first of its places. The others get zeros.

    No size depends on the values, so nothing waits and XLA can compile it.
    """
    numbers = sort(concat([each.numbers for each in pieces]))
    totals = []
    for own, values in pieces:
        shape = (*numbers.shape, *values.shape[1:])
        places = searchsorted(numbers, own)
        totals.append(op("UnsortedSegmentSum", values, places, scalar(shape[0]), shape=shape))
    return Piece(numbers, sum(totals[1:], start=totals[0]))


class Rows(NamedTuple):
    """The two forms of such a value, each made when it is asked for."""

    whole: Callable[[], Tensor]
    piece: Callable[[], Piece]  # As `merged` gives it.
    shape: tuple[int, ...]
    dtype: DType
    device: Device


class RowTensor(Tensor):
    """An ordinary tensor to the program, which remembers its `Rows` until it is written to."""

    __slots__ = ("_rows", "_written")

    def __init__(self, rows: Rows) -> None:
        self._rows: Rows | None = rows

    @property
    def _handle(self) -> Handle:
        return self._written if self._rows is None else self._rows.whole()._handle

    @_handle.setter
    def _handle(self, value: Handle) -> None:
        self._written, self._rows = value, None

    @property
    def dtype(self) -> DType:
        return self._rows.dtype if self._rows else super().dtype

    @property
    def device(self) -> Device:
        return self._rows.device if self._rows else super().device

    @property
    def shape(self) -> tuple[int, ...]:
        return self._rows.shape if self._rows else super().shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __mul__(self, other: Any) -> Tensor:
        rows = self._rows
        if isinstance(other, Tensor):
            is_factor = type(other) is not RowTensor and known_shape(other) == ()
            is_factor = is_factor and other.dtype is self.dtype
        else:
            is_factor = type(other) in (int, float)
        if rows is None or not is_factor:
            return super().__mul__(other)
        factor = snapshot(other) if isinstance(other, Tensor) else other

        def piece() -> Piece:
            numbers, values = rows.piece()
            return Piece(numbers, values * factor)

        whole = deferred(lambda: rows.whole() * factor, rows.device)
        return RowTensor(rows._replace(whole=whole, piece=deferred(piece, rows.device)))

    __rmul__ = __mul__


def rows_for(resource: Handle, value: Any) -> Rows | None:
    """Returns the rows of `value`, if it has them and they can update this variable in place."""
    rows = value._rows if type(value) is RowTensor else None
    about = resource.variable
    # Once a shared variable has been scattered to, each read of it is a copy.
    if rows is None or about.shared or resource.device is not rows.device:
        return None
    return rows if (rows.dtype, rows.shape) == (about.dtype, about.shape) else None


def update_rows(kernel: str, resource: Tensor, rows: Rows) -> None:
    """Queues `ResourceScatterNdAdd` or `ResourceScatterNdSub`, which changes all or nothing."""
    numbers, values = rows.piece()
    is_inside = (along(numbers, 0, 0, 1) >= 0) & (along(numbers, 0, -1) < rows.shape[0])
    numbers = require(numbers, is_inside, f"an index is out of range for {rows.shape[0]} rows")
    ops(kernel, resource, with_axis(numbers, 1), values, shapes=[], use_locking=True)
    stop_copying_on_read(resource)
