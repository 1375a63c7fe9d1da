"""The methods of TensorFlow's EagerService and WorkerService."""

import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import grpc
from google.protobuf.message import DecodeError

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.bell import Bell
from teletensor._wire.errors import (
    AbortedError,
    InvalidArgumentError,
    UnavailableError,
    encode_error,
    error_class,
)
from teletensor._wire.summary import printable
from teletensor_server.engine.engine import explain
from teletensor_server.engine.stock.channels import Mailboxes
from teletensor_server.frontends.stock import items, stock_pb2 as spb
from teletensor_server.frontends.stock.grpc_peers import EAGER, WORKER
from teletensor_server.frontends.stock.liveness import LivenessProbe
from teletensor_server.frontends.stock.rendezvous import Delivery, Rendezvous
from teletensor_server.frontends.stock.runner import Runner
from teletensor_server.frontends.stock.stock_context import StockContext
from teletensor_server.policy.access import Caller
from teletensor_server.state.cancelling import CancelToken
from teletensor_server.state.worker import Worker

_CALLER = Caller("tensorflow", is_admin=False)
_MAX_MESSAGE = 2000  # It travels in a header, and those are limited to 8 KiB.
_MAX_ENDINGS = 4096
_HOST_MEMORY = 256 << 20  # What TensorFlow says of any CPU.

_Call = grpc.ServicerContext


def _abort(call: _Call, error: pb.Error) -> NoReturn:
    message = error.message.encode()[:_MAX_MESSAGE].decode(errors="ignore")
    call.abort(error_class(error.code).code, message)


def _explain(error: Exception) -> pb.Error:
    unreadable = isinstance(error, DecodeError)
    return encode_error(InvalidArgumentError(str(error))) if unreadable else explain(error)


class Service(grpc.GenericRpcHandler):
    """Serves stock clients. Each call's ops run on the thread of that call."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._rendezvous = Rendezvous()
        self._mailboxes = Mailboxes(worker.engine)
        self._contexts: dict[int, StockContext] = {}
        self._probes: dict[StockContext, LivenessProbe] = {}
        self._endings: dict[int, str] = {}
        self._creating = threading.Lock()
        self._busy: set[object] = set()
        self._heard = 0.0
        self._handlers: dict[str, Any] = {
            f"/{WORKER}/GetStatus": self._unary(spb.Empty, self._status),
            f"/{WORKER}/RecvTensor": self._unary(spb.RecvTensor, self._receive),
            f"/{EAGER}/CreateContext": self._unary(spb.CreateContext, self._create),
            f"/{EAGER}/UpdateContext": self._unary(spb.UpdateContext, self._update),
            f"/{EAGER}/Enqueue": self._unary(spb.Enqueue, self._enqueue),
            f"/{EAGER}/StreamingEnqueue": grpc.stream_stream_rpc_method_handler(self._stream),
            f"/{EAGER}/RunComponentFunction": self._unary(spb.RunComponent, self._component),
            f"/{EAGER}/WaitQueueDone": self._unary(spb.Enqueue, self._wait),
            f"/{EAGER}/KeepAlive": self._unary(spb.ContextName, self._keep_alive),
            f"/{EAGER}/CloseContext": self._unary(spb.ContextName, self._close),
        }

    def service(self, details: Any) -> Any:
        def refuse(requests: object, call: _Call) -> NoReturn:
            name = printable(details.method)
            call.abort(grpc.StatusCode.UNIMPLEMENTED, f"this worker does not serve {name}")

        return self._handlers.get(details.method) or grpc.stream_unary_rpc_method_handler(refuse)

    @property
    def idle(self) -> bool:
        """Whether no call has run for a moment. A busy program has short gaps between its ops."""
        return not self._busy and time.monotonic() - self._heard > 0.1

    def tick(self) -> None:
        """Probes each context's client and peers, and ends those whose clients have exited."""
        for stock, probe in list(self._probes.items()):
            probe.tick()
            if probe.gone:
                self._worker.end(stock.context, "its client has exited")

    def _unary(self, kind: Any, method: Callable[[Any, _Call], Any]) -> Any:
        """Makes a gRPC handler of `method`, which takes a request of the class `kind`."""

        def handle(data: bytes, call: _Call) -> bytes:
            try:
                return self._counted(data, lambda: method(kind.FromString(data), call))
            except Exception as raised:
                error = _explain(raised)
            _abort(call, error)

        return grpc.unary_unary_rpc_method_handler(handle)

    def _counted(self, data: bytes, work: Callable[[], Any]) -> bytes:
        """Does `work`, serializes its reply, and counts the bytes in and out."""
        counts = self._worker.activity.bytes
        counts["link_in"] += len(data)
        reply: bytes = work().SerializeToString()
        counts["link_out"] += len(reply)
        return reply

    def _devices(self, task: str = "/job:localhost/replica:0/task:0") -> list[spb.Device]:
        """Lists this worker's devices. A client renames them after the address that it dialled."""
        return [
            spb.Device(
                name=f"{task}/device:{name}",
                type=name.partition(":")[0],
                memory_limit=_HOST_MEMORY,
                incarnation=(self._worker.incarnation + number) % (1 << 63) + 1,
            )
            for number, name in enumerate(self._worker.engine.device_names)
        ]

    def _status(self, request: spb.Empty, call: _Call) -> spb.Devices:
        return spb.Devices(devices=self._devices())

    def _find(self, number: int) -> StockContext:
        """Returns the context with the client's number, and renews its lease."""
        stock = self._contexts.get(number)
        if stock is None:
            why = self._endings.get(number, "perhaps it has restarted")
            raise AbortedError(f"the worker has lost this context: {why}")
        stock.context.lease.renew()
        return stock

    def _create(self, request: spb.CreateContext, call: _Call) -> spb.ContextCreated:
        number, server = request.context, request.server
        if self._worker.stopping:
            raise UnavailableError("the worker is shutting down")
        with self._creating:
            if (old := self._contexts.get(number)) is not None:
                if request.view <= old.view:
                    raise InvalidArgumentError(
                        f"this worker is {old.cluster.task} already, and cannot be two tasks"
                    )
                self._worker.end(old.context, "its client has replaced it")
            _, _, address = call.peer().partition(":")
            opening = pb.OpenRequest(
                key=secrets.token_bytes(16),
                lease_seconds=max(request.keep_alive_seconds, 0),
                address_space=f"/job:{server.job}/replica:{server.replica}/task:{server.task}",
                client=f"TensorFlow at {address}",
            )
            context, rules = self._worker.open(opening, _CALLER), self._worker.settings.peers
            with context.lock:
                stock = StockContext(request, context, self._rendezvous, self._mailboxes, rules)
                self._contexts[number] = stock
                self._probes[stock] = probe = LivenessProbe(stock)
                context.on_end.append(lambda: self._forget(stock))
        probe.tick()
        return spb.ContextCreated(devices=self._devices(stock.cluster.task))

    def _forget(self, stock: StockContext) -> None:
        del self._contexts[stock.number], self._probes[stock]
        assert stock.context.ended is not None
        self._endings[stock.number] = stock.context.ended.message
        if len(self._endings) > _MAX_ENDINGS:
            del self._endings[next(iter(self._endings))]

    def _update(self, request: spb.UpdateContext, call: _Call) -> spb.Devices:
        stock = self._find(request.context)
        if request.view != stock.view + 1:
            raise InvalidArgumentError(
                f"the context is at view {stock.view}, not {request.view - 1}"
            )
        if request.devices:
            stock.update_cluster(request.server, request.devices)
        stock.view = request.view
        return spb.Devices(devices=self._devices(stock.cluster.task))

    def _keep_alive(self, request: spb.ContextName, call: _Call) -> spb.View:
        return spb.View(view=self._find(request.context).view)

    def _wait(self, request: spb.Enqueue, call: _Call) -> spb.Empty:
        self._find(request.context)
        return spb.Empty()

    def _close(self, request: spb.ContextName, call: _Call) -> spb.Empty:
        stock = self._contexts.get(request.context)
        if stock is not None and request.view >= stock.view:
            self._worker.end(stock.context, "the context was closed")
        return spb.Empty()

    @contextmanager
    def _runner(self, stock: StockContext, call: _Call) -> Iterator[Runner]:
        """Gives a runner for this thread, which is cancelled if the call ends."""
        token = CancelToken()
        if not call.add_callback(token.cancel):
            token.cancel()
        with Runner(stock, token).running() as runner:
            yield runner

    @contextmanager
    def _working(self) -> Iterator[None]:
        """Counts the service as busy until the block ends."""
        self._busy.add(mark := object())
        try:
            yield
        finally:
            self._heard = time.monotonic()
            self._busy.discard(mark)

    def _enqueue(self, request: spb.Enqueue, call: _Call) -> spb.Outcomes:
        stock = self._find(request.context)
        if any(item.HasField("operation") for item in request.items):
            with self._runner(stock, call) as runner:
                return self._run_items(runner, request)
        for item in request.items:  # Most are frees.
            items.apply(stock, item)
        return spb.Outcomes(outcomes=[{}] * len(request.items))

    def _run_items(self, runner: Runner, request: spb.Enqueue) -> spb.Outcomes:
        reply = spb.Outcomes()
        with self._working():
            for item in request.items:
                if item.HasField("operation"):
                    items.execute(runner, item.operation, reply.outcomes.add())
                else:
                    items.apply(runner.stock, item)
                    reply.outcomes.add()
        return reply

    def _stream(self, messages: Iterator[bytes], call: _Call) -> Iterator[bytes]:
        """Serves StreamingEnqueue, which an error ends.

        The client then fails all that it has queued, and opens another stream.
        """
        try:
            if (data := next(messages, None)) is None:
                return
            stock = self._find(spb.Enqueue.FromString(data).context)

            def work() -> spb.Outcomes:
                request = spb.Enqueue.FromString(data or b"")
                if self._find(request.context) is not stock:
                    raise InvalidArgumentError("a stream is for one context")
                reply = spb.Outcomes()
                with self._working():
                    for item in request.items:
                        items.stream_item(runner, item, reply.outcomes.add())
                return reply

            with self._runner(stock, call) as runner, stock.streaming():
                while data is not None:
                    reply, data = self._counted(data, work), None
                    yield reply
                    data = next(messages, None)
            return
        except grpc.RpcError:
            return
        except Exception as raised:
            error = _explain(raised)
        _abort(call, error)

    def _component(self, request: spb.RunComponent, call: _Call) -> spb.Outcome:
        outcome = spb.Outcome()
        request.operation.is_component = True
        (stock := self._find(request.context)).await_updates()
        with self._working(), self._runner(stock, call) as runner:
            items.execute(runner, request.operation, outcome, request.outputs)
        return outcome

    def _receive(self, request: spb.RecvTensor, call: _Call) -> spb.Received:
        """Serves RecvTensor, which waits until the tensor has been sent."""
        arrived: list[Delivery] = []
        bell = Bell()

        def take(delivery: Delivery) -> None:
            arrived.append(delivery)
            bell.ring()

        self._rendezvous.receive(request.step, request.key, take)
        if not arrived and call.add_callback(bell.ring):
            bell.wait()
        if not arrived:
            self._rendezvous.forget(request.step, request.key)
            raise AbortedError("the call was cancelled")
        delivery = arrived.pop()
        if delivery.error is not None:
            raise error_class(delivery.error.code)(delivery.error.message)
        return spb.Received(tensor=delivery.tensor, dead=delivery.tensor is None)
