"""Imports: values that come to this worker from another.

One that has a feed comes as soon as it exists, if there is memory to spare. Until an op needs it,
it is only *early*: its source still has it, so it is dropped if anything else needs the memory.
Whatever has not come by the time that it is needed is pulled by the op that needs it.
"""

import _thread
import contextlib
import enum
import threading
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Protocol

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.bell import Bell, Bells
from teletensor._wire.errors import ResourceExhaustedError
from teletensor_server.engine.engine import explain
from teletensor_server.peers.connections import Peers
from teletensor_server.peers.grpc_feed import Feed
from teletensor_server.peers.grpc_pulls import UnreachableError, pull
from teletensor_server.peers.streams import IncomingValue
from teletensor_server.state.cancelling import CancelToken
from teletensor_server.state.context import Context
from teletensor_server.state.memory.quotas import SMALL_BYTES
from teletensor_server.state.memory.slots import Slot

_EARLY_PULLS = 4  # At once, for one context.
_ROOM_POLL_SECONDS = 0.02


class Report(Protocol):
    """Tells the client how an import has fared. `size` is its bytes, if those are known."""

    def __call__(
        self, unreachable: str = "", failed: bool = False, size: int | None = None
    ) -> None: ...


class _State(enum.Enum):
    EXPECTED = enum.auto()  # A feed will say when its value exists.
    IDLE = enum.auto()  # Whoever needs it must see to it.
    BUSY = enum.auto()  # A thread is pulling or delivering it.
    RELAYED = enum.auto()  # The client will bring it, or give it another ticket.


class Importer:
    """Makes one context's imports, and pulls early those that a feed has not brought."""

    def __init__(self, peers: Peers, context: Context) -> None:
        self.peers, self.context = peers, context
        self._queue: deque[_Import] = deque()
        self._lock = threading.Lock()
        self._threads = 0

    def make(self, ticket: pb.Ticket, report: Report, feed: Feed | None = None) -> Slot:
        """Makes the slot for the value behind `ticket`, which it takes over.

        `report` is called with why the source is out of reach, if it is, and then once without when
        the ticket is no longer needed. That call may come from a finalizer.
        """
        slot = Slot()
        source = slot.source = _Import(self, ticket, report, feed)
        source.watch(slot)
        return slot

    def pull_early(self, waiting: "_Import") -> None:
        with self._lock:
            self._queue.append(waiting)
            if self._threads >= _EARLY_PULLS:
                return
            self._threads += 1
        threading.Thread(target=self._pull_queued, name="pull", daemon=True).start()

    def has_room_for(self, size: int) -> bool:
        """Whether an early value would leave at least as much memory free as it takes."""
        return 2 * size <= self.context.meter.account.room

    def _pull_queued(self) -> None:
        pause = Bell()
        while True:
            with self._lock:
                while self._queue and not self._queue[0].may_come_early:
                    self._queue.popleft()
                fits = bool(self._queue) and self.has_room_for(self._queue[0].size or 0)
                if not (fits or (self._queue and self._threads == 1)):
                    self._threads -= 1
                    return
                first = self._queue.popleft() if fits else None
            if first is None:
                pause.wait(_ROOM_POLL_SECONDS)  # Memory is freed in finalizers, which tell nobody.
            else:
                first.pull_early()


class _Import:
    """The source of an imported slot.

    It belongs to no executor, so one that is blocked or cancelled cannot keep it from another. It
    does not refer to its slot, which dies with its last reader.
    """

    size: int | None = None  # Its bytes, once they are known.
    has_arrived = False  # `_incoming` is whole.
    _incoming: IncomingValue | None = None  # What is coming early, or has come.
    _early_pull: CancelToken | None = None
    _unreachable = ""  # Why the source was out of reach, while a reader waited.
    _error: pb.Error | None = None  # The client has said that the source has lost the value.
    _is_over = False

    def __init__(
        self, importer: Importer, ticket: pb.Ticket, report: Report, feed: Feed | None
    ) -> None:
        self.ticket = ticket
        self._importer, self._context = importer, importer.context
        self._report, self._feed = report, feed
        self._droppable = self._context.meter.account.early
        self._state = _State.IDLE if feed is None else _State.EXPECTED
        # Held to leave the state IDLE, and to take or give up memory early.
        self._lock = threading.Lock()
        self._readers = Bells()  # Of the threads that need the value now.
        self._request = feed.want(self) if feed is not None else 0

    def watch(self, slot: Slot) -> None:
        """Ends the import when its slot is done, or has died."""
        self._ending = weakref.finalize(slot, self._end)
        self._ending.atexit = False
        slot.watchers = [self._slot_done]

    def _slot_done(self, slot: Slot) -> None:
        slot.source = None
        if self._ending.detach():
            self._end(failed=slot.error is not None)

    def _end(self, failed: bool = False) -> None:
        self._is_over = True
        if (token := self._early_pull) is not None:
            _thread.start_new_thread(token.cancel, ())  # That takes locks, and a finalizer may not.
        if self._feed is not None and self._state is _State.EXPECTED:
            self._feed.withdraw(self._request)
        self._drop_incoming()
        self._readers.ring_all()
        self._report(failed=failed, size=self.size)

    # ---- Before it is needed ----

    def make_room(self, value: pb.Value) -> IncomingValue | None:
        # A copy, since the original would keep its whole message in memory.
        value = pb.Value.FromString(value.SerializeToString())
        try:
            return self._receive_early(value)
        except MemoryError:
            return None

    def _receive_early(self, value: pb.Value) -> IncomingValue:
        """Takes memory for the value. Unless a reader is waiting, that is only what is spare."""
        self._drop_incoming()  # Of a call that was cut.
        context, size = self._context, value.bulk_size or len(value.data)
        charge = context.meter.admit(size) if self._readers else None
        with self._lock:
            if charge is None and size > SMALL_BYTES:
                if not self._importer.has_room_for(size):
                    raise ResourceExhaustedError("there is no memory to spare")
                self._droppable[self] = context.meter.account  # Before anything can miss the room.
                charge = context.meter.account.take(size, force=True)
            incoming = self._incoming = IncomingValue(context, value, charge)
            if charge is not None:
                self._droppable[self] = context.meter.account
            del charge
        if self._is_over:  # It has ended meanwhile, and nothing else would drop this.
            self._drop_incoming()
        return incoming

    def ready(self, size: int | None, arrived: IncomingValue | None = None) -> None:
        self.size = size
        self._conclude_early(arrived)
        if size is not None and arrived is None and not self._readers:
            self._importer.pull_early(self)

    def unreachable(self, reason: str) -> None:
        if self._readers:  # Or it may be back by the time that it is needed.
            self._unreachable = reason
        self._conclude_early(None)

    def _conclude_early(self, arrived: IncomingValue | None) -> None:
        with self._lock:
            self.has_arrived = arrived is not None and arrived is self._incoming
            if self._is_over or not self.has_arrived:
                self._drop_incoming()
        self._become_idle()

    @property
    def may_come_early(self) -> bool:
        return self._state is _State.IDLE and not (self._is_over or self._readers)

    def pull_early(self) -> None:
        """Pulls the value, unless a reader has begun to. Any error is left for a reader."""
        if not self._claim():
            return
        token = self._early_pull = CancelToken()
        arrived = None
        with contextlib.suppress(Exception), self._context.lifetime.interrupting(token.cancel):
            if not self._is_over:
                arrived = self._pull(self._receive_early, token)
        self._early_pull = None
        self._conclude_early(arrived)

    def give_up_memory(self) -> bool:
        with self._lock:
            if self._readers:
                return False
            self._drop_incoming()
        if (token := self._early_pull) is not None:
            token.cancel()
        return True

    def _drop_incoming(self) -> None:
        incoming, self._incoming, self.has_arrived = self._incoming, None, False
        if incoming is not None:
            incoming.charge = None  # A thread that is filling it lets go of it in a moment.
        self._droppable.pop(self, None)

    # ---- When it is needed ----

    def fill(self, slot: Slot, token: CancelToken) -> None:
        self._readers.add(bell := Bell())
        try:
            while not (slot.done or token.cancelled):
                if self._claim():
                    self._bring(slot, token)
                else:
                    token.wait_on(bell)
        finally:
            self._readers.discard(bell)

    def redirect(self, ticket: pb.Ticket) -> None:
        if self._state is _State.RELAYED:
            self.ticket.CopyFrom(ticket)
            self._feed = None
            self._become_idle()

    def abandon(self, error: pb.Error) -> None:
        self._error = error
        if self._state is _State.RELAYED:
            self._become_idle()

    def _claim(self) -> bool:
        with self._lock:
            if self._state is not _State.IDLE:
                return False
            self._state = _State.BUSY
            return True

    def _become_idle(self) -> None:
        self._state = _State.IDLE
        self._readers.ring_all()

    def _bring(self, slot: Slot, token: CancelToken) -> None:
        """Gives the slot its value or an error, or else asks the client to relay it."""
        arrived = self._incoming if self.has_arrived else None
        try:
            if arrived is None and self._error is not None:
                slot.fail(self._error)
            elif arrived := arrived or self._pull(
                partial(IncomingValue.admit, self._context), token
            ):
                arrived.deliver(slot, self._context.engine.host)
        except UnreachableError as error:
            self._state = _State.RELAYED
            self._report(str(error))
            return
        except Exception as error:
            slot.fail(explain(error))
        self._become_idle()

    def _pull(
        self, receive: Callable[[pb.Value], IncomingValue], token: CancelToken
    ) -> IncomingValue | None:
        reason, self._unreachable = self._unreachable, ""
        if reason or not self.ticket.address:
            raise UnreachableError(reason or "no address was given")
        feed = self._feed or self._importer.peers.find(self.ticket, self._context)
        return pull(feed.peer, self.ticket, self.size, receive, token, self._context.activity)
