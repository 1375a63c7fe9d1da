"""`Location`, the interface to any file or folder, and its implementation for this machine.

A save writes its files into a folder from `staging`, and `adopt` then moves each into place in one
step, so that no reader sees half a file.
"""

import errno
import os
import re
import secrets
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Literal

from teletensor._wire.errors import (
    NO_SUCH_FILE,
    AbortedError,
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
    MissingFileError,
    PermissionDeniedError,
    ResourceExhaustedError,
)

PIECE_BYTES = 8 << 20  # How much is read or copied at a time.

STAGING = ".teletensor-saving-"  # Starts the name of whatever a save has yet to finish.
_ASIDE = ".teletensor-replaced-"  # Starts the name of a folder while a save replaces it.

Kind = Literal["file", "folder"] | None


@contextmanager
def reporting(shown: str) -> Iterator[None]:
    """Turns what a file system raises into an error that starts with `shown`."""
    try:
        yield
    except Error:
        raise
    except (FileNotFoundError, NotADirectoryError):
        raise MissingFileError(f"{shown}: {NO_SUCH_FILE}") from None
    except PermissionError as error:
        raise PermissionDeniedError(f"{shown}: {error.strerror or error}") from None
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        problem = ResourceExhaustedError if full else FailedPreconditionError
        raise problem(f"{shown}: {error.strerror or error}") from None


class Location(ABC):
    """A file or folder, which need not exist. `str` gives its path as the user wrote it."""

    def __init__(self, path: str, shown: str) -> None:
        self.path = path
        self._shown = shown

    def __str__(self) -> str:
        return self._shown

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    def __truediv__(self, name: str) -> "Location":
        return self._at(f"{self.path}/{name}", os.path.join(self._shown, name))

    @property
    def parent(self) -> "Location":
        return self._at(os.path.dirname(self.path), os.path.dirname(self._shown.rstrip("/")))

    def missing(self) -> Error:
        """Makes the error that says that this does not exist."""
        return MissingFileError(f"{self}: {NO_SUCH_FILE}")

    def reporting(self) -> AbstractContextManager[None]:
        """Turns what a file system raises into an error that names this file."""
        return reporting(str(self))

    def reporting_only(self) -> AbstractContextManager[None]:
        """Does as `reporting`, but holds no lock, so that other threads can read meanwhile."""
        return reporting(str(self))

    @abstractmethod
    def _at(self, path: str, shown: str) -> "Location":
        """Makes a location for another path on the same file system."""

    @abstractmethod
    def kind(self) -> Kind:
        """Says whether this is a file or a folder, or returns None if it does not exist."""

    @abstractmethod
    def size(self) -> int:
        """Returns the file's size in bytes."""

    @abstractmethod
    def version(self) -> object:
        """Returns a value that changes when the file is replaced."""

    def stamp(self, version: object) -> str:
        """Returns what of a `version` is the same on every machine that shares the file."""
        return str(version)

    def check_version(self, version: object) -> None:
        """Raises if the file has been replaced since it had `version`."""
        if self.version() != version:
            raise self.replaced()

    def replaced(self) -> Error:
        return AbortedError(f"{self} has been replaced since it was opened: open it again")

    @abstractmethod
    def names(self) -> list[str]:
        """Lists what this folder holds, sorted. The list is empty if it does not exist."""

    @abstractmethod
    def open(self) -> BinaryIO:
        """Opens the file for reading. The result can seek."""

    def read_bytes(self) -> bytes:
        with self.reporting(), self.open() as file:
            return file.read()

    def local_path(self) -> Path | None:
        """Returns the real path, if it is on this machine, for a library to open by itself."""
        return None

    @abstractmethod
    def link_or_copy_to(self, file: Path) -> None:
        """Makes this file readable at `file`, with no copy if it is on this machine."""

    @abstractmethod
    @contextmanager
    def staging(self) -> Iterator[Path]:
        """Gives a temporary local folder, for files that will be adopted into this one."""

    @abstractmethod
    def adopt(self, file: Path) -> None:
        """Replaces this file with a staged one, in one step. The staged file stays too."""

    @abstractmethod
    def adopt_folder(self, folder: Path, marker: str) -> None:
        """Replaces this folder with a staged one, which no reader takes without its `marker`."""

    def settled(self) -> "Location":
        """Returns this, or if a save was killed as it replaced this folder, the old one."""
        return self

    @abstractmethod
    def remove(self) -> None:
        """Deletes this file, if it exists."""

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Keeps other saves out of this folder, where the file system can."""
        yield


def _resolve_anywhere(path: str, writing: bool) -> str:
    return os.path.realpath(path)


class LocalLocation(Location):
    """A file or folder on this machine.

    `resolve` takes a path and whether it is to be written, and gives the real path or raises. A
    worker uses it to keep clients inside its data root.
    """

    def __init__(
        self, path: str, shown: str, resolve: Callable[[str, bool], str] = _resolve_anywhere
    ) -> None:
        super().__init__(path.rstrip("/") or "/", shown)
        self._resolve = resolve

    def _at(self, path: str, shown: str) -> Location:
        return LocalLocation(path, shown, self._resolve)

    def _real(self, *, writing: bool = False) -> Path:
        return Path(self._resolve(self.path, writing))

    def kind(self) -> Kind:
        real = self._real()
        with self.reporting():
            if real.exists() and not (real.is_file() or real.is_dir()):  # A pipe would block.
                raise InvalidArgumentError(f"{self} is neither a file nor a folder")
            if real.is_dir():
                return "folder"
            return "file" if real.exists() else None

    def size(self) -> int:
        with self.reporting():
            return self._real().stat().st_size

    def version(self) -> object:
        with self.reporting():
            about = self._real().stat()
        return about.st_ino, about.st_size, about.st_mtime_ns

    def stamp(self, version: Any) -> str:
        return str(version[1:])  # Some network file systems number inodes anew on each machine.

    def names(self) -> list[str]:
        with self.reporting():
            return sorted(os.listdir(self._real())) if self.kind() == "folder" else []

    def open(self) -> BinaryIO:
        with self.reporting():
            return self._real().open("rb")

    def local_path(self) -> Path:
        return self._real()

    def link_or_copy_to(self, file: Path) -> None:
        with self.reporting():
            file.symlink_to(self._real())

    @contextmanager
    def staging(self) -> Iterator[Path]:
        folder = self._real(writing=True)
        with self.reporting(), ExitStack() as stack:
            folder.mkdir(parents=True, exist_ok=True)
            with self.exclusive():
                _remove_abandoned_saves(folder)
                staged = folder / f"{STAGING}{secrets.token_hex(8)}"
                staged.mkdir()
                stack.enter_context(_locked(staged, wait=False))
            stack.callback(shutil.rmtree, staged, ignore_errors=True)
            yield staged

    def staged_by_another(self, name: str) -> Path:
        """Returns the path here of a folder from `staging`, which another worker has made."""
        if not re.fullmatch(rf"{re.escape(STAGING)}\w+", name):
            raise InvalidArgumentError(f"{name!r} is not the name of a save's folder")
        return Path(self._resolve(f"{self.path}/{name}", True))

    def adopt(self, file: Path) -> None:
        # A link is replaced and not followed: it may lead to a cache's shared copy.
        folder = Path(self._resolve(os.path.dirname(self.path), True))
        twin = file.with_name(secrets.token_hex(8))
        with self.reporting():
            try:
                twin.hardlink_to(file)
            except OSError:
                shutil.copyfile(file, twin)
            with suppress(OSError):
                shutil.copymode(folder / self.name, twin)
            _flush(twin)
            twin.replace(folder / self.name)
            with suppress(OSError):
                _flush(folder)

    def adopt_folder(self, folder: Path, marker: str) -> None:
        # No rename replaces a folder, so the old one steps aside first. `settled` covers the gap.
        parent = Path(self._resolve(os.path.dirname(self.path), True))
        target, aside = parent / self.name, parent / f"{_ASIDE}{self.name}"
        with self.reporting():
            for each in (*folder.rglob("*"), folder):
                if each.is_file() or os.name == "posix":
                    _flush(each)
            with self.parent.exclusive():
                if os.path.lexists(target):
                    _discard(aside, folder.parent)
                    target.rename(aside)
                folder.rename(target)
                with suppress(OSError):
                    _flush(parent)
                _discard(aside, folder.parent)

    def settled(self) -> Location:
        if self.kind() is not None:
            return self
        aside = self._at(f"{os.path.dirname(self.path)}/{_ASIDE}{self.name}", str(self))
        with self.parent.exclusive():  # It waits for a save that is alive.
            return aside if self.kind() is None and aside.kind() else self

    def remove(self) -> None:
        with self.reporting():
            Path(self._resolve(os.path.dirname(self.path), True), self.name).unlink(missing_ok=True)

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        with _locked(self._real(), wait=True):
            yield


def _discard(path: Path, staging: Path) -> None:
    """Moves a folder or a link, if it exists, into a staging folder, with which it will go."""
    if os.path.lexists(path):
        path.rename(staging / secrets.token_hex(8))


def _remove_abandoned_saves(folder: Path) -> None:
    """Removes the staging folders of saves that were killed. A live save holds its own locked."""
    for staged in folder.glob(f"{STAGING}*"):
        with suppress(OSError), _locked(staged, wait=False) as held:
            if held:
                shutil.rmtree(staged)


def _flush(path: Path) -> None:
    """Waits until a file or folder is on the disk."""
    descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _locked(folder: Path, *, wait: bool) -> Iterator[bool]:
    """Tries to lock a folder, and gives whether it did. Some systems have no locks for folders."""
    with ExitStack() as stack:
        try:
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            held = True
        except (ImportError, OSError):
            held = False
        yield held
