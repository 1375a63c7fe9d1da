"""Values that are out of their device's memory, and how they come back."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from teletensor._wire import codec, dtypes, worker_pb2 as pb
from teletensor._wire.dtypes import DType
from teletensor._wire.errors import WorkerLostError, encode_error
from teletensor._wire.protocol import CHUNK_BYTES
from teletensor_server.durable import state_pb2 as sp
from teletensor_server.durable.disk import DamageError, Disk
from teletensor_server.durable.saving import Saved
from teletensor_server.engine import private
from teletensor_server.engine.engine import Engine
from teletensor_server.engine.host.table import ANY
from teletensor_server.state.memory.buffer_pool import BufferPool
from teletensor_server.state.memory.buffers import TRACKED_BYTES, Buffer
from teletensor_server.state.memory.quotas import SMALL_BYTES, Account, Charge
from teletensor_server.state.memory.slots import Slot

_POOLED_BYTES = 4 << 20


class Loader(NamedTuple):
    """Makes saved values into slots' values again, at the cost of one account."""

    engine: Engine
    disk: Disk
    buffer_pool: BufferPool
    account: Account
    address: str  # The worker's, for errors.

    def loss(self, why: str, what: str = "a tensor") -> pb.Error:
        """Makes the error for something that could not be kept."""
        worker = f"the worker at {self.address}" if self.address else "the worker"
        return encode_error(WorkerLostError(f"{worker} lost {what}: {why}", self.address))

    def restore(self, slot: Slot, message: sp.Value) -> None:
        """Gives `slot` a value that an earlier engine saved. A block is left on the disk."""
        kind = message.WhichOneof("bytes")
        if kind == "lost":
            is_opaque = dtypes.from_code(message.dtype)._kind == "opaque"
            slot.fail(self.loss(message.lost, "an object" if is_opaque else "a tensor"))
            if not is_opaque:
                self.disk.report(f"a tensor is lost: {message.lost}")
            return
        is_for_gpu = 0 < message.memory <= len(self.engine.gpus.all)  # It may have fewer by now.
        held = Slot() if is_for_gpu else slot
        if kind == "block":
            held.saved = Saved(sp.Value(), self.disk.block(message.block))
            held.saved.message.CopyFrom(message)
            OnDisk(self, held.saved).attach(held)
        else:
            memory = self.allocate(size := len(message.data), message.shift)
            memory[:] = np.frombuffer(message.data, np.uint8)
            charge = self.account.take(size, force=True) if size > SMALL_BYTES else None
            self.fill(held, message, memory, charge, _buffer_for(size))
        if is_for_gpu:
            OnHost(self, held, message.memory).attach(slot)
        slot.notify()

    def allocate(self, size: int, shift: int) -> codec.Bytes:
        """Returns bytes that begin `shift` bytes into a cache line."""
        if size >= _POOLED_BYTES:
            return self.buffer_pool.take(shift + size, self.account.limit)[shift:]
        return codec.aligned_array((shift + size,), np.dtype(np.uint8))[shift:]

    def fill(
        self,
        slot: Slot,
        message: sp.Value,
        memory: codec.Bytes,
        charge: Charge | None,
        buffer: Buffer | None,
    ) -> None:
        """Gives `slot` the value whose bytes are in `memory`, on the host. It tells no watcher."""
        dtype, shape, engine = dtypes.from_code(message.dtype), tuple(message.shape), self.engine
        array: codec.Array | None = None
        tensor = None
        if dtype in (dtypes.string, dtypes.variant):
            tensor = engine.load(pb.Value(dtype=message.dtype, shape=shape), memory, engine.host)
        elif not memory.size:
            array = np.empty(shape, dtype.dtype)
        else:
            array = np.ndarray(shape, dtype.dtype, memory.data, message.offset, message.strides)
        if array is not None and dtype.name not in ANY:
            tensor, array = engine.adopt(array, dtype, engine.host), None
        slot.count = (private.count_of(tensor) if array is None else array.size) or Slot.count
        if array is not None and not shape:
            array = array[()]
        slot.array, slot.tensor, slot.charge = array, tensor, charge
        if buffer is not None and array is not None:
            slot.buffer = buffer
            buffer.join(slot)
        slot.ok, slot.stored = True, None


def _buffer_for(size: int) -> Buffer | None:
    return Buffer(size) if size > TRACKED_BYTES else None


class OnDisk:
    """A value that is only in a block."""

    memory = 0

    def __init__(self, loader: Loader, saved: Saved) -> None:
        assert saved.block is not None
        self.loader, self.saved, self._block = loader, saved, saved.block
        self.size = self.disk_bytes = min(
            self._block.size, codec.least_size(*self.describe()) or self._block.size
        )

    def describe(self) -> tuple[DType, tuple[int, ...]]:
        return dtypes.from_code(self.saved.message.dtype), tuple(self.saved.message.shape)

    def attach(self, slot: Slot) -> None:
        self._block.spilled.add(slot)
        _empty(slot, self, self.saved)

    def read(self) -> Slot:
        if self._block.size > CHUNK_BYTES:
            with suppress(MemoryError):  # The system counts mapped pages, so leave room for them.
                self.loader.account.take(self._block.size)
        try:
            memory = self._block.mapped()
        except DamageError as error:
            raise self._raised(error) from None
        self.loader.fill(slot := Slot(), self.saved.message, memory, None, None)
        return slot

    def _raised(self, error: DamageError) -> WorkerLostError:
        return WorkerLostError(self.loader.loss(str(error)).message, self.loader.address)

    def bring_back(self, slot: Slot) -> None:
        """The other views of the block come with it, since nothing may be read in over one."""
        loader, block = self.loader, self._block
        charge = loader.account.take(block.size)
        with block.loading:
            if slot.stored is not self:
                return
            memory = loader.allocate(block.size, self.saved.message.shift)
            try:
                block.read_into(memory)
            except DamageError as error:
                block.spilled.discard(slot)
                slot.error, slot.stored = loader.loss(str(error)), None
                return
            buffer = _buffer_for(block.size)
            for each in block.spilled.members():
                stored = each.stored
                if isinstance(stored, OnDisk) and stored.loader.account is self.loader.account:
                    block.spilled.discard(each)
                    each.used_at = max(each.used_at, slot.used_at)
                    loader.fill(each, stored.saved.message, memory, charge, buffer)


class OnHost:
    """A GPU's value that is in `held`, a slot on the host, which may be spilled in its turn."""

    def __init__(self, loader: Loader, held: Slot, memory: int) -> None:
        self.loader, self.held, self.memory = loader, held, memory
        self.size = codec.least_size(*held.describe())

    @property
    def disk_bytes(self) -> int:
        return self.size if self.held.stored else 0

    @property
    def saved(self) -> Saved | None:
        saved: Saved | None = self.held.saved
        return saved

    def describe(self) -> tuple[DType, tuple[int, ...]]:
        return self.held.describe()

    def attach(self, slot: Slot) -> None:
        _empty(slot, self, slot.saved)

    def read(self) -> Slot:
        return self.held.readable()

    def bring_back(self, slot: Slot) -> None:
        engine, account = self.loader.engine, self.loader.account
        charge = account.take(self.size, self.memory)
        try:
            value = self.read().value
        except WorkerLostError as error:
            slot.error, slot.stored = encode_error(error), None
            return
        tensor = engine.gpus.copy(value, engine.gpus.all[self.memory - 1].device)
        if slot.stored is self:
            slot.tensor, slot.charge, slot.ok, slot.stored = tensor, charge, True, None


def _empty(slot: Slot, stored: OnDisk | OnHost, saved: Saved | None) -> None:
    """Takes a slot's value out of it. No other thread sees that half done, as no call is made."""
    if slot.buffer is not None:
        slot.buffer.leave(slot)
    _kept = slot.array, slot.tensor, slot.charge, slot.buffer  # Their finalizers run afterwards.
    slot.stored, slot.saved, slot.ok = stored, saved, False
    slot.array = slot.tensor = slot.charge = slot.buffer = None
