"""Collectives on parallel tensors.

They are made of ordinary ops and copies. So tapes and traces follow them, and a member's error or
loss reaches the others as any input's does. To send less between workers, most first work on one
device of each worker, its *leader*, which then passes the result to that worker's other components.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Literal

from teletensor._array.elementwise import add, divide, equal, logical_and, maximum, minimum
from teletensor._array.joining import concat
from teletensor._array.rearranging import reshape
from teletensor._array.rules.ops import cast, known_shape, op as one_op, ops, require
from teletensor._array.rules.shapes import integer
from teletensor._core.device import Device
from teletensor._core.scope import DeviceScope
from teletensor._core.tensor import Tensor
from teletensor._devices.parallel import ParallelDevice, cut, spread
from teletensor._wire import dtypes
from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError

Reduction = Literal["sum", "mean", "min", "max"]

_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": add,
    "mean": add,
    "min": minimum,
    "max": maximum,
}
_SMALL_BYTES = 16 << 10  # Under this, a second step costs more than sending it whole to everyone.


def all_reduce(x: Tensor, op: Reduction = "sum") -> Tensor:
    """Gives every component the elementwise sum, mean, least or greatest of all of them."""
    parallel, parts = _unpack_checked("all_reduce", x, op)
    with DeviceScope(None):
        partials = _reduce_within_workers(_summable(parts, op), op)
        homes = [each.device for each in partials]
        if _goes_whole(partials[0], len(homes)):
            totals = [_combine(partials, op, len(parts), home) for home in homes]
        else:
            # Each leader reduces one piece, and then gathers the others.
            rows = [_flat_parts(each, len(homes)) for each in partials]
            columns = zip(zip(*rows, strict=True), homes, strict=True)
            pieces = [_combine(column, op, len(parts), home) for column, home in columns]
            totals = [reshape(_join(pieces, 0, home), x.shape) for home in homes]
        return _deliver(parallel, [_narrowed(each, x) for each in totals])


def reduce_scatter(x: Tensor, op: Reduction = "sum", axis: int = 0) -> Tensor:
    """Reduces as `all_reduce` does, and gives each component its part, as `split` cuts them."""
    parallel, parts = _unpack_checked("reduce_scatter", x, op)
    with DeviceScope(None):
        rows = [
            cut(each, len(parts), axis) for each in _reduce_within_workers(_summable(parts, op), op)
        ]
        columns = zip(zip(*rows, strict=True), parallel.devices, strict=True)
        totals = [_combine(column, op, len(parts), home) for column, home in columns]
        return parallel.pack([_narrowed(each, x) for each in totals])


def all_gather(x: Tensor, axis: int = 0) -> Tensor:
    """Gives every component all of them, joined along `axis`. Scalars make a vector."""
    parallel, parts = _unpack_checked("all_gather", x)
    with DeviceScope(None):
        parts = [reshape(each, (1,)) for each in parts] if x.ndim == 0 else parts
        return _deliver(parallel, [_join(parts, axis, home) for home in _leaders(parts)])


def broadcast(x: Tensor, root: int = 0) -> Tensor:
    """Gives every component the value of the one numbered `root`."""
    parallel, parts = _unpack_checked("broadcast", x)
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
        homes = _leaders([source, *parts])
        if _goes_whole(source, len(homes)):
            return _deliver(parallel, spread(source, homes))
        # The root sends a piece to each of the others, which pass them round.
        pairs = zip(_flat_parts(source, len(homes) - 1), homes[1:], strict=True)
        pieces = [piece.to_device(home) for piece, home in pairs]
        copies = [reshape(_join(pieces, 0, home), source.shape) for home in homes[1:]]
        return _deliver(parallel, [source, *copies])


def _unpack_checked(
    name: str, x: Tensor, op: str | None = None
) -> tuple[ParallelDevice, list[Tensor]]:
    """Checks a collective's arguments, and returns the parallel device and the components."""
    if not isinstance(x, Tensor) or not isinstance(x.device, ParallelDevice):
        found = f"one on {x.device}" if isinstance(x, Tensor) else type(x).__name__
        raise InvalidTypeError(f"{name} takes a tensor on a ParallelDevice, not {found}")
    if name in ("all_reduce", "reduce_scatter"):
        if op not in _COMBINE:
            raise InvalidArgumentError(f"{name}: op must be one of {list(_COMBINE)}, not {op!r}")
        if None in (x.shape or ()) and (parts := x.device._parts(x._handle)):
            shapes = [each.shape for each in parts]
            raise InvalidArgumentError(f"{name}: the components' shapes differ: {shapes}")
    return x.device, x.device.unpack(x)


def _summable(parts: list[Tensor], op: str) -> list[Tensor]:
    """Readies components to be combined: checks unknown shapes, and widens dtypes for a mean."""
    shape = known_shape(parts[0])
    if shape is None or None in shape:  # As in a trace. Adding would broadcast them.
        dims = [one_op("Shape", each, shape=(None,)) for each in parts]
        with DeviceScope(parts[0].device):
            same = functools.reduce(
                logical_and, [equal(dims[0], each.to_device(parts[0].device)) for each in dims]
            )
            parts = [require(parts[0], same, "the components' shapes differ"), *parts[1:]]
    kind = parts[0].dtype
    if op != "mean" or kind._kind == "complex" or (kind._kind == "float" and kind.itemsize >= 4):
        return parts
    wide = dtypes.float32 if kind._kind == "float" else dtypes.float64  # Or the sum overflows.
    return [cast(each, wide) for each in parts]


def _narrowed(total: Tensor, x: Tensor) -> Tensor:
    """Casts a widened result back to the dtype of `x`. A mean of integers is the default float."""
    if total.dtype is x.dtype:
        return total
    return cast(total, x.dtype if x.dtype._kind == "float" else x.device._context.default_float)


def _leaders(parts: Sequence[Tensor]) -> list[Device]:
    """Returns the first device of each worker that holds one of `parts`."""
    homes: dict[str, Device] = {}
    for each in parts:
        homes.setdefault(each.device.address_space, each.device)
    return list(homes.values())


def _reduce_within_workers(parts: Sequence[Tensor], op: str) -> list[Tensor]:
    """Combines each worker's components on its leader. A mean is left as a sum."""
    return [
        _combine([x for x in parts if x.device.address_space == home.address_space], op, 0, home)
        for home in _leaders(parts)
    ]


def _goes_whole(x: Tensor, workers: int) -> bool:
    """Whether to send `x` whole, and not in pieces.

    Between two workers that moves no more bytes, and saves joining the pieces.
    """
    shape = known_shape(x)
    return workers <= 2 or shape is None or None in shape or x.nbytes <= _SMALL_BYTES


def _flat_parts(x: Tensor, count: int) -> list[Tensor]:
    return cut(reshape(x, (math.prod(x.shape),)), count, 0)


def _combine(parts: Sequence[Tensor], op: str, members: int, home: Device) -> Tensor:
    """Reduces `parts` on `home`, in one order everywhere, so that all get the same bits.

    A mean is divided by `members`, which is 0 if these are only some of them.
    """
    with DeviceScope(home):
        total = functools.reduce(_COMBINE[op], [each.to_device(home) for each in parts])
        return divide(total, members) if op == "mean" and members else total


def _join(parts: Sequence[Tensor], axis: int, home: Device) -> Tensor:
    with DeviceScope(home):
        return concat([each.to_device(home) for each in parts], axis=axis)


def _deliver(parallel: ParallelDevice, results: Sequence[Tensor]) -> Tensor:
    """Gives each component the result that is on its worker."""
    by_worker = {each.device.address_space: each for each in results}
    return parallel.pack([by_worker[device.address_space] for device in parallel.devices])


__all__ = ["all_gather", "all_reduce", "broadcast", "reduce_scatter"]
