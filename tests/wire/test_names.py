import contextlib
import pickle
import re

import grpc
import numpy as np
import pytest
from hypothesis import given, strategies as st

import teletensor as tt
from teletensor._wire import dtypes
from teletensor._wire.addresses import parse_address
from teletensor._wire.device_names import parse_device_name


@pytest.mark.parametrize(
    "name",
    [
        "/job:worker/replica:0/task:1/device:CPU:0",
        "/job:ps/task:12",
        "/task:1/device:GPU:3",
        "/cpu:1",
        "GPU:0",
        "/job:w/device:CPU:*",
        "",
    ],
)
def test_device_names_read_as_in_tensorflow(tf, name):
    spec = tf.DeviceSpec.from_string(name)
    expected = (spec.job, spec.replica, spec.task, spec.device_type, spec.device_index)
    assert parse_device_name(name) == expected


@pytest.mark.parametrize("name", ["/job:", "/task:x", "/task:0/task:1", "/cpu:0/gpu:0", "/a b"])
def test_a_malformed_device_name_is_quoted(name):
    with pytest.raises(tt.errors.InvalidArgumentError, match=name):
        parse_device_name(name)


@given(st.text("/:jobtaskdevicCPU019*[]. "))
def test_any_text_gives_a_name_or_our_error(text):
    with contextlib.suppress(tt.errors.Error):
        name = parse_device_name(text)
        assert name.matches(name)
    with contextlib.suppress(tt.errors.Error):
        address = parse_address(text)
        assert parse_address(str(address)) == address


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("box:1", "box:1"),
        (" grpc://gpu-box.lan:7200/ ", "gpu-box.lan:7200"),
        ("box", "box:7100"),
        ("[::1]:9", "[::1]:9"),
        ("::1", "[::1]:7100"),
        ("GRPC://box : 1,", "box:1"),
        ("unix:/run/a b.sock", "unix:/run/a b.sock"),
        ("unix:///run/a", "unix:/run/a"),
        ("unix:7100", "unix:7100"),
    ],
)
def test_addresses_as_typed(text, expected):
    assert str(parse_address(text)) == expected


@pytest.mark.parametrize(
    "text", ["", "7100", "box:", "box:0", "box:99999", "http://box:1", 7100, "::1:7100", "[1:2]:3"]
)
def test_bad_addresses(text):
    with pytest.raises(tt.errors.InvalidArgumentError, match=re.escape(repr(text))):
        parse_address(text)


def test_dtypes_are_tensorflows(tf):
    for code, dtype in dtypes._BY_CODE.items():
        assert tf.as_dtype(code).name == dtype.name
        assert dtypes.as_dtype(tf.as_dtype(code)) is dtype


def test_dtypes_compare_by_value():
    assert tt.float32 == np.float32
    assert np.dtype("float32") == tt.float32
    assert tt.float32 != np.float64
    assert tt.float32.__name__ == np.float32.__name__
    assert tt.float64 != None  # noqa: E711  NumPy's own dtype says that they are equal.
    assert {np.dtype("int8"): 1}[tt.int8] == 1
    assert np.zeros(1, tt.uint16).dtype == np.uint16
    assert pickle.loads(pickle.dumps(tt.bfloat16)) is tt.bfloat16


def test_every_status_code_has_an_error():
    for code in set(grpc.StatusCode) - {grpc.StatusCode.OK}:
        cls = getattr(tt.errors, code.name.title().replace("_", "") + "Error")
        assert issubclass(cls, tt.errors.Error)
        assert cls("text").code is code


def test_worker_errors_survive_pickling():
    error = pickle.loads(pickle.dumps(tt.errors.WorkerLostError("gone", "box:1")))
    assert isinstance(error, tt.errors.UnavailableError)
    assert (str(error), error.address) == ("gone", "box:1")
