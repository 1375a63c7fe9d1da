"""A call whose stream takes the shortcut. It acts as the gRPC call that it stands in for."""

import contextlib
import hmac
import socket
import threading
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.chunks import Chunk
from teletensor._wire.shortcut import SECRET_BYTES, Pipe

_HELLO_SECONDS = 5.0


class _Broken(grpc.RpcError):
    def code(self) -> grpc.StatusCode:
        return grpc.StatusCode.UNAVAILABLE

    def details(self) -> str:
        return "the worker's socket on this machine could not be used"


class ShortcutCall:
    """`call` is that of `Shortcut`. After `give_up`, the caller's next try should use gRPC."""

    def __init__(
        self, call: Any, give_up: Callable[[], None], outgoing: Iterator[Chunk] | None = None
    ) -> None:
        self._call, self._give_up, self._outgoing = call, give_up, outgoing
        self._incoming: Iterator[Chunk] | None = None

    def cancel(self) -> None:
        self._call.cancel()

    def _open(self) -> Pipe:
        offer: pb.ShortcutReply | None = next(self._call, None)
        if offer is None:
            raise _Broken
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.settimeout(_HELLO_SECONDS)
            connection.connect(offer.socket)
            connection.sendall(offer.secret[:SECRET_BYTES])
            proof, rings, _, _ = socket.recv_fds(
                connection, SECRET_BYTES, 1, socket.MSG_CMSG_CLOEXEC
            )
            pipe = Pipe(connection, rings[0] if rings else None)
            if not hmac.compare_digest(proof, offer.secret[SECRET_BYTES:]):
                raise ConnectionError
        except OSError:
            connection.close()
            self._call.cancel()
            self._give_up()
            raise _Broken from None

        def ended(call: Any) -> None:  # After a clean end there may still be data to read.
            if call.cancelled() or call.code() != grpc.StatusCode.OK:
                pipe.shut()

        self._call.add_done_callback(ended)
        return pipe

    def _write(self, pipe: Pipe) -> None:
        outgoing, self._outgoing = self._outgoing, None
        try:
            with contextlib.suppress(OSError):  # The gRPC call says why.
                for chunk in outgoing or ():
                    pipe.send(chunk)
        finally:
            pipe.shut(socket.SHUT_WR)

    def result(self) -> pb.UploadReply:
        self._write(self._open())
        for reply in self._call:
            found: pb.UploadReply = reply.uploaded
            return found
        raise _Broken

    def __iter__(self) -> "ShortcutCall":
        return self

    def __next__(self) -> Any:
        if self._incoming is None:
            self._incoming = iter(pipe := self._open())
            if self._outgoing is not None:
                threading.Thread(target=self._write, args=(pipe,), daemon=True).start()
        if (chunk := next(self._incoming, None)) is None:
            for _ in self._call:  # It raises the reason, if the stream was cut short.
                pass
            raise StopIteration
        return chunk
