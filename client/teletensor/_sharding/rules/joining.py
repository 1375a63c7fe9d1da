"""Ops that put tensors side by side, or shift or pad one."""

from teletensor._array.creation import zero_of
from teletensor._array.rules.ops import constant, ints, op
from teletensor._array.rules.shapes import read_axis
from teletensor._array.slicing import Span, along, with_slice
from teletensor._core.tensor import Tensor
from teletensor._sharding.calls import Call, rule
from teletensor._sharding.fallback import once, whole_on
from teletensor._sharding.labels import by_labels
from teletensor._sharding.parts import built, spec_of, tiling_of
from teletensor._sharding.regions import Region, bounds_of, overlap, replaced, shape_of, whole
from teletensor._sharding.resharding import Blocks, concatenated, retiled
from teletensor._wire.errors import InvalidArgumentError


@rule("ConcatV2", static=(-1,))
def _concat(call: Call) -> Tensor:
    """The result has the layout of the largest split input, and even blocks along the axis."""
    inputs = call.inputs[:-1]
    dim = read_axis(call.op, call.ints(-1)[0], inputs[0].ndim)
    if len({replaced(x.shape, dim, 0) for x in inputs}) > 1:
        shapes = " and ".join(str(x.shape) for x in inputs[:8])
        raise InvalidArgumentError(f"concat: shapes differ off axis {dim}: {shapes}")
    starts = bounds_of([x.shape[dim] for x in inputs])
    largest = max(inputs, key=lambda x: (any(spec_of(x)), x.size))
    model = tiling_of(largest) or call.grid._even(largest.shape)
    tiling = model.with_dim(dim, (), (0, starts[-1])).with_dim(dim, model.spec[dim])
    blocks = [Blocks.of(call.grid, x) for x in inputs]

    def block(rank: int, region: Region) -> Tensor:
        pieces = []
        for x, source, start in zip(inputs, blocks, starts, strict=False):
            shifted = replaced(region, dim, tuple(bound - start for bound in region[dim]))
            if (own := overlap(shifted, whole(x.shape))) is not None:
                pieces.append(source.on(rank, own))
        return concatenated(pieces, dim)

    return built(tiling, call.dtype, block)


@rule("Pack")
def _stack(call: Call) -> list[Tensor]:
    first = call.inputs[0]
    if any(x.shape != first.shape for x in call.inputs):
        return once(call)  # The kernel has the error.
    term, at = list(range(first.ndim)), read_axis(call.op, call.attr("axis", 0), first.ndim + 1)
    shape = (*first.shape[:at], len(call.inputs), *first.shape[at:])
    return by_labels(call, [term] * len(call.inputs), ([*term[:at], None, *term[at:]], shape))


@rule("Roll", static=(1, 2))
def _roll(call: Call) -> Tensor:
    x = call.inputs[0]
    tiling = tiling_of(x) or call.grid._even(x.shape)
    for shift, axis in zip(call.ints(1), call.ints(2), strict=True):
        dim = read_axis(call.op, axis, x.ndim)
        if cut := -shift % max(x.shape[dim], 1):
            x = concatenated([along(x, dim, cut), along(x, dim, None, cut)], dim)
    return retiled(x, tiling)


@rule("Pad PadV2", static=(1,))
def _pad(call: Call) -> Tensor | list[Tensor]:
    x, widths = call.inputs[0], call.value(1).tolist()
    if len(widths) != x.ndim or call.value(1).min() < 0:
        return once(call)
    shape = tuple(size + sum(pair) for size, pair in zip(x.shape, widths, strict=True))
    value = call.inputs[2] if call.op == "PadV2" else constant(zero_of(x.dtype), x.dtype)

    def fill(rank: int, region: Region) -> Tensor:
        own = shape_of(region)
        return op("Fill", ints(own), whole_on(call.grid, value, rank), shape=own)

    tiling = call.preferred(shape) or call.grid._even(shape, spec_of(x))
    key = tuple(
        Span(before, before + size) for size, (before, _) in zip(x.shape, widths, strict=True)
    )
    return with_slice(built(tiling, x.dtype, fill), key, x)
