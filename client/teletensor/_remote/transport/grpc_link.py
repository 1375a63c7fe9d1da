"""Keeps a gRPC stream under a link, and replaces it when it ends."""

import secrets
import threading
import time
from collections.abc import Callable
from typing import Any

import grpc

from teletensor._remote.link.link import Link
from teletensor._wire import worker_pb2 as pb
from teletensor._wire.errors import Error, error_class
from teletensor._wire.grpc_stub import Stub, failure_reason

_FIRST_PAUSE_SECONDS = 0.01
_LONGEST_PAUSE_SECONDS = 0.5
_OPEN_SECONDS = 30
_REFUSALS = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED)


def _why(error: grpc.RpcError) -> tuple[str, type[Error] | None]:
    refusal = error_class(error.code().value[0]) if error.code() in _REFUSALS else None
    return failure_reason(error), refusal


class Stream:
    """`request` opens another context, if the worker loses this one."""

    def __init__(
        self, link: Link, stub: Stub, request: pb.OpenRequest, on_break: Callable[[], None]
    ) -> None:
        self._link = link
        self._stub = stub
        self._request = request
        self._on_break = on_break
        self._call: Any = None
        self._pause = _FIRST_PAUSE_SECONDS
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="teletensor-link", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        if self._call is not None:
            self._call.cancel()
        self._stub.close()
        self._thread.join(timeout=1)

    def redirect(self, stub: Stub) -> None:
        """Call it between streams, from `on_break`."""
        self._stub, old = stub, self._stub
        self._request.address = self._link.address
        old.close()

    def _run(self) -> None:
        link = self._link
        while link.ended is None:
            try:
                if link.lost:
                    self._reopen()
                else:
                    self._carry()
            except Exception as error:
                link.lose_for_good(f"the client could not read a reply: {error!r}")
                link.stream_ended("the client failed")

    def _carry(self) -> None:
        link = self._link
        why: tuple[str, type[Error] | None] = ("the stream ended", None)
        try:
            self._call = self._stub.link(link.new_stream(), link.nearby)
            for message in self._call:
                self._pause = _FIRST_PAUSE_SECONDS
                if not link.receive(message):
                    self._call.cancel()
                    break
        except grpc.RpcError as error:
            why = _why(error)
        link.stream_ended(*why)
        self._on_break()
        if not link.lost:
            self._stopped.wait(self._next_pause())

    def _reopen(self) -> None:
        link, request = self._link, self._request
        request.key = secrets.token_bytes(16)
        request.known_catalogs[:] = [link.opened.catalog_hash]
        due = 0.0
        while link.lost and link.ended is None:
            if not link.stand_in(max(due - time.monotonic(), 0) if due else 1):
                continue
            if time.monotonic() < due:
                continue
            self._call = call = self._stub.open.future(request, timeout=_OPEN_SECONDS)
            call.add_done_callback(lambda _: link.post(None))
            while not call.done():
                link.stand_in(1)
            try:
                reply = call.result()
            except grpc.FutureCancelledError:
                return
            except grpc.RpcError as error:
                link.down, link.refusal = _why(error)
                self._on_break()
            else:
                if reply.HasField("error"):
                    link.down, link.refusal = reply.error.message, error_class(reply.error.code)
                else:
                    link.reopened(request.key, reply)
            due = time.monotonic() + self._next_pause()

    def _next_pause(self) -> float:
        pause, self._pause = self._pause, min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
        return pause
