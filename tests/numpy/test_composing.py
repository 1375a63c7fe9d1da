"""NumPy's functions under tapes, in traces, on meshes, and at a real size."""

import numpy as np
import pytest

import teletensor as tt

pytestmark = pytest.mark.usefixtures("strict")
RNG = np.random.default_rng(0)
CALLS = """
np.median(x, 0)
np.nanquantile(x, [0.3, 0.9], axis=1)
np.nanmean(np.where(x > 1, np.nan, x), 0) + np.nanstd(np.where(x > 1, np.nan, x))
np.average(x, 0, weights=x[:, 0] ** 2)
np.nancumsum(x, 0)
np.gradient(x, axis=0, edge_order=2)
np.trapezoid(x, axis=0)
np.interp(x, np.linspace(-9, 9, 5), x[:5, 0])
np.convolve(x[:, 0], x[0])
np.polyval(x[0], x)
np.linalg.lstsq(x[:, 1:], x[:, 0])[0]
np.lib.stride_tricks.sliding_window_view(x, 3, 0).max(-1)
np.fmax(x, 0) + np.cbrt(x) + np.sinc(x) + np.nan_to_num(x)
np.maximum.accumulate(x)
np.logaddexp.reduce(x)
np.bincount((x[:, 0] > 0).astype(int), x[:, 1], 2)
np.kron(x[:2], x[2:4]) + np.trace(x)
np.insert(np.delete(x, 1, 0), [2, 0], 1.0, 0)
""".strip().splitlines()
each_call = pytest.mark.parametrize("call", CALLS)


def function_of(call):
    return eval(f"lambda x: {call}", {"np": np})


def assert_close(found, expected):
    np.testing.assert_allclose(found.numpy(), expected, rtol=1e-7, atol=1e-9, strict=True)


@each_call
def test_gradients_match_differences_of_numpys_results(call):
    f, x, step = function_of(call), RNG.normal(size=(7, 3)), RNG.normal(size=(7, 3))
    weights = RNG.normal(size=f(x).shape)
    gradient = tt.grad(lambda x: (f(x) * weights).sum())(tt.asarray(x))
    expected = ((f(x + 1e-7 * step) - f(x - 1e-7 * step)) * weights).sum() / 2e-7
    assert float((gradient * step).sum()) == pytest.approx(expected, rel=1e-4, abs=1e-6)


@each_call
def test_traced(call):
    f, x = function_of(call), RNG.normal(size=(7, 3))
    assert_close(tt.function(f)(tt.asarray(x)), f(x))


@pytest.mark.filterwarnings("ignore:.* gathers a")
@each_call
def test_on_a_mesh(strict, call):
    f, x = function_of(call), RNG.normal(size=(11, 3))
    assert_close(f(tt.asarray(x, device=tt.Mesh(strict.devices))), f(x))


@pytest.mark.long
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int32])
@pytest.mark.parametrize(
    "call",
    [
        'np.nanmean(x,dtype="f8")',
        "np.median(x)",
        "np.percentile(x,[1,99.9])",
        "np.unique(x,return_counts=True)[1]",
        "np.bincount(x.astype(int))",
        "np.convolve(x,x[:3])",
        'np.histogram(x,"sturges")[0]',
        'np.nanstd(x*np.float64(1),dtype="f8")',
        "np.interp(x,[0,50],[1,2])",
        "np.maximum.accumulate(x)",
        "np.setdiff1d(x,x[:100])",
    ],
)
def test_a_million_elements(strict, call, dtype):
    f, x = function_of(call), (RNG.random(1_000_000) * 50).astype(dtype)
    before, found = strict.stats().bytes_received, f(tt.asarray(x))
    strict.sync()
    assert strict.stats().bytes_received - before < 20_000
    expected = np.asarray(f(x))
    rtol = (
        2 * np.finfo(expected.dtype).eps
        if expected.dtype.itemsize < 8 and expected.dtype.kind == "f"
        else 1e-7
    )
    np.testing.assert_allclose(found.numpy(), expected, rtol=rtol, strict=True)
