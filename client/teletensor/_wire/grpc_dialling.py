"""Makes one connection to a worker's data port, and watches over it.

The caller starts a `Connect` call, whose first reply offers a port and a secret. It connects, and
each side shows half of the secret. The call then stays open, so that gRPC's pings find a worker
that has frozen, and the worker's reports find a socket that has stopped by itself.
"""

import hashlib
import hmac
import socket
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import grpc

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.addresses import Address
from teletensor._wire.http_proxies import proxy_variable
from teletensor._wire.shortcut import SECRET_BYTES
from teletensor._wire.sockets import Connection, Socket, TlsSocket

DIAL_SECONDS = 5.0
_IDLE_SECONDS = 120  # Then a connection that no call is using is closed.
_STALLED_SECONDS = 3.5  # Of reports that show bytes on their way, and none arriving.
_ECHO = bytes(20_000)  # Over any link's packet size, as some paths drop only large packets.


class NoDataPort(Exception):
    """Says why data must go through gRPC. `for_now` is set if another try may do better."""

    def __init__(self, reason: str, *, for_now: bool) -> None:
        super().__init__(reason)
        self.for_now = for_now


class Dialled(Connection):
    """A connection to a data port, and the gRPC call that it lasts as long as.

    Attributes:
        idle_since: When it was put aside, or None while a call is using it.
        failure: The error of the gRPC call, if that is what ended it.
    """

    def __init__(self, socket: Socket, call: Any, address: Address) -> None:
        super().__init__(socket)
        self.address = address
        self.made_at = time.monotonic()
        self.idle_since: float | None = None
        self.failure: tuple[grpc.StatusCode, str] | None = None
        self._call = call

    def close(self) -> None:
        self.socket.shut()
        self._call.cancel()

    def watch(self, on_stall: Callable[[], None]) -> None:
        """Returns once the connection has ended, which it sees to if the worker's side has."""
        stuck_at, stuck_since = None, 0.0
        try:
            for report in self._call:
                position = self._stuck_at(report)
                # By the clock, since a process that has slept finds many old reports at once.
                if position is None or position != stuck_at:
                    stuck_at, stuck_since = position, time.monotonic()
                elif time.monotonic() - stuck_since > _STALLED_SECONDS:
                    on_stall()
                    return
                since = self.idle_since
                if since is not None and time.monotonic() - since > _IDLE_SECONDS:
                    return
            if self.idle_since is None and not self.socket.is_shut:
                time.sleep(1)  # The worker has hung up, but its last words may be on their way.
        except grpc.RpcError as error:
            error.__traceback__ = None  # It is the call too, and so would form a cycle.
            if not self.socket.is_shut:
                self.failure = error.code(), error.details() or ""
        finally:
            self.close()

    def _stuck_at(self, report: pb.ConnectReply) -> int | None:
        """Returns how much has come to an end that is waiting for bytes which were sent to it."""
        ours = self.socket
        if ours.receiving and ours.received < report.sent:
            return ours.received
        if report.receiving and report.received < ours.sent:
            return -report.received  # So that it differs from the other direction's.
        return None


@dataclass(frozen=True)
class Dialler:
    """Dials the data port of the worker at `address`.

    Args:
        connect: Starts a `Connect` call there.
        has_tls: That call is encrypted, and so the data must be.
        permit: Returns what to dial for an address, or None if that is forbidden.
    """

    address: Address
    connect: Callable[[pb.ConnectRequest], Any]
    has_tls: bool
    permit: Callable[[Address], Address | None]

    def dial(self, seconds: float = DIAL_SECONDS, *, is_known: bool = False) -> Dialled:
        """Returns a new connection. It raises `NoDataPort`, or the error of the gRPC call.

        Unless the port `is_known` to work, it first tries large packets in both directions.
        """
        if proxy_variable(self.address):  # It is not to be bypassed.
            raise NoDataPort("the environment names a proxy", for_now=False)
        call = self.connect(pb.ConnectRequest(dialled_port=self.address.port))
        try:
            offer = _read_offer(call)
            target = self._target_of(offer)
            try:
                connection = Dialled(_greet(target, offer, seconds), call, target)
                if not is_known:
                    _try_echo(connection, seconds)
                return connection
            except (OSError, UnicodeError) as error:
                if call.done():  # The worker has gone, and its port is not at fault.
                    next(call, None)
                why = "no answer" if isinstance(error, TimeoutError) else _describe(error)
                raise NoDataPort(f"cannot reach {target}: {why}", for_now=True) from None
        except BaseException:
            call.cancel()
            raise

    def _target_of(self, offer: pb.ConnectReply) -> Address:
        if offer.declined:
            raise NoDataPort(offer.declined, for_now=offer.for_now)
        if self.has_tls and not offer.certificate:
            raise NoDataPort("a proxy lies between, and the data port has no TLS", for_now=False)
        offered = Address(offer.host or self.address.host, offer.port)
        if offered.is_loopback and offer.host and not self.address.is_loopback:
            raise NoDataPort("its data port is only on its loopback", for_now=False)
        if (target := self.permit(offered)) is None:
            raise NoDataPort(f"{offered} is not among the --peers", for_now=False)
        return target


def _read_offer(call: Any) -> pb.ConnectReply:
    try:
        return next(call, pb.ConnectReply(declined="it made no offer", for_now=True))
    except grpc.RpcError as error:
        if error.code() == grpc.StatusCode.UNIMPLEMENTED:
            raise NoDataPort("its release has no data port", for_now=False) from None
        raise


def _greet(target: Address, offer: pb.ConnectReply, seconds: float) -> Socket:
    """Connects, and checks that the other end is the worker that made the offer."""
    raw = socket.create_connection((target.host, target.port), seconds)
    if offer.certificate:
        made: Socket = (secure := TlsSocket(raw, _tls_context(), is_server=False))
        if hashlib.sha256(secure.shake_hands()).digest() != offer.certificate:
            raise ConnectionError("it has another certificate than the worker")
    else:
        made = Socket(raw)
    made.send(offer.secret[:SECRET_BYTES])
    proof, filled = memoryview(bytearray(SECRET_BYTES)), 0
    while filled < SECRET_BYTES and (count := made.receive_into(proof[filled:], False)):
        filled += count
    if not hmac.compare_digest(proof[:filled], offer.secret[SECRET_BYTES:]):
        raise ConnectionError("what answers there is not the worker")
    return made


def _try_echo(connection: Connection, seconds: float) -> None:
    connection.socket.raw.settimeout(seconds)
    try:
        connection.send(pb.ShortcutRequest(echo=_ECHO).SerializeToString())
        is_echoed = [*connection.frames.stream()] == [_ECHO]
    except OSError:
        is_echoed = False
    if not is_echoed:
        raise ConnectionError("large packets do not get through")
    connection.socket.raw.settimeout(None)


@cache
def _tls_context() -> ssl.SSLContext:
    """Trusts no authority. gRPC has verified the worker, which then names its very certificate."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context


def _describe(error: Exception) -> str:
    text = str(getattr(error, "strerror", None) or error)
    return text[:1].lower() + text[1:]
