"""Connecting to workers that are already running."""

import os
from typing import Any

from teletensor._core.device import Backend, Device
from teletensor._core.scope import contexts
from teletensor._remote.cluster.backend import RemoteBackend
from teletensor._remote.cluster.context import Context
from teletensor._remote.cluster.members import check_names, open_workers
from teletensor._remote.cluster.options import Options
from teletensor._remote.cluster.targets import CLUSTER_VARIABLE, Target, read_target
from teletensor._remote.tensors.device_context import Placement
from teletensor._sharing.names import Sharing
from teletensor._wire import dtypes
from teletensor._wire.credentials import TLS, Credentials
from teletensor._wire.grpc_forks import check_not_forked


def connect(
    target: Target | None = None,
    *,
    timeout: float = 10,
    lease: float | None = None,
    device: Device | str | None = None,
    default_float: Any = dtypes.float32,
    placement: Placement = "silent",
    job: str = "localhost",
    task: int = 0,
    reconnect_timeout: float = 30,
    token: str | None = None,
    tls: TLS | None = None,
    shared_memory: bool = True,
    compile: bool = False,
) -> Context:
    """Opens a context on running workers, and makes it the default.

    Args:
        target: `"host:port"`, a list of those (the tasks of job `worker`), or
            `{job: [addresses]}`. `"dns:name:port"` stands for every address behind the name.
            `None` reads `TELETENSOR_CLUSTER`, which is comma-separated, or else `TF_CONFIG`.
        timeout: Seconds to keep trying before `WorkerUnreachableError`.
        lease: Seconds for which workers keep the tensors once this client falls silent.
            `None` takes each worker's `--max-lease`.
        device: The default device. `None` is the first worker's first GPU, or else its CPU.
        default_float: The dtype that Python floats get.
        placement: What an implicit copy between workers does: `"silent"` copies, `"warn"` copies
            and warns, and `"explicit"` raises.
        job: With `task`, names the client's own address space.
        reconnect_timeout: Seconds that a wait gives a broken link to come back.
        token: The secret that the workers ask for. `None` reads `TELETENSOR_TOKEN`.
        tls: For workers that use TLS. `None` reads `TELETENSOR_TLS_CA`, and if that is set,
            `TELETENSOR_TLS_CERT` and `TELETENSOR_TLS_KEY`.
        shared_memory: Whether to reach workers on this machine through shared memory and a Unix
            socket, and not through TCP.
        compile: Whether workers may compile runs of ops that come again and again. That can be
            faster, and can change the rounding from one run of the program to the next.
    """
    default_float = dtypes.as_dtype(default_float)
    credentials = Credentials.find(token, tls)
    options = Options(
        timeout,
        lease,
        device,
        default_float,
        placement,
        job,
        task,
        reconnect_timeout,
        credentials,
        shared_memory,
        compile,
    )
    return as_context(open_backend(target, options))


def open_backend(target: Target | None, options: Options) -> RemoteBackend:
    """Opens a context on the workers that `target` names."""
    cluster = read_target(target, options.timeout)
    check_names(cluster, options)
    return RemoteBackend(open_workers(cluster, options), options)


def as_context(backend: RemoteBackend) -> Context:
    """What the program is given for an open context."""
    return Context(backend, Sharing(backend))


def _connect_from_environment() -> Backend | None:
    """Opens the context for a program that has opened none, if the environment names workers."""
    check_not_forked()
    if not os.environ.get(CLUSTER_VARIABLE, "").strip():
        return None
    return connect().host_device._context


contexts.connect_by_default = _connect_from_environment
