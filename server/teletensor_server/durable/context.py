"""A context that a state folder keeps."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.errors import WorkerLostError, encode_error
from teletensor_server.durable import state_pb2 as sp
from teletensor_server.durable.executor import DurableExecutor
from teletensor_server.durable.hidden_state import VARIABLE
from teletensor_server.durable.history import History
from teletensor_server.durable.ledger import Ledger
from teletensor_server.durable.replaying import ReplayingExecutor
from teletensor_server.durable.services import Services
from teletensor_server.durable.slot_graphs import Decoder, Encoder
from teletensor_server.durable.stored import Loader
from teletensor_server.engine.kernels import Kernel
from teletensor_server.state.context import Context
from teletensor_server.state.execution.executor import Executor, Listener
from teletensor_server.state.execution.ops import Marker, inputs_of
from teletensor_server.state.identity import Identity, Lease
from teletensor_server.state.memory.slots import Slot
from teletensor_server.state.resource_table import ResourceTable

_LOAD_STEPS = 4  # To a memory limit.


class _Resources(ResourceTable):
    """Starts a record of each variable, under an id that a replay will give it too."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self._ledger = ledger

    def outputs_for(
        self, kernel: Kernel, device: str, inputs: Sequence[Slot], id: Hashable
    ) -> list[Slot]:
        outputs = super().outputs_for(kernel, device, inputs, id)
        contents = outputs[0].contents if kernel.op == VARIABLE and outputs else None
        if contents is not None and contents.kept is None:
            name, signature = f"{self._ledger.fingerprint}.{id}", kernel.traits.signature
            self._ledger.services.variables.add(contents, name, signature, device)
        return outputs


class DurableContext(Context):
    """Logs its uploads, and has executors that know of the state folder.

    `opened` has what its client asked for, without the key.
    """

    def __init__(
        self,
        identity: Identity,
        lease: Lease,
        opened: pb.OpenRequest,
        history: History,
        services: Services,
        **parts: Any,
    ) -> None:
        super().__init__(identity, lease, **parts)
        self._opened = opened
        meter = self.meter
        loader = Loader(
            self.engine, services.disk, meter.buffer_pool, meter.account, identity.address
        )
        self.ledger = Ledger(self, history, loader, services)
        self.resource_table = _Resources(self.ledger)
        self._restored_executors: list[ReplayingExecutor] = []
        self._loads: dict[object, list[Slot]] = {}  # What each unfinished one has read.

    def _new_executor(self, id: int, listener: Listener) -> Executor:
        if not self.ledger.is_loading:
            return DurableExecutor(id, self, listener, self.ledger)
        self._restored_executors.append(ReplayingExecutor(id, self, listener, self.ledger))
        return self._restored_executors[-1]

    def durable_executors(self) -> list[DurableExecutor]:
        return [each for each in list(self.executors.values()) if isinstance(each, DurableExecutor)]

    @property
    def restored_executors(self) -> Sequence[ReplayingExecutor]:
        return self._restored_executors

    @property
    def is_replaying(self) -> bool:
        """Whether it has yet to catch up with the last engine."""
        return self.ledger.is_loading or any(x.is_replaying for x in self._restored_executors)

    def holdings(self) -> Iterator[Slot]:
        """Yields the slots that its handles, loads and queued ops hold. It takes no lock."""
        yield from self.handles.slots.copy().values()
        for slots in self._loads.copy().values():
            yield from slots.copy()
        for executor in self.ledger.executors.members():
            for step in executor.unfinished():
                if not isinstance(step, Marker):
                    yield from inputs_of(step)

    # ---- Transfers ----

    def load_step(self, memory: int) -> float:
        pools = (*self.meter.account.pools(0), *self.meter.account.pools(memory))
        return min(each.limit for each in pools) / _LOAD_STEPS

    @contextmanager
    def loading(self, slots: list[Slot]) -> Iterator[None]:
        self._loads[key := object()] = slots
        try:
            yield
        finally:
            del self._loads[key]

    def finish_upload(self, first: int, arrived: Sequence[Slot], *, relayed: bool) -> None:
        if relayed:  # It is logged as the import that it is.
            super().finish_upload(first, arrived, relayed=True)
            return
        record, now = (
            sp.Record(upload=sp.Arrival(handle=first)),
            self.ledger.services.spiller.tick(),
        )
        entry = self.ledger.entry(record, arrived, record.upload.slots.extend)
        for slot in arrived:
            slot.used_at = now
        with self.lock:
            if self.handles.wants_upload(first, relayed=False):
                self.ledger.history.append(*entry)
            super().finish_upload(first, arrived, relayed=False)

    def apply_logged_upload(self, record: sp.Record) -> None:
        slots = self.ledger.decoder(record.slots)
        arrived = [*map(slots.held, record.upload.slots)]
        self.handles.finish_upload(record.upload.handle, arrived, relayed=False)

    def to_download(self, handle: int) -> Slot:
        slot = super().to_download(handle)
        if self._restored_executors:  # It may have been the last engine that computed it.
            slot.wait(self.lifetime)
        try:
            return slot.readable()
        except WorkerLostError as damage:
            error = encode_error(damage)
            error.origin = handle  # With none, a client would take the whole context for lost.
            (failed := Slot()).fail(error)
            return failed

    # ---- Snapshots ----

    def describe(self, incarnation: int) -> sp.Snapshot:
        """Begins a snapshot with whose context this is."""
        context = sp.Context(
            incarnation=incarnation,
            number=self.identity.number,
            opened=self._opened,
            gives_way=self.lease.gives_way,
            devices=self.engine.device_names,
        )
        context.opened.lease_seconds = self.lease.seconds
        return sp.Snapshot(user=self.identity.user, context=context)

    def save(self, into: sp.Context, encoder: Encoder) -> None:
        """Describes its handles and its named variables. The link's `save` has the rest."""
        handles, table = self.handles, self.resource_table
        for handle, slot in handles.slots.items():
            into.handles[handle] = encoder.with_order(slot)
        into.exports.update(handles.secrets)
        into.refused_uploads.extend(handles.freed_early)
        into.hidden_state.extend(self.ledger.hidden_state)
        for (device, name), order in table.orders.items():
            slot = Slot()
            slot.ok, slot.variable, slot.contents = (
                True,
                order,
                table.contents[device, VARIABLE, name],
            )
            into.named_variables.add(device=device, name=name, slot=encoder.with_order(slot))

    def restore(self, saved: sp.Context, slots: Decoder) -> None:
        handles, table = self.handles, self.resource_table
        for handle, number in saved.handles.items():
            if handle > 0 and handle in saved.exports:
                handles.export(handle, slots[number], saved.exports[handle])
            else:
                handles.slots[handle] = slots.held(number)
        handles.constants += (handle for handle in saved.handles if handle < 0)
        handles.freed_early.extend(saved.refused_uploads)
        self.meter.account.count_handles(len(handles.slots))
        self.ledger.hidden_state = set(saved.hidden_state)
        self.ledger.lost_state = frozenset(saved.hidden_state)
        for each in saved.named_variables:
            slot = slots[each.slot]
            assert slot.variable is not None and slot.contents is not None
            table.orders[each.device, each.name] = slot.variable
            table.contents[each.device, VARIABLE, each.name] = slot.contents
