"""A worker that keeps its contexts in a state folder."""

import itertools
import math
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.bell import Bell
from teletensor_server.durable import state_pb2 as sp
from teletensor_server.durable.context import DurableContext
from teletensor_server.durable.copy_buffer import CopyBuffer
from teletensor_server.durable.disk import Disk
from teletensor_server.durable.folder import CONTEXTS
from teletensor_server.durable.gate import Pause
from teletensor_server.durable.groups import Group, Member
from teletensor_server.durable.history import History
from teletensor_server.durable.link import DurableLink
from teletensor_server.durable.progress import ProgressTable, mark_of
from teletensor_server.durable.recovery import Recovery, shared_folder
from teletensor_server.durable.services import Services
from teletensor_server.durable.sharing import DurableShared
from teletensor_server.durable.snapshots import Snapshots
from teletensor_server.durable.spilling import Spiller
from teletensor_server.durable.stored import Loader
from teletensor_server.durable.variables import Variables
from teletensor_server.durable.weak_group import WeakGroup
from teletensor_server.engine.engine import Engine
from teletensor_server.frontends.native.link import Link, new_link
from teletensor_server.peers.connections import Peers
from teletensor_server.policy.access import Caller
from teletensor_server.policy.limits import FINAL_SNAPSHOT_SECONDS
from teletensor_server.policy.settings import Settings
from teletensor_server.state.context import Context
from teletensor_server.state.identity import Identity, Lease, identity_for
from teletensor_server.state.journal import Life, fingerprint
from teletensor_server.state.memory.quotas import Account, Pool
from teletensor_server.state.memory.slots import Slot
from teletensor_server.state.shared import Shared
from teletensor_server.state.worker import Worker


class DurableWorker(Worker):
    """Restores the contexts that `folder` has, logs what they do, and spills for them.

    It keeps the incarnation of the contexts that it restores, so their clients and peers go on as
    after a cut. Calls that need a context wait until `restore` has returned.
    """

    def __init__(
        self, settings: Settings, engine: Engine, life: Life, folder: Path, peers: Peers
    ) -> None:
        super().__init__(settings, engine, life)
        self._peers = peers
        disk, executors = Disk(folder, settings.max_disk), WeakGroup()  # type: ignore[var-annotated]
        no_client = Pool("", "", 0), Pool("", "", 0)
        buffer = CopyBuffer(Account(*no_client, self._total, self._memories, lambda *_: False))
        spiller = Spiller(engine, disk, buffer, self._holdings, executors.members, self._loader_for)
        self.services = Services(
            disk, ProgressTable(disk), spiller, Variables(engine), executors, self._reclaim_disk
        )
        self._snapshots = Snapshots(
            engine,
            self.services,
            lambda: self.incarnation,
            self._groups,
            self._forget,
            settings.snapshot_interval,
        )
        # By fingerprint. One that has ended stays while a replay of what it shared may need it.
        self._members: dict[str, Member] = {}
        self._returning = set(os.listdir(folder / CONTEXTS))  # Their clients have yet to hear.
        self._is_restored = threading.Event()

    # ---- Starting and stopping ----

    def restore(self) -> None:
        """Brings back what the folder has. The ops that were queued run once it has returned."""
        gate = self.services.gate
        gate.begin(pause := Pause(self.services.executors.members, math.inf, Bell()))
        Recovery(self).run()
        numbers = (each.context.identity.number for each in self._members.values())
        self._numbers = itertools.count(max([self.services.progress.last_number, *numbers]) + 1)
        self._returning &= self._contexts.keys()
        gate.end(pause)
        self._is_restored.set()
        self._snapshots.start()

    def restored_shared(self, user: str, history: History) -> DurableShared:
        shared = self._shared_by(user)
        assert isinstance(shared, DurableShared)
        history.owner, shared.history = shared.history.owner, history
        return shared

    def restored_context(self, name: str, snapshot: sp.Snapshot, history: History) -> Member:
        saved = snapshot.context
        opened = pb.OpenRequest.FromString(saved.opened.SerializeToString())
        identity = identity_for(opened, saved.number, name, snapshot.user)
        history.owner, self.incarnation = str(identity), saved.incarnation
        member = self._add_member(
            identity, Lease(opened.lease_seconds, saved.gives_way), opened, history
        )
        member.context.ledger.is_loading = True
        with self._lock:
            self._contexts[name] = member.context
        return member

    def note_lost(self, name: str, why: str) -> None:
        self._endings[name] = why

    def stop(self, why: str) -> None:
        """Leaves its contexts in the folder. Their logs would do, and a snapshot saves a replay."""
        self.services.progress.note_stopping()
        self._snapshots.flush()
        self._snapshots.take_all(FINAL_SNAPSHOT_SECONDS)
        self._snapshots.flush()
        if self._snapshots.is_incomplete:
            self.services.disk.report(
                "the last snapshot is incomplete, so some tensors may be lost"
            )
        for context in self.contexts():
            if not isinstance(context, DurableContext):
                self.end(context, why)

    # ---- Contexts ----

    def open(
        self, request: pb.OpenRequest, caller: Caller, *, can_be_restored: bool = False
    ) -> Context:
        self._is_restored.wait()
        context = super().open(request, caller, can_be_restored=can_be_restored)
        _note_client(context)
        return context

    def _new_context(
        self, identity: Identity, lease: Lease, request: pb.OpenRequest, can_be_restored: bool
    ) -> Context:
        self.services.progress.last_number = identity.number
        if not can_be_restored:
            return super()._new_context(identity, lease, request, can_be_restored)
        opened = pb.OpenRequest(
            address_space=identity.address_space,
            address=identity.address,
            peer_ca=identity.peer_ca,
            client=identity.client,
            compile=request.compile,
        )
        disk = self.services.disk
        history = History(disk, disk.folder / CONTEXTS / identity.fingerprint, str(identity))
        context, _ = self._add_member(identity, lease, opened, history)
        history.begin(context.describe(self.incarnation))
        return context

    def _add_member(
        self, identity: Identity, lease: Lease, opened: pb.OpenRequest, history: History
    ) -> Member:
        parts = self._parts_for(identity, opened)
        context = DurableContext(identity, lease, opened, history, self.services, **parts)
        member = self._members[identity.fingerprint] = Member(
            context, DurableLink(context, self._peers)
        )
        return member

    def _new_shared(self, user: str, account: Account) -> Shared:
        disk = self.services.disk
        history = History(disk, shared_folder(disk.folder, user), f"what {user} shares")
        return DurableShared(user, history, self._loader_for(account), self.services)

    def link_for(self, context: Context) -> Link:
        member = self._members.get(context.identity.fingerprint)
        return (
            member.link if member and member.context is context else new_link(self._peers, context)
        )

    def is_restoring(self, key: pb.ContextKey, caller: Caller) -> bool:
        name = fingerprint(key.key)
        is_returning = name in self._returning
        if self._is_restored.is_set():
            self._returning.discard(name)
        return is_returning

    def find(self, key: pb.ContextKey, caller: Caller) -> Context:
        self._is_restored.wait()
        context = super().find(key, caller)
        _note_client(context)
        return context

    def _why_unknown(self, key: pb.ContextKey) -> str:
        why = (
            "it has restarted" if key.incarnation == self.incarnation else super()._why_unknown(key)
        )
        return f"{why}, and its state folder does not have the context, which may have ended"

    def find_exporter(self, ticket: pb.Ticket) -> Context:
        self._is_restored.wait()
        return super().find_exporter(ticket)

    def close(self, key: bytes, caller: Caller) -> None:
        self._is_restored.wait()
        super().close(key, caller)

    def evict(self, request: pb.EvictRequest, caller: Caller) -> list[pb.ContextStatus]:
        self._is_restored.wait()
        return super().evict(request, caller)

    def end(self, context: Context, why: str) -> None:
        if not isinstance(context, DurableContext):
            super().end(context, why)
            return
        ledger = context.ledger
        with context.lock:
            ledger.history.append(sp.Record(ended=why))
            super().end(context, why)
        self._returning.discard(ledger.fingerprint)
        if not ledger.is_member:
            self._forget(context)

    def _forget(self, context: DurableContext) -> None:
        """Deletes the files of a context that has ended."""
        ledger, progress = context.ledger, self.services.progress
        self._members.pop(ledger.fingerprint, None)
        ledger.shared.leave(ledger.fingerprint)
        ledger.history.remove()
        mark = mark_of(ledger.fingerprint)
        for executor in ledger.executors.members():
            executor.leave_progress()
        for place in progress.places():
            if place.context == mark:
                progress.release(place)

    def _groups(self) -> list[Group]:
        members = list(self._members.values())
        groups = [Group([each], None) for each in members if not each.context.ledger.is_member]
        for shared in self._all_shared():
            if shared.history.generation:
                sharers = [
                    x for x in members if x.context.ledger.is_member and x.context.shared is shared
                ]
                groups.append(Group(sharers, shared))
        return groups

    def _all_shared(self) -> list[DurableShared]:
        return [each for each in list(self._shared.values()) if isinstance(each, DurableShared)]

    # ---- Memory and disk ----

    def _holdings(self) -> Iterator[Slot]:
        for context, _ in list(self._members.values()):
            yield from context.holdings()
        for shared in self._all_shared():
            yield from shared.holdings()

    def _loader_for(self, account: Account) -> Loader:
        for context, _ in list(self._members.values()):
            if context.meter.account is account:
                return context.ledger.loader
        return Loader(self.engine, self.services.disk, self._buffer_pool, account, "")

    def _make_room(self, asker: str, pool: Pool, needed: float) -> bool:
        """Spills. Only if that cannot be done does a silent client lose its context."""
        spiller, member = self.services.spiller, self._members.get(asker)
        refusals, goal = self.services.disk.refusals, pool.used - needed
        has_room = spiller.make_room(member and member.context.meter.account, pool, needed)
        if pool in self.gpu_memories:
            spiller.relieve_host(self._memories[0])
        if has_room:
            return True
        pool.note = self._why_not_spilled(pool, pool.used - goal, refusals)
        return not spiller.is_giving_way and super()._make_room(asker, pool, pool.used - goal)

    def _why_not_spilled(self, pool: Pool, needed: float, refusals_before: int) -> str:
        disk = self.services.disk
        if disk.refusals != refusals_before:
            return f"; nothing more can be spilled, since {disk.problem}"
        if needed > pool.used:
            return ""
        if needed > self.services.spiller.most_to_spill(pool):
            return "; each tensor counts as 1 KiB even when it is spilled"
        return "; that cannot be spilled, since an op's inputs and results must fit together"

    def _reclaim_disk(self) -> None:
        self._snapshots.take_all()

    def state_status(self) -> pb.StateStatus:
        disk, last = self.services.disk, self.services.disk.last_snapshot_at
        is_replaying = not self._is_restored.is_set() or any(x.is_replaying for x in self._groups())
        return pb.StateStatus(
            spilled_bytes=disk.spilled_bytes,
            disk_bytes=max(disk.used, 0),
            max_disk=disk.limit,
            snapshot_age_seconds=None if last is None else max(time.time() - last, 0),
            recovering=is_replaying,
            problem=disk.problem,
            problem_age_seconds=time.monotonic() - disk.problem_at if disk.problem else 0,
        )


def _note_client(context: Context) -> None:
    if isinstance(context, DurableContext):
        context.ledger.has_client.set()
