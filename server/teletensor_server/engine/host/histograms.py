"""Counts elements in bins of equal width, on all cores, with the same bins as NumPy gives them."""

import numpy as np

from teletensor_server.engine.host.blocks import Cores
from teletensor_server.engine.host.kernel import Array

_BLOCK = 1 << 15  # So many elements and their temporaries stay in a core's cache.
_MAX_PARTS = 8  # Each has totals of its own.


def histogram(cores: Cores, array: Array, edges: Array, weights: Array = None) -> Array:
    """Returns the total of each bin: an int64 count, or a sum in the dtype of `weights`.

    `edges` are evenly spaced floats, and the elements are cast to their dtype. A bin includes its
    left edge, and the last includes both.
    """
    if edges.ndim != 1 or len(edges) < 2 or not (edges[:-1] < edges[1:]).all():
        raise ValueError("histogram: the edges must be a rising vector of two or more")
    if weights is not None and weights.shape != array.shape:
        raise ValueError(f"histogram: weights of shape {weights.shape} do not fit {array.shape}")
    flat, terms = array.reshape(-1), None if weights is None else weights.reshape(-1)
    dtype = np.int64 if terms is None or terms.dtype.kind in "biu" else np.result_type(terms, "f8")
    bins, starts = _Bins(edges), range(0, len(flat), _BLOCK)
    parts = max(min(len(flat) // (16 * max(_BLOCK, len(edges))), _MAX_PARTS), 1)
    totals = np.zeros((parts, len(edges) - 1), dtype)

    def count_part(part: int) -> None:
        for start in starts[part::parts]:
            piece = slice(start, start + _BLOCK)
            values = flat[piece].astype(edges.dtype, copy=False).astype(np.float64, copy=False)
            added = None if terms is None else terms[piece].astype(dtype, copy=False)
            if not (values.min() >= bins.first and values.max() <= bins.last):
                inside = np.flatnonzero((values >= bins.first) & (values <= bins.last))
                values, added = values[inside], None if added is None else added[inside]
            np.add.at(totals[part], bins.of(values), 1 if added is None else added)

    cores.share(count_part, parts, 8 * len(flat))
    total = totals.sum(0) if parts > 1 else totals[0]
    return total if terms is None else total.astype(terms.dtype, copy=False)


def scratch_size(array: Array, edges: Array, weights: Array = None) -> int:
    """Returns about how many bytes the totals and the copies of the edges take."""
    return int(4 * 8 * edges.size)


class _Bins:
    """Finds values' bins by arithmetic, and compares with the edges only where that is in doubt."""

    def __init__(self, edges: Array) -> None:
        self._edges, self._count = edges.astype(np.float64), len(edges) - 1
        self.first, self.last = self._edges[0], self._edges[-1]
        # Scaling keeps the order of values, so only one that lands as near to a whole number as an
        # edge does can be in another bin than it seems to be.
        self._doubt = abs(self._scaled(self._edges) - np.arange(len(edges))).max()

    def _scaled(self, values: Array) -> Array:
        scaled = values - self.first
        scaled /= self.last - self.first
        scaled *= self._count
        return scaled

    def of(self, values: Array) -> Array:
        """Returns the bin of each value. All must be in range."""
        scaled = self._scaled(values)
        bins: Array = scaled.astype(np.intp)
        scaled -= np.rint(scaled)
        near = np.flatnonzero(~(np.abs(scaled, out=scaled) > self._doubt))  # An overflow gives NaN.
        if len(near):  # The edges have the last word.
            guess, given = bins[near], values[near]
            guess -= given < self._edges.take(guess, mode="clip")
            guess += given >= self._edges[1:].take(guess, mode="clip")
            bins[near] = np.minimum(guess, self._count - 1)
        return bins
