"""Imports: values that this worker pulls from another when an op first needs them."""

import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable

import grpc

from teletensor._wire import chunks, worker_pb2 as pb
from teletensor._wire.addresses import parse_address
from teletensor._wire.grpc_stub import Stub, failure_reason
from teletensor_server.engine.engine import Engine, explain
from teletensor_server.peers.streams import read_slot
from teletensor_server.state.slots import CancelToken, Slot

_MAX_CONNECTIONS = 256
_ATTEMPTS = 3  # A pull may be repeated, and the first may find a connection that has gone stale.


class Peers:
    """Connections to other workers, shared by all contexts."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._stubs: OrderedDict[tuple[str, int], Stub] = OrderedDict()
        self._lock = threading.Lock()

    def stub(self, ticket: pb.Ticket) -> Stub:
        # By incarnation too: a new worker at an old address must not inherit a reconnect delay.
        key = (ticket.address, ticket.incarnation)
        with self._lock:
            stub = self._stubs.pop(key, None) or Stub(parse_address(ticket.address), bulk=True)
            self._stubs[key] = stub
            if len(self._stubs) > _MAX_CONNECTIONS:
                self._stubs.popitem(last=False)  # It closes when its last pull lets go of it.
            return stub


def import_slot(peers: Peers, ticket: pb.Ticket, report: Callable[[str], None]) -> Slot:
    """A slot for the value behind `ticket`.

    `report` is called with why the source is out of reach, if it is, and then once with "" when
    the ticket is no longer needed. That call may come from a finalizer.
    """
    slot = Slot()
    slot.source = _Import(peers, ticket, report)
    ended = weakref.finalize(slot, report, "")
    ended.atexit = False
    slot.when_done(lambda _: ended())
    return slot


class _Import:
    """Whichever op needs the value first pulls it.

    It belongs to no executor, so one that is blocked or cancelled cannot keep it from another.
    """

    def __init__(self, peers: Peers, ticket: pb.Ticket, report: Callable[[str], None]) -> None:
        self._peers = peers
        self._ticket = pb.Ticket()
        self._ticket.CopyFrom(ticket)  # The original would keep its whole batch in memory.
        self._report = report
        self._lock = threading.Lock()
        self._attempt: Slot | None = None  # Done when the thread that is pulling stops.
        self._relayed = False

    def fill(self, slot: Slot, token: CancelToken) -> None:
        while not (slot.done or token.cancelled):
            with self._lock:
                theirs = self._attempt if self._attempt and not self._attempt.done else None
                attempt = self._attempt = theirs or Slot()
            if theirs is not None:
                token.wait_for(theirs)
                continue
            try:
                if self._relayed:
                    token.wait_for(slot)
                elif reason := self._pull(slot, token):
                    self._relayed = True
                    self._report(reason)
            except Exception as error:
                slot.fail(explain(error))
            finally:
                attempt.succeed(None)

    def _pull(self, slot: Slot, token: CancelToken) -> str | None:
        """Returns why the source cannot be reached, if it cannot."""
        if not self._ticket.address:
            return "no address was given"
        engine, stub = self._peers.engine, self._peers.stub(self._ticket)
        for attempt in range(1, _ATTEMPTS + 1):
            started = time.monotonic()
            call = stub.pull(self._ticket)
            try:
                with token.interrupting(call.cancel):
                    read_slot(engine, slot, chunks.read_header(call).value, call, engine.host)
            except grpc.RpcError as error:
                if token.cancelled:
                    break
                quick = time.monotonic() - started < 1
                if attempt == _ATTEMPTS or not quick or error.code() != grpc.StatusCode.UNAVAILABLE:
                    return failure_reason(error)
                time.sleep(0.1)
            else:
                break
        return None
