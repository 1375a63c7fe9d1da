"""Calls to the other tasks of a client's cluster: stock servers, our workers, and the client."""

import secrets
from collections.abc import Sequence
from typing import Any

import grpc

from teletensor._wire.addresses import parse_address
from teletensor._wire.errors import Error, PermissionDeniedError, error_class
from teletensor._wire.grpc_stub import dial_target, failure_reason
from teletensor_server.frontends.stock import stock_pb2 as spb
from teletensor_server.policy.peers import PeerRule, permitted

EAGER, WORKER = "tensorflow.eager.EagerService", "tensorflow.WorkerService"
_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.min_reconnect_backoff_ms", 5000),  # How long one attempt to connect may take.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
]


class Peer:
    """A connection to another task.

    It sends no pings, as a stock server hangs up on frequent ones. `LivenessProbe` asks for its
    status instead.
    """

    def __init__(self, task: str, address: str, rules: Sequence[PeerRule]) -> None:
        target = permitted(parse_address(address), rules)
        if target is None:
            raise PermissionDeniedError(f"{task} at {address} is not among this worker's --peers")
        self.task, self.address = task, address
        self.functions: set[str] = set()  # Those that it has been sent.
        self._channel = grpc.insecure_channel(dial_target(target), _OPTIONS)
        self._calls: set[Any] = set()
        self._silent = False

        def method(path: str, reply: Any) -> Any:
            return self._channel.unary_unary(path, _serialize, reply.FromString)

        self._methods = {
            spb.Empty: method(f"/{WORKER}/GetStatus", spb.Devices),
            spb.RecvTensor: method(f"/{WORKER}/RecvTensor", spb.Received),
            spb.Enqueue: method(f"/{EAGER}/Enqueue", spb.Outcomes),
            spb.RunComponent: method(f"/{EAGER}/RunComponentFunction", spb.Outcome),
        }

    @property
    def busy(self) -> bool:
        return bool(self._calls)

    def status(self, timeout: float) -> Any:
        """Starts a GetStatus call, which does not count toward `busy`, and returns its future."""
        return self._methods[spb.Empty].future(spb.Empty(), timeout)

    def start(self, request: Any) -> Any:
        """Starts the call that takes this type of request, and returns its future."""
        call = self._methods[type(request)].future(request)
        self._silent = False
        self._calls.add(call)
        call.add_done_callback(self._calls.discard)
        return call

    def receive(self, step: int, key: str) -> Any:
        """Asks the task for a tensor that it has sent, and returns the call's future."""
        return self.start(spb.RecvTensor(step=step, key=key, request=secrets.randbits(63) | 1))

    def result(self, call: Any) -> Any:
        """Waits for a call's reply. A failure is raised as an error that names the task."""
        try:
            return call.result()
        except grpc.FutureCancelledError:
            code = grpc.StatusCode.UNAVAILABLE if self._silent else grpc.StatusCode.CANCELLED
            raise self._error(code, "no answer" if self._silent else "cancelled") from None
        except grpc.RpcError as error:
            link_failed = error.code() == grpc.StatusCode.UNAVAILABLE
            why = failure_reason(error) if link_failed else error.details() or ""
            raise self._error(error.code(), why) from None

    def _error(self, code: grpc.StatusCode, why: str) -> Error:
        # By these words TensorFlow's coordinator knows that a parameter server is to blame.
        return error_class(code.value[0])(
            f"{why}\nGRPC error information from remote target {self.task} at {self.address}"
        )

    def give_up(self) -> None:
        """Fails the calls in progress, as the task has stopped answering."""
        self._silent = True
        for call in self._calls.copy():
            call.cancel()

    def close(self) -> None:
        self.give_up()
        self._channel.close()


def _serialize(message: Any) -> bytes:
    return bytes(message.SerializeToString())
