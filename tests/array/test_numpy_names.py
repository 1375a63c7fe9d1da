"""NumPy's names and habits that the standard lacks, in whole statements run both ways."""

import inspect
import pickle
from typing import Any

import numpy as np
import pytest

import teletensor as tt
from teletensor._array import elementwise
from teletensor._core.nest import leaves

REAL = "int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64"


@pytest.fixture
def ctx(cluster):
    with tt.connect(cluster, default_float=tt.float64) as context:
        yield context


def assert_identical(ours, theirs):
    for got, expected in zip(leaves(tt.fetch(ours)), leaves(theirs), strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)


def run(source, xp):
    """The values of `x`, `y` and `z` after the statements."""
    scope = {"xp": xp, "np": np, "x": xp.arange(12.0).reshape(3, 4).copy(), "y": xp.ones(4)}
    exec(source, scope)
    return [scope[name] for name in "xyz" if name in scope]


@pytest.mark.parametrize(
    "source",
    [
        "assert xp.multiply(x, x, x) is x",
        "assert xp.negative(y, out=(x,)) is x",
        "z = x[1]; xp.add(x[:-1], x[1:], out=x[1:]); xp.sqrt(z, x.T[:, 0])",
        "z = x > 3; xp.logical_not(z, z); xp.less(x[0], 2, out=y)",
        "z = xp.zeros(4, xp.float32); xp.divide(y, 3, z)",
        "z = np.zeros(4); assert xp.add(y, y, out=z) is z",
        "assert xp.clip(x, 2, 5, out=x) is x and np.round(y / 3, 1, out=y) is y",
        "assert xp.outer(x[:, 0], y, out=x) is x and xp.add.outer(x[:, 1], y, out=x) is x",
        "x = x[x > 4]; xp.power(x, 2, x)",
        "x.shape = 12",
        "x.shape = (2, -1); x[1] = 0",
        "y = x[1]; z = x.T[::2]; x.shape = (2, 6); x += 1; y *= 2; z[1] = -1; x.shape = -1; y += 1",
        "y = x[1:]; z = y[0]; y.shape = 8; y[::3] = 0; x += 1; z *= 2",
        "y, z = x[:2]; del x; y.shape = z.shape = (2, 2); y[0] = z[1]",
        "x = x[1:]; x.shape = 8; x[0] = 9; y = x.reshape(2, 4); y += 1",
        "x = x.T * 2; x.shape = (2, 2, 3); y = x.ravel(); y[0] = 7",
        "x = x[x > 3]; y = x[1:]; x.shape = (2, 4); y[0] = 0",
        "x = y[:1].copy(); x.shape = (); z = x; x += 1",
        "x = xp.mgrid[0:2, 1:8:3]; y = xp.mgrid[:3]; z = xp.mgrid[4:0:-1,]",
        "x = xp.mgrid[-1:1:7j, 0:2]; y = xp.mgrid[0.1:1:1j]; z = xp.mgrid[0:1:0.25, 2:2, 0:1:0j]",
        "x, y, z = xp.ogrid[0:2, 0:1:4j, np.int64(1) : 3]",
        "x, y = xp.ogrid[:2, :3]; z = xp.ogrid[0.5:3]",
        "x = xp.ndarray((2, 3), np.int8); y = xp.ndarray(2); x[:] = y[:] = 1",
        "x = xp.ndarray((2, 3), order='F'); x[:] = 1; y = x.T.ravel(); y[1] = 5",
    ],
)
def test_statements_do_what_numpys_do(ctx, source):
    assert_identical(run(source, tt), run(source, np))


def test_a_shape_that_needs_a_copy_is_refused(ctx):
    for x in (tt.ones((2, 3)).T, tt.Variable(tt.ones((3, 2)))):
        with pytest.raises(AttributeError, match=r"use x.reshape"):
            x.shape = 6
        assert x.shape == (3, 2)
    with pytest.raises(ValueError, match="cannot make 6 elements"):
        tt.ones(6).shape = 4


def test_every_tensor_is_an_ndarray(ctx):
    x = tt.ones(2)
    assert all(isinstance(each, tt.ndarray) for each in (x, x[1:], tt.Variable(x), tt.ndarray(0)))
    assert not isinstance(np.ones(2), tt.ndarray | list)
    assert issubclass(tt.Variable, tt.ndarray)
    assert tt.ndarray[Any, Any].__origin__ is tt.ndarray


def test_every_binary_function_has_outer_and_is_still_a_function():
    for name in elementwise.__all__:
        function = getattr(tt, name)
        assert pickle.loads(pickle.dumps(function)) is function
        is_binary = next(iter(inspect.signature(function).parameters)) == "x1"
        assert hasattr(function, "outer") == is_binary, name


@pytest.mark.parametrize("dtype", REAL.split())
def test_histograms_have_numpys_bits(ctx, dtype):
    rng = np.random.default_rng(1)
    spread = rng.uniform(0.3, 99, 500).astype(dtype)
    edges = np.histogram_bin_edges(spread, 37)
    beside = np.concatenate([edges, np.nextafter(edges, 0)[1:], np.nextafter(edges, 200)[:-1]])
    data = np.concatenate([spread, beside.astype(dtype)])
    weights = rng.integers(0, 3, data.shape).astype(dtype)
    for array, options in [
        (data, {"bins": 37}),
        (data, {"bins": 1}),
        (data, {"bins": 37, "weights": weights}),
        (data, {"bins": 7, "range": (10.1, 50), "density": True}),
        (data, {"bins": 7, "range": (np.float64(10.1), np.int8(50))}),
        (data, {"bins": 2, "range": (3, 3)}),
        (data, {"bins": edges, "weights": weights}),
        (data, {"bins": [-np.inf, 0.3, 20, 20, 50, 50]}),
        (data, {"bins": range(0, 300, 40), "density": True}),
        (data[:1], {}),
        (data[:0], {"bins": 3}),
    ]:
        assert_identical(tt.histogram(array, **options), np.histogram(array, **options))
    x = tt.asarray(data)
    assert_identical(tt.histogram(x, 9, (0, x.max())), np.histogram(data, 9, (0, data.max())))
    assert_identical(tt.histogram(x[x > 100], 2), np.histogram(data[:0], 2))


def test_histograms_leave_out_what_is_not_in_range(ctx):
    data = np.array([np.nan, -np.inf, np.inf, 1e300, -1e300, 0.0, -0.0, 1.0, 0.5])
    for bins in (2, [0, 0.5, 1]):
        assert_identical(tt.histogram(data, bins, (0, 1)), np.histogram(data, bins, (0, 1)))
    assert tt.histogram([True, False, True], 2)[0].tolist() == [1, 2]
    assert tt.histogram(tt.arange(4, dtype=tt.bfloat16), 2)[0].tolist() == [2, 2]


def test_covariance_is_as_wide_as_the_default_float(ctx, cluster):
    narrow = np.random.default_rng(0).normal(size=(3, 9)).astype(np.float32)
    np.testing.assert_allclose(tt.cov(narrow).numpy(), np.cov(narrow), 1e-12, strict=True)
    with tt.connect(cluster):
        assert tt.cov(narrow).dtype == tt.corrcoef(narrow.astype(np.float16)).dtype == tt.float32
        assert tt.cov(1_700_000_000 + np.arange(3)).item() == 1


def program(xp, x):
    rows, columns = xp.mgrid[0:3, 0:40]
    y = xp.ndarray(x.shape, x.dtype)
    xp.arctan2(x, rows + columns + 1, y)
    y.shape = (6, 20)
    joined = xp.vstack([xp.hstack([y, y]), xp.outer(x[:, 0], x[0]), xp.add.outer(x[:, 1], x[1])])
    return xp.cov(joined), xp.corrcoef(x), xp.histogram(x, 7, weights=x), xp.histogram(x, [0, 1, 2])


@pytest.mark.parametrize("jit_compile", [False, True])
def test_they_work_in_a_trace(ctx, jit_compile):
    x = np.random.default_rng(0).normal(size=(3, 40))
    ours = tt.function(lambda x: program(tt, x), jit_compile=jit_compile)(tt.asarray(x))
    for got, expected in zip(leaves(tt.fetch(ours)), leaves(program(np, x)), strict=True):
        np.testing.assert_allclose(got, expected, 1e-12, strict=True)


def test_a_traced_histogram_has_numpys_bits(ctx):
    x = np.random.default_rng(0).normal(size=300)
    traced = tt.function(lambda x: [tt.histogram(x, bins) for bins in (3, 49, 1000)])
    assert_identical(traced(tt.asarray(x)), [np.histogram(x, bins) for bins in (3, 49, 1000)])


@pytest.mark.long
def test_gradients_pass_through_out_and_an_assigned_shape(ctx):
    x = tt.asarray(np.random.default_rng(0).normal(size=(3, 40)))[:, :]
    assert tt.check_gradients(lambda x: program(tt, x)[0][:2, :2], [x]).error < 1e-5
