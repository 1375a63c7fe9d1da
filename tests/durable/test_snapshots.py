"""Snapshots of large values that keep changing while they are written."""

import time

import numpy as np
import psutil

import teletensor as tt
from tests.support.durable import MARKS, connect
from tests.support.workers import eventually

pytestmark = MARKS
MIB = 1 << 20


class Counters:
    """A variable and a tensor of 64 MiB each, to all of which each step adds 1."""

    def __init__(self):
        self.start, self.steps = np.arange(8 * MIB), 0
        self.variable, self.tensor = tt.Variable(tt.arange(8 * MIB)), tt.arange(8 * MIB)
        self.ones = tt.ones(8 * MIB, dtype=tt.int64) + 0

    def step(self):
        self.variable.assign_add(self.ones)
        self.tensor += 1
        self.steps += 1
        assert self.tensor[0] == self.steps

    def step_through(self, snapshots, worker):
        """Steps until so many more snapshots have been finished."""
        for _ in range(snapshots):
            last = set(worker.folder.glob("contexts/*/snapshot-*"))
            while any(each.exists() for each in last):
                self.step()

    def check(self):
        for each in (self.variable, self.tensor):
            assert np.array_equal(each.numpy(), self.start + self.steps)


def test_updates_during_a_snapshot_take_effect_once(start):
    worker = start()
    with connect(worker):
        counters = Counters()
        for kill in (worker.kill_engine, worker.kill):
            counters.step_through(2, worker)
            counters.step()
            kill()
            counters.check()


def test_its_copies_give_way_to_ops_and_go_when_they_are_not_needed(start):
    worker = start("--max-memory", "1GiB")
    with connect(worker):
        counters, engine = Counters(), psutil.Process(worker.status()["pid"])
        counters.step()
        before = engine.memory_info().rss
        counters.step_through(2, worker)
        assert tt.arange(1000 * MIB // 8)[-1] == 1000 * MIB // 8 - 1
        counters.step_through(2, worker)
        eventually(lambda: engine.memory_info().rss < before + 64 * MIB, 60)
        counters.check()


def test_a_long_interval_has_fewer_snapshots_and_loses_nothing(start):
    worker = start("--snapshot-interval", "10m")
    with connect(worker):
        count, seen, deadline = tt.Variable(0), set(), time.monotonic() + 12
        steps = pauses = 0
        while (began := time.monotonic()) < deadline:
            count.assign_add(1)
            steps += 1
            assert int(count) == steps
            seen.update(worker.folder.glob("contexts/*/snapshot-*.tfrecord"))
            pauses += time.monotonic() - began > 0.4  # The worker may take that for quiet.
        assert len(seen) <= 2 + pauses
        worker.kill_engine()
        assert int(count) == steps
