"""The elementwise functions. Operands broadcast, and may be tensors, arrays or scalars.

With `out`, a function writes its result to that tensor, and returns it.
"""

from collections.abc import Callable
from typing import Any, Protocol, overload

import numpy as np

from teletensor._array.destinations import into
from teletensor._array.masks import true_positions
from teletensor._array.rules import kernels
from teletensor._array.rules.broadcasting import select
from teletensor._array.rules.conversion import as_tensor
from teletensor._array.rules.ops import cast, composite, known_shape
from teletensor._array.rules.promotion import check_numeric, is_scalar, operands, promoted
from teletensor._array.rules.shapes import broadcast, integer
from teletensor._array.rules.sizes import reshaped, sizes
from teletensor._core.convert import fits
from teletensor._core.tensor import Tensor
from teletensor._wire import dtypes
from teletensor._wire.errors import ValueOverflowError


class _BinaryFunction(Protocol):
    """A function of two operands that has the method `outer`, as NumPy's ufuncs do."""

    def __call__(self, x1: Any, x2: Any, /, out: Any = None) -> Tensor: ...
    def outer(self, x1: Any, x2: Any, /, *, out: Any = None) -> Tensor: ...


def _with_outer(function: Callable[[Any, Any, Any], Tensor]) -> _BinaryFunction:
    """Gives a function of two operands the method `outer` of NumPy's ufuncs."""

    def outer(x1: Any, x2: Any, /, *, out: Any = None) -> Tensor:
        """Applies the function to each element of `x1` with each of `x2`.

        The result has the axes of both.
        """
        if not (is_scalar(x1) or is_scalar(x2)):
            (x1, x2), _ = operands(function.__name__, x1, x2)
            x1 = reshaped(x1, sizes(x1) + [1] * x2.ndim)
        return function(x1, x2, out)

    extended: Any = function
    extended.outer = composite(outer)
    return extended  # type: ignore[no-any-return]


def abs(x: Any, /, out: Any = None) -> Tensor:
    """Returns the absolute value, or a complex number's magnitude."""
    return into("abs", out, kernels.ABS.apply(x))


def acos(x: Any, /, out: Any = None) -> Tensor:
    """Returns the inverse cosine."""
    return into("acos", out, kernels.ACOS.apply(x))


def acosh(x: Any, /, out: Any = None) -> Tensor:
    """Returns the inverse hyperbolic cosine."""
    return into("acosh", out, kernels.ACOSH.apply(x))


def asin(x: Any, /, out: Any = None) -> Tensor:
    """Returns the inverse sine."""
    return into("asin", out, kernels.ASIN.apply(x))


def asinh(x: Any, /, out: Any = None) -> Tensor:
    """Returns the inverse hyperbolic sine."""
    return into("asinh", out, kernels.ASINH.apply(x))


def atan(x: Any, /, out: Any = None) -> Tensor:
    """Returns the inverse tangent."""
    return into("atan", out, kernels.ATAN.apply(x))


def atanh(x: Any, /, out: Any = None) -> Tensor:
    """Returns the inverse hyperbolic tangent."""
    return into("atanh", out, kernels.ATANH.apply(x))


def bitwise_invert(x: Any, /, out: Any = None) -> Tensor:
    """Flips each bit, as `~x` does."""
    return into("bitwise_invert", out, kernels.BITWISE_INVERT.apply(x))


def ceil(x: Any, /, out: Any = None) -> Tensor:
    """Returns the least whole number that is not below `x`."""
    return into("ceil", out, kernels.CEIL.apply(x))


def conj(x: Any, /, out: Any = None) -> Tensor:
    """Returns the complex conjugate."""
    return into("conj", out, kernels.CONJ.apply(x))


def cos(x: Any, /, out: Any = None) -> Tensor:
    """Returns the cosine."""
    return into("cos", out, kernels.COS.apply(x))


def cosh(x: Any, /, out: Any = None) -> Tensor:
    """Returns the hyperbolic cosine."""
    return into("cosh", out, kernels.COSH.apply(x))


def exp(x: Any, /, out: Any = None) -> Tensor:
    """Returns e to the power `x`."""
    return into("exp", out, kernels.EXP.apply(x))


def expm1(x: Any, /, out: Any = None) -> Tensor:
    """Returns `exp(x) - 1`, accurate near 0."""
    return into("expm1", out, kernels.EXPM1.apply(x))


def floor(x: Any, /, out: Any = None) -> Tensor:
    """Returns the greatest whole number that is not above `x`."""
    return into("floor", out, kernels.FLOOR.apply(x))


def imag(x: Any, /) -> Tensor:
    """Returns the imaginary part."""
    return kernels.IMAGINARY_PART.apply(x)


def isfinite(x: Any, /, out: Any = None) -> Tensor:
    """Returns whether `x` is neither infinite nor NaN."""
    return into("isfinite", out, kernels.ISFINITE.apply(x))


def isinf(x: Any, /, out: Any = None) -> Tensor:
    """Returns whether `x` is infinite."""
    return into("isinf", out, kernels.ISINF.apply(x))


def isnan(x: Any, /, out: Any = None) -> Tensor:
    """Returns whether `x` is NaN."""
    return into("isnan", out, kernels.ISNAN.apply(x))


def log(x: Any, /, out: Any = None) -> Tensor:
    """Returns the natural logarithm."""
    return into("log", out, kernels.LOG.apply(x))


def log1p(x: Any, /, out: Any = None) -> Tensor:
    """Returns `log(1 + x)`, accurate near 0."""
    return into("log1p", out, kernels.LOG1P.apply(x))


def log2(x: Any, /, out: Any = None) -> Tensor:
    """Returns the logarithm to base 2."""
    return into("log2", out, kernels.LOG2.apply(x))


def log10(x: Any, /, out: Any = None) -> Tensor:
    """Returns the logarithm to base 10."""
    return into("log10", out, kernels.LOG10.apply(x))


def logical_not(x: Any, /, out: Any = None) -> Tensor:
    """Returns whether `x` is false."""
    return into("logical_not", out, kernels.LOGICAL_NOT.apply(x))


def negative(x: Any, /, out: Any = None) -> Tensor:
    """Returns `-x`."""
    return into("negative", out, kernels.NEGATIVE.apply(x))


def positive(x: Any, /, out: Any = None) -> Tensor:
    """Returns `+x`."""
    return into("positive", out, kernels.POSITIVE.apply(x))


def real(x: Any, /) -> Tensor:
    """Returns the real part."""
    return kernels.REAL_PART.apply(x)


def reciprocal(x: Any, /, out: Any = None) -> Tensor:
    """Returns `1 / x`."""
    return into("reciprocal", out, kernels.RECIPROCAL.apply(x))


def sign(x: Any, /, out: Any = None) -> Tensor:
    """Returns -1, 0 or 1, or for a complex number `x / abs(x)`."""
    return into("sign", out, kernels.SIGN.apply(x))


def signbit(x: Any, /, out: Any = None) -> Tensor:
    """Returns whether the sign bit is set, as it is in -0.0."""
    return into("signbit", out, kernels.SIGNBIT.apply(x))


def sin(x: Any, /, out: Any = None) -> Tensor:
    """Returns the sine."""
    return into("sin", out, kernels.SIN.apply(x))


def sinh(x: Any, /, out: Any = None) -> Tensor:
    """Returns the hyperbolic sine."""
    return into("sinh", out, kernels.SINH.apply(x))


def sqrt(x: Any, /, out: Any = None) -> Tensor:
    """Returns the square root."""
    return into("sqrt", out, kernels.SQRT.apply(x))


def square(x: Any, /, out: Any = None) -> Tensor:
    """Returns `x * x`."""
    return into("square", out, kernels.SQUARE.apply(x))


def tan(x: Any, /, out: Any = None) -> Tensor:
    """Returns the tangent."""
    return into("tan", out, kernels.TAN.apply(x))


def tanh(x: Any, /, out: Any = None) -> Tensor:
    """Returns the hyperbolic tangent."""
    return into("tanh", out, kernels.TANH.apply(x))


def trunc(x: Any, /, out: Any = None) -> Tensor:
    """Rounds towards zero."""
    return into("trunc", out, kernels.TRUNC.apply(x))


@_with_outer
def add(x1: Any, x2: Any, /, out: Any = None) -> Tensor:
    """Returns `x1 + x2`."""
    return into("add", out, kernels.ADD.apply(x1, x2))


@_with_outer
def atan2(x1: Any, x2: Any, /, out: Any = None) -> Tensor:
    """Returns the angle of the point with y = `x1` and x = `x2`, from -pi to pi."""
    return into("atan2", out, kernels.ATAN2.apply(x1, x2))


@_with_outer
def bitwise_and(x1: Any, x2: Any, /, out: Any = None) -> Tensor:
    """Returns `x1 & x2`."""
    return into("bitwise_and", out, kernels.BITWISE_AND.apply(x1, x2))


@_with_outer
def bitwise_left_shift(x1: Any, x2: Any, /, out: Any = None) -> Tensor:
    """Returns `x1 << x2`."""
    return into("bitwise_left_shift", out, kernels.LEFT_SHIFT.apply(x1, x2))


@_with_outer
def bitwise_or(x1: Any, x2: Any, /, out: Any = None) -> Tensor:
    """Returns `x1 | x2`."""
    return into("bitwise_or", out, kernels.BITWISE_OR.apply(x1, x2))


@_with_outer
def bitwise_right_shift(x1: Any, x2: Any, /, out: Any = None) -> Tensor:
    """Returns `x1 >> x2`."""
    return into("bitwise_right_shift", out, kernels.RIGHT_SHIFT.apply(x1, x2))


@_with_outer
def bitwise_xor(x1: Any, x2: Any, /, out: Any = None) -> Tensor:
    """Returns `x1 ^ x2`."""
    return into("bitwise_xor", out, kernels.BITWISE_XOR.apply(x1, x2))


@_with_outer
def copysign(x1: Any, x2: Any, /, out: Any = None) -> Tensor:
    """Returns the magnitude of `x1` with the sign of `x2`."""
    return into("copysign", out, kernels.COPYSIGN.apply(x1, x2))


@_with_outer
def divide(x1: Any, x2: Any, /, out: Any = None) -> Tensor:
    """Returns `x1 / x2`."""
    return into("divide", out, kernels.DIVIDE.apply(x1, x2))


@_with_outer
def equal(x1: Any, x2: Any, /, out: Any = None) -> Tensor:
    """Returns `x1 == x2`."""
    return into("equal", out, kernels.EQUAL.apply(x1, x2))


@_with_outer
def floor_divide(x1: Any, x2: Any, /, out: Any = None) -> Tensor:
    """Returns `x1 // x2`."""
    return into("floor_divide", out, kernels.FLOOR_DIVIDE.apply(x1, x2))


@_with_outer
def greater(x1: Any, x2: Any, /, out: Any = None) -> Tensor:
    """Returns `x1 > x2`."""
    return into("greater", out, kernels.GREATER.apply(x1, x2))


@_with_outer
def greater_equal(x1: Any, x2: Any, /, out: Any = None) -> Tensor:
    """Returns `x1 >= x2`."""
    return into("greater_equal", out, kernels.GREATER_EQUAL.apply(x1, x2))


@_with_outer
def hypot(x1: Any, x2: Any, /, out: Any = None) -> Tensor:
    """Returns `sqrt(x1**2 + x2**2)`, without overflow on the way."""
    return into("hypot", out, kernels.HYPOT.apply(x1, x2))


@_with_outer
def less(x1: Any, x2: Any, /, out: Any = None) -> Tensor:
    """Returns `x1 < x2`."""
    return into("less", out, kernels.LESS.apply(x1, x2))


@_with_outer
def less_equal(x1: Any, x2: Any, /, out: Any = None) -> Tensor:
    """Returns `x1 <= x2`."""
    return into("less_equal", out, kernels.LESS_EQUAL.apply(x1, x2))


@_with_outer
def logaddexp(x1: Any, x2: Any, /, out: Any = None) -> Tensor:
    """Returns `log(exp(x1) + exp(x2))`, without overflow on the way."""
    return into("logaddexp", out, kernels.LOGADDEXP.apply(x1, x2))


@_with_outer
def logical_and(x1: Any, x2: Any, /, out: Any = None) -> Tensor:
    """Returns whether both operands are true."""
    return into("logical_and", out, kernels.LOGICAL_AND.apply(x1, x2))


@_with_outer
def logical_or(x1: Any, x2: Any, /, out: Any = None) -> Tensor:
    """Returns whether either operand is true."""
    return into("logical_or", out, kernels.LOGICAL_OR.apply(x1, x2))


@_with_outer
def logical_xor(x1: Any, x2: Any, /, out: Any = None) -> Tensor:
    """Returns whether exactly one operand is true."""
    return into("logical_xor", out, kernels.LOGICAL_XOR.apply(x1, x2))


@_with_outer
def maximum(x1: Any, x2: Any, /, out: Any = None) -> Tensor:
    """Returns the larger of the two, or NaN if either is."""
    return into("maximum", out, kernels.MAXIMUM.apply(x1, x2))


@_with_outer
def minimum(x1: Any, x2: Any, /, out: Any = None) -> Tensor:
    """Returns the smaller of the two, or NaN if either is."""
    return into("minimum", out, kernels.MINIMUM.apply(x1, x2))


@_with_outer
def multiply(x1: Any, x2: Any, /, out: Any = None) -> Tensor:
    """Returns `x1 * x2`."""
    return into("multiply", out, kernels.MULTIPLY.apply(x1, x2))


@_with_outer
def nextafter(x1: Any, x2: Any, /, out: Any = None) -> Tensor:
    """Returns the next float after `x1` in the direction of `x2`."""
    return into("nextafter", out, kernels.NEXTAFTER.apply(x1, x2))


@_with_outer
def not_equal(x1: Any, x2: Any, /, out: Any = None) -> Tensor:
    """Returns `x1 != x2`."""
    return into("not_equal", out, kernels.NOT_EQUAL.apply(x1, x2))


@_with_outer
def pow(x1: Any, x2: Any, /, out: Any = None) -> Tensor:
    """Returns `x1 ** x2`."""
    return into("pow", out, kernels.POW.apply(x1, x2))


@_with_outer
def remainder(x1: Any, x2: Any, /, out: Any = None) -> Tensor:
    """Returns `x1 % x2`, which has the sign of `x2`."""
    return into("remainder", out, kernels.REMAINDER.apply(x1, x2))


@_with_outer
def subtract(x1: Any, x2: Any, /, out: Any = None) -> Tensor:
    """Returns `x1 - x2`."""
    return into("subtract", out, kernels.SUBTRACT.apply(x1, x2))


@composite
def round(x: Any, /, decimals: int = 0, *, out: Any = None) -> Tensor:
    """Rounds to the nearest number with so many decimals. A half goes to the even one."""
    return into("round", out, _rounded(x, decimals))


def _rounded(x: Any, decimals: int) -> Tensor:
    if not -308 <= (decimals := integer("round", "decimals", decimals)) <= 308:
        raise ValueOverflowError(f"round: no float holds 10**{decimals}, for so many decimals")
    x, scale = as_tensor(x), 10.0**decimals
    if scale == 1 or (scale > 1 and x.dtype._kind in ("bool", "int", "uint")):
        return kernels.ROUND.apply(x)
    exact = x if x.dtype._kind == "complex" else cast(x, dtypes.float64)
    if scale > 1:
        return cast(kernels.ROUND.apply(exact * scale) / scale, x.dtype)
    unit = 10.0**-decimals
    return cast(kernels.ROUND.apply(exact / unit) * unit, x.dtype)


@composite
def clip(x: Any, /, min: Any = None, max: Any = None, *, out: Any = None) -> Tensor:
    """Limits `x` to lie between the bounds. A bound of None is no bound."""
    x = result = as_tensor(x)
    check_numeric("clip", x.dtype, real=True)
    if x.dtype._kind in ("int", "uint"):
        # An integer beyond the dtype's range is no bound at all.
        if type(min) is int and min < np.iinfo(x.dtype.dtype).min:
            min = None
        if type(max) is int and max > np.iinfo(x.dtype.dtype).max:
            max = None
    for bound, limit in ((min, maximum), (max, minimum)):
        if bound is not None:
            bound = bound if is_scalar(bound) else as_tensor(bound)
            broadcast("clip", known_shape(result), () if is_scalar(bound) else known_shape(bound))
            result = limit(result, bound)
    result = cast(result, x.dtype) if fits(result.dtype._kind, x.dtype) else result
    return into("clip", out, result)


@overload
def where(condition: Any, /) -> tuple[Tensor, ...]: ...
@overload
def where(condition: Any, x1: Any, x2: Any, /) -> Tensor: ...
@composite
def where(condition: Any, x1: Any = None, x2: Any = None, /) -> Any:
    """Picks `x1` where `condition` is true, and `x2` elsewhere.

    Without the two, it is `nonzero`.
    """
    if x1 is None and x2 is None:
        return tuple(true_positions(cast(as_tensor(condition), dtypes.bool)))
    inputs = [cast(as_tensor(condition), dtypes.bool), *promoted("where", x1, x2)]
    broadcast("where", *map(known_shape, inputs))
    return select(*inputs)


# NumPy's names for the standard's functions.
arccos = acos
arccosh = acosh
arcsin = asin
arcsinh = asinh
arctan = atan
arctan2 = atan2
arctanh = atanh
power = pow

__all__ = [
    "abs",
    "acos",
    "acosh",
    "add",
    "arccos",
    "arccosh",
    "arcsin",
    "arcsinh",
    "arctan",
    "arctan2",
    "arctanh",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "bitwise_and",
    "bitwise_invert",
    "bitwise_left_shift",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "ceil",
    "clip",
    "conj",
    "copysign",
    "cos",
    "cosh",
    "divide",
    "equal",
    "exp",
    "expm1",
    "floor",
    "floor_divide",
    "greater",
    "greater_equal",
    "hypot",
    "imag",
    "isfinite",
    "isinf",
    "isnan",
    "less",
    "less_equal",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "maximum",
    "minimum",
    "multiply",
    "negative",
    "nextafter",
    "not_equal",
    "positive",
    "pow",
    "power",
    "real",
    "reciprocal",
    "remainder",
    "round",
    "sign",
    "signbit",
    "sin",
    "sinh",
    "sqrt",
    "square",
    "subtract",
    "tan",
    "tanh",
    "trunc",
    "where",
]
