"""Cuts large arrays into blocks that fit a core's cache, and shares the blocks among the cores.

The cuts follow from the shape and the number of threads alone, so that a sum is always added up in
the same order.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from teletensor_server.engine.host.kernel import Array, Shape

BLOCK_ELEMENTS = 1 << 17
# Up to here an op runs on its whole arrays, as planning a chain would cost more than it saves.
WHOLE_ELEMENTS = 1 << 18
_PARTS_PER_THREAD = 4  # So that a core that is slowed by another program holds up little.
_MAX_PARTS = 64
_WORTH_A_THREAD = 1 << 20  # Elements, times the steps that each takes.


def prepare_thread() -> None:
    """Sets NumPy up in a thread that is to run host kernels."""
    np.seterr(all="ignore")
    # NumPy copies strided rows that are shorter than this, which pays only for very short ones.
    np.setbufsize(1024)


class Block(NamedTuple):
    """Where one block lies in an array, and its shape."""

    cuts: tuple[slice, ...]  # For the leading axes. The rest are whole.
    shape: Shape


def cut_axis(shape: Shape) -> int:
    """Returns the last axis that blocks divide. They take one position of each axis before it."""
    axis, inner = len(shape) - 1, 1
    while axis > 0 and inner * shape[axis] <= BLOCK_ELEMENTS:
        axis, inner = axis - 1, inner * shape[axis]
    return axis


@lru_cache(maxsize=32)
def _parts(shape: Shape, most: int) -> Sequence[Sequence[Block]]:
    """Cuts `shape` into blocks, and groups those into at most `most` runs of neighbours."""
    axis = cut_axis(shape)
    length, rest = shape[axis], shape[axis + 1 :]
    pieces = -(-length // (BLOCK_ELEMENTS // math.prod(rest)))
    step = -(-length // pieces)
    if pieces > 1 and 4 < step < 64:
        step -= step % 4  # BLAS takes four rows at a time.
    cuts = [
        (slice(start, start + step), (*[1] * axis, min(step, length - start), *rest))
        for start in range(0, length, step)
    ]
    leading = itertools.product(*([slice(n, n + 1) for n in range(size)] for size in shape[:axis]))
    blocks = [Block((*outer, cut), cut_shape) for outer in leading for cut, cut_shape in cuts]
    count = min(len(blocks), most)
    return [blocks[n * len(blocks) // count : (n + 1) * len(blocks) // count] for n in range(count)]


class Cores:
    """The threads that all contexts' host kernels share. The caller's own is one of `count`."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._pool = ThreadPoolExecutor(max(count - 1, 1), "blocks", initializer=prepare_thread)

    def parts(self, shape: Shape) -> Sequence[Sequence[Block]]:
        """Returns the blocks of a shape that is not empty, in runs that a thread takes whole."""
        return _parts(shape, min(self._count * _PARTS_PER_THREAD, _MAX_PARTS))

    def share(self, work: Callable[[int], None], count: int, cost: int) -> None:
        """Calls `work` with each number below `count`, on as many threads as `cost` is worth.

        `cost` is about the elements times the steps that each takes. It never waits for a busy
        pool.
        """
        numbers = iter(range(count))

        def take_turns() -> None:
            for number in numbers:
                work(number)

        wanted = min(self._count - 1, count - 1, cost // _WORTH_A_THREAD)
        helpers = [self._pool.submit(take_turns) for _ in range(wanted)]
        try:
            take_turns()
        finally:
            problems = [each.exception() for each in helpers if not each.cancel()]
        for problem in filter(None, problems):
            raise problem

    def store(self, array: Array, key: Any, value: Array, *, is_basic: bool) -> None:
        """Does `array[key] = value`, on all cores if it pays. A failure changes nothing."""
        if is_basic and array.size >= _WORTH_A_THREAD and array[key].size >= _WORTH_A_THREAD:
            self.copy(array[key], value)
        else:
            array[key] = value

    def copy(self, target: Array, source: Array) -> None:
        """Does `target[...] = source`, on all cores if it pays."""
        if target.size < _WORTH_A_THREAD or np.may_share_memory(target, source):
            target[...] = source
            return
        source, parts = np.broadcast_to(source, target.shape), self.parts(target.shape)

        def copy_part(number: int) -> None:
            for index, _ in parts[number]:
                target[index] = source[index]

        self.share(copy_part, len(parts), target.size)
