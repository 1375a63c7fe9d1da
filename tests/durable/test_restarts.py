"""A program goes on after its worker has been stopped or killed."""

import contextlib
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import teletensor as tt
from benchmarks import kills
from teletensor._wire import dtypes
from teletensor.errors import (
    AbortedError,
    CancelledError,
    DeadlineExceededError,
    OutOfRangeError,
    WorkerLostError,
    WorkerUnreachableError,
)
from tests.support.durable import MARKS, connect
from tests.support.ops import blocked_on, this_line
from tests.support.workers import eventually

pytestmark = MARKS
HOWS = ["log", "snapshot", "stop"]
DTYPES = """bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64
complex64 complex128 float8_e4m3fn float8_e5m2"""


def test_tensors_of_every_kind_keep_their_bits(start):
    worker, rng = start(), np.random.default_rng(0)
    arrays = [
        rng.uniform(0, 100, shape).astype(dtypes.as_dtype(name).dtype)
        for name in DTYPES.split()
        for shape in [(), (0, 3), (7,), (300, 200), (1100, 1000)]
    ]
    arrays += [np.array([b"", b"a\0b", b"x" * size], object) for size in (5, 3 << 20)]
    with connect(worker):
        tensors = [tt.raw_ops.Identity(input=tt.asarray(each)) for each in arrays]
        variables = [tt.Variable(each) for each in tensors]
        base = tt.sin(tt.arange(1e6).reshape(1000, 1000))
        views = [base.T, base[::-3, 5:], tt.broadcast_to(base[0], (40, 1000)), base.T * 2]
        # The order of a sum follows from the strides.
        sums = [each.sum(axis=0).numpy() for each in views]
        for how in HOWS:
            worker.restart(how)
            for found in (tt.fetch(tensors), tt.fetch(variables)):
                for ours, expected in zip(found, arrays, strict=True):
                    assert (ours.dtype, ours.shape) == (expected.dtype, expected.shape)
                    assert (
                        ours.tolist() == expected.tolist()
                        if ours.dtype == object
                        else ours.tobytes() == expected.tobytes()
                    )
            for view, expected in zip(views, sums, strict=True):
                assert view.sum(axis=0).numpy().tobytes() == expected.tobytes()


def test_updates_functions_and_draws_go_on_exactly_once(start, ctx):
    def program(pause):
        rng, count = tt.random.default_rng(3), tt.Variable(0)
        x, weights = tt.zeros((600, 600)), tt.Variable(tt.zeros(50_000))
        named = {"dtype": tt.int64, "shape": [], "shared_name": "total"}
        tt.raw_ops.AssignVariableOp(resource=tt.raw_ops.VarHandleOp(**named), value=tt.asarray(0))

        @tt.function
        def step():
            count.assign_add(1)
            weights.assign(weights * 0.9 + rng.normal(size=50_000, dtype=tt.float32))

        for how in HOWS:
            for row in range(300):
                step()
                x[row] += weights[:600]
                handle = tt.raw_ops.VarHandleOp(**named)
                tt.raw_ops.AssignAddVariableOp(resource=handle, value=tt.asarray(2))
            pause(how)
        total = tt.raw_ops.ReadVariableOp(resource=handle, dtype=tt.int64)
        return int(count), int(total), x.numpy().tobytes(), weights.numpy().tobytes()

    expected, worker = program(lambda _: None), start()
    with connect(worker):
        assert program(worker.restart) == expected
    assert expected[:2] == (900, 1800)


def test_a_wait_says_that_it_is_recovering_and_gives_up_if_nothing_answers(start):
    worker = start()
    with tt.connect(worker.address, reconnect_timeout=2):
        x = tt.arange(4) * 2
        assert x.sum() == 12
        worker.stop(signal.SIGKILL)
        with pytest.raises(WorkerUnreachableError):
            x.numpy()
        worker.start()

        def fetched():
            try:
                return x.numpy().tolist()
            except WorkerUnreachableError:
                return None

        with pytest.warns(RuntimeWarning) as caught:
            eventually(fetched, 150)
        assert sum("is recovering this context" in str(each.message) for each in caught) == 1
        assert fetched() == [0, 2, 4, 6]


def test_time_spent_down_counts_toward_no_lease_or_ttl(start):
    worker = start()
    with connect(worker, lease=6) as ctx:
        x = tt.ones(3) + 1
        ctx.publish("brief", x, ttl=9)
        worker.stop()
        time.sleep(10)
        worker.start()
        assert x.sum() == ctx.lookup("brief").sum() == 6
        eventually(lambda: not ctx.published(), 60)
        ctx.publish("briefer", x, ttl=3)
        time.sleep(10)  # With no call, so that nothing is logged.
        worker.kill()
        assert not ctx.published()


@pytest.mark.parametrize("how", ["log", "snapshot"])
def test_errors_cancels_and_timeouts_stay_as_they_were(start, how):
    worker = start("--context-memory", "64MiB")
    with connect(worker) as ctx:
        count, x = tt.Variable(0), tt.arange(5.0)
        failed, refused = x[tt.asarray([9]) * 1], tt.ones(100 << 20) + 1
        count.assign_add(failed.astype(tt.int64)[0])
        with pytest.raises(IndexError):
            ctx.sync()
        with pytest.raises(DeadlineExceededError):
            ctx.kv.get("late", timeout=0.1)
        ctx.kv.set("late", 1)

        @tt.function
        def endless():
            return tt.while_loop(lambda i: i >= 0, lambda i: (count.assign_add(1) * 0 + i,), (0,))

        endless()
        time.sleep(1)
        dropped = count.assign_add(10**9) + 0
        ctx.cancel()
        turns = int(count)
        undone = tt.zeros(4)
        undone[tt.asarray([7]) * 1] = 1
        undone[0] = 5
        worker.restart(how)
        with pytest.raises(IndexError):
            undone.numpy()
        assert undone.numpy().tolist() == [5, 0, 0, 0]
        ctx.sync()  # No error is raised a second time.
        assert int(count) == turns < 10**9
        for tensor, error in [
            (failed, IndexError),
            (refused, MemoryError),
            (dropped, CancelledError),
        ]:
            with pytest.raises(error):
                tensor.numpy()


@pytest.mark.parametrize("how", ["log", "snapshot"])
def test_a_copy_that_is_still_awaited_holds_up_nothing_and_comes_later(start, cluster, how):
    worker = start()
    with tt.connect([cluster[0], worker.address], reconnect_timeout=150) as ctx:
        gate, late = blocked_on("/task:0")
        copy, count = late.to_device("/task:1"), tt.Variable(0, "/task:1")
        assert count.assign_add(1) == 1
        worker.restart(how)
        assert count.assign_add(1) == 2
        gate.open(5)
        assert copy * 2 == 10
        ctx.sync()


def test_a_cancel_during_the_replay_undoes_nothing(start):
    worker = start()
    with connect(worker) as ctx:
        count, x = tt.Variable(0), tt.ones((700, 700))
        for _ in range(40):
            count.assign_add((x @ x)[0, 0].astype(tt.int64))
        assert int(count) == 28_000
        worker.kill_engine()
        ctx.cancel()
        assert int(count) == 28_000


def test_what_is_shared_outlives_the_worker_and_its_publisher(start):
    worker = start()
    with connect(worker) as ctx, ThreadPoolExecutor(3) as pool:
        queue, closed = tt.Queue("items", 9), tt.Queue("closed", 1)
        closed.close()
        ctx.publish("total", total := tt.Variable(tt.ones(30_000)))
        expected = np.float32(1)
        for number, how in enumerate(HOWS):
            with connect(worker) as other:  # Its updates must be replayed though it has gone.
                theirs = other.lookup("total")
                for _ in range(5):
                    theirs.assign(theirs * 0.5)
                    other.sync()
                    with ctx.as_default():
                        total.assign_add(3)
                        ctx.sync()
                    expected = expected * np.float32(0.5) + 3
                other.publish(how, {"table": tt.arange(40_000) + number})
                other.kv.set(how, [number])
                tt.Queue("items", 9).put(tt.full(20_000, number))
                tt.Queue("items", 9).put(tt.full(2, -number))
            assert queue.get().max() == [0, 0, 1][number]
            waits = [pool.submit(ctx.kv.get, f"{how}!", 300), pool.submit(ctx.barrier, how, 2, 300)]
            worker.restart(how)
            with connect(worker) as other:
                assert float(other.lookup("total").max()) == float(total.min()) == expected
                assert other.lookup(how)["table"][-1] == 39_999 + number
                assert other.kv.get(how) == [number]
                other.kv.set(f"{how}!", 7)
                other.barrier(how, 2, timeout=300)
            assert [each.result() for each in waits] == [7, None]
            with pytest.raises(OutOfRangeError):
                closed.get(timeout=5)
        assert [int(queue.get()[0]) for _ in range(queue.size())] == [-1, 2, -2]


@pytest.mark.parametrize("how", ["log", "snapshot"])
def test_what_cannot_be_restored_says_so_and_the_rest_lives(start, tf, tmp_path, how):
    module = tf.Module()
    module.scale = tf.Variable(3.0)
    module.f = tf.function(lambda x: x * module.scale, input_signature=[tf.TensorSpec([])])
    tf.saved_model.save(module, tmp_path / "model")
    worker = start()
    with connect(worker) as ctx:
        dataset = tt.from_tf(tf.data.Dataset.range(1, 100))
        batches, total = iter(dataset), tt.Variable(0)
        for _ in range(4):
            total.assign_add(last := next(batches))
        model, double = tt.load_model(tmp_path / "model"), tt.from_tf(tf.function(lambda x: x * 2))
        result = double(model.f(2.0))
        table = {"key_dtype": tt.int64, "value_dtype": tt.int64, "shared_name": "seen"}
        insert = {
            "table_handle": tt.raw_ops.MutableHashTableV2(**table),
            "keys": last,
            "values": last,
        }
        tt.raw_ops.LookupTableInsertV2(**insert)
        drawn = tt.raw_ops.RandomUniform(shape=[5], dtype=tt.float32)
        seen = drawn.numpy()
        ctx.sync()
        worker.restart(how)
        ctx.sync()
        with pytest.raises(WorkerLostError, match="restarted, and cannot restore"):
            list(dataset)
        with contextlib.suppress(WorkerLostError):  # It may be told again, but with no other cause.
            ctx.sync()
        for use in (
            lambda: next(batches) + next(batches),  # One had been read ahead.
            lambda: model.f(1.0),
            lambda: tt.raw_ops.LookupTableSizeV2(table_handle=insert["table_handle"]),
            lambda: tt.raw_ops.LookupTableSizeV2(
                table_handle=tt.raw_ops.MutableHashTableV2(**table)
            ),
        ):
            with pytest.raises(WorkerLostError, match="restarted, and cannot restore"):
                use().numpy()
        assert (int(total), int(last), float(double(result))) == (10, 4, 24)
        assert float(model.variables[0]) == 3
        np.testing.assert_array_equal((drawn * 1).numpy(), seen)


def test_a_replay_neither_writes_a_file_again_nor_reads_one_that_has_changed(start, tmp_path):
    (root := tmp_path / "data").mkdir()
    for name in ("loaded", "same", "changed"):
        np.save(root / f"{name}.npy", np.arange(300_000))
    (root / "text").write_text("first")
    worker = start("--data-root", root)
    with connect(worker):
        same, changed = (tt.open_array(f"{x}.npy", remote=True) for x in ("same", "changed"))
        doubled = tt.load("loaded.npy", remote=True) * 2
        raw = [
            tt.raw_ops.ReadFile(filename="text"),
            tt.function(lambda: tt.raw_ops.ReadFile(filename="text"))(),
            tt.raw_ops.MatchingFiles(pattern="text*"),
        ]
        tt.raw_ops.WriteFile(filename="written", contents="first")
        seen = [each.numpy().tolist() for each in raw]
        tt.save("saved.npy", doubled, remote=True)
        worker.stop(signal.SIGKILL)
        for name in ("text", "text2", "written"):
            (root / name).write_text("second")
        for name in ("loaded", "saved", "changed"):
            np.save(root / f"{name}.npy", np.zeros(300_000, int))
        worker.start()
        assert doubled[-1] == 599_998
        assert same[7:9].numpy().tolist() == [7, 8]
        with pytest.raises(WorkerLostError, match="the file has changed"):
            changed[7:9].numpy()
        assert not np.load(root / "saved.npy").any()
        assert [each.numpy().tolist() for each in raw] == seen
        assert (seen[0], (root / "written").read_text()) == (b"first", "second")


def test_an_op_that_ends_the_engine_three_times_fails_alone(start):
    worker = start("--allow-op", "Abort")
    with connect(worker) as bystander, connect(worker) as ctx:
        with bystander.as_default():
            theirs = tt.Variable(tt.ones(3)).assign_add(1)
        count = tt.Variable(0).assign_add(1)
        bystander.sync()
        _, line = tt.raw_ops.Abort(), this_line()
        count.assign_add(1)
        with pytest.raises(AbortedError, match=rf"(?s)engine 3 times.*{__file__}:{line} "):
            ctx.sync()
        assert (int(count), int(theirs.sum()), worker.status()["restarts"]) == (2, 6, 3)
        worker.kill_engine()
        assert (int(count), worker.status()["restarts"]) == (2, 4)


def test_a_fatal_op_is_found_beside_a_loop_that_never_ends(start):
    worker = start("--allow-op", "Abort")
    with connect(worker) as bystander, connect(worker) as ctx:
        with bystander.as_default():
            endless = tt.function(lambda: tt.while_loop(lambda i: i >= 0, lambda i: i * 1, (0,)))()
        eventually(lambda: worker.status()["functions"], 60)
        x = tt.ones((900, 900))
        for _ in range(8):  # So that in a replay, the loop starts first.
            x = x @ x / 900
        tt.raw_ops.Abort()
        with pytest.raises(AbortedError, match="engine 3 times"):
            ctx.sync()
        bystander.cancel()
        with pytest.raises(CancelledError):
            tt.fetch(endless)


@pytest.mark.timeout(900)
def test_random_programs_give_the_same_bits_through_kills():
    assert not kills.check(kills=8, seed=0)
