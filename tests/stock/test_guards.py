"""What a stock client gets from our worker that it would not from a stock server."""

import json
import os
import signal
import subprocess
import sys
import time

import grpc
import psutil
import pytest

from teletensor_server.frontends.stock import stock_pb2 as spb
from tests.support.workers import Daemon, eventually, freeze, run, status

# It evaluates each line in the scope of the first worker.
CLIENT = """
import gc, json, sys, time, tensorflow as tf
from tensorflow.python.eager import context
cluster = tf.train.ClusterSpec({"worker": sys.argv[1:]})
tf.config.experimental_connect_to_cluster(cluster, make_master_device_default=False)
gc.freeze()
def on(task, make):
    with tf.device(f"/job:worker/task:{task}"):
        return make()
def at_home(make):
    with tf.device("/job:localhost/task:0"):
        return make()
for line in sys.stdin:
    try:
        try:
            found = on(0, lambda: eval(line, globals()))
            tf.nest.map_structure(lambda x: tf.is_tensor(x) and x.shape, found)
        finally:  # An error may come late, and is not to meet the next line.
            "# alone" in line or context.async_wait()
        answer = repr(found)
    except tf.errors.OpError as error:
        answer = f"{type(error).__name__}: {error}"
    found = gc.collect()
    print(json.dumps(answer), flush=True)
"""


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    flags = ["--tf-listen", "127.0.0.1:0", "--context-memory", "64MiB"]
    root = tmp_path_factory.mktemp("root")
    with (
        Daemon(*flags, "--data-root", root, "--cpu-devices", "2", "--max-lease", "10") as one,
        Daemon(*flags) as two,
    ):
        assert one.address and two.address
        yield one, two


@pytest.fixture(scope="module")
def client(workers):
    command = [sys.executable, "-c", CLIENT, *(each.tf_address for each in workers)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:

        def ask(source):
            print(source, file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield ask
        process.kill()


@pytest.mark.parametrize(
    "source",
    [
        'tf.io.read_file("/etc/passwd")',
        'on(1, lambda: tf.io.read_file("/etc/passwd"))',
        'tf.function(tf.io.read_file)(tf.constant("/etc/passwd"))',
        'on(0, tf.function(lambda: on(1, lambda: tf.io.read_file("/etc/passwd"))))',
        'list(tf.data.TextLineDataset("/etc/passwd"))',
        "tf.function(lambda: (tf.print('x'), 1)[1])()",
        "tf.raw_ops.ParseTensor(serialized=b'', out_type=tf.resource)",
        "tf.raw_ops.IteratorFromStringHandleV2(string_handle=b'forged')",
        "tf.raw_ops.DatasetFromGraph(graph_def=tf.compat.v1.GraphDef("
        "node=[dict(name='a', op='Abort')]).SerializeToString())",
    ],
)
def test_the_op_policy(client, source):
    assert client(source).startswith("PermissionDeniedError")


def test_the_policy_covers_a_component_and_nothing_hangs(client):
    inner = 'on(0, lambda: tf.io.read_file("/etc/passwd"))'
    outer = f"tf.function(lambda: on(1, lambda: tf.strings.length({inner})))()"
    assert "PermissionDenied" in client(f"at_home(lambda: {outer})")
    assert client("int(tf.add(1, 2))") == "3"


def test_the_error_of_an_op_with_no_output_is_not_lost(client):
    answer = client("(tf.print('x'), time.sleep(0.3), tf.add(1, 2).numpy())  # alone")
    assert answer.startswith("PermissionDeniedError") and "an earlier PrintV2 failed" in answer


def test_that_error_does_not_stick_to_a_scalar_that_the_client_caches(client):
    client("(kept := tf.Variable(1))")
    answer = client("(tf.print('x'), time.sleep(0.3), (kept + 8128).numpy())  # alone")
    assert "an earlier PrintV2 failed" in answer
    assert client("int(kept + 8128)") == "8129"
    client("(kept := None)")


def test_the_data_root_serves_checkpoints(client):
    client("(v := tf.Variable(3.0), tf.raw_ops.SaveV2(prefix='c', tensor_names=['v'], "
           "shape_and_slices=[''], tensors=[v]))")  # fmt: skip
    restore = (
        "tf.raw_ops.RestoreV2(prefix='c', tensor_names=['v'], shape_and_slices=[''], dtypes=[1])"
    )
    assert client(f"float({restore}[0])") == "3.0"


def test_a_second_device(client):
    second = "'/job:worker/task:0/device:CPU:1'"
    client(f"(s := tf.device({second}), s.__enter__(), w := tf.Variable(2.0), s.__exit__())")
    assert client("w.device, float(tf.function(lambda: w * w)())") == repr(
        ("/job:worker/replica:0/task:0/device:CPU:1", 4.0)
    )


@pytest.mark.parametrize(
    "source",
    [
        "tf.fill([1 << 40], 1.0)",
        "tf.function(lambda: tf.random.normal([1 << 40]))()",
        "[tf.Variable(tf.ones(1 << 21)) for _ in range(9)]",
        "tf.identity(b'x' * (65 << 20))",
    ],
)
def test_memory_limits(client, source):
    answer = client(source)
    assert answer.startswith("ResourceExhaustedError") and "--context-memory" in answer


def test_what_is_not_served_says_so(client, workers):
    answer = client(
        "tf.raw_ops.CollectiveReduceV2(input=1.0, group_size=1, group_key=1, instance_key=1, "
        "ordering_token=[], merge_op='Add', final_op='Id')"
    )
    assert answer.startswith("UnimplementedError") and "CollectiveReduceV2" in answer
    with grpc.insecure_channel(workers[0].tf_address) as channel:
        for method in (
            "/tensorflow.MasterService/CreateSession",
            "/tensorflow.WorkerService/RecvBuf",
        ):
            with pytest.raises(grpc.RpcError) as caught:
                channel.unary_unary(method)(b"", timeout=30)
            assert caught.value.code() == grpc.StatusCode.UNIMPLEMENTED
            assert method in caught.value.details()
        with pytest.raises(grpc.RpcError) as caught:
            channel.unary_unary("/tensorflow.eager.EagerService/Enqueue")(b"\xff", timeout=30)
        assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.long
def test_a_client_that_is_there_outlasts_its_lease_and_one_that_is_not_does_not(client, workers):
    assert client("len([kept := tf.ones(100), other := on(1, lambda: tf.ones(100))])") == "2"
    client("tf.raw_ops.MatMul(a=kept, b=kept)")  # The error ends its stream to the first worker.
    request = spb.CreateContext(context=7, server={"job": "worker"}, keep_alive_seconds=600)
    with grpc.insecure_channel(workers[0].tf_address) as channel:
        create = channel.unary_unary("/tensorflow.eager.EagerService/CreateContext")
        create(request.SerializeToString(), timeout=30)
    eventually(lambda: "lease of 10 s ran out" in workers[0].output(), 60)
    time.sleep(1)
    assert status(workers[0].address)["contexts"] == 1
    assert client("float(tf.reduce_sum(kept + other))") == "200.0"


@pytest.mark.slow
@pytest.mark.long
def test_a_frozen_peer_is_given_up(client, workers):
    client("(far := on(1, lambda: tf.Variable(1.0)), read := tf.function(lambda: far + 1), read())")
    freeze(pid := status(workers[1].address)["pid"])
    try:
        assert "UnavailableError" in client("read()  # alone, as a wait would ask the frozen one")
    finally:
        os.kill(pid, signal.SIGCONT)


@pytest.mark.long
def test_a_dead_peer_is_named(client, workers):
    client("(far := on(1, lambda: tf.Variable(1.0)), read := tf.function(lambda: far + 1), read())")
    psutil.Process(workers[1].process.pid).terminate()
    assert workers[1].process.wait(60) == 0
    answer = client("read()")
    assert answer.startswith("UnavailableError") and workers[1].tf_address in answer


@pytest.mark.long
def test_beyond_loopback_it_needs_insecure_even_with_a_token():
    result = run(
        "serve", "--listen", "127.0.0.1:0", "--token", "secret", "--tf-listen", "0.0.0.0:0"
    )
    assert result.returncode == 1
    assert "--tf-listen" in result.stderr and "--insecure" in result.stderr
