import contextlib

import pytest

from benchmarks.restartable import RestartableWorker
from tests.support.workers import eventually


class Worker(RestartableWorker):
    def await_snapshot(self):
        """Waits until the snapshots have all there is, so that a restart replays nothing."""

        def is_quiet():
            with contextlib.suppress(FileNotFoundError):
                logs = list(self.folder.glob("*/*/log-*"))
                is_one_each = len(logs) == len({each.parent for each in logs})
                return is_one_each and not any(each.stat().st_size for each in logs)

        eventually(is_quiet, 60)

    def blocks(self):
        """The files of tensors, the largest first."""
        return sorted(self.folder.glob("blocks/*"), key=lambda each: -each.stat().st_size)

    def restart(self, how):
        self.wait_for(self.is_caught_up)
        if how == "snapshot":
            self.await_snapshot()
        if how == "stop":
            assert self.stop() == 0
            self.start()
        else:
            self.kill_engine() if how == "log" else self.kill()


@pytest.fixture
def start(tmp_path):
    """Starts a worker with a state folder, and checks later that it met no fault of its own."""
    with contextlib.ExitStack() as stack:
        workers = []

        def start(*flags, env=None):
            folder = tmp_path / f"state{len(workers)}"
            workers.append(stack.enter_context(Worker(folder, *map(str, flags), env=env)))
            return workers[-1]

        yield start
        for worker in workers:
            assert "Traceback" not in worker.output(), worker.output()
