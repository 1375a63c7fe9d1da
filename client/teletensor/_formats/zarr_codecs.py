"""Keeps a Zarr store's codecs from running code, and from taking memory that was not charged."""

import asyncio
import io
import lzma
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numcodecs
import numpy as np
import pyarrow as pa
import zarr
from zarr.abc.codec import BytesBytesCodec
from zarr.codecs import BytesCodec, ShardingCodec

from teletensor._formats.arrays import Budget

_COMPRESSORS = ("blosc", "bz2", "gzip", "lz4", "lzma", "zlib", "zstd")
_STATED_SIZE = {"blosc": slice(4, 8), "lz4": slice(0, 4)}  # Where a header has the expanded size.
_LEAST_PIECE_BYTES = 1 << 16
# A store names its own codecs, and `pickle` is one. These only turn bytes into numbers or strings.
_SAFE_CODECS = {
    *("bytes", "endian", "transpose", "sharding_indexed", "vlen-utf8", "vlen-bytes"),
    *_COMPRESSORS,
    *("adler32", "crc32", "crc32c", "fletcher32", "jenkins_lookup3"),
    *("astype", "bitround", "delta", "fixedscaleoffset", "packbits", "quantize", "shuffle"),
}
_CODEC_KEYS = ("codecs", "index_codecs", "compressor", "filters")


def unsafe_codec(array: Any) -> str | None:
    """Returns the name of a codec that an array needs and that is not to be used, if any is."""
    return min(set(_codecs_in(array.metadata.to_dict())) - _SAFE_CODECS, default=None)


def _codecs_in(metadata: Mapping[str, Any]) -> Iterator[str]:
    """Yields the name of each codec in an array's metadata, and of those inside its shards."""
    for key in _CODEC_KEYS:
        given = metadata.get(key) or ()
        for each in [given] if isinstance(given, Mapping) else given:
            settings = each.get("configuration") or {}
            # The library takes a codec of numcodecs from an `id` wherever one is given.
            for name in filter(None, (each.get("name"), each.get("id"), settings.get("id"))):
                yield str(name).removeprefix("numcodecs.")
            yield from _codecs_in(settings) if each.get("name") == "sharding_indexed" else ()


class PlainChunks(NamedTuple):
    """How an array is stored, if each chunk is a file of its elements that may be compressed."""

    element: np.dtype[Any]
    order: Literal["C", "F"]
    compressor: Mapping[str, Any] | None

    @classmethod
    def of(cls, array: Any) -> "PlainChunks | None":
        about, element, order = array.metadata, array.dtype, array.order
        if element.kind not in "biufc" or not array.shape or array.fill_value is None:
            return None
        if about.zarr_format == 2:
            codecs = [x.get_config() for x in (*(about.filters or ()), about.compressor) if x]
        elif isinstance(first := about.codecs[0], BytesCodec):
            codecs, order = list(map(_settings_of, about.codecs[1:])), "C"
            element = element.newbyteorder(_settings_of(first).get("endian", "="))
        else:
            return None
        if len(codecs) > 1 or any(each["id"] not in _COMPRESSORS for each in codecs):
            return None
        return cls(element, order, codecs[0] if codecs else None)


def _settings_of(codec: Any) -> dict[str, Any]:
    """Returns a codec of version 3 as version 2 would describe it."""
    about = codec.to_dict()
    return {**about.get("configuration", {}), "id": about["name"].removeprefix("numcodecs.")}


class Expander:
    """Decompresses an array's chunks, and charges for whatever a chunk has beyond its shape's size.

    That is so of strings, and of a chunk that is not what the metadata says.
    """

    def __init__(self, array: Any, budget: Budget) -> None:
        self._budget, self._is_text = budget, array.dtype.hasobject
        self._expected = math.prod(array.chunks) * array.dtype.itemsize
        self._kept: list[object] = []  # The charges for strings, which stay in the result.

    def charging(self, array: Any) -> Any:
        """Returns the same array, with this in place of its compressors."""
        about = array.metadata
        if about.zarr_format == 2:
            filters = tuple(map(self._in_version_2, about.filters or ())) or None
            about = replace(about, compressor=self._in_version_2(about.compressor), filters=filters)
        else:
            about = replace(about, codecs=tuple(map(self._in_version_3, about.codecs)))
        return zarr.Array(zarr.AsyncArray(about, array.store_path))

    def _in_version_2(self, codec: Any) -> Any:
        is_compressor = codec is not None and codec.codec_id in _COMPRESSORS
        return _Version2Codec(self, codec.get_config()) if is_compressor else codec

    def _in_version_3(self, codec: Any) -> Any:
        if isinstance(codec, ShardingCodec):
            return replace(codec, codecs=tuple(map(self._in_version_3, codec.codecs)))
        settings = _settings_of(codec)
        return _Version3Codec(self, settings) if settings["id"] in _COMPRESSORS else codec

    def expand(self, settings: Mapping[str, Any], data: Any) -> Any:
        """Decompresses a chunk with the compressor that has these settings."""
        charges = self._kept if self._is_text else []
        if place := _STATED_SIZE.get(settings["id"]):
            if (size := int.from_bytes(data[place], "little")) > self._expected:
                charges.append(self._budget.reserve(size))
            return numcodecs.get_codec({"id": settings["id"]}).decode(data)
        pieces: list[Any] = []
        size = self._expected + 1  # The last byte shows whether that is all.
        with _stream(settings, data) as stream:
            while True:
                piece = np.empty(size, np.uint8)
                pieces.append(piece[: stream.readinto(piece)])
                if len(pieces[-1]) < size:
                    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
                self._budget.check()
                size = max(sum(map(len, pieces)) // 2, _LEAST_PIECE_BYTES)
                charges.append(self._budget.reserve(2 * size))  # Joining them is a copy.


def _stream(settings: Mapping[str, Any], data: Any) -> Any:
    """Opens compressed bytes as a file. The zarr library's own codecs expand all or nothing."""
    if settings["id"] == "lzma":
        format, filters = settings.get("format", lzma.FORMAT_XZ), settings.get("filters")
        filters = filters if format == lzma.FORMAT_RAW else None
        return lzma.open(io.BytesIO(data), format=format, filters=filters)
    name = "gzip" if settings["id"] == "zlib" else settings["id"]  # It takes either's header.
    return pa.CompressedInputStream(pa.BufferReader(data), name)


class _Version2Codec(numcodecs.abc.Codec):  # type: ignore[misc]
    codec_id = "teletensor"

    def __init__(self, expander: Expander, settings: Mapping[str, Any]) -> None:
        self._expander, self._settings = expander, settings

    def decode(self, buf: Any, out: None = None) -> Any:
        return self._expander.expand(self._settings, np.frombuffer(buf, np.uint8))

    def encode(self, buf: Any) -> Any:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class _Version3Codec(BytesBytesCodec):
    is_fixed_size = False

    expander: Expander
    settings: Mapping[str, Any]

    async def _decode_single(self, chunk_data: Any, chunk_spec: Any) -> Any:
        data = chunk_data.as_numpy_array()
        expanded = await asyncio.to_thread(self.expander.expand, self.settings, data)
        return chunk_spec.prototype.buffer.from_bytes(expanded)

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: Any) -> int:
        raise NotImplementedError
