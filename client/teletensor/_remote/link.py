"""The client's end of the link to one worker. It knows nothing of gRPC."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Protocol

from teletensor._remote.encoder import Encoder, Item
from teletensor._wire import worker_pb2 as pb
from teletensor._wire.errors import Error, WorkerLostError
from teletensor._wire.sequencer import Sequencer

if TYPE_CHECKING:
    from teletensor._remote.lane import Lane

_LINGER_SECONDS = 0.001
_MAX_ITEMS = 2048  # In one batch, so that the worker can start before it has read them all.
_HEARTBEAT_SECONDS = 5.0


class Listener(Protocol):
    """Its methods run on the link's reader, and must not block."""

    def op_failed(self, lane: "Lane | None", failure: pb.Failure) -> None: ...

    def import_reported(self, report: pb.ImportReport) -> None: ...


class Link:
    """Any thread, and any finalizer, queues work with `post`.

    That is a single call into C, so Ctrl-C cannot leave half an op, and it takes no lock that a
    finalizer could deadlock on. All else happens on the stream's threads, which get no signals.
    """

    listener: Listener

    def __init__(self, name: str, address: str, key: bytes, opened: pb.OpenReply) -> None:
        self.name = name
        self.address = address
        self.key = pb.ContextKey(incarnation=opened.incarnation, key=key)
        self.credit = opened.credit
        self._inbox: SimpleQueue[Item] = SimpleQueue()
        self.post = self._inbox.put
        self.requests: dict[int, Callable[[pb.Answer], None]] = {}
        self.lanes: weakref.WeakValueDictionary[int, Lane] = weakref.WeakValueDictionary()
        self.ops = self.bytes_sent = self.bytes_received = 0
        self.down: str | None = None  # Why no stream is attached.
        self.awaited: list[Link] = []  # The sources of copies that this worker cannot pull.
        self.has_effects = False  # An op with no output has been queued.
        self.ended: Callable[[], Error] | None = None  # Makes the error for any further use.
        self._heartbeat = min(_HEARTBEAT_SECONDS, opened.lease_seconds / 4 or _HEARTBEAT_SECONDS)
        self._encoder = Encoder()
        self._sequencer = Sequencer()
        self._epoch = 0
        self._lock = threading.Lock()  # Guards the sequencer.
        self._writer = threading.Lock()  # A replaced stream's writer may still be in the inbox.
        self._hurry = threading.Lock()  # Unlocked: send without lingering.
        self._hurry.acquire()

    def flush(self) -> None:
        if self._hurry.locked():
            with contextlib.suppress(RuntimeError):  # Another thread was quicker.
                self._hurry.release()

    def check(self) -> None:
        if self.ended is not None:
            raise self.ended()

    def end(self, error: Callable[[], Error]) -> None:
        self.ended = error
        for reference in self.lanes.valuerefs():
            if lane := reference():
                lane.limit = 0  # So that its next op checks.
        self.post(None)

    def lose(self, why: str) -> None:
        message = f"worker {self.name} at {self.address} lost this context's tensors: {why}"
        if self.ended is None:
            self.end(lambda: WorkerLostError(message, self.address))

    def new_stream(self) -> Iterator[bytes]:
        """The messages of a stream that replaces the last one."""
        with self._lock:
            self._epoch += 1
            self._sequencer.restart()
            attach = pb.Attach(context=self.key, epoch=self._epoch)
            first = self._sequencer.acknowledge(pb.Batch(attach=attach))
        return self._messages(first, attach.epoch)

    def stream_ended(self, reason: str) -> None:
        self.down = reason
        with self._lock:
            self._epoch += 1
        self.post(None)

    def _messages(self, message: bytes | None, epoch: int) -> Iterator[bytes]:
        while message is not None:
            self.bytes_sent += len(message)
            yield message
            with self._writer:
                message = self._next_message(epoch)

    def _next_message(self, epoch: int) -> bytes | None:
        sequencer = self._sequencer
        batches: list[pb.Batch] | None = []
        while True:
            with self._lock:
                for batch in batches or ():
                    sequencer.send(batch)
                if epoch != self._epoch or self.ended is not None:
                    return None
                if (message := sequencer.next_to_write()) is not None:
                    return message
                if batches is None or sequencer.ack_urgent:
                    return sequencer.acknowledge(pb.Batch())  # This also renews the lease.
            batches = self._gather()

    def _gather(self) -> list[pb.Batch] | None:
        """Waits for something to be posted. None if it is time for a heartbeat."""
        try:
            items = [self._inbox.get(timeout=self._heartbeat)]
        except Empty:
            return None
        self._hurry.acquire(timeout=_LINGER_SECONDS)
        waiting, take = self._inbox.qsize(), self._inbox.get_nowait
        items += [take() for _ in range(min(waiting, _MAX_ITEMS))]
        if waiting > _MAX_ITEMS:
            self.flush()
        try:
            return self._encoder.encode(items)
        except Exception as error:  # What was taken is gone, so nothing after it can be trusted.
            self.lose(f"the client could not encode a batch: {error!r}")
            return []

    def receive(self, message: bytes) -> None:
        self.bytes_received += len(message)
        reply = pb.Reply.FromString(message)
        if reply.HasField("lost"):
            self.lose(reply.lost.message)
            return
        self.down = None
        with self._lock:
            fresh = self._sequencer.receive(reply, len(message))
            if self._sequencer.ack_urgent:
                self.post(None)
        if not fresh:
            return
        for failure in reply.failures:
            self.listener.op_failed(self.lanes.get(failure.executor), failure)
        for progress in reply.progress:
            if lane := self.lanes.get(progress.executor):
                lane.credit_returned(progress.returned)
        for report in reply.imports:
            self.listener.import_reported(report)
        for answer in reply.answers:
            if deliver := self.requests.pop(answer.request, None):
                deliver(answer)
