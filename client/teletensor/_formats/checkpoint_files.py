"""Which files make up a TensorFlow checkpoint, and how to replace them as one."""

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
_PART = re.compile(rf"(\.index|\.meta|{_SHARD}|-[\d?]{{5}}-of-[\d?]{{5}})$")
_LATEST = re.compile(rb'^(?:\xef\xbb\xbf)?\s*model_checkpoint_path:\s*"(.*)"', re.M)
_MAX_GUESSED_SHARDS = 16
# An index's first entry has no key, and starts with the number of shards. In an old one, a few
# bytes of Snappy's come before it.
_INDEX_START = re.compile(rb".{0,6}\0\0[\x04-\x10]\x08[^\0].?(\x10\x01)?\x1a", re.S)
_TABLE_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")


class CheckpointFiles(NamedTuple):
    """Each by the name that it has for TensorFlow."""

    prefix: Location
    listing: dict[str, Location]  # What says which tensors there are.
    data: dict[str, Location]
    version: object  # Of the listing's first file.

    @contextmanager
    def reading(self) -> Iterator[None]:
        """If a save has come in between, that is the error, whatever else went wrong."""
        try:
            yield
        finally:
            next(iter(self.listing.values())).check_version(self.version)


def find_checkpoint(location: Location) -> CheckpointFiles:
    """`location` is its prefix, one of its files, or its folder."""
    kind = location.kind()
    if kind == "folder":
        location = _in_folder(location)
    elif location.name == "checkpoint" and kind == "file" and (latest := _latest(location)):
        location = location.parent / latest
    folder, whole = location.parent, location.name
    names = _names_near(location)
    prefix = whole if f"{whole}.index" in names else _PART.sub("", whole)
    listing = _with_suffix(folder, names, prefix, r"\.index")
    listing = listing or _with_suffix(folder, names, prefix, _OLD_SHARD)
    listing = listing or _with_suffix(folder, names, prefix, "")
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
    """The files of its folder, or its own if the folder gives no list, as on many web servers."""
    folder = location.parent
    prefix = _PART.sub("", location.name)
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
    """An index, and a checkpoint in the old format, end with a number that says so."""
    with file.reporting(), file.open() as opened:
        opened.seek(0, os.SEEK_END)  # Not `file.size()`: a save may have replaced it by now.
        opened.seek(max(opened.tell() - len(_TABLE_MAGIC), 0))
        if opened.read() == _TABLE_MAGIC:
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
    raise wrong_kind(file, "a whole TensorFlow checkpoint, nor .safetensors, .npy or .npz")


def _with_suffix(
    folder: Location, names: list[str], prefix: str, suffix: str
) -> dict[str, Location]:
    matches = (re.fullmatch(f"{re.escape(prefix)}({suffix})", name) for name in names)
    return {PREFIX + match[1]: folder / match[0] for match in matches if match}


def _latest(state: Location) -> str | None:
    """Only the name counts, as the folder may have been moved since."""
    with state.reporting(), state.open() as file:
        match = _LATEST.search(file.read(1 << 16))
    if match is None:
        return None
    path = os.fsdecode(codecs.decode(match[1], "unicode_escape").encode("latin-1", "replace"))
    return re.split(r"[/\\]", path)[-1]


def _in_folder(folder: Location) -> Location:
    names = folder.names()
    refuse_keras_folder(folder, names)
    state = folder / "checkpoint"
    latest = _latest(state) if state.kind() == "file" else None
    if latest and any(_PART.sub("", name) == _PART.sub("", latest) for name in names):
        return folder / latest
    parts = [name for name in names if _PART.search(name) or name.endswith(".ckpt")]
    prefixes = sorted({_PART.sub("", name) for name in parts})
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
        old = _with_suffix(folder, names := folder.names(), name, _SHARD)
        if DATA in old:
            count = next(n for n in itertools.count(2) if f"{DATA[:-5]}{n:05}" not in old)
            bridge = staged / "bridge"
            bridge.write_bytes(_claiming_shards((staged / INDEX).read_bytes(), count))
            old["bridge"] = at(f".data-00000-of-{count:05}")
            old["bridge"].adopt(staged / DATA)
            at(".index").adopt(bridge)
        at(DATA.removeprefix(PREFIX)).adopt(staged / DATA)
        at(".index").adopt(staged / INDEX)
        old.pop(DATA, None)
        for each in old.values():
            each.remove()
        if "checkpoint" in names or any(n.endswith(".index") and n[:-6] != name for n in names):
            _name_latest(folder / "checkpoint", name, staged / "state")


def _name_latest(state: Location, name: str, staged: Path) -> None:
    """In TensorFlow's file for that. Its other lines stay, and so does a file of another kind."""
    escaped = "".join(
        chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:03o}" for b in os.fsencode(name)
    )
    line, rest = f'model_checkpoint_path: "{escaped}"'.encode(), b"\n"
    if (kind := state.kind()) is not None:
        if kind != "file" or _latest(state) is None:
            return
        with state.reporting(), state.open() as file:
            rest = b"\n" + _LATEST.sub(b"", file.read()).lstrip()
    staged.write_bytes(line + rest)
    state.adopt(staged)


def _claiming_shards(index: bytes, count: int) -> bytes:
    """An index is a LevelDB table. Its first entry has no key, and starts with that number."""
    if index[:2] != b"\0\0" or index[3:5] != b"\x08\x01" or count > 0x7F:
        raise InternalError("TensorFlow wrote a checkpoint's index in an unknown form")
    changed = index[:4] + bytes([count]) + index[5:]
    table = _crc_table()
    before = after = 0xFFFFFFFF
    for end, (old, new) in enumerate(zip(index, changed, strict=True), 1):
        before = table[(before ^ old) & 0xFF] ^ before >> 8
        after = table[(after ^ new) & 0xFF] ^ after >> 8
        if old == 0 and index[end : end + 4] == _stored(before):  # The first block ends here.
            return changed[:end] + _stored(after) + changed[end + 4 :]
    raise InternalError("a checkpoint's index has no valid checksum")


@cache
def _crc_table() -> list[int]:
    """For CRC-32C."""
    table = list(range(256))
    for _ in range(8):
        table = [each >> 1 ^ 0x82F63B78 * (each & 1) for each in table]
    return table


def _stored(state: int) -> bytes:
    crc = state ^ 0xFFFFFFFF
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")
