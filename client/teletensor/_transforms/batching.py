"""The handler that runs each op for a whole batch of examples."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from teletensor._array.rules.conversion import as_tensor
from teletensor._array.rules.ops import cast, op
from teletensor._array.rules.sizes import Size, expanded, sizes, vector
from teletensor._autodiff.rules import ForwardOp
from teletensor._core.device import Device
from teletensor._core.dispatch import EAGER, current_handler, dispatch
from teletensor._core.handle import Handle, Shape, Symbol
from teletensor._core.placement import place
from teletensor._core.scope import scoped
from teletensor._core.signature import Signature
from teletensor._core.tensor import Tensor, snapshot, wrap
from teletensor._tracing.counted import run_loop
from teletensor._tracing.program import CONTROL_OPS, draws, subprograms
from teletensor._tracing.trace import SymbolOwner, current_trace
from teletensor._tracing.turns import Tensors
from teletensor._transforms.calls import Call, NoRuleError, rules
from teletensor._wire import dtypes
from teletensor._wire.errors import InvalidArgumentError

_NAME = "a mapped tensor"


class Batching(SymbolOwner):
    """Stands a symbol for one example in for each batch, and runs the symbols' ops on the batches.

    Ops with no such input are passed on, and so run once for all examples.
    """

    def __init__(self, size: Size) -> None:
        super().__init__(current_handler(), current_trace(), strict=False)
        self.size = size
        self._batches: weakref.WeakKeyDictionary[Handle, Handle] = weakref.WeakKeyDictionary()

    def example_of(self, batch: Tensor) -> Tensor:
        """Returns a symbol that stands for each element along the first axis of `batch`."""
        handle = batch._handle.current()
        device = handle.device or place(_NAME, (), None)
        if handle.shape is None and not isinstance(handle, Symbol):
            device._context.learn_shape(handle)  # Rules need the rank.
        shape = None if handle.shape is None else handle.shape[1:]
        symbol = Symbol(self.token, _NAME, device, handle.dtype, shape)
        self._batches[symbol] = handle
        return wrap(symbol)

    def is_example(self, x: Tensor) -> bool:
        return x._handle in self._batches

    def batch_of(self, example: Tensor) -> Tensor:
        """Returns all the examples' values of a tensor. Call it outside this handler."""
        batch = self._batches.get(example._handle)
        return wrap(batch) if batch else expanded(example, [self.size, *sizes(example)])

    def run(
        self,
        signature: Signature,
        inputs: Sequence[Handle],
        shapes: Sequence[Shape],
        device: Device | str | None,
    ) -> Sequence[Handle]:
        batched = [each in self._batches for each in inputs]
        is_control = signature.op in CONTROL_OPS
        # Each example draws its own random numbers, as it would in a loop.
        may_draw = draws(signature.op) or any(each.has_effect for each in _programs(signature))
        if not (any(batched) or may_draw or is_control):
            return super().run(signature, inputs, shapes, device)
        with scoped(handler=None if self.outer is EAGER else self.outer, device=device):
            if not (any(batched) or may_draw):
                return CONTROL_OPS[signature.op](signature, list(inputs))
            real = [wrap(self._batches.get(each, each)) for each in inputs]
            call = Call(signature, real, batched, shapes, self.size)
            if signature.op in ("Shape", "ShapeN"):
                return [_shape_of_example(call, n)._handle for n in range(len(inputs))]
            results = self._run_batched(call)
            # A `While` gives its captures back, as they came.
            given = {id(x): own for x, own in zip(real, inputs, strict=True) if is_control}
            return [given.get(id(x)) or self.example_of(x)._handle for x in results]

    def _run_batched(self, call: Call) -> Sequence[Tensor]:
        takes_variable = any(each.dtype is dtypes.resource for each in call.inputs)
        if takes_variable and not call.signature.outputs and call.op not in CONTROL_OPS:
            raise InvalidArgumentError(
                "vmap: the function updates a variable with a value that differs between examples; "
                "return the value, and update the variable outside"
            )
        if call.op == "IdentityN" and call.signature.gradient is not None:
            return self._with_batched_gradient(call)
        if call.op in rules and call.signature.driver is None:
            try:
                return rules[call.op](call)
            except NoRuleError:
                pass
        return _one_by_one(call)

    def _with_batched_gradient(self, call: Call) -> list[Tensor]:
        """Runs an op that carries a custom gradient, which was written for one example."""
        own = call.signature

        def gradient(forward: ForwardOp, *incoming: Tensor | None) -> list[Tensor | None]:
            # The rule may close over this handler's symbols.
            again = Batching(self.size)
            again.token, again._batches = self.token, self._batches
            again.visible |= self.visible
            inputs, outputs = (
                list(map(again.example_of, x)) for x in (forward.inputs, forward.outputs)
            )
            given = [None if each is None else again.example_of(each) for each in incoming]
            with scoped(handler=again):
                found = own.gradient(ForwardOp(own.op, inputs, outputs, forward.attrs), *given)
                found = [None if each is None else as_tensor(each) for each in found]
            return [None if each is None else again.batch_of(each) for each in found]

        signature = Signature(own.op, own.attrs, len(call.inputs), own.outputs, gradient=gradient)
        handles = [call.for_all(index)._handle for index in range(len(call.inputs))]
        return list(map(wrap, dispatch(signature, handles, call.batched_shapes)))

    def check_write(self, handle: Handle) -> None:
        if handle not in self._batches:
            super().check_write(handle)

    def may_update_view(self, view: Handle, base: Handle) -> bool:
        return view in self._batches or base in self._batches or super().may_update_view(view, base)


def _programs(signature: Signature) -> list[Any]:
    return subprograms(signature) if signature.op in CONTROL_OPS else []


def _shape_of_example(call: Call, index: int) -> Tensor:
    """Returns the shape of one example of an input, which is the same for all."""
    dims = sizes(call.inputs[index])[call.batched[index] :]
    result = cast(vector(dims), call.signature.outputs[index])
    return op("Identity", result, shape=(len(dims),))


def _one_by_one(call: Call) -> Tensors:
    """Runs an op that has no rule once for each example."""

    def step(_count: Tensor, _carry: Tensors, rows: Tensors) -> tuple[Tensors, Tensors]:
        left = iter(rows)
        pairs = zip(call.inputs, call.batched, strict=True)
        inputs = [(next(left) if is_batched else x)._handle for x, is_batched in pairs]
        if call.op in CONTROL_OPS:
            return [], list(map(wrap, CONTROL_OPS[call.op](call.signature, inputs)))
        return [], list(map(wrap, dispatch(call.signature, inputs, call.shapes)))

    batches = [x for x, is_batched in zip(call.inputs, call.batched, strict=True) if is_batched]
    return run_loop(0, call.size, step, [], batches)[1]


def mapped(
    function: Callable[[Tensors], Tensors], inputs: Tensors, batched: Sequence[bool], size: Size
) -> Tensors:
    """Runs `function` for each example of the `batched` inputs. Every result is batched."""
    handler = Batching(size)
    pairs = zip(inputs, batched, strict=True)
    examples = [handler.example_of(x) if is_batched else x for x, is_batched in pairs]
    with scoped(handler=handler):
        results = list(map(snapshot, function(examples)))
    return list(map(handler.batch_of, results))
