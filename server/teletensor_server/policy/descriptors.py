"""Shares out a worker's file descriptors, so that newcomers cannot use up those of its clients.

Each client is promised a few, whether or not it has used them yet, and a reserve is kept for what
comes and goes: files, peers, `status`, and the connections of newcomers who must be told no.
"""

import contextlib
import errno
import os
import resource
import sys
import threading
from collections.abc import Callable, Iterator

from teletensor._wire.errors import ResourceExhaustedError

# A hard limit may be infinite. These are the most that each system allows by default.
_HIGHEST_LIMIT = 1 << 20 if sys.platform == "linux" else 10_240

_PER_CLIENT = 3  # Its link, its connection for large values, and the shortcut's socket.
_PER_TRANSFER = 3  # Through shared memory: a socket, the memory and its mapping.
_RESERVE = 32
_RESERVE_FOR_TRANSFERS = 4 * _PER_TRANSFER  # Beyond these, they go through gRPC.


def raise_limit() -> None:
    """Raises this process's soft limit to its hard one. Shells start with as few as 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    highest = _HIGHEST_LIMIT if hard == resource.RLIM_INFINITY else min(hard, _HIGHEST_LIMIT)
    if 0 <= soft < highest:
        with contextlib.suppress(OSError, ValueError):  # A sandbox may forbid it.
            resource.setrlimit(resource.RLIMIT_NOFILE, (highest, hard))


def _limit() -> int:
    """Returns the limit on open files. It is read each time, since `prlimit` can change it."""
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return sys.maxsize if soft == resource.RLIM_INFINITY else soft


def _count_open() -> int:
    try:
        return len(os.listdir("/dev/fd"))
    except OSError as error:  # Listing takes a descriptor too.
        return _limit() if error.errno == errno.EMFILE else 0


class Descriptors:
    """Decides whether there are descriptors enough for another client or transfer.

    Make it before any client comes. `count_clients` says how many hold connections.
    """

    def __init__(self, count_clients: Callable[[], int]) -> None:
        self._count_clients = count_clients
        self._own = _count_open()
        self._borrowed = 0
        self._lock = threading.RLock()  # The garbage collector may end an abandoned transfer.

    def _promised(self, clients: int) -> int:
        return self._own + _PER_CLIENT * clients

    def check_room_for_client(self) -> None:
        """Raises if another client would leave too few descriptors in reserve."""
        clients, limit = self._count_clients(), _limit()
        # Peers, files and idle connections are promised nothing, so what is open counts too.
        # They are what the reserve is for, and may take half of it.
        needed = max(self._promised(clients) + _RESERVE, _count_open() + _RESERVE // 2)
        if needed + _PER_CLIENT > limit:
            raise ResourceExhaustedError(
                f"it has too few file descriptors for another client: its limit is {limit} open "
                f"files, and {clients} clients are connected. Try again when one has left, or "
                "start it with a higher `ulimit -n`"
            )

    def for_transfer(self) -> contextlib.AbstractContextManager[bool]:
        """Gives whether one more transfer may use shared memory, and keeps its share meanwhile."""
        return self._borrow(_PER_TRANSFER, _RESERVE - _RESERVE_FOR_TRANSFERS)

    def for_connection(self) -> contextlib.AbstractContextManager[bool]:
        """Does the same for a connection to the data port. It stays open, so it has no reserve."""
        return self._borrow(1, _RESERVE)

    @contextlib.contextmanager
    def _borrow(self, count: int, reserve: int) -> Iterator[bool]:
        free = _limit() - self._promised(self._count_clients()) - reserve
        with self._lock:
            allowed = self._borrowed + count <= free
            if allowed:
                self._borrowed += count
        try:
            yield allowed
        finally:
            if allowed:
                with self._lock:
                    self._borrowed -= count
