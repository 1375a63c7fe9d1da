"""The ops that are queued behind the one about to run, as a planner sees them."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from teletensor._wire.bell import Bell, Bells
from teletensor_server.state.execution.ops import (
    Marker,
    Op,
    OpExtras,
    id_of,
    target_of,
)
from teletensor_server.state.memory.slots import Slot

# A client sends its batches on a timer, so the rest of a statement, and the frees that end it, may
# be a moment behind. These are the seconds of silence after which they are no longer expected.
_QUIET_SECONDS = 0.008
_QUIET_SECONDS_IF_FULL = 1.0  # The plan's memory would be refused.
_QUIET_SECONDS_IF_FULL_AND_AWAITED = 0.05
_STATEMENT_OPS = 32  # With more than this queued, the op's statement has surely all come.
_WORTH_A_WAIT = 1 << 20  # Bytes of new memory that a later batch might save.


class BatchArrivals:
    """Tells planners when a context's batches come, and which ops someone is waiting for.

    `await_batch` waits until a batch that is being read has been applied in full.
    """

    def __init__(self, await_batch: Callable[[], None]) -> None:
        self.await_batch = await_batch
        self.batches = 0
        self.last_at = 0.0
        self.last_op = 0
        self.awaited_op = 0  # Someone waits for an op up to this one.
        self.waiting = Bells()

    def note_batch(self) -> None:
        """Notes that a batch has been applied, and wakes the planners that wait for one."""
        self.batches += 1
        self.last_at = time.monotonic()
        self.waiting.ring_all()

    def note_awaited(self) -> None:
        """Notes that someone waits for a result, so no op that is queued now may be held back."""
        self.awaited_op = self.last_op
        self.waiting.ring_all()


def _has_run(target: Slot | OpExtras) -> bool:
    first = target.outputs[0] if isinstance(target, OpExtras) else target
    return first.done


class Window:
    """Lets a planner look at, take and wait for the ops behind the one that it is running.

    Only the thread that runs the executor's ops uses it. A cancel, on another thread, empties
    `queue` under `queue_lock`.
    """

    def __init__(
        self, queue: deque[Op | Marker], queue_lock: threading.Lock, arrivals: BatchArrivals
    ) -> None:
        self._queue, self._queue_lock, self._arrivals = queue, queue_lock, arrivals
        self.taken: list[Op] = []  # By the current plan.
        self.held_seconds = 0.0  # Spent waiting for more ops, for the executor to clear.
        self._bell = Bell()
        self._batches_seen = 0
        self._first_wait: float | None = None

    def open(self) -> None:
        """Begins a plan. It must come before any `wait` for that plan."""
        self._batches_seen, self._first_wait = self._arrivals.batches, None

    def peek(self, position: int = 0) -> Op | None:
        """Returns a queued op, or None at the end and at a marker, which no op may pass."""
        try:
            step = self._queue[position]
        except IndexError:
            return None
        return None if isinstance(step, Marker) else step

    @property
    def is_at_marker(self) -> bool:
        return bool(self._queue) and self.peek() is None

    def write_behind(self, output: Slot, is_contiguous: bool, position: int = 0) -> Any:
        """Finds the write that `output` is part of, if the ops from `position` only reshape it.

        A write through a transpose or a reshape ends with ops that undo that, and cannot fail.
        """
        while (following := self.peek(position)) is not None:
            kernel, _, inputs, result, *_ = following
            if kernel.op == "Transpose":
                is_contiguous = False
            is_sure = kernel.op == "Transpose" or (kernel.op == "Reshape" and is_contiguous)
            if not (is_sure and kernel.host and inputs[0] is output):
                break
            if result.write is not None:
                return result.write
            position, output = position + 1, result
        return None

    def is_awaited(self, op: Op) -> bool:
        """Whether someone is waiting for this op, or for a later one."""
        return id_of(op) <= self._arrivals.awaited_op

    def take(self, op: Op) -> bool:
        """Takes the next op, unless it has been cancelled since it was seen."""
        with self._queue_lock:
            if self.peek() is not op:
                return False
            self._queue.popleft()
        self.taken.append(op)
        return True

    def give_back_last(self) -> None:
        """Puts the op that was taken last back at the front of the queue."""
        with self._queue_lock:
            self._queue.appendleft(self.taken.pop())

    def close(self) -> None:
        """Ends a plan, however it went. The ops that it took and did not run go back."""
        left = [op for op in self.taken if not _has_run(target_of(op))]
        self.taken.clear()
        if left:
            with self._queue_lock:
                self._queue.extendleft(reversed(left))

    def wait_to_save(self, op: Op, size: int, room: float) -> bool:
        """Does `wait` if the `size` bytes that a plan would take are many, or do not fit."""
        fits = size <= room
        return (size >= _WORTH_A_WAIT or not fits) and self.wait(op, fits=fits)

    def wait(self, op: Op, *, fits: bool) -> bool:
        """Waits a moment for another batch, and says whether to plan again.

        It is for a plan that ends at `op` and takes new memory, which more ops or frees might save.
        It waits longer unless that memory `fits`.
        """
        _, _, _, _, op_id, _, token = op
        arrivals, is_first = self._arrivals, self._first_wait is None
        if self._first_wait is None:
            self._first_wait = time.monotonic()
        is_long_past = fits and len(self._queue) > _STATEMENT_OPS
        arrivals.await_batch()
        arrivals.waiting.add(self._bell)
        try:
            while not token.cancelled:
                if op_id <= arrivals.awaited_op or is_long_past:
                    quiet_seconds = 0 if fits else _QUIET_SECONDS_IF_FULL_AND_AWAITED
                else:
                    quiet_seconds = _QUIET_SECONDS if fits else _QUIET_SECONDS_IF_FULL
                now = time.monotonic()
                if arrivals.batches != self._batches_seen:
                    self._batches_seen = arrivals.batches
                    is_late = now - self._first_wait > max(4 * quiet_seconds, 2 * _QUIET_SECONDS)
                    return is_first or not (is_long_past or is_late)
                if (left := arrivals.last_at + quiet_seconds - now) <= 0:
                    break
                self._bell.wait(left)
                self.held_seconds += time.monotonic() - now
            return False
        finally:
            arrivals.waiting.discard(self._bell)
