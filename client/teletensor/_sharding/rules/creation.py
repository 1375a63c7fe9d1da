"""Ops that make a tensor out of little or nothing. Each device makes only its own block."""

from typing import Any

from teletensor._array.creation import zero_of
from teletensor._array.rules.ops import constant
from teletensor._array.rules.shapes import check_broadcasts_to
from teletensor._array.rules.sizes import expanded, filled
from teletensor._core.tensor import Tensor
from teletensor._sharding.calls import Call, rule
from teletensor._sharding.fallback import everywhere, once, replicas, whole_on
from teletensor._sharding.labels import BROADCAST, Alignment, all_but, by_labels, from_the_end
from teletensor._sharding.parts import built
from teletensor._sharding.regions import shape_of
from teletensor._sharding.tilings import Tiling
from teletensor._wire.dtypes import DType


def sizes_like(model: Tensor, sizes: Any) -> Tensor:
    """Makes a constant of `sizes` to take the place of `model`, in the same dtype."""
    return constant(sizes, model.dtype)


def zeros(tiling: Tiling, dtype: DType) -> Tensor:
    """Makes zeros that lie as `tiling` says."""
    return built(tiling, dtype, lambda _, region: filled(shape_of(region), zero_of(dtype), dtype))


@rule("Fill", static=(0,), always=True)
def _fill(call: Call) -> Tensor | list[Tensor]:
    shape, (dims, value) = call.ints(0), call.inputs
    if min(shape, default=0) < 0:
        return once(call)

    def block(rank: int, region: Any) -> Tensor:
        own = shape_of(region)
        return call.run([sizes_like(dims, own), whole_on(call.grid, value, rank)], own)[0]

    return built(call.tiling_for_new(shape), call.dtype, block)


@rule("Range", static=(0, 1, 2), always=True)
def _range(call: Call) -> Tensor | list[Tensor]:
    if call.dtype._kind != "int" or any(x._handle.value is None for x in call.inputs):
        return everywhere(call)
    start, stop, step = (int(call.value(index)) for index in range(3))
    if (stop - start) * step <= 0:
        return everywhere(call)
    numbers = range(start, stop, step)

    def block(_: int, region: Any) -> Tensor:
        own = numbers[slice(*region[0])]
        bounds = own.start, own[-1] + (1 if step > 0 else -1), step
        return call.run([constant(each, call.dtype) for each in bounds], (len(own),))[0]

    return built(call.tiling_for_new([len(numbers)]), call.dtype, block)


def broadcast_to(call: Call, x: Tensor, shape: tuple[int, ...]) -> list[Tensor]:
    """Broadcasts `x`. If no long dimension of it is split, the result lies as a new one would."""
    check_broadcasts_to(call.op, x.shape, shape)
    term = from_the_end(len(shape))
    own = [
        label if size == shape[label] else BROADCAST
        for label, size in zip(range(-x.ndim, 0), x.shape, strict=True)
    ]
    alignment = Alignment(call, [(x, own)])
    if not alignment.axes or call.preferred(shape):
        alignment.follow(term, call.tiling_for_new(shape))

    def block(_: int, inputs: list[Tensor], shapes: list[tuple[int, ...]]) -> list[Tensor]:
        return [expanded(inputs[0], shapes[0])]

    return alignment.run([(term, shape)], block)


@rule("BroadcastTo", static=(1,), always=True)
def _broadcast_to(call: Call) -> list[Tensor]:
    return broadcast_to(call, call.inputs[0], tuple(call.ints(1)))


@rule("Tile", static=(1,), always=True)
def _tile(call: Call) -> list[Tensor]:
    x, times = call.inputs[0], call.ints(1)
    if len(times) != x.ndim or min(times, default=0) < 0:
        return once(call)
    shape = tuple(size * count for size, count in zip(x.shape, times, strict=True))
    if all(1 in pair for pair in zip(x.shape, times, strict=True)):  # As a sum's gradient is.
        return broadcast_to(call, x, shape)
    term = all_but(x.ndim, [dim for dim, count in enumerate(times) if count != 1])
    return by_labels(call, [term], (term, shape))


@rule("OneHot", static=(1,))
def _one_hot(call: Call) -> list[Tensor]:
    indices, (depth,) = call.inputs[0], call.ints(1)
    term, axis = list(range(indices.ndim)), call.attr("axis", -1) % (indices.ndim + 1)
    shape = (*indices.shape[:axis], depth, *indices.shape[axis:])
    return by_labels(call, [term], ([*term[:axis], None, *term[axis:]], shape))


@rule("Shape ShapeN Size Rank", always=True)
def _sizes(call: Call) -> list[Tensor]:
    """The client knows these, so they are constants."""
    made = []
    for x, dtype in zip(call.inputs, call.signature.outputs, strict=True):
        value = constant({"Size": x.size, "Rank": x.ndim}.get(call.op, x.shape), dtype)
        made.append(replicas(call.grid, [value] * len(call.grid._ranks), value.shape))
        made[-1]._handle.value = value._handle.value
    return made
