"""What is asked of any file or folder, and those of this machine."""

import errno
import os
import secrets
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Literal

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

PIECE_BYTES = 8 << 20

STAGING = ".teletensor-saving-"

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
    """`str` gives its path as the user wrote it."""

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
        return MissingFileError(f"{self}: {NO_SUCH_FILE}")

    def reporting(self) -> AbstractContextManager[None]:
        """Turns what a file system raises into an error that names this file."""
        return reporting(str(self))

    @abstractmethod
    def _at(self, path: str, shown: str) -> "Location": ...

    @abstractmethod
    def kind(self) -> Kind: ...

    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def version(self) -> object:
        """It is another once the file has been replaced."""

    def check_version(self, version: object) -> None:
        if self.version() != version:
            raise AbortedError(f"{self} has been replaced since it was opened: open it again")

    @abstractmethod
    def names(self) -> list[str]:
        """Of what this folder holds, sorted. There are none if it does not exist."""

    @abstractmethod
    def open(self) -> BinaryIO: ...

    @abstractmethod
    def provide(self, file: Path) -> None:
        """Makes this file readable at `file`, with no copy if it is on this machine."""

    @abstractmethod
    @contextmanager
    def staging(self) -> Iterator[Path]:
        """A folder on this machine, in which to write files for this folder to `adopt`."""

    @abstractmethod
    def adopt(self, file: Path) -> None:
        """Replaces this file with a staged one, in one step. That one stays too."""

    @abstractmethod
    def remove(self) -> None: ...

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Keeps other saves out of this folder, where the file system can."""
        yield


def _as_it_is(path: str, writing: bool) -> str:
    return os.path.realpath(path)


class LocalLocation(Location):
    """`resolve` takes a path and whether it is to be written. It gives the real one, or raises."""

    def __init__(
        self, path: str, shown: str, resolve: Callable[[str, bool], str] = _as_it_is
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
            return "folder" if real.is_dir() else "file" if real.exists() else None

    def size(self) -> int:
        with self.reporting():
            return self._real().stat().st_size

    def version(self) -> object:
        with self.reporting():
            about = self._real().stat()
        return about.st_ino, about.st_size, about.st_mtime_ns

    def names(self) -> list[str]:
        with self.reporting():
            return sorted(os.listdir(self._real())) if self.kind() == "folder" else []

    def open(self) -> BinaryIO:
        with self.reporting():
            return self._real().open("rb")

    def provide(self, file: Path) -> None:
        with self.reporting():
            file.symlink_to(self._real())

    @contextmanager
    def staging(self) -> Iterator[Path]:
        folder = self._real(writing=True)
        with self.reporting(), ExitStack() as stack:
            folder.mkdir(parents=True, exist_ok=True)
            with self.exclusive():
                for left in folder.glob(f"{STAGING}*"):  # By saves that were killed.
                    with suppress(OSError), _locked(left, wait=False) as held:
                        if held:
                            shutil.rmtree(left)
                (staged := folder / f"{STAGING}{secrets.token_hex(8)}").mkdir()
                stack.enter_context(_locked(staged, wait=False))
            stack.callback(shutil.rmtree, staged, ignore_errors=True)
            yield staged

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

    def remove(self) -> None:
        with self.reporting():
            Path(self._resolve(os.path.dirname(self.path), True), self.name).unlink(missing_ok=True)

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        with _locked(self._real(), wait=True):
            yield


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _locked(folder: Path, *, wait: bool) -> Iterator[bool]:
    """Gives whether it has the lock. Some systems have none for folders."""
    with ExitStack() as stack:
        try:
            import fcntl

            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB * (not wait))
            held = True
        except (ImportError, OSError):
            held = False
        yield held
