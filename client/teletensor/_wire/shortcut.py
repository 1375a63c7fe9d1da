"""A way around gRPC for two processes on one machine: a Unix socket, and a ring of shared memory.

Neither has a name in any file system, so nothing is left when a process is killed. A gRPC call
stays open beside each, and still does the authentication, the liveness checks and the errors.
"""

import contextlib
import mmap
import os
import socket
import struct
import sys
import weakref
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path

import grpc
import numpy as np

from teletensor._wire.addresses import parse_address
from teletensor._wire.chunks import Chunk, pieces_of
from teletensor._wire.grpc_call_error import CallError
from teletensor._wire.protocol import CHUNK_BYTES, MAX_MESSAGE_BYTES

SECRET_BYTES = 16
# Below this, setting up the ring costs more than it saves.
WORTHWHILE_BYTES = 4 << 20

_SLOTS = 4  # Few, so that they stay in the processor's cache.
_RING_BYTES = _SLOTS * CHUNK_BYTES
_FRAME = struct.Struct("<I?")  # A size, and whether the bytes are in the ring's next slot.
_END = _FRAME.pack(0, True)
# From <linux/fcntl.h>. A Python that was built against old headers has no names for them.
_ADD_SEALS = 1033
_SEAL_SEAL, _SEAL_SHRINK, _SEAL_GROW = 1, 2, 4


def machine() -> str:
    """Returns an id that is the same for processes that can reach each other's abstract sockets.

    It is empty where there is no shortcut: off Linux, and in builds of Python that lack memfds.
    """
    if sys.platform != "linux" or not hasattr(os, "memfd_create"):
        return ""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        return ""


@lru_cache(maxsize=1024)
def is_direct(dialled_text: str, listen: str) -> bool:
    """Whether an address that led to a worker on this machine is the one that it listens on.

    If it is not, a proxy or a tunnel lies between.
    """
    dialled, own = parse_address(dialled_text), parse_address(listen, listening=True)
    if dialled.port != own.port or dialled.host == own.host or own.is_unix or dialled.is_unix:
        return (dialled.host, dialled.port) == (own.host, own.port)
    with contextlib.suppress(OSError, UnicodeError):
        for family, *_, target in socket.getaddrinfo(dialled.host, 0, type=socket.SOCK_STREAM):
            if own.host in ("0.0.0.0", "::", target[0]):
                with socket.socket(family) as probe:
                    probe.bind(target)  # This fails unless the address is one of this machine's.
                return True
    return False


@contextlib.contextmanager
def new_ring() -> Iterator[int]:
    """Gives a descriptor of new shared memory, and closes it afterwards.

    Its size is sealed: the other process would crash on memory that had been cut off.
    """
    import fcntl  # Windows has none.

    ring = os.memfd_create("teletensor", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        os.fchmod(ring, 0o600)
        os.ftruncate(ring, _RING_BYTES)
        fcntl.fcntl(ring, _ADD_SEALS, _SEAL_SEAL | _SEAL_SHRINK | _SEAL_GROW)
        yield ring
    finally:
        os.close(ring)


class Pipe:
    """One end of a shortcut: a socket for messages, and perhaps a ring for bulk data.

    Each chunk is announced by a frame on the socket. A message follows its frame there, and bare
    data is in the ring's next slot. With no ring, messages go both ways. With one they go one way,
    and a byte comes back for each slot that is free again.

    It takes over `connection`. The caller may close `ring` at once.
    """

    def __init__(self, connection: socket.socket, ring: int | None) -> None:
        connection.settimeout(None)
        self._socket = connection
        weakref.finalize(self, connection.close).atexit = False
        self._read = open(connection.fileno(), "rb", 1 << 16, closefd=False).read  # noqa: SIM115
        self._slots_used = 0
        self.complete = False  # What came in has ended, and was not cut short.
        if ring is not None:
            memory = mmap.mmap(ring, _RING_BYTES, mmap.MAP_SHARED | mmap.MAP_POPULATE)
            self._ring = np.frombuffer(memory, np.uint8).reshape(_SLOTS, CHUNK_BYTES)

    def __del__(self) -> None:
        self._socket.close()  # The finalizer does nothing once the interpreter has begun to exit.

    def send_all(self, chunks: Iterator[Chunk]) -> None:
        """Sends every chunk and then the end of the stream. It stops if the other end has gone."""
        try:
            with contextlib.suppress(OSError):
                for chunk in chunks:
                    self.send(chunk)
                self._socket.sendall(_END, socket.MSG_NOSIGNAL)
        finally:
            self.shut(socket.SHUT_WR)

    def offer(self, message: bytes | None) -> None:
        """Sends a message, or for None the end. If the other end has gone, reading will tell."""
        try:
            if message is None:
                self._socket.sendall(_END, socket.MSG_NOSIGNAL)
            else:
                self.send(message)
        except OSError:
            self.shut()

    def send(self, chunk: Chunk) -> None:
        """Sends one chunk. Bare data first waits for a free slot of the ring."""
        if isinstance(chunk, bytes):
            self._socket.sendall(_FRAME.pack(len(chunk), False) + chunk, socket.MSG_NOSIGNAL)
            return
        if self._slots_used >= _SLOTS and not self._read(1):
            raise BrokenPipeError
        pieces = [np.frombuffer(each, np.uint8) for each in pieces_of(chunk)]
        # NumPy releases the GIL while it copies.
        np.concatenate(pieces, out=self._ring[self._slots_used % _SLOTS, : len(chunk)])
        self._slots_used += 1
        self._socket.sendall(_FRAME.pack(len(chunk), True), socket.MSG_NOSIGNAL)

    def __iter__(self) -> Iterator[Chunk]:
        """Yields the chunks that arrive, until the stream ends or the other end goes.

        Data in the ring is valid until the next chunk is asked for.
        """
        with contextlib.suppress(OSError):
            while len(frame := self._read(_FRAME.size)) == _FRAME.size:
                if frame == _END:
                    self.complete = True
                    return
                size, in_ring = _FRAME.unpack(frame)
                if in_ring and hasattr(self, "_ring"):
                    yield self._ring[self._slots_used % _SLOTS, :size].data
                    self._slots_used += 1
                    with contextlib.suppress(OSError):  # The sender may have finished and left.
                        self._socket.send(b"\0", socket.MSG_NOSIGNAL)
                elif size <= MAX_MESSAGE_BYTES and len(message := self._read(size)) == size:
                    yield message
                else:
                    return

    def shut(self, how: int = socket.SHUT_RDWR) -> None:
        """Shuts the socket down, which wakes any thread that is blocked on it."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(how)

    def weak_shut(self) -> Callable[[], None]:
        """Returns a function that shuts this pipe, and does not keep it alive.

        It is for a gRPC callback, which may be kept long after the pipe should have been closed.
        """
        reference = weakref.ref(self)

        def shut() -> None:
            if pipe := reference():
                pipe.shut()

        return shut


class BrokenShortcut(CallError):
    """The shortcut broke. It reads as gRPC's UNAVAILABLE, so the call is worth making again."""

    def __init__(self) -> None:
        reason = "the socket to the worker on this machine broke"
        super().__init__(grpc.StatusCode.UNAVAILABLE, reason)
