"""Copies between workers.

The source exports the value, and the target pulls it when an op first needs it. If the target
reports that it cannot reach the source, a thread here relays the value through this client.
"""

import contextlib
import secrets
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from teletensor._core.callers import warn
from teletensor._remote.link.ids import new_id
from teletensor._remote.link.items import Export, Import, Redirect
from teletensor._remote.link.link import Link, LostHandleError
from teletensor._remote.link.waits import wait_on_links
from teletensor._remote.tensors.handles import ImportedHandle, RemoteHandle, WorkerDevice
from teletensor._remote.tensors.worker import Worker
from teletensor._wire import worker_pb2 as pb
from teletensor._wire.errors import AbortedError, Error, WorkerUnreachableError, encode_error
from teletensor._wire.shortcut import WORTHWHILE_BYTES

_RELAY_SECONDS = 300.0  # Then the direct path is tried again.


@dataclass
class _Copy:
    export: RemoteHandle  # Keeps the value on its source until the receiver has done with it.
    ticket: pb.Ticket
    target: Worker
    imported: "weakref.ref[ImportedHandle]"


class Copies:
    """A context's unfinished copies, each known by its handle on the target."""

    def __init__(self) -> None:
        self.ended = 0  # How many have been reported finished.
        self._running: dict[int, _Copy] = {}
        self._relayed: dict[tuple[Worker, Worker], float] = {}  # Until when.
        self._lock = threading.Lock()

    def start(self, source: RemoteHandle, device: WorkerDevice) -> ImportedHandle:
        """A handle on `device`'s worker, which pulls the value when an op needs it."""
        origin, target = source.device._worker, device._worker
        origin.link.check()
        ticket = origin.ticket(secrets.token_bytes(16))
        if origin.link.is_lost or time.monotonic() < self._relayed.get((origin, target), 0):
            ticket.address = ""
        if source.known_bytes >= WORTHWHILE_BYTES and ticket.address == origin.link.address:
            ticket.nearby = origin.is_nearby() and target.is_nearby()
        export = RemoteHandle(source.device, new_id(), source.dtype, source.shape)
        imported = ImportedHandle(device, new_id(), source.dtype, source.shape)
        imported.failed = False
        origin.link.post(Export(export.ref, source.ref, ticket))
        self._running[imported.ref] = _Copy(export, ticket, target, weakref.ref(imported))
        target.link.awaited[imported.ref] = origin.link
        target.link.post(Import(imported.ref, ticket))
        return imported

    def reported(self, report: pb.ImportReport) -> None:
        """Ends a copy that its target has finished, or relays one that it cannot pull."""
        if not report.unreachable:
            copy = self._end(report.handle)
            if report.failed and copy and (imported := copy.imported()):
                imported.failed = True
            self.ended += 1
        elif copy := self._running.get(report.handle):
            arguments = (copy, report.handle, report.unreachable)
            threading.Thread(target=self._relay, args=arguments, daemon=True).start()

    def target_lost(self, link: Link) -> None:
        """Ends the copies whose target has lost its context."""
        for handle, copy in self._running.copy().items():
            if copy.target.link is link and link.has_lost(handle):
                self._end(handle)

    def _end(self, handle: int) -> _Copy | None:
        if copy := self._running.pop(handle, None):
            copy.target.link.awaited.pop(handle, None)
        return copy

    def _relay(self, copy: _Copy, handle: int, reason: str) -> None:
        """Passes a value through this client, or else gives its import the error."""
        origin, target, secret = copy.export.device._worker, copy.target, copy.ticket.secret

        def ticket() -> pb.Ticket:
            origin.link.check_handle(copy.export.ref)
            target.link.check_handle(handle)
            return origin.ticket(secret)  # The source may have a new context by now.

        # A source that is down or lost for us too is no reason to give up on the direct path.
        was_up = not origin.link.is_down

        def started() -> None:
            copy.ticket.nearby = False
            if was_up and copy.ticket.address and copy.ticket == ticket():
                self._note_relay(origin, target, copy.ticket.address, reason)

        try:
            if self._redirect(copy, handle, ticket):
                return
            while handle in self._running:
                try:
                    origin.bulk.relay(ticket, target.bulk, handle, started)
                    break
                except WorkerUnreachableError:
                    if not (origin.link.is_down or target.link.is_down):
                        raise
                    # What is queued stays queued. It is for the program's waits to give up.
        except Exception as error:
            if imported := copy.imported():
                imported.failed = True
            if isinstance(error, WorkerUnreachableError):
                error = AbortedError(f"a copy from {origin.link.name} could not be relayed")
            # A loss keeps its origin, so that `sync` does not raise what a fetch has shown.
            wire = error.wire if isinstance(error, LostHandleError) else encode_error(error)
            with contextlib.suppress(Error):  # Then the target is gone too, and its waits say so.
                if handle in self._running:
                    target.bulk.fail(handle, wire)

    def _redirect(self, copy: _Copy, handle: int, ticket: Callable[[], pb.Ticket]) -> bool:
        """Gives the import a new ticket, if its own names a context that the source has replaced.

        Returns whether it did. It first waits for the source; `ticket` raises if the value is lost.
        """
        source = copy.export.device._link
        wait_on_links([source], lambda: not source.is_down or handle not in self._running, ticket)
        old, new = copy.ticket, ticket()
        if (old.incarnation, old.context) == (new.incarnation, new.context):
            return False
        copy.ticket = new
        copy.target.link.post(Redirect(handle, new))
        return True

    def _note_relay(self, origin: Worker, target: Worker, address: str, reason: str) -> None:
        """Has copies between the two relayed for a while, and warns the first time."""
        with self._lock:
            known = (origin, target) in self._relayed
            self._relayed[origin, target] = time.monotonic() + _RELAY_SECONDS
        if known:
            return
        warn(
            f"worker {target.link.name} cannot reach {origin.link.name} at {address} ({reason}), "
            "so this client relays their copies, which is slower; start the source with "
            "--advertise and an address that its peers can reach"
        )
