"""A TCP socket, with or without TLS, that one thread may read while another writes."""

import contextlib
import select
import socket
import ssl
import sys
import threading
import time
import weakref

import numpy as np

from teletensor._wire.chunks import Chunk, pieces_of
from teletensor._wire.frames import DATA, END, HEAD, MESSAGE, Frames

_NO_SIGNAL: int = getattr(socket, "MSG_NOSIGNAL", 0)  # Not every system has it.
_JOINED_BYTES = 16 << 10  # Pieces up to this size in all are copied into one.
_TLS_BYTES = 256 << 10  # Encrypted or decrypted at a time, so that it stays in the cache.
_STARVED_READS = 8  # In a row, that each had to wait its turn for the GIL.


class Socket:
    """Takes over a connected socket, and closes it when nothing refers to this any more.

    Attributes:
        sent, received: The bytes that have been given to the system, and taken from it.
        receiving: A thread is waiting for more.
        is_starved: It has shut itself, as other threads left it too little of the GIL.
    """

    def __init__(self, raw: socket.socket) -> None:
        self.raw = raw
        # No sooner, or a thread could use a descriptor that has been reused.
        weakref.finalize(self, raw.close).atexit = False
        self.sent = self.received = 0
        self.receiving = self.is_shut = self.is_starved = False
        raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def __del__(self) -> None:
        self.raw.close()  # The finalizer does nothing once the interpreter has begun to exit.

    def send(self, *pieces: bytes | memoryview) -> None:
        """Sends the pieces one after another, with one system call if it can."""
        size, done = sum(map(len, pieces)), 0
        self.sent += size
        if len(pieces) > 1 and size > _JOINED_BYTES and hasattr(self.raw, "sendmsg"):
            done = self.raw.sendmsg(pieces, (), _NO_SIGNAL)
        if done < size:  # A signal can cut that call short.
            self.raw.sendall(b"".join(pieces)[done:], _NO_SIGNAL)

    def receive_into(self, view: memoryview, fill: bool) -> int:
        """Is a `Source`. Filling the view in one call spares waiting for the GIL each time."""
        self.receiving = True
        try:
            count = self.raw.recv_into(view, 0, socket.MSG_WAITALL if fill else 0)
        finally:
            self.receiving = False
        self.received += count
        return count

    def is_ready(self, *, writing: bool) -> bool:
        """Whether something has come, or with `writing`, whether a small message would fit."""
        if not hasattr(select, "poll"):
            return any(select.select(*(([], [self.raw]) if writing else ([self.raw], [])), [], 0))
        poll = select.poll()  # `select.select` refuses descriptors above 1023.
        poll.register(self.raw, select.POLLOUT if writing else select.POLLIN)
        return bool(poll.poll(0))

    def shut(self) -> None:
        """Ends the connection, which wakes any thread that is blocked on it."""
        self.is_shut = True
        with contextlib.suppress(OSError):
            self.raw.shutdown(socket.SHUT_RDWR)


class TlsSocket(Socket):
    """A `Socket` with TLS. A server's handshake is part of its first read.

    An `ssl.SSLSocket` would not do, as OpenSSL lets only one thread use a connection at a time.
    Here OpenSSL works in memory under a lock, and threads wait for the network outside that.

    Python decrypts 16 KiB a call, and gives up the GIL in each. Beside a thread that runs Python
    without a pause, that makes 3 MB a second, so this then gives way to gRPC, which decrypts in C.
    """

    def __init__(self, raw: socket.socket, context: ssl.SSLContext, *, is_server: bool) -> None:
        super().__init__(raw)
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=is_server)
        self._lock = threading.Lock()
        self._encrypted = np.empty(_TLS_BYTES, np.uint8).data
        self._slow_reads = 0
        self._has_read = False  # Until then only one thread uses it, so a read may write.

    def shake_hands(self) -> bytes:
        """Does a client's handshake, and returns the server's certificate in DER."""
        while True:
            try:
                self._tls.do_handshake()
                return self._tls.getpeercert(binary_form=True) or b""
            except ssl.SSLWantReadError:
                if not self._take_in():
                    raise ConnectionError("the connection ended in the TLS handshake") from None

    def send(self, *pieces: bytes | memoryview) -> None:
        if sum(map(len, pieces)) <= _JOINED_BYTES:
            pieces = (b"".join(pieces),)
        for piece in pieces:
            view = memoryview(piece)
            for start in range(0, len(view), _TLS_BYTES):
                with self._lock:
                    self._tls.write(view[start : start + _TLS_BYTES])
                if self._outgoing.pending >= _TLS_BYTES // 2:
                    self._flush()
        self._flush()

    def _flush(self) -> None:
        with self._lock:
            encrypted = self._outgoing.read()
        super().send(encrypted)

    def receive_into(self, view: memoryview, fill: bool) -> int:
        filled = 0
        while not self.is_starved:
            with self._lock:
                filled += self._decrypt(view[filled:], fill)
            if filled == len(view) or (filled and not fill):
                self._has_read = True
                return filled
            if not self._take_in():
                break
        return filled

    def _decrypt(self, view: memoryview, fill: bool) -> int:
        """Decrypts into `view` what has come: all that fits, or without `fill`, one record."""
        filled, size, slow = 0, len(view), max(sys.getswitchinterval(), 0.001)
        try:
            while filled < size and (fill or not filled):
                began = time.perf_counter()
                count: int = self._tls.read(size - filled, view[filled:])  # type: ignore[assignment]
                if not count:
                    raise ConnectionError("the other end has closed its TLS session")
                filled += count
                # Small messages, which are not read to fill a view, would wait as long anywhere.
                is_slow = fill and time.perf_counter() - began > slow
                self._slow_reads = self._slow_reads + 1 if is_slow else 0
                if self._slow_reads >= _STARVED_READS:
                    self.is_starved = True
                    self.shut()
                    break
        except ssl.SSLWantReadError:
            pass
        return filled

    def _take_in(self) -> bool:
        """Waits for more from the network, and returns whether any came."""
        if not self._has_read:
            self._flush()
        count = super().receive_into(self._encrypted, False)
        with self._lock:
            self._incoming.write(self._encrypted[:count])
        return count > 0


class Connection:
    """Frames in both directions, on a socket whose two ends have shown each other the secret."""

    def __init__(self, socket: Socket) -> None:
        socket.raw.settimeout(None)
        self.socket = socket
        self.frames = Frames(socket.receive_into, socket.shut)

    def send(self, chunk: Chunk) -> None:
        if isinstance(chunk, bytes):
            self.socket.send(HEAD.pack(len(chunk), MESSAGE), chunk)
        else:
            self.socket.send(HEAD.pack(len(chunk), DATA), *pieces_of(chunk))

    def send_end(self, error: bytes = b"") -> None:
        """Ends the outgoing stream. `error` is a serialized `Error`, if its call has failed."""
        self.socket.send(HEAD.pack(len(error), END), error)

    @property
    def has_incoming(self) -> bool:
        return self.frames.has_buffered or self.socket.is_ready(writing=False)
