"""Runs one executor's ops in order, on a thread of its own."""

import threading
import time
from collections import deque
from collections.abc import Callable, Container
from contextlib import AbstractContextManager
from typing import Protocol

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.errors import CancelledError, encode_error
from teletensor._wire.graphs import CALL
from teletensor_server.engine import private
from teletensor_server.engine.engine import Engine, describe_briefly, explain
from teletensor_server.engine.kernels import Kernel
from teletensor_server.engine.private import EagerTensor
from teletensor_server.policy.limits import CREDIT
from teletensor_server.state import fusion
from teletensor_server.state.activity import Activity
from teletensor_server.state.journal import IDLE
from teletensor_server.state.metering import Meter
from teletensor_server.state.native_ops import NativeKernel
from teletensor_server.state.ops import Detail, Marker, Op, outputs_of
from teletensor_server.state.quotas import SMALL_BYTES
from teletensor_server.state.slots import CancelToken, Slot
from teletensor_server.state.timings import Timer
from teletensor_server.state.variable_locks import Use, locks
from teletensor_server.state.writes import Writes, all_concluded, fallback_inputs

_IDLE_SECONDS = 5.0  # Then the thread ends; new work starts another.
_BLOCKED_SECONDS = 0.25  # A shorter wait is taken for ordinary work.
_REPORT_EVERY = CREDIT // 8
_MAX_INPUTS_SHOWN = 8
# What the link's reader may run itself: fewer ops than are ever fused, on few elements.
_QUICK_OPS = fusion.SHORTEST - 1
_QUICK_ELEMENTS = 1024
_NOTHING = Slot()


class Listener(Protocol):
    def op_failed(self, failure: pb.Failure) -> None: ...

    def credit_returned(self, executor: "Executor") -> None: ...

    def timed(self, timings: pb.Timings) -> None: ...


class Owner(Protocol):
    """An executor's context."""

    engine: Engine
    meter: Meter
    activity: Activity
    listener: Listener
    holding: set["Executor"]  # They keep back ops that nobody has asked for.

    def running(
        self, executor: "Executor"
    ) -> AbstractContextManager[tuple[memoryview, memoryview]]:
        """Holds for the life of its thread, and gives it a row of the journal."""

    def note_error(self, error: pb.Error) -> None: ...

    def awaiting(self, slot: Slot) -> set["Executor"]: ...


class Executor:
    """The link's reader calls the public methods, and none of them waits for anything."""

    def __init__(self, id: int, owner: Owner) -> None:
        self.id = id
        self._owner = owner
        self._meter = owner.meter
        self._timer: Timer | None = None
        self._timed = False  # As of the last op queued.
        self._direct = True  # It is neither halted nor timed.
        self.ops_counted = 0
        self._credits = 0  # The part of `_ran` that is not ops.
        self.stop_on_error = False
        self.token = CancelToken()
        self.queue: deque[Op | Marker] = deque()
        self.last_effect: Slot | None = None  # The end of its last op that has no output.
        self.writes = Writes(self._report_undone)
        self._listener = owner.listener
        self._ran = self._dropped = 0  # Two counts, so that each has one writer.
        self._halt: pb.Error | None = None
        self._waiting_since: float | None = None
        self._lock = threading.Lock()
        self._work = threading.Lock()  # Unlocked: there may be work.
        self._running = False
        self._turn = threading.Lock()  # Held by whichever thread runs its ops.
        self._notes: tuple[memoryview, memoryview] | None = None  # Its thread's journal row.
        self._retired = False
        self._taking = threading.Lock()  # A cancel must not take ops from the middle of a run.
        self._fuser = fusion.Fuser(owner.engine, owner.meter, self.queue, self._taking, self._hold)
        self._report_at = _REPORT_EVERY

    @property
    def returned(self) -> int:
        return self._ran + self._dropped

    @property
    def ops_run(self) -> int:
        return self._ran - self._credits

    @property
    def idle(self) -> bool:
        return not (self.queue or self._turn.locked())

    @property
    def blocked(self) -> bool:
        since = self._waiting_since
        return since is not None and time.monotonic() - since > _BLOCKED_SECONDS

    @property
    def looping(self) -> bool:
        return self.token.seconds_looping > _BLOCKED_SECONDS

    def end_of_effects(self) -> Slot | None:
        """Done when its ops with no output, and its writes, that are queued now have finished."""
        if not self.writes.unfinished:
            return self.last_effect
        return all_concluded([*self.writes.unfinished.copy(), *filter(None, [self.last_effect])])

    def _report_undone(self, handle: int, error: pb.Error) -> None:
        self._listener.op_failed(
            pb.Failure(executor=self.id, op=handle, error=error, no_output=True, undone=True)
        )

    def wake(self) -> None:
        """Call this after appending to `queue`."""
        with self._lock:
            if not self._running:
                self._running = True
                threading.Thread(target=self._serve, name="executor", daemon=True).start()
            elif self._work.locked():
                self._work.release()

    def run_here(self) -> bool:
        """Runs a few ops that cost less than waking its thread. Returns whether that was all."""
        if len(self.queue) > _QUICK_OPS or not self._turn.acquire(blocking=False):
            return False
        try:
            if self._notes is None or self._fuser.singly:
                return False
            self._drain(self._take_quick, (), *self._notes)
        finally:
            self._turn.release()
        return not self.queue

    def _take_quick(self) -> Op | Marker:
        with self._taking:
            step = self.queue[0]
            if not (isinstance(step, Marker) or (self._direct and _is_quick(step))):
                raise IndexError
            return self.queue.popleft()

    def then(self, action: Callable[[], None]) -> None:
        self.queue.append(Marker(action))
        self.wake()

    def clear(self) -> None:
        def resume() -> None:
            self._halt, self._direct = None, self._timer is None

        self.then(resume)

    def halt(self, error: pb.Error) -> None:
        def stop() -> None:
            self._halt, self._direct = error, False

        self.then(stop)

    def time_ops(self, timed: bool) -> None:
        """For those queued from now on."""

        def switch() -> None:
            self._timer = Timer(self.id, self._listener.timed) if timed else None
            self._direct = not timed and self._halt is None

        if timed != self._timed:
            self._timed = timed
            self.then(switch)

    def _send_timings(self) -> None:
        if self._timer is not None:
            self._timer.flush()

    def retire(self, action: Callable[[], None]) -> None:
        """Finishes what is queued, calls `action`, and lets the thread go."""
        self._retired = True
        self.then(action)

    def cancel(self, reason: str) -> None:
        markers: list[Marker] = []
        with self._taking:
            token, self.token = self.token, CancelToken()
            while True:
                try:
                    # From the back, so that the thread cannot take an op out of turn.
                    step = self.queue.pop()
                except IndexError:
                    break
                if isinstance(step, Marker):
                    markers.append(step)
                else:
                    self._finish(step, self._locate(encode_error(CancelledError(reason)), step))
                    self._dropped += 1
            self.queue.extend(reversed(markers))
            token.cancel()
        self._listener.credit_returned(self)
        self.wake()

    def _serve(self) -> None:
        with self._owner.running(self) as notes:
            while True:
                with self._turn:
                    self._notes = notes
                    self._drain(self.queue.popleft, self._fuser.runs, *notes)
                if self._retired or not self._work.acquire(timeout=_IDLE_SECONDS):
                    with self._turn, self._lock:
                        if not self.queue:
                            self._running, self._notes = False, None
                            return

    def _hold(self, seconds: float) -> bool:
        self._owner.holding.add(self)
        try:
            return self._work.acquire(timeout=seconds)
        finally:
            self._owner.holding.discard(self)

    def _drain(
        self,
        take: Callable[[], Op | Marker],
        runs: Container[Kernel],
        op_note: memoryview,
        site_note: memoryview,
    ) -> None:
        """Runs what `take` gives, until it raises IndexError. `runs` begin the fused ones."""
        count_of, fuser = private.count_of, self._fuser
        charge_for, account = self._meter.charge_for, self._meter.account
        at_boundary = True  # A run of ops may begin here.
        while True:
            if self._ran >= self._report_at:
                self._report_at, at_boundary = self._ran + _REPORT_EVERY, True
                self._listener.credit_returned(self)
            if at_boundary:
                at_boundary = False
                if self._ran >= fuser.due and self._direct and not fuser.singly:
                    fuser.look(self._ran)
            try:
                step = take()
            except IndexError:
                op_note[:] = IDLE
                return
            if isinstance(step, Marker):
                op_note[:] = IDLE
                self._pass(step)
                if fuser.singly:
                    fuser.measure(step)
                continue
            kernel, place, inputs, output, _, site, _ = step
            site_note[:] = site.label
            if kernel in runs and self._direct and not fuser.singly:
                op_note[:] = fusion.LABEL
                del output  # The fuser counts the references to it.
                if count := fuser.run(step):
                    self._ran += count
                    self._owner.activity.events["fused"] += count
                    at_boundary = True
                    continue
                output = step[3]
            op_note[:] = kernel.label
            done = False
            if kernel.plain and self._direct:
                try:
                    values, bound = [], kernel.scale
                    for slot in inputs:
                        values.append(slot.value)
                        bound *= slot.count
                    if bound < account.quick or kernel.guess_bytes(values) < account.quick:
                        done = True
                        (value,) = kernel.execute(place.local, kernel.op, values, kernel.attrs, 1)
                        count = count_of(value)
                        size = count * kernel.itemsize
                        if size > SMALL_BYTES or kernel.source is not None:
                            output.charge = charge_for(kernel, inputs, value, size)
                        if count:
                            output.count = count
                        output.value = value
                        if output.watchers:
                            output.notify()
                except Exception as error:
                    if done:  # Otherwise an input is pending or has failed.
                        self._fail(step, self._blame(explain(error), step))
                del values
                slot = value = _NOTHING  # They would keep memory in use during the next op.
            if not done:
                self._run_carefully(step, op_note)
                at_boundary = kernel.node is None
            self._ran += 1
            if fuser.singly:
                fuser.measure(step)

    def _pass(self, marker: Marker) -> None:
        self._credits += marker.credit
        self._ran += marker.credit
        if marker.action is not None:
            self._send_timings()
            marker.action()

    def _run_carefully(self, op: Op, op_note: memoryview) -> None:
        kernel, place, inputs, target, id, site, token = op
        if self._halt is not None:
            self._fail(op, self._halt)
            return
        results = error = None
        timer = self._timer
        blocked_at = start = 0
        try:
            for slot in (*inputs, *target.after) if isinstance(target, Detail) else inputs:
                if not slot.done:
                    op_note[:] = IDLE
                    self._send_timings()
                    blocked_at = blocked_at or time.time_ns()
                    self._waiting_since = time.monotonic()
                    for holder in self._owner.awaiting(slot):
                        holder.wake()
                    slot.wait(token)
                    self._waiting_since = None
            if not token.cancelled:
                error = next((slot.error for slot in inputs if slot.error is not None), None)
                if error is None:
                    self._waiting_since = time.monotonic() if kernel.blocking else None
                    op_note[:] = kernel.label
                    if timer is not None:
                        if kernel.blocking:
                            timer.flush()
                        start = time.time_ns()
                    results = self._run_in_turn(op) if kernel.uses else self._run(op)
                elif _has_no_effect(kernel):
                    self._run_on_fallbacks(op, error)
        except Exception as raised:
            error = self._blame(explain(raised), op)
            if origin := kernel.origin_of(raised):
                error.op = origin[0]
                error.site.CopyFrom(origin[1])
                del error.inputs[:]  # They are the function's.
            raised.__traceback__ = None  # A refused kernel keeps its error, and so its inputs.
        self._waiting_since = None
        if timer is not None and start:
            length, waited = time.time_ns() - start, blocked_at and start - blocked_at
            size = sum(map(self._owner.engine.size_of, results or ()))
            origin_of_op = (kernel.op, place.name, site)
            timer.add(id, origin_of_op, start, length, waited, size, int(results is None))
            if not self.queue or any(slot.watchers for slot in outputs_of(target)):
                timer.flush()  # So that an op whose result is fetched is not lost with the engine.

        if results is not None:
            for slot, value in zip(outputs_of(target), results, strict=True):
                slot.succeed(value)
            if isinstance(target, Detail):
                target.finished.succeed(None)
        elif token.cancelled or error is None:
            self._finish(op, self._locate(encode_error(CancelledError("cancelled")), op))
        elif error.origin or error.op:
            self._fail(op, error)
        else:  # An input that no op made, such as a bad upload: this op is the first to fail.
            copy = pb.Error()
            copy.CopyFrom(error)
            self._fail(op, self._blame(copy, op))

    def _run(self, op: Op) -> list[EagerTensor]:
        kernel, place, inputs, target, _, _, token = op
        if isinstance(kernel, NativeKernel):
            return kernel.perform(place.local, inputs, outputs_of(target), token)
        return self._meter.run(kernel, place.local, inputs, outputs_of(target), token.kernels)

    def _run_in_turn(self, op: Op) -> list[EagerTensor]:
        """Takes its turn with other clients at the shared variables that it updates."""
        kernel, _, inputs, _, _, _, token = op
        updated = [
            (slot.contents, use)
            for slot, use in zip(inputs, kernel.uses, strict=False)
            if slot.contents is not None and slot.contents.keeper is not None and use & Use.UPDATE
        ]
        if not updated:
            return self._run(op)
        since, self._waiting_since = self._waiting_since, time.monotonic()
        with locks.holding(updated, token):
            self._waiting_since = since
            return self._run(op)

    def _run_on_fallbacks(self, op: Op, error: pb.Error) -> None:
        """If `error` is that of a write that was undone, gives the outputs their fallbacks."""
        kernel, place, inputs, target, id, site, token = op
        if (given := fallback_inputs(inputs, error)) is None:
            return
        outputs = [Slot() for _ in outputs_of(target)]
        retry = (kernel, place, given, Detail(outputs, (), Slot()), id, site, token)
        problem = next((slot.error for slot in given if slot.error is not None), None)
        try:
            for slot, value in zip(outputs, () if problem else self._run(retry), strict=False):
                slot.succeed(value)
        except Exception as raised:
            problem = self._blame(explain(raised), retry)
        for slot, fallback in zip(outputs_of(target), outputs, strict=True):
            if problem is not None:
                fallback.fail(problem)
            slot.fallback = fallback

    def _fail(self, op: Op, error: pb.Error) -> None:
        kernel, _, _, _, id, _, _ = op
        # An input that was cancelled has no origin, and is no fault.
        halts = self.stop_on_error and self._halt is None and error.origin != 0
        if halts:
            self._halt, self._direct = pb.Error(), False
            self._halt.CopyFrom(error)
            self._halt.message += " (this stopped its executor, and the ops queued behind it)"
        if error.origin == id:
            self._owner.note_error(error)
        if halts or error.origin == id or kernel.effect:
            self._listener.op_failed(
                pb.Failure(executor=self.id, op=id, error=error, no_output=kernel.effect)
            )
        self._finish(op, error)

    @staticmethod
    def _finish(op: Op, error: pb.Error) -> None:
        target = op[3]
        for slot in outputs_of(target):
            slot.fail(error)
        if isinstance(target, Detail):
            target.finished.succeed(None)

    @staticmethod
    def _locate(error: pb.Error, op: Op) -> pb.Error:
        kernel, place, _, _, _, site, _ = op
        error.op, error.device = kernel.op, place.name
        error.address = error.address or place.address
        error.site.CopyFrom(site.message)
        return error

    def _blame(self, error: pb.Error, op: Op) -> pb.Error:
        """Marks `error` as starting at `op`."""
        _, _, inputs, _, error.origin, _, _ = op
        for slot in inputs[:_MAX_INPUTS_SHOWN]:
            error.inputs.append(describe_briefly(slot.value) if hasattr(slot, "value") else "?")
        if len(inputs) > _MAX_INPUTS_SHOWN:
            error.inputs.append(f"and {len(inputs) - _MAX_INPUTS_SHOWN} more")
        return self._locate(error, op)


def _has_no_effect(kernel: Kernel) -> bool:
    is_pure_call = kernel.op == CALL and not (kernel.effect or kernel.blocking)
    return kernel.plain or kernel.node is not None or is_pure_call


def _is_quick(op: Op) -> bool:
    kernel, inputs, bound = op[0], op[2], 1
    if not kernel.quick:
        return False
    for slot in inputs:
        if slot.count > _QUICK_ELEMENTS or not hasattr(slot, "value"):
            return False
        bound *= slot.count
    if bound > _QUICK_ELEMENTS:  # Small inputs may broadcast to a large result.
        bound = kernel.guess_bytes([slot.value for slot in inputs]) // kernel.itemsize
    return bound <= 4 * _QUICK_ELEMENTS
