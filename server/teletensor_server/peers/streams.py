"""Turns slots' values into streams of chunks, and such streams back into values."""

from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from teletensor._wire import chunks, codec, dtypes, packs, worker_pb2 as pb
from teletensor._wire.dtypes import DType
from teletensor._wire.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
)
from teletensor._wire.protocol import CHUNK_BYTES
from teletensor_server.engine import private
from teletensor_server.engine.engine import Engine, describe, explain
from teletensor_server.engine.host.table import ANY
from teletensor_server.state.context import Context
from teletensor_server.state.memory.buffers import TRACKED_BYTES
from teletensor_server.state.memory.quotas import Charge
from teletensor_server.state.memory.slots import Slot


def elements_of(
    engine: Engine, slot: Slot, part: pb.Part | None = None
) -> tuple[codec.Array, DType]:
    """Returns the elements of a slot that has a value, or of a part of that, and their dtype."""
    if not slot.done:
        raise FailedPreconditionError("the value is not computed yet")
    slot = slot.readable()
    if slot.array is None:
        array, dtype = engine.dump(slot.value)
    else:
        array, dtype = slot.lend(), dtypes.as_dtype(slot.array.dtype)
    return (array if part is None else cut(array, dtype, part)), dtype


def cut(array: codec.Array, dtype: DType, part: pb.Part) -> codec.Array:
    """Returns a view of one part of an array."""
    has_axis = dtype is not dtypes.variant and part.axis < array.ndim
    if not (has_axis and part.start <= part.stop <= array.shape[part.axis]):
        raise InvalidArgumentError(
            f"a {dtype} tensor of shape {array.shape} has no part from {part.start} to "
            f"{part.stop} on axis {part.axis}"
        )
    return array[(*[slice(None)] * part.axis, slice(part.start, part.stop))]


def error_chunk(error: pb.Error) -> bytes:
    """Makes the whole stream of a value that there is not."""
    return chunks.header_chunk(pb.Header(value=pb.Value(error=error)))


def write_slot(
    engine: Engine, slot: Slot, offset: int = 0, part: pb.Part | None = None
) -> Iterator[chunks.Chunk]:
    """Yields the chunks of a finished slot's value from `offset` on, or of its error."""
    error, tensor = slot.error, slot.tensor
    if part is None and tensor is not None and engine.gpus.can_be_read_in_pieces(tensor):
        yield from _write_from_gpu(engine, tensor, offset)
        return
    if error is None:
        try:
            array, dtype = elements_of(engine, slot, part)
        except Exception as raised:
            error = explain(raised)
    if error is not None:
        yield error_chunk(error)
    elif dtype is dtypes.variant:
        value = pb.Value(dtype=dtype._code, bulk_size=array.size)
        yield chunks.header_chunk(pb.Header(value=value, offset=offset))
        yield from chunks.write_data(array, dtypes.uint8, offset)
    else:
        yield from chunks.write_value(pb.Header(offset=offset), array, dtype)


def _write_from_gpu(
    engine: Engine, tensor: private.EagerTensor, offset: int
) -> Iterator[chunks.Chunk]:
    """Does `write_slot` a piece at a time, since the host may have no room for all of the value."""
    dtype, shape = describe(tensor)
    size = private.count_of(tensor) * dtype.itemsize
    value = pb.Value(dtype=dtype._code, shape=shape, bulk_size=size)
    yield chunks.header_chunk(pb.Header(value=value, offset=offset))
    first, skipped = divmod(offset, dtype.itemsize)
    for piece in engine.gpus.pieces(tensor, first):
        yield from chunks.write_data(piece, dtype, skipped)
        skipped = 0


def write_slots(engine: Engine, slots: Sequence[Slot], offset: int) -> Iterator[chunks.Chunk]:
    """Yields the chunks of a pack of finished slots' values, or of the first error among them."""
    error = next((slot.error for slot in slots if slot.error is not None), None)
    if error is None:
        try:
            arrays = [elements_of(engine, slot) for slot in slots]
            if not all(packs.can_hold(dtype) for _, dtype in arrays):
                raise InvalidArgumentError("a pack can hold only numbers")
        except Exception as raised:
            error = explain(raised)
    if error is None:
        yield from packs.write_pack(pb.Header(offset=offset), arrays)
    else:
        yield error_chunk(error)


class IncomingValue(chunks.Assembly):
    """A value on its way in. Its context pays before any memory is taken."""

    def __init__(self, context: Context, value: pb.Value, charge: Charge | None) -> None:
        self._context, self.charge = context, charge
        super().__init__(value)

    @classmethod
    def admit(cls, context: Context, value: pb.Value) -> Self:
        """Makes one with a new charge, and raises if that does not fit."""
        return cls(context, value, context.meter.admit(value.bulk_size or len(value.data)))

    def _allocate(self, size: int) -> codec.Bytes:
        if size <= CHUNK_BYTES:  # The C library reuses such blocks by itself.
            return super()._allocate(size)
        return self._context.meter.buffer_pool.take(size, self._context.meter.account.limit)

    def slots(self, device: str) -> list[Slot]:
        """Returns a new slot with what `deliver` gives, in a list as a pack's are."""
        self.deliver(slot := Slot(), device)
        return [slot]

    def deliver(self, slot: Slot, device: str) -> None:
        """Gives `slot` the value on `device`, or the error that came in its place."""
        value, context = self.value, self._context
        if value.HasField("error"):
            slot.fail(value.error)
            return
        dtype = dtypes.from_code(value.dtype)
        if dtype._kind == "opaque":
            context.meter.fill(slot, context.engine.load(value, self.data, device), self.charge)
            return
        array = codec.decode(self.data, dtype, value.shape)
        if not value.bulk_size and array.nbytes > TRACKED_BYTES and dtype.name in ANY:
            # A message's bytes are not aligned for TensorFlow, and may not be written over.
            array, inline = codec.aligned_array(array.shape, array.dtype), array
            np.copyto(array, inline)
        _fill(context, slot, array, dtype, device, self.charge)


class IncomingPack(packs.Pack):
    """A pack on its way in. Each member is paid for by itself, and so is freed by itself."""

    def __init__(self, context: Context, header: pb.Header) -> None:
        self._context = context
        self._slots: list[Slot] = []
        members = [packs.Member(dtypes.from_code(x.dtype), tuple(x.shape)) for x in header.pack]
        super().__init__(members)
        self.check(header.value)

    def _allocate(self, size: int) -> codec.Bytes:
        admit = self._context.meter.admit
        admit(sum(self.sizes))  # So that a refusal gives the figure for them all.
        self._charges = [*map(admit, self.sizes)]
        return super()._allocate(size)

    def slots(self, device: str) -> list[Slot]:
        """Returns a slot for each member, with its value on `device`."""
        with self._lock:  # A repeated call may end at the same moment, and must get the same.
            if not self._slots:
                made = [Slot() for _ in self._charges]
                members = zip(made, self.unpack(), self.members, self._charges, strict=True)
                for slot, array, member, charge in members:
                    _fill(self._context, slot, array, member.dtype, device, charge)
                self._slots = made
        return self._slots


def _fill(
    context: Context,
    slot: Slot,
    array: codec.Array,
    dtype: DType,
    device: str,
    charge: Charge | None,
) -> None:
    """Gives `slot` an array that nothing else has."""
    if dtype.name in ANY and "CPU" in device:
        context.meter.fill_array(slot, array if array.ndim else array[()], charge)
    else:
        context.meter.fill(slot, context.meter.staging.adopt(array, dtype, device, charge), charge)
