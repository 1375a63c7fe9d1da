"""What happens when cells are run again, or interrupted."""

import gc
import threading

import numpy as np
import pytest

import teletensor as tt
from tests.support.workers import Daemon, eventually, live


def test_reuse_gives_the_open_context_and_makes_it_the_default(cluster):
    with tt.connect(cluster[0]) as first:
        x = tt.asarray([1, 2])
        with tt.connect(cluster[1]):
            assert tt.connect(f" {cluster[0]} ", reuse=True) is first
            assert (x + tt.asarray(1)).numpy().tolist() == [2, 3]


@pytest.mark.parametrize(
    "other", [{"default_float": tt.float64}, {"lease": 5}, {"device": "CPU:0"}, {"reuse": False}]
)
def test_other_arguments_get_another_context(cluster, other):
    with tt.connect(cluster[0]) as first, tt.connect(cluster[0], **{"reuse": True, **other}) as new:
        assert new is not first


def test_a_closed_or_changed_context_is_not_reused(cluster):
    with tt.connect(cluster[0], reuse=True) as closed:
        pass
    with tt.connect(cluster[0], reuse=True) as changed:
        changed.update_cluster(cluster)
        with tt.connect(cluster[0], reuse=True) as new:
            assert len({id(closed), id(changed), id(new)}) == 3


def test_threads_that_reuse_share_one_context(cluster):
    made = []
    threads = [
        threading.Thread(target=lambda: made.append(tt.connect(cluster[0], reuse=True)))
        for _ in range(4)
    ]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    with made[0]:
        assert all(each is made[0] for each in made)


MOVES = {
    "method": lambda x, device: x.to_device(device),
    "asarray": lambda x, device: tt.asarray(x, device=device),
    "nest": lambda x, device: tt.to_device({"a": [x, np.ones(2)]}, device)["a"][0],
}


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_a_tensor_moves_to_another_context_without_a_download(cluster, move):
    value = np.arange(1 << 21, dtype="f")
    with tt.connect(cluster) as old:
        x = tt.asarray(value, device=old.devices[-1]) + 1
        with tt.connect(cluster[1]) as new:
            y = tt.ones(())
            with pytest.raises(ValueError, match=r"two different contexts.*to_device.*download"):
                x + y
            moved = move(x, y.device)
            x[0] = -1
            assert old.stats().bytes_received + new.stats().bytes_received < value.nbytes / 4
            assert new.published() == []
            old.close()
            np.testing.assert_array_equal((moved + y).numpy(), value + 2)
            del moved, y
            gc.collect()
            eventually(lambda: live([cluster[1]], "live_bytes") == [0])


def test_every_kind_of_tensor_moves(cluster):
    with tt.connect(cluster[0]) as old:
        matrix = tt.reshape(tt.arange(6), (2, 3))
        given = [
            matrix.T[1:],
            tt.Variable([1.5]),
            tt.asarray(["a", "bc"]),
            tt.ones(2, dtype=tt.bfloat16),
            tt.asarray([3], device=old.host_device),
            matrix[matrix > 2],
        ]
        wanted = [each.numpy() for each in given]
        with tt.connect(cluster) as new:
            for target in (new.devices[0], new.devices[-1], new.host_device):
                for made in (tt.to_device(given, target), [x.to_device(target) for x in given]):
                    assert all(each.device is target for each in made)
                    for got, want in zip(tt.fetch(made), wanted, strict=True):
                        np.testing.assert_array_equal(got, want, strict=True)


def test_a_move_that_cannot_be_made_says_why(cluster):
    with tt.connect(cluster[0]):
        x = tt.ones(3)
        with tt.connect(cluster[1]) as far, pytest.raises(ValueError, match=r"not have.*numpy"):
            x.to_device(far.default_device)
        with tt.connect(cluster[0]) as near:
            with pytest.raises(ValueError, match="no gradient can pass"):
                tt.grad(lambda x: x.to_device(near.default_device).sum())(x)
            with pytest.raises(IndexError):
                x[tt.asarray([7], device=x.device)].to_device(near.default_device)


@pytest.mark.long
def test_a_moved_tensor_needs_no_more_memory():
    with Daemon("--max-memory", "100MiB") as worker, tt.connect(worker.address):
        x = tt.ones(20_000_000)
        with tt.connect(worker.address) as new:
            assert float(x.to_device(new.default_device)[-1]) == 1


@pytest.mark.long
def test_pending_says_what_is_running_and_how_to_stop_it(ctx):
    endless = tt.function(lambda x: tt.while_loop(lambda x: x >= 0, lambda x: x * 1, x))
    x = endless(tt.ones(())) + 1
    for text in (repr(x), x._repr_html_()):
        assert "pending" in text and "ctx.cancel()" in text
        assert "is running" in text and "test_notebooks.py" in text and "1 more op" in text
    ctx.cancel()
    assert "CancelledError" in repr(x)
    with pytest.raises(tt.errors.CancelledError):
        x.numpy()
