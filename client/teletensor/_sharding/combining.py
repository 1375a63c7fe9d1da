"""Combines the partial results that devices have, such as the sums of their own rows."""

import functools
import math
from collections.abc import Sequence

from teletensor._array.rules.ops import op
from teletensor._array.rules.sizes import reshaped
from teletensor._core.scope import DeviceScope
from teletensor._core.tensor import Tensor
from teletensor._sharding import tilings
from teletensor._sharding.drivers import collected
from teletensor._sharding.parts import from_parts
from teletensor._sharding.regions import even_bounds
from teletensor._sharding.resharding import are_apart, brought, retiled
from teletensor._sharding.tilings import Axes, Grid, Tiling


def combined(
    partials: Sequence[Tensor],
    tiling: Tiling,
    axes: Axes,
    kernel: str,
    wanted: Tiling | None = None,
) -> Tensor:
    """Folds the op `kernel` over each group along `axes`, and gives the result as `tiling` says.

    All fold in one order, so replicas get the same bits. If `wanted` splits a dimension by just
    those axes, then each device gets only its block of that.
    """
    grid, parts = tiling._grid, list(partials)
    groups, cut, target = grid._groups(axes), None, tiling
    if wanted is not None and axes in wanted.spec:
        dim = wanted.spec.index(axes)
        if not tiling.spec[dim]:
            cut = dim, wanted.bounds[dim]
            target = tiling.with_dim(dim, axes, wanted.bounds[dim])
    can_scatter = cut is not None and all(are_apart(grid, group) for group in groups)
    can_scatter = can_scatter and not any(0 in shape for shape in target.shapes)
    for group in groups:
        values = [parts[rank] for rank in group]
        if can_scatter:
            devices = [grid._components[rank] for rank in group]
            shapes = [target.shapes[rank] for rank in group]
            values = collected(grid, devices, values, shapes, kernel, cut)
        elif 0 not in tiling.shapes[group[0]]:
            values = _all_reduce(grid, group, values, kernel)
        for rank, value in zip(group, values, strict=True):
            parts[rank] = value
    return from_parts(target, parts) if can_scatter else retiled(from_parts(tiling, parts), target)


def _all_reduce(grid: Grid, group: list[int], values: list[Tensor], kernel: str) -> list[Tensor]:
    """Gives each device of a group the fold of all values. Each worker first folds its own."""
    devices = [grid._components[rank] for rank in group]
    by_worker: dict[str, list[int]] = {}
    for index, device in enumerate(devices):
        by_worker.setdefault(device.address_space, []).append(index)
    leaders, totals = [group[own[0]] for own in by_worker.values()], []
    for own in by_worker.values():
        with DeviceScope(devices[own[0]]):
            totals.append(_folded([values[index] for index in own], kernel))
    if len(totals) > 1:
        totals = _between_workers(grid, leaders, totals, kernel)
    results = dict(zip(by_worker, totals, strict=True))
    return [brought(results[device.address_space], device) for device in devices]


def _between_workers(
    grid: Grid, ranks: list[int], values: list[Tensor], kernel: str
) -> list[Tensor]:
    devices, shape, count = [grid._components[r] for r in ranks], values[0].shape, len(ranks)
    if not are_apart(grid, ranks):  # An older worker has only plain copies.
        with DeviceScope(devices[0]):
            total = _folded([brought(each, devices[0]) for each in values], kernel)
        return [brought(total, device) for device in devices]
    if count == 2 or values[0].nbytes <= tilings.SMALL_BYTES or values[0].size < count:
        return collected(grid, devices, values, [shape] * count, kernel)

    # Each folds one block and all swap those, so a worker gets twice the size for any `count`.
    def on_each(tensors: list[Tensor], dims: Sequence[int]) -> list[Tensor]:
        made = []
        for device, x in zip(devices, tensors, strict=True):
            with DeviceScope(device):
                made.append(reshaped(x, dims))
        return made

    size = math.prod(shape)
    bounds = even_bounds(size, count)
    sizes = [(bounds[index + 1] - bounds[index],) for index in range(count)]
    blocks = collected(grid, devices, on_each(values, [size]), sizes, kernel, (0, bounds))
    return on_each(collected(grid, devices, blocks, [(size,)] * count, 0), shape)


def _folded(values: list[Tensor], kernel: str) -> Tensor:
    return functools.reduce(lambda a, b: op(kernel, a, b, shape=a.shape), values)
