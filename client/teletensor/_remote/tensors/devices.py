"""A worker's devices: where an op leaves the client."""

from collections.abc import Sequence
from sys import _getframe
from types import MethodType
from typing import Any, cast

import numpy as np

from teletensor._core.callers import is_library_file, warn
from teletensor._core.handle import Constant, Handle, Shape, Symbol
from teletensor._core.restorations import is_outdated
from teletensor._core.scope import current_scope
from teletensor._core.signature import Signature
from teletensor._core.tensor import copy_signature
from teletensor._remote.link.ids import new_id, new_ids
from teletensor._remote.link.items import Op, Replace
from teletensor._remote.link.lane import Lane
from teletensor._remote.link.waits import LinkLane, about_executor, about_handle
from teletensor._remote.tensors.device_context import DeviceContext
from teletensor._remote.tensors.executor import Executor
from teletensor._remote.tensors.handles import ImportedHandle, RemoteHandle, WorkerDevice
from teletensor._remote.tensors.uploads import put, put_all
from teletensor._remote.tensors.worker import Worker
from teletensor._wire import dtypes, worker_pb2 as pb
from teletensor._wire.codec import Array
from teletensor._wire.dtypes import DType
from teletensor._wire.errors import (
    CancelledError,
    InvalidArgumentError,
)
from teletensor._wire.protocol import CHUNK_BYTES, HAS_ARRAY_OPS, UNDOES_WRITES

_new = object.__new__
_BATON = Constant(dtypes.bool, np.array(True))


class RemoteDevice(WorkerDevice):
    """A device of a worker. It turns ops into items for the link, and brings their inputs there."""

    _context: DeviceContext

    def __init__(self, context: DeviceContext, name: str, worker: Worker, index: int) -> None:
        super().__init__(context, name, worker, index)
        opened = worker.link.opened
        self._traffic = worker.link.traffic
        self._local_name = name.partition("/device:")[2]
        self._default_lane = context.default_executor._lane(worker)
        self._memory_limit = opened.memory_limit
        self._has_array_ops = "CPU" in self._local_name and opened.version >= HAS_ARRAY_OPS

    def _execute(
        self,
        executor: Executor | None,
        signature: Signature,
        inputs: Sequence[Handle],
        shapes: Sequence[Shape],
        numbers: Sequence[int] = (),
    ) -> Sequence[Handle]:
        """Posts an op, and makes handles for its outputs. `numbers` are its immediates."""
        lane = self._default_lane if executor is None else self._lane(executor)
        if lane.spent >= lane.limit:
            self._worker.waits.pace(self._link, lane)
        refs = []
        for handle in inputs:
            kind = type(handle)
            if (handle.device is not self or kind is Symbol) and kind is not Constant:
                # `inputs` holds the copies, so that none is freed before the op is queued.
                inputs = [self._reach(each, signature, executor) for each in inputs]
                refs = [each.ref for each in inputs]
                break
            refs.append(handle.ref)
        if numbers:
            refs += numbers

        # Every op comes this way, so this spells out `program_frame` and `RemoteHandle()`.
        frame = _getframe(3)
        code = frame.f_code
        while is_library_file[code.co_filename] and frame.f_back is not None:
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
        op = Op()
        op.lane, op.device, op.signature = lane, self._index, signature
        op.code, op.offset = code, frame.f_lasti
        op.id, op.refs = id, refs
        self._post(op)
        lane.spent += 1
        self._traffic.ops += 1
        if signature.effect:
            lane.effects += 1
            self._link.has_effects = True
        if executor is not None and executor._sync:
            self._finish(lane, outputs)
        return outputs

    def _paced_lane(self, executor: Executor | None) -> Lane:
        """The lane for an executor's next op, once that has credit. `_execute` spells this out."""
        lane = self._default_lane if executor is None else self._lane(executor)
        if lane.spent >= lane.limit:
            self._worker.waits.pace(self._link, lane)
        return lane

    def _lane(self, executor: Executor) -> Lane:
        """The lane for an executor's next op."""
        worker = self._worker
        if executor._stop_on_error:
            last, executor._last_worker = executor._last_worker, worker
            if last is not None and last is not worker and last.waits is worker.waits:
                self._take_over(executor, last)
        return executor._lane(worker)

    def _take_over(self, executor: Executor, last: Worker) -> None:
        """Makes this worker wait for the executor's ops on the last one, and stop if they fail."""
        if not (last.link.is_ended or last.removed):
            previous = self._context.devices_of(last)[0]
            signature = copy_signature(dtypes.bool)
            executor._last_worker = last
            baton = previous._execute(executor, signature, [_BATON], [()])
            executor._last_worker = self._worker
            self._execute(executor, signature, baton, [()])

    def _finish(self, lane: Lane, outputs: Sequence[RemoteHandle]) -> None:
        """Waits for an op of a synchronous executor, and raises its error."""
        link, waits = self._link, self._worker.waits
        if outputs:
            questions = [about_handle(link, pb.DESCRIBE, output.ref) for output in outputs]
            values = waits.values(questions, [LinkLane(link, lane)])
            for output, value in zip(outputs, values, strict=True):
                output.shape = tuple(value.shape)
        else:
            cancels = lane.cancels
            waits.finish([about_executor(link, pb.WAIT, lane.id)], [lane])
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
        lane = (current_scope().executor or self._context.default_executor)._lane(self._worker)
        self._post(Replace(lane.id, new.ref, old.ref, side, began))
        self._note_guarded(new)

    def _note_guarded(self, new: Any) -> None:
        executor = current_scope().executor
        lane = self._default_lane if executor is None else executor._lane(self._worker)
        lane.effects += 1
        new.written = True

    def _reach(
        self,
        handle: Handle,
        signature: Signature,
        executor: Executor | None,
        *,
        is_expected: bool = False,
    ) -> Handle:
        """`handle` if this worker can use it, and otherwise a copy here, which is kept.

        With `is_expected`, the context's placement has no say in that copy.
        """
        if isinstance(handle, Symbol):
            raise handle.no_value()
        if handle.device is not None and handle.device._is_custom:
            if not signature.copies:
                handle.device._before_leaving(handle, signature.op)
            handle = handle.device._plain(handle, self)
        source = handle.device
        remote = isinstance(source, RemoteDevice)
        if type(handle) is Constant or (remote and cast(RemoteDevice, source)._link is self._link):
            return handle
        mirror: Handle | None = (handle.mirrors or {}).get(self._worker)
        if mirror and not self._may_be_stale(mirror, handle):
            return mirror
        if remote and not (signature.copies or is_expected):
            self._allow_implicit_copy(handle, signature.op)
        if handle.value is None:
            mirror = self._context.copies.start(cast(RemoteHandle, handle), self)
        elif remote:
            mirror = Constant(handle.dtype, handle.value)
        else:
            mirror = self._put(executor, handle.value, handle.dtype)
        if not signature.copies:  # Or deleting the copy would not free it.
            handle.mirrors = (handle.mirrors or {}) | {self._worker: mirror}
        return mirror

    def _may_be_stale(self, mirror: Handle, source: Handle) -> bool:
        """Whether a copy that was made earlier may hold an error that a new one would not."""
        if isinstance(mirror, ImportedHandle):
            is_stale = mirror.failed or is_outdated(mirror, source)
        else:
            # A small upload is not acknowledged, so any later lack of memory may have been its own.
            is_stale = (
                isinstance(mirror, RemoteHandle)
                and mirror.known_bytes <= CHUNK_BYTES
                and mirror.ref < self._worker.waits.failures.last_shortage
            )
        return is_stale or self._context.is_lost(mirror)

    def _allow_implicit_copy(self, handle: Handle, op: str) -> None:
        """Raises or warns, as the context's placement says, before an input changes worker."""
        if handle.dtype is dtypes.resource:
            raise InvalidArgumentError(
                f"{op}: its resources are on two workers, {handle.device} and {self}"
            )
        placement = self._context.placement
        if placement != "silent":
            what = f"{op} runs on {self}, and an input is on {handle.device}"
            if placement == "explicit":
                raise InvalidArgumentError(
                    f'{what}: with placement="explicit", copy it with to_device() first'
                )
            warn(f"{what}: copying it between workers", UserWarning)

    def _put(self, executor: Executor | None, array: Array, dtype: DType) -> Handle:
        return put(self, executor or self._context.default_executor, array, dtype)

    def _put_all(
        self, executor: Executor | None, arrays: Sequence[tuple[Array, DType]]
    ) -> Sequence[Handle]:
        return put_all(self, executor or self._context.default_executor, arrays)
