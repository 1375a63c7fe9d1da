"""Reading values, shapes and summaries from workers."""

import contextlib
from collections.abc import Callable, Sequence

import numpy as np

from teletensor._core.handle import SMALL_BYTES, Handle, Symbol
from teletensor._remote.link.ids import new_id
from teletensor._remote.link.items import AskHandle
from teletensor._remote.link.reconnect import POLL_SECONDS
from teletensor._remote.link.stalls import stall_listeners
from teletensor._remote.link.waits import (
    Inquiry,
    LinkLane,
    Question,
    Waits,
    about_executor,
    about_handle,
)
from teletensor._remote.tensors.handles import RemoteHandle
from teletensor._remote.tensors.worker import Worker
from teletensor._wire import codec, dtypes, packs, worker_pb2 as pb
from teletensor._wire.bell import Bell
from teletensor._wire.codec import Array
from teletensor._wire.errors import DeadlineExceededError, Error, InvalidTypeError
from teletensor._wire.protocol import CHUNK_BYTES, HAS_ACTIVITY, HAS_PACKS
from teletensor._wire.summary import MAX_BYTES, cut, summarize

REPR_SECONDS = 3.0
_ACTIVITY_SECONDS = 0.5
# Values under this size come as a pack if they are over it together. That costs a round trip more.
_PACK_BYTES = 4 << 20


def _question(opcode: int, handle: RemoteHandle) -> Question:
    return about_handle(handle.device._link, opcode, handle.ref)


class Fetch:
    """Fetches some handles' values. Once `inquiry` is done, `finish` gives the arrays."""

    def __init__(
        self,
        waits: Waits,
        lanes: Sequence[LinkLane],
        handles: Sequence[Handle],
        timeout: float | None,
    ) -> None:
        for handle in handles:
            if isinstance(handle, Symbol):
                raise handle.no_value()
            if handle.dtype._kind == "opaque":
                raise InvalidTypeError(
                    f"a {handle.dtype} tensor cannot be fetched; only ops can use it"
                )
        self._handles = handles
        self._remote = [handle for handle in handles if isinstance(handle, RemoteHandle)]
        self._packed = _worth_packing(self._remote)
        questions = [
            _question(pb.DESCRIBE if handle in self._packed else pb.FETCH, handle)
            for handle in self._remote
        ]
        self.inquiry = Inquiry(waits, questions, lanes if questions else (), timeout)

    @property
    def downloads(self) -> bool:
        """Whether `finish` has large values to wait for."""
        return bool(self._packed) or any(each.value.bulk_size for each in self.inquiry.answers())

    def finish(self, check: Callable[[], None] | None = None) -> list[Array]:
        """The arrays, with the large ones downloaded. `check` may raise to end a download."""
        arrays: dict[Handle, Array] = {}
        large: dict[Worker, dict[RemoteHandle, int]] = {}
        packed: dict[Worker, dict[RemoteHandle, packs.Member]] = {}
        check = check or self.inquiry.check_time
        for handle, value in zip(self._remote, self.inquiry.values(), strict=True):
            handle.shape = shape = tuple(value.shape)
            if handle in self._packed:
                member = packs.Member(dtypes.from_code(value.dtype), shape)
                packed.setdefault(handle.device._worker, {})[handle] = member
            elif value.bulk_size:
                large.setdefault(handle.device._worker, {})[handle] = value.bulk_size
            else:
                # The copy is writable, and lets go of the reply.
                arrays[handle] = codec.decode(
                    value.data, dtypes.from_code(value.dtype), shape
                ).copy()
        for worker, sizes in large.items():
            refs = [handle.ref for handle in sizes]
            downloaded = worker.bulk.download(refs, sum(sizes.values()), check)
            arrays.update(zip(sizes, downloaded, strict=True))
        for worker, members in packed.items():
            its = [*members]
            for start in range(0, len(its), packs.MAX_MEMBERS):
                group = its[start : start + packs.MAX_MEMBERS]
                refs, described = [each.ref for each in group], [members[each] for each in group]
                arrays.update(
                    zip(group, worker.bulk.download_pack(refs, described, check), strict=True)
                )
        return [arrays[each] if each in arrays else np.array(each.value) for each in self._handles]


def _worth_packing(handles: Sequence[RemoteHandle]) -> set[RemoteHandle]:
    """Picks the handles that are to come as one pack from each worker."""
    sizes: dict[Worker, dict[RemoteHandle, int]] = {}
    for handle in handles:
        if SMALL_BYTES < (size := handle.known_bytes) < _PACK_BYTES and packs.can_hold(
            handle.dtype
        ):
            sizes.setdefault(handle.device._worker, {})[handle] = size
    return {
        handle
        for worker, its in sizes.items()
        if sum(its.values()) > _PACK_BYTES and worker.link.opened.version >= HAS_PACKS
        for handle in its
    }


def fetch_one(waits: Waits, lanes: Sequence[LinkLane], handle: RemoteHandle) -> Array | None:
    """Fetches one small value in as few steps as can be, since that is the commonest wait.

    Returns None if it is not that simple, and then the caller uses `Fetch`.
    """
    link = handle.device._link
    simple = handle.dtype._in_numpy and not stall_listeners and not link.is_ended
    if not simple or any(lane.effects != lane.settled or lane.failed_effects for _, lane in lanes):
        return None
    if handle.shape is None or handle.known_bytes > CHUNK_BYTES or None in handle.shape:
        return None
    request, answers, bell, timer = new_id(), [], Bell(), None

    def deliver(answer: pb.Answer) -> None:
        answers.append(answer)
        bell.ring()

    try:
        link.requests[request] = deliver
        link.post(AskHandle(pb.FETCH, request, handle.ref))
        waits.flush()
        waits.round_trips += 1
        while not bell.wait(POLL_SECONDS):
            (timer := timer or waits.timer()).check([link])
    finally:
        link.requests.pop(request, None)
    if waits.failures.restored:
        waits.timer().mention_restarts()
    waits.failures.raise_effects([lane for _, lane in lanes])
    value = answers[0].value
    if value.HasField("error"):
        raise waits.failures.see(value.error)
    if value.bulk_size or value.dtype != handle.dtype._code:  # It is not what its rule foretold.
        return None
    return np.ndarray(value.shape, handle.dtype.dtype, value.data).copy()


def learn_shape(waits: Waits, lanes: Sequence[LinkLane], handle: Handle) -> None:
    """Waits for a handle's shape, and sets it."""
    if isinstance(handle, RemoteHandle):
        handle.shape = tuple(waits.values([_question(pb.DESCRIBE, handle)], lanes)[0].shape)


def summary(waits: Waits, handle: Handle) -> str:
    """The values in short, or why there are none. It neither raises nor waits for long."""
    try:
        if not isinstance(handle, RemoteHandle):
            return "<traced>" if handle.value is None else summarize(handle.value)
        value = waits.ask([_question(pb.SUMMARIZE, handle)], REPR_SECONDS)[0].value
        if value.HasField("error"):
            return shown(waits.failures.show(value.error))
        handle.shape = tuple(value.shape)
        return value.summary
    except DeadlineExceededError:
        return pending(waits, [handle])
    except Exception as error:
        return shown(error)


def pending(waits: Waits, handles: Sequence[Handle]) -> str:
    """What is printed in place of a value that is late. It says why, and how to stop that."""
    links = dict.fromkeys(each.device._link for each in handles if isinstance(each, RemoteHandle))
    for link in links:
        if (fault := link.status.fault) is not None:
            return f"<pending> ({link.address} is not answering: {fault.reason})"
    activity = "ops are still running"
    for link in [each for each in links if each.opened.version >= HAS_ACTIVITY][:1]:
        with contextlib.suppress(Error):
            answer = waits.ask([about_executor(link, pb.ACTIVITY)], _ACTIVITY_SECONDS)[0]
            if answer.value.summary:
                activity = f"{link.address} {answer.value.summary}"
    return f"<pending> ({activity}; ctx.cancel() stops that)"


def shown(error: Exception) -> str:
    """What is printed in place of a value that has this error."""
    return f"<{type(error).__name__}: {cut(str(error), MAX_BYTES)}>"
