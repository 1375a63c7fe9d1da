"""The instructions that move values between workers. docs/protocol.md lists them."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.errors import InvalidArgumentError
from teletensor._wire.protocol import offer_secret
from teletensor_server.engine.engine import explain
from teletensor_server.frontends.native.outbox import Outbox
from teletensor_server.peers.connections import Peers
from teletensor_server.peers.grpc_feed import Feed
from teletensor_server.peers.imports import Importer
from teletensor_server.peers.streams import cut, elements_of
from teletensor_server.policy.limits import MIN_SECRET_BYTES
from teletensor_server.state.context import Context
from teletensor_server.state.memory.slots import Slot, Source


class Collect(NamedTuple):
    """The operands of a COLLECT."""

    route: int
    rank: int  # This worker's place in the route.
    offered: int
    spare: int  # The first of two ids for each source.
    axis: int  # Plus one, or 0 for whole values.
    start: int
    stop: int
    signature: int
    site: int
    id: int
    constant: int


class Progress:
    """Reports an IMPORT, RECEIVE or COLLECT to the client, once its `count` parts have ended."""

    def __init__(self, outbox: Outbox, opcode: pb.Opcode, id: int, count: int) -> None:
        self._outbox, self.opcode, self.id = outbox, opcode, id
        self._left = [*range(count)]  # A pop is atomic, and parts may end in finalizers.
        self.has_failed, self._size = False, 0.0

    def report(
        self, handle: int, unreachable: str = "", failed: bool = False, size: int | None = None
    ) -> None:
        if unreachable:
            collect = self.id if self.opcode == pb.COLLECT else 0
            report = pb.ImportReport(handle=handle, unreachable=unreachable, collect=collect)
            self._outbox.import_report(report)
            return
        self.has_failed |= failed
        self._size += math.inf if size is None else size
        if self._left.pop() != 0:
            return
        if self.has_failed or self.opcode == pb.IMPORT:
            self._outbox.import_report(pb.ImportReport(handle=self.id, failed=self.has_failed))
        else:
            self._outbox.received(self.id, self._size)


class CopyInstructions:
    """Makes one link's exports and imports, under its context's lock."""

    def __init__(
        self, context: Context, outbox: Outbox, peers: Peers, routes: dict[int, pb.Route]
    ) -> None:
        self._context, self._handles, self._outbox = context, context.handles, outbox
        self._peers, self._routes = peers, routes
        self._importer = Importer(peers, context)
        self._feeds: dict[tuple[int, int], Feed] = {}  # That this batch uses, by route and place.

    def end_batch(self) -> None:
        """Sends what the batch wants of each peer, as one message."""
        while self._feeds:
            _, feed = self._feeds.popitem()
            feed.flush()

    def export(self, handle: int, source: int, secret: bytes) -> None:
        self._handles.export(handle, self._handles.find(source), secret)
        self._context.arrivals.note_awaited()

    def offer(self, handle: int, source: int, route: int, rank: int) -> None:
        self.export(handle, source, offer_secret(self._source(route, rank).secret, handle))

    def import_(self, handle: int, ticket: pb.Ticket) -> None:
        progress = Progress(self._outbox, pb.IMPORT, handle, 1)
        self._handles.slots[handle] = self._import(handle, _copy_of(ticket), progress, None)

    def redirect(self, handle: int, ticket: pb.Ticket) -> None:
        if source := self._unfinished(handle):
            source.redirect(ticket)

    def abandon(self, handle: int, error: pb.Error) -> None:
        if source := self._unfinished(handle):
            source.abandon(pb.Error.FromString(error.SerializeToString()))  # Apart from its batch.

    def _unfinished(self, handle: int) -> Source | None:
        slot = self._handles.imports.get(handle)
        return None if slot is None else slot.source

    def receive(self, handle: int, route: int, offered: int) -> None:
        progress = Progress(self._outbox, pb.RECEIVE, handle, 1)
        self._receive(handle, route, 0, offered, None, progress)

    def collect(self, operands: Collect, queue_op: Callable[[list[int]], object]) -> None:
        """Imports a part of each source's offer, and gives `queue_op` the ops that join them."""
        route, rank, offered, spare, axis, start, stop, signature, site, id, constant = operands
        self._source(route, rank)  # It raises unless there is one.
        count = len(self._routes[route].sources)
        if count < 2 or not 0 < spare < (1 << 63) - 2 * count:
            raise InvalidArgumentError("COLLECT needs two sources or more, and spare ids")
        part = pb.Part(axis=min(axis - 1, 1 << 31), start=start, stop=stop) if axis else None
        progress = Progress(self._outbox, pb.COLLECT, id, count)
        parts = [*range(spare, spare + count)]
        for place, handle in enumerate(parts):
            if place != rank:
                self._receive(handle, route, place, offered, part, progress)
            elif part is None:
                parts[place] = offered
            else:
                self._handles.slots[handle] = Slot()
        self._await_own(
            self._handles.find(parts[rank]), self._handles.find(offered), part, progress
        )
        if constant:
            queue_op([signature, site, id, *parts, -constant])
        else:
            total = parts[0]
            results = [*range(spare + count, spare + 2 * count - 2), id]
            for result, handle in zip(results, parts[1:], strict=True):
                queue_op([signature, site, result, total, handle])
                total = result
        self._handles.free(range(spare, spare + 2 * count - 2))

    def _await_own(self, own: Slot, offer: Slot, part: pb.Part | None, progress: Progress) -> None:
        """Has this worker's own part of a COLLECT follow from its offer."""
        if part is not None:
            offer.when_done(partial(self._cut_own, own, part))
        # This worker's offer must outlive its own cut of it, as it must the others' pulls.
        own.when_done(lambda _: progress.report(0, size=0))

    def _cut_own(self, own: Slot, part: pb.Part, whole: Slot) -> None:
        """Gives `own` this worker's part of its own offer, with no copy on a CPU."""
        if whole.error is not None:
            own.fail(whole.error)
            return
        engine = self._context.engine
        try:
            whole = whole.readable()
            if whole.array is not None:
                own.share(whole, cut(whole.array, whole.describe()[0], part))
            else:
                array, dtype = elements_of(engine, whole, part)
                meter, charge = self._context.meter, whole.charge
                if engine.gpus.memory_of(whole.tensor):  # Then the part is of a copy.
                    array, charge = array.copy(), meter.admit(array.nbytes)
                meter.fill(own, engine.adopt(array, dtype, engine.host), charge)
        except Exception as error:
            own.fail(explain(error))

    def _source(self, route: int, place: int) -> pb.Ticket:
        try:
            return self._routes[route].sources[place]
        except (KeyError, IndexError):
            raise InvalidArgumentError(f"there is no route {route} with a source {place}") from None

    def _receive(
        self,
        handle: int,
        route: int,
        place: int,
        offered: int,
        part: pb.Part | None,
        progress: Progress,
    ) -> None:
        ticket = _copy_of(self._source(route, place))
        ticket.secret = offer_secret(ticket.secret, offered)
        if part is not None:
            ticket.part.CopyFrom(part)
        feed = self._feed_for(route, place, ticket)
        self._handles.slots[handle] = self._import(handle, ticket, progress, feed)

    def _feed_for(self, route: int, place: int, ticket: pb.Ticket) -> Feed | None:
        feed = self._feeds.get((route, place))
        if feed is None and ticket.address:
            feed = self._feeds[route, place] = self._peers.find(ticket, self._context)
        return feed

    def _import(
        self, handle: int, ticket: pb.Ticket, progress: Progress, feed: Feed | None
    ) -> Slot:
        """Makes the slot for one value that is to come from another worker."""
        slot = self._importer.make(ticket, partial(progress.report, handle), feed)
        self._handles.imports[handle] = slot
        return slot


def check_secrets(tickets: Sequence[pb.Ticket]) -> None:
    if any(len(ticket.secret) < MIN_SECRET_BYTES for ticket in tickets):
        raise InvalidArgumentError(f"a ticket's secret needs {MIN_SECRET_BYTES} bytes")


def _copy_of(ticket: pb.Ticket) -> pb.Ticket:
    """Copies a ticket, since the original would keep its whole batch in memory."""
    copy = pb.Ticket()
    copy.CopyFrom(ticket)
    return copy
