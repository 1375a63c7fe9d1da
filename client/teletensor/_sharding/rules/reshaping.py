"""Transposes and reshapes. They move data only if a block's elements would not stay together."""

import math
from collections.abc import Iterator, Sequence
from typing import cast

from teletensor._array.rearranging import resolved_shape
from teletensor._array.rules.shapes import read_axes, read_axis
from teletensor._array.rules.sizes import reshaped
from teletensor._core.tensor import Tensor
from teletensor._sharding.calls import Call, rule
from teletensor._sharding.fallback import once
from teletensor._sharding.labels import by_labels
from teletensor._sharding.parts import built, parts_of, tiling_of
from teletensor._sharding.regions import even_bounds, shape_of
from teletensor._sharding.resharding import retiled, with_axes_placed
from teletensor._sharding.tilings import Tiling


@rule("Transpose ConjugateTranspose", static=(1,))
def _transpose(call: Call) -> list[Tensor]:
    x = call.inputs[0]
    order = read_axes(call.op, call.ints(1), x.ndim)
    if len(order) != x.ndim:
        return once(call)
    return by_labels(call, [range(x.ndim)], (order, [x.shape[dim] for dim in order]))


@rule("ExpandDims", static=(1,))
def _expand_dims(call: Call) -> list[Tensor]:
    x = call.inputs[0]
    at, term = read_axis(call.op, call.ints(1)[0], x.ndim + 1), list(range(x.ndim))
    shape = (*x.shape[:at], 1, *x.shape[at:])
    return by_labels(call, [term], ([*term[:at], None, *term[at:]], shape))


@rule("Squeeze")
def _squeeze(call: Call) -> Tensor:
    (x,), given = call.inputs, call.attr("squeeze_dims")
    ones = [dim for dim, size in enumerate(x.shape) if size == 1]
    dims = read_axes(call.op, given, x.ndim) if given else ones
    shape = tuple(size for dim, size in enumerate(x.shape) if dim not in dims)
    return _with_shape(x, cast(tuple[int, ...], resolved_shape(x.shape, shape)))


@rule("Reshape", static=(1,))
def _reshape(call: Call) -> Tensor | list[Tensor]:
    x = call.inputs[0]
    if tiling_of(x) is None:
        return once(call)
    return _with_shape(x, cast(tuple[int, ...], resolved_shape(x.shape, tuple(call.ints(1)))))


def _with_shape(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Reshapes a tensor that is split.

    The dimensions fall into groups that have as many elements before as after. A group's blocks are
    consecutive in both shapes only if just its first dimension is split, so the axes go there.
    """
    tiling = cast(Tiling, tiling_of(x))
    grid = tiling._grid
    if not x.size:
        return built(grid._even(shape), x.dtype, lambda *_: x)
    ones = [dim for dim, size in enumerate(x.shape) if size == 1]
    freed = sum((tiling.spec[dim] for dim in ones), ())
    for dim in ones:
        tiling = tiling.with_dim(dim, ())
    tiling = with_axes_placed(tiling, freed, x.dtype, ones)

    groups = list(_groups(x.shape, shape))
    for old, _ in groups:
        if axes := sum((tiling.spec[dim] for dim in old[1:]), ()):
            for dim in old[1:]:
                tiling = tiling.with_dim(dim, ())
            tiling = tiling.with_dim(old[0], (*tiling.spec[old[0]], *axes))
    x = retiled(x, tiling)

    spec = [tiling.spec[old[0]] for old, _ in groups]
    flat = [_scaled(tiling.bounds[old[0]], x.shape, old) for old, _ in groups]
    result, wanted = grid._even(shape), []
    for (_, new), axes, bounds in zip(groups, spec, flat, strict=True):
        row = math.prod(shape[dim] for dim in new[1:])
        if any(bound % row for bound in bounds):  # A row straddles two devices.
            own = even_bounds(shape[new[0]], grid._ways(axes))
        else:
            own = tuple(bound // row for bound in bounds)
        result = result.with_dim(new[0], axes, own)
        wanted.append(_scaled(own, shape, new))
    if wanted != flat:
        x = retiled(_locally(x, grid._tiling(spec, flat)), grid._tiling(spec, wanted))
    return _locally(x, result)


def _scaled(bounds: Sequence[int], shape: Sequence[int], group: list[int]) -> tuple[int, ...]:
    """Turns the bounds of a group's first dimension into counts of the group's elements."""
    row = math.prod(shape[dim] for dim in group[1:])
    return tuple(bound * row for bound in bounds)


def _locally(x: Tensor, tiling: Tiling) -> Tensor:
    """Has each device reshape its own block."""
    parts = parts_of(x)
    return built(tiling, x.dtype, lambda rank, region: reshaped(parts[rank], shape_of(region)))


def _groups(old: Sequence[int], new: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
    """Yields the shortest runs of dimensions that have equal sizes. It leaves out those of 1."""
    ours, theirs = ([dim for dim, size in enumerate(each) if size > 1] for each in (old, new))
    while ours:
        first, second = [ours.pop(0)], [theirs.pop(0)]
        while difference := math.prod(old[d] for d in first) - math.prod(new[d] for d in second):
            if difference < 0:
                first.append(ours.pop(0))
            else:
                second.append(theirs.pop(0))
        yield first, second
