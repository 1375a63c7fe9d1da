"""The gradient of a traced `fori_loop` or `scan`, which is two more such loops.

The first runs the turns again, and keeps each one's carry. The second goes the other way, and
pulls the gradient back through each turn. Two things keep the cost linear in the number of turns.
A carry is kept only if the second loop reads it, which it does not for an array that merely
collects results. And where a turn reads a part of a captured tensor, only that part of the
tensor's gradient is added to.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from teletensor._array.creation import zeros_like
from teletensor._array.positions import position
from teletensor._array.rules.ops import cast, goes_to_xla, known_shape, op
from teletensor._array.rules.promotion import widened
from teletensor._array.rules.sizes import with_axis
from teletensor._array.slicing import slice_updated
from teletensor._autodiff.rules import ForwardOp, is_differentiable
from teletensor._autodiff.tape import GradientTape
from teletensor._core.device import Device
from teletensor._core.dispatch import current_handler
from teletensor._core.handle import Handle, Shape
from teletensor._core.handler import Handler
from teletensor._core.scope import scoped
from teletensor._core.signature import Signature
from teletensor._core.tensor import Tensor, wrap
from teletensor._tracing.control_gradients import check_repeatable, save_variables
from teletensor._tracing.program import Program
from teletensor._tracing.trace import Trace, current_trace
from teletensor._tracing.turns import Tensors, Turn

Loop = Callable[..., tuple[Tensors, Tensors]]
Gradients = list[Tensor | None]


class _Read(NamedTuple):
    """A part that a turn took from a captured tensor."""

    whole: Handle
    signature: Signature
    where: Tensors  # The op's other inputs.
    part: Tensor

    def added(self, total: Tensor, gradient: Tensor) -> Tensor:
        """Returns `total`, the gradient of the whole, with this part's `gradient` added."""
        if 0 in (known_shape(gradient) or ()):
            return total
        if self.signature.op == "StridedSlice":
            masks: Any = {k: v for k, v in self.signature.attrs.items() if k.endswith("_mask")}
            old = op("StridedSlice", total, *self.where, shape=known_shape(gradient), **masks)
            return slice_updated(total, tuple(self.where), old + gradient, **masks)
        table = self.where[0] if self.signature.op == "GatherNd" else with_axis(self.where[0], -1)
        if table.ndim == 1:
            table, gradient = with_axis(table, 0), with_axis(gradient, 0)
        # They do the same, but the first works in place only under XLA, and the second without.
        kernel = "TensorScatterAdd" if goes_to_xla() else "ScatterNdNonAliasingAdd"
        return op(kernel, total, table, gradient, shape=known_shape(total))


class _PartReads(Handler):
    """Makes the parts that are read from `wholes` into sources of their own for `tape`."""

    def __init__(self, tape: GradientTape, wholes: Tensors) -> None:
        super().__init__(current_handler())
        self.reads: list[_Read] = []
        self._tape, self._wholes = tape, {each._handle for each in wholes}

    def run(
        self,
        signature: Signature,
        inputs: Sequence[Handle],
        shapes: Sequence[Shape],
        device: Device | str | None,
    ) -> Sequence[Handle]:
        if not (inputs and inputs[0] in self._wholes and self._takes_part(signature, inputs)):
            return super().run(signature, inputs, shapes, device)
        with self._tape.stop_recording():
            (part,) = super().run(signature, inputs, shapes, device)
        self.reads.append(_Read(inputs[0], signature, list(map(wrap, inputs[1:])), wrap(part)))
        self._tape.watch(self.reads[-1].part)
        return (part,)

    def _takes_part(self, signature: Signature, inputs: Sequence[Handle]) -> bool:
        """Whether the op is a slice or gather whose gradient `_Read.added` can add in place."""
        if signature.op == "StridedSlice":
            # XLA takes no steps in a write.
            return not self.lowering.for_xla and bool(inputs[0].shape)
        if signature.op not in ("GatherNd", "GatherV2") or inputs[1].shape is None:
            return False
        if signature.op == "GatherNd":
            return True
        return inputs[2].value == 0 and not signature.attrs.get("batch_dims")


class _Backward(NamedTuple):
    """One turn of the second loop.

    It takes the turn's arguments, the gradients of its results and the captures' totals. It gives
    the gradients of the carry, the new totals and the gradients of the rows.
    """

    program: Program
    kept: list[int]  # The carries that it reads.


def _float_positions(items: Sequence[Any]) -> list[int]:
    return [i for i, each in enumerate(items) if is_differentiable(each.dtype)]


def _picked(items: Sequence[Any], places: list[int]) -> list[Any]:
    return [items[i] for i in places]


def _trace_backward(turn: Turn, captures: Tensors, given: list[int], totals: Tensors) -> _Backward:
    """Traces one turn of the second loop. `given` lists the results that have gradients."""
    trace = Trace(current_trace())
    own = turn.program.arguments[: 1 + turn.carried + turn.scanned]
    results = _picked(turn.program.results, given)
    home: Any = own[0].device

    def arguments(like: Sequence[Any]) -> Tensors:
        handles = (getattr(each, "_handle", each) for each in like)
        return [wrap(trace.argument(x.device or home, x.dtype, x.shape)) for x in handles]

    inputs, incoming, sums = arguments([*own, *captures]), arguments(results), arguments(totals)
    handles = [each._handle for each in (*inputs, *incoming, *sums)]
    carry, rows, captures = turn.split(inputs[1:])
    watched = [_picked(each, _float_positions(each)) for each in (carry, rows, captures)]
    float_carry, float_rows, float_captures = watched
    with scoped(handler=trace):
        with GradientTape() as tape:
            tape.watch(watched)
            reader = _PartReads(tape, float_captures)
            with scoped(handler=reader):
                after, ys = turn.run(inputs[0], carry, rows, captures)
        sources = [*watched, [each.part for each in reader.reads]]
        targets = _picked([*after, *ys], given)
        of_carry, of_rows, of_captures, of_parts = tape.gradient(targets, sources, incoming)
        for place, (whole, gradient) in enumerate(zip(float_captures, of_captures, strict=True)):
            if gradient is not None:
                sums[place] = sums[place] + widened(gradient)
            for read, part in zip(reader.reads, of_parts, strict=True):
                if read.whole is whole._handle and part is not None:
                    sums[place] = read.added(sums[place], widened(part))
        of_carry = _or_zeros(of_carry, float_carry)
        of_rows = _or_zeros(of_rows, float_rows)
    made = [each._handle for each in (*of_carry, *sums, *of_rows)]
    program = Program(handles, trace.nodes, made).pruned()
    used = {each for node in program.nodes for each in node.inputs}.union(made)
    return _Backward(program, [i for i, each in enumerate(carry) if each._handle in used])


def _or_zeros(gradients: Gradients, like: Tensors) -> Tensors:
    return [zeros_like(x) if g is None else g for g, x in zip(gradients, like, strict=True)]


def _spread(like: Tensors, found: Tensors) -> Gradients:
    """Returns a gradient or None for each of `like`, given the gradients of its floats."""
    by_place = dict(zip(_float_positions(like), found, strict=True))
    return [cast(by_place[i], x.dtype) if i in by_place else None for i, x in enumerate(like)]


def loop_gradient(loop: Loop, turn: Turn, inputs: Sequence[Handle]) -> Callable[..., Gradients]:
    """Makes the gradient function of a traced loop, whose op has `inputs`.

    `loop` is `run_loop`, which is an argument since its module imports this one.
    """
    _, _, captured = turn.split(inputs[2:])  # The first two are the bounds.
    with_saved_values = save_variables(captured)

    def gradient(forward: ForwardOp, *given: Tensor | None) -> Gradients:
        check_repeatable("fori_loop or scan", turn.program)
        lower, upper, *rest = with_saved_values(forward.inputs)
        bounds = position(lower), position(upper)
        carry, xs, captures = turn.split(rest)
        floats = _float_positions(carry)
        with_rows = [i for i in range(turn.carried, len(given)) if given[i] is not None]
        # A capture's gradient is a sum over the turns, for which 16 bits are too few.
        totals = [
            widened(zeros_like(each)) for each in _picked(captures, _float_positions(captures))
        ]
        backward = _trace_backward(turn, captures, floats + with_rows, totals)

        def record(count: Tensor, values: Tensors, rows: Tensors) -> tuple[Tensors, Tensors]:
            after, _ = turn.run(count, values, rows, captures)
            return after, _picked(values, backward.kept)

        def unwind(count: Tensor, sums: Tensors, rows: Tensors) -> tuple[Tensors, Tensors]:
            remaining = iter(rows)
            values = [next(remaining) if i in backward.kept else x for i, x in enumerate(carry)]
            scanned = [next(remaining) for _ in xs]
            incoming = [*sums[: len(floats)], *remaining, *sums[len(floats) :]]
            taken = (count, *values, *scanned, *captures, *incoming)
            made = list(map(wrap, backward.program.replay([each._handle for each in taken])))
            return made[: len(sums)], made[len(sums) :]

        kept: Tensors = []
        if backward.kept:
            _, kept = loop(*bounds, record, carry, xs, reverse=turn.reverse)
        last = _or_zeros(_picked(given, floats), _picked(carry, floats))
        scanned = [*kept, *xs, *_picked(given, with_rows)]
        sums, of_xs = loop(*bounds, unwind, [*last, *totals], scanned, reverse=not turn.reverse)
        of_carry, totals = sums[: len(floats)], sums[len(floats) :]
        found = _spread(carry, of_carry) + _spread(xs, of_xs) + _spread(captures, totals)
        return [None, None, *found]

    return gradient
