"""Reads a selection a tile at a time.

A tile is a rectangular part of the stored tensor. Tiles follow the file's chunks, so that no chunk
is decoded twice and none is read that is not needed. They are small, so that picking from one and
converting it takes little memory.
"""

import itertools
import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from teletensor._formats.conversions import convert_into
from teletensor._formats.parts import SHORT_RUN_BYTES, Part
from teletensor._formats.selections import Selection
from teletensor._wire import codec
from teletensor._wire.codec import Array
from teletensor._wire.dtypes import DType

TILE_BYTES = 4 << 20
_DIRECT_TILE_BYTES = 16 << 20  # These take no memory, and are cut so that threads can share them.

# Fills an array, which may be strided, with a part of the stored tensor.
Fill = Callable[[Part, Array], None]
Positions = range | Array


class Storage(NamedTuple):
    """How a tensor lies in its file."""

    chunks: tuple[int, ...]  # The shape of the least that is worth reading at once.
    is_direct: bool = False  # Whether a part of any size is read straight into its place.
    scratch: int = 0  # The bytes that decoding a chunk takes.
    edges: Sequence[int] = ()  # If the first axis has uneven chunks, where each ends.
    is_fortran: bool = False

    @classmethod
    def plain(cls, shape: Sequence[int], itemsize: int, *, is_fortran: bool = False) -> "Storage":
        """That of elements that lie in a row, and are not compressed."""
        chunks = _grown([1] * len(shape), shape, SHORT_RUN_BYTES // max(itemsize, 1), is_fortran)
        return cls(chunks, is_direct=True, is_fortran=is_fortran)

    @classmethod
    def single(cls, shape: Sequence[int], *, is_direct: bool, scratch: int = 0) -> "Storage":
        """That of a tensor that can be read only from its start."""
        return cls(tuple(max(size, 1) for size in shape), is_direct, scratch)


def _grown(
    chunks: Sequence[int], sizes: Sequence[int], count: int, is_fortran: bool
) -> tuple[int, ...]:
    """Returns a shape of whole chunks with about `count` elements, which lie close together."""
    grown = list(chunks)
    for axis in range(len(grown))[:: 1 if is_fortran else -1]:
        needed = -(-sizes[axis] // chunks[axis])
        grown[axis] *= max(1, min(needed, count // math.prod(grown)))
    return tuple(grown)


class _Span(NamedTuple):
    """One axis of a tile."""

    bounds: tuple[int, int]  # In the stored tensor.
    pick: slice | Array | None  # What is wanted of that, or None for all.
    place: slice  # In the result.


class TiledRead:
    """The reading of one selection. `shown` names the tensor in errors."""

    def __init__(self, shown: str, selection: Selection, stored: DType, storage: Storage) -> None:
        self._shown, self._stored, self._storage = shown, stored, storage
        self.selection = selection
        self._axes = [range(x, x + 1) if isinstance(x, int) else x for x in selection.axes]
        self._flips = [-1 if isinstance(x, range) and x.step < 0 else 1 for x in self._axes]
        self._axes = [axis[::flip] for axis, flip in zip(self._axes, self._flips, strict=True)]
        self._extents = [int(x[-1] - x[0]) + 1 if len(x) else 0 for x in self._axes]
        is_dense = all(isinstance(x, range) and (x.step == 1 or len(x) < 2) for x in self._axes)
        self._is_direct = storage.is_direct and is_dense and selection.dtype is stored
        count = (_DIRECT_TILE_BYTES if self._is_direct else TILE_BYTES) // stored.itemsize
        self._tile = _grown(storage.chunks, self._extents, count, storage.is_fortran)

    @property
    def scratch(self) -> int:
        """The bytes that reading one tile may take, beside the result."""
        if not self.selection.size:
            return 0
        tile = math.prod(map(min, self._tile, self._extents)) * self._stored.itemsize
        return self._storage.scratch + (0 if self._is_direct else tile)

    def new_result(self) -> Array:
        shape, element = self.selection.shape, self.selection.dtype.dtype
        return np.empty(shape, object) if element.hasobject else codec.aligned_array(shape, element)

    def steps(self, fill: Fill, result: Array) -> Iterator[Callable[[], None]]:
        """Yields a function for each tile, which fills its place in `result`."""
        if not result.size:
            return
        flips: Any = (*(slice(None, None, flip) for flip in self._flips), ...)
        full = result.reshape([len(axis) for axis in self._axes])[flips]
        for tile in itertools.product(*map(self._spans, range(len(self._axes)))):
            yield partial(self._read_tile, fill, tile, full)

    def run(self, fill: Fill) -> Array:
        """Reads every tile in this thread, and returns the result."""
        result = self.new_result()
        for step in self.steps(fill, result):
            step()
        return result

    def _spans(self, axis: int) -> Iterator[_Span]:
        """Cuts an axis where a tile ends, and where a gap passes over a chunk."""
        positions: Any = self._axes[axis]
        chunk, start = self._storage.chunks[axis], 0
        while start < len(positions):
            first = int(positions[start])
            stop = bisect_left(positions, self._tile_end(axis, first), start)
            stop = start + _count_before_gap(positions[start:stop], chunk)
            bounds = first, int(positions[stop - 1]) + 1
            yield _Span(bounds, _relative(positions[start:stop]), slice(start, stop))
            start = stop

    def _tile_end(self, axis: int, position: int) -> int:
        if axis == 0 and (edges := self._storage.edges):
            return edges[bisect_right(edges, position)]
        return position - position % self._storage.chunks[axis] + self._tile[axis]

    def _read_tile(self, fill: Fill, tile: Sequence[_Span], full: Array) -> None:
        key: Any = (*(span.place for span in tile), ...)
        part = [span.bounds for span in tile]
        if self.selection.dtype is self._stored and all(span.pick is None for span in tile):
            fill(part, full[key])
            return
        values = np.empty([stop - start for start, stop in part], self._stored.dtype)
        fill(part, values)
        for axis, span in enumerate(tile):
            if span.pick is not None:
                pick: Any = (*[slice(None)] * axis, span.pick)
                values = values[pick]
        convert_into(self._shown, full[key], values)


def _count_before_gap(positions: Positions, chunk: int) -> int:
    """Counts the positions that come before the first gap that is wider than a chunk."""
    if isinstance(positions, range):
        return 1 if positions.step > chunk else len(positions)
    gaps = np.flatnonzero(np.diff(positions) > chunk)
    return int(gaps[0]) + 1 if gaps.size else len(positions)


def _relative(positions: Positions) -> slice | Array | None:
    """Returns the key that picks these from their own bounds, or None if they are all of that."""
    if len(positions) == 1:
        return None
    if isinstance(positions, range):
        return None if positions.step == 1 else slice(None, None, positions.step)
    relative: Array = positions - positions[0]
    return relative
