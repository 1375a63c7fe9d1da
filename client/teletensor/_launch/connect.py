"""Connecting to workers that are already running."""

import os
from typing import Any

from teletensor._core.device import Device
from teletensor._core.scope import contexts
from teletensor._remote.cluster import catalogs
from teletensor._remote.cluster.context import Context
from teletensor._remote.cluster.members import check_names
from teletensor._remote.cluster.options import Options, Placement
from teletensor._remote.cluster.targets import CLUSTER_VARIABLE, Target, read_target
from teletensor._remote.transport.grpc_calls import open_all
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
    return open_context(target, options)


def open_context(target: Target | None, options: Options) -> Context:
    cluster = read_target(target, options.timeout)
    check_names(cluster, options)
    opened = open_all(cluster, options, catalogs.known_hashes())
    first = opened[0].reply
    return Context(opened, catalogs.find_or_add(first.catalog_hash, first.catalog), options)


def _connect_from_environment() -> Context | None:
    check_not_forked()
    return connect() if os.environ.get(CLUSTER_VARIABLE, "").strip() else None


contexts.connect_by_default = _connect_from_environment
