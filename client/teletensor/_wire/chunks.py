"""Sends and receives large values as streams of `Chunk` messages.

A stream is a header and then the data, in pieces. The header holds a small value whole. Data chunks
are framed here, not by protobuf, which would copy each twice more in either direction.
"""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from google.protobuf.message import DecodeError

from teletensor._wire import codec, dtypes, worker_pb2 as pb
from teletensor._wire.errors import InvalidArgumentError
from teletensor._wire.protocol import CHUNK_BYTES


@dataclass(slots=True)
class Unread:
    """Bare data that is still in a socket. `read_into` returns a count, short after a cut."""

    size: int
    read_into: Callable[[memoryview], int]
    interrupt: Callable[[], None]  # Makes a read return, from another thread.

    def __len__(self) -> int:
        return self.size


@dataclass(slots=True)
class Scattered:
    """Bare data that lies in several places, from which a socket can take it with one call."""

    pieces: list[memoryview]
    size: int

    def __len__(self) -> int:
        return self.size


# A serialized message, or else data, which is valid until the next chunk is asked for.
Chunk = bytes | memoryview | Scattered | Unread


def pieces_of(data: Chunk) -> list[memoryview]:
    """Returns the memory of a chunk of data that is to be sent."""
    assert isinstance(data, memoryview | Scattered)
    return data.pieces if isinstance(data, Scattered) else [data]


_DATA_TAG = 0x0A  # Field 1, length-delimited.


# gRPC allocates and frees buffers for each chunk, and glibc would give each back to the system, to
# be faulted in again. It keeps twice the largest block that it has seen freed, so free a large one.
np.empty(8 * CHUNK_BYTES, np.uint8)


def header_chunk(header: pb.Header) -> bytes:
    """Serializes the chunk that starts a stream."""
    return pb.Chunk(header=header).SerializeToString()


def write_value(header: pb.Header, array: codec.Array, dtype: dtypes.DType) -> Iterator[Chunk]:
    """Yields the chunks of one value, from `header.offset` on. It sets `header.value`."""
    size = codec.wire_size(array, dtype)
    if size <= CHUNK_BYTES:
        header.value.CopyFrom(codec.encode_value(array, dtype))
        yield header_chunk(header)
    else:
        header.value.CopyFrom(pb.Value(dtype=dtype._code, shape=array.shape, bulk_size=size))
        yield header_chunk(header)
        yield from write_data(array, dtype, header.offset)


def write_data(array: codec.Array, dtype: dtypes.DType, offset: int) -> Iterator[memoryview]:
    """Yields an array's data with no header, leaving out the first `offset` bytes."""
    for piece in codec.encode_pieces(array, dtype):
        if offset < len(piece):
            yield piece[offset:]
        offset = max(offset - len(piece), 0)


def serialize(piece: Chunk) -> bytes:
    """Frames bare data as a `Chunk` message, for gRPC. A message is returned as it is."""
    if isinstance(piece, bytes):
        return piece
    prefix = bytearray([_DATA_TAG])
    size = len(piece)
    while size > 0x7F:  # Protobuf's varint: seven bits to a byte, the lowest first.
        prefix.append(size & 0x7F | 0x80)
        size >>= 7
    prefix.append(size)
    return b"".join((prefix, *pieces_of(piece)))


def in_memory(chunks: Iterator[Chunk]) -> Iterator[Chunk]:
    """Passes chunks on, and reads those that are `Unread`, so that they can be sent elsewhere."""
    for chunk in chunks:
        if isinstance(chunk, Unread):
            view = np.empty(chunk.size, np.uint8).data
            yield view[: chunk.read_into(view)]
        else:
            yield chunk


def read_header(chunks: Iterator[Chunk]) -> pb.Header:
    """Takes the first chunk of a stream, and returns the header that it must hold."""
    first = next(chunks, b"")
    try:
        chunk = pb.Chunk.FromString(first if isinstance(first, bytes) else b"")
    except DecodeError:
        raise InvalidArgumentError("a chunk is not a valid message") from None
    if not chunk.HasField("header"):
        raise InvalidArgumentError("a value must start with a header chunk")
    return chunk.header


def skip(chunks: Iterator[Chunk], size: int) -> None:
    """Passes over `size` bytes of data, or as many as there are."""
    while size > 0 and (chunk := next(chunks, None)) is not None:
        size -= len(chunk if isinstance(chunk, Unread) else _chunk_data(chunk))


def read_end(chunks: Iterator[Chunk]) -> None:
    """Reads to the end of a stream whose values have all come, which frees its connection."""
    if next(chunks, None) is not None:
        raise InvalidArgumentError("more was sent than the tensor holds")


class Assembly:
    """Collects the data of one value as it arrives. If a stream breaks, another can go on.

    Attributes:
        value: The value's dtype and shape, from the header.
        received: How many bytes of a large value have come, and so where to resume.
        data: The encoded elements, which are whole once `fill` has returned.
    """

    def __init__(self, value: pb.Value) -> None:
        self.value = value
        self.received = 0
        self.data: bytes | codec.Bytes = value.data
        self._lock = threading.Lock()
        self._fills = 0
        self._reading: Unread | None = None
        if size := value.bulk_size:
            codec.check_size(dtypes.from_code(value.dtype), value.shape, size)
            self.data = self._buffer = self._allocate(size)

    def _allocate(self, size: int) -> codec.Bytes:
        """Makes the buffer for a large value. A subclass may take it from elsewhere."""
        return codec.aligned_array((size,), dtypes.uint8.dtype)

    def fill(self, chunks: Iterator[Chunk], position: int) -> None:
        """Reads the rest of the data from `chunks`, which start at `position`."""
        size = self.value.bulk_size
        if position > self.received:
            raise InvalidArgumentError(f"the data starts at {position}, but {self.received} came")
        self._fills = turn = self._fills + 1
        if (earlier := self._reading) is not None:  # It may never learn that it has been cut.
            earlier.interrupt()
        while position < size:
            chunk = next(chunks, None)
            if chunk is None:
                raise InvalidArgumentError(f"the tensor ended after {position} of its {size} bytes")
            piece = chunk if isinstance(chunk, Unread) else _chunk_data(chunk)
            end = position + len(piece)
            if end > size:
                raise InvalidArgumentError(f"more than the tensor's {size} bytes were sent")
            # A broken stream may still be draining, and must not write to a finished value.
            with self._lock:
                if end <= self.received:
                    pass
                elif isinstance(piece, Unread):
                    end = position + self._read(piece, self._buffer[position:end].data, turn)
                else:
                    # NumPy releases the GIL while it copies; a memoryview would not.
                    self._buffer[self.received : end] = piece[self.received - position :]
                self.received = max(self.received, end)
            position = end

    def _read(self, piece: Unread, view: memoryview, turn: int) -> int:
        """Reads from a socket, in such a way that a later `fill` is not kept from the lock."""
        self._reading = piece
        try:
            if turn != self._fills:
                piece.interrupt()
            return piece.read_into(view)
        finally:
            self._reading = None


def _chunk_data(chunk: Chunk) -> codec.Bytes:
    """Returns the data in a chunk, with no copy. It undoes `serialize`."""
    if isinstance(chunk, memoryview):
        return np.frombuffer(chunk, np.uint8)
    if isinstance(chunk, bytes) and chunk[:1] == bytes([_DATA_TAG]):
        size = 0
        for index, byte in enumerate(chunk[1:6]):
            size |= (byte & 0x7F) << (7 * index)
            if byte < 0x80:
                if index + 2 + size == len(chunk):
                    return np.frombuffer(chunk, np.uint8, offset=index + 2)
                break
    raise InvalidArgumentError("expected a chunk that holds only data")
