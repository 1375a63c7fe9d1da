"""Carries a value through this client, for a worker that cannot reach the value's source."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from teletensor._remote.link.items import Redirect
from teletensor._remote.link.link import LostHandleError
from teletensor._remote.link.waits import wait_on_links
from teletensor._remote.tensors.handles import RemoteHandle
from teletensor._remote.tensors.routes import Routes
from teletensor._remote.tensors.worker import Worker
from teletensor._wire import worker_pb2 as pb
from teletensor._wire.errors import AbortedError, Error, WorkerUnreachableError, encode_error


@dataclass
class Relay:
    """One import that its worker has reported to be out of reach, for `reason`."""

    export: RemoteHandle
    target: Worker
    handle: int  # On the target.
    tickets: dict[int, pb.Ticket]  # What the target last tried, by the handle. This updates it.
    reason: str
    is_wanted: Callable[[], bool]
    on_failure: Callable[[pb.Error], None]

    def run(self, routes: Routes) -> None:
        """Passes the value on, or else gives its import the error."""
        origin, target = self.export.device._worker, self.target
        # A source that is down or lost for us too is no reason to give up on the direct path.
        was_up = not origin.link.is_down

        def started() -> None:
            tried = self.tickets[self.handle]
            tried.nearby = False
            if was_up and tried.address and tried == self._new_ticket():
                routes.note_relay(origin, target, tried.address, self.reason)

        try:
            if self._redirect():
                return
            while self.is_wanted():
                try:
                    origin.bulk.relay(self._new_ticket, target.bulk, self.handle, started)
                    break
                except WorkerUnreachableError:
                    if not (origin.link.is_down or target.link.is_down):
                        raise
                    # What is queued stays queued. It is for the program's waits to give up.
        except Exception as error:
            if isinstance(error, WorkerUnreachableError):
                error = AbortedError(f"a copy from {origin.link.name} could not be relayed")
            # A loss keeps its origin, so that `sync` does not raise what a fetch has shown.
            wire = error.wire if isinstance(error, LostHandleError) else encode_error(error)
            self.on_failure(wire)
            with contextlib.suppress(Error):  # Then the target is gone too, and its waits say so.
                if self.is_wanted():
                    target.bulk.fail(self.handle, wire)

    def _new_ticket(self) -> pb.Ticket:
        """Returns the ticket as it is now, since the source may have a new context by now.

        It raises if the value is lost.
        """
        origin, tried = self.export.device._worker, self.tickets[self.handle]
        origin.link.check_handle(self.export.ref)
        self.target.link.check_handle(self.handle)
        ticket = origin.ticket(tried.secret)
        if tried.HasField("part"):
            ticket.part.CopyFrom(tried.part)
        return ticket

    def _redirect(self) -> bool:
        """Gives the import a new ticket, if its own names a context that the source has replaced.

        Returns whether it did. It first waits for the source.
        """
        source = self.export.device._link
        wait_on_links([source], lambda: not (source.is_down and self.is_wanted()), self._new_ticket)
        old, new = self.tickets[self.handle], self._new_ticket()
        if (old.incarnation, old.context) == (new.incarnation, new.context):
            return False
        self.tickets[self.handle] = new
        self.target.link.post(Redirect(self.handle, new))
        return True
