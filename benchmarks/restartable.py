"""A worker process that can be killed, and started again at the same address and state folder."""

import contextlib
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import psutil

from teletensor._cli.status import worker_status
from teletensor._wire.addresses import parse_address
from teletensor._wire.credentials import Credentials

_START_SECONDS = 150  # For hangs; it is no measure of speed.


def _free_address() -> str:
    """Returns one below the ports that the system hands out, so that it stays free in a restart."""
    while True:
        port = random.SystemRandom().randrange(12_000, 20_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return f"127.0.0.1:{port}"


class RestartableWorker:
    """Runs `teletensor serve` with these flags, and with `folder` as its state folder, if any."""

    def __init__(self, folder: Path | None, *flags: str, env: dict[str, str] | None = None) -> None:
        self.folder, self.flags, self._env = folder, list(flags), os.environ | (env or {})
        self._address = _free_address()
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115  `__exit__` closes it.
        self.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop(signal.SIGQUIT)
        self._log.close()

    def start(self) -> None:
        """Starts the process, and does not wait for it to serve."""
        command = [sys.executable, "-m", "teletensor", "serve", "--listen", self._address]
        command += ["--parent", str(os.getpid()), *self.flags]
        command += ["--state-dir", str(self.folder)] if self.folder else []
        self.process = subprocess.Popen(command, stdout=self._log, stderr=self._log, env=self._env)

    @property
    def address(self) -> str:
        """Where it listens, once it does."""
        self.wait_for(lambda: "pid" in self.status())
        return self._address

    def status(self) -> dict[str, Any]:
        credentials = Credentials(self._env.get("TELETENSOR_TOKEN"))
        return worker_status(parse_address(self._address), credentials, timeout=10)

    def output(self) -> str:
        self._log.seek(0)
        return self._log.read()

    def wait_for(
        self, condition: Callable[[], object], until: Callable[[], object] = lambda: False
    ) -> bool:
        """Waits until `condition()` or `until()` is true, and returns whether the first is."""
        deadline = time.monotonic() + _START_SECONDS
        while not condition():
            if until():
                return False
            if time.monotonic() > deadline or self.process.poll() is not None:
                raise TimeoutError(f"it never came to pass. The worker said:\n{self.output()}")
            time.sleep(0.002)
        return True

    # ---- Ending it ----

    def stop(self, how: signal.Signals = signal.SIGTERM) -> int:
        """Signals the supervisor, and returns its exit status once the engine has gone too."""
        engines = self._engines()
        self.process.send_signal(how)
        status = self.process.wait(_START_SECONDS)
        while any(map(_is_alive, engines)):
            time.sleep(0.01)
        return status

    def kill(self) -> None:
        """Kills the whole worker, and starts another."""
        self.stop(signal.SIGKILL)
        self.start()

    def kill_engine(self) -> None:
        """Kills the engine, which the supervisor then replaces."""
        self.wait_for(self._engines)
        for engine in self._engines():
            engine.kill()
            while _is_alive(engine):
                time.sleep(0.002)

    def _engines(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            return [*filter(_is_alive, psutil.Process(self.process.pid).children())]
        return []

    # ---- What it is doing ----

    def _is_listening(self) -> bool:
        """Tells that far more cheaply than a call can."""
        host, port = self._address.split(":")
        with contextlib.suppress(OSError), socket.create_connection((host, int(port))):
            return True
        return False

    def is_caught_up(self) -> bool:
        return self._is_listening() and self.status().get("recovering") is False

    def is_replaying(self) -> bool:
        status = self.status() if self._is_listening() else {}
        return bool(status.get("recovering") and status["contexts"]) and not self.is_restoring()

    def is_restoring(self) -> bool:
        """Whether it is reading a context in, as the first row of its progress table says."""
        assert self.folder is not None
        with (self.folder / "progress").open("rb") as file:
            return any(file.read(24)[16:]) and self._is_listening()

    def is_taking_snapshot(self) -> bool:
        """Whether a context has begun a second log, which it has until the snapshot is written."""
        assert self.folder is not None
        with contextlib.suppress(OSError):
            logs = Counter(each.parent for each in self.folder.glob("contexts/*/log-*"))
            return max(logs.values(), default=0) > 1
        return False


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    return False
