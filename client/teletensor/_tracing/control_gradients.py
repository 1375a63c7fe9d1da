"""Gradients of traced branches and loops. They run the forward ops again, under a tape."""

from collections.abc import Callable, Sequence
from typing import Any

from teletensor._array.creation import zeros_like
from teletensor._array.rules.ops import cast, constant, known_shape, op, ops
from teletensor._array.rules.promotion import widened
from teletensor._array.variable import value_of
from teletensor._autodiff.rules import ForwardOp, is_differentiable, with_gradient
from teletensor._autodiff.tape import GradientTape
from teletensor._core.dispatch import current_handler
from teletensor._core.handle import Handle
from teletensor._core.tensor import Tensor, wrap
from teletensor._tracing.program import Program
from teletensor._tracing.trace import current_trace
from teletensor._wire import dtypes
from teletensor._wire.errors import UnimplementedError


def _float_positions(tensors: Sequence[Tensor]) -> list[int]:
    return [i for i, x in enumerate(tensors) if is_differentiable(x.dtype)]


def save_variables(captures: Sequence[Handle]) -> Callable[[Sequence[Tensor]], list[Tensor]]:
    """Reads the variables among `captures`, for a gradient that will run the ops again later.

    Returns a function that takes inputs which end with those captures, and puts each saved value in
    its variable's place. With no tape, nothing is read.
    """
    taped = current_handler() is not current_trace()  # Only a tape can stand inside the trace.
    values = [wrap(value_of(x)) if taped and hasattr(x, "variable") else None for x in captures]

    def replace(inputs: Sequence[Tensor]) -> list[Tensor]:
        padded = [None] * (len(inputs) - len(values)) + values
        return [x if value is None else value for x, value in zip(inputs, padded, strict=True)]

    return replace


def _run(program: Program, inputs: Sequence[Tensor]) -> list[Tensor]:
    return list(map(wrap, program.replay([each._handle for each in inputs])))


def _pull_back(
    program: Program, inputs: Sequence[Tensor], incoming: dict[int, Tensor]
) -> list[Tensor]:
    """Runs `program` under a tape, and returns the gradients of its float inputs.

    `incoming` has the gradients of some of its results, by position.
    """
    given = list(inputs)
    for i in _float_positions(inputs):
        given[i] = op("Identity", inputs[i], shape=known_shape(inputs[i]))  # Two may be one value.
    sources = [given[i] for i in _float_positions(inputs)]
    with GradientTape() as tape:
        tape.watch(sources)
        results = _run(program, given)
    found = tape.gradient([results[i] for i in incoming], sources, list(incoming.values()))
    return [zeros_like(x) if each is None else each for each, x in zip(found, sources, strict=True)]


def check_repeatable(name: str, *programs: Program) -> None:
    """Raises if a program has effects, which running it again for a gradient would repeat."""
    if any(program.has_effect for program in programs):
        raise UnimplementedError(
            f"cannot differentiate a traced {name} that assigns to a variable or draws random "
            "numbers; do that outside it"
        )


def _spread(count: int, positions: list[int], found: Sequence[Tensor]) -> list[Tensor | None]:
    """Makes a list of `count` with `found` at `positions`, and None elsewhere."""
    by_position = dict(zip(positions, found, strict=True))
    return [by_position.get(i) for i in range(count)]


def cond_gradient(cond: Callable[..., Any], first: Program, second: Program) -> Callable[..., Any]:
    """Makes the gradient function of an `If`, which is another `cond`.

    `cond` is an argument since its module imports this one.
    """
    with_saved_values = save_variables(first.arguments)

    def gradient(forward: ForwardOp, *given: Tensor | None) -> list[Tensor | None]:
        check_repeatable("cond", first, second)
        flag, *inputs = with_saved_values(forward.inputs)
        incoming = {i: each for i, each in enumerate(given) if each is not None}
        found = cond(
            flag,
            lambda: _pull_back(first, inputs, incoming),
            lambda: _pull_back(second, inputs, incoming),
        )
        return [None, *_spread(len(inputs), _float_positions(inputs), found)]

    return gradient


def while_gradient(
    loop: Callable[..., Any], test: Program, step: Program, count: int
) -> Callable[..., Any]:
    """Makes the gradient function of a `While` that has `count` loop variables.

    It is two loops, which `loop` runs. The first repeats the turns, and pushes each one's values
    onto stacks. The second pops them, and pulls the gradient back through each turn.
    """
    with_saved_values = save_variables(step.arguments[count:])

    def gradient(forward: ForwardOp, *given: Tensor | None) -> list[Tensor | None]:
        check_repeatable("while_loop", test, step)
        inputs = with_saved_values(forward.inputs)
        start, captures = inputs[:count], inputs[count:]
        positions = _float_positions(inputs)
        carried = [i for i in positions if i < count]
        any_shape = constant(-1, dtypes.int32)

        def record(turns: Tensor, stacks: list[Tensor], values: list[Tensor]) -> Any:
            pushed = [
                op("TensorListPushBack", *pair, shape=())
                for pair in zip(stacks, values, strict=True)
            ]
            return turns + 1, pushed, _run(step, [*values, *captures])[:count]

        def unwind(turns: Tensor, stacks: list[Tensor], sums: list[Tensor]) -> Any:
            popped = [
                ops(
                    "TensorListPopBack",
                    stack,
                    any_shape,
                    shapes=[(), known_shape(x)],
                    element_dtype=x.dtype,
                )
                for stack, x in zip(stacks, start, strict=True)
            ]
            values = [value for _, value in popped]
            found = _pull_back(step, [*values, *captures], dict(zip(carried, sums, strict=False)))
            totals = [
                new if i < count else old + widened(new)
                for i, old, new in zip(positions, sums, found, strict=True)
            ]
            return turns - 1, [stack for stack, _ in popped], totals

        empty = [
            op("EmptyTensorList", any_shape, any_shape, shape=(), element_dtype=x.dtype)
            for x in start
        ]
        turns, stacks, _ = loop(
            lambda turns, stacks, values: _run(test, [*values, *captures])[0],
            record,
            (0, empty, start),
        )
        sums = [zeros_like(inputs[i]) if (each := given[i]) is None else each for i in positions]
        # A capture's gradient is a sum over the turns, for which 16 bits are too few.
        sums = [x if i < count else widened(x) for i, x in zip(positions, sums, strict=True)]
        _, _, found = loop(lambda turns, *_: turns > 0, unwind, (turns, stacks, sums))
        found = [cast(x, inputs[i].dtype) for i, x in zip(positions, found, strict=True)]
        # The stacks hide the inputs from an outer tape, which must not take that for a zero.
        hidden = [inputs[i] for i in positions]
        return _spread(len(inputs), positions, with_gradient(found, hidden, _no_second_derivative))

    return gradient


def _no_second_derivative(*_: Tensor) -> Sequence[Any]:
    raise UnimplementedError("cannot take a second derivative of a traced while_loop")
