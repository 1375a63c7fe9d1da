"""The frames on a connection to a data port. This parses them, and does no I/O of its own.

A frame is a size, a kind, and that many bytes. A stream is any number of messages and pieces of
data, and then an end, which holds an `Error` if the call has failed.
"""

import struct
from collections.abc import Callable, Iterator

from google.protobuf.message import DecodeError

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.chunks import Chunk, Unread
from teletensor._wire.protocol import MAX_MESSAGE_BYTES

MESSAGE, DATA, END = 0, 2, 3  # 1 is the shortcut's, for data in shared memory.
HEAD = struct.Struct("<IB")

_BUFFER_BYTES = 16 << 10  # Small, as data that lands here has to be copied.

# Writes to the view, and returns how many bytes that was: at least one, unless the source has
# ended. With its second argument it tries to fill the view.
Source = Callable[[memoryview, bool], int]


class Frames:
    """Reads the streams that follow each other on one connection. `interrupt` ends its source.

    Attributes:
        error: What the last stream's end held. Its code is 0 if the call went well.
    """

    def __init__(self, source: Source, interrupt: Callable[[], None]) -> None:
        self.error = pb.Error()
        self._source, self._interrupt = source, interrupt
        self._buffer = memoryview(bytearray(_BUFFER_BYTES))
        self._start = self._end = 0  # The part of the buffer that has yet to be parsed.
        self._unread = 0  # Of the current frame's data.
        self._is_cut = False

    @property
    def has_buffered(self) -> bool:
        return self._start < self._end

    def stream(self) -> Iterator[Chunk]:
        """Yields the next stream's chunks. It raises ConnectionError at a cut or a bad frame.

        Data is `Unread`, so that it can go straight to where it belongs. What has not been read
        when the next chunk is asked for is skipped.
        """
        while True:
            while self._unread:
                self._skip()
            if self._end - self._start < HEAD.size:
                self._buffer_at_least(HEAD.size)
            size, kind = HEAD.unpack_from(self._buffer, self._start)
            self._start += HEAD.size
            if kind not in (MESSAGE, DATA, END) or size > MAX_MESSAGE_BYTES:
                raise ConnectionError(f"a frame of kind {kind} and {size} bytes is not allowed")
            if kind == MESSAGE:
                yield self._take(size)
            elif kind == DATA:
                self._unread = size
                yield Unread(size, self._read_data, self._interrupt)
            else:
                try:
                    self.error = pb.Error.FromString(self._take(size))
                except DecodeError:
                    raise ConnectionError("a stream's end is not a valid message") from None
                return

    def _skip(self) -> None:
        self._buffer_at_least(1)
        count = min(self._unread, self._end - self._start)
        self._start += count
        self._unread -= count

    def _take(self, size: int) -> bytes:
        if size > _BUFFER_BYTES:
            whole = memoryview(bytearray(size))
            if self._read_into(whole) < size:
                raise ConnectionError("the connection ended inside a message")
            return bytes(whole)
        if self._end - self._start < size:
            self._buffer_at_least(size)
        self._start += size
        return bytes(self._buffer[self._start - size : self._start])

    def _buffer_at_least(self, size: int) -> None:
        buffer, kept = self._buffer, self._end - self._start
        if kept >= size:
            return
        if kept:
            buffer[:kept] = bytes(buffer[self._start : self._end])
        self._start, self._end = 0, kept
        while self._end < size:
            if self._is_cut or not (count := self._source(buffer[self._end :], False)):
                raise ConnectionError("the connection ended inside a stream")
            self._end += count

    def _read_data(self, view: memoryview) -> int:
        count = self._read_into(view[: self._unread])
        self._unread -= count
        return count

    def _read_into(self, view: memoryview) -> int:
        """Fills `view`, or as much of it as comes before a cut, and returns the count."""
        filled = min(len(view), self._end - self._start)
        view[:filled] = self._buffer[self._start : self._start + filled]
        self._start += filled
        while filled < len(view) and not self._is_cut:
            try:
                count = self._source(view[filled:], True)
            except OSError:
                count = 0
            filled += count
            self._is_cut = not count
        return filled
