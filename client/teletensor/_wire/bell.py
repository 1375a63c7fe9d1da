"""The one way in which a thread of either package waits for an event."""

from collections.abc import Callable
from queue import Empty, SimpleQueue


class Bell:
    """Tells one waiting thread to look again at whatever it is waiting for.

    A ring is remembered until a wait takes it, so it cannot be missed. A wait may also end with
    nothing new to see, so keep the facts elsewhere and check them in a loop, as `wait_until` does.

    It stands in for `threading.Event` and `Condition`, whose Python code holds a lock. A finalizer
    could deadlock on that lock, and Ctrl-C could leave it held. A `SimpleQueue` is safe from both.
    """

    __slots__ = ("_rings",)

    def __init__(self) -> None:
        self._rings: SimpleQueue[bool] = SimpleQueue()

    def ring(self) -> None:
        """Ends the current wait, or else the next one. It never blocks."""
        if self._rings.empty():
            self._rings.put(True)

    def wait(self, seconds: float | None = None) -> bool:
        """Waits for a ring, for `seconds` at most. Returns whether one came."""
        try:
            return self._rings.get(timeout=seconds)
        except Empty:
            return False

    def wait_until(self, is_done: Callable[[], object]) -> None:
        """Waits until `is_done()` is true. Whoever makes it true must ring afterwards."""
        while not is_done():
            self.wait()
