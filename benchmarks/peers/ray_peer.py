"""Ray Client as a contestant: two actors behind `ray://`, one call per op.

The actors are on one node, so they pass data through its shared memory and not through a socket.
"""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from teletensor._cli.bench.cases import Contestant, compete
from teletensor._wire.codec import Array

# Ray reads these when it is imported, which is why the imports are in the functions.
_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Works on Linux too. Otherwise Ray swaps 127.0.0.1 for the address that routes to 8.8.8.8.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_enable_metrics_collection": "0",
    # Given no token, Ray makes one and leaves it in the home directory.
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(),
}


class _Worker:
    def add(self, x: Array, y: Array) -> Array:
        total: Array = x + y
        return total

    def keep(self, x: Array) -> Array:
        return x

    def last(self, x: Array) -> float:
        return float(x[-1])


class RayClient(Contestant):
    name = "Ray Client"

    def __init__(self, ray: Any) -> None:
        self._ray = ray
        actor = ray.remote(num_cpus=1)(_Worker)
        self._workers = [actor.remote() for _ in range(2)]
        ray.get([worker.last.remote([0]) for worker in self._workers])  # They start lazily.

    @contextmanager
    def on(self, worker: int) -> Iterator[None]:
        self.add = self._workers[worker].add.remote
        yield

    def put(self, array: Array, worker: int) -> Any:
        return self._ray.put(array)  # Both actors read the node's store.

    def get(self, x: Any) -> Array:
        array: Array = self._ray.get(x)
        return array

    def move(self, x: Any, worker: int) -> Any:
        return self._workers[worker].keep.remote(x)

    def last(self, x: Any, worker: int) -> float:
        return float(self._ray.get(self._workers[worker].last.remote(x)))


def _serve() -> None:
    """A head node and its client server, which `ray start` would leave running after a crash."""
    import ray
    from ray.util.client.server.server import serve

    with os.fdopen(os.dup(1), "w") as ready, tempfile.TemporaryDirectory(dir="/tmp") as logs:
        os.dup2(2, 1)
        # Even with the dashboard and usage statistics off, the API server asks the clouds'
        # metadata addresses where it is running. No setting stops that, so it must not start.
        with mock.patch("ray._private.node.Node.start_api_server"):
            ray.init(
                address="local",
                num_cpus=2,
                num_gpus=0,
                resources={"TPU": 0},  # Describing a TPU takes metadata requests too.
                include_dashboard=False,
                _node_ip_address="127.0.0.1",
                _temp_dir=logs,  # Its sockets are here, and macOS's default path is too long.
            )
        try:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port = probe.getsockname()[1]
            server = serve("127.0.0.1", port)
            print(port, file=ready, flush=True)
            sys.stdin.read()  # It ends when the client does.
            server.stop(0)
        finally:
            ray.shutdown()


@contextmanager
def _start() -> Iterator[Contestant]:
    import ray

    command = [sys.executable, "-P", __file__, "head"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as head:
        assert head.stdout is not None
        if not (port := head.stdout.readline()):
            raise RuntimeError("Ray's head node did not start")
        with ray.init(f"ray://127.0.0.1:{int(port)}"):
            yield RayClient(ray)


if __name__ == "__main__":
    if sys.argv[1:]:
        _serve()
    else:
        os.environ.update(_ENVIRONMENT)
        compete(_start)
