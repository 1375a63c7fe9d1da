"""Workers that run as child processes of this one."""

import contextlib
import importlib.util
import os
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
from typing import Any

from teletensor._core.device import Device
from teletensor._launch.connect import open_context
from teletensor._remote.context import Context
from teletensor._remote.options import Options, Placement, check_count
from teletensor._wire import dtypes
from teletensor._wire.errors import MissingExtraError, UnavailableError

_START_SECONDS = 180  # TensorFlow's first import from a slow disk can take over a minute.
_READY = b"listening on "


def local(
    workers: int = 1,
    cpu_devices: int = 1,
    *,
    device: Device | str | None = None,
    default_float: Any = dtypes.float32,
    placement: Placement = "silent",
    job: str = "localhost",
    task: int = 0,
) -> Context:
    """Starts worker processes on this machine, and opens a context on them.

    They stop when the context closes or this process ends, however it ends. It needs the
    `[server]` extra.

    Args:
        workers: How many processes. They are the tasks of job `worker`.
        cpu_devices: How many logical CPU devices each has.
        device, default_float, placement, job, task: As for `connect`.
    """
    check_count("workers", workers, least=1)
    check_count("cpu_devices", cpu_devices, least=1)
    options = Options(30, None, device, dtypes.as_dtype(default_float), placement, job, task, 30)
    require_server("tt.local()")
    with contextlib.ExitStack() as cleanup:
        processes = []
        for _ in range(workers):
            processes.append(_Process(cpu_devices))
            cleanup.callback(processes[-1].stop)
        context = open_context([process.address() for process in processes], options)
        for worker, process in zip(context._workers, processes, strict=True):
            worker.post_mortem = process.post_mortem
        context._on_close.append(cleanup.pop_all().close)
    return context


def require_server(user: str) -> None:
    for module in ("tensorflow", "grpc_health", "grpc_reflection"):
        try:
            found = importlib.util.find_spec(module) is not None
        except (ImportError, ValueError):  # It is blocked in this process; a worker may have it.
            found = True
        if not found and module not in sys.modules:
            raise MissingExtraError(
                f"{user} needs the [server] extra, which brings TensorFlow: "
                'pip install "teletensor[server]"'
            )


def _forward(pipe: int) -> None:
    """Passes on what ops print. The worker would block if its pipe filled up."""
    with open(pipe, "rb", buffering=0) as output:
        while text := output.read(1 << 16):
            with contextlib.suppress(OSError):
                os.write(1, text)


class _Process:
    def __init__(self, cpu_devices: int) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  `stop` closes it.
        # -P: a file in the current folder must not shadow a module that the worker imports.
        command = [sys.executable, "-P", "-m", "teletensor", "serve", "--listen", "127.0.0.1:0"]
        command += ["--cpu-devices", str(cpu_devices), "--max-lease", "0"]
        command += ["--parent", str(os.getpid())]
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=self._log,
            start_new_session=True,  # So that Ctrl-C in the terminal misses it.
        )

    def address(self) -> str:
        """Waits until it listens."""
        assert self._process.stdout is not None
        pipe = self._process.stdout.fileno()
        deadline = time.monotonic() + _START_SECONDS
        output = b""
        while b"\n" not in (rest := output.partition(_READY)[2]):
            if not select.select([pipe], [], [], max(deadline - time.monotonic(), 0))[0]:
                raise UnavailableError(f"a local worker did not start within {_START_SECONDS} s")
            if not (more := os.read(pipe, 4096)):
                self._process.wait()
                raise UnavailableError(f"a local worker could not start: {self.post_mortem()}")
            output += more
        threading.Thread(target=_forward, args=(os.dup(pipe),), daemon=True).start()
        return rest.partition(b"\n")[0].decode()

    def post_mortem(self) -> str | None:
        """How it ended, or None if it is running."""
        code = self._process.poll()
        if code is None:
            return None
        how = f"exited with status {code}"
        if code < 0:
            how = f"was killed by {signal.Signals(-code).name}"
        with contextlib.suppress(OSError, ValueError):
            self._log.seek(max(self._log.seek(0, os.SEEK_END) - 2000, 0))
            lines = self._log.read().decode(errors="replace").splitlines()
            if last := [line for line in lines if " INFO " not in line][-5:]:
                how += ", after printing:\n" + "\n".join(last)
        return f"its process {how}"

    def stop(self) -> None:
        self._process.kill()  # It holds nothing that outlives its context.
        self._process.wait()
        assert self._process.stdout is not None
        self._process.stdout.close()
        self._log.close()
