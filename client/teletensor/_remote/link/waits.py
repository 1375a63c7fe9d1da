"""Every wait for a worker's answer."""

from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue
from typing import NamedTuple

from teletensor._remote.cluster.options import check_seconds
from teletensor._remote.link.encoder import Instruction
from teletensor._remote.link.failures import Failures
from teletensor._remote.link.ids import new_ids
from teletensor._remote.link.lane import Lane
from teletensor._remote.link.link import Link
from teletensor._remote.link.reconnect import POLL_SECONDS, Patience
from teletensor._remote.link.stalls import recorded, recorders
from teletensor._wire import worker_pb2 as pb
from teletensor._wire.errors import DeadlineExceededError, UnavailableError

_KINDS: dict[int, str] = {
    pb.FETCH: "fetch",
    pb.DESCRIBE: "shape",
    pb.SUMMARIZE: "print",
    pb.WAIT: "sync",
    pb.ANALYZE: "graph",
}


class Question(NamedTuple):
    link: Link
    opcode: int
    subject: int | pb.GraphTask  # A handle, an executor or a task.


class Waits:
    def __init__(self, reconnect_timeout: float) -> None:
        self.links: list[Link] = []
        self.filling: set[Link] = set()
        self.failures = Failures()
        self.round_trips = 0
        self._reconnect_timeout = reconnect_timeout

    def patience(self, *, quiet: bool = False) -> Patience:
        return Patience(self._reconnect_timeout, quiet)

    def flush(self) -> None:
        """Flushes every link, since one worker's answer may hang on another's work."""
        for link in self.links:
            link.flush()

    def ask(self, questions: Sequence[Question], timeout: float | None = None) -> list[pb.Answer]:
        """Asks all at once, and waits for all the answers."""
        inquiry = Inquiry(self, questions, timeout=timeout)
        inquiry.wait()
        return inquiry.answers()

    def finish(
        self, questions: Sequence[Question], lanes: Sequence[Lane], timeout: float | None = None
    ) -> None:
        """Asks WAITs that cover `lanes`. It raises if a worker loses the ops meanwhile."""
        effects = [lane.effects for lane in lanes]
        answers = self.ask(questions, timeout)
        for lane, count in zip(lanes, effects, strict=True):
            lane.settled = max(lane.settled, count)
        for answer in answers:
            if answer.value.HasField("error"):
                self.failures.raise_effects(lanes)
                raise self.failures.see(answer.value.error)

    def values(self, questions: Sequence[Question], lanes: Sequence[Lane]) -> list[pb.Value]:
        inquiry = Inquiry(self, questions, lanes)
        inquiry.wait()
        return inquiry.values()


class Inquiry:
    """Questions asked together, on behalf of the executor with `lanes`.

    Its ops with no output must finish too, since this is where their errors are raised.
    """

    def __init__(
        self,
        waits: Waits,
        questions: Sequence[Question],
        lanes: Sequence[Lane] = (),
        timeout: float | None = None,
    ) -> None:
        self._waits = waits
        self._lanes = lanes
        self._timeout = check_seconds("timeout", timeout)
        self._patience = waits.patience()
        self._unsettled = [(lane, lane.effects) for lane in lanes if lane.effects != lane.settled]
        fences = [Question(lane.worker.link, pb.SETTLE, lane.id) for lane, _ in self._unsettled]
        every = [*questions, *fences]
        self._questions = dict(zip(new_ids(len(every)), every, strict=True))
        self._asked = len(questions)
        self._answers: dict[int, pb.Answer] = {}

    @property
    def done(self) -> bool:
        return len(self._answers) == len(self._questions)

    @property
    def pause(self) -> float:
        """How long to wait before the next `check`."""
        if self._timeout is None:
            return POLL_SECONDS
        return max(min(POLL_SECONDS, self._timeout - self._patience.clock.read()), 0)

    def post(self, deliver: Callable[[pb.Answer], None]) -> None:
        """`deliver` is called on a link's reader, and must pass each answer on to `take`."""
        for request, (link, opcode, subject) in self._questions.items():
            if link.ended is not None:
                self.check()
            link.requests[request] = deliver
            if isinstance(subject, int):
                link.post(Instruction(opcode, (request, subject)))
            else:
                link.post(Instruction(opcode, (request,), task=subject))
        self._waits.flush()
        self._waits.round_trips += bool(self._questions)

    def take(self, answer: pb.Answer) -> None:
        self._answers[answer.request] = answer

    def check(self) -> None:
        """Raises if the answers are not going to come, or not in time."""
        try:
            self._patience.check(
                each.link
                for request, each in self._questions.items()
                if request not in self._answers
            )
        except UnavailableError:
            for lane, effects in self._unsettled:
                # Say it once, and let waits on other workers go on.
                if lane.worker.link.ended or lane.worker.link.down:
                    lane.settled = effects
            raise
        self.check_time()

    def check_time(self) -> None:
        if self._timeout is not None and self._patience.clock.read() >= self._timeout:
            raise DeadlineExceededError(f"the value did not come within {self._timeout:g} s")

    def abandon(self) -> None:
        for request, question in self._questions.items():
            question.link.requests.pop(request, None)

    def wait(self) -> None:
        if recorders and self._questions:
            recorded(_KINDS.get(next(iter(self._questions.values())).opcode), self._wait)
        else:
            self._wait()

    def _wait(self) -> None:
        arrivals: SimpleQueue[pb.Answer] = SimpleQueue()
        try:
            self.post(arrivals.put)
            while not self.done:
                try:
                    self.take(arrivals.get(timeout=self.pause))
                except Empty:
                    self.check()
        except BaseException:
            self.abandon()
            raise

    def answers(self) -> list[pb.Answer]:
        return [self._answers[request] for request in self._questions]

    def values(self) -> list[pb.Value]:
        """Raises the executor's failed effects, and then the first value that is an error."""
        answers, failures = self.answers(), self._waits.failures
        for (lane, effects), answer in zip(self._unsettled, answers[self._asked :], strict=True):
            if not answer.blocked:
                lane.settled = effects
        failures.raise_effects(self._lanes)
        values = [answer.value for answer in answers[: self._asked]]
        for value in values:
            if value.HasField("error"):
                raise failures.see(value.error)
        return values
