"""Moves sharded tensors between the client's memory and a mesh, block by block."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from teletensor._core.device import Device
from teletensor._core.handle import SMALL_BYTES, Handle
from teletensor._core.tensor import copy_signature
from teletensor._remote.tensors.handles import RemoteHandle
from teletensor._sharding.parts import nothing
from teletensor._sharding.regions import slices, view_of
from teletensor._sharding.tilings import Grid, ShardedHandle, Target, Tiling
from teletensor._wire.codec import Array
from teletensor._wire.dtypes import DType
from teletensor._wire.protocol import CHUNK_BYTES


def upload(
    target: Target | Grid, executor: Any, arrays: Sequence[tuple[Array, DType]]
) -> list[Handle]:
    """Sends each device its blocks of `arrays`. A large block leaves the client only once."""
    grid = cast(Grid, target._whole)
    tilings = [target._tiling_for(array.shape, dtype) for array, dtype in arrays]
    to_send: list[dict[int, tuple[Array, DType]]] = [{} for _ in grid._ranks]
    for number, ((array, dtype), tiling) in enumerate(zip(arrays, tilings, strict=True)):
        for region, ranks in tiling.holders.items():
            block = view_of(array, region)
            for rank in ranks if block.nbytes <= CHUNK_BYTES else ranks[:1]:
                to_send[rank][number] = block, dtype
    sent = [
        dict(zip(blocks, device._put_all(executor, list(blocks.values())), strict=True))
        for device, blocks in zip(grid._components, to_send, strict=True)
    ]
    handles: list[Handle] = []
    for number, ((array, dtype), tiling) in enumerate(zip(arrays, tilings, strict=True)):
        parts = with_replicas(tiling, dtype, [each.get(number) for each in sent], executor)
        handles.append(handle := ShardedHandle(tiling, parts, dtype, array.shape))
        if array.size * dtype.itemsize <= SMALL_BYTES and dtype._kind != "string":
            handle.value = array.astype(dtype.dtype)  # Shape rules look at small integers.
    return handles


def with_replicas(
    tiling: Tiling, dtype: DType, parts: Sequence[Handle | None], executor: Any
) -> list[Handle]:
    """Fills in the parts that are None: as empty blocks, or as copies of their first holder's."""
    filled = []
    for rank, (part, region) in enumerate(zip(parts, tiling.regions, strict=True)):
        shape, device = tiling.shapes[rank], tiling._grid._components[rank]
        if part is None and region in tiling.holders:
            source = cast(Handle, parts[tiling.holders[region][0]])
            (part,) = device._execute(executor, copy_signature(dtype), [source], [shape])
        filled.append(part or nothing(shape, dtype)._handle)
    return filled


def to_fetch(handle: ShardedHandle) -> tuple[list[Handle], Callable[[list[Array]], Array]]:
    """Returns one replica of each block, and the function that joins their values."""
    tiling = handle.home
    if not isinstance(tiling, Tiling) or not tiling.axes:
        return [best_replica(handle.parts)], lambda arrays: arrays[0]
    shape, dtype, regions = tiling.shape, handle.dtype.dtype, list(tiling.holders)

    def join(arrays: list[Array]) -> Array:
        if len(arrays) == 1:
            return arrays[0]
        whole = np.empty(shape, dtype)
        for region in reversed(regions):
            whole[slices(region)] = arrays.pop()
        return whole

    chosen = [best_replica([handle.parts[r] for r in ranks]) for ranks in tiling.holders.values()]
    return chosen, join


def best_replica(replicas: Sequence[Handle]) -> Handle:
    """Picks the first replica whose worker is not known to be lost or out of reach."""

    def is_sound(part: Handle) -> bool:
        if not isinstance(part, RemoteHandle):
            return True
        device: Device = part.device
        return part.device._link.is_connected and not device._context.is_lost(part)

    return next(filter(is_sound, replicas), replicas[0])
