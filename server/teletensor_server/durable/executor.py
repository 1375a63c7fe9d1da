"""An executor that stops for snapshots, brings spilled values back, and logs how ops end."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.errors import CancelledError, ResourceExhaustedError
from teletensor_server.durable import outcomes, state_pb2 as sp, updates
from teletensor_server.durable.ledger import Ledger
from teletensor_server.durable.progress import FINISHED, RUNNING, Place, mark_of
from teletensor_server.durable.sharing import OpKey
from teletensor_server.durable.spilling import running
from teletensor_server.durable.variables import Variable
from teletensor_server.durable.window import PinningWindow
from teletensor_server.state.execution.executor import Executor, Listener, Owner, has_no_effect
from teletensor_server.state.execution.ops import (
    Marker,
    Op,
    OpExtras,
    id_of,
    inputs_of,
    kernel_of,
    outputs_of,
    target_of,
    token_of,
)
from teletensor_server.state.execution.variable_locks import locks
from teletensor_server.state.execution.variable_uses import EXCLUSIVE, Use
from teletensor_server.state.execution.window import Window
from teletensor_server.state.execution.writes import fallback_inputs
from teletensor_server.state.memory.slots import Slot

_GIVE_WAY_SECONDS = 0.005


class DurableExecutor(Executor):
    """Runs ops as any executor does, with what a state folder adds around each.

    It is *inside* while it may change what a snapshot holds, and steps outside for any long wait.
    An op that it has taken and not finished is then `current`, and counts as still queued.
    """

    _window: PinningWindow

    def __init__(self, id: int, owner: Owner, listener: Listener, ledger: Ledger) -> None:
        self._ledger, self._services = ledger, ledger.services
        self._gate, self._spiller = ledger.services.gate, ledger.services.spiller
        self.account = owner.meter.account
        super().__init__(id, owner, listener)
        self.place = Place(mark_of(ledger.fingerprint), id)
        self._progress = ledger.services.progress.row(self.place)
        self.current: Op | None = None
        self._marker: Marker | None = None  # In place of that, while it waits for copies.
        self.is_inside = False
        self._is_waiting = False  # So it pins nothing.
        self._also_pinned: Sequence[Slot] = ()
        self.short_since: float | None = None
        self.can_give_way, self.must_give_way = True, False
        # The rest is about the current op.
        self._tries, self._tries_again = 0, False
        self._disk_refusals = ledger.services.disk.refusals
        self._has_inputs = False  # They have been brought back, and it has begun.
        self._changed: Sequence[Variable] = ()  # What it has begun to update.
        self._turn: Callable[[], None] | None = None  # Logs its turn at shared variables.
        self._is_logged = False  # The log has its outcome already.
        ledger.executors.add(self)
        ledger.services.executors.add(self)

    def _new_window(self) -> Window:
        arrivals, limit = self._owner.arrivals, self.account.limit
        return PinningWindow(self.queue, self._queue_lock, arrivals, self._spiller, limit)

    @property
    def key(self) -> OpKey:
        assert self.current is not None
        return OpKey(self._ledger.fingerprint, id_of(self.current))

    @property
    def halted_by(self) -> pb.Error | None:
        return self._halt

    @property
    def is_retired(self) -> bool:
        return self._retired

    @property
    def is_replaying(self) -> bool:
        """Whether it has yet to catch up with the last engine."""
        return False

    def leave_progress(self) -> None:
        """Stops writing in its row of the progress table, which another may be given."""
        self._progress = memoryview(bytearray(self._progress.nbytes)).cast("Q")

    def unfinished(self) -> list[Op | Marker]:
        """Lists all that it has yet to do, apart from the copies that it has set aside."""
        first = self.current or self._marker
        return [*self.queue.copy()] if first is None else [first, *self.queue.copy()]

    def copies_aside(self) -> list[Op]:
        aside = self._aside
        steps = aside.unfinished() if isinstance(aside, DurableExecutor) else []
        return [each for each in steps if not isinstance(each, Marker)]

    def pinned(self) -> list[Slot]:
        """Lists the slots whose values must stay in memory for now."""
        if (op := self.current) is None or self._is_waiting:
            return []
        slots = list(self._also_pinned)
        for each in (op, *self._window.seen):
            slots += (*_needed_in_memory(each), *outputs_of(target_of(each)))
        return slots

    # ---- The gate ----

    def run_here(self) -> bool:
        may_wait = self._spiller.starved or (self._gate.pauses and self._gate.pause_for(self))
        return not may_wait and super().run_here()

    def _drain(
        self, take: Callable[[], Op | Marker], op_label: memoryview, site_label: memoryview
    ) -> None:
        running.executor = self
        self._step_inside()
        try:
            super()._drain(take, op_label, site_label)
        finally:
            running.executor = None
            self._step_outside()

    def _step_inside(self) -> None:
        self.is_inside = True
        if self._gate.pauses:
            self._gate.pass_through(self)
        self._ledger.has_run, self._is_waiting = True, False
        if self._spiller.is_emptying:
            self._spiller.await_emptying()

    def _step_outside(self) -> None:
        self.is_inside = False
        for pause in self._gate.pauses:
            pause.bell.ring()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Steps outside for a wait, during which its op pins nothing and is not running."""
        op, self._progress[RUNNING] = self._progress[RUNNING], 0
        since, self._waiting_since = self._waiting_since, self._waiting_since or time.monotonic()
        # A `Shared.*` op that waits is past the point at which its inputs are brought back.
        self._is_waiting = not self._has_inputs
        self._step_outside()
        try:
            yield
        finally:
            self._step_inside()
            self._progress[RUNNING], self._waiting_since = op, since

    # ---- Each op ----

    def _run(self, op: Op, op_label: memoryview) -> bool:
        self.current = op
        if self._spiller.starved:
            self._let_starved_go_first(op)
        if self._gate.pauses or self._spiller.is_emptying:
            self._step_inside()
        kernel, _, inputs, target, id, _, _ = op
        if kernel.uses and self._ledger.is_member and self._may_need_turn(op):
            self._run_in_turn(op, op_label, self._try)
            self._finish(op, is_new=True)
            return True
        self._progress[RUNNING] = id
        has_run = Executor._run(self, op, op_label)
        if self._tries_again:
            self._try(op, op_label)
        if not kernel.plain or self._planner.companions:
            self._finish(op, is_new=True)
            return has_run
        # All that `_finish` would do for most ops, without the call.
        for slot in inputs:
            if slot.charge is not None:
                slot.used_at = self._spiller.tick()
        if target.charge is not None:
            target.used_at = self._spiller.tick()
        self._window.seen.clear()
        self._progress[FINISHED], self.current = id, None
        return has_run

    def _finish(self, op: Op, *, is_new: bool) -> None:
        """Notes that an op and its companions have ended, and that their values were used."""
        now = self._spiller.tick()
        ops, last = [each.op for each in self._planner.companions], 0
        for kernel, _, inputs, target, id, _, _ in (op, *ops):
            for slot in inputs:
                if slot.charge is not None:
                    slot.used_at = now
            if not kernel.plain:
                _note_made(target.outputs, now)
            elif target.charge is not None:
                target.used_at = now
            if id > last:
                last = id
        if is_new:
            self._progress[FINISHED] = last
        self._progress[RUNNING] = 0
        self._window.seen.clear()
        self.current = None

    def _try(self, op: Op, op_label: memoryview) -> None:
        """Runs an op, and again for as long as a refusal might be for the moment only."""
        while True:
            if self._tries_again:
                self._ease_shortage()
                self._let_starved_go_first(op)
            if self._turn is not None:
                self._turn()
            self._progress[RUNNING] = id_of(op)
            Executor._run(self, op, op_label)
            if not self._tries_again:
                self._tries, self._window.is_shut = 0, False
                return

    def _ease_shortage(self) -> None:
        """Lets go of all that it pins, so that others can go on and the disk can be cleared."""
        window, disk = self._window, self._services.disk
        self._tries_again, window.is_shut = False, True
        window.seen.clear()
        # Brief ops that have run ahead are done, and a snapshot must count them so.
        self._ran += len(self._planner.companions)
        self._planner.companions.clear()
        with self.waiting():
            if disk.refusals != self._disk_refusals:
                self._services.reclaim_disk()
                self._disk_refusals = disk.refusals
            if self.must_give_way:
                self.must_give_way = False
                time.sleep(_GIVE_WAY_SECONDS)

    def _let_starved_go_first(self, op: Op) -> None:
        """Waits for an op that needs room, as it would never get any if this kept refilling it."""
        if pools := self._spiller.starved_by(self.account, inputs_of(op)):
            with self.waiting():
                self._spiller.await_fed(pools)

    def _new_aside(self, listener: Listener) -> Executor:
        aside = DurableExecutor(self.id, self._owner, listener, self._ledger)
        aside.leave_progress()  # The row is this one's.
        return aside

    def _await_aside(self, aside: Executor, marker: Marker) -> None:
        self._marker = marker
        with self.waiting():
            super()._await_aside(aside, marker)
        self._marker = None

    def _wait_for_inputs(self, op: Op, op_label: memoryview) -> int:
        blocked_at = self._await(op, op_label)
        if self._halt is None and not token_of(op).cancelled:
            self.can_give_way = True
            self._spiller.bring_back(_needed_in_memory(op))
        return blocked_at

    def _await(self, op: Op, op_label: memoryview) -> int:
        """Waits until an op's inputs are done, wherever their values are."""
        _, _, inputs, target, _, _, _ = op
        for slot in (*inputs, *target.after) if isinstance(target, OpExtras) else inputs:
            if not slot.done:
                with self.waiting():
                    return super()._wait_for_inputs(op, op_label)
        return 0

    def _run_on_fallbacks(self, op: Op, error: pb.Error) -> None:
        self._also_pinned = fallback_inputs(inputs_of(op), error) or ()
        try:
            self._spiller.await_emptying()
            self._spiller.bring_back(self._also_pinned)
            super()._run_on_fallbacks(op, error)
        finally:
            self._also_pinned = ()

    # ---- Ops that are not plain ----

    def _run_with_state(self, op: Op) -> str:
        """Takes a short way for the ops of a training step, where the long one would cost 4%."""
        kernel, _, inputs, _, _, _, _ = op
        variable = kernel.traits.is_simple and inputs[0].contents and inputs[0].contents.kept
        if not variable or variable.handle is None or (variable.away or variable.lost) is not None:
            return self._prepare_and_run(op)
        for slot in inputs:
            if slot.saved is not None and slot.saved.block is None:  # See `must_be_recorded`.
                return self._prepare_and_run(op)
        variable.used_at = self._spiller.tick()
        if not kernel.traits.has_updates:
            return self._planner.run(op)
        self.can_give_way, self._changed = False, (variable,)
        how = self._run_updating(op, self._changed, alone=False)
        self.can_give_way, self._changed = True, ()
        return how

    def _prepare_and_run(self, op: Op) -> str:
        """Gets all that an op reaches ready, and logs its results if a replay could not do it."""
        kernel, _, inputs, _, _, _, _ = op
        changed = updates.prepare_variables(self._spiller, op) if kernel.uses else []
        is_recorded = outcomes.must_be_recorded(op)
        if kernel.traits.hidden_state:
            updates.check_hidden_state(self._ledger, op)
        if kernel.traits.hides_handles:
            updates.note_hidden_handles(self._spiller, op)
        if is_recorded:
            changed += updates.prepare_unseen_variables(self._ledger, op)
        self.can_give_way, self._changed, self._has_inputs = has_no_effect(kernel), changed, True
        try:
            if is_recorded:
                how = self._run_and_record(op, changed)
            elif changed:
                how = self._run_updating(op, changed, alone=False)
            else:
                how = self._planner.run(op)
        finally:
            self._has_inputs = False
        if kernel.traits.may_give_handles and not is_recorded:
            updates.follow_handles(op)
        self.can_give_way, self._changed = True, ()
        if changed and kernel.op == "AssignVariableOp":
            changed[0].saved = inputs[1].saved if _is_row_major(inputs[1]) else None
        return how

    def _run_updating(self, op: Op, variables: Sequence[Variable], *, alone: bool) -> str:
        """Marks the variables as changed before and after, so no copy in between is trusted."""
        for variable in variables:
            variable.note_update()
        try:
            return self._planner.run(op, alone)
        finally:
            for variable in variables:
                variable.note_update()

    def _run_and_record(self, op: Op, changed: list[Variable]) -> str:
        """Runs an op into slots of its own, so that nothing sees a result before the log has it."""
        kernel, place, inputs, target, id, site, token = op
        results = self._also_pinned = [Slot() for _ in target.outputs]
        for result, output in zip(results, target.outputs, strict=True):
            result.contents = output.contents
        apart = (kernel, place, inputs, OpExtras(results, (), Slot()), id, site, token)
        try:
            if not changed:  # It may take long, and a snapshot need not wait.
                self._step_outside()
            try:
                how = self._run_updating(apart, changed, alone=True)
            finally:
                if not changed:
                    self._step_inside()
            if kernel.traits.may_give_handles:
                updates.follow_handles(apart)
            outcomes.log_results(self._ledger, op, results, changed)
            outcomes.hand_over(results, target.outputs)
        finally:
            self._also_pinned = ()
        return how

    def _may_need_turn(self, op: Op) -> bool:
        return self._ledger.is_member and kernel_of(op).op not in updates.PASS_HANDLES_ON

    def _run_in_turn(
        self, op: Op, op_label: memoryview, run: Callable[[Op, memoryview], None]
    ) -> None:
        """Calls `run` with the op's shared variables locked, in an order that the log has."""
        shared, key, token = self._ledger.shared, self.key, token_of(op)
        self._await(op, op_label)
        uses = [(each, use) for each, use in updates.uses_of(op) if use and each.is_shared]
        if not (uses or shared.has_turn(key)):
            run(op, op_label)
            return
        updated = [variable.id for variable, use in uses if use & Use.UPDATE]
        # What such an op reads is in its logged results, and it might hold a lock for ever.
        needs_turn = bool(updated) or not outcomes.must_be_recorded(op)
        # A read must see the same update again, so it shares its variable only with other reads.
        claims = [(x.contents, EXCLUSIVE if use & Use.UPDATE else Use.UPDATE) for x, use in uses]
        with ExitStack() as stack:
            with suppress(CancelledError), self.waiting():
                turn = shared.await_turn(key, token, self.is_repeating)
                if needs_turn:
                    stack.enter_context(locks.holding(claims, token))
                if turn is not None:
                    shared.end_turn()
                elif needs_turn and not self._is_logged:
                    self._turn = lambda: shared.log_access(key, updated)
            try:
                run(op, op_label)
            finally:
                self._turn = None
                if not self.is_repeating:  # Before any other op can see what it did.
                    self._progress[FINISHED] = key.op

    @property
    def is_repeating(self) -> bool:
        """Whether the current op had finished before the last engine died."""
        return False

    # ---- Failures ----

    def _fail_with(self, op: Op, raised: Exception) -> None:
        is_refusal = isinstance(raised, ResourceExhaustedError) and self.can_give_way
        if is_refusal and not token_of(op).cancelled and (self.must_give_way or self._tries < 1):
            self._tries += not self.must_give_way
            self._tries_again, raised.__traceback__ = True, None
        else:
            super()._fail_with(op, raised)

    def _fail(self, op: Op, error: pb.Error) -> None:
        changed, self._changed, self.can_give_way = self._changed, (), True
        if not self._is_logged:
            self._log_failure(op, error, changed)
        super()._fail(op, error)

    def _log_failure(self, op: Op, error: pb.Error, changed: Sequence[Variable]) -> None:
        """Logs an op's own failure, and any that has kept it from updating a variable."""
        outcome = sp.Outcome(op=id_of(op), error=error)
        if changed and outcomes.fails_the_same_again(op, error):
            outcome.repeat, changed = True, ()  # That is less to write than the variables.
        if error.origin == id_of(op) or not has_no_effect(kernel_of(op)):
            outcomes.log_failure(self._ledger, outcome, changed)

    def _cancel(self, op: Op) -> None:
        changed, self._changed, self.can_give_way = self._changed, (), True
        if not self._is_logged:
            outcomes.log_failure(self._ledger, sp.Outcome(op=id_of(op), cancelled=True), changed)
        super()._cancel(op)

    def cancel(self, reason: str) -> list[int]:
        current = self.current
        dropped = super().cancel(reason)
        cancel = sp.Cancel(executor=self.id, dropped=dropped, running=current and id_of(current))
        self._ledger.history.append(sp.Record(cancel=cancel))
        return dropped


def _note_made(slots: Sequence[Slot], now: int) -> None:
    for slot in slots:
        slot.used_at = now
        for member in slot.bundle:
            member.used_at = now


def _needed_in_memory(op: Op) -> Sequence[Slot]:
    return inputs_of(op)[:1] if kernel_of(op).traits.takes_spilled else inputs_of(op)


def _is_row_major(slot: Slot) -> bool:
    return slot.array is None or bool(slot.array.flags.c_contiguous)
