"""Putting the program's arrays on a worker: small ones in a batch, and large ones beside it."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial

from teletensor._core.handle import SMALL_BYTES
from teletensor._remote.link.ids import new_id, new_ids
from teletensor._remote.link.items import Put
from teletensor._remote.link.lane import Lane
from teletensor._remote.link.link import Link
from teletensor._remote.link.waits import about_executor
from teletensor._remote.tensors.executor import Executor
from teletensor._remote.tensors.handles import RemoteHandle, WorkerDevice
from teletensor._wire import codec, packs, worker_pb2 as pb
from teletensor._wire.codec import Array
from teletensor._wire.dtypes import DType
from teletensor._wire.errors import DeadlineExceededError, ResourceExhaustedError
from teletensor._wire.protocol import CHUNK_BYTES, HAS_PACKS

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
    if size <= link.inline_bytes:
        value = codec.encode_value(array, dtype)
        if size <= SMALL_BYTES:
            handle.value = codec.decode(value.data, dtype, array.shape)
    else:
        send = partial(device._worker.bulk.upload, handle.ref, device._index, array, dtype)
        _upload(device, executor, send, size)
    _post_put(device, lane, handle.ref, value, size)
    return handle


def put_all(
    device: WorkerDevice, executor: Executor, arrays: Sequence[tuple[Array, DType]]
) -> list[RemoteHandle]:
    """Does `put` for each array. If they are large together, they travel as packs."""
    packed = [
        index
        for index, (array, dtype) in enumerate(arrays)
        if packs.can_hold(dtype) and array.size * dtype.itemsize > SMALL_BYTES
    ]
    made: dict[int, RemoteHandle] = {}
    if device._link.opened.version >= HAS_PACKS:
        for start in range(0, len(packed), packs.MAX_MEMBERS):
            group = packed[start : start + packs.MAX_MEMBERS]
            made.update(
                zip(group, _put_pack(device, executor, [arrays[i] for i in group]), strict=True)
            )
    return [made.get(index) or put(device, executor, *each) for index, each in enumerate(arrays)]


def _put_pack(
    device: WorkerDevice, executor: Executor, arrays: Sequence[tuple[Array, DType]]
) -> list[RemoteHandle]:
    size = sum(array.size * dtype.itemsize for array, dtype in arrays)
    if len(arrays) == 1 or size <= CHUNK_BYTES:
        return [put(device, executor, *each) for each in arrays]
    lane, ids = executor._lane(device._worker), new_ids(len(arrays))
    if lane.spent >= lane.limit:
        device._worker.waits.pace(device._link, lane)
    handles = [
        RemoteHandle(device, id, dtype, array.shape)
        for id, (array, dtype) in zip(ids, arrays, strict=True)
    ]
    send = partial(device._worker.bulk.upload_pack, ids[0], device._index, arrays)
    _upload(device, executor, send, size)
    _post_put(device, lane, ids[0], None, size)
    return handles


def _post_put(device: WorkerDevice, lane: Lane, id: int, value: pb.Value | None, size: int) -> None:
    credit = _credit_for(size, device._link)
    device._post(Put(lane, device._index, credit, id, value))
    lane.spent += credit


def _credit_for(size: int, link: Link) -> int:
    """What an upload costs. It goes by size, so that they cannot pile up at a slow worker."""
    credit = min(1 + size // _BYTES_PER_CREDIT, link.credit // _UPLOADS_AHEAD)
    if limit := link.opened.memory_limit:
        credit = max(credit, min(size * link.credit * _AHEAD_SHARE // limit, link.credit))
    return credit


def _upload(device: WorkerDevice, executor: Executor, send: Callable[[], None], size: int) -> None:
    """Has `send` upload. If memory is short it waits for queued ops, as they may free some."""
    link, waits, lane = device._link, device._worker.waits, executor._lane(device._worker)

    def upload(after_queued_ops: bool) -> None:
        if after_queued_ops:
            with contextlib.suppress(DeadlineExceededError):
                waits.ask([about_executor(link, pb.WAIT, lane.id)], _ROOM_SECONDS)
        waits.round_trips += 1
        send()

    limit = link.opened.memory_limit
    is_near_limit = 0 < limit < _UPLOADS_AHEAD * size
    try:
        upload(after_queued_ops=is_near_limit and size <= limit)
    except ResourceExhaustedError:
        if is_near_limit:
            raise
        upload(after_queued_ops=True)
    waits.failures.raise_effects([each.lane for each in executor._lanes_of(waits)])
