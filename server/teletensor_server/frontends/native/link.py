"""The worker's end of a context's link. It outlives the streams that carry it.

Each stream has two threads. The reader calls `Link.receive` with each batch, which queues its work.
The writer stays in `Link.write`, and turns what is posted to the outbox into numbered replies. The
sequencer keeps each reply until it is acknowledged, so a later stream can send it again.
"""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.bell import Bell
from teletensor._wire.sequencer import Sequencer
from teletensor_server.frontends.native.batches import BatchReader
from teletensor_server.frontends.native.copies import CopyInstructions
from teletensor_server.frontends.native.definitions import Definitions
from teletensor_server.frontends.native.outbox import Outbox
from teletensor_server.peers.connections import Peers
from teletensor_server.policy.limits import REPLY_WINDOW_BYTES
from teletensor_server.state.context import Context

# How long an ack waits for a reply to ride on, and how often blocked executors are looked for.
_TICK_SECONDS = 0.1
# The reader itself answers a batch this small, which saves waking two threads.
_QUICK_BATCH_BYTES = 512
# So little that is unacknowledged fits the socket's buffer, and a send cannot block.
_QUICK_REPLY_BYTES, _QUICK_REPLIES = 16 << 10, 64


@dataclass(eq=False)
class Stream:
    """One call that carries a link. The one with the highest epoch is current."""

    epoch: int
    send: Callable[[bytes], object]  # It does nothing once the stream has broken.
    path: str  # What carries it, for `teletensor status`.
    bell: Bell = field(default_factory=Bell)
    sending: threading.Lock = field(default_factory=threading.Lock)


class Link:
    """Applies each of a context's batches exactly once, and sends its replies in order."""

    def __init__(self, context: Context, outbox: Outbox, reader: BatchReader) -> None:
        self._context, self._outbox, self._reader = context, outbox, reader
        self._sequencer = Sequencer()
        self._lock = threading.Lock()  # Guards the sequencer.
        self._collecting = threading.Lock()  # Replies are numbered in the order they are made.
        self._highest_epoch = 0
        self._stream: Stream | None = None
        self._ticking = self._held_back = False
        # Reading a value from a GPU waits for all its kernels.
        self._quick_bytes = 0 if context.engine.has_gpu else _QUICK_BATCH_BYTES
        context.on_end += (self._outbox.discard, lambda: self._outbox.bell.ring())

    def attach(self, stream: Stream) -> bool:
        """Makes `stream` the current one and greets the client. False if a later one came first."""
        with self._context.lock, self._lock:
            if stream.epoch <= self._highest_epoch:
                return False
            self._stream, self._highest_epoch = stream, stream.epoch
            self._context.connected, self._context.path = True, stream.path
            self._sequencer.restart()
            greeting = self._sequencer.acknowledge(pb.Reply())
            replaced, self._outbox.bell = self._outbox.bell, stream.bell
        replaced.ring()
        self._send(stream, greeting)
        return True

    @property
    def idle(self) -> bool:
        """Whether it has nothing to send, or no stream to send it on."""
        return self._stream is None or not self._outbox.backlog

    def detach(self, stream: Stream | None = None) -> None:
        """Ends that stream, or else the current one."""
        with self._lock:
            if stream in (self._stream, None):
                self._stream = None
                self._context.connected = False
        self._outbox.bell.ring()

    def receive(self, stream: Stream, message: bytes) -> None:
        """Applies a batch, unless it is a repeat, and starts its executors.

        For a small batch it may run the ops and send the reply itself.
        """
        context, outbox, size = self._context, self._outbox, len(message)
        batch = pb.Batch.FromString(message)
        with context.lock:
            if not self._carries(stream):
                return
            context.lease.renew()
            context.activity.bytes["link_in"] += size
            with self._lock:
                fresh = self._take_in(batch, message)
                # The writer may be asleep with no time limit.
                if self._sequencer.ack_urgent or self._held_back or (fresh and not self._ticking):
                    outbox.bell.ring()
            if not fresh:
                return
            quick = outbox.muted = size <= self._quick_bytes
            executors, asked = self._reader.apply(batch)
        for executor in executors:
            if not (quick and asked and executor.run_here()):
                executor.wake()
        if quick:
            outbox.muted = False
            if outbox.has_items and not self._answer_here(stream):
                outbox.bell.ring()

    def _take_in(self, batch: pb.Batch, message: bytes) -> bool:
        """Says whether a batch is new. From now on it may be acknowledged."""
        return self._sequencer.receive(batch, len(message))

    def _give_out(self, reply: pb.Reply) -> None:
        """Numbers a reply. From now on it may be sent."""
        self._sequencer.send(reply)

    def _answer_here(self, stream: Stream) -> bool:
        """Sends a reply from the reader's thread, if that cannot block.

        It returns whether that leaves the writer nothing to do.
        """
        sequencer = self._sequencer
        if not stream.sending.acquire(blocking=False):
            return False
        try:
            self._collect(quick_only=True)
            with self._lock:
                full = sequencer.kept_bytes > _QUICK_REPLY_BYTES or sequencer.kept > _QUICK_REPLIES
                if full or not self._carries(stream):
                    return False
                message = sequencer.next_to_write()
                more = sequencer.unwritten
            if message is not None:
                self._send(stream, message)
        finally:
            stream.sending.release()
        return not (more or self._outbox.has_items)

    def write(self, stream: Stream) -> None:
        """Sends replies for as long as the stream is the current one."""
        since = time.monotonic()
        while self._carries(stream):
            self._collect()
            overdue = self._ticking and time.monotonic() - since >= _TICK_SECONDS
            sent = self._send_next(stream, overdue)
            if sent or overdue or not self._ticking:
                since = time.monotonic()
            if not sent:
                self._wait(stream, overdue)
        with stream.sending:  # The reader's last reply must have left before the stream closes.
            if self._context.ended is not None:
                self._outbox.discard()
                stream.send(pb.Reply(lost=self._context.ended).SerializeToString())

    def _carries(self, stream: Stream) -> bool:
        """Whether `stream` is still the current one, of a context that is still open."""
        return stream is self._stream and self._context.ended is None

    def _send(self, stream: Stream, message: bytes) -> None:
        self._context.activity.bytes["link_out"] += len(message)
        stream.send(message)

    def _collect(self, *, quick_only: bool = False) -> None:
        """Makes the outbox's items into the next reply, unless too much is unacknowledged."""
        if not self._collecting.acquire(blocking=not quick_only):
            return
        try:
            if self._sequencer.kept_bytes <= REPLY_WINDOW_BYTES:
                reply = self._outbox.collect(quick_only=quick_only)
                if reply is not None:
                    with self._lock:
                        self._give_out(reply)
        finally:
            self._collecting.release()

    def _send_next(self, stream: Stream, overdue: bool) -> bool:
        """Sends the next reply, or an ack that is urgent or `overdue`. Says whether it did."""
        sequencer = self._sequencer
        with stream.sending:
            with self._lock:
                if not self._carries(stream):
                    return False
                message = sequencer.next_to_write()
                if message is None and (sequencer.ack_urgent or (sequencer.ack_owed and overdue)):
                    message = sequencer.acknowledge(pb.Reply())
            if message is not None:
                self._send(stream, message)
        return message is not None

    def _wait(self, stream: Stream, overdue: bool) -> None:
        """Sleeps until there may be something to send, or until the next tick."""
        with self._lock:
            if not self._carries(stream):
                return
            # The client reads too slowly, or not at all.
            self._held_back = self._sequencer.kept_bytes > REPLY_WINDOW_BYTES
            if self._outbox.has_items and not self._held_back:
                return
            # Keep ticking for a while after the last reply, so that a busy link needs no wake.
            self._ticking = not overdue or self._sequencer.ack_owed or self._outbox.needs_ticks
            timeout = _TICK_SECONDS if self._ticking else None
        stream.bell.wait(timeout)


def new_link(peers: Peers, context: Context) -> Link:
    """Makes a context's link, with the parts that read its batches and make its replies."""
    outbox, definitions = Outbox(context.engine), Definitions(context)
    copies = CopyInstructions(context, outbox, peers, definitions.routes)
    return Link(context, outbox, BatchReader(context, outbox, definitions, copies))
