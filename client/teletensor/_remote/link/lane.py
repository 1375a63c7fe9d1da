"""Lanes: each is one executor's share of one link."""

import contextlib
import threading
from typing import TYPE_CHECKING

from teletensor._remote.link.ids import new_id
from teletensor._remote.link.reconnect import POLL_SECONDS
from teletensor._remote.link.stalls import recorded
from teletensor._wire import worker_pb2 as pb

if TYPE_CHECKING:
    from teletensor._remote.tensors.worker import Worker

_BATCH_OPS = 256


class Lane:
    def __init__(self, worker: "Worker", *, stop_on_error: bool) -> None:
        self.id = new_id()
        self.worker = worker
        self.stop_on_error = stop_on_error
        # Credit: taken, and given back. An op calls `pace` first if `spent` has reached `limit`.
        self.spent = self.limit = self._returned = 0
        self._written_off = 0  # What no worker is going to report, as it was lost.
        self._credit_came = threading.Lock()  # Unlocked: look again.
        # Ops with no output: queued, and known to have finished.
        self.effects = self.settled = 0
        self.cancels = 0
        # `Failures` keeps these.
        self.failed_effects: list[pb.Failure] = []
        self.stopped_by: pb.Failure | None = None
        self.cleared_at = 0
        worker.link.lanes[self.id] = self

    def __del__(self) -> None:
        link = self.worker.link
        if link.profiles:
            link.freed_lanes.append((self.id, self.spent))
        link.post(self.id)

    def pace(self) -> None:
        """Sends a full batch, and waits if the worker is too far behind."""
        link = self.worker.link
        link.check()
        if self.spent and len(link.filling) <= 2:  # With more, see `Link._linger`.
            link.flush()
        if self.spent - self._returned >= link.credit:
            recorded("credit", self._wait_for_credit)
        self.limit = min(self._returned + link.credit, self.spent + _BATCH_OPS)

    def _wait_for_credit(self) -> None:
        link, waits = self.worker.link, self.worker.waits
        waits.flush()
        patience = waits.patience()
        while self.spent - self._returned >= link.credit:
            self._credit_came.acquire(timeout=POLL_SECONDS)
            patience.check([link])

    def credit_returned(self, total: int) -> None:
        self._returned = max(self._returned, self._written_off + total)
        with contextlib.suppress(RuntimeError):
            self._credit_came.release()

    def start_again(self) -> None:
        """For a new context, which counts from 0."""
        self._written_off = self.spent
        self.credit_returned(0)

    def refund(self, amount: int) -> None:
        self._written_off += amount
        self.credit_returned(0)
