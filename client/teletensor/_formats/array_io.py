"""Opening and saving a file of any format that needs no TensorFlow."""

import importlib
import os
from collections.abc import Callable, Container, Iterator, Mapping
from pathlib import Path
from typing import Any

from teletensor._formats import huggingface_files, numpy_files, safetensors_files
from teletensor._formats.arrays import ArrayFile, Budget, Entry
from teletensor._formats.checkpoint_files import remove_checkpoint
from teletensor._formats.formats import NEWER_SUFFIXES, ZARR_MARKERS, Format, has_checkpoint
from teletensor._formats.locations import Location
from teletensor._formats.options import Options
from teletensor._wire.codec import Array
from teletensor._wire.errors import InvalidArgumentError, MissingExtraError

_IN_EXTRA = ("zarr", "hdf5", "parquet", "csv")


def _module_for(location: Location, format: Format) -> Any:
    """Imports the code of a format that needs a library from the extra `[files]`."""
    try:
        return importlib.import_module(f"teletensor._formats.{format}_files")
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f'{location} needs {error.name}: pip install "teletensor[files]"'
        ) from None


def open_arrays(location: Location, format: Format, options: Options, budget: Budget) -> ArrayFile:
    """Opens a file, and reads the list of its tensors. Only CSV is read whole for that."""
    file: ArrayFile
    match format:
        case "safetensors":
            file = safetensors_files.SafetensorsFile(location)
        case "huggingface":
            file = huggingface_files.open_model(location, options.names)
        case "zarr":
            file = _module_for(location, format).ZarrFile(location.settled(), options.names)
        case "hdf5":
            file = _module_for(location, format).Hdf5File(location)
        case "parquet":
            file = _module_for(location, format).ParquetFile(location, options.names)
        case "csv":
            file = _module_for(location, format).CsvFile(location, options, budget)
        case _:
            file = numpy_files.NumpyFile(location, zipped=format == "npz")
    return file


def save_arrays(
    location: Location,
    format: Format,
    entries: Mapping[str, Entry],
    read: Callable[[list[str]], Iterator[Array]],
) -> None:
    """Writes a file, and puts it at `location` in one step.

    `read` takes names, and yields those arrays in order. If it raises, the file stays as it was.
    """
    check_entries(location, format, entries)
    with location.parent.staging() as folder:
        staged = folder / "file"
        with location.reporting():
            if format in _IN_EXTRA:
                _module_for(location, format).write(staged, entries, read(list(entries)))
            else:
                write_arrays(staged, format, entries, read)
        if format == "zarr":
            location.adopt_folder(staged, ZARR_MARKERS[0])
        else:
            location.adopt(staged)
    if format in NEWER_SUFFIXES.values() and has_checkpoint(location):
        remove_checkpoint(location)  # An earlier release saved it, and it would hide this.


def check_entries(location: Location, format: Format, entries: Mapping[str, Entry]) -> None:
    """Raises unless a file of this format can hold these tensors."""
    if format == "npy" and len(entries) != 1:
        raise InvalidArgumentError(
            f"{location}: a .npy file holds one tensor, not {len(entries)}; a .npz holds more"
        )
    checker = safetensors_files if format == "safetensors" else numpy_files
    if format in _IN_EXTRA:
        checker = _module_for(location, format)
    if format != "zarr":  # It holds anything.
        checker.check_entries(location, entries)


def write_arrays(
    path: Path,
    format: Format,
    entries: Mapping[str, Entry],
    read: Callable[[list[str]], Iterator[Array]],
    gaps: Container[str] = (),
) -> dict[str, int]:
    """Writes a local file of safetensors or NumPy's, and returns where each of the `gaps` starts.

    It leaves room for those arrays. A gap is for numbers that take whole bytes, and a .npz can
    have none.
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
