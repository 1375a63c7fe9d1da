"""Keeps other clients' updates out of a function that reads a variable and then overwrites it.

TensorFlow makes each update atomic, but not `v.assign(v * 2)`: an addition between the read and
the assignment would be lost. Such a function therefore has the variable to itself, and any other
update shares it with its like. Reads take no lock.
"""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from teletensor._wire.bell import Bell
from teletensor._wire.errors import CancelledError
from teletensor_server.state.cancelling import CancelToken
from teletensor_server.state.execution.variable_uses import EXCLUSIVE, Use
from teletensor_server.state.memory.quotas import Contents


class VariableLocks:
    """Locks shared variables for the ops that update them.

    All of an op's variables are taken at once, so no two ops can wait for each other.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._sharers: Counter[Contents] = Counter()
        self._owned: set[Contents] = set()
        # Oldest first. An op lets those before it go ahead, or updates could starve a function.
        self._waiting: list[_Claim] = []

    @contextmanager
    def holding(self, uses: Sequence[tuple[Contents, int]], token: CancelToken) -> Iterator[None]:
        """Waits for the variables, and holds them until the block ends. Raises if cancelled."""
        claim = _Claim(uses)
        self._acquire(claim, token)
        try:
            yield
        finally:
            with self._lock:
                self._sharers -= Counter(claim.shared)
                self._owned -= claim.owned
                self._ring_waiting()

    def _acquire(self, claim: "_Claim", token: CancelToken) -> None:
        with self._lock:
            self._waiting.append(claim)
            if self._stop_waiting(claim, token):
                return
        with token.interrupting(claim.bell.ring):
            while True:
                claim.bell.wait()
                with self._lock:
                    if self._stop_waiting(claim, token):
                        return

    def _stop_waiting(self, claim: "_Claim", token: CancelToken) -> bool:
        """Grants the claim if it is free, and says whether it did. Raises if it was cancelled."""
        if not (token.cancelled or self._is_free(claim)):
            return False
        self._waiting.remove(claim)
        self._ring_waiting()
        if token.cancelled:
            raise CancelledError("cancelled")
        self._sharers.update(claim.shared)
        self._owned |= claim.owned
        return True

    def _ring_waiting(self) -> None:
        for claim in self._waiting:
            claim.bell.ring()

    def _is_free(self, claim: "_Claim") -> bool:
        earlier = self._waiting[: self._waiting.index(claim)]
        return not (
            claim.conflicts(self._owned, set(self._sharers))
            or any(claim.conflicts(each.owned, each.shared) for each in earlier)
        )


class _Claim:
    """The variables that one op needs to itself, and those that it can share with other updates."""

    def __init__(self, uses: Sequence[tuple[Contents, int]]) -> None:
        total: dict[Contents, Use] = {}
        for variable, use in uses:  # One variable may be several arguments.
            total[variable] = total.get(variable, Use.NONE) | use
        self.owned = {each for each, use in total.items() if EXCLUSIVE in use}
        self.shared = {each for each, use in total.items() if Use.UPDATE in use} - self.owned
        self.bell = Bell()

    def conflicts(self, owned: set[Contents], shared: set[Contents]) -> bool:
        return bool(self.owned & (owned | shared) or self.shared & owned)


locks = VariableLocks()  # Variables are shared among all of the process's contexts.
