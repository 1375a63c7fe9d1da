"""Files and folders, on this machine or behind fsspec."""

import errno
import os
import re
import secrets
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Literal

from teletensor._wire.errors import (
    NO_SUCH_FILE,
    AbortedError,
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
    MissingExtraError,
    MissingFileError,
    PermissionDeniedError,
    ResourceExhaustedError,
    UnavailableError,
)

URI = re.compile(r"([A-Za-z][\w+.-]+)://(.*)", re.S)
PIECE_BYTES = 8 << 20

_STAGING = ".teletensor-saving-"
# An object appears whole or not at all, so it needs no other name while it is written.
_OBJECT_STORES = {"s3", "gs", "gcs", "abfs", "az", "oss"}

Kind = Literal["file", "folder"] | None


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

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Turns what a file system raises into an error that names this file."""
        try:
            yield
        except Error:
            raise
        except (FileNotFoundError, NotADirectoryError):
            raise self.missing() from None
        except PermissionError as error:
            raise PermissionDeniedError(f"{self}: {error.strerror or error}") from None
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            problem = ResourceExhaustedError if full else FailedPreconditionError
            raise problem(f"{self}: {error.strerror or error}") from None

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
                for left in folder.glob(f"{_STAGING}*"):  # By saves that were killed.
                    with suppress(OSError), _locked(left, wait=False) as held:
                        if held:
                            shutil.rmtree(left)
                (staged := folder / f"{_STAGING}{secrets.token_hex(8)}").mkdir()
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


def file_system(uri: str) -> tuple[Any, str]:
    """The fsspec file system for `uri`, and the path in it."""
    import fsspec

    try:
        system, path = fsspec.core.url_to_fs(uri, use_listings_cache=False)
    except ImportError as error:
        raise MissingExtraError(f"{uri} needs a plugin for fsspec: {error}") from None
    except ValueError as error:
        raise InvalidArgumentError(f"{uri}: {error}") from None
    return system, str(path).rstrip("/")


class FsspecLocation(Location):
    def __init__(self, system: Any, path: str, shown: str, *, read_only: bool = False) -> None:
        super().__init__(path, shown)
        self._system = system
        self._read_only = read_only

    def _at(self, path: str, shown: str) -> Location:
        return FsspecLocation(self._system, path, shown, read_only=self._read_only)

    @contextmanager
    def reporting(self) -> Iterator[None]:
        try:
            with super().reporting():
                yield
        except (Error, MemoryError):
            raise
        except Exception as error:  # Each plugin's network library has classes of its own.
            raise UnavailableError(f"{self}: {error}") from None

    def kind(self) -> Kind:
        with self.reporting():
            try:
                return "folder" if self._system.info(self.path)["type"] == "directory" else "file"
            except FileNotFoundError:
                return None

    def size(self) -> int:
        with self.reporting():
            return int(self._system.size(self.path))

    def version(self) -> object:
        with self.reporting():
            about = self._system.info(self.path)
        return [about.get(key) for key in ("size", "ETag", "etag", "mtime", "created")]

    def names(self) -> list[str]:
        with self.reporting():
            try:
                paths = self._system.ls(self.path, detail=False)
            except FileNotFoundError:
                return []
        inside = (path.rstrip("/") for path in paths if path.strip("/") != self.path.strip("/"))
        return sorted({os.path.basename(path) for path in inside} - {"", ".", ".."})

    def open(self) -> BinaryIO:
        with self.reporting():
            file: BinaryIO = self._system.open(self.path, "rb", block_size=PIECE_BYTES)
            return file

    def provide(self, file: Path) -> None:
        with self.reporting(), self.open() as source, file.open("wb") as target:
            shutil.copyfileobj(source, target, PIECE_BYTES)

    @contextmanager
    def staging(self) -> Iterator[Path]:
        if self._read_only:
            raise PermissionDeniedError(f"{self}: this worker's files are --read-only")
        with self.reporting(), tempfile.TemporaryDirectory(prefix="saving-") as folder:
            yield Path(folder)

    def adopt(self, file: Path) -> None:
        system = self._system
        schemes = {system.protocol} if isinstance(system.protocol, str) else set(system.protocol)
        with self.reporting():
            if schemes & _OBJECT_STORES:
                system.put_file(str(file), self.path)
                return
            if re.search(r"[*?\[]", self.path):  # fsspec's `mv` would expand them.
                raise InvalidArgumentError(f"{self}: this file system takes no *, ? or [ in a name")
            system.makedirs(self.parent.path, exist_ok=True)
            partial = f"{self.parent.path}/{_STAGING}{secrets.token_hex(8)}"
            system.put_file(str(file), partial)
            system.mv(partial, self.path)

    def remove(self) -> None:
        with self.reporting(), suppress(FileNotFoundError):
            self._system.rm_file(self.path)
