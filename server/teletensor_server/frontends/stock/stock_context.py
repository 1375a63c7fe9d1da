"""What a stock client's context has besides the worker's own `Context`."""

import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.bell import Bells
from teletensor._wire.errors import AbortedError
from teletensor_server.engine.kernels import Kernel
from teletensor_server.engine.stock.channels import Mailboxes
from teletensor_server.engine.stock.library import FunctionKernel, Library
from teletensor_server.frontends.stock import stock_pb2 as spb
from teletensor_server.frontends.stock.cluster import Cluster
from teletensor_server.frontends.stock.grpc_peers import Peer
from teletensor_server.frontends.stock.rendezvous import Rendezvous
from teletensor_server.frontends.stock.values import Values
from teletensor_server.policy.peers import PeerRule
from teletensor_server.state.context import Context

_MAX_KERNELS = 4096
_GAP_SECONDS = 0.002  # Between two messages of a stream that were both on their way.
_CATCH_UP_SECONDS = 0.1


class StockContext:
    """Keeps a stock client's cluster, functions, kernels and connections to other tasks."""

    def __init__(
        self,
        request: spb.CreateContext,
        context: Context,
        rendezvous: Rendezvous,
        mailboxes: Mailboxes,
        rules: Sequence[PeerRule],
    ) -> None:
        self.number = number = request.context  # The client's for the context.
        self.step = number - (number >> 63 << 64)  # That of copies: the same bits, with a sign.
        self.own_step = -secrets.randbits(62)  # That of the parts that we ask others to run.
        self.view = request.view  # Counts the client's changes to the cluster.
        self.streams = 0  # Those that are open.
        self.context, self.rendezvous = context, rendezvous
        self.cluster = self._read_cluster(request.server, request.devices)
        self.values = Values(context, self.cluster)
        self.library = Library(
            context.engine,
            context.resources,
            mailboxes,
            lambda name: self.cluster.local_name(name),
            context.meter.admit,
        )
        self.peers: dict[str, Peer] = {}
        self._rules = rules
        self._updating_until = 0.0
        self._awaiting_updates = Bells()
        self._prepared: dict[Any, Any] = {}
        self._lock = threading.Lock()
        rendezvous.begin(self.step, self)
        context.on_end.append(self._release)

    def _read_cluster(self, server: spb.ServerDef, devices: Sequence[spb.Device]) -> Cluster:
        engine = self.context.engine
        own = dict(zip(engine.device_names, engine.devices, strict=True))
        return Cluster(server, devices, own)

    def update_cluster(self, server: spb.ServerDef, devices: Sequence[spb.Device]) -> None:
        """Takes a new description of the cluster, and drops what depended on the old one."""
        self.cluster = self.values.cluster = cluster = self._read_cluster(server, devices)
        with self._lock:
            # Plans depend on the cluster. A kernel does not, and holds its random ops' state.
            self._prepared = {k: v for k, v in self._prepared.items() if isinstance(v, Kernel)}
            for task, peer in list(self.peers.items()):
                peer.functions.clear()  # It may have restarted.
                if cluster.addresses.get(task) != peer.address:
                    self.peers.pop(task).close()

    def peer(self, task: str) -> Peer:
        """Returns the connection to another task, and opens it on first use."""
        with self._lock:
            self.check()
            if task not in self.peers:
                self.peers[task] = Peer(task, self.cluster.address_of(task), self._rules)
            return self.peers[task]

    def prepared(self, key: Any) -> Any:
        """Returns a cached kernel or plan, if any. A key starts with the op or function."""
        return self._prepared.get(key)

    def keep(self, key: Any, prepared: Any) -> Any:
        """Caches a kernel or a plan. Returns it, or the one that another thread cached first."""
        with self._lock:
            if len(self._prepared) >= _MAX_KERNELS:
                del self._prepared[next(iter(self._prepared))]
            return self._prepared.setdefault(key, prepared)

    def forget(self, function: str) -> None:
        """Drops the cached kernels and plans of a function, and of any op that calls it."""
        word = function.encode()
        with self._lock:
            for key, each in list(self._prepared.items()):
                name, attrs, *_ = key  # Only an op's key has its attrs there.
                calls = isinstance(each, FunctionKernel) and isinstance(attrs, frozenset)
                if name == function or (calls and any(word in attr for attr in attrs)):
                    del self._prepared[key]

    @contextmanager
    def streaming(self) -> Iterator[None]:
        """Counts a stream as open until the block ends."""
        self.streams += 1
        try:
            yield
        finally:
            self.streams -= 1

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Marks a stream's update, or a value that may be for one, for `await_updates`."""
        self._updating_until = time.monotonic() + _CATCH_UP_SECONDS
        try:
            yield
        finally:
            self._updating_until = time.monotonic() + _GAP_SECONDS
            self._awaiting_updates.ring_all()

    def await_updates(self) -> None:
        """Gives a stream that is busy with updates a short time to finish them.

        A client does not wait for its updates before a function's part is called, on another
        connection, and nothing tells which came first.
        """
        deadline = time.monotonic() + _CATCH_UP_SECONDS
        with self._awaiting_updates.listening() as bell:
            while (left := min(self._updating_until, deadline) - time.monotonic()) > 0:
                bell.wait(left)

    def check(self) -> None:
        """Raises if the context has ended."""
        if self.context.ended is not None:
            raise AbortedError(f"the worker has lost this context: {self.context.ended.message}")

    def _release(self) -> None:
        assert self.context.ended is not None
        error = pb.Error(code=AbortedError.code.value[0], message=self.context.ended.message)
        self.rendezvous.end(self, error)
        with self._lock:
            self._prepared.clear()
            for peer in self.peers.values():
                peer.close()
