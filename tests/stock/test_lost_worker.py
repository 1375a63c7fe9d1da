import json
from contextlib import ExitStack

import pytest

from tests.support.workers import Daemon, run_python, status

PROGRAM = """
import json, os, signal, sys, time
import tensorflow as tf

cluster, doomed = json.loads(sys.argv[1]), int(sys.argv[2])
resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
    tf.train.ClusterSpec(cluster), rpc_layer="grpc"
)
strategy = tf.distribute.ParameterServerStrategy(resolver)
coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
with strategy.scope():
    steps = tf.Variable(0)
ones = iter(coordinator.create_per_worker_dataset(lambda: tf.data.Dataset.from_tensors(1).repeat()))
step = tf.function(lambda ones: steps.assign_add(next(ones)))
for _ in range(400):
    coordinator.schedule(step, (ones,))
while steps.numpy() < 20:
    time.sleep(0.01)
os.kill(doomed, signal.SIGKILL)
coordinator.join()
print(steps.numpy(), flush=True)
os._exit(0)
"""


@pytest.mark.slow
def test_parameter_server_training_outlives_a_worker():
    with ExitStack() as stack:
        daemons = [stack.enter_context(Daemon("--tf-listen", "127.0.0.1:0")) for _ in range(3)]
        pids = [status(each.address)["pid"] for each in daemons]
        *workers, ps = (each.tf_address for each in daemons)
        result = run_python(PROGRAM, json.dumps({"worker": workers, "ps": [ps]}), str(pids[1]))
        assert result.returncode == 0, result.stderr[-3000:]
        assert int(result.stdout) in (400, 401)  # The killed worker's step may count twice.
        assert "was killed" in daemons[1].output()
