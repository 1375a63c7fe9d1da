"""A worker that is a child of this process."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence

from teletensor._launch.systems import start_variables
from teletensor._wire.credentials import TOKEN_VARIABLE
from teletensor._wire.errors import UnavailableError

_START_SECONDS = 180  # TensorFlow's first import from a slow disk can take over a minute.
READY = b"listening on "
# These would be meant for a shared worker on this machine. Other settings apply.
_NOT_INHERITED = tuple(
    f"TELETENSOR_{name}"
    for name in (
        *("ADVERTISE", "CONFIG", "DATA_LISTEN", "HTTP", "MAX_DISK", "PEERS", "STATE_DIR"),
        *("TF_", "TLS_", "TOKEN"),
    )
)


def worker_command(port: int, flags: Sequence[str]) -> list[str]:
    """The command line of a worker on this machine's loopback, unless `flags` say otherwise."""
    # -P: a file in the current folder must not shadow a module that the worker imports.
    return [sys.executable, "-P", "-m", "teletensor", "serve", f"--listen=127.0.0.1:{port}", *flags]


def worker_environment(token: str) -> dict[str, str]:
    """The variables of a worker that only `token` can use. Other users could read a flag."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(_NOT_INHERITED)}
    return inherited | start_variables() | {TOKEN_VARIABLE: token}


def last_words(log: bytes) -> str:
    """The lines at the end of a worker's log that may say why it ended."""
    lines = log[-2000:].decode(errors="replace").splitlines()
    return "\n".join([line for line in lines if " INFO " not in line][-5:])


def _forward(pipe: int) -> None:
    """Passes on what ops print. The worker would block if its pipe filled up."""
    with open(pipe, "rb", buffering=0) as output:
        while text := output.read(1 << 16):
            with contextlib.suppress(OSError):
                os.write(1, text)


class WorkerProcess:
    """A `teletensor serve` on a free loopback port, which only `token` can use."""

    def __init__(self, token: str, *flags: str) -> None:
        self._ready = False
        self._has_state = any(each.startswith("--state-dir") for each in flags)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  `stop` closes it.
        ours = ["--max-lease", "0", "--give-way-after", "0", "--parent", str(os.getpid())]
        self._process = subprocess.Popen(
            worker_command(0, [*ours, *flags]),
            env=worker_environment(token),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=self._log,
            start_new_session=True,  # So that Ctrl-C in the terminal misses it.
        )

    def address(self) -> str:
        """Waits until the worker listens, and returns where."""
        assert self._process.stdout is not None
        pipe = self._process.stdout.fileno()
        deadline = time.monotonic() + _START_SECONDS
        output = b""
        readable = select.poll()  # `select.select` refuses descriptors above 1023.
        readable.register(pipe, select.POLLIN)
        while b"\n" not in (rest := output.partition(READY)[2]):
            if not readable.poll(1000 * max(deadline - time.monotonic(), 0)):
                raise UnavailableError(f"a local worker did not start within {_START_SECONDS} s")
            if not (more := os.read(pipe, 4096)):
                self._process.wait()
                raise UnavailableError(f"a local worker could not start: {self.post_mortem()}")
            output += more
        self._ready = True
        threading.Thread(target=_forward, args=(os.dup(pipe),), daemon=True).start()
        return rest.partition(b"\n")[0].decode()

    def wait(self) -> None:
        self._process.wait()

    def post_mortem(self) -> str | None:
        """Says how the process ended, or returns None if it is running."""
        code = self._process.poll()
        if code is None:
            return None
        how = f"exited with status {code}"
        if code < 0:
            how = f"was killed by {signal.Signals(-code).name}"
        with contextlib.suppress(OSError, ValueError):
            self._log.seek(max(self._log.seek(0, os.SEEK_END) - 2000, 0))
            if last := last_words(self._log.read()):
                how += f", after printing:\n{last}"
        return f"its process {how}"

    def stop(self) -> None:
        """Ends the process, and waits for that."""
        # It needs time only for a last snapshot, which deletes the files of its closed context.
        is_abrupt = self._ready and not self._has_state
        self._process.send_signal(signal.SIGQUIT if is_abrupt else signal.SIGTERM)
        try:
            self._process.wait(timeout=60 if self._has_state else 5)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        assert self._process.stdout is not None
        self._process.stdout.close()
        self._log.close()
