"""Finds the files that make up a TensorFlow checkpoint, and replaces them as one.

A checkpoint is `PREFIX.index`, which lists the tensors, and shards named
`PREFIX.data-00000-of-00002` and so on. One in the old format has no index: it is `PREFIX`, or
shards named `PREFIX-00000-of-00002`. A text file called `checkpoint` may name a folder's latest.
"""

import codecs
import itertools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

from teletensor._formats.formats import check_file, damaged, refuse_keras_folder, wrong_kind
from teletensor._formats.locations import Location
from teletensor._wire.errors import InternalError, InvalidArgumentError, NotFoundError

# TensorFlow takes a path for a pattern, so it is only ever shown files under this prefix.
PREFIX = "ckpt"
INDEX, DATA = f"{PREFIX}.index", f"{PREFIX}.data-00000-of-00001"

_SHARD = r"\.data-\d{5}-of-\d{5}"
_OLD_SHARD = r"-\d{5}-of-\d{5}"
_PART_SUFFIX = re.compile(rf"(\.index|\.meta|{_SHARD}|-[\d?]{{5}}-of-[\d?]{{5}})$")
_LATEST = re.compile(rb'^(?:\xef\xbb\xbf)?\s*model_checkpoint_path:\s*"(.*)"', re.M)
_MAX_GUESSED_SHARDS = 16
# An index's first entry has no key, and starts with the number of shards. In an old one, a few
# bytes of Snappy's come before it.
_INDEX_START = re.compile(rb".{0,6}\0\0[\x04-\x10]\x08[^\0].?(\x10\x01)?\x1a", re.S)
TABLE_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")


class CheckpointFiles(NamedTuple):
    """The files of one checkpoint. Each dict is keyed by the names that TensorFlow is shown."""

    prefix: Location
    listing: dict[str, Location]  # What says which tensors there are.
    data: dict[str, Location]
    version: object  # Of the listing's first file.

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Wraps a read, and raises at its end if a save has replaced the checkpoint meanwhile.

        That error takes the place of any other, as it is the cause.
        """
        try:
            yield
        finally:
            next(iter(self.listing.values())).check_version(self.version)


def find_checkpoint(location: Location) -> CheckpointFiles:
    """Finds and checks a checkpoint's files, given its prefix, one of its files, or its folder."""
    kind = location.kind()
    if kind == "folder":
        location = _prefix_in_folder(location)
    elif location.name == "checkpoint" and kind == "file" and (latest := _latest_name(location)):
        location = location.parent / latest
    folder, whole = location.parent, location.name
    names = _names_near(location)
    prefix = whole if f"{whole}.index" in names else _PART_SUFFIX.sub("", whole)
    listing = _with_suffix(folder, names, prefix, r"\.index")
    if not listing:  # The old format, in shards or as one file.
        listing = _with_suffix(folder, names, prefix, _OLD_SHARD)
    if not listing:
        listing = _with_suffix(folder, names, prefix, "")
    if not listing:
        raise (folder / f"{prefix}.index" if kind else location).missing()
    first = next(iter(listing.values()))
    version = first.version()
    data = _with_suffix(folder, _names_near(location), prefix, _SHARD)
    for each in listing.values():
        check_file(each, any_format=True)
    for name, each in list(data.items()):
        try:
            check_file(each, any_format=True)
        except FileNotFoundError:  # A save has just removed its bridge.
            del data[name]
    _check_table(first, is_index=INDEX in listing, has_data=bool(data))
    return CheckpointFiles(folder / prefix, listing, data, version)


def _names_near(location: Location) -> list[str]:
    """Lists the files in a checkpoint's folder.

    If the folder gives no list, as on many web servers, it tries the names that the checkpoint's
    own files would have.
    """
    folder = location.parent
    prefix = _PART_SUFFIX.sub("", location.name)
    names = folder.names()
    if any(name.startswith(prefix) for name in names):
        return names
    if (folder / f"{prefix}.index").kind() != "file":
        return [location.name] if location.kind() == "file" else []
    for count in range(1, _MAX_GUESSED_SHARDS + 1):
        shards = [f"{prefix}.data-{number:05}-of-{count:05}" for number in range(count)]
        if (folder / shards[0]).kind() == "file":
            return [f"{prefix}.index", *shards]
    return [f"{prefix}.index"]


def _check_table(file: Location, *, is_index: bool, has_data: bool) -> None:
    """Raises unless `file` ends with the magic number of an index or an old-format checkpoint."""
    with file.reporting(), file.open() as opened:
        opened.seek(0, os.SEEK_END)  # Not `file.size()`: a save may have replaced it by now.
        opened.seek(max(opened.tell() - len(TABLE_MAGIC), 0))
        if opened.read() == TABLE_MAGIC:
            return
    if file.name in ("saved_model.pb", "saved_model.pbtxt"):
        raise InvalidArgumentError(
            f"{file} is a SavedModel's graph. Give its folder to tt.load_model, or to tt.load for "
            "its variables"
        )
    if is_index:
        start = check_file(file)
        if has_data or _INDEX_START.match(start):  # Other programs have .index files too.
            raise damaged(file, "it does not end as a checkpoint's index does")
        raise wrong_kind(file, "a TensorFlow checkpoint's index")
    raise wrong_kind(file, "a whole TensorFlow checkpoint, nor another format that tt.load reads")


def _with_suffix(
    folder: Location, names: list[str], prefix: str, suffix: str
) -> dict[str, Location]:
    """Finds the files named `prefix` and then the pattern `suffix`, keyed by TensorFlow's names."""
    matches = (re.fullmatch(f"{re.escape(prefix)}({suffix})", name) for name in names)
    return {PREFIX + match[1]: folder / match[0] for match in matches if match}


def _latest_name(state: Location) -> str | None:
    """Reads the latest checkpoint's name from a `checkpoint` file, if it gives one.

    The rest of the path is dropped, as the folder may have been moved since.
    """
    with state.reporting(), state.open() as file:
        match = _LATEST.search(file.read(1 << 16))
    if match is None:
        return None
    path = os.fsdecode(codecs.decode(match[1], "unicode_escape").encode("latin-1", "replace"))
    return re.split(r"[/\\]", path)[-1]


def _prefix_in_folder(folder: Location) -> Location:
    """Picks a folder's checkpoint: its latest, its only one, or a SavedModel's."""
    names = folder.names()
    refuse_keras_folder(folder, names)
    state = folder / "checkpoint"
    latest = _latest_name(state) if state.kind() == "file" else None
    if latest and any(_PART_SUFFIX.sub("", name) == _PART_SUFFIX.sub("", latest) for name in names):
        return folder / latest
    parts = [name for name in names if _PART_SUFFIX.search(name) or name.endswith(".ckpt")]
    prefixes = sorted({_PART_SUFFIX.sub("", name) for name in parts})
    if not prefixes and "variables" in names and (folder / "variables").kind() == "folder":
        return folder / "variables" / "variables"
    if len(prefixes) == 1:
        return folder / prefixes[0]
    shown = ", ".join((prefixes or names)[:8]) or "nothing"
    if prefixes:
        raise InvalidArgumentError(f"{folder} holds several checkpoints; name one: {shown}")
    raise NotFoundError(f"{folder} holds no TensorFlow checkpoint; name a file. It holds {shown}")


def replace_checkpoint(prefix: Location, staged: Path) -> None:
    """Puts `INDEX` and `DATA` from `staged` at `prefix`. At every step one checkpoint is whole.

    The two files cannot change at once. But a data file's name holds the number of shards, which
    the index gives. So an index that claims another number bridges the gap.
    """
    folder, name = prefix.parent, prefix.name.removesuffix(".index")

    def at(suffix: str) -> Location:
        return folder / (name + suffix)

    with folder.exclusive():
        names = folder.names()
        old = _with_suffix(folder, names, name, _SHARD)
        if DATA in old:
            count = next(n for n in itertools.count(2) if PREFIX + _first_shard(n) not in old)
            bridge = staged / "bridge"
            bridge.write_bytes(_claiming_shards((staged / INDEX).read_bytes(), count))
            old["bridge"] = at(_first_shard(count))
            old["bridge"].adopt(staged / DATA)
            at(".index").adopt(bridge)
        at(DATA.removeprefix(PREFIX)).adopt(staged / DATA)
        at(".index").adopt(staged / INDEX)
        old.pop(DATA, None)
        for each in old.values():
            each.remove()
        has_others = any(each.endswith(".index") and each != f"{name}.index" for each in names)
        if "checkpoint" in names or has_others:
            _record_latest(folder / "checkpoint", name, staged / "state")


def remove_checkpoint(prefix: Location) -> None:
    """Deletes a checkpoint, and its index first."""
    folder = prefix.parent
    (folder / f"{prefix.name}.index").remove()
    for each in _with_suffix(folder, folder.names(), prefix.name, _SHARD).values():
        each.remove()


def _first_shard(count: int) -> str:
    """Returns the suffix of the first of `count` data files."""
    return f".data-00000-of-{count:05}"


def _record_latest(state: Location, name: str, staged: Path) -> None:
    """Names the latest checkpoint in TensorFlow's `checkpoint` file.

    The file's other lines stay, and a file of another kind with that name is left alone.
    """
    escaped = "".join(
        chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:03o}" for b in os.fsencode(name)
    )
    line, rest = f'model_checkpoint_path: "{escaped}"'.encode(), b"\n"
    if (kind := state.kind()) is not None:
        if kind != "file" or _latest_name(state) is None:
            return
        with state.reporting(), state.open() as file:
            rest = b"\n" + _LATEST.sub(b"", file.read()).lstrip()
    staged.write_bytes(line + rest)
    state.adopt(staged)


def _claiming_shards(index: bytes, count: int) -> bytes:
    """Returns a copy of a one-shard index that claims `count` shards.

    An index is a LevelDB table. Its first entry has no key, and starts with that number. The first
    block's checksum must change too, and is found by where the running checksum matches.
    """
    if index[:2] != b"\0\0" or index[3:5] != b"\x08\x01" or count > 0x7F:
        raise InternalError("TensorFlow wrote a checkpoint's index in an unknown form")
    changed = index[:4] + bytes([count]) + index[5:]
    table = _crc_table()
    before = after = 0xFFFFFFFF
    for end, (old, new) in enumerate(zip(index, changed, strict=True), 1):
        before = table[(before ^ old) & 0xFF] ^ before >> 8
        after = table[(after ^ new) & 0xFF] ^ after >> 8
        if old == 0 and index[end : end + 4] == _masked_crc(before):  # The first block ends here.
            return changed[:end] + _masked_crc(after) + changed[end + 4 :]
    raise InternalError("a checkpoint's index has no valid checksum")


@cache
def _crc_table() -> list[int]:
    """Makes the table for computing CRC-32C a byte at a time."""
    table = list(range(256))
    for _ in range(8):
        table = [(each >> 1) ^ 0x82F63B78 if each & 1 else each >> 1 for each in table]
    return table


def _masked_crc(state: int) -> bytes:
    """Turns a running CRC-32C into the four bytes that LevelDB stores."""
    return masked(state ^ 0xFFFFFFFF).to_bytes(4, "little")


def masked(crc: int) -> int:
    """Returns a CRC-32C in the form in which it is stored."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
