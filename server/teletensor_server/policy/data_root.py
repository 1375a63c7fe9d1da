"""Confines the paths of file ops to one folder, the data root."""

import enum
import glob
import os
import re
from pathlib import Path

from teletensor._wire.errors import PermissionDeniedError
from teletensor._wire.summary import printable

_URI = re.compile(r"([A-Za-z][\w+.-]*)://(.*)", re.S)


class Use(enum.Flag):
    """What an op does with a path."""

    READ = 0
    WRITE = enum.auto()
    PATTERN = enum.auto()  # It has wildcards.
    PREFIX = enum.auto()  # The op adds suffixes to it.
    OPTIONAL = enum.auto()  # An empty path means no file.


class DataRoot:
    """A folder that paths may not leave, even by links. With no folder, every path is refused."""

    def __init__(self, folder: Path | None, read_only: bool) -> None:
        self.folder = None if folder is None else os.path.realpath(folder)
        self._read_only = read_only

    def check_use(self, use: Use) -> str:
        """Raises unless files may be used in this way. Returns the folder."""
        if self.folder is None:
            raise PermissionDeniedError("this worker has no --data-root, so ops cannot use files")
        if Use.WRITE in use and self._read_only:
            raise PermissionDeniedError("this worker's data root is --read-only")
        return self.folder

    def resolve(self, given: bytes, use: Use) -> bytes:
        """Returns the real path that `given` names, or raises if it could lead outside.

        A relative path starts at the root.
        """
        if not given and Use.OPTIONAL in use:
            return given
        folder = self.check_use(use)
        text = os.fsdecode(given)
        refusal = PermissionDeniedError(f"{printable(text)} is outside this worker's data root")
        if uri := _URI.fullmatch(text):
            text = uri[2].removeprefix("localhost")
            if uri[1].lower() != "file" or not text.startswith("/"):
                raise refusal
        if "\0" in text:
            raise refusal
        path = os.path.realpath(os.path.join(folder, text))
        if not Path(path).is_relative_to(folder) or (path == folder and use & ~Use.OPTIONAL):
            raise refusal  # With a suffix, the folder's own path would name its neighbour.
        reached = []
        if Use.PATTERN in use:
            parts = Path(path).relative_to(folder).parts
            for depth in range(1, len(parts) + 1):  # A wildcard may match a link to a folder.
                pattern = os.path.join(glob.escape(folder), *parts[:depth])
                reached += glob.glob(pattern, include_hidden=True)
        if Use.PREFIX in use:
            reached += glob.glob(glob.escape(path) + "[._]*", include_hidden=True)
        for each in reached:
            if not Path(os.path.realpath(each)).is_relative_to(folder):
                link = printable(os.path.relpath(each, folder))
                raise PermissionDeniedError(
                    f"{printable(text)} takes in {link}, a link to outside this worker's data root"
                )
        return os.fsencode(path)
