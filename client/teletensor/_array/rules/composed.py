"""Elementwise kernels that TensorFlow lacks, or gets wrong at the edges.

Each takes tensors of one dtype that it is meant for.
"""

import math
from collections.abc import Callable

from teletensor._array.rules.broadcasting import Kernel, select
from teletensor._array.rules.ops import cast, constant, known_shape, op
from teletensor._array.rules.promotion import complex_of, real_of, widened
from teletensor._array.rules.sizes import broadcast_op, common_sizes, expanded, shape_vector
from teletensor._core.tensor import Tensor
from teletensor._wire import dtypes

_BITS = {2: dtypes.int16, 4: dtypes.int32, 8: dtypes.int64}


def bits(x: Tensor) -> Tensor:
    """A float's bits, as a signed integer."""
    return op("Bitcast", x, shape=known_shape(x), type=_BITS[x.dtype.itemsize])


def real_part(x: Tensor) -> Tensor:
    return broadcast_op("Real", x, Tout=real_of(x.dtype))


def imaginary_part(x: Tensor) -> Tensor:
    return broadcast_op("Imag", x, Tout=real_of(x.dtype))


def magnitude(x: Tensor) -> Tensor:
    return broadcast_op("ComplexAbs", x, Tout=real_of(x.dtype))


def make_complex(real: Tensor, imaginary: Tensor) -> Tensor:
    return broadcast_op("Complex", real, imaginary, Tout=complex_of(real.dtype))


def by_parts(name: str, combine: Callable[[Tensor, Tensor], Tensor] = make_complex) -> Kernel:
    return lambda x: combine(
        broadcast_op(name, real_part(x)), broadcast_op(name, imaginary_part(x))
    )


def everywhere(value: bool) -> Kernel:
    return lambda x: op("Fill", shape_vector(x), constant(value, dtypes.bool), shape=known_shape(x))


def shift(name: str) -> Kernel:
    # TensorFlow shifts by at most one bit less than the width.
    return lambda x, count: select(count < 8 * x.dtype.itemsize, broadcast_op(name, x, count), 0)


def complex_log(x: Tensor) -> Tensor:
    # The kernel squares the parts, and gives NaN where that overflows.
    direct, size = broadcast_op("Log", x), broadcast_op("Log", magnitude(x))
    return select(
        abs(size) < 1,
        direct,
        make_complex(size, broadcast_op("Atan2", imaginary_part(x), real_part(x))),
    )


def logarithm(base: float) -> Kernel:
    def kernel(x: Tensor) -> Tensor:
        if (
            x.dtype._kind == "complex"
        ):  # Complex division would mix an infinite part into the other.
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
    # The kernel mishandles infinities, and is needed only near 0.
    return select(magnitude(x) < 0.5, broadcast_op("Log1p", x), complex_log(x + 1))


def complex_expm1(x: Tensor) -> Tensor:
    near = broadcast_op("Expm1", x) + 0  # The standard has no negative zero here.
    return select(magnitude(x) < 0.5, near, broadcast_op("Exp", x) - 1)


def float_remainder(x: Tensor, y: Tensor) -> Tensor:
    result = broadcast_op("FloorMod", x, y)
    return select(result == 0, select(y < 0, constant(-0.0, x.dtype), 0), result)


def float_floor_divide(x: Tensor, y: Tensor) -> Tensor:
    """The kernel rounds the quotient first, so that 1 // 0.1 would not agree with 1 % 0.1."""
    rough = broadcast_op("FloorDiv", x, y)
    exact = broadcast_op("Round", (x - broadcast_op("FloorMod", x, y)) / y)
    return select(broadcast_op("IsFinite", exact) & (exact != rough), exact, rough)


def sign_bit(x: Tensor) -> Tensor:
    return bits(x) < 0


def copy_sign(x: Tensor, sign: Tensor) -> Tensor:
    return select(sign_bit(x) != sign_bit(sign), -x, x)


def truncate(x: Tensor) -> Tensor:
    return select(x < 0, broadcast_op("Ceil", x), broadcast_op("Floor", x))


def hypotenuse(x: Tensor, y: Tensor) -> Tensor:
    return cast(magnitude(make_complex(widened(x), widened(y))), x.dtype)


def log_add_exp(x: Tensor, y: Tensor) -> Tensor:
    first = x >= y
    larger, smaller = select(first, x, y), select(first, y, x)
    gap = select(broadcast_op("IsInf", x) & (x == y), 0, smaller - larger)
    return larger + broadcast_op("Log1p", broadcast_op("Exp", gap))


def unit_direction(x: Tensor) -> Tensor:
    size = magnitude(x)
    return select(size == 0, 0, make_complex(real_part(x) / size, imaginary_part(x) / size))


def next_half(x: Tensor, towards: Tensor) -> Tensor:
    """`nextafter` for 16-bit floats, by stepping their bits."""
    stepped = bits(x) + select((x < towards) == (x > 0), constant(1, dtypes.int16), -1)
    stepped = select(x == 0, (bits(towards) & -0x8000) | 1, stepped)
    result = op("Bitcast", stepped, shape=known_shape(stepped), type=x.dtype)
    return select((x < towards) | (x > towards), result, select(x == towards, towards, x + towards))


def at_full_size(name: str, *inputs: Tensor) -> Tensor:
    """For an op that does not broadcast."""
    dims = common_sizes(name, inputs)
    return broadcast_op(name, *(expanded(each, dims) for each in inputs))


def as_truth(name: str) -> Kernel:
    return lambda *inputs: broadcast_op(name, *(cast(each, dtypes.bool) for each in inputs))
