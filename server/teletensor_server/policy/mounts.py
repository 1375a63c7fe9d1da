"""The places that a client's path can name: the data root, and the operator's mounts."""

import os
import posixpath
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from teletensor._formats.connections import CACHES, is_uri, plugin_for, schemes_of
from teletensor._formats.locations import LocalLocation, Location
from teletensor._formats.uris import uri_location
from teletensor._wire.errors import PermissionDeniedError
from teletensor._wire.summary import printable
from teletensor_server.policy.data_root import DataRoot, Use

_NAME = r"[A-Za-z][\w.-]*"
_LOCAL = "^(file|local)://"
_CACHE_LINKS = f"^(({'|'.join(CACHES)})(://)?::)+"


class Mount(NamedTuple):
    """A folder or a URI that the operator has opened to clients, under a name."""

    name: str
    uri: str
    folder: Path | None  # If it is on this machine.

    @property
    def archive(self) -> Path | None:
        """The file of this machine that a chain such as `zip://::/data/a.zip` ends in."""
        last = re.sub(_LOCAL, "", self.uri.rpartition("::")[2])
        return None if self.folder or is_uri(last) else Path(last).expanduser()


def read_mount(text: str) -> Mount:
    """Parses the value of a `--mount`."""
    name, _, uri = (part.strip() for part in text.partition("="))
    if not (re.fullmatch(_NAME, name) and uri):
        raise ValueError("write NAME=URI, as in models=s3://bucket/prefix")
    # A folder of this machine needs no cache, and as a folder it keeps links from leading out.
    local = re.sub(_LOCAL, "", re.sub(_CACHE_LINKS, "", uri))
    return Mount(name, uri.rstrip("/"), None if is_uri(local) else Path(local).expanduser())


class Places:
    """Turns a client's path into a `Location` in the data root or in a mount."""

    def __init__(self, root: DataRoot, mounts: Sequence[Mount], read_only: bool) -> None:
        self._root = root
        self._uris = {mount.uri: mount.name for mount in mounts if is_uri(mount.uri)}
        # What opens each mount. Every request has a connection of its own.
        self._openers: dict[str, Callable[[], Location]] = {}
        for name, uri, folder in mounts:
            if folder:
                self._openers[name] = partial(_under, DataRoot(folder, read_only), "", name)
                continue
            for scheme in schemes_of(uri):  # So that a missing plugin shows at the start.
                plugin_for(scheme, f"--mount {name}")
            self._openers[name] = partial(uri_location, uri, name, read_only=read_only)

    def find(self, given: str) -> Location:
        """Returns the location that `given` names, or raises if clients may not use it.

        `models/x` and `models://x` are in the mount `models`, and so is a URI that starts with its
        own.
        """
        path = given
        for uri, name in self._uris.items():
            if f"{given}/".startswith(f"{uri}/"):
                path = name + given.removeprefix(uri)
        match = re.fullmatch(rf"/?({_NAME})(?:[:/](.*))?", path, re.S)
        if match and match[1] in self._openers and not self._in_root(path):
            inside = posixpath.normpath((match[2] or "").lstrip("/"))
            if inside.split("/")[0] == "..":
                raise PermissionDeniedError(f"{printable(given)} is outside the mount {match[1]}")
            # Some file systems read the last three as a separator, a query and an escape.
            if odd := re.search(r"\0|\\|\?|%2[eEfF]", inside):
                raise PermissionDeniedError(
                    f"{printable(given)} has {odd[0]!r}, which could lead outside the mount "
                    f"{match[1]}"
                )
            top = self._openers[match[1]]()
            return top if inside == "." else top / inside
        elsewhere = is_uri(given) and not given.lower().startswith("file://")
        if self._openers and (self._root.folder is None or elsewhere):
            raise PermissionDeniedError(
                f"{printable(given)} is in none of this worker's mounts: start the path with "
                + " or ".join(f"{name}/" for name in self._openers)
            )
        if elsewhere and self._root.folder is not None:
            raise PermissionDeniedError(
                f"{printable(given)} is outside this worker's data root, and it has no --mount"
            )
        self._root.resolve(os.fsencode(given), Use.READ)
        return _under(self._root, re.sub("^file://(localhost)?", "", given, flags=re.I), given)

    def _in_root(self, path: str) -> bool:
        return self._root.folder is not None and Path(path).is_relative_to(self._root.folder)


def _under(root: DataRoot, path: str, shown: str) -> Location:
    """Returns a location in `root`, whose path is checked again each time that it is used."""
    absolute = os.path.normpath(os.path.join(root.check_use(Use.READ), path))
    return LocalLocation(absolute, shown, partial(_resolve, root))


def _resolve(root: DataRoot, path: str, writing: bool) -> str:
    root.check_use(Use.WRITE if writing else Use.READ)
    return os.fsdecode(root.resolve(os.fsencode(path), Use.READ))
