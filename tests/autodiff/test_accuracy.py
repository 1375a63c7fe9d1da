"""Gradients that sum many parts in 16 bits, and gradients at zero."""

import numpy as np
import pytest

import teletensor as tt

pytestmark = pytest.mark.usefixtures("ctx")
BOTH = pytest.mark.parametrize("wrap", [lambda f: f, tt.function], ids=["eager", "traced"])
COUNT = 4096


def many_uses(w):
    return tt.stack([w * 1 for _ in range(COUNT // 8)])


def in_a_loop(w):
    def turn(i, total):
        return i + 1, total + w.astype(tt.float32)

    return tt.while_loop(lambda i, _: i < COUNT // 8, turn, (0, tt.zeros(w.shape)))[1]


SPREADERS = {
    "gather": (lambda w: w[tt.zeros(COUNT, tt.int64)], COUNT),
    "gather columns": (lambda w: w[:, tt.arange(2 * COUNT) % 2], COUNT),
    "two arrays": (lambda w: w[tt.zeros(2 * COUNT, tt.int64), tt.arange(2 * COUNT) % 2], COUNT),
    "add": (lambda w: w + tt.zeros((COUNT, 2), w.dtype), COUNT),
    "multiply": (lambda w: w * tt.ones((COUNT, 2), w.dtype), COUNT),
    "where": (lambda w: tt.where(tt.ones((COUNT, 2), tt.bool), w, 0), COUNT),
    "broadcast_to": (lambda w: tt.broadcast_to(w, (COUNT, 2)), COUNT),
    "tile": (lambda w: tt.tile(w, (COUNT, 1)), COUNT),
    "repeat": (lambda w: tt.repeat(w, COUNT, axis=0), COUNT),
    "pad": (lambda w: tt.pad(w, ((COUNT - 1, 0), (0, 0)), mode="edge"), COUNT),
    "assignment": (lambda w: written(tt.zeros((COUNT, 2), w.dtype), w), COUNT),
    "BiasAdd": (
        lambda w: tt.raw_ops.BiasAdd(value=tt.zeros((COUNT, 2), w.dtype), bias=w[0]),
        COUNT,
    ),
    "conv2d": (
        lambda w: tt.nn.conv2d(tt.ones((COUNT, 1, 1, 1), w.dtype), w.reshape(1, 1, 1, 2)),
        COUNT,
    ),
    "many uses": (many_uses, COUNT // 8),
    "a loop": (in_a_loop, COUNT // 8),
}


def written(x, value):
    x[...] = value
    return x


@pytest.mark.long
@BOTH
@pytest.mark.parametrize("dtype", [tt.bfloat16, tt.float16])
@pytest.mark.parametrize("case", SPREADERS)
def test_a_16_bit_gradient_counts_every_part(wrap, dtype, case):
    spread, expected = SPREADERS[case]
    gradient = wrap(tt.grad(lambda w: spread(w).astype(tt.float32).sum()))(tt.ones((1, 2), dtype))
    assert gradient.dtype is dtype
    assert gradient.astype(tt.float32).tolist() == [[expected] * 2]


@pytest.mark.long
@BOTH
@pytest.mark.parametrize("dtype", [tt.float32, tt.float64, tt.bfloat16, tt.complex64])
@pytest.mark.parametrize(
    "function",
    [
        tt.linalg.vector_norm,
        lambda x: tt.linalg.vector_norm(x, axis=0, ord=3),
        lambda x: tt.linalg.vector_norm(x, ord=0.5),
        tt.linalg.matrix_norm,
        tt.linalg.norm,
        lambda x: tt.std(x + 3),
        lambda x: (x + 3).std(axis=1, ddof=1),
    ],
)
def test_the_gradient_at_a_corner_is_zero(wrap, dtype, function):
    assert not wrap(tt.grad(function))(tt.zeros((2, 3), dtype)).astype(tt.bool).any()


@BOTH
@pytest.mark.parametrize(
    "function",
    [
        lambda x: tt.linalg.vector_norm(x, axis=1, ord=3),
        lambda x: tt.linalg.vector_norm(x, axis=1),
        lambda x: tt.grad(lambda x: tt.linalg.vector_norm(x))(x) * tt.arange(4),
        lambda x: x.std(axis=1),
        lambda x: tt.cumulative_prod(x, axis=1) * tt.arange(1, 5),
        lambda x: tt.cumulative_prod(x, axis=0),
    ],
)
def test_gradients_beside_zeros_match_central_differences(wrap, function):
    x = np.array([[2.0, 0.0, 3.0, 0.5], [0.0, 1.5, 0.0, -2.0], [1.0, -2.0, 3.0, 4.0]])
    assert tt.check_gradients(wrap(function), [x]).error < 1e-5
