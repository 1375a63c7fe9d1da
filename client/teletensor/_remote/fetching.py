"""Reading values, shapes and summaries from workers."""

from collections.abc import Sequence

from teletensor._core.handle import Handle
from teletensor._remote.handles import RemoteHandle
from teletensor._remote.lane import Lane
from teletensor._remote.waits import Question, Waits
from teletensor._remote.worker import Worker
from teletensor._wire import codec, dtypes
from teletensor._wire import worker_pb2 as pb
from teletensor._wire.codec import Array
from teletensor._wire.errors import DeadlineExceededError, InvalidTypeError
from teletensor._wire.summary import MAX_BYTES, cut, summarize

_REPR_SECONDS = 3.0


def _question(opcode: int, handle: RemoteHandle) -> Question:
    return Question(handle.device._link, opcode, handle.ref)


def fetch(waits: Waits, lanes: Sequence[Lane], handles: Sequence[Handle]) -> list[Array]:
    arrays: dict[Handle, Array] = {}
    remote = []
    for handle in handles:
        if handle.dtype._kind == "opaque":
            raise InvalidTypeError(
                f"a {handle.dtype} tensor cannot be fetched; only ops can use it"
            )
        if isinstance(handle, RemoteHandle):
            remote.append(handle)
        elif handle.value is not None:
            arrays[handle] = handle.value.copy()
    large: dict[Worker, dict[RemoteHandle, int]] = {}
    values = waits.values([_question(pb.FETCH, each) for each in remote], lanes) if remote else []
    for handle, value in zip(remote, values, strict=True):
        handle.shape = shape = tuple(value.shape)
        if value.bulk_size:
            large.setdefault(handle.device._worker, {})[handle] = value.bulk_size
        else:
            # The copy is writable, and lets go of the reply.
            arrays[handle] = codec.decode(value.data, dtypes.from_code(value.dtype), shape).copy()
    for worker, sizes in large.items():
        downloaded = worker.bulk.download([handle.ref for handle in sizes], sum(sizes.values()))
        arrays.update(zip(sizes, downloaded, strict=True))
    return [arrays[handle] for handle in handles]


def learn_shape(waits: Waits, lanes: Sequence[Lane], handle: Handle) -> None:
    if isinstance(handle, RemoteHandle):
        handle.shape = tuple(waits.values([_question(pb.DESCRIBE, handle)], lanes)[0].shape)


def summary(waits: Waits, handle: Handle) -> str:
    """The values in short, or why there are none. It neither raises nor waits for long."""
    try:
        if not isinstance(handle, RemoteHandle):
            return "<no value>" if handle.value is None else summarize(handle.value)
        value = waits.ask([_question(pb.SUMMARIZE, handle)], _REPR_SECONDS)[0].value
        if value.HasField("error"):
            return _shown(waits.failures.see(value.error))
        handle.shape = tuple(value.shape)
        return value.summary
    except DeadlineExceededError:
        return "<pending>"
    except Exception as error:
        return _shown(error)


def _shown(error: Exception) -> str:
    return f"<{type(error).__name__}: {cut(str(error), MAX_BYTES)}>"
