"""Fetches that do not block: one thread sees to all that a context has outstanding."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from teletensor._remote.link.reconnect import POLL_SECONDS
from teletensor._remote.link.stalls import recorded
from teletensor._remote.tensors.fetching import Fetch
from teletensor._wire import worker_pb2 as pb
from teletensor._wire.bell import Bell
from teletensor._wire.codec import Array
from teletensor._wire.errors import CancelledError

_IDLE_SECONDS = 1.0  # Then the thread ends; the next fetch starts another.


class _Result(Future[Any]):
    """A future whose waits show in a profile."""

    def result(self, timeout: float | None = None) -> Any:
        return recorded(None if self.done() else "fetch", partial(super().result, timeout))


@dataclass(eq=False)
class _Pending:
    """A fetch, and the future that gets what `then` makes of its arrays."""

    fetch: Fetch
    then: Callable[[list[Array]], Any]
    future: Future[Any] = field(default_factory=_Result)

    def check(self) -> None:
        if self.future.cancelled():
            raise CancelledError
        self.fetch.inquiry.check_time()

    def finish(self) -> None:
        try:
            if self.future.cancelled():  # It must not use up an error that is owed to a wait.
                raise CancelledError
            result = self.then(self.fetch.finish(self.check))
        except Exception as error:
            self.fail(error)
        else:
            if self.future.set_running_or_notify_cancel():
                self.future.set_result(result)

    def fail(self, error: Exception) -> None:
        self.fetch.inquiry.abandon()
        with contextlib.suppress(InvalidStateError):
            if self.future.set_running_or_notify_cancel():
                self.future.set_exception(error)


class Futures:
    """A context's outstanding fetches. Its thread posts them, takes answers and times them out."""

    def __init__(self) -> None:
        # Each is a fetch and an answer for it, or None if the fetch is new.
        self._events: deque[tuple[_Pending, pb.Answer | None]] = deque()
        self._bell = Bell()
        self._lock = threading.Lock()
        self._running = False

    def start(self, fetch: Fetch, then: Callable[[list[Array]], Any]) -> Future[Any]:
        pending = _Pending(fetch, then)
        self._post(pending, None)
        with self._lock:
            if not self._running:
                threading.Thread(target=self._run, name="teletensor-futures", daemon=True).start()
                self._running = True
        return pending.future

    def _post(self, pending: _Pending, answer: pb.Answer | None) -> None:
        self._events.append((pending, answer))
        self._bell.ring()

    def _run(self) -> None:
        waiting: set[_Pending] = set()
        next_check = 0.0
        while True:
            if self._events:
                self._handle(*self._events.popleft(), waiting)
            elif not self._bell.wait(next_check - time.monotonic() if waiting else _IDLE_SECONDS):
                with self._lock:
                    if not (waiting or self._events):
                        self._running = False
                        return
            if time.monotonic() >= next_check:
                next_check = time.monotonic() + POLL_SECONDS
                waiting = set(filter(_still_waiting, waiting))

    def _handle(self, pending: _Pending, answer: pb.Answer | None, waiting: set[_Pending]) -> None:
        inquiry = pending.fetch.inquiry
        if answer is None:
            try:
                inquiry.post(partial(self._post, pending))
            except Exception as error:
                pending.fail(error)
                return
            waiting.add(pending)
        elif pending in waiting:
            inquiry.take(answer)
        if pending in waiting and inquiry.is_done():
            waiting.remove(pending)
            if pending.fetch.downloads:  # It must not hold up the small ones.
                threading.Thread(
                    target=pending.finish, name="teletensor-download", daemon=True
                ).start()
            else:
                pending.finish()


def _still_waiting(pending: _Pending) -> bool:
    """Fails a fetch that is cancelled, late or out of reach. Returns whether it goes on."""
    try:
        pending.check()
        pending.fetch.inquiry.check()
    except Exception as error:
        pending.fail(error)
        return False
    return True
