"""Putting the program's arrays on a worker: small ones in a batch, and large ones beside it."""

import contextlib

from teletensor._core.handle import SMALL_BYTES
from teletensor._remote.link.ids import new_id
from teletensor._remote.link.items import Put
from teletensor._remote.link.lane import Lane
from teletensor._remote.link.link import Link
from teletensor._remote.link.waits import about_executor
from teletensor._remote.tensors.executor import Executor
from teletensor._remote.tensors.handles import RemoteHandle, WorkerDevice
from teletensor._wire import codec, worker_pb2 as pb
from teletensor._wire.codec import Array
from teletensor._wire.dtypes import DType
from teletensor._wire.errors import DeadlineExceededError, ResourceExhaustedError
from teletensor._wire.protocol import CHUNK_BYTES

_BYTES_PER_CREDIT = 4096
_UPLOADS_AHEAD = 8  # However large they are, this many may be ahead of the worker,
_AHEAD_SHARE = 16  # unless they would take more than one part in this many of its memory limit.
_ROOM_SECONDS = 10.0  # How long an upload waits for queued ops to free memory.


def put(device: WorkerDevice, executor: Executor, array: Array, dtype: DType) -> RemoteHandle:
    """A handle to a snapshot of `array`, as `dtype`. It waits only for a large one."""
    link, waits = device._link, device._worker.waits
    lane, size = executor._lane(device._worker), codec.wire_size(array, dtype)
    if lane.spent >= lane.limit:
        waits.pace(link, lane)
    handle, value = RemoteHandle(device, new_id(), dtype, array.shape), None
    if size <= CHUNK_BYTES:
        value = codec.encode_value(array, dtype)
        if size <= SMALL_BYTES:
            handle.value = codec.decode(value.data, dtype, array.shape)
    else:
        _upload(lane, handle, array, size)
        waits.failures.raise_effects([each.lane for each in executor._lanes_of(waits)])
    credit = _credit_for(size, link)
    link.post(Put(lane, device._index, credit, handle.ref, value))
    lane.spent += credit
    return handle


def _credit_for(size: int, link: Link) -> int:
    """What an upload costs. It goes by size, so that they cannot pile up at a slow worker."""
    credit = min(1 + size // _BYTES_PER_CREDIT, link.credit // _UPLOADS_AHEAD)
    if limit := link.opened.memory_limit:
        credit = max(credit, min(size * link.credit * _AHEAD_SHARE // limit, link.credit))
    return credit


def _upload(lane: Lane, handle: RemoteHandle, array: Array, size: int) -> None:
    """Uploads a large array. If memory is short it waits for queued ops, as they may free some."""
    device = handle.device
    link, waits = device._link, device._worker.waits

    def upload(after_queued_ops: bool) -> None:
        if after_queued_ops:
            with contextlib.suppress(DeadlineExceededError):
                waits.ask([about_executor(link, pb.WAIT, lane.id)], _ROOM_SECONDS)
        waits.round_trips += 1
        device._worker.bulk.upload(handle.ref, device._index, array, handle.dtype)

    limit = link.opened.memory_limit
    is_near_limit = 0 < limit < _UPLOADS_AHEAD * size
    try:
        upload(after_queued_ops=is_near_limit and size <= limit)
    except ResourceExhaustedError:
        if is_near_limit:
            raise
        upload(after_queued_ops=True)
