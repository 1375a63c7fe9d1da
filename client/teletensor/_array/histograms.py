"""Histograms, with the same edges and counts as NumPy's."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from teletensor._array import elementwise, reductions
from teletensor._array.rules.broadcasting import select
from teletensor._array.rules.conversion import as_tensor, asarray
from teletensor._array.rules.ops import cast, composite, ints, known_shape, op, require
from teletensor._array.rules.promotion import check_numeric, is_scalar, widened
from teletensor._array.rules.shapes import incompatible, integer, within_limit
from teletensor._array.rules.sizes import Size, flattened, iota, scalar, sizes, static
from teletensor._array.slicing import along, gathered
from teletensor._array.sorting import searchsorted
from teletensor._array.worker_ops import worker_op
from teletensor._core.convert import leaf_types, to_array
from teletensor._core.tensor import Tensor
from teletensor._wire import dtypes
from teletensor._wire.dtypes import DType, as_dtype
from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError

_BAD_RANGE = "histogram: the range must be finite, and go from low to high"
_TOO_NARROW = "histogram: the range is too narrow for so many bins"
_WIDEST = {"float": dtypes.float64, "complex": dtypes.complex128}


def _numpy_float(*operands: Any) -> DType:
    """Returns the float that NumPy computes these dtypes and scalars in."""
    return as_dtype(np.result_type(*operands, 0.0))


def _edges_between_numbers(low: Any, high: Any, bins: int, dtype: DType) -> Tensor:
    """Makes the edges of equal bins for data of `dtype`, in a range that the client knows."""
    if not (np.isfinite([float(low), float(high)]).all() and low <= high):
        raise InvalidArgumentError(f"{_BAD_RANGE}, not from {low} to {high}")
    try:
        return asarray(np.histogram_bin_edges(np.empty(0, dtype.dtype), bins, (low, high)))
    except ValueError:
        raise InvalidArgumentError(_TOO_NARROW) from None


def _edges_between_tensors(low: Tensor, high: Tensor, bins: int, dtype: DType) -> Tensor:
    """Makes the edges of equal bins in `dtype`, in a range that is on the worker.

    Each step rounds as it does in `np.linspace`, so the bits agree.
    """
    is_sound = elementwise.isfinite(low) & elementwise.isfinite(high) & (low <= high)
    low = require(low, is_sound, _BAD_RANGE)
    margin = cast(low == high, low.dtype) * 0.5
    low, high = low - margin, high + margin
    steps = iota(bins + 1)
    edges = cast(steps, low.dtype) * ((high - low) / bins) + low
    edges = cast(select(steps == bins, high, edges), dtype)
    return require(edges, along(edges, 0, None, -1) < along(edges, 0, 1), _TOO_NARROW)


def _extremes(values: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the least and the greatest value as floats, or 0 and 1 if there are none."""
    dtype, (size,) = _numpy_float(values.dtype.dtype), sizes(values)
    low, high = (cast(op(name, values, ints([0]), shape=()), dtype) for name in ("Min", "Max"))
    if isinstance(size, Tensor):
        return select(size == 0, 0, low), select(size == 0, 1, high)
    return low, high


def _equal_edges(values: Tensor, bins: int, limits: Any) -> Tensor:
    """Makes the edges of equal bins across `limits`, or else across the range of `values`."""
    if bins < 1:
        raise InvalidArgumentError(f"histogram: needs at least one bin, not {bins}")
    within_limit("histogram", "the number of edges", bins + 1, 32)
    if limits is None and known_shape(values) == (0,):
        limits = (0, 1)
    if limits is None:
        low, high = _extremes(values)
        return _edges_between_tensors(low, high, bins, low.dtype)
    ends = list(limits) if np.iterable(limits) else []
    if len(ends) != 2 or not all(map(_is_real_number, ends)):
        raise InvalidTypeError(f"histogram: range must be two real numbers, not {limits!r:.60}")
    if all(map(is_scalar, ends)):
        return _edges_between_numbers(ends[0], ends[1], bins, values.dtype)
    ends = [each if is_scalar(each) else _in_binnable_dtype(as_tensor(each)) for each in ends]
    kinds = [each if is_scalar(each) else each.dtype.dtype for each in ends]
    low, high = (asarray(each, _numpy_float(*kinds)) for each in ends)
    return _edges_between_tensors(low, high, bins, _numpy_float(values.dtype.dtype, *kinds))


def _is_real_number(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.ndim == 0 and value.dtype._kind in ("bool", "int", "uint", "float")
    if isinstance(value, np.generic | np.ndarray):
        return value.ndim == 0 and value.dtype.kind in "biuf"
    return isinstance(value, int | float)


def _given_edges(bins: Any) -> Tensor:
    """Converts the edges that the program gave to a tensor, and checks them."""
    # A list's floats must not be rounded to the default float, which would move the edges.
    has_tensors = any(issubclass(each, Tensor) for each in leaf_types(bins))
    edges = as_tensor(bins if has_tensors else to_array(bins, None, dtypes.float64)[0])
    check_numeric("histogram", edges.dtype, real=True)
    if edges.ndim != 1 or known_shape(edges) == (0,):
        raise InvalidArgumentError(
            f"histogram: bins must be a count or a vector of edges, not shape {known_shape(edges)}"
        )
    is_falling = along(edges, 0, None, -1) > along(edges, 0, 1)
    return require(edges, ~is_falling, "histogram: the edges in bins must not decrease")


def bin_totals(places: Tensor, bins: Size, weights: Tensor | None) -> Tensor:
    """Returns the count or the weight of each bin. `places` has each value's bin, or else -1."""
    if weights is None:
        terms = op("OnesLike", places, shape=known_shape(places))
    else:
        terms = cast(weights, _WIDEST.get(weights.dtype._kind, dtypes.int64))
    totals = op("UnsortedSegmentSum", terms, places, scalar(bins), shape=static([bins]))
    return totals if weights is None else cast(totals, weights.dtype)


def _count_in_equal_bins(values: Tensor, edges: Tensor, weights: Tensor | None) -> Tensor:
    """Returns the total of each bin: an int64 count, or a sum in the dtype of `weights`.

    All three are vectors. The edges are evenly spaced floats, and values are cast to their dtype.
    """
    bins, dtype = len(edges) - 1, dtypes.int64 if weights is None else weights.dtype
    if dtype._in_numpy and dtype is not dtypes.bfloat16:
        inputs = [values, edges] if weights is None else [values, edges, weights]
        if (totals := worker_op("Histogram", *inputs, shape=(bins,), dtype=dtype)) is not None:
            return totals
    values = cast(values, edges.dtype)
    first, last = (cast(edges[end], dtypes.float64) for end in (0, -1))
    share = (cast(values, dtypes.float64) - first) / (last - first)
    guess = cast(share * bins, dtypes.int32).clip(0, bins - 1)
    # Rounding can put the guess one bin off, so the edges have the last word.
    is_below = values < gathered(edges, guess, 0)
    is_above = (values >= gathered(along(edges, 0, 1), guess, 0)) & (guess < bins - 1)
    places = cast(guess - is_below + is_above, dtypes.int64)
    return bin_totals(
        select((values >= edges[0]) & (values <= edges[-1]), places, -1), bins, weights
    )


def _count_in_any_bins(values: Tensor, edges: Tensor, weights: Tensor | None) -> Tensor:
    """Returns the total of each bin, for edges with any spacing."""
    bins = sizes(edges)[0] - 1
    places = searchsorted(along(edges, 0, None, -1), values, "right") - 1
    return bin_totals(select(values <= edges[-1], places, -1), bins, weights)


def _in_binnable_dtype(x: Tensor) -> Tensor:
    """Returns `x` in a dtype that NumPy can make bins for."""
    check_numeric("histogram", x.dtype, real=True)
    if x.dtype is dtypes.bool:
        return cast(x, dtypes.uint8)
    return x if x.dtype._in_numpy and x.dtype is not dtypes.bfloat16 else widened(x)


@composite
def histogram(
    a: Any, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Any = None
) -> tuple[Tensor, Tensor]:
    """Counts the elements of `a` that lie in each bin, and returns the counts and the bins' edges.

    `bins` is the edges, or a number of equal bins across `range`, which by default is that of the
    data. A bin includes its left edge, and the last includes both. With `weights`, an element adds
    its weight in place of 1. With `density`, the result is scaled to have an area of 1.
    """
    a = _in_binnable_dtype(as_tensor(a))
    if weights is not None:
        weights = as_tensor(weights)
        check_numeric("histogram", weights.dtype)
        if incompatible(known_shape(weights), known_shape(a)):
            raise InvalidArgumentError(
                f"histogram: weights of shape {known_shape(weights)} do not fit {known_shape(a)}"
            )
        weights = flattened(weights)
    values = flattened(a)
    if isinstance(bins, Sequence) or getattr(bins, "ndim", 0) > 0:
        edges = _given_edges(bins)
        totals = _count_in_any_bins(values, edges, weights)
    else:
        edges = _equal_edges(values, integer("histogram", "bins", bins), range)
        totals = _count_in_equal_bins(values, edges, weights)
    if density:
        widths = cast(reductions.diff(edges), dtypes.float64)
        totals = totals / widths / reductions.sum(totals)
    return totals, edges
