"""Gradients that the program supplies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any, TypeVar

import numpy as np

from teletensor._array.creation import zeros_like
from teletensor._array.rules.conversion import as_tensor
from teletensor._array.rules.ops import known_shape, op
from teletensor._core.device import Device
from teletensor._core.dispatch import current_handler, dispatch
from teletensor._core.handle import Handle, Shape
from teletensor._core.handler import Handler
from teletensor._core.nest import leaves, map_leaves
from teletensor._core.raw_ops import current_catalog
from teletensor._core.scope import contexts, scoped
from teletensor._core.signature import Signature
from teletensor._core.tensor import Tensor, snapshot, wrap
from teletensor._wire import dtypes
from teletensor._wire.errors import AlreadyExistsError, InvalidArgumentError, InvalidTypeError

Rule = TypeVar("Rule", bound=Callable[..., Any])


@dataclass(frozen=True)
class ForwardOp:
    """The op that a gradient function is asked about."""

    name: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    attrs: dict[str, Any]


registered: dict[str, Callable[..., Any]] = {}  # From `register_gradient`, by the op's name.


def is_differentiable(dtype: dtypes.DType) -> bool:
    """Whether tensors of this dtype can have gradients."""
    return dtype._kind in ("float", "complex")


def register_gradient(op_name: str) -> Callable[[Rule], Rule]:
    """A decorator that gives a TensorFlow op a gradient, or replaces TensorFlow's own.

    The function takes the forward op (`.name`, `.inputs`, `.outputs`, `.attrs`) and a gradient for
    each output. It returns a gradient, or None, for each input.
    """
    if not isinstance(op_name, str):
        raise InvalidTypeError('register_gradient takes an op\'s name: @register_gradient("Floor")')
    if contexts.open:
        current_catalog()[op_name]  # It raises if there is no such op.

    def register(rule: Rule) -> Rule:
        if op_name in registered:
            raise AlreadyExistsError(f"a gradient is already registered for {op_name}")
        registered[op_name] = rule
        return rule

    return register


def stop_gradient(x: Any, /) -> Any:
    """Returns the same values, which gradients treat as constants. `x` may be a nest of tensors."""

    def stop(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        return op("StopGradient", leaf, shape=known_shape(leaf))

    if not any(isinstance(each, Tensor) for each in leaves(x)):
        x = as_tensor(x)
    return map_leaves(stop, x)


def with_gradient(
    outputs: list[Tensor], inputs: list[Tensor], rule: Callable[..., Sequence[Any]]
) -> list[Tensor]:
    """Returns copies of `outputs` whose gradients reach `inputs` through `rule`, and only so.

    Both lists pass through one `IdentityN`, whose signature carries the rule.
    """
    count = len(outputs)

    def gradient(forward: ForwardOp, *incoming: Tensor | None) -> list[Any]:
        pairs = zip(incoming[:count], forward.outputs, strict=False)
        return [None] * count + list(
            rule(*(zeros_like(y) if dy is None else dy for dy, y in pairs))
        )

    handles = [each._handle for each in (*outputs, *inputs)]
    types = tuple(each.dtype for each in handles)
    signature = Signature("IdentityN", {"T": types}, len(types), types, gradient=gradient)
    made = dispatch(signature, handles, [each.shape for each in handles], outputs[0].device)
    return list(map(wrap, made[:count]))


class _RefuseVariables(Handler):
    """Raises if a function with a custom gradient reads a trainable variable."""

    def run(
        self,
        signature: Signature,
        inputs: Sequence[Handle],
        shapes: Sequence[Shape],
        device: Device | str | None,
    ) -> Sequence[Handle]:
        if signature.op == "ReadVariableOp" and is_trainable(inputs[0]):
            raise InvalidArgumentError(
                "custom_gradient: the function reads a trainable variable, which would get no "
                "gradient; pass the variable as an argument"
            )
        return super().run(signature, inputs, shapes, device)


def is_trainable(handle: Handle) -> bool:
    """Whether `handle` is the resource of a variable that tapes watch unasked."""
    info = getattr(handle, "variable", None)
    return info is not None and info.trainable and is_differentiable(info.dtype)


def custom_gradient(function: Callable[..., tuple[Any, Callable[..., Any]]]) -> Callable[..., Any]:
    """A decorator for a function that returns its result and its own gradient function.

    That takes a gradient for each tensor of the result, and returns one, or None, for each tensor
    among the positional arguments.
    """

    @wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        args = map_leaves(
            lambda x: snapshot(as_tensor(x)) if isinstance(x, Tensor | np.ndarray) else x, args
        )
        positions = [i for i, leaf in enumerate(leaves(args)) if isinstance(leaf, Tensor)]
        inputs = [snapshot(leaves(args)[i]) for i in positions]
        total = len(leaves(args))
        with scoped(handler=_RefuseVariables(current_handler())):
            returned = function(*args, **kwargs)
        if not (isinstance(returned, tuple) and len(returned) == 2 and callable(returned[1])):
            raise InvalidTypeError(
                "custom_gradient: the function must return (result, gradient function)"
            )
        result, backward = returned

        def rule(*incoming: Tensor) -> list[Any]:
            found = leaves(backward(*incoming))
            if len(found) == total:  # One for every argument, tensor or not.
                return [found[i] for i in positions]
            if len(found) != len(positions):
                raise InvalidArgumentError(
                    f"custom_gradient: got {len(found)} gradients for {len(positions)} tensors"
                )
            return found

        outputs = iter(with_gradient(list(map(as_tensor, leaves(result))), inputs, rule))
        return map_leaves(lambda _: next(outputs), result)

    return run
