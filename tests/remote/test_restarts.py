"""Workers that freeze, crash and stop."""

import os
import signal
import threading
import warnings

import grpc
import numpy as np
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import teletensor as tt
from teletensor._wire import worker_pb2 as pb
from teletensor.errors import WorkerLostError
from tests.support.ops import Gate, this_line
from tests.support.workers import Daemon, eventually, freeze, gone, live, run, status

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore:.*is not answering")]


@pytest.fixture(scope="module")
def fragile():
    with Daemon("--allow-op", "Abort") as daemon:
        yield daemon
        assert "Traceback" not in daemon.output()


def test_an_abort_is_told_to_everyone_and_the_engine_comes_back(fragile, cluster):
    with (
        tt.connect(fragile.address) as bystander,
        tt.connect([fragile.address, cluster[1]], reconnect_timeout=120) as ctx,
    ):
        theirs = tt.ones(3, device=bystander.default_device)
        old, elsewhere = tt.ones(1000), tt.ones(1000, device="/task:1")
        weights, mixed = tt.Variable(1.0), old + elsewhere
        double = tt.function(lambda x: x * tt.asarray([2.0]))
        assert (float(double(mixed)[0]), float(theirs[0])) == (4, 1)
        restarts = status(fragile.address)["restarts"]

        line = this_line() + 1
        tt.raw_ops.Abort(error_msg="\x1b[2J\nforged")
        with pytest.raises(WorkerLostError, match=rf"SIGABRT.*Abort, queued at {__file__}:{line} "):
            ctx.sync()
        with pytest.raises(WorkerLostError, match="restarted") as caught:
            theirs.numpy()
        assert "Abort," not in str(caught.value)
        assert caught.value.address == fragile.address
        assert f"{__file__}:{line}" in fragile.output()
        assert "\x1b" not in fragile.output()
        assert "engine: forged" in fragile.output()

        for _ in range(2):  # Before there is a new context, and after.
            for lost in (old, old + 1, old.to_device("/task:1") + 1, weights):
                with pytest.raises(WorkerLostError, match="restarted"):
                    lost.numpy()
            weights.assign_add(1.0)
            with pytest.raises(WorkerLostError):
                elsewhere.numpy()
            fresh = tt.asarray(np.ones(1 << 18, np.float32))[:1000] + elsewhere
            assert fresh.device == ctx.devices[0]
            assert float(double(fresh).to_device("/task:1")[0]) == 4
            ctx.sync()
        assert status(fragile.address)["restarts"] == restarts + 1  # It was not sent again.


def test_work_queued_while_the_engine_is_away_runs_on_the_next(fragile, cluster):
    with tt.connect([fragile.address, cluster[1]], reconnect_timeout=120) as ctx:
        old = tt.ones(3)
        ctx.sync()
        os.kill(status(fragile.address)["pid"], signal.SIGKILL)
        eventually(lambda: ctx._backend.members.workers[0].link.is_down)
        total, doomed = tt.asarray(0), old + 1
        copy = (tt.ones(1 << 18) + 1).to_device("/task:1")
        large = tt.asarray(np.arange(1 << 18))
        for _ in range(40_000):  # More than the credit.
            total = total + 1
        assert (int(total), float(copy[0]), int(large[-1])) == (40_000, 2, (1 << 18) - 1)
        assert ctx.stats().bytes_received < 400_000  # The copy did not pass through here.
        assert large.numpy().size == 1 << 18
        with pytest.raises(WorkerLostError, match="SIGKILL"):
            doomed.numpy()


def test_a_frozen_worker_draws_a_warning_then_an_error_and_loses_nothing(fragile):
    with tt.connect(fragile.address, reconnect_timeout=2):
        x = tt.asarray(1) + 1
        x.numpy()
        pid = status(fragile.address)["pid"]
        freeze(pid)
        try:
            with (
                pytest.warns(RuntimeWarning, match="not answering"),
                pytest.raises(tt.errors.WorkerUnreachableError, match=fragile.address),
            ):
                (x + 1).numpy()
        finally:
            os.kill(pid, signal.SIGCONT)
        eventually(lambda: "Tensor(4," in repr(x * 2))


def test_an_evicted_context_fails_what_it_was_waiting_for_and_can_start_again(fragile):
    with tt.connect(fragile.address) as ctx:
        for _ in range(3):
            blocked = Gate().block()
            future = tt.fetch_async(blocked)
            assert "nothing to evict" in run("evict", fragile.address).stdout
            assert "evicted context" in run("evict", fragile.address, "--all").stdout
            with pytest.raises(WorkerLostError, match="evicted"):
                future.result(timeout=30)
            assert live([fragile.address], "contexts") == [0]
            assert float(tt.ones(()) + 1) == 2
            ctx.sync()


def evict(ctx):
    ctx._backend.members.workers[0].transport.stub.evict(pb.EvictRequest(connected=True))
    eventually(lambda: ctx._backend.members.workers[0].link.is_lost)


def test_a_loss_reaches_a_copy_that_was_waiting_for_its_value(fragile, cluster):
    with tt.connect([fragile.address, cluster[0]]) as ctx, warnings.catch_warnings(action="error"):
        for _ in range(3):
            y = (Gate().block() + 1).to_device("/task:1") * 2
            with pytest.raises(TimeoutError):
                tt.fetch(y, timeout=0.2)
            evict(ctx)
            with pytest.raises(WorkerLostError, match="evicted"):
                y.numpy()


def test_an_executor_that_stops_on_errors_stays_stopped_across_a_loss(fragile):
    with tt.connect(fragile.address) as ctx:
        old, executor = tt.ones(3), tt.Executor(stop_on_error=True)
        ctx.sync()
        evict(ctx)
        for lost in ([old], []):  # Before there is a new context, and after.
            with executor:
                _ = [each + 1 for each in lost]
                behind = tt.ones(()) * 5
            with pytest.raises(WorkerLostError):
                behind.numpy()
            assert float(tt.ones(())) == 1
        executor.clear_error()
        with executor:
            assert float(tt.ones(()) * 5) == 5


@pytest.mark.linux
def test_the_supervisor_has_no_tensorflow_and_its_engine_dies_with_it():
    with Daemon() as daemon:
        engine = status(daemon.address)["pid"]
        maps = psutil.Process(daemon.process.pid).memory_maps()
        assert not any("tensorflow" in each.path for each in maps)
        daemon.process.kill()
        eventually(lambda: gone(engine))


def test_sigterm_lets_work_finish_and_says_why_the_rest_cannot(cluster):
    with (
        Daemon("--grace", "4") as daemon,
        tt.connect([daemon.address, cluster[0]], reconnect_timeout=1) as ctx,
        grpc.insecure_channel(daemon.address) as channel,
    ):
        gate = Gate()
        finishes, never = gate.block() + 1, Gate().block()
        tt.asarray(0).numpy()
        daemon.process.terminate()
        check = health_pb2_grpc.HealthStub(channel).Check
        not_serving = health_pb2.HealthCheckResponse.NOT_SERVING
        eventually(lambda: check(health_pb2.HealthCheckRequest()).status == not_serving)
        threading.Timer(0.6, gate.open).start()
        assert float(finishes) == 2
        with pytest.raises(WorkerLostError, match="SIGTERM") as caught:
            never.numpy()
        assert caught.value.address == daemon.address
        assert daemon.process.wait() == 0

        with pytest.raises(WorkerLostError, match="SIGTERM"):
            (finishes + 1).numpy()
        assert int(tt.asarray(1, device="/task:1") + 1) == 2
        ctx.sync()
        fresh = tt.ones(()) + 1
        with pytest.raises(tt.errors.WorkerUnreachableError):
            fresh.numpy()
        with pytest.raises(WorkerLostError):
            finishes.numpy()
        with Daemon(listen=daemon.address) as again:
            assert again.address == daemon.address
            eventually(lambda: "Tensor(2." in repr(fresh))
