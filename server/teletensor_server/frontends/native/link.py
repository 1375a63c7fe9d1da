"""The worker's end of a context's link. It outlives the streams that carry it."""

import threading
import time
from collections.abc import Iterator

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.sequencer import Sequencer
from teletensor_server.frontends.native.batches import BatchReader
from teletensor_server.frontends.native.outbox import Outbox
from teletensor_server.peers.pulls import Peers
from teletensor_server.policy.limits import REPLY_WINDOW_BYTES
from teletensor_server.state.context import Context

# How long an ack waits for a reply to ride on, and how often blocked executors are looked for.
_TICK_SECONDS = 0.1


class Link:
    def __init__(self, context: Context, peers: Peers) -> None:
        self._context = context
        self._outbox = context.listener = Outbox(context.engine)
        self._reader = BatchReader(context, self._outbox, peers)
        self._sequencer = Sequencer()
        self._lock = threading.Lock()  # Guards the sequencer.
        self._writer = threading.Lock()  # A fenced stream's writer may still be in the outbox.
        self._highest_epoch = 0
        self._epoch: int | None = None
        self._ticking = self._held_back = False
        self._acknowledged = threading.Event()
        context.on_end += (self._outbox.discard, self._outbox.wake)

    def attach(self, epoch: int) -> bool:
        """Makes `epoch` the current stream, unless a later one came first."""
        with self._context.lock, self._lock:
            if epoch <= self._highest_epoch:
                return False
            self._epoch = self._highest_epoch = epoch
            self._context.connected = True
            self._sequencer.restart()
        self._outbox.wake()
        return True

    @property
    def idle(self) -> bool:
        return self._epoch is None or not self._outbox.backlog

    def detach(self, epoch: int | None = None) -> None:
        """Ends that stream, or else the current one."""
        with self._lock:
            if epoch in (self._epoch, None):
                self._epoch = None
                self._context.connected = False
        self._outbox.wake()

    def receive(self, epoch: int, batch: pb.Batch, size: int) -> None:
        context = self._context
        with context.lock:
            if epoch != self._epoch or context.ended is not None:
                return
            context.last_heard = time.monotonic()
            context.activity.bytes["link_in"] += size
            with self._lock:
                fresh = self._sequencer.receive(batch, size)
                # The writer may be asleep with no time limit.
                wake = self._sequencer.ack_urgent or (fresh and not self._ticking)
                if self._held_back:
                    self._acknowledged.set()
            if fresh:
                self._reader.apply(batch)
        if wake:
            self._outbox.wake()

    def replies(self, epoch: int) -> Iterator[bytes]:
        """The messages of one stream. The first says at once that it is attached."""
        with self._lock:
            message: bytes | None = self._sequencer.acknowledge(pb.Reply())
        while message is not None:
            self._context.activity.bytes["link_out"] += len(message)
            yield message
            with self._writer:
                message = self._next(epoch)
        if self._context.ended is not None:
            self._outbox.discard()
            yield pb.Reply(lost=self._context.ended).SerializeToString()

    def _next(self, epoch: int) -> bytes | None:
        sequencer = self._sequencer
        reply = None
        since = time.monotonic()
        while True:
            with self._lock:
                if reply is not None:
                    sequencer.send(reply)
                if epoch != self._epoch or self._context.ended is not None:
                    return None
                if (message := sequencer.next_to_write()) is not None:
                    return message
                overdue = self._ticking and time.monotonic() - since >= _TICK_SECONDS
                if sequencer.ack_urgent or (sequencer.ack_owed and overdue):
                    return sequencer.acknowledge(pb.Reply())
                if overdue or not self._ticking:
                    since = time.monotonic()
                # Keep ticking for a while after the last reply, so that a busy link needs no wake.
                self._ticking = not overdue or sequencer.ack_owed or self._outbox.settling
                timeout = _TICK_SECONDS if self._ticking else None
                self._held_back = sequencer.kept_bytes > REPLY_WINDOW_BYTES
                if self._held_back:
                    self._acknowledged.clear()
            if self._held_back:  # The client reads too slowly, or not at all.
                reply = None
                self._acknowledged.wait(_TICK_SECONDS)
            else:
                reply = self._outbox.collect(timeout)
