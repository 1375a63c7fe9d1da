"""What a tape notes of one op."""

from collections.abc import Sequence
from typing import Any, cast

from teletensor._array.creation import zeros_like
from teletensor._array.rules.conversion import asarray
from teletensor._array.rules.shapes import incompatible
from teletensor._autodiff import recipes
from teletensor._autodiff.lookups import Lookup, is_small_lookup
from teletensor._autodiff.rules import ForwardOp, is_differentiable, registered
from teletensor._autodiff.transposes import TRANSPOSES
from teletensor._core.device import Device
from teletensor._core.dispatch import dispatch
from teletensor._core.handle import Handle, Shape, Symbol
from teletensor._core.raw_ops import written_attrs
from teletensor._core.scope import DeviceScope
from teletensor._core.signature import Signature
from teletensor._core.tensor import copy_signature, move, wrap
from teletensor._wire.errors import InvalidArgumentError, UnimplementedError

# These hand their output's gradient straight to their input.
_PASS_THROUGH = ("Identity", "ReadVariableOp")


class Record:
    """One op on a tape, with what is needed to take its gradient.

    It names values by their refs. It holds the op's inputs and outputs until the recipe is known,
    and from then on only those that the recipe reads.

    Attributes:
        inputs: The ref of each input that is watched, and None for the others.
        outputs: The ref of each float or complex output, and None for the others.
    """

    __slots__ = (
        "__weakref__",
        "_input_homes",
        "_kept",
        "_key",
        "_looked_up",
        "_rule",
        "device",
        "inputs",
        "outputs",
        "signature",
    )

    def __init__(
        self,
        signature: Signature,
        inputs: Sequence[Handle],
        outputs: Sequence[Handle],
        wanted: tuple[bool, ...],
    ) -> None:
        self.signature = signature
        self.device = cast(Device, outputs[0].device)
        self.inputs = [each.ref if use else None for each, use in zip(inputs, wanted, strict=True)]
        self.outputs = [each.ref if is_differentiable(each.dtype) else None for each in outputs]
        self._input_homes: list[Any] = [each.home for each in inputs]
        self._rule: Any = (
            signature.gradient or registered.get(signature.op) or TRANSPOSES.get(signature.op)
        )
        self._key: recipes.Key | None = None
        self._kept: list[Any] = []
        self._looked_up: tuple[Handle, Any] | None = None  # Row numbers, and their table's shape.
        if self._rule is not None or signature.op not in _PASS_THROUGH:
            # An array of the program's may change before the gradient is taken.
            self._kept = [_snapshot(each) for each in inputs] + list(outputs)
        if self._rule is None and self._kept:
            if is_small_lookup(signature, inputs) and inputs[0].device is self.device:
                self._looked_up = self._kept[1], inputs[0].shape
                # The gradient needs only its shape, and a variable that is held must be copied.
                self._kept[0] = Symbol(None, "table", self.device, inputs[0].dtype, inputs[0].shape)
            context = self.device._context
            described = recipes.describe_inputs(context, signature, inputs)
            shapes = tuple([each.shape for each in outputs])
            self._key = recipes.Key(signature, described, shapes, wanted, (True,))
            if len(outputs) == 1:  # Otherwise the recipe depends on which gradients will come.
                recipes.when_known(context, self._key, self._keep_only)

    def _keep_only(self, recipe: recipes.Recipe) -> None:
        """Lets go of the values that `recipe` does not read."""
        self._kept = [each if i in recipe.uses else None for i, each in enumerate(self._kept)]

    @property
    def passes_through(self) -> bool:
        """Whether its input's gradient is just its output's, on the same device."""
        return self._rule is None and self._key is None and self._input_homes[0] is self.device

    def as_lookup(self, incoming: Handle) -> Lookup | None:
        """Returns the gradient of its table as rows, if this is a lookup of a few."""
        if self._looked_up is None:
            return None
        numbers, shape = self._looked_up

        def whole() -> Handle:
            return cast(Handle, self.backward([incoming], (True, False, False))[0])

        return Lookup(numbers, incoming, whole, shape, self.device)

    def backward(
        self, incoming: list[Handle | None], needed: tuple[bool, ...]
    ) -> list[Handle | None]:
        """Takes the outputs' gradients, and returns that of each needed input, on its device."""
        if self._rule is not None:
            found = self._by_rule(incoming, needed)
        elif self._key is None:
            found = incoming
        else:
            key = self._key
            if len(incoming) > 1:
                key = key._replace(present=tuple(each is not None for each in incoming))
            recipe = self._recipe(key)
            arguments = self._kept + [each for each in incoming if each]
            found = recipe.run(arguments, needed, self.device, self._input_homes)
        return [
            _on_device(each, home, self.device) if use and each is not None else None
            for each, use, home in zip(found, needed, self._input_homes, strict=True)
        ]

    def _recipe(self, key: recipes.Key) -> recipes.Recipe:
        """Returns the recipe. If tracing fails for lack of sizes, it learns them and retries."""
        context, count = self.device._context, len(self.inputs)
        try:
            return recipes.recipe_for(context, key)
        except (InvalidArgumentError, UnimplementedError):
            vague = [
                x for x in self._kept if x is not None and (x.shape is None or None in x.shape)
            ]
            if None in self._kept or any(isinstance(each, Symbol) for each in vague):
                raise
        # Some of TensorFlow's gradients need sizes, which are worth a wait.
        for handle in vague:
            context.learn_shape(handle)
        inputs = recipes.describe_inputs(context, self.signature, self._kept[:count])
        outputs = tuple(each.shape for each in self._kept[count:])
        return recipes.recipe_for(context, key._replace(inputs=inputs, outputs=outputs))

    def _by_rule(
        self, incoming: list[Handle | None], needed: tuple[bool, ...]
    ) -> list[Handle | None]:
        """Calls the gradient function that the program or the signature supplied."""
        name, count = self.signature.op, len(self.inputs)
        inputs, outputs = list(map(wrap, self._kept[:count])), list(map(wrap, self._kept[count:]))
        given = [None if each is None else wrap(each) for each in incoming]
        with DeviceScope(self.device):
            if self.signature.gradient is None:
                inputs = [wrap(_on_device(x._handle, None, self.device)) for x in inputs]
                given = [
                    zeros_like(y) if dy is None and is_differentiable(y.dtype) else dy
                    for dy, y in zip(given, outputs, strict=True)
                ]
            found = self._rule(
                ForwardOp(name, inputs, outputs, written_attrs(self.signature)), *given
            )
            found = list(found) if isinstance(found, list | tuple) else [found]
            if len(found) != count:
                raise InvalidArgumentError(
                    f"the gradient of {name} gave {len(found)} results for {count} inputs"
                )
            return [
                _checked_gradient(each, x._handle) if use and each is not None else None
                for each, x, use in zip(found, inputs, needed, strict=True)
            ]


def _snapshot(handle: Handle) -> Handle:
    """Copies an array that is still in the program's memory. Other handles are kept as they are."""
    if type(handle) is not Handle or handle.device is not None or handle.value is None:
        return handle
    copy = Handle(None, handle.dtype, handle.value.copy())
    copy.mirrors = handle.mirrors
    return copy


def _checked_gradient(gradient: Any, source: Handle) -> Handle:
    """Converts what a custom gradient returned for `source`, and checks its shape."""
    about: Any = getattr(source, "variable", source)
    handle = asarray(gradient, about.dtype)._handle.current()
    shape: Shape = handle.shape
    if incompatible(shape, about.shape):
        raise InvalidArgumentError(
            f"a custom gradient has shape {shape}, for an input of shape {about.shape}"
        )
    return handle


def _on_device(handle: Handle, home: Device | None, fallback: Device) -> Handle:
    """Moves a value to `home` if that runs ops, or else to `fallback` if it has no device."""
    target = home if home is not None and home._runs_ops else handle.device or fallback
    if handle.device is None:
        return dispatch(copy_signature(handle.dtype), (handle,), (handle.shape,), target)[0]
    return move(handle, target)
