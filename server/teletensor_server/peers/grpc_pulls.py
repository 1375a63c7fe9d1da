"""Pulls one value from another worker, and goes on from where a call was cut."""

import math
import threading
import time
from collections.abc import Callable

import grpc

from teletensor._wire import chunks, worker_pb2 as pb
from teletensor._wire.errors import PermissionDeniedError
from teletensor._wire.grpc_data_port import has_moved
from teletensor._wire.grpc_stub import LINK_FAULTS, Stub, failure_reason
from teletensor_server.peers.streams import IncomingValue
from teletensor_server.state.activity import Activity
from teletensor_server.state.cancelling import CancelToken

# How long a call that makes no progress is tried again. A source that has answered before has
# only a broken link, and gets longer than one that may never be within reach.
_FIRST_SECONDS, _KNOWN_SECONDS = 0.3, 3.0
_RETRY_PAUSE_SECONDS = 0.05


class UnreachableError(Exception):
    """Says why a source cannot be reached, so that the client must relay its values."""


class Peer:
    """Another worker. It is dialled at first use, since that may have to look up its name."""

    def __init__(self, dial: Callable[[], Stub]) -> None:
        self.has_answered = False
        self.given_up_at = -math.inf  # When a call was last given up, if none has worked since.
        self._dial = dial
        self._stub: Stub | None = None
        self._lock = threading.Lock()

    def note_answer(self) -> None:
        self.has_answered, self.given_up_at = True, -math.inf

    @property
    def stub(self) -> Stub:
        with self._lock:
            try:
                self._stub = self._stub or self._dial()
            except PermissionDeniedError as refusal:
                raise UnreachableError(str(refusal)) from None
            return self._stub


class Retries:
    """Decides whether a call to a peer that has failed is worth making again."""

    def __init__(self, peer: Peer) -> None:
        self._peer = peer
        self._failing_since: float | None = None

    def pause_or_raise(self, error: grpc.RpcError, *, made_progress: bool) -> None:
        error.__traceback__ = None  # It is the call too, so it would keep the op's inputs.
        now = time.monotonic()
        if made_progress or self._failing_since is None:
            self._failing_since = now
        seconds = _KNOWN_SECONDS if self._peer.has_answered else _FIRST_SECONDS
        if error.code() not in LINK_FAULTS:
            raise UnreachableError(failure_reason(error)) from None
        # A long queue of copies must not each wait to find the same again.
        is_known = now - self._peer.given_up_at < _KNOWN_SECONDS and not made_progress
        if is_known or now - self._failing_since > seconds:
            self._peer.given_up_at = now
            raise UnreachableError(failure_reason(error)) from None
        if now > self._failing_since:
            time.sleep(_RETRY_PAUSE_SECONDS)


def pull(
    peer: Peer,
    ticket: pb.Ticket,
    size: int | None,
    receive: Callable[[pb.Value], IncomingValue],
    token: CancelToken,
    activity: Activity,
) -> IncomingValue | None:
    """Returns the whole value that `ticket` names, or None if `token` is cancelled first.

    `size` is its bytes, if those are known. `receive` makes room for it, given its header.
    """
    incoming, retries = None, Retries(peer)
    while not token.cancelled:
        offset = ticket.offset = incoming.received if incoming else 0
        call = peer.stub.pull(ticket, size)
        try:
            with token.interrupting(call.cancel):
                stream = activity.counted("peer_in", call)
                value = chunks.read_header(stream).value
                peer.note_answer()
                if incoming is None or value != incoming.value:
                    incoming = receive(value)
                incoming.fill(stream, offset if value.bulk_size else 0)
                chunks.read_end(stream)
            return incoming
        except grpc.RpcError as error:
            error.__traceback__ = None
            if not token.cancelled:
                received = incoming.received if incoming else 0
                retries.pause_or_raise(error, made_progress=received > offset or has_moved(call))
        finally:
            call.cancel()
    return None
