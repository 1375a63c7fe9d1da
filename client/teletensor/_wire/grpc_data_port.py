"""The caller's side of a worker's data port: its open connections, and the calls on them.

Nobody waits to learn whether the port can be reached. Until it is known to work, a call goes
through gRPC while a thread dials. If that succeeds, the long calls are cancelled, and their callers
go on from where they were, as after any cut, but now on the data port.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator
from typing import Any

import grpc

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.bell import Bell
from teletensor._wire.chunks import Chunk
from teletensor._wire.errors import error_class
from teletensor._wire.grpc_call_error import CallError
from teletensor._wire.grpc_dialling import Dialled, Dialler, NoDataPort

_log = logging.getLogger(__name__)

_MOST_IDLE = 4
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 300.0  # After the port has failed.
_FIRST_REST_SECONDS = 30.0  # After it has let us in, and then failed.
_DOWN_PAUSE_SECONDS = 0.5  # After gRPC has failed, which says nothing of the port.
# So many connections in a row that break this young show that something is cutting them.
_MOST_QUICK_BREAKS, _QUICK_SECONDS = 5, 5.0


class DataPort:
    """Keeps connections to one worker's data port, and knows whether that is worth trying."""

    def __init__(self, dialler: Dialler) -> None:
        self.dialler = dialler
        self._idle: list[Dialled] = []
        self._movable: set[Any] = set()  # Calls through gRPC that are to move here.
        self._lock = threading.Lock()  # Guards `_is_seeking`.
        self._is_seeking = self._is_closed = self._is_declined = False
        self._wait_seconds = 0.0  # How long a dial is worth waiting for. 0: it may not work.
        self._paused_until = 0.0
        self._pause_seconds = _FIRST_PAUSE_SECONDS
        self._rest_seconds = _FIRST_REST_SECONDS
        self._quick_breaks = 0
        self._path = ""
        self._closing = Bell()

    def start(
        self, request: pb.ShortcutRequest, outgoing: Iterator[Chunk] | None
    ) -> "DataCall | None":
        """Starts a call here, or returns None if gRPC must do for now."""
        connection = self._take_idle()
        if connection is None and (seconds := self._wait_seconds):
            dialled = Bell()
            _spawn(self._add_connection, dialled)
            if not dialled.wait(seconds):
                self._wait_seconds = 0
            connection = self._take_idle()
        return None if connection is None else DataCall(self, connection, request, outgoing)

    def seek(self, movable: Any = None) -> None:
        """Dials in the background. On success it cancels `movable`, a call through gRPC."""
        if movable is not None:
            self._movable.add(movable)
            movable.add_done_callback(self._movable.discard)
        with self._lock:
            is_paused = time.monotonic() < self._paused_until
            if self._is_seeking or (is_paused and (self._is_declined or movable is None)):
                return
            self._is_seeking = True
        _spawn(self._seek)

    def close(self) -> None:
        """Stops dialling. The connections end with the gRPC channel that they were made through."""
        self._is_closed, self._wait_seconds = True, 0
        self._closing.ring()

    def put_back(self, connection: Dialled) -> None:
        """Takes back a connection whose call has ended cleanly."""
        self._quick_breaks = 0
        if len(self._idle) < _MOST_IDLE:
            self._keep(connection)
        else:
            connection.close()

    def note_break(self, connection: Dialled) -> None:
        """Hears that a connection broke by itself, and gives the port a rest if many do."""
        is_quick = time.monotonic() - connection.made_at < _QUICK_SECONDS
        self._quick_breaks = self._quick_breaks + 1 if is_quick else 0
        if self._quick_breaks >= _MOST_QUICK_BREAKS or connection.socket.is_starved:
            self._give_up_for_now()

    def _give_up_for_now(self) -> None:
        self._quick_breaks = 0
        self._pause(self._rest_seconds)
        self._rest_seconds = min(2 * self._rest_seconds, _LONGEST_PAUSE_SECONDS)
        self._note_path("gRPC, as the data port has stalled or keeps breaking")
        while connection := self._take_idle():
            connection.close()

    def _note_path(self, path: str) -> None:
        if path != self._path:
            self._path = path
            _log.info("%s: data goes through %s", self.dialler.address, path)

    def _pause(self, seconds: float) -> None:
        self._wait_seconds = 0
        self._paused_until = time.monotonic() + seconds

    def _keep(self, connection: Dialled) -> None:
        connection.idle_since = time.monotonic()
        self._idle.append(connection)

    def _take_idle(self) -> Dialled | None:
        with contextlib.suppress(IndexError):
            while (connection := self._idle.pop()).socket.is_shut:
                pass
            connection.idle_since = None
            return connection
        return None

    def _dial(self) -> Dialled | None:
        """Adds an idle connection and returns it, or else notes when to try again."""
        started = time.monotonic()
        try:
            connection = self.dialler.dial(is_known=bool(self._wait_seconds))
        except NoDataPort as refusal:
            self._note_path(f"gRPC ({refusal})")
            self._is_declined = not refusal.for_now
            self._pause(self._pause_seconds if refusal.for_now else _LONGEST_PAUSE_SECONDS)
            self._pause_seconds = min(4 * self._pause_seconds, _LONGEST_PAUSE_SECONDS)
        except grpc.RpcError as error:
            error.__traceback__ = None  # It is the call too, and so would form a cycle.
            self._pause(_DOWN_PAUSE_SECONDS)
        except ValueError:  # gRPC's error for a closed channel.
            self.close()
        else:
            if time.monotonic() < self._paused_until:  # The port was given up during the dial.
                connection.close()
                return None
            self._is_declined, self._pause_seconds = False, _FIRST_PAUSE_SECONDS
            self._wait_seconds = min(0.25 + 4 * (time.monotonic() - started), 2)
            self._note_path(f"the data port {connection.address}")
            self._keep(connection)
            return connection
        return None

    def _add_connection(self, dialled: Bell) -> None:
        connection = self._dial()
        dialled.ring()
        self._watch(connection)

    def _seek(self) -> None:
        """Dials until that works, or no call is left to move."""
        connection = None
        while True:
            self._closing.wait(self._paused_until - time.monotonic())
            if not self._is_closed and time.monotonic() >= self._paused_until:
                connection = self._dial()
            with self._lock:
                if connection or self._is_closed or self._is_declined or not self._movable:
                    self._is_seeking = False
                    break
        if connection is not None:
            _move(self._movable.copy())
        self._watch(connection)

    def _watch(self, connection: Dialled | None) -> None:
        if connection is not None:
            connection.watch(on_stall=self._give_up_for_now)
            with contextlib.suppress(ValueError):
                self._idle.remove(connection)


def _spawn(work: Any, *arguments: Any) -> None:
    threading.Thread(target=work, args=arguments, name="teletensor-data", daemon=True).start()


def _move(calls: set[Any]) -> None:
    for call in calls:
        call.has_moved = True
        call.cancel()


def has_moved(call: Any) -> bool:
    """Whether a call through gRPC was cancelled only so that it can go on over the data port."""
    return getattr(call, "has_moved", False)


class DataCall:
    """Stands in for a gRPC call: an iterator of replies, or for an upload, a future.

    A transfer that runs to its end gives the connection back. Anything else closes it.
    """

    def __init__(
        self,
        port: DataPort,
        connection: Dialled,
        request: pb.ShortcutRequest,
        outgoing: Iterator[Chunk] | None,
    ) -> None:
        self._port, self._connection = port, connection
        self._owned = [connection]  # Whoever pops this decides what becomes of the connection.
        self._request, self._outgoing = request, outgoing
        self._incoming: Iterator[Chunk] | None = None

    def cancel(self) -> None:
        if self._disown():
            self._connection.close()
        self._incoming = None  # A reader may have left off before the end.

    def _disown(self) -> bool:
        try:
            return bool(self._owned.pop())
        except IndexError:
            return False

    def result(self) -> pb.UploadReply:
        """Sends an upload, and returns the worker's reply."""
        *_, reply = b"", *self._receive()
        assert isinstance(reply, bytes)
        return pb.UploadReply.FromString(reply)

    def __iter__(self) -> "DataCall":
        return self

    def __next__(self) -> Any:
        incoming = self._incoming = self._incoming or self._receive()
        return next(incoming)

    def _receive(self) -> Iterator[Chunk]:
        connection, request = self._connection, self._request
        is_duplex = request.link or request.feed
        try:
            if not self._owned:
                raise ConnectionAbortedError
            connection.send(request.SerializeToString())
            if is_duplex:
                threading.Thread(target=self._send_all, daemon=True).start()
            elif request.upload:
                self._send_upload()
            yield from connection.frames.stream()
        except OSError:
            raise self._broken() from None
        error = connection.frames.error
        if is_duplex:
            self.cancel()
        elif self._disown():
            self._port.put_back(connection)
        if error.code:
            raise CallError(error_class(error.code).code, error.message)

    def _take_outgoing(self) -> Iterator[Chunk]:
        """Returns what is to be sent, and drops this call's reference to it."""
        outgoing, self._outgoing = self._outgoing, None
        return outgoing or iter(())

    def _send_upload(self) -> None:
        connection = self._connection
        for chunk in self._take_outgoing():
            connection.send(chunk)
            if connection.has_incoming:  # The worker has answered early, and wants no more.
                break
        connection.send_end()

    def _send_all(self) -> None:
        connection = self._connection
        try:
            for message in self._take_outgoing():
                connection.send(message)
            connection.send_end()
        except OSError:
            connection.socket.shut()  # So that the reader finds out.

    def _broken(self) -> CallError:
        connection = self._connection
        if not self._disown():
            return CallError(grpc.StatusCode.CANCELLED, "the call was cancelled")
        failure = connection.failure
        connection.close()
        if failure is not None:
            return CallError(*failure)
        self._port.note_break(connection)
        return CallError(grpc.StatusCode.UNAVAILABLE, "the connection to its data port broke")
