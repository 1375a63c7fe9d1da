"""Children that use only NumPy, forked while a context is open."""

import os

import pytest

from tests.support.workers import run_python

pytestmark = pytest.mark.long

PROGRAM = """
import multiprocessing, os, signal, sys, threading
address, shared_memory, first = sys.argv[1], sys.argv[2] == "True", sys.argv[3]

def own_call():
    import grpc
    with grpc.insecure_channel(address) as channel:
        check = channel.unary_unary("/grpc.health.v1.Health/Check")
        assert check(b"", timeout=60) == b"\\x08\\x01"

exec(first)
import numpy as np, teletensor as tt

def fork(work, leave):
    if (pid := os.fork()) == 0:
        signal.alarm(60)
        work()
        leave(0)
    return pid

ctx = tt.connect(address, shared_memory=shared_memory)
data, count = np.arange(4 << 20, dtype=np.float32), tt.Variable(0)
for turn in range(5):
    x = tt.asarray(data)
    count.assign_add(1)
    children = [fork(data.sum, leave) for leave in (os._exit, os._exit, os._exit, sys.exit)]
    assert [os.waitpid(pid, 0)[1] for pid in children] == [0] * 4

# A transfer on another thread is under way at these forks.
fetched = []
fetcher = threading.Thread(target=lambda: fetched.extend((x + i).numpy() for i in range(3)))
fetcher.start()
with multiprocessing.get_context("fork").Pool(3) as pool:
    assert pool.map(np.sum, [np.ones(n) for n in range(9)]) == list(range(9))
fetcher.join()

assert [(each == data + i).all() for i, each in enumerate(fetched)] == [True] * 3
assert int(count) == 5
own_call()
if first == "own_call()":  # Its children keep the gRPC that they would have had without us.
    assert os.waitpid(fork(own_call, os._exit), 0)[1] == 0
os.system("echo ${GRPC_ENABLE_FORK_SUPPORT-unset}")
"""


@pytest.mark.parametrize(
    ("first", "shared_memory", "setting"),
    [
        ("", True, None),
        ("import grpc", False, None),
        ("own_call()", True, None),
        ("own_call()", False, None),
        ("", True, "1"),
        pytest.param("", False, "0", marks=pytest.mark.slow),
        pytest.param("import tensorflow", True, None, marks=pytest.mark.slow),
        pytest.param("import ray", True, None, marks=pytest.mark.tools),
    ],
)
def test_children_run_quietly_and_the_parent_carries_on(cluster, first, shared_memory, setting):
    env = {k: v for k, v in os.environ.items() if not k.startswith("GRPC_")}
    env["PYTHONWARNINGS"] = "ignore::DeprecationWarning"  # Python 3.12's, on forks with threads.
    env["TF_ENABLE_ONEDNN_OPTS"] = "0"  # Or importing TensorFlow prints a notice.
    if setting is not None:
        env["GRPC_ENABLE_FORK_SUPPORT"] = setting
    result = run_python(PROGRAM, cluster[0], str(shared_memory), first, env=env)
    assert (result.stderr, result.stdout) == ("", f"{setting or 'unset'}\n")


FORKS_THROUGH_A_TRANSFER = """
import os, sys, threading, grpc, numpy as np, teletensor as tt
grpc.insecure_channel(sys.argv[1]).close()
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"  # Too late: gRPC has its handlers.
ctx, data, fetched = tt.connect(sys.argv[1]), np.arange(4 << 20, dtype=np.float32), []
fetcher = threading.Thread(target=lambda: fetched.append((tt.asarray(data) + 1).numpy()))
fetcher.start()
for _ in range(60):
    if (pid := os.fork()) == 0:
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0
fetcher.join()
print((fetched[0] == data + 1).all())
"""


def test_a_transfer_outlasts_more_forks_than_it_has_attempts(cluster):
    env = {k: v for k, v in os.environ.items() if not k.startswith("GRPC_")}
    env["PYTHONWARNINGS"] = "ignore::DeprecationWarning"
    result = run_python(FORKS_THROUGH_A_TRANSFER, cluster[0], env=env)
    assert (result.stderr, result.stdout) == ("", "True\n")
