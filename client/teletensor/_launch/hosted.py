"""The workers that ssh has started on this machine for this user. They outlive any one login.

Each has two files in a private folder: its record, and its log. The worker inherits a lock on the
record, so the lock shows whether it is alive.
"""

import contextlib
import fcntl
import json
import os
import secrets
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from teletensor._launch.process import READY, last_words, worker_command, worker_environment
from teletensor._wire.errors import FailedPreconditionError

_POLL_SECONDS = 0.05
_STOP_SECONDS = 5


def _folder() -> Path:
    """Many machines may share a home, so each has a folder of its own."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    folder = Path(state, "teletensor", socket.gethostname())
    folder.mkdir(0o700, parents=True, exist_ok=True)
    return folder


class Wish(NamedTuple):
    """What a client asks for."""

    worker: str  # The name of the one that it had, if any. Then the rest does not matter.
    taken: list[str]  # The names of those that it has as other tasks.
    port: int
    command: list[str] | None  # What it ran to get here, unless that was the default.
    args: list[str]
    keep: bool


class HostedWorker:
    """One worker, known by the name of its files. It may have ended."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._record = _folder() / f"{Path(name).name}.json"
        self.log = self._record.with_suffix(".log")

    @property
    def is_alive(self) -> bool:
        try:
            with self._record.open() as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False

    @property
    def record(self) -> dict[str, Any]:
        """Its `pid`, `token` and `port`, and the rest of its `Wish`. Empty if it is gone."""
        with contextlib.suppress(FileNotFoundError, ValueError):
            return dict(json.loads(self._record.read_text()))
        return {}

    def start(self, wish: Wish) -> None:
        """Starts it on the port that is wished for if that is free, and otherwise on any."""
        token, port = secrets.token_hex(32), _free_port(wish.port)
        flags = [*wish.args, "--no-data-port", *([] if wish.keep else ["--stop-when-unused"])]
        descriptor = os.open(self._record, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        with open(descriptor, "w") as record, self.log.open("ab") as log:
            fcntl.flock(record, fcntl.LOCK_EX)
            process = subprocess.Popen(
                worker_command(port, flags),
                env=worker_environment(token),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[descriptor],
                start_new_session=True,  # So that the end of this login misses it.
            )
            json.dump(wish._asdict() | {"pid": process.pid, "token": token, "port": port}, record)

    def await_ready(self, pause: Callable[[float], object]) -> None:
        """Waits until it listens, and raises if it ends first. `pause` may raise to give up."""
        while READY not in self._output():
            if not self.is_alive:
                said = last_words(self._output())
                self.forget()
                raise FailedPreconditionError(f"the worker could not start: {said}")
            pause(_POLL_SECONDS)

    def _output(self) -> bytes:
        with contextlib.suppress(FileNotFoundError):
            return self.log.read_bytes()
        return b""

    def post_mortem(self) -> str:
        lines = self._output().decode(errors="replace").splitlines()
        cause = next(
            (line.partition("stopping on ")[2] for line in lines[::-1] if "stopping on " in line),
            "",
        )
        return f"the worker has stopped{f' because of {cause}' if cause else ''}, so connect again"

    def stop(self) -> None:
        """Ends it at once, and waits for that."""
        for number in (signal.SIGQUIT, signal.SIGKILL):
            deadline = time.monotonic() + _STOP_SECONDS
            if self.is_alive:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self.record["pid"], number)
            while self.is_alive and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
        self.forget()

    def forget(self) -> None:
        self._record.unlink(missing_ok=True)
        self.log.unlink(missing_ok=True)


def _free_port(wanted: int) -> int:
    try:
        probe = socket.create_server(("127.0.0.1", wanted))
    except OSError:
        probe = socket.create_server(("127.0.0.1", 0))
    with probe:
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def living_workers() -> Iterator[list[HostedWorker]]:
    """Gives the living workers, oldest first. No other process starts one until the block ends."""
    with (_folder() / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        workers = [HostedWorker(each.stem) for each in sorted(_folder().glob("*.json"))]
        for worker in workers:
            if not worker.is_alive:
                worker.forget()
        yield [each for each in workers if each.is_alive]


def find_or_start(wish: Wish) -> HostedWorker:
    """Returns a kept worker that has the command and flags, where they are given, or a new one."""
    with living_workers() as workers:
        for worker in workers:
            if (
                (record := worker.record).get("keep")
                and worker.name not in wish.taken
                and wish.args in ([], record["args"])
                and wish.command in (None, record["command"])
            ):
                return worker
        worker = HostedWorker(f"{time.time_ns()}-{secrets.token_hex(4)}")
        worker.start(wish)
        return worker
