"""Matrix products and `einsum`, with any dimension split."""

import itertools
import math
from collections.abc import Hashable, Sequence

from teletensor._array.rules.ops import cast, op
from teletensor._array.rules.sizes import filled
from teletensor._array.slicing import along
from teletensor._core.tensor import Tensor
from teletensor._sharding.calls import Call, rule
from teletensor._sharding.fallback import once
from teletensor._sharding.labels import BROADCAST, Alignment, Local, Term, from_the_end
from teletensor._sharding.parts import spec_of
from teletensor._sharding.regions import even_bounds
from teletensor._sharding.resharding import concatenated
from teletensor._wire import dtypes
from teletensor._wire.errors import InvalidArgumentError

# An operand that every device needs is sent whole up to this size, and beyond it in turns.
STREAMED_BYTES = 8 << 20
_TURN_BYTES = 32 << 20  # A block is sent in two to eight turns, of this size if that allows.


def contract(
    call: Call,
    operands: Sequence[tuple[Tensor, Term | None]],
    result: Term,
    shape: Sequence[int],
    local: Local | None = None,
) -> Tensor:
    """Runs an op that sums over the labels that `result` lacks."""
    alignment = _aligned(call, operands, result, shape)

    def block(rank: int, inputs: list[Tensor], shapes: list[tuple[int, ...]]) -> Sequence[Tensor]:
        if any(0 in x.shape for x, (_, term) in zip(inputs, operands, strict=True) if term):
            return [filled(shapes[0], 0, call.dtype)]  # Some kernels refuse to sum over nothing.
        return call.run(inputs, *shapes) if local is None else local(rank, inputs, shapes)

    return alignment.run([(result, shape)], block)[0]


def _aligned(
    call: Call, operands: Sequence[tuple[Tensor, Term | None]], result: Term, shape: Sequence[int]
) -> Alignment:
    return Alignment(call, operands, (result, math.prod(shape) * call.dtype.itemsize))


def _product(call: Call, terms: Sequence[Term], result: Term) -> Tensor:
    """Runs a product. No device ever holds all of a large operand that is split."""
    sizes: dict[Hashable, int] = {}
    for x, term in zip(call.inputs, terms, strict=True):
        for label, size in zip(term, x.shape, strict=True):
            if sizes.setdefault(label, size) == 1:
                sizes[label] = size
            elif size not in (1, sizes[label]):
                shapes = " and ".join(str(each.shape) for each in call.inputs)
                raise InvalidArgumentError(f"{call.op}: the shapes {shapes} do not fit")
    operands = list(zip(call.inputs, terms, strict=True))
    alignment = _aligned(call, operands, result, [sizes[label] for label in result])
    summed = (zip(term, spec_of(x), strict=True) for x, term in operands)
    if call.dtype is dtypes.float16 and any(
        y and x not in result for its in summed for x, y in its
    ):
        return cast(_in_float32(call, tuple(sizes[label] for label in result)), call.dtype)
    for x, marked in alignment.operands:
        if marked and x.nbytes > STREAMED_BYTES and alignment.is_copied(x, marked):
            split = [(label, axes) for label, axes in zip(marked, spec_of(x), strict=True) if axes]
            lost = [each for each, _ in split if each not in (*alignment.axes, BROADCAST)]
            if lost:
                ways = call.grid._ways(sum((axes for _, axes in split), ()))
                turns = ways * min(max(x.nbytes // ways // _TURN_BYTES, 2), 8)
                return _in_turns(call, alignment, terms, result, sizes, lost[0], turns)
    return contract(call, operands, result, [sizes[label] for label in result])


def _in_float32(call: Call, shape: tuple[int, ...]) -> Tensor:
    """Runs a product widened, as a partial sum could overflow where the whole does not."""
    wide = [cast(x, dtypes.float32) for x in call.inputs]
    if call.op == "Einsum":
        return op("Einsum", wide, shape=shape, equation=call.attr("equation"))
    names = ("transpose_a", "transpose_b") if call.op == "MatMul" else ("adj_x", "adj_y")
    kernel = "MatMul" if call.op == "MatMul" else "BatchMatMulV2"
    return op(kernel, *wide, shape=shape, **{name: call.attr(name, False) for name in names})


def _in_turns(
    call: Call,
    alignment: Alignment,
    terms: Sequence[Term],
    result: Term,
    sizes: dict[Hashable, int],
    label: Hashable,
    turns: int,
) -> Tensor:
    """Runs a product on a slice of `label` at a time, and sums or joins the results."""
    bounds = even_bounds(sizes[label], min(turns, sizes[label]))

    def cut(x: Tensor, term: Term, start: int, stop: int) -> Tensor:
        for dim, each in enumerate(term):
            x = along(x, dim, start, stop) if each == label and x.shape[dim] > 1 else x
        return x

    # All are cut first, which copies nothing, so that no device's turn waits for another's work.
    slices = {
        limits: [(cut(x, term, *limits), term) for x, term in zip(call.inputs, terms, strict=True)]
        for limits in itertools.pairwise(bounds)
    }
    pieces: list[Tensor] = []
    for (start, stop), operands in slices.items():
        shape = [stop - start if each == label else sizes[each] for each in result]
        turn = Alignment(call, operands)
        turn.axes, turn.bounds = alignment.axes, alignment.bounds
        (piece,) = turn.run([(result, shape)])
        if pieces and label not in result:
            piece = op("AddV2", pieces.pop(), piece, shape=piece.shape)
        pieces.append(piece)
    return concatenated(pieces, list(result).index(label)) if label in result else pieces[0]


@rule("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3")
def _matmul(call: Call) -> Tensor | list[Tensor]:
    a, b = call.inputs
    if min(a.ndim, b.ndim) < 2:
        return once(call)
    flip_a, flip_b = ("transpose_a", "transpose_b") if call.op == "MatMul" else ("adj_x", "adj_y")
    left = [*from_the_end(a.ndim - 2), *("ki" if call.attr(flip_a) else "ik")]
    right = [*from_the_end(b.ndim - 2), *("jk" if call.attr(flip_b) else "kj")]
    if a.shape[left.index("k")] != b.shape[right.index("k")]:
        raise InvalidArgumentError(f"{call.op}: inner dimensions differ: {a.shape} and {b.shape}")
    return _product(call, [left, right], [*from_the_end(max(a.ndim, b.ndim) - 2), *"ij"])


@rule("Einsum")
def _einsum(call: Call) -> Tensor:
    equation = call.attr("equation")
    given, _, output = (equation.decode() if isinstance(equation, bytes) else equation).partition(
        "->"
    )

    def labels(term: str, rank: int) -> list[Hashable]:
        before, dots, after = term.partition("...")
        return [*before, *from_the_end(rank - len(before + after) if dots else 0), *after]

    terms = [labels(term, x.ndim) for term, x in zip(given.split(","), call.inputs, strict=True)]
    widest = max(sum(isinstance(label, int) for label in term) for term in terms)
    return _product(call, terms, labels(output, len(output) - len("...") + widest))
