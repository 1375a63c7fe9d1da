"""The requests by which several workers each read or write their own parts of one file.

To save, one worker stages the file with gaps in it, each fills its own, and the first commits it.
"""

import os
import weakref
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from teletensor._formats import array_io
from teletensor._formats.arrays import Entry
from teletensor._formats.checkpoint_files import DATA, INDEX, PREFIX, masked, replace_checkpoint
from teletensor._formats.formats import Format, damaged, format_to_write
from teletensor._formats.locations import LocalLocation, Location
from teletensor._formats.parts import part_shape, write_part
from teletensor._formats.selections import Selection
from teletensor._wire import dtypes
from teletensor._wire.codec import Array
from teletensor._wire.errors import InvalidArgumentError
from teletensor_server.engine import checkpoints
from teletensor_server.engine.checkpoint_index import (
    Index,
    IndexEntry,
    checksum,
    joined_checksum,
)
from teletensor_server.engine.engine import Engine
from teletensor_server.requests.readers import Reader
from teletensor_server.requests.request import Request, payload_of
from teletensor_server.state.context import Context
from teletensor_server.state.memory.slots import Slot


def read_parts(context: Context, request: Request) -> list[int | None]:
    """Serves `File.ReadParts`. It also takes checksums, as a part cannot check the whole."""
    reader = payload_of(request.inputs[0], Reader)
    reader.give(context, request, [Selection.from_json(x) for x in request.fields["parts"]])
    return [
        None if reader.stored_checksum(name) is None else reader.checksum(name, start, stop)
        for name, start, stop in request.fields["ranges"]
    ]


def verify(context: Context, request: Request) -> None:
    """Serves `File.Verify`, which compares tensors' checksums with those that the file has."""
    reader = payload_of(request.inputs[0], Reader)
    for name, pieces in request.fields["checksums"].items():
        if masked(joined_checksum(pieces)) != reader.stored_checksum(name):
            raise damaged(request.fields["path"], f"the checksum of {name!r} does not match")


class _Staged:
    """A file that is being saved. Its folder goes when it is committed or dropped."""

    def __init__(self, location: Location, format: Format) -> None:
        self.location, self.format, self.index = location, format, Index()
        stack = ExitStack()
        self.folder: Path = stack.enter_context(location.parent.staging())
        self.close = weakref.finalize(self, stack.close)


def stage(context: Context, request: Request) -> dict[str, Any] | None:
    """Serves `File.Stage`. It writes its inputs, and leaves a gap for each of the other tensors.

    It answers null if such a file cannot be written in parts.
    """
    engine, path = context.engine, request.fields["path"]
    location = engine.places.find(path)
    format = format_to_write(location)
    if format not in ("npy", "safetensors", "checkpoint") or not isinstance(
        location, LocalLocation
    ):
        return None
    given = dict(zip(request.fields["names"], request.inputs, strict=True))
    gaps = {
        name: Entry(dtypes.from_code(code), tuple(shape))
        for name, code, shape in request.fields["gaps"]
    }
    entries = {name: Entry(*slot.describe()) for name, slot in given.items()} | gaps
    checkpoints.check_only_data(entries, path)

    def arrays(wanted: list[str]) -> Iterator[Array]:
        for name in wanted:
            request.check()
            yield _elements(engine, given[name])

    if format != "checkpoint":
        array_io.check_entries(location, format, entries)
    staged = request.payload = _Staged(location, format)
    with location.reporting():
        if format == "checkpoint":
            starts = _stage_checkpoint(engine, staged, given, gaps)
        else:
            starts = array_io.write_arrays(staged.folder / DATA, format, entries, arrays, gaps)
    return {"format": format, "folder": staged.folder.name, "starts": starts}


def _stage_checkpoint(
    engine: Engine, staged: _Staged, given: dict[str, Slot], gaps: dict[str, Entry]
) -> dict[str, int]:
    """Has TensorFlow write the given tensors, and adds the gaps to its data file and its index."""
    if given:
        tensors = [slot.value for slot in given.values()]
        checkpoints.write(engine, staged.folder / PREFIX, str(staged.location), [*given], tensors)
        staged.index = Index((staged.folder / INDEX).read_bytes())
    starts = {}
    with (staged.folder / DATA).open("ab") as file:
        end = file.tell()
        for name, entry in gaps.items():
            shape = {"dim": [{"size": size} for size in entry.shape]}
            place = IndexEntry(dtype=entry.dtype._code, shape=shape, offset=end, size=entry.size)
            staged.index.entries[name.encode()], starts[name] = place, end
            end += entry.size
        file.truncate(end)
    return starts


def _staged_file(context: Context, request: Request) -> tuple[Location, Path]:
    """Finds the file that another worker has staged."""
    location = context.engine.places.find(request.fields["path"])
    if not isinstance(folder := location.parent, LocalLocation):
        raise location.missing()
    return location, folder.staged_by_another(request.fields["folder"]) / DATA


def write_parts(context: Context, request: Request) -> None:
    """Serves `File.WriteParts`, which writes each input as a part of a tensor in a staged file."""
    location, path = _staged_file(context, request)
    with location.reporting(), path.open("r+b") as file:
        for slot, (start, shape, part) in zip(request.inputs, request.fields["parts"], strict=True):
            request.check()
            dtype, own = slot.describe()
            end = start + Entry(dtype, tuple(shape)).size
            if own != part_shape(shape, part) or not 0 <= start <= end <= path.stat().st_size:
                raise InvalidArgumentError(f"{location}: a part does not fit its place")
            held = slot.readable()
            write_part(file, start, shape, part, _elements(context.engine, held), dtype)
        file.flush()
        os.fsync(file.fileno())


def sum_ranges(context: Context, request: Request) -> list[int]:
    """Serves `File.Checksums`, which gives the checksum of each of some ranges of a staged file."""
    location, path = _staged_file(context, request)
    with location.reporting(), path.open("rb") as file:
        size = path.stat().st_size
        return [checksum(file, start, min(stop, size)) for start, stop in request.fields["ranges"]]


def commit(context: Context, request: Request) -> None:
    """Serves `File.Commit`, which puts a staged file in its place, or with `discard` drops it."""
    staged = payload_of(request.inputs[0], _Staged)
    try:
        if request.fields.get("discard"):
            return
        if staged.format != "checkpoint":
            staged.location.adopt(staged.folder / DATA)
            return
        for name, pieces in request.fields["checksums"].items():
            staged.index.entries[name.encode()].crc32c = masked(joined_checksum(pieces))
        with staged.location.reporting():
            (staged.folder / INDEX).write_bytes(staged.index.to_bytes())
        replace_checkpoint(staged.location, staged.folder)
    finally:
        staged.close()


def _elements(engine: Engine, slot: Slot) -> Array:
    """Returns a slot's value as an array. A strided view is not copied."""
    return engine.elements(slot.value, slot.describe()[0]) if slot.array is None else slot.lend()
