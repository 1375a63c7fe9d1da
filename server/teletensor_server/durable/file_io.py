"""Moves bytes to and from a file, through the system's page cache or past it.

Going past it suits a busy context's snapshot, which is seldom read. Filling the cache takes far
more of the processor's time, and pushes out spilled tensors and files that will be read.

That must start at an offset that is a multiple of `DIRECT_ALIGNMENT`. An uneven end goes through
the cache, and so does everything where there is no `O_DIRECT`.
"""

import fcntl
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from teletensor._wire.codec import Bytes, aligned_array

DIRECT_ALIGNMENT = 4096  # Of an address, an offset and a size.
_DIRECT = getattr(os, "O_DIRECT", 0)  # macOS has none.


def write_all(descriptor: int, data: bytes | memoryview) -> None:
    """Writes through the cache, in as many calls as it takes."""
    written = os.write(descriptor, data)
    while written < len(data):
        written += os.write(descriptor, memoryview(data)[written:])


def write_past_cache(descriptor: int, data: Bytes) -> None:
    aligned, written = _aligned_for(data), 0
    if not np.may_share_memory(aligned, data):
        aligned[:] = data[: aligned.size]
    with _trying_direct(descriptor):
        written = os.write(descriptor, aligned.data)
    write_all(descriptor, data[written:].data)


def read_past_cache(file: io.FileIO, into: Bytes) -> int:
    """Does what `file.readinto` would, and returns how many bytes it read."""
    aligned, count = _aligned_for(into), 0
    with _trying_direct(file.fileno()):
        count = file.readinto(aligned.data)
    into[:count] = aligned[:count]  # NumPy skips this if they are the same.
    return count + file.readinto(into[count:].data)


def _aligned_for(data: Bytes) -> Bytes:
    """Returns memory that the disk can reach, for all of `data` but an uneven end."""
    size = data.size - data.size % DIRECT_ALIGNMENT if _DIRECT else 0
    if data.ctypes.data % DIRECT_ALIGNMENT or not size:
        return aligned_array((size,), data.dtype, DIRECT_ALIGNMENT)
    return data[:size]


@contextmanager
def _trying_direct(descriptor: int) -> Iterator[None]:
    """Hides a failure. If the disk is at fault, the call through the cache will say so."""
    with suppress(OSError):
        fcntl.fcntl(descriptor, fcntl.F_SETFL, _DIRECT)
    with suppress(OSError):
        yield
    fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)
