"""Letting queued work finish as a context closes."""

import contextlib

from teletensor._remote.link.link import Link
from teletensor._remote.link.states import State
from teletensor._remote.link.waits import Waits, about_executor
from teletensor._remote.tensors.copies import Copies
from teletensor._wire import worker_pb2 as pb
from teletensor._wire.errors import DeadlineExceededError, Error

# How long `close` lets queued ops run, so that their errors are not lost. It is short, so that an
# endless loop is stopped within a second.
_LAST_OPS_SECONDS = 0.5
_COPY_SECONDS = 2.0  # How long it waits for a copy that an update needs, once that can begin.


def drain(waits: Waits, copies: Copies, *, finish_effects: bool) -> bool:
    """Gives queued ops a moment, after waiting for those with no output if `finish_effects`.

    Returns whether the ops with no output are known to have finished.
    """
    # A stalled link may be well by now. It is the wait that makes it try.
    links = [each for each in waits.links if each.status.state in (State.CONNECTED, State.STALLED)]
    is_complete = not any(link.has_effects for link in links)
    with contextlib.suppress(Error):
        if finish_effects:
            is_complete = _finish_effects(waits, copies, links)
        waits.ask([about_executor(link, pb.WAIT) for link in links], _LAST_OPS_SECONDS)
        is_complete = True
    return is_complete


def _finish_effects(waits: Waits, copies: Copies, links: list[Link]) -> bool:
    """Waits for ops with no output. Returns False if no worker is working toward what they need."""
    updating = [link for link in links if link.has_effects]
    fences = [about_executor(link, pb.SETTLE) for link in updating]
    # The SETTLE says that we are closing, so that a loop does not hold up the FINISH.
    everything = [about_executor(link, ask) for link in links for ask in (pb.SETTLE, pb.FINISH)]
    while any(answer.blocked for answer in waits.ask(fences)):
        if not any(link.awaited for link in links):
            return False
        # One may be waiting for a result that another is still computing.
        copies_ended = copies.ended
        waits.ask(everything)
        with contextlib.suppress(DeadlineExceededError):
            waits.ask([about_executor(link, pb.WAIT) for link in updating], _COPY_SECONDS)
            return True
        if copies.ended == copies_ended:
            return False
    return True
