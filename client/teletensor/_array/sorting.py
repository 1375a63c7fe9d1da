"""Sorting, searching and sets. NaN sorts last, as in NumPy."""

import math
from typing import Any, NamedTuple

from teletensor._array import elementwise, reductions
from teletensor._array.indexing import take
from teletensor._array.joining import concat
from teletensor._array.masks import true_positions
from teletensor._array.rules.broadcasting import select
from teletensor._array.rules.comparing import comparable, lack_common_integer
from teletensor._array.rules.composed import bits, imaginary_part, real_part
from teletensor._array.rules.conversion import as_tensor
from teletensor._array.rules.ops import (
    axis_operand,
    cast,
    composite,
    constant,
    known_shape,
    op,
    ops,
)
from teletensor._array.rules.promotion import check_numeric
from teletensor._array.rules.shapes import read_axis
from teletensor._array.rules.sizes import (
    element_count,
    filled,
    flattened,
    moved,
    reshaped,
    reshaped_like,
    scalar,
    sizes,
    vector,
    with_axis,
)
from teletensor._array.slicing import along, gathered, head
from teletensor._array.worker_ops import worker_op, worker_ops
from teletensor._core.tensor import Tensor
from teletensor._wire import dtypes
from teletensor._wire.errors import InvalidArgumentError


class UniqueAllResult(NamedTuple):
    """The result of `unique_all`."""

    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCountsResult(NamedTuple):
    """The result of `unique_counts`."""

    values: Tensor
    counts: Tensor


class UniqueInverseResult(NamedTuple):
    """The result of `unique_inverse`."""

    values: Tensor
    inverse_indices: Tensor


def sort_keys(x: Tensor) -> Tensor:
    """Returns integers that sort as the real `x` does, since TensorFlow's kernels misplace NaN."""
    if x.dtype._kind != "float":
        return cast(x, dtypes.int8) if x.dtype is dtypes.bool else x
    raw = bits(x)
    largest = (1 << (8 * x.dtype.itemsize - 1)) - 1
    return select(elementwise.isnan(x), largest, select(raw < 0, -(raw & largest), raw))


def _gather_in_rows(rows: Tensor, order: Tensor) -> Tensor:
    return op("GatherV2", rows, order, axis_operand(1), shape=known_shape(rows), batch_dims=1)


def _row_order(rows: Tensor, descending: bool) -> Tensor:
    """Returns the indices that sort each row of a matrix. Equal elements keep their order."""
    if rows.dtype._kind == "complex":
        first = _row_order(imaginary_part(rows), descending)
        return _gather_in_rows(
            first, _row_order(_gather_in_rows(real_part(rows), first), descending)
        )
    keys = sort_keys(rows) if descending else ~sort_keys(rows)
    shapes = [known_shape(rows)] * 2
    _, order = ops("TopKV2", keys, scalar(sizes(rows)[1]), shapes=shapes, index_type=dtypes.int64)
    return order


def _worker_can_sort(x: Tensor) -> bool:
    """Returns whether the worker's own sorting ops, which run in NumPy, take the dtype of `x`."""
    return x.dtype._kind in ("bool", "int", "uint", "float") and x.dtype is not dtypes.bfloat16


def _sort(name: str, x: Tensor, axis: int | None, descending: bool) -> Tensor:
    """Implements "sort" or "argsort", as `name` says."""
    x = flattened(as_tensor(x)) if axis is None else as_tensor(x)
    check_numeric(name, x.dtype)
    axis = read_axis(name, axis or 0, x.ndim)
    if _worker_can_sort(x):
        kernel, dtype = ("ArgSort", dtypes.int64) if name == "argsort" else ("Sort", x.dtype)
        numbers = (axis, int(bool(descending)))
        made = worker_op(kernel, x, shape=known_shape(x), dtype=dtype, numbers=numbers)
        if made is not None:
            return made
    x = moved(x, axis, -1)
    dims = sizes(x)
    rows = reshaped(x, [math.prod(dims[:-1]), dims[-1]])
    order = _row_order(rows, descending)
    return moved(
        reshaped(order if name == "argsort" else _gather_in_rows(rows, order), dims), -1, axis
    )


@composite
def argsort(
    x: Tensor, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True
) -> Tensor:
    """Returns the indices that sort `x` along `axis`. Equal elements always keep their order."""
    return _sort("argsort", x, axis, descending)


@composite
def sort(
    x: Tensor, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True
) -> Tensor:
    """Returns a copy of `x`, sorted along `axis`."""
    return _sort("sort", x, axis, descending)


@composite
def searchsorted(
    x1: Tensor, x2: Any, /, side: str = "left", sorter: Tensor | None = None
) -> Tensor:
    """Returns where each of `x2` would go in the sorted vector `x1`, or in `x1[sorter]`."""
    if side not in ("left", "right"):
        raise InvalidArgumentError(f'searchsorted: side must be "left" or "right", not {side!r}')
    (table, values), dtype = comparable("searchsorted", x1, x2)
    check_numeric("searchsorted", dtype, real=True)
    if table.ndim != 1:
        raise InvalidArgumentError(f"searchsorted: x1 must be a vector, not {known_shape(table)}")
    table = table if sorter is None else take(table, sorter)
    if lack_common_integer(table, values):
        # A value that the table's dtype cannot hold goes before all of it, or after.
        beyond = 0 if values.dtype._kind == "int" else scalar(sizes(table)[0])
        wide = dtypes.uint64 if values.dtype._kind == "int" else dtypes.int64
        places = searchsorted(cast(table, wide), cast(values, wide), side)
        return select(cast(values, dtypes.int64) < 0, beyond, places)
    rows = [with_axis(sort_keys(cast(each, dtype)), 0) for each in (table, flattened(values))]
    kernel = "LowerBound" if side == "left" else "UpperBound"
    return reshaped_like(op(kernel, *rows, shape=None, out_type=dtypes.int64), values)


@composite
def nonzero(x: Tensor, /) -> tuple[Tensor, ...]:
    """Returns the indices of the elements that are not zero, as a vector for each axis."""
    x = as_tensor(x)
    check_numeric("nonzero", x.dtype)
    if x.ndim == 0:
        raise InvalidArgumentError("nonzero: needs at least one axis")
    return tuple(true_positions(cast(x, dtypes.bool)))


@composite
def isin(x1: Any, x2: Any, /, *, invert: bool = False) -> Tensor:
    """Returns whether each element of `x1` is among those of `x2`."""
    (values, table), dtype = comparable("isin", x1, x2)
    table = flattened(table)
    if dtype._kind in ("complex", "string"):
        found = reductions.any(with_axis(values, -1) == table, axis=-1)
    else:
        table = sort(table)
        found = searchsorted(table, values, "left") < searchsorted(table, values, "right")
        found &= values == values  # NaN is among nothing.
    return ~found if invert else found


class _Groups:
    """The runs of equal elements in a sorted copy of `x`."""

    def __init__(self, x: Tensor) -> None:
        self._x = x = as_tensor(x)
        self._size = element_count(x)
        self._order = argsort(x, axis=None)
        ordered = gathered(flattened(x), self._order, 0)
        changes = along(ordered, 0, 1) != along(ordered, 0, None, -1)
        self._is_first = head(concat([constant([True], dtypes.bool), changes]), self._size)
        (self._starts,) = true_positions(self._is_first)
        self.values = gathered(ordered, self._starts, 0)

    def first_indices(self) -> Tensor:
        return gathered(self._order, self._starts, 0)

    def inverse(self) -> Tensor:
        numbers = reductions.cumulative_sum(self._is_first) - 1
        empty = filled([self._size], 0, dtypes.int64)
        flat = op("TensorScatterUpdate", empty, with_axis(self._order, 1), numbers, shape=None)
        return reshaped_like(flat, self._x)

    def counts(self) -> Tensor:
        return reductions.diff(self._starts, append=vector([self._size]))


def _unique_counts_in_one_op(x: Tensor) -> UniqueCountsResult | None:
    """Runs `unique_counts` as the worker's own op, or returns None if that cannot be used."""
    x = as_tensor(x)
    if not _worker_can_sort(x):
        return None
    made = worker_ops("UniqueCounts", x, [(None,), (None,)], (x.dtype, dtypes.int64))
    return None if made is None else UniqueCountsResult(*made)


@composite
def unique_values(x: Tensor, /) -> Tensor:
    """Returns the distinct elements, sorted. Each NaN is distinct."""
    return (_unique_counts_in_one_op(x) or _Groups(x)).values


@composite
def unique_counts(x: Tensor, /) -> UniqueCountsResult:
    """Returns `unique_values`, and how often each occurs."""
    if counted := _unique_counts_in_one_op(x):
        return counted
    groups = _Groups(x)
    return UniqueCountsResult(groups.values, groups.counts())


@composite
def unique_inverse(x: Tensor, /) -> UniqueInverseResult:
    """Returns `unique_values`, and the indices into them that give `x` back."""
    groups = _Groups(x)
    return UniqueInverseResult(groups.values, groups.inverse())


@composite
def unique_all(x: Tensor, /) -> UniqueAllResult:
    """Returns `unique_values`, where each first occurs, the inverse indices and the counts."""
    groups = _Groups(x)
    return UniqueAllResult(groups.values, groups.first_indices(), groups.inverse(), groups.counts())


__all__ = [
    "nonzero",
    "searchsorted",
    "unique_all",
    "unique_counts",
    "unique_inverse",
    "unique_values",
]
