"""The files of one context, or of what one user shares: a snapshot, and the logs that follow it.

Both are numbered by *generation*. A snapshot holds the state as it was when the log of its
generation began. That log is started at once and the snapshot is written later, so until then the
earlier snapshot stands, with both logs.
"""

import os
import re
import shutil
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path

from google.protobuf.message import DecodeError

from teletensor_server.durable import state_pb2 as sp
from teletensor_server.durable.disk import Block, DamageError, Disk, reason_of
from teletensor_server.durable.file_io import write_all
from teletensor_server.durable.folder import FORMAT, flush_to_disk, private_file
from teletensor_server.durable.records import framed, read_records

_NAME = re.compile(r"(snapshot|log)-(\d+)\.(tfrecord|short|new)")
_SIZE_BITS = 36


class History:
    """Writes and reads the files in `folder`. `owner` says whose they are, for messages.

    If the log cannot be written, work goes on without it until the next snapshot. The log is then
    renamed, so that a restart meanwhile takes the state for lost.
    """

    def __init__(self, disk: Disk, folder: Path, owner: str) -> None:
        self._disk, self.folder, self.owner = disk, folder, owner
        self.generation = 0
        self.first_generation = 0  # That of the snapshot from which a restart would begin.
        self.logged_bytes = 0  # In this generation, with the blocks that its records name.
        self.is_short = False  # A restart would find some of the log missing.
        self._log: int | None = None  # Its descriptor.
        self._sizes: Counter[str] = Counter()  # Of its files.
        self._blocks: dict[int, set[Block]] = {}  # That each generation's files name.
        self._unflushed: list[Block] | None = None  # None if there is nothing to flush.
        self._is_removed = False
        self._lock = threading.RLock()
        self._log_name = ""

    def _path(self, kind: str, generation: int, suffix: str = "tfrecord") -> Path:
        return self.folder / f"{kind}-{generation}.{suffix}"

    @property
    def position(self) -> int:
        """The generation and the size of its log, as one number that only grows."""
        with self._lock:
            return self.generation << _SIZE_BITS | self._sizes[self._log_name]

    # ---- Writing ----

    def append(self, record: sp.Record, blocks: Collection[Block] = ()) -> None:
        """Adds a record, which the process's death cannot then take back. It names `blocks`."""
        if blocks:
            record.blocks.extend(each.message for each in blocks)
        data = framed(record.SerializeToString())
        with self._lock:
            self.logged_bytes += len(data)
            if self._log is None:
                return
            try:
                self._write(self._log, self._log_name, data)
            except OSError as error:
                self._fall_short(error)
            if self._unflushed is None:
                self._unflushed = []
            if blocks:
                self._unflushed += blocks
                self._blocks[self.generation].update(blocks)
                self.logged_bytes += sum(each.size for each in blocks)

    def _write(self, descriptor: int, name: str, data: bytes) -> None:
        self._disk.reserve(size := len(data))
        self._sizes[name] += size
        write_all(descriptor, data)

    def _fall_short(self, error: OSError) -> None:
        """Gives up the log. All the files go, as they are of no use without it and take room."""
        self._close_log()
        self.is_short = True
        with suppress(OSError):
            short = self._path("log", self.generation, "short")
            os.truncate(self._path("log", self.generation).rename(short), 0)
        self._delete(lambda _, suffix: suffix == "tfrecord")
        self._blocks = {self.generation: set()}
        self._disk.report(
            f"{self.owner} would not survive a restart, since its log cannot be written: "
            f"{reason_of(error)}"
        )

    def _close_log(self) -> None:
        if self._log is not None:
            os.close(self._log)
            self._log = None

    def next_generation(self) -> int:
        """Starts a new log, and returns its number. Nothing may change its owner meanwhile."""
        with self._lock:
            self._close_log()
            self.generation, self.logged_bytes = self.generation + 1, 0
            self._blocks[self.generation] = set()
            if not self._is_removed:
                self._open_log()
            return self.generation

    def _open_log(self) -> None:
        path = self._path("log", self.generation)
        self._log_name = path.name
        try:
            self.folder.mkdir(0o700, exist_ok=True)
            self._log = private_file(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        except OSError as error:
            self._fall_short(error)

    def begin(self, snapshot: sp.Snapshot) -> None:
        """Starts with the snapshot of a new owner. It does not wait for the disk."""
        with self._lock:
            # Under another name until it is whole, or a crash would leave what looks like damage.
            folder, self.folder = self.folder, self.folder.with_suffix(".new")
            generation, snapshot.format = self.next_generation(), FORMAT
            self.first_generation = generation
            try:
                try:
                    self._write_file(self._path("snapshot", generation), snapshot)
                finally:
                    self.folder = folder
                    folder.with_suffix(".new").rename(folder)
            except OSError as error:
                self._fall_short(error)

    def _write_file(self, path: Path, snapshot: sp.Snapshot) -> None:
        descriptor = private_file(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        try:
            self._write(descriptor, path.name, framed(snapshot.SerializeToString()))
        finally:
            os.close(descriptor)
        self._disk.last_snapshot_at = time.time()

    def write_snapshot(self, snapshot: sp.Snapshot, blocks: Collection[Block]) -> None:
        """Writes this generation's snapshot, whole or not at all. It may raise OSError."""
        snapshot.format = FORMAT
        snapshot.blocks.extend(each.message for each in blocks)
        draft, path = (self._path("snapshot", self.generation, x) for x in ("new", "tfrecord"))
        try:
            self._disk.flush(blocks)
            self._write_file(draft, snapshot)
            flush_to_disk(draft)
            with self._lock:
                if self._log is None:
                    raise OSError("its log is not being written")
                draft.rename(path)
                self._sizes[path.name] = self._sizes.pop(draft.name)
                self._blocks[self.generation].update(blocks)
            flush_to_disk(self.folder)
        finally:
            self._delete(lambda _, suffix: suffix == "new")

    def drop_earlier(self) -> None:
        """Deletes what this generation's snapshot has replaced."""
        with self._lock:
            self._blocks = {self.generation: self._blocks.get(self.generation, set())}
            self.is_short, self.first_generation = self._log is None, self.generation
        self._delete(lambda generation, _: generation < self.generation)

    def _delete(self, is_chosen: Callable[[int, str], bool]) -> None:
        for path, _, generation, suffix in self._files():
            if is_chosen(generation, suffix):
                with suppress(OSError):
                    path.unlink()
        with self._lock:
            for name in self._sizes.keys() - {path.name for path, *_ in self._files()}:
                self._disk.count(-self._sizes.pop(name))

    def flush(self) -> None:
        """Waits until all that has been logged would survive a power cut."""
        with self._lock:
            blocks, self._unflushed = self._unflushed, None
        if blocks is not None:
            with suppress(OSError):  # The files may have been replaced meanwhile.
                self._disk.flush(blocks)
                for path in (*(each for each, *_ in self._files()), self.folder):
                    flush_to_disk(path)
                flush_to_disk(self.folder.parent)

    def remove(self) -> None:
        """Deletes the folder. Nothing is written from now on."""
        with self._lock:
            self._is_removed = True
            self._close_log()
            self._blocks, self._unflushed = {self.generation: set()}, None
        with suppress(OSError):  # At one stroke, so that a crash leaves nothing that looks damaged.
            self.folder = self.folder.rename(self.folder.with_suffix(".ended"))
        shutil.rmtree(self.folder, ignore_errors=True)
        self._delete(lambda *_: True)

    # ---- Reading ----

    def _files(self) -> Iterator[tuple[Path, str, int, str]]:
        """Yields each file's path, kind, generation and suffix."""
        with suppress(OSError):
            for name in os.listdir(self.folder):
                if match := _NAME.fullmatch(name):
                    yield self.folder / name, match[1], int(match[2]), match[3]

    def load(
        self, is_committed: Callable[[sp.Snapshot], bool] = lambda _: True
    ) -> tuple[int, sp.Snapshot, list[sp.Record]]:
        """Reads the latest snapshot with its generation and the records since, and reopens the log.

        It raises DamageError if any of that is missing.
        """
        files = list(self._files())
        whole = [(kind, number) for _, kind, number, suffix in files if suffix == "tfrecord"]
        for first in sorted((n for kind, n in whole if kind == "snapshot"), reverse=True):
            if is_committed(snapshot := self._read_snapshot(self._path("snapshot", first))):
                break
            self._path("snapshot", first).unlink()
        else:
            if any(suffix == "short" for *_, suffix in files):
                raise DamageError("the state folder had no room for its log")
            raise DamageError(f"{self._shown(self.folder)} in the state folder has no snapshot")
        self.generation = max([first, *(number for kind, number in whole if kind == "log")])
        records = [each for n in range(first, self.generation + 1) for each in self._read_log(n)]
        named = [*snapshot.blocks, *(block for record in records for block in record.blocks)]
        self._blocks = {self.generation: set(self._disk.adopt(named))}
        self._delete(lambda generation, suffix: generation < first or suffix != "tfrecord")
        for path, *_ in self._files():
            self._disk.count(self._sizes.setdefault(path.name, path.stat().st_size))
        written_at = self._path("snapshot", first).stat().st_mtime
        self._disk.last_snapshot_at = max(self._disk.last_snapshot_at or 0, written_at)
        self.first_generation = first
        self._open_log()
        return first, snapshot, records

    def _read_snapshot(self, path: Path) -> sp.Snapshot:
        with suppress(OSError, ValueError, DecodeError):
            (data,) = read_records(path.read_bytes()).whole
            snapshot = sp.Snapshot.FromString(data)
            if snapshot.format == FORMAT:
                return snapshot
        raise self._damage(path)

    def _read_log(self, generation: int) -> list[sp.Record]:
        path = self._path("log", generation)
        try:
            whole, size, is_damaged = read_records(data := path.read_bytes())
            if is_damaged or (size < len(data) and generation < self.generation):
                raise self._damage(path)
            if size < len(data):
                self._disk.report(f"dropped an unfinished record at the end of {self._shown(path)}")
                os.truncate(path, size)
            self.logged_bytes += size
            return [*map(sp.Record.FromString, whole)]
        except (OSError, DecodeError):
            raise self._damage(path) from None

    def _damage(self, path: Path) -> DamageError:
        return DamageError(f"the file {self._shown(path)} in the state folder is damaged")

    def _shown(self, path: Path) -> Path:
        return path.relative_to(self._disk.folder)
