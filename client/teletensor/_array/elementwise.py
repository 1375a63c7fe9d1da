"""The elementwise functions. Operands broadcast, and may be tensors, arrays or scalars.

Programs get most of them from `_numpy/ufuncs.py`, which adds `out` and NumPy's other keywords.
"""

from typing import Any, overload

import numpy as np

from teletensor._array.destinations import into
from teletensor._array.masks import true_positions
from teletensor._array.rules import kernels
from teletensor._array.rules.broadcasting import select
from teletensor._array.rules.conversion import as_tensor
from teletensor._array.rules.ops import cast, composite, context_of, known_shape
from teletensor._array.rules.promotion import check_numeric, is_scalar, promoted
from teletensor._array.rules.shapes import broadcast, integer
from teletensor._core.convert import fits
from teletensor._core.tensor import Tensor
from teletensor._wire import dtypes
from teletensor._wire.errors import ValueOverflowError


def abs(x: Any, /) -> Tensor:
    """Returns the absolute value, or a complex number's magnitude."""
    return kernels.ABS.apply(x)


def acos(x: Any, /) -> Tensor:
    """Returns the inverse cosine."""
    return kernels.ACOS.apply(x)


def acosh(x: Any, /) -> Tensor:
    """Returns the inverse hyperbolic cosine."""
    return kernels.ACOSH.apply(x)


def asin(x: Any, /) -> Tensor:
    """Returns the inverse sine."""
    return kernels.ASIN.apply(x)


def asinh(x: Any, /) -> Tensor:
    """Returns the inverse hyperbolic sine."""
    return kernels.ASINH.apply(x)


def atan(x: Any, /) -> Tensor:
    """Returns the inverse tangent."""
    return kernels.ATAN.apply(x)


def atanh(x: Any, /) -> Tensor:
    """Returns the inverse hyperbolic tangent."""
    return kernels.ATANH.apply(x)


def bitwise_invert(x: Any, /) -> Tensor:
    """Flips each bit, as `~x` does."""
    return kernels.BITWISE_INVERT.apply(x)


def ceil(x: Any, /) -> Tensor:
    """Returns the least whole number that is not below `x`."""
    return kernels.CEIL.apply(x)


def conj(x: Any, /) -> Tensor:
    """Returns the complex conjugate."""
    return kernels.CONJ.apply(x)


def cos(x: Any, /) -> Tensor:
    """Returns the cosine."""
    return kernels.COS.apply(x)


def cosh(x: Any, /) -> Tensor:
    """Returns the hyperbolic cosine."""
    return kernels.COSH.apply(x)


def exp(x: Any, /) -> Tensor:
    """Returns e to the power `x`."""
    return kernels.EXP.apply(x)


def expm1(x: Any, /) -> Tensor:
    """Returns `exp(x) - 1`, accurate near 0."""
    return kernels.EXPM1.apply(x)


def floor(x: Any, /) -> Tensor:
    """Returns the greatest whole number that is not above `x`."""
    return kernels.FLOOR.apply(x)


def imag(x: Any, /) -> Tensor:
    """Returns the imaginary part."""
    return kernels.IMAGINARY_PART.apply(x)


def isfinite(x: Any, /) -> Tensor:
    """Returns whether `x` is neither infinite nor NaN."""
    return kernels.ISFINITE.apply(x)


def isinf(x: Any, /) -> Tensor:
    """Returns whether `x` is infinite."""
    return kernels.ISINF.apply(x)


def isnan(x: Any, /) -> Tensor:
    """Returns whether `x` is NaN."""
    return kernels.ISNAN.apply(x)


def log(x: Any, /) -> Tensor:
    """Returns the natural logarithm."""
    return kernels.LOG.apply(x)


def log1p(x: Any, /) -> Tensor:
    """Returns `log(1 + x)`, accurate near 0."""
    return kernels.LOG1P.apply(x)


def log2(x: Any, /) -> Tensor:
    """Returns the logarithm to base 2."""
    return kernels.LOG2.apply(x)


def log10(x: Any, /) -> Tensor:
    """Returns the logarithm to base 10."""
    return kernels.LOG10.apply(x)


def logical_not(x: Any, /) -> Tensor:
    """Returns whether `x` is false."""
    return kernels.LOGICAL_NOT.apply(x)


def negative(x: Any, /) -> Tensor:
    """Returns `-x`."""
    return kernels.NEGATIVE.apply(x)


def positive(x: Any, /) -> Tensor:
    """Returns `+x`."""
    return kernels.POSITIVE.apply(x)


def real(x: Any, /) -> Tensor:
    """Returns the real part."""
    return kernels.REAL_PART.apply(x)


def reciprocal(x: Any, /) -> Tensor:
    """Returns `1 / x`."""
    return kernels.RECIPROCAL.apply(x)


def sign(x: Any, /) -> Tensor:
    """Returns -1, 0 or 1, or for a complex number `x / abs(x)`."""
    return kernels.SIGN.apply(x)


def signbit(x: Any, /) -> Tensor:
    """Returns whether the sign bit is set, as it is in -0.0."""
    return kernels.SIGNBIT.apply(x)


def sin(x: Any, /) -> Tensor:
    """Returns the sine."""
    return kernels.SIN.apply(x)


def sinh(x: Any, /) -> Tensor:
    """Returns the hyperbolic sine."""
    return kernels.SINH.apply(x)


def sqrt(x: Any, /) -> Tensor:
    """Returns the square root."""
    return kernels.SQRT.apply(x)


def square(x: Any, /) -> Tensor:
    """Returns `x * x`."""
    return kernels.SQUARE.apply(x)


def tan(x: Any, /) -> Tensor:
    """Returns the tangent."""
    return kernels.TAN.apply(x)


def tanh(x: Any, /) -> Tensor:
    """Returns the hyperbolic tangent."""
    return kernels.TANH.apply(x)


def trunc(x: Any, /) -> Tensor:
    """Rounds towards zero."""
    return kernels.TRUNC.apply(x)


def add(x1: Any, x2: Any, /) -> Tensor:
    """Returns `x1 + x2`."""
    return kernels.ADD.apply(x1, x2)


def atan2(x1: Any, x2: Any, /) -> Tensor:
    """Returns the angle of the point with y = `x1` and x = `x2`, from -pi to pi."""
    return kernels.ATAN2.apply(x1, x2)


def bitwise_and(x1: Any, x2: Any, /) -> Tensor:
    """Returns `x1 & x2`."""
    return kernels.BITWISE_AND.apply(x1, x2)


def bitwise_left_shift(x1: Any, x2: Any, /) -> Tensor:
    """Returns `x1 << x2`."""
    return kernels.LEFT_SHIFT.apply(x1, x2)


def bitwise_or(x1: Any, x2: Any, /) -> Tensor:
    """Returns `x1 | x2`."""
    return kernels.BITWISE_OR.apply(x1, x2)


def bitwise_right_shift(x1: Any, x2: Any, /) -> Tensor:
    """Returns `x1 >> x2`."""
    return kernels.RIGHT_SHIFT.apply(x1, x2)


def bitwise_xor(x1: Any, x2: Any, /) -> Tensor:
    """Returns `x1 ^ x2`."""
    return kernels.BITWISE_XOR.apply(x1, x2)


def copysign(x1: Any, x2: Any, /) -> Tensor:
    """Returns the magnitude of `x1` with the sign of `x2`."""
    return kernels.COPYSIGN.apply(x1, x2)


def divide(x1: Any, x2: Any, /) -> Tensor:
    """Returns `x1 / x2`."""
    return kernels.DIVIDE.apply(x1, x2)


def equal(x1: Any, x2: Any, /) -> Tensor:
    """Returns `x1 == x2`."""
    return kernels.EQUAL.apply(x1, x2)


def floor_divide(x1: Any, x2: Any, /) -> Tensor:
    """Returns `x1 // x2`."""
    return kernels.FLOOR_DIVIDE.apply(x1, x2)


def greater(x1: Any, x2: Any, /) -> Tensor:
    """Returns `x1 > x2`."""
    return kernels.GREATER.apply(x1, x2)


def greater_equal(x1: Any, x2: Any, /) -> Tensor:
    """Returns `x1 >= x2`."""
    return kernels.GREATER_EQUAL.apply(x1, x2)


def hypot(x1: Any, x2: Any, /) -> Tensor:
    """Returns `sqrt(x1**2 + x2**2)`, without overflow on the way."""
    return kernels.HYPOT.apply(x1, x2)


def less(x1: Any, x2: Any, /) -> Tensor:
    """Returns `x1 < x2`."""
    return kernels.LESS.apply(x1, x2)


def less_equal(x1: Any, x2: Any, /) -> Tensor:
    """Returns `x1 <= x2`."""
    return kernels.LESS_EQUAL.apply(x1, x2)


def logaddexp(x1: Any, x2: Any, /) -> Tensor:
    """Returns `log(exp(x1) + exp(x2))`, without overflow on the way."""
    return kernels.LOGADDEXP.apply(x1, x2)


def logical_and(x1: Any, x2: Any, /) -> Tensor:
    """Returns whether both operands are true."""
    return kernels.LOGICAL_AND.apply(x1, x2)


def logical_or(x1: Any, x2: Any, /) -> Tensor:
    """Returns whether either operand is true."""
    return kernels.LOGICAL_OR.apply(x1, x2)


def logical_xor(x1: Any, x2: Any, /) -> Tensor:
    """Returns whether exactly one operand is true."""
    return kernels.LOGICAL_XOR.apply(x1, x2)


def maximum(x1: Any, x2: Any, /) -> Tensor:
    """Returns the larger of the two, or NaN if either is."""
    return kernels.MAXIMUM.apply(x1, x2)


def minimum(x1: Any, x2: Any, /) -> Tensor:
    """Returns the smaller of the two, or NaN if either is."""
    return kernels.MINIMUM.apply(x1, x2)


def multiply(x1: Any, x2: Any, /) -> Tensor:
    """Returns `x1 * x2`."""
    return kernels.MULTIPLY.apply(x1, x2)


def nextafter(x1: Any, x2: Any, /) -> Tensor:
    """Returns the next float after `x1` in the direction of `x2`."""
    return kernels.NEXTAFTER.apply(x1, x2)


def not_equal(x1: Any, x2: Any, /) -> Tensor:
    """Returns `x1 != x2`."""
    return kernels.NOT_EQUAL.apply(x1, x2)


def pow(x1: Any, x2: Any, /) -> Tensor:
    """Returns `x1 ** x2`."""
    return kernels.POW.apply(x1, x2)


def remainder(x1: Any, x2: Any, /) -> Tensor:
    """Returns `x1 % x2`, which has the sign of `x2`."""
    return kernels.REMAINDER.apply(x1, x2)


def subtract(x1: Any, x2: Any, /) -> Tensor:
    """Returns `x1 - x2`."""
    return kernels.SUBTRACT.apply(x1, x2)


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
    if fits(result.dtype._kind, x.dtype) and not context_of(x).has_numpy_dtypes:
        result = cast(result, x.dtype)  # As the Array API standard asks.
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


__all__ = ["round", "where"]
