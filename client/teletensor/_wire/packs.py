"""Packs: many arrays that travel as one value of bytes, and so cost little more than one array.

The arrays lie end to end, each starting at a multiple of `codec.ALIGNMENT`. None is of strings.
"""

import contextlib
import itertools
import mmap
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from teletensor._wire import chunks, codec, dtypes, worker_pb2 as pb
from teletensor._wire.codec import ALIGNMENT, Array
from teletensor._wire.dtypes import DType
from teletensor._wire.errors import InvalidArgumentError
from teletensor._wire.protocol import CHUNK_BYTES

MAX_MEMBERS = 16_384
# A smaller member is copied out of its pack, as it could not give most of its pages back.
_LEAST_KEPT_BYTES = 64 << 10
_CAN_GIVE_PAGES_BACK = hasattr(mmap, "MADV_HUGEPAGE")  # As Linux alone has.
_MOST_PIECES = 1000  # In one chunk. A system call takes 1,024.
_PADDING = memoryview(bytes(ALIGNMENT))


class Member(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]


def can_hold(dtype: DType) -> bool:
    """Whether a pack can have such a member, whose size must follow from its shape."""
    return dtype._kind not in ("string", "opaque")


def _padded(size: int) -> int:
    return size + -size % ALIGNMENT


def _value_of(size: int) -> pb.Value:
    return pb.Value(dtype=dtypes.uint8._code, shape=[size], bulk_size=size)


def write_pack(header: pb.Header, arrays: Sequence[tuple[Array, DType]]) -> Iterator[chunks.Chunk]:
    """Yields the chunks of a pack, from `header.offset` on. It sets `header.value`."""
    sizes = [array.size * dtype.itemsize for array, dtype in arrays]
    header.value.CopyFrom(_value_of(sum(map(_padded, sizes))))
    yield chunks.header_chunk(header)
    # Chunks are readied far ahead, as Python runs several times slower between large copies.
    offset, ready = header.offset, [chunks.Scattered([], 0)]
    for (array, dtype), size in zip(arrays, sizes, strict=True):
        is_lasting = codec.is_encoded(array, dtype)  # Or each piece overwrites the last.
        for piece in _pieces(array, dtype, size, offset):
            if ready[-1].size + len(piece) > CHUNK_BYTES or len(ready[-1].pieces) == _MOST_PIECES:
                if not is_lasting:  # Its copies must not pile up.
                    yield from ready
                    ready.clear()
                ready.append(chunks.Scattered([], 0))
            ready[-1].pieces.append(piece if is_lasting else memoryview(bytes(piece)))
            ready[-1].size += len(piece)
        offset = max(offset - _padded(size), 0)
    yield from filter(None, ready)


def _pieces(array: Array, dtype: DType, size: int, offset: int) -> Iterator[memoryview]:
    """Yields a member's `size` bytes and its padding, leaving out the first `offset`."""
    if offset < size:
        yield from chunks.write_data(array, dtype, offset)
    if padding := _PADDING[max(offset - size, 0) : -size % ALIGNMENT]:
        yield padding


class Pack(chunks.Assembly):
    """Collects a pack in one block of memory, where its members then stay.

    Fresh memory costs far less in huge pages, which only a large block gets. Each member gives its
    own pages back when it is freed, so that keeping one does not keep the rest.
    """

    def __init__(self, members: Sequence[Member]) -> None:
        self.members, self.sizes = members, _sizes_of(members)
        super().__init__(_value_of(sum(map(_padded, self.sizes))))

    def check(self, value: pb.Value) -> None:
        """Raises unless a header's value is what these members make."""
        if value != self.value:
            raise InvalidArgumentError(
                f"the pack's members take {self.value.bulk_size} bytes, not {value.bulk_size}"
            )

    def _allocate(self, size: int) -> codec.Bytes:
        if not _CAN_GIVE_PAGES_BACK:
            return super()._allocate(size)
        try:
            self._block = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        except OSError:
            raise MemoryError(f"cannot allocate {size} bytes") from None
        _advise(self._block, mmap.MADV_HUGEPAGE, 0, size)
        return np.frombuffer(self._block, np.uint8)

    def unpack(self) -> list[Array]:
        """Returns the members of a pack that is whole. Call it only once."""
        if _CAN_GIVE_PAGES_BACK:  # Or the system would fill the holes in again.
            _advise(self._block, mmap.MADV_NOHUGEPAGE, 0, len(self._block))
        arrays, copied_from = [], 0
        starts = itertools.accumulate(map(_padded, self.sizes), initial=0)
        for (dtype, shape), size, start in zip(self.members, self.sizes, starts, strict=False):
            if size < _LEAST_KEPT_BYTES or not _CAN_GIVE_PAGES_BACK:
                arrays.append(codec.decode(self._buffer[start : start + size], dtype, shape).copy())
                continue
            arrays.append(np.ndarray(shape, dtype.dtype, self._block, start))
            release = weakref.finalize(arrays[-1], _give_back, self._block, start, start + size)
            release.atexit = False
            _give_back(self._block, copied_from, start)
            copied_from = start + size
        if _CAN_GIVE_PAGES_BACK:
            _give_back(self._block, copied_from, len(self._block))
        return arrays


def _sizes_of(members: Sequence[Member]) -> list[int]:
    """Returns the bytes of each member, and raises if one cannot be in a pack."""
    if len(members) > MAX_MEMBERS:
        raise InvalidArgumentError(f"a pack may have {MAX_MEMBERS} members at most")
    for dtype, shape in set(members):
        if not can_hold(dtype):
            raise InvalidArgumentError(f"a pack cannot hold a {dtype} tensor")
        codec.check_size(dtype, shape, codec.least_size(dtype, shape))
    sizes = [codec.least_size(dtype, shape) for dtype, shape in members]
    if not 0 < sum(sizes) < 1 << 62:
        raise InvalidArgumentError(f"a pack cannot have {sum(sizes)} bytes")
    return sizes


def _give_back(block: mmap.mmap, start: int, end: int) -> None:
    """Frees the pages that lie wholly between two places."""
    start += -start % mmap.PAGESIZE
    end -= end % mmap.PAGESIZE
    if start < end:
        _advise(block, mmap.MADV_DONTNEED, start, end - start)


def _advise(block: mmap.mmap, advice: int, start: int, size: int) -> None:
    with contextlib.suppress(OSError):  # A kernel may have been built without huge pages.
        block.madvise(advice, start, size)
