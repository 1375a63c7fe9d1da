"""A worker's life, from its start to its signal. TensorFlow loads only after the quick checks."""

import gc
import importlib.metadata
import logging
import os
import signal
import socket
import threading
import time
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, NoReturn

from teletensor._wire.addresses import Address
from teletensor._wire.errors import FailedPreconditionError, UnavailableError
from teletensor_server.policy.settings import Settings

if TYPE_CHECKING:
    from teletensor_server.engine.engine import Engine

_log = logging.getLogger(__name__)

_TICK_SECONDS = 0.25
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def serve(settings: Settings, parent: int | None) -> NoReturn:
    """Serves until a signal comes, or the process `parent` ends."""
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: os._exit(0))  # Nothing is open yet.
    if parent is not None:
        threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    _check_port(settings.listen)
    engine = _start_engine(settings)

    from teletensor_server.frontends.native.grpc_server import Server
    from teletensor_server.state.worker import Worker

    worker = Worker(settings, engine)
    server = Server(worker)
    _log_to_stderr()
    gc.freeze()  # Each full collection would otherwise walk all of TensorFlow's objects.
    gc.set_threshold(50_000)  # Queued ops are many small objects, and form no cycles.
    signals: SimpleQueue[int] = SimpleQueue()
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda received, _: signals.put(received))
    print(f"listening on {server.address}", flush=True)

    while True:
        before = time.monotonic()
        try:
            name = signal.Signals(signals.get(timeout=_TICK_SECONDS)).name
            break
        except Empty:
            worker.expire_leases(stalled=max(time.monotonic() - before - 2 * _TICK_SECONDS, 0))
    _log.info("stopping on %s", name)
    server.stop_advertising()
    worker.end_all(f"it was stopped by {name}")
    server.stop(grace=1)
    os._exit(0)  # A kernel may still be running, and the interpreter's exit would wait or crash.


def _exit_with(parent: int) -> None:
    # PR_SET_PDEATHSIG would fire when the parent's *thread* ends.
    while os.getppid() == parent:
        time.sleep(_TICK_SECONDS)
    os._exit(0)


def _check_port(address: Address) -> None:
    """Fails at once and with the reason; gRPC would give neither."""
    try:
        family, *_, target = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(target)
    except (OSError, UnicodeError) as error:
        reason = (getattr(error, "strerror", None) or str(error)).lower()
        raise UnavailableError(f"cannot listen on {address}: {reason}") from None


def _start_engine(settings: Settings) -> "Engine":
    # Op failures go to the client that caused them, not to the operator's terminal.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    try:
        from teletensor_server.engine.engine import Engine

        return Engine(settings)
    except Exception as error:
        names = importlib.metadata.packages_distributions().get("tensorflow", [])
        version = importlib.metadata.version(names[0]) if names else "of unknown version"
        raise FailedPreconditionError(
            f"cannot start on TensorFlow {version} (2.22 is supported): {error!r}"
        ) from error


def _log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger = logging.getLogger("teletensor_server")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
