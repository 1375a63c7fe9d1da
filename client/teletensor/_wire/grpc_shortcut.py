"""The caller's end of the shortcut (see `shortcut.py`), in the shape of a gRPC call.

The caller starts a `Shortcut` call, whose first reply offers a socket and a secret. It connects,
each side shows half of the secret, and the stream then goes through a `Pipe`.
"""

import hmac
import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import grpc

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.chunks import Chunk
from teletensor._wire.shortcut import SECRET_BYTES, BrokenShortcut, Pipe

_HELLO_SECONDS = 5.0


class ShortcutCall:
    """Stands in for a gRPC call: an iterator of replies, or for an upload, a future.

    Args:
        call: The `Shortcut` call, which stays open beside the pipe.
        give_up: Called if the pipe cannot be made. The caller's next try should then use gRPC.
        outgoing: What to send, if anything.
    """

    def __init__(
        self, call: Any, give_up: Callable[[], None], outgoing: Iterator[Chunk] | None = None
    ) -> None:
        self._call = call
        self._give_up = give_up
        self._outgoing = outgoing
        self._incoming: Iterator[Chunk] | None = None

    def cancel(self) -> None:
        self._call.cancel()
        self._incoming = None  # A reader may have left off before the end.

    def _open(self) -> Pipe:
        """Waits for the worker's offer, and connects to it."""
        offer: pb.ShortcutReply | None = next(self._call, None)
        if offer is None:
            raise BrokenShortcut
        try:
            pipe = _connect(offer)
        except OSError:
            # If this side has hung up, as it does for a fork, the shortcut is not at fault.
            if not (self._call.done() and self._call.code() == grpc.StatusCode.CANCELLED):
                self._give_up()
            self._call.cancel()
            raise BrokenShortcut from None

        self._call.add_done_callback(partial(_shut_if_failed, pipe.weak_shut()))
        return pipe

    def _take_outgoing(self) -> Iterator[Chunk]:
        """Returns what is to be sent, and drops this call's reference to it."""
        outgoing, self._outgoing = self._outgoing, None
        return outgoing or iter(())

    def result(self) -> pb.UploadReply:
        """Sends an upload, and returns the worker's reply."""
        self._open().send_all(self._take_outgoing())
        for reply in self._call:
            found: pb.UploadReply = reply.uploaded
            return found
        raise BrokenShortcut

    def __iter__(self) -> "ShortcutCall":
        return self

    def __next__(self) -> Any:
        if self._call.cancelled():
            raise BrokenShortcut
        incoming = self._incoming = self._incoming or self._receive()
        return next(incoming)

    def _receive(self) -> Iterator[Chunk]:
        """Yields what comes through the pipe, while another thread sends what is outgoing."""
        pipe = self._open()
        if self._outgoing is not None:
            threading.Thread(
                target=pipe.send_all, args=(self._take_outgoing(),), daemon=True
            ).start()
        yield from pipe
        complete = pipe.complete
        pipe.shut()
        del pipe  # gRPC keeps its error, and so this frame.
        if not complete:
            for _ in self._call:  # It raises the reason, if the worker has one.
                pass
            raise BrokenShortcut


def _connect(offer: pb.ShortcutReply) -> Pipe:
    """Connects to the socket that a worker has offered, and checks that it knows the secret.

    It raises OSError if the worker has declined, or either side is out of file descriptors.
    """
    if not offer.socket:
        raise ConnectionRefusedError
    with ExitStack() as on_failure, ExitStack() as always:
        connection = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        connection.settimeout(_HELLO_SECONDS)
        connection.connect(offer.socket)
        connection.sendall(offer.secret[:SECRET_BYTES])
        proof, rings, flags, _ = socket.recv_fds(
            connection, SECRET_BYTES, 1, socket.MSG_CMSG_CLOEXEC
        )
        for ring in rings:
            always.callback(os.close, ring)
        ring_dropped = flags & socket.MSG_CTRUNC  # There was no descriptor left for it.
        if ring_dropped or not hmac.compare_digest(proof, offer.secret[SECRET_BYTES:]):
            raise ConnectionError
        pipe = Pipe(connection, rings[0] if rings else None)
        on_failure.pop_all()
        return pipe


def _shut_if_failed(shut: Callable[[], None], call: Any) -> None:
    """Shuts the pipe if its call has failed. After a clean end there may still be data to read."""
    if call.cancelled() or call.code() != grpc.StatusCode.OK:
        shut()
