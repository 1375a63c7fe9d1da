"""Keeps an ssh tunnel open to a worker, which the first login starts or finds.

One `ssh` both runs `teletensor attach` and forwards a port, so there is one prompt at most. The
port must therefore be named before the worker exists. The client proposes one, and logs in again
only if the worker has had to take another. A kept worker's port follows from its flags, so a later
call proposes the right one.
"""

import contextlib
import getpass
import json
import os
import random
import shutil
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from teletensor._launch import ssh_runner
from teletensor._launch.logins import PING, Login
from teletensor._remote.link.reconnect import POLL_SECONDS, Stopwatch
from teletensor._wire.addresses import MAX_SOCKET_PATH, Address, SshHost
from teletensor._wire.errors import (
    Error,
    FailedPreconditionError,
    UnauthenticatedError,
    WorkerUnreachableError,
)

_PORTS = range(10_000, 20_000)  # Below those that a system hands out by itself.
_LOGIN_SECONDS = 300  # For prompts, and for TensorFlow's first import from a slow disk.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 3.0
_REFUSED_PAUSE_SECONDS = 20.0  # Many hosts ban a machine whose logins keep failing.
_PING_SECONDS = 6.0
_CLOSE_SECONDS = 3.0  # For a tunnel that is down to come back, so that its worker can be stopped.


@dataclass(frozen=True)
class Launch:
    """How workers are started on hosts. `tt.cluster.ssh` says what each field means."""

    command: tuple[str, ...] = ("teletensor",)
    args: tuple[str, ...] = ()
    ssh_options: tuple[str, ...] = ()
    keep: bool = False


class Tunnel:
    """A worker on another machine, which `address` leads to and `token` lets us use.

    It is none of the workers named in `taken`, which are the context's earlier tasks.
    """

    def __init__(self, host: SshHost, launch: Launch, timeout: float, taken: Sequence[str]) -> None:
        self._host, self._launch, self._timeout, self._taken = host, launch, timeout, taken
        self._folder = _private_folder()
        self.address = _local_end(self._folder)._replace(ssh=host)
        self.token = ""
        self.worker = ""  # Its name on the host, once it has one.
        seed = json.dumps([getpass.getuser(), launch.args, len(taken)]) if launch.keep else None
        self._port = random.Random(seed).choice(_PORTS)
        self._login: Login | None = None
        self._is_up = False
        self._is_doubted = False  # A call through it has failed, and the far end is to be pinged.
        self._has_gone_silent = False
        self._problem: str | None = None  # Why the last login failed.
        self._ending: str | None = None  # How the worker ended, if it has.
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._maintain, name="teletensor-ssh", daemon=True)

    def log_in(self) -> None:
        """Logs in, and asks for the worker, which may then take a while to start."""
        if self._login is not None:
            self._login.end()
        near = self.address.host if self.address.is_unix else str(self.address._replace(ssh=None))
        launch, forward = self._launch, f"{near}:127.0.0.1:{self._port}"
        self._login = Login(
            self._host,
            launch.command,
            launch.ssh_options,
            forward,
            self._timeout,
            folder=self._folder,
            alone=self._has_gone_silent,
        )
        wish = {
            "worker": self.worker,
            "taken": self._taken,
            "port": self._port,
            "command": None if launch.command == Launch.command else launch.command,
            "args": launch.args,
            "keep": launch.keep,
        }
        self._login.send(json.dumps(wish).encode() + b"\n")
        if self._note(greeting := self._receive()):
            self.worker = greeting["worker"]

    def open(self) -> None:
        """Waits for the worker after `log_in`, and from then on keeps the tunnel open."""
        self._await_worker()
        if self._ending is not None:
            raise FailedPreconditionError(f"{self._host}: {self._ending}")
        self._thread.start()

    def _await_worker(self) -> None:
        while self._ending is None and self._note(found := self._receive()):
            self.token, proposed, self._port = found["token"], self._port, found["port"]
            if self._port == proposed:
                self._is_up, self._problem = True, None
                return
            self.log_in()

    def _note(self, message: dict[str, Any]) -> bool:
        """Takes note if the message says that the worker has ended. Returns whether it lives."""
        self._ending = message.get("ended")
        return self._ending is None

    def _receive(self) -> dict[str, Any]:
        assert self._login is not None
        clock = Stopwatch()
        while (message := self._login.receive(POLL_SECONDS)) is None:
            if clock.read() > _LOGIN_SECONDS or self._closing.is_set():
                said = self._login.printed() or "it has printed nothing"
                text = f"no worker answered on {self._host} within {_LOGIN_SECONDS} s: {said}"
                raise WorkerUnreachableError(text, str(self._host))
        return message

    def _maintain(self) -> None:
        """The body of its thread, which logs in again whenever `ssh` ends."""
        pause = 0.0
        while self._ending is None and not self._closing.wait(pause):
            try:
                if not self._is_up:
                    self.log_in()
                    self._await_worker()
                assert self._login is not None
                if message := self._login.receive(POLL_SECONDS):
                    self._note(message)
                elif self._is_doubted:
                    self._ping()
                pause = 0
            except (Error, OSError) as error:
                self._problem = "ssh lost its connection" if self._is_up else str(error)
                self._is_up = False
                pause = min(2 * pause + _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
                if isinstance(error, UnauthenticatedError):
                    pause = _REFUSED_PAUSE_SECONDS

    def _ping(self) -> None:
        """Raises if the far end does not answer.

        `ssh` finds that out by itself, unless it shares the connection of the user's ControlMaster.
        """
        assert self._login is not None
        self._login.send(PING)
        clock = Stopwatch()
        while (message := self._login.receive(POLL_SECONDS)) is None:
            if clock.read() > _PING_SECONDS or self._closing.is_set():
                self._has_gone_silent = True
                raise TimeoutError
        self._is_doubted = False
        self._note(message)

    def diagnose(self) -> str | None:
        """Hears that a call has failed, and says why the tunnel does not work, if that is known."""
        self._is_doubted = True
        if self._is_up and self._login and "administratively prohibited" in self._login.printed():
            return "its sshd forbids tunnels: it needs `AllowTcpForwarding local` in sshd_config"
        return self._problem

    def post_mortem(self) -> str | None:
        """Says how the worker ended, or returns None if it has not."""
        return self._ending

    def close(self) -> None:
        """Stops the worker, unless it is kept, and ends the tunnel."""
        deadline = time.monotonic() + _CLOSE_SECONDS
        while self._thread.is_alive() and not self._is_up and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join()
        if (login := self._login) is not None:
            if login.has_answered:
                login.send(ssh_runner.STOP)
            login.end()
        shutil.rmtree(self._folder, ignore_errors=True)


def open_tunnels(
    hosts: Mapping[str, SshHost], launch: Launch, timeout: float, cleanup: contextlib.ExitStack
) -> dict[str, Tunnel]:
    """Returns a tunnel for each host, by the same names. `cleanup` is given their closing."""
    tunnels: dict[str, Tunnel] = {}
    for name, host in hosts.items():  # One at a time, since each may prompt.
        taken = [each.worker for each in tunnels.values()]
        tunnel = tunnels[name] = Tunnel(host, launch, timeout, taken)
        cleanup.callback(tunnel.close)
        tunnel.log_in()
    for tunnel in tunnels.values():
        tunnel.open()
    return tunnels


def _private_folder() -> str:
    """Makes a folder whose path can be a socket's, and a part of `ssh -L`."""
    usual = tempfile.gettempdir()
    fits = len(os.fsencode(usual)) < MAX_SOCKET_PATH - 40 and not set(usual) & set(":$%\\")
    return tempfile.mkdtemp(
        prefix="teletensor-ssh-", dir=None if fits or sys.platform == "win32" else "/tmp"
    )


def _local_end(folder: str) -> Address:
    """A socket that only this user can reach. Another could take a port while `ssh` is away."""
    if sys.platform != "win32":
        return Address(os.path.join(folder, "tunnel"), 0)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return Address(*probe.getsockname())
