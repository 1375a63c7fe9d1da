"""A program, a real `Link`, a faulty network and a fake worker, stepped in a seeded random order.

One thread does it all, so a seed always gives the same schedule. `check` holds after every step.
"""

import random
from collections import Counter, deque
from dataclasses import dataclass, field

from teletensor._core.signature import Signature
from teletensor._remote.link import link as link_module
from teletensor._remote.link.failures import Failures
from teletensor._remote.link.ids import new_id
from teletensor._remote.link.items import AskExecutor, AskHandle, Control, Op, Put
from teletensor._remote.link.link import Link
from teletensor._remote.link.states import Fault, State
from teletensor._wire import dtypes, worker_pb2 as pb
from teletensor._wire.errors import (
    CancelledError,
    UnauthenticatedError,
    WorkerLostError,
    decode_error,
)
from tests.support.fake_worker import CREDIT, FakeWorker, number

SIGNATURES = [Signature("Sum", {}, count, (dtypes.int64,)) for count in range(3)]
# What the link promises about a batch that is always refused. They are written out, and not taken
# from the link, so that a change there is seen here.
TRIES_UNTIL_DOUBTED, TRIES_UNTIL_HELD_BACK = 3, 16


class NoListener:
    def import_reported(self, report):
        raise AssertionError("nothing was imported")

    def context_lost(self, link):
        pass


def new_link(worker, key=b"first"):
    opened = worker.open(key)
    return Link("/job:w", "fake:1", key, opened, Failures(), NoListener(), set())


def new_op(lane, id, refs):
    op = Op()
    op.lane, op.device, op.signature = lane, 0, SIGNATURES[len(refs)]
    op.code, op.offset, op.id, op.refs = new_op.__code__, 0, id, refs
    return op


@dataclass
class Value:
    """What the program knows of a handle."""

    expected: int
    inputs: list["Value"]
    may_be_cancelled: bool = False
    context: bytes | None = None  # The key of the one that it was sent to.

    def ancestry(self):
        found, pending = {}, [self]
        while pending:
            if id(value := pending.pop()) not in found:
                found[id(value)] = value
                pending += value.inputs
        return found.values()


@dataclass
class Connection:
    """One stream, with the messages that are on their way in each direction."""

    stream: link_module.Stream
    up: deque = field(default_factory=deque)
    down: deque = field(default_factory=deque)
    context: object = None
    epoch: int = 0
    is_attached: bool = False


class Simulation:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.worker = FakeWorker()
        self.link = new_link(self.worker)
        self.lanes = [self.link.new_lane(stop_on_error=False) for _ in range(2)]
        self.values, self.live = {}, []  # All by handle, and the handles that are not freed.
        self.lane_of, self.unsent_credit = {}, {}
        self.unanswered = set()
        self.connection, self.stragglers, self.next_key = None, [], None
        self.refusing = False  # The worker turns down our token.
        self.poison = None  # The context's key and the number of a batch that never gets through.
        self.refused_in_a_row = self.refused_since_wait = 0
        self.outcomes = Counter()
        self._inputs = {}  # How many each signature has, by context and id.

    def run(self, steps):
        program = {self.op: 20, self.put: 4, self.fetch: 5, self.wait: 1, self.free: 5}
        faults = {self.cut: 3, self.repeat: 2, self.straggle: 2, self.cancel: 1}
        faults |= {self.restart: 0.4, self.toggle_refusal: 0.5, self.toggle_poison: 0.4}
        faults[self.retry_at_once] = 1
        # Each schedule leaves some faults out, so that the others get time to do their worst.
        actions = {
            action: weight for action, weight in faults.items() if self.random.random() < 0.6
        }
        actions |= program | dict.fromkeys(self._progress(), 15)
        actions[self.compute] = self.random.choice([15, 15, 0.3])  # Some workers are slow.
        for action in self.random.choices(list(actions), list(actions.values()), k=steps):
            action()
            self.check()
        self.finish()

    def _progress(self):
        return [self.drive, self.send, self.carry_up, self.compute, self.reply, self.carry_down]

    def finish(self):
        """With the faults over, everything must be answered, and all credit and handles freed."""
        self.refusing, self.poison = False, None
        for _ in range(len(self.live)):
            self.fetch(self.live[-1], is_waiting=True)
            self.free(self.live[-1])
        for _ in range(2000):
            self.link.note_wait()
            for action in self._progress():
                action()
                self.check()
            contexts = self.worker.contexts.values()
            is_busy = any(each.in_use for each in self.lanes) or any(x.slots for x in contexts)
            if not (self.unanswered or is_busy):
                return
        raise AssertionError(f"it never came to rest: {self.link.status}, {self.unanswered}")

    def check(self):
        link, state = self.link, self.link.status.state
        assert (link.status.fault is None) == (state is State.CONNECTED)
        assert max(self.worker.ran.values(), default=1) == 1, "an op ran twice"
        context = self.worker.contexts.get(link.key.key)
        for lane in self.lanes:
            owed = sum(credit for (id, _), credit in self.unsent_credit.items() if id == lane.id)
            owed += context.queued_credit(lane.id) if context else 0
            assert owed <= lane.in_use <= CREDIT + 3, "credit came back that was not spent"
        if self.refused_in_a_row >= TRIES_UNTIL_DOUBTED:
            assert state is not State.CONNECTED, (
                "a link that gets nothing through is called healthy"
            )
        assert self.refused_since_wait <= TRIES_UNTIL_HELD_BACK, "a batch is sent again for ever"

    # ---- The program ----

    def _lane_with_credit(self):
        lane = self.random.choice(self.lanes)
        return lane if lane.in_use < self.link.credit else None

    def _new_value(self, lane, credit, expected, inputs=()):
        handle = new_id()
        self.values[handle], self.lane_of[handle] = Value(expected, list(inputs)), lane
        self.live.append(handle)
        lane.spent += credit
        if not inputs:  # No loss can take it before it is sent, so its credit is surely owed.
            self.unsent_credit[lane.id, handle] = credit
        return handle

    def op(self):
        if lane := self._lane_with_credit():
            refs = self.random.sample(self.live[-6:], min(self.random.randrange(3), len(self.live)))
            inputs = [self.values[each] for each in refs]
            id = self._new_value(lane, 1, 1 + sum(each.expected for each in inputs), inputs)
            if self.values[id].expected > 1 << 50:
                self.live.remove(id)  # So that sums stay within 64 bits.
            self.link.post(new_op(lane, id, refs))
            if id not in self.live:
                self.link.post(id)

    def put(self):
        if lane := self._lane_with_credit():
            value, credit = self.random.randrange(100), self.random.randint(1, 3)
            handle = self._new_value(lane, credit, value)
            self.link.post(Put(lane, 0, credit, handle, number(value)))

    def free(self, handle=None):
        if self.live:
            self.live.remove(handle := handle or self.random.choice(self.live))
            self.link.post(handle)

    def cancel(self):
        lane = self.random.choice(self.lanes)
        for handle, value in self.values.items():
            value.may_be_cancelled |= self.lane_of[handle] is lane and not self.worker.ran[handle]
        self.link.post(Control(pb.CANCEL, lane.id))

    def _ask(self, make, check, is_waiting):
        request = new_id()

        def take(answer):
            self.unanswered.remove(request)  # It raises if the answer comes twice.
            check(answer)

        self.unanswered.add(request)
        self.link.requests[request] = take
        self.link.post(make(request))
        if is_waiting and self.link.status.state is State.STALLED:
            self.link.note_wait()
            self.refused_since_wait = 0

    def wait(self):
        lane = self.random.choice(self.lanes)
        is_waiting = self.random.random() < 0.3
        self._ask(lambda id: AskExecutor(pb.WAIT, id, lane.id), lambda _: None, is_waiting)

    def fetch(self, handle=None, is_waiting=False):
        if self.live:
            handle = handle or self.random.choice(self.live)
            value = self.values[handle]
            self._ask(
                lambda id: AskHandle(pb.FETCH, id, handle),
                lambda answer: self._check_answer(value, answer.value),
                is_waiting,
            )

    def _check_answer(self, value, got):
        """It is the right value, or an error that something which it depends on has earned."""
        error = decode_error(got.error) if got.HasField("error") else None
        self.outcomes[type(error).__name__] += 1
        if isinstance(error, WorkerLostError):
            keys = {each.context for each in value.ancestry()} - {None}
            assert keys - self.worker.contexts.keys(), "it was reported lost, and was not"
        elif isinstance(error, CancelledError):
            assert any(each.may_be_cancelled for each in value.ancestry())
        else:
            assert (error, got.shape) == (None, [value.expected])

    # ---- The driver ----

    def drive(self):
        link = self.link
        if link.is_lost:
            link.stand_in(0)
            if link.status.state is not State.LOST:
                self._try_to_reopen()
        elif self.connection is None:
            self.connection = Connection(stream := link.open_stream(), deque([stream.attach]))

    def _try_to_reopen(self):
        key = self.next_key = self.next_key or b"key %d" % new_id()
        if self.refusing:
            self.link.open_failed(Fault("wrong token", UnauthenticatedError))
            return
        opened = self.worker.open(key)
        if self.random.random() < 0.3:  # The reply is lost.
            self.link.open_failed(Fault("cut"))
        else:
            self.next_key = None
            self.link.reopened(key, opened)

    def send(self):
        if (connection := self.connection) is None:
            return
        link, stream = self.link, connection.stream
        is_idle = not link.gather(stream, 0)
        sent = list(iter(lambda: link.next_message(stream), None))
        if is_idle and not sent and self.random.random() < 0.2:
            sent += filter(None, [link.heartbeat(stream)])
        connection.up += sent
        for message in sent:
            self._note_sent(pb.Batch.FromString(message))

    def _note_sent(self, batch):
        """Notes which context each handle that the batch makes has gone to."""
        words, arities = deque(batch.code), {pb.SELECT: 3, pb.SPEND: 1, pb.CANCEL: 1}
        self._inputs |= {(self.link.key.key, each.id): each.inputs for each in batch.signatures}
        while words:
            word = words.popleft()
            count = 2 + self._inputs[self.link.key.key, word] if word > 0 else arities.get(-word, 2)
            operands = [words.popleft() for _ in range(count)]
            if word > 0 or word == -pb.PUT:
                handle = operands[1] if word > 0 else operands[0]
                value = self.values[handle]
                assert value.context in (None, self.link.key.key), "it went to two contexts"
                value.context = self.link.key.key
                self.unsent_credit.pop((self.lane_of[handle].id, handle), None)

    def _end_stream(self, fault):
        connection, self.connection = self.connection, None
        self.stragglers = [connection, *self.stragglers[:2]]
        self.link.stream_ended(connection.stream, fault)

    # ---- The network and the worker ----

    def carry_up(self, connection=None):
        connection = connection or self.connection
        if connection is None or not connection.up:
            return
        is_current, message = connection is self.connection, connection.up.popleft()
        if not connection.is_attached:
            connection.is_attached = True
            if self.refusing and is_current:
                self.refused_in_a_row = self.refused_since_wait = 0
                self._end_stream(Fault("wrong token", UnauthenticatedError))
            elif attached := self.worker.attach(message):
                connection.context, connection.epoch, greeting = attached
                connection.down.append(greeting)
        elif self.poison == (self.link.key.key, pb.Batch.FromString(message).number):
            connection.up.clear()
            if is_current:
                self.refused_in_a_row += 1
                self.refused_since_wait += 1
                while connection.down and self.connection:
                    self.carry_down()
                if connection.stream.is_fruitful:
                    self.refused_in_a_row = self.refused_since_wait = 0
                self.cut()
        elif connection.context is not None:
            connection.context.receive(connection.epoch, message)

    def compute(self):
        for context in self.worker.contexts.values():
            for executor in context.queues:
                while self.random.random() < 0.7 and context.run(executor):
                    pass

    def reply(self):
        connection = self.connection
        if connection and connection.context and connection.epoch == connection.context.epoch:
            connection.down += iter(connection.context.next_message, None)

    def carry_down(self):
        if (connection := self.connection) and connection.down:
            if not self.link.receive(connection.stream, connection.down.popleft()):
                self._end_stream(Fault("the stream ended"))
            if connection.stream.is_fruitful or self.link.is_lost:
                self.refused_in_a_row = self.refused_since_wait = 0

    # ---- Faults ----

    def cut(self):
        """Ends the stream. What the client had sent may yet arrive, and the replies are lost."""
        if self.connection is not None:
            self._end_stream(Fault("cut"))

    def straggle(self):
        if self.stragglers:
            self.carry_up(self.random.choice(self.stragglers))

    def repeat(self):
        if (connection := self.connection) and connection.is_attached:
            messages = self.random.choice([connection.up, connection.down])
            if messages:
                messages.appendleft(messages[0])

    def restart(self):
        self.worker.restart()
        self.stragglers = []
        self.cut()

    def retry_at_once(self):
        """Many streams in a row, too quick for the program or the worker to do anything between."""
        for action in [self.drive, self.carry_up, self.carry_down, self.send] * 40:
            action()
            self.check()

    def toggle_refusal(self):
        self.refusing = not self.refusing

    def toggle_poison(self):
        context = self.worker.contexts.get(self.link.key.key)
        if self.poison is None and context is not None:
            self.poison = self.link.key.key, context.sequencer._received + 1
        elif self.random.random() < 0.3:
            self.poison, self.refused_in_a_row, self.refused_since_wait = None, 0, 0
