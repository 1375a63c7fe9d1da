"""Imports: values that this worker pulls from another when an op first needs them."""

import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import grpc

from teletensor._wire import chunks, worker_pb2 as pb
from teletensor._wire.addresses import parse_address
from teletensor._wire.credentials import Certificates, Credentials
from teletensor._wire.errors import PermissionDeniedError
from teletensor._wire.grpc_stub import LINK_FAULTS, Stub, failure_reason
from teletensor_server.engine.engine import explain
from teletensor_server.peers.streams import IncomingValue
from teletensor_server.policy.peers import PeerRule, permitted
from teletensor_server.state.cancelling import CancelToken
from teletensor_server.state.context import Context
from teletensor_server.state.memory.slots import Slot

_MAX_CONNECTIONS = 256
# How long a pull that makes no progress is tried again. A source that has answered before has
# only a broken link, and gets longer than one that may never be within reach.
_FIRST_SECONDS, _KNOWN_SECONDS = 0.3, 3.0
_RETRY_PAUSE_SECONDS = 0.05


@dataclass
class _Peer:
    stub: Stub
    has_answered: bool = False


class Peers:
    """Keeps connections to other workers. Contexts with the same credentials share them."""

    def __init__(self, rules: Sequence[PeerRule], tls: Certificates | None) -> None:
        self._rules = rules
        self._tls = tls
        self._peers: OrderedDict[tuple[str, str, int, Credentials], _Peer] = OrderedDict()
        self._lock = threading.Lock()

    def find(self, ticket: pb.Ticket, context: Context) -> _Peer:
        """Returns the connection to the ticket's worker. Raises if `--peers` forbids it."""
        # The client chooses the address, so it is shown the client's token and never one of ours.
        tls = self._tls and replace(self._tls, ca=context.identity.peer_ca or None)
        credentials = Credentials(context.token, tls)
        # By incarnation too: a new worker at an old address must not inherit a reconnect delay.
        key = (ticket.address, ticket.name, ticket.incarnation, credentials)
        peer = self._peers.get(key)
        if peer is None:
            address = parse_address(ticket.address)
            if (target := permitted(address, self._rules)) is None:
                raise PermissionDeniedError("that is not among its --peers")
            # If the rules resolved its host, the certificate is still for the host's name.
            name = address.host if target != address else ""
            target = target._replace(name=ticket.name or name)
            peer = _Peer(Stub(target, credentials, bulk=True))
        with self._lock:
            peer = self._peers[key] = self._peers.pop(key, peer)
            if len(self._peers) > _MAX_CONNECTIONS:
                self._peers.popitem(last=False)  # It closes when its last pull lets go of it.
            return peer


class Report(Protocol):
    """Tells the client how an import has fared."""

    def __call__(self, unreachable: str = "", failed: bool = False) -> None: ...


def import_slot(peers: Peers, context: Context, ticket: pb.Ticket, report: Report) -> Slot:
    """Makes a slot that pulls the value behind `ticket` when it is first needed.

    `report` is called with why the source is out of reach, if it is, and then once without when the
    ticket is no longer needed. That call may come from a finalizer.
    """
    slot = Slot()
    slot.source = _Import(peers, context, ticket, report)
    ended = weakref.finalize(slot, report)
    ended.atexit = False

    def report_once(done: Slot) -> None:
        if ended.detach():
            report(failed=done.error is not None)

    slot.when_done(report_once)
    return slot


class _Import:
    """The source of an imported slot. Whichever op first needs the value pulls it.

    It belongs to no executor, so one that is blocked or cancelled cannot keep it from another.
    """

    def __init__(self, peers: Peers, context: Context, ticket: pb.Ticket, report: Report) -> None:
        self._peers = peers
        self._context = context
        self._ticket = pb.Ticket()
        self._ticket.CopyFrom(ticket)  # The original would keep its whole batch in memory.
        self._report = report
        self._lock = threading.Lock()
        self._attempt: Slot | None = None  # Done when the thread that is pulling stops.
        self._redirected: Slot | None = (
            None  # While it is relayed: done when there is a new ticket.
        )

    def redirect(self, ticket: pb.Ticket) -> None:
        if (redirected := self._redirected) is not None:
            self._ticket.CopyFrom(ticket)
            self._redirected = None
            redirected.succeed(None)

    def fill(self, slot: Slot, token: CancelToken) -> None:
        while not (slot.done or token.cancelled):
            with self._lock:
                theirs = self._attempt if self._attempt and not self._attempt.done else None
                attempt = self._attempt = theirs or Slot()
            if theirs is not None:
                token.wait_for(theirs)
                continue
            try:
                if (redirected := self._redirected) is not None:
                    token.wait_for(slot, redirected)
                elif reason := self._pull(slot, token):
                    self._redirected = Slot()
                    self._report(reason)
            except Exception as error:
                slot.fail(explain(error))
            finally:
                attempt.succeed(None)

    def _pull(self, slot: Slot, token: CancelToken) -> str | None:
        """Pulls the value into `slot`, and resumes after a broken call.

        It returns why the source cannot be reached, if it cannot.
        """
        if not self._ticket.address:
            return "no address was given"
        ticket = self._ticket
        try:
            peer = self._peers.find(ticket, self._context)
        except PermissionDeniedError as refusal:
            return str(refusal)
        incoming = None
        failing_since = None
        while True:
            ticket.offset = incoming.received if incoming else 0
            call = peer.stub.pull(ticket)
            try:
                with token.interrupting(call.cancel):
                    stream = self._context.activity.counted("peer_in", call)
                    value = chunks.read_header(stream).value
                    peer.has_answered = True
                    if incoming is None or value != incoming.value:
                        incoming = IncomingValue(self._context, value)
                    incoming.fill(stream, ticket.offset if value.bulk_size else 0)
                incoming.deliver(slot, self._context.engine.host)
                return None
            except grpc.RpcError as error:
                error.__traceback__ = None  # It is the call too, so it would keep the op's inputs.
                if token.cancelled:
                    return None
                now = time.monotonic()
                if failing_since is None or (incoming and incoming.received > ticket.offset):
                    failing_since = now
                retry_seconds = _KNOWN_SECONDS if peer.has_answered else _FIRST_SECONDS
                if error.code() not in LINK_FAULTS or now - failing_since > retry_seconds:
                    return failure_reason(error)
                time.sleep(_RETRY_PAUSE_SECONDS)
            finally:
                call.cancel()
