"""`tt.remat`: keeps a function's inputs for its gradient, in place of its intermediates."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from teletensor._array.rules.ops import known_shape, ops
from teletensor._array.variable import Variable, value_of
from teletensor._autodiff.rules import is_differentiable, stop_gradient, with_gradient
from teletensor._autodiff.tape import GradientTape
from teletensor._core.handle import Handle
from teletensor._core.nest import flatten, map_leaves
from teletensor._core.scope import scoped
from teletensor._core.tensor import Tensor, wrap
from teletensor._tracing.program import Program, free_handles, has_effect, subprograms
from teletensor._tracing.trace import Node, Trace, current_trace
from teletensor._wire import dtypes
from teletensor._wire.errors import InvalidTypeError, UnimplementedError


class _Forward:
    """Runs a program so that no tape records it, and works out how to run it again.

    What depends on state cannot be repeated: reads of variables, random draws and updates. Those
    ops' results are kept, with the program's inputs, and the ops are left out of the second run.
    """

    def __init__(self, program: Program, given: Sequence[Handle]) -> None:
        self.kept: dict[Handle, Tensor] = {}  # By what the second run calls it.
        self._values: dict[Handle, Handle] = {}
        self._nodes: list[Node] = []
        self._has_stateful_control = False
        for name, value in zip(program.arguments, given, strict=True):
            self._keep(name, value)
        for value in free_handles(program.nodes, program.results, program.arguments):
            if value.dtype is not dtypes.resource:
                self._keep(value, value)
        last_uses = {each: node for node in program.nodes for each in node.inputs}
        results = set(program.results)
        for node in program.nodes:
            self._run(node)
            for each in node.inputs:
                if last_uses[each] is node and each not in results:
                    self._values.pop(each, None)
        self.results = [wrap(self._values.get(each, each)) for each in program.results]
        self._again = Program(list(self.kept), self._nodes, program.results)

    def _keep(self, name: Handle, value: Handle) -> None:
        kept = self.kept[name] = wrap(value)
        self._values[name] = (
            stop_gradient(kept) if is_differentiable(kept.dtype) else kept
        )._handle

    def _run(self, node: Node) -> None:
        is_control = bool(subprograms(node.signature))
        takes_state = any(each.dtype is dtypes.resource for each in node.inputs)
        is_repeated = not has_effect(node) and (is_control or not takes_state)
        if is_repeated and takes_state:  # A branch or loop can take a value for a variable.
            inputs = [self._read(x) if hasattr(x, "variable") else x for x in node.inputs]
            node = dataclasses.replace(node, inputs=inputs)
        names = [each for each in dict.fromkeys(node.inputs) if each in self._values]
        # A custom gradient of this run is never called, so it needs none of the other values.
        made = Program(names, [node], node.outputs).replay([self._values[x] for x in names])
        if is_repeated:
            self._nodes.append(node)
            self._values.update(zip(node.outputs, made, strict=True))
            return
        self._has_stateful_control |= is_control and any(is_differentiable(x.dtype) for x in made)
        for name, value in zip(node.outputs, made, strict=True):
            self._keep(name, value)

    def _read(self, resource: Handle) -> Handle:
        value = value_of(resource)
        self._keep(value, value)
        return value

    def gradient(self, *incoming: Tensor) -> list[Tensor | None]:
        """Runs the program again under a tape, and returns the gradient of each kept value."""
        if self._has_stateful_control:
            raise UnimplementedError(
                "remat: cannot differentiate a branch or loop that assigns to a variable or draws "
                "random numbers; do that outside it"
            )
        # Tied to the gradients, or TensorFlow would merge this run with the first.
        tied = [*self.kept.values(), *incoming]
        sources = ops("IdentityN", tied, shapes=list(map(known_shape, tied)))[: len(self.kept)]
        with GradientTape() as tape:
            tape.watch(sources)
            results = self._again.replay([each._handle for each in sources])
        return list(tape.gradient(list(map(wrap, results)), sources, list(incoming)))


def remat(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function with the same results and gradients, that needs less memory for those.

    A tape keeps only its inputs, and runs its ops again for the gradient. Random draws are the same
    both times, and variables are updated once. Each call traces `function`, as `tt.function` would.
    """
    if not callable(function):
        raise InvalidTypeError(f"remat: {function!r:.60} is not callable")

    @wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        trace, given, arguments = Trace(current_trace()), [], []

        def symbolic(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor) or isinstance(leaf, Variable):
                return leaf
            given.append(handle := leaf._handle)
            arguments.append(trace.argument(handle.home, handle.dtype, leaf.shape))
            return wrap(arguments[-1])

        args, kwargs = map_leaves(symbolic, (args, kwargs))
        with scoped(handler=trace):
            returned, structure = flatten(function(*args, **kwargs))
            tensors = [each for each in returned if isinstance(each, Tensor)]
            results = [trace.admit(each._handle.current(), each.device) for each in tensors]
        forward = _Forward(Program(arguments, trace.nodes, results), given)
        made, forward.results = forward.results, []
        if made:
            made = with_gradient(made, list(forward.kept.values()), forward.gradient)
        left = iter(made)
        return structure.fill(next(left) if isinstance(x, Tensor) else x for x in returned)

    return run
