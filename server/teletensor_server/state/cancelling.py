"""The token by which queued, waiting and running work is cancelled."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from teletensor._wire.bell import Bell
from teletensor_server.engine.calls import seconds_looping
from teletensor_server.engine.private import Cancellation


class CancelToken:
    """Interrupts the waits of the work that it was given to."""

    def __init__(self) -> None:
        self.cancelled = False
        self._kernels = Cancellation()
        self._interrupts: set[Callable[[], object]] = set()

    @property
    def kernels(self) -> Cancellation:
        """The canceller to give TensorFlow, for one kernel at a time.

        A function that fails cancels what it was given, so a spent one is replaced.
        """
        if self._kernels.is_cancelled:
            self._kernels = Cancellation()
            if self.cancelled:
                self._kernels.start_cancel()
        return self._kernels

    @property
    def seconds_looping(self) -> float:
        """The time that its kernel has spent in a function with a loop, which may never end."""
        return seconds_looping(self._kernels)

    def cancel(self) -> None:
        """Stops the running kernel and interrupts every wait. It cannot be undone."""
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

    def wait_on(self, bell: Bell) -> None:
        """Waits until `bell` rings, or the token is cancelled."""
        self._interrupts.add(ring := bell.ring)  # As in `interrupting`, which costs much more.
        try:
            if not self.cancelled:
                bell.wait()
        finally:
            self._interrupts.discard(ring)
