"""Lets a process of `multiprocessing` or joblib open a context on its parent's workers.

A child that has been sent a pickled tensor needs one to use it. The pickle cannot say where the
workers are, as it may be stored, and the answer has their token. So the child asks its parent,
which answers only those that have the key that `multiprocessing` hands down.
"""

import contextlib
import os
import sys
import tempfile
import threading
import weakref
from dataclasses import replace
from typing import Any

from teletensor._core.device import Backend
from teletensor._remote.cluster.backend import RemoteBackend
from teletensor._remote.cluster.members import open_workers
from teletensor._wire.grpc_forks import check_not_forked

_offered: "weakref.WeakValueDictionary[int, RemoteBackend]" = weakref.WeakValueDictionary()
_listening: set[int] = set()  # Both are keyed by process, as a fork copies them.
_lock = threading.Lock()


def _address(pid: int) -> str:
    name = f"teletensor-parent-{pid}"
    if sys.platform == "linux":
        return f"\0{name}"  # It leaves no file behind.
    return rf"\\.\pipe\{name}" if os.name == "nt" else os.path.join(tempfile.gettempdir(), name)


def offer(context: Backend) -> None:
    """Has this process tell any child that asks where the workers of `context` are."""
    assert isinstance(context, RemoteBackend)
    with _lock, contextlib.suppress(OSError):  # A pickle is whole without this.
        _offered[pid := os.getpid()] = context
        if pid not in _listening:
            from multiprocessing import connection, current_process

            listener = connection.Listener(
                _address(pid), backlog=64, authkey=current_process().authkey
            )
            threading.Thread(
                target=_answer, args=[listener], name="teletensor-parent", daemon=True
            ).start()
            _listening.add(pid)


def _answer(listener: Any) -> None:
    from multiprocessing import AuthenticationError

    while True:
        with (
            contextlib.suppress(OSError, EOFError, AuthenticationError),
            listener.accept() as child,
        ):
            child.send(_description(_offered.get(os.getpid())))


def _description(context: RemoteBackend | None) -> Any:
    """Returns what it takes to open a context like this one, or None if it has closed."""
    if context is None or context.closed:
        return None
    workers = {each.link.name: each for each in context.members.workers}
    device = context.options.device
    options = replace(context.options, device=device if isinstance(device, str) else None)
    addresses = {name: each._address for name, each in workers.items()}
    return addresses, options, {name: each.credentials for name, each in workers.items()}


def connect_to_parents() -> None:
    """Opens a context on the workers that this process's parent offers, if it offers any."""
    from multiprocessing import AuthenticationError, connection, current_process, parent_process

    pid = getattr(parent_process(), "pid", None) or os.getppid()
    try:
        with connection.Client(_address(pid), authkey=current_process().authkey) as parent:
            described = parent.recv()
    except (OSError, EOFError, AuthenticationError):
        return
    if described is not None:
        addresses, options, credentials = described
        check_not_forked()
        RemoteBackend(open_workers(addresses, options, credentials), options)  # It is the default.
