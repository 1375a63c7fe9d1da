import _thread
import os
import random
import signal
import threading
import time

import numpy as np
import pytest

import teletensor as tt
from tests.support.ops import Gate, read, variable
from tests.support.proxy import Proxy
from tests.support.workers import Daemon, eventually, live, run_python


def interrupt_in(seconds):
    def interrupt():
        time.sleep(seconds)
        os.kill(os.getpid(), signal.SIGINT)

    _thread.start_new_thread(interrupt, ())  # Thread.start itself could be interrupted.


def test_ctrl_c_during_a_wait_leaves_the_context_usable(ctx):
    gate = Gate()
    x = gate.block()
    for wait in (x.numpy, ctx.sync):
        with pytest.raises(KeyboardInterrupt):
            interrupt_in(0.2)
            wait()
    gate.open(3)
    assert float(x + 1) == 4


def test_ctrl_c_at_any_moment_loses_nothing_and_leaks_nothing(ctx):
    rng, counter, large = random.Random(0), variable(0), np.ones(200_000)
    queued = interrupts = 0
    while interrupts < 40:
        try:
            interrupt_in(rng.uniform(0.001, 0.02))
            # Python drops an interrupt that lands in a finalizer, such as one of gRPC's.
            deadline = time.monotonic() + 5
            while time.monotonic() < deadline:
                tt.raw_ops.AssignAddVariableOp(resource=counter, value=1)
                queued += 1
                x = tt.asarray(large if queued % 20 == 0 else 1.0) + 1
                if queued % 7 == 0:
                    x.numpy()
        except KeyboardInterrupt:
            interrupts += 1
        # The interrupt may land between the op and its count.
        actual = int(read(counter, tt.int64))
        assert actual - queued in (0, 1)
        queued = actual
    x = None
    eventually(lambda: live(ctx.addresses) == [1, 0])


def test_each_op_runs_once_across_cuts(cluster):
    rng = random.Random(0)
    with Proxy(cluster[0]) as proxy, tt.connect(proxy.address):
        counter = variable(0)
        for round in range(1, 21):
            proxy.cut_after = rng.randrange(1, 400)
            for _ in range(50):
                tt.raw_ops.AssignAddVariableOp(resource=counter, value=1)
            assert int(read(counter, tt.int64)) == 50 * round


def test_a_transfer_survives_a_cut(cluster):
    array = np.arange(1 << 20)
    with Proxy(cluster[0]) as proxy, tt.connect(proxy.address):
        proxy.cut_after = 3 << 20
        x = tt.asarray(array)
        assert proxy.cut_after is None
        proxy.cut_after = 3 << 20
        np.testing.assert_array_equal(x.numpy(), array)
        assert proxy.cut_after is None


def test_an_unreachable_worker_is_named_and_may_come_back(cluster):
    with Proxy(cluster[0]) as proxy, tt.connect(proxy.address, reconnect_timeout=2):
        x = tt.asarray(1)
        proxy.refusing = True
        proxy.cut()
        y = x + 1
        with pytest.raises(tt.errors.WorkerUnreachableError) as caught:
            y.numpy()
        assert caught.value.address == proxy.address
        proxy.refusing = False
        eventually(lambda: "Tensor(2," in repr(y))


def test_a_copy_from_an_unreachable_worker_stays_queued(cluster):
    with Proxy(cluster[0]) as proxy, tt.connect([proxy.address, cluster[1]], reconnect_timeout=1):
        x, near = tt.ones(1000), tt.ones((), device="/task:1")
        variable(0)
        proxy.refusing = True
        proxy.cut()
        with tt.Executor():
            y = x.to_device("/task:1")
            for _ in range(2):
                with pytest.raises(tt.errors.WorkerUnreachableError, match=proxy.address):
                    y.numpy()
        with pytest.raises(tt.errors.WorkerUnreachableError):  # Once, for the unfinished update.
            near.numpy()
        assert float(near) == 1
        proxy.refusing = False
        eventually(lambda: "Tensor([1., 1." in repr(y))


def test_a_stopped_worker_says_so(cluster):
    with Daemon() as daemon, tt.connect([daemon.address, cluster[0]]) as ctx:
        x = Gate().block()
        threading.Timer(0.3, daemon.process.terminate).start()
        with pytest.raises(tt.errors.WorkerLostError, match="SIGTERM") as caught:
            x.numpy()
        assert caught.value.address == daemon.address
        assert daemon.process.wait() == 0
        assert int(tt.asarray(1, device="/task:1") + 1) == 2
        with pytest.raises(tt.errors.WorkerLostError):
            ctx.sync()
        ctx.sync()


def test_a_lease_is_renewed_and_runs_out_in_silence(cluster):
    with Proxy(cluster[0]) as proxy, tt.connect(proxy.address, lease=2):
        x = tt.asarray(1)
        time.sleep(3)
        assert int(x) == 1
        proxy.refusing = True
        proxy.cut()
        eventually(lambda: live(cluster[:1], "contexts") == [0])
        proxy.refusing = False
        with pytest.raises(tt.errors.WorkerLostError, match="lease"):
            x.numpy()


FORK = """
import os, sys, teletensor as tt
tt.connect(sys.argv[1])
x = tt.asarray(1) + 1
if os.fork() == 0:
    try:
        x.numpy()
    except tt.errors.FailedPreconditionError as error:
        print(error, flush=True)
    del x
    os._exit(0)
os.wait()
print(int(x + 1))
"""


def test_a_forked_child_cannot_use_or_harm_the_context(cluster):
    child, parent = run_python(FORK, cluster[0]).stdout.splitlines()
    assert "spawn" in child
    assert parent == "3"
