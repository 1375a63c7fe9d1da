"""What a user's contexts share, with a log of the *turns* in which they used it.

Each context replays its own ops. Where those meet, at a `Shared.*` op or a shared variable, they
wait for their logged turn, and so meet in the order that they did before. New ops wait until
all the turns have been taken.
"""

import json
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from teletensor._wire.bell import Bell
from teletensor._wire.errors import CancelledError, Error
from teletensor_server.durable import state_pb2 as sp
from teletensor_server.durable.history import History
from teletensor_server.durable.progress import FINISHED, place_of_clock, place_of_shared
from teletensor_server.durable.services import Services
from teletensor_server.durable.slot_graphs import Decoder, Encoder
from teletensor_server.durable.spilling import running
from teletensor_server.durable.stored import Loader
from teletensor_server.durable.variables import variables_in
from teletensor_server.state.cancelling import CancelToken
from teletensor_server.state.memory.quotas import SMALL_BYTES
from teletensor_server.state.memory.slots import Slot
from teletensor_server.state.shared import Call, Client, Queue, Shared, SharedItem

_READS = {"lookup", "get", "names", "size", "await_", "barrier"}
_SELF_CONTAINED = {"lookup", "get", "set", "delete", "names"}
_RETURN_SECONDS = 60.0  # After a restart, clients count as connected for this long.
_NOT_REPLAYED = "the context that last changed it could not be restored"


class OpKey(NamedTuple):
    """Names an op among those of all contexts."""

    context: str  # Its fingerprint.
    op: int

    @classmethod
    def of(cls, message: sp.OpKey) -> "OpKey":
        return cls(message.context, message.op)

    @property
    def message(self) -> sp.OpKey:
        return sp.OpKey(context=self.context, op=self.op)


class Caller(Protocol):
    """The executor that is running a `Shared.*` op."""

    @property
    def key(self) -> OpKey: ...

    @property
    def is_repeating(self) -> bool: ...

    def waiting(self) -> AbstractContextManager[None]: ...


@dataclass(frozen=True)
class _KeyedCall(Call):
    key: OpKey


class _Nobody:
    """Stands in for the client of a turn whose op is missing."""

    connected, ended = False, True


class DurableShared(Shared):
    """Logs each turn before others see its effect. `members` are the contexts that take any."""

    def __init__(self, user: str, history: History, loader: Loader, services: Services) -> None:
        super().__init__(loader.account)
        self.user, self.history, self.loader = user, history, loader
        self._variables, self._spiller = services.variables, services.spiller
        self._progress = services.progress.row(place_of_shared(history.folder))
        self._clock = services.progress.row(place_of_clock(history.folder))
        # By fingerprint. One that ends stays until a snapshot.
        self.members: dict[str, Client] = {}
        self.joining = threading.Lock()
        self._bound_in: dict[str, int] = {}  # By member, the last generation that `is_bound` it.
        self._clock_start = time.monotonic()
        self._time = 0.0  # The clock, as the present turn sees it.
        self._restored_at = -math.inf
        self._through: set[OpKey] = set()  # Calls whose barrier has opened.
        self._turns: deque[sp.Turn] = deque()  # Those still to be replayed.
        self._claimed: set[OpKey] = set()  # The ones among them whose ops are queued.
        self._queue_clients: dict[str, list[str]] = {}  # Until the contexts have been restored.

    def join(self, fingerprint: str, context: Client) -> None:
        """Makes a context a member. Its snapshots are from now on taken with the others'."""
        with self.joining:
            if not self.history.generation:
                self.history.begin(sp.Snapshot(user=self.user, shared=sp.Shared()))
            self.members[fingerprint] = context

    def leave(self, fingerprint: str) -> None:
        self.members.pop(fingerprint, None)
        self._bound_in.pop(fingerprint, None)

    def is_bound(self, fingerprint: str) -> bool:
        """Whether a member's snapshot has to be taken with the others'.

        It need not be if the log can repeat all its turns without it, and gave it no variable.
        """
        return self._bound_in.get(fingerprint, -1) >= self.history.first_generation

    def _bind(self, fingerprint: str) -> None:
        self._bound_in[fingerprint] = self.history.generation

    @property
    def is_replaying(self) -> bool:
        return bool(self._turns)

    @property
    def locked(self) -> threading.Lock:
        """The lock under which every `Shared.*` op takes effect."""
        return self._lock

    def holdings(self) -> list[Slot]:
        """Does `slots` with no lock, as making room for an item needs it."""
        queued = (item for queue in list(self._queues.values()) for item in queue.items.copy())
        return [slot for item in (*self._published.copy().values(), *queued) for slot in item.slots]

    # ---- The clock, which stands still while the worker is down ----

    def _now(self) -> float:
        return self._time

    def _read_clock(self) -> float:
        self._time = time.monotonic() - self._clock_start
        self._clock[FINISHED] = math.ceil(self._time * 1000)  # Nothing is logged while all is idle.
        return self._time

    # ---- Taking turns ----

    def perform(self, verb: str, call: Call, request: dict[str, Any]) -> Any:
        caller: Caller = running.executor
        call, turn = _KeyedCall(call.client, call.token, call.slots, caller.key), None
        if self._turns:
            with caller.waiting():
                turn = self.await_turn(call.key, call.token, caller.is_repeating)
        with self._lock:
            try:
                if turn is not None:
                    return self._repeat(turn, verb, call, request)
                self._read_clock()
                answer = getattr(self, verb)(call, **request)
                given = answer.slots if isinstance(answer, SharedItem) else ()
                if verb not in _SELF_CONTAINED or variables_in(given):
                    self._bind(call.key.context)
                text = "" if verb in _READS else json.dumps(request)
                done = sp.Turn.Call(verb=verb, request=text, tensors=len(call.slots))
                self._log(sp.Turn(op=call.key.message, call=done))
                return answer
            finally:
                self._through.discard(call.key)
                if turn is not None:
                    self._end_turn()
                self._waiting.ring_all()

    def _repeat(self, turn: sp.Turn, verb: str, call: Call, request: dict[str, Any]) -> Any:
        self._time = turn.clock
        at_once = {"timeout": 0} if "timeout" in request else {}
        return getattr(self, verb)(call, **request | at_once)

    def _log(self, turn: sp.Turn) -> None:
        turn.clock = self._time
        self.history.append(sp.Record(turn=turn))
        self._progress[FINISHED] = self.history.position

    def log_access(self, key: OpKey, updated: Sequence[str]) -> None:
        """Logs the turn of an op that has just locked shared variables."""
        if updated:
            self._bind(key.context)
        self._log(sp.Turn(op=key.message, variables=sp.Turn.Access(updated=updated)))

    def _keep(self, call: Call, description: Any, ttl: float | None = None) -> SharedItem:
        item = super()._keep(call, description, ttl)
        self._spiller.hand_over(item.slots, self.loader)
        return item

    def _sleep(self, bell: Bell, seconds: float) -> None:
        with running.executor.waiting():
            bell.wait(seconds)

    def _wait(self, call: Call, ready: Callable[[], object], timeout: float | None) -> bool:
        is_ready = super()._wait(call, ready, timeout)
        if not self._turns:
            self._read_clock()
        return is_ready

    def barrier(self, call: Call, name: str, parties: int, timeout: float | None) -> None:
        assert isinstance(call, _KeyedCall)
        if call.key not in self._through:
            super().barrier(call, name, parties, timeout)

    def _opened(self, calls: Sequence[Call]) -> None:
        """Logs them all at once, or a crash could leave some waiting for those gone on."""
        keys = [each.key for each in calls if isinstance(each, _KeyedCall)]
        self._through.update(keys)
        self._log(sp.Turn(barrier=sp.Turn.Opening(through=[each.message for each in keys])))

    def sweep(self) -> None:
        if not self._turns:
            with self._lock:
                self._read_clock()
            super().sweep()

    def _sweep_queue(self, name: str) -> None:
        if (queue := self._queues.get(name)) is None or self._turns:
            return
        is_any_away = any(each.ended is None and not each.connected for each in queue.clients)
        if is_any_away and time.monotonic() < self._restored_at + _RETURN_SECONDS:
            return
        super()._sweep_queue(name)
        if name not in self._queues:
            self._log(sp.Turn(dropped_queue=json.dumps(name)))

    # ---- Replaying turns ----

    def has_turn(self, key: OpKey) -> bool:
        return key in self._claimed

    def await_turn(self, key: OpKey, token: CancelToken, is_repeat: bool) -> sp.Turn | None:
        """Waits for an op's logged turn and returns it, or else until there are no more.

        An op that ran before and took no turn does not wait, since later turns may be behind it.
        """
        if not self._turns:
            return None
        with self._waiting.listening() as bell, token.interrupting(bell.ring):
            while True:
                with self._lock:
                    if key not in self._claimed and (is_repeat or not self._turns):
                        return None
                    if key == OpKey.of(self._turns[0].op):
                        return self._turns[0]
                if token.cancelled:
                    raise CancelledError("cancelled")
                bell.wait()

    def end_turn(self) -> None:
        """Lets the next turn begin, after the one that `await_turn` gave."""
        with self._lock:
            self._end_turn()

    def _end_turn(self) -> None:
        self._claimed.discard(OpKey.of(self._turns.popleft().op))
        self._take_unclaimed()

    def give_up_turn(self, key: OpKey) -> None:
        """Passes on the turn, if any, of an op that has ended without taking it."""
        if key in self._claimed:
            with self._lock:
                for turn in self._turns:
                    if OpKey.of(turn.op) == key and turn.HasField("variables"):
                        del turn.variables.updated[:]  # It never finished, so nobody saw them.
                self._claimed.discard(key)
                self._take_unclaimed()

    def _take_unclaimed(self) -> None:
        while self._turns and OpKey.of(self._turns[0].op) not in self._claimed:
            self._take_for_nobody(self._turns[0])
            self._turns.popleft()
        self._waiting.ring_all()

    def _take_for_nobody(self, turn: sp.Turn) -> None:
        """Takes a turn that has no op. If that was lost, so is whatever it would have written."""
        self._through.update(map(OpKey.of, turn.barrier.through))
        if turn.dropped_queue:
            self._queues.pop(json.loads(turn.dropped_queue), None)
        for variable in filter(None, map(self._variables.find, turn.variables.updated)):
            variable.lose(self.loader.loss(_NOT_REPLAYED, "a shared variable"))
        if turn.call.request:
            (lost := Slot()).fail(self.loader.loss(_NOT_REPLAYED, "a shared tensor"))
            call = Call(_Nobody(), CancelToken(), [lost] * turn.call.tensors)
            with suppress(Error):
                self._repeat(turn, turn.call.verb, call, json.loads(turn.call.request))

    # ---- Snapshots ----

    def save(self, into: sp.Shared, encoder: Encoder) -> None:
        """Describes all that is shared. The caller has `locked`, and has stopped the members."""

        def item(each: SharedItem) -> sp.Shared.Item:
            description, slots = json.dumps(each.description), encoder.numbers(each.slots)
            return sp.Shared.Item(description=description, slots=slots, expires=each.expires)

        into.clock = self._read_clock()
        for table, items in ((into.published, self._published), (into.values, self._values)):
            for name, each in items.items():
                table[json.dumps(name)].CopyFrom(item(each))
        for name, queue in self._queues.items():
            saved = into.queues[json.dumps(name)]
            saved.capacity, saved.closed = queue.capacity, queue.closed
            saved.items.extend(map(item, queue.items))
            saved.clients.extend(key for key, x in self.members.items() if x in queue.clients)
        into.through.extend(each.message for each in self._through)
        # Members may still have those that are no longer published.
        for variable in self._variables.where(lambda x: x.contents.shared_account is self.account):
            encoder.add_variable(variable)

    def restore(self, saved: sp.Shared, slots: Decoder, records: Sequence[sp.Record]) -> None:
        """Takes in a snapshot, and the turns that were logged after it."""

        def item(each: sp.Shared.Item) -> SharedItem:
            size = len(each.description) + SMALL_BYTES * (1 + len(each.slots))
            held, charge = [*map(slots.held, each.slots)], self.account.take(size, force=True)
            return SharedItem(json.loads(each.description), held, charge, each.expires)

        self._published = {json.loads(name): item(each) for name, each in saved.published.items()}
        self._values = {json.loads(name): item(each) for name, each in saved.values.items()}
        for text, queue in saved.queues.items():
            name, charge = json.loads(text), self.account.take(SMALL_BYTES, force=True)
            items = deque(map(item, queue.items))
            self._queues[name] = Queue(queue.capacity, charge, items, closed=queue.closed)
            self._queue_clients[name] = list(queue.clients)
        self._through = set(map(OpKey.of, saved.through))
        for contents in slots.contents.values():
            contents.shared_account = self.account
        # An op that had to start again took a second turn, and only that one counts.
        last = {OpKey.of(each.turn.op): each for each in records}
        self._turns.extend(
            x.turn for x in records if not x.turn.op.op or last[OpKey.of(x.turn.op)] is x
        )
        self._time = max(saved.clock, self._clock[FINISHED] / 1000, *(x.clock for x in self._turns))

    def logged_turns(self) -> dict[OpKey, sp.Turn]:
        """Returns the turns that are still to be replayed, by their ops."""
        return {OpKey.of(each.op): each for each in self._turns}

    def begin_replay(self, claimed: Collection[OpKey]) -> None:
        """Starts the turns, once the members have been restored with these ops in their queues."""
        self._restored_at = time.monotonic()
        self._clock_start = self._restored_at - self._time
        for fingerprint in self.members:
            self._bind(fingerprint)
        while self._queue_clients:
            name, clients = self._queue_clients.popitem()
            self._queues[name].clients.update(filter(None, map(self.members.get, clients)))
        with self._lock:
            self._claimed = set(claimed)
            self._take_unclaimed()
