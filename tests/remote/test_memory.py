import contextlib
import gc
import random

import numpy as np
import psutil
import pytest

import teletensor as tt
from tests.support.ops import Gate
from tests.support.workers import eventually, live, run_python, status


def test_dropping_a_tensor_frees_it_and_its_mirror_with_no_further_call(ctx):
    x = tt.asarray(np.ones(1 << 20, np.uint8))
    with tt.device(ctx.devices[1]):
        assert (x + 1).numpy()[0] == 2
    eventually(lambda: live(ctx.addresses, "live_bytes") == [1 << 20, 1 << 20])
    del x
    eventually(lambda: live(ctx.addresses) == [0, 0])


def test_dropping_an_explicit_copy_frees_it(ctx):
    x = tt.asarray(np.ones(1000))
    assert x.to_device(ctx.devices[1]).numpy()[0] == 1
    eventually(lambda: live(ctx.addresses) == [1, 0])


def test_a_cancelled_copy_lets_go_of_its_source(ctx):
    with tt.device(ctx.devices[1]):
        gate = Gate()
    with tt.Executor() as executor, tt.device(ctx.devices[1]):
        gate.block()
        tt.asarray(np.ones(1000), device=ctx.devices[0]) + 1
    eventually(lambda: live(ctx.addresses)[0] == 1)
    executor.cancel()
    eventually(lambda: live(ctx.addresses)[0] == 0)


def test_closing_frees_everything(cluster):
    with tt.connect(cluster) as ctx:
        kept = tt.asarray(np.ones(10))
        ctx.sync()
        assert (live(cluster, "contexts"), live(cluster)) == ([1, 1], [1, 0])
    assert (live(cluster, "contexts"), live(cluster), kept.shape) == ([0, 0], [0, 0], (10,))


def test_intermediates_do_not_pile_up(ctx):
    worker = psutil.Process(status(ctx.addresses[0])["pid"])
    x = tt.raw_ops.Fill(dims=[10_000_000], value=0.0)
    ctx.sync()
    before = peak = worker.memory_info().rss
    for _ in range(100):  # 4 GB, were they all kept.
        x = x + 1
    total = tt.raw_ops.Max(input=x, axis=0)
    while live(ctx.addresses)[0] < 2:
        peak = max(peak, worker.memory_info().rss)
    assert float(total) == 100
    assert peak - before < 1e9


@pytest.mark.long
@pytest.mark.parametrize("seed", range(12))
def test_random_programs_match_numpy_and_leave_nothing(ctx, seed):
    run_random_program(ctx, random.Random(seed))
    gc.collect()
    ctx.sync()
    assert live(ctx.addresses) == [0, 0]


def run_random_program(ctx, rng):
    executors = [tt.Executor(), tt.Executor(stop_on_error=rng.random() < 0.3)]
    size = rng.choice([2, 20, 400])  # A constant, a value on the link, and a bulk transfer.
    functions = [
        lambda a, b: a + b,
        lambda a, b: a * b - 3,
        lambda a, b: (a ^ b) // 7,
        lambda a, b: -a,
        *[lambda a, b: a @ b] * (size < 100),
    ]
    pool = []  # Tensors, each with the value that NumPy gives.
    for _ in range(200):
        device = rng.choice([None, *ctx.devices])
        action = rng.choices(["new", "op", "move", "del", "fetch"], [1, 8, 2, 5, 1])[0]
        with rng.choice(executors), tt.device(device):
            if action == "new" or not pool:
                value = np.random.default_rng(rng.getrandbits(32)).integers(-99, 99, (size, size))
                pool.append((tt.asarray(value), value))
            elif action == "op":
                function, operands = rng.choice(functions), rng.choices(pool, k=2)
                pool.append(tuple(function(*pair) for pair in zip(*operands, strict=True)))
                del operands
            elif action == "move":
                index = rng.randrange(len(pool))
                pool[index] = (pool[index][0].to_device(rng.choice(ctx.devices)), pool[index][1])
            elif action == "del":
                del pool[rng.randrange(len(pool))]
            else:
                np.testing.assert_array_equal(*tt.fetch(rng.choice(pool)))
    for actual, expected in tt.fetch(pool):
        np.testing.assert_array_equal(actual, expected)


MILLION_OPS = """
import sys, psutil, teletensor as tt
processes = [psutil.Process(), psutil.Process(int(sys.argv[2]))]
with tt.connect(sys.argv[1]) as ctx:
    x = tt.asarray(0)
    for block in range(5):
        for i in range(block * 100_000, (block + 1) * 100_000):
            x = (x + i) - 1  # A new constant at every turn.
        ctx.sync()
        print(*(process.memory_info().rss for process in processes))
    assert ctx.stats().ops == 1_000_000
    assert int(x) == sum(range(500_000)) - 500_000
"""


@pytest.mark.long
@pytest.mark.timeout(1200)  # It takes its share of the cores, and so minutes on a busy machine.
def test_a_million_ops_leave_memory_flat(cluster):
    result = run_python(MILLION_OPS, cluster[0], str(status(cluster[0])["pid"]), timeout=None)
    assert result.returncode == 0, result.stderr
    sizes = np.array([line.split() for line in result.stdout.splitlines()], float)
    # 800,000 ops lie between the two, so a leak of 25 bytes an op would show.
    assert (sizes[-1] - sizes[0] < 20e6).all(), sizes


def test_no_cycle_keeps_a_tensor_alive(ctx, no_collections):
    x = tt.asarray(np.ones(1000))
    tt.asarray([x, x])[0].T.sum().numpy()
    tt.raw_ops.Assert(condition=False, data=[1])
    with contextlib.suppress(tt.errors.InvalidArgumentError):
        x.numpy()
    del x
    ctx.sync()
    assert live(ctx.addresses) == [0, 0]
