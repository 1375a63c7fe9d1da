"""Reductions that pass over NaNs."""

import math
from collections.abc import Callable
from typing import Any

from teletensor._array import (
    elementwise as ew,
    reductions,
)
from teletensor._array.rules.broadcasting import select
from teletensor._array.rules.conversion import as_tensor
from teletensor._array.rules.ops import (
    require,
)
from teletensor._array.rules.shapes import (
    Axes,
)
from teletensor._core.tensor import Tensor
from teletensor._numpy import reducing
from teletensor._numpy.keywords import (
    is_inexact,
)
from teletensor._numpy.reducing import mask_for, stored


def _replaced(a: Any, value: float) -> Tensor:
    x = as_tensor(a)
    return select(ew.isnan(x), value, x) if is_inexact(x) else x


def _present(name: str, x: Tensor, where: Any) -> Any:
    """Returns the `where` of a reduction that also leaves out NaNs."""
    if not is_inexact(x):
        return where
    return ~ew.isnan(x) if where is True else ~ew.isnan(x) & mask_for(name, where, x)


def nansum(
    a: Any,
    axis: Axes | None = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Tensor:
    """Returns the sum, with NaN as 0."""
    return reducing.sum(
        _replaced(a, 0), axis, dtype, keepdims=keepdims, out=out, initial=initial, where=where
    )


def nanprod(
    a: Any,
    axis: Axes | None = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Tensor:
    """Returns the product, with NaN as 1."""
    return reducing.prod(
        _replaced(a, 1), axis, dtype, keepdims=keepdims, out=out, initial=initial, where=where
    )


def nancumsum(a: Any, axis: int | None = None, dtype: Any = None, out: Any = None) -> Tensor:
    """Returns the running sum, with NaN as 0."""
    return stored("nancumsum", out, reductions.cumsum(_replaced(a, 0), axis, dtype))


def nancumprod(a: Any, axis: int | None = None, dtype: Any = None, out: Any = None) -> Tensor:
    """Returns the running product, with NaN as 1."""
    return reducing.cumprod(_replaced(a, 1), axis, dtype, out)


def nanmean(
    a: Any,
    axis: Axes | None = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> Tensor:
    """Returns the mean of the elements that are not NaN."""
    x = as_tensor(a)
    return reducing.mean(
        x, axis, dtype, keepdims=keepdims, out=out, where=_present("nanmean", x, where)
    )


def _spread(
    function: Callable[..., Tensor], a: Any, axis: Axes | None, out: Any, where: Any, **options: Any
) -> Tensor:
    x, name = as_tensor(a), f"nan{function.__name__}"
    where = _present(name, x, where)
    result = function(x, axis, where=where, **options)
    if is_inexact(x) and (lost := options["ddof"] or options["correction"]):
        number = reductions.count_nonzero(where, axis, keepdims=options["keepdims"])
        result = select(number > lost, result, math.nan)  # It would be infinite.
    return stored(name, out, result)


def nanvar(
    a: Any,
    axis: Axes | None = None,
    dtype: Any = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
    mean: Any = None,
    correction: float = 0,
) -> Tensor:
    """Returns the variance of the elements that are not NaN."""
    return _spread(
        reducing.var,
        a,
        axis,
        out,
        where,
        dtype=dtype,
        ddof=ddof,
        keepdims=keepdims,
        mean=mean,
        correction=correction,
    )


def nanstd(
    a: Any,
    axis: Axes | None = None,
    dtype: Any = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
    mean: Any = None,
    correction: float = 0,
) -> Tensor:
    """Returns the standard deviation of the elements that are not NaN."""
    return _spread(
        reducing.std,
        a,
        axis,
        out,
        where,
        dtype=dtype,
        ddof=ddof,
        keepdims=keepdims,
        mean=mean,
        correction=correction,
    )


def _extreme(
    function: Callable[..., Tensor],
    worst: float,
    a: Any,
    axis: Axes | None,
    keepdims: bool,
    initial: Any,
    where: Any,
) -> Tensor:
    x = as_tensor(a)
    result = function(_replaced(x, worst), axis, keepdims=keepdims, initial=initial, where=where)
    if not is_inexact(x) or initial is not None:
        return result
    return select(reductions.all(ew.isnan(x), axis, keepdims=keepdims), math.nan, result)


def nanmax(
    a: Any,
    axis: Axes | None = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Tensor:
    """Returns the largest element that is not NaN, or NaN if there is none."""
    return stored(
        "nanmax", out, _extreme(reducing.max, -math.inf, a, axis, keepdims, initial, where)
    )


def nanmin(
    a: Any,
    axis: Axes | None = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Tensor:
    """Returns the smallest element that is not NaN, or NaN if there is none."""
    return stored(
        "nanmin", out, _extreme(reducing.min, math.inf, a, axis, keepdims, initial, where)
    )


def _position(
    function: Callable[..., Tensor],
    worst: float,
    a: Any,
    axis: int | None,
    out: Any,
    keepdims: bool,
) -> Tensor:
    x, name = as_tensor(a), f"nan{function.__name__}"
    result = function(_replaced(x, worst), axis, keepdims=keepdims)
    if is_inexact(x):
        result = require(result, ~reductions.all(ew.isnan(x), axis), f"{name}: a slice is all NaN")
    return stored(name, out, result)


def nanargmax(
    a: Any, axis: int | None = None, out: Any = None, *, keepdims: bool = False
) -> Tensor:
    """Returns the index of the first largest element that is not NaN."""
    return _position(reductions.argmax, -math.inf, a, axis, out, keepdims)


def nanargmin(
    a: Any, axis: int | None = None, out: Any = None, *, keepdims: bool = False
) -> Tensor:
    """Returns the index of the first smallest element that is not NaN."""
    return _position(reductions.argmin, math.inf, a, axis, out, keepdims)


__all__ = [
    "nanargmax",
    "nanargmin",
    "nancumprod",
    "nancumsum",
    "nanmax",
    "nanmean",
    "nanmin",
    "nanprod",
    "nanstd",
    "nansum",
    "nanvar",
]
