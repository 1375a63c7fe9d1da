"""Counts in bins: `bincount`, and histograms with NumPy's rules and in several dimensions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from teletensor._array import (
    elementwise as ew,
    histograms,
    joining,
    rearranging,
    reductions,
    sorting,
)
from teletensor._array.rules.broadcasting import select
from teletensor._array.rules.conversion import as_tensor
from teletensor._array.rules.ops import (
    cast,
    colocated,
    composite,
    known_shape,
    require,
)
from teletensor._array.rules.promotion import (
    check_numeric,
)
from teletensor._array.rules.shapes import (
    count,
)
from teletensor._array.rules.sizes import (
    flattened,
    reshaped,
    scalar,
    sizes,
)
from teletensor._array.slicing import along
from teletensor._core.tensor import Tensor
from teletensor._numpy.keywords import (
    along_axis,
    as_default,
    check_choice,
    doubles,
    is_inexact,
    precise,
    unsupported,
)
from teletensor._numpy.quantiles import percentile
from teletensor._wire import dtypes
from teletensor._wire.errors import (
    InvalidArgumentError,
    InvalidTypeError,
)


def _range_of(x: Tensor) -> float:
    return float(reductions.max(x) - reductions.min(x))


def _sturges(x: Tensor) -> float:
    return _range_of(x) / (math.log2(x.size) + 1)


def _freedman_diaconis(x: Tensor) -> float:
    high, low = percentile(x, [75, 25]).tolist()
    return float(2 * (high - low) * x.size ** (-1 / 3))


def _doane(x: Tensor) -> float:
    if x.size <= 2 or (spread := float(reductions.std(x))) <= 0:
        return 0
    skew = float(reductions.mean(((x - reductions.mean(x)) / spread) ** 3))
    error = math.sqrt(6 * (x.size - 2) / ((x.size + 1) * (x.size + 3)))
    return _range_of(x) / (1 + math.log2(x.size) + math.log2(1 + abs(skew) / error))


# Each gives the width of a bin for some doubles. That decides a shape, so they wait.
_WIDTHS: dict[str, Callable[[Tensor], float]] = {
    "sqrt": lambda x: _range_of(x) / math.sqrt(x.size),
    "sturges": _sturges,
    "rice": lambda x: _range_of(x) / (2 * x.size ** (1 / 3)),
    "scott": lambda x: (24 * math.sqrt(math.pi) / x.size) ** (1 / 3) * float(reductions.std(x)),
    "fd": _freedman_diaconis,
    "doane": _doane,
    "auto": lambda x: min(max(_freedman_diaconis(x), _WIDTHS["sqrt"](x) / 2), _sturges(x)),
}


def _number_of_bins(x: Tensor, rule: str, limits: Any, weights: Any) -> int:
    check_choice("histogram", "bins", rule, (*_WIDTHS, "stone"))
    if rule == "stone":
        raise unsupported("histogram", 'bins="stone"')
    if weights is not None:
        raise InvalidTypeError("histogram: a rule for the number of bins cannot take weights")
    low, high = histograms.histogram(x, 1, limits)[1].tolist()
    values = doubles(flattened(x))
    values = values if limits is None else values[(values >= low) & (values <= high)]
    if not (width := _WIDTHS[rule](values) if values.size else 0):
        return 1
    return math.ceil(float(high - low) / (width if is_inexact(x) else max(width, 1)))


def histogram(
    a: Any, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Any = None
) -> tuple[Tensor, Tensor]:
    """Counts the elements of `a` that lie in each bin, and returns the counts and the bins' edges.

    `bins` is the edges, or a number of equal bins across `range`, which by default is that of the
    data, or a rule for that number such as "auto". A bin includes its left edge, and the last
    includes both. With `weights`, an element adds its weight in place of 1. With `density`, the
    result is scaled to have an area of 1.
    """
    if isinstance(bins, str):
        bins = _number_of_bins(a := as_tensor(a), bins, range, weights)
    return histograms.histogram(a, bins, range, density, weights)


def histogram_bin_edges(a: Any, bins: Any = 10, range: Any = None, weights: Any = None) -> Tensor:
    """Returns the edges that `histogram` gives."""
    return histogram(a, bins, range, None, weights)[1]


def _totals(places: Tensor, length: Any, weights: Any) -> Tensor:
    """Counts the elements at each place, or sums their weights in `float64`."""
    if weights is not None and (weights := doubles(weights)).shape != places.shape:
        raise InvalidArgumentError(f"weights of shape {weights.shape} do not fit {places.shape}")
    return histograms.bin_totals(places, length, weights)


@composite
def bincount(x: Any, /, weights: Any = None, minlength: int = 0) -> Tensor:
    """Counts how often each integer from 0 up occurs in a vector, or sums its weights."""
    x, least = as_tensor(x), count("bincount", "minlength", minlength)
    if is_inexact(x) and x.size:
        raise InvalidTypeError(f"bincount: needs integers, not {x.dtype}")
    if x.ndim != 1:
        raise InvalidArgumentError(f"bincount: needs a vector, not shape {x.shape}")
    x = cast(x, dtypes.int64)
    x = require(x, x >= 0, "bincount: the integers cannot be negative")
    length = ew.maximum(reductions.max(joining.concat([x, [-1]])) + 1, least)
    totals = _totals(x, length, weights)
    return cast(totals, dtypes.int64) if known_shape(x) == (0,) else as_default(totals, weights)


@composite
def digitize(x: Any, bins: Any, right: bool = False) -> Tensor:
    """Returns the number of the bin that each element is in. The edges may rise or fall."""
    x, edges, side = precise(x), precise(bins), "left" if right else "right"
    check_numeric("digitize", x.dtype, real=True)
    earlier, later = along(edges, 0, None, -1), along(edges, 0, 1)
    is_rising = reductions.all((earlier <= later) | ew.isnan(later))
    edges = require(edges, is_rising | (earlier >= later), "digitize: bins must rise or fall")
    places = sorting.searchsorted(select(is_rising, edges, rearranging.flip(edges)), x, side)
    return select(is_rising, places, sizes(edges)[0] - places)


def _is_list(bins: Any) -> bool:
    return isinstance(bins, Sequence) or getattr(bins, "ndim", 0) > 0


def histogramdd(
    sample: Any, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Any = None
) -> tuple[Tensor, list[Tensor]]:
    """Counts points in a grid of bins. A tensor has a row for each, and a list has columns."""
    if isinstance(sample, Tensor | np.ndarray) and sample.ndim == 2:
        columns = list(rearranging.unstack(as_tensor(sample), axis=1))
    else:
        stacked = precise(sample)
        columns = list(rearranging.unstack(stacked)) if stacked.ndim == 2 else [stacked]
    each_bins = list(bins) if _is_list(bins) else [bins] * len(columns)
    limits = [None] * len(columns) if range is None else list(range)
    if not len(each_bins) == len(limits) == len(columns):
        raise InvalidArgumentError(
            f"histogramdd: needs bins and a range for each of {len(columns)} axes"
        )
    with colocated("histogramdd", *columns):
        edges = [
            histogram_bin_edges(x if ends is None else doubles(x), its, ends)
            for x, its, ends in zip(columns, each_bins, limits, strict=True)
        ]
        dims, places, is_inside = [len(each) - 1 for each in edges], scalar(0), as_tensor(True)
        for column, its, size in zip(columns, edges, dims, strict=True):
            places = places * size + sorting.searchsorted(its[:-1], column, "right") - 1
            is_inside = is_inside & (column >= its[0]) & (column <= its[-1])
        totals = doubles(
            reshaped(_totals(select(is_inside, places, -1), math.prod(dims), weights), dims)
        )
        if density:
            totals = totals / reductions.sum(totals)
            for axis, its in enumerate(edges):
                totals = totals / along_axis(reductions.diff(its), axis, len(dims))
        return as_default(totals, *columns), edges


def histogram2d(
    x: Any,
    y: Any,
    bins: Any = 10,
    range: Any = None,
    density: bool | None = None,
    weights: Any = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Counts the points `(x, y)` in a grid of bins, and returns the counts and both axes' edges."""
    if _is_list(bins) and len(bins) not in (1, 2):
        bins = [bins, bins]
    totals, (down, across) = histogramdd([x, y], bins, range, density, weights)
    return totals, down, across


__all__ = ["bincount", "digitize", "histogram", "histogram2d", "histogram_bin_edges", "histogramdd"]
