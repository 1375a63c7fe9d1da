import collections
import copy
import dataclasses

import ml_dtypes
import numpy as np
import pytest

import teletensor as tt
from tests.support.ops import Gate, failing

pytestmark = pytest.mark.usefixtures("ctx")

DTYPES = [*"?bhilBHILefdFD", ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ml_dtypes.int4]


@pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: np.dtype(dtype).name)
def test_every_dtype_and_layout_goes_up_across_and_down(ctx, dtype):
    small = (np.arange(24).reshape(2, 3, 4) % 7).astype(dtype)
    large = np.resize(small, (1100, 1000))
    arrays = [small, small[1, 2, 3], small[:, :0], small.T, small[::-1, :, ::2], large, large.T]
    if isinstance(dtype, str):
        arrays += [each.astype(each.dtype.newbyteorder()) for each in (small, large)]
    for array in arrays:
        x = tt.asarray(array)
        assert (x.dtype, x.shape, x.ndim) == (np.dtype(dtype), array.shape, array.ndim)
        assert x.nbytes == array.nbytes
        result = tt.raw_ops.Identity(input=x).to_device(ctx.devices[1]).numpy()
        assert (result.dtype, result.shape) == (np.dtype(dtype), array.shape)
        assert result.tobytes() == np.asarray(array, dtype).tobytes()
        assert result.flags.writeable


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ("café", "café".encode()),
        ([b"a\0", b""], [b"a\0", b""]),
        (np.array([["a"], ["bc"]]), [[b"a"], [b"bc"]]),
        (np.array([b"x"]), [b"x"]),
        (np.empty((0, 2), object), []),
        ([b"y" * 3_000_000, b"z"], [b"y" * 3_000_000, b"z"]),
    ],
    ids=range(6),
)
def test_strings(ctx, data, expected):
    x = tt.raw_ops.Identity(input=tt.asarray(data)).to_device(ctx.devices[1])
    assert x.dtype == tt.string
    assert x.numpy().tolist() == expected


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        (1.5, tt.float32),
        ([1, 2], tt.int64),
        ([True], tt.bool),
        ([[1, 2.5]], tt.float32),
        (1j, tt.complex64),
        ([], tt.float32),
        (range(3), tt.int64),
        (np.float64(1), tt.float64),
        ([np.float32(1), 2.0], tt.float32),
        ([np.float64(1), 2.0], tt.float64),
        ([np.zeros(2, np.int8)] * 2, tt.int8),
        (np.array([1, 2], object), tt.int64),
    ],
)
def test_default_dtypes(data, dtype):
    x = tt.asarray(data)
    assert x.dtype == dtype
    np.testing.assert_array_equal(x.numpy(), np.asarray(data, dtype), strict=True)


def test_default_float(cluster):
    with tt.connect(cluster, default_float=np.float64):
        assert tt.asarray(0.1).numpy() == np.float64(0.1)
        assert (tt.asarray(1) / 3).dtype == tt.float64


def test_a_dtype_converts():
    assert tt.asarray([1.5], dtype=tt.bfloat16).numpy().dtype == ml_dtypes.bfloat16
    assert tt.asarray(np.array([1.9]), np.int8).numpy().tolist() == [1]
    assert tt.asarray(tt.asarray([2]), dtype="float16").numpy().dtype == np.float16
    assert tt.asarray([], dtype=tt.string).numpy().shape == (0,)


def test_lists_of_tensors_are_joined_remotely(ctx):
    x = tt.asarray(2.0, device=ctx.devices[1])
    joined = tt.asarray([[x, 1], [3, x + 2]])
    assert (joined.device, joined.shape, ctx.stats().round_trips) == (x.device, (2, 2), 0)
    assert joined.numpy().tolist() == [[2, 1], [3, 4]]


@pytest.mark.parametrize(
    ("data", "dtype", "builtin", "message"),
    [
        ([[1, 2], [3]], None, ValueError, "ragged"),
        ([[1, 2], 3], tt.int8, ValueError, "ragged"),
        ([["a"], ["b", "c"]], None, ValueError, "ragged"),
        ([np.zeros(2), np.zeros(3)], None, ValueError, "ragged"),
        (["a", 1], None, TypeError, "int and str"),
        (None, None, TypeError, "NoneType"),
        ({"a": 1}, None, TypeError, "dict"),
        (2**70, None, OverflowError, "does not fit"),
        (300, tt.uint8, OverflowError, "does not fit"),
        # On Apple silicon and Windows, a long double is a float64.
        pytest.param(
            np.zeros(1, np.longdouble), None, TypeError, "no dtype", marks=pytest.mark.linux
        ),
        (np.zeros(1, "M8[s]"), None, TypeError, "no dtype"),
        ("1", tt.float32, TypeError, "strings to float32"),
        (1, tt.string, TypeError, "string"),
        (np.array([1j]), tt.float32, TypeError, "imaginary"),
        (np.ma.array([1, 2], mask=[0, 1]), None, TypeError, "mask"),
        (1, "flaot", TypeError, "not a dtype"),
    ],
)
def test_bad_data(data, dtype, builtin, message):
    with pytest.raises(tt.errors.InvalidArgumentError, match=message) as caught:
        tt.asarray(data, dtype)
    assert isinstance(caught.value, builtin)


@pytest.mark.parametrize("size", [3, 100_000, 1_000_000])
@pytest.mark.parametrize("device", [None, "/job:localhost"])
def test_values_are_snapshots_in_both_directions(size, device):
    array = np.ones(size, np.float32)
    x = tt.asarray(array, device=device)
    y = tt.asarray(0.0) + array
    array[:] = 5
    x.numpy()[:] = 7
    assert (x.numpy() == 1).all()
    assert (y.numpy() == 1).all()


def test_fetch_gets_a_nest_in_one_round_trip(ctx):
    Pair = collections.namedtuple("Pair", "a b")
    Box = dataclasses.make_dataclass("Box", ["item"], frozen=True)
    near, far = tt.asarray(1) + 1, tt.asarray(np.ones(10**6), device=ctx.devices[1]) + 1
    before = ctx.stats().round_trips
    result = tt.fetch({"pair": Pair(near, [far, "text"]), "box": Box(near), "none": None})
    assert ctx.stats().round_trips == before + 1
    assert result["pair"].a == result["box"].item == 2
    assert (result["pair"].b[0] == 2).all()
    assert (result["pair"].b[1], result["none"]) == ("text", None)


def test_python_conversions():
    assert (int(tt.asarray(2.7)), float(tt.asarray([3])), bool(tt.asarray(0))) == (2, 3.0, False)
    assert "abc"[tt.asarray(1)] == "b"
    with pytest.raises(ValueError, match=r"one element .* \(2,\)"):
        bool(tt.asarray([1, 2]))


@pytest.mark.cpu_only
def test_repr():
    assert repr(tt.asarray([1, 2]) + 1) == (
        "Tensor([2, 3], shape=(2,), dtype=int64, "
        'device="/job:worker/replica:0/task:0/device:CPU:0")'
    )


def test_repr_of_a_gigabyte_moves_little(ctx):
    x = tt.raw_ops.Fill(dims=[256, 1024, 1024], value=1 / 3)
    ctx.sync()
    before = ctx.stats().bytes_received
    text = repr(x)
    assert ctx.stats().bytes_received - before < 2000
    assert "0.33333334, ..." in text
    assert "shape=(256, 1024, 1024)" in text


def test_repr_neither_raises_nor_hangs(ctx):
    assert "InvalidArgumentError: Reshape" in repr(failing())
    gate = Gate()
    x = gate.block()
    assert "<pending>" in repr(x)
    gate.open()
    ctx.close()
    assert "closed" in repr(x)


def test_a_copy_stays_remote_and_is_independent(ctx):
    x = tt.asarray([1.0])
    twin = copy.deepcopy({"x": x})["x"]
    x += 1
    assert ctx.stats().round_trips == 0
    assert (twin.device, float(twin), float(x)) == (x.device, 1, 2)
