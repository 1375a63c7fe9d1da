"""NumPy's reductions, running totals and statistics."""

import builtins
from typing import Any

import teletensor as tt
from keras_teletensor.src.ops.adapters import (
    Function,
    giving_int32,
    on_floats,
    plain,
)
from keras_teletensor.src.tensors import (
    cast,
    convert_to_tensor,
    promoted_tensors,
    refuse_sparse,
    remote,
    widened,
)
from teletensor import Tensor

_SUMMED_AS = {
    "bool": "int32",
    "int8": "int32",
    "int16": "int32",
    "uint8": "uint32",
    "uint16": "uint32",
}

all = plain(tt.all)
any = plain(tt.any)
ptp = plain(tt.ptp)
argmax = giving_int32(tt.argmax)
argmin = giving_int32(tt.argmin)
count_nonzero = giving_int32(tt.count_nonzero)
corrcoef = on_floats(tt.corrcoef)
cov = on_floats(tt.cov)
mean = on_floats(tt.mean)
median = on_floats(tt.median)
percentile = on_floats(tt.percentile)
quantile = on_floats(tt.quantile)
std = on_floats(tt.std)
trapezoid = on_floats(tt.trapezoid)
var = on_floats(tt.var)


def _extreme(function: Function) -> Function:
    def call(x: Any, axis: Any = None, keepdims: bool = False, initial: Any = None) -> Any:
        return function(convert_to_tensor(x), axis, keepdims=keepdims, initial=remote(initial))

    return call


max = _extreme(tt.max)
min = _extreme(tt.min)


def _summable(x: Any, dtype: Any = None) -> Tensor:
    """Converts `x` to `dtype`, or else to the dtype in which Keras adds it up."""
    x = convert_to_tensor(x)
    return cast(x, dtype or _SUMMED_AS.get(x.dtype.name, x.dtype))


def sum(x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    x = _summable(x)
    return tt.sum(x, axis, x.dtype, keepdims=keepdims)


def prod(x: Any, axis: Any = None, keepdims: bool = False, dtype: Any = None) -> Tensor:
    x = _summable(x, dtype)
    return tt.prod(x, axis, x.dtype, keepdims=keepdims)


def trace(x: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    return sum(tt.diagonal(convert_to_tensor(x), offset, axis1, axis2), -1)


def _running(function: Function) -> Function:
    def call(x: Any, axis: int | None = None, dtype: Any = None) -> Any:
        x = convert_to_tensor(x, dtype)
        return function(x, axis, "int32" if x.dtype == tt.bool else x.dtype)

    return call


cumsum = _running(tt.cumsum)
cumprod = _running(tt.cumprod)


def average(x: Any, axis: Any = None, weights: Any = None) -> Any:
    if weights is None:
        return mean(x, axis)
    x, weights = promoted_tensors(x, weights, to_float=True)
    return cast(tt.average(x, axis, weights), x.dtype)


def bincount(x: Any, weights: Any = None, minlength: int = 0, sparse: bool = False) -> Tensor:
    """Counts the numbers of a vector, or of each row of a matrix."""
    refuse_sparse(sparse)
    x = convert_to_tensor(x)
    weights = tt.ones_like(x, "int32") if weights is None else promoted_tensors(x, weights)[1]
    if x.ndim == 1:
        return cast(tt.bincount(cast(x, "int64"), widened(weights), minlength), weights.dtype)
    bins = builtins.max(int(tt.max(x)) + 1, minlength)
    counts: Tensor = tt.vmap(lambda row, own: tt.nn.segment_sum(own, row, bins))(x, weights)
    return counts


__all__ = [
    "all",
    "any",
    "argmax",
    "argmin",
    "average",
    "bincount",
    "corrcoef",
    "count_nonzero",
    "cov",
    "cumprod",
    "cumsum",
    "max",
    "mean",
    "median",
    "min",
    "percentile",
    "prod",
    "ptp",
    "quantile",
    "std",
    "sum",
    "trace",
    "trapezoid",
    "var",
]
