"""The transport that carries a link over gRPC, the data port or the shortcut."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any

import grpc

from teletensor._remote.link.states import Fault
from teletensor._remote.transport.driver import StreamMoved, TransportError
from teletensor._wire import worker_pb2 as pb
from teletensor._wire.errors import error_class
from teletensor._wire.grpc_data_port import has_moved
from teletensor._wire.grpc_stub import NO_PING, PING_SECONDS, Stub, failure_reason
from teletensor._wire.shortcut import is_direct, machine

_OPEN_SECONDS = 30
_REFUSALS = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED)


def is_on_this_machine(address: str, worker: pb.OpenReply | pb.StatusReply) -> bool:
    """Whether the shortcut can reach a worker. A proxy or a tunnel is not to be bypassed."""
    is_here = bool(worker.machine) and worker.machine == machine()
    return is_here and is_direct(address, worker.listen)


class GrpcTransport:
    """A `Transport`. Each new stream takes the shortcut if `is_nearby()`."""

    def __init__(self, stub: Stub, is_nearby: Callable[[], bool]) -> None:
        self.stub = stub
        self._is_nearby = is_nearby
        self._call: Any = None

    def stream(self, messages: Iterator[bytes]) -> Iterator[bytes]:
        try:
            self._call = self.stub.link(messages, self._is_nearby())
            yield from self._call
        except grpc.RpcError as error:
            if has_moved(error):  # gRPC's error is the call itself.
                raise StreamMoved from None
            raise TransportError(_fault_of(error)) from None

    def open(self, request: pb.OpenRequest) -> Future[pb.OpenReply]:
        outcome: Future[pb.OpenReply] = Future()
        self._call = self.stub.open.future(request, timeout=_OPEN_SECONDS)
        self._call.add_done_callback(partial(_pass_on, outcome))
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


def _pass_on(outcome: Future[pb.OpenReply], call: Any) -> None:
    try:
        outcome.set_result(call.result())
    except grpc.FutureCancelledError:
        outcome.set_exception(TransportError(Fault("the call was cancelled")))
    except grpc.RpcError as error:
        outcome.set_exception(TransportError(_fault_of(error)))


def _fault_of(error: grpc.RpcError) -> Fault:
    reason = failure_reason(error)
    refusal = error_class(error.code().value[0]) if error.code() in _REFUSALS else None
    return Fault(reason, refusal, PING_SECONDS if reason == NO_PING else 0)
