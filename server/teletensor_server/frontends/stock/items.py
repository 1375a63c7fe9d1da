"""What a stock client can queue."""

import threading
from collections.abc import Sequence
from contextlib import nullcontext

from teletensor._wire import worker_pb2 as pb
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
from teletensor_server.frontends.stock.rendezvous import Parcel
from teletensor_server.frontends.stock.stock_context import Runner, Tenant
from teletensor_server.frontends.stock.values import Away, handle_of
from teletensor_server.state.journal import op_label
from teletensor_server.state.memory.slots import Slot

_STEP_ENDED = pb.Error(code=AbortedError.code.value[0], message="the step has ended")


def apply(tenant: Tenant, item: spb.Item) -> None:
    """Anything but an operation. Items run to their end, so a sync has none to await."""
    context, kind = tenant.context, item.WhichOneof("kind")
    if kind == "free":  # It may be of an op that failed.
        context.slots.pop(handle_of(item.free.op, item.free.output), None)
        context.meter.account.count_handles(len(context.slots))
    elif kind == "put":
        device = tenant.cluster.resolve(item.put.device)
        slots = [tenant.values.load(each, device) for each in item.put.tensors]
        _store(tenant, item.put.op, range(len(slots)), slots)
    elif kind == "register":
        tenant.forget(tenant.library.add(item.register.definition, item.register.library))
    elif kind == "remove":
        tenant.library.remove(item.remove.name)
        tenant.forget(item.remove.name)
    elif kind == "clean_up" and item.clean_up.step != tenant.step:
        tenant.rendezvous.end(tenant, _STEP_ENDED, item.clean_up.step)
    elif kind == "put_packed":
        raise UnimplementedError("SendPackedHandleOp: this worker takes no packed tensors")
    elif kind is None:
        raise UnimplementedError("this worker does not know that kind of queue item")


def execute(
    runner: Runner, operation: spb.Operation, outcome: spb.Outcome, numbers: Sequence[int] = ()
) -> None:
    """`numbers` are those of its outputs, if they do not count from 0."""
    tenant, name = runner.tenant, operation.name
    context, values = tenant.context, tenant.values

    def inputs() -> list[Slot]:
        return list(map(values.find, operation.inputs))

    is_function = name not in context.engine.catalog.registered
    try:
        if operation.is_component:
            outputs = run_component(runner, operation, inputs)
        elif is_function:
            outputs = call_function(runner, operation, inputs())
        elif name in SENDS or name in RECEIVES:
            outputs = (_send if name in SENDS else _receive)(runner, operation)
        else:
            outputs = _run_op(runner, operation, inputs())
    except Exception as raised:
        cause = runner.cause or raised
        runner.cancel_calls()
        tenant.check()
        error = explain(cause)
        error.op = name
        context.note_error(error)
        raise error_class(error.code)(error.message) from None
    if operation.id < 0:
        outcome.tensors.extend(map(values.dump, outputs))
        return
    _store(tenant, operation.id, numbers or range(len(outputs)), outputs)
    outcome.shapes.extend([serialize_shape(private.shape_of(slot.value)) for slot in outputs])
    if is_function and not operation.is_component:
        outcome.devices.extend(map(values.device_of, outputs))


def stream_item(runner: Runner, item: spb.Item, outcome: spb.Outcome) -> None:
    """A client does not look at the reply to an op with no output, so its error would be lost.

    It is kept for the next copy, call or sync. At any other op it would also fail what the client
    had queued behind that, such as a scalar that it caches for good.
    """
    kind, name, tenant = item.WhichOneof("kind"), item.operation.name, runner.tenant
    if kind not in ("operation", "sync"):
        try:
            with tenant.updating() if kind == "put" else nullcontext():
                apply(tenant, item)
        except MemoryError as error:
            if kind != "register":
                raise
            runner.deferred = runner.deferred or encode_error(error)
    elif kind == "sync" or name in SENDS or tenant.library.has_outputs(name):
        is_op = name in tenant.context.engine.catalog.registered and name not in SENDS
        try:
            if kind == "operation" and (is_op or runner.deferred is None):
                with tenant.updating() if name == "_EagerConst" else nullcontext():
                    execute(runner, item.operation, outcome)
                return
        except Error:  # It ends the stream, so this is the last chance for the earlier one.
            if runner.deferred is None:
                raise
        if runner.deferred is not None:
            raise error_class(runner.deferred.code)(runner.deferred.message)
    else:
        try:
            with tenant.updating():
                execute(runner, item.operation, outcome)
        except Error as error:
            late = type(error)(f"an earlier {name} failed: {error}")
            runner.deferred = runner.deferred or encode_error(late)


def _store(tenant: Tenant, op: int, numbers: Sequence[int], slots: Sequence[Slot]) -> None:
    context = tenant.context
    if len(numbers) != len(slots):
        raise InvalidArgumentError(f"it gave {len(slots)} outputs, and {len(numbers)} were named")
    with context.lock:
        tenant.check()
        for number, slot in zip(numbers, slots, strict=True):
            context.slots[handle_of(op, number)] = slot
        context.meter.account.count_handles(len(context.slots))


def _run_op(runner: Runner, operation: spb.Operation, inputs: list[Slot]) -> list[Slot]:
    tenant, name = runner.tenant, operation.name
    name = "Identity" if name == "_EagerConst" else name
    for slot in inputs:
        if isinstance(slot.thing, Away):
            if name == "Identity":
                return inputs
            raise UnimplementedError(
                f"{name} on {tenant.cluster.task} cannot use a resource on {slot.thing.device}"
            )
    key = name, frozenset(operation.attrs), len(inputs)
    kernel = tenant.prepared(key)
    if kernel is None:
        types = [private.dtype_code(slot.value) for slot in inputs]
        kernel = tenant.library.op_kernel(name, operation.attrs, types)
        kernel.label = op_label(name)
        kernel = tenant.keep(key, kernel)
    return runner.run(kernel, tenant.cluster.resolve(operation.device), inputs)


def _copy_key(operation: spb.Operation) -> str:
    return f"{key_prefix(read_attrs(operation.attrs))};0:0"


def _send(runner: Runner, operation: spb.Operation) -> list[Slot]:
    tenant, key = runner.tenant, _copy_key(operation)
    (given,) = operation.inputs
    data = tenant.values.dump(tenant.values.find(given))
    # A context that is full must still be able to fetch.
    charge = tenant.context.meter.account.take(len(data), force=True)
    tenant.rendezvous.send(tenant.step, key, Parcel(data, charge=charge))
    return []


def _receive(runner: Runner, operation: spb.Operation) -> list[Slot]:
    tenant, arrived, done = runner.tenant, [], threading.Event()
    exchange = Exchange(runner, tenant.step)

    def take(tensor: bytes | None) -> None:
        arrived.append(tensor)
        done.set()

    with runner.token.interrupting(done.set):
        exchange.receive(_copy_key(operation), take)
        done.wait()
    if not arrived or arrived[0] is None:
        raise CancelledError("the copy was cancelled")
    return [tenant.values.load(arrived[0], tenant.cluster.resolve(operation.device))]
