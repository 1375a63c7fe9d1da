"""The places that a client's path can name: the data root, and the operator's mounts."""

import os
import posixpath
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from teletensor._wire.errors import PermissionDeniedError
from teletensor._wire.files.locations import (
    URI,
    FsspecLocation,
    LocalLocation,
    Location,
    file_system,
)
from teletensor._wire.summary import printable
from teletensor_server.policy.data_root import DataRoot, Use

_NAME = r"[A-Za-z][\w.-]*"


class Mount(NamedTuple):
    name: str
    uri: str
    folder: Path | None  # If it is on this machine.


def read_mount(text: str) -> Mount:
    name, _, uri = (part.strip() for part in text.partition("="))
    if not (re.fullmatch(_NAME, name) and uri):
        raise ValueError("write NAME=URI, as in models=s3://bucket/prefix")
    local = re.sub("^(file|local)://", "", uri)
    return Mount(name, uri.rstrip("/"), None if URI.match(local) else Path(local).expanduser())


class Places:
    def __init__(self, root: DataRoot, mounts: Sequence[Mount], read_only: bool) -> None:
        self._root = root
        self._uris = {mount.uri: mount.name for mount in mounts if URI.match(mount.uri)}
        self._tops: dict[str, Location] = {}
        for name, uri, folder in mounts:
            self._tops[name] = (
                _under(DataRoot(folder, read_only), "", name)
                if folder
                else FsspecLocation(*file_system(uri), name, read_only=read_only)
            )

    def find(self, given: str) -> Location:
        """`models/x` and `models://x` are in a mount, and so is a URI that starts with its own."""
        path = given
        for uri, name in self._uris.items():
            if f"{given}/".startswith(f"{uri}/"):
                path = name + given.removeprefix(uri)
        match = re.fullmatch(rf"/?({_NAME})(?:[:/](.*))?", path, re.S)
        if match and match[1] in self._tops and not self._in_root(path):
            inside = posixpath.normpath((match[2] or "").lstrip("/"))
            if inside.split("/")[0] == "..":
                raise PermissionDeniedError(f"{printable(given)} is outside the mount {match[1]}")
            # Some file systems read the last three as a separator, a query and an escape.
            if odd := re.search(r"\0|\\|\?|%2[eEfF]", inside):
                raise PermissionDeniedError(
                    f"{printable(given)} has {odd[0]!r}, which could lead outside the mount "
                    f"{match[1]}"
                )
            return self._tops[match[1]] if inside == "." else self._tops[match[1]] / inside
        if self._tops and (self._root.folder is None or re.match(r"(?!file:)\w+://", given)):
            raise PermissionDeniedError(
                f"{printable(given)} is in none of this worker's mounts: start the path with "
                + " or ".join(f"{name}/" for name in self._tops)
            )
        self._root.resolve(os.fsencode(given), Use.READ)
        return _under(self._root, re.sub("^file://(localhost)?", "", given, flags=re.I), given)

    def _in_root(self, path: str) -> bool:
        return self._root.folder is not None and Path(path).is_relative_to(self._root.folder)


def _under(root: DataRoot, path: str, shown: str) -> Location:
    absolute = os.path.normpath(os.path.join(root.check_use(Use.READ), path))
    return LocalLocation(absolute, shown, partial(_resolve, root))


def _resolve(root: DataRoot, path: str, writing: bool) -> str:
    root.check_use(Use.WRITE if writing else Use.READ)
    return os.fsdecode(root.resolve(os.fsencode(path), Use.READ))
