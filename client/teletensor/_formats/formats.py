"""Telling files apart, and saying what to do with those that cannot be read."""

import re
from typing import Literal

from teletensor._formats import kinds
from teletensor._formats.kinds import suffix_of
from teletensor._formats.locations import Location
from teletensor._wire.errors import DataLossError, Error, InvalidArgumentError

Format = Literal["safetensors", "npy", "npz", "checkpoint"]

_BY_SUFFIX: dict[str, Format] = {".safetensors": "safetensors", ".npy": "npy", ".npz": "npz"}
_NPY = b"\x93NUMPY"
_LFS = b"version https://git-lfs"


def format_to_write(location: Location) -> Format:
    """Picks the format to save in from the file's suffix. With none of ours, it is a checkpoint."""
    if suffix_of(location) in kinds.FOREIGN_SUFFIXES:
        raise InvalidArgumentError(
            f"{location}: cannot write a {suffix_of(location)} file. Name it .safetensors, .npy or "
            ".npz, or give a prefix for a TensorFlow checkpoint"
        )
    if location.kind() == "folder" or str(location).endswith("/"):
        raise InvalidArgumentError(
            f"{location} is a folder: name a file in it, or a checkpoint's prefix such as "
            f"{location / 'ckpt'}"
        )
    return _BY_SUFFIX.get(suffix_of(location), "checkpoint")


def format_to_read(location: Location) -> Format:
    """Tells a file's format from its content. Anything unknown may be part of a checkpoint."""
    kind, named = location.kind(), _BY_SUFFIX.get(suffix_of(location))
    if kind != "file":
        if named and kind is None:
            raise location.missing()
        return "checkpoint"
    if re.search(r"\.data-\d{5}-of-\d{5}$", location.name):  # Its tensors could look like anything.
        return "checkpoint"
    start = check_file(location, any_format=True)
    found = _format_of(start)
    if named and not found:
        raise wrong_kind(location, f"a .{named} file")
    return found or "checkpoint"


def _format_of(start: bytes) -> Format | None:
    """Tells the format from a file's first bytes, if it is one that needs no TensorFlow."""
    if start.startswith(_NPY):
        return "npy"
    if start.startswith(kinds.ZIP):
        return "npz"
    # The header's length in eight bytes, and then a JSON object.
    return "safetensors" if re.match(rb"....\0{4}\s*\{\s*[\"}]", start, re.S) else None


def check_file(location: Location, *, any_format: bool = False) -> bytes:
    """Returns a file's first bytes, and raises if it is missing or is a Git LFS pointer.

    Without `any_format`, it also raises for one that is known to be of a kind that is not read.
    """
    if location.kind() != "file":
        raise location.missing()
    with location.reporting(), location.open() as file:
        start = file.read(kinds.START_BYTES)
    if start.startswith(_LFS):
        raise DataLossError(
            f"{location} is a Git LFS pointer, and not the file itself: run `git lfs pull` in its "
            "repository"
        )
    may_be_foreign = not any_format and _format_of(start) in (None, "npz")
    if may_be_foreign and (kind := kinds.known_kind(location, start)):
        raise InvalidArgumentError(f"{location} {kind}")
    return start


def wrong_kind(location: Location, expected: str) -> Error:
    """Makes the error for a file that is not `expected`, with what is known of what it is."""
    start = check_file(location, any_format=True)
    if not start:
        return damaged(location, "it is empty")
    if kind := kinds.known_kind(location, start):
        return InvalidArgumentError(f"{location} {kind}")
    if kind := kinds.likely_kind(location, start):
        return InvalidArgumentError(f"{location} is not {expected}: it {kind}")
    if suffix_of(location) not in _BY_SUFFIX:
        return InvalidArgumentError(f"{location} is not {expected}: it starts {start[:12]!r}")
    # It is named as one of ours, so these are signs of a write or a copy that did not finish.
    if len(start) < 10:
        return damaged(location, f"it has only {len(start)} bytes")
    if not start.strip(start[:1]):
        return damaged(location, f"its first {len(start)} bytes are all {start[0]:#04x}")
    return DataLossError(
        f"{location} is not {expected}: it starts {start[:12]!r}. It was written in another "
        "format, or its start has been overwritten"
    )


def refuse_keras_folder(location: Location, names: list[str]) -> None:
    """Raises, with advice, if a folder that holds `names` is a model in Keras's own format."""
    if kinds.is_keras(names):
        raise InvalidArgumentError(f"{location} {kinds.KERAS}")


def damaged(location: object, why: object) -> DataLossError:
    """Makes the error for a file that is truncated or corrupt."""
    return DataLossError(f"{location} is truncated or corrupt ({why}): copy or save it again")
