"""How long a wait puts up with a worker that does not answer."""

import contextlib
import time
from collections.abc import Iterable

from teletensor._core.callers import warn
from teletensor._remote.link.link import Link
from teletensor._remote.link.states import Fault, State
from teletensor._wire.errors import WorkerUnreachableError

POLL_SECONDS = 0.1
_ASLEEP_SECONDS = 1.0
_WARN_SECONDS = 3.0
_REFUSAL_SECONDS = 1.0  # Long enough for one more attempt, in case the refusal is out of date.


class Stopwatch:
    """Measures time that this process was awake for.

    Read it every `POLL_SECONDS`. A far longer gap is taken for sleep, and counts as one poll.
    """

    __slots__ = ("_elapsed", "_last")

    def __init__(self) -> None:
        self._elapsed = 0.0
        self._last = time.monotonic()

    def read(self) -> float:
        now = time.monotonic()
        gap, self._last = now - self._last, now
        self._elapsed += gap if gap < _ASLEEP_SECONDS else POLL_SECONDS
        return self._elapsed


class ReconnectTimer:
    """Decides when one wait gives up on links that are down. The next wait starts afresh.

    A `background` wait is the library's own: it gives no warning, and sends no stalled batch again.
    """

    def __init__(
        self, seconds: float, restored: dict[str, str], *, background: bool = False
    ) -> None:
        self._seconds, self._restored = seconds, restored
        self._background = background
        self._down_since: dict[Link, float] = {}
        self._warned: set[Link] = set()
        self.clock = Stopwatch()

    def check(self, links: Iterable[Link]) -> None:
        """Raises if the wait should end. Call it every `POLL_SECONDS` with the links it needs."""
        now = self.clock.read()
        self.mention_restarts()
        links = set(links)
        for link in links:
            link.check()
        sources = {each for link in links for each in link.sources}
        # A source that has lost everything fails its copies, and so needs no mention here.
        for link in links | {each for each in sources if each.status.state is not State.LOST}:
            if (fault := link.status.fault) is None:
                self._down_since.pop(link, None)
                link.on_wait()
            else:
                began = self._down_since.setdefault(link, max(now - fault.silent_seconds, 0))
                self._check_down(link, fault, now - began)

    def mention_restarts(self) -> None:
        """Warns once of each worker that has restarted and has kept the context."""
        while self._restored and not self._background:
            with contextlib.suppress(KeyError):  # Another thread's wait has taken it.
                name, address = self._restored.popitem()
                warn(
                    f"worker {name} at {address} has restarted, and is recovering this context "
                    "from its state folder"
                )

    def _check_down(self, link: Link, fault: Fault, seconds: float) -> None:
        worker = f"worker {link.name} at {link.address}"
        if fault.refusal is not None and seconds >= min(_REFUSAL_SECONDS, self._seconds):
            raise fault.refusal(f"{worker}: {fault.reason}")
        if not self._background:
            link.note_wait()
            is_long = seconds >= min(_WARN_SECONDS, self._seconds / 2)
            if is_long and link not in self._warned and fault.refusal is None:
                self._warned.add(link)
                warn(f"{worker} is not answering ({fault.reason}); retrying")
        if seconds >= self._seconds:
            raise unreachable(link, f"{fault.reason} (tried for {self._seconds:g} s)")


def unreachable(link: Link, reason: str) -> WorkerUnreachableError:
    """The error for giving up on a link, which says what became of the program's work."""
    tensors = "What is queued stays queued" if link.is_lost else "Its tensors may still be there"
    return WorkerUnreachableError(
        f"cannot reach worker {link.name} at {link.address}: {reason}. "
        f"{tensors}, and the next call tries again",
        link.address,
    )
