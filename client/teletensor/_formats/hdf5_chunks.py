"""Reads the chunks of an HDF5 dataset that is compressed with deflate, as most are.

The library inflates in one thread, and to any size. Here threads share the work, and a chunk that
has more than its shape needs is refused.

HDF5 is not safe in threads. h5py takes its lock, `phil`, for most calls, but not for two made here.
"""

import itertools
import math
import zlib
from typing import Any

import h5py
import numpy as np
from h5py._objects import phil

from teletensor._formats.parts import Part
from teletensor._wire.codec import Array

_DEFLATE, _SHUFFLE = h5py.h5z.FILTER_DEFLATE, h5py.h5z.FILTER_SHUFFLE


class DeflatedChunks:
    """The chunks of one open dataset."""

    def __init__(self, dataset: Any, is_shuffled: bool) -> None:
        self._dataset, self._is_shuffled = dataset, is_shuffled
        self._shape, self._element = dataset.chunks, dataset.dtype
        self._size = math.prod(self._shape) * self._element.itemsize

    @classmethod
    def of(cls, dataset: Any) -> "DeflatedChunks | None":
        """Returns them, unless there are other filters or the elements are not as NumPy's are."""
        settings = dataset.id.get_create_plist()
        filters = [settings.get_filter(number)[0] for number in range(settings.get_nfilters())]
        if filters not in ([_DEFLATE], [_SHUFFLE, _DEFLATE]) or dataset.dtype.hasobject:
            return None
        with phil:
            is_plain = dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype, logical=True)
        return cls(dataset, _SHUFFLE in filters) if is_plain else None

    def fill(self, part: Part, out: Array) -> None:
        """Fills `out` with a part of the dataset."""
        axes = [_pieces(x[0], x[1], size) for x, size in zip(part, self._shape, strict=True)]
        for pieces in itertools.product(*axes):
            corner, in_chunk, in_out, in_dataset = zip(*pieces, strict=True)
            chunk = self._inflate(corner)
            out[in_out] = self._dataset[in_dataset] if chunk is None else chunk[in_chunk]

    def _inflate(self, corner: tuple[int, ...]) -> Array | None:
        """Returns a chunk, or None if it was never written, or may have been stored as it is."""
        try:
            with phil:
                skipped_filters, packed = self._dataset.id.read_direct_chunk(corner)
        except (RuntimeError, OSError):
            return None
        if skipped_filters or len(packed) == self._size:
            return None
        inflater = zlib.decompressobj()
        data = np.frombuffer(inflater.decompress(packed, self._size + 1), np.uint8)
        if len(data) != self._size or not inflater.eof:
            raise ValueError(f"the chunk at {corner} does not have the size of its shape")
        if self._is_shuffled:
            data = np.stack(list(data.reshape(self._element.itemsize, -1)), axis=1)
        chunk: Array = data.view(self._element).reshape(self._shape)
        return chunk


def _pieces(start: int, stop: int, size: int) -> list[tuple[int, slice, slice, slice]]:
    """Cuts an axis at its chunks' edges.

    Each piece has its chunk's start, and its place in the chunk, the part and the dataset.
    """
    pieces = []
    for corner in range(start - start % size, stop, size):
        first, end = max(start, corner), min(stop, corner + size)
        in_chunk, in_part = slice(first - corner, end - corner), slice(first - start, end - start)
        pieces.append((corner, in_chunk, in_part, slice(first, end)))
    return pieces
