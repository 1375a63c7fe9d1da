"""A fused run of ops must do exactly what its ops would. A profile turns fusion off."""

import contextlib
import random
import time

import numpy as np
import pytest

import teletensor as tt
from tests.support.workers import Daemon, live, status

TURNS = 120
STEPS = [
    lambda a, b: a + b,
    lambda a, b: a * 0.5 - b,
    lambda a, b: tt.tanh(a @ b),
    lambda a, b: tt.nn.softmax(a) + b.T,
    lambda a, b: a / (1 + tt.sum(b * b, axis=0)),
    lambda a, b: tt.where(a > b, a, tt.sin(b)),
    lambda a, b: tt.concat([a[1:], b[:1]]),
    lambda a, b: a.reshape(-1)[::-1].reshape(a.shape) * 1,
    lambda a, b: tt.astype(tt.argmax(a, axis=0), tt.float32) / 4 + b,
    lambda a, b: tt.unstack(a)[1] + tt.nn.layer_norm(b, a[0], a[2]),
    lambda a, b: tt.clip(tt.broadcast_to(a[0], a.shape), -1, 1) + tt.zeros_like(b),
]


def fused(address):
    return status(address)["fused_ops"]


@contextlib.contextmanager
def backlog():
    """The worker sees the block's ops all at once, however fast it is."""
    queue = tt.raw_ops.FIFOQueueV2(component_types=[tt.int64])
    tt.raw_ops.QueueDequeueV2(handle=queue, component_types=[tt.int64])
    yield
    with tt.Executor():
        tt.raw_ops.QueueEnqueueV2(handle=queue, components=[tt.asarray(1)])


def random_program(seed, ctx):
    """A loop with draws, updates, values that escape, and at one turn an op that fails."""
    choose = random.Random(seed)
    body = [(choose.choice(STEPS), choose.random(), choose.random()) for _ in range(8)]
    draw_at, update_at, pick_at, keep_at = (choose.randrange(len(body)) for _ in range(4))
    rng, other = tt.random.default_rng(seed), tt.Executor()
    state, weight = rng.normal(size=(4, 4)), tt.Variable(np.eye(4, dtype=np.float32))
    indices = [tt.asarray([0, 1, 2, 9 if turn == 90 else 3]) + 0 for turn in range(TURNS)]
    kept = []
    for turn in range(TURNS):
        values = [state, weight * 1]
        for number, (step, i, j) in enumerate(body):
            values.append(step(values[int(i * len(values))], values[int(j * len(values))]))
            if number == draw_at and seed % 2:
                values.append(rng.uniform(size=(4, 4)))
            if number == update_at:
                with other if seed % 3 == 0 else contextlib.nullcontext():
                    weight.assign_add(tt.tanh(values[-1]) / 100)
            if number == pick_at:
                picked = tt.take(values[-1], indices[turn], axis=0).sum()
            if number == keep_at and choose.random() < 0.1:
                kept.append(values[-1])
        state = tt.tanh(values[-1] + values[-2])
        kept.append(picked)
        del values
        if choose.random() < 0.05:
            ctx._waits.flush()
            time.sleep(0.001)
    return [*kept, state, weight]


def outcome(tensors):
    found = []
    for each in tensors:
        try:
            found.append(each.numpy().tobytes())
        except IndexError as error:
            found.append(str(error))
    return found


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_give_the_same_bytes_and_errors(ctx, cluster, seed):
    outcomes, counts = [], [fused(cluster[0])]
    for scope in (tt.profile(), contextlib.nullcontext()):
        with scope:
            with backlog() if seed < 8 else contextlib.nullcontext():
                tensors = random_program(seed, ctx)
            outcomes.append(outcome(tensors))
        counts.append(fused(cluster[0]))
    assert outcomes[0] == outcomes[1]
    (error,) = (each for each in outcomes[1] if isinstance(each, str))
    assert "test_fusion.py" in error and "GatherV2" in error
    assert counts[0] == counts[1]
    if seed < 8 and seed % 3:  # For the rest it depends on how the threads meet.
        assert counts[2] > counts[1]


def warm(x, count=6000):
    for _ in range(count):
        x = x + 1
    return x


def test_a_run_outlasts_the_clients_definitions(ctx, cluster):
    with backlog():
        x = warm(tt.asarray(0))
    for constant in range(9000):  # So many that the client starts its definitions again.
        x * constant
    ctx.sync()
    before = fused(cluster[0])
    with backlog():
        x = warm(x, 600)  # Too few to learn it anew.
    assert int(x) == 6600
    assert fused(cluster[0]) > before


def test_a_chain_is_fused_and_leaves_nothing(ctx, cluster):
    before, functions = fused(cluster[0]), live(cluster[:1], "functions")
    with backlog():
        x = warm(tt.zeros(1000), 10_000)
    assert x.tolist() == [10_000] * 1000
    assert fused(cluster[0]) - before > 5000
    assert live(cluster[:1], "functions") <= functions  # An earlier test's may have gone.
    assert live(cluster[:1], "live_bytes") == [4000]


def test_an_unused_op_still_reports_its_error(ctx, cluster):
    x, good, bad = tt.ones(3), tt.asarray([0]) + 0, tt.asarray([5]) + 0
    before = fused(cluster[0])
    with backlog():
        for turn in range(1000):
            tt.take(x, bad if turn == 950 else good)
            x = x * 1
    with pytest.raises(IndexError, match="GatherV2"):
        ctx.sync()
    assert fused(cluster[0]) > before


def test_the_start_of_a_run_is_not_kept_from_another_worker(ctx):
    x = warm(tt.zeros(()), 6001)
    assert float(x.to_device(ctx.devices[1]) + 1) == 6002


def test_cancelling_gives_each_result_a_value_or_an_error(ctx):
    for _ in range(5):
        ends = [tt.zeros(())]
        for _ in range(8):
            ends.append(warm(ends[-1], 512))
        ctx.cancel()
        values = []
        with contextlib.suppress(tt.errors.CancelledError):
            values.extend(map(float, ends))
        assert values == [512 * n for n in range(len(values))]
    assert float(warm(tt.zeros(()))) == 6000


def test_fused_ops_meet_the_memory_limits():
    def total(size):
        x = tt.ones(size)
        for _ in range(6):
            x = tt.sum(x[:, None] * x, axis=0) / size
        return x

    def outer(condition):
        found = tt.astype(tt.raw_ops.Where(condition=condition), tt.float32)
        return tt.sum(found * tt.raw_ops.Transpose(x=found, perm=[1, 0]) + 1) * 2

    def rows(x):
        return [
            tt.raw_ops.Slice(input=(x := x + 1), begin=[0, 0], size=[1, 64]) for _ in range(5000)
        ]

    with Daemon("--context-memory", "64MiB") as worker, tt.connect(worker.address) as ctx:
        with backlog():
            results = [total(8) for _ in range(200)] + [total(8000)]
        assert results[-2].tolist() == [1] * 8 and fused(worker.address)
        few = tt.asarray(np.arange(8000) < 3) | False
        with backlog():
            results += [outer(each) for each in [few] * 1000 + [few | True]]
        with backlog():
            results += rows(tt.ones((64, 64)))  # Each keeps 16 KiB alive.
        for number in (200, 1201, -1):
            with pytest.raises(MemoryError, match="--context-memory"):
                results[number].numpy()
        ctx.sync()
