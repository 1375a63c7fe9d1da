"""Writes and sums by index. Each update goes only to the devices that hold its place."""

import math
from collections.abc import Callable
from typing import cast as typed

from teletensor._array.rules.ops import op
from teletensor._array.rules.sizes import reshaped
from teletensor._array.slicing import gathered
from teletensor._core.scope import DeviceScope
from teletensor._core.tensor import Tensor
from teletensor._sharding.calls import Call, rule
from teletensor._sharding.fallback import once
from teletensor._sharding.parts import built, parts_of, tiling_of
from teletensor._sharding.regions import Region, shape_of
from teletensor._sharding.resharding import Blocks, brought, concatenated, replicated, retiled
from teletensor._sharding.rules.contractions import contract
from teletensor._sharding.rules.creation import sizes_like, zeros
from teletensor._sharding.rules.lookups import as_table, checked, in_block, true_rows
from teletensor._sharding.tilings import Tiling
from teletensor._wire.errors import InvalidArgumentError

# Gives a device the positions in its block that are updated, and their values.
Delivery = Callable[[int], tuple[Tensor, Tensor]]


def deliveries(
    call: Call, tiling: Tiling, indices: Tensor, updates: Tensor, *, skip_negative: bool = False
) -> Delivery:
    """Routes a scatter's updates to the blocks of a tensor that lies as `tiling` says.

    They arrive in their own order, so of those for one position the last still wins.
    """
    grid, (*leading, depth) = call.grid, indices.shape
    rest = tiling.shape[depth:]
    if updates.shape != (*leading, *rest):
        raise InvalidArgumentError(
            f"{call.op}: updates of shape {updates.shape} do not fit indices of shape "
            f"{indices.shape} and a tensor of shape {tiling.shape}"
        )
    table = as_table(grid, indices, depth)
    table = checked(table, tiling.shape[:depth], allow_negative=skip_negative)
    if tiling_of(updates) is None:
        updates = retiled(updates, grid._tiling_for(updates.shape, updates.dtype))
    updates = reshaped(updates, [len(table), *rest])
    # The rows are picked where the updates are, or failing that where the indices are.
    lying = [typed(Tiling, tiling_of(each)) for each in (updates, table)]
    rows = next((each for each in lying if each.spec[0]), lying[0])
    tables, values = Blocks.of(grid, table), Blocks.of(grid, updates)
    takes_all = not (any(tiling.spec[:depth]) or skip_negative)

    def deliver(rank: int) -> tuple[Tensor, Tensor]:
        device, region, positions, found = grid._components[rank], tiling.regions[rank], [], []
        for source in grid._group(rank, rows.spec[0]):
            start, stop = rows.regions[source][0]
            if start == stop:
                continue
            with DeviceScope(grid._components[source]):
                own = tables.on(source, ((start, stop), (0, depth)))
                new = values.on(source, ((start, stop), *region[depth:]))
                if not takes_all:
                    is_there, own = in_block(own, region[:depth])
                    chosen = true_rows(is_there)
                    own, new = gathered(own, chosen, 0), gathered(new, chosen, 0)
                positions.append(brought(own, device))
                found.append(brought(new, device))
        return concatenated(positions, 0), concatenated(found, 0)

    return deliver


def _scattered(kernel: str, x: Tensor, deliver: Delivery) -> Tensor:
    parts = parts_of(x)

    def block(rank: int, region: Region) -> Tensor:
        return op(kernel, parts[rank], *deliver(rank), shape=shape_of(region))

    return built(typed(Tiling, tiling_of(x)), x.dtype, block)


@rule("TensorScatterUpdate TensorScatterAdd TensorScatterSub TensorScatterMax TensorScatterMin")
def _scatter(call: Call) -> Tensor | list[Tensor]:
    x, indices, updates = call.inputs
    if tiling_of(x) is None:
        x = replicated(call.grid, x)
    if not updates.size:
        return op("Identity", x, shape=x.shape)
    if not (x.size and indices.size):
        return once(call)
    return _scattered(call.op, x, deliveries(call, typed(Tiling, tiling_of(x)), indices, updates))


@rule("ScatterNd", static=(2,), always=True)
def _scatter_nd(call: Call) -> Tensor:
    indices, updates, dims = call.inputs
    shape, (*leading, depth) = tuple(call.ints(2)), indices.shape
    tiling = call.tiling_for_new(shape)
    if not updates.size:
        return zeros(tiling, call.dtype)
    if any(tiling.spec[:depth]):
        deliver = deliveries(call, tiling, indices, updates)
        return _scattered("TensorScatterAdd", zeros(tiling, call.dtype), deliver)
    # Every device needs the whole of these dimensions, so each sums its own updates first.
    rows, rest = [("row", dim) for dim in range(len(leading))], range(depth, len(shape))

    def block(_: int, inputs: list[Tensor], shapes: list[tuple[int, ...]]) -> list[Tensor]:
        return call.run([*inputs, sizes_like(dims, shapes[0])], *shapes)

    operands = [(indices, [*rows, None]), (updates, [*rows, *rest])]
    return contract(call, operands, [*[None] * depth, *rest], shape, block)


@rule("UnsortedSegmentSum", static=(2,), always=True)
def _segment_sum(call: Call) -> Tensor:
    """It is the gradient of a lookup, and the heart of a histogram."""
    data, segments, count = call.inputs
    shape = (*call.ints(2), *data.shape[segments.ndim :])
    tiling = call.tiling_for_new(shape)
    if not (data.size and math.prod(shape)):
        return zeros(tiling, call.dtype)
    if tiling.spec[0]:
        indices = reshaped(segments, [*segments.shape, 1])
        deliver = deliveries(call, tiling, indices, data, skip_negative=True)
        return _scattered("TensorScatterAdd", zeros(tiling, call.dtype), deliver)
    rows, rest = [("row", dim) for dim in range(segments.ndim)], range(1, len(shape))
    operands = [(data, [*rows, *rest]), (segments, rows), (count, None)]
    return contract(call, operands, [None, *rest], shape)
