"""Makes room in memory by moving the least recently used values to the host, and to disk.

The unit is a charge, since memory comes free only when all the slots and variables that share it
have let go. A running op *pins* what it reads and writes, and what its planner has looked at.
"""

import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol

from teletensor._wire.errors import ResourceExhaustedError
from teletensor_server.durable import state_pb2 as sp
from teletensor_server.durable.copy_buffer import CopyBuffer
from teletensor_server.durable.disk import Disk
from teletensor_server.durable.saving import Saver
from teletensor_server.durable.stored import Loader, OnDisk, OnHost
from teletensor_server.durable.variables import Variable, variables_in
from teletensor_server.engine.engine import Engine
from teletensor_server.state.memory.quotas import Account, Charge, Pool
from teletensor_server.state.memory.slots import Slot

_SLACK_SHARE = 32  # Of a limit. Finding what to spill is slow, so small values go many at a time.
_POLL_SECONDS = 0.002
_STANDOFF_SECONDS = 10.0  # For those that cannot give way, while nothing else is getting on.
_RELEASE_SECONDS = 3.0  # For a thread that was looking at spilled values to let go of their memory.

running = threading.local()  # Its `executor` is the one whose op this thread is running.


class User(Protocol):
    """An executor, as one that pins memory."""

    account: Account
    short_since: float | None  # When it began to wait for room.
    can_give_way: bool  # Its op has changed nothing yet, so it can let go and start again.
    must_give_way: bool

    def pinned(self) -> list[Slot]: ...


@dataclass
class _Group:
    """All that is known to share one charge."""

    slots: list[Slot] = field(default_factory=list)
    variables: list[Variable] = field(default_factory=list)

    @property
    def used_at(self) -> int:
        return max([*(x.used_at for x in self.slots), *(x.used_at for x in self.variables)])

    @property
    def is_saved(self) -> bool:
        return all(x.saved for x in self.slots) and all(x.saved for x in self.variables)


class Spiller:
    """Spills values when a limit would refuse an op, and brings them back for ops.

    `holdings` lists the slots that may be spilled, and `loader_for` gives an account's loader.
    """

    def __init__(
        self,
        engine: Engine,
        disk: Disk,
        copy_buffer: CopyBuffer,
        holdings: Callable[[], Iterable[Slot]],
        users: Callable[[], Collection[User]],
        loader_for: Callable[[Account], Loader],
    ) -> None:
        self._engine, self._disk, self.copy_buffer = engine, disk, copy_buffer
        self._holdings, self._users, self._loader_for = holdings, users, loader_for
        self.tick = itertools.count(1).__next__  # The clock of `used_at`.
        # An executor pins, and then looks at `is_emptying`. If that is set it waits for the lock,
        # as the pins may have been read already.
        self.is_emptying = False
        self.emptying = threading.RLock()
        # The pools of those that one round of spilling has not satisfied. Others let them go first.
        self.starved: list[Pool] = []
        self._keeping = threading.Lock()
        self._kept_in: Collection[Pool] = ()
        self._choosing = threading.Lock()
        self._released_by = 0.0  # Until then, memory that has been spilled may yet come free.

    def await_emptying(self) -> None:
        """Waits out a spill that may have read the pins before the caller added its own."""
        with self.emptying:
            pass

    @contextmanager
    def keeping_memory(self, pools: Collection[Pool] = ()) -> Iterator[None]:
        """Has spills wait, while a snapshot uses the copy buffer or holds values in `pools`."""
        with self._keeping:
            self._kept_in = pools
            try:
                yield
            finally:
                self._kept_in = ()

    def starved_by(self, account: Account, inputs: Sequence[Slot]) -> list[Pool]:
        """Lists the starved pools of which an op might take back what is being freed."""
        brings_back = any(x.stored for x in inputs) or any(x.away for x in variables_in(inputs))
        return [
            pool
            for pool in self.starved.copy()
            if pool in account.all_pools and (brings_back or _uses_much_of(pool, account))
        ]

    def await_fed(self, pools: Collection[Pool]) -> None:
        while any(pool in self.starved for pool in pools):
            time.sleep(_POLL_SECONDS)

    # ---- Out ----

    def make_room(self, asker: Account | None, pool: Pool, needed: float) -> bool:
        """Frees `needed` bytes of `pool`, if need be once other ops end. Says whether it did."""
        if needed > self.most_to_spill(pool):
            return False
        me: User | None = getattr(running, "executor", None)
        goal = pool.used - needed
        self._spill(pool, goal)
        if pool.used <= goal:
            return True
        began = time.monotonic()
        self.starved.append(pool)
        try:
            while pool.used > goal:
                if self._spill(pool, goal):
                    began = time.monotonic()
                    continue
                if me is not None:
                    me.short_since = began
                if not self._is_worth_waiting(me, asker, pool, began):
                    return False
                time.sleep(_POLL_SECONDS)
            return True
        finally:
            self.starved.remove(pool)
            if me is not None:
                me.short_since = None

    def most_to_spill(self, pool: Pool) -> int:
        """Bounds what spilling could free, without the slow search for it."""
        accounts = {user.account for user in self._users()}
        return pool.used - sum(x.handle_bytes for x in accounts if pool in x.pools(0))

    @property
    def is_giving_way(self) -> bool:
        """Whether this thread's op is to be refused only so that it lets go and starts again."""
        me: User | None = getattr(running, "executor", None)
        return me is not None and me.must_give_way

    def _is_worth_waiting(
        self, me: User | None, asker: Account | None, pool: Pool, began: float
    ) -> bool:
        """Whether other threads hold some of the pool, and will let go of it."""
        others = [
            user
            for user in self._users()
            # A reader holds its context's lock, for which that context's ops may be waiting.
            if user is not me and (me is not None or user.account is not asker)
            if _holds_some_of(pool, user)
        ]
        if me is not None and me.can_give_way:
            earlier = (x for x in others if x.short_since is not None)
            if any((x.short_since or 0) < began or not x.can_give_way for x in earlier):
                me.must_give_way = True
                return False
        now = time.monotonic()
        return bool(others or now < self._released_by) and now < began + _STANDOFF_SECONDS

    def _spill(self, pool: Pool, goal: float) -> bool:
        """Spills until the pool is down to `goal`. Says whether it is, or is nearer."""
        if pool in self._kept_in or self.copy_buffer.counts_in(pool):
            with self._keeping:
                if self.copy_buffer.counts_in(pool):
                    self.copy_buffer.free()
        with self._choosing:
            self._engine.release_arrays()
            if pool.used <= goal:
                return True
            groups = self._groups_in(pool)
            before, has_spilled, slack = pool.used, False, min(pool.limit, 1 << 40) / _SLACK_SHARE
            if sum(charge.size for charge in groups) < before - goal:
                return False
            order = sorted(groups, key=lambda charge: groups[charge].used_at, reverse=True)
            is_disk_full = False
            while order and pool.used > min(goal, before - slack):
                group = groups.pop(charge := order.pop())
                if not is_disk_full or charge.memory or group.is_saved:
                    moved = self._move(charge, group)
                    is_disk_full, has_spilled = (
                        is_disk_full or moved is None,
                        has_spilled or bool(moved),
                    )
                del charge, group  # And with them the memory.
            self._engine.release_arrays()
            if has_spilled and not is_disk_full and pool.used > goal:
                self._released_by = time.monotonic() + _RELEASE_SECONDS
            return has_spilled

    def _groups_in(self, pool: Pool) -> dict[Charge, _Group]:
        """Finds what counts in `pool` and is not pinned."""
        groups: dict[Charge, _Group] = defaultdict(_Group)
        slots = set(_with_members(self._holdings()))
        for variable in set(variables_in(slots)):
            charge = variable.contents.charge
            if not variable.may_spill:
                continue
            if charge is not None and variable.handle is not None:
                groups[charge].variables.append(variable)
            elif variable.away is not None:
                slots.update(_with_members([variable.away]))
        for slot in slots:
            if (charge := slot.charge) is not None and slot.ok:
                groups[charge].slots.append(slot)
        pinned = self._pinned()
        return {x: group for x, group in groups.items() if x not in pinned and _counts_in(x, pool)}

    def _pinned(self) -> set[Charge]:
        return {charge for user in self._users() for charge in _charges_of(user.pinned())}

    def _move(self, charge: Charge, group: _Group) -> bool | None:
        """Moves a group one step outward. False if it is now in use, and None if it cannot go."""
        versions = [each.version for each in group.variables]
        if charge in self._pinned():  # After that, so that no update goes unnoticed.
            return False
        values = [each.read() for each in group.variables]
        slots = [*group.slots, *filter(None, values)]
        for variable, value in zip(group.variables, values, strict=True):
            if value is not None:
                value.saved, value.used_at = variable.saved, variable.used_at
        loader = self._loader_for(charge.account)
        places = self._on_host(loader, slots) if charge.memory else self._on_disk(loader, slots)
        if places is None:
            return None
        with self.emptying:
            self.is_emptying = True
            try:
                if charge in self._pinned() or versions != [x.version for x in group.variables]:
                    return False
                if not all(each.may_spill for each in group.variables):
                    return False
                if charge.account is not loader.account:  # It has been shared meanwhile.
                    return False
                for slot, place in places.items():
                    place.attach(slot)
                for variable, value in zip(group.variables, values, strict=True):
                    if value in places:
                        variable.send_away(value)
                        variable.saved = value.saved
                return bool(places)
            finally:
                self.is_emptying = False

    def _on_disk(self, loader: Loader, slots: list[Slot]) -> dict[Slot, OnDisk | OnHost] | None:
        saver = Saver(self._engine, self._disk, inline_bytes=0)
        for slot in slots:
            saver.add(slot, sp.Value())
        saver.write()
        if saver.has_lost:
            return None
        return {x: OnDisk(loader, x.saved) for x in slots if x.saved and x.saved.block}

    def _on_host(self, loader: Loader, slots: list[Slot]) -> dict[Slot, OnDisk | OnHost]:
        engine, places = self._engine, dict[Slot, OnDisk | OnHost]()
        for slot in slots:
            held, memory = Slot(), engine.gpus.memory_of(slot.tensor)
            held.used_at = slot.used_at
            if slot.saved is not None and slot.saved.block is not None:
                OnDisk(loader, slot.saved).attach(held)
            else:
                held.value = engine.gpus.copy(slot.tensor, engine.host)
                # If the host is full, `relieve_host` sends something on to the disk.
                held.charge = loader.account.take(engine.size_of(held.tensor), force=True)
            places[slot] = OnHost(loader, held, memory)
        return places

    def relieve_host(self, host: Pool) -> None:
        """Brings the host's memory back within its limit, after values have come from a GPU."""
        if host.used > host.limit:
            self._spill(host, host.limit)

    def hand_over(self, slots: Sequence[Slot], loader: Loader) -> None:
        """Has those of these values that are spilled come back at the cost of another account."""
        with self.emptying:
            away = filter(None, (each.away for each in variables_in(slots)))
            for slot in _with_members([*slots, *away]):
                loader.account.adopt(slot.charge)
                if isinstance(stored := slot.stored, OnDisk | OnHost):
                    stored.loader = loader

    # ---- Back ----

    def bring_back(self, slots: Iterable[Slot]) -> None:
        """Gives pinned slots their values again. Raises if they do not all fit."""
        for slot in slots:
            if (stored := slot.stored) is not None:
                slot.used_at = self.tick()
                stored.bring_back(slot)

    def bring_back_variable(self, variable: Variable) -> None:
        """Puts a pinned variable's value back in it, or else marks it as lost."""
        if (away := variable.away) is not None:
            self.bring_back([away])
            with self.emptying:  # Another reader of it may be here too.
                if variable.away is away:
                    variable.set(away)

    def keep_in_memory(self, variable: Variable) -> None:
        """Brings a variable back for good, unless it does not fit."""
        with self.emptying:
            could_spill, variable.may_spill = variable.may_spill, False
        try:
            self.bring_back_variable(variable)
        except ResourceExhaustedError:
            variable.may_spill = could_spill
            raise


def _with_members(slots: Iterable[Slot]) -> Iterator[Slot]:
    """Yields the slots, with their bundles' and those that hold their values on the host."""
    for slot in slots:
        yield slot
        if slot.bundle:
            yield from _with_members(slot.bundle)
        if isinstance(stored := slot.stored, OnHost):
            yield stored.held


def _charges_of(slots: list[Slot]) -> set[Charge]:
    inside = (each.contents.charge for each in slots if each.contents is not None)
    away = filter(None, (each.away for each in variables_in(slots)))
    return set(filter(None, (*(each.charge for each in _with_members([*slots, *away])), *inside)))


def _holds_some_of(pool: Pool, user: User) -> bool:
    """Whether its running op may. What that has set aside for its results is in no slot yet."""
    pinned = user.pinned()
    if pinned and _uses_much_of(pool, user.account):
        return True
    return any(_counts_in(each, pool) for each in _charges_of(pinned))


def _uses_much_of(pool: Pool, account: Account) -> bool:
    return account.used_in(pool) > pool.limit / _SLACK_SHARE


def _counts_in(charge: Charge, pool: Pool) -> bool:
    return pool in charge.account.pools(charge.memory)
