"""Listens on the data port, and lets in only those who have been promised a connection."""

import contextlib
import hashlib
import selectors
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from teletensor._wire.addresses import Address
from teletensor._wire.errors import UnavailableError
from teletensor._wire.shortcut import SECRET_BYTES
from teletensor._wire.sockets import Socket, TlsSocket

_HELLO_SECONDS = 2.0  # From connecting to having shown a secret.
_MOST_STRANGERS = 8  # Beyond the callers that are expected. Then the oldest is dropped.
_PAUSE_SECONDS = 0.1  # After running out of file descriptors.


@dataclass(eq=False)
class _Newcomer:
    socket: Socket
    deadline: float
    hello: bytearray = field(default_factory=bytearray)


class DataListener:
    """Accepts connections on one thread that never blocks, so a stranger costs only a socket."""

    def __init__(self, address: Address, tls: ssl.SSLContext | None) -> None:
        self._tls = tls
        self._expected: dict[bytes, Callable[[Socket], None]] = {}  # By the digest of a secret.
        self._newcomers: dict[_Newcomer, None] = {}  # Oldest first.
        self._listener = _listen(address)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        threading.Thread(target=self._run, name="data port", daemon=True).start()

    @contextlib.contextmanager
    def expecting(self, secret: bytes, take: Callable[[Socket], None]) -> Iterator[None]:
        """Gives `take` the first connection that shows `secret` before the block ends."""
        self._expected[_digest(secret)] = take
        try:
            yield
        finally:
            self._expected.pop(_digest(secret), None)

    def _run(self) -> None:
        while True:
            self._handle_events()

    def _handle_events(self) -> None:
        deadline = next((each.deadline for each in self._newcomers), None)
        events = self._selector.select(deadline and deadline - time.monotonic())
        for key, _ in events:
            if key.data is None:
                self._accept()
            elif key.data in self._newcomers:
                self._hear(key.data)
        now = time.monotonic()
        for each in [each for each in self._newcomers if each.deadline <= now]:
            self._forget(each)

    def _accept(self) -> None:
        try:
            raw, _ = self._listener.accept()
            raw.setblocking(False)
            made = Socket(raw) if self._tls is None else TlsSocket(raw, self._tls, is_server=True)
            newcomer = _Newcomer(made, time.monotonic() + _HELLO_SECONDS)
            self._selector.register(raw, selectors.EVENT_READ, newcomer)
        except (BlockingIOError, ConnectionError):
            return
        except OSError:
            time.sleep(_PAUSE_SECONDS)
            return
        self._newcomers[newcomer] = None
        if len(self._newcomers) > _MOST_STRANGERS + len(self._expected):
            self._forget(next(iter(self._newcomers)))

    def _hear(self, newcomer: _Newcomer) -> None:
        """Reads what a newcomer has sent. Once that is as long as a secret, it is in or out."""
        hello = newcomer.hello
        try:
            while len(hello) < SECRET_BYTES:
                view = memoryview(bytearray(SECRET_BYTES - len(hello)))
                if not (count := newcomer.socket.receive_into(view, False)):
                    break
                hello += view[:count]
        except BlockingIOError:
            return
        except OSError:
            pass
        self._forget(newcomer)
        if take := self._expected.pop(_digest(hello), None):
            take(newcomer.socket)

    def _forget(self, newcomer: _Newcomer) -> None:
        """Lets go of a socket, which closes unless something else has taken it."""
        del self._newcomers[newcomer]
        self._selector.unregister(newcomer.socket.raw)


def _digest(secret: bytes | bytearray) -> bytes:
    """Hashes a secret, so that the time of a lookup tells nothing of it."""
    return hashlib.sha256(secret).digest()


def _listen(address: Address) -> socket.socket:
    try:
        family, *_, target = socket.getaddrinfo(
            address.host, address.port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.create_server(
            target, family=family, backlog=1024, dualstack_ipv6=target[0] == "::"
        )
    except OSError as error:
        raise UnavailableError(f"cannot listen on {address}: {error}") from None
    listener.setblocking(False)
    return listener
