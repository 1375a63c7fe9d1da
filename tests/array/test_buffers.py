import mmap
import threading
import weakref

import ml_dtypes
import numpy as np
import pytest

import teletensor as tt
from tests.support.workers import eventually

pytestmark = pytest.mark.usefixtures("ctx")


def test_dlpack_both_ways(ctx, tf):
    array = np.arange(6.0).reshape(2, 3).T
    x = tt.from_dlpack(array)
    assert x.device == ctx.default_device
    np.testing.assert_array_equal(np.from_dlpack(x + 1), array + 1, strict=True)
    assert tf.experimental.dlpack.from_dlpack(x.__dlpack__()).shape == (3, 2)
    assert tt.from_dlpack(tf.constant([1, 2])).tolist() == [1, 2]


class Foreign:
    """Like PyTorch's tensors, it gives NumPy no bfloat16, and nothing until it is detached."""

    def __init__(self, source, requires_grad=False):
        self.source, self.requires_grad = source, requires_grad

    def detach(self):
        return Foreign(self.source)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Got unsupported ScalarType BFloat16")

    def __dlpack_device__(self):
        return self.source.__dlpack_device__()

    def __dlpack__(self, **options):
        if self.requires_grad:
            raise BufferError("Can't export tensors that require gradient")
        return self.source.__dlpack__(**options)


def test_bfloat16_both_ways(tf):
    array = np.array([[1.5, -2], [3e38, 0]], ml_dtypes.bfloat16)
    theirs = tf.experimental.dlpack.from_dlpack(tt.asarray(array).__dlpack__())
    np.testing.assert_array_equal(theirs.numpy(), array, strict=True)
    for source in (theirs, array, Foreign(theirs), Foreign(theirs, requires_grad=True)):
        for x in (tt.from_dlpack(source), tt.asarray(source), tt.asarray([source])[0]):
            np.testing.assert_array_equal(x.numpy(), array, strict=True)
    assert tt.from_buffer(array, tt.bfloat16, 4).tolist() == array.ravel().tolist()


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2fnuz"])
def test_narrow_floats_are_shared_and_given_back(ctx, dtype):
    array = np.arange(4).astype(getattr(ml_dtypes, dtype))
    lent = tt.from_dlpack(array[::2], device=ctx.host_device, copy=False)
    x = tt.from_dlpack(Foreign(lent), device=ctx.host_device, copy=False)
    array[2] = 8
    assert (x.dtype, x.tolist()) == (dtype, [0, 8])
    alive = weakref.ref(array)
    del array, lent, x
    assert alive() is None


def test_pytorch_itself():
    torch = pytest.importorskip("torch")
    for dtype in (torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2fnuz, torch.float32):
        theirs = torch.nn.Parameter(torch.arange(6.0).reshape(2, 3).to(dtype)).T
        for x in (tt.asarray(theirs), tt.from_dlpack(theirs)):
            assert x.tolist() == [[0, 3], [1, 4], [2, 5]]
            back = torch.from_dlpack(x)
            assert (back.dtype, back.tolist()) == (dtype, x.tolist())
    assert tt.from_dlpack(torch.tensor([1 + 2j]).conj().imag).tolist() == [-2]


def test_only_the_host_shares_memory(ctx):
    array = np.zeros(3)
    for call in (
        lambda: tt.from_dlpack(array, copy=False),
        lambda: np.from_dlpack(tt.ones(1), copy=False),
    ):
        with pytest.raises(BufferError, match="without a copy"):
            call()
    shared = tt.from_dlpack(array, device=ctx.host_device, copy=False)
    assert np.shares_memory(np.from_dlpack(shared, copy=False), array)
    copied = tt.from_dlpack(array, device=ctx.host_device, copy=True)
    assert not np.shares_memory(np.from_dlpack(copied), array)


@pytest.mark.parametrize("size", [4, 1 << 20])
def test_from_buffer_borrows_until_the_last_use(ctx, size):
    memory, calls = mmap.mmap(-1, 4 * size), []
    x = tt.from_buffer(memory, tt.int32, [2, size // 2], lambda: calls.append(memory.close()))
    memory[:4] = np.int32(7).tobytes()
    assert (x.device, x.numpy()[0, 0]) == (ctx.host_device, 7)
    total, exported, copied = (x + 1).sum(), np.from_dlpack(x), x.copy()
    del x
    assert calls == []
    del exported
    eventually(lambda: calls)
    assert (calls, int(total)) == ([None], 7 + size)
    assert copied.numpy()[0, 0] == 7


@pytest.mark.parametrize(
    ("buffer", "message"),
    [(bytes(7), "takes 8 bytes, not 7"), (np.zeros(4, "f")[::2], "contiguous"), ([1, 2], "list")],
)
def test_a_wrong_buffer(buffer, message):
    with pytest.raises(tt.errors.InvalidArgumentError, match=message):
        tt.from_buffer(buffer, tt.float32, (2,), pytest.fail)


def test_prefetch_stays_ahead_by_its_size(ctx):
    made, reused = [], np.zeros(3)

    def loader():
        for step in range(5):
            made.append(step)
            reused[:] = step
            yield {"x": reused, "name": "batch"}
        raise OSError("the disk")

    batches = tt.prefetch(loader(), device=ctx.devices[1], size=2)
    for step in range(5):
        eventually(lambda step=step: len(made) >= min(step + 2, 5))
        assert len(made) == min(step + 2, 5)
        batch = next(batches)
        assert (batch["x"].device, batch["x"].tolist(), batch["name"]) == (
            ctx.devices[1],
            [step] * 3,
            "batch",
        )
    with pytest.raises(OSError, match="the disk"):
        next(batches)
    assert list(batches) == []


def test_prefetch_stops_when_it_is_dropped():
    assert next(tt.prefetch(forever())).shape == (1,)
    eventually(lambda: not any("prefetch" in each.name for each in threading.enumerate()))


def forever():
    while True:
        yield np.ones(1)
