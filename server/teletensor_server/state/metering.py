"""Runs an op, and charges its context for the memory that it leaves in use."""

import re
import sys
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from teletensor_server.engine import private, views
from teletensor_server.engine.engine import Engine
from teletensor_server.engine.kernels import Kernel
from teletensor_server.engine.private import EagerTensor
from teletensor_server.state.quotas import SMALL_BYTES, Account, Charge, Contents
from teletensor_server.state.slots import Slot


class Meter:
    """`settle` waits until the frees that came with the running op have taken effect."""

    def __init__(self, engine: Engine, account: Account, settle: Callable[[], None]) -> None:
        self._engine = engine
        self.account = account
        self._settle = settle
        self._lock = threading.Lock()  # Executors share queues and tables.

    def admit(self, size: int) -> Charge | None:
        try:
            return self.account.admit(size)
        except MemoryError:
            self._settle()
        return self.account.admit(size)

    def fill(self, slot: Slot, value: EagerTensor, charge: Charge | None) -> None:
        """Gives `slot` a value that no op made."""
        slot.count, slot.charge = private.count_of(value) or Slot.count, charge
        slot.succeed(value)

    def run(
        self,
        kernel: Kernel,
        device: str,
        inputs: Sequence[Slot],
        outputs: Sequence[Slot],
        canceller: Any,
    ) -> list[EagerTensor]:
        values = [slot.value for slot in inputs]
        role = _role(kernel.op) if kernel.takes_resource else None
        contents = inputs[0].contents if role else None
        if role is None and kernel.takes_resource and not kernel.op.startswith("ResourceGather"):
            for slot in inputs:
                if slot.variable is not None and slot.contents is not None:
                    self._own(slot.contents)
        if kernel.op in views.STORES:
            inputs = [inputs[0], *map(self._compact, inputs[1:])]
            values = [slot.value for slot in inputs]
        elif kernel.gives_variant:
            # Most of a large array, say a training set, is not worth a copy.
            inputs = [self._compact(slot, unless_within=2) for slot in inputs]
            values = [slot.value for slot in inputs]
        reserved = None
        if role == "add":
            reserved = self.account.take(sum(map(self._engine.size_of, values[1:])))
        elif outputs and role is None:
            reserved = self._reserve(kernel, values)
        results = kernel.run(device, values, canceller)
        del reserved

        if contents is not None:
            self._update(role, contents, kernel, device, inputs, results)
        for number, (slot, value) in enumerate(zip(outputs, results, strict=True)):
            slot.count = private.count_of(value) or Slot.count
            if role == "read" and contents is not None:
                slot.charge = contents.charge
            elif role == "remove":  # Refusing it would lose the item.
                slot.charge = self.account.take(self._engine.size_of(value), force=True)
            elif kernel.backing:
                backing, size = kernel.backing[number], self._engine.size_of(value)
                slot.charge = self.charge_for_result(backing, inputs, value, size)
            else:
                slot.charge = self.charge_for(kernel, inputs, value, self._engine.size_of(value))
        return results

    def charge_for(
        self, kernel: Kernel, inputs: Sequence[Slot], value: EagerTensor, size: int
    ) -> Charge | None:
        """For an op's result of `size` bytes. One in an input's buffer shares that charge."""
        if kernel.is_view and kernel.source is not None:
            source = inputs[kernel.source]
            if source.charge is not None and (
                kernel.op in views.ALIASES or _shares_buffer(value, source)
            ):
                return source.charge
        elif kernel.source is not None:
            for slot in inputs:
                if slot.charge is not None and _is_slice_handed_back(value, size, slot):
                    return slot.charge
        return self.admit(size) if size > SMALL_BYTES else None

    def charge_for_result(
        self, backing: views.Backing, arguments: Sequence[Slot], value: EagerTensor, size: int
    ) -> Charge | None:
        """The same for a function's result."""
        for position in () if backing.loose else backing.arguments:
            if (slot := arguments[position]).charge is not None and (
                private.overlaps(value, slot.value)
                if backing.sliced
                else _is_slice_handed_back(value, size, slot)
            ):
                return slot.charge
        return self.admit(size) if size > SMALL_BYTES else None

    def _compact(self, slot: Slot, unless_within: int = 1) -> Slot:
        """For what is to be stored. A slice is copied, so that its source can go.

        It is left as it is if its source is at most `unless_within` times as large.
        """
        if slot.charge is None:
            return slot
        if slot.charge.size <= unless_within * (size := self._engine.size_of(slot.value)):
            return slot
        charge = self.admit(size)
        self.fill(compact := Slot(), views.copy(self._engine, slot.value), charge)
        return compact

    def _reserve(self, kernel: Kernel, values: list[EagerTensor]) -> Charge | None:
        size, account = kernel.guess_bytes(values), self.account
        if size < account.quick:
            return None
        if size > account.room / 4:  # A guess must not refuse this op, or crowd out another's.
            size = kernel.known_bytes(values) if size > SMALL_BYTES else 0
        return self.admit(size)

    def _own(self, variable: Contents) -> None:
        """TensorFlow copies a variable's memory before an update, if a tensor still shares it."""
        if variable.charge is None:
            if variable.declared > SMALL_BYTES:
                variable.hold(self.admit(variable.declared))
        elif sys.getrefcount(variable.charge) > 2:  # This call's argument is one of them.
            variable.hold(self.admit(variable.charge.size))

    def _update(
        self,
        role: str | None,
        contents: Contents,
        kernel: Kernel,
        device: str,
        inputs: Sequence[Slot],
        results: list[EagerTensor],
    ) -> None:
        if role == "assign":
            contents.hold(inputs[1].charge)
        elif role == "destroy":
            contents.charge = None
        elif role in ("add", "remove"):
            moved = results if role == "remove" else [slot.value for slot in inputs[1:]]
            change = sum(map(self._engine.size_of, moved)) * (-1 if role == "remove" else 1)
            entries = 0
            if change and kernel.op.startswith("LookupTable"):  # An entry may replace another.
                entries = self._engine.table_size(device, inputs[0].value)
            with self._lock:
                size = change + (contents.charge.size if contents.charge else 0)
                if entries:
                    size = min(size, entries * change // inputs[1].count)
                contents.charge = None
                contents.charge = self.account.take(size, force=True)


def _shares_buffer(value: EagerTensor, source: Slot) -> bool:
    """An empty slice may keep its source too, and nothing shows whether it does."""
    return not private.count_of(value) or private.overlaps(value, source.value)


def _is_slice_handed_back(value: EagerTensor, size: int, given: Slot) -> bool:
    """Whether `given` is a part of a larger buffer, and `value` is that same memory."""
    return (
        given.charge is not None
        and given.charge.size > size
        and given.count == (private.count_of(value) or Slot.count)
        and _shares_buffer(value, given)
    )


# What an op does to the resource that is its first input.
_ROLES = {
    "assign": "AssignVariableOp",
    "read": "ReadVariableOp",
    "destroy": "DestroyResourceOp|StackCloseV2",
    "add": "QueueEnqueue.*|StackPushV2|LookupTable(Insert|Import)V2",
    "remove": "QueueDequeue.*|StackPopV2",
    "inspect": "VariableShape|VarIsInitializedOp|Identity",
}


@cache
def _role(op: str) -> str | None:
    return next((role for role, ops in _ROLES.items() if re.fullmatch(ops, op)), None)
