"""Saves sharded tensors to a file that their workers share. Each writes only its own blocks."""

from collections.abc import Mapping
from typing import Any, cast

from teletensor._core.device import Device
from teletensor._core.handle import Handle
from teletensor._core.tensor import wrap
from teletensor._formats.arrays import Entry
from teletensor._interop.shared_folders import byte_ranges, expecting_to_share, needing_parts
from teletensor._remote.cluster.requests import Question, ask, ask_each
from teletensor._sharding.fallback import is_divided
from teletensor._sharding.tilings import ShardedHandle, Tiling
from teletensor._sharding.transfers import best_replica
from teletensor._wire.errors import Error, UnavailableError


def can_save_in_parts(handle: Handle) -> bool:
    """Whether a value is split, and each of its elements has a place of its own in a file."""
    dtype = handle.dtype
    is_plain = dtype._kind != "string" and not dtype.name.startswith("float4")
    return is_divided(wrap(handle)) and is_plain


def save_in_parts(
    path: str, home: Device, whole: Mapping[str, Handle], split: Mapping[str, Handle]
) -> bool:
    """Saves a file, unless it is of a kind that cannot be written in parts. Returns whether it did.

    `home` writes the tensors in `whole`, which it has, and puts the file in place at the end.
    """
    gaps = [[name, each.dtype._code, each.shape] for name, each in split.items()]
    with needing_parts(path):
        answer, staged = ask(
            home, "File.Stage", [*whole.values()], path=path, names=[*whole], gaps=gaps
        )
    if answer is None:
        return False
    try:
        checksums = _fill_gaps(path, home, answer, split)
    except Error as error:
        if not isinstance(error, UnavailableError):  # Or this could wait all over again.
            ask(home, "File.Commit", [staged], discard=True)
        raise
    else:
        ask(home, "File.Commit", [staged], checksums=checksums)
    finally:
        del staged  # That drops the staged file too, and a traceback would keep it.
    return True


def _fill_gaps(
    path: str, home: Device, staged: dict[str, Any], split: Mapping[str, Handle]
) -> dict[str, list[tuple[int, int]]]:
    """Has each device write its blocks, and returns the checksums that the format needs."""
    where, starts = {"path": path, "folder": staged["folder"]}, staged["starts"]
    blocks: dict[Device, list[tuple[Handle, Any]]] = {}
    writers: dict[str, list[Device]] = {}
    for name, each in split.items():
        parts = cast(ShardedHandle, each).parts
        for region, ranks in cast(Tiling, each.home).holders.items():
            part = best_replica([parts[rank] for rank in ranks])
            device = part.device or home
            blocks.setdefault(device, []).append((part, [starts[name], each.shape, region]))
            writers.setdefault(name, []).append(device)
    for device in blocks:  # With nothing to write, so that this fails before any long work.
        with expecting_to_share(path, home, device):
            ask(device, "File.WriteParts", parts=[], **where)
    questions = [
        Question(device, [part for part, _ in its], where | {"parts": [place for _, place in its]})
        for device, its in blocks.items()
    ]
    ask_each("File.WriteParts", questions)
    if staged["format"] != "checkpoint":
        return {}
    places = {x: (starts[x], Entry(y.dtype, wrap(y).shape).size) for x, y in split.items()}
    return _checksums(where, places, writers)


def _checksums(
    where: dict[str, Any], places: dict[str, tuple[int, int]], writers: dict[str, list[Device]]
) -> dict[str, list[tuple[int, int]]]:
    """Returns, for each tensor, the checksum and the length of each stretch of its bytes."""
    asked: dict[Device, list[tuple[int, int]]] = {}
    stretches: dict[str, list[tuple[Device, int, int]]] = {}
    for name, (offset, size) in places.items():
        for device, (start, stop) in byte_ranges(size, [*dict.fromkeys(writers[name])]).items():
            own = asked.setdefault(device, [])
            stretches.setdefault(name, []).append((device, len(own), stop - start))
            own.append((offset + start, offset + stop))
    questions = [Question(device, (), where | {"ranges": its}) for device, its in asked.items()]
    answers = dict(zip(asked, ask_each("File.Checksums", questions), strict=True))
    return {
        name: [(answers[device][0][number], length) for device, number, length in its]
        for name, its in stretches.items()
    }
