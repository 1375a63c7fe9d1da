"""Medians and quantiles, by each of NumPy's methods."""

import math
from typing import Any

import numpy as np

from teletensor._array import (
    elementwise as ew,
    indexing,
    joining,
    reductions,
    sorting,
)
from teletensor._array.rules.broadcasting import select
from teletensor._array.rules.conversion import as_tensor
from teletensor._array.rules.ops import (
    cast,
    colocated,
    require,
)
from teletensor._array.rules.promotion import (
    check_numeric,
    for_statistics,
    inexact,
    is_scalar,
    widened,
)
from teletensor._array.rules.shapes import (
    Axes,
)
from teletensor._array.rules.sizes import (
    expanded,
    filled,
    flattened,
    moved,
    reshaped,
    scalar,
    sizes,
    static,
    with_axis,
)
from teletensor._array.slicing import along, gathered
from teletensor._core.tensor import Tensor, snapshot
from teletensor._numpy.keywords import (
    as_default,
    check_choice,
    doubles,
    has_tensor,
    is_inexact,
    merged_last,
    precise,
)
from teletensor._numpy.reducing import stored, weights_for
from teletensor._wire import dtypes
from teletensor._wire.dtypes import DType, as_dtype
from teletensor._wire.errors import (
    InvalidArgumentError,
    InvalidTypeError,
)

# Hyndman and Fan's alpha and beta, for the methods that interpolate in their way.
_PLOTTING_POSITIONS = {
    "interpolated_inverted_cdf": (0, 1),
    "hazen": (0.5, 0.5),
    "weibull": (0, 0),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}
_PICKING = ("lower", "higher", "nearest", "inverted_cdf", "closest_observation")
_METHODS = ("linear", "midpoint", "averaged_inverted_cdf", *_PICKING, *_PLOTTING_POSITIONS)


class _Sorted:
    """The slices of a tensor that a quantile reduces, each sorted, along the last axis.

    Attributes:
        size: How many elements of each count, with an axis of size 1 in place of theirs.
    """

    def __init__(self, name: str, x: Tensor, axis: Axes | None) -> None:
        check_numeric(name, x.dtype, real=True)
        self._skips_nan = name.startswith("nan")
        x, self.kept_sizes = merged_last(name, x, axis)
        length = sizes(x)[-1]
        if static([length]) == (0,):
            x = filled([*sizes(x)[:-1], length := 1], math.nan, inexact(name, x).dtype)
        self.values = sorting.sort(x)
        if isinstance(length, Tensor):  # It may be 0, and there must be something to pick.
            spare = filled([*sizes(x)[:-1], 1], math.nan if is_inexact(x) else 0, x.dtype)
            self.values = joining.concat([self.values, spare], -1)
        self.size = reshaped(scalar(length), [1] * x.ndim)
        if self._skips_nan and is_inexact(x):
            self.size = reductions.count_nonzero(~ew.isnan(x), -1, keepdims=True)

    def at(self, places: Tensor) -> Tensor:
        """Returns the elements at some places, which are moved to lie inside their slice."""
        places = ew.maximum(ew.minimum(cast(places, dtypes.int64), self.size - 1), 0)
        if self._skips_nan and is_inexact(self.values):
            return indexing.take_along_axis(self.values, places, -1)
        picked = gathered(self.values, flattened(places), self.values.ndim - 1)
        if not is_inexact(picked):
            return picked
        end = flattened(ew.maximum(self.size - 1, 0))
        last = gathered(self.values, end, self.values.ndim - 1)  # NaN sorts last.
        return select(ew.isnan(last), last, picked)

    def unless_empty(self, result: Tensor) -> Tensor:
        """Puts NaN in place of the floats that were made of no integers."""
        is_sure = is_inexact(self.values) or not is_inexact(result)
        return result if is_sure else select(self.size > 0, result, math.nan)


def _picked_place(method: str, size: Tensor, q: Tensor) -> Tensor:
    """Returns the place of the element that is the quantile, for a method that picks one."""
    if method == "inverted_cdf":
        return ew.ceil(size * q - 1)
    if method == "closest_observation":
        place = size * q - 1.5
        return ew.floor(place) + ((place != ew.floor(place)) | (ew.floor(place) % 2 == 0))
    return {"lower": ew.floor, "higher": ew.ceil, "nearest": ew.round}[method]((size - 1) * q)


def _place_and_share(method: str, size: Tensor, q: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the place of the element below the quantile, and the share of the next one in it."""
    if method in _PLOTTING_POSITIONS:
        alpha, beta = _PLOTTING_POSITIONS[method]
        place = size * q + (alpha + q * (1 - alpha - beta)) - 1
    else:
        place = size * q - 1 if method == "averaged_inverted_cdf" else (size - 1) * q
    below = ew.floor(place)
    if method == "midpoint":
        return below, cast(place != below, q.dtype) / 2
    if method == "averaged_inverted_cdf":
        return below, cast(place != below, q.dtype) / 2 + 0.5
    return below, place - below


def _interpolated(data: _Sorted, method: str, q: Tensor, dtype: DType) -> Tensor:
    place, share = _place_and_share(method, cast(data.size, q.dtype), q)
    low, high = data.at(place), data.at(place + 1)
    low, high, share = (widened(cast(x, dtype)) for x in (low, high, share))
    return cast(
        select(share < 0.5, low + (high - low) * share, high - (high - low) * (1 - share)), dtype
    )


def _weighted(name: str, x: Tensor, q: Tensor, axis: Axes | None, weights: Any) -> Tensor:
    """Returns the first elements at which the running share of the weights reaches each `q`."""
    weights = expanded(weights_for(x, doubles(weights), axis), sizes(x))
    weights = require(weights, weights >= 0, f"{name}: weights cannot be negative")
    if name.startswith("nan") and is_inexact(x):
        weights = select(ew.isnan(x), 0, weights)
    order = sorting.argsort(merged_last(name, x, axis)[0])
    running = reductions.cumsum(
        indexing.take_along_axis(merged_last(name, weights, axis)[0], order), -1
    )
    shares = with_axis(running / along(running, -1, -1), -2)
    places = reductions.count_nonzero((shares < with_axis(q, -1)) | (shares == 0), -1)
    values = sorting.sort(merged_last(name, x, axis)[0])
    picked = indexing.take_along_axis(values, ew.minimum(places, sizes(values)[-1] - 1), -1)
    if name.startswith("nan") or not is_inexact(x):
        return picked
    return select(ew.isnan(along(values, -1, -1)), math.nan, picked)


def _result_dtype(name: str, x: Tensor, q: Any, method: str) -> DType:
    """Asks NumPy, as its rule has changed between versions, and depends on the type of `q`."""
    if not x.dtype._in_numpy:
        return x.dtype
    stand_in = q if is_scalar(q) else np.zeros((1,) * precise(q).ndim, precise(q).dtype.dtype)
    try:
        return as_dtype(
            getattr(np, name)(np.zeros(1, x.dtype.dtype), stand_in, method=method).dtype
        )
    except TypeError:
        raise InvalidTypeError(f"{name}: {x.dtype} cannot be interpolated") from None


def _quantiles(
    name: str,
    a: Any,
    q: Any,
    axis: Axes | None,
    out: Any,
    method: str,
    keepdims: bool,
    weights: Any,
) -> Tensor:
    """Implements the quantiles and percentiles, with or without NaNs, as `name` says."""
    check_choice(name, "method", method, _METHODS)
    if weights is not None and method != "inverted_cdf":
        raise InvalidArgumentError(f'{name}: only method="inverted_cdf" takes weights')
    top = 100 if name.endswith("percentile") else 1
    message = f"{name}: q must be in the range [0, {top}]"
    if not has_tensor(q) and not np.all((np.asarray(q) >= 0) & (np.asarray(q) <= top)):
        raise InvalidArgumentError(message)
    with colocated(name, x := as_tensor(a)):
        levels = doubles(q)
        levels = (
            require(levels, (levels >= 0) & (levels <= top), message) if has_tensor(q) else levels
        )
        shares, data = flattened(levels) / top, _Sorted(name, x, axis)
        if weights is not None:
            result = _weighted(name, x, shares, axis, weights)
        elif method in _PICKING:
            result = data.at(_picked_place(method, cast(data.size, shares.dtype), shares))
        elif (dtype := _result_dtype(name, x, q, method))._kind != "float" and not is_inexact(
            data.values
        ):
            result = data.at(_place_and_share(method, cast(data.size, shares.dtype), shares)[0])
        else:
            result = as_default(
                _interpolated(data, method, shares, inexact(name, filled([], 0, dtype)).dtype), x
            )
        result = data.unless_empty(result)
        rest = data.kept_sizes if keepdims else sizes(result)[:-1]
        return stored(name, out, snapshot(reshaped(moved(result, -1, 0), [*sizes(levels), *rest])))


def quantile(
    a: Any,
    q: Any,
    axis: Axes | None = None,
    out: Any = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
    *,
    weights: Any = None,
) -> Tensor:
    """Returns the value below which the share `q` of the elements lie. Its axes come first."""
    return _quantiles("quantile", a, q, axis, out, method, keepdims, weights)


def percentile(
    a: Any,
    q: Any,
    axis: Axes | None = None,
    out: Any = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
    *,
    weights: Any = None,
) -> Tensor:
    """Returns `quantile` at `q / 100`."""
    return _quantiles("percentile", a, q, axis, out, method, keepdims, weights)


def nanquantile(
    a: Any,
    q: Any,
    axis: Axes | None = None,
    out: Any = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
    *,
    weights: Any = None,
) -> Tensor:
    """Returns `quantile` of the elements that are not NaN."""
    return _quantiles("nanquantile", a, q, axis, out, method, keepdims, weights)


def nanpercentile(
    a: Any,
    q: Any,
    axis: Axes | None = None,
    out: Any = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
    *,
    weights: Any = None,
) -> Tensor:
    """Returns `percentile` of the elements that are not NaN."""
    return _quantiles("nanpercentile", a, q, axis, out, method, keepdims, weights)


def _median(name: str, a: Any, axis: Axes | None, out: Any, keepdims: bool) -> Tensor:
    with colocated(name, x := as_tensor(a)):
        data = _Sorted(name, x, axis)
        (low, dtype), (high, _) = (
            for_statistics(name, data.at(n // 2)) for n in (data.size - 1, data.size)
        )
        result = cast(select(data.size % 2 == 1, low, (low + high) / 2), dtype)
        result = data.unless_empty(result)
        dims = data.kept_sizes if keepdims else sizes(result)[:-1]
        return stored(name, out, snapshot(reshaped(result, dims)))


def median(
    a: Any,
    axis: Axes | None = None,
    out: Any = None,
    overwrite_input: bool = False,
    keepdims: bool = False,
) -> Tensor:
    """Returns the middle element, or the mean of the middle two. It is NaN if any element is."""
    return _median("median", a, axis, out, keepdims)


def nanmedian(
    a: Any,
    axis: Axes | None = None,
    out: Any = None,
    overwrite_input: bool = False,
    keepdims: bool = False,
) -> Tensor:
    """Returns the median of the elements that are not NaN."""
    return _median("nanmedian", a, axis, out, keepdims)


__all__ = ["median", "nanmedian", "nanpercentile", "nanquantile", "percentile", "quantile"]
