"""What `numpy="fetch"`, `"remote"` and `"strict"` each do."""

import pickle
import warnings

import numpy as np
import pytest
import scipy.special

import teletensor as tt
from teletensor.errors import InvalidArgumentError
from tests.support.ops import this_line

VALUES = np.array([3.0, 1, 2, 2])
LARGE = 1 << 18


@pytest.fixture
def remote(cluster):
    with tt.connect(cluster, numpy="remote") as context:
        yield context


def test_the_variable_and_the_argument(cluster, monkeypatch):
    monkeypatch.setenv("TELETENSOR_NUMPY", " Remote ")
    for options, dtype in [
        ({}, "float64"),
        ({"numpy": "fetch"}, "float32"),
        ({"default_float": "f4"}, "float32"),
    ]:
        with tt.connect(cluster, **options):
            assert tt.ones(1).dtype == dtype
    monkeypatch.setenv("TELETENSOR_NUMPY", "yes")
    with pytest.raises(InvalidArgumentError, match='TELETENSOR_NUMPY must be "fetch"'):
        tt.connect(cluster)


@pytest.mark.parametrize(
    ("call", "kind"),
    [
        *[(x, tt.Tensor) for x in ("np.sum(x)", "np.cumsum(x)", "np.take(x, [1])", "np.flip(x)")],
        *[(x, np.ndarray) for x in ("np.cumprod(x)", "np.sort(x)", "np.searchsorted(x, [2])")],
        *[(x, np.ndarray) for x in ("np.take(x, [9], mode='wrap')", "np.compress([1], x)")],
        *[
            (x, np.ndarray)
            for x in ("np.argpartition(x, 1)", "np.concatenate([x, x])", "np.diag(x)")
        ],
        ("np.median(x)", np.float64),
        ("np.allclose(x, x)", bool),
    ],
)
def test_fetch_keeps_the_released_types(ctx, call, kind):
    found, expected = (eval(call, {"np": np, "x": x}) for x in (tt.asarray(VALUES), VALUES))
    assert isinstance(found, kind)
    np.testing.assert_array_equal(found, expected)


def test_fetch_keeps_the_released_dtypes(ctx):
    x = tt.asarray(np.arange(3, dtype=np.int16))
    found = (
        x * np.int64(4),
        np.rint(x),
        np.fabs(x),
        tt.sqrt(x),
        x / x,
        tt.median(x),
        tt.interp(x, x, x),
    )
    assert [each.dtype for each in found] == [tt.int16] * 3 + [tt.float32] * 4
    (z := tt.asarray([1j])).imag[0] = 5
    assert z.item() == 1j


def test_the_warning_names_the_call_once_for_each_line(ctx):
    x = tt.ones(LARGE + 1)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            np.median(x[:10])
            np.median(x), (first := this_line())
            np.linalg.norm(x)
            np.cumprod(x)
            np.asarray(x)
    names = [str(each.message).partition(" fetched 1.0 MiB")[0] for each in caught]
    assert names == ["np.median", "np.linalg.norm", "np.cumprod", "np.array or np.asarray"]
    assert (caught[0].filename, caught[0].lineno) == (__file__, first)
    assert all('numpy="remote"' in str(each.message) for each in caught)


NO_REMOTE_FORM = [
    "np.pad(x, 1, 'reflect', reflect_type='odd')",
    "np.histogram(x, 'stone')[0]",
    "np.linalg.qr(x[None], 'raw')[0]",
    "np.max(x * 1j)",
    "np.emath.sqrt(x - 2)",
    "np.add(x, 1, out=np.zeros(4))",
    "np.sum(x, out=np.zeros(()))",
    "np.concatenate([x, np.ma.masked_array([1], [True])])",
    "special.wofz(x)",
]


@pytest.mark.parametrize("call", NO_REMOTE_FORM)
def test_what_has_no_remote_form_warns_or_raises(cluster, call):
    def run(x):
        return eval(call, {"np": np, "special": scipy.special, "x": x})

    with warnings.catch_warnings(action="ignore"):
        expected = run(VALUES)
    with tt.connect(cluster, numpy="remote"), pytest.warns(Warning) as caught:
        np.testing.assert_array_equal(run(tt.asarray(VALUES)), expected, strict=True)
    assert " fetched " in str(caught[0].message)
    with tt.connect(cluster, numpy="strict"), pytest.raises(TypeError, match='numpy="strict"'):
        run(tt.asarray(VALUES))


def test_a_result_that_numpy_computed_goes_to_out(remote):
    z, out = tt.asarray([1j, 2]), tt.zeros(2, complex)
    with pytest.warns(UserWarning, match="np.maximum fetched"):
        assert np.maximum(z, 1, out=out) is out
    assert out.tolist() == [1, 2]


def test_strict_allows_what_the_program_asks_for(strict):
    x = tt.asarray([2.0])
    for implicit in np.asarray, np.array, lambda x: np.zeros(1).__setitem__(..., x):
        with pytest.raises(TypeError, match="would fetch a tensor"):
            implicit(x)
    assert x.numpy() == tt.fetch(x) == x.item() == x.tolist()[0] == int(x) == float(x) == 2
    assert bool(x) and "2" in repr(x) and f"{x[0]:.1f}" == "2.0"
    assert pickle.loads(pickle.dumps(x)).item() == 2


def test_an_unknown_keyword_is_never_ignored(strict):
    x = tt.ones((2, 2))
    for call in (
        lambda: tt.sort(x, order="a"),
        lambda: tt.zeros(2, order="F"),
        lambda: tt.median(x, what=1),
        lambda: tt.exp(x, what=1),
        lambda: np.matmul(x, x, axes=[(0, 1)] * 3),
    ):
        with pytest.raises(TypeError):
            call()


def test_dtype_follows_the_casting_rule(strict):
    x = tt.ones(2)
    for call in (np.add, np.matmul, np.clip):
        with pytest.raises(TypeError, match="same_kind"):
            call(x, x, *[x] * (call is np.clip), dtype=int)
    assert np.add(x, 0.6, dtype=int, casting="unsafe").tolist() == [1, 1]


def test_real_and_imag_are_views(remote):
    z = tt.asarray([[1 + 2j, 3j]])
    real, imag = z.real, np.imag(z.T)
    real[0, 1] = 7
    imag *= 2
    z += 1
    assert (z.tolist(), real.tolist(), imag.tolist()) == ([[2 + 4j, 8 + 6j]], [[2, 8]], [[4], [6]])


def test_splits_and_flips_are_views(remote):
    x = tt.zeros((2, 4))
    np.split(x, 2, 1)[1][...] = 1
    np.rot90(x)[0] += 1
    np.atleast_3d(x)[0, 0] = 5
    assert x.tolist() == [[5, 0, 1, 2], [0, 0, 1, 2]]


def test_dtypes_have_numpys_attributes():
    assert [x.kind for x in (tt.bool, tt.int8, tt.uint8, tt.bfloat16, tt.complex64)] == [*"biufc"]
    assert tt.float32.type is np.float32 and tt.float32(0.1) == np.float32(0.1)
