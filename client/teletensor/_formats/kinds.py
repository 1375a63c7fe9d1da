"""Recognises the kinds of file that cannot be read, so as to say what to do with each.

A "kind" here is the rest of a sentence that starts with the file's name.
"""

import os
import re
import zipfile
from typing import BinaryIO

from teletensor._formats.locations import Location

START_BYTES = 1 << 16  # How much of a file is looked at.
ZIP = (b"PK\x03\x04", b"PK\x05\x06")
SHARD_INDEX = rb'(\xef\xbb\xbf)?\s*\{.*"weight_map"'

KERAS = (
    "is in Keras's own format, which only Keras can read. Make a SavedModel of it with "
    "keras.saving.load_model(path).export(folder), or give the loaded model to tt.from_tf"
)
_KERAS_WEIGHTS = (
    "holds weights in Keras's own format, which only Keras can read. Call model.load_weights, and "
    "then model.export(folder) or tt.from_tf(model)"
)
_PYTORCH = (
    "is a PyTorch file, which is a pickle and could run any code. Convert it to .safetensors, as "
    "tt.save(path, torch.load(file)) does"
)
_PICKLE = "a pickle, which could run any code. Convert it to .safetensors"
_ONNX = "is an ONNX model, which cannot be read here. Convert it to a SavedModel"
_PICKLE_SUFFIXES = (".pt", ".pth", ".pkl", ".pickle", ".joblib")
# A file with one of these would be taken for what it is not.
FOREIGN_SUFFIXES = (".keras", ".h5", ".hdf5", *_PICKLE_SUFFIXES)


def _needs_library(kind: str, library: str) -> str:
    return f"is {kind}, which cannot be read here. Read it with {library}, and call tt.asarray"


def _for_load(kind: str) -> str:
    return f"is {kind}, which tt.load reads"


def _needs_unpacking(kind: str) -> str:
    return f"is {kind}. Unpack it first"


# Each pattern is for a file's start.
_BY_START = {
    rb"\x80\x02\x8a\x0al\xfc\x9cF": _PYTORCH,  # The number that starts its older format.
    # The field ir_version, and then another of a ModelProto's. A SavedModel starts \x08\x01.
    rb"\x08[\x03-\x1f][\x12\x1a\x22\x28\x32\x3a]": _ONNX,
    rb"....TFL3": "is a TensorFlow Lite model, which cannot be read here. Use its SavedModel",
    rb"GGUF": _needs_library("a GGUF file", "gguf"),
    rb"PAR1": _for_load("a Parquet file"),
    rb"ARROW1": _needs_library("an Arrow file", "pyarrow"),
    rb"MATLAB \d": _needs_library("a MATLAB file", "scipy.io"),
    rb"CDF[\x01\x02\x05]": "is in NetCDF's classic format. Convert it, with `nccopy -k nc4`",
    rb"SIMPLE  =": _needs_library("a FITS file", "astropy"),
    rb"SQLite format": _needs_library("an SQLite database", "sqlite3"),
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|II\*\0|MM\0\*": _needs_library("an image", "Pillow"),
    rb"\x1f\x8b\x08": _needs_unpacking("compressed with gzip"),
    rb"BZh[1-9]": _needs_unpacking("compressed with bzip2"),
    rb"\xfd7zXZ": _needs_unpacking("compressed with xz"),
    rb"\x28\xb5\x2f\xfd": _needs_unpacking("compressed with Zstandard"),
    rb".{257}ustar": _needs_unpacking("a tar archive"),
    rb"\x80[\x02\x03][(\]}c)X]|\x80[\x04\x05]\x95": f"is {_PICKLE}",
    rb"(?i)\s*<(!doctype )?html": "is a web page, and not the file itself. Check its address",
    SHARD_INDEX: _for_load("the JSON index of a model's shards"),
}
# An HDF5 file may start with a block of its user's, of 512 bytes times a power of two.
_HDF5_OFFSETS = (0, *(512 << power for power in range(7)))
_HDF5 = b"\x89HDF\r\n\x1a\n"


def suffix_of(location: Location) -> str:
    """Returns a file's suffix in lower case, with its dot."""
    return os.path.splitext(location.name)[1].lower()


def is_hdf5(start: bytes) -> bool:
    return any(start.startswith(_HDF5, offset) for offset in _HDF5_OFFSETS)


def known_kind(location: Location, start: bytes) -> str | None:
    """Says what a file is, if its content shows that. `start` is its first bytes."""
    for pattern, kind in _BY_START.items():
        if re.match(pattern, start, re.S):
            return kind
    if is_hdf5(start):
        return _hdf5_kind(start)
    if start.startswith(ZIP):
        with location.reporting(), location.open() as file:
            return zip_kind(_names_in_zip(file))
    return None


def likely_kind(location: Location, start: bytes) -> str | None:
    """Guesses what a file is from its name, or from its being text.

    These signs are weak, so it is only for a file that is known not to be what was meant.
    """
    if suffix_of(location) in _PICKLE_SUFFIXES:
        return f"is named like {_PICKLE}"
    if suffix_of(location) == ".onnx":
        return "is named like an ONNX model, which cannot be read here. Convert it to a SavedModel"
    if start and not re.search(rb"[\x00-\x08\x0e-\x1f\xf8-\xff]", start):
        first_line = start.decode(errors="replace").strip().partition("\n")[0]
        return f"is a text file, which starts {first_line[:40]!r}. For CSV, pass delimiter="
    return None


def _hdf5_kind(start: bytes) -> str:
    """Says whether an HDF5 file is Keras's, from the names of its first attributes and groups."""
    # Those names are stored as plain text.
    if b"keras_version\0" in start and b"model_config\0" in start:
        return KERAS
    if b"keras_version\0" in start or (b"vars\0" in start and b"layers\0" in start):
        return _KERAS_WEIGHTS
    return _for_load("an HDF5 file")


def _names_in_zip(file: BinaryIO) -> list[str]:
    try:
        with zipfile.ZipFile(file) as archive:
            return archive.namelist()
    except zipfile.BadZipFile:
        return []


def is_keras(names: list[str]) -> bool:
    """Whether a folder or an archive with these files is a Keras model."""
    return {"config.json", "model.weights.h5"} <= set(names)


def zip_kind(names: list[str]) -> str | None:
    """Says what a zip file with these members is, or returns None if it may be a .npz."""
    if is_keras(names):
        return KERAS
    if any(name.endswith("/data.pkl") for name in names):
        return _PYTORCH
    if names and not any(name.endswith(".npy") for name in names):
        return _needs_unpacking(f"a zip file with no .npy in it, but {names[0]}")
    return None
