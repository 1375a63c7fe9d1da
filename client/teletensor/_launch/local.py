"""Workers that run as child processes of this one."""

import contextlib
import importlib.util
import os
import secrets
import sys
from typing import Any

from teletensor._core.arguments import check_count
from teletensor._core.device import Device
from teletensor._launch.connect import as_context, open_backend
from teletensor._launch.process import WorkerProcess
from teletensor._launch.systems import is_intel_mac, refuse_windows
from teletensor._remote.cluster.context import Context
from teletensor._remote.cluster.options import Options, numpy_settings
from teletensor._remote.tensors.device_context import Placement
from teletensor._remote.transport.grpc_calls import evict
from teletensor._wire import worker_pb2 as pb
from teletensor._wire.addresses import parse_address
from teletensor._wire.credentials import Credentials
from teletensor._wire.errors import InvalidTypeError, MissingExtraError
from teletensor._wire.grpc_forks import check_not_forked

_EVICT_SECONDS = 60


def local(
    workers: int = 1,
    cpu_devices: int = 1,
    *,
    device: Device | str | None = None,
    default_float: Any = None,
    placement: Placement = "silent",
    job: str = "localhost",
    task: int = 0,
    data_root: str | os.PathLike[str] | None = None,
    shared_memory: bool = True,
    compile: bool = False,
    threads: int | None = None,
    numpy: str | None = None,
    state_dir: str | os.PathLike[str] | None = None,
) -> Context:
    """Starts worker processes on this machine, and opens a context on them.

    They stop when the context closes or this process ends, however it ends, and only this context
    has their token. It needs the `[server]` extra, and Linux or macOS.

    Args:
        workers: How many processes. They are the tasks of job `worker`.
        cpu_devices: How many logical CPU devices each has.
        device, default_float, placement, job, task, shared_memory, compile, numpy: As for
            `connect`.
        data_root: The folder that their file ops, and paths with `remote=True`, may use.
        threads: How many each uses for an op. By default that is one for each core, which is too
            many for workers that all compute at once, as those of a mesh do.
        state_dir: A folder in which they keep tensors, which can then outlive a crash of their
            engines and outgrow their memory. What is published there is kept for the next call.
    """
    check_count("workers", workers, least=1)
    check_count("cpu_devices", cpu_devices, least=1)
    if threads is not None:
        check_count("threads", threads, least=1)
    token = secrets.token_hex(32)
    numpy, default_float = numpy_settings(numpy, default_float)
    options = Options(
        30,
        None,
        device,
        default_float,
        placement,
        job,
        task,
        30,
        Credentials(token),
        shared_memory,
        compile,
        numpy,
    )
    check_not_forked()
    require_server("tt.local()")
    with contextlib.ExitStack() as cleanup:
        processes, flags = [], ["--cpu-devices", str(cpu_devices)]
        if data_root is not None:
            flags += [f"--data-root={os.fspath(data_root)}"]
        if threads is not None:
            flags += [f"--threads={threads}"]
        for number in range(workers):
            processes.append(WorkerProcess(token, *flags, *_state_flags(state_dir, number)))
            cleanup.callback(processes[-1].stop)
        addresses = [process.address() for process in processes]
        for address in addresses if state_dir is not None else ():
            # A program that was killed has left its context, which nobody can come back to.
            evict(pb.EvictRequest(), parse_address(address), Credentials(token), _EVICT_SECONDS)
        backend = open_backend(addresses, options)
        for worker, process in zip(backend.members.workers, processes, strict=True):
            worker.post_mortem = process.post_mortem
        backend.on_close.append(cleanup.pop_all().close)
    return as_context(backend)


def _state_flags(state_dir: str | os.PathLike[str] | None, number: int) -> list[str]:
    """Returns the flags that give one worker a folder of its own in `state_dir`."""
    if state_dir is None:
        return []
    if not isinstance(state_dir, str | os.PathLike) or not os.fspath(state_dir):
        raise InvalidTypeError(f"state_dir must be the path of a folder, not {state_dir!r}")
    flags = [f"--state-dir={os.path.join(state_dir, f'worker-{number}')}"]
    if limit := os.environ.get("TELETENSOR_MAX_DISK", "").strip():
        flags.append(f"--max-disk={limit}")
    return flags


def require_server(user: str) -> None:
    """Raises unless a worker can start on this machine. `user` names what wants one."""
    refuse_windows(user)
    if is_intel_mac() and not _is_installed("tensorflow"):
        raise MissingExtraError(
            f"{user} needs TensorFlow 2.22, which has no build for Intel Macs: run workers in "
            "Docker (`make cluster`), or on Apple silicon use an arm64 Python"
        )
    if not all(map(_is_installed, ("tensorflow", "grpc_health", "grpc_reflection"))):
        raise MissingExtraError(
            f"{user} needs the [server] extra, which brings TensorFlow: "
            'pip install "teletensor[server]"'
        )


def _is_installed(module: str) -> bool:
    try:
        return module in sys.modules or importlib.util.find_spec(module) is not None
    except (ImportError, ValueError):  # It is blocked in this process; a worker may have it.
        return True
