"""The ufuncs that TensorFlow has no kernel for, as formulas. `ufuncs` gives them their keywords."""

import math
from collections.abc import Callable
from typing import Any

from teletensor._array import corners, elementwise as ew
from teletensor._array.rules.broadcasting import Binary, Guarded, Kernel, Unary, select
from teletensor._array.rules.composed import bits, zero_for_zero
from teletensor._array.rules.kernels import EXACT, INEXACT, INTEGER, REAL
from teletensor._array.rules.ops import cast, known_shape, op
from teletensor._array.rules.promotion import inexact, numpy_loop, promoted, widened
from teletensor._core.tensor import Tensor
from teletensor._numpy.keywords import as_default, doubles, is_inexact, operand
from teletensor._wire import dtypes
from teletensor._wire.errors import InvalidTypeError

_EUCLID_STEPS_PER_BIT = 1.45  # Lamé's bound.


def _widely(kernel: Callable[..., Tensor]) -> Kernel:
    """Makes a kernel that computes 16-bit floats in `float32`."""
    return lambda *inputs: cast(kernel(*map(widened, inputs)), inputs[0].dtype)


def _cube_root(x: Tensor) -> Tensor:
    size = abs(cast(x, dtypes.float64))
    rough = corners.power(size, 1 / 3)
    is_usual = (rough > 0) & (rough < math.inf)
    safe = select(is_usual, rough, 1)
    # One of Newton's steps makes the roots of whole cubes whole.
    root = select(is_usual, safe + (size / (safe * safe) - safe) / 3, rough)
    return ew.copysign(cast(root, x.dtype), x)


def _truncated_remainder(x: Tensor, y: Tensor) -> Tensor:
    if x.dtype._kind == "float":
        return ew.copysign(abs(x) % abs(y), x)
    rest = x % y
    return select((rest != 0) & ((x < 0) != (y < 0)), rest - y, rest)


def _magnitude(x: Tensor) -> Tensor:
    """Returns an integer's absolute value, unsigned, so that the least integer has one too."""
    return cast(abs(x), dtypes.as_dtype(f"uint{8 * x.dtype.itemsize}"))


def _greatest_divisor(x: Tensor, y: Tensor) -> Tensor:
    """Runs Euclid's algorithm for as many steps as any pair could need, so that nothing waits."""
    first, second = _magnitude(x), _magnitude(y)
    for _ in range(math.ceil(8 * x.dtype.itemsize * _EUCLID_STEPS_PER_BIT) + 2):
        is_done = second == 0
        first, second = select(is_done, first, second), first % ew.maximum(second, 1)
    return cast(first, x.dtype)


def _least_multiple(x: Tensor, y: Tensor) -> Tensor:
    divisor = ew.maximum(_magnitude(_greatest_divisor(x, y)), 1)
    return cast(_magnitude(x) // divisor * _magnitude(y), x.dtype)


def _step(x: Tensor, at_zero: Tensor) -> Tensor:
    return select(x == 0, at_zero, select(ew.isnan(x), x, cast(x > 0, x.dtype)))


def _skipping_nan(limit: Callable[[Tensor, Tensor], Tensor]) -> Kernel:
    return lambda x, y: select(ew.isnan(x), y, select(ew.isnan(y), x, limit(x, y)))


def _log_add_exp2(x: Tensor, y: Tensor) -> Tensor:
    return ew.logaddexp(x * math.log(2), y * math.log(2)) / math.log(2)


def _spacing(x: Tensor) -> Tensor:
    # NumPy's float16 steps upwards, and its other floats away from zero.
    goes_down = (x < 0) & (x.dtype is not dtypes.float16)
    away = ew.nextafter(x, select(goes_down, cast(x * 0 - math.inf, x.dtype), math.inf))
    return select(ew.isinf(x), math.nan, away - x)


def _count_bits(x: Tensor) -> Tensor:
    x = cast(x, dtypes.uint8) if x.dtype is dtypes.bool else abs(x)
    return op("PopulationCount", x, shape=known_shape(x))


def _power_of_two(exponent: Tensor) -> Tensor:
    """Returns a `float64` with these bits for an exponent, which must be within -1022 to 1023."""
    return op("Bitcast", (exponent + 1023) << 52, shape=known_shape(exponent), type=dtypes.float64)


def _scaled(x: Tensor, exponent: Tensor) -> Tensor:
    """Returns `x * 2**exponent` in `float64`. No one factor could reach across the whole range."""
    exponent = ew.clip(cast(exponent, dtypes.int64), -3000, 3000)
    third = exponent // 3
    scaled = cast(x, dtypes.float64) * _power_of_two(third) * _power_of_two(third)
    return scaled * _power_of_two(exponent - 2 * third)


def _as_float(name: str, x: Any) -> Tensor:
    (x,) = promoted(name, x)
    if not is_inexact(x) and x.device is not None and x.device._context.has_numpy_dtypes:
        return cast(x, numpy_loop("sqrt", x.dtype))
    return inexact(name, x, real=True)


def ldexp(x1: Any, x2: Any, /) -> Tensor:
    """Returns `x1 * 2**x2`, for an integer `x2`."""
    x, (exponent,) = _as_float("ldexp", x1), promoted("ldexp", x2)
    if is_inexact(exponent):
        raise InvalidTypeError(f"ldexp: the exponent must be an integer, not {exponent.dtype}")
    return cast(_scaled(x, exponent), x.dtype)


def frexp(x: Any, /) -> tuple[Tensor, Tensor]:
    """Returns a fraction from 0.5 up to 1, and the exponent that `ldexp` makes `x` of it with."""
    x = _as_float("frexp", x)
    wide = cast(x, dtypes.float64)
    is_tiny = abs(wide) < 2.0**-1000  # A subnormal number's bits do not give its exponent.
    field = (bits(select(is_tiny, wide * 2.0**64, wide)) >> 52) & 0x7FF
    exponent = select(ew.isfinite(x) & (x != 0), field - 1022 - is_tiny * 64, 0)
    return cast(_scaled(wide, -exponent), x.dtype), cast(exponent, dtypes.int32)


def modf(x: Any, /) -> tuple[Tensor, Tensor]:
    """Returns the fractional and the whole part, each with the sign of `x`."""
    x = _as_float("modf", x)
    whole = ew.trunc(x)
    return ew.copysign(select(ew.isinf(x), 0, x - whole), x), whole


def divmod(x1: Any, x2: Any, /) -> tuple[Tensor, Tensor]:
    """Returns `x1 // x2` and `x1 % x2`."""
    return ew.floor_divide(x1, x2), ew.remainder(x1, x2)


def float_power(x1: Any, x2: Any, /) -> Tensor:
    """Returns `x1 ** x2`, computed in doubles."""
    return as_default(ew.pow(doubles(x1), doubles(x2)), operand(x1), operand(x2))


def _floating(name: str, kernel: Callable[..., Tensor], kinds: str = "float") -> Unary:
    return Unary(name, {kinds: _widely(kernel)}, floating=True)


BITWISE_COUNT = Unary("bitwise_count", {EXACT: _count_bits})
CBRT = _floating("cbrt", _cube_root)
DEGREES = _floating("degrees", lambda x: x * (180 / math.pi))
EXP2 = _floating("exp2", lambda x: 2.0**x, INEXACT)
FABS = _floating("fabs", abs)
RADIANS = _floating("radians", lambda x: x * (math.pi / 180))
RINT = Unary("rint", {INEXACT: ew.round}, floating=True)
SPACING = Unary("spacing", {"float": _spacing}, floating=True)
FMAX = Binary("fmax", {"float": _skipping_nan(ew.maximum), EXACT: ew.maximum})
FMIN = Binary("fmin", {"float": _skipping_nan(ew.minimum), EXACT: ew.minimum})
FMOD = Guarded("fmod", {REAL: _truncated_remainder}, zero_for_zero)
GCD = Binary("gcd", {INTEGER: _greatest_divisor})
LCM = Binary("lcm", {INTEGER: _least_multiple})
HEAVISIDE = Binary("heaviside", {"float": _step}, floating=True)
LOGADDEXP2 = Binary("logaddexp2", {"float": _widely(_log_add_exp2)}, floating=True)
