"""The link's state machine, with no network: in random schedules, and under its real driver."""

import threading
from collections import Counter
from concurrent.futures import Future
from queue import SimpleQueue

import pytest

from teletensor._remote.link import link as link_module
from teletensor._remote.link.ids import new_id
from teletensor._remote.link.items import Put
from teletensor._remote.link.lane import Lane
from teletensor._remote.link.states import TRANSITIONS, Event, Fault, State, Status
from teletensor._remote.link.waits import Waits, about_handle
from teletensor._remote.transport.driver import Driver, TransportError
from teletensor._wire import worker_pb2 as pb
from teletensor.errors import FailedPreconditionError, WorkerLostError, WorkerUnreachableError
from tests.support.fake_worker import FakeWorker, number
from tests.support.link_simulation import Simulation, new_link, new_op
from tests.support.workers import eventually

SEEDS, STEPS = range(150), 1500


def test_random_schedules_keep_every_invariant(monkeypatch):
    taken, outcomes, after = set(), Counter(), Status.after

    def noting(status, event, *causes):
        taken.add((status.state, event))
        return after(status, event, *causes)

    monkeypatch.setattr(Status, "after", noting)
    for seed in SEEDS:
        simulation = Simulation(seed)
        try:
            simulation.run(STEPS)
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise
        outcomes += simulation.outcomes
    assert min(outcomes[each] for each in ("NoneType", "WorkerLostError", "CancelledError")) > 100
    assert {(state, event) for state, row in TRANSITIONS.items() for event in row} <= taken


def write_off_all_that_was_spent(lane):
    lane._written_off = lane.returned = lane.spent
    lane.sent = 0


@pytest.mark.parametrize(
    ("owner", "name", "fault", "complaint"),
    [
        (Lane, "write_off_sent", write_off_all_that_was_spent, "credit came back"),
        (link_module, "FRUITLESS_UNTIL_DOUBTED", 10**9, "called healthy"),
        (link_module, "FRUITLESS_UNTIL_STALLED", 10**9, "sent again for ever"),
    ],
)
def test_the_schedules_find_a_fault_that_is_put_in(monkeypatch, owner, name, fault, complaint):
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises(AssertionError, match=complaint):
        for seed in SEEDS:
            Simulation(seed).run(STEPS)


def test_credit_that_was_spent_and_not_sent_comes_back_once():
    simulation = Simulation(0)
    link, lane = simulation.link, simulation.lanes[0]
    simulation.restart()
    for _ in range(1000):
        link.post(new_op(lane, new_id(), []))
    lane.spent += 1000
    stream = link.open_stream()
    assert not link.receive(stream, simulation.worker.attach(stream.attach)[2])
    link.stream_ended(stream, Fault("the stream ended"))
    assert (link.status.state, lane.returned) == (State.REOPENING, 0)
    link.reopened(b"second", simulation.worker.open(b"second"))
    lane.note_progress(1000)
    assert lane.returned == 1000


def stream_until_cut(simulation, *steps):
    for step in (simulation.drive, simulation.carry_up, simulation.carry_down, *steps):
        step()
    state = simulation.link.status.state
    simulation.cut()
    return state


def test_a_long_wait_outlasts_any_number_of_cuts():
    s = Simulation(0)
    s.op()
    s.fetch()  # The op is never run.
    exchange = [s.send, s.carry_up, s.reply, s.carry_down] * 2
    assert {stream_until_cut(s, *exchange) for _ in range(40)} == {State.CONNECTED}


def test_a_reply_that_is_always_cut_is_not_taken_for_health():
    s = Simulation(0)
    s.put()
    s.fetch()
    states = [stream_until_cut(s, s.send, s.carry_up, s.carry_up, s.reply) for _ in range(40)]
    assert set(states[6:]) == {State.RECONNECTING}
    s.finish()


@pytest.mark.parametrize("state", State)
def test_a_link_ends_from_any_state_and_stays_ended(state):
    ended = Status(state).after(Event.END, error=FailedPreconditionError)
    assert {ended.after(event).state for event in Event} == {State.ENDED}


class FakeTransport:
    """Carries a link to a fake worker, which runs everything at once."""

    def __init__(self, worker):
        self.worker = worker
        self.refuses = lambda batch: False
        self.refusals = 0
        self._replies = SimpleQueue()

    def stream(self, messages):
        replies = self._replies = SimpleQueue()
        threading.Thread(target=self._serve, args=(messages, replies), daemon=True).start()
        yield from iter(replies.get, None)
        raise TransportError(Fault("cut"))

    def _serve(self, messages, replies):
        context, epoch, greeting = self.worker.attach(next(messages))
        replies.put(greeting)
        for message in messages if context else ():
            if self.refuses(pb.Batch.FromString(message)):
                self.refusals += 1
                break
            context.receive(epoch, message)
            while any([context.run(executor) for executor in context.queues]):  # noqa: C419
                pass
            for reply in iter(context.next_message, None):
                replies.put(reply)
        replies.put(None)

    def open(self, request):
        (call := Future()).set_result(self.worker.open(request.key))
        return call

    def cancel(self):
        self._replies.put(None)

    def close(self):
        pass


@pytest.fixture
def driven(monkeypatch):
    """A transport, and functions that put a number and fetch one through a running link."""
    monkeypatch.setattr(link_module, "_LONGEST_PAUSE_SECONDS", 0.01)
    transport, waits = FakeTransport(FakeWorker()), Waits(reconnect_timeout=0.5)
    link = new_link(transport.worker)
    lane, waits.links = link.new_lane(stop_on_error=False), [link]
    driver = Driver(link, transport, pb.OpenRequest(), lambda: None)
    driver.start()

    def put(value):
        link.post(Put(lane, 0, 1, handle := new_id(), number(value)))
        return handle

    def fetch(handle, seconds=60):
        waits._reconnect_timeout = seconds
        return waits.values([about_handle(link, pb.FETCH, handle)], [])[0].shape[0]

    yield transport, link, put, fetch
    link.end(FailedPreconditionError)
    driver.stop()


@pytest.mark.filterwarnings("ignore:.*is not answering")
def test_a_batch_that_is_always_refused_ends_the_wait_and_loses_nothing(driven):
    transport, link, put, fetch = driven
    early = put(1)
    assert fetch(early) == 1
    transport.refuses = lambda batch: batch.values
    late = put(2)
    with pytest.raises(WorkerUnreachableError, match="before anything gets through: cut"):
        fetch(late, seconds=0.3)
    eventually(lambda: link.status.state is State.STALLED)
    refusals, sent = transport.refusals, link.traffic.bytes_sent
    eventually(lambda: link.traffic.bytes_sent > sent)  # Heartbeats keep the lease.
    assert transport.refusals == refusals
    transport.refuses = lambda batch: False
    assert (fetch(late), fetch(early)) == (2, 1)


def test_the_driver_opens_a_context_only_when_there_is_work(driven):
    transport, link, put, fetch = driven
    old = put(1)
    assert fetch(old) == 1
    transport.worker.restart()
    transport.cancel()
    eventually(lambda: link.status.state is State.LOST)
    with pytest.raises(WorkerLostError, match="restarted"):
        fetch(old)
    assert not transport.worker.contexts
    assert fetch(put(2)) == 2
    with pytest.raises(WorkerLostError, match="restarted"):
        fetch(old)
