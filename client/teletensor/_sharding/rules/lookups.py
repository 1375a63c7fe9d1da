"""Lookups by index. The indices go to the blocks, and only the rows that they name come back."""

import math
from collections.abc import Sequence
from typing import Any, cast as typed

from teletensor._array.rules.broadcasting import select
from teletensor._array.rules.ops import axis_operand, cast, constant, ints, op, require
from teletensor._array.rules.shapes import read_axis
from teletensor._array.rules.sizes import expanded, flattened, iota, reshaped, with_axis
from teletensor._array.slicing import gathered
from teletensor._core.scope import DeviceScope
from teletensor._core.tensor import Tensor
from teletensor._sharding import tilings
from teletensor._sharding.calls import Call, rule
from teletensor._sharding.combining import combined
from teletensor._sharding.fallback import once
from teletensor._sharding.labels import all_but, by_labels
from teletensor._sharding.parts import built, parts_of, spec_of, tiling_of
from teletensor._sharding.regions import Region, even_bounds, shape_of
from teletensor._sharding.resharding import Blocks, brought, concatenated, retiled
from teletensor._sharding.rules.contractions import contract
from teletensor._sharding.rules.reductions import reduced
from teletensor._sharding.tilings import Grid, Tiling
from teletensor._wire import dtypes
from teletensor._wire.errors import InvalidIndexError

# Adding this changes no bit of a value, as adding 0 would of -0.0.
_NEUTRAL = {"float": -0.0, "complex": complex(-0.0, -0.0), "string": b"", "bool": False}


def as_table(grid: Grid, indices: Tensor, depth: int) -> Tensor:
    """Returns `indices` as an int64 matrix on the mesh, with a row for each position."""
    shape = (indices.size // depth, depth)
    if tiling_of(indices) is None:
        indices = retiled(indices, grid._tiling_for(indices.shape, indices.dtype))
    table = cast(reshaped(indices, shape), dtypes.int64)
    tiling = typed(Tiling, tiling_of(table))
    return retiled(table, tiling.with_dim(1, ())) if tiling.spec[1] else table


def checked(table: Tensor, sizes: Sequence[int], *, allow_negative: bool = False) -> Tensor:
    """Returns `table`, or an error in its place if a position lies outside `sizes`."""
    is_inside = table < ints(sizes)
    if not allow_negative:
        is_inside = is_inside & (table >= 0)
    where = f"an axis of size {sizes[0]}" if len(sizes) == 1 else f"axes of sizes {tuple(sizes)}"
    message = f"an index is out of range for {where}"
    return require(table, reduced("All", is_inside, [0, 1], keep=False), message, InvalidIndexError)


def in_block(table: Tensor, region: Region) -> tuple[Tensor, Tensor]:
    """Returns which rows of `table` lie in `region`, and all the rows as that block counts them."""
    own = table - ints([start for start, _ in region])
    return reduced("All", (own >= 0) & (own < ints(shape_of(region))), [1], keep=False), own


def true_rows(mask: Tensor) -> Tensor:
    """Returns the indices of a vector's true elements."""
    return flattened(op("Where", mask, shape=(None, 1)))


def _take(part: Tensor, dim: int, table: Tensor) -> Tensor:
    """Looks up a table's rows in one block, along `dim` and the dimensions that follow it."""
    rows, depth = typed(Any, table._handle.shape)
    if depth == 1:
        return gathered(part, flattened(table), dim)
    return op("GatherNd", part, table, shape=(rows, *part.shape[depth:]))


def _look_up(call: Call, x: Tensor, dim: int, table: Tensor) -> Tensor:
    """Returns the elements of `x` at a table's positions, with one dimension for its rows."""
    grid, tiling, (rows, depth) = call.grid, typed(Tiling, tiling_of(x)), table.shape
    indexed = slice(dim, dim + depth)
    owners = sum(tiling.spec[indexed], ())
    table = checked(table, x.shape[indexed])
    given = typed(Tiling, tiling_of(table))
    axes = tuple(axis for axis in given.spec[0] if axis in owners or axis not in tiling.axes)
    size = rows * math.prod(x.shape[:dim] + x.shape[dim + depth :]) * x.dtype.itemsize
    is_small = size <= tilings.SMALL_BYTES and set(axes).isdisjoint(owners)
    if not is_small:
        axes += tuple(axis for axis in owners if axis not in axes)
    bounds = given.bounds[0] if axes == given.spec[0] else even_bounds(rows, grid._ways(axes))
    result = grid._tiling(
        [*tiling.spec[:dim], axes, *tiling.spec[dim + depth :]],
        [*tiling.bounds[:dim], bounds, *tiling.bounds[dim + depth :]],
    )
    parts, tables = parts_of(x), Blocks.of(grid, table)

    def ask(source: int, wanted: Region) -> tuple[Tensor, Tensor]:
        own = tables.on(source, (wanted[dim], (0, depth)))
        return in_block(own, tiling.regions[source][indexed])

    def partial(rank: int, region: Region) -> Tensor:
        """Has the rows that this device holds, and for the others what adds nothing."""
        neutral = constant(_NEUTRAL.get(x.dtype._kind, 0), x.dtype)
        if not parts[rank].size:
            return expanded(neutral, shape_of(region))
        is_here, own = ask(rank, region)
        found = _take(parts[rank], dim, select(with_axis(is_here, 1), own, 0))
        dims = [math.prod(found.shape[:dim]), len(is_here), math.prod(found.shape[dim + 1 :])]
        return reshaped(select(with_axis(is_here, 1), reshaped(found, dims), neutral), found.shape)

    def block(rank: int, region: Region) -> Tensor:
        """Has each owner send the rows that it holds, and puts those in the table's order."""
        device, found, places = grid._components[rank], [], []
        for source in grid._group(rank, owners):
            if parts[source].size:
                with DeviceScope(grid._components[source]):
                    is_there, own = ask(source, region)
                    chosen = true_rows(is_there)
                    found.append(
                        brought(_take(parts[source], dim, gathered(own, chosen, 0)), device)
                    )
                    places.append(brought(chosen, device))
        count = shape_of(region)[dim]
        order = op("InvertPermutation", concatenated(places, 0), shape=(count,))
        return op(
            "GatherV2", concatenated(found, dim), order, axis_operand(dim), shape=shape_of(region)
        )

    if not is_small:
        return built(result, x.dtype, block)
    add = {"bool": "LogicalOr", "string": "Add"}.get(x.dtype._kind, "AddV2")
    return combined(parts_of(built(result, x.dtype, partial)), result, owners, add)


def _is_spread(x: Tensor, dims: slice, indices: Tensor) -> bool:
    """Whether a lookup has to ask several devices."""
    return any(spec_of(x)[dims]) and x.size > 0 and indices.size > 0


@rule("GatherV2", static=(2,))
def _gather(call: Call) -> Tensor | list[Tensor]:
    x, indices, _ = call.inputs
    dim, batch = read_axis(call.op, call.ints(2)[0], x.ndim), call.attr("batch_dims", 0)
    batch += indices.ndim if batch < 0 else 0
    shape = (*x.shape[:dim], *indices.shape[batch:], *x.shape[dim + 1 :])
    if not math.prod(shape):
        return built(call.grid._even(shape), x.dtype, lambda *_: x)
    if not _is_spread(x, slice(dim, dim + 1), indices):
        term = all_but(x.ndim, [dim])
        own = [*term[:batch], *(("index", each) for each in range(batch, indices.ndim))]
        return by_labels(call, [term, own], ([*term[:dim], *own[batch:], *term[dim + 1 :]], shape))
    if not batch:
        return reshaped(_look_up(call, x, dim, as_table(call.grid, indices, 1)), shape)
    if batch != dim:
        return once(call)
    # Each batch dimension is indexed too, by its own positions.
    indices = cast(indices, dtypes.int64)
    columns = [
        indices * 0 + reshaped(iota(size), [size, *[1] * (indices.ndim - each - 1)])
        for each, size in enumerate(x.shape[:batch])
    ]
    table = op("Pack", [*columns, indices], shape=(*indices.shape, batch + 1), axis=-1)
    return op("GatherNd", x, table, shape=shape)


@rule("GatherNd")
def _gather_nd(call: Call) -> Tensor | list[Tensor]:
    x, indices = call.inputs
    *leading, depth = indices.shape
    shape = (*leading, *x.shape[depth:])
    if not math.prod(shape):
        return built(call.grid._even(shape), x.dtype, lambda *_: x)
    if _is_spread(x, slice(depth), indices):
        return reshaped(_look_up(call, x, 0, as_table(call.grid, indices, depth)), shape)
    term, own = all_but(x.ndim, range(depth)), [("index", each) for each in range(len(leading))]
    return by_labels(call, [term, [*own, None]], ([*own, *term[depth:]], shape))


@rule("LowerBound UpperBound")
def _search(call: Call) -> list[Tensor]:
    """A place in a sorted row is a count of its elements, so the blocks' counts add up."""
    table, values = call.inputs
    operands = [(table, ["row", "sorted"]), (values, ["row", "value"])]
    return [contract(call, operands, ["row", "value"], values.shape)]
