"""Which errors the program has been shown, and which it is still owed."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable
from operator import attrgetter

from teletensor._core import restorations
from teletensor._remote.link.ids import new_id
from teletensor._remote.link.items import Control, Item
from teletensor._remote.link.lane import Lane
from teletensor._remote.link.siblings import Siblings
from teletensor._wire import worker_pb2 as pb
from teletensor._wire.errors import Error, ResourceExhaustedError, decode_error, error_class

# A loop that fails at every turn must not fill the memory.
_MAX_KEPT = 1000
_MAX_KINDS_SHOWN = 5

_op_id = attrgetter("op")


class Failures:
    """A context's record of failed ops, so that each error is raised once and none is lost.

    An error is known by its origin, which is the id of the op that failed first. It is unseen from
    when a worker reports it until a wait raises it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._unseen: dict[int, pb.Failure] = {}
        # An error can be seen through one worker before another reports it.
        self._seen: dict[int, None] = {}
        self._not_kept: Counter[int] = Counter()  # Unseen errors past the limit, by executor.
        # The writes that were undone, whose tensors keep the error until it has been raised.
        self._undone: dict[int, tuple[set[Callable[[Item], None]], pb.Failure]] = {}
        self.siblings = Siblings()
        # The addresses, by name, of workers whose return from a restart no wait has mentioned.
        self.restored: dict[str, str] = {}
        self.last_shortage = 0  # The next id, as of the latest op that failed for memory.

    def record_undone(self, post: Callable[[Item], None], failure: pb.Failure) -> None:
        """Notes a write that the worker undid, so that `post` can tell it when that was raised.

        Call it before `record`. The write's executor may be gone, but its tensor is not.
        """
        kept = pb.Failure(op=failure.op, error=failure.error)
        with self._lock:
            # One error may have undone a sharded tensor's write on several workers.
            posts, _ = self._undone.setdefault(kept.error.origin, (set(), kept))
            posts.add(post)

    def record(self, lane: Lane | None, failure: pb.Failure) -> None:
        """Notes a failure, and what it means for its executor if that still exists."""
        kept = pb.Failure()
        kept.CopyFrom(failure)  # The original would keep its whole reply in memory.
        origin = kept.error.origin = failure.error.origin or failure.op
        if error_class(failure.error.code) is ResourceExhaustedError:
            self.last_shortage = new_id()
        with self._lock:
            if lane is not None:
                if failure.op < lane.cleared_at:
                    self._restore(origin)
                    return
                if failure.no_output and len(lane.failed_effects) < _MAX_KEPT:
                    lane.failed_effects.append(kept)
                if lane.stop_on_error and lane.stopped_by is None:
                    lane.stopped_by = kept
            first = self.siblings.note(origin, _kind(kept.error))
            if first not in self._seen and len(self._unseen) < _MAX_KEPT:
                self._unseen.setdefault(first, kept)
            elif first == failure.op and first not in self._seen and not failure.no_output:
                self._not_kept[failure.executor] += 1

    def see(self, error: pb.Error) -> Error:
        """Marks `error` as seen, and returns it to be raised."""
        with self._lock:
            self.siblings.note(error.origin, _kind(error))
            self._mark(error.origin)
        return decode_error(error)

    def show(self, error: pb.Error) -> Error:
        """As `see`, for an error that is only printed. The program has yet to deal with it."""
        with self._lock:
            self.siblings.note(error.origin, _kind(error))
            self._mark(error.origin, raised=False)
        return decode_error(error)

    def _restore(self, origin: int) -> None:
        """If the error is that of an undone write, gives its tensor the old value back."""
        if undone := self._undone.pop(origin, None):
            posts, write = undone
            for post in posts:
                post(Control(pb.RESTORE, origin))
            restorations.latest = new_id()
            # `x[i] += 1` with a bad index fails twice, in its read and in its write.
            for other, failure in list(self._unseen.items()):
                if failure.op < write.op and _kind(failure.error) == _kind(write.error):
                    del self._unseen[other]

    def _mark(self, origin: int, *, raised: bool = True) -> None:
        """Marks an error as seen."""
        if raised:
            self._restore(origin)
        for each in {origin, self.siblings.first(origin)}:
            self._unseen.pop(each, None)
            self._seen[each] = None
        while len(self._seen) > _MAX_KEPT:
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
        return sorted(failed, key=_op_id)

    def _told(self, failure: pb.Failure) -> bool:
        """Whether it is a loss of updates, or an undone write, that has already been raised."""
        origin = failure.error.origin
        if failure.undone:
            return origin not in self._undone
        return _is_loss(failure) and failure.op <= origin and origin in self._seen

    def raise_first(self, lanes: list[Lane], *, of_any_executor: bool = False) -> None:
        """Raises the earliest error that nobody has seen, or else a failed effect.

        It stands for all the others, and says how many they were. Only a lost worker is news of
        another kind, and is raised by itself.
        """
        ids = {lane.id for lane in lanes}
        with self._lock:
            owed = [
                each for each in self._unseen.values() if of_any_executor or each.executor in ids
            ]
        if not owed or all(each.no_output and each.executor in ids for each in owed):
            self.raise_effects(lanes)
        if not owed:
            return
        lost = _is_loss(min(owed, key=_op_id))
        failed = [each for each in owed if _is_loss(each) == lost]
        failed = [min(failed, key=_op_id)] if lost else failed
        with self._lock:
            for failure in failed:
                self._mark(failure.error.origin)
            origins = {each.error.origin for each in failed}
            for lane in lanes:
                effects, lane.failed_effects = lane.failed_effects, []
                for each in [each for each in effects if not self._told(each)]:
                    goes_with_it = each.error.origin in origins or not (lost or _is_loss(each))
                    if goes_with_it:
                        failed.append(each)
                        self._mark(each.error.origin)
                    else:
                        lane.failed_effects.append(each)
            dropped = 0
            for executor in list(self._not_kept):
                if not lost and (of_any_executor or executor in ids):
                    dropped += self._not_kept.pop(executor)
        raise _summary(failed, dropped)

    def raise_stopped(self, lanes: list[Lane]) -> None:
        """Raises the error that stopped an executor with `stop_on_error`, if one has."""
        stopped = [lane.stopped_by for lane in lanes if lane.stopped_by is not None]
        if stopped:
            self._take_effects(lanes)
            raise self.see(min(stopped, key=_op_id).error)

    def clear(self, lane: Lane, before: int) -> None:
        """Forgets the failures of the lane's ops below the id `before`, those to come included."""
        with self._lock:
            for failure in lane.failed_effects:
                self._restore(failure.error.origin)
            lane.cleared_at, lane.stopped_by, lane.failed_effects = before, None, []
            self._not_kept.pop(lane.id, None)
            for origin, failure in list(self._unseen.items()):
                if failure.executor == lane.id:
                    self._mark(origin)

    def take_unseen(self) -> list[Error]:
        """The errors that nobody has seen, for a warning as the context closes."""
        with self._lock:
            unseen, self._unseen = self._unseen, {}
        return [
            decode_error(failure.error)
            for _, failure in sorted(unseen.items())
            if failure.executor  # Tensors that were lost and never missed need no mention.
        ]


def _is_loss(failure: pb.Failure) -> bool:
    return failure.error.kind == pb.Error.KIND_WORKER_LOST


def _summary(failed: list[pb.Failure], dropped: int) -> Error:
    """The earliest error, with a count of the others and a line for each new kind among them."""
    # A failure that only passes on another's error is not counted again.
    first, *others = {each.error.origin: each.error for each in sorted(failed, key=_op_id)}.values()
    error = decode_error(first)
    if count := len(others) + dropped:
        kinds = {_kind(each): each for each in others if _kind(each) != _kind(first)}
        lines = [f"{error}\n  {count} more {'op' if count == 1 else 'ops'} failed after it"]
        for each in list(kinds.values())[:_MAX_KINDS_SHOWN]:
            headline = str(decode_error(each)).partition("\n")[0]
            lines.append(f"    at {each.site.file}:{each.site.line}: {headline}")
        error.args = ("\n".join(lines),)
    return error


def _kind(error: pb.Error) -> tuple[int, str, int]:
    """What errors share if they are the same mistake, made again at one line."""
    return error.code, error.site.file, error.site.line


def _first_of(failed: list[pb.Failure]) -> Error:
    # Apart from its `raise`: a local would tie the error to its traceback, and keep tensors alive.
    error = decode_error(failed[0].error)
    if len(failed) > 1:
        error.add_note(f"{len(failed) - 1} later ops with no output failed too")
    return error
