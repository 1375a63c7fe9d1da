"""A real worker that is watched for time and memory, and comes back quickly when it dies."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

import psutil

MEMORY_LIMIT = 256 << 20  # What the worker is told that it may use for tensors.
MEMORY_CAP = 3 * MEMORY_LIMIT  # What one case may add to the engine before that is killed.
CPU_SECONDS = 4  # Processor time, so that a busy machine changes no verdict.
WALL_SECONDS = 20  # For a case that waits, and so takes no processor time.
THREAD_CAP = 1000

# The supervisor forks each engine, so importing TensorFlow first makes a restart take no import.
_SERVE = """
import sys
sys.modules.update(dict.fromkeys(("keras", "tf_keras", "jax")))
import teletensor_server.engine.kernels
from teletensor._cli.main import main
main()
"""
_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",  # A process that forks should have one thread.
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "TF_ONEDNN_USE_SYSTEM_ALLOCATOR": "1",
}


@dataclass
class Watch:
    """One case. `breach` is the cap that it broke, if any."""

    engine: psutil.Process
    breach: str | None = None


class Worker:
    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        self._root = tempfile.TemporaryDirectory()
        flags = ["--listen=127.0.0.1:0", f"--parent={os.getpid()}", "--threads=2"]
        flags += [f"--max-memory={MEMORY_LIMIT}", f"--data-root={self._root.name}"]
        self._process = subprocess.Popen(
            [sys.executable, "-c", _SERVE, "serve", *flags],
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            env=os.environ | _ENVIRONMENT,
        )
        assert self._process.stdout is not None
        line = self._process.stdout.readline()
        if not line.startswith("listening on "):
            raise RuntimeError(f"the worker did not start: {self._take_log()}")
        self.address = line.split()[-1]
        (self._engine,) = psutil.Process(self._process.pid).children()
        self._watch: Watch | None = None
        threading.Thread(target=self._enforce, daemon=True).start()

    @contextlib.contextmanager
    def watching(self) -> Iterator[Watch]:
        self._watch = Watch(self._engine)
        try:
            yield self._watch
        finally:
            self._watch = None

    def replace_engine(self) -> str:
        """Waits until a new engine serves. Returns the last thing that the old one printed."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._engine.kill()
        log = ""
        while "a new engine is serving" not in log:
            if self._process.poll() is not None:
                raise RuntimeError(f"the worker has ended: {log}")
            time.sleep(0.02)
            log += self._take_log()
        (self._engine,) = psutil.Process(self._process.pid).children()
        lines = [line.partition("engine: ")[2] for line in log.splitlines()]
        causes = [line for line in lines if line.startswith("F0") or "what()" in line]
        if causes:
            return causes[0].rpartition("] ")[2].strip()
        return log.partition("the engine ")[2].partition(",")[0]

    def _take_log(self) -> str:
        self._log.seek(0)
        text = self._log.read()
        self._log.truncate(0)
        return text

    def _enforce(self) -> None:
        watched, memory, cpu, wall = None, 0, 0.0, 0.0
        while True:
            time.sleep(0.02)
            if (watch := self._watch) is None:
                continue
            with contextlib.suppress(psutil.NoSuchProcess):
                engine = watch.engine
                now = engine.memory_info().rss, sum(engine.cpu_times()[:2]), time.monotonic()
                if watch is not watched:
                    watched, (memory, cpu, wall) = watch, now
                elif now[0] - memory > MEMORY_CAP or engine.num_threads() > THREAD_CAP:
                    watch.breach = "memory"
                elif now[1] - cpu > CPU_SECONDS or now[2] - wall > WALL_SECONDS:
                    watch.breach = "time"
                if watch.breach:
                    engine.kill()

    def close(self) -> None:
        self._process.send_signal(signal.SIGQUIT)
        self._process.communicate()
        self._log.close()
        self._root.cleanup()
