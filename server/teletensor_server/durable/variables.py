"""What a worker with a state folder knows of each variable, and how it reads and sets one."""

import weakref
from collections.abc import Callable, Iterable
from weakref import WeakValueDictionary

import numpy as np

from teletensor._wire import dtypes, worker_pb2 as pb
from teletensor_server.durable.saving import Saved
from teletensor_server.engine import private
from teletensor_server.engine.engine import Engine
from teletensor_server.engine.private import EagerTensor
from teletensor_server.state.memory.quotas import Contents
from teletensor_server.state.memory.slots import Slot


class Variable:
    """The record of one variable. Its `Contents` keeps it, as `kept`.

    `id` is the same in every replay. `signature` makes the variable again on `device`.
    """

    def __init__(
        self, engine: Engine, contents: Contents, id: str, signature: pb.Signature, device: str
    ) -> None:
        self._engine, self._contents = engine, weakref.ref(contents)
        self.id, self.signature, self.device = id, signature, device
        self._dtype = next(each.types[0] for each in signature.attrs if each.name == "dtype")
        self.handle: EagerTensor = None  # Until its op has run.
        self.version = 0  # It changes before and after each update.
        self.saved: Saved | None = None  # Of this version.
        self.away: Slot | None = None  # Its value, while that is not in TensorFlow's variable.
        self.lost: pb.Error | None = None  # Why it has no value that can be trusted.
        self.may_spill = True
        self.is_loose = False  # Its handle has gone where we cannot follow it.
        self.used_at = 0
        contents.kept = self

    @property
    def contents(self) -> Contents:
        """Its charge and its sharing. A variable that is being freed has a blank in their place."""
        return self._contents() or Contents()

    @property
    def is_shared(self) -> bool:
        return self.contents.shared_account is not None

    def note_update(self) -> None:
        self.version += 1
        self.saved = None

    def remember(self, version: int, saved: Saved) -> None:
        """Notes the copy of its value that was taken at `version`."""
        if version == self.version:
            self.saved = saved

    def read(self) -> Slot | None:
        """Returns its present value, which no update will change, or None if it has none."""
        if self.away is not None or self.handle is None:
            return self.away
        attrs, execute = ("dtype", self._dtype), self._engine.runtime.execute
        try:
            (value,) = execute(self.handle.device, "ReadVariableOp", [self.handle], attrs, 1)
        except Exception as error:
            if private.status_of(error) is None or not self._is_uninitialized():
                raise
            return None
        slot = Slot()
        slot.value, slot.charge = value, self.contents.charge
        return slot

    def _is_uninitialized(self) -> bool:
        execute = self._engine.runtime.execute
        (has_value,) = execute(self.handle.device, "VarIsInitializedOp", [self.handle], (), 1)
        return not private.view(has_value)

    def _assign(self, value: EagerTensor) -> None:
        inputs, attrs = [self.handle, value], ("dtype", self._dtype)
        self._engine.runtime.execute(self.handle.device, "AssignVariableOp", inputs, attrs, 0)

    def set(self, value: Slot) -> None:
        """Gives it the value of a slot that is done. One that is spilled stays so for now."""
        self.version += 1
        if value.error is not None:
            self.lose(value.error)
            return
        if value.ok:
            self._assign(value.value)
            self.contents.hold(value.charge)
            self.away = None
        else:
            self.send_away(value)
        self.saved, self.lost = value.saved, None

    def send_away(self, value: Slot) -> None:
        """Empties TensorFlow's variable, whose value is from now on in a spilled slot."""
        dtype = dtypes.from_code(self._dtype)
        if dtype is not dtypes.variant:  # Nothing counts what that holds.
            self._assign(self._engine.adopt(np.empty(0, dtype.dtype), dtype, self.handle.device))
        self.away, self.contents.charge = value, None
        self._engine.release_arrays()

    def lose(self, error: pb.Error) -> None:
        """Makes every use fail with `error`, until it is given a whole new value."""
        self.note_update()
        self.lost, self.away = error, None


class Variables:
    """Finds a worker's variables by their ids."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._by_id: WeakValueDictionary[str, Variable] = WeakValueDictionary()

    def add(self, contents: Contents, id: str, signature: pb.Signature, device: str) -> Variable:
        variable = self._by_id[id] = Variable(self._engine, contents, id, signature, device)
        return variable

    def find(self, id: str) -> Variable | None:
        return self._by_id.get(id)

    def where(self, is_chosen: Callable[[Variable], bool]) -> list[Variable]:
        found = (reference() for reference in self._by_id.valuerefs())
        return [each for each in found if each is not None and is_chosen(each)]


def variables_in(slots: Iterable[Slot]) -> list[Variable]:
    """Returns the variables to which these slots are handles."""
    return [
        x.contents.kept for x in slots if x.contents is not None and x.contents.kept is not None
    ]


def signature_for(dtype: int) -> pb.Signature:
    """Makes the signature for an unnamed variable of any shape."""
    attrs = [
        pb.Attr(name="dtype", types=[dtype]),
        pb.Attr(name="shape", shapes=[pb.Shape(unknown_rank=True)]),
    ]
    return pb.Signature(op="VarHandleOp", attrs=attrs, outputs=1)
