import contextlib
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import teletensor as tt
from teletensor import errors
from tests.support.ops import failing
from tests.support.workers import eventually, live


@pytest.fixture
def name():
    return f"näme/{uuid.uuid4()}"


def test_what_is_published_outlives_its_client(cluster, name):
    array = np.arange(1 << 18)
    with tt.connect(cluster) as first:
        x = tt.asarray(array, device=first.devices[2])
        first.publish(name, {"x": x, "w": tt.Variable([1.0], first.devices[1], trainable=False)})
        with pytest.raises(errors.AlreadyExistsError):
            first.publish(name, tt.ones(1))
    assert live(cluster, "live_bytes") == [0, array.nbytes + 4]
    with tt.connect(cluster) as second:
        assert second.published() == [name]
        found = second.lookup(name)
        assert (found["x"].shape, found["x"].device) == (array.shape, second.devices[2])
        assert int(tt.sum(found["x"])) == array.sum()
        assert second.stats().bytes_sent < 10_000
        found["w"].assign_add(1.0)
        assert (second.lookup(name)["w"].numpy(), found["w"].trainable) == ([2], False)
        second.publish(name, tt.ones(1), replace=True)
        assert second.lookup(name).device == second.devices[0]
        second.unpublish(name)
        for call in (second.lookup, second.unpublish):
            with pytest.raises(errors.NotFoundError, match=name):
                call(name)
        assert int(found["x"][5]) == 5
    assert live(cluster) == [0, 0]


def test_a_ttl_and_what_cannot_be_published(ctx, name):
    ctx.publish(name, tt.ones(1000), ttl=1)
    eventually(lambda: live(ctx.addresses) == [0, 0])
    assert ctx.published() == []
    for value in (failing(), tt.raw_ops.FIFOQueueV2(component_types=[tt.int8]), object()):
        with pytest.raises(errors.InvalidArgumentError):
            ctx.publish(name, value)
    assert ctx.published() == []


def test_a_queue_passes_nests_in_order_and_ends(cluster, name):
    with tt.connect(cluster) as producer, tt.connect(cluster) as consumer:
        out, into = (tt.Queue(name, 2, each.devices[1]) for each in (producer, consumer))
        with pytest.raises(errors.InvalidArgumentError, match="capacity of 2"):
            tt.Queue(name, 3, consumer.devices[1])
        with pytest.raises(TimeoutError, match="empty"):
            into.get(timeout=0.1)

        def produce():
            with producer.as_default():
                for n in range(6):
                    out.put({"x": (tt.ones(1 << 18) * n, None), 1: [n, "text"]})
            out.close()

        with ThreadPoolExecutor() as pool:
            done = pool.submit(produce)
            eventually(lambda: into.size() == 2)
            with pytest.raises(TimeoutError, match="full"):
                into.put(0, timeout=0.1)
            items = list(into)
            done.result()
        assert [(float(each["x"][0][0]), int(each[1][0])) for each in items] == [
            (n, n) for n in range(6)
        ]
        assert (items[0]["x"][1], items[0][1][1]) == (None, "text")
        assert producer.stats().bytes_sent + consumer.stats().bytes_received < 1 << 20
        with pytest.raises(errors.FailedPreconditionError, match="closed"):
            out.put(1)
    with tt.connect(cluster[1]):
        tt.Queue(name, 5).put(1)  # The name is free again.
        assert int(tt.Queue(name, 5).get()) == 1


WAITER = """
import sys, threading, teletensor as tt
ctx = tt.connect(sys.argv[1], lease=3)
threading.Thread(target=ctx.barrier, args=(sys.argv[2], 2)).start()
threading.Timer(0.5, print, kwargs={"flush": True}).start()
tt.Queue(sys.argv[2], 1).get()
"""


@pytest.mark.long
def test_a_client_that_dies_while_waiting_takes_no_item_and_no_place(ctx, name):
    queue = tt.Queue(name, 1)
    command = [sys.executable, "-c", WAITER, ctx.addresses[0], name]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as waiter:
        waiter.stdout.readline()
        waiter.kill()
    queue.put(7)
    time.sleep(0.5)
    assert int(queue.get(timeout=5)) == 7
    with pytest.raises(TimeoutError, match="1 of 2 parties arrived"):
        ctx.barrier(name, 2, timeout=0.2)
    eventually(lambda: live(ctx.addresses, "contexts") == [1, 1])


def test_a_barrier_is_reusable_and_shows_everyones_updates(cluster, name):
    def party(_):
        with tt.connect(cluster) as ctx:
            counter, seen = ctx.lookup(name), []
            for _ in range(2):
                for _ in range(500):
                    counter.assign_add(1)
                ctx.barrier(name, 4, timeout=60)
                seen.append(int(counter))
                ctx.barrier(name, 4, timeout=60)
            return seen

    with tt.connect(cluster) as ctx, ThreadPoolExecutor(4) as pool:
        ctx.publish(name, tt.Variable(0, "/task:1"))
        assert list(pool.map(party, range(4))) == [[2000, 4000]] * 4
        ctx.unpublish(name)


def test_the_key_value_store(ctx, name):
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(ctx.kv.get, name)
        time.sleep(0.1)
        assert float(tt.ones(()) + 1) == 2  # The waiting thread holds up no other.
        ctx.kv.set(name, b"\xff\0")
        assert waiting.result() == b"\xff\0"
    for value in ("é", {"a": [1, 2.5, None]}, b"", "x" * 2_000_000):
        ctx.kv.set(name, value)
        assert ctx.kv.get(name) == value
    ctx.kv.delete(name)
    with pytest.raises(TimeoutError, match=name):
        ctx.kv.get(name, timeout=0)
    with pytest.raises(TypeError, match="publish"):
        ctx.kv.set(name, tt.ones(1))


def test_writes_to_different_parts_of_a_shared_variable_are_all_kept(cluster, name):
    def write(start):
        with tt.connect(cluster) as ctx:
            table = ctx.lookup(name)
            for row in range(start, 100, 2):
                table[row, 0] = 1
                table[[row], 1] = 2
                table[row] += 1
            ctx.sync()

    with tt.connect(cluster) as ctx, ThreadPoolExecutor() as pool:
        ctx.publish(name, table := tt.Variable(tt.zeros((100, 2))))
        list(pool.map(write, range(2)))
        ctx.unpublish(name)
        assert table.numpy().tolist() == [[2, 3]] * 100


@pytest.mark.parametrize("replace", [False, True])
def test_racing_to_publish_on_two_workers(cluster, name, replace):
    def publish(task):
        with contextlib.suppress(errors.AlreadyExistsError):
            value = tt.asarray(task, device=contexts[task].devices[task])
            contexts[task].publish(name, value, replace=replace)
            return task

    with tt.connect(cluster) as first, tt.connect(cluster) as second, ThreadPoolExecutor() as pool:
        contexts = first, second
        for _ in range(8):
            winners = [each for each in pool.map(publish, range(2)) if each is not None]
            assert len(winners) == 2 if replace else len(winners) < 2
            assert first.published() == [name] * bool(winners)
            if winners:
                assert int(first.lookup(name)) == int(second.lookup(name)) in winners
                first.unpublish(name)
