"""TensorFlow as a contestant: `local`, or on its own servers with a `sync` or `async` client.

With `served` after the mode, that client uses Teletensor's workers in place of its own, and with
`far` it has one worker, behind the long link.

It only ever runs as a process of its own, so the client still imports no TensorFlow.
"""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import tensorflow as tf

from teletensor._cli.bench.cases import Contestant, compete
from teletensor._cli.bench.delay import delayed
from teletensor._wire.codec import Array


class TensorFlow(Contestant):
    """The contestant that runs TensorFlow's own client."""

    trains = True

    def __init__(self, mode: str, served: bool) -> None:
        self.remote = mode != "local"
        self.name = f"{'served' if served else 'stock'} {mode}" if self.remote else "local eager"
        self.add = tf.add  # Quicker than its `+`.

    def on(self, worker: int) -> AbstractContextManager[Any]:
        scope: AbstractContextManager[Any] = super().on(worker)
        return tf.device(f"/job:worker/task:{worker}") if self.remote else scope

    def put(self, array: Array, worker: int) -> Any:
        return self.move(tf.constant(array), worker)

    def get(self, x: Any) -> Array:
        array: Array = x.numpy()
        return array

    def move(self, x: Any, worker: int) -> Any:
        with self.on(worker):
            return tf.identity(x)

    def last(self, x: Any, worker: int) -> float:
        with self.on(worker):
            return float(x[-1])

    def variable(self, array: Array) -> Any:
        return tf.Variable(array)

    def function(self, python_function: Callable[..., Any]) -> Any:
        return tf.function(python_function, autograph=False)

    def sgd_step(self, weights: list[Any], rate: float) -> Callable[[Any, Any], Any]:
        w1, b1, w2, b2 = weights
        alpha = tf.identity(rate)

        def step(x: Any, y: Any) -> Any:
            with tf.GradientTape() as tape:
                hidden = tf.nn.relu(tf.add(tf.matmul(x, w1), b1))
                logits = tf.add(tf.matmul(hidden, w2), b2)
                loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits))
            # The fused kernel itself, which is much quicker than a Keras optimizer.
            for weight, delta in zip(weights, tape.gradient(loss, weights), strict=True):
                tf.raw_ops.ResourceApplyGradientDescent(var=weight.handle, alpha=alpha, delta=delta)
            return loss

        return step


def _free_addresses(count: int) -> list[str]:
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{probe.getsockname()[1]}" for probe in probes]


def _serve(stack: ExitStack, addresses: list[str], task: int, served: bool) -> None:
    """Starts one task's server: TensorFlow's, or if `served`, a Teletensor worker."""
    command = [__spec__.name, "server", str(task), *addresses]
    if served:
        command = ["teletensor", "serve", "--listen", "127.0.0.1:0", "--tf-listen", addresses[task]]
        command += ["--parent", str(os.getpid())]
    server = subprocess.Popen([sys.executable, "-P", "-m", *command], stdin=subprocess.PIPE)
    stack.callback(server.send_signal, signal.SIGQUIT if served else signal.SIGKILL)


@contextmanager
def _start(mode: str, served: bool, far: bool) -> Iterator[Contestant]:
    with ExitStack() as stack:
        if mode != "local":
            addresses = _free_addresses(1 if far else 2)
            for task in range(len(addresses)):
                _serve(stack, addresses, task, served)
            addresses = [delayed(stack, each) if far else each for each in addresses]
            cluster = tf.train.ClusterSpec({"worker": addresses})
            tf.config.experimental_connect_to_cluster(cluster, make_master_device_default=False)
            tf.config.experimental.set_synchronous_execution(mode == "sync")
        contestant = TensorFlow(mode, served)
        contestant.far = far
        yield contestant


def main(mode: str, *arguments: str) -> None:
    """Runs as a contestant, or in the mode `server`, as one of TensorFlow's servers."""
    if mode == "server":
        cluster = tf.train.ClusterSpec({"worker": list(arguments[1:])})
        _server = tf.distribute.Server(cluster, "worker", int(arguments[0]))
        sys.stdin.read()  # It ends when the client does.
    else:
        compete(lambda: _start(mode, "served" in arguments, "far" in arguments))
    os._exit(0)  # A clean exit would wait for the servers.


if __name__ == "__main__":
    main(*sys.argv[1:])
