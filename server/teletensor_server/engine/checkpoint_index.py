"""Reads and writes a checkpoint's index, which says where in its data files each tensor lies.

TensorFlow reads and writes a tensor only whole, and tells nobody its place. With the index, several
workers can each take their own part. It is a LevelDB table, whose values are TensorFlow's messages.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

import google_crc32c
from tensorflow.core.protobuf import tensor_bundle_pb2

from teletensor._formats.checkpoint_files import TABLE_MAGIC, masked
from teletensor._formats.locations import PIECE_BYTES

IndexEntry: Any = tensor_bundle_pb2.BundleEntryProto

_FOOTER_BYTES = 48
_POLYNOMIAL = 0x82F63B78  # Of CRC-32C, with the lowest power as the highest bit.


class Index:
    """A checkpoint's index. `entries` has an `IndexEntry` for each key."""

    def __init__(self, table: bytes | None = None) -> None:
        """Parses an index that TensorFlow has accepted, or starts one for a single data file."""
        self.header = tensor_bundle_pb2.BundleHeaderProto(num_shards=1, version={"producer": 1})
        self.entries: dict[bytes, Any] = {}
        if table is not None:
            values = dict(_items(table))
            self.header.ParseFromString(values.pop(b""))
            self.entries = {key: IndexEntry.FromString(value) for key, value in values.items()}

    def to_bytes(self) -> bytes:
        values = {b"": self.header, **self.entries}
        data = _block({key: values[key].SerializeToString() for key in sorted(values)})
        meta = _block({})
        directory = _block({max(values): _handle(0, data)})
        handles = _handle(len(data), meta) + _handle(len(data) + len(meta), directory)
        return (
            data
            + meta
            + directory
            + handles.ljust(_FOOTER_BYTES - len(TABLE_MAGIC), b"\0")
            + TABLE_MAGIC
        )


def _items(table: bytes) -> Iterator[tuple[bytes, bytes]]:
    _, _, start, size, _ = _numbers(table, len(table) - _FOOTER_BYTES, 4)
    for _, handle in _in_block(table[start : start + size]):
        start, size, _ = _numbers(handle, 0, 2)
        if table[start + size]:
            raise NotImplementedError("the index is compressed")  # TensorFlow never does that.
        yield from _in_block(table[start : start + size])


def _in_block(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yields a block's items. Each key is stored as what it adds to a start of the one before."""
    end = len(block) - 4 * (int.from_bytes(block[-4:], "little") + 1)
    at, key = 0, b""
    while at < end:
        shared, own, size, at = _numbers(block, at, 3)
        key = key[:shared] + block[at : at + own]
        at += own + size
        yield key, block[at - size : at]


def _numbers(data: bytes, at: int, count: int) -> list[int]:
    """Reads `count` varints. It returns them, and then the position that follows."""
    numbers = []
    for _ in range(count):
        end = next(each for each in range(at, at + 10) if data[each] < 0x80) + 1
        numbers.append(sum((byte & 0x7F) << 7 * i for i, byte in enumerate(data[at:end])))
        at = end
    return [*numbers, at]


def _varints(*numbers: int) -> bytes:
    encoded = bytearray()
    for number in numbers:
        while number >= 0x80:
            encoded.append(number & 0x7F | 0x80)
            number >>= 7
        encoded.append(number)
    return bytes(encoded)


def _block(items: Mapping[bytes, bytes]) -> bytes:
    """Encodes items with whole keys, then their offsets, "not compressed" and a checksum."""
    block, offsets = bytearray(), []
    for key, value in items.items():
        offsets.append(len(block))
        block += _varints(0, len(key), len(value)) + key + value
    offsets = offsets or [0]
    block += b"".join(each.to_bytes(4, "little") for each in (*offsets, len(offsets))) + b"\0"
    return bytes(block) + masked(google_crc32c.value(bytes(block))).to_bytes(4, "little")


def _handle(start: int, block: bytes) -> bytes:
    return _varints(start, len(block) - 5)  # The last five bytes are its trailer.


def checksum(file: IO[bytes], start: int, stop: int) -> int:
    """Returns the CRC-32C of some of a file's bytes."""
    file.seek(start)
    crc = 0
    for at in range(start, stop, PIECE_BYTES):
        crc = google_crc32c.extend(crc, file.read(min(PIECE_BYTES, stop - at)))
    return int(crc)


def joined_checksum(pieces: Iterable[tuple[int, int]]) -> int:
    """Returns the CRC-32C of pieces of data end to end, given each one's own and its length."""
    total = 0
    for crc, length in pieces:
        power = 1 << 23  # The polynomial x**8, by which one more byte multiplies what came before.
        while length:
            total = _product(total, power) if length & 1 else total
            power, length = _product(power, power), length >> 1
        total ^= crc
    return total


def _product(first: int, second: int) -> int:
    """Multiplies two polynomials, modulo the checksum's own."""
    product = 0
    for bit in reversed(range(32)):
        product ^= second if first >> bit & 1 else 0
        second = second >> 1 ^ (_POLYNOMIAL if second & 1 else 0)
    return product
