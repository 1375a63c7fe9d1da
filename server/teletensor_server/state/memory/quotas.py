"""Memory, counted for each context, each token's name and the whole worker.

Counts change in finalizers, so there are no locks. The interpreter does not switch threads
between statements that make no call.
"""

import math
from collections.abc import Callable
from typing import Protocol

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

    __slots__ = ("__weakref__", "early", "flag", "holder", "limit", "used")

    def __init__(self, holder: str, flag: str, limit: int) -> None:
        self.holder = holder
        self.flag = flag
        self.limit = limit or math.inf
        self.used = 0
        self.early: dict[Early, Account] = {}  # Only the whole worker's has any. Oldest first.


class Charge:
    """Bytes that count against an account for as long as anything refers to this object.

    Values that share memory share one charge.
    """

    __slots__ = ("account", "size")

    account: "Account"
    size: int

    def __del__(self) -> None:
        account, size = self.account, self.size
        account.own.used -= size
        account.user.used -= size
        account.total.used -= size


class Account:
    """Makes one context's charges, each of which counts in three pools.

    Those are the context's own, its user's and the whole worker's. `make_room` may end other
    contexts, to free bytes in a pool.
    """

    def __init__(
        self, own: Pool, user: Pool, total: Pool, make_room: Callable[[Pool, float], None]
    ) -> None:
        self.own, self.user, self.total = own, user, total
        self.early = total.early
        self._make_room = make_room
        tightest = min(own.limit, user.limit, total.limit)
        self.limit = 0 if tightest == math.inf else int(tightest)
        self._usual_quick = (self.limit or 1 << 40) // _QUICK_SHARE
        self.quick = self._usual_quick  # 0: each op must be looked at before it runs.
        self._handles = 0
        self._handles_charge: Charge | None = None

    @property
    def room(self) -> float:
        """The bytes that are left in the fullest of its pools."""
        return min(pool.limit - pool.used for pool in (self.own, self.user, self.total))

    def take(self, size: int, *, force: bool = False) -> Charge:
        """Charges `size` bytes. If they do not fit it raises, unless `force` is set."""
        charge = Charge()
        charge.account, charge.size = self, 0
        own, user, total = self.own, self.user, self.total
        if not force and (
            own.used + size > own.limit
            or user.used + size > user.limit
            or total.used + size > total.limit
        ):
            self._find_room(size)
        charge.size = size
        self.own.used += size
        self.user.used += size
        self.total.used += size
        return charge

    def adopt(self, charge: Charge | None) -> None:
        """Takes over a charge of the same user's, so that it outlives its context."""
        if charge is not None and charge.account is not self:
            old, size = charge.account, charge.size
            charge.account = self
            old.own.used -= size
            old.user.used -= size
            old.total.used -= size
            self.own.used += size
            self.user.used += size
            self.total.used += size

    def admit(self, size: int) -> Charge | None:
        """Returns the charge for a new value. A small one has none, but may be refused too."""
        if not self.quick:
            if self._handles > MAX_HANDLES:
                raise ResourceExhaustedError(
                    f"the context has {self._handles} handles, over the limit of {MAX_HANDLES}"
                )
            self._find_room(max(size, SMALL_BYTES))
        return self.take(size) if size > SMALL_BYTES else None

    def count_handles(self, handles: int) -> None:
        """Charges for the context's handles, beyond a free allowance."""
        if handles > _FREE_HANDLES or self._handles_charge is not None:
            size = max(handles - _FREE_HANDLES, 0) * SMALL_BYTES
            self._handles = handles
            self._handles_charge = None
            self._handles_charge = self.take(size, force=True) if size else None
            crowded = size and (handles > MAX_HANDLES or self.room < 0)
            self.quick = 0 if crowded else self._usual_quick

    def _find_room(self, size: int) -> None:
        """Raises unless `size` bytes fit in each pool, if need be once others have given way."""
        for pool in (self.own, self.user, self.total):
            while pool.used + size > pool.limit and self._drop_early(pool, size):
                pass  # Others may have come meanwhile.
            if pool is not self.own and pool.used + size > pool.limit:
                self._make_room(pool, pool.used + size - pool.limit)
            if pool.used + size > pool.limit:
                raise ResourceExhaustedError(
                    f"it needs {format_bytes(size)}, but {pool.holder} already holds "
                    f"{format_bytes(pool.used)} of the {format_bytes(pool.limit)} that "
                    f"{pool.flag} allows"
                )

    def _drop_early(self, pool: Pool, size: int) -> bool:
        """Drops early values, the newest first, until `size` bytes fit. Says whether it did any."""
        has_dropped = False
        for value, account in reversed(self.early.copy().items()):
            if pool.used + size > pool.limit and pool in (account.own, account.user, account.total):
                has_dropped |= value.give_up_memory()
        return has_dropped

    def close(self) -> None:
        """Gives everything back now, though a running kernel may keep some charges a while."""
        nowhere = Pool("", "", 0), Pool("", "", 0)
        self.user.used -= self.own.used
        self.total.used -= self.own.used
        self.user, self.total = nowhere


class Contents:
    """The charge for what a resource holds. The slot of each handle to it refers to this."""

    __slots__ = ("charge", "declared", "shared_account")

    def __init__(self, declared: int = 0) -> None:
        self.declared = declared  # A variable's bytes, as far as its shape tells.
        self.charge: Charge | None = None
        self.shared_account: Account | None = None  # It pays, once the variable is shared.

    def hold(self, charge: Charge | None) -> None:
        """Replaces the resource's charge. That of a shared variable moves to the shared account."""
        self.charge = charge
        if self.shared_account is not None:
            self.shared_account.adopt(charge)
