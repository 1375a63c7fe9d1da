"""TensorFlow's stateless random kernels, spelled out in ops that XLA can compile.

XLA has no kernels for 64-bit seeds, and turns bits into floats in another way. It does give the
same Philox bits for a key and a counter. So a seed gives the same numbers here as eagerly, but for
the rounding of normal ones.
"""

import math
from collections.abc import Callable

from teletensor._array.rules.ops import cast, constant, known_shape, op, ops
from teletensor._array.rules.sizes import Size, flattened, reshaped, static, vector
from teletensor._array.slicing import along, head
from teletensor._core.tensor import Tensor
from teletensor._wire import dtypes
from teletensor._wire.dtypes import DType

PHILOX = 1
_SEEDING_KEY = 0x02461E29_3EC8F720  # With which TensorFlow scrambles a seed.
_FRACTION_BITS = {dtypes.bfloat16: 7, dtypes.float16: 10, dtypes.float32: 23, dtypes.float64: 52}
_LEAST_UNIFORM = 1e-7  # Its logarithm is taken.


def _philox(dims: list[Size], key: Tensor, counter: Tensor, dtype: DType) -> Tensor:
    """Makes random integers with the Philox generator, from this key and counter."""
    inputs = vector(dims), key, counter, constant(PHILOX, dtypes.int32)
    return op("StatelessRandomUniformFullIntV2", *inputs, shape=static(dims), dtype=dtype)


def key_and_counter(seed: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the key and the counter that TensorFlow derives from a seed of two int64s."""
    words = op("Bitcast", seed, shape=(2,), type=dtypes.uint64)
    mixed = _philox([2], constant([_SEEDING_KEY], dtypes.uint64), words, dtypes.uint64)
    return along(mixed, 0, 0, 1), mixed * constant([0, 1], dtypes.uint64)


def _bits(dims: list[Size], seed: Tensor, dtype: DType) -> Tensor:
    """Makes random integers from `seed`."""
    return _philox(dims, *key_and_counter(seed), dtype)


def _uniform(dims: list[Size], seed: Tensor, dtype: DType) -> Tensor:
    """Makes uniform numbers from 0 up to 1, with random bits as their fraction."""
    count = _FRACTION_BITS[dtype]
    if dtype is dtypes.float64:  # The first of its two words is the high one.
        bits = _bits(dims, seed, dtypes.uint64)
        bits, working = (bits << 32) | (bits >> 32), dtypes.float64
    else:
        bits, working = _bits(dims, seed, dtypes.uint32), dtypes.float32
    return cast(cast(bits & (2**count - 1), working) * 2.0**-count, dtype)


def _normal(dims: list[Size], seed: Tensor, dtype: DType) -> Tensor:
    """Makes normal numbers by the Box-Muller transform, which turns two uniform ones into two."""
    total = math.prod(dims)
    working = dtype if dtype is dtypes.float64 else dtypes.float32
    pairs = _uniform([(total + 1) // 2, 2], seed, working)
    shape = (known_shape(pairs) or ())[:1]
    first, second = ops("Unpack", pairs, shapes=[shape] * 2, num=2, axis=1)
    first = op("Maximum", first, constant(_LEAST_UNIFORM, working), shape=shape)
    radius = op("Sqrt", op("Log", first, shape=shape) * -2, shape=shape)
    angle = second * (2 * math.pi)
    columns = [op(name, angle, shape=shape) * radius for name in ("Sin", "Cos")]
    values = flattened(op("Pack", columns, shape=known_shape(pairs), axis=1))
    return cast(reshaped(head(values, total), dims), dtype)


def _truncated_normal(dims: list[Size], seed: Tensor, dtype: DType) -> Tensor:
    """Makes normal numbers from -2 to 2. They are not the eager kernel's, which draws again."""
    working = dtype if dtype is dtypes.float64 else dtypes.float32
    shares = (_uniform(dims, seed, working) * 2 - 1) * math.erf(math.sqrt(2))
    return cast(op("Erfinv", shares, shape=static(dims)) * math.sqrt(2), dtype)


# Each takes the sizes, a seed of two int64s, and the dtype.
KERNELS: dict[str, Callable[[list[Size], Tensor, DType], Tensor]] = {
    "StatelessRandomUniformFullInt": _bits,
    "StatelessRandomUniform": _uniform,
    "StatelessRandomNormal": _normal,
    "StatelessTruncatedNormal": _truncated_normal,
}
