"""PyTorch RPC as a contestant: tensors stay on the workers behind RRefs, one call per op."""

import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.distributed import rpc

from teletensor._cli.bench.cases import Contestant, compete
from teletensor._wire.codec import Array

_CLIENT = 2  # Ranks 0 and 1 are the workers.
_LOOPBACK = "lo" if sys.platform == "linux" else "lo0"


def _add(x: Any, y: Any) -> Any:
    return x.local_value() + y.local_value()


def _keep(tensor: Any) -> Any:
    return tensor


def _pull(x: Any) -> Any:
    return x.to_here()


def _last(x: Any) -> float:
    return float(x.local_value()[-1])


class TorchRpc(Contestant):
    name = "PyTorch RPC"

    def __init__(self) -> None:
        self.add = lambda x, y: rpc.remote(x.owner(), _add, (x, y))

    def put(self, array: Array, worker: int) -> Any:
        return rpc.remote(worker, _keep, (torch.from_numpy(array),))

    def get(self, x: Any) -> Array:
        array: Array = x.to_here().numpy()
        return array

    def move(self, x: Any, worker: int) -> Any:
        return rpc.remote(worker, _pull, (x,))

    def last(self, x: Any, worker: int) -> float:
        return float(rpc.rpc_sync(worker, _last, (x,)))


def _join(rank: int, store: str) -> None:
    # The defaults are the host name's address, and a TCP store that listens on every interface.
    os.environ.update(TP_SOCKET_IFNAME=_LOOPBACK, GLOO_SOCKET_IFNAME=_LOOPBACK)
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"file://{store}",
        # TCP, as between machines. The shared-memory transport spins while it is idle, which
        # takes a core from whichever contestant is being timed.
        _transports=["uv"],
        _channels=["mpt_uv", "basic"],
    )
    rpc.init_rpc(f"rank{rank}", rank=rank, world_size=_CLIENT + 1, rpc_backend_options=options)


def _serve(rank: int, store: str) -> None:
    threading.Thread(target=_join, args=(rank, store), daemon=True).start()
    sys.stdin.read()  # It ends when the client does, even if that is before they have met.
    os._exit(0)  # A clean exit would wait for the client.


@contextmanager
def _start() -> Iterator[Contestant]:
    with ExitStack() as stack:
        store = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "store")
        for rank in range(_CLIENT):
            command = [sys.executable, "-P", __file__, str(rank), store]
            stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE))
        _join(_CLIENT, store)
        stack.callback(rpc.shutdown, graceful=False)
        yield TorchRpc()


if __name__ == "__main__":
    if sys.argv[1:]:
        _serve(int(sys.argv[1]), sys.argv[2])
    else:
        compete(_start)
