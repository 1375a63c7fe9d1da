"""Reads the chunks of an HDF5 dataset that is compressed with deflate, as most are.

The library inflates in one thread, and to any size. Here threads share the work, and a chunk that
has more than its shape needs is refused.

HDF5 is not safe in threads. h5py takes its lock, `phil`, for most calls, but not for two made here.
"""

import math
import zlib
from typing import Any

import h5py
import numpy as np
from h5py._objects import phil

from teletensor._formats.parts import Part, chunk_pieces
from teletensor._wire.codec import Array

_DEFLATE, _SHUFFLE = h5py.h5z.FILTER_DEFLATE, h5py.h5z.FILTER_SHUFFLE


def has_plain_elements(dataset: Any) -> bool:
    """Whether each of a dataset's elements is stored as the very bytes that NumPy has for it."""
    if dataset.dtype.hasobject:
        return False
    with phil:
        return bool(dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype, logical=True))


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
        if filters not in ([_DEFLATE], [_SHUFFLE, _DEFLATE]) or not has_plain_elements(dataset):
            return None
        if not dataset.id.get_storage_size():  # h5py would make up a size for a chunk of it.
            return None
        return cls(dataset, _SHUFFLE in filters)

    def fill(self, part: Part, out: Array) -> None:
        """Fills `out` with a part of the dataset."""
        for corner, in_chunk, in_part, in_whole in chunk_pieces(part, self._shape):
            chunk = self._inflate(corner)
            out[in_part] = self._dataset[in_whole] if chunk is None else chunk[in_chunk]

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
