"""`Location` for files and folders that fsspec reaches, such as those on S3 or the web."""

import hashlib
import io
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote

from teletensor._formats.connections import (
    BLOCK_CACHES,
    CACHES,
    FILE_CACHES,
    SFTP,
    Connection,
    schemes_of,
    without_idle_caches,
)
from teletensor._formats.locations import PIECE_BYTES, STAGING, Kind, Location, reporting
from teletensor._formats.sftp_files import PipelinedFile
from teletensor._wire.errors import (
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
    PermissionDeniedError,
    UnavailableError,
)

# An object appears whole or not at all, so it needs no other name while it is written.
_OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "abfs", "az", "oss"}
_WEB = {"http", "https"}
_ONLY_READ = {*_WEB, "zip", "tar"}
_READ_AHEAD_BYTES = 256 << 10  # Little, as a read of ten rows should not fetch megabytes.
_VERSION_KEYS = ("size", "ETag", "etag", "mtime", "created", "Last-Modified")


def uri_location(uri: str, shown: str, *, read_only: bool = False) -> Location:
    """Connects to the file system of `uri`. Messages call it `shown`, less any password."""
    shown = re.sub(r"(://[^/:@]*):[^/]*@", r"\1@", shown)
    with _reporting(shown):
        connection = _connect(without_idle_caches(uri), shown)
    kind = _WebLocation if _is_web(connection.schemes) else _UriLocation
    return kind(connection, connection.path, shown, read_only)


def _is_web(schemes: list[str]) -> bool:
    """Whether a chain's files are a web server's own, and not those of an archive there."""
    return set(schemes).difference(CACHES) <= _WEB


def _connect(uri: str, shown: str) -> Connection:
    """Opens the file system of `uri`.

    An archive on a web server that gives no ranges is downloaded, as it is read by seeking.
    """
    schemes = schemes_of(uri)
    if schemes[-1] not in _WEB or _is_web(schemes) or schemes[-2] in FILE_CACHES:
        return Connection(uri, shown)
    *outer, url = uri.split("::")
    web = Connection(url, shown)
    archive = _WebLocation(web, web.path, shown, read_only=True)
    if archive.kind() is None:
        raise archive.missing()
    if archive.has_ranges():
        return Connection(uri, shown)
    if schemes[-2] in BLOCK_CACHES:
        outer.pop()
    return Connection("::".join([*outer, url]), shown, download=True)


@contextmanager
def _reporting(shown: str) -> Iterator[None]:
    """Does as `reporting`, and turns a plugin's own exceptions into `UnavailableError`."""
    try:
        with reporting(shown):
            yield
    except (Error, MemoryError):
        raise
    except Exception as error:  # Each plugin's network library has classes of its own.
        raise UnavailableError(f"{shown}: {str(error) or type(error).__name__}") from None


class _UriLocation(Location):
    """A file or folder on one of fsspec's file systems."""

    def __init__(self, connection: Connection, path: str, shown: str, read_only: bool) -> None:
        super().__init__(path, shown)
        self._connection = connection
        self._system = connection.system
        self._read_only = read_only

    def _at(self, path: str, shown: str) -> Location:
        return type(self)(self._connection, path, shown, self._read_only)

    @contextmanager
    def reporting(self) -> Iterator[None]:
        with self._connection.lock, _reporting(str(self)):
            yield

    def reporting_only(self) -> AbstractContextManager[None]:
        return _reporting(str(self))

    def _info(self) -> dict[str, Any]:
        """Asks the file system for this file's type, size and version, past any cache."""
        self._system.invalidate_cache()  # Some answer from a listing that they have kept.
        about: dict[str, Any] = self._connection.direct.info(self.path)
        return about

    def kind(self) -> Kind:
        with self.reporting():
            try:
                return "folder" if self._info()["type"] == "directory" else "file"
            except FileNotFoundError:
                return None

    def size(self) -> int:
        with self.reporting():
            size = None if self._connection.keeps_files else self._info()["size"]
            if size is None:  # A server need not say, and a cache may hold an older file.
                with self.open() as file:
                    file.seek(0, os.SEEK_END)
                    size = file.tell()
            return int(size)

    def version(self) -> object:
        with self.reporting():
            about = self._info()
        return [about.get(key) for key in _VERSION_KEYS]

    def names(self) -> list[str]:
        with self.reporting():
            self._system.invalidate_cache()
            try:
                paths = self._system.ls(self.path, detail=False)
            except FileNotFoundError:
                return []
        inside = (path.rstrip("/") for path in paths if path.strip("/") != self.path.strip("/"))
        return sorted({os.path.basename(path) for path in inside} - {"", ".", ".."})

    def open(self) -> BinaryIO:
        with self.reporting():
            if self._connection.schemes[0] in SFTP:
                return io.BufferedReader(PipelinedFile(self._system.open(self.path, "rb")))
            file: BinaryIO = self._system.open(self.path, "rb", block_size=_READ_AHEAD_BYTES)
            return file

    def read_bytes(self) -> bytes:
        """Reads the file with one request, where opening it would take several."""
        with self.reporting():
            return bytes(self._system.cat_file(self.path))

    def link_or_copy_to(self, file: Path) -> None:
        with self.reporting(), self.open() as source, file.open("wb") as target:
            shutil.copyfileobj(source, target, PIECE_BYTES)

    @contextmanager
    def staging(self) -> Iterator[Path]:
        if self._read_only:
            raise PermissionDeniedError(f"{self}: this worker's files are --read-only")
        if schemes := _ONLY_READ.intersection(self._connection.schemes):
            raise InvalidArgumentError(f"{self}: {min(schemes)}:// can be read, and not written")
        if self._connection.keeps_files:
            raise InvalidArgumentError(
                f"{self}: its cache_storage would go on giving the old file. Save without the cache"
            )
        with self.reporting(), tempfile.TemporaryDirectory(prefix="saving-") as folder:
            yield Path(folder)

    def adopt(self, file: Path) -> None:
        system = self._system
        with self.reporting():
            if self._connection.schemes[-1] in _OBJECT_STORES:
                system.put_file(str(file), self.path)
                return
            if re.search(r"[*?\[]", self.path):  # fsspec's `mv` would expand them.
                raise InvalidArgumentError(f"{self}: this file system takes no *, ? or [ in a name")
            system.makedirs(self.parent.path, exist_ok=True)
            partial = f"{self.parent.path}/{STAGING}{secrets.token_hex(8)}"
            system.put_file(str(file), partial)
            system.mv(partial, self.path)

    def adopt_folder(self, folder: Path, marker: str) -> None:
        if self.names():
            raise FailedPreconditionError(
                f"{self} exists, and this file system cannot replace a folder in one step. Remove "
                "it, or save under another name"
            )
        files = [each for each in folder.rglob("*") if each.is_file() and each != folder / marker]
        for file in (*files, folder / marker):
            (self / file.relative_to(folder).as_posix()).adopt(file)

    def remove(self) -> None:
        with self.reporting(), suppress(FileNotFoundError):
            self._system.rm_file(self.path)


class _WebLocation(_UriLocation):
    """A file or folder on a web server, which may give no ranges, no sizes and no listings."""

    def _info(self) -> dict[str, Any]:
        try:
            about = super()._info()
        except FileNotFoundError as error:  # fsspec says so of any failure.
            cause = error.__cause__
            status = getattr(cause, "status", None)
            if cause is None or status in (404, 410):
                raise
            problem = PermissionDeniedError if status in (401, 403) else UnavailableError
            why = cause if status is None else f"the server answered {status}"
            raise problem(f"{self}: {why}") from None
        # A server sends a request for a folder on to its name with a slash.
        return about | {"type": "directory"} if about.get("url", "").endswith("/") else about

    def names(self) -> list[str]:
        """Lists the links of the folder's page, if the server gives one."""
        try:
            return sorted(map(unquote, super().names()))
        except UnavailableError:
            return []

    def open(self) -> BinaryIO:
        """Opens the file, or a local copy if the server gives no ranges, as every format seeks."""
        if self._connection.schemes[0] in FILE_CACHES:
            return super().open()
        with self.reporting():
            identity = repr((self.path, self.version())).encode()
            copy = self._connection.scratch / hashlib.sha256(identity).hexdigest()
            if not copy.exists():
                if self.has_ranges():
                    return super().open()
                partial = f"{copy}-{secrets.token_hex(8)}"
                self._connection.direct.get_file(self.path, partial)
                os.replace(partial, copy)
            return copy.open("rb")

    def has_ranges(self) -> bool:
        """Whether the server can send a part of this file."""
        with self._connection.direct.open(self.path, "rb", cache_type="none") as file:
            try:
                file.seek(1)
                file.read(1)
            except ValueError:
                return False
        return True
