"""Random numbers that are the same however they lie.

Philox makes its numbers from a counter, so a device can start at any of them. Each makes its own
block of just the array that one device would have made.
"""

import math
from collections.abc import Iterator

from teletensor._array.compiled_random import PHILOX, key_and_counter
from teletensor._array.rules.ops import cast, constant, ints, op
from teletensor._array.rules.sizes import filled, reshaped
from teletensor._array.slicing import Span, along, sliced, with_slice
from teletensor._core.tensor import Tensor
from teletensor._sharding import regions
from teletensor._sharding.calls import Call, rule
from teletensor._sharding.fallback import everywhere, whole_on
from teletensor._sharding.parts import built
from teletensor._sharding.regions import Region, replaced, shape_of
from teletensor._wire import dtypes
from teletensor._wire.dtypes import DType

_PIECE_ELEMENTS = 1 << 20
_MOST_PIECES = 64  # Or about twice that.


@rule(
    "StatelessRandomNormal StatelessRandomUniform StatelessRandomUniformFullInt",
    static=(0,),
    always=True,
)
@rule("StatelessRandomUniformFullIntV2", static=(0,), always=True)
def _draw(call: Call) -> Tensor | list[Tensor]:
    shape, dtype = tuple(call.ints(0)), call.dtype
    tiling = call.tiling_for_new(shape)
    if not tiling.axes or min(shape) < 0:
        return everywhere(call)
    kernel = call.op.removesuffix("V2") + "V2"

    def block(rank: int, region: Region) -> Tensor:
        given = [whole_on(call.grid, x, rank) for x in call.inputs[1:3]]
        key, counter = given if call.op == kernel else key_and_counter(cast(given[0], dtypes.int64))
        pieces = list(_pieces(shape, region))
        result = None if len(pieces) == 1 else filled(shape_of(region), 0, dtype)
        for piece in pieces:
            cover = _cover(shape, piece)
            first = sum(start * math.prod(shape[dim + 1 :]) for dim, (start, _) in enumerate(cover))
            flat = _numbers(kernel, key, counter, first, math.prod(shape_of(cover)), dtype)
            values = sliced(reshaped(flat, shape_of(cover)), _key(piece, cover))
            if piece != cover and result is None:  # Or the block would keep all of its cover.
                values = op("Snapshot", values, shape=values.shape)
            result = values if result is None else with_slice(result, _key(piece, region), values)
        assert result is not None
        return result

    return built(tiling, dtype, block)


def _key(region: Region, within: Region) -> tuple[Span, ...]:
    return tuple(Span(each.start, each.stop) for each in regions.slices(region, within))


def _cover(shape: tuple[int, ...], region: Region) -> Region:
    """Returns the least region around `region` whose elements are consecutive."""
    dim = next((dim for dim, size in enumerate(shape_of(region)) if size > 1), len(shape))
    return (*region[: dim + 1], *regions.whole(shape[dim + 1 :]))


def _pieces(shape: tuple[int, ...], region: Region) -> Iterator[Region]:
    """Cuts a block until each piece is consecutive, or its cover is small."""
    cover = _cover(shape, region)
    limit = max(_PIECE_ELEMENTS, math.prod(shape) // _MOST_PIECES)
    if cover == region or math.prod(shape_of(cover)) <= limit:
        yield region
        return
    dim = next(dim for dim, size in enumerate(shape_of(region)) if size > 1)
    start, stop = region[dim]
    for half in ((start, (start + stop) // 2), ((start + stop) // 2, stop)):
        yield from _pieces(shape, replaced(region, dim, half))


def _numbers(
    kernel: str, key: Tensor, counter: Tensor, first: int, count: int, dtype: DType
) -> Tensor:
    """Makes `count` numbers of a stream, from its number `first` on."""
    # Each value of the counter gives 128 bits. A number takes at least 32 of them.
    steps, skipped = divmod(first, 16 // max(dtype.itemsize, 4))
    # The counter's lower half starts at 0, so this never carries.
    moved = counter + constant([steps, 0], dtypes.uint64)
    inputs = ints([skipped + count]), key, moved, constant(PHILOX, dtypes.int32)
    made = op(kernel, *inputs, shape=(skipped + count,), dtype=dtype)
    return along(made, 0, skipped) if skipped else made
