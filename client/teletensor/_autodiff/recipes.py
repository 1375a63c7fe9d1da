"""TensorFlow's gradients, as lists of ops that a worker has traced for us.

When a tape records an op with a new `Key`, a worker is asked in the background to trace that op's
gradient function. Its answer, a graph, becomes a `Recipe`, which is cached. Running a recipe
dispatches its ops like any others, so an outer tape or a trace sees them.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from teletensor._autodiff.widening import with_wide_sums
from teletensor._core.device import Backend, Device
from teletensor._core.dispatch import dispatch
from teletensor._core.handle import Constant, Handle, Shape, literal
from teletensor._core.opdefs import is_list
from teletensor._core.signature import Signature
from teletensor._wire import codec, dtypes, graphs, worker_pb2 as pb
from teletensor._wire.attrs import decode_shape
from teletensor._wire.dtypes import DType

# Integer inputs with these names shape a gradient. Indices and labels are data: were they part of
# the key, every batch would need a new trace.
_STRUCTURAL = {"axis", "perm", "shape", "dims", "multiples", "paddings", "crops", "block_shape"}
_STRUCTURAL |= {"fft_length", "k", "size", "size_splits", "num_lower", "num_upper", "num_segments"}
_MAX_RECIPES = 4096


class Key(NamedTuple):
    """All that an op's recipe depends on."""

    signature: Signature
    inputs: tuple[tuple[int, Shape, Any], ...]  # Dtype code, shape, and the bytes of a constant.
    outputs: tuple[Shape, ...]
    wanted: tuple[bool, ...]  # Which inputs may need a gradient.
    present: tuple[bool, ...]  # Which outputs have one.


class _Step(NamedTuple):
    """One op of a recipe, with the numbers of the values that it takes and gives."""

    signature: Signature
    inputs: list[int]
    outputs: range
    shapes: list[Shape]
    # The forward op's input whose gradient it makes, or else whose shape it gives.
    like: int | None


class Recipe:
    """The ops that compute one op's gradient.

    Its values are numbered: the op's inputs, its outputs, the gradients that are present, and then
    the recipe's own. `uses` has the numbers of those that it reads.
    """

    def __init__(self, context: Backend, key: Key, graph: pb.Graph) -> None:
        self._results = list(graph.results)  # Each input's gradient, or -1 if it has none.
        self._steps: list[_Step] = []
        self._values: list[Any] = []
        # A gradient has its input's shape, which TensorFlow cannot always infer.
        input_shapes = [shape for _code, shape, _data in key.inputs]
        promised = dict(zip(self._results, input_shapes, strict=True))
        for node in graph.nodes:
            outputs = range(len(self._values), len(self._values) + len(node.outputs))
            self._values += [None] * len(outputs)
            if node.op == "Const":
                self._values[-1] = literal(*graphs.constant_value(node))
            elif node.op != "Placeholder":
                shapes = [
                    decode_shape(each.shape) if promised.get(number) is None else promised[number]
                    for number, each in zip(outputs, node.outputs, strict=True)
                ]
                like = None
                if outputs and outputs[0] in self._results:
                    like = self._results.index(outputs[0])
                elif outputs and shapes[0] in input_shapes:
                    like = input_shapes.index(shapes[0])
                signature = context.catalog.signature(node)
                self._steps.append(_Step(signature, list(node.inputs), outputs, shapes, like))
        self.uses = {number for step in self._steps for number in step.inputs} | set(self._results)
        self._plans: dict[tuple[bool, ...], list[_Step]] = {}

    def run(
        self, arguments: list[Any], needed: tuple[bool, ...], device: Device, homes: list[Any]
    ) -> list[Any]:
        """Queues the ops, and returns a gradient or None for each of the op's inputs.

        `arguments` are the first of its values, and `needed` says which gradients to compute.
        `homes` are those of the op's inputs.
        """
        values = arguments + self._values[len(arguments) :]
        steps = self._plans.get(needed) or self._plan(needed)
        for signature, inputs, outputs, shapes, like in steps:
            where = device
            if like is not None and device._divides_work and (home := homes[like]) is not None:
                # Or the gradient of a sum, say, would be made whole on each worker, and then cut.
                where = home if home._whole is device else device
            made = dispatch(signature, [values[number] for number in inputs], shapes, where)
            values[outputs.start : outputs.stop] = made
        return [
            values[n] if n >= 0 and use else None
            for n, use in zip(self._results, needed, strict=True)
        ]

    def _plan(self, needed: tuple[bool, ...]) -> list[_Step]:
        """Picks the steps that the `needed` gradients depend on, and remembers them."""
        live = {number for number, use in zip(self._results, needed, strict=True) if use}
        steps: list[_Step] = []
        for step in reversed(self._steps):
            if not live.isdisjoint(step.outputs):
                steps.insert(0, step)
                live.update(step.inputs)
        self._plans[needed] = steps
        return steps


_recipes: dict[Key, Recipe] = {}
# The keys that have been asked for, each with the records that are waiting to drop what they can.
_awaited: dict[Key, list["weakref.WeakMethod[Callable[[Recipe], None]]"]] = {}
_lock = threading.Lock()


def describe_inputs(
    context: Backend, signature: Signature, inputs: Sequence[Handle]
) -> tuple[tuple[int, Shape, Any], ...]:
    """Describes an op's inputs for a `Key`, with the values of those that shape the gradient.

    The descriptions are bare tuples, as a tape makes them for every op.
    """
    described: list[tuple[int, Shape, Any]] = [
        (each.dtype._code, each.shape, None) for each in inputs
    ]
    for index, handle in enumerate(inputs):
        if handle.value is not None and handle.dtype._kind == "int":
            args = context.catalog[signature.op].inputs
            # Structural inputs come after any list, so count from the back if there is one.
            position = index - len(inputs) if any(map(is_list, args)) else index
            if position >= -len(args) and args[position].name in _STRUCTURAL:
                if type(handle) is Constant:
                    _code, _shape, data = handle.ref
                else:
                    data = handle.value.tobytes()
                described[index] = (handle.dtype._code, handle.shape, data)
    return tuple(described)


def when_known(context: Backend, key: Key, then: Any) -> None:
    """Calls the bound method `then` with the recipe, now or once a worker has described it."""
    recipe = _recipes.get(key)
    if recipe is not None:
        then(recipe)
        return
    with _lock:
        asked = key in _awaited
        _awaited.setdefault(key, []).append(weakref.WeakMethod(then))

    def arrived(answer: pb.Answer) -> None:
        if answer.value.HasField("error"):  # It matters only if the gradient is asked for.
            _awaited.pop(key, None)
        else:
            _add_recipe(context, key, answer.graph)

    if not asked:
        context.analyze_later(_gradient_task(key), arrived)


def recipe_for(context: Backend, key: Key) -> Recipe:
    """Returns the recipe for `key`, and waits for a worker to trace it if it is not cached."""
    return _recipes.get(key) or _add_recipe(
        context, key, context.analyze(_gradient_task(key)).graph
    )


def _add_recipe(context: Backend, key: Key, graph: pb.Graph) -> Recipe:
    """Makes a recipe of a worker's answer, caches it, and tells the records that wait for it."""
    recipe = Recipe(context, key, with_wide_sums(graph))
    with _lock:
        if len(_recipes) >= _MAX_RECIPES:
            del _recipes[next(iter(_recipes))]
        _recipes[key] = recipe
        waiting = _awaited.pop(key, [])
    for reference in waiting:
        if then := reference():
            then(recipe)
    return recipe


def _gradient_task(key: Key) -> pb.GraphTask:
    """Makes the message that asks a worker to trace the gradient."""

    def input_node(dtype: DType, shape: Any, data: bytes | None) -> pb.Node:
        if data is None:
            return graphs.placeholder_node(dtype, shape)
        return graphs.constant_node(codec.decode(data, dtype, shape), dtype)

    nodes = [input_node(dtypes.from_code(code), shape, data) for code, shape, data in key.inputs]
    outputs = list(map(graphs.tensor_type, key.signature.outputs, key.outputs))
    forward = graphs.one_op(nodes, key.signature.op, key.signature.message.attrs, outputs)
    return pb.GraphTask(
        gradient=pb.GradientTask(forward=forward, wanted=key.wanted, present=key.present)
    )
