"""The requests that read and write files of tensors: `Folder.*` and `File.*`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from teletensor._formats import array_io
from teletensor._formats.arrays import Entry
from teletensor._formats.checkpoint_files import (
    PREFIX,
    find_checkpoint,
    replace_checkpoint,
)
from teletensor._formats.formats import format_to_read, format_to_write, hides_file
from teletensor._formats.locations import PIECE_BYTES, Location
from teletensor._formats.options import Options
from teletensor._formats.selections import Selection
from teletensor._wire import dtypes
from teletensor._wire.codec import Array
from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError
from teletensor_server.engine import checkpoints, private
from teletensor_server.engine.engine import describe
from teletensor_server.requests.folders import Folder
from teletensor_server.requests.readers import ArrayReader, CheckpointReader, Reader, RequestBudget
from teletensor_server.requests.request import Request, charged_slot, payload_of
from teletensor_server.state.context import Context
from teletensor_server.state.memory.slots import Slot


class Upload(Folder):
    """A folder that the client fills, and can read.

    It never holds a link. A model that is loaded from it takes it over, and closes it.
    """

    closed = False


def open_upload(slot: Slot) -> Upload:
    """Returns the folder that `slot` stands for, unless a model has taken it over."""
    folder = payload_of(slot, Upload)
    if folder.closed:
        raise InvalidArgumentError("the folder belongs to a model now")
    return folder


def new_folder(context: Context, request: Request) -> None:
    """Serves `Folder.New`, which makes an empty folder for the client to fill."""
    request.payload = Upload(context.disk)


def append(context: Context, request: Request) -> None:
    """Serves `Folder.Append`, which adds bytes to a file in the client's folder."""
    folder, data = open_upload(request.inputs[0]), bytes_in(request.inputs[1])
    folder.append(request.fields["name"], request.fields["offset"], data.data)


def bytes_in(slot: Slot) -> Array:
    """Returns the elements of a `uint8` tensor as a flat array."""
    dtype, _ = describe(slot.value)
    if dtype is not dtypes.uint8:
        raise InvalidTypeError("a file's bytes are a uint8 tensor")
    return np.asarray(private.view(slot.value)).reshape(-1)


def read_piece(context: Context, request: Request) -> int:
    """Serves `Folder.Read`, which gives a piece of a file, and answers with its size."""
    with open_upload(request.inputs[0]).file(request.fields["name"]).open("rb") as file:
        file.seek(request.fields["offset"])
        piece = np.frombuffer(file.read(PIECE_BYTES), np.uint8)
    request.bundle = [charged_slot(context, private.make_tensor(piece, context.engine.host))]
    return piece.size


def open_file(context: Context, request: Request) -> dict[str, Any]:
    """Serves `File.Open`, which lists a file's tensors and keeps it open for `File.Read`.

    If a folder is its input, it opens the checkpoint in that, and the path is only for messages.
    """
    path, options = request.fields["path"], Options(**request.fields.get("options", {}))
    reader: Reader
    if request.inputs:
        reader = CheckpointReader(context.engine, open_upload(request.inputs[0]), path)
        about: dict[str, Any] = {"format": "checkpoint"}
    else:
        reader, about = _open_at(context, request, context.engine.places.find(path), options)
    if reader.unreadable and not request.fields.get("list_unreadable"):
        raise next(iter(reader.unreadable.values())).error()  # This client would drop it silently.
    request.payload = reader
    return about | reader.describe()


def _open_at(
    context: Context, request: Request, location: Location, options: Options
) -> tuple[Reader, dict[str, Any]]:
    """Opens one of the worker's files, and also returns what was found at its path."""
    format = format_to_read(location, is_csv=bool(options.for_csv))
    if format != "checkpoint":
        file = array_io.open_arrays(location, format, options, RequestBudget(context, request))
        return ArrayReader(context.engine, file), {"format": format}
    files = find_checkpoint(location)
    (folder := Folder(context.disk)).add_files(files.listing)
    reader = CheckpointReader(context.engine, folder, str(files.prefix), files)
    return reader, {"format": format, "hides_file": hides_file(location)}


def read_tensors(context: Context, request: Request) -> None:
    """Serves `File.Read`, which gives the named tensors of an open file."""
    reader = payload_of(request.inputs[0], Reader)
    entries = [(name, reader.entries[name]) for name in request.fields["names"]]
    reader.give(context, request, [Selection.of_whole(x, y.shape, y.dtype) for x, y in entries])


def save(context: Context, request: Request) -> str:
    """Serves `File.Save`, which writes its inputs to a file, and answers with the format.

    With `into_folder`, it writes a checkpoint in its last input, for the client to read.
    """
    engine, path, names = context.engine, request.fields["path"], request.fields["names"]
    slots = {name: request.inputs[index] for index, name in enumerate(names)}
    entries = {name: Entry(*slot.describe()) for name, slot in slots.items()}
    checkpoints.check_only_data(entries, path)

    def write_checkpoint(prefix: Path) -> None:
        held = [each.readable() for each in slots.values()]
        checkpoints.write(engine, prefix, path, names, [each.value for each in held])

    if request.fields.get("into_folder"):
        write_checkpoint(open_upload(request.inputs[-1]).path / PREFIX)
        return "checkpoint"

    def arrays(wanted: list[str]) -> Iterator[Array]:
        for name in wanted:
            request.check()
            held = slots[name].readable()
            yield engine.elements(held.value, entries[name].dtype)

    location = engine.places.find(path)
    format = format_to_write(location, newer=request.fields.get("newer_formats", False))
    if format != "checkpoint":
        array_io.save_arrays(location, format, entries, arrays)
        return format
    with location.parent.staging() as staged:
        write_checkpoint(staged / PREFIX)
        request.check()
        replace_checkpoint(location, staged)
    return format
