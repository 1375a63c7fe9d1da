"""Executors: the queues that ops wait in."""

import threading
from typing import Literal, Self

from teletensor._core.scope import Block, enter_scope
from teletensor._remote.link.ids import new_id
from teletensor._remote.link.items import Control
from teletensor._remote.link.lane import Lane
from teletensor._remote.link.waits import LinkLane, Waits, about_executor
from teletensor._remote.tensors.worker import Worker
from teletensor._wire import worker_pb2 as pb
from teletensor._wire.errors import InvalidArgumentError, ResourceExhaustedError
from teletensor._wire.protocol import MAX_EXECUTORS


class Executor(Block):
    """A queue of ops that each worker runs in order. Two executors do not hold each other up.

    `with executor:` sends this thread's or task's ops to it. Leaving the block does not wait.

    Args:
        mode: `"async"` returns from each op at once. `"sync"` waits for it and raises its error.
        stop_on_error: The first error fails every op behind it, until `clear_error`.
    """

    def __init__(self, mode: Literal["async", "sync"] = "async", stop_on_error: bool = False):
        if mode not in ("async", "sync"):
            raise InvalidArgumentError(f'Executor: mode must be "async" or "sync", not {mode!r}')
        self._sync = mode == "sync"
        self._stop_on_error = bool(stop_on_error)
        self._lanes: dict[Worker, LinkLane] = {}
        self._last_worker: Worker | None = None  # With `stop_on_error`: where its last op went.
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        enter_scope(executor=self)
        return self

    def wait(self) -> None:
        """Waits for the ops queued so far, and raises their first error that nobody has seen.

        With `stop_on_error`, it raises the error that stopped the executor until that is cleared.
        """
        for waits, pairs in self._by_context().items():
            lanes = [lane for _, lane in pairs]
            waits.finish([about_executor(link, pb.WAIT, lane.id) for link, lane in pairs], lanes)
            waits.failures.raise_stopped(lanes)
            waits.failures.raise_first(lanes)

    def cancel(self) -> None:
        """Drops the queued ops and interrupts a blocked one. Their outputs raise `CancelledError`.

        A kernel that is computing runs to its end. The executor can be used again at once.
        """
        for link, lane in self._lanes.values():
            lane.cancels += 1
            link.post(Control(pb.CANCEL, lane.id))
            link.inbox.flush()

    def clear_error(self) -> None:
        """Forgets the errors of the ops queued so far, so that new ops run. Nothing is replayed."""
        self._last_worker = None
        for worker, (link, lane) in self._lanes.items():
            worker.waits.failures.clear(lane, before=new_id())
            link.post(Control(pb.CLEAR, lane.id))

    def __repr__(self) -> str:
        mode = "sync" if self._sync else "async"
        return f"Executor(mode={mode!r}, stop_on_error={self._stop_on_error})"

    def _lane(self, worker: Worker) -> Lane:
        """Its lane on a worker, which it makes at first use."""
        return (self._lanes.get(worker) or self._add_lane(worker)).lane

    def _add_lane(self, worker: Worker) -> LinkLane:
        link = worker.link
        with self._lock:
            # A new dict, so that readers need no lock. Closed contexts drop out here.
            lanes = {each: pair for each, pair in self._lanes.items() if not each.closed}
            if link.lane_count >= MAX_EXECUTORS:
                raise ResourceExhaustedError(
                    f"a context may have {MAX_EXECUTORS} executors on a worker at most"
                )
            if worker not in lanes:
                lanes[worker] = LinkLane(link, link.new_lane(stop_on_error=self._stop_on_error))
            self._lanes = lanes
        return lanes[worker]

    def _lanes_of(self, waits: Waits) -> list[LinkLane]:
        """Its lanes in the context that has `waits`."""
        lanes = self._lanes.items()
        return [pair for worker, pair in lanes if worker.waits is waits and not worker.removed]

    def _by_context(self) -> dict[Waits, list[LinkLane]]:
        """Its lanes in each open context, or if none is open, in those that will say so."""
        workers = [worker for worker in self._lanes if not worker.closed] or list(self._lanes)
        return {worker.waits: self._lanes_of(worker.waits) for worker in workers}
