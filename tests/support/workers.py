"""Real worker processes for tests."""

import os
import socket
import subprocess
import sys
import tempfile
import time

from teletensor._cli.status import worker_status
from teletensor._wire.addresses import parse_address

COMMAND = [sys.executable, "-m", "teletensor"]


class Daemon:
    def __init__(self, *flags, listen="127.0.0.1:0"):
        self.log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        command = [*COMMAND, "serve", "--listen", listen, "--parent", str(os.getpid()), *flags]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=self.log, text=True)
        self._address = None

    @property
    def address(self):
        if self._address is None:
            line = self.process.stdout.readline()
            assert line.startswith("listening on "), self.output()
            self._address = line.split()[-1]
        return self._address

    def output(self):
        self.log.seek(0)
        return self.log.read()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.process.kill()
        self.process.communicate()
        self.log.close()


def status(address):
    return worker_status(parse_address(address), timeout=10)


def live(addresses, field="live_tensors"):
    return [status(address)[field] for address in addresses]


def eventually(condition, seconds=20):
    """Waits until `condition()` is true. The limit is for hangs, and is no measure of speed."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


def unused_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def run_python(source, *arguments, **options):
    command = [sys.executable, "-c", source, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=150, **options)
