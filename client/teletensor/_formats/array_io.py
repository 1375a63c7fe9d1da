"""Opening and saving a file of any format that needs no TensorFlow."""

import os
from collections.abc import Callable, Container, Iterator, Mapping
from pathlib import Path

from teletensor._formats import numpy_files, safetensors_files
from teletensor._formats.arrays import ArrayFile, Entry
from teletensor._formats.formats import Format
from teletensor._formats.locations import Location
from teletensor._wire.codec import Array
from teletensor._wire.errors import InvalidArgumentError


def open_arrays(location: Location, format: Format) -> ArrayFile:
    """Opens a .safetensors, .npy or .npz file, reading only the list of its tensors."""
    if format == "safetensors":
        return safetensors_files.SafetensorsFile(location)
    return numpy_files.NumpyFile(location, zipped=format == "npz")


def save_arrays(
    location: Location,
    format: Format,
    entries: Mapping[str, Entry],
    read: Callable[[list[str]], Iterator[Array]],
) -> None:
    """Writes a .safetensors, .npy or .npz file, and puts it at `location` in one step.

    `read` takes names, and yields those arrays in order. If it raises, the file stays as it was.
    """
    check_entries(location, format, entries)
    with location.parent.staging() as folder:
        with location.reporting():
            write_arrays(folder / "file", format, entries, read)
        location.adopt(folder / "file")


def check_entries(location: Location, format: Format, entries: Mapping[str, Entry]) -> None:
    """Raises unless a file of this format can hold these tensors."""
    if format == "npy" and len(entries) != 1:
        raise InvalidArgumentError(
            f"{location}: a .npy file holds one tensor, not {len(entries)}; a .npz holds more"
        )
    checker = safetensors_files if format == "safetensors" else numpy_files
    checker.check_entries(location, entries)


def write_arrays(
    path: Path,
    format: Format,
    entries: Mapping[str, Entry],
    read: Callable[[list[str]], Iterator[Array]],
    gaps: Container[str] = (),
) -> dict[str, int]:
    """Writes a local file. It leaves room for the arrays in `gaps`, and returns where each starts.

    A gap is for numbers that take whole bytes, and a .npz can have none.
    """
    names = safetensors_files.write_order(entries) if format == "safetensors" else list(entries)
    arrays, starts = read([name for name in names if name not in gaps]), {}
    with path.open("wb") as file:
        if format == "safetensors":
            starts = safetensors_files.write(file, {x: entries[x] for x in names}, arrays, gaps)
        elif format == "npz":
            numpy_files.write_npz(file, names, arrays)
        elif names[0] in gaps:
            numpy_files.write_npy_header(file, entries[names[0]])
            starts = {names[0]: file.tell()}
            file.seek(entries[names[0]].size, os.SEEK_CUR)
        else:
            numpy_files.write_npy(file, next(arrays))
        if starts:
            file.truncate()  # It grows, if the last is a gap.
    return starts
