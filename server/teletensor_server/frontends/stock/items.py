"""Carries out the items that a stock client queues: ops, values, frees and functions."""

from collections.abc import Sequence
from contextlib import nullcontext

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.bell import Bell
from teletensor._wire.errors import (
    AbortedError,
    CancelledError,
    Error,
    InvalidArgumentError,
    UnimplementedError,
    encode_error,
    error_class,
)
from teletensor_server.engine import private
from teletensor_server.engine.engine import explain
from teletensor_server.engine.stock.channels import RECEIVES, SENDS, key_prefix
from teletensor_server.engine.stock.library import read_attrs
from teletensor_server.engine.stock.tensors import serialize_shape
from teletensor_server.frontends.stock import stock_pb2 as spb
from teletensor_server.frontends.stock.functions import Exchange, call_function, run_component
from teletensor_server.frontends.stock.rendezvous import Delivery
from teletensor_server.frontends.stock.runner import Runner
from teletensor_server.frontends.stock.stock_context import StockContext
from teletensor_server.frontends.stock.values import RemoteValue, handle_of
from teletensor_server.state.journal import op_label
from teletensor_server.state.memory.slots import Slot

_STEP_ENDED = pb.Error(code=AbortedError.code.value[0], message="the step has ended")


def apply(stock: StockContext, item: spb.Item) -> None:
    """Carries out any item but an operation. Items run to their end, so a sync does nothing."""
    context, kind = stock.context, item.WhichOneof("kind")
    if kind == "free":  # It may be of an op that failed.
        context.handles.slots.pop(handle_of(item.free.op, item.free.output), None)
        context.meter.account.count_handles(len(context.handles.slots))
    elif kind == "put":
        device = stock.cluster.resolve(item.put.device)
        slots = [stock.values.load(each, device) for each in item.put.tensors]
        _store(stock, item.put.op, range(len(slots)), slots)
    elif kind == "register":
        stock.forget(stock.library.add(item.register.definition, item.register.library))
    elif kind == "remove":
        stock.library.remove(item.remove.name)
        stock.forget(item.remove.name)
    elif kind == "clean_up" and item.clean_up.step != stock.step:
        stock.rendezvous.end(stock, _STEP_ENDED, item.clean_up.step)
    elif kind == "put_packed":
        raise UnimplementedError("SendPackedHandleOp: this worker takes no packed tensors")
    elif kind is None:
        raise UnimplementedError("this worker does not know that kind of queue item")


def execute(
    runner: Runner, operation: spb.Operation, outcome: spb.Outcome, numbers: Sequence[int] = ()
) -> None:
    """Runs an op or a function, keeps its outputs, and describes them in `outcome`.

    `numbers` are those of its outputs, if they do not count from 0.
    """
    stock, name = runner.stock, operation.name
    context, values = stock.context, stock.values

    def inputs() -> list[Slot]:
        return list(map(values.find, operation.inputs))

    is_function = name not in context.engine.catalog.registered
    try:
        if operation.is_component:
            outputs = run_component(runner, operation, inputs)
        elif is_function:
            outputs = call_function(runner, operation, inputs())
        elif name in SENDS:
            outputs = _send(runner, operation)
        elif name in RECEIVES:
            outputs = _receive(runner, operation)
        else:
            outputs = _run_op(runner, operation, inputs())
    except Exception as raised:
        cause = runner.cause or raised
        runner.cancel_calls()
        stock.check()
        error = explain(cause)
        error.op = name
        context.note_error(error)
        raise error_class(error.code)(error.message) from None
    if operation.id < 0:
        outcome.tensors.extend(map(values.dump, outputs))
        return
    _store(stock, operation.id, numbers or range(len(outputs)), outputs)
    outcome.shapes.extend([serialize_shape(private.shape_of(slot.value)) for slot in outputs])
    if is_function and not operation.is_component:
        outcome.devices.extend(map(values.device_of, outputs))


def stream_item(runner: Runner, item: spb.Item, outcome: spb.Outcome) -> None:
    """Carries out one item of a stream, and defers an error that the client would miss.

    A client does not look at the reply to an op with no output, so that op's error is kept for the
    next copy, call or sync. At any other op it would also fail what the client had queued behind
    that, such as a scalar that it caches for good.
    """
    kind, name, stock = item.WhichOneof("kind"), item.operation.name, runner.stock
    if kind not in ("operation", "sync"):
        try:
            with stock.updating() if kind == "put" else nullcontext():
                apply(stock, item)
        except MemoryError as error:
            if kind != "register":
                raise
            runner.deferred = runner.deferred or encode_error(error)
    elif kind == "sync" or name in SENDS or stock.library.has_outputs(name):
        is_op = name in stock.context.engine.catalog.registered and name not in SENDS
        try:
            if kind == "operation" and (is_op or runner.deferred is None):
                with stock.updating() if name == "_EagerConst" else nullcontext():
                    execute(runner, item.operation, outcome)
                return
        except Error:  # It ends the stream, so this is the last chance for the earlier one.
            if runner.deferred is None:
                raise
        if runner.deferred is not None:
            raise error_class(runner.deferred.code)(runner.deferred.message)
    else:
        try:
            with stock.updating():
                execute(runner, item.operation, outcome)
        except Error as error:
            late = type(error)(f"an earlier {name} failed: {error}")
            runner.deferred = runner.deferred or encode_error(late)


def _store(stock: StockContext, op: int, numbers: Sequence[int], slots: Sequence[Slot]) -> None:
    """Gives the client handles to these outputs of `op`."""
    context = stock.context
    if len(numbers) != len(slots):
        raise InvalidArgumentError(f"it gave {len(slots)} outputs, and {len(numbers)} were named")
    with context.lock:
        stock.check()
        for number, slot in zip(numbers, slots, strict=True):
            context.handles.slots[handle_of(op, number)] = slot
        context.meter.account.count_handles(len(context.handles.slots))


def _run_op(runner: Runner, operation: spb.Operation, inputs: list[Slot]) -> list[Slot]:
    stock, name = runner.stock, operation.name
    if name == "_EagerConst":
        name = "Identity"
    for slot in inputs:
        if isinstance(slot.payload, RemoteValue):
            if name == "Identity":
                return inputs
            raise UnimplementedError(
                f"{name} on {stock.cluster.task} cannot use a resource on {slot.payload.device}"
            )
    key = name, frozenset(operation.attrs), len(inputs)
    kernel = stock.prepared(key)
    if kernel is None:
        types = [private.dtype_code(slot.value) for slot in inputs]
        kernel = stock.library.op_kernel(name, operation.attrs, types)
        kernel.label = op_label(name)
        kernel = stock.keep(key, kernel)
    return runner.run(kernel, stock.cluster.resolve(operation.device), inputs)


def _copy_key(operation: spb.Operation) -> str:
    """Returns the rendezvous key of a copy between tasks."""
    return f"{key_prefix(read_attrs(operation.attrs))};0:0"


def _send(runner: Runner, operation: spb.Operation) -> list[Slot]:
    """Runs a send op, which leaves its input for another task to ask for."""
    stock, key = runner.stock, _copy_key(operation)
    (given,) = operation.inputs
    data = stock.values.dump(stock.values.find(given))
    # A context that is full must still be able to fetch.
    charge = stock.context.meter.account.take(len(data), force=True)
    stock.rendezvous.send(stock.step, key, Delivery(data, charge=charge))
    return []


def _receive(runner: Runner, operation: spb.Operation) -> list[Slot]:
    """Runs a receive op, which waits for its tensor."""
    stock, bell = runner.stock, Bell()
    arrived: list[bytes | None] = []
    exchange = Exchange(runner, stock.step)

    def take(tensor: bytes | None) -> None:
        arrived.append(tensor)
        bell.ring()

    with runner.token.interrupting(bell.ring):
        exchange.receive(_copy_key(operation), take)
        bell.wait()
    if not arrived or arrived[0] is None:
        raise CancelledError("the copy was cancelled")
    return [stock.values.load(arrived[0], stock.cluster.resolve(operation.device))]
