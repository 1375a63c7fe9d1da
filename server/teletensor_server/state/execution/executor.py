"""Runs one executor's ops in order, on a thread of its own."""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.bell import Bell
from teletensor._wire.graphs import CALL
from teletensor_server.engine.engine import Engine, explain
from teletensor_server.engine.host.blocks import prepare_thread
from teletensor_server.engine.kernels import Kernel
from teletensor_server.engine.resources import Resources
from teletensor_server.policy.limits import CREDIT
from teletensor_server.state.activity import Activity
from teletensor_server.state.cancelling import CancelToken
from teletensor_server.state.execution.compiler import Compiler
from teletensor_server.state.execution.op_errors import blame, cancel_outputs, fail_outputs
from teletensor_server.state.execution.ops import (
    Marker,
    Op,
    OpExtras,
    id_of,
    inputs_of,
    outputs_of,
    release,
    token_of,
)
from teletensor_server.state.execution.planner import Planner
from teletensor_server.state.execution.timings import Timer
from teletensor_server.state.execution.variable_locks import locks
from teletensor_server.state.execution.variable_uses import Use
from teletensor_server.state.execution.window import BatchArrivals, Window
from teletensor_server.state.execution.writes import Writes, all_concluded, fallback_inputs
from teletensor_server.state.journal import IDLE, op_in
from teletensor_server.state.memory.metering import Meter, size_of
from teletensor_server.state.memory.slots import Slot

_IDLE_SECONDS = 5.0  # Then the thread ends; new work starts another.
_BLOCKED_SECONDS = 0.25  # A shorter wait is taken for ordinary work.
_REPORT_EVERY = CREDIT // 8
# What the link's reader may run itself: a few ops, on few elements.
_QUICK_OPS = 8
_QUICK_ELEMENTS = 1024
_MOST_SET_ASIDE = 1024  # Copies, whose credit has already gone back.


class Listener(Protocol):
    """What an executor tells its client through. The front end provides it."""

    def op_failed(self, failure: pb.Failure) -> None: ...

    def credit_returned(self, executor: "Executor") -> None: ...

    def timed(self, timings: pb.Timings) -> None: ...


class _Aside:
    """The listener of the executor that runs another's copies. Credit is the other's affair."""

    def __init__(self, listener: Listener) -> None:
        self.op_failed, self.timed = listener.op_failed, listener.timed

    def credit_returned(self, executor: "Executor") -> None:
        pass


class Owner(Protocol):
    """What an executor needs of its context."""

    engine: Engine
    meter: Meter
    activity: Activity
    arrivals: BatchArrivals
    resources: Resources
    compiles: bool  # Its client lets the worker compile runs of ops.

    def running(
        self, executor: "Executor"
    ) -> AbstractContextManager[tuple[memoryview, memoryview]]:
        """Returns a block to hold for the life of its thread, which gives it a journal row."""

    def note_error(self, error: pb.Error) -> None: ...


class Executor:
    """A queue of ops, and the thread that runs them in order.

    The link's reader appends to `queue` and calls `wake`. The thread takes each op, waits for its
    inputs, and gives it to the planner. An op that fails puts its error in its outputs, and later
    ops pass that on. The thread ends when it has been idle for a while, and `wake` starts another.

    A copy that is still on its way from another worker is *set aside*, to an executor of this one's
    own, so that the ops behind it can run meanwhile. A marker waits for those too.

    The link's reader calls the public methods, and none of them waits for an op.
    """

    def __init__(self, id: int, owner: Owner, listener: Listener) -> None:
        self.id = id
        self._owner = owner
        self._timer: Timer | None = None
        self._timed = False  # As of the last op queued.
        self.ops_counted = 0  # The part of `ops_run` that `Activity` has added up.
        self._credits = 0  # The part of `_ran` that is not ops.
        self.stop_on_error = False
        self.token = CancelToken()
        self._lasting_token: CancelToken | None = None  # That of ops which no cancel may undo.
        self.queue: deque[Op | Marker] = deque()
        self.last_effect: Slot | None = None  # The end of its last op that has no output.
        self.writes = Writes(self._report_undone)
        self._listener = listener
        self._ran = self._dropped = 0  # Two counts, so that each has one writer.
        self._halt: pb.Error | None = None  # While it is set, each op fails with it.
        self._waiting_since: float | None = None
        self._thread_lock = threading.Lock()  # Held to start its thread, or to let that end.
        self._bell = Bell()  # Rung when there may be work for its thread.
        self._has_thread = False
        self._run_lock = threading.Lock()  # Held by whichever thread runs its ops.
        self._journal_row: tuple[memoryview, memoryview] | None = None  # Its thread's journal row.
        self._retired = False
        self._queue_lock = threading.Lock()  # A cancel must not take ops from the middle of a run.
        self._window = window = self._new_window()
        events = owner.activity.events
        compiler = None
        if owner.compiles:
            compiler = Compiler(owner.meter, owner.resources, window, events)
        self._planner = Planner(owner.meter, window, events, compiler)
        self._report_at = _REPORT_EVERY
        self._aside: Executor | None = None
        self._is_aside = False  # It is another's `_aside`.

    def _new_window(self) -> Window:
        return Window(self.queue, self._queue_lock, self._owner.arrivals)

    @property
    def returned(self) -> int:
        """The credit that it has given back so far: for ops run or cancelled, and for markers."""
        return self._ran + self._dropped

    @property
    def ops_run(self) -> int:
        return self._ran - self._credits

    @property
    def idle(self) -> bool:
        return not (self.queue or self._run_lock.locked() or self._has_set_aside)

    @property
    def _has_set_aside(self) -> bool:
        return self._aside is not None and not self._aside.idle

    @property
    def blocked(self) -> bool:
        """Whether it has been waiting a while for an input, a lock or a blocking op."""
        since = self._waiting_since
        return since is not None and time.monotonic() - since > _BLOCKED_SECONDS

    @property
    def looping(self) -> bool:
        """Whether it has been a while in a function with a loop, which may never end."""
        return self.token.seconds_looping > _BLOCKED_SECONDS

    @property
    def running_op(self) -> str:
        """The op that it is running and the line that queued that, if there is one."""
        return "" if (row := self._journal_row) is None else op_in(*row)

    def end_of_effects(self) -> Slot | None:
        """Returns a slot that is done once the writes, and ops with no output, now queued are."""
        writes = list(self.writes.unfinished.copy())
        if (last_write := self.writes.last()) is not None:
            writes.append(last_write)
        if all(slot.ok or slot.stored for slot in writes):
            return self.last_effect
        last_effect = self.last_effect
        return all_concluded(writes if last_effect is None else [*writes, last_effect])

    def _report_undone(self, handle: int, error: pb.Error) -> None:
        self._listener.op_failed(
            pb.Failure(executor=self.id, op=handle, error=error, no_output=True, undone=True)
        )

    def wake(self) -> None:
        """Starts or wakes its thread. Whoever appends to `queue` must call this afterwards."""
        with self._thread_lock:
            if not self._has_thread:
                self._has_thread = True
                threading.Thread(target=self._serve, name="executor", daemon=True).start()
            else:
                self._bell.ring()

    def run_here(self) -> bool:
        """Runs a few brief ops on the calling thread, and says whether that emptied the queue.

        They cost less than waking the executor's thread would.
        """
        if len(self.queue) > _QUICK_OPS or not self._run_lock.acquire(blocking=False):
            return False
        try:
            if self._journal_row is None or self._owner.compiles:  # A compiled run may be long.
                return False
            self._drain(self._take_quick, *self._journal_row)
        finally:
            self._run_lock.release()
        return not self.queue

    def _take_quick(self) -> Op | Marker:
        """Takes the next op if it is brief. Otherwise it raises IndexError, as if at the end."""
        with self._queue_lock:
            step = self.queue[0]
            is_brief = not self._has_set_aside if isinstance(step, Marker) else _is_quick(step)
            if not is_brief:
                raise IndexError
            return self.queue.popleft()

    def then(self, action: Callable[[], None], purpose: tuple[int, Any] | None = None) -> None:
        """Has its thread call `action` after the ops that are queued now."""
        self.queue.append(Marker(action, purpose=purpose))
        self.wake()

    def clear(self) -> None:
        """Lets the ops queued from now on run, after an error has stopped the executor."""

        def resume() -> None:
            self._halt = None

        self.then(resume, (pb.CLEAR, None))

    def halt(self, error: pb.Error) -> None:
        """Fails the ops queued from now on with `error`, until `clear`."""

        def stop() -> None:
            self._halt = error

        self.then(stop, (pb.HALT, error))

    def time_ops(self, timed: bool) -> None:
        """Turns timing on or off for the ops queued from now on."""

        def switch() -> None:
            self._timer = Timer(self.id, self._listener.timed) if timed else None
            self._planner.fuser.timed = timed

        if timed != self._timed:
            self._timed = timed
            self.then(switch, (pb.PROFILE, timed))

    def _send_timings(self) -> None:
        if self._timer is not None:
            self._timer.flush()

    def retire(self, action: Callable[[], None]) -> None:
        """Finishes what is queued, calls `action`, and lets the thread go."""
        self._retired = True
        for each in (action, self._retire_aside):
            self.then(each, (pb.OPCODE_UNSPECIFIED, None))

    def _retire_aside(self) -> None:
        if self._aside is not None:
            self._aside.retire(lambda: None)
            self._aside = None

    def cancel(self, reason: str) -> list[int]:
        """Fails the queued ops as cancelled and returns their ids. It interrupts a running one.

        Markers stay, and so do ops that are being replayed.
        """
        markers: list[Marker] = []
        dropped = []
        with self._queue_lock:
            token, self.token = self.token, CancelToken()
            while True:
                try:
                    # From the back, so that the thread cannot take an op out of turn.
                    step = self.queue[-1]
                    if not isinstance(step, Marker) and token_of(step) is self._lasting_token:
                        break
                    step = self.queue.pop()
                except IndexError:
                    break
                if isinstance(step, Marker):
                    markers.append(step)
                else:
                    cancel_outputs(step, reason)
                    release(inputs_of(step))
                    dropped.append(id_of(step))
                    self._dropped += 1
            self.queue.extend(reversed(markers))
            token.cancel()
        self._owner.arrivals.waiting.ring_all()
        self._listener.credit_returned(self)
        self.wake()
        return dropped

    def _serve(self) -> None:
        """The body of its thread, which runs ops until it is retired or has long had none."""
        prepare_thread()
        with self._owner.running(self) as row:
            while True:
                with self._run_lock:
                    self._journal_row = row
                    self._drain(self.queue.popleft, *row)
                if self._retired or not self._bell.wait(_IDLE_SECONDS):
                    with self._run_lock, self._thread_lock:
                        if not self.queue:
                            self._has_thread, self._journal_row = False, None
                            return

    def _drain(
        self, take: Callable[[], Op | Marker], op_label: memoryview, site_label: memoryview
    ) -> None:
        """Runs what `take` gives, until it raises IndexError."""
        planner = self._planner
        while True:
            if self._ran >= self._report_at:
                self._report_at = self._ran + _REPORT_EVERY
                self._listener.credit_returned(self)
            try:
                step = take()
            except IndexError:
                op_label[:] = IDLE
                return
            if isinstance(step, Marker):
                op_label[:] = IDLE
                self._run_marker(step)
                continue
            # By number, since a name for its inputs would keep them alive past the op.
            site_label[:] = step[5].label  # Its site.
            if self._run(step, op_label):
                release(step[2])  # Its inputs.
            self._ran += 1
            if planner.companions:
                self._ran += len(planner.companions)
                planner.companions.clear()

    def _run_marker(self, marker: Marker) -> None:
        self._credits += marker.credit
        self._ran += marker.credit
        if marker.action is not None:
            self._send_timings()
            if self._aside is not None and not self._aside.idle:
                self._await_aside(self._aside, marker)
            marker.action()

    def _await_aside(self, aside: "Executor", marker: Marker) -> None:
        """Holds up a marker until the copies before it have ended."""
        aside.then((bell := Bell()).ring)
        self._waiting_since = time.monotonic()
        bell.wait()  # A cancel ends the copies, and so this.
        self._waiting_since = None

    def _new_aside(self, listener: Listener) -> "Executor":
        return Executor(self.id, self._owner, listener)

    def _run(self, op: Op, op_label: memoryview) -> bool:
        """Gives the op's outputs their values or an error. Returns False if it set the op aside."""
        kernel, _, inputs, target, _, _, token = op
        is_ready = self._halt is None and not token.cancelled
        if not kernel.plain and (kernel.blocking or target.after):
            is_ready = False
        for slot in inputs:
            if not slot.ok:
                is_ready = False
        timer, start, blocked_at, how = self._timer, 0, 0, ""
        try:
            if not is_ready:
                if kernel.op == "Identity" and self._set_aside(op):
                    return False
                blocked_at = self._wait_for_inputs(op, op_label)
                if self._pass_on_error(op):
                    return True
                self._waiting_since = time.monotonic() if kernel.blocking else None
            op_label[:] = kernel.label
            if timer is not None:
                if kernel.blocking:
                    timer.flush()
                timer.begin_op()
                start, self._window.held_seconds = time.time_ns(), 0
            how = self._planner.run(op) if kernel.plain else self._run_with_state(op)
        except Exception as raised:
            self._waiting_since = None
            if start:
                self._time(op, start, blocked_at, "")
            self._fail_with(op, raised)
        else:
            if start:
                self._time(op, start, blocked_at, how)
            if not kernel.plain:
                self._waiting_since = None
                target.finished.succeed(None)
        return True

    def _set_aside(self, op: Op) -> bool:
        """Hands on a copy whose value has yet to come, unless the next op needs it anyway."""
        _, _, (copied,), target, _, _, _ = op
        if (source := copied.source) is None or source.has_arrived:
            return False
        if self._is_aside or self.stop_on_error or self._halt is not None:
            return False
        if (following := self._window.peek()) and target in inputs_of(following):
            return False
        if (aside := self._aside) is None:
            aside = self._aside = self._new_aside(_Aside(self._listener))
            aside._is_aside = True
        if len(aside.queue) >= _MOST_SET_ASIDE:
            return False
        aside.time_ops(self._timer is not None)
        aside.queue.append(op)
        aside.wake()
        self._credits += 1  # It is the other that counts it as an op.
        return True

    def _wait_for_inputs(self, op: Op, op_label: memoryview) -> int:
        """Waits for the op's inputs, and for earlier ops on its variables.

        It returns the time at which it began to wait, or 0 if it did not have to.
        """
        _, _, inputs, target, _, _, token = op
        blocked_at = 0
        if isinstance(target, OpExtras):
            inputs = [*inputs, *target.after]
        for slot in inputs:
            if not slot.done and self._halt is None:
                op_label[:] = IDLE
                self._send_timings()
                blocked_at = blocked_at or time.time_ns()
                self._waiting_since = time.monotonic()
                self._owner.arrivals.note_awaited()
                slot.wait(token)
                self._waiting_since = None
        return blocked_at

    def _pass_on_error(self, op: Op) -> bool:
        """Fails an op that must not run. Returns whether it did."""
        kernel, _, inputs, _, _, _, token = op
        if self._halt is not None:
            self._fail(op, self._halt)
            return True
        if token.cancelled:
            self._cancel(op)
            return True
        error = next((slot.error for slot in inputs if slot.error is not None), None)
        if error is None:
            return False
        if has_no_effect(kernel):
            self._run_on_fallbacks(op, error)
        if not (error.origin or error.op):  # No op made that input, so this is the first to fail.
            error = blame(pb.Error.FromString(error.SerializeToString()), op)
        self._fail(op, error)
        return True

    def _fail_with(self, op: Op, raised: Exception) -> None:
        """Fails an op with what its kernel raised, or as cancelled if that was the cause."""
        kernel, _, _, _, _, _, token = op
        error = blame(explain(raised), op)
        if origin := kernel.origin_of(raised):
            error.op, site = origin
            error.site.CopyFrom(site)
            del error.inputs[:]  # They are the function's.
        raised.__traceback__ = None  # A refused kernel keeps its error, and so its inputs.
        if token.cancelled:
            self._cancel(op)
        else:
            self._fail(op, error)

    def _cancel(self, op: Op) -> None:
        cancel_outputs(op, "cancelled")

    def _time(self, op: Op, start: int, blocked_at: int, how: str) -> None:
        """Records the op and those that ran with it. `how` is empty if it failed."""
        timer, planner = self._timer, self._planner
        assert timer is not None
        end = time.time_ns()
        waited = start - blocked_at if blocked_at else 0
        start += int(self._window.held_seconds * 1e9)
        rest = end - start - sum(each.nanoseconds for each in planner.companions)
        for ran, way, length in [(op, how, max(rest, 0)), *planner.companions]:
            kernel, place, _, target, id, site, _ = ran
            size = sum(size_of(self._owner.engine, slot) for slot in outputs_of(target))
            origin = (kernel.op, place.name, site, way)
            timer.add(id, origin, start, length, waited, size, int(not way))
            start, waited = start + length, 0
        timer.end_op(is_last=not self.queue)

    def _run_with_state(self, op: Op) -> str:
        """Runs an op that is not plain, under the locks of any shared variables that it updates."""
        kernel, _, inputs, _, _, _, token = op
        for slot in inputs:
            if slot.contents is not None and slot.contents.shared_account is not None:
                break
        else:  # None is shared.
            return self._planner.run(op)
        updated = [
            (slot.contents, use)
            for slot, use in zip(inputs, kernel.uses, strict=False)
            if slot.contents is not None
            and slot.contents.shared_account is not None
            and use & Use.UPDATE
        ]
        if not updated:
            return self._planner.run(op)
        since, self._waiting_since = self._waiting_since, time.monotonic()
        with locks.holding(updated, token):
            self._waiting_since = since
            return self._planner.run(op)

    def _run_on_fallbacks(self, op: Op, error: pb.Error) -> None:
        """If `error` is that of a write that was undone, gives the outputs their fallbacks."""
        kernel, place, inputs, target, id, site, token = op
        if (given := fallback_inputs(inputs, error)) is None:
            return
        outputs = [Slot() for _ in outputs_of(target)]
        results = outputs[0] if kernel.plain else OpExtras(outputs, (), Slot())
        retry = (kernel, place, given, results, id, site, token)
        problem = next((slot.error for slot in given if slot.error is not None), None)
        try:
            if problem is None:
                self._planner.run(retry, alone=True)
        except Exception as raised:
            problem = blame(explain(raised), retry)
        for slot, fallback in zip(outputs_of(target), outputs, strict=True):
            if problem is not None:
                fallback.fail(problem)
            slot.fallback = fallback

    def _fail(self, op: Op, error: pb.Error) -> None:
        """Fails an op, tells the client if it must know, and halts if it stops on errors."""
        kernel, _, inputs, output, id, _, _ = op
        # An input that was cancelled has no origin, and is no fault.
        halts = self.stop_on_error and self._halt is None and error.origin != 0
        if halts:
            self._halt = pb.Error()
            self._halt.CopyFrom(error)
            self._halt.message += " (this stopped its executor, and the ops queued behind it)"
        if error.origin == id:
            self._owner.note_error(error)
        if halts or error.origin == id or kernel.effect:
            self._listener.op_failed(
                pb.Failure(executor=self.id, op=id, error=error, no_output=kernel.effect)
            )
        if kernel.is_write:
            self.writes.begin(output, inputs[0], inputs[1], id, id)
        fail_outputs(op, error)


def has_no_effect(kernel: Kernel) -> bool:
    """Whether running the op again would change nothing."""
    is_pure_call = kernel.op == CALL and not (kernel.effect or kernel.blocking)
    return kernel.plain or kernel.repeatable or is_pure_call


def _is_quick(op: Op) -> bool:
    """Whether the op is ready, and sure to take only microseconds."""
    kernel, _, inputs, _, _, _, _ = op
    bound = 1
    if not (kernel.quick and all(slot.ok for slot in inputs)):
        return False
    if kernel.op == "StridedSlice" and kernel.host is not None:  # Its source's size is no matter.
        return True
    if kernel.is_write:
        return inputs[0].count <= 4 * _QUICK_ELEMENTS
    for slot in inputs:
        if slot.count > _QUICK_ELEMENTS:
            return False
        bound *= slot.count
    # Small inputs may broadcast to a large result.
    if bound <= 4 * _QUICK_ELEMENTS:
        return True
    return len({shape for _, shape in map(Slot.describe, inputs[:2])}) == 1
