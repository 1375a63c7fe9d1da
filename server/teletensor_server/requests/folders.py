"""Folders that are private to a context. TensorFlow reads a client's files only from these."""

import shutil
import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path

from teletensor._formats.locations import LocalLocation, Location
from teletensor._wire.errors import InvalidArgumentError, ResourceExhaustedError
from teletensor._wire.summary import format_bytes, printable
from teletensor_server.state.memory.quotas import Pool


class Folder:
    """A temporary folder, which is removed with its last reference.

    What is written in it counts against `disk`.
    """

    def __init__(self, disk: Pool) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="files-")).resolve()
        self._disk = disk
        self._sizes: dict[str, int] = {}
        weakref.finalize(self, _remove, self.path, disk, self._sizes).atexit = False

    def file(self, name: str) -> Path:
        """Returns the path of the file `name`, and refuses a name that could lead outside."""
        parts = name.split("/")
        if {"", ".", ".."} & set(parts) or "\0" in name or len(name) > 1024:
            raise InvalidArgumentError(f"{printable(name)} is no path inside a folder")
        return self.path.joinpath(*parts)

    def _room_for(self, name: str, size: int) -> Path:
        """Counts `size` more bytes for a file, makes its parents, and returns its path."""
        if self._disk.used + size > self._disk.limit:
            raise ResourceExhaustedError(
                f"the files that this context has on the worker would pass "
                f"{format_bytes(self._disk.limit)}, its memory limit"
            )
        file = self.file(name)
        self._disk.used += size
        self._sizes[name] = self._sizes.get(name, 0) + size
        file.parent.mkdir(parents=True, exist_ok=True)
        return file

    def append(self, name: str, offset: int, data: memoryview) -> None:
        """Adds `data` to a file that ends at `offset`.

        Offset 0 starts the file again, so that an interrupted upload can be repeated.
        """
        if offset == 0:
            self.discard(name)
        if offset != self._sizes.get(name, 0):
            raise InvalidArgumentError(f"{printable(name)} does not end at {offset}")
        reporting = LocalLocation("", "the worker's temporary folder").reporting()
        with reporting, self._room_for(name, len(data)).open("ab") as file:
            file.write(data)

    def add_files(self, files: Mapping[str, Location]) -> None:
        """Puts these files in the folder: local ones as links, and others as downloads."""
        for name, source in files.items():
            self.discard(name)
            linked = isinstance(source, LocalLocation)
            source.link_or_copy_to(self._room_for(name, 0 if linked else source.size()))

    def discard(self, prefix: str) -> None:
        """Removes a file, or if `prefix` ends in a slash, all those in that folder."""
        for name in list(self._sizes):
            if name == prefix or (prefix.endswith("/") and name.startswith(prefix)):
                self.file(name).unlink(missing_ok=True)
                self._disk.used -= self._sizes.pop(name)


def _remove(path: Path, disk: Pool, sizes: dict[str, int]) -> None:
    disk.used -= sum(sizes.values())
    shutil.rmtree(path, ignore_errors=True)
