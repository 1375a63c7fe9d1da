"""The safetensors format: the header's length, a JSON header, and the elements.

The format's own library maps a local file and copies out of it. That takes twice the memory, and
cannot read from fsspec.
"""

import json
import math
import os
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from teletensor._formats.arrays import ArrayFile, Budget, Entry, FillNamed, fill, fill_part
from teletensor._formats.formats import damaged
from teletensor._formats.locations import PIECE_BYTES, Location
from teletensor._formats.parts import Part, key_of
from teletensor._formats.tiles import Storage
from teletensor._wire import codec, dtypes
from teletensor._wire.errors import Error, InvalidTypeError

# The file has two of these in a byte, the first in the low bits. An array has one.
_FLOAT4 = dtypes.as_dtype("float4_e2m1fn")
_DTYPES = {
    "BOOL": dtypes.bool,
    "BF16": dtypes.bfloat16,
    "C64": dtypes.complex64,
    "F8_E4M3": dtypes.as_dtype("float8_e4m3fn"),
    "F8_E4M3FNUZ": dtypes.as_dtype("float8_e4m3fnuz"),
    "F8_E5M2": dtypes.as_dtype("float8_e5m2"),
    "F8_E5M2FNUZ": dtypes.as_dtype("float8_e5m2fnuz"),
    "F4": _FLOAT4,
    **{f"F{bits}": dtypes.as_dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": dtypes.as_dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": dtypes.as_dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_METADATA = "__metadata__"


class SafetensorsFile(ArrayFile):
    """A .safetensors file."""

    def __init__(self, location: Location) -> None:
        super().__init__(location)
        self._watch(location)
        self._starts: dict[str, int] = {}
        size = location.size()
        with self._opened() as file:
            self._header = self._read_header(file)
        try:
            header = json.loads(self._header)
            header.pop(_METADATA, None)
            for name, about in header.items():
                self._add(name, about, size)
        except Error:
            raise
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise damaged(location, "its header is not that of a safetensors file") from None

    def _read_header(self, file: BinaryIO) -> bytes:
        length = int.from_bytes(file.read(8), "little")
        if not 2 <= length <= _MAX_HEADER_BYTES or len(header := file.read(length)) < length:
            raise damaged(self.location, "it does not start with a whole safetensors header")
        return header

    def _add(self, name: str, about: Any, file_size: int) -> None:
        """Checks what the header says about a tensor, and lists it as an entry or as unreadable."""
        start, end = about["data_offsets"]
        shape, stored = tuple(about["shape"]), about["dtype"]
        if not all(type(n) is int and n >= 0 for n in (start, end, *shape)):
            raise ValueError
        data_start = 8 + len(self._header)
        if data_start + end > file_size:
            raise damaged(
                self.location, f"it has {file_size} bytes; {name!r} ends at {data_start + end}"
            )
        if stored not in _DTYPES or len(shape) > codec.MAX_RANK:
            why = (
                f"rank {len(shape)}, which is over the limit of {codec.MAX_RANK}"
                if stored in _DTYPES
                else f"dtype {stored}, which TensorFlow lacks"
            )
            self._refuse(name, stored, shape, f"has {why}")
            return
        entry = self.entries[name] = Entry(_DTYPES[stored], shape)
        if end - start != (size := _stored_size(entry)):
            raise damaged(self.location, f"{name!r} has {end - start} bytes, not {size}")
        self._starts[name] = data_start + start

    def _storage(self, name: str) -> Storage:
        entry = self.entries[name]
        if entry.dtype is _FLOAT4:
            return Storage.single(entry.shape, is_direct=True)
        return Storage.plain(entry.shape, entry.dtype.itemsize)

    @contextmanager
    def _reading(self, budget: Budget) -> Iterator[FillNamed]:
        with self._opened() as file:
            yield partial(self._fill, file)

    def _fill(self, file: BinaryIO, name: str, part: Part, out: codec.Array) -> None:
        dtype, shape = self.entries[name]
        if dtype is not _FLOAT4:
            fill_part(self.location, file, self._starts[name], shape, part, out)
            return
        is_whole = out.shape == shape and out.flags.c_contiguous
        whole = out if is_whole else np.empty(shape, out.dtype)
        file.seek(self._starts[name])
        self._fill_float4(file, whole)
        if not is_whole:
            out[...] = whole[key_of(part)]

    def _fill_float4(self, file: BinaryIO, array: codec.Array) -> None:
        elements = array.reshape(-1).view(np.uint8)
        for start in range(0, elements.size, PIECE_BYTES):
            piece = elements[start : start + PIECE_BYTES]
            pairs = np.empty((piece.size + 1) // 2, np.uint8)
            fill(self.location, file, pairs)
            piece[::2], piece[1::2] = pairs & 0xF, pairs[: piece.size // 2] >> 4


def _stored_size(entry: Entry) -> int:
    return (math.prod(entry.shape) + 1) // 2 if entry.dtype is _FLOAT4 else entry.size


def check_entries(location: Location, entries: Mapping[str, Entry]) -> None:
    """Raises if a tensor's name, dtype or size is one that the format cannot hold."""
    for name, entry in entries.items():
        if entry.dtype not in _NAMES or name == _METADATA:
            raise InvalidTypeError(
                f"{location}: safetensors cannot hold {name!r}, of {entry.dtype}; a TensorFlow "
                "checkpoint can"
            )
        if entry.dtype is _FLOAT4 and math.prod(entry.shape) % 2:
            raise InvalidTypeError(
                f"{location}: safetensors holds {entry.dtype} in pairs, and {name!r} has an odd "
                "number of elements; a TensorFlow checkpoint can hold it"
            )


def write_order(entries: Mapping[str, Entry]) -> list[str]:
    """Returns the names in the order to write them: those with the widest elements first.

    Each tensor is then aligned for those who map the file.
    """
    return sorted(entries, key=lambda name: -entries[name].dtype.itemsize)


def write(
    file: BinaryIO,
    entries: Mapping[str, Entry],
    arrays: Iterator[codec.Array],
    gaps: Container[str] = (),
) -> dict[str, int]:
    """Writes a file, taking one array at a time, in the order of `entries`.

    For the names in `gaps` it takes none, and leaves room. It returns where each of those starts.
    """
    header, end = {}, 0
    for name, entry in entries.items():
        offsets = [end, end + _stored_size(entry)]
        end += _stored_size(entry)
        header[name] = {"dtype": _NAMES[entry.dtype], "shape": entry.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    starts = {}
    for name, entry in entries.items():
        if name in gaps:
            starts[name] = file.tell()
            file.seek(entry.size, os.SEEK_CUR)
        elif entry.dtype is _FLOAT4:
            file.writelines(_float4_pieces(next(arrays)))
        else:
            file.writelines(codec.encode_pieces(next(arrays), entry.dtype))
    return starts


def _float4_pieces(array: codec.Array) -> Iterator[memoryview]:
    """Yields the elements packed two to a byte, a piece at a time."""
    elements = array.reshape(-1).view(np.uint8)
    for start in range(0, elements.size, PIECE_BYTES):
        piece = elements[start : start + PIECE_BYTES]
        yield (piece[::2] & 0xF | piece[1::2] << 4).data
