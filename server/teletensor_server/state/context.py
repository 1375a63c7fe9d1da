"""All that a worker holds for one client."""

import logging
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.errors import (
    InvalidArgumentError,
    ResourceExhaustedError,
    WorkerLostError,
    encode_error,
)
from teletensor._wire.protocol import MAX_EXECUTORS
from teletensor_server.engine.engine import Engine
from teletensor_server.engine.resources import Resources
from teletensor_server.state.activity import Activity, Rate, Runner
from teletensor_server.state.cancelling import CancelToken
from teletensor_server.state.execution.executor import Executor, Listener
from teletensor_server.state.execution.window import BatchArrivals
from teletensor_server.state.handles import HandleTable
from teletensor_server.state.identity import Identity, Lease
from teletensor_server.state.journal import Journal
from teletensor_server.state.memory.buffer_pool import BufferPool
from teletensor_server.state.memory.metering import Meter
from teletensor_server.state.memory.places import Place
from teletensor_server.state.memory.quotas import Account, Pool
from teletensor_server.state.memory.slots import Slot
from teletensor_server.state.resource_table import ResourceTable
from teletensor_server.state.shared import Shared

_log = logging.getLogger(__name__)


class Context:
    """Holds one client's handles, executors and resources, and ends them together.

    It is the same for every front end. One that keeps more for the client, such as a link, adds
    what lets go of that to `on_end`.
    """

    def __init__(
        self,
        identity: Identity,
        lease: Lease,
        *,
        engine: Engine,
        journal: Journal,
        activity: Activity,
        account: Account,
        buffer_pool: BufferPool,
        shared: Shared,
        compiles: bool,
    ) -> None:
        self.identity = identity
        self.lease = lease
        self.engine = engine
        self._journal = journal
        self.activity = activity
        self.shared = shared  # With the other contexts of its user.
        self.compiles = compiles  # Its client lets the worker compile runs of ops.
        self.places = [
            Place(local, f"{identity.address_space}/device:{name}", identity.address, "CPU" in name)
            for local, name in zip(engine.devices, engine.device_names, strict=True)
        ]
        # Held while handles and executors are added or removed, and never while an op runs.
        self.lock = threading.RLock()
        self.handles = HandleTable(self.lock)
        self.executors: dict[int, Executor] = {}
        self.resources = Resources(engine, identity.number)
        self.resource_table = ResourceTable()
        self.arrivals = BatchArrivals(partial(_await_release, self.lock))
        self.meter = Meter(engine, account, buffer_pool, self.arrivals.await_batch)
        self.disk = Pool("this context's folder", "its memory limit", account.limit)
        self.ops = Rate(3)
        self.connected = False
        self.path = "gRPC"  # What carries its link, or last did.
        self.token: str | None = None  # Its client's latest access token, to show to peers.
        self.ended: pb.Error | None = None
        self.lifetime = CancelToken()  # Cancelled when it ends.
        self.on_end: list[Callable[[], None]] = []

    def executor(self, id: int, listener: Listener) -> Executor:
        """Returns the executor with this id. If it has to make one, that reports to `listener`."""
        if id <= 0:
            raise InvalidArgumentError(f"executor {id}: ids are positive")
        if id not in self.executors:
            if len(self.executors) >= 2 * MAX_EXECUTORS:  # Freed ones stay until they finish.
                raise ResourceExhaustedError(f"a context may have {MAX_EXECUTORS} executors")
            self.executors[id] = self._new_executor(id, listener)
        return self.executors[id]

    def _new_executor(self, id: int, listener: Listener) -> Executor:
        return Executor(id, self, listener)

    def load_step(self, memory: int) -> float:
        """The most bytes that a load should read into this memory at once."""
        return math.inf

    def loading(self, slots: list[Slot]) -> AbstractContextManager[None]:
        """Returns a block in which a load adds to `slots`. A state folder may spill them."""
        return nullcontext()

    def finish_upload(self, first: int, arrived: Sequence[Slot], *, relayed: bool) -> None:
        """Gives the handles from `first` on their uploaded values."""
        self.handles.finish_upload(first, arrived, relayed=relayed)

    def to_download(self, handle: int) -> Slot:
        """Returns the slot of a handle whose value the client has been told is ready."""
        return self.handles.find(handle)

    def free(self, ids: Sequence[int]) -> None:
        """Frees handles and executors, which share one range of ids."""
        for id in self.handles.free(ids):
            if id in self.executors:
                self.executors[id].retire(partial(self._forget_executor, id))
            else:
                self.handles.refuse_upload(id)

    def _forget_executor(self, id: int) -> None:
        with self.lock:
            self.executors.pop(id, None)

    @contextmanager
    def watching(self, runner: Runner) -> Iterator[tuple[memoryview, memoryview]]:
        """Counts the ops that the calling thread runs, and gives it a row of the journal."""
        with (
            self.activity.watching(runner, self.ops),
            self._journal.row(self.identity.fingerprint, str(self.identity)) as row,
        ):
            yield row

    @contextmanager
    def running(self, executor: Executor) -> Iterator[tuple[memoryview, memoryview]]:
        """Does `watching` for an executor's thread, and ends the context if that thread fails."""
        with self.watching(executor) as row:
            try:
                yield row
            except Exception as error:  # A fault of ours. Its ops would never finish.
                _log.exception("an executor failed")
                why = f"an executor failed on the worker: {error!r}"
                self.end(encode_error(WorkerLostError(why, self.identity.address)))

    def note_error(self, error: pb.Error) -> None:
        """Records an op's failure for the metrics and the status page."""
        self.activity.op_failed(self.identity.number, self.identity.user, error)

    def end(self, reason: pb.Error) -> None:
        """Cancels its work and frees all that it holds. Only the first call has any effect."""
        with self.lock:
            if self.ended is not None:
                return
            self.ended = reason
            for action in self.on_end:
                action()
            self.on_end.clear()
            self.lifetime.cancel()
            for executor in list(self.executors.values()):
                executor.cancel(reason.message)
                # A running op may still make a resource, so each executor sweeps as it stops.
                executor.retire(self.resources.destroy)
            self.handles.close()
            self.executors.clear()
            self.meter.account.close()
        self.resources.destroy()


def _await_release(lock: threading.RLock) -> None:
    """Waits until whoever holds `lock` now has let go of it."""
    with lock:
        pass
