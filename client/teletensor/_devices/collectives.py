"""Collectives on parallel tensors.

They are made of the two exchanges in `exchanges.py`, and of ordinary ops and copies. So tapes and
traces follow them, and a member's error or loss reaches the others as any input's does. To send
less between workers, they first work on one device of each worker, its *leader*, which then passes
the result to that worker's other components.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Literal, cast as as_type

from teletensor._array.elementwise import divide, equal, logical_and
from teletensor._array.joining import concat
from teletensor._array.rearranging import reshape
from teletensor._array.rules.ops import cast, known_shape, op as one_op, ops, require
from teletensor._array.rules.shapes import integer, read_axis
from teletensor._core.device import Device
from teletensor._core.scope import DeviceScope
from teletensor._core.tensor import Tensor
from teletensor._devices import exchanges
from teletensor._devices.parallel import ParallelDevice, cut_into, even_sizes, spread
from teletensor._wire import dtypes
from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError

Reduction = Literal["sum", "mean", "min", "max"]

_COMBINED_BY = {"sum": "sum", "mean": "sum", "min": "min", "max": "max"}
_SMALL_BYTES = 16 << 10  # Under this, a second step costs more than sending it whole to everyone.


def all_reduce(x: Tensor, op: Reduction = "sum") -> Tensor:
    """Gives every component the elementwise sum, mean, least or greatest of all of them."""
    parallel = _checked("all_reduce", x, op)
    with DeviceScope(None):
        partial = _reduce_within_workers(parallel, _summable(parallel, x, op), op)
        workers = len(_leaders_of(parallel)._components)
        if _goes_whole(partial, workers):
            total = _finished(exchanges.reduce(partial, _COMBINED_BY[op]), x, op)
        else:  # Each leader reduces one piece, and then gathers the others.
            flat = _flat(partial)
            sizes = even_sizes(flat, workers, 0)
            pieces = _finished(exchanges.reduce(flat, _COMBINED_BY[op], 0, sizes), x, op)
            total = reshape(exchanges.gather(pieces, 0, sizes), x.shape)
        return _deliver(parallel, total)


def reduce_scatter(x: Tensor, op: Reduction = "sum", axis: int = 0) -> Tensor:
    """Reduces as `all_reduce` does, and gives each component its part, as `split` cuts them."""
    parallel = _checked("reduce_scatter", x, op)
    with DeviceScope(None):
        sizes = even_sizes(x, len(parallel._components), axis)
        axis, leaders = read_axis("reduce_scatter", axis, x.ndim), _leaders_of(parallel)
        partial = _reduce_within_workers(parallel, _summable(parallel, x, op), op)
        if leaders is parallel:
            return _finished(exchanges.reduce(partial, _COMBINED_BY[op], axis, sizes), x, op)
        runs = _runs_of(parallel)
        if runs is None:  # A worker's parts are not one piece, so each leader reduces it all.
            totals = leaders.unpack(_finished(exchanges.reduce(partial, _COMBINED_BY[op]), x, op))
            cuts = {each.device.address_space: cut_into(each, sizes, axis) for each in totals}
            homes = enumerate(parallel._components)
            return parallel.pack([cuts[home.address_space][place] for place, home in homes])
        shares = tuple(sum(sizes[run]) for run in runs)
        pieces = _finished(exchanges.reduce(partial, _COMBINED_BY[op], axis, shares), x, op)
        pairs = zip(leaders.unpack(pieces), runs, strict=True)
        return parallel.pack(
            [part for each, run in pairs for part in cut_into(each, sizes[run], axis)]
        )


def all_gather(x: Tensor, axis: int = 0) -> Tensor:
    """Gives every component all of them, joined along `axis`. Scalars make a vector."""
    parallel = _checked("all_gather", x)
    with DeviceScope(None):
        x = reshape(x, (1,)) if x.ndim == 0 else x
        axis, leaders = (
            read_axis("concat", integer("concat", "axis", axis), x.ndim),
            _leaders_of(parallel),
        )
        sizes = _sizes_along(parallel, x, axis)
        if leaders is parallel:
            return exchanges.gather(x, axis, sizes)
        parts, runs = parallel.unpack(x), _runs_of(parallel)
        if runs is None:  # A worker's components are not one piece of the result.
            joined = [_join(parts, axis, home) for home in leaders._components]
            return _deliver(parallel, leaders.pack(joined))
        pairs = zip(runs, leaders._components, strict=True)
        pieces = leaders.pack([_join(parts[run], axis, home) for run, home in pairs])
        shares = sizes and tuple(sum(sizes[run]) for run in runs)
        return _deliver(parallel, exchanges.gather(pieces, axis, shares))


def broadcast(x: Tensor, root: int = 0) -> Tensor:
    """Gives every component the value of the one numbered `root`."""
    parallel = _checked("broadcast", x)
    parts, leaders = parallel.unpack(x), _leaders_of(parallel)
    if not 0 <= (root := integer("broadcast", "root", root)) < len(parts):
        raise InvalidArgumentError(
            f"broadcast: root must be from 0 to {len(parts) - 1}, not {root}"
        )
    with DeviceScope(None):
        # So that a member that has failed fails the others, though none needs its value.
        ranks = [one_op("Rank", each, shape=()).to_device(parts[root].device) for each in parts]
        shapes = [known_shape(parts[root]), *[()] * len(ranks)]
        inputs = [parts[root], *ranks]
        source, *_ = ops("IdentityN", inputs, shapes=shapes, device=parts[root].device)
        homes = leaders._components
        if _goes_whole(source, len(homes)):
            return parallel.pack(spread(source, parallel._components))
        # The root sends a piece to each of the others, which pass them round.
        flat, others = _flat(source), _leaders_of(parallel, without=source.device.address_space)
        sizes = even_sizes(flat, len(homes) - 1, 0)
        joined = exchanges.gather(others.pack(cut_into(flat, sizes, 0)), 0, sizes)
        return _spread(parallel, [source, *others.unpack(reshape(joined, source.shape))])


def _checked(name: str, x: Tensor, op: str | None = None) -> ParallelDevice:
    """Checks a collective's arguments, and returns the parallel device."""
    if not isinstance(x, Tensor) or not isinstance(parallel := x.device, ParallelDevice):
        found = f"one on {x.device}" if isinstance(x, Tensor) else type(x).__name__
        raise InvalidTypeError(f"{name} takes a tensor on a ParallelDevice, not {found}")
    if name in ("all_reduce", "reduce_scatter"):
        if op not in _COMBINED_BY:
            raise InvalidArgumentError(f"{name}: op must be one of {[*_COMBINED_BY]}, not {op!r}")
        if None in (x.shape or ()) and (parts := parallel._parts(x._handle)):
            shapes = [each.shape for each in parts]
            raise InvalidArgumentError(f"{name}: the components' shapes differ: {shapes}")
    return parallel


def _summable(parallel: ParallelDevice, x: Tensor, op: str) -> Tensor:
    """Readies components to be combined: checks unknown shapes, and widens dtypes for a mean."""
    shape = known_shape(x)
    if shape is None or None in shape:  # As in a trace. Adding would broadcast them.
        first, *others = parts = parallel.unpack(x)
        dims = [one_op("Shape", each, shape=(None,)) for each in parts]
        with DeviceScope(first.device):
            same = functools.reduce(
                logical_and, [equal(dims[0], each.to_device(first.device)) for each in dims]
            )
            first = require(first, same, "the components' shapes differ")
        x = parallel.pack([first, *others])
    kind = x.dtype
    if op != "mean" or kind._kind == "complex" or (kind._kind == "float" and kind.itemsize >= 4):
        return x
    return cast(x, dtypes.float32 if kind._kind == "float" else dtypes.float64)  # Or it overflows.


def _finished(total: Tensor, x: Tensor, op: str) -> Tensor:
    """Makes a mean of a total, in the dtype of `x`. A mean of integers is the default float."""
    if op != "mean":
        return total
    mean = divide(total, len(as_type(ParallelDevice, x.device)._components))
    if mean.dtype is x.dtype:
        return mean
    return cast(mean, x.dtype if x.dtype._kind == "float" else x.device._context.default_float)


def _leaders_of(parallel: ParallelDevice, without: str = "") -> ParallelDevice:
    """Returns a parallel device of the first component on each worker, which may be `parallel`.

    `without` names a worker to leave out.
    """
    if without not in parallel._leaders:
        homes: dict[str, Device] = {}
        for device in parallel._components:
            homes.setdefault(device.address_space, device)
        homes.pop(without, None)
        is_same = len(homes) == len(parallel._components)
        parallel._leaders[without] = parallel if is_same else ParallelDevice([*homes.values()])
    return parallel._leaders[without]


def _runs_of(parallel: ParallelDevice) -> list[slice] | None:
    """Returns where each worker's components are, if they are next to each other."""
    runs = itertools.groupby(device.address_space for device in parallel._components)
    bounds = itertools.accumulate((len([*run]) for _, run in runs), initial=0)
    slices = [*itertools.starmap(slice, itertools.pairwise(bounds))]
    return slices if len(slices) == len(_leaders_of(parallel)._components) else None


def _sizes_along(parallel: ParallelDevice, x: Tensor, axis: int) -> exchanges.Sizes | None:
    """Returns each component's size along `axis`, if all are known. The other axes must agree."""
    shapes = [each.shape for each in parallel._parts(x._handle)]
    shapes = shapes or [known_shape(x)] * len(parallel._components)
    exact = [shape for shape in shapes if shape is not None and None not in shape]
    if len({(*shape[:axis], *shape[axis + 1 :]) for shape in exact}) > 1:
        raise InvalidArgumentError(f"all_gather: the shapes differ outside axis {axis}: {shapes}")
    sizes = tuple(shape and shape[axis] for shape in shapes)
    return None if None in sizes else as_type(exchanges.Sizes, sizes)


def _reduce_within_workers(parallel: ParallelDevice, x: Tensor, op: str) -> Tensor:
    """Combines each worker's components on its leader. A mean is left as a sum."""
    leaders = _leaders_of(parallel)
    if leaders is parallel:
        return x
    combine: Callable[[Tensor, Tensor], Tensor] = exchanges.COMBINE[_COMBINED_BY[op]].apply
    homes = {home.address_space: home for home in leaders._components}
    totals: dict[str, Tensor] = {}
    for part in parallel.unpack(x):
        space = part.device.address_space
        with DeviceScope(home := homes[space]):
            part = part.to_device(home)
            totals[space] = combine(totals[space], part) if space in totals else part
    return leaders.pack([*totals.values()])


def _goes_whole(x: Tensor, workers: int) -> bool:
    """Whether to send `x` whole, and not in pieces.

    Between two workers that moves no more bytes, and saves joining the pieces.
    """
    shape = known_shape(x)
    return workers <= 2 or shape is None or None in shape or x.nbytes <= _SMALL_BYTES


def _flat(x: Tensor) -> Tensor:
    return reshape(x, (math.prod(x.shape),))


def _join(parts: list[Tensor], axis: int, home: Device) -> Tensor:
    with DeviceScope(home):
        return concat([each.to_device(home) for each in parts], axis=axis)


def _deliver(parallel: ParallelDevice, result: Tensor) -> Tensor:
    """Gives each component what its leader has of `result`."""
    if result.device is parallel:
        return result
    return _spread(parallel, _leaders_of(parallel).unpack(result))


def _spread(parallel: ParallelDevice, results: list[Tensor]) -> Tensor:
    """Gives each component the result that is on its worker."""
    by_worker = {each.device.address_space: each for each in results}
    return parallel.pack([by_worker[device.address_space] for device in parallel._components])


__all__ = ["all_gather", "all_reduce", "broadcast", "reduce_scatter"]
