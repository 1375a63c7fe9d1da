"""NumPy's elementwise functions and products."""

import operator
from typing import Any

from keras.src.backend.common import backend_utils

import teletensor as tt
from keras_teletensor.src.ops.adapters import (
    Function,
    elementwise,
    on_floats,
    on_pair,
    plain,
)
from keras_teletensor.src.tensors import (
    cast,
    convert_to_tensor,
    floats,
    promoted,
    promoted_tensors,
)
from teletensor import Tensor

arccos = on_floats(tt.arccos)
arccosh = on_floats(tt.arccosh)
arcsin = on_floats(tt.arcsin)
arcsinh = on_floats(tt.arcsinh)
arctan = on_floats(tt.arctan)
arctanh = on_floats(tt.arctanh)
cbrt = on_floats(tt.cbrt)
ceil = on_floats(tt.ceil)
cos = on_floats(tt.cos)
cosh = on_floats(tt.cosh)
deg2rad = on_floats(tt.deg2rad)
exp = on_floats(tt.exp)
exp2 = on_floats(tt.exp2)
expm1 = on_floats(tt.expm1)
floor = on_floats(tt.floor)
i0 = on_floats(tt.i0)
log = on_floats(tt.log)
log10 = on_floats(tt.log10)
log1p = on_floats(tt.log1p)
log2 = on_floats(tt.log2)
rad2deg = on_floats(tt.rad2deg)
reciprocal = on_floats(tt.reciprocal)
sin = on_floats(tt.sin)
sinc = on_floats(tt.sinc)
sinh = on_floats(tt.sinh)
sqrt = on_floats(tt.sqrt)
tan = on_floats(tt.tan)
tanh = on_floats(tt.tanh)

imag = plain(tt.imag)
isfinite = plain(tt.isfinite)
isinf = plain(tt.isinf)
isnan = plain(tt.isnan)
isneginf = plain(tt.isneginf)
isposinf = plain(tt.isposinf)
isreal = plain(tt.isreal)
logical_not = plain(tt.logical_not)
nan_to_num = plain(tt.nan_to_num)
negative = plain(tt.negative)
real = plain(tt.real)
round = plain(tt.round)
sign = plain(tt.sign)
signbit = plain(tt.signbit)
absolute = abs = plain(tt.abs)
bitwise_invert = bitwise_not = plain(tt.bitwise_invert)
conjugate = conj = plain(tt.conj)

add = elementwise(tt.add)
subtract = elementwise(tt.subtract)
floor_divide = elementwise(tt.floor_divide)
maximum = elementwise(tt.maximum)
minimum = elementwise(tt.minimum)
fmax = elementwise(tt.fmax)
fmin = elementwise(tt.fmin)
equal = elementwise(tt.equal)
not_equal = elementwise(tt.not_equal)
greater = elementwise(tt.greater)
greater_equal = elementwise(tt.greater_equal)
less = elementwise(tt.less)
less_equal = elementwise(tt.less_equal)
bitwise_and = elementwise(tt.bitwise_and)
bitwise_or = elementwise(tt.bitwise_or)
bitwise_xor = elementwise(tt.bitwise_xor)
power = elementwise(tt.pow)
multiply = elementwise(operator.mul)  # Only the operator keeps an embedding's gradient as rows.
bitwise_left_shift = left_shift = elementwise(tt.bitwise_left_shift)
bitwise_right_shift = right_shift = elementwise(tt.bitwise_right_shift)
divide = true_divide = elementwise(tt.divide, to_float=True)

arctan2 = on_pair(tt.arctan2, to_float=True)
copysign = on_pair(tt.copysign, to_float=True)
correlate = on_pair(tt.correlate, to_float=True)
heaviside = on_pair(tt.heaviside, to_float=True)
hypot = on_pair(tt.hypot, to_float=True)
logaddexp = on_pair(tt.logaddexp, to_float=True)
logaddexp2 = on_pair(tt.logaddexp2, to_float=True)
nextafter = on_pair(tt.nextafter, to_float=True)
dot = on_pair(tt.dot)
gcd = on_pair(tt.gcd)
inner = on_pair(tt.inner)
kron = on_pair(tt.kron)
lcm = on_pair(tt.lcm)
outer = on_pair(tt.outer)
tensordot = on_pair(tt.tensordot)
vdot = on_pair(tt.vdot)


def _logical(function: Function) -> Function:
    return lambda x1, x2: function(cast(x1, "bool"), cast(x2, "bool"))


logical_and = _logical(tt.logical_and)
logical_or = _logical(tt.logical_or)
logical_xor = _logical(tt.logical_xor)


def _counting(x: Any) -> Any:
    """Converts booleans to the integers that Keras computes with."""
    return cast(x, "int32") if isinstance(x, Tensor) and x.dtype == tt.bool else x


def mod(x1: Any, x2: Any) -> Any:
    return tt.remainder(*map(_counting, promoted(x1, x2)))


def divide_no_nan(x1: Any, x2: Any) -> Any:
    x1, x2 = promoted_tensors(x1, x2, to_float=True)
    return tt.where(x2 == 0, 0, x1 / tt.where(x2 == 0, 1, x2))


def square(x: Any) -> Any:
    return tt.square(_counting(convert_to_tensor(x)))


def trunc(x: Any) -> Any:
    x = convert_to_tensor(x)
    return tt.trunc(x) if tt.isdtype(x.dtype, "real floating") else x


def ldexp(x1: Any, x2: Any) -> Tensor:
    x, exponents = floats(x1), convert_to_tensor(x2)
    if not tt.isdtype(exponents.dtype, "integral"):
        raise TypeError(f"ldexp exponent must be an integer type, not {exponents.dtype}")
    return cast(tt.ldexp(x, exponents), x.dtype)


def clip(x: Any, x_min: Any, x_max: Any) -> Tensor:
    x = _counting(convert_to_tensor(x))
    is_float = tt.isdtype(x.dtype, "real floating")
    low, high = (
        each if each is None or (is_float and type(each) in (int, float)) else cast(each, x.dtype)
        for each in (x_min, x_max)
    )
    return tt.clip(x, low, high)


def isclose(
    x1: Any, x2: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    first, second = promoted_tensors(x1, x2)
    return tt.isclose(first, second, rtol=rtol, atol=atol, equal_nan=equal_nan)


def where(condition: Any, x1: Any = None, x2: Any = None) -> Any:
    if x1 is None and x2 is None:
        return tuple(cast(each, "int32") for each in tt.nonzero(convert_to_tensor(condition)))
    if x1 is None or x2 is None:
        raise ValueError("`x1` and `x2` must both be given, or both be None")
    return tt.where(cast(condition, "bool"), *promoted(x1, x2))


def select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    result, *choices = promoted(default, *choicelist)
    for condition, choice in reversed(list(zip(condlist, choices, strict=True))):
        result = where(condition, choice, result)
    return result


def _factors(*operands: Any) -> list[Tensor]:
    """Promotes the operands of a product. That of quantized values is summed in 32 bits."""
    given = list(map(convert_to_tensor, operands))
    if all(each.dtype == tt.int8 for each in given):
        return [cast(each, "int32") for each in given]
    return promoted_tensors(*given)


def matmul(x1: Any, x2: Any) -> Tensor:
    first, second = _factors(x1, x2)
    return first @ second


def einsum(subscripts: str, *operands: Any, **kwargs: Any) -> Tensor:
    return tt.einsum(subscripts, *_factors(*operands), **kwargs)


def cross(
    x1: Any, x2: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Tensor:
    """A vector of two components has a third that is 0. Two such give only that of the result."""
    *axes, axisc = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    pair = [tt.moveaxis(x, n, -1) for x, n in zip(promoted_tensors(x1, x2), axes, strict=True)]
    lengths = [each.shape[-1] for each in pair]
    if not set(lengths) <= {2, 3}:
        raise ValueError(f"cross: the vectors must be 2 or 3-dimensional, not {lengths}")
    a, b = (tt.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, 3 - x.shape[-1])]) for x in pair)
    result = tt.linalg.cross(a, b)
    return result[..., 2] if lengths == [2, 2] else tt.moveaxis(result, -1, axisc)


def slogdet(x: Any) -> tuple[Tensor, ...]:
    return tuple(tt.linalg.slogdet(floats(x)))


def vectorize(pyfunc: Function, *, excluded: Any = None, signature: str | None = None) -> Any:
    return backend_utils.vectorize_impl(pyfunc, tt.vmap, excluded=excluded, signature=signature)


__all__ = [
    "abs",
    "absolute",
    "add",
    "arccos",
    "arccosh",
    "arcsin",
    "arcsinh",
    "arctan",
    "arctan2",
    "arctanh",
    "bitwise_and",
    "bitwise_invert",
    "bitwise_left_shift",
    "bitwise_not",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "cbrt",
    "ceil",
    "clip",
    "conj",
    "conjugate",
    "copysign",
    "correlate",
    "cos",
    "cosh",
    "cross",
    "deg2rad",
    "divide",
    "divide_no_nan",
    "dot",
    "einsum",
    "equal",
    "exp",
    "exp2",
    "expm1",
    "floor",
    "floor_divide",
    "fmax",
    "fmin",
    "gcd",
    "greater",
    "greater_equal",
    "heaviside",
    "hypot",
    "i0",
    "imag",
    "inner",
    "isclose",
    "isfinite",
    "isinf",
    "isnan",
    "isneginf",
    "isposinf",
    "isreal",
    "kron",
    "lcm",
    "ldexp",
    "left_shift",
    "less",
    "less_equal",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "logaddexp2",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "matmul",
    "maximum",
    "minimum",
    "mod",
    "multiply",
    "nan_to_num",
    "negative",
    "nextafter",
    "not_equal",
    "outer",
    "power",
    "rad2deg",
    "real",
    "reciprocal",
    "right_shift",
    "round",
    "select",
    "sign",
    "signbit",
    "sin",
    "sinc",
    "sinh",
    "slogdet",
    "sqrt",
    "square",
    "subtract",
    "tan",
    "tanh",
    "tensordot",
    "true_divide",
    "trunc",
    "vdot",
    "vectorize",
    "where",
]
