"""Workers that a Ray cluster places and restarts. Ray carries no tensors."""

import contextlib
import math
import os
import secrets
import sys
import threading
from typing import Any

from teletensor._core.arguments import check_count
from teletensor._core.device import Device
from teletensor._launch.connect import as_context, open_backend
from teletensor._launch.local import require_server
from teletensor._launch.process import WorkerProcess
from teletensor._remote.cluster.context import Context
from teletensor._remote.cluster.options import Options, numpy_settings
from teletensor._remote.tensors.device_context import Placement
from teletensor._wire.addresses import Address, parse_address
from teletensor._wire.credentials import Credentials
from teletensor._wire.errors import (
    Error,
    InvalidArgumentError,
    MissingExtraError,
    UnavailableError,
)


def ray(
    workers: int = 1,
    *,
    timeout: float = 120,
    reconnect_timeout: float = 120,
    device: Device | str | None = None,
    default_float: Any = None,
    placement: Placement = "silent",
    numpy: str | None = None,
    **resources: Any,
) -> Context:
    """Has a running Ray cluster start workers, and opens a context on them.

    They stop when the context closes or this program ends. It needs the `[ray]` extra here, and
    `[server]` on Ray's nodes.

    Args:
        workers: How many. Ray spreads them over its nodes.
        timeout: Seconds for Ray to place and start them.
        reconnect_timeout, device, default_float, placement, numpy: As for `connect`.
        resources: What each needs, as Ray's actor options: `num_cpus`, `num_gpus`, `memory`,
            `resources={...}` and so on.
    """
    check_count("workers", workers, least=1)
    token = secrets.token_hex(32)
    numpy, default_float = numpy_settings(numpy, default_float)
    options = Options(
        timeout,
        None,
        device,
        default_float,
        placement,
        "localhost",
        0,
        reconnect_timeout,
        Credentials(token),
        numpy=numpy,
    )
    library = _join_cluster()
    settings = {"max_restarts": -1, "max_task_retries": -1, "scheduling_strategy": "SPREAD"}
    try:
        keeper = library.remote(_Keeper).options(**settings | resources)
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"tt.cluster.ray: {error}") from None
    flags = []
    if resources.get("num_cpus"):
        flags += ["--threads", str(math.ceil(resources["num_cpus"]))]
    if resources.get("memory"):
        flags += ["--max-memory", str(int(resources["memory"]))]

    with contextlib.ExitStack() as cleanup:
        actors = []
        try:
            for _ in range(workers):
                actors.append(_Actor(library, keeper.remote(token, flags)))
                cleanup.callback(actors[-1].stop)
            addresses = library.get([each.ask() for each in actors], timeout=timeout)
        except library.exceptions.GetTimeoutError:
            raise UnavailableError(
                f"Ray did not start {workers} workers with {resources or 'no resources'} each "
                f"within {timeout:g} s. Its cluster has {library.cluster_resources()}"
            ) from None
        except (library.exceptions.RayError, ValueError) as error:
            raise UnavailableError(f"Ray could not start a worker: {error}") from None
        if failure := next((each for each in addresses if isinstance(each, Error)), None):
            raise failure
        backend = open_backend(addresses, options)
        for worker, actor in zip(backend.members.workers, actors, strict=True):
            worker.locate, worker.post_mortem = actor.locate, actor.post_mortem
        backend.on_close.append(cleanup.pop_all().close)
    return as_context(backend)


def _join_cluster() -> Any:
    """Imports Ray, connects to its cluster if the program has not, and returns the module."""
    try:
        import ray
    except ImportError:
        raise MissingExtraError(
            'tt.cluster.ray() needs the [ray] extra: pip install "teletensor[ray]"'
        ) from None
    if not ray.is_initialized():
        try:
            ray.init(address=os.environ.get("RAY_ADDRESS") or "auto")
        except ConnectionError:
            raise UnavailableError(
                "no Ray cluster was found: call ray.init() first, or set RAY_ADDRESS"
            ) from None
    return ray


class _Keeper:
    """The Ray actor that runs a worker. The two end together, so that Ray restarts both."""

    def __init__(self, token: str, flags: list[str]) -> None:
        from ray.util import get_node_ip_address

        self._outcome: str | Error
        try:
            require_server("a Ray node")
            listen = str(Address(get_node_ip_address(), 0))
            self._process = WorkerProcess(token, "--listen", listen, *flags)
            self._outcome = self._process.address()
        except Error as error:
            self._outcome = error
        else:
            threading.Thread(target=self._follow, daemon=True).start()

    def _follow(self) -> None:
        self._process.wait()
        print(f"teletensor: {self._process.post_mortem()}", file=sys.stderr, flush=True)
        os._exit(1)

    def address(self) -> str | Error:
        return self._outcome


class _Actor:
    """The client's side of a `_Keeper`."""

    def __init__(self, library: Any, handle: Any) -> None:
        self._ray = library
        self._handle = handle
        self._asked: Any = None
        self._death: str | None = None

    def ask(self) -> Any:
        """Asks for the worker's address, and returns Ray's future of it."""
        return self._handle.address.remote()

    def locate(self) -> Address | None:
        """Where the worker is now, once Ray has said. It does not wait."""
        if not self._ray.is_initialized():
            self._death = "Ray was shut down"
            return None
        self._asked = self._asked or self.ask()
        if not self._ray.wait([self._asked], timeout=0)[0]:
            return None
        asked, self._asked = self._asked, None
        try:
            outcome = self._ray.get(asked)
        except self._ray.exceptions.ActorDiedError:
            outcome = UnavailableError("Ray has ended its actor for good")
        except self._ray.exceptions.RayError:
            return None
        if isinstance(outcome, Error):
            self._death = str(outcome)
            return None
        return parse_address(outcome)

    def post_mortem(self) -> str | None:
        return self._death

    def stop(self) -> None:
        if self._ray.is_initialized():
            self._ray.kill(self._handle)
