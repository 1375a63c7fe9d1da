"""A worker's devices, and the client's own."""

import contextlib
from collections.abc import Sequence
from sys import _getframe
from types import MethodType
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from teletensor._core.callers import PACKAGE_FOLDER, warn
from teletensor._core.device import Device
from teletensor._core.handle import SMALL_BYTES, Constant, Handle, Shape, Symbol
from teletensor._core.restorations import is_outdated
from teletensor._core.scope import current_scope
from teletensor._core.signature import Signature
from teletensor._core.tensor import copy_signature
from teletensor._remote.link.encoder import Instruction
from teletensor._remote.link.ids import new_id, new_ids
from teletensor._remote.link.lane import Lane
from teletensor._remote.link.waits import Question
from teletensor._remote.tensors.executor import Executor
from teletensor._remote.tensors.handles import ImportedHandle, RemoteHandle
from teletensor._remote.tensors.worker import Worker
from teletensor._wire import codec, dtypes, worker_pb2 as pb
from teletensor._wire.codec import Array
from teletensor._wire.dtypes import DType
from teletensor._wire.errors import (
    CancelledError,
    DeadlineExceededError,
    InvalidArgumentError,
    ResourceExhaustedError,
)
from teletensor._wire.protocol import CHUNK_BYTES, HAS_ARRAY_OPS, UNDOES_WRITES

if TYPE_CHECKING:
    from teletensor._remote.cluster.context import Context

# Uploads take credit by size, so that they cannot pile up ahead of a slow worker.
_BYTES_PER_CREDIT = 4096
_UPLOADS_AHEAD = 8
_AHEAD_SHARE = 16
_ROOM_SECONDS = 10.0  # How long an upload waits for queued ops to free memory.

_new = object.__new__
_BATON = Constant(dtypes.bool, np.array(True))


class HostDevice(Device):
    """The client's own memory. It holds data and runs no ops."""

    _runs_ops = False
    _context: "Context"

    def _execute(
        self,
        executor: Executor | None,
        signature: Signature,
        inputs: Sequence[Handle],
        shapes: Sequence[Shape],
    ) -> Sequence[Handle]:
        if not signature.copies:
            raise InvalidArgumentError(
                f"{signature.op}: {self} is the client's own device, which holds data and runs "
                "no ops; choose one of ctx.devices"
            )
        return [Handle(self, inputs[0].dtype, self._context.fetch(inputs)[0])]

    def _put(self, executor: Executor | None, array: Array, dtype: DType) -> Handle:
        self._context._check_open()
        return Handle(self, dtype, array.astype(dtype.dtype, order="C"))


class RemoteDevice(Device):
    _context: "Context"

    def __init__(self, context: "Context", name: str, worker: Worker, index: int) -> None:
        super().__init__(context, name)
        self._worker = worker
        self._link = worker.link
        self._post = worker.link.post
        self._index = index
        self._local_name = name.partition("/device:")[2]
        self._default_lane = context._executor._lane(worker)
        self._memory_limit = worker.link.opened.memory_limit
        self._has_array_ops = "CPU" in self._local_name and (
            worker.link.opened.version >= HAS_ARRAY_OPS
        )

    def _execute(
        self,
        executor: Executor | None,
        signature: Signature,
        inputs: Sequence[Handle],
        shapes: Sequence[Shape],
        numbers: Sequence[int] = (),
    ) -> Sequence[Handle]:
        lane = self._default_lane if executor is None else self._lane(executor)
        if lane.spent >= lane.limit:
            lane.pace()
        refs = []
        for handle in inputs:
            kind = type(handle)
            if (handle.device is not self or kind is Symbol) and kind is not Constant:
                # `inputs` holds the copies, so that none is freed before the op is queued.
                inputs = [self._reach(each, signature, executor) for each in inputs]
                refs = [each.ref for each in inputs]
                break
            refs.append(handle.ref)
        refs += numbers

        # This is the path of every op, so it spells out `program_frame` and `RemoteHandle()`.
        frame = _getframe(3)
        code = frame.f_code
        while code.co_filename.startswith(PACKAGE_FOLDER) and frame.f_back is not None:
            frame = frame.f_back
            code = frame.f_code
        types = signature.outputs
        outputs: Sequence[RemoteHandle]
        if len(types) == 1:
            outputs = (made,) = (_new(RemoteHandle),)
            made.device, made.dtype, made.shape = self, types[0], shapes[0]
            made.value = made.mirrors = None
            made.ref = id = new_id()
            made.__del__ = MethodType(self._post, id)
        else:
            ids = new_ids(len(types) or 1)
            id = ids[0]
            outputs = [RemoteHandle(self, *each) for each in zip(ids, types, shapes, strict=False)]
        self._post((lane, self._index, signature, code, frame.f_lasti, id, refs))
        lane.spent += 1
        self._link.ops += 1
        if signature.effect:
            lane.effects += 1
            self._link.has_effects = True
        if executor is not None and executor._sync:
            self._finish(lane, outputs)
        return outputs

    def _lane(self, executor: Executor) -> Lane:
        lane = executor._lane(self._worker)
        if executor._stop_on_error:
            last, executor._last_lane = executor._last_lane, lane
            if last is not None and last is not lane and last.worker.waits is lane.worker.waits:
                self._take_over(executor, last, lane)
        return lane

    def _take_over(self, executor: Executor, last: Lane, lane: Lane) -> None:
        """Makes this worker wait for the executor's ops on the last one, and stop if they fail."""
        if last.worker.link.ended is None and not last.worker.removed:
            previous = next(each for each in self._context._devices if each._worker is last.worker)
            signature = copy_signature(dtypes.bool)
            executor._last_lane = last
            baton = previous._execute(executor, signature, [_BATON], [()])
            executor._last_lane = lane
            self._execute(executor, signature, baton, [()])

    def _finish(self, lane: Lane, outputs: Sequence[RemoteHandle]) -> None:
        waits = self._worker.waits
        if outputs:
            questions = [Question(self._link, pb.DESCRIBE, output.ref) for output in outputs]
            for output, value in zip(outputs, waits.values(questions, [lane]), strict=True):
                output.shape = tuple(value.shape)
        else:
            cancels = lane.cancels
            waits.finish([Question(self._link, pb.WAIT, lane.id)], [lane])
            waits.failures.raise_effects([lane])
            if lane.cancels != cancels:
                raise CancelledError("the executor was cancelled while this op was queued")

    def _guard_write(self, old: Handle, new: Handle, operand: Handle | None, began: int) -> None:
        if not (isinstance(old, RemoteHandle) and isinstance(new, RemoteHandle)):
            return
        # An empty write may give back what it was given.
        if new.ref < began or self._link.opened.version < UNDOES_WRITES:
            return
        side = 0
        if isinstance(operand, RemoteHandle):
            # This worker cannot look at another's handle, so any earlier error counts as its.
            side = operand.ref if operand.device._link is self._link else new.ref
        lane = (current_scope().executor or self._context._executor)._lane(self._worker)
        self._post(Instruction(pb.REPLACE, (lane.id, new.ref, old.ref, side, began)))
        self._note_guarded(new)

    def _note_guarded(self, new: Any) -> None:
        executor = current_scope().executor
        lane = self._default_lane if executor is None else executor._lane(self._worker)
        lane.effects += 1
        new.written = True

    def _reach(self, handle: Handle, signature: Signature, executor: Executor | None) -> Handle:
        """`handle`, or a copy of it that this worker can use."""
        if isinstance(handle, Symbol):
            raise handle.no_value()
        if handle.device is not None and handle.device._is_custom:
            handle = handle.device._plain(handle, self)
        source = handle.device
        remote = isinstance(source, RemoteDevice)
        if type(handle) is Constant or (remote and cast(RemoteDevice, source)._link is self._link):
            return handle
        mirror: Handle | None = (handle.mirrors or {}).get(self._worker)
        if mirror and not self._is_spoilt(mirror, handle):
            return mirror
        if remote and not signature.copies:
            self._allow_implicit_copy(handle, signature.op)
        if handle.value is None:
            mirror = self._context._copies.start(cast(RemoteHandle, handle), self)
        elif remote:
            mirror = Constant(handle.dtype, handle.value)
        else:
            mirror = self._put(executor, handle.value, handle.dtype)
        if not signature.copies:  # Or deleting the copy would not free it.
            handle.mirrors = (handle.mirrors or {}) | {self._worker: mirror}
        return mirror

    def _is_spoilt(self, mirror: Handle, source: Handle) -> bool:
        """Whether a copy that was made earlier may hold an error that a new one would not."""
        if isinstance(mirror, ImportedHandle):
            spoilt = mirror.failed or is_outdated(mirror, source)
        else:
            # A small upload is not acknowledged, so any later lack of memory may have been its own.
            spoilt = (
                isinstance(mirror, RemoteHandle)
                and mirror.known_bytes <= CHUNK_BYTES
                and mirror.ref < self._worker.waits.failures.last_shortage
            )
        return spoilt or self._context.is_lost(mirror)

    def _allow_implicit_copy(self, handle: Handle, op: str) -> None:
        if handle.dtype is dtypes.resource:
            raise InvalidArgumentError(
                f"{op}: its resources are on two workers, {handle.device} and {self}"
            )
        placement = self._context._placement
        if placement != "silent":
            what = f"{op} runs on {self}, and an input is on {handle.device}"
            if placement == "explicit":
                raise InvalidArgumentError(
                    f'{what}: with placement="explicit", copy it with to_device() first'
                )
            warn(f"{what}: copying it between workers", UserWarning)

    def _put(self, executor: Executor | None, array: Array, dtype: DType) -> Handle:
        executor = executor or self._context._executor
        lane = executor._lane(self._worker)
        size = codec.wire_size(array, dtype)
        if lane.spent >= lane.limit:
            lane.pace()
        credit, limit = self._link.credit, self._link.opened.memory_limit
        cost = min(1 + size // _BYTES_PER_CREDIT, credit // _UPLOADS_AHEAD)
        if limit:  # They may run ahead by only a small part of it.
            cost = max(cost, min(size * credit * _AHEAD_SHARE // limit, credit))
        instructions = [Instruction(pb.SPEND, (cost,), (lane, self._index))]
        handle = RemoteHandle(self, new_id(), dtype, array.shape)
        if size <= CHUNK_BYTES:
            value = codec.encode_value(array, dtype)
            instructions.append(Instruction(pb.PUT, (handle.ref,), value=value))
            if size <= SMALL_BYTES:
                handle.value = codec.decode(value.data, dtype, array.shape)
        else:
            self._upload(lane, handle, array, size)
            waits = self._worker.waits
            waits.failures.raise_effects(executor._lanes_of(waits))
        self._post(instructions)
        lane.spent += cost
        return handle

    def _upload(self, lane: Lane, handle: RemoteHandle, array: Array, size: int) -> None:
        """It would overtake queued ops and frees, and where memory is short, take their room."""
        waits = self._worker.waits

        def upload(in_turn: bool) -> None:
            if in_turn:
                with contextlib.suppress(DeadlineExceededError):
                    waits.ask([Question(self._link, pb.WAIT, lane.id)], _ROOM_SECONDS)
            waits.round_trips += 1
            self._worker.bulk.upload(handle.ref, self._index, array, handle.dtype)

        limit = self._link.opened.memory_limit
        large = 0 < limit < _UPLOADS_AHEAD * size
        try:
            upload(in_turn=large and size <= limit)
        except ResourceExhaustedError:
            if large:
                raise
            upload(in_turn=True)
