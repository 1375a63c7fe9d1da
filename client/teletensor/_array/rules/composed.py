"""Elementwise kernels made of several ops, where TensorFlow has none or gets edge cases wrong.

Each takes tensors of a single dtype, which is one that `kernels.py` lists it for.
"""

import math
from collections.abc import Callable

from teletensor._array.rules.broadcasting import Kernel, select
from teletensor._array.rules.ops import cast, constant, context_of, known_shape, op
from teletensor._array.rules.promotion import complex_of, real_of, widened
from teletensor._array.rules.sizes import broadcast_op, common_sizes, expanded, shape_vector
from teletensor._core.tensor import Tensor
from teletensor._wire import dtypes

_BITS = {2: dtypes.int16, 4: dtypes.int32, 8: dtypes.int64}


def bits(x: Tensor) -> Tensor:
    """Reinterprets a float's bits as a signed integer."""
    return op("Bitcast", x, shape=known_shape(x), type=_BITS[x.dtype.itemsize])


def real_part(x: Tensor) -> Tensor:
    """Returns the real part of a complex tensor."""
    return broadcast_op("Real", x, Tout=real_of(x.dtype))


def imaginary_part(x: Tensor) -> Tensor:
    """Returns the imaginary part of a complex tensor."""
    return broadcast_op("Imag", x, Tout=real_of(x.dtype))


def magnitude(x: Tensor) -> Tensor:
    """Returns the absolute value of a complex tensor."""
    return broadcast_op("ComplexAbs", x, Tout=real_of(x.dtype))


def make_complex(real: Tensor, imaginary: Tensor) -> Tensor:
    """Makes a complex tensor of two real ones."""
    return broadcast_op("Complex", real, imaginary, Tout=complex_of(real.dtype))


def by_parts(name: str, combine: Callable[[Tensor, Tensor], Tensor] = make_complex) -> Kernel:
    """Makes a kernel that runs the op `name` on the real and imaginary parts, and combines them."""
    return lambda x: combine(
        broadcast_op(name, real_part(x)), broadcast_op(name, imaginary_part(x))
    )


def everywhere(value: bool) -> Kernel:
    """Makes a kernel whose answer is `value` for every element."""
    return lambda x: op("Fill", shape_vector(x), constant(value, dtypes.bool), shape=known_shape(x))


def shift(name: str) -> Kernel:
    """Makes a kernel of the shift op `name` that gives 0 for a shift by the whole width or more.

    TensorFlow shifts by at most one bit less than the width.
    """
    return lambda x, count: select(count < 8 * x.dtype.itemsize, broadcast_op(name, x, count), 0)


def complex_log(x: Tensor) -> Tensor:
    """Computes `log`. TensorFlow's kernel squares the parts, and gives NaN if that overflows."""
    direct, size = broadcast_op("Log", x), broadcast_op("Log", magnitude(x))
    return select(
        abs(size) < 1,
        direct,
        make_complex(size, broadcast_op("Atan2", imaginary_part(x), real_part(x))),
    )


def logarithm(base: float) -> Kernel:
    """Makes the kernel of the logarithm to `base`."""

    def kernel(x: Tensor) -> Tensor:
        if x.dtype._kind == "complex":
            # Complex division would mix an infinite part into the other.
            natural = complex_log(x)
            scale = math.log(base)
            return make_complex(real_part(natural) / scale, imaginary_part(natural) / scale)
        result = broadcast_op("Log", cast(x, dtypes.float64)) / math.log(base)
        # Whole powers of the base must come out whole: ceil(log2(n)) depends on it.
        whole = broadcast_op("Rint", result)
        error = select((float(base) ** whole == x) & (whole != result), whole - result, 0)
        return cast(result + broadcast_op("StopGradient", error), x.dtype)

    return kernel


def complex_log1p(x: Tensor) -> Tensor:
    """Computes `log1p`. TensorFlow's kernel mishandles infinities, so it is used only near 0."""
    return select(magnitude(x) < 0.5, broadcast_op("Log1p", x), complex_log(x + 1))


def complex_expm1(x: Tensor) -> Tensor:
    """Computes `expm1`, with TensorFlow's kernel only near 0, where `exp(x) - 1` loses digits."""
    near = broadcast_op("Expm1", x) + 0  # The standard has no negative zero here.
    return select(magnitude(x) < 0.5, near, broadcast_op("Exp", x) - 1)


def float_remainder(x: Tensor, y: Tensor) -> Tensor:
    """Computes `x % y`, in which even a zero has the sign of `y`."""
    result = broadcast_op("FloorMod", x, y)
    return select(result == 0, select(y < 0, constant(-0.0, x.dtype), 0), result)


def float_floor_divide(x: Tensor, y: Tensor) -> Tensor:
    """Computes `x // y` so that it agrees with `x % y`.

    TensorFlow's kernel rounds the quotient first, and so gives 10 for `1 // 0.1`.
    """
    rough = broadcast_op("FloorDiv", x, y)
    exact = broadcast_op("Round", (x - broadcast_op("FloorMod", x, y)) / y)
    result = select(broadcast_op("IsFinite", exact) & (exact != rough), exact, rough)
    if not context_of(x, y).has_numpy_dtypes:
        return result
    # With an infinity, NumPy follows Python, and the standard prefers `floor(x / y)`.
    result = select(broadcast_op("IsInf", y) & (x * y < 0), -1, result)
    return select(broadcast_op("IsInf", x) & (y != 0), math.nan, result)


def zero_for_zero(x: Tensor, y: Tensor, divide: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Divides integers, and gives 0 as NumPy does where the kernel would fail."""
    return select(y == 0, 0, divide(x, select(y == 0, 1, y)))


def far_for_negative(x: Tensor, y: Tensor, move: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Shifts integers. To NumPy a negative count is a huge one, and to the kernel it is 0."""
    return move(x, select(y < 0, 64, y))


def whole_reciprocal(x: Tensor) -> Tensor:
    """Computes `1 / x` for integers, rounded towards zero as NumPy does."""
    return select(abs(x) == 1, x, 0)


def sign_bit(x: Tensor) -> Tensor:
    """Returns whether a float's sign bit is set."""
    return bits(x) < 0


def copy_sign(x: Tensor, sign: Tensor) -> Tensor:
    """Returns the magnitude of `x` with the sign of `sign`."""
    return select(sign_bit(x) != sign_bit(sign), -x, x)


def truncate(x: Tensor) -> Tensor:
    """Rounds floats towards zero."""
    return select(x < 0, broadcast_op("Ceil", x), broadcast_op("Floor", x))


def hypotenuse(x: Tensor, y: Tensor) -> Tensor:
    """Computes `hypot` as a complex number's magnitude, which does not overflow on the way."""
    return cast(magnitude(make_complex(widened(x), widened(y))), x.dtype)


def log_add_exp(x: Tensor, y: Tensor) -> Tensor:
    """Computes `log(exp(x) + exp(y))` from the larger of the two, so that nothing overflows."""
    first = x >= y
    larger, smaller = select(first, x, y), select(first, y, x)
    gap = select(broadcast_op("IsInf", x) & (x == y), 0, smaller - larger)
    return larger + broadcast_op("Log1p", broadcast_op("Exp", gap))


def unit_direction(x: Tensor) -> Tensor:
    """Computes `sign` of a complex tensor: `x / abs(x)`, or 0."""
    size = magnitude(x)
    return select(size == 0, 0, make_complex(real_part(x) / size, imaginary_part(x) / size))


def next_half(x: Tensor, towards: Tensor) -> Tensor:
    """Computes `nextafter` for 16-bit floats, by stepping their bits."""
    stepped = bits(x) + select((x < towards) == (x > 0), constant(1, dtypes.int16), -1)
    stepped = select(x == 0, (bits(towards) & -0x8000) | 1, stepped)
    result = op("Bitcast", stepped, shape=known_shape(stepped), type=x.dtype)
    return select((x < towards) | (x > towards), result, select(x == towards, towards, x + towards))


def at_full_size(name: str, *inputs: Tensor) -> Tensor:
    """Queues an elementwise op that cannot broadcast, by broadcasting its inputs first."""
    dims = common_sizes(name, inputs)
    return broadcast_op(name, *(expanded(each, dims) for each in inputs))


def as_truth(name: str) -> Kernel:
    """Makes a kernel that casts numbers to booleans, and runs the logical op `name` on those."""
    return lambda *inputs: broadcast_op(name, *(cast(each, dtypes.bool) for each in inputs))
