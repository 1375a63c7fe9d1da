"""The times of an executor's ops, gathered for a client's profile."""

import threading
from collections.abc import Callable

from teletensor._wire import worker_pb2 as pb
from teletensor_server.state.journal import CallSite

_MAX_WORDS = 7 * 512

Origin = tuple[str, str, CallSite, str]  # The op, its device, its line, and how it ran.


class _Postponed(threading.local):
    actions: list[Callable[[], None]] | None = None  # Set while this thread runs a timed op.


_postponed = _Postponed()


def after_timing(action: Callable[[], None]) -> None:
    """Calls `action` now, or if this thread is in a timed op, once its times have been sent.

    So a client that has an op's result also has its times.
    """
    if _postponed.actions is None:
        action()
    else:
        _postponed.actions.append(action)


class Timer:
    """Collects the times of one executor's ops, and sends them in batches."""

    def __init__(self, executor: int, send: Callable[[pb.Timings], None]) -> None:
        self._executor = executor
        self._send = send
        self._origins: dict[Origin, int] = {}
        self._words: list[int] = []

    def begin_op(self) -> None:
        """Starts to hold back the actions that this thread gives to `after_timing`."""
        _postponed.actions = []

    def end_op(self, *, is_last: bool) -> None:
        """Calls the actions that were held back, after sending the times that they wait for."""
        actions, _postponed.actions = _postponed.actions or [], None
        if actions or is_last:
            self.flush()
        for action in actions:
            action()

    def add(self, id: int, origin: Origin, *figures: int) -> None:
        """Records one op. `figures` are its start, length, wait, bytes and whether it failed."""
        self._words += (id, self._origins.setdefault(origin, len(self._origins)), *figures)
        if len(self._words) >= _MAX_WORDS:
            self.flush()

    def flush(self) -> None:
        """Sends the times that have been collected."""
        if self._words:
            timings = pb.Timings(executor=self._executor, words=self._words)
            for op, device, site, how in self._origins:
                timings.origins.add(op=op, device=device, site=site.message, how=how)
            self._origins, self._words = {}, []
            self._send(timings)
