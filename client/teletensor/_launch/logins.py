"""One run of `ssh`: its command line, what the far end says, and why it failed."""

import contextlib
import json
import math
import os
import queue
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from typing import Any

from teletensor._launch import ssh_runner
from teletensor._wire.addresses import SshHost
from teletensor._wire.errors import (
    Error,
    FailedPreconditionError,
    UnauthenticatedError,
    WorkerUnreachableError,
)
from teletensor._wire.summary import printable

MARK = "teletensor attach: "  # Starts each message from the far end, whose shell may print too.
PING = b"ping\n"  # The far end answers it.

# The user's own options come first, and ssh takes the first value of each.
_OPTIONS = (
    *("ServerAliveInterval=3", "ServerAliveCountMax=3"),  # A dead network shows within 12 s.
    *("RemoteCommand=none", "ControlMaster=no", "ClearAllForwardings=no"),
    "StreamLocalBindUnlink=yes",
    "ExitOnForwardFailure=no",  # The user's own login may hold the ports that they forward.
    "LogLevel=INFO",  # What it says is how a failure is told from another.
)
# For sh, with the whole command as $0 and its words as the rest: a path may have spaces. A shell
# that is not interactive often lacks the folder that pipx and `pip install --user` write to.
_SCRIPT = 'PATH="$PATH:$HOME/.local/bin"; if [ -x "$0" ]; then set -- "$0"; fi; exec "$@" attach'
_SSH_FAILED, _NOT_FOUND, _NOT_EXECUTABLE = 255, 127, 126
_REFUSALS = ("Permission denied", "Host key verification failed", "Too many authentication")
_NOISE = ("Warning: Permanently added", "debug", "@@@")


class Login:
    """Runs `command attach` on a host, and forwards `forward`, which is in the form of `ssh -L`.

    With `alone`, it makes a connection of its own even if the user has one open to share. `folder`
    is removed if this process dies.
    """

    def __init__(
        self,
        host: SshHost,
        command: Sequence[str],
        ssh_options: Sequence[str],
        forward: str,
        timeout: float,
        *,
        folder: str,
        alone: bool,
    ) -> None:
        if (program := shutil.which("ssh")) is None:
            raise FailedPreconditionError(
                f"{host} needs the program `ssh`, which is not on this machine's PATH: install "
                "OpenSSH's client"
            )
        self._host, self._command = host, command
        # How the user would log in by hand.
        self._by_hand = ["ssh", *ssh_options, *(["-p", str(host.port)] if host.port else [])]
        self._by_hand.append(f"{host.user}@{host.host}" if host.user else host.host)
        ours = (*_OPTIONS, f"ConnectTimeout={max(math.ceil(min(timeout, 3600)), 1)}")
        # A login starts in the home folder, and no shell is to expand anything.
        words = [f".{each[1:]}" if each.startswith("~/") else each for each in command]
        arguments = [program, *self._by_hand[1:-1], *(f"-o{each}" for each in ours), "-T"]
        arguments += ["-S", "none"] if alone else []
        arguments += ["-L", forward, "--", self._by_hand[-1]]
        arguments.append(shlex.join(["sh", "-c", _SCRIPT, " ".join(words), *words]))
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115  `end` closes it.
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", ssh_runner.__file__, str(os.getpid()), folder, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            bufsize=0,
            start_new_session=not _has_terminal(),  # A notebook's restart kills its whole group.
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self.has_answered = False  # The far end has said something, so the login has worked.
        self._messages: queue.Queue[dict[str, Any]] = queue.Queue()
        threading.Thread(target=self._read, name="teletensor-ssh-output", daemon=True).start()

    def _read(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as output:
            for line in output:
                if text := line.decode(errors="replace").partition(MARK)[2]:
                    with contextlib.suppress(ValueError):  # It was cut off.
                        self.has_answered = True
                        self._messages.put(json.loads(text))

    def send(self, line: bytes) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError, ValueError):  # It has ended, which `receive` shows.
            self._process.stdin.write(line)

    def receive(self, seconds: float) -> dict[str, Any] | None:
        """Returns the next message, or None if none comes in time. Raises if `ssh` has ended."""
        has_ended = self._process.poll() is not None
        try:
            return self._messages.get(timeout=seconds)
        except queue.Empty:
            if has_ended:
                raise self._failure() from None
            return None

    def end(self) -> None:
        """Ends the login, and waits for that."""
        assert self._process.stdin is not None
        self.send(ssh_runner.LEAVE)
        self._process.wait()
        self._process.stdin.close()
        self._log.close()

    def printed(self) -> str:
        """The last lines that `ssh` or the far end has written as errors."""
        try:
            self._log.seek(max(self._log.seek(0, os.SEEK_END) - 2000, 0))
            lines = self._log.read().decode(errors="replace").splitlines()
        except ValueError:  # It has been closed.
            return ""
        kept = (line.strip() for line in lines if line.strip() and not line.startswith(_NOISE))
        return " ".join(map(printable, [*dict.fromkeys(kept)][-3:])).rstrip(".")

    def _failure(self) -> Error:
        """Says why `ssh` has ended, and what to run."""
        status, said, host = self._process.returncode, self.printed(), self._host
        by_hand, command = shlex.join(self._by_hand), shlex.join(self._command)
        if status in (_NOT_FOUND, _NOT_EXECUTABLE) or "No module named teletensor" in said:
            return FailedPreconditionError(
                f"{host} cannot run `{command}` ({said}). Log in with `{by_hand}`, and in a clone "
                'of Teletensor run `pipx install ".[server-gpu]"`, or ".[server]" for no GPU. If '
                "it is installed there already, give its path: "
                'tt.cluster.ssh(host, command="~/venv/bin/teletensor")'
            )
        if "No such command 'attach'" in said:
            return FailedPreconditionError(
                f"the Teletensor on {host} is too old to be started by ssh: log in with "
                f"`{by_hand}`, and install this release"
            )
        if status == _SSH_FAILED and any(each in said for each in _REFUSALS):
            return UnauthenticatedError(
                f"cannot log in to {host}: {said}. Run `{by_hand}` in a terminal until it works. "
                "A notebook cannot answer prompts, so there it needs a key: run `ssh-copy-id`, "
                "and `ssh-add` if the key has a passphrase"
            )
        what = "lost the connection to" if self.has_answered else "cannot log in to"
        what = what if status == _SSH_FAILED else f"`{command}` ended on"
        said = said or f"ssh exited with status {status}"
        return WorkerUnreachableError(f"{what} {host}: {said}. Try `{by_hand}`", str(host))


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True
