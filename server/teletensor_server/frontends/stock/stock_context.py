"""What a stock client's context has besides the worker's own `Context`."""

import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from teletensor._wire import worker_pb2 as pb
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
from teletensor_server.state.memory.slots import CancelToken, Slot

_MAX_KERNELS = 4096
_GAP_SECONDS = 0.002  # Between two messages of a stream that were both on their way.
_CATCH_UP_SECONDS = 0.1


class Tenant:
    cluster: Cluster

    def __init__(
        self,
        number: int,
        context: Context,
        rendezvous: Rendezvous,
        mailboxes: Mailboxes,
        rules: Sequence[PeerRule],
    ) -> None:
        self.number = number  # The client's for the context.
        self.step = number - (number >> 63 << 64)  # That of copies: the same bits, with a sign.
        self.own_step = -secrets.randbits(62)  # That of the parts that we ask others to run.
        self.view = self.streams = 0
        self.context, self.rendezvous = context, rendezvous
        self.values = Values(context)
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
        self._prepared: dict[Any, Any] = {}
        self._lock = threading.Lock()
        rendezvous.begin(self.step, self)
        context.on_end.append(self._release)

    def describe(self, server: spb.ServerDef, devices: Sequence[spb.Device]) -> None:
        engine = self.context.engine
        own = dict(zip(engine.device_names, engine.devices, strict=True))
        self.cluster = self.values.cluster = cluster = Cluster(server, devices, own)
        with self._lock:
            # Plans depend on the cluster. A kernel does not, and holds its random ops' state.
            self._prepared = {k: v for k, v in self._prepared.items() if isinstance(v, Kernel)}
            for task, peer in list(self.peers.items()):
                peer.functions.clear()  # It may have restarted.
                if cluster.addresses.get(task) != peer.address:
                    self.peers.pop(task).close()

    def peer(self, task: str) -> Peer:
        with self._lock:
            self.check()
            if task not in self.peers:
                self.peers[task] = Peer(task, self.cluster.address_of(task), self._rules)
            return self.peers[task]

    def prepared(self, key: Any) -> Any:
        """A kernel or a plan. The key starts with the name of its op or function."""
        return self._prepared.get(key)

    def keep(self, key: Any, prepared: Any) -> Any:
        with self._lock:
            if len(self._prepared) >= _MAX_KERNELS:
                del self._prepared[next(iter(self._prepared))]
            return self._prepared.setdefault(key, prepared)

    def forget(self, function: str) -> None:
        """Drops what was made of it, or of an op that calls it."""
        word = function.encode()
        with self._lock:
            for key, each in list(self._prepared.items()):
                calls = isinstance(each, FunctionKernel) and isinstance(key[1], frozenset)
                if key[0] == function or (calls and any(word in attr for attr in key[1])):
                    del self._prepared[key]

    @contextmanager
    def streaming(self) -> Iterator[None]:
        self.streams += 1
        try:
            yield
        finally:
            self.streams -= 1

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Around a stream's update, or a value that may be for one."""
        self._updating_until = time.monotonic() + _CATCH_UP_SECONDS
        try:
            yield
        finally:
            self._updating_until = time.monotonic() + _GAP_SECONDS

    def await_updates(self) -> None:
        """A client does not wait for its updates before a function's part is called, on another
        connection. Nothing tells which came first, so a stream that is busy gets time to finish.
        """
        deadline = time.monotonic() + _CATCH_UP_SECONDS
        while time.monotonic() < min(self._updating_until, deadline):
            time.sleep(_GAP_SECONDS / 4)

    def check(self) -> None:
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


class Runner:
    """Runs kernels on the thread of one call or stream, which is as good as an executor."""

    def __init__(self, tenant: Tenant, token: CancelToken) -> None:
        self.tenant, self.token = tenant, token
        self.ops_run = self.ops_counted = 0
        self.cause: Exception | None = None  # Why it was cancelled, if a peer is to blame.
        self.deferred: pb.Error | None = None  # The error of an op that had no output to carry it.
        self.calls: set[Any] = set()  # To peers.
        self._note: memoryview | None = None

    def fail(self, error: Exception) -> None:
        if not self.token.cancelled:
            self.cause = error.with_traceback(None)
            self.token.cancel()

    def cancel_calls(self) -> None:
        for call in self.calls.copy():
            call.cancel()

    @contextmanager
    def running(self) -> Iterator["Runner"]:
        context = self.tenant.context
        with context.lifetime.interrupting(self.token.cancel), context.watching(self) as notes:
            self._note, site = notes
            site[:] = bytes(len(site))
            yield self
        if context.ended is not None:  # The op may have made a resource since the sweep.
            context.resources.destroy()

    def run(self, kernel: Kernel, device: str, inputs: Sequence[Slot]) -> list[Slot]:
        context, note = self.tenant.context, self._note
        assert note is not None
        outputs = context.outputs_for(kernel, device, inputs, object())
        note[:] = kernel.label
        try:
            results = context.meter.run(kernel, device, inputs, outputs, self.token.kernels)
        finally:
            note[:] = bytes(len(note))
            self.ops_run += 1
        for slot, value in zip(outputs, results, strict=True):
            slot.value = value
        return outputs
