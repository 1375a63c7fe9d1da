"""Every wait for a worker's answer."""

import time
from collections.abc import Sequence
from queue import Empty, SimpleQueue
from typing import NamedTuple

from teletensor._remote.encoder import Instruction
from teletensor._remote.failures import Failures
from teletensor._remote.ids import new_ids
from teletensor._remote.lane import Lane
from teletensor._remote.link import Link
from teletensor._remote.patience import POLL_SECONDS, Patience
from teletensor._wire import worker_pb2 as pb
from teletensor._wire.errors import DeadlineExceededError, WorkerLostError


class Question(NamedTuple):
    link: Link
    opcode: int
    subject: int  # A handle or an executor.


class Waits:
    def __init__(self, reconnect_timeout: float) -> None:
        self.links: list[Link] = []
        self.failures = Failures()
        self.round_trips = 0
        self._reconnect_timeout = reconnect_timeout

    def patience(self) -> Patience:
        return Patience(self._reconnect_timeout)

    def flush(self) -> None:
        """Flushes every link, since one worker's answer may hang on another's work."""
        for link in self.links:
            link.flush()

    def ask(self, questions: Sequence[Question], timeout: float | None = None) -> list[pb.Answer]:
        """Asks all at once, and waits for all the answers."""
        arrivals: SimpleQueue[pb.Answer] = SimpleQueue()
        requests = new_ids(len(questions))
        waiting = {request: each.link for request, each in zip(requests, questions, strict=True)}
        answers: dict[int, pb.Answer] = {}
        try:
            for request, (link, opcode, subject) in zip(requests, questions, strict=True):
                link.check()
                link.requests[request] = arrivals.put
                link.post(Instruction(opcode, (request, subject)))
            self.flush()
            self.round_trips += 1
            started, patience = time.monotonic(), self.patience()
            while waiting:
                try:
                    answer = arrivals.get(timeout=POLL_SECONDS)
                except Empty:
                    patience.check(waiting.values())
                    if timeout is not None and time.monotonic() - started >= timeout:
                        raise DeadlineExceededError(f"no answer within {timeout:g} s") from None
                else:
                    answers[answer.request] = answer
                    del waiting[answer.request]
        finally:
            for request, link in waiting.items():
                link.requests.pop(request, None)
        return [answers[request] for request in requests]

    def values(self, questions: Sequence[Question], lanes: Sequence[Lane]) -> list[pb.Value]:
        """Asks for values on behalf of the executor with these lanes.

        Its ops with no output must finish too, since this is where their errors are raised.
        """
        unsettled = [(lane, lane.effects) for lane in lanes if lane.effects != lane.settled]
        fences = [Question(lane.worker.link, pb.SETTLE, lane.id) for lane, _ in unsettled]
        try:
            answers = self.ask([*questions, *fences])
        except WorkerLostError:
            for lane, effects in unsettled:
                if lane.worker.link.ended:  # Say it once, and let other workers' waits go on.
                    lane.settled = effects
            raise
        for (lane, effects), answer in zip(unsettled, answers[len(questions) :], strict=True):
            if not answer.blocked:
                lane.settled = effects
        self.failures.raise_effects(lanes)
        values = [answer.value for answer in answers[: len(questions)]]
        for value in values:
            if value.HasField("error"):
                raise self.failures.see(value.error)
        return values
