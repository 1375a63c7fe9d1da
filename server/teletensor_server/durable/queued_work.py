"""Writes executors' queues into a context's snapshot, and reads them back."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from teletensor._wire import worker_pb2 as pb
from teletensor_server.durable import state_pb2 as sp
from teletensor_server.durable.executor import DurableExecutor
from teletensor_server.durable.replaying import ReplayingExecutor
from teletensor_server.durable.slot_graphs import Decoder, Encoder, copy_of
from teletensor_server.engine.kernels import Kernel
from teletensor_server.state.context import Context
from teletensor_server.state.execution.ops import Marker, Op, OpExtras, outputs_of
from teletensor_server.state.journal import CallSite
from teletensor_server.state.memory.slots import Numbers, Slot


class NotNow(Exception):
    """A snapshot cannot be taken at this moment, but soon can."""


class QueueWriter:
    """Describes executors that have stopped. `filled` are the slots that their ops are to fill."""

    def __init__(self, context: Context, into: sp.Context, encoder: Encoder) -> None:
        self._context, self._into, self._encoder = context, into, encoder
        self._kernels: dict[Kernel, int] = {}
        self._sites: dict[CallSite, int] = {}
        self.filled: list[Slot] = []

    def add(self, executor: DurableExecutor) -> None:
        number, aside = self._encoder.number, executor.copies_aside()
        into = self._into.executors.add(
            id=executor.id,
            stop_on_error=executor.stop_on_error,
            halt=executor.halted_by,
            returned=executor.returned - len(aside),  # They will be set aside again.
            retired=executor.is_retired,
            last_effect=number(executor.last_effect),
            last_write=number(executor.writes.last()),
        )
        words: list[int] = []
        for step in (*aside, *executor.unfinished(), Marker()):
            if not isinstance(step, Marker):
                self._add_op(step, words)
                continue
            if words:
                into.queue.add().ops.words.extend(words)
                words.clear()
            _add_marker(step, into)
        for new in executor.writes.unfinished:
            old, operand, handle, began, _ = new.write
            into.writes.add(
                new=number(new),
                old=number(old),
                operand=number(operand),
                handle=handle,
                began=began,
            )

    def _add_op(self, op: Op, words: list[int]) -> None:
        kernel, place, inputs, target, id, site, token = op
        if kernel not in self._kernels:
            self._kernels[kernel] = len(self._kernels)
            self._into.signatures.append(kernel.traits.signature)
        if site not in self._sites:
            self._sites[site] = len(self._sites)
            self._into.sites.append(site.message)
        encoder, outputs, device = (
            self._encoder,
            outputs_of(target),
            self._context.places.index(place),
        )
        words += id, self._kernels[kernel], self._sites[site], device, int(token.cancelled)
        words += map(encoder.with_order, inputs[: kernel.inputs])
        if kernel.immediates:
            words += inputs[-1].array
        words += map(encoder.with_order, outputs)
        self.filled += outputs
        if isinstance(target, OpExtras):
            words += encoder.number(target.finished), len(target.after)
            words += map(encoder.number, target.after)
            self.filled.append(target.finished)
        else:
            words += 0, 0


def _add_marker(marker: Marker, into: sp.Executor) -> None:
    """Describes a marker, unless something else in the snapshot will bring it back."""
    match marker.purpose:
        case None if marker.action is None:
            if marker.credit:
                into.queue.add(credit=marker.credit)
        case None:
            raise NotNow("a value is waiting for memory")
        case pb.WAIT, request:
            into.queue.add(wait=request)
        case pb.CLEAR, _:
            into.queue.add(clear=True)
        case pb.HALT, error:
            into.queue.add(halt=error)


def waits_in(executors: Iterable[sp.Executor]) -> Counter[int]:
    """Counts the executors that have yet to reach each WAIT."""
    return Counter(step.wait for each in executors for step in each.queue if step.HasField("wait"))


class QueueReader:
    """Fills executors from a snapshot. `waits` has the marker of each WAIT that needs an answer."""

    def __init__(
        self,
        context: Context,
        saved: sp.Context,
        slots: Decoder,
        make_kernel: Callable[[pb.Signature], Kernel],
        waits: dict[int, Marker],
    ) -> None:
        self._context, self._slots, self._waits = context, slots, waits
        self._kernels = [*map(make_kernel, saved.signatures)]
        self._sites = [*map(CallSite, saved.sites)]

    def fill(self, executor: ReplayingExecutor, saved: sp.Executor) -> None:
        slots = self._slots
        executor.resume(saved.returned, copy_of(saved.halt) if saved.HasField("halt") else None)
        executor.stop_on_error = saved.stop_on_error
        executor.last_effect = slots.optional(saved.last_effect)
        if saved.last_write:
            executor.writes.last = weakref.ref(slots[saved.last_write])
        for step in saved.queue:
            self._add_step(executor, step)
        for each in saved.writes:
            new, old, operand = slots[each.new], slots[each.old], slots.optional(each.operand)
            executor.writes.begin(new, old, operand, each.handle, each.began)
        if saved.retired:
            self._context.free([saved.id])

    def _add_step(self, executor: ReplayingExecutor, step: sp.Step) -> None:
        match step.WhichOneof("kind"):
            case "ops":
                words = iter(step.ops.words)
                executor.queue.extend([self._op(executor, id, words) for id in words])
            case "credit":
                executor.queue.append(Marker(credit=step.credit))
            case "wait" if step.wait in self._waits:
                executor.queue.append(self._waits[step.wait])
            case "clear":
                executor.clear()
            case "halt":
                executor.halt(copy_of(step.halt))

    def _op(self, executor: ReplayingExecutor, id: int, words: Iterator[int]) -> Op:
        signature, site, device, is_cancelled = islice(words, 4)
        kernel, slots = self._kernels[signature], self._slots
        inputs = [*map(slots.held, islice(words, kernel.inputs))]
        if kernel.immediates:
            inputs.append(numbers := Numbers())
            numbers.array = [*islice(words, kernel.immediates)]
        outputs = [slots[each] for each in islice(words, kernel.outputs)]
        finished = slots.optional(next(words))
        after = [slots[each] for each in islice(words, next(words))]
        if is_cancelled:
            executor.note_cancelled(id)
        target = outputs[0] if kernel.plain else OpExtras(outputs, after, finished or Slot())
        place = self._context.places[device]
        return kernel, place, inputs, target, id, self._sites[site], executor.token
