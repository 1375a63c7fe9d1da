"""Telling files apart, and saying what to do with those that cannot be read."""

import re
from typing import Literal

from teletensor._formats import kinds
from teletensor._formats.kinds import suffix_of
from teletensor._formats.locations import Location
from teletensor._wire.errors import DataLossError, Error, InvalidArgumentError

Format = Literal[
    "safetensors", "npy", "npz", "checkpoint", "zarr", "hdf5", "parquet", "csv", "huggingface"
]

_BY_SUFFIX: dict[str, Format] = {".safetensors": "safetensors", ".npy": "npy", ".npz": "npz"}
# Release 0.1.0 takes these for a checkpoint's prefix, or refuses them.
NEWER_SUFFIXES: dict[str, Format] = {
    **dict.fromkeys((".h5", ".hdf5", ".hdf"), "hdf5"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".zarr": "zarr",
}
CSV_NAME = re.compile(r"(?P<suffix>\.[ct]sv)(?P<packed>\.(gz|bz2|zst))?$", re.I)
ONLY_READ = re.compile(rf"{CSV_NAME.pattern}|\.nc4?$", re.I)  # A save gives these a checkpoint.
ZARR_MARKERS = ("zarr.json", ".zgroup", ".zarray")
_WEIGHTS = (
    *(r"model\.safetensors\.index\.json", r"model\.safetensors"),
    *(r".+\.safetensors\.index\.json", r".+(?<!-of-\d{5})\.safetensors"),
    r"pytorch_model\.bin(\.index\.json)?",  # So that the error says what this is.
)
_OF_TENSORFLOW = r"checkpoint|variables|.*(\.index|\.meta|\.ckpt|-of-\d{5})"
_NPY = b"\x93NUMPY"
_LFS = b"version https://git-lfs"


def format_to_write(location: Location, *, newer: bool = True) -> Format:
    """Picks the format to save in from the file's suffix. With none of ours, it is a checkpoint.

    Without `newer`, it picks as release 0.1.0 does, whose clients could not read the rest.
    """
    suffix = suffix_of(location)
    format = _BY_SUFFIX.get(suffix) or (NEWER_SUFFIXES.get(suffix) if newer else None)
    if format is None and suffix in kinds.FOREIGN_SUFFIXES:
        raise InvalidArgumentError(
            f"{location}: cannot write a {suffix} file. Name it .safetensors, .npy or .npz, or "
            "give a prefix for a TensorFlow checkpoint"
        )
    kind = location.kind()
    if format == "zarr":
        if kind == "file" or (location.names() and not zarr_marker(location)):
            raise InvalidArgumentError(f"{location} is not a Zarr store, so it is not replaced")
    elif kind == "folder" or str(location).endswith("/"):
        raise InvalidArgumentError(
            f"{location} is a folder: name a file in it, or a checkpoint's prefix such as "
            f"{location / 'ckpt'}"
        )
    return format or "checkpoint"


def format_to_read(location: Location, *, is_csv: bool = False) -> Format:
    """Tells a file's format from its content. Anything unknown may be part of a checkpoint.

    Text is CSV if it is named so, or with `is_csv`.
    """
    format = _format_at(location, is_csv)
    if format in _BY_SUFFIX.values() or format == "checkpoint":
        return format
    is_hidden = (format == "zarr" or location.kind() == "file") and has_checkpoint(location)
    return "checkpoint" if is_hidden else format


def has_checkpoint(prefix: Location) -> bool:
    """Whether a checkpoint has this prefix. It hides a file of a newer format with that name."""
    try:
        return (prefix.parent / f"{prefix.name}.index").kind() == "file"
    except PermissionError:  # An object store says so of what is missing, if it gives no lists.
        return False


def hides_file(prefix: Location) -> bool:
    """Whether a checkpoint's prefix is also the name of a file, which a load passes over."""
    is_newer = suffix_of(prefix) in NEWER_SUFFIXES or ONLY_READ.search(prefix.name)
    return bool(is_newer and prefix.kind() and has_checkpoint(prefix))


def _format_at(location: Location, is_csv: bool) -> Format:
    suffix, kind = suffix_of(location), location.kind()
    named = _BY_SUFFIX.get(suffix) or NEWER_SUFFIXES.get(suffix)
    if kind is None and suffix in _BY_SUFFIX:
        raise location.missing()
    if kind == "folder" or (kind is None and named == "zarr"):  # A web server may show no folder.
        return _format_of_folder(location.settled())
    # A data file's tensors could look like anything.
    if kind is None or re.search(r"\.data-\d{5}-of-\d{5}$", location.name):
        return "checkpoint"
    start = check_file(location, any_format=True)
    if found := _format_of(start) or _newer_format_of(location, start, is_csv):
        return found
    if suffix in _BY_SUFFIX or (named and not has_checkpoint(location)):
        raise wrong_kind(location, f"a {suffix} file")
    return "checkpoint"


def _newer_format_of(location: Location, start: bytes, is_csv: bool) -> Format | None:
    if kinds.is_hdf5(start):
        return "hdf5"
    if start.startswith(b"PAR1") and b"\x15" in start[4:16]:  # Or it could be a column's name.
        return "parquet"
    if re.match(kinds.SHARD_INDEX, start, re.S) or location.name.endswith(".index.json"):
        return "huggingface"
    if named := CSV_NAME.search(location.name):
        is_csv = True
    if is_csv and not (named and named["packed"]):
        check_file(location)
    return "csv" if is_csv else None


def _format_of_folder(folder: Location) -> Format:
    if zarr_marker(folder):
        return "zarr"
    names = folder.names()
    if any(re.fullmatch(_OF_TENSORFLOW, name) for name in names):
        return "checkpoint"
    if {"=" in name for name in names if not name.startswith((".", "_"))} == {True}:
        raise InvalidArgumentError(f"{folder} is a partitioned table. Load each of its folders")
    if weights_in(folder):
        return "huggingface"
    return "parquet" if tables_in(folder) else "checkpoint"


def zarr_marker(folder: Location) -> Location | None:
    """Returns the file that shows a folder to be a Zarr group or array, if it is one."""
    return next((folder / x for x in ZARR_MARKERS if (folder / x).kind() == "file"), None)


def weights_in(folder: Location) -> Location | None:
    """Returns the weights of a Hugging Face folder: its shards' index, or its one file."""
    names = folder.names()
    for pattern in _WEIGHTS:
        if len(found := [name for name in names if re.fullmatch(pattern, name)]) == 1:
            return folder / found[0]
    return None


def tables_in(folder: Location) -> list[Location]:
    """Returns a folder's Parquet files, with `part.9` before `part.10`."""
    files = (folder / name for name in folder.names() if not name.startswith((".", "_")))
    tables = [each for each in files if NEWER_SUFFIXES.get(suffix_of(each)) == "parquet"]
    return sorted(tables, key=lambda x: re.sub(r"\d+", lambda n: n[0].zfill(20), x.name))


def _format_of(start: bytes) -> Format | None:
    """Tells the format from a file's first bytes, if it is safetensors or NumPy's."""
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
    if suffix_of(location) not in _BY_SUFFIX | NEWER_SUFFIXES:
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
