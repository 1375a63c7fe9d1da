"""The client's end of the link to one worker: a state machine that knows nothing of gRPC.

The program posts items. A driver (`transport/driver.py`, or a test) tells the link what happens on
the network, and sends the bytes that it is given:

    open_stream ─▶ gather, next_message, heartbeat ─▶ bytes out
                   receive ◀─ bytes in
    stream_ended ─▶ and if the context is lost: stand_in, open_failed, opened

The link reads no clock and starts no thread. Only `gather` and `stand_in` can wait, for the
program to post, and for no longer than the driver says.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from teletensor._remote.link.encoder import Encoder
from teletensor._remote.link.failures import Failures
from teletensor._remote.link.ids import new_id
from teletensor._remote.link.inbox import Inbox
from teletensor._remote.link.items import Control, Halt, Item, effects_in
from teletensor._remote.link.lane import Lane
from teletensor._remote.link.recovery import Recovery
from teletensor._remote.link.states import WITHOUT_CONTEXT, Event, Fault, State, Status
from teletensor._wire import worker_pb2 as pb
from teletensor._wire.bell import Bell, Bells
from teletensor._wire.errors import Error, WorkerLostError, encode_error
from teletensor._wire.protocol import CHUNK_BYTES, MESSAGE_TARGET_BYTES
from teletensor._wire.sequencer import Sequencer

_HEARTBEAT_SECONDS = 5.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.01, 0.5
_MAX_LOSSES = 16
# A batch that a proxy refuses holds up all behind it, where an upload would only fail. So there,
# batches keep well under nginx's default limit of 1 MiB.
_BYTES_PAST_A_PROXY = 256 << 10
# A stream is fruitless if the worker answered on it, and it broke with nothing getting through.
# After this many in a row, an answer is no longer proof that a stream works.
FRUITLESS_UNTIL_DOUBTED = 3
# And after this many, the batch is held back until the program waits.
FRUITLESS_UNTIL_STALLED = 16

TimingListener = Callable[["Link", pb.Timings], None]


class Listener(Protocol):
    """Hears what concerns other links too. It is called on the reader, and must not block."""

    def import_reported(self, report: pb.ImportReport) -> None: ...

    def copies_ended(self, handles: Sequence[int]) -> None: ...

    def context_lost(self, link: "Link") -> None: ...


class LostHandleError(WorkerLostError):
    """A handle went with its context. `wire` has the origin that marks the loss as seen."""

    def __init__(self, wire: pb.Error) -> None:
        super().__init__(wire.message, wire.address)
        self.wire = wire


@dataclass(slots=True)
class Traffic:
    """Totals for one worker, large values included."""

    ops: int = 0
    bytes_sent: int = 0
    bytes_received: int = 0


@dataclass(eq=False)
class Stream:
    """One of the connections that carry a link in turn."""

    attach: bytes  # Its first message.
    # Nothing more is sent until the worker has answered. If that has lost the context, what is not
    # yet in a batch can then go to the next one. A link's first stream need not wait.
    may_send: bool
    is_answered: bool = False
    is_fruitful: bool = False  # A numbered message has got through, in either direction.
    told_lost: str | None = None
    bell: Bell = field(default_factory=Bell)  # Wakes its sender, while that may not send.


class Link:
    """Turns posted items into numbered batches, and replies into answers, failures and credit.

    The program's threads call only what takes no lock: Ctrl-C could leave one held. The driver's
    threads get no signals. They take `_sending` and then `_sequencing`, in that order.
    """

    def __init__(
        self,
        name: str,
        address: str,
        key: bytes,
        opened: pb.OpenReply,
        failures: Failures,
        listener: Listener,
        filling: set[Inbox],
        *,
        is_proxied: bool = False,
    ) -> None:
        # A value up to this size rides in a batch.
        self.inline_bytes = _BYTES_PAST_A_PROXY if is_proxied else CHUNK_BYTES
        self._batch_bytes = _BYTES_PAST_A_PROXY if is_proxied else MESSAGE_TARGET_BYTES
        self.name, self.address = name, address  # For messages.
        self.status = Status(State.CONNECTED)  # Only `_move` changes it.
        self.inbox = Inbox(filling)
        self.post: Callable[[Item], None] = self.inbox.post
        self.requests: dict[int, Callable[[pb.Answer], None]] = {}  # Who takes each answer.
        self.traffic = Traffic(bytes_received=opened.ByteSize())
        self.has_effects = False  # An op with no output has been queued.
        self.awaited: dict[int, tuple[Link, ...]] = {}  # Unfinished copies' sources, by handle.
        self.watchers = Bells()  # Rung when its state, its credit or a copy changes.
        self.recovery: Recovery | None = None  # From the latest loss.
        self.on_wait: Callable[[], None] = lambda: None  # Called again and again during a wait.
        self.timing_listeners: list[TimingListener] = []
        self.freed_lanes: list[tuple[int, int]] = []  # Ids and credit spent, while it is timed.
        self._failures, self._listener = failures, listener
        self._lanes: weakref.WeakValueDictionary[int, Lane] = weakref.WeakValueDictionary()
        self._losses: list[pb.Loss] = []
        self._stream: Stream | None = None
        self._epoch = 0
        self._failed_attempts = self._fruitless = 0  # In a row.
        self._sending = threading.Lock()  # A replaced stream's sender may still be in the inbox.
        self._sequencing = threading.Lock()  # The sender and the reader share the sequencer.
        self._begin_context(key, opened)

    def _begin_context(self, key: bytes, opened: pb.OpenReply) -> None:
        self.key = pb.ContextKey(incarnation=opened.incarnation, key=key)
        self.opened = opened
        self.credit = opened.credit
        limits = filter(None, (opened.lease_seconds, opened.give_way_seconds))
        self.heartbeat_seconds = min([_HEARTBEAT_SECONDS, *(limit / 4 for limit in limits)])
        self._encoder = Encoder(self._batch_bytes)
        self._sequencer = Sequencer()
        self._is_probing = False  # The first unacknowledged batch is an empty one; see `_judge`.

    def _move(
        self, event: Event, fault: Fault | None = None, error: Callable[[], Error] | None = None
    ) -> None:
        while True:
            old = self.status
            new = old.after(event, fault, error)
            if self.status is old:  # No other thread can run between this test and the store.
                self.status = new
                break
        if new is not old:
            self.watchers.ring_all()
            if stream := self._stream:
                stream.bell.ring()

    # ---- For the program's threads ----

    @property
    def is_connected(self) -> bool:
        return self.status.state is State.CONNECTED

    @property
    def is_down(self) -> bool:
        """Whether it is not connected now, but may be again."""
        return self.status.fault is not None

    @property
    def is_lost(self) -> bool:
        """Whether the worker has no context for us at present."""
        return self.status.state in WITHOUT_CONTEXT

    @property
    def is_ended(self) -> bool:
        return self.status.error is not None

    @property
    def sources(self) -> set["Link"]:
        """The links of the workers from which this one has yet to receive a copy."""
        return set().union(*set(self.awaited.values()))

    def check(self) -> None:
        """Raises if the link has ended."""
        if (error := self.status.error) is not None:
            raise error()

    def has_lost(self, handle: int) -> bool:
        """Whether the handle's value went with an earlier context."""
        return self.recovery is not None and self.recovery.took(handle)

    def check_handle(self, handle: int) -> None:
        """Raises if the link has ended, or has lost the handle."""
        self.check()
        if self.recovery is not None and self.recovery.took(handle):
            raise LostHandleError(self.recovery.error)

    def note_uploaded(self, handle: int) -> None:
        """An upload has finished. If it began before a loss, it went to the next context."""
        if self.recovery is not None and self.recovery.took(handle):
            self.recovery.define(handle)

    def note_wait(self) -> None:
        """The program is waiting for this worker, so a batch that was held back is tried again."""
        if self.status.state is State.STALLED:
            self._fruitless = min(self._fruitless, FRUITLESS_UNTIL_DOUBTED)
            self._move(Event.WAIT)

    def ask_for_context(self) -> None:
        """Has a lost context reopened, for work that does not go through the inbox."""
        if self.status.state is State.LOST:
            self._move(Event.WORK)
            self.inbox.wake()

    def new_lane(self, *, stop_on_error: bool) -> Lane:
        """A lane for one more executor. The worker frees that when the lane is dropped."""
        lane = Lane(self._free_lane, stop_on_error=stop_on_error)
        self._lanes[lane.id] = lane
        return lane

    def _free_lane(self, id: int, spent: int) -> None:
        if self.timing_listeners:
            self.freed_lanes.append((id, spent))
        self.post(id)

    @property
    def lane_count(self) -> int:
        return len(self._lanes)

    def live_lanes(self) -> list[Lane]:
        return [lane for reference in self._lanes.valuerefs() if (lane := reference())]

    def set_timing_listeners(self, listeners: list[TimingListener]) -> None:
        """Has the worker time the ops posted from now on, unless `listeners` is empty."""
        self.timing_listeners = listeners
        self.post(Control(pb.PROFILE, int(bool(listeners))))
        if not listeners:
            self.freed_lanes.clear()

    def end(self, error: Callable[[], Error]) -> None:
        """Ends the link. Any later use raises `error()`."""
        self._move(Event.END, error=error)
        for lane in self.live_lanes():
            lane.limit = 0  # So that its next op checks.
        self.inbox.wake()

    def end_as_lost(self, why: str) -> None:
        """Ends the link, if it has not ended, for a loss from which it cannot recover."""
        if not self.is_ended:
            self.end(lambda: self._lost_error(why))

    def _lost_error(self, why: str) -> WorkerLostError:
        message = f"worker {self.name} at {self.address} lost this context's tensors: {why}"
        return WorkerLostError(message, self.address)

    # ---- For the driver, while there is a context ----

    @property
    def pause_seconds(self) -> float:
        """How long to leave before the next stream, or the next call to open a context."""
        doublings = min(max(self._failed_attempts - 1, 0), 16)
        return min(_FIRST_PAUSE_SECONDS * (1 << doublings), _LONGEST_PAUSE_SECONDS)

    def open_stream(self) -> Stream:
        """Begins a stream, which will carry again whatever the worker has not acknowledged."""
        with self._sequencing:
            self._epoch += 1
            self._sequencer.restart()
            attach = pb.Batch(attach=pb.Attach(context=self.key, epoch=self._epoch))
            self._stream = Stream(self._sequencer.acknowledge(attach), may_send=self._epoch == 1)
        self._count_sent(self._stream.attach)
        return self._stream

    def carries(self, stream: Stream) -> bool:
        """Whether `stream` is still the one to use."""
        return stream is self._stream and self.status.error is None

    def _may_send(self, stream: Stream) -> bool:
        return self.carries(stream) and stream.may_send and self.status.state is not State.STALLED

    def gather(self, stream: Stream, seconds: float) -> bool:
        """Waits until `next_message` may have something new. Returns False after `seconds`."""
        with self._sending:
            if self._may_send(stream):
                return self.inbox.gather(seconds, linger=seconds > 0)
        return not self.carries(stream) or stream.bell.wait(seconds)

    def next_message(self, stream: Stream) -> bytes | None:
        """The next thing to send: a batch again, a batch of gathered items, or a due ack."""
        with self._sending:
            may_send = self._may_send(stream)
            batches = self._encode_gathered() if may_send and self.inbox.has_gathered else ()
            with self._sequencing:
                sequencer = self._sequencer
                for batch in batches:
                    sequencer.send(batch)
                message = sequencer.next_to_write() if may_send and stream is self._stream else None
                if message is None and sequencer.ack_urgent and self.carries(stream):
                    message = sequencer.acknowledge(pb.Batch())
        return None if message is None else self._count_sent(message)

    def _encode_gathered(self) -> list[pb.Batch]:
        try:
            return self._encoder.encode(self.inbox.take())
        except Exception as error:  # What was taken is gone, so nothing after it can be trusted.
            self.end_as_lost(f"the client could not encode a batch: {error!r}")
            return []

    def heartbeat(self, stream: Stream) -> bytes | None:
        """The message that renews the lease, for a stream that has been silent."""
        with self._sequencing:
            if not (self.carries(stream) and stream.may_send):
                return None
            return self._count_sent(self._sequencer.acknowledge(pb.Batch()))

    def _count_sent(self, message: bytes) -> bytes:
        size = len(message)
        self.traffic.bytes_sent += size
        return message

    def receive(self, stream: Stream, message: bytes) -> bool:
        """Takes a reply. Returns whether the stream goes on."""
        size = len(message)
        self.traffic.bytes_received += size
        reply = pb.Reply.FromString(message)
        if reply.HasField("lost"):
            stream.told_lost = reply.lost.message
            return False
        if reply.restoring:
            self._failures.restored[self.name] = self.address
        with self._sequencing:
            sequencer = self._sequencer
            unacknowledged = sequencer.kept
            is_fresh = sequencer.receive(reply, size)
            self._judge(stream, is_fresh, is_ack=sequencer.kept < unacknowledged)
            must_wake = sequencer.ack_urgent or self._is_probing
        if not stream.is_answered or must_wake:
            stream.is_answered = stream.may_send = True
            stream.bell.ring()
        if must_wake:
            self.inbox.wake()
        if is_fresh:
            self._act_on(reply)
        return True

    def _judge(self, stream: Stream, is_fresh: bool, *, is_ack: bool) -> None:
        """Decides whether a reply shows that its stream works.

        A doubted stream with nothing to send may be well, or may break at some reply every time. So
        it sends an empty batch. The ack of that comes behind any replies, and is proof unless it is
        a later stream's first answer.
        """
        if is_fresh or (is_ack and (stream.is_answered or not self._is_probing)):
            stream.is_fruitful, self._fruitless = True, 0
        if is_ack:
            self._is_probing = False
        if self._fruitless < FRUITLESS_UNTIL_DOUBTED:
            if self.status.fault is not None:
                self._failed_attempts = 0
                self._move(Event.WORKS)
        elif not self._sequencer.kept:
            self._sequencer.send(pb.Batch())
            self._is_probing = True

    def _act_on(self, reply: pb.Reply) -> None:
        """Answers come last, so that a wait learns of every failure that came before its end."""
        for failure in reply.failures:
            if failure.undone:
                self._failures.record_undone(self.post, failure)
            self._failures.record(self._lanes.get(failure.executor), failure)
        for progress in reply.progress:
            if lane := self._lanes.get(progress.executor):
                lane.note_progress(progress.returned)
        for report in reply.imports:
            self._listener.import_reported(report)
        if reply.received:
            self._listener.copies_ended(reply.received)
        for timings in reply.timings:
            kept = pb.Timings.FromString(timings.SerializeToString())  # Apart from its reply.
            for listener in self.timing_listeners:
                listener(self, kept)
        for answer in reply.answers:
            self._deliver(answer)
        self.watchers.ring_all()

    def _deliver(self, answer: pb.Answer) -> None:
        self._encoder.unanswered.discard(answer.request)
        if take := self.requests.pop(answer.request, None):
            take(answer)

    def close_stream(self, stream: Stream) -> None:
        """Stops using a stream. That is no fault by itself: the next may take a better path."""
        with self._sequencing:
            self._stream = None
        stream.bell.ring()
        self.inbox.wake()

    def stream_ended(self, stream: Stream, fault: Fault) -> None:
        """The stream is over, whether it broke or the worker said that the context is lost."""
        self.close_stream(stream)
        with self._sequencing:
            has_batch = self._sequencer.kept > int(self._is_probing)
        self._failed_attempts += 1
        if stream.told_lost is not None:
            self._move(Event.BREAK, Fault(stream.told_lost))
            if not self.is_ended:
                self._lose_context(stream.told_lost)
        elif fault.refusal is not None and not fault.is_about_size:
            self._fruitless = 0
            self._move(Event.REFUSAL, fault)
        elif stream.is_answered and not stream.is_fruitful and (has_batch or self.requests):
            self._note_fruitless(fault, has_batch)
        else:
            self._move(Event.BREAK, fault)

    def _note_fruitless(self, fault: Fault, has_batch: bool) -> None:
        self._fruitless += 1
        if self._fruitless >= FRUITLESS_UNTIL_DOUBTED:
            reason = f"each stream breaks before anything gets through: {fault.reason}"
            fault = fault._replace(reason=reason)
        self._move(Event.BREAK, fault)
        if has_batch and self._fruitless >= FRUITLESS_UNTIL_STALLED:
            self._move(Event.STALL)

    # ---- For the driver, while the context is lost ----

    def _lose_context(self, why: str) -> None:
        """Fails all that was sent. What was not may still go to a new context."""
        with self._sending:
            unsent = self.inbox.take_all()
        error = encode_error(self._lost_error(why))
        error.origin = new_id()
        self._fail_sent_work(error, unsent)
        recovery = Recovery(error, self._failures)
        for request in self._encoder.unanswered:
            recovery.answer(request, lost=True)
        for item in unsent:
            recovery.sift(item)
        self.recovery = recovery
        self._failed_attempts = self._fruitless = 0
        self._move(Event.LOSS)
        self._listener.context_lost(self)
        self._conclude_sifting(recovery)  # Only now: a wait that ends must find the loss in place.

    def _fail_sent_work(self, error: pb.Error, unsent: list[Item]) -> None:
        """Reports the loss to each executor whose updates may be gone, or else to the context."""
        hurt: list[Lane | None] = []
        for lane in self.live_lanes():
            lane.write_off_sent()
            if (
                lane.effects > lane.settled
                and lane.effects - effects_in(unsent, lane) > lane.settled
            ):
                hurt.append(lane)
        for each in hurt or [None]:
            failure = pb.Failure(op=error.origin, error=error)
            if each is not None:
                failure.executor, failure.no_output = each.id, True
            self._failures.record(each, failure)

    def stand_in(self, seconds: float) -> None:
        """Answers for the lost context what is posted, waiting `seconds` for a first item."""
        assert self.recovery is not None
        with self._sending:
            self.inbox.gather(seconds, linger=False)
            items = self.inbox.take_all()
        for item in items:
            self.recovery.sift(item)
        self._conclude_sifting(self.recovery)

    def _conclude_sifting(self, recovery: Recovery) -> None:
        if recovery.has_work:
            self._move(Event.WORK)
        if ended := recovery.ended_copies:
            recovery.ended_copies = []
            self._listener.copies_ended(ended)
        answers, recovery.answers = recovery.answers, []
        for answer in answers:
            self._deliver(answer)
        self.watchers.ring_all()  # Credit may have been refunded.

    def open_failed(self, fault: Fault) -> None:
        """A call to open a new context has failed, or has been refused."""
        self._failed_attempts += 1
        self._move(Event.BREAK if fault.refusal is None else Event.REFUSAL, fault)

    def reopened(self, key: bytes, opened: pb.OpenReply) -> None:
        """Begins a new context, and queues for it the work that was kept."""
        recovery = self.recovery
        assert recovery is not None
        if opened.devices[: len(self.opened.devices)] != self.opened.devices:
            self.end_as_lost("it has restarted with other devices, so connect again")
            return
        self._losses.append(pb.Loss(below=recovery.below, error=recovery.error))
        del self._losses[:-_MAX_LOSSES]
        halts = [Halt(lane) for lane in self.live_lanes() if lane.stopped_by is not None]
        with self._sending, self._sequencing:
            self._begin_context(key, opened)
            code = (-pb.PROFILE, 1) if self.timing_listeners else ()
            self._sequencer.send(pb.Batch(losses=self._losses, code=code))
            self.inbox.put_back([*recovery.kept, *halts])
            recovery.kept = []
        fault = self.status.fault
        self._move(Event.OPENED, fault and fault._replace(refusal=None))
