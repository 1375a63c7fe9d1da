"""All that a worker holds for one client."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import compress, repeat
from operator import not_
from typing import Any
from weakref import WeakValueDictionary

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.errors import (
    InvalidArgumentError,
    NotFoundError,
    ResourceExhaustedError,
    WorkerLostError,
    encode_error,
)
from teletensor._wire.protocol import MAX_EXECUTORS
from teletensor_server.engine.engine import Engine
from teletensor_server.engine.kernels import Kernel
from teletensor_server.engine.resources import Resources
from teletensor_server.state.activity import Activity, Rate, Runner
from teletensor_server.state.execution.executor import Executor, Listener
from teletensor_server.state.execution.ops import Detail
from teletensor_server.state.execution.window import Arrivals
from teletensor_server.state.journal import Journal
from teletensor_server.state.memory.buffer_pool import Spares
from teletensor_server.state.memory.metering import Meter, size_of
from teletensor_server.state.memory.places import Place
from teletensor_server.state.memory.quotas import Account, Contents, Pool
from teletensor_server.state.memory.slots import CancelToken, Slot, VariableOrder
from teletensor_server.state.shared import Shared

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Identity:
    number: int
    fingerprint: str  # Of its key.
    address_space: str  # The worker's, as this client names it.
    address: str
    client: str
    user: str
    peer_ca: bytes

    @property
    def fields(self) -> dict[str, object]:
        return {"context": self.number, "user": self.user}

    def __str__(self) -> str:
        return f"context {self.number} of {self.user}"


class Context:
    shared: Shared  # The worker sets this.
    listener: Listener  # The front end sets this before it queues any work.

    def __init__(
        self,
        engine: Engine,
        journal: Journal,
        activity: Activity,
        identity: Identity,
        account: Account,
        spares: Spares,
        lease: float,
    ) -> None:
        self.engine = engine
        self.identity = identity
        self.lease = lease
        self.gives_way = self.compiles = False
        self.connected = False
        self.token: str | None = None  # Its client's latest, to show to peers.
        self.losses: list[tuple[int, pb.Error]] = []
        self.uploads: dict[tuple[int, bool], Any] = {}  # Unfinished, by handle and `relayed`.
        self.activity = activity
        self.ops = Rate(3)
        self._journal = journal
        self.last_heard = time.monotonic()
        self.resources = Resources(engine, identity.number)
        self.places = [
            Place(local, f"{identity.address_space}/device:{name}", identity.address, "CPU" in name)
            for local, name in zip(engine.devices, engine.device_names, strict=True)
        ]
        # Held while the tables below change, and never while an op runs.
        self.lock = threading.RLock()
        self.arrivals = Arrivals(partial(_pass_through, self.lock))
        self.meter = Meter(engine, account, spares, self.arrivals.settle)
        self.disk = Pool("this context's folder", "its memory limit", account.limit)
        self.slots: dict[int, Slot] = {}  # Constants have negative keys.
        self.constants: list[int] = []
        self.executors: dict[int, Executor] = {}
        # An op may wait for an import whose handle has been freed.
        self.imports: WeakValueDictionary[int, Slot] = WeakValueDictionary()
        self.ended: pb.Error | None = None
        self.lifetime = CancelToken()
        self.on_end: list[Callable[[], None]] = []
        self._variables: dict[tuple[str, bytes], VariableOrder] = {}
        self._contents: dict[tuple[str, str, Hashable], Contents] = {}
        self._secrets: dict[int, bytes] = {}
        self._exports: dict[bytes, Slot] = {}
        self._awaited: dict[Slot, bytes] = {}  # Pulls that came early, and their secrets.
        # The free of an abandoned upload can overtake it, as they use two connections.
        self._freed_early: deque[int] = deque(maxlen=1024)

    def slot(self, handle: int) -> Slot:
        """The slot of `handle`, or a failed one that says that there is none."""
        slot = self.slots.get(handle)
        if slot is None:
            slot = Slot()
            lost = next((error for below, error in self.losses if 0 < handle < below), None)
            slot.fail(lost or encode_error(NotFoundError(f"unknown handle {handle}")))
        return slot

    def executor(self, id: int) -> Executor:
        if id <= 0:
            raise InvalidArgumentError(f"executor {id}: ids are positive")
        if id not in self.executors:
            if len(self.executors) >= 2 * MAX_EXECUTORS:  # Freed ones stay until they finish.
                raise ResourceExhaustedError(f"a context may have {MAX_EXECUTORS} executors")
            self.executors[id] = Executor(id, self)
        return self.executors[id]

    @contextmanager
    def watching(self, runner: Runner) -> Iterator[tuple[memoryview, memoryview]]:
        """Counts the ops of a thread, and gives it a row of the journal."""
        with (
            self.activity.watching(runner, self.ops),
            self._journal.row(self.identity.fingerprint, str(self.identity)) as row,
        ):
            yield row

    @contextmanager
    def running(self, executor: Executor) -> Iterator[tuple[memoryview, memoryview]]:
        with self.watching(executor) as row:
            try:
                yield row
            except Exception as error:  # A fault of ours. Its ops would never finish.
                _log.exception("an executor failed")
                why = f"an executor failed on the worker: {error!r}"
                self.end(encode_error(WorkerLostError(why, self.identity.address)))

    def note_error(self, error: pb.Error) -> None:
        self.activity.op_failed(self.identity.number, self.identity.user, error)

    def detail(
        self, executor: Executor, kernel: Kernel, place: Place, inputs: list[Slot], id: int
    ) -> Detail:
        """Makes the outputs of an op that is not plain, and orders it among its variables' ops."""
        detail = Detail(self.outputs_for(kernel, place.local, inputs, id), (), Slot())
        self.slots.update(enumerate(detail.outputs, id))
        if kernel.effect:
            executor.last_effect = detail.finished
        for variable in {slot.variable for slot in inputs if slot.variable is not None}:
            detail.after = (*detail.after, *variable.append(executor.id, detail.finished))
        return detail

    def outputs_for(
        self, kernel: Kernel, device: str, inputs: Sequence[Slot], id: Hashable
    ) -> list[Slot]:
        """Slots that know what any resource in them holds. `id` is this op's alone."""
        outputs = [Slot() for _ in range(kernel.outputs)]
        if kernel.variable_name is not None:
            order = VariableOrder(anonymous=not kernel.variable_name)
            if kernel.variable_name:
                order = self._variables.setdefault((device, kernel.variable_name), order)
            outputs[0].variable = order
        if kernel.variable_name is not None or kernel.resource_name is not None:
            contents = Contents(kernel.variable_bytes)
            if kernel.resource_name is not None:  # It outlives its handles.
                key = (device, kernel.op, kernel.resource_name or id)
                contents = self._contents.setdefault(key, contents)
            outputs[0].contents = contents
        elif kernel.op in ("Identity", "IdentityN"):
            for output, slot in zip(outputs, inputs, strict=False):
                output.variable, output.contents = slot.variable, slot.contents
        return outputs

    def wants_upload(self, handle: int, *, relayed: bool) -> bool:
        with self.lock:
            slot = (self.imports if relayed else self.slots).get(handle)
            if slot is not None:
                return not slot.done
            return not (relayed or self.ended is not None or handle in self._freed_early)

    def upload_target(self, handle: int, *, relayed: bool) -> Slot:
        """The slot for an uploaded value. If nobody wants the value now, one that nobody holds."""
        with self.lock:
            if relayed:
                return self.imports.get(handle) or Slot()
            if self.ended is not None or handle in self._freed_early:
                return Slot()
            return self.slots.setdefault(handle, Slot())

    def free_all(self, ids: Sequence[int]) -> None:
        """Frees handles and executors."""
        for id in ids if self.uploads else ():
            self.uploads.pop((id, False), None)
        for id in self._secrets.keys() & ids if self._secrets else ():
            self._exports.pop(self._secrets.pop(id), None)
        freed = list(map(self.slots.pop, ids, repeat(None)))
        for slot in filter(None, freed):
            slot.holds -= 1
        for id in () if all(freed) else compress(ids, map(not_, freed)):
            if id in self.executors:
                self.executors[id].retire(partial(self._forget_executor, id))
            else:
                self._freed_early.append(id)

    def _forget_executor(self, id: int) -> None:
        with self.lock:
            self.executors.pop(id, None)

    def export(self, handle: int, slot: Slot, secret: bytes) -> None:
        slot.holds += 1
        self.slots[handle] = self._exports[secret] = slot
        self._secrets[handle] = secret
        for arrival in [each for each, wanted in self._awaited.items() if wanted == secret]:
            arrival.succeed(None)

    def find_export(self, secret: bytes, token: CancelToken) -> Slot | None:
        """The exported slot, once it is done. None if `token` is cancelled first."""
        with self.lock:
            slot = self._exports.get(secret)
            if slot is None:  # A pull can come before the batch that exports its value.
                self._awaited[arrival := Slot()] = secret
        if slot is None:
            arrival.wait(token)
            with self.lock:
                slot = self._exports.get(secret)
                self._awaited.pop(arrival, None)
        if slot is not None:
            slot.wait(token)
        return slot if slot is not None and slot.done else None

    def held(self) -> list[Slot]:
        """The slots that the client has handles to."""
        with self.lock:
            return [slot for handle, slot in self.slots.items() if handle > 0]

    def status(self) -> pb.ContextStatus:
        tensors, size = usage(self.engine, self.held())
        return pb.ContextStatus(
            context=self.identity.number,
            user=self.identity.user,
            client=self.identity.client,
            live_tensors=tensors,
            live_bytes=size,
            connected=self.connected,
            silent_seconds=self.silence,
        )

    @property
    def handles(self) -> int:
        return max(len(self.slots) - len(self.constants), 0)

    @property
    def silence(self) -> float:
        return max(time.monotonic() - self.last_heard, 0)

    def end(self, reason: pb.Error) -> None:
        with self.lock:
            if self.ended is not None:
                return
            self.ended = reason
            for action in self.on_end:
                action()
            self.on_end.clear()
            self.lifetime.cancel()
            executors = list(self.executors.values())
            for executor in executors:
                executor.cancel(reason.message)
                # A running op may still make a resource, so each executor sweeps as it stops.
                executor.retire(self.resources.destroy)
            tables: Any = (self.slots, self.executors, self.uploads, self._exports, self._awaited)
            for table in tables:
                table.clear()
            self.meter.account.close()
        self.resources.destroy()


def usage(engine: Engine, slots: Iterable[Slot]) -> tuple[int, int]:
    """The number and the bytes of the tensors in `slots`, with what their resources hold."""
    done = {
        id(slot.tensor if slot.array is None else slot.array): slot for slot in slots if slot.ok
    }.values()
    held = {slot.contents for slot in done if slot.contents is not None}
    inside = sum(each.charge.size if each.charge else each.declared for each in held)
    return len(done), sum(size_of(engine, slot) for slot in done) + inside


def _pass_through(lock: threading.RLock) -> None:
    with lock:
        pass
