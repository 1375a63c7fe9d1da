"""Rules for branches and loops, where the examples may go different ways.

An example that does not take a branch, or has left a loop, is given the inputs of one that does. So
it can cause neither an error nor a NaN in a gradient, and its result is dropped.
"""

from functools import partial

from teletensor._array import reductions
from teletensor._array.positions import position
from teletensor._array.rules.broadcasting import select
from teletensor._array.rules.shapes import is_partly_unknown
from teletensor._array.rules.sizes import filled, iota, moved
from teletensor._array.slicing import gathered
from teletensor._core.tensor import Tensor, wrap
from teletensor._tracing.control import cond, loop_variable_count, while_loop
from teletensor._tracing.counted import LoopProgram, run_loop
from teletensor._tracing.program import Program, subprograms
from teletensor._tracing.turns import Tensors
from teletensor._transforms.batching import mapped
from teletensor._transforms.calls import Call, NoRuleError, rule
from teletensor._wire.graphs import CALL


def _replayed(call: Call, program: Program, inputs: Tensors, batched: list[bool]) -> Tensors:
    def replay(examples: Tensors) -> Tensors:
        return list(map(wrap, program.replay([each._handle for each in examples])))

    return mapped(replay, inputs, batched, call.size)


def _replayed_for(
    active: Tensor, call: Call, program: Program, inputs: Tensors, batched: list[bool]
) -> Tensors:
    """Runs a program for the `active` examples, of which there must be one."""
    stand_ins = select(active, iota(call.size), reductions.argmax(active))
    pairs = zip(inputs, batched, strict=True)
    inputs = [gathered(x, stand_ins, 0) if is_batched else x for x, is_batched in pairs]
    return _replayed(call, program, inputs, batched)


def _chosen(flags: Tensor, first: Tensors, second: Tensors) -> Tensors:
    """Takes each example's results from `first` where its flag is set, and else from `second`."""
    return [
        select(flags[(..., *[None] * (a.ndim - 1))], a, b)
        for a, b in zip(first, second, strict=True)
    ]


@rule("If")
def _branch(call: Call) -> Tensors:
    (flags, *inputs), (differs, *batched) = call.inputs, call.batched
    first, second = subprograms(call.signature)
    if not differs:
        return list(
            cond(
                flags,
                lambda: _replayed(call, first, inputs, batched),
                lambda: _replayed(call, second, inputs, batched),
            )
        )
    if any(map(is_partly_unknown, call.shapes)):
        raise NoRuleError

    def unused() -> Tensors:
        pairs = zip(call.shapes, call.signature.outputs, strict=True)
        return [filled([call.size, *(shape or ())], 0, dtype) for shape, dtype in pairs]

    def side(active: Tensor, program: Program) -> Tensors:
        taken = partial(_replayed_for, active, call, program, inputs, batched)
        return list(cond(reductions.any(active), taken, unused))

    return _chosen(flags, side(flags, first), side(~flags, second))


@rule("While")
def _while(call: Call) -> Tensors:
    test, step = subprograms(call.signature)
    count = loop_variable_count(test, step)
    if any(each.dtype._kind == "opaque" for each in call.inputs[:count]):
        raise NoRuleError
    captures, batched = call.inputs[count:], [True] * count + call.batched[count:]
    step = Program(step.arguments, step.nodes, step.results[:count])

    def advance(active: Tensor, values: Tensors) -> tuple[Tensor, Tensors]:
        after = _replayed_for(active, call, step, [*values, *captures], batched)
        values = _chosen(active, after, values)
        return active & _replayed(call, test, [*values, *captures], batched)[0], values

    start = list(map(call.for_all, range(count)))
    (active,) = _replayed(call, test, [*start, *captures], batched)
    _, last = while_loop(lambda active, _: reductions.any(active), advance, (active, start))
    return [*last, *captures]


@rule(CALL)
def _counted_loop(call: Call) -> Tensors:
    """The loop stays one loop, whose carry and rows are batches."""
    (loop,) = subprograms(call.signature)
    assert isinstance(loop, LoopProgram)
    bounds, turn = [position(call.shared(each)) for each in (0, 1)], loop.turn
    carried, scanned, captured = turn.split(range(2, len(call.inputs)))
    xs = [moved(call.inputs[n], 0, 1) if call.batched[n] else call.inputs[n] for n in scanned]
    captures = [call.inputs[each] for each in captured]
    batched = [False, *[True] * len(carried), *(call.batched[n] for n in (*scanned, *captured))]

    def step(count: Tensor, carry: Tensors, rows: Tensors) -> tuple[Tensors, Tensors]:
        results = _replayed(call, turn.program, [count, *carry, *rows, *captures], batched)
        return results[: turn.carried], results[turn.carried :]

    first = list(map(call.for_all, carried))
    last, ys = run_loop(bounds[0], bounds[1], step, first, xs, reverse=turn.reverse)
    return [*last, *(moved(each, 0, 1) for each in ys)]
