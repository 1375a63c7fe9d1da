import operator

import numpy as np
import pytest

import teletensor as tt

pytestmark = pytest.mark.usefixtures("ctx")

DTYPES = [np.dtype(code) for code in "?bhilBHILefdFD"]
BINARY = "add sub mul truediv floordiv mod pow matmul and_ or_ xor lshift rshift eq ne lt le gt ge"


def sample(dtype, shape, low):
    return np.random.default_rng(0).integers(low, 5, shape).astype(dtype)


def assert_like(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    np.testing.assert_allclose(actual.numpy(), expected, rtol=2e-3)


@pytest.mark.parametrize("name", BINARY.split())
def test_binary_operators_match_numpy(name):
    function = getattr(operator, name)
    for dtype in DTYPES:
        a, b = sample(dtype, (2, 3), -4), sample(dtype, (3,), 1)
        try:
            expected = function(a, b)
            if name == "truediv" and dtype.kind in "biu":
                expected = expected.astype(np.float32)
        except TypeError:
            expected = None
        refused = (dtype.kind == "c" and name in ("lt", "le", "gt", "ge")) or (
            dtype.kind == "b" and name in ("floordiv", "mod", "pow", "lshift", "rshift")
        )
        if expected is None or refused:
            with pytest.raises(TypeError, match=dtype.name):
                function(tt.asarray(a), tt.asarray(b))
        else:
            for x, y in ((tt.asarray(a), tt.asarray(b)), (a, tt.asarray(b)), (tt.asarray(a), b)):
                assert_like(function(x, y), expected)


@pytest.mark.parametrize("function", [operator.neg, operator.pos, operator.abs])
def test_unary_operators_match_numpy(function):
    for dtype in DTYPES[1:]:
        a = sample(dtype, 5, -4)
        for _ in range(2):  # The second call takes the remembered plan.
            assert_like(function(tt.asarray(a)), function(a))


def test_mixed_dtypes_promote_as_in_numpy():
    for first in DTYPES:
        for second in DTYPES:
            a, b = sample(first, 3, 0), sample(second, 3, 1)
            assert_like(tt.asarray(a) * tt.asarray(b), a * b)


@pytest.mark.parametrize(
    ("dtype", "scalar", "expected"),
    [
        (tt.int8, 2, tt.int8),
        (tt.float16, 2.5, tt.float16),
        (tt.bfloat16, 2, tt.bfloat16),
        (tt.float32, np.float64(2), tt.float32),
        (tt.uint8, np.int64(2), tt.uint8),
        (tt.int64, 2.5, tt.float32),
        (tt.int32, np.float64(2.5), tt.float64),
        (tt.bool, 2, tt.int64),
        (tt.float64, 2j, tt.complex128),
        (tt.float32, np.array(2.0), tt.float64),
    ],
)
def test_scalars_take_the_tensors_dtype_if_it_is_wide_enough(dtype, scalar, expected):
    x = tt.asarray([1], dtype)
    for result in (x * scalar, scalar * x, x * scalar):
        assert result.dtype == expected
        assert result.numpy()[0] == scalar


def test_scalars_that_are_equal_but_not_the_same():
    one = tt.asarray(1.0)
    assert [float(one / zero) for zero in (0.0, -0.0, 0.0)] == [np.inf, -np.inf, np.inf]


def test_a_scalar_out_of_range():
    x = tt.asarray([200], tt.uint8)
    assert [bool(x < 300), bool(x == -56)] == [True, False]
    assert not tt.asarray(16777217) == 16777216.0  # noqa: SIM201
    with pytest.raises(OverflowError, match="uint8"):
        x + 300


def test_shifting_by_the_whole_width():
    x = np.array([255], np.uint8)
    assert [int(tt.asarray(x) << 8), int(tt.asarray(x) >> 9)] == [0, 0]


@pytest.mark.parametrize("left", [(3,), (2, 3), (4, 2, 3), (5, 1, 2, 3), (0, 3)])
@pytest.mark.parametrize("right", [(3,), (3, 2), (4, 3, 1)])
def test_matmul_shapes_whether_or_not_the_client_knows_them(ctx, left, right):
    a, b = sample(np.float32, left, -4), sample(np.float32, right, -4)

    def forms(array):
        return tt.asarray(array), tt.raw_ops.Identity(input=array)

    results = [x @ y for x in forms(a) for y in forms(b)]
    assert results[0].shape == (a @ b).shape
    assert ctx.stats().round_trips == 0
    for result in results:
        assert_like(result, a @ b)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x @ x, r"matmul: inner dimensions differ: \(2, 3\) and \(2, 3\)"),
        (lambda x: x @ 2, "matmul: operands need at least one axis"),
        (lambda x: x + np.ones(2), r"add: shapes do not broadcast: \(2, 3\) and \(2,\)"),
        (lambda x: x + "a", "no common dtype"),
        (lambda x: ~x, "bitwise_invert: .* not float32"),
        (lambda x: x.__iadd__(1j), "cannot store complex64 in place in float32"),
        (lambda x: x.__iadd__(np.ones((2, 1, 1))), r"cannot store shape \(2, 2, 3\)"),
    ],
)
def test_mistakes_are_raised_at_the_call(ctx, call, message):
    with pytest.raises(tt.errors.InvalidArgumentError, match=message):
        call(tt.asarray(np.ones((2, 3), np.float32)))
    assert ctx.stats().round_trips == 0


def test_in_place_operators_are_seen_through_every_name():
    x = alias = tt.asarray([1.0])
    earlier = x * 1
    x += np.array([2.0])
    assert (float(alias), alias.dtype, float(earlier)) == (3, tt.float32, 1)


def test_other_types_are_left_to_python():
    x = tt.asarray(1)
    assert (x == None) is False  # noqa: E711
    with pytest.raises(TypeError, match="unsupported operand"):
        x + object()
