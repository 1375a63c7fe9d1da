"""The source's end of a feed: it tells a peer as soon as each value that it wants is there."""

import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

import grpc
from google.protobuf.message import DecodeError

from teletensor._wire import chunks, codec, dtypes, worker_pb2 as pb
from teletensor._wire.bell import Bell
from teletensor._wire.dtypes import DType
from teletensor._wire.errors import Error
from teletensor._wire.protocol import CHUNK_BYTES, MESSAGE_TARGET_BYTES
from teletensor_server.engine.engine import explain
from teletensor_server.peers.streams import elements_of
from teletensor_server.policy.limits import MAX_REQUESTS
from teletensor_server.state.context import Context
from teletensor_server.state.memory.slots import Slot
from teletensor_server.state.worker import Worker

_QUICK_ELEMENTS = 2048
_INLINE_BYTES = 16 << 10  # Above this, protobuf's copies cost more than a chunk of its own.
_ANSWER_BYTES = 64  # Roughly, besides its data.
_TOO_LARGE = CHUNK_BYTES + 1  # The least size that is for a pull.

_Following = list[tuple[codec.Array, DType]]  # What goes after a message, as chunks.


class FeedServer:
    """Serves one stream. Its reader notes what is wanted, and its writer answers.

    A small value is sent by the thread that has computed it, if the socket has room, since waking
    the writer would cost more than that.
    """

    def __init__(self, worker: Worker, send: Callable[[chunks.Chunk], object]) -> None:
        self._worker, self._send = worker, send
        # Only the data port can tell, and reading a value from a GPU waits for all its kernels.
        self._has_room_for = None if worker.engine.has_gpu else getattr(send, "has_room_for", None)
        self._unexported: dict[int, Callable[[], None]] = {}  # Each ends a wait for an export.
        self._ready: deque[tuple[int, Slot | None, pb.Part | None]] = deque()
        self._sending = threading.Lock()
        self._bell = Bell()
        self._is_over = False

    def serve(self, messages: Iterator[bytes]) -> None:
        """Answers on this thread until the stream ends."""
        self._write(pb.Ready(), [])  # So that the peer knows that it has got through.
        threading.Thread(target=self._read, args=(messages,), name="feed", daemon=True).start()
        while not self._is_over:
            if self._ready:
                self._send_ready()
            else:
                self._bell.wait()
        with self._sending:
            self._ready.clear()

    def end(self) -> None:
        self._is_over = True
        self._bell.ring()

    def _read(self, messages: Iterator[bytes]) -> None:
        try:
            with contextlib.suppress(grpc.RpcError, DecodeError):
                for message in messages:
                    self._note(pb.Wants.FromString(message))
                    if len(self._unexported) + len(self._ready) > MAX_REQUESTS:
                        return
        finally:
            self.end()
            for request in self._unexported.copy():
                self._forget(request)

    def _note(self, wants: pb.Wants) -> None:
        contexts: dict[tuple[int, int], Context] = {}
        for want in wants.wants:
            ticket, request = want.ticket, want.request
            key = ticket.incarnation, ticket.context
            try:
                context = contexts[key] = contexts.get(key) or self._worker.find_exporter(ticket)
            except Error:
                self._answer(request, None, None)
                continue
            part = ticket.part if ticket.HasField("part") else None
            exported = partial(self._exported, context, request, part)
            self._forget(request)
            self._unexported[request] = partial(
                context.handles.forget_wait, ticket.secret, exported
            )
            context.handles.when_exported(ticket.secret, exported)
        for request in wants.unwanted:
            self._forget(request)

    def _forget(self, request: int) -> None:
        if stop_waiting := self._unexported.pop(request, None):
            stop_waiting()

    def _exported(
        self, context: Context, request: int, part: pb.Part | None, slot: Slot | None
    ) -> None:
        self._unexported.pop(request, None)
        if slot is None or (slot.source is not None and not slot.done):
            self._answer(request, None, None)  # A pull will say why not, or have it fetched.
        else:
            # The end of a context cancels its ops, but its client is the one to say why.
            slot.when_done(
                lambda done: self._answer(request, part, None if context.ended else done)
            )

    def _answer(self, request: int, part: pb.Part | None, slot: Slot | None) -> None:
        if not (self._is_over or self._answer_here(request, part, slot)):
            self._ready.append((request, slot, part))
            self._bell.ring()

    def _answer_here(self, request: int, part: pb.Part | None, slot: Slot | None) -> bool:
        """Sends a small array from this thread, if that cannot block. Says whether it did."""
        if slot is None or (array := slot.array) is None or slot.count > _QUICK_ELEMENTS:
            return False
        if self._has_room_for is None or not self._sending.acquire(blocking=False):
            return False
        try:
            if self._is_over or not self._has_room_for(array.nbytes):
                return False
            ready, following = pb.Ready(), _Following()
            self._fill(ready.answers.add(request=request).value, slot, part, following)
            self._write(ready, following)
            return True
        finally:
            self._sending.release()

    def _send_ready(self) -> None:
        ready, following, size = pb.Ready(), _Following(), 0
        while self._ready and size < MESSAGE_TARGET_BYTES:
            request, slot, part = self._ready.popleft()
            answer = ready.answers.add(request=request)
            size += _ANSWER_BYTES + (self._fill(answer.value, slot, part, following) if slot else 0)
        with self._sending:
            self._write(ready, following)

    def _write(self, ready: pb.Ready, following: _Following) -> None:
        data = (chunks.write_data(array, dtype, 0) for array, dtype in following)
        stream: Iterator[chunks.Chunk] = itertools.chain([ready.SerializeToString()], *data)
        for chunk in self._worker.activity.counted("peer_out", stream):
            self._send(chunk)

    def _fill(
        self, value: pb.Value, slot: Slot, part: pb.Part | None, following: _Following
    ) -> int:
        """Writes a value's answer, or its error. Returns how many bytes of it are to be sent."""
        error = slot.error
        if error is None:
            try:
                return self._fill_value(value, slot, part, following)
            except Exception as raised:
                error = explain(raised)
        value.CopyFrom(pb.Value(error=error))
        return error.ByteSize()

    def _fill_value(
        self, value: pb.Value, slot: Slot, part: pb.Part | None, following: _Following
    ) -> int:
        dtype, shape = slot.describe()
        if dtype is dtypes.variant:  # Its size is not known until a pull has serialized it.
            value.bulk_size = _TOO_LARGE
            return 0
        size = codec.least_size(dtype, shape)
        if slot.array is None and size > CHUNK_BYTES:  # On a GPU, looking would make a copy.
            if part is not None and part.axis < len(shape):
                size = size // shape[part.axis] * (part.stop - part.start)
            value.bulk_size = max(size, _TOO_LARGE)
            return 0
        array, dtype = elements_of(self._worker.engine, slot, part)
        size = codec.wire_size(array, dtype)
        value.dtype = dtype._code
        value.shape.extend(array.shape)
        if size <= _INLINE_BYTES:
            value.data = codec.encode(array, dtype)
            return size
        value.bulk_size = size
        if size > CHUNK_BYTES:
            return 0
        following.append((array, dtype))
        return size
