"""Has the ops that a crash interrupted run one at a time, to find which of them caused it."""

import threading
from collections.abc import Hashable


class Isolation:
    """The turn to run alone.

    An op that cannot get it in time runs all the same, and is said to be *crowded*. If the engine
    dies again, the most often crowded go first. Otherwise one endless loop could take the turn
    after every crash, and the fatal op behind it would never be blamed.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._crowded: dict[Hashable, int] = {}
        self._holder: Hashable = None

    def expect(self, op: Hashable, times_crowded: int) -> None:
        """Notes an interrupted op that is queued, before any runs."""
        self._crowded[op] = times_crowded

    def take_turn(self, op: Hashable, seconds: float) -> bool:
        """Waits that long at most for the turn, and says whether it came."""

        def is_next() -> bool:
            most = max(self._crowded.values(), default=0)
            return self._holder is None and self._crowded.get(op, 0) >= most

        with self._changed:
            if has_turn := self._changed.wait_for(is_next, seconds):
                self._holder = op
            return has_turn

    def forget(self, op: Hashable) -> None:
        """Notes that an op has ended, with or without its turn."""
        with self._changed:
            self._crowded.pop(op, None)
            if self._holder == op:
                self._holder = None
            self._changed.notify_all()
