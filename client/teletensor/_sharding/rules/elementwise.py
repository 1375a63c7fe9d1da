"""Ops whose every output element depends on the same element of each input, and checks."""

import math
from typing import cast

from teletensor._array.rules.families import ELEMENTWISE
from teletensor._array.rules.ops import op, ops
from teletensor._array.rules.shapes import broadcast
from teletensor._core.scope import DeviceScope
from teletensor._core.tensor import Tensor
from teletensor._sharding.calls import Call, rule
from teletensor._sharding.combining import combined
from teletensor._sharding.fallback import everywhere, once, replicas, whole_on
from teletensor._sharding.labels import Alignment, by_labels, from_the_end
from teletensor._sharding.parts import from_parts, is_split, parts_of, tiling_of
from teletensor._sharding.tilings import Tiling
from teletensor._wire import dtypes

_MAY_FAIL = ("Pow", "FloorDiv", "FloorMod")  # For integers, by the values of their second input.


@rule(ELEMENTWISE, always=True)
def elementwise(call: Call) -> list[Tensor]:
    """The result lies as the largest split input does."""
    inputs = call.inputs
    if call.dtype._kind == "opaque":
        return everywhere(call)
    if not call.attr("incompatible_shape_error", True):
        return once(call)
    shape = cast(tuple[int, ...], broadcast(call.op, *(x.shape for x in inputs)))
    term = from_the_end(len(shape))
    alignment = Alignment(call, [(x, from_the_end(x.ndim)) for x in inputs])
    if not alignment.axes:
        if math.prod(shape) > max(x.size for x in inputs):  # As an outer product is.
            alignment.follow(term, call.tiling_for_new(shape))
        elif not any(map(tiling_of, inputs)) and (wanted := call.preferred(shape)):
            alignment.follow(term, wanted)
    made = alignment.run([(term, shape)])
    if call.op in _MAY_FAIL and call.dtype._kind in ("int", "uint") and is_split(inputs[1]):
        return [_failing_together(made[0])]  # Or a write of it would be undone only in part.
    return made


@rule("Select")
def _select(call: Call) -> list[Tensor]:
    """Its condition lines up with the first dimension, and not with the last."""
    condition, first, second = call.inputs
    if first.shape != second.shape or condition.shape != first.shape[: condition.ndim]:
        return once(call)  # The kernel has the error.
    terms = [range(x.ndim) for x in call.inputs]
    return by_labels(call, terms, (terms[1], call.inputs[1].shape))


@rule("Bitcast")
def _bitcast(call: Call) -> list[Tensor]:
    (x,) = call.inputs
    term, before, after = list(range(x.ndim)), x.dtype.itemsize, call.dtype.itemsize
    if before == after:
        return by_labels(call, [term], (term, x.shape))
    if before > after:
        return by_labels(call, [term], ([*term, None], (*x.shape, before // after)))
    return by_labels(call, [[*term[:-1], None]], (term[:-1], x.shape[:-1]))


@rule("EnsureShape")
def _ensure_shape(call: Call) -> list[Tensor]:
    (x,), wanted = call.inputs, call.attr("shape").dims
    fits = wanted is None or (
        len(wanted) == x.ndim and all(a in (None, b) for a, b in zip(wanted, x.shape, strict=True))
    )
    return [op("Identity", x, shape=x.shape)] if fits else once(call)  # The kernel has the error.


@rule("IdentityN")
def _identities(call: Call) -> list[Tensor]:
    """Each output lies as its input does, and fails on a device where any input has."""
    grid, inputs = call.grid, call.inputs
    columns = [
        parts_of(x) if tiling_of(x) else [whole_on(grid, x, rank) for rank in grid._ranks]
        for x in inputs
    ]
    made = []
    for device, given in zip(grid._components, zip(*columns, strict=True), strict=True):
        with DeviceScope(device):
            made.append(call.run(given, *(each._handle.shape for each in given)))
    return [
        replicas(grid, parts, x._handle.shape) if tiling is None else from_parts(tiling, parts)
        for x, tiling, parts in zip(
            inputs, map(tiling_of, inputs), zip(*made, strict=True), strict=True
        )
    ]


@rule("CheckNumerics CheckNumericsV2")
def _check(call: Call) -> Tensor:
    """A check that fails on one device fails on all, or a replica of what it guards could pass."""
    (x,) = call.inputs
    return _failing_together(by_labels(call, [range(x.ndim)], (range(x.ndim), x.shape))[0])


def _failing_together(x: Tensor) -> Tensor:
    """Returns `x`, with an error in every block if any has one."""
    tiling, parts = cast(Tiling, tiling_of(x)), parts_of(x)
    grid, signs, results = tiling._grid, [], []
    for device, part in zip(grid._components, parts, strict=True):
        with DeviceScope(device):
            signs.append(op("Size", part, shape=(), out_type=dtypes.int64))
    passed = parts_of(combined(signs, grid._even(()), tiling.axes, "AddV2"))
    for device, part, sign in zip(grid._components, parts, passed, strict=True):
        with DeviceScope(device):
            results.append(ops("IdentityN", [part, sign], shapes=[part.shape, ()])[0])
    return from_parts(tiling, results)
