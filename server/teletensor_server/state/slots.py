"""The worker's side of a handle."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from teletensor._wire import worker_pb2 as pb
from teletensor_server.engine.calls import seconds_looping
from teletensor_server.engine.private import Cancellation, EagerTensor
from teletensor_server.state.quotas import Charge, Contents

_watchers_lock = threading.Lock()


class Source(Protocol):
    """Fills a slot when it is first needed."""

    def fill(self, slot: "Slot", token: "CancelToken") -> None:
        """Returns when the slot is done, or `token` is cancelled."""

    def redirect(self, ticket: pb.Ticket) -> None: ...


class Slot:
    """Pending at first, then a value or an error for good.

    An instruction holds its inputs' slots, so a free that follows it cannot take them away.
    One is made for every op, so there is no `__init__` and `value` is unset until there is one.
    """

    value: EagerTensor
    error: pb.Error | None = None
    watchers: list[Callable[["Slot"], None]] | None = None
    source: Source | None = None
    variable: "VariableOrder | None" = None
    contents: Contents | None = None  # For a resource.
    charge: Charge | None = None
    bundle: Sequence["Slot"] = ()  # What a native op's answer came with.
    constant: bytes | None = None  # Its elements, if the program wrote it in an op.
    thing: object = None  # What the value stands for, such as an open file or a model's function.
    # For undoing a write that fails; see `writes.py`.
    write: Any = None  # The write that makes it, until that has been concluded.
    fallback: "Slot | None" = None
    restorable = False  # A write made it, so it takes its fallback when the client says so.
    # Its elements. Where there are none, this stays large: such an input bounds no result.
    count = 1 << 40

    @property
    def done(self) -> bool:
        return self.error is not None or hasattr(self, "value")

    def succeed(self, value: EagerTensor) -> None:
        self.value = value
        self.notify()

    def fail(self, error: pb.Error) -> None:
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
        while self.watchers:
            try:
                watcher = self.watchers.pop(0)
            except IndexError:
                return
            watcher(self)

    def wait(self, token: "CancelToken") -> None:
        """Returns when the slot is done, or `token` is cancelled."""
        source = self.source
        if source is not None and not self.done:
            source.fill(self, token)
        elif not self.done:
            token.wait_for(self)


class VariableOrder:
    """Keeps a variable's ops in the order they were queued, whichever executors run them."""

    def __init__(self, anonymous: bool) -> None:
        self.anonymous = anonymous
        # Per executor, the end of its last op here. A cancelled op ends before its predecessors,
        # so the very last op alone would not do.
        self._last: dict[int, Slot] = {}

    def append(self, executor: int, finished: Slot) -> list[Slot]:
        """Adds an op, and returns what it has to wait for."""
        self._last = {key: slot for key, slot in self._last.items() if not slot.done}
        earlier = [slot for key, slot in self._last.items() if key != executor]
        self._last[executor] = finished
        return earlier


class CancelToken:
    """Interrupts the waits of the work that it was given to."""

    def __init__(self) -> None:
        self.cancelled = False
        self._kernels = Cancellation()
        self._interrupts: set[Callable[[], object]] = set()

    @property
    def kernels(self) -> Cancellation:
        """For one kernel at a time. A function that fails cancels what it was given."""
        if self._kernels.is_cancelled:
            self._kernels = Cancellation()
            if self.cancelled:
                self._kernels.start_cancel()
        return self._kernels

    @property
    def seconds_looping(self) -> float:
        """For how long its kernel has been in a function with a loop, which may never end."""
        return seconds_looping(self._kernels)

    def cancel(self) -> None:
        self.cancelled = True
        self._kernels.start_cancel()
        for interrupt in self._interrupts.copy():
            interrupt()

    @contextmanager
    def interrupting(self, interrupt: Callable[[], object]) -> Iterator[None]:
        """Calls `interrupt` if the token is cancelled before the block ends."""
        self._interrupts.add(interrupt)
        try:
            if self.cancelled:
                interrupt()
            yield
        finally:
            self._interrupts.discard(interrupt)

    def wait_for(self, *slots: Slot) -> None:
        """Until any of them is done."""
        woken = threading.Event()
        for slot in slots:
            slot.when_done(lambda _: woken.set())
        with self.interrupting(woken.set):
            woken.wait()
