"""Which contexts' snapshots are taken together.

A *group* is one context, or all those that share things together with what they share.
"""

from collections.abc import Sequence
from typing import NamedTuple

from teletensor_server.durable.context import DurableContext
from teletensor_server.durable.executor import DurableExecutor
from teletensor_server.durable.history import History
from teletensor_server.durable.link import DurableLink
from teletensor_server.durable.sharing import DurableShared
from teletensor_server.state.memory.quotas import Pool


class Member(NamedTuple):
    context: DurableContext
    link: DurableLink

    @property
    def has_changed(self) -> bool:
        """Whether its last snapshot is out of date."""
        ledger = self.context.ledger
        return ledger.has_run or ledger.history.is_short or bool(ledger.history.logged_bytes)


class Group(NamedTuple):
    members: Sequence[Member]
    shared: DurableShared | None

    @property
    def histories(self) -> list[History]:
        """Its members', and then that of what they share."""
        own = [each.context.ledger.history for each in self.members]
        return [*own, self.shared.history] if self.shared else own

    def apart(self) -> list["Group"]:
        """Returns a group for each member whose snapshot does not need the others'."""
        if (shared := self.shared) is None:
            return []
        free = (x for x in self.members if not shared.is_bound(x.context.ledger.fingerprint))
        return [Group([each], None) for each in free]

    @property
    def pools(self) -> set[Pool]:
        """All in which its values may count."""
        accounts = [each.context.meter.account for each in self.members]
        if self.shared is not None:
            accounts.append(self.shared.account)
        return {pool for x in accounts for pool in x.all_pools}

    def has_room_for(self, size: int) -> bool:
        """Whether each member could take so many bytes more, on any device."""
        accounts = (each.context.meter.account for each in self.members)
        return all(size <= x.room_in(n) for x in accounts for n in range(len(x.memories)))

    def executors(self) -> list[DurableExecutor]:
        return [each for x in self.members for each in x.context.ledger.executors.members()]

    @property
    def is_replaying(self) -> bool:
        is_any = any(each.context.is_replaying for each in self.members)
        return is_any or (self.shared is not None and self.shared.is_replaying)

    @property
    def is_out_of_date(self) -> bool:
        """Whether a context has begun to share, or has ended, since the group was made."""
        if self.shared is not None:
            return len(self.shared.members) != len(self.members)
        context = self.members[0].context
        if context.ledger.is_member:
            return context.ledger.shared.is_bound(context.ledger.fingerprint)
        return context.ended is not None
