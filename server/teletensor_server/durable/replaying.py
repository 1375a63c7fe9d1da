"""The executor of a restored context, which first runs again what the last engine had queued."""

import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.bell import Bell
from teletensor._wire.errors import AbortedError, WorkerLostError, decode_error, encode_error
from teletensor_server.durable import outcomes, state_pb2 as sp, updates
from teletensor_server.durable.executor import DurableExecutor
from teletensor_server.durable.gate import Pause
from teletensor_server.durable.ledger import Ledger
from teletensor_server.durable.progress import FINISHED
from teletensor_server.durable.sharing import OpKey
from teletensor_server.durable.slot_graphs import copy_of
from teletensor_server.durable.variables import Variable
from teletensor_server.state.cancelling import CancelToken
from teletensor_server.state.execution.executor import Listener, Owner
from teletensor_server.state.execution.op_errors import blame
from teletensor_server.state.execution.ops import Marker, Op, id_of, inputs_of, kernel_of, target_of
from teletensor_server.state.execution.variable_uses import Use

MOST_DEATHS = 3
# How long other ops are kept waiting for one that runs alone, by the engines that it has ended.
_ALONE_SECONDS = (3.0, 12.0, 60.0)
_SETTLE_SECONDS = 1.0  # For the ops that are running to end.


class ReplayingExecutor(DurableExecutor):
    """Repeats ops so that each ends as it did before, and then goes on as any other.

    An op that had finished cannot be cancelled, as its client may have seen that. An op whose
    outcome is in the log is not run. One that was running when the engine died is run alone.
    """

    def __init__(self, id: int, owner: Owner, listener: Listener, ledger: Ledger) -> None:
        super().__init__(id, owner, listener, ledger)
        self._lasting_token = CancelToken()
        # Such a write may have succeeded before, so to undo it would bring back a stale value.
        self.writes.is_final = _is_loss
        self._left: set[int] = set()  # The ops that need more than `DurableExecutor` does.
        self._finished_before: set[int] = set()
        self._reached_by_cancel: set[int] = set()  # They count as cancelled, unless they finished.
        self._unconfirmed: set[int] = set()  # Queued at a CANCEL whose record has not come.

    @property
    def is_replaying(self) -> bool:
        return bool(self._left)

    @property
    def is_repeating(self) -> bool:
        return self._is_logged or self.key.op in self._finished_before

    def _queued(self) -> list[Op]:
        return [each for each in self.queue if not isinstance(each, Marker)]

    # ---- While the log is applied ----

    def resume(self, returned: int, halt: pb.Error | None) -> None:
        """Takes up the counts and the state that a snapshot has."""
        self._dropped, self._halt = returned, halt

    def note_cancel_instruction(self) -> None:
        self._unconfirmed = set(map(id_of, self._queued()))

    def note_cancel(self, cancel: sp.Cancel) -> None:
        self._unconfirmed = set()
        self._reached_by_cancel.add(cancel.running)
        for id in cancel.dropped:
            self._ledger.outcomes.setdefault(id, outcomes.cancellation(id))

    def note_cancelled(self, id: int) -> None:
        self._reached_by_cancel.add(id)

    def begin_replay(self, turns: dict[OpKey, sp.Turn]) -> Collection[OpKey]:
        """Works out what each queued op needs. Returns those that have one of `turns`."""
        ledger, ids = self._ledger, [*map(id_of, self._queued())]
        claimed = (
            {key for id in ids if (key := OpKey(ledger.fingerprint, id)) in turns}
            if turns
            else set()
        )
        ends = {
            self._progress[FINISHED],
            *(key.op for key in claimed if turns[key].HasField("call")),
        }
        ends.update(id for id, each in ledger.outcomes.items() if not each.outcome.cancelled)
        count = max((number for number, id in enumerate(ids, 1) if id in ends), default=0)
        self._finished_before, unfinished = set(ids[:count]), set(ids[count:])
        # One whose import has not come had been set aside, and the ops behind it went on.
        self._finished_before -= {id_of(op) for op in self._queued() if _awaits_import(op)}
        if count:
            self._progress[FINISHED] = ids[count - 1]
        if dropped := (self._reached_by_cancel | self._unconfirmed) & unfinished:
            self.note_cancel(cancel := sp.Cancel(executor=self.id, dropped=dropped))
            ledger.history.append(sp.Record(cancel=cancel))
        hidden = {id for id in ids if id in ledger.outcomes or id in ledger.interrupted}
        self._window.hidden = hidden
        for id in hidden & ledger.crowded.keys():
            self._services.isolation.expect(OpKey(ledger.fingerprint, id), ledger.crowded[id])
        self._left = self._finished_before | hidden | {key.op for key in claimed}
        steps, token = list(self.queue), self._lasting_token
        self.queue.clear()
        for step in steps:
            is_lasting = not isinstance(step, Marker) and id_of(step) in self._finished_before
            self.queue.append((*step[:6], token) if is_lasting else step)  # type: ignore[index,arg-type]
        return claimed

    # ---- While it runs ----

    def _run(self, op: Op, op_label: memoryview) -> bool:
        if not self._left:
            return super()._run(op, op_label)
        if (id := id_of(op)) not in self._left:
            has_run = super()._run(op, op_label)
            self._forget_companions()
            return has_run
        self.current = op
        self._step_inside()
        record = self._ledger.outcomes.get(id)
        self._is_logged = record is not None
        if record is not None and record.outcome.cancelled and not record.slots.variables:
            self._cancel(op)  # It may have been waiting for an input that will never come.
        elif kernel_of(op).uses and self._may_need_turn(op):
            self._run_in_turn(op, op_label, self._repeat)
        else:
            self._repeat(op, op_label)
        last = max([id, *(id_of(each.op) for each in self._planner.companions)])
        self._is_logged = False
        self._finish(op, is_new=last not in self._finished_before)
        self._forget([id])
        self._forget_companions()
        return True

    def _set_aside(self, op: Op) -> bool:
        return id_of(op) not in self._left and super()._set_aside(op)

    def _forget_companions(self) -> None:
        if self._left and self._planner.companions:
            self._forget([id_of(each.op) for each in self._planner.companions])

    def _ease_shortage(self) -> None:
        self._forget_companions()
        super()._ease_shortage()

    def _forget(self, ids: Sequence[int]) -> None:
        ledger = self._ledger
        for id in ids:
            if ledger.is_member:
                ledger.shared.give_up_turn(OpKey(ledger.fingerprint, id))
            if id in self._window.hidden:
                ledger.outcomes.pop(id, None)
                del ledger.interrupted[id], ledger.interrupted_alone[id], ledger.crowded[id]
                self._services.isolation.forget(OpKey(ledger.fingerprint, id))
            self._left.discard(id)
        if not self._left:
            self._finished_before, self._window.hidden = set(), set()

    def _repeat(self, op: Op, op_label: memoryview) -> None:
        ledger, id = self._ledger, id_of(op)
        record, deaths = ledger.outcomes.get(id), ledger.interrupted[id]
        if record is not None or deaths:
            self._await(op, op_label)
        if record is not None and not record.outcome.repeat:
            self._end_as_logged(op, record)
        elif ledger.interrupted_alone[id] >= MOST_DEATHS:
            why = f"it ended the worker's engine {MOST_DEATHS} times, so it is not run again"
            self._fail(op, blame(encode_error(AbortedError(why)), op))
        elif deaths and not kernel_of(op).op.startswith("Shared."):
            with self._alone(_ALONE_SECONDS[min(deaths, len(_ALONE_SECONDS)) - 1]):
                self._try(op, op_label)
        else:
            self._try(op, op_label)

    def _end_as_logged(self, op: Op, record: sp.Record) -> None:
        outcome, ledger = record.outcome, self._ledger
        updates.uses_of(op)  # So that its variables have their handles.
        with self._spiller.emptying:
            slots = ledger.decoder(record.slots)
        if made := updates.made_state(ledger, op):
            ledger.hidden_state |= made
            ledger.lost_state |= made
        if outcome.cancelled:
            self._cancel(op)
        elif outcome.HasField("error"):
            self._fail(op, copy_of(outcome.error))
        else:
            extras = target_of(op)
            outcomes.hand_over([slots[each] for each in outcome.outputs], extras.outputs)
            extras.finished.succeed(None)

    @contextmanager
    def _alone(self, seconds: float) -> Iterator[None]:
        """Keeps other ops waiting for a while, so that another death shows which is to blame."""
        services = self._services
        with self.waiting():
            has_turn = services.isolation.take_turn(self.key, seconds)
        if not has_turn:
            crowded = sp.Interruption(op=self.key.op, crowded=True)
            self._ledger.history.append(sp.Record(interruption=crowded))

        def others() -> list[DurableExecutor]:
            return [each for each in services.executors.members() if each is not self]

        began = time.monotonic()
        services.gate.begin(pause := Pause(others, seconds, Bell(), began + seconds))
        try:
            while any(x.is_inside for x in others()) and time.monotonic() < began + _SETTLE_SECONDS:
                pause.bell.wait(_SETTLE_SECONDS / 10)
            yield
        finally:
            services.gate.end(pause)

    def _fail(self, op: Op, error: pb.Error) -> None:
        """An op that had succeeded, and now fails by itself, has lost its results."""
        id = id_of(op)
        is_new = error.origin == id and id in self._finished_before and not self._is_logged
        if is_new and not _is_loss(error):
            why = f"it restarted, and could not compute it again: {error.message}"
            error = blame(self._ledger.loader.loss(why), op)
        super()._fail(op, error)

    def _log_failure(self, op: Op, error: pb.Error, changed: Sequence[Variable]) -> None:
        """If the op had succeeded before, the variables that it updated are now out of date."""
        if id_of(op) not in self._finished_before or kernel_of(op).plain:
            super()._log_failure(op, error, changed)
            return
        why = f"an update that it had made could not be made again after a restart: {error.message}"
        stale = [variable for variable, use in updates.uses_of(op) if use & Use.UPDATE]
        for variable in stale:
            variable.lose(self._ledger.loader.loss(why, "a variable"))
        outcomes.log_failure(self._ledger, sp.Outcome(op=id_of(op), error=error), stale)

    def cancel(self, reason: str) -> list[int]:
        dropped = super().cancel(reason)
        self._forget([id for id in dropped if id in self._left])
        return dropped


def _is_loss(error: pb.Error) -> bool:
    return isinstance(decode_error(error), WorkerLostError)


def _awaits_import(op: Op) -> bool:
    return kernel_of(op).op == "Identity" and any(x.source is not None for x in inputs_of(op))
