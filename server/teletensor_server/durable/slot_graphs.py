"""Turns slots, with all that they refer to, into a `Slots` message and back."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple, NoReturn

from teletensor._wire import dtypes, worker_pb2 as pb
from teletensor._wire.errors import decode_error
from teletensor_server.durable import state_pb2 as sp
from teletensor_server.durable.saving import NOT_RESTORED, Saver, has_value, is_resource
from teletensor_server.durable.stored import Loader
from teletensor_server.durable.variables import Variable, Variables
from teletensor_server.engine.kernels import prepare
from teletensor_server.engine.resources import Resources
from teletensor_server.requests.request import Gone
from teletensor_server.state.memory.quotas import Contents
from teletensor_server.state.memory.slots import Slot, VariableOrder

_NO_PAYLOAD = (
    "it restarted, and cannot restore a loaded model's functions, a function that has a table or a "
    "seeded random op, or a file that was crossing the network or being saved in parts. Load or "
    "save it again"
)


class Recipe(NamedTuple):
    """A request that gives the same payload again, as long as it gives the same answer."""

    op: str
    device: str
    inputs: Sequence[Slot]
    answer: bytes


class Encoder:
    """Numbers slots, and adds them to `into`. It stores the variables that `has_value_here` picks.

    Nothing may change the slots or the variables until `finish` has returned.
    """

    def __init__(
        self, saver: Saver, into: sp.Slots, has_value_here: Callable[[Variable], bool]
    ) -> None:
        self._saver, self._into, self._has_value_here = saver, into, has_value_here
        self._numbers: dict[Slot, int] = {}
        self._messages: dict[Slot, sp.Slot] = {}
        self._orders: dict[VariableOrder, int] = {}
        self._variables: dict[Variable, None] = {}
        self.pending: set[Slot] = set()

    def number(self, slot: Slot | None) -> int:
        """Adds a slot, unless it is there already, and returns its number."""
        if slot is None:
            return 0
        if (number := self._numbers.get(slot)) is None:
            number = self._numbers[slot] = len(self._numbers) + 1
            if slot.contents is None and not (slot.done or slot.restorable):  # As most results are.
                self.pending.add(slot)
            else:
                self._add(
                    slot, self._messages.setdefault(slot, self._into.slots.add(number=number))
                )
        return number

    def numbers(self, slots: Iterable[Slot]) -> list[int]:
        return [*map(self.number, slots)]

    def with_order(self, slot: Slot) -> int:
        """Does `number` for a slot that ops may take, and adds the order of its variable's ops."""
        if slot.variable is None:
            return self._numbers.get(slot) or self.number(slot)
        number, order = self.number(slot), slot.variable
        if (
            slot not in self._messages
        ):  # A variable from a bundle has no contents until its op runs.
            self._messages[slot] = self._into.slots.add(number=number)
        if not self._messages[slot].order:
            if order not in self._orders:
                last = {key: self.number(end) for key, end in order.last.items() if not end.done}
                self._into.orders.add(anonymous=order.anonymous, last=last)
                self._orders[order] = len(self._into.orders)
            self._messages[slot].order = self._orders[order]
        return number

    def _add(self, slot: Slot, into: sp.Slot) -> None:
        variable: Variable | None = None if slot.contents is None else slot.contents.kept
        if variable is not None:
            into.variable = variable.id
            self.add_variable(variable)
        if slot.error is not None:
            into.error.CopyFrom(slot.error)
        elif not slot.done:
            self.pending.add(slot)
        elif variable is not None:
            into.done = True
            if variable.handle is None:
                variable.handle = slot.tensor
        elif is_resource(slot):
            into.value.dtype, into.value.lost = dtypes.resource._code, NOT_RESTORED
        elif has_value(slot):
            self._saver.add(slot, into.value)
        else:
            into.done = True
        if slot.constant is not None:
            into.constant = slot.constant
        if slot.restorable or slot.fallback is not None:
            into.restorable, into.fallback = slot.restorable, self.number(slot.fallback)
        if slot.bundle:
            into.bundle.extend(self.numbers(slot.bundle))
        if slot.recipe is not None:
            op, device, inputs, answer = slot.recipe
            recipe = sp.Recipe(op=op, device=device, inputs=self.numbers(inputs), answer=answer)
            into.recipe.CopyFrom(recipe)
        elif slot.payload is not None:
            into.lost_payload = _NO_PAYLOAD

    def add_variable(self, variable: Variable) -> None:
        self._variables[variable] = None

    def finish(self) -> None:
        """Adds the variables, and fixes their values."""
        self._into.count = len(self._numbers)
        for variable in self._variables:
            into = self._into.variables.add(
                id=variable.id,
                signature=variable.signature,
                device=variable.device,
                declared=variable.contents.declared,
                made=variable.handle is not None,
            )
            if not self._has_value_here(variable):
                continue
            if variable.lost is not None:
                into.lost.CopyFrom(variable.lost)
            elif variable.saved is not None:
                self._saver.refer(variable.saved, into.value)
            elif (value := variable.read()) is None:
                into.uninitialized = True
            else:
                self._saver.add(value, into.value, partial(variable.remember, variable.version))


class Decoder:
    """Makes the slots of a message, and makes or sets its variables.

    The slots have no holds yet. `remake` gives the payload of a recipe.
    """

    def __init__(
        self,
        message: sp.Slots,
        loader: Loader,
        variables: Variables,
        resources: Resources,
        remake: Callable[[Recipe], object] | None = None,
    ) -> None:
        self._loader, self._variables, self._resources = loader, variables, resources
        self._remake = remake
        self.contents = {each.id: self._restore_variable(each) for each in message.variables}
        self._slots = [Slot() for _ in range(message.count)]
        for slot in self._slots:
            slot.holds = 0
        self._orders = [self._restore_order(each) for each in message.orders]
        for each in message.slots:
            self._restore_slot(self[each.number], each)

    def __getitem__(self, number: int) -> Slot:
        return self._slots[number - 1]

    def optional(self, number: int) -> Slot | None:
        return self[number] if number else None

    def held(self, number: int) -> Slot:
        """Returns a slot with one more hold."""
        (slot := self[number]).holds += 1
        return slot

    def _restore_order(self, message: sp.Order) -> VariableOrder:
        order = VariableOrder(message.anonymous)
        order.last = {executor: self[end] for executor, end in message.last.items()}
        return order

    def _restore_slot(self, slot: Slot, message: sp.Slot) -> None:
        if message.variable:
            slot.contents = self.contents[message.variable]
        if message.order:
            slot.variable = self._orders[message.order - 1]
        if message.HasField("constant"):
            slot.constant = message.constant
        slot.restorable, slot.bundle = message.restorable, [*map(self.held, message.bundle)]
        slot.fallback = self.held(message.fallback) if message.fallback else None
        if message.HasField("recipe") and self._remake is not None:
            recipe = message.recipe
            inputs = [*map(self.held, recipe.inputs)]
            slot.recipe = Recipe(recipe.op, recipe.device, inputs, recipe.answer)
            slot.payload = Gone(partial(self._remake, slot.recipe))
        elif message.lost_payload:
            slot.payload = Gone(
                partial(_raise, self._loader.loss(message.lost_payload, "an object"))
            )
        match message.WhichOneof("state"):
            case "value":
                self._loader.restore(slot, message.value)
            case "error":
                slot.fail(copy_of(message.error))
            case "done":
                slot.succeed(slot.contents and slot.contents.kept.handle)

    def _restore_variable(self, message: sp.Variable) -> Contents:
        state, loader = message.WhichOneof("state"), self._loader
        if (variable := self._variables.find(message.id)) is None:
            signature = pb.Signature.FromString(message.signature.SerializeToString())
            contents = Contents(message.declared)
            # A shared one outlives the contexts that knew a device which has gone.
            engine = loader.engine
            device = message.device if message.device in engine.devices else engine.devices[0]
            variable = self._variables.add(contents, message.id, signature, device)
            if state is None:
                variable.lose(loader.loss("what its user shared was not restored", "a variable"))
        if message.made and variable.handle is None:
            kernel = prepare(loader.engine, self._resources, variable.signature)
            (variable.handle,) = kernel.run(variable.device, [], None)
        if state == "lost":
            variable.lose(copy_of(message.lost))
        elif state == "value":
            loader.restore(value := Slot(), message.value)
            variable.set(value)
        return variable.contents


def copy_of(error: pb.Error) -> pb.Error:
    """Copies an error, since the original would keep its whole record in memory."""
    return pb.Error.FromString(error.SerializeToString())


def _raise(error: pb.Error) -> NoReturn:
    raise decode_error(error)
