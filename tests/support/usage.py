"""What a worker's engine uses, as the system sees it."""

import re
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.support.workers import eventually, status

MIB = 1 << 20


class Usage:
    def __init__(self, address):
        if sys.platform != "linux":
            pytest.skip("it needs Linux's thread states, and glibc's way with memory")
        self._engine = psutil.Process(status(address)["pid"])

    @property
    def memory(self):
        return self._engine.memory_info().rss

    def peak_growth(self, work):
        """How far its memory rises above today's while `work` runs."""
        folder, before = Path(f"/proc/{self._engine.pid}"), self.memory
        (folder / "clear_refs").write_text("5")  # The peak starts again.
        work()
        return int(re.search(r"VmHWM:\s*(\d+)", (folder / "status").read_text())[1]) * 1024 - before

    @property
    def cpu_seconds(self):
        return sum(self._engine.cpu_times()[:2])

    def await_work(self, seconds=0.25):
        """Until it has computed for so long, however busy the machine is."""
        start = self.cpu_seconds
        eventually(lambda: self.cpu_seconds > start + seconds)

    def await_rest(self):
        """Until none of its threads is ready to run, which a loop on a busy machine still is."""

        def resting():
            states = []
            for _ in range(5):
                states += map(_state, self._engine.threads())
                time.sleep(0.01)
            return psutil.STATUS_RUNNING not in states

        eventually(resting)


def _state(thread):
    try:
        return psutil.Process(thread.id).status()
    except psutil.NoSuchProcess:
        return None
