"""Slots, which hold the values that a client's handles stand for."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from teletensor._wire import dtypes, worker_pb2 as pb
from teletensor._wire.bell import Bell
from teletensor._wire.dtypes import DType
from teletensor_server.engine import private
from teletensor_server.engine.engine import describe
from teletensor_server.engine.host.kernel import Array
from teletensor_server.engine.private import EagerTensor
from teletensor_server.state.cancelling import CancelToken
from teletensor_server.state.memory.buffers import TRACKED_BYTES, Buffer
from teletensor_server.state.memory.quotas import Charge, Contents

_watchers_lock = threading.Lock()


class Source(Protocol):
    """Fills a slot when it is first needed."""

    @property
    def has_arrived(self) -> bool:
        """Whether `fill` would not wait."""

    def fill(self, slot: "Slot", token: CancelToken) -> None:
        """Fetches the value, and returns when the slot is done or `token` is cancelled."""

    def redirect(self, ticket: pb.Ticket) -> None:
        """Offers another ticket, after the first was reported to be out of reach."""

    def abandon(self, error: pb.Error) -> None:
        """Has `fill` give this error, unless the value has come."""


class Stored(Protocol):
    """Where a value is while it is out of its device's memory. See `durable/spilling.py`."""

    size: int  # Of its elements.
    memory: int  # The one that it is to come back to.

    @property
    def disk_bytes(self) -> int:
        """Its `size`, or 0 if it has only gone from a GPU to the host."""

    @property
    def saved(self) -> Any: ...

    def describe(self) -> tuple[DType, tuple[int, ...]]: ...

    def read(self) -> "Slot":
        """Returns a slot from which to read it where it is."""

    def attach(self, slot: "Slot") -> None:
        """Makes it the value of this slot too."""

    def bring_back(self, slot: "Slot") -> None:
        """Gives `slot` its value again, or the error of losing it. Raises if there is no room."""


class Slot:
    """Holds one value. It is pending at first, and then has the value or an error for good.

    An instruction holds its inputs' slots, so a free that follows it cannot take them away. One is
    made for every op, so there is no `__init__`.

    The value is TensorFlow's `tensor`, or NumPy's `array`, or both in the same memory. Each is made
    from the other when it is needed.

    A worker with a state folder may *spill* the value. The slot is then done but not `ok`, until an
    executor brings the value back. Any other thread reads a slot through `readable`.
    """

    ok = False  # It has its value.
    tensor: EagerTensor = None
    array: Array = None
    buffer: Buffer | None = None  # Set if `array` is in memory that the planner may write over.
    # What may yet read it: its handle, each queued op, and any fetch, export or unfinished write.
    # No call comes between the read and the write of a `+=`, so threads need no lock for it.
    holds = 1
    error: pb.Error | None = None
    watchers: list[Callable[["Slot"], None]] | None = None
    source: Source | None = None
    variable: "VariableOrder | None" = None
    contents: Contents | None = None  # For a resource.
    charge: Charge | None = None
    bundle: Sequence["Slot"] = ()  # What a native op's answer came with.
    constant: bytes | None = None  # Its elements, if the program wrote it in an op.
    payload: object = None  # What the value stands for, such as an open file or a model's function.
    # For undoing a write that fails; see `writes.py`.
    write: Any = None  # The write that makes it, until that has been concluded.
    fallback: "Slot | None" = None
    restorable = False  # A write made it, so it takes its fallback when the client says so.
    # Its elements. Where there are none, this stays large: such an input bounds no result.
    count = 1 << 40
    # For a worker with a state folder; see `durable/`.
    stored: Stored | None = None
    saved: Any = None  # The copy of its value on disk.
    recipe: Any = None  # How to make its payload again.
    used_at = 0

    @property
    def done(self) -> bool:
        return self.ok or self.error is not None or self.stored is not None

    @property
    def value(self) -> EagerTensor:
        """The value as a tensor. That is a copy if the array is not contiguous and aligned."""
        if self.tensor is not None:
            return self.tensor
        array = self.lend()
        tensor = private.make_tensor(array, private.HOST)
        # A tensor that was kept would be a loan that never ends, or a copy that nothing counts.
        if self.buffer is None and array.nbytes <= TRACKED_BYTES and array.flags.c_contiguous:
            self.tensor, self.array = tensor, private.view(tensor)
        return tensor

    @value.setter
    def value(self, tensor: EagerTensor) -> None:
        self.tensor, self.ok = tensor, True

    def as_array(self) -> Array:
        """Returns the value, which must be of numbers, for a host kernel that keeps none of it."""
        if self.array is not None:
            return self.array
        array = private.view(self.tensor)
        if "CPU" in self.tensor.backing_device:  # Otherwise it is a copy.
            self.array = array
        return array

    def lend(self) -> Array:
        """Returns its `array` for a slow reader. Nothing is overwritten while the result lives."""
        if self.array is None:
            raise LookupError("the tensor has no value")
        return np.asarray(self.array) if self.buffer is None else self.buffer.lend(self.array)

    def describe(self) -> tuple[DType, tuple[int, ...]]:
        """Returns the value's dtype and shape."""
        array, tensor, stored = self.array, self.tensor, self.stored  # No spill can come between.
        if array is not None:
            return dtypes.as_dtype(array.dtype), array.shape
        return describe(tensor) if stored is None else stored.describe()

    def readable(self) -> "Slot":
        """Returns a slot with the same value, which is never spilled or written over."""
        array, tensor, stored, charge = self.array, self.tensor, self.stored, self.charge
        buffer = self.buffer
        if stored is not None:
            return stored.read()
        if charge is None:
            return self
        held = Slot()
        held.array = array if buffer is None else buffer.lend(array)
        held.tensor, held.charge, held.count, held.ok = tensor, charge, self.count, True
        return held

    def succeed(self, value: EagerTensor) -> None:
        """Gives the slot its value, and tells its watchers. None is for one that nobody reads."""
        self.tensor, self.ok = value, True
        self.notify()

    def share(self, source: "Slot", array: Array) -> None:
        """Succeeds with an array that is in the memory of `source`."""
        self.array, self.charge, self.count = array, source.charge, array.size or Slot.count
        if (buffer := source.buffer) is not None:
            self.buffer = buffer
            buffer.join(self)
        self.ok = True
        if self.watchers:
            self.notify()

    def take_value(self, source: "Slot") -> None:
        """Succeeds with the very value that `source` has."""
        self.count, self.charge, self.tensor = source.count, source.charge, source.tensor
        self.saved = source.saved
        if source.stored is not None:
            source.stored.attach(self)
            self.notify()
        elif source.error is not None:  # Its file has turned out to be damaged.
            self.fail(source.error)
        elif source.array is None:
            self.succeed(source.tensor)
        else:
            self.share(source, source.array)

    def fail(self, error: pb.Error) -> None:
        """Gives the slot an error, and tells its watchers."""
        self.charge = None
        self.error = error
        self.notify()

    def when_done(self, watcher: Callable[["Slot"], None]) -> None:
        """Calls `watcher` once, on this thread or the one that finishes the slot."""
        if self.done:
            watcher(self)
            return
        with _watchers_lock:
            if self.watchers is None:
                self.watchers = []
            self.watchers.append(watcher)
        if self.done:  # It finished meanwhile, perhaps before the list was there to be seen.
            self.notify()

    def notify(self) -> None:
        """Calls each watcher once, even if several threads do this at the same time."""
        while self.watchers:
            try:
                watcher = self.watchers.pop(0)
            except IndexError:
                return
            watcher(self)

    def wait(self, token: CancelToken) -> None:
        """Waits until the slot is done or `token` is cancelled. An import is pulled meanwhile."""
        source = self.source
        if source is not None and not self.done:
            source.fill(self, token)
        elif not self.done:
            bell = Bell()
            self.when_done(lambda _: bell.ring())
            token.wait_on(bell)


class Numbers(Slot):
    """The integers that came in an op's instruction, as its last input."""

    ok = True
    count = 1


class VariableOrder:
    """Keeps a variable's ops in the order they were queued, whichever executors run them."""

    def __init__(self, anonymous: bool) -> None:
        self.anonymous = anonymous
        # Per executor, the end of its last op here. A cancelled op ends before its predecessors,
        # so the very last op alone would not do.
        self.last: dict[int, Slot] = {}

    def append(self, executor: int, finished: Slot) -> list[Slot]:
        """Adds an op, and returns what it has to wait for."""
        self.last = {key: slot for key, slot in self.last.items() if not slot.done}
        earlier = [slot for key, slot in self.last.items() if key != executor]
        self.last[executor] = finished
        return earlier
