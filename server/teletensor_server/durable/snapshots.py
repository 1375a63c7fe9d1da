"""Takes snapshots in the background, so that logs stay short and freed tensors' files can go.

A group's executors stop between two ops while its slots are listed. The values that the folder
does not have yet are then held, or copied to a buffer, and written while work goes on.
"""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

from teletensor._wire.bell import Bell
from teletensor_server.durable.context import DurableContext
from teletensor_server.durable.disk import reason_of
from teletensor_server.durable.drafts import Draft, Drafter, TooMuch
from teletensor_server.durable.gate import Pause
from teletensor_server.durable.groups import Group
from teletensor_server.durable.history import History
from teletensor_server.durable.queued_work import NotNow
from teletensor_server.durable.saving import Sizes
from teletensor_server.durable.services import Services
from teletensor_server.engine.engine import Engine

_log = logging.getLogger(__name__)

_TICK_SECONDS, _FLUSH_SECONDS = 0.1, 1.0
_BUSY_SECONDS, _QUIET_SECONDS = 2.0, 1.0  # Between snapshots of a busy group; after its last work.
_TIME_SHARE = 0.04  # Of its time, which a busy group may spend on those.
# One that has much to write waits longer, which spares the disk, and may take more of the time.
_COSTLY_SECONDS, _COSTLY_TIME_SHARE = 5.0, 0.08
_BYTES_PER_SECOND = 5e8  # For guessing what one will cost.
_COPIED_PER_SECOND, _FRESH_PER_SECOND = 1e10, 1e9  # Bytes, into the buffer and into fresh memory.
_LONG_LOG_BYTES, _LOG_TO_SNAPSHOT = 64 << 20, 8
_LEAST_PATIENCE_SECONDS, _MOST_PATIENCE_SECONDS = 0.02, 5.0
_RECLAIM_SECONDS = 10.0
_MOST_RETAKES = 8


@dataclass
class _Schedule:
    """When one group's last snapshot was, what it cost, and the pause for its next."""

    changed_since: float | None = None
    busy_at: float = 0.0
    logged_bytes: int = 0
    written_bytes: int = 0
    not_before: float = 0.0  # The next try.
    paid_at: float = 0.0  # By then, those so far will have taken no more than their share.
    is_incomplete: bool = False  # The last had no room for some value.
    is_held_up: bool = False  # One is overdue, because of a long op.
    needs_copy_buffer: bool = False  # Much of it keeps changing.
    pause: Pause | None = None

    @property
    def costly_at(self) -> float:
        """Until then, one that has much to write would be too soon."""
        return max(self.paid_at, (self.changed_since or 0) + _COSTLY_SECONDS)


class Snapshots:
    """The two threads that take snapshots, and that flush logs to the disk.

    `forget` is given each member whose context had ended, once no replay can need it. A busy
    group's snapshots are at least `interval` seconds apart.
    """

    def __init__(
        self,
        engine: Engine,
        services: Services,
        incarnation: Callable[[], int],
        groups: Callable[[], list[Group]],
        forget: Callable[[DurableContext], None],
        interval: float,
    ) -> None:
        self._engine, self._services, self._spiller = engine, services, services.spiller
        self._drafter = Drafter(engine, services, incarnation)
        self._groups, self._forget = groups, forget
        self._interval = max(interval, _BUSY_SECONDS)
        self._schedules: dict[History, _Schedule] = {}
        self._bell = Bell()
        self._urgent: list[threading.Event] = []  # Each is set when all groups have been tried.

    def start(self) -> None:
        for name, target in (("snapshots", self._take_as_due), ("flush", self._flush_often)):
            threading.Thread(target=target, name=name, daemon=True).start()

    def take_all(self, seconds: float = _RECLAIM_SECONDS) -> None:
        """Has a snapshot taken now of each group that has changed, and waits `seconds` at most."""
        self._urgent.append(done := threading.Event())
        self._bell.ring()
        done.wait(seconds)

    def flush(self) -> None:
        for group in self._groups():
            for history in group.histories:
                history.flush()

    def _flush_often(self) -> None:
        while True:
            time.sleep(_FLUSH_SECONDS)
            self.flush()

    # ---- When ----

    def _take_as_due(self) -> None:
        while True:
            self._bell.wait(_TICK_SECONDS)
            urgent, self._urgent = self._urgent, []
            began = time.monotonic()
            self._consider_all(is_urgent=bool(urgent))
            self._free_unused_copy_buffer(began)
            for _ in range(_MOST_RETAKES):
                if not self._make_room_for_the_rest():
                    break
                self._consider_all(is_urgent=True)
            for each in urgent:
                each.set()

    def _free_unused_copy_buffer(self, looked_at: float) -> None:
        busy = (x for x in self._schedules.values() if looked_at < x.busy_at + _COSTLY_SECONDS)
        if self._spiller.copy_buffer.size and not any(each.needs_copy_buffer for each in busy):
            with self._spiller.keeping_memory():
                self._spiller.copy_buffer.free()

    def _make_room_for_the_rest(self) -> bool:
        """Deletes what snapshots have replaced. Says whether one that lacked room now has more."""
        disk = self._services.disk
        used = disk.used
        disk.delete_unused()
        return disk.used < used and self.is_incomplete

    @property
    def is_incomplete(self) -> bool:
        """Whether the last snapshot of some group lacks anything."""
        return any(each.is_incomplete for each in list(self._schedules.values()))

    def _consider_all(self, is_urgent: bool) -> None:
        groups, gone = deque(self._groups()), set(self._schedules)
        while groups:
            group = groups.popleft()
            gone.discard(history := group.histories[-1])
            schedule = self._schedules.setdefault(history, _Schedule())
            try:
                self._consider(group, schedule, is_urgent)
            except NotNow:
                schedule.not_before = time.monotonic() + 5 * _TICK_SECONDS
            except OSError as error:
                if all(each.context.ended is None for each in group.members):
                    self._services.disk.report(f"a snapshot was not written: {reason_of(error)}")
                schedule.not_before, schedule.is_incomplete = time.monotonic() + _BUSY_SECONDS, True
            except Exception:  # The log still has all that is needed.
                _log.exception("a snapshot of %s failed", history.owner)
                schedule.not_before, schedule.is_incomplete = time.monotonic() + 30, True
            if (
                schedule.is_held_up
            ):  # One client's long loop must not fill the disk with others' logs.
                groups += group.apart()
        for history in gone:
            self._end_pause(self._schedules.pop(history))

    def _consider(self, group: Group, schedule: _Schedule, is_urgent: bool) -> None:
        now, logged = time.monotonic(), sum(each.logged_bytes for each in group.histories)
        if not (logged or schedule.is_incomplete or any(x.has_changed for x in group.members)):
            return
        if group.is_replaying:
            schedule.is_held_up = True
            return
        if schedule.changed_since is None:
            schedule.changed_since = schedule.busy_at = now
        executors = group.executors()
        if logged != schedule.logged_bytes or any(each.is_inside for each in executors):
            schedule.logged_bytes, schedule.busy_at = logged, now
        is_long = logged > self._longest_log(schedule)
        is_needed = is_urgent or is_long or now >= schedule.busy_at + _QUIET_SECONDS
        age = now - schedule.changed_since
        if not (is_urgent or (now >= schedule.not_before and (is_needed or age >= self._interval))):
            return
        has_stopped = self._stop(group, schedule, age, is_urgent)
        schedule.is_held_up = not has_stopped and (is_urgent or age >= _BUSY_SECONDS)
        if not has_stopped:
            return
        affordable = math.inf if is_needed or now >= schedule.costly_at else age * _TIME_SHARE
        self._take(group, schedule, affordable * _BYTES_PER_SECOND)

    def _longest_log(self, schedule: _Schedule) -> float:
        longest = max(_LONG_LOG_BYTES, _LOG_TO_SNAPSHOT * schedule.written_bytes)
        return min(longest, self._services.disk.limit / 16 or math.inf)

    def _stop(self, group: Group, schedule: _Schedule, age: float, is_urgent: bool) -> bool:
        """Stops the group's executors if that is quick, and otherwise leaves them the wish.

        One that has stopped waits for the others a little longer each time.
        """
        gate, pause = self._services.gate, schedule.pause
        patience = min(max(age * _TIME_SHARE, _LEAST_PATIENCE_SECONDS), _MOST_PATIENCE_SECONDS)
        if pause is not None and pause.has_lapsed:
            self._end_pause(schedule)
            schedule.not_before = time.monotonic() + pause.patience / _TIME_SHARE / 4
            pause = None
            if not is_urgent:
                return False
        if pause is None:
            patience = _QUIET_SECONDS if is_urgent else patience
            pause = schedule.pause = Pause(group.executors, patience, self._bell)
            gate.begin(pause)
        pause.runners = group.executors  # It may have more members by now.
        deadline = time.monotonic() + (_QUIET_SECONDS if is_urgent else 0)
        while not gate.hold(pause):
            if time.monotonic() >= deadline:
                return False
            time.sleep(_LEAST_PATIENCE_SECONDS / 10)
        return True

    def _end_pause(self, schedule: _Schedule) -> None:
        if schedule.pause is not None:
            self._services.gate.end(schedule.pause)
            schedule.pause = None

    # ---- How ----

    def _take(self, group: Group, schedule: _Schedule, most_bytes: float) -> None:
        """Takes a snapshot of a group that has stopped, unless it has too much to write."""
        began = time.monotonic()
        try:
            drafts, ended = self._drafter.capture(group, schedule.is_incomplete, most_bytes)
            listed = time.monotonic() - began
            schedule.not_before = began + listed / _TIME_SHARE
            schedule.changed_since, schedule.logged_bytes = None, 0
            cost = listed + self._write(group, schedule, drafts)
        except TooMuch as refusal:
            self._put_off(schedule, began, refusal.sizes)
            return
        finally:
            self._end_pause(schedule)
        worked = time.thread_time()
        self._drafter.commit(group, drafts)
        for context in ended:
            self._forget(context)
        schedule.is_incomplete = any(each.saver.has_lost for each in drafts)
        if schedule.is_incomplete:
            schedule.not_before = time.monotonic() + _BUSY_SECONDS
        schedule.written_bytes = sum(each.saver.written_bytes for each in drafts)
        cost += time.thread_time() - worked
        schedule.paid_at = max(schedule.paid_at, began) + cost / _COSTLY_TIME_SHARE

    def _put_off(self, schedule: _Schedule, began: float, sizes: Sizes) -> None:
        """Lets a group go on whose snapshot had too much to write, and prepares for that."""
        self._end_pause(schedule)
        listed, again = time.monotonic() - began, min(began + _BUSY_SECONDS, schedule.costly_at)
        schedule.not_before = max(began + listed / _TIME_SHARE, again)
        if sizes.to_copy:
            schedule.needs_copy_buffer = True
            with self._spiller.keeping_memory():
                self._spiller.copy_buffer.grow(sizes.to_copy)

    def _write(self, group: Group, schedule: _Schedule, drafts: list[Draft]) -> float:
        """Writes the values, and lets the ops go on as soon as it can. Returns what that cost."""
        whole, buffer = Sizes.total(x.sizes for x in drafts), self._spiller.copy_buffer
        is_busy = time.monotonic() < schedule.busy_at + _QUIET_SECONDS
        with self._spiller.keeping_memory(group.pools) if whole.held else nullcontext():
            left = whole
            if is_busy and whole.to_copy:
                buffer.rewind()
                left = Sizes.total([each.saver.copy_out(buffer) for each in drafts])
            copied = whole.to_copy - left.to_copy
            schedule.needs_copy_buffer = copied > buffer.size / 4
            # An update of what is still held needs room for a copy, so with none the ops must wait.
            if has_room := group.has_room_for(2 * left.held):
                self._end_pause(schedule)
            worked = time.thread_time()
            for draft in drafts:
                draft.saver.write(past_cache=is_busy and has_room)
        self._end_pause(schedule)
        self._engine.release_arrays()
        # What an update pays for its copy cannot be timed from here.
        updates = left.to_write / _FRESH_PER_SECOND if has_room else 0
        return time.thread_time() - worked + copied / _COPIED_PER_SECOND + updates
