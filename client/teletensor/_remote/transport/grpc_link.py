"""The transport that carries a link over gRPC, the data port or the shortcut."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any

import grpc

from teletensor._remote.link.link import Link
from teletensor._remote.link.states import Fault
from teletensor._remote.transport.driver import StreamMoved, TransportError
from teletensor._remote.transport.grpc_calls import Opened
from teletensor._remote.transport.watchdog import Watchdog
from teletensor._wire import worker_pb2 as pb
from teletensor._wire.addresses import parse_address
from teletensor._wire.errors import ResourceExhaustedError, error_class
from teletensor._wire.grpc_data_port import has_moved
from teletensor._wire.grpc_stub import NO_PING, PING_SECONDS, TOO_LARGE, Stub, failure_reason
from teletensor._wire.http_proxies import proxy_phrase
from teletensor._wire.shortcut import is_direct, machine

_OPEN_SECONDS = 30
_PROXY_SECONDS = PING_SECONDS + 1  # Where pings do reach the worker, they find out first.
# With no sign of a proxy, pings should do, and a worker whose Python is only busy gets long.
_UNSEEN_PROXY_SECONDS = 240
_FROZEN = "it answers no calls, though pings come back, as they would from a proxy"
_REFUSALS = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED)


def is_on_this_machine(address: str, worker: pb.OpenReply | pb.StatusReply) -> bool:
    """Whether the shortcut can reach a worker. A proxy or a tunnel is not to be bypassed."""
    is_here = bool(worker.machine) and worker.machine == machine()
    return is_here and is_direct(address, worker.listen)


class GrpcTransport:
    """A `Transport`. Each new stream takes the shortcut if `is_nearby()`."""

    def __init__(self, opened: Opened, link: Link, is_nearby: Callable[[], bool]) -> None:
        self.stub = opened.stub
        # Where a tunnel carries the calls: is told that one failed, and says why if it knows.
        self.diagnose: Callable[[], str | None] = lambda: None
        self._is_nearby = is_nearby
        self._call: Any = None
        self._silent_seconds = 0.0  # Set if the watchdog has ended the call.
        patience = _PROXY_SECONDS if _shows_a_proxy(opened) else _UNSEEN_PROXY_SECONDS
        ask, give_up = self._ask_health, partial(self._end_as_silent, patience)
        link.on_wait = Watchdog(link.traffic, patience, ask, give_up).note_wait

    def stream(self, messages: Iterator[bytes]) -> Iterator[bytes]:
        largest = self._silent_seconds = 0

        def measured() -> Iterator[bytes]:
            nonlocal largest
            for message in messages:
                if len(message) > largest:
                    largest = len(message)
                yield message

        try:
            self._call = self.stub.link(measured(), self._is_nearby())
            yield from self._call
        except grpc.RpcError as error:
            if has_moved(error):  # gRPC's error is the call itself.
                raise StreamMoved from None
            if self._silent_seconds:
                fault = Fault(_FROZEN, None, self._silent_seconds)
            elif self.stub.is_too_large(error, largest):
                fault = Fault(TOO_LARGE, ResourceExhaustedError, is_about_size=True)
            else:
                fault = self._fault_of(error)
            raise TransportError(fault) from None

    def open(self, request: pb.OpenRequest) -> Future[pb.OpenReply]:
        outcome: Future[pb.OpenReply] = Future()
        self._call = self.stub.open.future(request, timeout=_OPEN_SECONDS)
        self._call.add_done_callback(partial(self._pass_on, outcome))
        return outcome

    def cancel(self) -> None:
        if self._call is not None:
            self._call.cancel()

    def redirect(self, stub: Stub) -> None:
        """Makes later calls on another connection. Call it between calls."""
        self.stub, old = stub, self.stub
        old.close()

    def close(self) -> None:
        self.stub.close()

    def _ask_health(self) -> Any:
        return self.stub.health.future(b"")

    def _end_as_silent(self, seconds: float) -> None:
        self._silent_seconds = seconds
        self.cancel()

    def _pass_on(self, outcome: Future[pb.OpenReply], call: Any) -> None:
        try:
            outcome.set_result(call.result())
        except grpc.FutureCancelledError:
            outcome.set_exception(TransportError(Fault("the call was cancelled")))
        except grpc.RpcError as error:
            outcome.set_exception(TransportError(self._fault_of(error)))

    def _fault_of(self, error: grpc.RpcError) -> Fault:
        reason = failure_reason(error)
        if error.code() in _REFUSALS:
            return Fault(reason, error_class(error.code().value[0]))
        silent_seconds = PING_SECONDS if reason == NO_PING else 0
        if proxy := proxy_phrase(self.stub.address):
            reason = f"{reason}, {proxy}"
        return Fault(self.diagnose() or reason, None, silent_seconds)


def _shows_a_proxy(opened: Opened) -> bool:
    """Whether something that may speak HTTP/2 lies between. An ssh tunnel passes pings on."""
    if opened.address.ssh or not opened.reply.listen:
        return opened.is_proxied
    own = parse_address(opened.reply.listen, listening=True)
    return opened.is_proxied or own.port != opened.address.port
