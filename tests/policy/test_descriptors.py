"""Workers and clients that run short of file descriptors."""

import contextlib
import resource
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import teletensor as tt
from teletensor.errors import ResourceExhaustedError
from tests.support.workers import Daemon, eventually, run_python, status

DATA = np.arange(5 << 18, dtype=np.float32)  # Large enough for shared memory.
pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("error:.*relays")]


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    """Its soft limit starts at 64, and its hard one is 128."""
    shell = ["sh", "-c", 'ulimit -S -n 64 && ulimit -H -n 128 && exec "$@"', "sh"]
    with Daemon("--data-root", tmp_path_factory.mktemp("data"), under=shell) as daemon:
        yield daemon.address
        assert "Traceback" not in daemon.output()


def fill(stack, address):
    """Connects until the worker refuses."""
    contexts = []
    with pytest.raises(ResourceExhaustedError, match="file descriptors.*128.*ulimit -n"):
        for _ in range(128):
            contexts.append(stack.enter_context(tt.connect(address)))
            assert float(tt.ones(()) + 1) == 2
    return contexts


def round_trip(context):
    x = tt.asarray(DATA, device=context.devices[0]) + 1
    assert float(x[7]) == 8
    np.testing.assert_array_equal(x.to_device(context.devices[-1]).numpy(), DATA + 1)
    np.testing.assert_array_equal(x.numpy(), DATA + 1)


def test_those_who_are_in_are_served_and_a_newcomer_is_told_why_not(worker, cluster):
    with contextlib.ExitStack() as stack:
        outward = stack.enter_context(tt.connect([worker, cluster[0]]))
        inward = stack.enter_context(tt.connect([cluster[0], worker]))
        contexts = fill(stack, worker)
        assert len(contexts) >= 20
        with ThreadPoolExecutor(32) as pool:
            list(pool.map(round_trip, [outward, inward, *contexts]))
        tt.save("x.npy", tt.asarray(DATA), remote=True)
        np.testing.assert_array_equal(tt.load("x.npy", remote=True).numpy(), DATA)
        assert status(worker)["contexts"] == len(contexts) + 2

        for context in contexts[-3:]:
            context.close()
        eventually(lambda: lets_in(worker))


def lets_in(address):
    with contextlib.suppress(ResourceExhaustedError), tt.connect(address) as context:
        round_trip(context)
        return True
    return False


HOLDER = """
import sys, teletensor as tt
try:
    while True:
        tt.connect(sys.argv[1])
except tt.errors.ResourceExhaustedError:
    print("full", flush=True)
    input()
"""


def test_killed_clients_keep_their_contexts_but_not_their_places(worker):
    command = [sys.executable, "-c", HOLDER, worker]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"full\n"
        holder.kill()
    eventually(lambda: lets_in(worker))
    assert status(worker)["contexts"] >= 20


def test_transfers_go_on_when_idle_connections_take_the_last_descriptors(worker):
    engine = psutil.Process(status(worker)["pid"])
    host, port = worker.split(":")
    with tt.connect(worker) as context, contextlib.ExitStack() as stack:
        round_trip(context)
        for _ in range(128):
            stack.enter_context(socket.create_connection((host, int(port))))
        eventually(lambda: engine.num_fds() >= 128)
        round_trip(context)
    eventually(lambda: lets_in(worker))


@pytest.mark.linux
def test_the_soft_limit_is_raised(worker):
    assert resource.prlimit(status(worker)["pid"], resource.RLIMIT_NOFILE) == (128, 128)


SHORT_CLIENT = """
import os, resource, sys, numpy as np, teletensor as tt
data = np.arange(2 << 20, dtype=np.float32)

def leave_free(count):
    held = []
    try:
        while True:
            held.append(os.dup(0))
    except OSError:
        for descriptor in held[:count]:
            os.close(descriptor)
    return held[count:]

resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
for free in range(4):  # A shortcut needs a socket, a ring and a mapping.
    with tt.connect(sys.argv[1]):
        tt.asarray(data).numpy()
        held = leave_free(free)
        assert (tt.asarray(data).numpy() == data).all()
        for descriptor in held:
            os.close(descriptor)

with tt.connect(sys.argv[1]):
    float(tt.ones(()))
    leave_free(0)
    try:
        tt.connect(sys.argv[1], timeout=0.5)
    except tt.errors.Error as error:
        print(error)
"""


def test_a_client_that_runs_short_uses_grpc_or_says_so(cluster):
    result = run_python(SHORT_CLIENT, cluster[0], stdin=subprocess.DEVNULL)
    assert result.returncode == 0, result.stderr
    assert result.stdout.endswith("too many open files: raise its `ulimit -n`\n")
