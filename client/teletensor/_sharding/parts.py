"""What rules use to take a tensor apart, work on its parts, and put the results together."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import cast

import numpy as np

from teletensor._core.device import Device
from teletensor._core.handle import Constant, Handle
from teletensor._core.scope import DeviceScope
from teletensor._core.tensor import Tensor, wrap
from teletensor._sharding.drivers import mirrored
from teletensor._sharding.regions import Region, is_empty, shape_of
from teletensor._sharding.tilings import Grid, ShardedHandle, Spec, Tiling
from teletensor._wire.dtypes import DType


def tiling_of(x: Tensor) -> Tiling | None:
    """Returns how `x` lies on its mesh, or None for an ordinary tensor or a constant."""
    home = x._handle.home
    return home if isinstance(home, Tiling) else None


def spec_of(x: Tensor) -> Spec:
    """Returns the axes that split each dimension of `x`. None split an ordinary tensor."""
    tiling = tiling_of(x)
    return ((),) * len(x.shape) if tiling is None else tiling.spec


def is_split(x: Tensor) -> bool:
    """Whether `x` is on a mesh, and not simply replicated there."""
    tiling = tiling_of(x)
    return tiling is not None and bool(tiling.axes)


def parts_of(x: Tensor) -> list[Tensor]:
    """Returns each device's block of a tensor on a mesh."""
    handle, tiling = cast(ShardedHandle, x._handle), tiling_of(x)
    if tiling is None or tiling.only is None:
        return list(map(wrap, handle.parts))
    return [reachable(tiling._grid, ordinary(x), each) for each in tiling._grid._components]


def ordinary(x: Tensor) -> Tensor:
    """Returns `x`, or if only one device of its mesh has it so far, that device's tensor."""
    tiling = tiling_of(x)
    if tiling is None or tiling.only is None:
        return x
    return wrap(cast(ShardedHandle, x._handle).parts[tiling.only])


def reachable(grid: Grid, x: Tensor, device: Device) -> Tensor:
    """Returns an ordinary tensor or a constant in a form that an op on `device` can take."""
    if x._handle.device is None or not x.device._runs_ops or is_near(x.device, device):
        return x
    return mirrored(grid, x, device)


def from_parts(tiling: Tiling, parts: Sequence[Tensor]) -> Tensor:
    """Makes a tensor on a mesh of each device's block."""
    handles = [each._handle for each in parts]
    return wrap(ShardedHandle(tiling, handles, handles[0].dtype, tiling.shape))


def built(tiling: Tiling, dtype: DType, make: Callable[[int, Region], Tensor]) -> Tensor:
    """Makes a tensor by calling `make(rank, region)` for each block, in its device's scope."""
    parts = []
    for rank, region in enumerate(tiling.regions):
        if is_empty(region):
            parts.append(nothing(shape_of(region), dtype))
        else:
            with DeviceScope(tiling._grid._components[rank]):
                parts.append(make(rank, region))
    return from_parts(tiling, parts)


def nothing(shape: Sequence[int], dtype: DType) -> Tensor:
    """Makes an empty block."""
    return wrap(_empty_constant(tuple(shape), dtype))


@lru_cache(maxsize=256)
def _empty_constant(shape: tuple[int, ...], dtype: DType) -> Handle:
    return Constant(dtype, np.empty(shape, dtype.dtype))


def is_near(first: Device, second: Device) -> bool:
    """Whether two devices are on one worker."""
    return first.address_space == second.address_space
