"""Brings any region of a tensor to any device, and so changes how a tensor lies.

Only what a device lacks is sent to it. So a shift by one row moves one row between neighbours.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from teletensor._array.rules.ops import axis_operand, op
from teletensor._array.slicing import Span, sliced
from teletensor._core.device import Device
from teletensor._core.scope import DeviceScope
from teletensor._core.tensor import Tensor, move, wrap
from teletensor._remote.tensors.collecting import can_collect
from teletensor._sharding import regions, tilings
from teletensor._sharding.drivers import collected, cut_on_host
from teletensor._sharding.parts import (
    built,
    from_parts,
    is_near,
    nothing,
    ordinary,
    parts_of,
    reachable,
    tiling_of,
)
from teletensor._sharding.regions import Region, overlap, replaced, shape_of, whole
from teletensor._sharding.tilings import Axes, Grid, Tiling
from teletensor._wire.dtypes import DType


class Block(NamedTuple):
    """A region of some tensor, and the ordinary tensors that hold it."""

    region: Region
    replicas: Sequence[Tensor]


class Blocks:
    """A tensor as blocks that lie anywhere, from which regions are put together on a mesh.

    The blocks' edges must line up, as those of a tiling do.
    """

    def __init__(self, grid: Grid, dtype: DType, blocks: Iterable[Block]) -> None:
        self._grid, self._dtype, self._blocks = grid, dtype, list(blocks)
        self._is_ordinary = False
        # So that a piece crosses to each worker once, however many of its devices want it.
        self._arrived: dict[tuple[Region, str], Tensor] = {}

    @classmethod
    def of(cls, grid: Grid, x: Tensor) -> "Blocks":
        """Returns the blocks of any tensor. An ordinary one is a single block."""
        x = ordinary(x)
        if (tiling := tiling_of(x)) is None:
            blocks = cls(grid, x.dtype, [Block(whole(x.shape), [x])])
            blocks._is_ordinary = True
            return blocks
        parts = parts_of(x)
        found = (Block(at, [parts[rank] for rank in ranks]) for at, ranks in tiling.holders.items())
        return cls(grid, x.dtype, found)

    def for_op(self, rank: int, region: Region) -> Tensor:
        """Returns `region` in a form that an op on a device can take, and that may be borrowed."""
        device = self._grid._components[rank]
        if self._is_ordinary and region == self._blocks[0].region:
            return reachable(self._grid, self._blocks[0].replicas[0], device)
        return self.on(rank, region)

    def on(self, rank: int, region: Region) -> Tensor:
        """Returns `region` as a tensor on one of the mesh's devices."""
        return self.on_device(self._grid._components[rank], region, rank)

    def on_device(self, device: Device, region: Region, rank: int = 0) -> Tensor:
        """Returns `region` as a tensor on any device. `rank` decides among far replicas."""
        if regions.is_empty(region):
            return nothing(shape_of(region), self._dtype)
        overlaps = ((overlap(block.region, region), block) for block in self._blocks)
        pieces = {
            at: self._piece(block, at, device, rank) for at, block in overlaps if at is not None
        }
        with DeviceScope(device):
            return _joined(pieces, 0)

    def tiled(self, tiling: Tiling) -> Tensor:
        """Returns the whole as a tensor on the mesh."""
        return built(tiling, self._dtype, self.on)

    def _piece(self, block: Block, region: Region, device: Device, rank: int) -> Tensor:
        """Cuts `region` out of the nearest replica of a block, and copies it to a device."""
        source = _nearest(block.replicas, device, rank)
        key = region, device.address_space
        if source.device is not device and key in self._arrived:
            return brought(self._arrived[key], device)
        if region != block.region:
            source = self._cut(source, region, block.region)
        piece = self._arrived[key] = brought(source, device)
        return piece

    def _cut(self, x: Tensor, region: Region, within: Region) -> Tensor:
        key = regions.slices(region, within)
        if x._handle.device is None or not x.device._runs_ops:
            return cut_on_host(self._grid, x, tuple((each.start, each.stop) for each in key))
        with DeviceScope(x.device):
            return sliced(x, tuple(Span(each.start, each.stop) for each in key))


def _nearest(replicas: Sequence[Tensor], device: Device, rank: int) -> Tensor:
    """Picks the replica on `device`, else one on its worker, else any, spreading the load."""
    if len(replicas) == 1:
        return replicas[0]
    near = [x for x in replicas if x._handle.device is None or is_near(x.device, device)]
    return next(
        (x for x in near if x.device is device), near[0] if near else replicas[rank % len(replicas)]
    )


def _joined(pieces: dict[Region, Tensor], dim: int) -> Tensor:
    """Joins pieces that tile a region, and that are all alike in the dimensions before `dim`."""
    if len(pieces) == 1:
        return next(iter(pieces.values()))
    slabs = [
        _joined({at: pieces[at] for at in its}, dim + 1)
        for _, its in itertools.groupby(sorted(pieces), lambda at: at[dim])
    ]
    return concatenated(slabs, dim)


def concatenated(pieces: Sequence[Tensor], dim: int) -> Tensor:
    """Joins tensors of one dtype along `dim`. It is `concat` with no checks, and no wait."""
    if len(pieces) == 1:
        return pieces[0]
    shapes = [each._handle.shape or () for each in pieces]
    sizes = [shape[dim] for shape in shapes]
    total = None if None in sizes else sum(size or 0 for size in sizes)
    return op("ConcatV2", list(pieces), axis_operand(dim), shape=replaced(shapes[0], dim, total))


def brought(x: Tensor, device: Device) -> Tensor:
    """Returns `x` if it is on `device`, and otherwise a copy there."""
    return wrap(move(x._handle, device))


def retiled(x: Tensor, tiling: Tiling) -> Tensor:
    """Returns `x`, which may be anywhere, as it lies in `tiling`."""
    source = tiling_of(x)
    if source is tiling:
        return x
    exchanged = None if source is None else _by_collectives(x, source, tiling)
    return Blocks.of(tiling._grid, x).tiled(tiling) if exchanged is None else exchanged


def _by_collectives(x: Tensor, source: Tiling, target: Tiling) -> Tensor | None:
    """Does an all-gather or an all-to-all, if that is the change and the workers can do it.

    The client's work then grows with the number of devices, and not with its square.
    """
    grid = target._grid
    old, new = (list(zip(each.spec, each.bounds, strict=True)) for each in (source, target))
    changed = [dim for dim in range(len(old)) if old[dim] != new[dim]]
    joined = [dim for dim in changed if not target.spec[dim]]
    if source._grid is not grid or len(joined) != 1 or len(changed) > 2 or 0 in source.shape:
        return None
    axes, cut = source.spec[joined[0]], None
    for dim in set(changed) - set(joined):
        if source.spec[dim] or target.spec[dim] != axes:
            return None
        cut = dim, target.bounds[dim]
    groups = grid._groups(axes)
    if not all(are_apart(grid, group) for group in groups):
        return None
    if any(0 in shape for shape in (*source.shapes, *target.shapes)):
        return None
    parts = parts_of(x)
    for group in groups:
        devices, shapes = [grid._components[r] for r in group], [target.shapes[r] for r in group]
        made = collected(grid, devices, [parts[rank] for rank in group], shapes, joined[0], cut)
        for rank, part in zip(group, made, strict=True):
            parts[rank] = part
    return from_parts(target, parts)


def are_apart(grid: Grid, ranks: Sequence[int]) -> bool:
    """Whether these devices are each on a worker of its own, and those can run collectives."""
    devices = [grid._components[rank] for rank in ranks]
    return len({each.address_space for each in devices}) == len(devices) and can_collect(devices)


def replicated(grid: Grid, x: Tensor) -> Tensor:
    """Returns `x` with all of it on every device."""
    return retiled(x, grid._even(x.shape))


def with_axes_placed(tiling: Tiling, axes: Axes, dtype: DType, avoid: Sequence[int] = ()) -> Tiling:
    """Returns `tiling` with `axes` splitting its longest dimension too, unless it is small.

    It is for axes whose own dimension has gone. Left unused, they would copy it to every device.
    """
    dims = [dim for dim in range(len(tiling.shape)) if dim not in avoid]
    if not (axes and dims) or math.prod(tiling.shape) * dtype.itemsize <= tilings.SMALL_BYTES:
        return tiling
    dim = max(dims, key=lambda dim: tiling.shape[dim] // tiling._grid._ways(tiling.spec[dim]))
    return tiling.with_dim(dim, (*tiling.spec[dim], *axes))
