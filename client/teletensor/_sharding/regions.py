"""Regions: the rectangular parts of an array, as a start and a stop for each dimension."""

import itertools
from collections.abc import Sequence
from typing import Any, cast

from teletensor._wire.codec import Array

Range = tuple[int, int]
Region = tuple[Range, ...]
Bounds = tuple[int, ...]  # Where each block of a dimension starts, and then where the last ends.


def even_bounds(size: int, ways: int) -> Bounds:
    """Cuts `size` as `numpy.array_split` does: the first blocks take what is left over."""
    least, left_over = divmod(size, ways)
    return tuple(index * least + min(index, left_over) for index in range(ways + 1))


def bounds_of(sizes: Sequence[int]) -> Bounds:
    """Returns the bounds of blocks that have these sizes."""
    return tuple(itertools.accumulate(sizes, initial=0))


def whole(shape: Sequence[int]) -> Region:
    """Returns the region that is all of an array."""
    return tuple((0, size) for size in shape)


def shape_of(region: Region) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in region)


def is_empty(region: Region) -> bool:
    return any(stop <= start for start, stop in region)


def overlap(first: Region, second: Region) -> Region | None:
    """Returns what two regions share, or None if that is no element."""
    shared = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(first, second, strict=True))
    return None if is_empty(shared) else shared


def slices(region: Region, within: Region | None = None) -> tuple[slice, ...]:
    """Returns the key that takes `region` from the whole array, or from its part `within`."""
    origin = [0] * len(region) if within is None else [start for start, _ in within]
    return tuple(slice(a - at, b - at) for (a, b), at in zip(region, origin, strict=True))


def view_of(array: Array, region: Region) -> Array:
    """Returns a region of an array, as an array even if it has no dimensions."""
    key: Any = (*slices(region), ...)
    return cast(Array, array[key])


def replaced(items: Sequence[Any], index: int, item: Any) -> tuple[Any, ...]:
    """Returns `items` with another at `index`. It serves shapes, regions and specs alike."""
    return (*items[:index], item, *items[index + 1 :])
