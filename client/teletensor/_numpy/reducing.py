"""Reductions with NumPy's `out`, `where` and `initial`, and those that the standard lacks."""

import builtins
from collections.abc import Callable
from typing import Any

import numpy as np

from teletensor._array import (
    corners,
    creation,
    elementwise as ew,
    reductions,
)
from teletensor._array.destinations import into
from teletensor._array.rules.broadcasting import select
from teletensor._array.rules.conversion import as_tensor
from teletensor._array.rules.ops import (
    cast,
    colocated,
    composite,
    context_of,
    known_shape,
    require,
)
from teletensor._array.rules.promotion import (
    for_statistics,
    inexact,
    promote,
    real_of,
    widened,
)
from teletensor._array.rules.shapes import (
    Axes,
    check_broadcasts_to,
    read_axes,
)
from teletensor._array.rules.sizes import (
    expanded,
    reshaped,
    sizes,
    transposed,
)
from teletensor._core.tensor import Tensor
from teletensor._numpy.keywords import (
    extended,
    is_complex,
    precise,
    with_one_axis,
)
from teletensor._wire import dtypes
from teletensor._wire.dtypes import as_dtype
from teletensor._wire.errors import (
    InvalidArgumentError,
    InvalidTypeError,
)


def stored(name: str, out: Any, result: Tensor) -> Tensor:
    """Writes a reduction's result to `out`, which may have any dtype, as in NumPy."""
    if out is None:
        return result
    (target,) = out if isinstance(out, tuple) else (out,)
    if isinstance(target, Tensor | np.ndarray):
        if known_shape(result) != target.shape and result.shape != target.shape:
            raise InvalidArgumentError(f"{name}: out has shape {target.shape}, not {result.shape}")
        result = cast(result, as_dtype(target.dtype))
    return into(name, target, result)


def mask_for(name: str, where: Any, x: Tensor) -> Tensor:
    """Returns the argument `where` as booleans, with the shape of `x`."""
    mask = as_tensor(where)
    if mask.dtype is not dtypes.bool:
        raise InvalidTypeError(f"{name}: where must be boolean, not {mask.dtype}")
    check_broadcasts_to(name, known_shape(mask), known_shape(x))
    return expanded(mask, sizes(x))


def _kept(name: str, x: Any, where: Any, otherwise: Any) -> Any:
    """Puts `otherwise` in place of the elements that `where` leaves out."""
    if where is True:
        return x
    with colocated(name, x := as_tensor(x)):
        return select(mask_for(name, where, x), x, cast(precise(otherwise), x.dtype))


def _from_initial(
    combine: Callable[[Tensor, Tensor], Tensor], result: Tensor, initial: Any
) -> Tensor:
    return result if initial is None else combine(result, cast(precise(initial), result.dtype))


def sum(
    x: Any,
    /,
    axis: Axes | None = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    out: Any = None,
    initial: Any = None,
    where: Any = True,
) -> Tensor:
    """Returns the sum along `axis`, or of all elements. Narrow integers sum in 64 bits."""
    x = _kept("sum", x, where, 0)
    if dtype is None:
        total = reductions.sum(x, axis, keepdims=keepdims)
    else:
        total = reductions.sum(x, axis, dtype, keepdims=keepdims)
    return stored("sum", out, _from_initial(ew.add, total, initial))


def prod(
    x: Any,
    /,
    axis: Axes | None = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    out: Any = None,
    initial: Any = None,
    where: Any = True,
) -> Tensor:
    """Returns the product along `axis`, or of all elements. Narrow integers multiply in 64 bits."""
    total = reductions.prod(_kept("prod", x, where, 1), axis, dtype, keepdims=keepdims)
    return stored("prod", out, _from_initial(ew.multiply, total, initial))


def _extreme(
    name: str, x: Any, axis: Axes | None, keepdims: bool, initial: Any, where: Any
) -> Tensor:
    reduce, combine = (
        (reductions.max, ew.maximum) if name == "max" else (reductions.min, ew.minimum)
    )
    if initial is None:
        if where is not True:
            raise InvalidArgumentError(f"{name}: where= needs initial=, as no element may be left")
        return reduce(x, axis, keepdims=keepdims)
    x = as_tensor(_kept(name, x, where, initial))
    if builtins.any(x.shape[each] == 0 for each in read_axes(name, axis, x.ndim)):
        return creation.full_like(reductions.any(x, axis, keepdims=keepdims), initial, x.dtype)
    return _from_initial(combine, reduce(x, axis, keepdims=keepdims), initial)


def max(
    x: Any,
    /,
    axis: Axes | None = None,
    *,
    keepdims: bool = False,
    out: Any = None,
    initial: Any = None,
    where: Any = True,
) -> Tensor:
    """Returns the largest element along `axis`, or of all. It is NaN if any is."""
    return stored("max", out, _extreme("max", x, axis, keepdims, initial, where))


def min(
    x: Any,
    /,
    axis: Axes | None = None,
    *,
    keepdims: bool = False,
    out: Any = None,
    initial: Any = None,
    where: Any = True,
) -> Tensor:
    """Returns the smallest element along `axis`, or of all. It is NaN if any is."""
    return stored("min", out, _extreme("min", x, axis, keepdims, initial, where))


def all(
    x: Any,
    /,
    axis: Axes | None = None,
    *,
    keepdims: bool = False,
    out: Any = None,
    where: Any = True,
) -> Tensor:
    """Returns whether every element is true, along `axis` or overall."""
    return stored("all", out, reductions.all(_kept("all", x, where, 1), axis, keepdims=keepdims))


def any(
    x: Any,
    /,
    axis: Axes | None = None,
    *,
    keepdims: bool = False,
    out: Any = None,
    where: Any = True,
) -> Tensor:
    """Returns whether some element is true, along `axis` or overall."""
    return stored("any", out, reductions.any(_kept("any", x, where, 0), axis, keepdims=keepdims))


def _mean_where(
    x: Tensor, mask: Tensor, axis: Axes | None, keepdims: bool, lost: Any = 0
) -> Tensor:
    """Divides the sum of the floats that `mask` keeps by their count, less `lost`."""
    total = reductions.sum(select(mask, x, 0), axis, keepdims=keepdims)
    number = cast(reductions.count_nonzero(mask, axis, keepdims=keepdims), real_of(x.dtype))
    return total / (ew.maximum(number - lost, 0) if lost else number)


def mean(
    x: Any,
    /,
    axis: Axes | None = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    out: Any = None,
    where: Any = True,
) -> Tensor:
    """Returns the mean along `axis`, or of all elements. The mean of integers is a float."""
    if where is True and dtype is None:
        return stored("mean", out, reductions.mean(x, axis, keepdims=keepdims))
    if where is True:
        result = reductions.mean(x, axis, dtype, keepdims=keepdims)
        is_numpys = context_of(result).has_numpy_dtypes
        return stored("mean", out, cast(result, as_dtype(dtype)) if is_numpys else result)
    with colocated("mean", x := as_tensor(x)):
        x, wanted = for_statistics("mean", x if dtype is None else cast(x, as_dtype(dtype)))
        result = _mean_where(x, mask_for("mean", where, x), axis, keepdims)
        return stored("mean", out, cast(result, wanted if dtype is None else as_dtype(dtype)))


def _spread(
    name: str,
    x: Any,
    axis: Axes | None,
    correction: float,
    keepdims: bool,
    ddof: float,
    dtype: Any,
    where: Any,
    middle: Any,
) -> Tensor:
    """Implements "var" or "std", as `name` says."""
    x = as_tensor(x)
    if dtype is not None and as_dtype(dtype)._kind == "float" and not is_complex(x):
        x = cast(x, as_dtype(dtype))
    if where is True and middle is None:
        plain = reductions.var if name == "var" else reductions.std
        result = plain(x, axis, correction=correction, keepdims=keepdims, ddof=ddof)
        return result if dtype is None else cast(result, as_dtype(dtype))
    if correction and ddof:
        raise InvalidArgumentError(f"{name}: correction and ddof are one argument; give either")
    with colocated(name, x):
        x, wanted = for_statistics(name, x)
        mask = mask_for(name, where, x)
        middle = (
            _mean_where(x, mask, axis, True) if middle is None else cast(as_tensor(middle), x.dtype)
        )
        x = select(mask, x - middle, 0)  # Before the square, or a NaN would reach the gradient.
        result = _mean_where(
            ew.square(abs(x) if is_complex(x) else x), mask, axis, keepdims, correction or ddof
        )
        result = corners.root(result) if name == "std" else result
        return cast(result, real_of(wanted) if dtype is None else as_dtype(dtype))


def var(
    x: Any,
    /,
    axis: Axes | None = None,
    *,
    correction: float = 0.0,
    keepdims: bool = False,
    ddof: float = 0,
    dtype: Any = None,
    out: Any = None,
    where: Any = True,
    mean: Any = None,
) -> Tensor:
    """Returns the variance, divided by the count less `correction` (which NumPy calls `ddof`)."""
    return stored(
        "var", out, _spread("var", x, axis, correction, keepdims, ddof, dtype, where, mean)
    )


def std(
    x: Any,
    /,
    axis: Axes | None = None,
    *,
    correction: float = 0.0,
    keepdims: bool = False,
    ddof: float = 0,
    dtype: Any = None,
    out: Any = None,
    where: Any = True,
    mean: Any = None,
) -> Tensor:
    """Returns the standard deviation, which is the square root of `var`."""
    return stored(
        "std", out, _spread("std", x, axis, correction, keepdims, ddof, dtype, where, mean)
    )


def ptp(a: Any, axis: Axes | None = None, out: Any = None, keepdims: bool = False) -> Tensor:
    """Returns the largest element less the smallest, along `axis` or overall."""
    x = as_tensor(a)
    return stored("ptp", out, max(x, axis, keepdims=keepdims) - min(x, axis, keepdims=keepdims))


def weights_for(x: Tensor, weights: Tensor, axis: Axes | None) -> Tensor:
    """Returns weights that broadcast to `x`. They have its shape, or that of its `axis`."""
    if weights.shape == x.shape:
        return weights
    if axis is None:
        raise InvalidTypeError(f"weights of shape {weights.shape} need an axis of {x.shape}")
    axes = read_axes("weights", axis, x.ndim)
    if weights.shape != tuple(x.shape[each] for each in axes):
        raise InvalidArgumentError(
            f"weights of shape {weights.shape} do not fit axis {axis} of {x.shape}"
        )
    in_order = transposed(weights, np.argsort(axes).tolist())
    return reshaped(in_order, [size if each in axes else 1 for each, size in enumerate(x.shape)])


@composite
def average(
    a: Any,
    axis: Axes | None = None,
    weights: Any = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Any:
    """Returns the weighted mean, and with `returned`, the sum of the weights too."""
    x = as_tensor(a)
    if weights is None:
        result = reductions.mean(x, axis, keepdims=keepdims)
        total = (
            creation.full_like(result, reductions.reduced_count("average", x, axis))
            if returned
            else None
        )
    else:
        weights = weights_for(x, as_tensor(weights), axis)
        dtype = promote("average", inexact("average", x).dtype, weights.dtype)
        x, weights = (widened(cast(each, dtype)) for each in (x, weights))
        total = reductions.sum(weights, axis, keepdims=keepdims)
        total = require(total, total != 0, "average: the weights add up to zero")
        result = cast(reductions.sum(x * weights, axis, keepdims=keepdims) / total, dtype)
        total = expanded(cast(total, dtype), sizes(result))
    return (result, total) if returned else result


def cumprod(a: Any, axis: int | None = None, dtype: Any = None, out: Any = None) -> Tensor:
    """Returns the running product along `axis`, or of the flattened tensor."""
    x, axis = with_one_axis("cumprod", a, axis)
    return stored("cumprod", out, reductions.cumulative_prod(x, axis=axis, dtype=dtype))


def _total(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, axis, dtype, keepdims, initial, where: function(
        x, axis, dtype, keepdims=keepdims, initial=initial, where=where
    )


def _limit(name: str) -> Callable[..., Tensor]:
    def reduce(x: Tensor, axis: Any, dtype: Any, *more: Any) -> Tensor:
        return _extreme(name, x if dtype is None else cast(x, as_dtype(dtype)), axis, *more)

    return reduce


def _truth(
    function: Callable[..., Tensor], combine: Callable[..., Tensor]
) -> Callable[..., Tensor]:
    def reduce(
        x: Tensor, axis: Any, dtype: Any, keepdims: bool, initial: Any, where: Any
    ) -> Tensor:
        result = _from_initial(combine, function(x, axis, keepdims=keepdims, where=where), initial)
        return result if dtype is None else cast(result, as_dtype(dtype))

    return reduce


# The ufuncs whose `reduce` is one of these. Each takes that method's arguments, but for `out`.
DIRECT_REDUCTIONS = {
    "add": _total(sum),
    "multiply": _total(prod),
    "maximum": _limit("max"),
    "minimum": _limit("min"),
    "logical_and": _truth(all, ew.logical_and),
    "logical_or": _truth(any, ew.logical_or),
}

amax = max
amin = min
argmax = extended(reductions.argmax, out=True)
argmin = extended(reductions.argmin, out=True)
cumsum = extended(reductions.cumsum, out=True)
cumulative_prod = extended(reductions.cumulative_prod, out=True)
cumulative_sum = extended(reductions.cumulative_sum, out=True)


__all__ = [
    "all",
    "amax",
    "amin",
    "any",
    "argmax",
    "argmin",
    "average",
    "cumprod",
    "cumsum",
    "cumulative_prod",
    "cumulative_sum",
    "max",
    "mean",
    "min",
    "prod",
    "ptp",
    "std",
    "sum",
    "var",
]
