"""Which errors the program has been shown, and which it is still owed."""

import threading
from collections.abc import Iterable

from teletensor._remote.lane import Lane
from teletensor._wire import worker_pb2 as pb
from teletensor._wire.errors import Error, decode_error

# A loop that fails at every turn must not fill the memory.
_MAX_KEPT = 1000


class Failures:
    """An error is known by its origin: the id of the op that failed first."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._unseen: dict[int, pb.Failure] = {}
        # An error can be seen through one worker before another reports it.
        self._seen: dict[int, None] = {}

    def record(self, lane: Lane | None, failure: pb.Failure) -> None:
        kept = pb.Failure()
        kept.CopyFrom(failure)  # The original would keep its whole reply in memory.
        origin = kept.error.origin = failure.error.origin or failure.op
        with self._lock:
            if lane is not None:
                if failure.op < lane.cleared_at:
                    return
                if failure.no_output and len(lane.failed_effects) < _MAX_KEPT:
                    lane.failed_effects.append(kept)
                if lane.stop_on_error and lane.stopped_by is None:
                    lane.stopped_by = kept
            if origin not in self._seen and len(self._unseen) < _MAX_KEPT:
                self._unseen.setdefault(origin, kept)

    def see(self, error: pb.Error) -> Error:
        """Marks `error` as seen, and returns it to be raised."""
        with self._lock:
            self._mark(error.origin)
        return decode_error(error)

    def _mark(self, origin: int) -> None:
        self._unseen.pop(origin, None)
        self._seen[origin] = None
        if len(self._seen) > _MAX_KEPT:
            del self._seen[next(iter(self._seen))]

    def raise_effects(self, lanes: Iterable[Lane]) -> None:
        """Raises the first failure of these lanes' ops that had no output, and counts the rest."""
        failed = self._take_effects(lanes)
        if failed:
            raise _first_of(failed)

    def _take_effects(self, lanes: Iterable[Lane]) -> list[pb.Failure]:
        failed: list[pb.Failure] = []
        for lane in lanes:
            if lane.failed_effects:
                with self._lock:
                    taken = [each for each in lane.failed_effects if not self._told(each)]
                    lane.failed_effects = []
                    for failure in taken:
                        self._mark(failure.error.origin)
                failed += taken
        return sorted(failed, key=lambda failure: failure.op)

    def _told(self, failure: pb.Failure) -> bool:
        """Updates that were lost with their worker are no news once that loss has been raised."""
        lost = failure.error.kind == pb.Error.KIND_WORKER_LOST
        return lost and failure.op <= failure.error.origin and failure.error.origin in self._seen

    def raise_first(self, lanes: list[Lane], *, of_any_executor: bool = False) -> None:
        """Raises the earliest error that nobody has seen, or else a failed effect."""
        ids = {lane.id for lane in lanes}
        with self._lock:
            owed = [
                each for each in self._unseen.values() if of_any_executor or each.executor in ids
            ]
            first = min(owed, key=lambda failure: failure.op, default=None)
            if first is not None and not first.no_output:
                for lane in lanes:
                    lane.failed_effects = [
                        each
                        for each in lane.failed_effects
                        if each.error.origin != first.error.origin
                    ]
        if first is None or first.no_output:
            self.raise_effects(lanes)
        if first is not None:
            raise self.see(first.error)

    def raise_stopped(self, lanes: list[Lane]) -> None:
        stopped = [lane.stopped_by for lane in lanes if lane.stopped_by is not None]
        if stopped:
            self._take_effects(lanes)
            raise self.see(min(stopped, key=lambda failure: failure.op).error)

    def clear(self, lane: Lane, before: int) -> None:
        """Forgets the failures of the lane's ops below the id `before`, those to come included."""
        with self._lock:
            lane.cleared_at, lane.stopped_by, lane.failed_effects = before, None, []
            for origin, failure in list(self._unseen.items()):
                if failure.executor == lane.id:
                    self._mark(origin)

    def take_unseen(self) -> list[Error]:
        with self._lock:
            unseen, self._unseen = self._unseen, {}
        return [
            decode_error(failure.error)
            for _, failure in sorted(unseen.items())
            if failure.executor  # Tensors that were lost and never missed need no mention.
        ]


def _first_of(failed: list[pb.Failure]) -> Error:
    # Apart from its `raise`: a local would tie the error to its traceback, and keep tensors alive.
    error = decode_error(failed[0].error)
    if len(failed) > 1:
        error.add_note(f"{len(failed) - 1} later ops with no output failed too")
    return error
