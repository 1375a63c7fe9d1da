"""`tt.special`, `tt.nn` and `tt.random`."""

import numpy as np
import pytest
import scipy.special
import scipy.stats

import teletensor as tt
from teletensor._array import special

pytestmark = pytest.mark.usefixtures("ctx")

GRID = np.array([-40, -7.5, -2, -1, -0.3, 0, 1e-3, 0.45, 0.5, 1, 1.5, 3, 12.5, 60, np.nan])
POSITIVE = GRID[6:]
ARGUMENTS = {
    "polygamma": (np.array([[0.0], [1], [3]]), POSITIVE),
    "zeta": (POSITIVE[3:, None], POSITIVE[:-1]),
    "gammainc": (POSITIVE[:, None], GRID),
    "gammaincc": (POSITIVE[:, None], GRID),
    "betainc": (POSITIVE[:, None, None], POSITIVE[:, None], GRID),
    "betaln": (POSITIVE[:, None], POSITIVE),
    "stdtr": (POSITIVE[:, None], GRID),
    "xlogy": (GRID[:, None], GRID),
    "xlog1py": (GRID[:, None], GRID),
}


@pytest.mark.parametrize("name", special.__all__)
def test_special_functions_are_scipys(ctx, name):
    arguments = ARGUMENTS.get(name, (GRID,))
    actual = getattr(tt.special, name)(*map(tt.asarray, arguments))
    assert ctx.stats().round_trips == 0
    expected = getattr(scipy.special, name)(*arguments)
    np.testing.assert_allclose(tt.fetch(actual), expected, rtol=1e-7, atol=1e-300)


rng = np.random.default_rng(0)
X, IMAGES, FILTERS = (rng.normal(size=s).astype("f") for s in ((3, 4), (2, 7, 6, 3), (3, 2, 3, 5)))
LABELS = np.array([3, 0, 1])
NN_CASES = [
    ("relu", (X,), {}, lambda tf: tf.nn.relu(X)),
    ("sigmoid", (X,), {}, lambda tf: tf.nn.sigmoid(X)),
    ("gelu", (X,), {}, lambda tf: tf.nn.gelu(X)),
    ("gelu", (X,), {"approximate": True}, lambda tf: tf.nn.gelu(X, approximate=True)),
    ("softmax", (IMAGES,), {"axis": 1}, lambda tf: tf.nn.softmax(IMAGES, axis=1)),
    ("log_softmax", (X * 99,), {}, lambda tf: tf.nn.log_softmax(X * 99)),
    ("bias_add", (X, X[0]), {}, lambda tf: tf.nn.bias_add(X, X[0])),
    ("one_hot", (LABELS,), {"depth": 4, "axis": 0}, lambda tf: tf.one_hot(LABELS, 4, axis=0)),
    (
        "layer_norm",
        (X, X[0], X[1]),
        {},
        lambda tf: tf.nn.batch_normalization(
            X, *tf.nn.moments(tf.constant(X), 1, keepdims=True), X[1], X[0], 1e-5
        ),
    ),
    ("conv2d", (IMAGES, FILTERS), {}, lambda tf: tf.nn.conv2d(IMAGES, FILTERS, 1, "VALID")),
    (
        "conv2d",
        (IMAGES, FILTERS),
        {"strides": (2, 3), "padding": "same"},
        lambda tf: tf.nn.conv2d(IMAGES, FILTERS, (2, 3), "SAME"),
    ),
    (
        "conv2d",
        (IMAGES, FILTERS),
        {"padding": 1, "dilations": 2},
        lambda tf: tf.nn.conv2d(IMAGES, FILTERS, 1, [[0, 0], [1, 1], [1, 1], [0, 0]], dilations=2),
    ),
    ("max_pool2d", (IMAGES,), {}, lambda tf: tf.nn.max_pool2d(IMAGES, 2, 2, "VALID")),
    (
        "max_pool2d",
        (IMAGES,),
        {"ksize": 3, "strides": 2, "padding": "SAME"},
        lambda tf: tf.nn.max_pool2d(IMAGES, 3, 2, "SAME"),
    ),
    (
        "cross_entropy",
        (X, LABELS),
        {},
        lambda tf: tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(LABELS, X)),
    ),
    (
        "cross_entropy",
        (X, scipy.special.softmax(-X, 1)),
        {"reduction": "none"},
        lambda tf: tf.nn.softmax_cross_entropy_with_logits(tf.nn.softmax(-X), X),
    ),
]


@pytest.mark.long
@pytest.mark.parametrize(("name", "inputs", "options", "reference"), NN_CASES)
def test_nn_functions_are_tensorflows(ctx, tf, name, inputs, options, reference):
    actual, expected = getattr(tt.nn, name)(*map(tt.asarray, inputs), **options), reference(tf)
    assert (actual.shape, actual.dtype, ctx.stats().round_trips) == (expected.shape, tt.float32, 0)
    np.testing.assert_allclose(actual.numpy(), expected, rtol=1e-4, atol=1e-5)


def draws(generator):
    return [
        generator.normal(size=5),
        generator.uniform(size=5),
        generator.integers(1000, size=5),
        generator.permutation(20),
        generator.normal(size=5),
    ]


def test_a_seed_gives_one_stream_whatever_else_runs(ctx, cluster):
    first = draws(tt.random.default_rng(7))
    assert ctx.stats().round_trips == 0
    with tt.connect(cluster[::-1]):
        generator = tt.random.default_rng(7)
        other = tt.fetch(draws(tt.random.default_rng(8)))
        again = tt.fetch(draws(generator))
    first = tt.fetch(first)
    assert all(map(np.array_equal, first, again))
    assert not any(map(np.array_equal, first, other))
    assert not np.array_equal(first[0], first[-1])


@pytest.mark.parametrize(
    ("draw", "distribution"),
    [
        (lambda g: g.normal(3, 2, 5000), scipy.stats.norm(3, 2)),
        (lambda g: g.normal(tt.ones(5000), dtype=tt.float64), scipy.stats.norm(1)),
        (lambda g: g.standard_normal(5000), scipy.stats.norm()),
        (lambda g: g.uniform(-1, 4, (50, 100)), scipy.stats.uniform(-1, 5)),
        (lambda g: g.random(5000), scipy.stats.uniform()),
        (lambda g: g.integers(-(10**6), 10**6, 5000), scipy.stats.uniform(-1e6, 2e6)),
        (
            lambda g: g.integers(3 * 2**62, size=5000, dtype="uint64"),
            scipy.stats.uniform(0, 3.0 * 2**62),
        ),
    ],
)
def test_distributions(draw, distribution):
    sample = draw(tt.random.default_rng(0)).numpy().ravel().astype(float)
    assert scipy.stats.kstest(sample, distribution.cdf).pvalue > 0.001


def test_integer_bounds_and_permutations():
    generator = tt.random.default_rng(0)
    assert set(generator.integers(-1, 1, 200, tt.int8, endpoint=True).tolist()) == {-1, 0, 1}
    assert set(generator.integers(tt.asarray(2), size=200).tolist()) == {0, 1}
    rows = np.arange(40).reshape(20, 2).tolist()
    shuffled = generator.permutation(tt.asarray(rows)).tolist()
    assert shuffled != rows == sorted(shuffled)
    with pytest.raises(ValueError, match="does not fit in uint8"):
        generator.integers(300, dtype=tt.uint8)


def test_large_arguments_and_narrow_floats():
    big = np.float32(1e6)
    assert float(tt.special.gammaincc(tt.asarray(big), big)) == pytest.approx(0.49987, abs=1e-4)
    assert float(tt.special.gammainc(tt.asarray(big), big)) == pytest.approx(0.50013, abs=1e-4)
    assert float(tt.special.erf(tt.asarray(np.inf, tt.float64))) == 1
    assert float(tt.einsum("i->", tt.ones(5000, tt.float16))) == 5000
    assert float(tt.nn.softmax(tt.zeros(70_000, tt.float16))[0]) > 0
