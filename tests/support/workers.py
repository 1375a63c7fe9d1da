"""Real worker processes for tests."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time

import psutil

from teletensor._cli.status import worker_status
from teletensor._wire.addresses import parse_address
from teletensor._wire.credentials import Credentials

COMMAND = [sys.executable, "-m", "teletensor"]
# Below those that the system hands out, since another process could get one of those before it is
# used. Each test process has a range of its own.
_FIRST_PORT = 20_000 + 500 * (os.getpid() % 24)
_PORTS = iter(range(_FIRST_PORT, _FIRST_PORT + 500))


class Daemon:
    def __init__(self, *flags, listen="127.0.0.1:0", env=None, under=()):
        """`under` is a command that runs the worker's, given as its last arguments."""
        self.log = tempfile.TemporaryFile("a+")  # noqa: SIM115
        command = [*COMMAND, "serve", "--listen", listen, "--parent", str(os.getpid()), *flags]
        self.process = subprocess.Popen(
            [*under, *command],
            stdout=subprocess.PIPE,
            stderr=self.log,
            text=True,
            env=os.environ | (env or {}),
        )
        self._address = None

    @property
    def address(self):
        if self._address is None:
            line = self.process.stdout.readline()
            if line.startswith("tensorflow protocol on "):
                self.tf_address, line = line.split()[-1], self.process.stdout.readline()
            assert line.startswith("listening on "), self.output()
            self._address = line.removeprefix("listening on ").strip()
        return self._address

    @property
    def data_address(self):
        assert self.address
        return re.search(r"data port on ([\d.]+:\d+)", self.output())[1]

    def output(self):
        self.log.seek(0)
        return self.log.read()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.process.send_signal(signal.SIGQUIT)
        self.process.communicate()
        self.log.close()


def with_modules(*folders):
    """The variables for a process that imports from these folders first."""
    return {"PYTHONPATH": ":".join(filter(None, (*map(str, folders), os.getenv("PYTHONPATH"))))}


def status(address, token=None, tls=None):
    return worker_status(parse_address(address), Credentials.find(token, tls), timeout=10)


def live(addresses, field="live_tensors", token=None):
    return [status(address, token)[field] for address in addresses]


def eventually(condition, seconds=20):
    """Waits until `condition()` is true. The limit is for hangs, and is no measure of speed."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


def freeze(pid):
    """Stops a process. It waits, as threads run on until one has taken the signal."""
    os.kill(pid, signal.SIGSTOP)
    eventually(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)


def unused_address():
    """An address where nothing listens, and which nothing is about to be given."""
    for port in _PORTS:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return f"127.0.0.1:{port}"
    raise AssertionError("there is no free port")


def answers(address):
    """Whether something listens there."""
    host, port = address.split(":")
    with contextlib.suppress(OSError), socket.create_connection((host, int(port))):
        return True
    return False


def run_python(source, *arguments, timeout=150, **options):
    command = [sys.executable, "-c", source, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)


def run(*arguments, **options):
    """Runs `teletensor`."""
    command = [*COMMAND, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=150, **options)


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
