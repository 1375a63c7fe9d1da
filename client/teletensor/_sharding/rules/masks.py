"""Masks. Each device selects from its own block, and the client waits to learn how much it got."""

import math
from collections.abc import Sequence
from typing import cast

from teletensor._array.rules.ops import ints, op
from teletensor._array.rules.sizes import reshaped
from teletensor._core.scope import DeviceScope
from teletensor._core.tensor import Tensor
from teletensor._sharding.calls import Call, rule
from teletensor._sharding.labels import Alignment
from teletensor._sharding.parts import built, parts_of, tiling_of
from teletensor._sharding.regions import bounds_of, shape_of
from teletensor._sharding.resharding import brought
from teletensor._sharding.rules.lookups import true_rows
from teletensor._sharding.tilings import Tiling
from teletensor._wire import dtypes
from teletensor._wire.errors import InvalidIndexError


def _with_lengths(model: Tiling, parts: Sequence[Tensor | None], dtype: dtypes.DType) -> Tensor:
    """Makes a tensor of blocks that lie as those of `model` do, but have lengths of their own.

    None stands for an empty one.
    """
    grid, axes = model._grid, model.spec[0]
    asked: dict[int, Tensor] = {}
    for rank, part in enumerate(parts):
        if part is not None and (index := grid._index(rank, axes)) not in asked:
            with DeviceScope(part.device):
                asked[index] = op("Shape", part, shape=(len(model.shape),), out_type=dtypes.int64)
    shapes = dict(zip(asked, grid._context.fetch([x._handle for x in asked.values()]), strict=True))
    lengths = [int(shapes[at][0]) if at in shapes else 0 for at in range(grid._ways(axes))]

    def block(rank: int, region: tuple[tuple[int, int], ...]) -> Tensor:
        part = cast(Tensor, parts[rank])
        part._handle.shape = shape_of(region)
        return part

    return built(model.with_dim(0, axes, bounds_of(lengths)), dtype, block)


@rule("Array.Mask", always=True)
def _select(call: Call) -> Tensor:
    x, mask = call.inputs
    if x.shape[: mask.ndim] != mask.shape:
        raise InvalidIndexError(f"a mask of shape {mask.shape} does not match shape {x.shape}")
    x = reshaped(x, [mask.size, *x.shape[mask.ndim :]])
    if not x.size:
        return op("GatherV2", x, true_rows(reshaped(mask, [mask.size])), ints(0), shape=None)
    term = range(x.ndim)
    alignment = Alignment(call, [(x, term), (reshaped(mask, [mask.size]), [0])])
    parts: list[Tensor | None] = []
    for device, (rows, chosen) in zip(call.grid._components, alignment.blocks(), strict=True):
        with DeviceScope(device):
            parts.append(brought(rows, device)[chosen] if rows.size else None)
    return _with_lengths(alignment.tiling(term, x.shape), parts, x.dtype)


@rule("Where")
def _true_positions(call: Call) -> Tensor:
    call.needs_values()
    (mask,) = call.inputs
    flat = reshaped(mask, [mask.size])
    tiling, parts = cast(Tiling, tiling_of(flat)), list[Tensor | None]()
    for device, part, ((start, stop),) in zip(
        call.grid._components, parts_of(flat), tiling.regions, strict=True
    ):
        if start == stop:
            parts.append(None)
            continue
        with DeviceScope(device):
            table = op("Where", part, shape=(None, 1)) + start
            if mask.ndim > 1:
                strides = [math.prod(mask.shape[dim + 1 :]) for dim in range(mask.ndim)]
                table = table // ints(strides) % ints(mask.shape)
            parts.append(table)
    model = call.grid._tiling([tiling.spec[0], ()], [tiling.bounds[0], (0, mask.ndim)])
    return _with_lengths(model, parts, dtypes.int64)
