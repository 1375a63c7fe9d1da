"""Turns a slot's value into a stream of chunks, and such a stream back into a value."""

from collections.abc import Iterator

from teletensor._wire import chunks, codec, dtypes, worker_pb2 as pb
from teletensor._wire.errors import FailedPreconditionError
from teletensor_server.engine.engine import Engine, explain
from teletensor_server.state.context import Context
from teletensor_server.state.memory.slots import Slot


def write_slot(engine: Engine, slot: Slot, offset: int = 0) -> Iterator[chunks.Chunk]:
    """Yields the chunks of a finished slot's value from `offset` on, or of its error."""
    error = slot.error
    if error is None:
        try:
            if not slot.done:
                raise FailedPreconditionError("the value is not computed yet")
            if slot.array is None:
                array, dtype = engine.dump(slot.value)
            else:
                array = slot.lend()
                dtype, _ = slot.describe()
        except Exception as raised:
            error = explain(raised)
    if error is not None:
        yield chunks.header_chunk(pb.Header(value=pb.Value(error=error)))
    elif dtype is dtypes.variant:
        value = pb.Value(dtype=dtype._code, bulk_size=array.size)
        yield chunks.header_chunk(pb.Header(value=value, offset=offset))
        yield from chunks.write_data(array, dtypes.uint8, offset)
    else:
        yield from chunks.write_value(pb.Header(offset=offset), array, dtype)


class IncomingValue(chunks.Assembly):
    """A value on its way in. Its context pays before any memory is taken."""

    def __init__(self, context: Context, value: pb.Value) -> None:
        self._context = context
        self._charge = context.meter.admit(value.bulk_size or len(value.data))
        super().__init__(value)

    def _allocate(self, size: int) -> codec.Bytes:
        return self._context.meter.buffer_pool.take(size, self._context.meter.account.limit)

    def deliver(self, slot: Slot, device: str) -> None:
        """Gives `slot` the value on `device`, or the error that came in its place."""
        if self.value.HasField("error"):
            slot.fail(self.value.error)
        else:
            tensor = self._context.engine.load(self.value, self.data, device)
            meter = self._context.meter
            fill = meter.fill_own if self.value.bulk_size else meter.fill
            fill(slot, tensor, self._charge)
