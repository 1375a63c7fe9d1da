"""The time between a worker losing a context and the client opening another there."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Protocol, cast

from teletensor._remote.link.encoder import Instruction, Item, Op
from teletensor._wire import worker_pb2 as pb

if TYPE_CHECKING:
    from teletensor._remote.link.lane import Lane

_ABOUT_A_HANDLE = {pb.FETCH, pb.DESCRIBE, pb.SUMMARIZE}
_ABOUT_AN_EXECUTOR = {pb.WAIT, pb.SETTLE, pb.FINISH}


class Outcomes(Protocol):
    def answer(self, answer: pb.Answer) -> None: ...

    def op_failed(self, lane: "Lane | None", failure: pb.Failure) -> None: ...


class Loss:
    """Stands in for the worker. It fails what needs a lost handle, and keeps the rest to be sent.

    Nothing here was ever sent, so no op runs twice. The program learns of the loss at once, even
    if the worker never comes back, and no context is opened until there is work for one.
    """

    def __init__(self, error: pb.Error, outcomes: Outcomes) -> None:
        self.error = error
        self.below = error.origin  # Each handle under this is lost, but for the survivors.
        self.survivors: set[int] = set()
        self.kept: list[Item] = []
        self.wanted = False  # There is work for a new context.
        self._outcomes = outcomes
        self._answer: Callable[[pb.Answer], None] = outcomes.answer
        self._busy: set[int] = set()  # Executors with kept ops.

    def took(self, handle: int) -> bool:
        return handle < self.below and handle not in self.survivors

    def sift(self, item: Item) -> None:
        if isinstance(item, tuple):
            keep = self._op(item)
        elif isinstance(item, list):  # A SPEND, and a PUT unless the value was uploaded.
            keep = len(item) > 1
            if keep:
                self._define(item[1].operands[0], 1)
            elif item[0].selection is not None:
                cast("Lane", item[0].selection[0]).refund(item[0].operands[0])
        elif isinstance(item, Instruction):
            keep = self._instruction(item)
        else:
            keep = item is not None and self.wanted  # A free.
        if keep:
            self.kept.append(item)
            self.wanted = True

    @contextmanager
    def holding_answers(self) -> Iterator[None]:
        held: list[pb.Answer] = []
        self._answer = held.append
        yield
        self._answer = self._outcomes.answer
        for answer in held:
            self._answer(answer)

    def fail(self, request: int) -> None:
        self._answer(pb.Answer(request=request, value=pb.Value(error=self.error)))

    def _define(self, first: int, count: int) -> None:
        self.survivors.update(range(first, first + count))

    def _op(self, op: Op) -> bool:
        selected, _, signature, _, _, id, refs = op
        lane = cast("Lane", selected)
        if lane.stopped_by is None and all(
            ref in self.survivors for ref in refs[: signature.message.inputs] if type(ref) is int
        ):
            self._define(id, len(signature.outputs))
            self._busy.add(lane.id)
            return True
        self.below = max(self.below, id + len(signature.outputs))
        lane.refund(1)
        if signature.effect or lane.stop_on_error:
            failure = pb.Failure(
                executor=lane.id, op=id, error=self.error, no_output=signature.effect
            )
            self._outcomes.op_failed(lane, failure)
        return False

    def _instruction(self, instruction: Instruction) -> bool:
        opcode, (first, *rest) = instruction.opcode, instruction.operands
        if opcode in _ABOUT_A_HANDLE and rest[0] not in self.survivors:
            self.fail(first)
        elif opcode in _ABOUT_AN_EXECUTOR and not (
            rest[0] in self._busy if rest[0] else self._busy
        ):
            self._answer(pb.Answer(request=first))
        elif opcode == pb.EXPORT and rest[0] not in self.survivors:
            self.below = max(self.below, first + 1)
        elif opcode == pb.REPLACE:
            return rest[0] in self.survivors
        elif opcode in (pb.CANCEL, pb.CLEAR, pb.PROFILE, pb.REDIRECT, pb.RESTORE):
            return self.wanted
        else:
            if opcode in (pb.EXPORT, pb.IMPORT):
                self._define(first, 1)
            return True
        return False


def requests_in(items: list[Item]) -> set[int]:
    questions = {*_ABOUT_A_HANDLE, *_ABOUT_AN_EXECUTOR, pb.ANALYZE}
    return {
        item.operands[0]
        for item in items
        if isinstance(item, Instruction) and item.opcode in questions
    }
