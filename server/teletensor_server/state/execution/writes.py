"""Undoing a write that failed, so that its tensor is not lost.

A client writes to a tensor by computing a new value from the old one, and says so with REPLACE. If
the write fails, the new slot has the error, and so has whatever is computed from it. Each of those
slots also gets a *fallback*: what it would have held had the write never been made. Once the client
has raised the error it sends RESTORE, and the handles that writes made take their fallbacks. So the
failed write is skipped, later writes to the same tensor count, and no result is silently stale.
"""

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.errors import AbortedError, encode_error
from teletensor_server.state.memory.slots import Slot

_concluding = threading.RLock()


class Write(NamedTuple):
    """A write that has yet to be concluded, with what is needed to undo it."""

    old: Slot
    operand: Slot | None  # The right-hand side.
    handle: int
    began: int  # The ops that make up the write have higher ids.
    owner: "Writes"


class Writes:
    """Tracks one executor's writes. `report` takes the handle and error of each that is undone."""

    def __init__(self, report: Callable[[int, pb.Error], None]) -> None:
        self.unfinished: set[Slot] = set()
        # The result of the last op that is a write by itself. Such a one begins only if it fails.
        self.last: Callable[[], Slot | None] = lambda: None
        # Whether an error fails the tensor too, so that the write is not undone.
        self.is_final: Callable[[pb.Error], bool] = lambda _: False
        self._report = report

    def begin(self, new: Slot, old: Slot, operand: Slot | None, handle: int, began: int) -> None:
        """Notes that `new` is the result of a write to `old`, and holds `old` until it is done."""
        if new.ok or new.stored or new.write is not None:
            return
        old.holds += 1  # Until the write has succeeded.
        new.write, new.restorable = Write(old, operand, handle, began, self), True
        self.unfinished.add(new)
        new.when_done(conclude)

    def finish(self, new: Slot, write: Write) -> None:
        """Lets go of the old value if the write succeeded, or else sets the fallback."""
        if new.error is None:
            write.old.holds -= 1
        elif self.is_final(new.error):
            new.fallback = None
        else:
            new.fallback, problem = _outcome(new.error, new.fallback, write)
            if problem is not None:
                self._report(write.handle, problem)
        new.restorable = new.fallback is not None
        self.unfinished.discard(new)


def conclude(slot: Slot) -> None:
    """Settles what a finished write falls back to. Whoever first needs to know does it."""
    with _concluding:
        write: Write | None = slot.write
        if write is not None:
            write.owner.finish(slot, write)
            slot.write = None


def _outcome(
    error: pb.Error, retried: Slot | None, write: Write
) -> tuple[Slot | None, pb.Error | None]:
    """Returns a failed write's fallback, and the error to report if that means skipping it."""
    old, operand = write.old, write.operand
    before = old if old.error is None else fallback_of(old) if old.restorable else None
    if before is None or not error.origin:  # The tensor had failed already, or this was cancelled.
        return None, None
    if old.error is not None and old.error.origin == error.origin:
        # It failed through an earlier write, and was tried again on that one's fallback.
        if retried is None:
            return before, _skipped(error, write)
        if retried.error is None:
            return retried, None
        error, operand = retried.error, operand and (operand.fallback or operand)
        return (retried, None) if _is_to_blame(operand, error, write) else (before, error)
    if _is_to_blame(operand, error, write):
        return None, None
    if retried is not None and error.origin < write.began:
        # Its index or mask came from another tensor, to which a write was undone.
        return (retried, None) if retried.error is None else (before, retried.error)
    return before, error


def _skipped(cause: pb.Error, write: Write) -> pb.Error:
    """Makes the error of a write that cannot be retried, as when part ran on another worker."""
    message = "a later write to the same tensor was skipped too, as it needed this one's result"
    error = encode_error(AbortedError(message))
    error.origin = write.handle
    error.site.CopyFrom(cause.site)
    return error


def _is_to_blame(operand: Slot | None, error: pb.Error, write: Write) -> bool:
    """Whether the write failed by its right-hand side, which then fails the tensor too."""
    return operand is not None and operand.error is not None and error.origin < write.began


def fallback_of(slot: Slot) -> Slot | None:
    """Returns what a failed slot would have held without the write that failed, if known."""
    conclude(slot)
    return slot.fallback


def fallback_inputs(inputs: Sequence[Slot], error: pb.Error) -> list[Slot] | None:
    """Returns an op's inputs as they would be without the write that caused `error`, if any."""
    found = [
        slot if slot.error is None or slot.error.origin != error.origin else fallback_of(slot)
        for slot in inputs
    ]
    known = [slot for slot in found if slot is not None and slot.done]
    return known if len(known) == len(inputs) else None


def restore(slots: dict[int, Slot], origin: int) -> None:
    """Gives the handles that writes made, and that have the error `origin`, their fallbacks."""
    for handle, slot in list(slots.items()):
        if slot.restorable and not (slot.ok or slot.stored):
            slots[handle] = _restored(slot, origin)


def _restored(slot: Slot, origin: int) -> Slot:
    """Makes the slot that replaces `slot` for ops to come. Those that are queued keep the old."""
    result = Slot()
    result.restorable = True

    def fill(done: Slot) -> None:
        fallback = fallback_of(done)
        if fallback is not None and done.error is not None and done.error.origin == origin:
            fallback.when_done(copy)
        else:
            copy(done)

    def copy(source: Slot) -> None:
        result.fallback, result.restorable = source.fallback, source.restorable
        if source.error is not None:
            result.fail(source.error)
        else:
            result.take_value(source)

    slot.when_done(fill)
    return result


def all_concluded(slots: Sequence[Slot]) -> Slot:
    """Returns a slot that is done once these are, and any failed write has been reported."""
    result, remaining = Slot(), list(range(len(slots)))

    def count(done: Slot) -> None:
        conclude(done)
        if remaining.pop() == 0:
            result.succeed(None)

    for slot in slots:
        slot.when_done(count)
    return result
