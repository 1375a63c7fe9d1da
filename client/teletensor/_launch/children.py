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
import uuid
import weakref
from dataclasses import replace
from functools import partial
from typing import Any

from teletensor._core.device import Backend
from teletensor._core.scope import contexts
from teletensor._remote.cluster.backend import RemoteBackend
from teletensor._remote.cluster.members import open_workers
from teletensor._wire.grpc_forks import check_not_forked

_offered: "weakref.WeakValueDictionary[int, RemoteBackend]" = weakref.WeakValueDictionary()
_listening: set[int] = set()  # Both are keyed by process, as a fork copies them.
_lock = threading.Lock()
_keys: "weakref.WeakKeyDictionary[RemoteBackend, str]" = weakref.WeakKeyDictionary()
_inherited: dict[str, RemoteBackend] = {}  # In a child: its context, by the key of its parent's.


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
    credentials = {name: each.credentials for name, each in workers.items()}
    return _keys.setdefault(context, uuid.uuid4().hex), addresses, options, credentials


def connect_to_parents() -> None:
    """Makes the default context one like that which this process's parent offers, if it offers any.

    It leaves alone a process that has opened its own. joblib keeps its processes, and so a parent
    may have moved on to another context since they last asked.
    """
    if contexts.open and contexts.open[-1] not in _inherited.values():
        return
    if (described := _ask_parent()) is None:
        return
    key, addresses, options, credentials = described
    if key not in _inherited or _inherited[key].closed:
        check_not_forked()
        while _inherited:  # Their workers may have gone, so nothing waits for this.
            close = partial(_inherited.popitem()[1].close, finish_effects=False)
            threading.Thread(target=close, daemon=True).start()
        _inherited[key] = RemoteBackend(open_workers(addresses, options, credentials), options)


def _ask_parent() -> Any:
    from multiprocessing import AuthenticationError, connection, current_process, parent_process

    pid = getattr(parent_process(), "pid", None) or os.getppid()
    try:
        with connection.Client(_address(pid), authkey=current_process().authkey) as parent:
            return parent.recv()
    except (OSError, EOFError, AuthenticationError):
        return None
