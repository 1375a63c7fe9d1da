"""Work that never ends by itself stops when it is cancelled, and leaves no wrong value."""

import numpy as np
import pytest

import teletensor as tt
from teletensor.errors import CancelledError, WorkerLostError
from tests.support.usage import MIB, Usage
from tests.support.workers import eventually, run, status

pytestmark = pytest.mark.long

both_ways = pytest.mark.parametrize("jit", [False, True], ids=["plain", "xla"])
FOREVER = 1 << 62


@pytest.fixture
def usage(cluster):
    return Usage(cluster[0])


def count(n, x):
    return tt.while_loop(lambda i, x: i < n, lambda i, x: (i + 1, tt.sin(x) + 1), (n * 0, x))[1]


def counted(n, x):
    for _ in range(n):
        x = np.sin(x) + 1
    return x


def twice(step, x):
    return tt.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, step(x)), (0, x))[1]


def in_a_condition(n, x):
    return tt.while_loop(lambda y: y.sum() < count(n, y).sum() + 3, lambda y: y + 1, x)


LOOPS = {
    "alone": count,
    "in a branch": lambda n, x: tt.cond(n > 0, lambda: count(n, x), lambda: x),
    "in a loop": lambda n, x: twice(lambda y: count(n, y), x),
    "in a condition": in_a_condition,
    "in a call": lambda n, x: tt.function(count)(n, x) * 2,
    "side by side": lambda n, x: count(n, x) + count(n, -x),
}


@both_ways
@pytest.mark.parametrize("name", LOOPS)
def test_cancel_stops_a_loop_and_the_function_still_works(ctx, usage, name, jit):
    function, x = tt.function(LOOPS[name], jit_compile=jit), tt.asarray([0.5, 1.5])
    expected = LOOPS[name](tt.asarray(3), x).numpy()
    np.testing.assert_allclose(function(tt.asarray(3), x).numpy(), expected, rtol=1e-5)
    endless = function(tt.asarray(FOREVER), x)
    usage.await_work(0.1)
    ctx.cancel()
    with pytest.raises(CancelledError):
        endless.numpy(timeout=20)
    np.testing.assert_allclose(function(tt.asarray(3), x).numpy(timeout=20), expected, rtol=1e-5)


@both_ways
def test_a_loop_of_constants_that_changes_nothing_is_stopped(ctx, usage, jit):
    def spin():
        return tt.while_loop(lambda i: i < 1, lambda i: i, tt.asarray(0))

    endless = tt.function(spin, jit_compile=jit)()
    usage.await_work()
    ctx.cancel()
    with pytest.raises(CancelledError):
        endless.numpy(timeout=20)


@both_ways
@pytest.mark.parametrize("how", ["close", "evict"])
def test_a_loop_ends_with_its_context(cluster, usage, how, jit):
    with tt.connect(cluster[:1]) as ctx:
        endless = tt.function(count, jit_compile=jit)(tt.asarray(FOREVER), tt.ones(1000))
        usage.await_work()
        if how == "evict":
            assert run("evict", cluster[0], "--all").returncode == 0
            with pytest.raises(WorkerLostError):
                endless.numpy()
        ctx.close()
    usage.await_rest()
    assert status(cluster[0])["contexts"] == 0


@both_ways
def test_close_stops_a_loop_that_updates_a_variable(cluster, usage, jit):
    with tt.connect(cluster[:1]) as ctx:
        turns = tt.Variable(0)

        def step(i):
            turns.assign_add(1)
            return i % 5 + 1

        tt.function(lambda i: tt.while_loop(lambda i: i > 0, step, i), jit_compile=jit)(turns + 1)
        usage.await_work()
        with pytest.warns(RuntimeWarning, match="closed before"):
            ctx.close()
    usage.await_rest()


def test_a_graph_and_a_gradient_are_stopped(ctx, usage):
    with tt.Graph() as graph:
        turns = graph.placeholder(tt.int64, ())
        result = count(turns, tt.ones(2))

    @tt.function
    def gradient(n, x):
        with tt.GradientTape() as tape:
            tape.watch(x)
            y = count(n, x).sum()
        return tape.gradient(y, x)

    for start in (
        lambda: graph.run(result, {turns: FOREVER}),
        lambda: gradient(tt.asarray(FOREVER), tt.ones(2)),
    ):
        endless = start()
        usage.await_work()
        ctx.cancel()
        with pytest.raises(CancelledError):
            endless.numpy(timeout=20)


def test_what_a_loop_had_gathered_goes_back_to_the_system(ctx, usage):
    @tt.function
    def gather(x):
        def step(items, x):
            return tt.raw_ops.TensorListPushBack(input_handle=items, tensor=x), x + 1

        any_size = np.int32(-1)
        items = tt.raw_ops.EmptyTensorList(
            element_shape=any_size, max_num_elements=any_size, element_dtype=x.dtype
        )
        # It ends at 1 GiB, in case the test fails to stop it.
        return tt.while_loop(lambda _, x: x[0] < 1 << 16, step, (items, x))[1]

    ctx.sync()
    before = usage.memory
    gather(tt.ones(4096))
    eventually(lambda: usage.memory > before + 200 * MIB)
    ctx.cancel()
    eventually(lambda: usage.memory < before + 50 * MIB)


def test_a_compiled_loop_that_is_cut_short_changes_no_variable(ctx, usage):
    turns, last, read = tt.Variable(0), tt.Variable(np.zeros(2)), tt.Variable(np.ones(2))

    @tt.function(jit_compile=True)
    def train(n):
        def step(i):
            turns.assign_add(1)
            return i + 1

        tt.while_loop(lambda i: i < n, step, n * 0)
        last.assign(count(n, read * 1))

    train(tt.asarray(3))
    ctx.sync()
    train(tt.asarray(FOREVER))
    usage.await_work(0.1)
    ctx.cancel()
    assert int(turns) == 3
    np.testing.assert_allclose(last.numpy(), counted(3, np.ones(2)))


def test_cancelling_one_executor_leaves_the_same_compiled_loop_on_another(ctx, usage):
    function, x = tt.function(count, jit_compile=True), tt.ones(2)
    function(tt.asarray(1), x).numpy()
    with tt.Executor() as first:
        stopped = function(tt.asarray(FOREVER), x)
    with tt.Executor() as second:
        running = function(tt.asarray(FOREVER), x)
    usage.await_work()
    first.cancel()
    with pytest.raises(CancelledError):
        stopped.numpy(timeout=20)
    usage.await_work()
    second.cancel()
    with pytest.raises(CancelledError):
        running.numpy(timeout=20)
