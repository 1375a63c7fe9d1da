"""Runs `ssh` for a client, as a script in a process of its own.

It passes the client's lines on. If the client dies, it tells the far end to stop, and so leaves
neither a worker nor a tunnel behind. To be able to prompt, `ssh` has to stay in the terminal's
process group, so both ignore the signals that such a group gets: Ctrl-C, a hang-up, or `kill %1`.

Its arguments are the client's pid, a folder to remove if the client dies, and the command.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

STOP = b"stop\n"  # Ends the worker, unless it is kept, and then the login.
LEAVE = b"leave\n"  # Ends only the login.
STOP_SECONDS = 8.0
_POLL_SECONDS = 0.25


def _pass_lines_on(ssh: "subprocess.Popen[bytes]", folder: str) -> None:
    assert ssh.stdin is not None
    while (line := sys.stdin.buffer.readline()) not in (b"", STOP, LEAVE):
        with contextlib.suppress(OSError):
            ssh.stdin.write(line)
    if not line:
        shutil.rmtree(folder, ignore_errors=True)
    _end(ssh, stop_worker=line != LEAVE)


def _await_death(client: int, ssh: "subprocess.Popen[bytes]", folder: str) -> None:
    """The end of the client's pipe would show that too, but a child that it forked holds it."""
    while os.getppid() == client:
        time.sleep(_POLL_SECONDS)
    shutil.rmtree(folder, ignore_errors=True)
    _end(ssh, stop_worker=True)


def _end(ssh: "subprocess.Popen[bytes]", *, stop_worker: bool) -> None:
    assert ssh.stdin is not None
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        if stop_worker:
            ssh.stdin.write(STOP)
            ssh.wait(STOP_SECONDS)
    # One that it does not ignore, and for which a prompt first puts the terminal back.
    ssh.send_signal(getattr(signal, "SIGALRM", signal.SIGTERM))
    with contextlib.suppress(subprocess.TimeoutExpired):
        ssh.wait(1)
    ssh.kill()


def _main(client: str, folder: str, *command: str) -> None:
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)  # `ssh` inherits that.
    ssh = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0)
    threading.Thread(target=_pass_lines_on, args=(ssh, folder), daemon=True).start()
    if os.name == "posix":
        threading.Thread(target=_await_death, args=(int(client), ssh, folder), daemon=True).start()
    os._exit(ssh.wait() & 0xFF)


if __name__ == "__main__":
    _main(*sys.argv[1:])
