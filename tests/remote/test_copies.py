"""Copies between workers: they start early, within the memory limits, and hold up nothing."""

import time

import numpy as np
import pytest

import teletensor as tt
from teletensor._remote.tensors.relays import Relay
from teletensor._remote.transport import grpc_calls
from tests.support.ops import blocked_on, failing
from tests.support.proxy import Proxy
from tests.support.workers import Daemon, eventually, live

MIB = 1 << 20


@pytest.fixture(scope="module")
def small_worker():
    with Daemon("--context-memory", "64MiB") as daemon:
        yield daemon.address
        assert "Traceback" not in daemon.output()


@pytest.mark.parametrize("size", [300_000, 8 * MIB])
@pytest.mark.parametrize("implicit", [False, True])
def test_a_copy_comes_before_its_reader_gets_to_it(cluster, size, implicit):
    with Proxy(cluster[0]) as proxy, tt.connect([proxy.address, cluster[1]]):
        gate, _ = blocked_on("/task:1")
        x, before = tt.ones(size, tt.uint8), proxy.bytes_down
        with tt.device("/task:1"):
            y = x * 1 if implicit else x.to_device("/task:1")
        eventually(lambda: proxy.bytes_down - before > size)
        gate.open()
        assert y.numpy().sum() == size
        assert proxy.bytes_down - before < 1.2 * size


def test_ops_behind_a_copy_run_while_it_is_on_its_way(ctx):
    gate, late = blocked_on("/task:0")
    copy = late.to_device("/task:1")
    assert float(tt.ones((), device="/task:1") + 1) == 2
    with pytest.raises(tt.errors.DeadlineExceededError):
        copy.numpy(timeout=0.05)
    gate.open(5)
    assert float(copy * 2) == 10


def test_a_wait_covers_a_copy_that_was_set_aside(ctx):
    with tt.Executor():
        gate, late = blocked_on("/task:0")
    with tt.Executor() as executor:
        copy = late.to_device("/task:1")
        float(tt.ones((), device="/task:1") + 1)
    gate.open(5)
    executor.wait()
    ctx.sync()
    del late, gate
    assert "Tensor(5." in repr(copy)
    eventually(lambda: live(ctx.addresses) == [0, 1])
    bad = failing().to_device("/task:1")
    with pytest.raises(tt.errors.InvalidArgumentError, match="Reshape"):
        (bad + 1).numpy()


def test_a_profile_has_the_copies_that_were_set_aside(ctx):
    gate, late = blocked_on("/task:0")
    with tt.profile() as profile:
        copy = late.to_device("/task:1")
        float(tt.ones((), device="/task:1") + 1)
        gate.open()
        copy.numpy()
    assert "Identity" in [op.name for op in profile.ops if "task:1" in op.device]


@pytest.mark.long
@pytest.mark.parametrize("piece", [MIB // 2, 12 * MIB])
def test_early_copies_never_take_the_memory_that_an_op_needs(cluster, small_worker, piece):
    """The copies together are over the limit, and an op ahead of them needs nearly all of it."""
    with Proxy(cluster[0]) as proxy, tt.connect([proxy.address, small_worker]):
        gate, opened = blocked_on("/task:1")
        pieces = [tt.full(piece, n % 7, tt.uint8) for n in range(96 * MIB // piece)]
        with tt.device("/task:1"):
            large = tt.raw_ops.Fill(dims=[60 * MIB // 4], value=opened)[-1] + 0
            tops = [tt.max(each) for each in pieces]
        del pieces
        eventually(lambda: proxy.bytes_down > 24 * MIB)
        gate.open(3)
        assert float(large) == 3
        assert tt.fetch(tops) == [n % 7 for n in range(len(tops))]


@pytest.mark.long
def test_a_copy_that_cannot_fit_fails_alone(cluster, small_worker):
    with tt.connect([cluster[0], small_worker]):
        with pytest.raises(tt.errors.ResourceExhaustedError, match="--context-memory"):
            tt.ones(80 * MIB, tt.uint8).to_device("/task:1").numpy()
        assert tt.ones(50 * MIB, tt.uint8).to_device("/task:1").numpy().all()


@pytest.mark.long
def test_an_op_that_fits_never_fails_beside_a_copy_that_is_arriving(cluster, small_worker):
    with tt.connect([cluster[0], small_worker], shared_memory=False):
        source = tt.ones(MIB - 4096, tt.uint8)
        with tt.Executor() as blocked:
            blocked_on("/task:1")
        for _ in range(200):
            piece = source + 1
            with blocked, tt.device("/task:1"):
                tt.max(piece)
            with tt.device("/task:1"):
                assert int(tt.raw_ops.Fill(dims=[64 * MIB - 100_000], value=np.uint8(1))[0]) == 1
        blocked.cancel()


def test_a_copy_that_is_dropped_is_no_longer_pulled(cluster):
    with Proxy(cluster[0]) as proxy, tt.connect([proxy.address, cluster[1]]):
        with tt.Executor() as executor:
            blocked_on("/task:1")
        for _ in range(5):  # One more than may be pulled at once.
            x, before = tt.ones(32 * MIB, tt.uint8), proxy.bytes_down
            proxy.cut_after = 2 * MIB
            with executor:
                x.to_device("/task:1")
            eventually(lambda before=before: proxy.bytes_down > before + MIB)
            with executor:
                executor.cancel()
                blocked_on("/task:1")
        x, before = tt.ones(32 * MIB, tt.uint8), proxy.bytes_down
        with executor:
            x.to_device("/task:1")
        eventually(lambda: proxy.bytes_down > before + 32 * MIB)
        executor.cancel()


@pytest.mark.long
@pytest.mark.filterwarnings("error:.*relays", "ignore:.*is not answering")
def test_an_outage_that_is_over_before_a_copy_is_needed_is_forgotten(cluster):
    with Proxy(cluster[0]) as proxy, tt.connect([proxy.address, cluster[1]]) as ctx:
        (source_gate, late), (target_gate, _) = blocked_on("/task:0"), blocked_on("/task:1")
        copy = late.to_device("/task:1")
        time.sleep(1)
        proxy.refusing = True
        proxy.cut()
        time.sleep(4)
        proxy.refusing = False
        source_gate.open(5)
        late.numpy()
        time.sleep(4)
        target_gate.open()
        assert float(copy) == 5
        assert not ctx._backend.copies.routes._relayed


def test_a_source_that_ends_fails_its_copies_as_lost_and_all_at_once(cluster, monkeypatch):
    relays, run = [], Relay.run
    monkeypatch.setattr(Relay, "run", lambda *given: (relays.append(1), run(*given)))
    with tt.connect(cluster) as ctx:
        parallel = tt.ParallelDevice(ctx.devices[:2])
        blocked_on("/task:0")
        x = tt.ones(2, device=parallel) + 1
        for _ in range(300):
            x = tt.collective.all_reduce(x)
        survivor = parallel.unpack(x)[1]
        with pytest.raises(tt.errors.DeadlineExceededError):
            survivor.numpy(timeout=0.5)
        source = ctx._backend.members.workers[0]
        source.transport.stub.close_context(source.link.key)
        with pytest.raises(tt.errors.WorkerLostError):
            survivor.numpy()
        assert len(relays) < 30


def test_offers_are_freed_though_the_program_waits_for_nothing(ctx):
    copies = [tt.full(3, n).to_device("/task:1") for n in range(50)]
    eventually(lambda: live(ctx.addresses) == [0, len(copies)])


def test_copies_and_collectives_at_an_older_version(cluster, monkeypatch):
    monkeypatch.setattr(grpc_calls, "MAX_VERSION", 3)
    with tt.connect(cluster) as ctx:
        nest = [np.full(100_000, n) for n in range(8)]
        moved = tt.to_device(tt.to_device(nest, "/task:0"), "/task:1")
        np.testing.assert_array_equal(tt.fetch(moved), nest)
        parallel = tt.ParallelDevice(ctx.devices)
        total = tt.collective.all_reduce(parallel.split(np.arange(6.0)))
        assert tt.fetch(parallel.unpack(total))[2].tolist() == [6, 9]
