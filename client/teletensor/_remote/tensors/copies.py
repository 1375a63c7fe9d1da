"""Copies between workers.

The source offers the value, and the target fetches it as soon as it exists. The offer lasts until
the target reports that it has done with it. If the target reports that it cannot reach the source,
a thread here relays the value.
"""

import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from teletensor._remote.link.ids import new_id
from teletensor._remote.link.items import Abandon, Export, Import, Offer, Receive, Route
from teletensor._remote.link.link import Link
from teletensor._remote.tensors.handles import ImportedHandle, RemoteHandle, WorkerDevice
from teletensor._remote.tensors.relays import Relay
from teletensor._remote.tensors.routes import Group, Routes
from teletensor._remote.tensors.worker import Worker
from teletensor._wire import worker_pb2 as pb
from teletensor._wire.protocol import HAS_ROUTES, offer_secret
from teletensor._wire.shortcut import WORTHWHILE_BYTES


@dataclass(slots=True)
class Copy:
    """What one worker has yet to receive: a value, or for a collective, a part of several."""

    exports: Sequence[RemoteHandle]  # They keep the values on their sources.
    route: Route
    target: Worker
    first: int  # The handle on the target for the first source's value. The others' follow.
    part: pb.Part | None = None
    imported: "weakref.ref[ImportedHandle] | None" = None
    tickets: dict[int, pb.Ticket] | None = None  # Of the values that have been relayed.

    def ticket(self, place: int) -> pb.Ticket:
        """Returns the ticket that the target has for the value of one source."""
        ticket = pb.Ticket(part=self.part)
        ticket.MergeFrom(self.route.sources[place])
        ticket.secret = offer_secret(ticket.secret, self.exports[place].ref)
        return ticket

    def mark_failed(self) -> None:
        if self.imported and (imported := self.imported()):
            imported.failed = True


class Copies:
    """A context's unfinished copies, each known by its result's handle on the target."""

    def __init__(self) -> None:
        self.ended = 0  # How many have been reported finished.
        self.routes = Routes()
        self._running: dict[int, Copy] = {}

    def start(self, source: RemoteHandle, device: WorkerDevice) -> ImportedHandle:
        """Returns a handle on `device`'s worker for the value of `source`."""
        origin, target = source.device._worker, device._worker
        origin.link.check()
        group = self.routes.group((origin,), (target,))
        route = self.routes.route_for(group, target)
        export = RemoteHandle(source.device, new_id(), source.dtype, source.shape)
        imported = ImportedHandle(device, new_id(), source.dtype, source.shape)
        imported.failed = False
        copy = Copy((export,), route, target, imported.ref, None, weakref.ref(imported))
        if group.has_routes:
            origin.link.post(Offer(export.ref, source.ref, group.route, 0))
            self.add(imported.ref, copy, group)
            target.link.post(Receive(imported.ref, route, export.ref))
        else:  # An older worker pulls the value only when an op needs it.
            ticket = copy.ticket(0)
            ticket.nearby &= source.known_bytes >= WORTHWHILE_BYTES
            origin.link.post(Export(export.ref, source.ref, ticket))
            self.add(imported.ref, copy, group)
            target.link.post(Import(imported.ref, ticket))
        return imported

    def add(self, handle: int, copy: Copy, group: Group) -> None:
        """Notes a copy, before its target is told of it."""
        self._running[handle] = copy
        copy.target.link.awaited[handle] = group.links

    def end(self, handles: Sequence[int]) -> None:
        """Ends copies that their target has finished, which lets their offers go."""
        for handle in handles:
            if copy := self._running.pop(handle, None):
                copy.target.link.awaited.pop(handle, None)
        self.ended += len(handles)

    def reported(self, report: pb.ImportReport) -> None:
        """Ends a copy that its target has finished, or relays a value that it cannot pull."""
        id = report.collect or report.handle
        copy = self._running.get(id)
        if not report.unreachable:
            if report.failed and copy:
                copy.mark_failed()
            self.end([id])
        elif copy:
            self._relay(copy, id, report.handle, report.unreachable)

    def _relay(self, copy: Copy, id: int, handle: int, reason: str) -> None:
        place = handle - copy.first
        tickets = copy.tickets = copy.tickets or {}
        tickets.setdefault(handle, copy.ticket(place))
        relay = Relay(
            copy.exports[place],
            copy.target,
            handle,
            tickets,
            reason,
            is_wanted=lambda: id in self._running,
            on_failure=partial(self._relay_failed, copy, copy.exports[place].device._link),
        )
        threading.Thread(target=relay.run, args=(self.routes,), daemon=True).start()

    def _relay_failed(self, failed: Copy, source: Link, error: pb.Error) -> None:
        """Hears why a relay failed. If its source is lost, so are its other offers to that target.

        Those fail together, as the target would otherwise ask about each in its turn.
        """
        failed.mark_failed()
        link = failed.target.link
        if error.kind != pb.Error.KIND_WORKER_LOST or link.opened.version < HAS_ROUTES:
            return
        value = pb.Value(error=error)
        for handle in link.awaited.copy():
            copy = self._running.get(handle)
            for place, export in enumerate(copy.exports if copy else ()):
                is_lost = source.is_ended or source.has_lost(export.ref)
                if copy and export.device._link is source and is_lost:
                    link.post(Abandon(copy.first + place, value))

    def target_lost(self, link: Link) -> None:
        """Ends the copies whose target has lost its context."""
        self.end([handle for handle in link.awaited.copy() if link.has_lost(handle)])
