"""A worker's contexts and their leases."""

import itertools
import logging
import os
import secrets
import threading
import time

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.errors import FailedPreconditionError, WorkerLostError, encode_error
from teletensor._wire.protocol import RELEASE
from teletensor_server.engine.engine import Engine
from teletensor_server.policy.settings import Settings
from teletensor_server.state.context import Context, Identity

_log = logging.getLogger(__name__)


class Worker:
    def __init__(self, settings: Settings, engine: Engine) -> None:
        self.settings = settings
        self.engine = engine
        self.incarnation = secrets.randbits(64)
        self._started = time.monotonic()
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()
        self._contexts: dict[bytes, Context] = {}

    def open(self, key: bytes, address_space: str, address: str, lease: float) -> Context:
        longest = self.settings.max_lease
        if not lease > 0 or 0 < longest < lease:
            lease = longest
        with self._lock:
            if key not in self._contexts:
                identity = Identity(next(self._numbers), address_space, address)
                self._contexts[key] = Context(self.engine, identity, lease)
                _log.info("context %d opened", identity.number)
            return self._contexts[key]

    def find(self, key: pb.ContextKey) -> Context:
        if key.incarnation != self.incarnation:
            raise WorkerLostError("it has restarted", "")
        context = self._contexts.get(key.key)
        if context is None:
            raise WorkerLostError("the context's lease ran out", "")
        context.last_heard = time.monotonic()
        return context

    def find_exporter(self, ticket: pb.Ticket) -> Context:
        if ticket.incarnation == self.incarnation:
            for context in self._snapshot().values():
                if context.identity.number == ticket.context:
                    return context
        raise FailedPreconditionError("another worker answers at that address")

    def end(self, key: bytes, why: str) -> None:
        with self._lock:
            context = self._contexts.pop(key, None)
        if context is not None:
            context.end(encode_error(WorkerLostError(why, context.identity.address)))
            _log.info("context %d ended: %s", context.identity.number, why)

    def end_all(self, why: str) -> None:
        for key in self._snapshot():
            self.end(key, why)

    def expire_leases(self, stalled: float) -> None:
        """`stalled` seconds, for which this process did not run, count against no client."""
        now = time.monotonic()
        for key, context in self._snapshot().items():
            context.last_heard = min(context.last_heard + stalled, now)
            if 0 < context.lease < now - context.last_heard:
                self.end(key, f"the context's lease of {context.lease:g} s ran out")

    def status(self) -> pb.StatusReply:
        usage = [context.usage() for context in self._snapshot().values()]
        return pb.StatusReply(
            pid=os.getpid(),
            contexts=len(usage),
            live_tensors=sum(count for count, _ in usage),
            live_bytes=sum(size for _, size in usage),
            devices=self.engine.device_names,
            release=RELEASE,
            tensorflow=self.engine.version,
            functions=self.engine.runtime.function_count(),
            uptime_seconds=time.monotonic() - self._started,
        )

    def _snapshot(self) -> dict[bytes, Context]:
        with self._lock:
            return dict(self._contexts)
