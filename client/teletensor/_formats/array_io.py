"""Opening and saving a file of any format that needs no TensorFlow."""

from collections.abc import Callable, Iterator, Mapping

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
    if format == "npy" and len(entries) != 1:
        raise InvalidArgumentError(
            f"{location}: a .npy file holds one tensor, not {len(entries)}; a .npz holds more"
        )
    names = list(entries)
    if format == "safetensors":
        safetensors_files.check_entries(location, entries)
        names = safetensors_files.write_order(entries)
    else:
        numpy_files.check_entries(location, entries)
    with location.parent.staging() as folder:
        staged = folder / "file"
        with location.reporting(), staged.open("wb") as file:
            if format == "safetensors":
                safetensors_files.write(file, {name: entries[name] for name in names}, read(names))
            elif format == "npz":
                numpy_files.write_npz(file, names, read(names))
            else:
                numpy_files.write_npy(file, next(read(names)))
        location.adopt(staged)
