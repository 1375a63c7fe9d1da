"""Runs `ssh` for a client, as a script in a process of its own.

It passes the client's lines on. If the client dies, it tells the far end to stop, and so leaves
neither a worker nor a tunnel behind. It also keeps Ctrl-C from `ssh`, which has to stay in the
terminal's process group to be able to prompt.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading

STOP = b"stop\n"  # Ends the worker, unless it is kept, and then the login.
LEAVE = b"leave\n"  # Ends only the login.
STOP_SECONDS = 8.0


def _pass_lines_on(ssh: "subprocess.Popen[bytes]") -> None:
    assert ssh.stdin is not None
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        while (line := sys.stdin.buffer.readline()) not in (b"", STOP, LEAVE):
            ssh.stdin.write(line)
        if line != LEAVE:
            ssh.stdin.write(STOP)
            ssh.wait(STOP_SECONDS)
    ssh.terminate()  # So that it puts the terminal back, if it is at a prompt.
    with contextlib.suppress(subprocess.TimeoutExpired):
        ssh.wait(1)
    ssh.kill()


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # `ssh` inherits that, and keeps to it.
    process = subprocess.Popen(sys.argv[1:], stdin=subprocess.PIPE, bufsize=0)
    threading.Thread(target=_pass_lines_on, args=(process,), daemon=True).start()
    os._exit(process.wait() & 0xFF)
