"""What a context has to tell its client, and the replies that are made of it."""

import contextlib
import time
from collections import deque
from collections.abc import Callable

from teletensor._wire import codec, dtypes, worker_pb2 as pb
from teletensor._wire.bell import Bell
from teletensor._wire.dtypes import DType
from teletensor._wire.protocol import CHUNK_BYTES, MESSAGE_TARGET_BYTES
from teletensor._wire.summary import summarize
from teletensor_server.engine import private
from teletensor_server.engine.engine import Engine, explain
from teletensor_server.state.execution.executor import Executor
from teletensor_server.state.memory.slots import Slot

# Adds itself to a reply, and returns roughly how many bytes that took.
_Item = Callable[[pb.Reply], int]
_SMALL_ITEM_BYTES = 256
_SMALL_ELEMENTS = 2048
# How much that has been received may go untold, and for how long.
_UNTOLD_BYTES, _UNTOLD_SECONDS = 256 << 10, 0.05


class Outbox:
    """Queues what is to go in a link's replies. It is the listener of the link's executors.

    Any thread may post, and so may a finalizer. Encoding is left to whoever collects.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._items: deque[tuple[_Item, bool]] = deque()  # And whether it is quick to add.
        self.closing = False  # Then a loop counts as blocked, since it may never end.
        self._settling: dict[int, dict[Executor, Slot]] = {}
        self._received: deque[int] = deque()
        self._received_bytes, self._received_at = 0.0, 0.0
        self.bell = Bell()
        self.muted = False  # Posts ring no bell, as the link's reader is about to collect.

    def _put(self, item: _Item, *, quick: bool = False) -> None:
        self._items.append((item, quick))
        if not self.muted:
            self.bell.ring()

    @property
    def has_items(self) -> bool:
        return bool(self._items)

    @property
    def backlog(self) -> int:
        """The number of items to send, and of requests that wait to be settled."""
        return len(self._items) + len(self._settling)

    def op_failed(self, failure: pb.Failure) -> None:
        self._post(lambda reply: reply.failures.append(failure))

    def credit_returned(self, executor: Executor) -> None:
        self._post(
            lambda reply: reply.progress.add(executor=executor.id, returned=executor.returned)
        )

    def import_report(self, report: pb.ImportReport) -> None:
        """Tells the client that an import's source is out of reach, or is no longer needed."""
        self._post(lambda reply: reply.imports.append(report))

    def received(self, id: int, size: float) -> None:
        """Tells the client that a RECEIVE or a COLLECT of `size` bytes has ended well.

        The client then only frees the offers. For small ones that can wait for the next reply.
        """
        is_first = not self._received
        self._received.append(id)
        self._received_bytes += size
        if self._received_bytes > _UNTOLD_BYTES:
            self._received_bytes = 0
            self._post(lambda _: None)
        elif is_first:
            self._received_at = time.monotonic()
            self.bell.ring()  # So that the writer starts to tick.

    def answer(self, request: int, blocked: bool = False) -> None:
        """Answers a request that only waited."""
        clock = time.time_ns()
        self._post(lambda reply: reply.answers.add(request=request, blocked=blocked, clock=clock))

    def timed(self, timings: pb.Timings) -> None:
        def add(reply: pb.Reply) -> int:
            reply.timings.append(timings)
            return timings.ByteSize()

        self._put(add)

    def answer_in_full(self, request: int, answer: pb.Answer) -> None:
        """Answers a request with a message that has been made already."""

        def add(reply: pb.Reply) -> int:
            answer.request = request
            reply.answers.append(answer)
            return answer.ByteSize()

        self._put(add)

    def answer_with(self, request: int, opcode: int, slot: Slot) -> None:
        """Answers a request about a finished slot, and then gives up one hold on that slot."""

        def add(reply: pb.Reply) -> int:
            size = self._fill(reply.answers.add(request=request).value, opcode, slot)
            slot.holds -= 1
            return _SMALL_ITEM_BYTES + size

        self._put(add, quick=opcode == pb.DESCRIBE or (opcode == pb.FETCH and _is_small(slot)))

    def settle(self, request: int, ends: dict[Executor, Slot]) -> None:
        """Answers when each executor has reached its slot, or is blocked."""
        self._settling[request] = ends
        for slot in ends.values():
            slot.when_done(lambda _: self._answer_if_settled(request))
        self._answer_if_settled(request)
        if request in self._settling:
            self.bell.ring()  # So that the writer starts to look for blocked executors.

    def _answer_if_settled(self, request: int) -> None:
        unfinished = [
            each for each, slot in self._settling.get(request, {}).items() if not slot.done
        ]
        if (
            all(each.blocked or (self.closing and each.looping) for each in unfinished)
            and self._settling.pop(request, None) is not None
        ):
            self.answer(request, blocked=bool(unfinished))

    @property
    def needs_ticks(self) -> bool:
        """Whether `collect` may have something later, though nothing more is posted."""
        return bool(self._settling or self._received)

    def collect(self, *, quick_only: bool) -> pb.Reply | None:
        """Makes a reply of what has been posted. `quick_only` stops before a slow item."""
        for request in self._settling.copy():
            self._answer_if_settled(request)
        is_due = self._received and time.monotonic() - self._received_at > _UNTOLD_SECONDS
        if not (self._items or is_due):
            return None
        reply, size = pb.Reply(), 0
        while self._items and size < MESSAGE_TARGET_BYTES:
            try:
                if quick_only:
                    item, is_quick = self._items[0]
                    if not is_quick:
                        break
                item, _ = self._items.popleft()
            except IndexError:  # The context has ended.
                break
            size += item(reply)
        if self._received:  # Last, so as to include all that ended before an answer was made.
            with contextlib.suppress(IndexError):
                while True:
                    reply.received.append(self._received.popleft())
            self._received_bytes = 0
        return reply if size or reply.received else None

    def discard(self) -> None:
        self._items.clear()
        self._settling.clear()
        self._received.clear()

    def _post(self, add: Callable[[pb.Reply], object]) -> None:
        """Posts an item that is small, and quick to encode."""

        def item(reply: pb.Reply) -> int:
            add(reply)
            return _SMALL_ITEM_BYTES

        self._put(item, quick=True)

    def _fill(self, value: pb.Value, opcode: int, slot: Slot) -> int:
        """Writes the answer into `value`, and returns its size."""
        error = slot.error
        if error is None:
            try:
                dtype, shape = slot.describe()
                value.dtype = dtype._code
                value.shape.extend(shape)
                if opcode == pb.SUMMARIZE:
                    slot = slot.readable()
                    value.summary = (
                        self._engine.summarize(slot.value)
                        if slot.array is None
                        else summarize(slot.lend())
                    )
                    return len(value.summary)
                return self._attach_data(value, slot, dtype, shape) if opcode == pb.FETCH else 0
            except Exception as raised:
                error = explain(raised)
        value.CopyFrom(pb.Value(error=error))
        return value.ByteSize()

    def _attach_data(
        self, value: pb.Value, slot: Slot, dtype: DType, shape: tuple[int, ...]
    ) -> int:
        """Adds the tensor's bytes if they fit in a reply, or else their size for a download."""
        # A large tensor is not read here: on a GPU that would be a copy, and Download makes one.
        size = codec.least_size(dtype, shape)
        if size <= CHUNK_BYTES:
            slot = slot.readable()
            array = self._engine.elements(slot.value, dtype) if slot.array is None else slot.array
            size = codec.wire_size(array, dtype)
            if size <= CHUNK_BYTES:
                value.data = codec.encode(array, dtype)
                return size
        value.bulk_size = size
        return 0


def _is_small(slot: Slot) -> bool:
    if slot.error is not None:
        return True
    array, tensor = slot.array, slot.tensor
    return slot.count <= _SMALL_ELEMENTS and (
        array is not None
        or (tensor is not None and private.dtype_code(tensor) != dtypes.string._code)
    )
