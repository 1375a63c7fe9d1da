import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import teletensor as tt
from teletensor_server.policy.limits import CREDIT
from tests.support.ops import Gate, failing, read, variable
from tests.support.workers import eventually, live

ops = tt.raw_ops
Invalid = tt.errors.InvalidArgumentError
pytestmark = pytest.mark.usefixtures("ctx")


def test_sync_mode_raises_at_the_call(ctx):
    weights = variable([1.0, 2.0])
    with tt.Executor(mode="sync"):
        with pytest.raises(Invalid, match="Reshape"):
            failing()
        with pytest.raises(Invalid, match="AssignAdd"):
            ops.AssignAddVariableOp(resource=weights, value=[1.0] * 3)
        assert int(tt.asarray(1) + 1) == 2
    ctx.sync()


def test_an_unknown_mode():
    with pytest.raises(Invalid, match="eager"):
        tt.Executor(mode="eager")


def test_wait_raises_its_own_errors_once():
    with tt.Executor() as executor:
        failing()
    with tt.Executor() as other:
        tt.asarray(1) + 1
    other.wait()
    with pytest.raises(Invalid, match="Reshape"):
        executor.wait()
    executor.wait()


@pytest.mark.parametrize("task", [0, 1])
def test_stop_on_error_aborts_until_cleared_and_replays_nothing(ctx, task):
    with tt.device(ctx.devices[task]):
        counter, x = variable(0.0), tt.asarray(1.0)
    with tt.Executor(stop_on_error=True) as executor:
        before = x + 1
        failing()
        ops.AssignAddVariableOp(resource=counter, value=1.0)
        behind = x + 2
        for _ in range(2):
            with pytest.raises(Invalid, match="Reshape"):
                executor.wait()
        with pytest.raises(Invalid, match="stopped its executor"):
            (x + 3).numpy()
        assert float(before) == 2
        executor.clear_error()
        assert float(x + 4) == 5
        assert float(read(counter)) == 0
        with pytest.raises(Invalid, match="Reshape"):
            behind.numpy()
        executor.wait()
    ctx.sync()


def test_clearing_an_error_that_has_not_been_reported_yet(ctx):
    with tt.Executor(stop_on_error=True) as executor:
        failing()
        executor.clear_error()
        assert int(tt.asarray(1) + 1) == 2
    executor.wait()
    ctx.sync()


def test_cancel_drops_queued_ops_and_interrupts_a_blocked_one(ctx):
    gate, counter = Gate(), variable(0.0)
    with tt.Executor() as executor:
        blocked = gate.block()
        ops.AssignAddVariableOp(resource=counter, value=1.0)
        behind = tt.asarray(1) + 1
        assert int(tt.asarray(7)) == 7
        executor.cancel()
        for tensor in (blocked, behind):
            with pytest.raises(tt.errors.CancelledError):
                tensor.numpy()
        assert float(read(counter)) == 0
    executor.wait()


def test_a_blocked_executor_that_is_out_of_credit_holds_up_no_other(ctx):
    gate, total = Gate(), CREDIT + 1000
    finished, doomed = tt.asarray(3) * 1, tt.asarray(np.ones(1000)) * 1
    ctx.sync()
    start = ctx.stats().ops

    def flood():
        with tt.Executor():
            x = gate.block()
            for _ in range(total):
                x = x + 1
        return x

    with ThreadPoolExecutor() as pool:
        flooded = pool.submit(flood)
        try:
            eventually(lambda: ctx.stats().ops - start == CREDIT)
            assert int(finished + 1) == 4
            del doomed
            eventually(lambda: live(ctx.addresses, "live_bytes")[0] < 8000)
            assert ctx.stats().ops - start == CREDIT + 1
        finally:
            gate.open(0)
        assert float(flooded.result()) == total


def test_a_copy_is_not_held_up_by_the_executor_that_first_asked_for_it(ctx):
    with tt.device(ctx.devices[1]):
        gate = Gate()
    x = tt.asarray(np.arange(1000.0)) * 1
    with tt.device(ctx.devices[1]):
        with tt.Executor() as blocked:
            gate.block()
            x + 1
        assert (x + 2).numpy()[-1] == 1001
    blocked.cancel()


def test_a_variables_ops_keep_their_order_across_executors():
    gate, weights, unrelated = Gate(), variable(1.0), variable(5.0)
    with tt.Executor():
        ops.AssignVariableOp(resource=weights, value=gate.block())
    with tt.Executor():
        later = read(weights)
    assert float(read(unrelated)) == 5
    gate.open(2)
    assert float(later) == 2


def test_threads_share_a_context(ctx):
    shared = tt.asarray(np.ones(500), device=ctx.devices[0]) * 1
    start = threading.Barrier(6)

    def work(number):
        start.wait()
        with tt.device(ctx.devices[number % 3]):
            x = tt.asarray(float(number), tt.float64)
            for step in range(600):
                x = x + shared
                if step % 100 == 0:
                    assert x.numpy()[0] == number + step + 1
        return x.numpy()[0]

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, range(6))) == [600 + number for number in range(6)]


def test_the_context_cancels_every_executor(ctx):
    gate = Gate()
    blocked = [gate.block()]
    with tt.Executor():
        blocked.append(gate.block())
    ctx.cancel()
    assert int(tt.asarray(1) + 1) == 2
    for tensor in blocked:
        with pytest.raises(tt.errors.CancelledError):
            tensor.numpy()


def test_a_cancelled_input_does_not_stop_an_executor(ctx):
    with tt.Executor() as other:
        blocked = Gate().block()
    other.cancel()
    with tt.Executor(stop_on_error=True):
        blocked + 1
        assert int(tt.asarray(1) + 1) == 2
    ctx.sync()


def test_a_cancelled_sync_op_with_no_output_raises(ctx):
    queue = ops.FIFOQueueV2(component_types=[tt.int64], capacity=1)
    with tt.Executor("sync") as executor:
        ops.QueueEnqueueV2(handle=queue, components=[1])

        def cancel_once_queued():
            eventually(lambda: ctx.stats().round_trips == 2)
            executor.cancel()

        threading.Thread(target=cancel_once_queued).start()
        with pytest.raises(tt.errors.CancelledError):
            ops.QueueEnqueueV2(handle=queue, components=[2])
