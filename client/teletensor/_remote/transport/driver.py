"""Runs a link over a transport: keeps a stream under it, and opens a context when one is lost."""

import secrets
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Protocol

from teletensor._remote.link.link import Link, Stream
from teletensor._remote.link.states import Fault, State
from teletensor._wire import worker_pb2 as pb
from teletensor._wire.bell import Bell
from teletensor._wire.errors import error_class

_IDLE_SECONDS = 1.0  # Between two looks at a link that has nothing to do.


class TransportError(Exception):
    """A call that did not reach the worker, or that the worker refused."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault.reason)
        self.fault = fault


class StreamMoved(Exception):
    """The transport has ended a stream, as it has found a better path for the next."""


class Transport(Protocol):
    """What a link needs of the network. `grpc_link.py` has the real one."""

    def stream(self, messages: Iterator[bytes]) -> Iterator[bytes]:
        """Sends `messages` from another thread, and yields the replies.

        It may raise TransportError or StreamMoved.
        """

    def open(self, request: pb.OpenRequest) -> Future[pb.OpenReply]:
        """Asks for a context. The future may fail with TransportError."""

    def cancel(self) -> None:
        """Ends the latest call, from any thread."""

    def close(self) -> None: ...


class Driver:
    """The thread that reads a link's replies. The transport's own thread runs `_messages`.

    Args:
        request: What opened the context. With a new key, it opens the next.
        on_break: Called on this thread after each call that ends or fails.
    """

    def __init__(
        self,
        link: Link,
        transport: Transport,
        request: pb.OpenRequest,
        on_break: Callable[[], None],
    ) -> None:
        self._link, self._transport, self._request = link, transport, request
        self._on_break = on_break
        self._stopping = Bell()
        self._thread = threading.Thread(target=self._run, name="teletensor-link", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Closes the transport of a link that has ended, and waits briefly for the thread."""
        self._stopping.ring()
        self._transport.cancel()
        self._transport.close()
        self._thread.join(timeout=1)

    def _run(self) -> None:
        link = self._link
        while not link.is_ended:
            try:
                if link.status.state is State.LOST:
                    link.stand_in(_IDLE_SECONDS)
                elif link.is_lost:
                    self._reopen()
                else:
                    self._carry_stream()
            except Exception as error:
                link.end_as_lost(f"the client could not read a reply: {error!r}")

    def _carry_stream(self) -> None:
        link, fault = self._link, Fault("the stream ended")
        stream = link.open_stream()
        try:
            for message in self._transport.stream(self._messages(stream)):
                if not link.receive(stream, message):
                    self._transport.cancel()
                    break
        except StreamMoved:
            link.close_stream(stream)
            return
        except TransportError as error:
            fault = error.fault
        link.stream_ended(stream, fault)
        self._on_break()
        if not (link.is_lost or link.is_ended):
            self._stopping.wait(link.pause_seconds)

    def _messages(self, stream: Stream) -> Iterator[bytes]:
        link = self._link
        yield stream.attach
        while link.carries(stream):
            message = link.next_message(stream)
            if message is None and not link.gather(stream, link.heartbeat_seconds):
                message = link.heartbeat(stream)
            if message is not None:
                yield message

    def _reopen(self) -> None:
        """Asks for a context until there is one, and answers for the lost one meanwhile."""
        link, request = self._link, self._request
        request.key = secrets.token_bytes(16)  # One for all tries, so that they make one context.
        request.known_catalogs[:] = [link.opened.catalog_hash]
        while link.is_lost:
            request.address_space, request.address = link.name, link.address
            call = self._transport.open(request)
            call.add_done_callback(lambda _: link.inbox.wake())
            while link.is_lost and not call.done():
                link.stand_in(_IDLE_SECONDS)
            if call.done():
                self._conclude_open(call)
            due = time.monotonic() + link.pause_seconds
            while link.is_lost and (left := due - time.monotonic()) > 0:
                link.stand_in(left)

    def _conclude_open(self, call: Future[pb.OpenReply]) -> None:
        try:
            reply = call.result()
        except TransportError as error:
            self._link.open_failed(error.fault)
            self._on_break()
            return
        if reply.HasField("error"):
            self._link.open_failed(Fault(reply.error.message, error_class(reply.error.code)))
        else:
            self._link.reopened(self._request.key, reply)
