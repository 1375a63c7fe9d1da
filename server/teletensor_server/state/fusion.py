"""Notices runs of ops that an executor is given again and again, and runs each as one function.

A run holds only ops that can safely run twice. So if its function fails, its ops run one by one,
and give the errors that they always would.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from operator import itemgetter
from typing import Any

from teletensor_server.engine import private, summation, views
from teletensor_server.engine.engine import Engine
from teletensor_server.engine.kernels import Kernel
from teletensor_server.state.journal import op_label
from teletensor_server.state.metering import Meter
from teletensor_server.state.ops import Detail, Marker, Op, outputs_of
from teletensor_server.state.patterns import Match, Pattern
from teletensor_server.state.slots import Slot

LABEL = op_label("a fused run of ops")

SHORTEST, _LONGEST = 6, 256  # A call costs about as much as four ops.
_HOLD_SECONDS = 0.02
_MAX_RUNS = 32
_MAX_SIZES = 16
_MAX_MISSES = 32
_BUILD_AFTER = 3  # Times that a run has come with known sizes.
# For all of a run's results, which are not counted as it goes. Larger ops would gain nothing.
_MAX_BYTES = 32 << 20
_FIRST_LOOK, _LAST_LOOK = 128, 8192  # Unfused ops between looks for new runs.

_first = itemgetter(0)


@dataclass
class _Trial:
    """What a run was seen to do with one set of sizes."""

    bytes: int = 0  # Of its results.
    sums: dict[int, summation.LongSum] = field(default_factory=dict)  # By their ops' positions.


@dataclass(eq=False)
class _Run:
    pattern: Pattern
    trials: dict[Any, _Trial] = field(default_factory=dict)  # By `Pattern.sizes`.
    sums: dict[int, summation.LongSum] | None = None  # Those that its function was built for.
    seen: int = 0
    misses: int = 0  # Since it last ran as a function.
    escapes: int = 0


class Fuser:
    """For one executor's thread. It takes ops from the front of `queue`, under `taking`.

    `hold` waits so many seconds for more ops, and returns whether any may have come.
    """

    def __init__(
        self,
        engine: Engine,
        meter: Meter,
        queue: deque[Any],
        taking: threading.Lock,
        hold: Callable[[float], bool],
    ) -> None:
        self._engine, self._meter = engine, meter
        self._queue, self._taking, self._hold = queue, taking, hold
        self.runs: dict[Kernel, list[_Run]] = {}  # By their first kernels.
        self.singly = 0  # Ops that are to run one by one, each followed by `measure`.
        self.due = _FIRST_LOOK if engine.fuses else 1 << 62
        self._interval = _FIRST_LOOK
        self._known: dict[Any, _Run] = {}
        self._dropped: set[int] = set()
        self._trial: tuple[_Run, Any, _Trial] | None = None

    def _peek(self, count: int) -> list[Any]:
        try:
            return list(islice(self._queue, count))
        except RuntimeError:  # A finalizer let another thread change the queue.
            return []

    def look(self, ran: int) -> None:
        """Call it where a run may begin, once `ran` has reached `due`."""
        if len(self._queue) < SHORTEST:
            return
        window, adopted, start = self._peek(2 * _LONGEST), False, 0
        for end, step in enumerate([*window, None]):
            if step is not None and _can_fuse(step) and end - start < _LONGEST:
                continue
            ops, start = window[start:end], end + 1
            # At the end of the queue it may only be cut short, unless the client waits for it.
            goes_on = len(ops) == _LONGEST or (step is None and not _is_awaited(ops))
            if goes_on:
                ops = ops[: _repeating_length(ops) or _LONGEST * (len(ops) == _LONGEST)]
            if len(ops) >= SHORTEST:
                adopted |= self._adopt(ops)
            if goes_on:
                break
        # What is adopted only to be dropped must not keep the looks coming.
        soon = _FIRST_LOOK * (1 + len(self._dropped))
        self._interval = min(soon if adopted else 2 * self._interval, _LAST_LOOK)
        self.due = ran + self._interval

    def _adopt(self, ops: list[Op]) -> bool:
        if len({op[1] for op in ops}) > 1:
            return False
        pattern = Pattern(ops)
        if pattern.key in self._known or hash(pattern.key) in self._dropped:
            return False
        if len(self._known) >= _MAX_RUNS:
            self._drop(next(iter(self._known.values())))
        run = self._known[pattern.key] = _Run(pattern)
        rivals = self.runs.setdefault(pattern.kernels[0], [])
        rivals[:] = sorted([*rivals, run], key=lambda each: -len(each.pattern.kernels))
        return True

    def _drop(self, run: _Run) -> None:
        if len(self._dropped) >= 8 * _MAX_RUNS:
            self._dropped.clear()
        self._dropped.add(hash(run.pattern.key))
        if self._known.pop(run.pattern.key, None) is None:
            return
        rivals = self.runs[first := run.pattern.kernels[0]]
        rivals.remove(run)
        if not rivals:
            del self.runs[first]

    def _missed(self, run: _Run) -> None:
        run.misses += 1
        if run.misses >= _MAX_MISSES:
            self._drop(run)

    def run(self, first: Op) -> int:
        """Runs `first` and the ops after it as a function, if it can. Returns how many that was."""
        for run in self.runs[first[0]][:]:
            ops = self._ops_for(run.pattern, first)
            if ops is not None:
                match = run.pattern.match(ops)
                if match is not None:
                    if self._is_ready(run, match) and self._call(run, ops, match):
                        run.misses, self.due = 0, self.due + len(ops)
                        return len(ops)
                    self.singly = len(ops)
                self._missed(run)
                if self.singly:
                    break
        return 0

    def _ops_for(self, pattern: Pattern, first: Op) -> list[Op] | None:
        """Batches are cut by a timer, so a run that has only begun is given time to arrive."""
        kernels, queue, deadline = pattern.kernels, self._queue, time.monotonic() + _HOLD_SECONDS
        try:
            if queue and queue[0][0] is not kernels[1]:
                return None
            while True:
                ops = [first, *self._peek(len(kernels) - 1)]
                if tuple(map(_first, ops)) != kernels[: len(ops)]:
                    return None
                if len(ops) == len(kernels):
                    return ops
                left = deadline - time.monotonic()
                if left <= 0 or _is_awaited(ops) or first[6].cancelled or not self._hold(left):
                    self.singly = len(ops)
                    return None
        except (TypeError, IndexError):  # A marker is among them, or they have been cancelled.
            return None

    def _is_ready(self, run: _Run, match: Match) -> bool:
        pattern = run.pattern
        sizes = pattern.sizes(match)
        if sizes is None:
            return False
        escaped = pattern.escaped(match)
        if (trial := run.trials.get(sizes)) is None:
            self._trial = run, sizes, _Trial()
            return False
        account = self._meter.account
        if trial.bytes > min(_MAX_BYTES, account.quick, account.room):
            return False
        run.seen += 1
        if (
            escaped
        ):  # Now and then their frees are only late. If it happens often, they are results.
            run.escapes += 1
            if pattern.function is not None and run.escapes * 8 < run.seen:
                return False
            if run.seen >= _BUILD_AFTER:
                pattern.keep(escaped)
                run.escapes = 0
        if run.seen < _BUILD_AFTER:
            return False
        if pattern.function is None and all(each.node is not None for each in pattern.kernels):
            pattern.function, run.sums = pattern.build(self._engine, trial.sums), trial.sums
        return run.sums == trial.sums

    def _call(self, run: _Run, ops: list[Op], match: Match) -> bool:
        pattern, function, first = run.pattern, run.pattern.function, ops[0]
        details: list[Detail] = [ops[number][3] for number in pattern.detailed]
        if function is None or any(not slot.done for each in details for slot in each.after):
            return False
        try:
            results = function.run(first[1].local, [x.value for x in match.arguments])
        except Exception:
            return False
        with self._taking:
            if first[6].cancelled:  # The ops behind the first have their errors already.
                return False
            take = self._queue.popleft
            for _ in range(len(ops) - 1):
                take()
        for number, value, backing in zip(pattern.live, results, function.backing, strict=True):
            op = ops[number] if number < len(ops) else _maker(ops, pattern, number)
            self._fill(op, match.outputs[number], value, backing, match.arguments)
        for detail in details:
            detail.finished.succeed(None)
        return True

    def _fill(
        self, op: Op, slot: Slot, value: Any, backing: views.Backing, arguments: Sequence[Slot]
    ) -> None:
        kernel, _, inputs, *_ = op
        meter, count = self._meter, private.count_of(value)
        size = count * kernel.itemsize if kernel.outputs == 1 else self._engine.size_of(value)
        if backing.sliced:
            value = views.detached(self._engine, value, backing)
        try:
            if kernel.takes_resource:
                slot.charge = inputs[0].contents.charge if inputs[0].contents else None
            elif kernel.is_view and not backing.loose:
                slot.charge = meter.charge_for(kernel, inputs, value, size)
            else:
                slot.charge = meter.charge_for_result(backing, arguments, value, size)
        except MemoryError:  # There was room a moment ago.
            slot.charge = meter.account.take(size, force=True)
        if count:
            slot.count = count
        slot.succeed(value)

    def measure(self, step: Op | Marker) -> None:
        """A run is tried op by op for each new set of sizes, to learn how much memory it takes."""
        self.singly -= 1
        if self._trial is None:
            return
        if isinstance(step, Marker) or any(slot.error for slot in outputs_of(step[3])):
            self._trial = None
            return
        slots = outputs_of(step[3])
        kernel, _, inputs, *_ = step
        size = sum(self._engine.size_of(slot.value) for slot in slots)
        if not kernel.predictable:
            constant = [slot.constant is not None for slot in inputs]
            if not size or kernel.foretold_bytes([x.value for x in inputs], constant) != size:
                kernel.node = None  # Its data decides its sizes, as for Where. Runs go around it.
                self._drop(self._trial[0])
                self._trial = None
                return
            kernel.predictable = True
        run, sizes, trial = self._trial
        trial.bytes += size
        if kernel.is_sum and (plan := summation.plan_for([x.value for x in inputs])):
            trial.sums[len(run.pattern.kernels) - self.singly - 1] = plan
        if not self.singly:
            if len(run.trials) >= _MAX_SIZES:
                del run.trials[next(iter(run.trials))]
            run.trials[sizes], self._trial = trial, None


def _maker(ops: list[Op], pattern: Pattern, number: int) -> Op:
    return next(ops[each] for each in pattern.detailed if number in pattern.made[each])


def _can_fuse(step: Op | Marker) -> bool:
    if isinstance(step, Marker) or step[0].node is None or "CPU" not in step[1].local:
        return False
    kernel, _, inputs, *_ = step
    if kernel.takes_resource and not (inputs[0].contents and inputs[0].contents.declared):
        return False
    return all(inputs[n].constant is not None for n in kernel.sizing_inputs)


def _is_awaited(ops: Sequence[Op]) -> bool:
    return any(slot.watchers for op in ops for slot in outputs_of(op[3]))


def _repeating_length(ops: list[Op]) -> int:
    """A whole number of turns, if the ops are many and those of a short loop. Otherwise 0."""
    turns = [(op[0], op[5]) for op in ops]
    for period in range(1, len(ops) // 2 + 1) if len(ops) >= _LONGEST // 2 else ():
        if turns[period] == turns[0] and turns[period:] == turns[:-period]:
            return len(ops) // period * period
    return 0
