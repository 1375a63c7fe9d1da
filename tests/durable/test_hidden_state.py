"""What ops reach without a variable's own handle is kept or refused, and never silently changed."""

import numpy as np
import pytest

import teletensor as tt
from teletensor import raw_ops as ops
from teletensor.errors import InvalidArgumentError, WorkerLostError
from tests.support.durable import MARKS, connect

pytestmark = MARKS
ONE = np.array([1])


def table(name=""):
    return ops.MutableHashTableV2(key_dtype=tt.int64, value_dtype=tt.int64, shared_name=name)


def variable(name="", size=100_000):
    return ops.VarHandleOp(dtype=tt.float64, shape=[size], shared_name=name)


def total(handle):
    return ops.ReadVariableOp(resource=handle, dtype=tt.float64).sum()


def fill_memory(ctx):
    """Makes all that is older spill, under a limit of 40 MiB."""
    kept = [tt.full(1 << 20, float(number), dtype=tt.float64) + 0 for number in range(9)]
    ctx.sync()
    return kept


@pytest.mark.parametrize("how", ["log", "snapshot"])
def test_random_ops_of_tensorflow_neither_repeat_nor_change_their_numbers(start, tf, how):
    def draw(seed):
        return tt.raw_ops.RandomUniform(shape=[5], dtype=tt.float32, seed=seed)

    worker = start()
    with connect(worker):
        seeded = [
            lambda: draw(1),
            tt.function(lambda: draw(2) * 2),
            tt.from_tf(tf.function(lambda: tf.random.uniform([5], seed=3))),
        ]
        _, rows, _ = tt.raw_ops.FractionalMaxPool(
            value=tt.ones((1, 300, 3, 1), dtype=tt.float32), pooling_ratio=[1, 1.5, 1, 1]
        )
        drawn = [rows, draw(0), *(each() for each in seeded)]
        seen = [each.numpy().tolist() for each in drawn]
        worker.restart(how)
        assert [(each * 1).numpy().tolist() for each in drawn] == seen
        for each in seeded:
            with pytest.raises(WorkerLostError, match="seeded"):
                each().numpy()
        for seed in (0, 4):
            assert draw(seed).numpy().tolist() not in seen


@pytest.mark.parametrize("how", ["log", "snapshot"])
def test_what_a_name_or_a_kernel_holds_does_not_begin_afresh(start, how):
    def inserter(name):
        def insert(keys):
            ops.LookupTableInsertV2(table_handle=(handle := table(name)), keys=keys, values=keys)
            return ops.LookupTableSizeV2(table_handle=handle)

        return tt.function(insert)

    def add_sparse():
        return ops.AddSparseToTensorsMap(
            sparse_indices=[ONE], sparse_values=ONE, sparse_shape=ONE + 1
        )

    def sample():
        sizes = {"num_true": 1, "num_sampled": 1, "range_max": 10}
        return ops.LearnedUnigramCandidateSampler(true_classes=[ONE], unique=False, **sizes)[0]

    worker = start()
    with connect(worker) as ctx:
        named, unnamed = inserter("seen"), inserter("")
        assign = tt.function(lambda x: ops.AssignVariableOp(resource=variable("v", 1), value=x))
        named(ONE), unnamed(ONE), assign(ONE * 2.0), sample()
        sparse = add_sparse().reshape(1)
        ctx.sync()
        worker.restart(how)
        for use in (
            lambda: named(np.arange(2)),  # Another trace.
            lambda: ops.LookupTableSizeV2(table_handle=table("seen")),
            lambda: unnamed(ONE),
            lambda: total(variable("v", 1)),
            add_sparse,
            lambda: ops.TakeManySparseFromTensorsMap(sparse_handles=sparse, dtype=tt.int64)[1],
            sample,
        ):
            with pytest.raises(WorkerLostError, match="restarted, and cannot restore"):
                use().numpy()
        assert inserter("another")(ONE) == 1


def test_a_variable_is_whole_by_its_name_and_through_any_handle(start):
    worker = start("--max-memory", "40MiB")
    with connect(worker) as ctx:
        named, later, packed = handles = [variable("a"), variable("b"), variable()]
        for each in handles:
            ops.AssignVariableOp(resource=each, value=tt.ones(100_000, tt.float64) + 0)

        @tt.function
        def add_one():
            ops.AssignAddVariableOp(resource=variable("a"), value=tt.ones(100_000, tt.float64))

        (unpacked,) = ops.Unpack(value=ops.Pack(values=[packed]), num=1)
        fill_memory(ctx)
        assert tt.function(lambda: total(variable("a")))() == total(unpacked) == 100_000
        for count, how in enumerate(["stop", "log"], 2):
            add_one()
            if how == "stop":
                ops.AssignVariableOp(resource=unpacked, value=tt.zeros(100_000, tt.float64))
            ctx.sync()
            worker.restart(how)
            assert tt.function(lambda: total(variable("b")))() == total(later) == 100_000
            assert (total(named), total(packed)) == (count * 100_000, 0)


def test_a_step_with_a_table_leaves_other_variables_alone(start):
    worker = start("--max-memory", "40MiB")
    with connect(worker) as ctx:
        large = [tt.Variable(each) for each in fill_memory(ctx)]
        steps, early, late, handle = tt.Variable(0), tt.Variable(0), tt.Variable(0), table()

        @tt.function
        def step():
            steps.assign_add(1)
            return ops.LookupTableSizeV2(table_handle=handle)

        def keep_busy():
            x = tt.ones((700, 700))
            return (x @ x @ x @ x).sum()

        assert step() == 0
        worker.await_snapshot()
        with tt.Executor() as first:  # In a replay it ends after the step, and the second before.
            keep_busy(), keep_busy(), early.assign_add(1)
            first.wait()
        keep_busy(), step().numpy()
        with tt.Executor() as second:
            late.assign_add(1)
            second.wait()
        worker.restart("log")
        ctx.sync()
        assert (steps, early, late) == (2, 1, 1)
        assert [each.max() for each in large] == [*range(9)]


def test_ops_whose_threads_race_leave_what_they_left_before(start):
    worker, rng = start("--threads", "2"), np.random.default_rng(0)
    with connect(worker) as ctx:
        turns, sums, singular = tt.Variable(0), variable(size=2000), tt.ones((100, 100))

        @tt.function
        def count_until_failure():
            tt.fori_loop(0, 300, lambda _, x: (turns.assign_add(1), x)[1], 0)
            return tt.linalg.inv(singular @ singular)

        def fail():
            with pytest.raises((InvalidArgumentError, np.linalg.LinAlgError)):
                count_until_failure().numpy()

        fail()
        ops.AssignVariableOp(resource=sums, value=np.zeros(2000))
        ids, values = tt.asarray(rng.integers(0, 2000, 10**6)), tt.asarray(rng.normal(size=10**6))
        ctx.sync()
        worker.await_snapshot()
        for _ in range(20):
            fail()
        ops.ResourceScatterAdd(resource=sums, indices=ids, updates=values)
        empty = ops.Empty(shape=[5000], dtype=tt.int64)

        def state():
            found = turns, ops.ReadVariableOp(resource=sums, dtype=tt.float64), empty * 1
            return [each.numpy().tobytes() for each in found]

        before = state()
        worker.restart("log")
        assert state() == before


@pytest.mark.parametrize("how", ["log", "stop"])
def test_a_tape_over_a_moved_loop_outlives_the_worker(start, tf, how):
    scale = tf.Variable(2.0)

    @tf.function
    def power(count):
        x = tf.ones(())
        for _ in tf.range(count):
            x *= scale
        return x

    worker = start()
    with connect(worker):
        moved = tt.from_tf(power)
        moved(np.array(3))
        with tt.GradientTape() as tape:
            cube = moved(np.array(3))
        assert cube == 8
        worker.restart(how)
        assert tape.gradient(cube, moved.variables[0]) == 12
