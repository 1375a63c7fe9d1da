"""What goes in a group's snapshots, and the order in which they reach the disk."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from teletensor_server.durable import state_pb2 as sp
from teletensor_server.durable.context import DurableContext
from teletensor_server.durable.groups import Group, Member
from teletensor_server.durable.history import History
from teletensor_server.durable.link import locked
from teletensor_server.durable.progress import Place, mark_of
from teletensor_server.durable.queued_work import NotNow
from teletensor_server.durable.saving import Saver, Sizes
from teletensor_server.durable.services import Services
from teletensor_server.durable.sharing import DurableShared
from teletensor_server.durable.slot_graphs import Encoder
from teletensor_server.engine.engine import Engine

_INLINE_BYTES = 16 << 10


class TooMuch(Exception):
    """A snapshot was not begun, as it would have had too much to write."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes


class Draft(NamedTuple):
    """A snapshot whose values `saver` has yet to write."""

    history: History
    snapshot: sp.Snapshot
    saver: Saver
    sizes: Sizes
    finished_executors: Sequence[Place] = ()


class Drafter:
    """Lists a group's state in drafts, and later makes those its snapshots."""

    def __init__(self, engine: Engine, services: Services, incarnation: Callable[[], int]) -> None:
        self._engine, self._services, self._incarnation = engine, services, incarnation

    def capture(
        self, group: Group, is_retake: bool, most_bytes: float
    ) -> tuple[list[Draft], list[DurableContext]]:
        """Lists a stopped group's state, and starts its next logs. It also returns who has ended.

        A member that has not changed is left out, unless this is a retake of what had no room.
        """
        shared, drafts, ended = group.shared, [], []
        with ExitStack() as stack:
            for member in group.members:
                stack.enter_context(member.link.held())
            if shared is not None:
                for lock in (shared.locked, shared.joining):
                    stack.enter_context(locked(lock))
            if group.is_out_of_date:
                raise NotNow("a context has begun to share, or has ended")
            stack.enter_context(locked(self._services.spiller.emptying))
            for member in group.members:
                context = member.context
                if context.ended is not None:
                    if not all(x.idle for x in context.ledger.executors.members()):
                        raise NotNow("a context that has ended is finishing an op")
                    ended.append(context)
                elif shared is None or is_retake or member.has_changed:
                    drafts.append(self._draft_of(member, shared))
            if shared is not None:
                drafts.append(self._draft_of_shared(shared))
            if (sizes := Sizes.total(x.sizes for x in drafts)).to_write > most_bytes:
                raise TooMuch(sizes)
            for draft in drafts:
                draft.history.next_generation()
            for member in group.members:
                member.context.ledger.has_run = False
        return drafts, ended

    def _draft_of(self, member: Member, shared: DurableShared | None) -> Draft:
        context, progress = member.context, self._services.progress
        snapshot = context.describe(self._incarnation())
        if shared is not None:
            snapshot.context.shared_generation = shared.history.generation + 1
        elif context.ledger.is_member:
            snapshot.context.shared_generation = context.ledger.shared.history.first_generation
        saver = Saver(self._engine, self._services.disk, _INLINE_BYTES)
        encoder = Encoder(saver, snapshot.slots, lambda variable: not variable.is_shared)
        context.save(snapshot.context, encoder)
        member.link.save(snapshot.context, encoder)
        encoder.finish()
        mark = mark_of(context.identity.fingerprint)
        finished = [
            x
            for x in progress.places()
            if x.context == mark and x.executor not in context.executors
        ]
        return Draft(context.ledger.history, snapshot, saver, saver.sizes(), finished)

    def _draft_of_shared(self, shared: DurableShared) -> Draft:
        snapshot = sp.Snapshot(user=shared.user)
        saver = Saver(self._engine, self._services.disk, _INLINE_BYTES)
        encoder = Encoder(saver, snapshot.slots, lambda _: True)
        shared.save(snapshot.shared, encoder)
        encoder.finish()
        return Draft(shared.history, snapshot, saver, saver.sizes())

    def commit(self, group: Group, drafts: Sequence[Draft]) -> None:
        """Writes the snapshots. The members' count once the last, of what they share, is there."""
        for member in group.members:  # Turns that it has passed must not be lost in a power cut.
            member.context.ledger.shared.history.flush()
        for draft in drafts:
            draft.history.write_snapshot(draft.snapshot, draft.saver.blocks)
        for draft in drafts:
            draft.history.drop_earlier()
            for place in draft.finished_executors:
                self._services.progress.release(place)
