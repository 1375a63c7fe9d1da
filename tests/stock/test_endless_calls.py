"""A stock client's endless loop ends with its context."""

import subprocess
import sys

import pytest

from teletensor_server.policy.access import DEFAULT_NAME
from tests.support.usage import Usage
from tests.support.workers import Daemon, run

pytestmark = pytest.mark.long

CLIENT = """
import sys, tensorflow as tf
cluster = tf.train.ClusterSpec({"worker": sys.argv[1:]})
tf.config.experimental_connect_to_cluster(cluster, make_master_device_default=False)
def count(n):
    return tf.while_loop(lambda i, x: i < n, lambda i, x: (i + 1, x / 2 + 1), (n * 0, 0.0))[1]
compiled = tf.function(count, jit_compile=True)
functions = tf.function(count), compiled, tf.function(lambda n: compiled(n) + 0)
def call(function, turns):
    return float(function(tf.constant(turns, tf.int64)))
with tf.device("/job:worker/task:0"):
    print([call(function, 2) for function in functions], flush=True)
    call(tf.function(lambda n: count(n) + compiled(n)), 1 << 62)
"""


def test_evict_stops_its_plain_and_compiled_loops():
    with Daemon("--tf-listen", "127.0.0.1:0", "--admin", DEFAULT_NAME) as daemon:
        usage = Usage(daemon.address)
        command = [sys.executable, "-c", CLIENT, daemon.tf_address]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
        with subprocess.Popen(command, **pipes) as client:
            try:
                assert client.stdout.readline() == "[1.5, 1.5, 1.5]\n"
                usage.await_work(1)
                assert "evicted" in run("evict", daemon.address, "--all").stdout
                usage.await_rest()
            finally:
                client.kill()
