"""The Connect method: a connection to the data port, on which the other streams are served.

The gRPC call lets the caller in, and lasts as long as the connection. Its thread only reports, and
another serves one call after another on the socket.
"""

import contextlib
import logging
import secrets
import threading
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, NoReturn

import grpc
from google.protobuf.message import DecodeError

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.addresses import Address
from teletensor._wire.bell import Bell
from teletensor._wire.chunks import Chunk
from teletensor._wire.grpc_call_error import CallError
from teletensor._wire.grpc_dialling import DIAL_SECONDS
from teletensor._wire.shortcut import SECRET_BYTES
from teletensor._wire.sockets import Connection, Socket
from teletensor_server.frontends.native.data_listener import DataListener
from teletensor_server.frontends.native.grpc_access import caller_of
from teletensor_server.policy.access import Access
from teletensor_server.policy.descriptors import Descriptors

_log = logging.getLogger(__name__)

_REPORT_SECONDS = 2.0
_QUICK_BYTES = 8 << 10  # This much fits a socket that says that it has room.
_DUPLEX = ("link", "feed")


class DataPortServer:
    """Offers connections to the port at `address`, or declines them if that is None.

    `listen` is where gRPC listens. `methods` are keyed by the fields of `ShortcutRequest`.
    """

    def __init__(
        self,
        address: Address | None,
        listen: Address,
        access: Access,
        descriptors: Descriptors,
        methods: Mapping[str, Callable[..., Any]],
    ) -> None:
        self._address, self._listen = address, listen
        self._access, self._descriptors, self._methods = access, descriptors, methods
        self._listener = address and DataListener(address, access.data_tls)
        self._served: set[_Served] = set()

    def close_idle(self) -> None:
        """Ends the connections that have no call on them."""
        for each in self._served.copy():
            if each.method is None:
                each.end()

    def connect(
        self, request: pb.ConnectRequest, call: grpc.ServicerContext
    ) -> Iterator[pb.ConnectReply]:
        if self._listener is None:
            yield pb.ConnectReply(declined="it has no data port")
        elif request.dialled_port != self._listen.port:
            yield pb.ConnectReply(declined="a proxy, a tunnel or a forwarded port lies between")
        else:
            with self._descriptors.for_connection() as allowed:
                if not allowed:
                    yield pb.ConnectReply(declined="it is short of file descriptors", for_now=True)
                elif connection := (yield from self._offer(self._listener, call)):
                    yield from self._report(_Served(connection, self._methods, call), call)

    def _offer(
        self, listener: DataListener, call: grpc.ServicerContext
    ) -> Generator[pb.ConnectReply, None, Connection | None]:
        """Names the port and a secret, and returns the connection that comes with that."""
        assert self._address is not None
        secret, bell = secrets.token_bytes(2 * SECRET_BYTES), Bell()
        came: list[Socket] = []

        def take(socket: Socket) -> None:
            came.append(socket)
            bell.ring()

        host = self._address.host
        with listener.expecting(secret[:SECRET_BYTES], take):
            yield pb.ConnectReply(
                host="" if host == self._listen.host or self._address.is_wildcard else host,
                port=self._address.port,
                secret=secret,
                certificate=self._access.certificate_digest,
            )
            if call.add_callback(bell.ring):
                bell.wait(3 * DIAL_SECONDS)
        with contextlib.suppress(IndexError, OSError):
            connection = Connection(came.pop())
            connection.socket.send(secret[SECRET_BYTES:])
            return connection
        return None

    def _report(self, served: "_Served", call: grpc.ServicerContext) -> Iterator[pb.ConnectReply]:
        """Has a connection served, and tells the caller what has passed on it until it ends."""
        socket = served.connection.socket
        self._served.add(served)
        try:
            if not call.add_callback(served.ended.ring):
                return
            threading.Thread(target=served.run, name="data", daemon=True).start()
            while not served.ended.wait(_REPORT_SECONDS):
                caller_of(self._access, call)  # Its token may have been revoked.
                yield pb.ConnectReply(
                    sent=socket.sent, received=socket.received, receiving=socket.receiving
                )
        finally:
            self._served.discard(served)
            served.end()


class _Served:
    """One connection. To the method that is running on it, this is the `Call`."""

    def __init__(
        self,
        connection: Connection,
        methods: Mapping[str, Callable[..., Any]],
        call: grpc.ServicerContext,
    ) -> None:
        self.connection = connection
        self.method: str | None = None
        self.ended = Bell()
        self._methods = methods
        self._metadata, self._auth_context = call.invocation_metadata(), call.auth_context()
        self._callbacks: list[Callable[[], None]] = []

    def invocation_metadata(self) -> Any:
        return self._metadata

    def auth_context(self) -> Any:
        return self._auth_context

    def add_callback(self, callback: Callable[[], None]) -> bool:
        self._callbacks.append(callback)
        return not self.connection.socket.is_shut

    def abort(self, code: grpc.StatusCode, details: str) -> NoReturn:
        raise CallError(code, details)

    def end(self) -> None:
        self.connection.socket.shut()
        self.ended.ring()
        for callback in self._callbacks.copy():
            callback()

    def run(self) -> None:
        try:
            while self.method not in _DUPLEX:
                self.method = None
                self._serve_call()
                self._callbacks.clear()
        except (OSError, DecodeError):
            pass  # The caller has gone, or does not speak the protocol.
        except Exception:
            _log.exception("a call on the data port failed")
        finally:
            self.end()
            self._callbacks.clear()

    def _serve_call(self) -> None:
        connection = self.connection
        incoming = connection.frames.stream()
        first = next(incoming, None)
        request = pb.ShortcutRequest.FromString(first if isinstance(first, bytes) else b"")
        if (kind := request.WhichOneof("method")) is None:
            raise ConnectionError("a call must name a method")
        self.method, method, error = kind, self._methods.get(kind), b""
        try:
            if method is None:
                connection.send(request.echo)
            elif kind in _DUPLEX:
                method(_messages(incoming), self, _Sender(connection))
            elif kind == "upload":
                connection.send(method(_whole(incoming), self).SerializeToString())
            else:
                with contextlib.closing(method(getattr(request, kind), self)) as stream:
                    for chunk in stream:
                        connection.send(chunk)
        except CallError as refusal:
            code, _ = refusal.code().value
            error = pb.Error(code=code, message=refusal.details()).SerializeToString()
        connection.send_end(error)
        if kind == "upload":
            for _ in incoming:  # After an early answer, what was already on its way.
                pass


class _Sender:
    """Sends a link's or a feed's messages. If the other end has gone, reading will tell."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def __call__(self, message: Chunk | None) -> None:
        try:
            if message is not None:
                self._connection.send(message)
        except OSError:
            self._connection.socket.shut()

    def has_room_for(self, size: int) -> bool:
        """Whether sending so many bytes now is sure not to block."""
        return size <= _QUICK_BYTES and self._connection.socket.is_ready(writing=True)


def _messages(incoming: Iterator[Chunk]) -> Iterator[bytes]:
    """Yields a stream's messages, until it ends, is cut, or has anything else."""
    with contextlib.suppress(OSError):
        for chunk in incoming:
            if not isinstance(chunk, bytes):
                return
            yield chunk


def _whole(incoming: Iterator[Chunk]) -> Iterator[Chunk]:
    """Yields a stream's chunks, and raises as gRPC would if they are cut short."""
    try:
        while (chunk := next(incoming, None)) is not None:  # `yield from` would close `incoming`.
            yield chunk
    except OSError as error:
        raise CallError(grpc.StatusCode.UNAVAILABLE, str(error)) from None
