"""Lanes: each is the counters of one executor's share of one link."""

from collections.abc import Callable

from teletensor._remote.link.ids import new_id
from teletensor._wire import worker_pb2 as pb


class Lane:
    """Counts an executor's credit and unfinished updates on one worker. `Link.new_lane` makes one.

    An op takes one credit, and an upload several. The worker gives them back as it finishes the
    work, so `in_use` says how far ahead of it the program is. The program's threads write `spent`,
    and the link's threads the rest, so no count needs a lock.
    """

    def __init__(self, on_free: Callable[[int, int], None], *, stop_on_error: bool) -> None:
        self.id = new_id()
        self.stop_on_error = stop_on_error
        self._on_free = on_free
        self.spent = 0  # All the credit that the program has ever taken.
        self.limit = 0  # An op calls `Waits.pace` first if `spent` has reached this.
        self.sent = 0  # The part of `spent` that has gone into batches for the current context.
        self.returned = 0  # The part of `spent` that has come back.
        self._written_off = 0  # The part of `returned` that the current context knows nothing of.
        # Ops with no output, and writes: how many were queued, and are known to have finished.
        self.effects = self.settled = 0
        self.cancels = 0
        # `Failures` keeps these.
        self.failed_effects: list[pb.Failure] = []
        self.stopped_by: pb.Failure | None = None
        self.cleared_at = 0

    def __del__(self) -> None:
        self._on_free(self.id, self.spent)

    @property
    def in_use(self) -> int:
        """The credit of the work that is queued and not known to have finished."""
        return self.spent - self.returned

    def note_progress(self, total: int) -> None:
        """The current context has returned `total` credit since it began."""
        self.returned = max(self.returned, self._written_off + total)

    def refund(self, amount: int) -> None:
        """Gives back the credit of work that will never be sent."""
        self._written_off += amount
        self.returned += amount

    def write_off_sent(self) -> None:
        """Gives back what a lost context was sent. What was not sent is still owed by the next."""
        self._written_off += self.sent
        self.sent, self.returned = 0, self._written_off
