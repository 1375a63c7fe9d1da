"""How long a wait puts up with a worker that does not answer."""

import time
from collections.abc import Iterable

from teletensor._core.callers import warn
from teletensor._remote.link import Link
from teletensor._wire.errors import WorkerUnreachableError

POLL_SECONDS = 0.1
_WARN_SECONDS = 3.0


class Patience:
    """One per wait, so that the next call tries again in full."""

    def __init__(self, seconds: float, quiet: bool) -> None:
        self._quiet = quiet
        self._seconds = seconds
        self._down: dict[Link, float] = {}
        self._last = time.monotonic()

    def check(self, links: Iterable[Link]) -> None:
        """Call it every `POLL_SECONDS`, with the links that the wait depends on."""
        now = time.monotonic()
        # A longer gap means that this process was asleep, which is no fault of the worker's.
        elapsed, self._last = min(now - self._last, 5 * POLL_SECONDS), now
        links = set(links)
        for link in links:
            link.check()
        # A source that has ended fails its copies, and so needs no mention here.
        sources = {each for link in links for each in link.awaited[:] if not each.ended}
        for link in links | sources:
            reason = link.down
            before = self._down.pop(link, 0.0)
            if reason is None:
                continue
            total = self._down[link] = before + elapsed
            if total >= self._seconds:
                raise unreachable(link, f"{reason}, for {self._seconds:g} s")
            if before < _WARN_SECONDS <= total and not self._quiet:
                warn(f"worker {link.name} at {link.address} is not answering ({reason}); retrying")


def unreachable(link: Link, reason: str) -> WorkerUnreachableError:
    return WorkerUnreachableError(
        f"cannot reach worker {link.name} at {link.address}: {reason}. "
        "Its tensors may still be there, and the next call tries again",
        link.address,
    )
