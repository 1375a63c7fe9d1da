"""The receiver's end of a feed: one standing call, on which a peer says what is ready."""

import itertools
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Protocol

import grpc

from teletensor._wire import chunks, worker_pb2 as pb
from teletensor._wire.bell import Bell
from teletensor._wire.errors import InvalidArgumentError
from teletensor._wire.grpc_data_port import has_moved
from teletensor._wire.protocol import CHUNK_BYTES
from teletensor_server.peers.grpc_pulls import Peer, Retries, UnreachableError
from teletensor_server.peers.streams import IncomingValue
from teletensor_server.state.activity import Activity

_IDLE_SECONDS = 120.0  # Then the call ends, and the next want starts another.
_HEALTHY_SECONDS = 5.0  # A call that has lasted this long was working, even if nothing came.
_MOST_IN_A_MESSAGE = 4096


class Wanter(Protocol):
    """What waits for one of a peer's values. Its wait ends with `ready` or `unreachable`."""

    ticket: pb.Ticket

    def make_room(self, value: pb.Value) -> IncomingValue | None:
        """Returns where a small value is to go, or None if there is no memory to spare."""

    def ready(self, size: int | None, arrived: IncomingValue | None = None) -> None:
        """Hears that the value exists. With no `size`, only a pull will tell anything of it."""

    def unreachable(self, reason: str) -> None: ...


class _Stream:
    """What one call has yet to send."""

    def __init__(self) -> None:
        self.wants: deque[int] = deque()
        self.unwanted: deque[int] = deque()
        self.bell = Bell()
        self.is_over = False


class Feed:
    """Asks a peer for values ahead of time. After a cut it asks again for those it still wants."""

    def __init__(self, peer: Peer, activity: Activity) -> None:
        self.peer = peer
        self._activity = activity
        self._requests = itertools.count(1)
        self._wanters: dict[int, Wanter] = {}
        self._lock = threading.Lock()  # So that each want goes on one stream, exactly once.
        self._stream: _Stream | None = None  # While there is one, a thread serves it.

    def want(self, wanter: Wanter) -> int:
        """Asks for a value at the next `flush`, and returns the number of that request."""
        request = next(self._requests)
        with self._lock:
            self._wanters[request] = wanter
            if self._stream is None:
                self._stream = _Stream()
                threading.Thread(target=self._run, name="feed", daemon=True).start()
            self._stream.wants.append(request)
        return request

    def flush(self) -> None:
        if stream := self._stream:
            stream.bell.ring()

    def withdraw(self, request: int) -> None:
        """Takes a request back. A finalizer may call this."""
        if self._wanters.pop(request, None) and (stream := self._stream):
            stream.unwanted.append(request)
            stream.bell.ring()

    def _run(self) -> None:
        retries = Retries(self.peer)
        try:
            while self._renew_stream():
                self._listen(retries)
        except Exception as error:
            with self._lock:
                wanters, self._wanters, self._stream = self._wanters, {}, None
            while wanters:
                _, wanter = wanters.popitem()
                if isinstance(error, UnreachableError):
                    wanter.unreachable(str(error))
                else:
                    wanter.ready(None)  # Its pull will meet the same error, and report it.

    def _renew_stream(self) -> bool:
        """Readies a stream that asks for all that is wanted, and says whether there is any."""
        with self._lock:
            self._stream = _Stream() if self._wanters else None
            if self._stream is not None:
                self._stream.wants.extend(self._wanters.copy())
            return self._stream is not None

    def _listen(self, retries: Retries) -> None:
        """Makes one call, and passes its answers on until it ends."""
        stream, began, messages = self._stream, time.monotonic(), 0
        assert stream is not None
        call = self.peer.stub.feed(self._messages(stream))
        try:
            replies = self._activity.counted("peer_in", call)
            for message in replies:
                self.peer.note_answer()
                messages += 1
                self._pass_on(message, replies)
        except grpc.RpcError as error:
            # The first message is only a greeting.
            was_working = messages > 1 or (messages and time.monotonic() - began > _HEALTHY_SECONDS)
            retries.pause_or_raise(error, made_progress=bool(was_working) or has_moved(call))
        finally:
            stream.is_over = True
            stream.bell.ring()
            call.cancel()

    def _pass_on(self, message: chunks.Chunk, following: Iterator[chunks.Chunk]) -> None:
        if not isinstance(message, bytes):
            raise InvalidArgumentError("a feed has data that belongs to no answer")
        for answer in pb.Ready.FromString(message).answers:
            value, wanter = answer.value, self._wanters.get(answer.request)
            size, arrived = value.bulk_size if answer.HasField("value") else None, None
            if size is not None and size <= CHUNK_BYTES:
                arrived = wanter.make_room(value) if wanter else None
                if arrived is None:
                    chunks.skip(following, size)
                elif size:
                    arrived.fill(following, 0)
                size = size or len(value.data)
            # Only now, so that it is asked for again if its data is cut short.
            if self._wanters.pop(answer.request, None) and wanter:
                wanter.ready(size, arrived)

    def _messages(self, stream: _Stream) -> Iterator[bytes]:
        while not stream.is_over:
            if stream.wants or stream.unwanted:
                yield self._next_message(stream)
            elif not (stream.bell.wait(_IDLE_SECONDS) or self._wanters):
                return

    def _next_message(self, stream: _Stream) -> bytes:
        message = pb.Wants()
        for _ in range(min(len(stream.wants), _MOST_IN_A_MESSAGE)):
            if wanter := self._wanters.get(request := stream.wants.popleft()):
                message.wants.add(request=request, ticket=wanter.ticket)
        for _ in range(min(len(stream.unwanted), _MOST_IN_A_MESSAGE)):
            message.unwanted.append(stream.unwanted.popleft())
        return message.SerializeToString()
