"""Results that were once wrong only at a million rows, in 16 bits, or past 2**53."""

import operator

import numpy as np
import pytest

import teletensor as tt
from tests.array.test_namespace import without_dimensions

pytestmark = pytest.mark.usefixtures("ctx")
WAYS = pytest.mark.parametrize(
    "wrap",
    [lambda f: f, tt.function, tt.function(jit_compile=True)],
    ids=["eager", "traced", "compiled"],
)
LONG = [
    ((1_000_003,), 0),
    ((200_003, 3), 0),
    ((3, 200_003), 1),
    ((2, 50_001, 3), 1),
    ((2_001, 3, 10, 10), (0, 2, 3)),
    ((30, 2, 301, 2, 31), (0, 2, 4)),
    ((101, 3, 100), (0, 2)),
    ((700, 700), None),
    ((1 << 20,), 0),
    ((65_536, 4), 0),
]


def roundings(actual, exact):
    """The largest error, in units of the last place."""
    return float(np.max(np.abs(actual - exact) / np.abs(exact))) / np.finfo(actual.dtype).eps


def exact_sum(array, axis):
    """NumPy's pairwise sum in extended precision, which needs the terms side by side."""
    axes = range(array.ndim) if axis is None else np.atleast_1d(axis)
    terms = np.moveaxis(array, axes, range(-len(axes), 0))
    terms = terms.astype(np.result_type(array, np.longdouble), order="C")
    return terms.reshape(*terms.shape[: -len(axes)], -1).sum(axis=-1)


@pytest.mark.long
@WAYS
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64])
def test_long_sums_are_within_a_few_roundings_along_any_axes(wrap, dtype):
    for shape, axis in LONG:
        # Equal terms are the hard case, as their rounding errors all lean one way.
        array = np.full(shape, 0.1, dtype)
        array.flat[::7] = 0.3
        total, mean = wrap(lambda x, axis: (x.sum(axis), x.mean(axis, keepdims=True)))(
            tt.asarray(array), axis
        )
        exact = exact_sum(array, axis)
        assert (total.dtype, mean.dtype) == (array.dtype, array.dtype)
        assert roundings(total.numpy(), exact) < 4, shape
        assert mean.shape == array.mean(axis, keepdims=True).shape
        assert roundings(mean.numpy().squeeze(axis), exact * exact.size / array.size) < 4, shape


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("wrap", [lambda f: f, tt.function], ids=["eager", "traced"])
def test_so_are_sums_of_unknown_length(wrap, dtype):
    array = np.full((300_001, 2), 0.1, dtype)
    found = wrap(lambda x: (x[x > 0].sum(), x[x[:, 0] > 0].mean(axis=0)))(tt.asarray(array))
    assert roundings(found[0].numpy(), exact_sum(array, None)) < 4
    assert roundings(found[1].numpy(), exact_sum(array, 0) / len(array)) < 4


@pytest.mark.parametrize("wrap", [lambda f: f, tt.function], ids=["eager", "traced"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_long_sums_keep_infinities_and_nan(wrap, dtype):
    array = np.ones((5_001, 4), dtype)
    array[-1, :3], array[0, 2] = (np.inf, np.nan, np.inf), -np.inf
    found = wrap(lambda x: (x.sum(axis=0), x[x[:, 3] > 0].sum(axis=0)))(tt.asarray(array))
    for each in found:
        np.testing.assert_array_equal(each.numpy(), [np.inf, np.nan, np.nan, 5_001])


def test_a_long_sum_has_the_same_bits_at_every_turn_of_a_loop():
    x = tt.random.default_rng(0).uniform(size=(3_000, 2))
    totals = [((x * 2 + 1) * 3 - 1).sum(axis=0) * 1 + 0 for _ in range(400)]
    assert len({each.tobytes() for each in tt.fetch(totals)}) == 1


@WAYS
def test_statistics_of_integers_are_taken_exactly(wrap):
    pixels = tt.full((1_000_000, 3), 201, dtype=tt.uint8)
    mean, std = wrap(lambda x: (x.mean(axis=0), x.std(axis=0)))(pixels)
    assert (mean.dtype, mean.tolist(), std.tolist()) == (tt.float32, [201] * 3, [0] * 3)
    for dtype, base in (np.int64, 1_700_000_000), (np.uint32, 4 * 10**9), (np.uint16, 65_000):
        array = np.array([base, base + 10, base + 21], dtype)
        found = wrap(lambda x: (x.std(), x.var(ddof=1)))(tt.asarray(array))
        expected = array.std(), array.var(ddof=1)
        for actual, exact in zip(tt.fetch(found), expected, strict=True):
            np.testing.assert_allclose(actual, np.float32(exact), rtol=5e-7, strict=True)
    times = tt.asarray([1_700_000_000, 1_700_000_010])
    assert wrap(lambda x: tt.nn.layer_norm(x, eps=0))(times).tolist() == pytest.approx([-1, 1])
    assert float(wrap(tt.mean)(tt.asarray([2**40 + 3, -(2**40)]))) == 1.5
    assert float(wrap(tt.linalg.vector_norm)(tt.full(16, 2**62))) == 2.0**64


@pytest.mark.parametrize("dtype", [tt.float16, tt.float32, tt.float64, tt.complex64])
@pytest.mark.parametrize("count", [3, 7, 100, 100_003])
def test_equal_values_have_no_deviation_and_no_gradient(dtype, count):
    value, gradient = tt.value_and_grad(tt.std)(tt.full(count, 0.1, dtype))
    assert not value and not gradient.any()


@pytest.mark.long
@pytest.mark.parametrize("shape", [(4_200_003,), (3, 1_400_001), (1, 2100, 2001), (70_001, 61)])
def test_sums_that_widen_a_large_tensor_in_pieces(shape):
    array = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    x = tt.asarray(array)
    for axis in None, 0, -1:
        for name in "sum", "count_nonzero", "mean":
            expected = getattr(np, name)(array, axis=axis, keepdims=axis == 0)
            found = getattr(tt, name)(x, axis=axis, keepdims=axis == 0)
            np.testing.assert_array_equal(found.numpy(), expected.astype(found.dtype), strict=True)


def test_long_dot_products():
    x = tt.full(4_000_000, 0.1)
    m, odd = x.reshape(2000, 2000), tt.full(5_000_003, 0.1)
    assert float(odd @ odd) == pytest.approx(5_000_003 * float(np.float32(0.1)) ** 2, rel=1e-6)
    products = [x @ x, tt.dot(x, x), tt.vecdot(x, x), tt.linalg.vector_norm(x) ** 2, x[x > 0] @ x]
    products += [tt.tensordot(m, m), tt.einsum("ij,ji", m, m), tt.einsum("ij->", m * m)]
    for product in products:
        assert float(product) == pytest.approx(4e6 * float(np.float32(0.1)) ** 2, rel=1e-6)
    with pytest.raises(ValueError, match="lengths differ"):
        (x[:1][x[:1] > 0] @ x).numpy()
    halves = tt.asarray([300, -300, 1], dtype=tt.float16)
    assert float(tt.vecdot(halves, abs(halves))) == 1


SIGNED = [-(2**63), -1, 0, 2**53, 2**53 + 1, 2**63 - 1]
UNSIGNED = [0, 2**53, 2**53 + 2, 2**63 - 1, 2**63, 2**64 - 1]


@WAYS
def test_signed_and_unsigned_integers_compare_exactly(wrap):
    names = ["eq", "ne", "lt", "le", "gt", "ge"]
    small = [-1, 0, 5]
    for first, second in (SIGNED, UNSIGNED), (UNSIGNED, SIGNED), (small, UNSIGNED):
        types = [
            tt.uint64 if x is UNSIGNED else tt.int8 if x is small else tt.int64
            for x in (first, second)
        ]

        def compare(a, b):
            table = [getattr(operator, name)(a[:, None], b) for name in names]
            return table, tt.isin(a, b), tt.searchsorted(a, b), tt.searchsorted(a, b, side="right")

        table, among, left, right = wrap(compare)(*map(tt.asarray, (first, second), types))
        for name, found in zip(names, table, strict=True):
            assert found.tolist() == [
                [getattr(operator, name)(a, b) for b in second] for a in first
            ]
        assert among.tolist() == [a in second for a in first]
        assert left.tolist() == [sum(a < b for a in first) for b in second]
        assert right.tolist() == [sum(a <= b for a in first) for b in second]


def test_numbers_and_arrays_keep_their_values_in_a_comparison():
    x = tt.asarray([2**53 + 1, 2**24 + 1, -1])
    assert (x == np.array(2**53, np.uint64)).tolist() == [False] * 3
    assert (x < np.uint64(2**63)).tolist() == [True] * 3
    assert tt.isin(tt.asarray([2**63, 2**63 + 1], tt.uint64), [2**63 + 1]).tolist() == [False, True]
    assert (tt.asarray([0], tt.uint64) > np.int64(-1)).tolist() == [True]
    assert not tt.isin(x, float(2**24)).any() and not tt.isin(x, 2**70).any()
    assert int(tt.searchsorted(x[1:2], float(2**24), side="right")) == 0
    assert (tt.asarray([0.1], tt.float64) == [0.1]).tolist() == [True]


@pytest.mark.parametrize("shape", [(2, 2, 0), (2, 0, 2), (0, 2, 2)])
def test_arrays_index_a_tensor_that_turns_out_to_be_empty(shape):
    array, pair = np.zeros(shape), [0, 1]
    key = tuple(pair if size else slice(None) for size in shape)
    x = without_dimensions(array)
    assert x[key].numpy().shape == array[key].shape
    x[key] = 1
    assert x.numpy().shape == shape
    assert not tt.linalg.vector_norm(x, ord=np.inf)
    full = without_dimensions(np.zeros((2, 2, 2)))
    with pytest.raises(IndexError):
        full[[0, 0], [0, 2]].numpy()


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("fft", lambda x: tt.fft.fft(x, n=2**31)),
        ("irfft", lambda x: tt.fft.irfft(x, n=2**31)),
        ("one_hot", lambda x: tt.nn.one_hot(x.astype(tt.int32), 2**31)),
        ("tile", lambda x: tt.tile(x, 2**63)),
        ("tile", lambda x: tt.tile(x, 2**62)),
        ("repeat", lambda x: tt.repeat(x, 2**62)),
        ("repeat", lambda x: tt.repeat(x, [2**62] * 4)),
        ("pad", lambda x: tt.pad(x, 2**62)),
        ("pad", lambda x: tt.pad(x, 2**70, mode="edge")),
        ("zeros", lambda x: tt.zeros(2**63)),
    ],
)
def test_a_size_past_a_kernels_limit_names_the_function(name, call):
    with pytest.raises(tt.errors.InvalidArgumentError, match=f"{name}: .* and the limit is"):
        call(tt.ones(4))


def test_a_scalar_zero_keeps_its_sign_after_the_other_zero():
    one = tt.asarray(1.0, tt.float64)
    for zero in (0.0, -0.0, 0.0):
        x = tt.asarray(zero, tt.float64)
        assert np.signbit(tt.fetch([x // one, one // x])).tolist() == [np.signbit(zero)] * 2
