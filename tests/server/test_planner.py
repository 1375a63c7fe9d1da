"""The planner, driven directly: no link, no thread and no TensorFlow kernel."""

import itertools
import threading
from collections import Counter, deque
from types import SimpleNamespace

import numpy as np
import pytest

SHAPE = (600, 1000)
BYTES = 8 * 600 * 1000
DATA = np.random.default_rng(0).random(SHAPE)


class Bench:
    """Queues ops as the link's reader does, and runs them as an executor does."""

    def __init__(self, limit):
        from teletensor_server.engine.host.blocks import Cores
        from teletensor_server.state.cancelling import CancelToken
        from teletensor_server.state.execution import planner, window
        from teletensor_server.state.memory import buffer_pool, metering, places, quotas

        pools = [quotas.Pool("it", "the limit", limit) for _ in range(3)]
        self.account = quotas.Account(*pools, [quotas.Pool("", "", 0)], lambda *_: False)
        gpus = SimpleNamespace(memory_of=lambda _: 0)
        engine = SimpleNamespace(cores=Cores(2), fuses=True, has_gpu=False, gpus=gpus)
        self.meter = metering.Meter(engine, self.account, buffer_pool.BufferPool(), lambda: None)
        self.queue, self.events, self.token = deque(), Counter(), CancelToken()
        self.arrivals = window.BatchArrivals(lambda: None)
        view = window.Window(self.queue, threading.Lock(), self.arrivals)
        self.planner = planner.Planner(self.meter, view, self.events)
        self._place, self._ids = places.Place("CPU:0", "CPU:0", "", True), itertools.count(1)

    def value(self, array):
        from teletensor_server.state.memory.slots import Slot

        self.meter.keep(slot := Slot(), np.array(array))
        return slot

    def op(self, kind, run, *inputs):
        from teletensor_server.engine.host.kernel import HostKernel, Kind
        from teletensor_server.engine.kernels import Kernel
        from teletensor_server.state.memory.slots import Slot

        kernel = Kernel(kind, len(inputs), 1)
        kernel.host = HostKernel(Kind[kind], run, np.dtype("f8"), exact=True)
        kernel.plain, kernel.in_tensorflow = True, False
        for slot in inputs:
            slot.holds += 1
        output = Slot()
        op = (kernel, self._place, list(inputs), output, next(self._ids), None, self.token)
        self.queue.append(op)
        return output

    def map(self, ufunc, *inputs):
        return self.op("MAP", ufunc, *inputs)

    def view(self, slot, key):
        return self.op("VIEW", lambda array: array[key], slot)

    def write(self, slot, key, value):
        return self.op("WRITE", lambda _, given: (key, given), slot, value)

    def sum(self, slot, axis):
        from teletensor_server.engine.host.reductions import Reducer

        reducer = Reducer(np.add, np.dtype("f8"), mean=False, keep=False)
        return self.op("REDUCE", reducer, slot, self.value(axis))

    @staticmethod
    def free(*slots):
        for slot in slots:
            slot.holds -= 1

    def run(self):
        """Returns how each op ran."""
        from teletensor_server.state.execution.ops import id_of, inputs_of, release

        ways = {}
        while self.queue:
            op = self.queue.popleft()
            ways[id_of(op)] = self.planner.run(op)
            release(inputs_of(op))
            ways |= {id_of(each.op): each.how for each in self.planner.companions}
            self.planner.companions.clear()
        return [ways[id] for id in sorted(ways)]


@pytest.fixture
def bench():
    return Bench(limit=0)


def test_a_chain_and_its_sum_need_no_room_for_temporaries():
    bench = Bench(limit=BYTES * 1.1)
    x = bench.value(DATA)
    square = bench.map(np.multiply, x, x)
    shifted = bench.map(np.add, square, x)
    total = bench.sum(shifted, 0)
    bench.free(square, shifted)
    assert bench.run() == ["fused"] * 3
    np.testing.assert_allclose(total.array, (DATA * DATA + DATA).sum(0), rtol=1e-14)
    assert (square.array, bench.events) == (None, {"fused": 3})


def test_a_value_that_is_still_held_is_made_too(bench):
    x = bench.value(DATA)
    square = bench.map(np.multiply, x, x)
    shifted = bench.map(np.add, square, x)
    assert bench.run() == ["fused"] * 2
    assert (square.array == DATA * DATA).all() and (shifted.array == DATA * DATA + DATA).all()
    assert (x.array == DATA).all()


def test_a_spent_input_takes_the_result_only_after_its_last_reader(bench):
    x = bench.value(DATA)
    memory = x.array
    first = bench.map(np.negative, x)
    second = bench.map(np.multiply, first, x)
    bench.free(x)
    bench.run()
    assert np.shares_memory(second.array, memory) and not np.shares_memory(first.array, memory)
    assert (first.array == -DATA).all() and (second.array == -DATA * DATA).all()


@pytest.mark.parametrize(
    ("kept", "way"),
    [
        (None, "in place"),
        (np.s_[300:], "in place"),
        (np.s_[:, 500:], "in place"),
        (np.s_[:300], "copy"),
        (np.s_[...], "copy"),
        ("loan", "copy"),
        ("handle", "copy"),
    ],
    ids=str,
)
def test_a_write_is_in_place_unless_something_needs_what_it_replaces(bench, tf, kept, way):
    tf.constant(0)  # Asking after a loan needs TensorFlow to have started.
    x, expected = bench.value(DATA), DATA.copy()
    witness = x.lend() if kept == "loan" else None
    part = bench.view(x, kept) if not isinstance(kept, str | None) else None
    new = bench.write(x, np.s_[5, :100], bench.value(-1.0))
    if kept != "handle":
        bench.free(x)
    assert bench.run()[-1] == way
    expected[5, :100] = -1
    assert (new.array == expected).all()
    assert part is None or (part.array == DATA[kept]).all()
    assert witness is None or (witness == DATA).all()
    assert kept != "handle" or (x.array == DATA).all()


@pytest.mark.parametrize(("source", "fused"), [(np.s_[1:], True), (np.s_[:-1], False)])
def test_a_chain_is_stored_directly_unless_it_would_read_what_it_has_written(bench, source, fused):
    x, expected = bench.value(DATA), DATA.copy()
    part = bench.view(x, source)
    doubled = bench.map(np.add, part, part)
    new = bench.write(x, np.s_[1:], doubled)
    bench.free(x, part, doubled)
    assert (bench.run()[-1] == "fused") == fused
    expected[1:] = 2 * DATA[source]
    assert (new.array == expected).all() and np.shares_memory(new.array, x.array)


def test_a_chain_that_does_not_fit_is_counted_and_the_op_to_blame_fails():
    bench = Bench(limit=BYTES * 2.5)
    x = bench.value(DATA)
    first = bench.map(np.negative, x)
    bench.map(np.multiply, first, x)
    with pytest.raises(MemoryError, match="the limit"):
        bench.run()
    assert (first.array == -DATA).all() and bench.events == {"fusion failed": 1}


def test_a_plan_waits_for_a_free_that_it_cannot_do_without():
    bench = Bench(limit=BYTES * 1.1)
    x = bench.value(DATA)
    new = bench.map(np.negative, x)

    def arrive():
        bench.free(x)
        bench.arrivals.note_batch()

    bench.arrivals.note_batch()
    bench.arrivals.last_at += 60  # So that a busy machine cannot make it stop waiting.
    threading.Timer(0.05, arrive).start()
    assert bench.run() == ["in place"]
    assert (new.array == -DATA).all()
