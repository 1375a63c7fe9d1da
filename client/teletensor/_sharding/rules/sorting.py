"""Sorts along any dimension, without bringing the blocks together."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from teletensor._array.rules.ops import cast as converted, constant, op
from teletensor._array.rules.sizes import moved, reshaped
from teletensor._array.slicing import Span, along, gathered, sliced
from teletensor._array.sorting import argsort, searchsorted, sort, sort_keys
from teletensor._core.scope import DeviceScope
from teletensor._core.tensor import Tensor
from teletensor._sharding.calls import Call, rule
from teletensor._sharding.fallback import once
from teletensor._sharding.labels import Alignment, all_but
from teletensor._sharding.parts import built, parts_of, tiling_of
from teletensor._sharding.regions import bounds_of
from teletensor._sharding.resharding import brought, concatenated, retiled
from teletensor._sharding.tilings import Tiling
from teletensor._wire import dtypes
from teletensor._wire.codec import Array

_SAMPLES_FOR_EACH_BLOCK = 64  # Taken from every block. The result is uneven by a part in this many.


@rule("Array.Sort Array.ArgSort", always=True)
def _sort(call: Call) -> Tensor:
    (x,), (dim, descending) = call.inputs, call.numbers
    wants_order = call.op == "Array.ArgSort"
    if _is_one_long_sort(x, dim):
        return _across_blocks(x, dim, bool(descending), wants_order)[wants_order]

    def block(rank: int, inputs: list[Tensor], _: object) -> list[Tensor]:
        part = brought(inputs[0], call.grid._components[rank])
        return [(argsort if wants_order else sort)(part, dim, descending=bool(descending))]

    term = all_but(x.ndim, [dim])
    (result,) = Alignment(call, [(x, term)]).run([(term, x.shape)], block)
    return retiled(result, tiling_of(x) or call.grid._even(x.shape))


@rule("TopKV2", static=(1,))
def _top(call: Call) -> Sequence[Tensor]:
    """Tapes and traces sort with this op."""
    x, (count,) = call.inputs[0], call.ints(1)
    if not x.ndim or not 0 <= count <= x.shape[-1]:
        return once(call)  # The kernel has the error.
    dim = x.ndim - 1
    if _is_one_long_sort(x, dim):
        call.needs_values()
        values, order = _across_blocks(x, dim, True, True)
        return along(values, dim, 0, count), converted(
            along(order, dim, 0, count), call.signature.outputs[1]
        )
    term, shape = all_but(x.ndim, [dim]), (*x.shape[:-1], count)
    return Alignment(call, [(x, term), (call.inputs[1], None)]).run([(term, shape)] * 2)


def _is_one_long_sort(x: Tensor, dim: int) -> bool:
    """Whether `dim` is split, and no other is long enough to take that split over."""
    tiling = tiling_of(x)
    if tiling is None or not tiling.spec[dim] or not x.size:
        return False
    ways = tiling._grid._ways(tiling.axes)
    return all(size < ways for other, size in enumerate(x.shape) if other != dim)


def _across_blocks(x: Tensor, dim: int, descending: bool, with_order: bool) -> list[Tensor]:
    """Sorts a few long vectors along `dim` in turn. Returns the values, and maybe the order."""
    tiling = cast(Tiling, tiling_of(x))
    if x.ndim == 1:
        return _sample_sort(x, descending, with_order)
    rows = moved(x, dim, -1)
    spread = tiling._grid._even(x.shape[dim : dim + 1], [tiling.axes])
    made = [
        _sample_sort(retiled(sliced(rows, index), spread), descending, with_order)
        for index in np.ndindex(rows.shape[:-1])
    ]
    stacks = [
        op("Pack", list(each), shape=(len(made), x.shape[dim])) for each in zip(*made, strict=True)
    ]
    return [retiled(moved(reshaped(each, rows.shape), -1, dim), tiling) for each in stacks]


def _sample_sort(x: Tensor, descending: bool, with_order: bool) -> list[Tensor]:
    """Sorts a vector: each device sorts its block, swaps ranges of values, and sorts what it got.

    The client picks those ranges from samples, which takes two round trips. Equal elements keep
    their order, as ranges arrive in the order of their blocks.
    """
    tiling = cast(Tiling, tiling_of(x))
    grid, (axes,) = tiling._grid, tiling.spec
    runs: dict[int, list[Tensor]] = {}  # By rank: its sorted values, and where each came from.
    for rank, part in enumerate(parts_of(x)):
        if part.size:
            with DeviceScope(grid._components[rank]):
                runs[rank] = _in_order([part], descending, with_order, tiling.regions[rank][0][0])
    group = grid._group(0, axes)
    cuts = _cuts([runs[r][0] if r in runs else None for r in group], tiling.bounds[0], descending)
    uneven = tiling.with_dim(0, axes, bounds_of(np.diff(cuts).sum(axis=0).tolist()))
    merged: dict[int, list[Tensor]] = {}
    for rank, device in enumerate(grid._components):
        at, arrived = grid._index(rank, axes), []
        for source, own in zip(grid._group(rank, axes), cuts.tolist(), strict=True):
            if own[at] < own[at + 1]:
                with DeviceScope(grid._components[source]):
                    arrived.append(
                        [brought(along(y, 0, own[at], own[at + 1]), device) for y in runs[source]]
                    )
        if arrived:
            with DeviceScope(device):
                joined = [concatenated(each, 0) for each in zip(*arrived, strict=True)]
                del arrived
                merged[rank] = _in_order(joined, descending, with_order)
    runs.clear()
    kinds = [x.dtype, dtypes.int64][: 1 + with_order]
    return [
        retiled(built(uneven, dtype, lambda rank, _: merged[rank][number]), tiling)  # noqa: B023
        for number, dtype in enumerate(kinds)
    ]


def _in_order(
    given: list[Tensor], descending: bool, with_order: bool, start: int = 0
) -> list[Tensor]:
    """Sorts values, and their positions with them. With none given, those count from `start`."""
    if not with_order:
        return [sort(given[0], descending=descending)]
    order = argsort(given[0], descending=descending)
    positions = gathered(given[1], order, 0) if len(given) > 1 else order + start
    return [gathered(given[0], order, 0), positions]


def _cuts(runs: Sequence[Tensor | None], bounds: Sequence[int], descending: bool) -> Array:
    """Returns where to cut each sorted run, so that the blocks will have about these bounds."""
    keys: dict[int, Tensor] = {}
    samples: dict[int, Tensor] = {}
    step = max(bounds[-1] // (_SAMPLES_FOR_EACH_BLOCK * len(runs) ** 2), 1)
    for index, run in enumerate(runs):
        if run is not None:
            with DeviceScope(run.device):
                keys[index] = ~sort_keys(run) if descending else sort_keys(run)
                samples[index] = sliced(keys[index], (Span(step=step),))
    first = next(iter(keys.values()))
    context = first.device._context
    found = np.sort(np.concatenate(context.fetch([x._handle for x in samples.values()])))
    wanted = np.array(bounds[1:-1], np.int64)
    splitters = found[np.minimum(wanted * len(found) // bounds[-1], len(found) - 1)]

    asked = []
    for each in keys.values():
        with DeviceScope(each.device):
            values = constant(splitters, each.dtype)
            asked += [searchsorted(each, values, side)._handle for side in ("left", "right")]
    places = np.zeros((len(runs), 2, len(wanted)), np.int64)
    places[list(keys)] = np.reshape(context.fetch(asked), (len(keys), 2, -1))
    below, equal = places[:, 0], places[:, 1] - places[:, 0]
    # Elements that equal a splitter fill its block up, the first run's first.
    room = np.maximum(wanted - below.sum(axis=0), 0) - (equal.cumsum(axis=0) - equal)
    inner = below + np.clip(room, 0, equal)
    return np.column_stack([np.zeros(len(runs), np.int64), inner, np.diff(bounds)])
