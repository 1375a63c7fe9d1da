"""Gives a failed op's error its details, and hands it to the op's outputs."""

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.errors import CancelledError, encode_error
from teletensor_server.engine import private
from teletensor_server.state.execution.ops import Op, OpExtras, outputs_of, target_of
from teletensor_server.state.memory.slots import Numbers, Slot

_MAX_INPUTS_SHOWN = 8


def fail_outputs(op: Op, error: pb.Error) -> None:
    """Ends `op` with `error` in each of its outputs. It tells the client nothing."""
    target = target_of(op)
    for slot in outputs_of(target):
        slot.fail(error)
    if isinstance(target, OpExtras):
        target.finished.succeed(None)


def cancel_outputs(op: Op, reason: str) -> None:
    """Ends `op` as cancelled. That error has no origin, since no op is at fault."""
    fail_outputs(op, _locate(encode_error(CancelledError(reason)), op))


def blame(error: pb.Error, op: Op) -> pb.Error:
    """Marks `error` as starting at `op`, adds the op's inputs and line to it, and returns it."""
    _, _, inputs, _, id, _, _ = op
    error.origin = id
    inputs = [slot for slot in inputs if not isinstance(slot, Numbers)]
    error.inputs.extend(map(_describe_briefly, inputs[:_MAX_INPUTS_SHOWN]))
    if len(inputs) > _MAX_INPUTS_SHOWN:
        error.inputs.append(f"and {len(inputs) - _MAX_INPUTS_SHOWN} more")
    return _locate(error, op)


def _locate(error: pb.Error, op: Op) -> pb.Error:
    """Adds the op's name, device and line to `error`, and returns it."""
    kernel, place, _, _, _, site, _ = op
    error.op, error.device = kernel.op, place.name
    error.address = error.address or place.address
    error.site.CopyFrom(site.message)
    return error


def _describe_briefly(slot: Slot) -> str:
    if slot.array is not None:
        return f"{slot.array.dtype.name} {slot.array.shape}"
    if (stored := slot.stored) is not None:
        dtype, shape = stored.describe()
        return f"{dtype.name} {shape}"
    tensor = slot.tensor
    return "?" if tensor is None else f"{tensor.dtype.name} {private.shape_of(tensor)}"
