"""The client's end of the link to one worker. It knows nothing of gRPC."""

import contextlib
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import repeat, starmap
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Protocol

from teletensor._remote.link.encoder import Encoder, Instruction, Item
from teletensor._remote.link.ids import new_id
from teletensor._remote.link.recovery import Loss, requests_in
from teletensor._wire import worker_pb2 as pb
from teletensor._wire.errors import Error, WorkerLostError, decode_error, encode_error
from teletensor._wire.sequencer import Sequencer
from teletensor._wire.shortcut import is_direct, machine

if TYPE_CHECKING:
    from teletensor._remote.link.lane import Lane

_LINGER_SECONDS = 0.001
_SHARED_LINGER_SECONDS = 0.005
# In one batch, so that the worker can start before it has read them all. The sender gets the GIL
# only every 5 ms from a busy program, and must keep up with what that posts meanwhile.
_MAX_ITEMS = 8192
_HEARTBEAT_SECONDS = 5.0
_MAX_LOSSES = 16


class Listener(Protocol):
    """Its methods run on the link's reader, and must not block."""

    def op_failed(self, lane: "Lane | None", failure: pb.Failure) -> None: ...

    def write_undone(self, link: "Link", failure: pb.Failure) -> None: ...

    def import_reported(self, report: pb.ImportReport) -> None: ...

    def context_lost(self, link: "Link") -> None: ...


class Link:
    """Any thread, and any finalizer, queues work with `post`.

    That is a single call into C, so Ctrl-C cannot leave half an op, and it takes no lock that a
    finalizer could deadlock on. All else happens on the stream's threads, which get no signals.
    """

    listener: Listener
    shared_memory = False
    filling: set["Link"]  # Those of the context that are gathering a batch.

    def __init__(self, name: str, address: str, key: bytes, opened: pb.OpenReply) -> None:
        self.name = name
        self.address = address
        self._inbox: SimpleQueue[Item] = SimpleQueue()
        self.post = self._inbox.put
        self.requests: dict[int, Callable[[pb.Answer], None]] = {}
        self.lanes: weakref.WeakValueDictionary[int, Lane] = weakref.WeakValueDictionary()
        self.ops = self.bytes_sent = self.bytes_received = 0
        self.down: str | None = None  # Why no stream is attached.
        self.refusal: type[Error] | None = None  # The worker answers, and will not let us in.
        self.awaited: dict[int, Link] = {}  # The sources of unfinished copies, by their handles.
        self.has_effects = False  # An op with no output has been queued.
        self.ended: Callable[[], Error] | None = None  # Makes the error for any further use.
        self.loss: Loss | None = None  # The latest.
        self.profiles: list[Callable[[Link, pb.Timings], None]] = []
        self.freed_lanes: list[tuple[int, int]] = []  # Ids and credit, while it is profiled.
        self.lost = False  # The worker has no context for us.
        self._told_lost: str | None = None
        self._losses: list[pb.Loss] = []
        self._backlog: list[Item] = []  # It goes before the inbox.
        self._epoch = 0
        self._answered = threading.Event()  # The current stream may carry new batches.
        self._lock = threading.Lock()  # Guards the sequencer.
        self._writer = threading.Lock()  # A replaced stream's writer may still be in the inbox.
        self._hurry = threading.Lock()  # Unlocked: send without lingering.
        self._hurry.acquire()
        self._begin(key, opened)

    def _begin(self, key: bytes, opened: pb.OpenReply) -> None:
        self.key = pb.ContextKey(incarnation=opened.incarnation, key=key)
        self.opened = opened
        self.credit = opened.credit
        limits = filter(None, (opened.lease_seconds, opened.give_way_seconds))
        self._heartbeat = min([_HEARTBEAT_SECONDS, *(limit / 4 for limit in limits)])
        self._encoder = Encoder()
        self._sequencer = Sequencer()

    def flush(self) -> None:
        if self._hurry.locked():
            with contextlib.suppress(RuntimeError):  # Another thread was quicker.
                self._hurry.release()

    def live_lanes(self) -> list["Lane"]:
        return [lane for reference in self.lanes.valuerefs() if (lane := reference())]

    def check(self) -> None:
        if self.ended is not None:
            raise self.ended()

    def end(self, error: Callable[[], Error]) -> None:
        self.ended = error
        for lane in self.live_lanes():
            lane.limit = 0  # So that its next op checks.
        self.post(None)

    @property
    def nearby(self) -> bool:
        """Whether to take the shortcut. A proxy or a tunnel that was dialled is not bypassed."""
        opened = self.opened
        if not (self.shared_memory and opened.machine and opened.machine == machine()):
            return False
        return is_direct(self.address, opened.listen)

    @property
    def dormant(self) -> bool:
        """It has lost its context, and nothing is waiting to go to a new one."""
        return self.ended is not None or (self.lost and not (self.loss and self.loss.wanted))

    def check_handle(self, handle: int) -> None:
        self.check()
        if self.loss is not None and self.loss.took(handle):
            raise decode_error(self.loss.error)

    def _lost_error(self, why: str) -> WorkerLostError:
        message = f"worker {self.name} at {self.address} lost this context's tensors: {why}"
        return WorkerLostError(message, self.address)

    def lose_for_good(self, why: str) -> None:
        if self.ended is None:
            self.end(lambda: self._lost_error(why))

    def new_stream(self) -> Iterator[bytes]:
        """The messages of a stream that replaces the last one."""
        with self._lock:
            self._epoch += 1
            self._sequencer.restart()
            self._answered = threading.Event()
            if self._epoch == 1:
                self._answered.set()
            attach = pb.Attach(context=self.key, epoch=self._epoch)
            first = self._sequencer.acknowledge(pb.Batch(attach=attach))
        return self._messages(first, attach.epoch, self._answered)

    def stream_ended(self, reason: str, refusal: type[Error] | None = None) -> None:
        self.down, self.refusal = reason, refusal
        with self._lock:
            self._epoch += 1
        self._answered.set()
        self.post(None)
        if self._told_lost is not None and self.ended is None:
            why, self._told_lost = self._told_lost, None
            self.down = why
            self._lose(why)

    def _lose(self, why: str) -> None:
        """Fails all that was sent. What was not is for a new context."""
        with self._writer:
            unsent, self._backlog = [*self._backlog, *self._take(self._inbox.qsize())], []
        error = encode_error(self._lost_error(why))
        error.origin = new_id()
        loss = Loss(error, self)
        effects = Counter(item[0].id for item in unsent if type(item) is tuple and item[2].effect)
        failures: list[tuple[Lane | None, pb.Failure]] = []
        for lane in self.live_lanes():
            lane.start_again()
            if lane.effects - effects[lane.id] > lane.settled:
                failures.append((lane, pb.Failure(executor=lane.id, no_output=True)))
        for owner, failure in failures or [(None, pb.Failure())]:
            failure.op = error.origin
            failure.error.CopyFrom(error)
            self.op_failed(owner, failure)
        sent = self.requests.copy().keys() - requests_in(unsent)
        with loss.holding_answers():  # A wait that ends must find the loss in place.
            for request in sent:
                loss.fail(request)
            for item in unsent:
                loss.sift(item)
            self.loss, self.lost = loss, True
            self.listener.context_lost(self)

    def stand_in(self, seconds: float) -> bool:
        """Answers for a lost context a while. Returns whether there is work for a new one."""
        assert self.loss is not None
        with contextlib.suppress(Empty):
            self.loss.sift(self._inbox.get(timeout=seconds))
            for item in self._take(self._inbox.qsize()):
                self.loss.sift(item)
        return self.loss.wanted

    def ask_for_context(self) -> None:
        if self.lost and self.loss is not None:
            self.loss.wanted = True
            self.post(None)

    def reopened(self, key: bytes, opened: pb.OpenReply) -> None:
        assert self.loss is not None
        if opened.devices[: len(self.opened.devices)] != self.opened.devices:
            self.lose_for_good("it has restarted with other devices, so connect again")
            return
        self._losses.append(pb.Loss(below=self.loss.below, error=self.loss.error))
        del self._losses[:-_MAX_LOSSES]
        with self._writer, self._lock:
            self._begin(key, opened)
            code = (-pb.PROFILE, 1) if self.profiles else ()
            self._sequencer.send(pb.Batch(losses=self._losses, code=code))
            self._backlog, self.loss.kept = self.loss.kept, []
            self._backlog += [
                Instruction(pb.HALT, (lane.id,), (lane, 0))
                for lane in self.live_lanes()
                if lane.stopped_by is not None
            ]
        self.lost = False

    def answer(self, answer: pb.Answer) -> None:
        if deliver := self.requests.pop(answer.request, None):
            deliver(answer)

    def op_failed(self, lane: "Lane | None", failure: pb.Failure) -> None:
        self.listener.op_failed(lane, failure)

    def _take(self, count: int) -> list[Item]:
        return list(starmap(self._inbox.get_nowait, repeat((), count)))

    def _messages(self, first: bytes, epoch: int, answered: threading.Event) -> Iterator[bytes]:
        self.bytes_sent += len(first)
        yield first
        # If the worker has lost the context, what is not yet in a batch can go to the next one.
        answered.wait()
        while True:
            with self._writer:
                message = self._next_message(epoch)
            if message is None:
                return
            self.bytes_sent += len(message)
            yield message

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
            batches = self._gather(epoch)

    def _gather(self, epoch: int) -> list[pb.Batch] | None:
        """Waits for something to be posted. None if it is time for a heartbeat."""
        if self._backlog:
            items, self._backlog = self._backlog[:_MAX_ITEMS], self._backlog[_MAX_ITEMS:]
        else:
            try:
                items = [self._inbox.get(timeout=self._heartbeat)]
            except Empty:
                return None
            self._linger()
            waiting = self._inbox.qsize()
            items += self._take(min(waiting, _MAX_ITEMS))
            if waiting > _MAX_ITEMS:
                self.flush()
            if epoch != self._epoch:
                self._backlog = items
                return []
        try:
            return self._encoder.encode(items)
        except Exception as error:  # What was taken is gone, so nothing after it can be trusted.
            self.lose_for_good(f"the client could not encode a batch: {error!r}")
            return []

    def _linger(self) -> None:
        """A message costs as much as dozens of ops, and ops dealt out to many links fill none soon.

        So while many are filling and ops keep coming, each waits in proportion to their number.
        """
        self.filling.add(self)
        pause, waited, count = _LINGER_SECONDS, 0.0, 0
        while not self._hurry.acquire(timeout=pause):
            waited += pause
            before, count = count, self._inbox.qsize()
            left = (len(self.filling) - 2) * _SHARED_LINGER_SECONDS - waited
            if count == before or left <= 0 or count >= _MAX_ITEMS // 8:
                break
            pause = min(8 * pause, left)
        self.filling.discard(self)

    def receive(self, message: bytes) -> bool:
        """Returns whether the stream goes on."""
        self.bytes_received += len(message)
        reply = pb.Reply.FromString(message)
        if reply.HasField("lost"):
            self._told_lost = reply.lost.message
            return False
        if self.down is not None:
            self.down = self.refusal = None
            self._answered.set()
        with self._lock:
            fresh = self._sequencer.receive(reply, len(message))
            if self._sequencer.ack_urgent:
                self.post(None)
        if not fresh:
            return True
        for failure in reply.failures:
            if failure.undone:
                self.listener.write_undone(self, failure)
            self.listener.op_failed(self.lanes.get(failure.executor), failure)
        for progress in reply.progress:
            if lane := self.lanes.get(progress.executor):
                lane.credit_returned(progress.returned)
        for report in reply.imports:
            self.listener.import_reported(report)
        for timings in reply.timings:
            kept = pb.Timings.FromString(timings.SerializeToString())  # Apart from its reply.
            for record in self.profiles:
                record(self, kept)
        for answer in reply.answers:
            self.answer(answer)
        return True
