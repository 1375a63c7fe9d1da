"""Reads a context's batches, and keeps track of what they leave open for its snapshots."""

from collections import Counter
from typing import NamedTuple

from teletensor._wire import worker_pb2 as pb
from teletensor_server.durable import state_pb2 as sp
from teletensor_server.durable.context import DurableContext
from teletensor_server.durable.copies import DurableCopies
from teletensor_server.durable.queued_work import NotNow, QueueReader, QueueWriter, waits_in
from teletensor_server.durable.replaying import ReplayingExecutor
from teletensor_server.durable.slot_graphs import Decoder, Encoder
from teletensor_server.durable.traits import traits_of
from teletensor_server.engine.kernels import Kernel
from teletensor_server.frontends.native.batches import BatchReader
from teletensor_server.frontends.native.definitions import Definitions
from teletensor_server.frontends.native.outbox import Outbox
from teletensor_server.peers.connections import Peers
from teletensor_server.state.execution.ops import Marker
from teletensor_server.state.memory.slots import Slot


class _Definitions(Definitions):
    """Gives each kernel its traits."""

    _context: DurableContext

    def make_kernel(self, signature: pb.Signature) -> Kernel:
        kernel = super().make_kernel(signature)
        kernel.traits = traits_of(self._context.engine, signature)
        if kernel.traits.is_recorded:  # So that nothing fuses it, or runs it the short way.
            kernel.plain = kernel.quick = False
            kernel.host = kernel.add_to_graph = None
        if signature.op.startswith("Shared."):
            self._context.ledger.join_shared()
        return kernel

    def as_batch(self) -> pb.Batch:
        """Returns a batch that defines the same, but for the constants, which are slots."""
        batch = pb.Batch(routes=self.routes.values())
        batch.signatures.extend(each.traits.signature for each in self.kernels.values())
        for id, site in self.sites.items():
            batch.sites.append(site.message)
            batch.sites[-1].id = id
        for below, error in self._context.handles.losses:
            batch.losses.add(below=below, error=error)
        return batch


class _Question(NamedTuple):
    opcode: int
    slot: Slot | None = None
    executor: int = 0
    task: pb.GraphTask | None = None


class DurableReader(BatchReader):
    """Keeps each request until its answer is in a reply. A replay skips those that have been."""

    _context: DurableContext
    _definitions: _Definitions
    _copies: DurableCopies

    def __init__(self, context: DurableContext, outbox: Outbox, peers: Peers) -> None:
        definitions = _Definitions(context)
        copies = DurableCopies(context, outbox, peers, definitions.routes, context.ledger)
        super().__init__(context, outbox, definitions, copies)
        self.questions: dict[int, _Question] = {}
        self.answered: Counter[int] = Counter()  # In the replies of the log that is being applied.
        context.on_end.append(self.questions.clear)

    def _is_open(self, request: int, question: _Question) -> bool:
        """Notes a request, unless the last engine answered it."""
        if self.answered and self.answered[request]:
            self.answered[request] -= 1
            return False
        self.questions[request] = question
        return True

    def _ask_about(self, opcode: int, request: int, slot: Slot) -> None:
        if self._is_open(request, _Question(opcode, slot)):
            super()._ask_about(opcode, request, slot)

    def _wait(self, request: int, id: int) -> None:
        if self._is_open(request, _Question(pb.WAIT)):
            super()._wait(request, id)

    def _settle(self, request: int, id: int) -> None:
        if self._is_open(request, _Question(pb.SETTLE, executor=id)):
            super()._settle(request, id)

    def _finish(self, request: int, id: int) -> None:
        if self._is_open(request, _Question(pb.FINISH, executor=id)):
            super()._finish(request, id)

    def _tell_activity(self, request: int, id: int) -> None:
        if self._is_open(request, _Question(pb.ACTIVITY, executor=id)):
            super()._tell_activity(request, id)

    def _run_task(self, request: int, task: pb.GraphTask) -> None:
        if self._is_open(request, _Question(pb.ANALYZE, task=task)):
            super()._run_task(request, task)

    def _cancel(self, id: int) -> None:
        if not self._context.ledger.is_loading:
            super()._cancel(id)
            return
        for executor in self._executors(id):  # The log says which ops it came in time for.
            assert isinstance(executor, ReplayingExecutor)
            executor.note_cancel_instruction()

    def _check_limits(self) -> None:
        try:
            super()._check_limits()
        except MemoryError:
            if not self._context.is_replaying:  # Or the queues have ops that had run, too.
                raise

    # ---- Snapshots ----

    def save(self, into: sp.Context, encoder: Encoder) -> None:
        """Describes the definitions and all unfinished work. The executors have stopped."""
        into.definitions.CopyFrom(self._definitions.as_batch())
        into.timed = self._timed
        filled = self._copies.save(into, encoder)
        queues = QueueWriter(self._context, into, encoder)
        for executor in self._context.durable_executors():
            queues.add(executor)
        for request, (opcode, slot, id, task) in self.questions.items():
            number = encoder.number(slot)
            into.questions.add(opcode=opcode, request=request, slot=number, executor=id, task=task)
        if not encoder.pending <= {*filled, *queues.filled}:
            raise NotNow("a write is being undone")

    def restore(self, saved: sp.Context, slots: Decoder) -> None:
        self._definitions.add(saved.definitions)
        self._note_losses(saved.definitions)
        self._timed, counts = saved.timed, waits_in(saved.executors)
        waits: dict[int, Marker] = {
            each.request: self._end_of_wait(each.request, counts[each.request])
            for each in saved.questions
            if each.opcode == pb.WAIT and self._is_open(each.request, _Question(pb.WAIT))
        }
        queues = QueueReader(self._context, saved, slots, self._kernel_again, waits)
        for each in saved.executors:
            executor = self._context.executor(each.id, self._outbox)
            assert isinstance(executor, ReplayingExecutor)
            executor.time_ops(self._timed)
            queues.fill(executor, each)
        self._copies.restore(saved, slots)
        for question in saved.questions:
            if question.slot:
                self._ask_about(question.opcode, question.request, slots[question.slot])
            elif question.opcode == pb.ANALYZE:
                self._run_task(question.request, question.task)
            elif question.opcode != pb.WAIT:
                ask, _ = self._instructions[question.opcode]
                ask(question.request, question.executor)

    def _kernel_again(self, signature: pb.Signature) -> Kernel:
        """Returns a queued op's kernel, which is the defined one unless that was dropped."""
        defined = self._definitions.kernels.get(signature.id)
        if defined is not None and defined.traits.signature == signature:
            return defined
        return self._definitions.make_kernel(signature)
