"""Has each of several workers run one op on values from all of them, with two instructions each."""

from collections.abc import Sequence

from teletensor._core.callers import program_frame
from teletensor._core.device import Device
from teletensor._core.handle import Constant, Handle, Shape
from teletensor._core.signature import Signature
from teletensor._core.tensor import copy_signature
from teletensor._remote.link.ids import new_id, new_ids
from teletensor._remote.link.items import Collect, Offer, Op
from teletensor._remote.tensors.copies import Copy
from teletensor._remote.tensors.devices import RemoteDevice
from teletensor._remote.tensors.executor import Executor
from teletensor._remote.tensors.handles import RemoteHandle
from teletensor._wire import worker_pb2 as pb
from teletensor._wire.protocol import HAS_ROUTES


def can_collect(devices: Sequence[Device]) -> bool:
    """Whether `collect` takes these devices, which must be on different workers."""
    return len(devices) > 1 and all(
        isinstance(each, RemoteDevice) and each._link.opened.version >= HAS_ROUTES
        for each in devices
    )


def collect(
    executor: Executor | None,
    devices: Sequence[RemoteDevice],
    values: Sequence[Handle],
    signature: Signature,
    constant: Constant | None,
    parts: Sequence[pb.Part | None],
    shapes: Sequence[Shape],
) -> list[RemoteHandle]:
    """Queues an op on each device, and returns their results, which have `shapes`.

    Each device has one of `values`, and its op takes one of `parts` of every value. With a
    `constant`, the op takes them all and then that. Without, it takes two, and is folded over them.
    """
    copies, count = devices[0]._context.copies, len(devices)
    workers = tuple(device._worker for device in devices)
    values = [_on(device, executor, value) for device, value in zip(devices, values, strict=True)]
    for worker in workers:
        worker.link.check()
    group = copies.routes.group(workers, workers)
    offered, spare = new_id(), new_ids(2 * count)[0]
    # Every offer comes before any op, so that an interrupt leaves no worker waiting for one.
    exports = []
    for rank, (device, value) in enumerate(zip(devices, values, strict=True)):
        exports.append(RemoteHandle(device, offered, value.dtype, value.shape))
        device._post(Offer(offered, value.ref, group.route, rank))

    frame, credit = program_frame(1), count - 1 if constant is None else 1
    refs = [offered] if constant is None else [offered, constant.ref]
    results, lanes = [], []
    for rank, device in enumerate(devices):
        lanes.append(lane := device._paced_lane(executor))
        results.append(result := RemoteHandle(device, new_id(), signature.outputs[0], shapes[rank]))
        op = Op()
        op.lane, op.device, op.signature = lane, device._index, signature
        op.code, op.offset, op.id, op.refs = frame.f_code, frame.f_lasti, result.ref, refs
        route = copies.routes.route_for(group, device._worker)
        copies.add(op.id, Copy(exports, route, device._worker, spare, parts[rank]), group)
        device._post(Collect(op, credit, route, rank, spare, parts[rank]))
        lane.spent += credit
        device._traffic.ops += 1
    if executor is not None and executor._sync:
        for device, lane, result in zip(devices, lanes, results, strict=True):
            device._finish(lane, [result])
    return results


def _on(device: RemoteDevice, executor: Executor | None, value: Handle) -> Handle:
    """Returns `value`, or if its worker has no handle for it, a copy there."""
    if isinstance(value, RemoteHandle) and value.device is device:
        return value
    return device._execute(executor, copy_signature(value.dtype), [value], [value.shape])[0]
