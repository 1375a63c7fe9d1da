"""Tells callbacks of the steps that have ended, without making the next step wait for that."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from keras.src import tree
from keras.src.callbacks import ProgbarLogger
from keras.src.utils.python_utils import is_default

import teletensor as tt

# Steps that are queued hold their batches on the worker, and still run after Ctrl-C.
_MOST_STEPS = 64
_MOST_BYTES = 128 << 20


class _Pending(NamedTuple):
    step: int
    results: Future[Any]
    size: int  # Of its batches, in bytes.


def _needs_each_step(callback: Any, mode: str) -> bool:
    """Whether a callback may act on a step's results before the next step, as by stopping."""
    if type(callback) is ProgbarLogger or getattr(callback, "async_safe", False):
        return False
    hooks = [f"on_{mode}_batch_end", *["on_batch_end"] * (mode == "train")]
    return not all(is_default(getattr(callback, each)) for each in hooks)


class Reports:
    """Fetches each step's results in the background, and hands them to `receive` in order.

    `mode` is "train", "test" or "predict".
    """

    def __init__(self, callbacks: Any, mode: str, receive: Callable[[int, Any], None]) -> None:
        self._receive = receive
        self._pending: deque[_Pending] = deque()
        self._bytes = 0
        self._may_lag = not any(_needs_each_step(each, mode) for each in callbacks.callbacks)

    def add(self, step: int, results: Any, batches: Any) -> None:
        """Takes a step that has been queued. It waits only if the program is too far ahead."""
        if not self._may_lag:
            self._receive(step, tt.fetch(results))
            return
        size = sum(each.nbytes for each in tree.flatten(batches) if each is not None)
        self._pending.append(_Pending(step, tt.fetch_async(results), size))
        self._bytes += size
        while self._pending and (self._pending[0].results.done() or self._is_far_ahead()):
            self._report_oldest()

    def _is_far_ahead(self) -> bool:
        count = len(self._pending)
        return count > _MOST_STEPS or (count > 2 and self._bytes > _MOST_BYTES)

    def _report_oldest(self) -> None:
        step, results, size = self._pending.popleft()
        self._bytes -= size
        self._receive(step, results.result())

    def finish(self) -> None:
        """Waits for the steps that are left."""
        while self._pending:
            self._report_oldest()
