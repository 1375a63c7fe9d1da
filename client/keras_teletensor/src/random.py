"""`keras.random`. On a CPU, seeded uniform and normal numbers are the TensorFlow backend's."""

from collections.abc import Sequence
from typing import Any

from keras.src.backend.common import standardize_dtype
from keras.src.random.seed_generator import (
    SeedGenerator as SeedGenerator,
    draw_seed,
    make_default_seed as make_default_seed,
)

import teletensor as tt
from keras_teletensor.src.tensors import cast, convert_to_tensor, floats, remote
from teletensor import Tensor

Shape = Sequence[int]


def seed_dtype() -> str:
    return "int64"


def _generator(seed: Any) -> tt.random.Generator:
    return tt.random.from_key(draw_seed(seed) % (2**31 - 2))  # As TensorFlow's backend folds it.


def normal(
    shape: Shape, mean: Any = 0.0, stddev: Any = 1.0, dtype: Any = None, seed: Any = None
) -> Tensor:
    dtype = standardize_dtype(dtype)
    return _generator(seed).normal(remote(mean), remote(stddev), shape, dtype=dtype)


def truncated_normal(
    shape: Shape, mean: Any = 0.0, stddev: Any = 1.0, dtype: Any = None, seed: Any = None
) -> Tensor:
    dtype = standardize_dtype(dtype)
    return _generator(seed).truncated_normal(remote(mean), remote(stddev), shape, dtype=dtype)


def uniform(
    shape: Shape, minval: Any = 0.0, maxval: Any = 1.0, dtype: Any = None, seed: Any = None
) -> Tensor:
    dtype = standardize_dtype(dtype)
    return _generator(seed).uniform(remote(minval), remote(maxval), shape, dtype=dtype)


def randint(
    shape: Shape, minval: Any, maxval: Any, dtype: Any = "int32", seed: Any = None
) -> Tensor:
    return cast(_generator(seed).integers(remote(minval), remote(maxval), shape), dtype)


def categorical(logits: Any, num_samples: int, dtype: Any = "int32", seed: Any = None) -> Tensor:
    """Finds each uniform number among the running sums of its row's probabilities."""
    sums = tt.cumsum(tt.nn.softmax(cast(logits, "float64")), -1)
    draws = _generator(seed).random((*sums.shape[:-1], num_samples), "float64") * sums[..., -1:]
    rows = tt.reshape(sums, (-1, sums.shape[-1])), tt.reshape(draws, (-1, num_samples))
    found = tt.vmap(lambda row, own: tt.searchsorted(row, own, side="right"))(*rows)
    return cast(tt.reshape(found, draws.shape), dtype)


def dropout(inputs: Any, rate: Any, noise_shape: Any = None, seed: Any = None) -> Tensor:
    x = floats(inputs)
    if isinstance(rate, int | float) and rate in (0, 1):  # These draw no seed.
        return tt.zeros_like(x) if rate else x
    if noise_shape is not None:
        noise_shape = [x.shape[axis] if n is None else n for axis, n in enumerate(noise_shape)]
    return tt.nn.dropout(x, remote(rate), _generator(seed), noise_shape=noise_shape)


def shuffle(x: Any, axis: int = 0, seed: Any = None) -> Tensor:
    x = convert_to_tensor(x)
    order = tt.argsort(_generator(seed).random(x.shape[axis], "float32"))
    return tt.take(x, order, axis)


def gamma(shape: Shape, alpha: Any, dtype: Any = None, seed: Any = None) -> Tensor:
    return cast(_generator(seed).gamma(remote(alpha), size=shape), dtype)


def beta(shape: Shape, alpha: Any, beta: Any, dtype: Any = None, seed: Any = None) -> Tensor:
    return cast(_generator(seed).beta(remote(alpha), remote(beta), shape), dtype)


def binomial(
    shape: Shape, counts: Any, probabilities: Any, dtype: Any = None, seed: Any = None
) -> Tensor:
    return cast(_generator(seed).binomial(remote(counts), remote(probabilities), shape), dtype)
