"""Every wait for a worker: for answers, for credit, and for a link to come back."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple

from teletensor._core.arguments import check_seconds
from teletensor._remote.link.failures import Failures
from teletensor._remote.link.ids import new_ids
from teletensor._remote.link.inbox import Inbox
from teletensor._remote.link.items import Analyze, AskExecutor, AskHandle, Instruction
from teletensor._remote.link.lane import Lane
from teletensor._remote.link.link import Link
from teletensor._remote.link.reconnect import POLL_SECONDS, ReconnectTimer
from teletensor._remote.link.stalls import recorded, stall_listeners
from teletensor._wire import worker_pb2 as pb
from teletensor._wire.bell import Bell
from teletensor._wire.errors import DeadlineExceededError, UnavailableError

_BATCH_OPS = 256  # A lane sends what it has after this many.
# What a profile calls a wait for each kind of answer.
_KINDS: dict[int, str] = {
    pb.FETCH: "fetch",
    pb.DESCRIBE: "shape",
    pb.SUMMARIZE: "print",
    pb.WAIT: "sync",
    pb.ANALYZE: "graph",
}


class LinkLane(NamedTuple):
    """A lane, with the link that it is on."""

    link: Link
    lane: Lane


class Question(NamedTuple):
    """Something to ask a worker. `about_handle`, `about_executor` and `graph_task` make one."""

    link: Link
    instruction: Callable[[int], Instruction]  # Given the id of the request.
    opcode: int


def about_handle(link: Link, opcode: int, handle: int) -> Question:
    return Question(link, lambda request: AskHandle(opcode, request, handle), opcode)


def about_executor(link: Link, opcode: int, executor: int = 0) -> Question:
    """A question about one executor, or by default about all of them."""
    return Question(link, lambda request: AskExecutor(opcode, request, executor), opcode)


def graph_task(link: Link, task: pb.GraphTask) -> Question:
    return Question(link, lambda request: Analyze(request, task), pb.ANALYZE)


def wait_until(
    is_done: Callable[[], object],
    check: Callable[[], object],
    bell: Bell,
    pause: Callable[[], float] = lambda: POLL_SECONDS,
) -> None:
    """Waits until `is_done()`, which it asks at each ring of `bell` and after each `pause`.

    If it is not, it calls `check`, which may raise to give up. That is why no wait can hang.
    """
    while not is_done():
        bell.wait(pause())
        if not is_done():
            check()


def wait_on_links(
    links: Collection[Link], is_done: Callable[[], object], check: Callable[[], object]
) -> None:
    """As `wait_until`, for something that changes with these links' state, credit or copies."""
    bell = Bell()
    try:
        for link in links:
            link.watchers.add(bell)
        wait_until(is_done, check, bell)
    finally:
        for link in links:
            link.watchers.discard(bell)


class Waits:
    """What the waits of one context share: its links, its failures and its time limit."""

    def __init__(self, reconnect_timeout: float) -> None:
        self.links: list[Link] = []  # Replaced and never changed, so that readers need no lock.
        self.filling: set[Inbox] = set()
        self.failures = Failures()
        self.round_trips = 0
        self._reconnect_timeout = reconnect_timeout

    def timer(self, *, background: bool = False) -> ReconnectTimer:
        """A timer for one wait."""
        return ReconnectTimer(
            self._reconnect_timeout, self.failures.restored, background=background
        )

    def all_lanes(self) -> list[LinkLane]:
        return [LinkLane(link, lane) for link in self.links for lane in link.live_lanes()]

    def flush(self) -> None:
        """Flushes every link, since one worker's answer may hang on another's work."""
        for link in self.links:
            link.inbox.flush()

    def pace(self, link: Link, lane: Lane) -> None:
        """Sends a lane's full batch, and waits if the worker is too far behind."""
        link.check()
        if lane.spent:
            link.inbox.flush_unless_crowded()
        if lane.in_use >= link.credit:
            recorded("credit", partial(self._wait_for_credit, link, lane))
        lane.limit = min(lane.returned + link.credit, lane.spent + _BATCH_OPS)

    def _wait_for_credit(self, link: Link, lane: Lane) -> None:
        self.flush()
        check = partial(self.timer().check, [link])
        wait_on_links([link], lambda: lane.in_use < link.credit, check)

    def ask(self, questions: Sequence[Question], timeout: float | None = None) -> list[pb.Answer]:
        """Asks all at once, and waits for all the answers."""
        inquiry = Inquiry(self, questions, timeout=timeout)
        inquiry.wait()
        return inquiry.answers()

    def finish(self, questions: Sequence[Question], lanes: Sequence[Lane]) -> None:
        """Asks WAITs that cover `lanes`. It raises if a worker loses the ops meanwhile."""
        effects = [lane.effects for lane in lanes]
        answers = self.ask(questions)
        for lane, count in zip(lanes, effects, strict=True):
            lane.settled = max(lane.settled, count)
        for answer in answers:
            if answer.value.HasField("error"):
                self.failures.raise_effects(lanes)
                raise self.failures.see(answer.value.error)

    def values(self, questions: Sequence[Question], lanes: Sequence[LinkLane]) -> list[pb.Value]:
        """Asks on behalf of the executor with `lanes`, and raises any error in the answers."""
        inquiry = Inquiry(self, questions, lanes)
        inquiry.wait()
        return inquiry.values()


class Inquiry:
    """Questions asked together, on behalf of the executor with `lanes`.

    That executor's ops with no output must finish too, since this is where their errors are raised.
    `wait` does it all. A future calls `post`, `take` and `check` itself.
    """

    def __init__(
        self,
        waits: Waits,
        questions: Sequence[Question],
        lanes: Sequence[LinkLane] = (),
        timeout: float | None = None,
    ) -> None:
        self._waits = waits
        self._lanes = [lane for _, lane in lanes]
        self._timeout = check_seconds("timeout", timeout)
        self._timer = waits.timer()
        # Each lane with updates that may not have finished, and its count of them now.
        self._unsettled = [
            (link, lane, lane.effects) for link, lane in lanes if lane.effects != lane.settled
        ]
        fences = [about_executor(link, pb.SETTLE, lane.id) for link, lane, _ in self._unsettled]
        every = [*questions, *fences]
        self._questions = dict(zip(new_ids(len(every)), every, strict=True))
        self._asked = len(questions)
        self._answers: dict[int, pb.Answer] = {}

    def is_done(self) -> bool:
        return len(self._answers) == len(self._questions)

    def post(self, deliver: Callable[[pb.Answer], None]) -> None:
        """Sends the questions. `deliver` is called on a link's reader, and must reach `take`."""
        for request, (link, instruction, _) in self._questions.items():
            if link.is_ended:
                self.check()
            link.requests[request] = deliver
            link.post(instruction(request))
        self._waits.flush()
        self._waits.round_trips += bool(self._questions)

    def take(self, answer: pb.Answer) -> None:
        self._answers[answer.request] = answer

    def check(self) -> None:
        """Raises if the answers are not going to come, or not in time."""
        try:
            self._timer.check(
                each.link
                for request, each in self._questions.items()
                if request not in self._answers
            )
        except UnavailableError:
            for link, lane, effects in self._unsettled:
                if not link.is_connected:  # Say it once, and let waits on other workers go on.
                    lane.settled = effects
            raise
        self.check_time()

    def check_time(self) -> None:
        """Raises if the caller's own time limit has passed."""
        if self._timeout is not None and self._timer.clock.read() >= self._timeout:
            raise DeadlineExceededError(f"the value did not come within {self._timeout:g} s")

    def abandon(self) -> None:
        """Has any answers that are still to come dropped."""
        for request, question in self._questions.items():
            question.link.requests.pop(request, None)

    def wait(self) -> None:
        """Sends the questions, and waits for all the answers."""
        if stall_listeners and self._questions:
            recorded(_KINDS.get(next(iter(self._questions.values())).opcode), self._wait)
        else:
            self._wait()

    def _wait(self) -> None:
        bell = Bell()

        def deliver(answer: pb.Answer) -> None:
            self.take(answer)
            if self.is_done():
                bell.ring()

        try:
            self.post(deliver)
            wait_until(self.is_done, self.check, bell, self._pause)
        except BaseException:
            self.abandon()
            raise
        if self._waits.failures.restored:
            self._timer.mention_restarts()

    def _pause(self) -> float:
        if self._timeout is None:
            return POLL_SECONDS
        return max(min(POLL_SECONDS, self._timeout - self._timer.clock.read()), 0)

    def answers(self) -> list[pb.Answer]:
        return [self._answers[request] for request in self._questions]

    def values(self) -> list[pb.Value]:
        """The values asked for. It raises the executor's failed effects, and then any of theirs."""
        answers, failures = self.answers(), self._waits.failures
        for (_, lane, effects), fence in zip(self._unsettled, answers[self._asked :], strict=True):
            if not fence.blocked:
                lane.settled = effects
        failures.raise_effects(self._lanes)
        values = [answer.value for answer in answers[: self._asked]]
        for value in values:
            if value.HasField("error"):
                raise failures.see(value.error)
        return values
