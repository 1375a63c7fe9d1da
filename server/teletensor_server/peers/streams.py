"""Slots as streams of chunks."""

from collections.abc import Iterator

from teletensor._wire import chunks, dtypes, worker_pb2 as pb
from teletensor._wire.errors import FailedPreconditionError
from teletensor_server.engine.engine import Engine, explain
from teletensor_server.state.slots import Slot


def write_slot(engine: Engine, slot: Slot) -> Iterator[bytes]:
    """The chunks of a finished slot's value, or of its error."""
    error = slot.error
    if error is None:
        try:
            if not slot.done:
                raise FailedPreconditionError("the value is not computed yet")
            array, dtype = engine.dump(slot.value)
        except Exception as raised:
            error = explain(raised)
    if error is not None:
        yield chunks.header_chunk(pb.Header(value=pb.Value(error=error)))
    elif dtype is dtypes.variant:
        value = pb.Value(dtype=dtype._code, bulk_size=array.size)
        yield chunks.header_chunk(pb.Header(value=value))
        yield from chunks.write_data(array, dtypes.uint8)
    else:
        yield from chunks.write_value(pb.Header(), array, dtype)


def read_slot(
    engine: Engine, slot: Slot, value: pb.Value, stream: Iterator[bytes], device: str
) -> None:
    """Finishes `slot` with `value`, whose data may follow in `stream`."""
    if value.HasField("error"):
        slot.fail(value.error)
    else:
        slot.succeed(engine.load(value, chunks.read_data(value, stream), device))
