"""The process that runs TensorFlow and serves clients."""

import contextlib
import ctypes
import gc
import importlib.metadata
import logging
import mimetypes
import os
import select
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from teletensor._wire.addresses import Address
from teletensor._wire.errors import Error, FailedPreconditionError
from teletensor._wire.summary import format_bytes
from teletensor_server.daemon import landlock, nvidia
from teletensor_server.daemon.allocator import Allocator
from teletensor_server.daemon.channel import Channel
from teletensor_server.policy.access import Access
from teletensor_server.policy.settings import Settings
from teletensor_server.state.journal import Life

if TYPE_CHECKING:
    from teletensor_server.engine.engine import Engine
    from teletensor_server.frontends.native.link import Link
    from teletensor_server.state.context import Context
    from teletensor_server.state.worker import Worker

_log = logging.getLogger(__name__)

_TICK_SECONDS = 0.25
# With all work done, a client may still be about to fetch its result.
_QUIET_SECONDS = 0.5
_TRIM_DELAYS = (1.0, 8.0)  # Seconds. On a busy machine the first may be too soon.
_SET_PARENT_DEATH_SIGNAL = 1
# XLA makes one kernel of a loop whose turn touches fewer bytes than this, and otherwise dispatches
# each op of each turn. Its own limit of 1 KiB leaves out most loops over rows.
_SMALL_LOOPS = "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=65536"
# Without both, a compiled `max` or `min` drops a NaN.
_KEEP_NAN = "--xla_cpu_enable_fast_min_max=false --xla_cpu_experimental_ynn_fusion_type=-reduce"
_CLOUD_VARIABLES = (
    *("AWS_CA_BUNDLE", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"),
    *("AWS_WEB_IDENTITY_TOKEN_FILE", "FSSPEC_CONFIG_DIR", "GOOGLE_APPLICATION_CREDENTIALS"),
)


@dataclass(frozen=True)
class EngineSetup:
    """What the supervisor has read and opened, so that the engine needs no access to it."""

    settings: Settings
    access: Access
    address: Address
    data: Address | None
    http: Address | None
    stock: Address | None
    scratch: Path


def run_engine(setup: EngineSetup, life: Life, channel: Channel) -> NoReturn:
    """Serves clients until told to stop, and then ends the process.

    Call it in a process that has just been forked, and so has one thread.
    """
    code = 1
    try:
        # The terminal sends these to the supervisor too, which says what to do.
        for number in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
            signal.signal(number, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))  # Nothing is open yet.
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        with contextlib.suppress(AttributeError):  # Elsewhere, the channel's end tells.
            ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, ctypes.c_ulong(signal.SIGKILL))
        driver_problem = nvidia.start_driver()
        is_confined = _confine(setup, first=not life.restarts, has_gpu=driver_problem is not None)
        loop = _EngineLoop(setup, life, channel)
        _report_devices(loop.worker, driver_problem, is_confined)
        loop.run()
        code = 0
    except Error as error:
        channel.send(failed=str(error))
    except BaseException:
        _log.exception("the engine failed")
    finally:
        os._exit(code)  # A kernel may be running, and the interpreter's exit would wait or crash.


def _confine(setup: EngineSetup, *, first: bool, has_gpu: bool) -> bool:
    """Moves temporary files to the scratch folder, and limits file access with Landlock.

    It returns whether it did the latter. Only the `first` engine warns of a system that has none.
    """
    settings, root = setup.settings, setup.settings.data_root
    tempfile.tempdir = os.environ["TMPDIR"] = str(setup.scratch)
    for left in setup.scratch.iterdir():  # By an engine that died.
        shutil.rmtree(left, ignore_errors=True)
    os.environ["KERAS_HOME"] = str(setup.scratch)  # Importing TensorFlow reads a file there.
    # An op that the operator added may be meant to use files, and no folder is named for it.
    if settings.no_landlock or (settings.allow_op and root is None):
        return False
    rights = dict.fromkeys(settings.op_library, landlock.READ)
    rights[setup.scratch] = landlock.WRITE | landlock.LINKS
    if settings.state_dir is not None:
        rights[settings.state_dir] = landlock.WRITE
    for folder in settings.open_folders:
        rights[folder] = landlock.READ if settings.read_only else landlock.WRITE
    rights |= {mount.archive: landlock.READ for mount in settings.mount if mount.archive}
    if any(mount.folder is None for mount in settings.mount):
        mimetypes.init()  # An upload guesses its type, from files that will be out of reach.
        rights |= dict.fromkeys(_cloud_settings(), landlock.READ)
    if setup.address.is_unix:
        folder = Path(setup.address.host).parent
        rights[folder] = rights.get(folder, 0) | landlock.SOCKETS
    if has_gpu:
        rights[nvidia.cache_folder()] = landlock.WRITE
    is_confined = landlock.confine(rights)
    if not is_confined and root is not None and first:
        _log.warning("this system has no Landlock, so only the op policy guards the data root")
    return is_confined


def _report_devices(worker: "Worker", driver_problem: str | None, is_confined: bool) -> None:
    """Logs the worker's devices, and why they do not include a GPU that the machine has."""
    details = {
        gpu.device: f" ({gpu.model}, {format_bytes(gpu.limit) if gpu.limit else 'no limit'})"
        for gpu in worker.gpu_statuses()
    }
    _log.info("devices: %s", ", ".join(x + details.get(x, "") for x in worker.engine.device_names))
    if driver_problem is not None and not details:
        worker.gpu_problem = nvidia.why_unused(
            driver_problem, is_cuda_build=worker.engine.is_cuda_build, is_confined=is_confined
        )
        _log.warning("%s", worker.gpu_problem)


def _cloud_settings() -> list[Path]:
    """Returns the paths where fsspec and its plugins look for credentials."""
    names = ["~/.aws", "~/.azure", "~/.config/fsspec", "~/.config/gcloud", "/var/run/secrets"]
    names += (os.environ.get(variable, "") for variable in _CLOUD_VARIABLES)
    return [Path(os.path.expanduser(name)) for name in names if name]


def _start_engine(settings: Settings) -> "Engine":
    """Sets TensorFlow's variables, imports it, and returns the engine."""
    # Op failures go to the client that caused them, not to the operator's terminal.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # On processors where TensorFlow uses oneDNN, its own pool would never give memory back.
    os.environ.setdefault("TF_ONEDNN_USE_SYSTEM_ALLOCATOR", "1")
    given = os.environ.get("XLA_FLAGS", "")
    if not given or given.lstrip().startswith("-"):  # It may also name a file of flags.
        os.environ["XLA_FLAGS"] = f"{_SMALL_LOOPS} {_KEEP_NAN} {given}"
    # TensorFlow imports Keras if it can, and Keras half of what is installed. No op needs it.
    sys.modules.update(dict.fromkeys(("keras", "tf_keras", "jax")))  # type: ignore[arg-type]
    try:
        from teletensor_server.engine.engine import Engine

        return Engine(settings)
    except Error:
        raise
    except Exception as error:
        names = importlib.metadata.packages_distributions().get("tensorflow", [])
        version = importlib.metadata.version(names[0]) if names else "of unknown version"
        hint = "; try --no-landlock" if "ermission denied" in str(error) else ""
        raise FailedPreconditionError(
            f"cannot start on TensorFlow {version} (2.22 is supported): {error!r}{hint}"
        ) from error


def _make_worker(
    setup: EngineSetup, engine: "Engine", life: Life
) -> tuple["Worker", Callable[["Context"], "Link"]]:
    """Returns the worker, and what gives each of its contexts a link."""
    from teletensor_server.frontends.native.link import new_link
    from teletensor_server.peers.connections import Peers
    from teletensor_server.state.worker import Worker

    settings = setup.settings
    peers = Peers(settings.peers, setup.access.tls)
    if settings.state_dir is None:
        return Worker(settings, engine, life), partial(new_link, peers)
    from teletensor_server.durable.worker import DurableWorker

    worker = DurableWorker(settings, engine, life, settings.state_dir.resolve(), peers)
    return worker, worker.link_for


class _EngineLoop:
    """The engine's main thread. It starts the servers, and then does the periodic work."""

    def __init__(self, setup: EngineSetup, life: Life, channel: Channel) -> None:
        self._allocator = Allocator()  # Before TensorFlow starts its threads.
        gc.disable()  # Importing TensorFlow makes many objects and little garbage.
        engine = _start_engine(setup.settings)

        from teletensor_server.frontends.native.grpc_server import Server

        self._setup = setup
        self._channel = channel
        self.worker, link_for = _make_worker(setup, engine, life)
        self._stop_cause: str | None = None
        self._cleanups_seen = 0  # Ended contexts and models, when they were last counted.
        self._trims_at: list[float] = []
        self._server = Server(self.worker, setup.access, setup.address, setup.data, link_for)
        self._stock = None
        if setup.stock is not None:
            from teletensor_server.frontends.stock.grpc_server import StockServer

            self._stock = StockServer(self.worker, setup.stock)
        if setup.http is not None:
            from teletensor_server.frontends.http.server import HttpServer

            title = str(setup.settings.advertise or setup.address)
            HttpServer(self.worker, setup.access, setup.http, title)
        self.worker.restore()  # Only now, so that its clients hear that it is coming back.

    def run(self) -> None:
        """Serves until a stop is asked for, lets queued work finish, and stops the servers."""
        gc.freeze()  # Each full collection would otherwise walk all of TensorFlow's objects.
        gc.enable()
        gc.set_threshold(50_000)  # Queued ops are many small objects, and form no cycles.
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_stop_cause", "SIGTERM"))
        self._channel.send(ready=True)
        while self._stop_cause is None:
            self._tick(_TICK_SECONDS)
        _log.info("stopping on %s", self._stop_cause)
        self.worker.stopping = True
        self._server.stop_advertising()
        self._finish_work()
        self.worker.stop(f"it was stopped by {self._stop_cause}, and is shutting down")
        self._server.stop(grace=1)
        if self._stock is not None:
            self._stock.stop()

    def _tick(self, seconds: float) -> None:
        """Waits up to `seconds` for the supervisor, and does the periodic work."""
        before = time.monotonic()
        select.select([self._channel.socket], [], [], seconds)
        if self._stock is not None:
            self._stock.service.tick()
        self.worker.expire_leases(stalled=max(time.monotonic() - before - 2 * _TICK_SECONDS, 0))
        for message in self._channel.receive():
            if "tokens" in message:
                self._setup.access.tokens = message["tokens"]
                self._server.service.drop_revoked()
            self._stop_cause = self._stop_cause or message.get("stop")
        if self._setup.settings.stop_when_unused and self.worker.is_unused:
            self._stop_cause = self._stop_cause or "the end of its last lease"
        if self._channel.closed:
            os._exit(0)
        self.worker.sample()
        self.worker.engine.release_arrays()
        self._give_memory_back()

    def _give_memory_back(self) -> None:
        """Returns freed memory to the system after a context, a model or XLA's cache ends.

        It does so a little later, when threads have let go of what they held.
        """
        cleanups = self.worker.activity.events["ended"] + self.worker.engine.cleanups_due
        now = time.monotonic()
        if cleanups != self._cleanups_seen:
            self._cleanups_seen = cleanups
            soon, later = (now + delay for delay in _TRIM_DELAYS)
            self._trims_at = [min([soon, *self._trims_at]), later]
        if self._trims_at and now >= self._trims_at[0]:
            del self._trims_at[0]
            gc.collect()
            self._allocator.trim()

    def _finish_work(self) -> None:
        """Waits until the worker has been idle for a moment, or the grace period is over."""
        busy_at = time.monotonic()
        deadline = busy_at + self._setup.settings.grace
        while time.monotonic() < min(deadline, busy_at + _QUIET_SECONDS):
            if not self.worker.contexts():
                return
            self._tick(0.02)
            stock_idle = self._stock is None or self._stock.service.idle
            if not (self.worker.idle and self._server.service.idle and stock_idle):
                busy_at = time.monotonic()
