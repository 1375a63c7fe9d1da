"""Slices and writes to them. A slice leaves its elements where they are, so it may be uneven."""

import bisect
import itertools
from collections.abc import Sequence
from typing import Any, cast

from teletensor._array.rules.shapes import check_broadcasts_to, read_axes, read_axis
from teletensor._array.slicing import Span, along, check_index, sliced, with_slice
from teletensor._core.scope import DeviceScope
from teletensor._core.tensor import Tensor
from teletensor._sharding.calls import Call, rule
from teletensor._sharding.fallback import once, whole_on
from teletensor._sharding.parts import built, parts_of, spec_of, tiling_of
from teletensor._sharding.regions import Region, bounds_of, is_empty, shape_of
from teletensor._sharding.resharding import Block, Blocks, replicated, with_axes_placed
from teletensor._sharding.rules.creation import zeros
from teletensor._sharding.tilings import Tiling
from teletensor._wire.errors import InvalidArgumentError, InvalidIndexError


class _OnWorker:
    """An item of a key whose bounds only the workers know."""

    def __init__(self, *, keeps_dim: bool) -> None:
        self.keeps_dim = keeps_dim


# An item for each dimension, in order, with None for each new one.
Key = list[int | range | _OnWorker | None]


def _read_key(call: Call, shape: Sequence[int], *, may_wait: bool) -> Key:
    """Reads the key of a strided slice, whose begin, end and strides are its inputs 1 to 3."""
    (count,) = call.inputs[1].shape
    columns: list[Any] = [
        call.ints(index) if may_wait or call.inputs[index]._handle.value is not None else None
        for index in (1, 2, 3)
    ]
    names = ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    flags = [[call.attr(f"{name}_mask", 0) >> at & 1 for name in names] for at in range(count)]
    skipped = len(shape) - sum(not (ellipsis or new) for _, _, ellipsis, new, _ in flags)
    if skipped < 0:
        raise InvalidIndexError(f"too many indices for a tensor of {len(shape)} dimensions")
    key: Key = []
    dims = iter(enumerate(shape))
    for at, (no_start, no_stop, ellipsis, new, shrunk) in enumerate(flags):
        given: list[Any] = [... if column is None else column[at] for column in columns]
        start, stop, step = given
        if ellipsis:
            key += [range(size) for _, size in itertools.islice(dims, skipped)]
        elif new:
            key.append(None)
        elif shrunk:
            dim, size = next(dims)
            if start is not ...:
                check_index(start, dim, size)
            key.append(_OnWorker(keeps_dim=False) if start is ... else start % size)
        else:
            size, bounds = (
                next(dims)[1],
                (None if no_start else start, None if no_stop else stop, step),
            )
            if step == 0:
                raise InvalidArgumentError("a slice's step cannot be zero")
            key.append(_OnWorker(keeps_dim=True) if ... in bounds else range(size)[slice(*bounds)])
    return [*key, *(range(size) for _, size in dims)]


def _indexing(key: Key) -> list[Any]:
    """Returns the item for each dimension of the tensor."""
    return [item for item in key if item is not None]


def _keeps_dim(item: Any) -> bool:
    return item.keeps_dim if isinstance(item, _OnWorker) else not isinstance(item, int)


def _leaves_splits_alone(key: Key, x: Tensor) -> bool:
    """Whether every device can apply the key as it is, since it takes all of what is split."""
    described = zip(_indexing(key), spec_of(x), x.shape, strict=True)
    return all(item == range(size) for item, axes, size in described if axes)


def _positions(item: range, start: int, stop: int) -> tuple[int, int]:
    """Returns the positions in `item` of its numbers from `start` up to `stop`."""
    if item.step > 0:
        return bisect.bisect_left(item, start), bisect.bisect_left(item, stop)
    first, last = _positions(item[::-1], start, stop)
    return len(item) - last, len(item) - first


def _within(key: Key, region: Region) -> tuple[Region, tuple[Any, ...]] | None:
    """Returns the region of `x[key]` that a block has, if any, and the block's key for it."""
    found, own, ranges = [], [], iter(region)
    for item in key:
        if item is None:
            found.append((0, 1))
            own.append(cast(Any, None))
            continue
        start, stop = next(ranges)
        if isinstance(item, range):
            found.append(_positions(item, start, stop))
            taken = item[slice(*found[-1])]
            end = taken.stop - start
            own.append(Span(taken.start - start, end if end >= 0 else None, taken.step))
        elif start <= cast(int, item) < stop:
            own.append(cast(int, item) - start)
        else:
            return None
    return None if is_empty(tuple(found)) else (tuple(found), tuple(own))


def _read(x: Tensor, key: Key) -> Tensor:
    """Returns `x[key]`, for a key that the client knows."""
    tiling, parts = cast(Tiling, tiling_of(x)), parts_of(x)
    grid, spec, bounds = tiling._grid, [], []
    freed: list[int] = []
    dims = iter(zip(tiling.spec, tiling.bounds, strict=True))
    for item in key:
        axes, old = ((), (0, 1)) if item is None else next(dims)
        if isinstance(item, int):
            freed += axes
            continue
        ranges = [
            _positions(cast(range, range(1) if item is None else item), *each)
            for each in itertools.pairwise(old)
        ]
        # Backwards, the blocks come in the opposite order, and so change places.
        spec.append(axes)
        bounds.append(bounds_of([stop - start for start, stop in sorted(ranges)]))
    blocks = []
    for region, ranks in tiling.holders.items():
        if found := _within(key, region):
            replicas = []
            for rank in ranks:
                with DeviceScope(grid._components[rank]):
                    replicas.append(sliced(parts[rank], found[1]))
            blocks.append(Block(found[0], replicas))
    result = with_axes_placed(grid._tiling(spec, bounds), tuple(freed), x.dtype)
    return Blocks(grid, x.dtype, blocks).tiled(result)


def _write(call: Call, x: Tensor, key: Key, value: Tensor) -> Tensor:
    """Returns `x` with `value` in place of `x[key]`. Each device is sent only its part of that."""
    tiling, parts = cast(Tiling, tiling_of(x)), parts_of(x)
    target = tuple(1 if item is None else len(item) for item in key if not isinstance(item, int))  # type: ignore[arg-type]
    check_broadcasts_to("assignment", value.shape, target)
    blocks = Blocks.of(call.grid, value)

    def block(rank: int, region: Region) -> Tensor:
        if (found := _within(key, region)) is None:
            return parts[rank]
        return with_slice(parts[rank], found[1], blocks.for_op(rank, _broadcast(found[0], value)))

    return built(tiling, x.dtype, block)


def _broadcast(region: Sequence[Any], value: Tensor) -> Region:
    """Returns the region of `value` that broadcasts to `region`. None there stands for all."""
    pairs = zip(region[len(region) - value.ndim :], value.shape, strict=True)
    return tuple((0, size) if size == 1 or wanted is None else wanted for wanted, size in pairs)


def _bounds_on(call: Call, rank: int) -> list[Tensor]:
    return [whole_on(call.grid, each, rank) for each in call.inputs[1:4]]


def _is_known(key: Key) -> bool:
    return not any(isinstance(item, _OnWorker) for item in key)


@rule("StridedSlice", static=(1, 2, 3))
def _strided_slice(call: Call) -> Tensor | list[Tensor]:
    x, (shape,) = call.inputs[0], call.shapes
    if (tiling := tiling_of(x)) is None:
        tiling = tiling_of(x := replicated(call.grid, x))
    key = _read_key(call, x.shape, may_wait=False)
    if _is_known(key) or shape is None or None in shape or not _leaves_splits_alone(key, x):
        return _read(x, _read_key(call, x.shape, may_wait=True))
    assert tiling is not None
    result, parts = call.grid._even(cast(tuple[int, ...], shape)), parts_of(x)
    for dim, source in enumerate(_sources(key)):
        if source is not None and tiling.spec[source]:
            result = result.with_dim(dim, tiling.spec[source], tiling.bounds[source])
    return built(
        result,
        x.dtype,
        lambda rank, region: call.run([parts[rank], *_bounds_on(call, rank)], shape_of(region))[0],
    )


def _sources(key: Key) -> list[int | None]:
    """Returns the dimension of `x` that each one of `x[key]` comes from."""
    dims = itertools.count()
    pairs = [(item, None if item is None else next(dims)) for item in key]
    return [dim for item, dim in pairs if _keeps_dim(item)]


@rule("TensorStridedSliceUpdate", static=(1, 2, 3))
def _update(call: Call) -> Tensor:
    x, value = call.inputs[0], call.inputs[4]
    if tiling_of(x) is None:
        x = replicated(call.grid, x)
    key = _read_key(call, x.shape, may_wait=False)
    if _is_known(key) or not _leaves_splits_alone(key, x) or value.ndim > len(_sources(key)):
        return _write(call, x, _read_key(call, x.shape, may_wait=True), value)
    tiling, parts, blocks = cast(Tiling, tiling_of(x)), parts_of(x), Blocks.of(call.grid, value)
    split = [dim if dim is not None and tiling.spec[dim] else None for dim in _sources(key)]
    check_broadcasts_to(
        "assignment", value.shape, tuple(None if d is None else x.shape[d] for d in split)
    )

    def block(rank: int, region: Region) -> Tensor:
        own = blocks.for_op(
            rank, _broadcast([None if d is None else region[d] for d in split], value)
        )
        return call.run([parts[rank], *_bounds_on(call, rank), own], shape_of(region))[0]

    return built(tiling, x.dtype, block)


@rule("StridedSliceGrad", static=(0, 1, 2, 3), always=True)
def _slice_gradient(call: Call) -> Tensor:
    shape, gradient = call.ints(0), call.inputs[4]
    key = _read_key(call, shape, may_wait=True)
    return _write(call, zeros(call.tiling_for_new(shape), call.dtype), key, gradient)


@rule("Slice", static=(1, 2))
def _slice(call: Call) -> Tensor | list[Tensor]:
    x = call.inputs[0]
    described = list(zip(call.ints(1), call.ints(2), x.shape, strict=True))
    key = [range(start, size if count == -1 else start + count) for start, count, size in described]
    fits = all(
        0 <= each.start <= each.stop <= size for each, size in zip(key, x.shape, strict=True)
    )
    return _read(x, list(key)) if fits and tiling_of(x) else once(call)


@rule("ReverseV2", static=(1,))
def _reverse(call: Call) -> Tensor:
    x = call.inputs[0]
    dims = read_axes(call.op, call.ints(1), x.ndim)
    return sliced(x, tuple(Span(step=-1 if dim in dims else 1) for dim in range(x.ndim)))


@rule("SplitV", static=(1, 2))
def _split(call: Call) -> list[Tensor]:
    x, sizes = call.inputs[0], call.ints(1)
    dim = read_axis(call.op, call.ints(2)[0], x.ndim)
    bounds = bounds_of([x.shape[dim] - sum(sizes) - 1 if size == -1 else size for size in sizes])
    if bounds[-1] != x.shape[dim] or list(bounds) != sorted(bounds):
        return once(call)  # The kernel has the error.
    return [along(x, dim, start, stop) for start, stop in itertools.pairwise(bounds)]


@rule("Split", static=(0,))
def _split_evenly(call: Call) -> list[Tensor]:
    x, count = call.inputs[1], len(call.shapes)
    dim = read_axis(call.op, call.ints(0)[0], x.ndim)
    size, left_over = divmod(x.shape[dim], count)
    if left_over:
        return once(call)
    return [along(x, dim, index * size, (index + 1) * size) for index in range(count)]


@rule("Unpack")
def _unpack(call: Call) -> list[Tensor]:
    (x,) = call.inputs
    dim = read_axis(call.op, call.attr("axis", 0), x.ndim)
    if x.shape[dim] != len(call.shapes):
        return once(call)
    return [sliced(x, (*[Span()] * dim, index)) for index in range(x.shape[dim])]
