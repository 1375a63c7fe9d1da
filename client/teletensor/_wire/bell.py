"""The one way in which a thread of either package waits for an event."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Bell:
    """Tells one waiting thread to look again at whatever it is waiting for.

    A ring is remembered until a wait takes it, so it cannot be missed. A wait may also end with
    nothing new to see, so keep the facts elsewhere and check them in a loop.

    It stands in for `threading.Event` and `Condition`, whose Python code holds a lock. A finalizer
    could deadlock on that lock, and Ctrl-C could leave it held. Here each step is one call into C.
    A `SimpleQueue` would not do: in Python 3.11, its `get` may overrun a tiny timeout for ever.
    """

    __slots__ = ("_silent",)

    def __init__(self) -> None:
        self._silent = threading.Lock()  # Unlocked while a ring is waiting to be taken.
        self._silent.acquire()

    def ring(self) -> None:
        """Ends the current wait, or else the next one. It never blocks."""
        if self._silent.locked():
            try:  # noqa: SIM105 - `suppress` would triple the cost.
                self._silent.release()
            except RuntimeError:  # Another thread was quicker.
                pass

    def wait(self, seconds: float | None = None) -> bool:
        """Waits for a ring, for `seconds` at most. Returns whether one came."""
        return self._silent.acquire(True, -1 if seconds is None else max(seconds, 0))


class Bells(set[Bell]):
    """The bells of the threads that are waiting for the same kind of change.

    A thread must add its bell before it checks its condition, or it could miss a ring.
    """

    @contextmanager
    def listening(self) -> Iterator[Bell]:
        """Gives a new bell, which `ring_all` rings until the block ends."""
        self.add(bell := Bell())
        try:
            yield bell
        finally:
            self.discard(bell)

    def ring_all(self) -> None:
        if self:
            for bell in self.copy():
                bell.ring()
