"""Telling files apart, and saying what to do with those that cannot be read."""

import os
from typing import Literal

from teletensor._wire.errors import DataLossError, InvalidArgumentError
from teletensor._wire.files.locations import Location

Format = Literal["safetensors", "npy", "npz", "checkpoint"]

_BY_SUFFIX: dict[str, Format] = {".safetensors": "safetensors", ".npy": "npy", ".npz": "npz"}
_KERAS = (
    "is in Keras's own format, which only Keras can read. Make a SavedModel of it with "
    "keras.saving.load_model(path).export(folder), or give the loaded model to tt.from_tf"
)
_PICKLE = "is named like a pickle, which could run any code. Convert it to .safetensors"
_REFUSED = dict.fromkeys((".keras", ".h5", ".hdf5"), _KERAS) | dict.fromkeys(
    (".pt", ".pth", ".pkl", ".pickle", ".joblib"), _PICKLE
)
_LFS = b"version https://git-lfs"
_ZIP = (b"PK\x03\x04", b"PK\x05\x06")


def _suffix(location: Location) -> str:
    return os.path.splitext(location.name)[1].lower()


def format_to_write(location: Location) -> Format:
    if _suffix(location) in _REFUSED:
        raise InvalidArgumentError(
            f"{location}: cannot write a {_suffix(location)} file. Name it .safetensors, .npy or "
            ".npz, or give a prefix for a TensorFlow checkpoint"
        )
    if location.kind() == "folder" or str(location).endswith("/"):
        raise InvalidArgumentError(
            f"{location} is a folder: name a file in it, or a checkpoint's prefix such as "
            f"{location / 'ckpt'}"
        )
    return _BY_SUFFIX.get(_suffix(location), "checkpoint")


def format_to_read(location: Location) -> Format:
    kind, named = location.kind(), _BY_SUFFIX.get(_suffix(location))
    if kind != "file":
        if named and kind is None:
            raise location.missing()
        return "checkpoint"
    start = check_file(location)
    if start.startswith(b"\x93NUMPY"):
        return "npy"
    if start.startswith(_ZIP):
        return "npz"
    return named or ("safetensors" if start[7:10] == b'\0{"' else "checkpoint")


def check_file(location: Location, *, any_format: bool = False) -> bytes:
    """Raises for a file that is plainly not what was meant. Returns its first bytes."""
    if location.kind() != "file":
        raise location.missing()
    with location.reporting(), location.open() as file:
        start = file.read(64)
    if start.startswith(_LFS):
        raise DataLossError(
            f"{location} is a Git LFS pointer, and not the file itself: run `git lfs pull` in its "
            "repository"
        )
    advice = _KERAS if start.startswith(b"\x89HDF") else _REFUSED.get(_suffix(location))
    if advice and not any_format:
        raise InvalidArgumentError(f"{location} {advice}")
    return start


def refuse_keras_folder(location: Location, names: list[str]) -> None:
    if {"config.json", "model.weights.h5"} <= set(names):
        raise InvalidArgumentError(f"{location} {_KERAS}")


def damaged(location: object, why: object) -> DataLossError:
    return DataLossError(f"{location} is truncated or corrupt ({why}): copy or save it again")
