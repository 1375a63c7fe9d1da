"""Turns a batch's instructions into work for executors. docs/protocol.md lists them."""

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import countOf

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.errors import InvalidArgumentError, ResourceExhaustedError, error_class
from teletensor_server.engine.graph_tasks import run_task
from teletensor_server.frontends.native.copies import Collect, CopyInstructions, check_secrets
from teletensor_server.frontends.native.definitions import Definitions, load_value
from teletensor_server.frontends.native.outbox import Outbox
from teletensor_server.policy.limits import (
    CREDIT,
    MAX_HANDLES,
    MAX_QUEUED,
    MAX_REQUESTS,
)
from teletensor_server.state.context import Context
from teletensor_server.state.execution import writes
from teletensor_server.state.execution.executor import Executor
from teletensor_server.state.execution.ops import Marker
from teletensor_server.state.execution.timings import after_timing
from teletensor_server.state.handles import Loss
from teletensor_server.state.journal import CallSite
from teletensor_server.state.memory.places import Place
from teletensor_server.state.memory.slots import Numbers, Slot

_NO_SITE = CallSite(pb.Site())
_NO_BATCH = pb.Batch()
_MAX_LOSSES = 64
_MOST_OPS_TOLD = 3


class BatchReader:
    """Applies one link's batches to its context, under the context's lock.

    Nothing here waits for an op. A bad value or an unknown handle fails what depends on it. A batch
    that cannot be parsed raises.
    """

    def __init__(
        self, context: Context, outbox: Outbox, definitions: Definitions, copies: CopyInstructions
    ) -> None:
        self._context = context
        self._outbox = outbox
        self._handles = context.handles
        self._definitions, self._copies = definitions, copies
        self._timed = False
        self._unanswered: set[object] = set()
        self._batch = _NO_BATCH
        self._selected: tuple[Executor, Place] | None = None
        self._touched: set[Executor] = set()  # Those that this batch has given work.
        self._asked = False  # This batch asks for something that is not there yet.
        # Its thread starts with its first task.
        self._graph_thread = ThreadPoolExecutor(1, "graphs")
        context.on_end.append(self._release)
        # Opcode: what runs it, and how many operands it takes.
        self._instructions: dict[int, tuple[Callable[..., None], int]] = {
            pb.SELECT: (self._select, 3),
            pb.PUT: (self._put, 2),
            pb.SPEND: (self._spend, 1),
            pb.EXPORT: (self._export, 3),
            pb.IMPORT: (self._import, 2),
            pb.CANCEL: (self._cancel, 1),
            pb.CLEAR: (self._clear, 1),
            pb.FETCH: (partial(self._ask, pb.FETCH), 2),
            pb.DESCRIBE: (partial(self._ask, pb.DESCRIBE), 2),
            pb.SUMMARIZE: (partial(self._ask, pb.SUMMARIZE), 2),
            pb.WAIT: (self._wait, 2),
            pb.SETTLE: (self._settle, 2),
            pb.ANALYZE: (self._analyze, 2),
            pb.PROFILE: (self._profile, 1),
            pb.REDIRECT: (self._redirect, 2),
            pb.HALT: (self._halt, 1),
            pb.FINISH: (self._finish, 2),
            pb.REPLACE: (self._replace, 5),
            pb.RESTORE: (self._restore, 1),
            pb.OFFER: (self._copies.offer, 4),
            pb.RECEIVE: (self._copies.receive, 3),
            pb.COLLECT: (self._collect, len(Collect._fields)),
            pb.ABANDON: (self._abandon, 2),
            pb.ACTIVITY: (self._tell_activity, 2),
        }

    def apply(self, batch: pb.Batch) -> tuple[set[Executor], bool]:
        """Applies a batch. Returns the executors to start, and whether the client is waiting.

        They start after the frees are in place, so each intermediate dies with its last reader.
        """
        self._batch, self._selected, self._asked = batch, None, False
        try:
            self._definitions.add(batch)
            for route in batch.routes:
                check_secrets(route.sources)
            if batch.losses:
                self._note_losses(batch)
            code = batch.code[:]
            position = 0
            while position < len(code):
                if code[position] < 0:  # An opcode. A signature's id is never negative.
                    position = self._instruction(code, position)
                else:
                    position = self._ops(code, position)
            if batch.frees:
                self._context.free(batch.frees[:])
            for id in batch.dropped_signatures:
                self._definitions.kernels.pop(id, None)
            self._context.meter.account.count_handles(len(self._handles.slots))
            self._check_limits()
            if self._asked:
                self._context.arrivals.note_awaited()
            self._context.arrivals.note_batch()
        finally:
            self._batch = _NO_BATCH
            self._copies.end_batch()
        touched, self._touched = self._touched, set()
        return touched, self._asked

    def _check_limits(self) -> None:
        """Raises if too much is queued or held. A client that heeds credit and errors is safe."""
        for executor in self._touched:
            _check_count(len(executor.queue), "ops queued on one executor", MAX_QUEUED)
        _check_count(len(self._handles.slots), "handles", 2 * MAX_HANDLES)
        waiting = self._outbox.backlog + len(self._unanswered)
        _check_count(waiting, "unanswered requests", MAX_REQUESTS)

    def _note_losses(self, batch: pb.Batch) -> None:
        kept = pb.Batch(losses=batch.losses[-_MAX_LOSSES:])  # The original would keep the batch.
        self._handles.losses = [Loss(each.below, each.error) for each in kept.losses]

    def _ops(self, code: list[int], position: int) -> int:
        """Queues the run of ops at `position`, and returns where it ends."""
        executor, place = self._selection()
        context, kernels, sites = self._context, self._definitions.kernels, self._definitions.sites
        slots, append, token = self._handles.slots, executor.queue.append, executor.token
        size, find = len(code), slots.__getitem__
        while position < size and (word := code[position]) >= 0:
            try:
                kernel = kernels[word]
            except KeyError:
                raise InvalidArgumentError(f"unknown signature {word}") from None
            start, count = position + 3, kernel.inputs
            position = start + count
            if position + kernel.immediates > size:
                raise InvalidArgumentError(f"the batch ends inside a {kernel.op} op")
            id = code[start - 1]
            try:
                if count == 2:  # Most are, and a comprehension costs a call.
                    inputs = [slots[code[start]], slots[code[start + 1]]]
                else:
                    inputs = [*map(find, code[start:position])]
            except KeyError:
                inputs = [context.handles.find(handle) for handle in code[start:position]]
            for slot in inputs:
                slot.holds += 1
            if kernel.immediates:
                inputs.append(numbers := Numbers())
                numbers.array = code[position : (position := position + kernel.immediates)]
            target: object
            if kernel.plain:
                target = slots[id] = made = Slot()
                if kernel.is_write:
                    made.restorable, executor.writes.last = True, weakref.ref(made)
            else:
                target = extras = context.resource_table.extras_for(
                    executor, kernel, place.local, inputs, id
                )
                slots.update(enumerate(extras.outputs, id))
            site = sites.get(code[start - 2], _NO_SITE)
            append((kernel, place, inputs, target, id, site, token))
        context.arrivals.last_op = id
        return position

    def _instruction(self, code: list[int], position: int) -> int:
        """Carries out the instruction at `position`, which is no op, and returns where it ends."""
        opcode = -code[position]
        if opcode not in self._instructions:
            raise InvalidArgumentError(f"unknown opcode {opcode}")
        run, count = self._instructions[opcode]
        operands = code[position + 1 : position + 1 + count]
        if len(operands) < count or min(operands) < 0:
            raise InvalidArgumentError(f"{pb.Opcode.Name(opcode)} has bad operands: {operands}")
        run(*operands)
        return position + 1 + count

    def _selection(self) -> tuple[Executor, Place]:
        if self._selected is None:
            raise InvalidArgumentError("a batch must SELECT an executor before it queues work")
        return self._selected

    def _select(self, id: int, stop_on_error: int, device: int) -> None:
        self._context.engine.device(device)
        executor = self._context.executor(id, self._outbox)
        executor.stop_on_error = bool(stop_on_error)
        executor.time_ops(self._timed)
        self._selected = executor, self._context.places[device]
        self._touched.add(executor)

    def _value(self, index: int) -> pb.Value:
        if index >= len(self._batch.values):
            raise InvalidArgumentError(f"the batch has no value {index}")
        return self._batch.values[index]

    def _put(self, handle: int, index: int) -> None:
        value, (executor, place) = self._value(index), self._selection()
        slot = load_value(self._context, Slot(), value, place.local)
        if slot.error is not None and error_class(slot.error.code) is ResourceExhaustedError:
            # It has overtaken this batch's frees and the queued ops, which may make room.
            slot, value = Slot(), pb.Value(dtype=value.dtype, shape=value.shape, data=value.data)
            executor.queue.append(
                Marker(partial(load_value, self._context, slot, value, place.local))
            )
        self._handles.slots[handle] = slot

    def _spend(self, amount: int) -> None:
        executor, _ = self._selection()
        executor.queue.append(Marker(credit=min(amount, CREDIT)))

    def _ticket(self, index: int) -> pb.Ticket:
        if index >= len(self._batch.tickets):
            raise InvalidArgumentError(f"the batch has no ticket {index}")
        ticket = self._batch.tickets[index]
        check_secrets([ticket])
        return ticket

    def _export(self, handle: int, source: int, index: int) -> None:
        self._copies.export(handle, source, self._ticket(index).secret)

    def _import(self, handle: int, index: int) -> None:
        self._copies.import_(handle, self._ticket(index))

    def _redirect(self, handle: int, index: int) -> None:
        self._copies.redirect(handle, self._ticket(index))

    def _abandon(self, handle: int, index: int) -> None:
        self._copies.abandon(handle, self._value(index).error)

    def _collect(self, *operands: int) -> None:
        self._copies.collect(Collect(*operands), self._one_op)

    def _one_op(self, code: list[int]) -> None:
        kernel = self._definitions.kernels.get(code[0])
        if kernel is not None and (kernel.inputs + 3 != len(code) or kernel.immediates):
            raise InvalidArgumentError(f"COLLECT cannot give {kernel.op} {len(code) - 3} inputs")
        self._ops(code, 0)

    def _executors(self, id: int) -> list[Executor]:
        """Returns the executor with this id, if there is one, or all of them for 0."""
        executors = self._context.executors
        if id == 0:
            return list(executors.values())
        return [executors[id]] if id in executors else []

    def _cancel(self, id: int) -> None:
        for executor in self._executors(id):
            executor.cancel("its executor was cancelled")

    def _clear(self, id: int) -> None:
        for executor in self._executors(id):
            executor.clear()

    def _halt(self, id: int) -> None:
        if not self._handles.losses:
            raise InvalidArgumentError("HALT needs a loss")
        for executor in self._executors(id):
            executor.halt(self._handles.losses[-1].error)

    def _replace(self, id: int, handle: int, old: int, side: int, began: int) -> None:
        """Notes that `handle` is the result of a write to `old`, so that it can be undone."""
        executor, slots = self._context.executors.get(id), self._handles.slots
        if executor is not None and handle in slots and old in slots and handle > old:
            operand = self._handles.find(side) if side else None
            executor.writes.begin(slots[handle], slots[old], operand, handle, began)

    def _restore(self, origin: int) -> None:
        writes.restore(self._handles.slots, origin)

    def _ask(self, opcode: int, request: int, handle: int) -> None:
        self._ask_about(opcode, request, self._handles.find(handle))

    def _ask_about(self, opcode: int, request: int, slot: Slot) -> None:
        """Answers a FETCH, DESCRIBE or SUMMARIZE once the slot is done."""
        slot.holds += 1
        if slot.done:
            self._outbox.answer_with(request, opcode, slot)
            return

        def answer(done: Slot) -> None:
            self._unanswered.discard(mark)
            after_timing(partial(self._outbox.answer_with, request, opcode, done))

        self._asked = True
        self._unanswered.add(mark := object())
        slot.when_done(answer)
        if slot.source is not None:  # An import that no op may ever need.
            threading.Thread(target=slot.wait, args=(self._context.lifetime,), daemon=True).start()

    def _wait(self, request: int, id: int) -> None:
        """Answers once the executors have finished what is queued now."""
        executors = self._executors(id)
        marker = self._end_of_wait(request, len(executors))
        for executor in executors:
            executor.queue.append(marker)
        self._touched.update(executors)
        self._asked = True

    def _end_of_wait(self, request: int, executors: int) -> Marker:
        """Makes a marker that answers a WAIT when so many executors have reached it."""
        remaining = list(range(executors))

        def finished() -> None:
            if remaining.pop() == 0:
                self._outbox.answer(request)

        if not executors:
            self._outbox.answer(request)
        return Marker(finished, purpose=(pb.WAIT, request))

    def _settle(self, request: int, id: int) -> None:
        """Answers once the executors' writes and ops with no output are done, or are blocked."""
        ends = {each: end for each in self._executors(id) if (end := each.end_of_effects())}
        self._context.arrivals.note_awaited()
        if id == 0:  # Only a close settles them all.
            self._outbox.closing = True
        self._outbox.settle(request, ends)

    def _finish(self, request: int, id: int) -> None:
        """Answers once the executors have finished what is queued now, or are blocked."""
        ends = {each: Slot() for each in self._executors(id)}
        for executor, end in ends.items():
            executor.queue.append(Marker(partial(end.succeed, None), purpose=(pb.FINISH, request)))
        self._touched.update(ends)
        self._context.arrivals.note_awaited()
        self._outbox.settle(request, ends)

    def _tell_activity(self, request: int, id: int) -> None:
        """Answers with what the executors are running now, and how much waits behind that."""
        executors = self._executors(id)
        running = [*filter(None, (each.running_op for each in executors))][:_MOST_OPS_TOLD]
        text = f"is running {' and '.join(running)}" if running else "is waiting for an input"
        # Counted in C, as the executors' threads take from the queues meanwhile.
        if count := sum(countOf(map(type, each.queue), tuple) for each in executors):
            text += f", with {count:,} more op{'s' * (count > 1)} queued"
        self._outbox.answer_in_full(request, pb.Answer(value=pb.Value(summary=text)))

    def _profile(self, timed: int) -> None:
        self._timed = bool(timed)
        if self._selected is not None:
            executor, _ = self._selected
            executor.time_ops(self._timed)

    def _analyze(self, request: int, index: int) -> None:
        if index >= len(self._batch.tasks):
            raise InvalidArgumentError(f"the batch has no task {index}")
        self._run_task(request, self._batch.tasks[index])

    def _run_task(self, request: int, task: pb.GraphTask) -> None:
        """Runs a graph task on a thread of its own, and answers with the result."""
        engine, outbox = self._context.engine, self._outbox
        self._unanswered.add(mark := object())
        work = self._graph_thread.submit(
            lambda: outbox.answer_in_full(request, run_task(engine, task))
        )
        work.add_done_callback(lambda _: self._unanswered.discard(mark))

    def _release(self) -> None:
        self._graph_thread.shutdown(wait=False, cancel_futures=True)
        self._definitions.kernels.clear()


def _check_count(count: int, what: str, limit: int) -> None:
    if count > limit:
        raise ResourceExhaustedError(f"it has {count} {what}, over the limit of {limit}")
