"""Copies from other workers, each of which is logged before its source may let go of it."""

import weakref
from collections import defaultdict
from functools import partial
from typing import NamedTuple
from weakref import WeakValueDictionary

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.bell import Bell
from teletensor_server.durable import state_pb2 as sp
from teletensor_server.durable.ledger import Ledger
from teletensor_server.durable.slot_graphs import Decoder, Encoder
from teletensor_server.frontends.native.copies import CopyInstructions, Progress
from teletensor_server.frontends.native.outbox import Outbox
from teletensor_server.peers.connections import Peers
from teletensor_server.peers.grpc_feed import Feed
from teletensor_server.state.cancelling import CancelToken
from teletensor_server.state.context import Context
from teletensor_server.state.memory.slots import Slot

_LOOK_SECONDS = 0.1


class _LoggedImport:
    """The source of an imported slot. The value comes to `inner`, and is passed on once logged."""

    def __init__(self, ledger: Ledger, inner: Slot, ticket: pb.Ticket, progress: Progress) -> None:
        self._ledger, self.inner, self.ticket, self.progress = ledger, inner, ticket, progress

    @property
    def has_arrived(self) -> bool:
        source = self.inner.source
        return source is None or source.has_arrived

    def fill(self, slot: Slot, token: CancelToken) -> None:
        while not (self._ledger.has_client.wait(_LOOK_SECONDS) or token.cancelled):
            pass
        self.inner.wait(token)
        if not slot.done:  # Another thread has brought it, and is logging it.
            bell = Bell()
            slot.when_done(lambda _: bell.ring())
            token.wait_on(bell)

    def redirect(self, ticket: pb.Ticket) -> None:
        if source := self.inner.source:
            source.redirect(ticket)

    def abandon(self, error: pb.Error) -> None:
        if source := self.inner.source:
            source.abandon(error)


class _OwnPart(NamedTuple):
    own: Slot
    offer: Slot
    part: pb.Part | None


class DurableCopies(CopyInstructions):
    """Logs imports as they arrive, and in a replay takes them from the log."""

    def __init__(
        self,
        context: Context,
        outbox: Outbox,
        peers: Peers,
        routes: dict[int, pb.Route],
        ledger: Ledger,
    ) -> None:
        super().__init__(context, outbox, peers, routes)
        self._ledger = ledger
        self._imports: WeakValueDictionary[int, Slot] = WeakValueDictionary()  # Unfinished.
        self._own_parts: dict[Progress, _OwnPart] = {}  # Unfinished.
        context.on_end.append(self._own_parts.clear)

    def _feed_for(self, route: int, place: int, ticket: pb.Ticket) -> Feed | None:
        return None if self._ledger.is_loading else super()._feed_for(route, place, ticket)

    def _import(
        self, handle: int, ticket: pb.Ticket, progress: Progress, feed: Feed | None
    ) -> Slot:
        self._import_into(slot := Slot(), handle, ticket, progress, feed)
        return slot

    def _import_into(
        self, slot: Slot, handle: int, ticket: pb.Ticket, progress: Progress, feed: Feed | None
    ) -> None:
        if (record := self._ledger.imports.pop(handle, None)) is not None:
            slot.take_value(self._ledger.decoder(record.slots)[record.imported.slots[0]])
            progress.report(handle, failed=slot.error is not None)
            return
        report = partial(self._report, weakref.ref(slot), handle, progress)
        inner = self._handles.imports[handle] = self._importer.make(ticket, report, feed)
        slot.source = _LoggedImport(self._ledger, inner, ticket, progress)
        self._imports[handle] = slot

    def _report(
        self,
        reference: "weakref.ref[Slot]",
        handle: int,
        progress: Progress,
        unreachable: str = "",
        failed: bool = False,
        size: int | None = None,
    ) -> None:
        """Hears how an import has fared. If it has ended unneeded, this may be a finalizer."""
        slot, ledger = reference(), self._ledger
        if unreachable or slot is None or not isinstance(source := slot.source, _LoggedImport):
            progress.report(handle, unreachable, failed, size)
            return
        record = sp.Record(imported=sp.Arrival(handle=handle))
        entry = ledger.entry(record, [source.inner], record.imported.slots.extend)
        with self._context.lock:  # No snapshot comes between the two.
            ledger.history.append(*entry)
            self._imports.pop(handle, None)
            slot.used_at = ledger.services.spiller.tick()
            slot.take_value(source.inner)
            slot.source = None
            progress.report(handle, failed=failed, size=size)

    def _await_own(self, own: Slot, offer: Slot, part: pb.Part | None, progress: Progress) -> None:
        self._own_parts[progress] = _OwnPart(own, offer, part)
        super()._await_own(own, offer, part, progress)
        own.when_done(lambda _: self._own_parts.pop(progress, None) and None)

    def save(self, into: sp.Context, encoder: Encoder) -> list[Slot]:
        """Describes the unfinished copies, and returns the slots that they are to fill."""
        copies: dict[Progress, sp.Copy] = defaultdict(into.copies.add)
        filled = []
        for handle, slot in list(self._imports.items()):
            source = slot.source
            assert isinstance(source, _LoggedImport)
            number = encoder.number(slot)
            copies[source.progress].imports.add(handle=handle, slot=number, ticket=source.ticket)
            filled.append(slot)
        for progress, (own, offer, part) in self._own_parts.items():
            copies[progress].own, copies[progress].offer = encoder.numbers([own, offer])
            if part is not None:
                copies[progress].part.CopyFrom(part)
                filled.append(own)
        for progress, copy in copies.items():
            copy.opcode, copy.id, copy.failed = progress.opcode, progress.id, progress.has_failed
        return filled

    def restore(self, saved: sp.Context, slots: Decoder) -> None:
        for copy in saved.copies:
            progress = Progress(
                self._outbox, copy.opcode, copy.id, len(copy.imports) + bool(copy.own)
            )
            progress.has_failed = copy.failed
            if copy.own:
                part = (
                    pb.Part.FromString(copy.part.SerializeToString())
                    if copy.HasField("part")
                    else None
                )
                self._await_own(slots[copy.own], slots[copy.offer], part, progress)
            for each in copy.imports:
                ticket = pb.Ticket.FromString(each.ticket.SerializeToString())
                self._import_into(slots[each.slot], each.handle, ticket, progress, None)
