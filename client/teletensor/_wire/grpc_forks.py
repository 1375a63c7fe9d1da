"""Keeps gRPC from harming the children that a program forks, as a PyTorch `DataLoader` does.

gRPC's core has fork handlers, which restart its threads in the child. They are safe only while no
call is running, and a link is a call that always runs: the parent then prints a warning, and some
children abort. The core reads a variable once, to decide whether to install them. From gRPC 1.86
it does so as the first channel or server is made, and before that, as it is imported. So:

- If it has yet to decide, our first channel is made with the handlers turned off.
- If it may have them, our channels are closed for the moment of each fork. Links and transfers
  resume, as after any broken connection. Once it has decided, the variable no longer tells which
  way: the program may have set it since.
"""

import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import grpc

from teletensor._wire.errors import FailedPreconditionError

_VARIABLE = "GRPC_ENABLE_FORK_SUPPORT"
_OFF = ("0", "f", "false", "n", "no")  # As the core reads it.

_lock = threading.Lock()  # Held while a channel is made, and across a fork.
_first_pid: int | None = None  # The process that started gRPC's threads.
_channels: "weakref.WeakSet[Channel]" = weakref.WeakSet()
# It is never used, so it never connects. With no channel left the core would begin to shut down,
# and a fork in the middle of that can leave the parent deadlocked.
_idle_channel: grpc.Channel | None = None
_held_for_fork = contextlib.ExitStack()
_fork_mark = 0


class Channel:
    """A gRPC channel that can be closed for a fork, and is dialled again when it is next used."""

    def __init__(self, dial: Callable[[], grpc.Channel]) -> None:
        check_not_forked()
        self._dial = dial
        self._lock = threading.RLock()  # A signal handler may close a context.
        self._closed = False
        with _lock:
            self._current: grpc.Channel | None = dial() if _first_pid else _start_grpc(dial)
            _channels.add(self)

    def start_call(self, start: Callable[[grpc.Channel], Any]) -> Any:
        """Calls `start` with the gRPC channel, and returns its result. A fork waits until then."""
        with self._lock:
            if self._closed:
                raise ValueError("the channel is closed")  # As gRPC does.
            if self._current is None:
                self._current = self._dial()
            return start(self._current)

    def close(self) -> None:
        """Closes the channel for good."""
        with self._lock:
            self._closed = True
            self._hang_up()

    def _hang_up(self) -> None:
        """Closes the present gRPC channel, if there is one. The caller holds the lock."""
        if self._current is not None:
            current, self._current = self._current, None
            current.close()  # It cancels the calls, and returns when they have all ended.


def check_not_forked() -> None:
    """Raises in a process that was forked from one that had made a channel."""
    if _first_pid not in (None, os.getpid()):
        raise FailedPreconditionError(
            "this process was forked from one that had connected to a worker, and gRPC's threads "
            'do not survive a fork: start processes with multiprocessing\'s "spawn" method'
        )


def fork_mark() -> int:
    """Returns a number that changes as our channels are closed for a fork, and again after it.

    A caller compares it to tell whether a fork is what broke its call.
    """
    return _fork_mark


def _start_grpc(dial: Callable[[], grpc.Channel]) -> grpc.Channel:
    """Makes our first channel, and arranges for forks."""
    global _first_pid, _idle_channel
    _first_pid = os.getpid()
    chosen = os.environ.get(_VARIABLE)
    decided = _has_decided()
    if chosen is None and not decided:
        os.environ[_VARIABLE] = "0"
        try:
            return dial()
        finally:
            del os.environ[_VARIABLE]  # Programs that this one starts make their own choice.
    channel = dial()
    may_have_handlers = decided or (chosen or "").lower() not in _OFF
    if may_have_handlers and hasattr(os, "register_at_fork"):
        _idle_channel = dial()
        # Hooks run in reverse before a fork, so this is ahead of any that `dial` has added.
        os.register_at_fork(
            before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
        )
    return channel


def _has_decided() -> bool:
    """Whether gRPC's core has already read its variable about fork handlers."""
    version = tuple(int(part) for part in grpc.__version__.split(".")[:2])
    # gRPC imports these modules as it makes its first channel or server.
    return version < (1, 86) or "grpc._channel" in sys.modules or "grpc._server" in sys.modules


def _before_fork() -> None:
    """Closes every channel, and keeps them closed."""
    global _fork_mark
    _held_for_fork.enter_context(_lock)
    _fork_mark += 1
    for channel in list(_channels):
        _held_for_fork.enter_context(channel._lock)
        channel._hang_up()


def _after_fork() -> None:
    """Lets the channels be dialled again."""
    global _fork_mark
    _fork_mark += 1
    _held_for_fork.pop_all().close()  # Emptied first, as another thread may be waiting to fork.
