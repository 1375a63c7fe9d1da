"""Memory, counted for each context, each token's name, the whole worker, and where it is.

Counts change in finalizers, so there are no locks. The interpreter does not switch threads
between statements that make no call.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from teletensor._wire.errors import ResourceExhaustedError
from teletensor._wire.summary import format_bytes
from teletensor_server.policy.limits import MAX_HANDLES

# A tensor up to this size has no charge of its own. Each handle pays this much instead.
SMALL_BYTES = 1024
_FREE_HANDLES = 4096
# A result under this share of the tightest limit is counted once it exists, which is quicker.
_QUICK_SHARE = 64


class Early(Protocol):
    """A value that has come before it is needed, and that can be had again."""

    def give_up_memory(self) -> bool:
        """Drops it, unless it is needed by now. Returns whether it did."""


class Pool:
    """A count of bytes, and its limit. `holder` and `flag` name it in a refusal."""

    __slots__ = ("__weakref__", "early", "flag", "holder", "limit", "note", "used")

    def __init__(self, holder: str, flag: str, limit: int) -> None:
        self.holder = holder
        self.flag = flag
        self.limit = limit or math.inf
        self.used = 0
        self.note = ""  # Ends a refusal, with why `make_room` could not help.
        self.early: dict[Early, Account] = {}  # Only the whole worker's has any. Oldest first.


class Charge:
    """Bytes that count against an account for as long as anything refers to this object.

    Values that share memory share one charge.
    """

    __slots__ = ("account", "memory", "size")

    account: "Account"
    memory: int  # Where the bytes are: 0 for the host, and then each GPU.
    size: int

    def __del__(self) -> None:
        account, size = self.account, self.size
        account.own.used -= size
        account.user.used -= size
        account.total.used -= size
        account.memories[self.memory].used -= size
        account.used_of[self.memory] -= size


class Account:
    """Makes one context's charges, each of which counts in four pools.

    Those are the context's own, its user's, the whole worker's, and one of `memories`: the host's
    and each GPU's. `make_room` tries to free bytes in a pool, and says whether to look again.
    """

    def __init__(
        self,
        own: Pool,
        user: Pool,
        total: Pool,
        memories: Sequence[Pool],
        make_room: Callable[[Pool, float], bool],
    ) -> None:
        self.own, self.user, self.total, self.memories = own, user, total, list(memories)
        self.used_of = [0] * len(memories)  # Its own share of each.
        self.early = total.early
        self.make_room = make_room
        tightest = min(pool.limit for pool in self.pools(0))
        self.limit = 0 if tightest == math.inf else int(tightest)  # On the host.
        smallest = min(tightest, 1 << 40, *(pool.limit for pool in memories))
        self._usual_quick = int(smallest) // _QUICK_SHARE
        self.quick = self._usual_quick  # 0: each op must be looked at before it runs.
        self._handles = 0
        self._handles_charge: Charge | None = None

    def pools(self, memory: int) -> tuple[Pool, ...]:
        return self.own, self.user, self.total, self.memories[memory]

    @property
    def all_pools(self) -> tuple[Pool, ...]:
        """Those in which its charges may count, whatever their memory."""
        return self.own, self.user, self.total, *self.memories

    def used_in(self, pool: Pool) -> int:
        """The bytes of a pool that are this account's."""
        if pool in self.memories:
            return self.used_of[self.memories.index(pool)]
        return self.own.used if pool in (self.own, self.user, self.total) else 0

    @property
    def room(self) -> float:
        """The bytes that are left for values on the host."""
        return self.room_in(0)

    def room_in(self, memory: int) -> float:
        """The bytes that are left in the fullest of the pools that count this memory."""
        return min(pool.limit - pool.used for pool in self.pools(memory))

    def take(self, size: int, memory: int = 0, *, force: bool = False) -> Charge:
        """Charges `size` bytes. If they do not fit it raises, unless `force` is set."""
        charge = Charge()
        charge.account, charge.memory, charge.size = self, memory, 0
        own, user, total, place = self.own, self.user, self.total, self.memories[memory]
        if not force and (
            own.used + size > own.limit
            or user.used + size > user.limit
            or total.used + size > total.limit
            or place.used + size > place.limit
        ):
            self._find_room(size, self.pools(memory))
        charge.size = size
        self.own.used += size
        self.user.used += size
        self.total.used += size
        self.memories[memory].used += size
        self.used_of[memory] += size
        return charge

    def check_room(self, size: int, memory: int) -> None:
        """Raises unless `size` more bytes fit in one memory, whatever the other limits say."""
        self._find_room(size, (self.memories[memory],))

    def move(self, charge: Charge, memory: int) -> None:
        """Has one of its charges count in another memory, whether or not it fits there."""
        old, size = charge.memory, charge.size
        charge.memory = memory
        self.memories[old].used -= size
        self.used_of[old] -= size
        self.memories[memory].used += size
        self.used_of[memory] += size

    def adopt(self, charge: Charge | None) -> None:
        """Takes over a charge of the same user's, so that it outlives its context."""
        if charge is not None and charge.account is not self:
            old, size, memory = charge.account, charge.size, charge.memory
            charge.account = self
            old.own.used -= size
            old.user.used -= size
            old.total.used -= size
            old.memories[memory].used -= size
            old.used_of[memory] -= size
            self.own.used += size
            self.user.used += size
            self.total.used += size
            self.memories[memory].used += size
            self.used_of[memory] += size

    def admit(self, size: int, memory: int = 0) -> Charge | None:
        """Returns the charge for a new value. A small one has none, but may be refused too."""
        if not self.quick:
            if self._handles > MAX_HANDLES:
                raise ResourceExhaustedError(
                    f"the context has {self._handles} handles, over the limit of {MAX_HANDLES}"
                )
            self._find_room(max(size, SMALL_BYTES), self.pools(memory))
        return self.take(size, memory) if size > SMALL_BYTES else None

    def count_handles(self, handles: int) -> None:
        """Charges for the context's handles, beyond a free allowance."""
        if handles > _FREE_HANDLES or self._handles_charge is not None:
            size = max(handles - _FREE_HANDLES, 0) * SMALL_BYTES
            self._handles = handles
            self._handles_charge = None
            self._handles_charge = self.take(size, force=True) if size else None
            crowded = size and (handles > MAX_HANDLES or self.room < 0)
            self.quick = 0 if crowded else self._usual_quick

    @property
    def handle_bytes(self) -> int:
        """The bytes that its handles count as, wherever their values are."""
        return 0 if (charge := self._handles_charge) is None else charge.size

    def _find_room(self, size: int, pools: Sequence[Pool]) -> None:
        """Raises unless `size` bytes fit in each pool, if need be once others have given way."""
        for pool in pools:
            while pool.used + size > pool.limit and self._drop_early(pool, size):
                pass  # Others may have come meanwhile.
            while (short := pool.used + size - pool.limit) > 0 and self.make_room(pool, short):
                pass
            if pool.used + size > pool.limit:
                raise ResourceExhaustedError(
                    f"it needs {format_bytes(size)}, but {pool.holder} already holds "
                    f"{format_bytes(pool.used)} of the {format_bytes(pool.limit)} that "
                    f"{pool.flag} allows{pool.note}"
                )

    def _drop_early(self, pool: Pool, size: int) -> bool:
        """Drops early values, the newest first, until `size` bytes fit. Says whether it did any."""
        has_dropped = False
        for value, account in reversed(self.early.copy().items()):
            if pool.used + size > pool.limit and pool in account.pools(0):
                has_dropped |= value.give_up_memory()
        return has_dropped

    def close(self) -> None:
        """Gives everything back now, though a running kernel may keep some charges a while."""
        user, total, *nowhere = (Pool("", "", 0) for _ in range(2 + len(self.memories)))
        self.user.used -= self.own.used
        self.total.used -= self.own.used
        self.user, self.total = user, total
        for memory, unlimited in enumerate(nowhere):
            self.memories[memory].used -= self.used_of[memory]
            self.memories[memory] = unlimited


class Contents:
    """The charge for what a resource holds. The slot of each handle to it refers to this."""

    __slots__ = ("__weakref__", "charge", "declared", "dtype", "kept", "shared_account")

    def __init__(self, declared: int = 0, dtype: int = 0) -> None:
        self.declared = declared  # A variable's bytes, as far as its shape tells.
        self.dtype = dtype  # Its code, for a variable that no VarHandleOp has made.
        self.kept: Any = None  # What a worker with a state folder knows of a variable.
        self.charge: Charge | None = None
        self.shared_account: Account | None = None  # It pays, once the variable is shared.

    def hold(self, charge: Charge | None) -> None:
        """Replaces the resource's charge. That of a shared variable moves to the shared account."""
        self.charge = charge
        if self.shared_account is not None:
            self.shared_account.adopt(charge)
