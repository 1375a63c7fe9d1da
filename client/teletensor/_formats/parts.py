"""Reads and writes one rectangular part of a row-major array that lies in a file."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

import numpy as np

from teletensor._formats.locations import PIECE_BYTES
from teletensor._wire import codec
from teletensor._wire.codec import Array
from teletensor._wire.dtypes import DType
from teletensor._wire.errors import InvalidArgumentError

Part = Sequence[Sequence[int]]  # A start and a stop for each dimension.

SHORT_RUN_BYTES = 32 << 10  # Below this, reading the gaps too is quicker than seeking over them.


def part_shape(shape: Sequence[int], part: Part) -> tuple[int, ...]:
    """Returns the shape of a part, and checks that it lies inside `shape`."""
    if len(part) != len(shape) or not all(
        0 <= start <= stop <= size for (start, stop), size in zip(part, shape, strict=True)
    ):
        raise InvalidArgumentError(f"a tensor of shape {tuple(shape)} has no part {part}")
    return tuple(stop - start for start, stop in part)


def key_of(part: Part) -> Any:
    """Returns the key that indexes a part, and gives an array even if it has no dimensions."""
    return (*(slice(*each) for each in part), ...)


def chunk_pieces(part: Part, chunk: Sequence[int]) -> Iterator[tuple[Any, ...]]:
    """Cuts a part at the edges of a grid of chunks, which has at least one dimension.

    Each piece is its chunk's corner, and its key in the chunk, in the part and in the whole array.
    """
    axes = []
    for (start, stop), size in zip(part, chunk, strict=True):
        pieces = []
        for corner in range(start - start % size, stop, size):
            first, end = max(start, corner), min(stop, corner + size)
            pieces.append((corner, *(slice(first - x, end - x) for x in (corner, start, 0))))
        axes.append(pieces)
    return (tuple(zip(*each, strict=True)) for each in itertools.product(*axes))


def _run_dim(shape: Sequence[int], part: Part) -> int:
    """Returns the last dimension that is cut. From there on, a part's elements are consecutive."""
    cut = [dim for dim, (start, stop) in enumerate(part) if stop - start < shape[dim]]
    return cut[-1] if cut else 0


def _position(shape: Sequence[int], index: Sequence[int]) -> int:
    """Returns the number of the first element whose index starts with `index`."""
    return sum(each * math.prod(shape[dim + 1 :]) for dim, each in enumerate(index))


def _runs(shape: Sequence[int], part: Part) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Yields where each run of consecutive elements starts, and its index in the part."""
    dim = _run_dim(shape, part)
    first = _position(shape, [start for start, _ in part])
    strides = [math.prod(shape[each + 1 :]) for each in range(dim)]
    for index in itertools.product(*(range(stop - start) for start, stop in part[:dim])):
        yield first + sum(map(int.__mul__, index, strides)), index


def read_part(
    read: Callable[[int, Array], None], shape: Sequence[int], part: Part, out: Array
) -> None:
    """Fills `out`, which may be strided, with a part. It holds little more than that at a time.

    `read` fills a contiguous array from the element with a given number on.
    """
    if not out.size:
        return
    dim = _run_dim(shape, part)
    run_bytes = math.prod(out.shape[dim:]) * out.itemsize
    run_and_gap_bytes = math.prod(shape[dim:]) * out.itemsize
    if out.flags.c_contiguous and (run_and_gap_bytes >= SHORT_RUN_BYTES or run_bytes == out.nbytes):
        for position, index in _runs(shape, part):
            read(position, out[(*index, ...)])  # type: ignore[arg-type]
        return
    dim = next(dim for dim, size in enumerate(out.shape) if size > 1)
    around = (*out.shape[: dim + 1], *shape[dim + 1 :])
    if math.prod(around) * out.itemsize <= PIECE_BYTES:
        rows = np.empty(around, out.dtype)
        read(_position(shape, [start for start, _ in part[: dim + 1]]), rows)
        out[...] = rows[(*[slice(None)] * (dim + 1), *(slice(*each) for each in part[dim + 1 :]))]
        return
    (start, stop), middle = part[dim], out.shape[dim] // 2
    halves = (start, start + middle), (start + middle, stop)
    for half, piece in zip(halves, np.split(out, [middle], dim), strict=True):
        read_part(read, shape, [*part[:dim], half, *part[dim + 1 :]], piece)


def write_part(
    file: IO[bytes], start: int, shape: Sequence[int], part: Part, array: Array, dtype: DType
) -> None:
    """Writes `array` as a part of the array at `start`. It touches no other byte of the file."""
    if array.size:
        for position, index in _runs(shape, part):
            file.seek(start + position * dtype.itemsize)
            file.writelines(codec.encode_pieces(array[(*index, ...)], dtype))  # type: ignore[arg-type]
