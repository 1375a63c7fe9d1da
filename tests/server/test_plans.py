"""What a program sees of the planner: the same bits however it ran, and writes that cost little."""

import contextlib
import random
import threading
import time
from collections import Counter

import numpy as np
import pytest

import teletensor as tt
from tests.support.workers import Daemon, eventually, status

pytestmark = pytest.mark.long

MIB = 1 << 20
STEPS = [
    lambda xp, a, b: a * 0.5 - b,
    lambda xp, a, b: xp.tanh(a) + xp.exp(-b * b),
    lambda xp, a, b: xp.sin(a.T * 2).T * b[::-1],
    lambda xp, a, b: a / (1 + xp.sum(b * b, axis=0)),
    lambda xp, a, b: a - xp.mean(b, axis=1, keepdims=True),
    lambda xp, a, b: xp.where(a > b, a, xp.sqrt(abs(b)) ** 1.5),
    lambda xp, a, b: xp.maximum(a, b.max(axis=-1, keepdims=True) - 1) - a.var(),
    lambda xp, a, b: a + (b @ a[0])[:, None] / a.shape[1],
    lambda xp, a, b: a.astype(xp.float32).astype(a.dtype),
    lambda xp, a, b: a.copy(),
    lambda xp, a, b: a[::-1],
    lambda xp, a, b: a.reshape(-1).reshape(a.shape),
]
WRITES = [
    "a -= b / 2",
    "a[1:] = b[:-1]",
    "a[1:-1, 1:-1] = (b[2:, 1:-1] + b[:-2, 1:-1]) / 2",
    "a[:, 1:] += a[:, :-1] / 8",
    "a[3] = b[5]",
    "a[2, 3] += b[1, 1]",
    "a[4, :9] *= 0.5",
    "a.T[2] = 0.25",
    "a[1:][2][3:] = 1",
    "a[:] = b * 0.75",
    "a[[1, 4]] = b[:2]",
    "a[mask] = 0.5",
    "a[mask] = b[mask]",
]


@contextlib.contextmanager
def backlog():
    """The worker sees the block's ops all at once, however fast it is."""
    queue = tt.raw_ops.FIFOQueueV2(component_types=[tt.int64])
    tt.raw_ops.QueueDequeueV2(handle=queue, component_types=[tt.int64])
    yield
    with tt.Executor():
        tt.raw_ops.QueueEnqueueV2(handle=queue, components=[tt.asarray(1)])


def random_program(xp, seed, after_each=lambda values: None):
    """Expressions, views and writes, and one write that fails midway."""
    choose, rng = random.Random(seed), np.random.default_rng(seed)
    shape = choose.choice([(620, 450), (620, 450), (40, 7000), (300, 200), (12, 12)])
    dtype = choose.choice([np.float32, np.float64])
    values = [xp.asarray(rng.normal(size=shape).astype(dtype)) for _ in range(3)]
    mask, bad = xp.asarray(rng.random(shape) < 0.3), xp.asarray([1, 10**6]) + 0
    for turn in range(24):
        if choose.random() < 0.5:
            step = choose.choice(STEPS)
            values[choose.randrange(3)] = step(xp, choose.choice(values), choose.choice(values))
        else:
            names = {"a": choose.choice(values), "b": choose.choice(values), "mask": mask}
            exec(choose.choice(WRITES), {}, names)
            names.clear()
        if turn == 12 and xp is tt and seed % 3 == 0:
            values[0][bad] = 7
            with pytest.raises(IndexError):
                values[0].numpy()
        after_each(values)
    return values


@pytest.fixture(scope="module")
def unfused():
    with Daemon("--no-fusion") as worker:
        yield worker.address


@pytest.mark.parametrize("seed", range(15))
def test_bits_depend_on_neither_timing_nor_what_is_alive(ctx, unfused, seed):
    kept, other = [], tt.Executor()

    def keep(values):
        kept.append([(each.copy(), each[1:]) for each in values])

    def dawdle(values):
        ctx._backend.waits.flush()
        time.sleep(random.random() / 300)

    def read_elsewhere(values):
        with other:
            kept.append(values[1].sum())

    def bits(after_each=lambda values: None):
        return [each.tobytes() for each in tt.fetch(random_program(tt, seed, after_each))]

    with backlog() if seed % 3 else contextlib.nullcontext():
        tensors = random_program(tt, seed)
    arrays = tt.fetch(tensors)
    for actual, expected in zip(arrays, random_program(np, seed), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=2e-3, atol=2e-3)
    expected = [each.tobytes() for each in arrays]
    for hook in (keep, dawdle, read_elsewhere, lambda _: ctx.sync()):
        assert bits(hook) == expected, hook.__name__
    with tt.connect(unfused):
        assert bits() == expected


def test_threads_that_write_and_read_one_tensor_see_whole_writes(ctx):
    x, seen = tt.zeros((4, 200_000)), []

    def work(row):
        with tt.Executor():
            for _ in range(25):
                x[row] += 1
                seen.append((lambda y: (y.max(axis=1) - y.min(axis=1)).sum())(x.copy()))

    threads = [threading.Thread(target=work, args=(row,)) for row in range(4)]
    for each in threads:
        each.start()
    for each in threads:
        each.join()
    assert np.unique(x.numpy()).tolist() == [25]
    assert set(map(float, seen)) == {0}


@pytest.fixture(scope="module")
def worker():
    with Daemon("--context-memory", "40MiB") as daemon:
        yield daemon.address


@pytest.fixture
def tight(worker):
    with tt.connect(worker) as context:
        yield context


@pytest.mark.parametrize(
    "dtype", ["float64", "float32", "float16", "bfloat16", "uint8", "complex64"]
)
@pytest.mark.parametrize("source", ["made", "uploaded"])
def test_writes_and_sums_work_on_four_fifths_of_the_memory(tight, dtype, source):
    dtype = getattr(tt, dtype)
    shape = (64, MIB // 2 // dtype.itemsize)
    x = (
        tt.full(shape, 5, dtype=dtype)
        if source == "made"
        else tt.asarray(np.full(shape, 5, dtype.dtype))
    )
    x -= 1
    x *= x
    x[1:] += x[0] - 15
    x[2] = 3
    x.T[0] = 1
    x.reshape(-1)[1] = 2
    for step in (1, -1):
        x.reshape(-1)[::2] += dtype.dtype.type(step % 256 if dtype is tt.uint8 else step)
        x[tt.asarray(1) + 0 :] *= 1
        flipped = x.T
        flipped *= 1
        del flipped
    x[:, [0]] = 1
    x[[4, 5], [1, 1]] = 9
    assert x[:6, :2].tolist() == [[1, 2], [1, 17], [1, 3], [1, 17], [1, 9], [1, 9]]
    if dtype is not tt.complex64:
        assert float(x.var()) == pytest.approx(3.03, rel=0.02)
        assert float(x[7:, 2:].sum(dtype=tt.float64)) == 17 * 57 * (shape[1] - 2)
        count = ((x > 3) & (x < 17)).sum()
        assert int(count) == shape[1]


@pytest.mark.parametrize("shape", [(8 * MIB,), (2048, 4096)])
def test_a_variable_of_four_fifths_of_the_memory_is_updated(tight, shape):
    v = tt.Variable(tt.ones(shape))
    v -= 3
    v *= v[(0,) * len(shape)]
    v[1] += 1
    assert tt.fetch([v.min(), v.max(), v[1].min()]) == [4, 5, 5]
    v[:] = 7
    v.assign_add(2.0)
    assert tt.fetch([v.min(), v.max()]) == [9, 9]


def test_what_holds_the_old_value_keeps_it(ctx, cluster):
    x = tt.ones((700, 700))
    with tt.GradientTape() as tape:
        tape.watch(w := tt.ones(()))
        loss = (x * w).sum()
    with backlog():
        copy, moved, future = x.copy(), x.to_device(ctx.devices[1]), tt.fetch_async(x[:300])
        x += 1
    variable = tt.Variable(x)
    x += 1
    ctx.publish("old", x)
    x += 1
    published = ctx.lookup("old")
    published += 10
    found = [copy, moved, variable, ctx.lookup("old"), x, published]
    ctx.unpublish("old")
    assert [np.unique(each.numpy()).tolist() for each in found] == [[1], [1], [2], [3], [4], [13]]
    assert future.result().max() == 1 and float(tape.gradient(loss, w)) == 700 * 700


def test_a_profile_and_the_status_say_how_ops_ran(ctx, cluster):
    x, before = tt.ones((1000, 1000)), status(cluster[0])["fused_ops"]
    with tt.profile() as p, backlog():
        total = (x.T * 2 + 1).sum()
        x[0] = 3
    ran = [(op.name, op.how, op.bytes) for op in p.ops if "Queue" not in op.name]
    assert ran == [
        ("Transpose", "view", 4_000_000),
        ("Mul", "fused", 0),
        ("AddV2", "fused", 0),
        ("Sum", "fused", 4),
        ("TensorStridedSliceUpdate", "in place", 4_000_000),
    ]
    assert "1 in place" in repr(p) and float(total) == 3_000_000
    assert status(cluster[0])["fused_ops"] - before == 3


def test_an_error_in_a_chain_names_its_op_and_spares_the_rest(ctx):
    x = tt.arange(1_000_000)
    with backlog():
        before = x + 1
        broken = (before * 2) // (x - 5)
        after = before - 1
    with pytest.raises(tt.errors.InvalidArgumentError, match=r"(?s)FloorDiv.*test_plans.py"):
        broken.numpy()
    assert int(after[-1]) == 999_999


def test_cancelling_gives_each_result_a_value_or_an_error(ctx):
    for _ in range(5):
        ends = [tt.zeros(300_000)]
        for _ in range(8):
            x = ends[-1]
            for _ in range(40):
                x = x + 1
            ends.append(x)
        time.sleep(0.005)
        ctx.cancel()
        values = []
        with contextlib.suppress(tt.errors.CancelledError):
            values.extend(float(each.min()) for each in ends)
        assert values == [40 * n for n in range(len(values))]


def scale_rows(x, w):
    for row in list(x):
        row *= w


def walk(x, w):
    rest = x
    for i in range(len(x) - 1):
        rest = rest[1:]
        rest[0] = i * w


@pytest.mark.parametrize("program", [scale_rows, walk])
def test_writes_through_many_views_take_a_few_ops_each(ctx, program):
    expected, x, w = np.ones((200, 3), np.float32), tt.ones((200, 3)), tt.asarray(2.0)
    program(expected, 2)
    with tt.profile() as p, tt.GradientTape() as tape:
        tape.watch(w)
        program(x, w)
    assert len(p.ops) <= 6 * 200
    np.testing.assert_array_equal(x.numpy(), expected)
    assert float(tape.gradient(x, w)) == expected[program is walk :].sum() / 2


def test_a_view_read_after_its_tape_has_closed_is_differentiated(ctx):
    x, w = tt.ones((2, 2)), tt.asarray(3.0)
    column = x[:, 0]
    with tt.GradientTape() as tape:
        tape.watch(w)
        x *= w
        with tape.stop_recording():
            assert column.tolist() == [3, 3]
    assert float(tape.gradient(column, w)) == 2


def test_a_context_that_allows_it_has_repeated_runs_compiled(cluster):
    def step(xp, x, w):
        for _ in range(60):
            x = xp.tanh(x @ w) * 0.5 + x[::-1] * 0.25
            x[0, 1:] = x[1, :-1] - 0.125
        return x

    rng = np.random.default_rng(0)
    start, weights = rng.normal(size=(2, 8, 8))
    expected, ways = step(np, start, weights), Counter()
    with tt.connect(cluster[:1], compile=True):
        x, w = tt.asarray(start), tt.Variable(weights)

        def has_compiled():
            with tt.profile() as p, backlog():
                result = step(tt, x, w)
            np.testing.assert_allclose(result.numpy(), expected, rtol=1e-9)
            ways.update(op.how for op in p.ops)
            return ways["XLA"]

        failed = status(cluster[0])["failed_fusions"]
        eventually(has_compiled, seconds=90)
        assert status(cluster[0])["failed_fusions"] == failed
        with pytest.raises(IndexError, match="GatherV2"):
            step(tt, x[tt.arange(8) + 1], w).numpy()


STATEMENTS = [
    "b[1:-1, 1:-1] = (a[2:, 1:-1] + a[:-2, 1:-1] - 2 * a[1:-1, 2:] ** 2) / 7",
    "a[1:] -= 0.5 * (b[1:] - b[:-1])",
    "a[1:] = (a[1:] + a[:-1]) * 0.5",
    "a[:, ::2] = xp.where(b[:, 1::2] > 0, -abs(a[:, ::2]), b[0, ::2] / 3)",
    "b[:] = (a[:, :1] - b[2]) * 0.25 + (a > b).astype(a.dtype)",
    "kept = a * 0.5; b[:] = kept - b * 0.25; a = kept + 0.125",
    "b = (a.T * 0.5 - b.T * 0.25).T; a[0] = b[1] * 0.5",
]


@pytest.mark.parametrize("shape", [(300, 402), (900, 602)], ids=["statement", "chain"])
@pytest.mark.parametrize("statement", STATEMENTS)
def test_a_statement_that_comes_again_and_again_keeps_numpys_bits(ctx, statement, shape):
    start = np.random.default_rng(0).uniform(-0.5, 0.5, (2, *shape)).astype(np.float32)
    ours = {"xp": tt, "a": tt.asarray(start[0]), "b": tt.asarray(start[1])}
    theirs = {"xp": np, "a": start[0].copy(), "b": start[1].copy()}
    loop = f"for _ in range({24_000_000 // start.size}): {statement}"

    def is_fused():
        with tt.profile() as p, backlog():
            exec(loop, ours)
        exec(loop, theirs)
        for name in "ab":
            assert ours[name].numpy().tobytes() == theirs[name].tobytes()
        return any(op.how == "fused" for op in p.ops)

    is_fused()
    eventually(lambda: is_fused() or ".T" in statement, seconds=60)  # It compiles meanwhile.


@pytest.mark.parametrize("function", [tt.exp, tt.tan, tt.sum])
def test_a_reader_rounds_alike_wherever_its_input_is_stored(ctx, function):
    a = tt.asarray(np.random.default_rng(0).random(600_000))
    expected = function(a + 0.5).numpy()
    x = tt.zeros_like(a)
    with backlog():
        shifted = a + 0.5
        result = function(shifted)
        x[::-1] = shifted
        del shifted
    assert result.numpy().tobytes() == expected.tobytes()
    np.testing.assert_array_equal(x.numpy()[::-1], a.numpy() + 0.5)


@pytest.mark.parametrize(
    "write",
    [
        "x[:, [3, -1, 3]] = v[:30, :3, :20]",
        "x[..., [[0, 1], [5, 4]]] = v[0, :2, :2]",
        "x[:, [1, 2], [7, 0]] = v[:30, :2, 0]",
        "x[:, 4, [7, 0]] = 2",
        "x[:, [1, 2]] += v[0, 0, :20]",
        "x[:, xp.arange(40)[::-1]] = x * 2",
        "x.T[:, [1, 2]] = v[None, :20, :2, :1]",
        "x[:, []] = 1",
    ],
)
def test_writes_through_arrays_on_later_axes_are_numpys(ctx, write):
    start, values = np.random.default_rng(0).random((2, 30, 40, 20))
    ours = {"xp": tt, "x": tt.asarray(start), "v": tt.asarray(values)}
    for names in ours, {"xp": np, "x": start, "v": values}:
        exec(write, names)
    with pytest.raises(IndexError):
        ours["x"][:, tt.arange(2) + 39] = 0
        ctx.sync()
    np.testing.assert_array_equal(ours["x"].numpy(), start)


@pytest.mark.parametrize("key", ["x > 1", "x[2:]", "slice(x[2], None)"])
def test_a_write_whose_index_came_from_an_undone_write_still_counts(ctx, key):
    x, y = tt.arange(4), tt.zeros(4)
    with backlog():
        x[tt.arange(1) + 9] = 1
        y[eval(key)] = 7
    with pytest.raises(IndexError):
        ctx.sync()
    assert y.tolist() == [0, 0, 7, 7]
