"""Tells when errors on several devices are one mistake, since one op on a mesh became them all."""

import bisect
from collections import deque
from collections.abc import Hashable

_MAX_SPANS = 1 << 15  # A failure is reported long before credit lets so many more ops be queued.
_MAX_KEPT = 4096


class Siblings:
    """Knows which ids were queued together, and gives the errors among them one origin."""

    def __init__(self) -> None:
        # An id from before and one from after each op on a mesh, or request of several workers.
        self.spans: deque[tuple[int, int]] = deque(maxlen=_MAX_SPANS)
        self._firsts: dict[Hashable, int] = {}

    def note(self, origin: int, kind: Hashable) -> int:
        """Hears of an error, and returns the origin of the first of its kind from the same op."""
        if origin not in self._firsts and (at := bisect.bisect(self.spans, (origin, 0))):
            before, after = self.spans[at - 1]
            if before < origin < after:
                self._firsts[origin] = self._firsts.setdefault((before, kind), origin)
                while len(self._firsts) > _MAX_KEPT:
                    del self._firsts[next(iter(self._firsts))]
        return self.first(origin)

    def first(self, origin: int) -> int:
        """Returns what `note` did for this origin."""
        return self._firsts.get(origin, origin)
