"""The room in a state folder, and its *blocks*: the files that hold tensors' bytes."""

import errno
import io
import logging
import mmap
import os
import secrets
import shutil
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import google_crc32c
import numpy as np

from teletensor._wire.codec import Bytes
from teletensor._wire.summary import format_bytes
from teletensor_server.durable import state_pb2 as sp
from teletensor_server.durable.file_io import (
    DIRECT_ALIGNMENT,
    read_past_cache,
    write_all,
    write_past_cache,
)
from teletensor_server.durable.folder import BLOCKS, flush_to_disk, private_file
from teletensor_server.durable.weak_group import WeakGroup

_log = logging.getLogger(__name__)

HEADER_BYTES = 128  # Of a `.npy` file of one vector.
_PIECE_BYTES = 16 << 20  # After each, the thread may wait 5 ms for the interpreter's lock.
_PAGE_BYTES = 4096
# Tensors leave this much for logs, as a context whose log is cut short is lost whole.
_LOG_SHARE, _MOST_FOR_LOGS = 8, 128 << 20
_WARN_EVERY_SECONDS = 10.0


class DamageError(Exception):
    """Says which file is not as it was written."""


class Block:
    """A `.npy` file of bytes, which never changes. It is deleted with its last reference."""

    def __init__(self, disk: "Disk", message: sp.Block) -> None:
        self._disk, self.message = disk, message
        self.name, self.size = message.name, message.size
        self.path = disk.folder / BLOCKS / f"{message.name}.npy"
        self.is_flushed = self._was_read = False
        self.spilled: WeakGroup[Any] = WeakGroup()  # The slots whose values are only here.
        self.loading = threading.Lock()

    def __del__(self) -> None:
        self._disk.unused.append((self.path, self.size))  # Deleting is too slow for a finalizer.

    def read_into(self, memory: Bytes) -> None:
        """Fills `memory`, which has the block's size, and checks the checksum."""
        with self._opened() as file:
            # One that is read twice is being spilled, and is worth its place in the cache.
            past_cache, self._was_read = self.message.past_cache and not self._was_read, True
            self._read(file, _pieces(memory), past_cache=past_cache)

    def mapped(self) -> Bytes:
        """Checks the file, and returns its bytes in memory that the system can take back."""
        with self._opened() as file:
            scratch = np.empty(min(self.size, _PIECE_BYTES), np.uint8)
            pieces = (scratch[: self.size - n] for n in range(0, self.size, _PIECE_BYTES))
            self._read(file, pieces, past_cache=False)
            whole = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        return np.frombuffer(whole, np.uint8, self.size, HEADER_BYTES)

    @contextmanager
    def _opened(self) -> Iterator[io.FileIO]:
        try:
            with io.FileIO(self.path) as file:
                file.seek(HEADER_BYTES)
                yield file
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):  # The file is well.
                raise MemoryError(f"a spilled tensor cannot be read: {error.strerror}") from None
            raise self._damage(str(error.strerror).lower()) from None

    def _read(self, file: io.FileIO, pieces: Iterable[Bytes], *, past_cache: bool) -> None:
        checksum = 0
        for piece in pieces:
            count = read_past_cache(file, piece) if past_cache else file.readinto(piece.data)
            if count != piece.size:
                raise self._damage("it is cut short")
            checksum = google_crc32c.extend(checksum, piece)
        if checksum != self.message.crc32c:
            raise self._damage("its checksum does not match")

    def _damage(self, how: str) -> DamageError:
        text = f"the file {BLOCKS}/{self.path.name} in the state folder is damaged ({how})"
        self._disk.report(text)
        return DamageError(text)


class Disk:
    """Keeps a state folder within `limit` bytes, or 0 for none, and makes its blocks."""

    def __init__(self, folder: Path, limit: int) -> None:
        self.folder, self.limit = folder, limit
        self.used = 0
        self.unused: deque[tuple[Path, int]] = deque()  # Blocks to delete, with their sizes.
        self.problem, self.problem_at = "", 0.0  # The latest, for the status.
        self.refusals = 0  # Of blocks.
        self.last_snapshot_at: float | None = None  # By the wall clock.
        self._reported_at = -_WARN_EVERY_SECONDS
        self._blocks: WeakValueDictionary[str, Block] = WeakValueDictionary()
        self._lock = threading.Lock()

    @property
    def spilled_bytes(self) -> int:
        blocks = (reference() for reference in self._blocks.valuerefs())
        return sum(each.size for each in blocks if each is not None and each.spilled)

    def report(self, problem: str) -> None:
        """Tells the operator of a full disk or a damaged file."""
        self.problem_at = now = time.monotonic()
        if problem != self.problem or now > self._reported_at + _WARN_EVERY_SECONDS:
            self.problem, self._reported_at = problem, now
            _log.error("%s", problem)

    def count(self, size: int) -> None:
        """Adds bytes to those that are in use, whatever the limit says."""
        self.used += size

    def reserve(self, size: int, *, spare: int = 0) -> None:
        """Counts `size` more bytes. Raises as a full disk does, unless that leaves `spare`."""
        if self.limit and self.used + size + spare > self.limit:
            self.delete_unused()
        with self._lock:
            if self.limit and self.used + size + spare > self.limit:
                limit = format_bytes(self.limit)
                raise OSError(errno.ENOSPC, f"it has reached the {limit} that --max-disk allows")
            self.used += size

    def write_block(self, memory: Bytes, *, past_cache: bool) -> Block:
        """Writes `memory` to a new block. Raises OSError if there is no room."""
        size = memory.size
        try:
            self._reserve_for_block(size)
            message = sp.Block(name=secrets.token_hex(12), size=size, past_cache=past_cache)
            block = self._add(message)
            message.crc32c = _write_file(block.path, memory, past_cache)
        except OSError as error:
            self.refusals += 1
            self.report(f"a tensor does not fit in the state folder: {reason_of(error)}")
            raise
        return block

    def _reserve_for_block(self, size: int) -> None:
        self.delete_unused()
        usage = shutil.disk_usage(self.folder)
        if usage.free - size < min(usage.total // _LOG_SHARE, _MOST_FOR_LOGS):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self.reserve(_size_on_disk(size), spare=min(self.limit // _LOG_SHARE, _MOST_FOR_LOGS))

    def _add(self, message: sp.Block) -> Block:
        block = self._blocks[message.name] = Block(self, message)
        return block

    def adopt(self, messages: Iterable[sp.Block]) -> list[Block]:
        """Returns the blocks that an earlier engine wrote. They last while they are referred to."""
        blocks = []
        for message in messages:
            if (block := self._blocks.get(message.name)) is None:
                self.count(_size_on_disk(message.size))
                block = self._add(sp.Block.FromString(message.SerializeToString()))
            blocks.append(block)
        return blocks

    def block(self, name: str) -> Block:
        return self._blocks[name]

    def delete_strays(self) -> None:
        """Deletes the files that no adopted block has. Nothing may be writing meanwhile."""
        for path in (self.folder / BLOCKS).iterdir():
            if path.stem not in self._blocks:
                with suppress(OSError):
                    path.unlink()

    def delete_unused(self) -> None:
        """Deletes the blocks that nothing refers to."""
        with suppress(IndexError):
            while True:
                path, size = self.unused.popleft()
                with suppress(OSError):
                    path.unlink()
                self.count(-_size_on_disk(size))

    def flush(self, blocks: Iterable[Block]) -> None:
        """Waits until these blocks would survive a power cut."""
        if waiting := [each for each in blocks if not each.is_flushed]:
            for block in waiting:
                with suppress(FileNotFoundError):  # That is for its reader to report.
                    flush_to_disk(block.path)
                block.is_flushed = True
            flush_to_disk(self.folder / BLOCKS)


def _write_file(path: Path, memory: Bytes, past_cache: bool) -> int:
    """Writes a block's file, and returns the checksum of `memory`."""
    checksum = 0
    with open(path, "xb", opener=private_file) as file:
        header = {"descr": "|u1", "fortran_order": False, "shape": (memory.size,)}
        np.lib.format.write_array_header_1_0(file, header)
        file.flush()
        for piece in _pieces(memory):
            checksum = google_crc32c.extend(checksum, piece)
            if past_cache:
                write_past_cache(file.fileno(), piece)
            else:
                write_all(file.fileno(), piece.data)
    return checksum


def reason_of(error: OSError) -> str:
    """Says why a write failed, in words to follow a colon."""
    text = error.strerror or str(error)
    return text[:1].lower() + text[1:]


def _size_on_disk(size: int) -> int:
    return -(-(HEADER_BYTES + size) // _PAGE_BYTES) * _PAGE_BYTES


def _pieces(memory: Bytes) -> Iterator[Bytes]:
    """Cuts a block's bytes so that each piece after the first starts on a page of the file."""
    yield memory[: (first := DIRECT_ALIGNMENT - HEADER_BYTES)]
    for start in range(first, memory.size, _PIECE_BYTES):
        yield memory[start : start + _PIECE_BYTES]
