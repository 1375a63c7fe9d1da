"""The paths and devices that file functions are given."""

import os
import re
import sys
from pathlib import PureWindowsPath

from teletensor._array.rules.conversion import target_device
from teletensor._core.device import Device
from teletensor._core.dispatch import current_handler
from teletensor._formats.connections import is_uri
from teletensor._formats.locations import LocalLocation, Location
from teletensor._formats.uris import uri_location
from teletensor._remote.tensors.devices import RemoteDevice
from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError

PathLike = str | bytes | os.PathLike[str]


def path_text(what: str, path: object, remote: bool = False) -> str:
    """Checks a path, and returns it as a string. With `remote` it has only forward slashes.

    That is for a worker, which knows no others. `what` names the caller in errors.
    """
    if not isinstance(path, str | bytes | os.PathLike):
        raise InvalidTypeError(f"{what}: the first argument is a path, not {type(path).__name__}")
    text = os.fsdecode(path)
    if not text or "\0" in text:
        raise InvalidArgumentError(f"{what}: {text!r} is not a path")
    if remote and (sys.platform == "win32" or isinstance(path, PureWindowsPath)):
        return text.replace("\\", "/")
    return text


def own_location(path: str) -> Location:
    """Returns the location of a local path, or of a URI with this process's credentials."""
    plain = re.sub("^file://", "", path)
    if is_uri(plain):
        return uri_location(plain, path)
    return LocalLocation(os.path.abspath(os.path.expanduser(plain)), path)


def worker_device(device: Device | str | None) -> RemoteDevice:
    """Returns the worker's device that should do a file's work for `device`.

    That is the device itself, or else its first member that is a worker's, or else the default.
    """
    target = target_device(device)
    for each in (target, *target._members(), target._context.default_device):
        if isinstance(each, RemoteDevice):
            return each
    raise InvalidArgumentError(f"{target} is not a worker's device")


def check_immediate(what: str) -> None:
    """Raises if `what` would happen now while the ops around it are put off, as in a trace."""
    current_handler().check_immediate(f"{what} cannot be used inside a traced function")
