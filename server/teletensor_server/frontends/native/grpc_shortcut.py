"""The Shortcut method: another method's stream, over a Unix socket and shared memory."""

import contextlib
import hmac
import os
import secrets
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import grpc

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.chunks import Chunk
from teletensor._wire.shortcut import SECRET_BYTES, BrokenShortcut, Pipe, new_ring

_WAIT_SECONDS = 30.0
_POLL_SECONDS = 0.25


def serve_shortcut(
    methods: Mapping[str, Callable[..., Any]],
    request: pb.ShortcutRequest,
    call: grpc.ServicerContext,
) -> Iterator[pb.ShortcutReply]:
    """`methods` are by the names of the request's fields."""
    kind = request.WhichOneof("method")
    if kind is None:
        call.abort(grpc.StatusCode.INVALID_ARGUMENT, "a shortcut must name a method")
    name, secret = f"\0teletensor {secrets.token_hex(16)}", secrets.token_bytes(2 * SECRET_BYTES)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(name)
        listener.listen()
        yield pb.ShortcutReply(socket=name.encode(), secret=secret)
        pipe = _accept(listener, secret, call, with_ring=kind != "link")
    try:
        if not call.add_callback(pipe.shutter()):
            return
        if kind == "upload":
            yield pb.ShortcutReply(uploaded=methods[kind](_whole(pipe), call))
        elif kind == "link":
            methods[kind](iter(pipe), call, pipe.offer)
        else:
            with contextlib.closing(methods[kind](getattr(request, kind), call)) as stream:
                pipe.send_all(stream)
    except BrokenShortcut as error:
        call.abort(error.code(), error.details())
    finally:
        pipe.shut()


def _whole(pipe: Pipe) -> Iterator[Chunk]:
    yield from pipe
    if not pipe.complete:
        raise BrokenShortcut


def _accept(
    listener: socket.socket, secret: bytes, call: grpc.ServicerContext, *, with_ring: bool
) -> Pipe:
    """Anyone on the machine can connect, so each side shows its half of the secret."""
    deadline = time.monotonic() + _WAIT_SECONDS
    listener.settimeout(_POLL_SECONDS)
    while call.is_active() and time.monotonic() < deadline:
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            connection = stack.enter_context(listener.accept()[0])
            connection.settimeout(20 * _POLL_SECONDS)
            if hmac.compare_digest(connection.recv(SECRET_BYTES), secret[:SECRET_BYTES]):
                rings = [new_ring()] if with_ring else []
                for ring in rings:
                    stack.callback(os.close, ring)
                socket.send_fds(connection, [secret[SECRET_BYTES:]], rings)
                stack.pop_all()
                return Pipe(connection, rings[0] if rings else None)
    call.abort(grpc.StatusCode.UNAVAILABLE, "nobody came to the shortcut's socket")
