"""How long a wait puts up with a worker that does not answer."""

import math
import time
from collections.abc import Iterable

from teletensor._core.callers import warn
from teletensor._remote.link.link import Link
from teletensor._wire.errors import WorkerUnreachableError
from teletensor._wire.grpc_stub import NO_PING, PING_SECONDS

POLL_SECONDS = 0.1
_ASLEEP_SECONDS = 1.0
_WARN_SECONDS = 3.0
_REFUSAL_SECONDS = 1.0  # Long enough for one more attempt, in case the refusal is out of date.


class Stopwatch:
    """Read it every `POLL_SECONDS`. A far longer gap is taken for this process being asleep."""

    __slots__ = ("_elapsed", "_last")

    def __init__(self) -> None:
        self._elapsed = 0.0
        self._last = time.monotonic()

    def read(self) -> float:
        now = time.monotonic()
        gap, self._last = now - self._last, now
        self._elapsed += gap if gap < _ASLEEP_SECONDS else POLL_SECONDS
        return self._elapsed


class Patience:
    """One per wait, so that the next call tries again in full."""

    def __init__(self, seconds: float, quiet: bool) -> None:
        self._seconds = seconds
        self._warn_at = math.inf if quiet else min(_WARN_SECONDS, seconds / 2)
        self._down_since: dict[Link, float] = {}
        self._warned: set[Link] = set()
        self.clock = Stopwatch()

    def check(self, links: Iterable[Link]) -> None:
        """Call it every `POLL_SECONDS`, with the links that the wait depends on."""
        now = self.clock.read()
        links = set(links)
        for link in links:
            link.check()
        # A source that has lost everything fails its copies, and so needs no mention here.
        sources = {
            each for link in links for each in set(link.awaited.values()) if not each.dormant
        }
        for link in links | sources:
            reason, refusal = link.down, link.refusal
            if reason is None:
                self._down_since.pop(link, None)
                continue
            began = max(now - PING_SECONDS, 0) if reason == NO_PING else now
            down = now - self._down_since.setdefault(link, began)
            if refusal is not None and down >= min(_REFUSAL_SECONDS, self._seconds):
                raise refusal(f"worker {link.name} at {link.address}: {reason}")
            if down >= self._warn_at and link not in self._warned and refusal is None:
                self._warned.add(link)
                warn(f"worker {link.name} at {link.address} is not answering ({reason}); retrying")
            if down >= self._seconds:
                raise unreachable(link, f"{reason}, for {self._seconds:g} s")


def unreachable(link: Link, reason: str) -> WorkerUnreachableError:
    tensors = "What is queued stays queued" if link.lost else "Its tensors may still be there"
    return WorkerUnreachableError(
        f"cannot reach worker {link.name} at {link.address}: {reason}. "
        f"{tensors}, and the next call tries again",
        link.address,
    )
