"""Connecting to workers that are running, or that ssh is to start."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

from teletensor._core.device import Backend, Device
from teletensor._core.scope import contexts
from teletensor._launch import children
from teletensor._launch.reuse import context_for
from teletensor._launch.tunnels import Launch, open_tunnels
from teletensor._remote.cluster.backend import RemoteBackend
from teletensor._remote.cluster.context import Context
from teletensor._remote.cluster.members import check_names, open_workers
from teletensor._remote.cluster.options import Options, numpy_settings
from teletensor._remote.cluster.targets import CLUSTER_VARIABLE, Target, read_target
from teletensor._remote.tensors.device_context import Placement
from teletensor._sharing.handing_over import hand_over
from teletensor._sharing.names import Sharing
from teletensor._wire.addresses import Address
from teletensor._wire.credentials import TLS, Credentials
from teletensor._wire.errors import WorkerUnreachableError
from teletensor._wire.grpc_forks import check_not_forked


def connect(
    target: Target | None = None,
    *,
    timeout: float = 10,
    lease: float | None = None,
    device: Device | str | None = None,
    default_float: Any = None,
    placement: Placement = "silent",
    job: str = "localhost",
    task: int = 0,
    reconnect_timeout: float = 30,
    token: str | None = None,
    tls: TLS | None = None,
    shared_memory: bool = True,
    compile: bool = False,
    reuse: bool | None = None,
    numpy: str | None = None,
) -> Context:
    """Opens a context on workers, and makes it the default.

    Args:
        target: `"host:port"`, a list of those (the tasks of job `worker`), or
            `{job: [addresses]}`. `"dns:name:port"` stands for every address behind the name.
            `"ssh://user@host"` starts a worker there, as `tt.cluster.ssh` does.
            `None` reads `TELETENSOR_CLUSTER`, which is comma-separated, or else `TF_CONFIG`.
        timeout: Seconds to keep trying before `WorkerUnreachableError`.
        lease: Seconds for which workers keep the tensors once this client falls silent.
            `None` takes each worker's `--max-lease`.
        device: The default device. `None` is the first worker's first GPU, or else its CPU.
        default_float: The dtype that Python floats get. `None` is `float32`, or `float64` if
            `numpy` is `"remote"` or `"strict"`.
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
        reuse: Whether to return the open context that has the same target and arguments, if there
            is one, as a notebook's cell needs. `None` does so for `ssh://` only.
        numpy: What a NumPy function does with a tensor. With `"fetch"`, most download it. With
            `"remote"` they run on the worker, and dtypes are NumPy's throughout. `"strict"` also
            raises in place of any download by NumPy. `None` reads `TELETENSOR_NUMPY`, or else is
            `"fetch"`.
    """
    numpy, default_float = numpy_settings(numpy, default_float)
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
        numpy,
    )
    cluster = read_target(target, timeout)
    if reuse is None:
        reuse = any(address.ssh for address in cluster.values())
    return open_context(cluster, options, Launch(), reuse=reuse)


def open_context(
    cluster: Mapping[str, Address], options: Options, launch: Launch, *, reuse: bool
) -> Context:
    """Opens a context on the cluster, whose `ssh://` hosts get a worker as `launch` says."""
    check_not_forked()
    check_names(cluster, options)
    return context_for(
        (cluster, options, launch), lambda: as_context(_open(cluster, options, launch)), reuse=reuse
    )


def _open(cluster: Mapping[str, Address], options: Options, launch: Launch) -> RemoteBackend:
    hosts = {name: address.ssh for name, address in cluster.items() if address.ssh}
    with contextlib.ExitStack() as cleanup:
        tunnels = open_tunnels(hosts, launch, options.timeout, cleanup)
        addresses = {**cluster, **{name: each.address for name, each in tunnels.items()}}
        own = {name: Credentials(each.token) for name, each in tunnels.items()}
        try:
            backend = RemoteBackend(open_workers(addresses, options, own), options)
        except WorkerUnreachableError as error:
            reasons = (x.diagnose() for x in tunnels.values() if str(x.address) == error.address)
            if reason := next(reasons, None):
                message = f"cannot reach the worker at {error.address}: {reason}"
                raise WorkerUnreachableError(message, error.address) from None
            raise
        for worker in backend.members.workers:
            if tunnel := tunnels.get(worker.link.name):
                worker.post_mortem, worker.transport.diagnose = tunnel.post_mortem, tunnel.diagnose
        backend.on_close.append(cleanup.pop_all().close)
    return backend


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
contexts.hand_over = hand_over
contexts.offer_to_children = children.offer
contexts.connect_as_child = children.connect_to_parents
