import _thread
import math
import os
import random
import signal
import subprocess
import sys
import time
import warnings

import numpy as np
import pytest

import teletensor as tt
from teletensor._remote.link.states import State
from tests.support.ops import Gate, read, variable
from tests.support.proxy import Proxy
from tests.support.workers import eventually, live, run_python

pytestmark = pytest.mark.filterwarnings("ignore:.*is not answering")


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


def test_ctrl_c_at_any_moment_loses_nothing_and_leaks_nothing(ctx, monkeypatch):
    # pytest would keep a dropped interrupt's traceback, and so the tensors in its callers' frames.
    hook = sys.unraisablehook
    monkeypatch.setattr(
        sys, "unraisablehook", lambda seen: seen.exc_type is KeyboardInterrupt or hook(seen)
    )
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


@pytest.mark.parametrize("route", ["client", "peer", "relay"])
def test_a_transfer_goes_on_from_where_it_was_cut(cluster, route):
    """No connection lasts for a quarter of the tensor, so starting again would never end."""
    array, rng = np.arange(2 << 20), random.Random(0)
    with (
        Proxy(cluster[0]) as proxy,
        tt.connect([proxy.address, cluster[1]]) as ctx,
        warnings.catch_warnings(action="error"),
    ):
        if route == "relay":
            ctx._backend.copies.routes._relayed[tuple(ctx._backend.members.workers)] = math.inf
        proxy.cut_every = lambda: rng.randrange(2 << 20, 4 << 20)
        x = tt.asarray(array)
        cuts, received = proxy.cuts, ctx.stats().bytes_received
        y = x if route == "client" else x.to_device("/task:1")
        np.testing.assert_array_equal(y.numpy(), array)
        assert cuts >= 4
        assert proxy.cuts - cuts >= 4
        if route == "peer":
            assert ctx.stats().bytes_received - received < 1.1 * array.nbytes
        proxy.cut_every = None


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


def test_a_batch_that_never_gets_through_ends_the_wait(cluster):
    with Proxy(cluster[0]) as proxy, tt.connect(proxy.address, reconnect_timeout=2):
        proxy.cut_every = lambda: 300_000
        x = tt.asarray(np.ones(100_000)).sum()  # It is small enough to go in a batch.
        with pytest.raises(tt.errors.WorkerUnreachableError, match=proxy.address):
            x.numpy()
        proxy.cut_every = proxy.cut_after = None
        eventually(lambda: "Tensor(100000." in repr(x))


@pytest.mark.long
def test_closing_sends_an_update_that_was_held_back(cluster):
    with tt.connect(cluster[0]) as watcher, Proxy(cluster[0]) as proxy:
        watcher.publish("held back", total := tt.Variable(np.float64(0)))
        with tt.connect(proxy.address) as ctx:
            theirs, (link,) = ctx.lookup("held back"), ctx._backend.waits.links
            proxy.cut_every = lambda: 300_000
            theirs.assign_add(tt.asarray(np.ones(100_000)).sum())
            eventually(lambda: link.status.state is State.STALLED, seconds=120)
            proxy.cut_every = proxy.cut_after = None
        watcher.unpublish("held back")
        assert float(total) == 100_000


@pytest.mark.parametrize("peers_reach_it", [False, True])
def test_a_copy_from_an_unreachable_worker_stays_queued(cluster, peers_reach_it):
    with (
        Proxy(cluster[0]) as proxy,
        tt.connect([proxy.address, cluster[1]], reconnect_timeout=1) as ctx,
    ):
        if peers_reach_it:
            ctx._backend.members.workers[0].link.opened.advertised_address = cluster[0]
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


@pytest.mark.long
def test_a_lease_is_renewed_and_runs_out_in_silence(cluster, no_collections):
    with Proxy(cluster[0]) as proxy, tt.connect(proxy.address, lease=4):
        x = tt.asarray(1)
        time.sleep(6)
        assert int(x) == 1
        before = live(cluster[:1], "contexts")  # An earlier fault may have left one behind.
        proxy.refusing = True
        proxy.cut()
        eventually(lambda: live(cluster[:1], "contexts") < before)
        proxy.refusing = False
        with pytest.raises(tt.errors.WorkerLostError, match="lease"):
            x.numpy()
        assert int(tt.asarray(1) + 1) == 2


SLEEPER = """
import sys, warnings, teletensor as tt
warnings.simplefilter("error")
tt.connect(sys.argv[1], reconnect_timeout=2)
x = tt.asarray(20) + 1
x.numpy()
print(flush=True)
input()
print(tt.fetch(x * 2, timeout=2))
"""


@pytest.mark.long
def test_a_client_that_sleeps_through_its_timeouts_carries_on(cluster):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        Proxy(cluster[0]) as proxy,
        subprocess.Popen([sys.executable, "-c", SLEEPER, proxy.address], **pipes) as client,
    ):
        client.stdout.readline()
        proxy.replies_flow.clear()
        sent = proxy.bytes_up
        print(file=client.stdin, flush=True)
        eventually(lambda: proxy.bytes_up > sent + 50)  # It is waiting.
        client.send_signal(signal.SIGSTOP)
        time.sleep(3)
        proxy.cut()
        proxy.replies_flow.set()
        client.send_signal(signal.SIGCONT)
        assert client.communicate()[0] == "42\n"


@pytest.mark.long
def test_a_long_kernel_raises_no_alarm_and_what_is_behind_it_can_be_dropped(cluster):
    with (
        tt.connect(cluster[0], reconnect_timeout=0.2) as ctx,
        warnings.catch_warnings(action="error"),
    ):
        kinds = {"output_types": [tt.int64], "output_shapes": [[]]}
        numbers = tt.raw_ops.RangeDataset(start=7, stop=8, step=1, **kinds)
        slow = tt.raw_ops.SleepDataset(  # For longer than a ping may take.
            input_dataset=numbers, sleep_microseconds=6_000_000, **kinds
        )
        ctx.sync()
        (seven,) = tt.raw_ops.DatasetToSingleElement(dataset=slow, **kinds)
        assert int(seven) == 7
        behind = Gate().block() + 1
        ctx.cancel()
        with pytest.raises(tt.errors.CancelledError):
            behind.numpy()


FORK = """
import os, sys, teletensor as tt
ctx = tt.connect(sys.argv[1])
x = tt.asarray(1) + 1
if os.fork() == 0:
    for use in (x.numpy, lambda: x + 1, lambda: tt.ones(1), lambda: tt.connect(sys.argv[1])):
        try:
            use()
        except tt.errors.FailedPreconditionError as error:
            print(error, flush=True)
    del x, use
    ctx.close()
    sys.exit(0)
assert os.wait()[1] == 0
print(int(x + 1))
"""


def test_a_forked_child_cannot_use_or_harm_the_context(cluster):
    *child, parent = run_python(FORK, cluster[0]).stdout.splitlines()
    assert ["spawn" in line for line in child] == [True] * 4
    assert parent == "3"
