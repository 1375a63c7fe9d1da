"""What a program has left after an op is refused for memory."""

import numpy as np
import pytest

import teletensor as tt
from teletensor.errors import ResourceExhaustedError
from tests.support.workers import Daemon

pytestmark = pytest.mark.long

MIB = 1 << 20


@pytest.fixture(scope="module")
def address():
    with Daemon("--context-memory", "64MiB") as daemon:
        yield daemon.address
        assert "Traceback" not in daemon.output()


@pytest.fixture
def ctx(address):
    with tt.connect(address) as context:
        yield context


def of_bytes(size):
    return tt.ones(size, tt.uint8)


@pytest.mark.parametrize(
    "statement", ["x[0] = 2", "x += 1", "x[:9] *= 2", "x[x > 0] = 3", "x[x > 0] *= 2"]
)
def test_a_write_that_is_refused_leaves_the_old_value(ctx, statement):
    x = of_bytes(40 * MIB)
    old = x.copy()  # It shares the memory, so the write needs as much again.
    exec(statement, {"x": x})
    with pytest.raises(ResourceExhaustedError):
        ctx.sync()
    assert (int(x.min()), int(x.max()), int(old.max())) == (1, 1, 1)
    ctx.sync()


@pytest.mark.parametrize("count", [38, 1500])
def test_sync_raises_once_and_counts_the_rest(ctx, count):
    for _ in range(count):
        of_bytes(100 * MIB)
    tt.arange(3)[tt.arange(3) + 1]
    with pytest.raises(ResourceExhaustedError) as caught:
        ctx.sync()
    assert f"{count} more ops failed" in str(caught.value)
    assert count > 1000 or "is not in [0, 3)" in str(caught.value)
    ctx.sync()


@pytest.mark.parametrize("size", [MIB // 2, 4 * MIB])
@pytest.mark.parametrize("captured", [False, True])
def test_a_host_tensor_whose_upload_was_refused_is_sent_again(ctx, size, captured):
    array = np.ones(size, np.uint8)
    host, zero = tt.asarray(array, device=ctx.host_device), tt.zeros((), tt.uint8)
    use = tt.function(lambda: (zero + array).max()) if captured else host.max
    full = of_bytes(64 * MIB - MIB // 4)
    ctx.sync()
    with pytest.raises(ResourceExhaustedError):
        int(use())
    del full
    assert int(use()) == 1


def test_a_mask_needs_twice_its_input(ctx):
    cube = of_bytes((200, 320, 320))  # Just under a third of the limit.
    assert cube[cube > 0].shape == (cube.size,)
    assert tt.fetch([(cube > 0).sum(), tt.count_nonzero(cube), cube.mean()]) == [cube.size] * 2 + [
        1
    ]


@pytest.mark.parametrize("nonzero", [tt.nonzero, tt.function(tt.nonzero)], ids=["eager", "traced"])
def test_nonzero_is_refused_for_what_it_would_need_and_not_what_it_might(ctx, nonzero):
    cube = of_bytes((200, 320, 320))
    with pytest.raises(ResourceExhaustedError, match="it needs 468.8 MiB"):
        nonzero(cube)[0].numpy()
    cube[1:] = 0
    assert [len(each) for each in nonzero(cube)] == [320 * 320] * 3


@pytest.mark.parametrize(
    "keep", [lambda x: x.copy(), lambda x: x.flatten(), lambda x: x.astype(x.dtype)]
)
def test_a_copy_of_a_slice_lets_go_of_the_base(ctx, keep):
    kept = [keep(of_bytes(40 * MIB)[: 2 * MIB]) for _ in range(5)]
    assert [int(each.max()) for each in kept] == [1] * 5
