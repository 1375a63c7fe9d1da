"""Orders and sets: partitions, sorts by several keys, `unique`, and operations on sets."""

import math
from typing import Any

from teletensor._array import (
    creation,
    elementwise as ew,
    indexing,
    joining,
    rearranging,
    reductions,
    sorting,
)
from teletensor._array.rules.conversion import as_tensor
from teletensor._array.rules.ops import (
    cast,
    composite,
)
from teletensor._array.rules.promotion import (
    promote,
)
from teletensor._array.rules.shapes import (
    integers,
)
from teletensor._array.rules.sizes import (
    flattened,
    iota,
    moved,
    reshaped,
    scalar,
    sizes,
)
from teletensor._array.slicing import along, gathered, head
from teletensor._core.tensor import Tensor
from teletensor._numpy.keywords import (
    SORT_KINDS,
    as_default,
    check_choice,
    extended,
    is_complex,
    is_inexact,
    on_host,
    with_one_axis,
)
from teletensor._wire import dtypes
from teletensor._wire.errors import (
    InvalidArgumentError,
    InvalidTypeError,
)

sort = extended(sorting.sort, kind=SORT_KINDS, order=[None])
argsort = extended(sorting.argsort, kind=SORT_KINDS, order=[None])
isin = extended(sorting.isin, assume_unique=(False, True), kind=(None, "sort", "table"))


def _checked_kth(
    name: str, a: Any, kth: Any, axis: int | None, kind: str, order: Any
) -> tuple[Tensor, int]:
    x, axis = with_one_axis(name, a, axis)
    check_choice(name, "kind", kind, ["introselect"])
    check_choice(name, "order", order, [None])
    for each in integers(name, "kth", on_host(kth)):
        if x.size and not -x.shape[axis] <= each < x.shape[axis]:
            raise InvalidArgumentError(f"{name}: kth {each} is out of range for {x.shape[axis]}")
    return x, axis


def partition(
    a: Any, kth: Any, axis: int | None = -1, kind: str = "introselect", order: None = None
) -> Tensor:
    """Returns a copy with the `kth` elements in their sorted places, as here all others are."""
    return sorting.sort(*_checked_kth("partition", a, kth, axis, kind, order))


def argpartition(
    a: Any, kth: Any, axis: int | None = -1, kind: str = "introselect", order: None = None
) -> Tensor:
    """Returns the indices that give `partition`."""
    return sorting.argsort(*_checked_kth("argpartition", a, kth, axis, kind, order))


@composite
def lexsort(keys: Any, axis: int = -1) -> Tensor:
    """Returns the indices that sort by the last of `keys`, with ties broken by the earlier ones."""
    if not (columns := [as_tensor(each) for each in keys]):
        raise InvalidTypeError("lexsort: needs at least one key")
    if len({each.shape for each in columns}) > 1:
        raise InvalidArgumentError("lexsort: the keys must have one shape")
    if columns[0].ndim == 0:
        return scalar(0)
    order = sorting.argsort(columns[0], axis)
    for key in columns[1:]:
        moves = sorting.argsort(indexing.take_along_axis(key, order, axis), axis)
        order = indexing.take_along_axis(order, moves, axis)
    return order


@composite
def sort_complex(a: Any) -> Tensor:
    """Sorts along the last axis, and returns complex numbers."""
    x = sorting.sort(a)
    if is_complex(x):
        return x
    is_short = x.dtype._kind in ("int", "uint") and x.dtype.itemsize <= 2
    return as_default(cast(x, dtypes.complex64 if is_short else dtypes.complex128), x)


def _starts_of_runs(rows: Tensor, equal_nan: bool) -> Tensor:
    """Returns which of some sorted elements, or rows, differ from the one before."""
    earlier, later = along(rows, 0, None, -1), along(rows, 0, 1)
    differs = earlier != later
    if equal_nan and is_inexact(rows):
        differs &= ~(ew.isnan(earlier) & ew.isnan(later))
    differs = reductions.any(differs, 1) if rows.ndim > 1 else differs
    return head(joining.concat([[True], differs]), sizes(rows)[0])


@composite
def unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    """Returns the distinct elements, or slices along `axis`, in order.

    If asked, it also returns where each first occurs, the indices that give `ar` back, and counts.
    """
    given = as_tensor(ar)
    x, axis = with_one_axis("unique", given, None if given.ndim == 1 and axis in (0, -1) else axis)
    x = moved(x, axis, 0)
    if x.ndim > 1:
        rows = reshaped(x, [len(x), math.prod(x.shape[1:])])
        order = lexsort(rearranging.unstack(rows, axis=1)[::-1]) if rows.shape[1] else iota(len(x))
        is_first = _starts_of_runs(gathered(rows, order, 0), False)
        in_order = gathered(x, order, 0)
    else:
        needs_order = return_index or return_inverse
        order = sorting.argsort(x) if needs_order else scalar(0)
        in_order = gathered(x, order, 0) if needs_order else sorting.sort(x)
        is_first = _starts_of_runs(in_order, equal_nan)
    (starts,) = sorting.nonzero(is_first)
    results = [moved(gathered(in_order, starts, 0), 0, axis)]
    if return_index:
        results.append(gathered(order, starts, 0))
    if return_inverse:
        inverse = creation.zeros_like(order)
        inverse[order] = reductions.cumsum(is_first) - 1
        results.append(reshaped(inverse, sizes(given)) if x.ndim == 1 else inverse)
    if return_counts:
        results.append(reductions.diff(starts, append=reshaped(scalar(sizes(x)[0]), [1])))
    return tuple(results) if len(results) > 1 else results[0]


def _distinct(ar: Any, assume_unique: bool) -> Tensor:
    values: Tensor = flattened(as_tensor(ar)) if assume_unique else unique(ar)
    return values


@composite
def union1d(ar1: Any, ar2: Any) -> Tensor:
    """Returns the distinct elements that are in either, in order."""
    return _distinct(joining.concat([ar1, ar2], None), False)


@composite
def intersect1d(
    ar1: Any, ar2: Any, assume_unique: bool = False, return_indices: bool = False
) -> Any:
    """Returns the distinct elements that are in both, in order, and if asked, their indices."""
    (first, in_first), (second, in_second) = (unique(each, True) for each in (ar1, ar2))
    is_shared = sorting.isin(first, second)
    values = cast(first[is_shared], promote("intersect1d", first.dtype, second.dtype))
    if not return_indices:
        return values
    return values, in_first[is_shared], in_second[sorting.isin(second, first)]


@composite
def setdiff1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Tensor:
    """Returns the distinct elements of `ar1` that are not in `ar2`."""
    values = _distinct(ar1, assume_unique)
    return values[sorting.isin(values, ar2, invert=True)]


@composite
def setxor1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Tensor:
    """Returns the distinct elements that are in only one of the two, in order."""
    sides = setdiff1d(ar1, ar2, assume_unique), setdiff1d(ar2, ar1, assume_unique)
    return sorting.sort(joining.concat(sides))


__all__ = [
    "argpartition",
    "argsort",
    "intersect1d",
    "isin",
    "lexsort",
    "partition",
    "setdiff1d",
    "setxor1d",
    "sort",
    "sort_complex",
    "union1d",
    "unique",
]
