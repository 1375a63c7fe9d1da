"""Files of records with checksums, in TensorFlow's TFRecord format.

TensorFlow's own writer keeps a buffer, and its reader cannot say where a torn file's last whole
record ends.
"""

import struct
from typing import NamedTuple

import google_crc32c

from teletensor._formats.checkpoint_files import masked

_HEADER, _FOOTER = struct.Struct("<QI"), struct.Struct("<I")
_LONGEST_SEARCH = 64 << 10


class Records(NamedTuple):
    """The whole records at the start of a file."""

    whole: list[bytes]
    size: int
    is_damaged: bool  # What follows them is more than an unfinished write.


def _checksum(data: bytes) -> int:
    return masked(google_crc32c.value(data))


def _header(size: int) -> bytes:
    return _HEADER.pack(size, _checksum(size.to_bytes(8, "little")))


def framed(data: bytes) -> bytes:
    """Returns the bytes to append to a file for one record."""
    return b"".join((_header(len(data)), data, _FOOTER.pack(_checksum(data))))


def read_records(data: bytes) -> Records:
    """Splits a file's bytes into records, up to the first that is not whole."""
    whole: list[bytes] = []
    at = 0
    while (size := _size_at(data, at)) is not None:
        start, end = at + _HEADER.size, at + _HEADER.size + size
        if end + _FOOTER.size > len(data):
            return Records(whole, at, False)
        if _FOOTER.unpack_from(data, end) != (_checksum(record := data[start:end]),):
            return Records(whole, at, True)
        whole.append(record)
        at = end + _FOOTER.size
    rest = data[at:].rstrip(b"\0")  # A power cut can leave zeros.
    has_more = len(rest) > _LONGEST_SEARCH or any(_size_at(rest, n) for n in range(len(rest)))
    return Records(whole, at, has_more)


def _size_at(data: bytes, at: int) -> int | None:
    """Returns the size of the record whose header is there, if one is."""
    size = int.from_bytes(data[at : at + 8], "little")
    return size if data[at : at + _HEADER.size] == _header(size) else None
