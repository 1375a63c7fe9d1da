"""Brings back what a state folder holds, as an engine starts."""

import logging
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

from teletensor._wire.errors import Error
from teletensor_server.durable import state_pb2 as sp
from teletensor_server.durable.disk import DamageError
from teletensor_server.durable.folder import CONTEXTS, SHARED
from teletensor_server.durable.groups import Member
from teletensor_server.durable.history import History
from teletensor_server.durable.progress import FINISHED, Place, mark_of, place_of_shared
from teletensor_server.durable.replaying import ReplayingExecutor
from teletensor_server.durable.services import Services
from teletensor_server.durable.sharing import DurableShared, OpKey
from teletensor_server.durable.slot_graphs import Decoder
from teletensor_server.engine.engine import Engine
from teletensor_server.engine.resources import Resources
from teletensor_server.state.context import Context
from teletensor_server.state.journal import fingerprint

_log = logging.getLogger(__name__)

_MOST_DEATHS_IN_RESTORE = 8  # More than for an op, as the whole context is at stake.


class Host(Protocol):
    """What recovery needs of the worker."""

    engine: Engine
    services: Services

    def restored_shared(self, user: str, history: History) -> DurableShared: ...

    def restored_context(self, name: str, snapshot: sp.Snapshot, history: History) -> Member: ...

    def note_lost(self, name: str, why: str) -> None: ...

    def end(self, context: Context, why: str) -> None: ...


class _Files(NamedTuple):
    history: History
    generation: int
    snapshot: sp.Snapshot
    records: list[sp.Record]

    @property
    def ending(self) -> str:
        """Why the context ended, if it did."""
        return next((each.ended for each in self.records if each.ended), "")


def shared_folder(root: Path, user: str) -> Path:
    return root / SHARED / fingerprint(user.encode())


class Recovery:
    """Reads the snapshots and applies the logs, which queues their ops again. None runs yet."""

    def __init__(self, host: Host) -> None:
        self._host, self._disk, self._progress = host, host.services.disk, host.services.progress
        self._shared_files: dict[str, _Files] = {}  # By user.
        self._damaged_shared: dict[Path, str] = {}

    def run(self) -> None:
        for folder in self._folders(SHARED):
            self._read_shared(folder)
        contexts = [*filter(None, map(self._read_context, self._folders(CONTEXTS)))]
        self._note_interruptions(contexts)
        self._disk.delete_strays()
        # The variables live by these until the contexts have their handles.
        restored = [*map(self._restore_shared, self._shared_files.values())]
        turns = {key: turn for each, _ in restored for key, turn in each.logged_turns().items()}
        sharers = {key.context for key in turns}
        members = [(self._restore_context(files, sharers), files.ending) for files in contexts]
        self._begin_replay([(x, why) for x, why in members if x], [x for x, _ in restored], turns)

    def _folders(self, kind: str) -> Iterator[Path]:
        for folder in sorted((self._disk.folder / kind).iterdir()):
            if folder.suffix or not folder.is_dir():  # A crash came as it was made or deleted.
                shutil.rmtree(folder, ignore_errors=True)
            else:
                yield folder

    # ---- Reading the files ----

    def _read_shared(self, folder: Path) -> None:
        history = History(self._disk, folder, "what a user shares")
        try:
            files = _Files(history, *history.load())
            # No client can tell that turns are missing, as it can of its own log.
            if history.position < self._progress.row(place_of_shared(folder))[FINISHED]:
                raise DamageError(f"the end of the log in {SHARED}/{folder.name} is missing")
        except DamageError as error:
            self._damaged_shared[folder] = str(error)
            self._disk.report(f"a user's published tensors, queues and keys are lost: {error}")
            history.remove()
        else:
            self._shared_files[files.snapshot.user] = files

    def _read_context(self, folder: Path) -> _Files | None:
        def is_committed(snapshot: sp.Snapshot) -> bool:
            if not (needed := snapshot.context.shared_generation):
                return True
            if (shared := self._shared_files.get(snapshot.user)) is None:
                raise DamageError(self._why_not_shared(snapshot.user))
            return needed <= shared.generation

        history = History(self._disk, folder, "a context")
        try:
            return _Files(history, *history.load(is_committed))
        except DamageError as error:
            self._lose(history, str(error))
            return None

    def _why_not_shared(self, user: str) -> str:
        folder = shared_folder(self._disk.folder, user)
        return self._damaged_shared.get(folder, f"{SHARED}/{folder.name} is missing")

    def _lose(self, history: History, why: str) -> None:
        self._host.note_lost(history.folder.name, _told(why))
        self._disk.report(f"{history.owner} could not be restored: {why}")
        history.remove()

    def _note_interruptions(self, contexts: list[_Files]) -> None:
        """Logs what the last engine was doing when it died, and frees the rows of lost contexts."""
        progress = self._progress
        by_mark = {mark_of(each.history.folder.name): each for each in contexts}
        interrupted = dict(progress.interrupted)
        if progress.interrupted_restore:
            interrupted[Place(progress.interrupted_restore, 0)] = 0
        for place, op in interrupted.items():
            if (files := by_mark.get(place.context)) is not None:
                record = sp.Record(interruption=sp.Interruption(op=op, alone=len(interrupted) == 1))
                files.history.append(record)
                files.records.append(record)
        progress.forget_interruptions()
        shared = {mark_of(each.history.folder.name) for each in self._shared_files.values()}
        for place in progress.places():
            if place.context not in by_mark and place.context not in shared:
                progress.release(place)

    # ---- Making the state ----

    def _restore_shared(self, files: _Files) -> tuple[DurableShared, Decoder]:
        host, snapshot = self._host, files.snapshot
        shared = host.restored_shared(snapshot.user, files.history)
        resources = Resources(host.engine, "shared")  # Its variables have no names.
        slots = Decoder(snapshot.slots, shared.loader, host.services.variables, resources)
        shared.restore(snapshot.shared, slots, files.records)
        return shared, slots

    def _restore_context(self, files: _Files, sharers: set[str]) -> Member | None:
        history, _, snapshot, records = files
        name, devices = history.folder.name, list(snapshot.context.devices)
        if files.ending and name not in sharers:
            self._host.note_lost(name, files.ending)
            history.remove()
            return None
        deaths = sum(x.HasField("interruption") and not x.interruption.op for x in records)
        if deaths >= _MOST_DEATHS_IN_RESTORE:
            self._lose(history, f"the engine died {deaths} times while it read the context in")
            return None
        if self._host.engine.device_names[: len(devices)] != devices:
            self._lose(history, f"it was opened on the devices {' '.join(devices)}")
            return None
        member = self._host.restored_context(name, snapshot, history)
        self._progress.note_restoring(mark_of(name))
        try:
            with member.context.lock:
                _apply(member, snapshot, records)
            is_damaged = shared_folder(self._disk.folder, snapshot.user) in self._damaged_shared
            if member.context.ledger.is_member and is_damaged:
                raise DamageError(self._why_not_shared(snapshot.user))
        except Exception as error:
            if not isinstance(error, Error | DamageError):
                _log.exception("restoring %s failed", history.owner)
            self._disk.report(f"{history.owner} could not be restored: {error}")
            self._host.end(member.context, _told(str(error)))
            member.context.ledger.is_loading = False
            history.remove()
            return None
        finally:
            self._progress.note_restoring(0)
        return member

    def _begin_replay(
        self,
        members: list[tuple[Member, str]],
        shared: list[DurableShared],
        turns: dict[OpKey, sp.Turn],
    ) -> None:
        claimed: set[OpKey] = set()
        for (context, link), _ in members:
            for executor in context.restored_executors:
                claimed.update(executor.begin_replay(turns))
            context.ledger.is_loading = False
            context.ledger.imports.clear()
            context.lease.renew()
            link.end_restore()
        for each in shared:
            each.begin_replay(claimed)
        for (context, _), ending in members:
            if ending:  # What it had finished is run again all the same, for the others' sake.
                self._host.end(context, ending)
            else:
                _log.info("%s restored", context.identity, extra=context.identity.fields)


def _told(why: str) -> str:
    return f"it has restarted, and could not restore the context: {why}"


def _apply(member: Member, snapshot: sp.Snapshot, records: list[sp.Record]) -> None:
    """Gives a context the state that its snapshot has, and then what was logged."""
    context, link = member
    ledger = context.ledger
    for record in records:  # These were logged later than the instructions that will need them.
        match record.WhichOneof("event"):
            case "outcome":
                ledger.outcomes[record.outcome.op] = record
            case "imported":
                ledger.imports[record.imported.handle] = record
            case "interruption" if record.interruption.crowded:
                ledger.crowded[record.interruption.op] += 1
            case "interruption":
                ledger.interrupted[record.interruption.op] += 1
                ledger.interrupted_alone[record.interruption.op] += record.interruption.alone
    if snapshot.context.shared_generation:
        ledger.join_shared()
    slots = ledger.decoder(snapshot.slots)
    context.restore(snapshot.context, slots)
    link.restore(snapshot.context, slots, records)
    del slots
    for record in records:
        match record.WhichOneof("event"):
            case "batch" | "reply":
                link.apply_logged(record)
            case "upload":
                context.apply_logged_upload(record)
            case "cancel":
                if isinstance(
                    executor := context.executors.get(record.cancel.executor), ReplayingExecutor
                ):
                    executor.note_cancel(record.cancel)
