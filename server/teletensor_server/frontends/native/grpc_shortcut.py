"""The Shortcut method: another method's stream, over a Unix socket and shared memory."""

import contextlib
import hmac
import secrets
import socket
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import grpc

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.chunks import Chunk
from teletensor._wire.shortcut import SECRET_BYTES, BrokenShortcut, Pipe, machine, new_ring
from teletensor_server.policy.descriptors import Descriptors

_WAIT_SECONDS = 30.0
_POLL_SECONDS = 0.25


def serve_shortcut(
    methods: Mapping[str, Callable[..., Any]],
    descriptors: Descriptors,
    request: pb.ShortcutRequest,
    call: grpc.ServicerContext,
) -> Iterator[pb.ShortcutReply]:
    """Offers the client a socket, and then serves the method that it named over that.

    `methods` are keyed by the names of the request's fields. Where file descriptors are short it
    offers no socket, and the client makes the plain call.
    """
    kind = request.WhichOneof("method")
    if kind is None or kind not in methods:
        call.abort(grpc.StatusCode.INVALID_ARGUMENT, "a shortcut must name a method")
    with contextlib.ExitStack() as stack:
        # A link's socket was set aside when its client was let in.
        allowed = kind == "link" or stack.enter_context(descriptors.for_transfer())
        pipe = None
        if allowed and machine():
            with contextlib.suppress(OSError):
                pipe = yield from _offer(call, with_ring=kind != "link")
        if pipe is None:
            yield pb.ShortcutReply()
        else:
            yield from _carry(methods[kind], kind, request, call, pipe)


def _offer(
    call: grpc.ServicerContext, *, with_ring: bool
) -> Generator[pb.ShortcutReply, None, Pipe]:
    """Names a new socket to the client, and returns the pipe once the client has come to it."""
    name, secret = f"\0teletensor {secrets.token_hex(16)}", secrets.token_bytes(2 * SECRET_BYTES)
    with contextlib.ExitStack() as stack:
        rings = [stack.enter_context(new_ring())] if with_ring else []
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(name)
            listener.listen()
            yield pb.ShortcutReply(socket=name.encode(), secret=secret)
            connection = _accept(listener, secret[:SECRET_BYTES], call)
        with contextlib.ExitStack() as on_failure:
            on_failure.enter_context(connection)
            pipe = Pipe(connection, rings[0] if rings else None)
            socket.send_fds(connection, [secret[SECRET_BYTES:]], rings)
            on_failure.pop_all()
        return pipe


def _carry(
    method: Callable[..., Any],
    kind: str,
    request: pb.ShortcutRequest,
    call: grpc.ServicerContext,
    pipe: Pipe,
) -> Iterator[pb.ShortcutReply]:
    """Runs `method` with the pipe in place of its gRPC stream."""
    try:
        if not call.add_callback(pipe.weak_shut()):
            return
        if kind == "upload":
            yield pb.ShortcutReply(uploaded=method(_whole(pipe), call))
        elif kind == "link":
            method(iter(pipe), call, pipe.offer)
        else:
            with contextlib.closing(method(getattr(request, kind), call)) as stream:
                pipe.send_all(stream)
    except BrokenShortcut as error:
        call.abort(error.code(), error.details())
    finally:
        pipe.shut()


def _whole(pipe: Pipe) -> Iterator[Chunk]:
    """Yields the pipe's chunks, and raises if they were cut short."""
    yield from pipe
    if not pipe.complete:
        raise BrokenShortcut


def _accept(listener: socket.socket, secret: bytes, call: grpc.ServicerContext) -> socket.socket:
    """Waits for the caller who knows `secret`. Anyone on the machine can connect."""
    deadline = time.monotonic() + _WAIT_SECONDS
    listener.settimeout(_POLL_SECONDS)
    while call.is_active() and time.monotonic() < deadline:
        try:
            connection, _ = listener.accept()
        except TimeoutError:
            continue
        connection.settimeout(20 * _POLL_SECONDS)
        with contextlib.suppress(OSError):
            if hmac.compare_digest(connection.recv(SECRET_BYTES), secret):
                return connection
        connection.close()
    call.abort(grpc.StatusCode.UNAVAILABLE, "nobody came to the shortcut's socket")
