"""Sums, means, extremes and truths along axes, of a whole array or block by block.

NumPy adds neighbours in memory as a tree, but rows one after another, so the error of a column's
sum grows with its length. Here rows are added as a tree too, and so are the sums of blocks.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from teletensor_server.engine.host.blocks import Block, cut_axis
from teletensor_server.engine.host.kernel import Array, Shape, decline_unless

_DOUBLE = {np.dtype("f4"): np.dtype("f8"), np.dtype("c8"): np.dtype("c16")}
_FOLD = 16  # Rows that are added one after another.
_FEW_TERMS = 64


@lru_cache(maxsize=1024)
def _read_axes(given: tuple[int, ...], rank: int) -> Shape:
    decline_unless(given and all(-rank <= axis < rank for axis in given))
    axes = tuple(sorted({axis % rank for axis in given}))
    decline_unless(len(axes) == len(given))
    return axes


def read_axes(given: Array, rank: int) -> Shape:
    """Returns the axes to reduce, sorted and from 0. It declines none, a bad one or a repeat."""
    decline_unless(given.ndim < 2)
    return _read_axes(tuple(given.tolist()) if given.ndim else (int(given),), rank)


def spans_blocks(shape: Shape, axes: Shape) -> bool:
    """Returns whether an element of the result has terms in more than one block."""
    return axes[0] <= cut_axis(shape)


def is_worth_blocks(shape: Shape, axes: Shape) -> bool:
    """Returns whether to reduce block by block.

    With a few terms from different blocks, partial results would be as large as the input.
    """
    return not spans_blocks(shape, axes) or math.prod(shape[axis] for axis in axes) > _FEW_TERMS


class Reducer:
    """One reduction, such as `np.add` for a sum. Calling it reduces a whole array at once."""

    def __init__(self, ufunc: np.ufunc, dtype: np.dtype[Any], *, mean: bool, keep: bool) -> None:
        self.ufunc, self.dtype, self._mean, self._keep = ufunc, dtype, mean, keep
        self._rounds = ufunc is np.add and dtype.kind in "fc"
        self._wide = _DOUBLE.get(dtype, dtype) if self._rounds else dtype

    def __call__(self, array: Array, given: Array) -> Array:
        decline_unless(array.size)
        axes = read_axes(given, array.ndim)
        # NumPy adds each row as a tree by itself, and a few terms need none.
        is_one_row = axes[0] == array.ndim - len(axes) and array.flags.c_contiguous
        is_short = len(axes) == 1 and array.shape[axes[0]] <= _FEW_TERMS
        if is_one_row or is_short or not self._rounds:
            total = self.ufunc.reduce(array, axes, self.dtype, keepdims=self._keep)
            return total / (array.size // total.size) if self._mean else total
        return self.finish(self.partial(array, axes), array.shape, axes)

    def partial(self, array: Array, axes: Shape) -> Array:
        """Reduces an array or a block, keeping the axes, and maybe in higher precision."""
        if not self._rounds or math.prod([array.shape[axis] for axis in axes]) <= _FOLD:
            return self.ufunc.reduce(array, axes, self.dtype, keepdims=True)
        kept = [1 if axis in axes else length for axis, length in enumerate(array.shape)]
        array, dims, left = np.ascontiguousarray(array), list(array.shape), list(axes)
        inner = len(dims)
        while left and (left[-1] == inner - 1 or dims[inner - 1] == 1):
            inner -= 1
            if left[-1] == inner:
                left.pop()
        if math.prod(dims[inner:]) > 1:
            array = np.add.reduce(array.reshape(-1, math.prod(dims[inner:])), 1)
        del dims[inner:]
        for axis in reversed(left):
            array = self._sum_of_rows(array.reshape(math.prod(dims[:axis]), dims[axis], -1))
            del dims[axis]
        return array.reshape(kept)

    def _sum_of_rows(self, array: Array) -> Array:
        """Sums along the middle one of three axes, as a tree."""
        before, length, after = array.shape
        while length > _FOLD:
            whole = length - length % _FOLD
            folded = np.add.reduce(array[:, :whole].reshape(before, _FOLD, -1), 1)
            folded = folded.reshape(before, -1, after).astype(self._wide, copy=False)
            if whole < length:
                folded[:, 0] += np.add.reduce(array[:, whole:], 1)
            array, length = folded, whole // _FOLD
        return np.add.reduce(array, 1)

    def widened(self, partial: Array) -> Array:
        """Converts a partial result to the precision in which such results are joined."""
        return partial.astype(self._wide, copy=False)

    def scaled(self, total: Array, terms: int) -> Array:
        """Divides a total by its number of terms, if this is a mean."""
        return self.widened(total) / terms if self._mean else total

    def result_shape(self, shape: Shape, axes: Shape) -> Shape:
        if self._keep:
            return tuple([1 if axis in axes else n for axis, n in enumerate(shape)])
        return tuple([n for axis, n in enumerate(shape) if axis not in axes])

    def finish(self, total: Array, shape: Shape, axes: Shape) -> Array:
        """Turns the total of an array of `shape` into the result, in its own dtype and shape."""
        total = self.scaled(total, math.prod(shape) // total.size)
        return total.astype(self.dtype, copy=False).reshape(self.result_shape(shape, axes))


class _Partial(NamedTuple):
    """The result of reducing so many blocks."""

    blocks: int
    value: Array


class Tally:
    """Gathers a reduction from its input's blocks. `out` has a 1 for each reduced axis."""

    def __init__(self, reducer: Reducer, shape: Shape, axes: Shape, out: Array, parts: int) -> None:
        self._reducer, self._axes, self._out = reducer, axes, out
        self._terms = math.prod(shape[axis] for axis in axes)
        self._spans_blocks = spans_blocks(shape, axes)
        # For each part and each region of `out`, the partial results that are not yet joined.
        self._stacks: list[dict[Any, list[_Partial]]] = [{} for _ in range(parts)]

    def add(self, part: int, block: Block, values: Array, weights: Array = None) -> None:
        """Adds one block. With `weights`, a vector broadcast to the block, it adds a product."""
        reducer, axes = self._reducer, self._axes
        if weights is None:
            partial = reducer.partial(values, axes)
        elif axes[0]:  # Unlike `dot`, `matmul` holds the GIL for a product with a small result.
            partial = np.dot(values, weights[0])[:, None]
        else:
            partial = np.dot(weights[:, 0], values)[None]
        if not self._spans_blocks:
            self._out[block.cuts] = reducer.scaled(partial, self._terms)
            return
        cuts = enumerate(block.cuts)
        region = tuple([(0, 1) if axis in axes else (cut.start, cut.stop) for axis, cut in cuts])
        self._push(self._stacks[part].setdefault(region, []), reducer.widened(partial))

    def _push(self, stack: list[_Partial], partial: Array) -> None:
        """Joins results of equal numbers of blocks, as a binary counter carries."""
        count = 1
        while stack and stack[-1].blocks == count:
            partial = self._reducer.ufunc(stack.pop().value, partial)
            count *= 2
        stack.append(_Partial(count, partial))

    def _total(self, stack: Sequence[_Partial]) -> Array:
        total = stack[-1].value
        for _, partial in reversed(stack[:-1]):
            total = self._reducer.ufunc(partial, total)
        return total

    def finish(self) -> None:
        """Joins the parts' results in a fixed order, and writes them to `out`."""
        joined: dict[Any, list[_Partial]] = {}
        while self._stacks:
            for region, stack in self._stacks.pop().items():
                self._push(joined.setdefault(region, []), self._total(stack))
        for region, stack in joined.items():
            index = tuple(slice(*bounds) for bounds in region)
            self._out[index] = self._reducer.scaled(self._total(stack), self._terms)
