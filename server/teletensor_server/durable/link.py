"""A link that logs each batch before it is acknowledged, and each reply before it is sent.

A restored link so goes on with the same numbers, and to its client the restart is only a broken
connection. What a replay would tell the client a second time is left out.
"""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.errors import WorkerLostError
from teletensor._wire.sequencer import Sequencer
from teletensor_server.durable import state_pb2 as sp
from teletensor_server.durable.batches import DurableReader
from teletensor_server.durable.context import DurableContext
from teletensor_server.durable.queued_work import NotNow
from teletensor_server.durable.slot_graphs import Decoder, Encoder
from teletensor_server.frontends.native.link import Link
from teletensor_server.frontends.native.outbox import Outbox
from teletensor_server.peers.connections import Peers

_FailureKey = tuple[int, bool, int, int]
_LOCK_SECONDS = 1.0


def _key_of(failure: pb.Failure) -> _FailureKey:
    return failure.op, failure.undone, failure.error.origin, failure.error.code


class _Outbox(Outbox):
    """Keeps what it has been given until that is in a reply, so that a snapshot can have it."""

    def __init__(self, context: DurableContext) -> None:
        super().__init__(context.engine)
        self._context = context
        self.told: set[_FailureKey] = set()  # By the last engine.
        self._failures: dict[_FailureKey, pb.Failure] = {}
        self._reports: dict[int, pb.ImportReport] = {}
        self._ended_copies: set[int] = set()

    def op_failed(self, failure: pb.Failure) -> None:
        if (key := _key_of(failure)) in self.told:
            self.told.discard(key)
        else:
            self._failures[key] = failure
            super().op_failed(failure)

    def import_report(self, report: pb.ImportReport) -> None:
        if not report.unreachable:  # A restored import tries its source again.
            self._reports[report.handle] = report
        super().import_report(report)

    def received(self, id: int, size: float) -> None:
        self._ended_copies.add(id)
        super().received(id, size)

    def timed(self, timings: pb.Timings) -> None:
        if not self._context.is_replaying:
            super().timed(timings)

    def note_told(self, reply: pb.Reply) -> None:
        if self._failures:
            for failure in reply.failures:
                self._failures.pop(_key_of(failure), None)
        if self._reports:
            for report in reply.imports:
                self._reports.pop(report.handle, None)
        if self._ended_copies:
            self._ended_copies.difference_update(reply.received)

    def untold(self) -> pb.Reply:
        failures, reports = self._failures.copy().values(), self._reports.copy().values()
        return pb.Reply(failures=failures, imports=reports, received=self._ended_copies.copy())

    def tell(self, untold: pb.Reply) -> None:
        for failure in untold.failures:
            self.op_failed(failure)
        for report in untold.imports:
            self.import_report(report)
        for id in untold.received:
            self.received(id, 0)


class DurableLink(Link):
    """The link of a context that a state folder keeps."""

    _outbox: _Outbox
    _reader: DurableReader

    def __init__(self, context: DurableContext, peers: Peers) -> None:
        outbox = _Outbox(context)
        super().__init__(context, outbox, DurableReader(context, outbox, peers))
        self._history = context.ledger.history
        self._is_restored = False

    def _take_in(self, batch: pb.Batch, message: bytes) -> bool:
        sequencer = self._sequencer
        if self._is_restored and (
            batch.number > sequencer.received + 1 or batch.ack > sequencer.sent
        ):
            why = "it restarted, and the end of the context's log was missing, as after a power cut"
            raise WorkerLostError(why, "")
        if not sequencer.receive(batch, len(message)):
            return False
        if batch.HasField("attach"):  # It has the context's key.
            batch.ClearField("attach")
            message = batch.SerializeToString()
        self._history.append(sp.Record(batch=message))  # No ack can leave under this lock.
        return True

    def _give_out(self, reply: pb.Reply) -> None:
        self._history.append(sp.Record(reply=self._sequencer.send(reply)))
        self._outbox.note_told(reply)
        for answer in reply.answers:
            self._reader.questions.pop(answer.request, None)

    # ---- Snapshots ----

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keeps batches, uploads, imports and replies out until the block ends."""
        with locked(self._context.lock), locked(self._collecting), self._lock:
            yield

    def save(self, into: sp.Context, encoder: Encoder) -> None:
        self._reader.save(into, encoder)
        into.received, into.acknowledged, into.replies[:] = self._sequencer.state()
        into.untold.CopyFrom(self._outbox.untold())

    def restore(self, saved: sp.Context, slots: Decoder, records: Sequence[sp.Record]) -> None:
        """Takes in a snapshot. `records` are those that will be applied after it."""
        self._is_restored = True
        self._sequencer = Sequencer(saved.received, saved.acknowledged, saved.replies)
        for reply in (pb.Reply.FromString(each.reply) for each in records if each.reply):
            self._reader.answered.update(each.request for each in reply.answers)
            self._outbox.told.update(map(_key_of, reply.failures))
        self._outbox.tell(saved.untold)
        self._reader.restore(saved, slots)

    def apply_logged(self, record: sp.Record) -> None:
        """Takes in a logged batch or reply as the last engine did."""
        if record.HasField("reply"):
            self._sequencer.send(pb.Reply.FromString(record.reply))
        else:
            self._sequencer.receive(batch := pb.Batch.FromString(record.batch), len(record.batch))
            self._reader.apply(batch)

    def end_restore(self) -> None:
        self._reader.answered = Counter()
        for executor in self._context.executors.values():
            self._outbox.credit_returned(executor)
            executor.wake()


@contextmanager
def locked(lock: "threading.Lock | threading.RLock") -> Iterator[None]:
    """Holds one of a snapshot's many locks, and gives up sooner than risk a deadlock."""
    if not lock.acquire(timeout=_LOCK_SECONDS):
        raise NotNow("a lock is busy")
    try:
        yield
    finally:
        lock.release()
