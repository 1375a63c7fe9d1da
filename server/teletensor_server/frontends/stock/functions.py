"""Running a stock client's functions: whole, as a component of one, or split among tasks."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from teletensor._wire.errors import CancelledError, InvalidArgumentError, decode_error
from teletensor_server.engine import private
from teletensor_server.engine.engine import explain
from teletensor_server.engine.stock.library import FunctionKernel
from teletensor_server.engine.stock.splitting import (
    Control,
    Part,
    Plan,
    Splitter,
    identity_part,
    task_of,
)
from teletensor_server.frontends.stock import stock_pb2 as spb
from teletensor_server.frontends.stock.rendezvous import Delivery
from teletensor_server.frontends.stock.runner import Runner
from teletensor_server.frontends.stock.values import RemoteValue
from teletensor_server.state.journal import op_label
from teletensor_server.state.memory.slots import Slot


class Exchange:
    """Carries one step's sends and receives. Any failure cancels the runner."""

    def __init__(self, runner: Runner, step: int) -> None:
        self._stock, self._calls, self._step = runner.stock, runner.calls, step
        self._runner = runner

    def send(self, key: str, tensor: bytes | None) -> None:
        """Leaves a tensor for its receiver to ask for. None is for a branch that was not taken."""
        try:
            charge = self._stock.context.meter.admit(len(tensor or b""))
            self._stock.rendezvous.send(self._step, key, Delivery(tensor, charge=charge))
        except Exception as error:
            self.fail(error)

    def receive(self, key: str, then: Callable[[bytes | None], None]) -> None:
        """Asks the sender's task for a tensor, and calls `then` with it. It does not wait."""
        stock, source = self._stock, key.partition(";")[0]

        def take_delivery(delivery: Delivery) -> None:
            if delivery.error is None:
                then(delivery.tensor)
            else:
                self.fail(decode_error(delivery.error))

        def take_reply(call: Any) -> None:
            self._calls.discard(call)
            try:
                reply = peer.result(call)
                stock.context.activity.bytes["peer_in"] += len(tensor := reply.tensor)
                then(None if reply.dead else tensor)
            except Exception as error:
                self.fail(error)

        try:
            if stock.cluster.is_own(source):
                stock.rendezvous.receive(self._step, key, take_delivery)
            else:
                peer = stock.peer(task_of(source))
                self._calls.add(call := peer.receive(self._step, key))
                call.add_done_callback(take_reply)
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        self._runner.fail(error)


def call_function(runner: Runner, operation: spb.Operation, inputs: list[Slot]) -> list[Slot]:
    """Runs a function, and splits it among tasks if its devices or inputs call for that."""
    stock, name = runner.stock, operation.name
    device = stock.cluster.resolve(operation.device)
    homes = None
    if any(isinstance(slot.payload, RemoteValue) for slot in inputs):
        inputs = _bring_here(runner, inputs)
        if any(isinstance(slot.payload, RemoteValue) for slot in inputs):
            homes = tuple(map(stock.values.home_of, inputs))
    key = name, operation.is_component, device, homes
    prepared = stock.prepared(key) or stock.keep(key, _prepare(runner, key, inputs))
    if isinstance(prepared, Plan):
        return _run_plan(runner, prepared, inputs)
    if len(inputs) != prepared.inputs:
        raise InvalidArgumentError(f"{name} takes {prepared.inputs} inputs, not {len(inputs)}")
    if prepared.channels is None:
        return runner.run(prepared, device, inputs)
    with prepared.channels.running(Exchange(runner, operation.step)) as extra:
        return runner.run(prepared, device, [*inputs, *map(_slot_of, extra)])


def _slot_of(value: Any) -> Slot:
    (slot := Slot()).value = value
    return slot


def _prepare(runner: Runner, key: Any, inputs: Sequence[Slot]) -> FunctionKernel | Plan:
    """Makes a kernel for a function that stays on this task, or a plan for one that does not."""
    stock, (name, is_component, device, homes) = runner.stock, key
    functions, public = stock.library.reachable(name), stock.cluster.public_name(device)
    splitter = Splitter(stock.context.engine, functions, stock.cluster.choose)
    if homes or splitter.leaves(public):
        return splitter.plan(name, tuple(map(stock.values.home_of, inputs)), public)
    # Whoever split a function has optimised it already.
    kernel = stock.library.function_kernel(name, functions, name, optimise=not is_component)
    kernel.label = op_label(name)
    return kernel


def _bring_here(runner: Runner, inputs: list[Slot]) -> list[Slot]:
    """Fetches the inputs that the client left on other tasks. Resources have to stay there."""
    calls = {
        slot: _start(runner, identity_part(slot.payload.device, slot.payload.dtype), [slot])
        for slot in inputs
        if isinstance(slot.payload, RemoteValue) and runner.stock.values.home_of(slot) is None
    }
    found = {slot: finish()[0] for slot, finish in calls.items()}
    return [found.get(slot, slot) for slot in inputs]


def _start(runner: Runner, part: Part, inputs: list[Slot]) -> Callable[[], list[Slot]]:
    """Asks another task to run `part`, and returns a function that waits for the results."""
    stock, values = runner.stock, runner.stock.values
    peer, counts = stock.peer(task_of(part.device)), stock.context.activity.bytes

    def wait(call: Any) -> Any:
        with runner.token.interrupting(call.cancel):
            return peer.result(call)

    if part.name not in peer.functions:
        definition, library = part.serialized()
        function = spb.Item.Function(definition=definition, library=library, is_component=True)
        wait(peer.start(spb.Enqueue(context=stock.number, items=[spb.Item(register=function)])))
        peer.functions.add(part.name)
    request = spb.RunComponent(context=stock.number, outputs=range(len(part.outputs)))
    operation = request.operation
    operation.id, operation.name, operation.device = -1, part.name, part.device
    operation.is_function, operation.is_component, operation.step = True, True, stock.own_step
    for slot in inputs:
        if isinstance(slot.payload, RemoteValue):
            operation.inputs.append(slot.payload.input)
        else:
            operation.inputs.append(spb.Input(tensor=values.dump(slot)))
    counts["peer_out"] += request.ByteSize()
    runner.calls.add(call := peer.start(request))

    def ended(call: Any) -> None:  # A part that is blocked here must not hide this one's error.
        runner.calls.discard(call)
        try:
            peer.result(call)
        except Exception as error:
            runner.fail(error)

    call.add_done_callback(ended)

    def finish() -> list[Slot]:
        outcome = wait(call)
        counts["peer_in"] += outcome.ByteSize()
        return [values.load(each, stock.context.engine.host) for each in outcome.tensors]

    return finish


def _run_plan(runner: Runner, plan: Plan, inputs: Sequence[Slot]) -> list[Slot]:
    """Runs a split function stage by stage. The parts of a stage on other tasks start first."""
    if runner.token.cancelled:
        raise CancelledError("the function was cancelled")
    cluster, known = runner.stock.cluster, dict(zip(plan.arguments, inputs, strict=True))
    for stage in plan.stages:
        here: list[tuple[Part | Control, Callable[[], list[Slot]]]] = []
        elsewhere = []
        for step in stage:
            given = [known[edge] for edge in step.inputs]
            if isinstance(step, Control):
                here.append((step, partial(_drive, runner, step, given)))
            elif cluster.is_own(step.device):
                here.insert(0, (step, partial(_run_here, runner, step, given)))
            else:
                elsewhere.append((step, _start(runner, step, given)))
        for step, finish in (*here, *elsewhere):
            known.update(zip(step.outputs, finish(), strict=True))
    return [known[edge] for edge in plan.results]


def _run_here(runner: Runner, part: Part, inputs: list[Slot]) -> list[Slot]:
    stock = runner.stock
    if part.prepared is None:
        kernel = stock.library.function_kernel("function", part.functions, part.name, optimise=True)
        kernel.label, part.prepared = op_label("part of a function"), kernel
    return runner.run(part.prepared, stock.cluster.resolve(part.device), inputs)


def _is_true(slot: Slot) -> bool:
    """Reads a tensor as a condition, as TensorFlow's If and While do."""
    value = private.view(slot.value)
    return bool(np.size(value) if np.ndim(value) else value)


def _drive(runner: Runner, control: Control, inputs: list[Slot]) -> list[Slot]:
    """Runs a loop, a branch or a call whose functions span tasks."""
    plans = control.plans
    if control.kind == "while":
        condition, body = plans
        while _is_true(_run_plan(runner, condition, inputs)[0]):
            inputs = _run_plan(runner, body, inputs)
        return inputs
    if control.kind == "call":
        return _run_plan(runner, plans[0], inputs)
    index = _is_true(inputs[0]) if control.kind == "if" else int(private.view(inputs[0].value))
    return _run_plan(runner, plans[index if 0 <= index < len(plans) else -1], inputs[1:])


def run_component(runner: Runner, operation: spb.Operation, inputs: Callable[[], Any]) -> Any:
    """Runs this task's part of a function that someone else has split.

    If it fails, so do the other tasks that wait for its tensors. `inputs` is a function, so that a
    failure to find them does the same.
    """
    stock = runner.stock
    if operation.name.startswith(("teletensor_part_", "teletensor_fetch_")):
        return call_function(runner, operation, inputs())  # It sends nothing.
    stock.rendezvous.begin(operation.step, stock)
    try:
        return call_function(runner, operation, inputs())
    except Exception as error:
        stock.rendezvous.abort(operation.step, explain(runner.cause or error))
        raise
