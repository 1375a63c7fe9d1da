"""Calling a TensorFlow function that a worker holds, and taking its gradient.

If a tape is watching any of a call's inputs, the call runs the function's *forward* version, which
also gives what the gradient needs. That goes to the *backward* version when the tape asks.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from teletensor._array.creation import zeros_like
from teletensor._autodiff.rules import ForwardOp, is_differentiable
from teletensor._core.dispatch import current_handler, dispatch
from teletensor._core.handle import Handle, Shape
from teletensor._core.scope import scoped
from teletensor._core.signature import Signature
from teletensor._core.tensor import Tensor, wrap
from teletensor._remote.tensors.devices import RemoteDevice
from teletensor._tracing.program import REPLAYS
from teletensor._wire import dtypes
from teletensor._wire.dtypes import DType
from teletensor._wire.errors import (
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
    UnimplementedError,
)

_OP = "Model.Call"


class Passes(NamedTuple):
    """A function's two versions for some sources, as `_formats/tf_gradients.py` describes them."""

    forward: "RemoteFunction"
    backward: "RemoteFunction"
    connected: Sequence[bool]


# Makes the passes for the inputs and the `extra`s at these positions.
Splitter = Callable[[list[int], list[int]], Passes]


class _NoGradient(NamedTuple):
    """The gradient of a call that has none. `function` is for replaying the call."""

    function: "RemoteFunction"
    reason: str

    def __call__(self, *_: Any) -> NoReturn:
        raise UnimplementedError(f"this call of a model has no gradient: {self.reason}")


class RemoteFunction:
    """A function that a worker holds as the handle `function`. Calling it queues one op.

    `extra` follow each call's own `inputs`: what it captured, and the variables that it may use.
    """

    def __init__(
        self,
        device: RemoteDevice,
        function: Handle,
        inputs: int,
        extra: Sequence[Handle],
        outputs: Sequence[tuple[DType, Shape]],
        split: Splitter | None = None,
    ) -> None:
        self._device, self._function, self._extra, self._split = device, function, extra, split
        self._inputs = inputs
        self._shapes = [shape for _, shape in outputs]
        self._types = tuple(dtype for dtype, _ in outputs)
        self._signature = self._signature_with(_no_second_derivative)
        # By the positions of the sources: the op that runs in place of the plain one.
        self._taped: dict[tuple[int, ...], tuple[RemoteFunction, Signature]] = {}

    def _signature_with(self, gradient: Any) -> Signature:
        inputs = 1 + self._inputs + len(self._extra)
        return Signature(_OP, {}, inputs, self._types, gradient=gradient)

    def __call__(self, values: Sequence[Handle]) -> list[Tensor]:
        return list(map(wrap, self._call(values)))

    def _call(self, values: Sequence[Handle]) -> Sequence[Handle]:
        function, signature, handler = self, self._signature, current_handler()
        if self._split is not None and handler.lowering.differentiable:
            given = enumerate([*values, *self._extra])
            sources = tuple(n for n, each in given if handler.watches(each))
            if sources not in self._taped:
                self._taped[sources] = self._version_for(sources)
            function, signature = self._taped[sources]
        inputs = [function._function, *values, *function._extra]
        return dispatch(signature, inputs, function._shapes, self._device)[: len(self._types)]

    def _version_for(self, sources: tuple[int, ...]) -> tuple["RemoteFunction", Signature]:
        """Returns the function to call when these inputs are watched, and its op. It may wait."""
        assert self._split is not None
        if not sources:  # It is being traced, and may yet be replayed under a tape.
            return self, self._signature_with(_NoGradient(self, "no tape was watching its inputs"))
        inputs = [each for each in sources if each < self._inputs]
        extras = [each - self._inputs for each in sources if each >= self._inputs]
        try:
            with scoped(handler=None):
                forward, backward, connected = self._split(inputs, extras)
        except (
            InvalidArgumentError,
            NotFoundError,
            PermissionDeniedError,
            UnimplementedError,
        ) as e:
            # That matters only if the gradient is asked for.
            return self, self._signature_with(_NoGradient(self, str(e)))
        refs = [each.ref for each in forward._extra]
        places = [1 + n for n in inputs] + [
            1 + self._inputs + refs.index(ref) if (ref := self._extra[n].ref) in refs else None
            for n in extras
        ]
        targets = [place for place, has in zip(places, connected, strict=True) if has]
        return forward, forward._signature_with(_Gradient(backward, len(self._types), targets))


class _Gradient(NamedTuple):
    """The gradient of a call of a forward version."""

    backward: RemoteFunction
    outputs: int  # How many of the call's results are the function's own.
    targets: Sequence[int | None]  # The input of the call that each result of `backward` is for.

    def __call__(self, call: ForwardOp, *given: Tensor | None) -> list[Tensor | None]:
        if any(each is not None for each in given[self.outputs :]):
            _no_second_derivative()
        pairs = zip(call.outputs[: self.outputs], given, strict=False)
        incoming = [
            zeros_like(y) if dy is None else dy for y, dy in pairs if is_differentiable(y.dtype)
        ]
        values = [each._handle for each in (*call.outputs[self.outputs :], *incoming)]
        found = dict(zip(self.targets, self.backward(values) if self.targets else (), strict=True))
        return [found.get(place) for place in range(len(call.inputs))]


def _no_second_derivative(*_: Any) -> NoReturn:
    raise UnimplementedError(
        "cannot take a second derivative of a model from load_model or from_tf"
    )


def _replay(signature: Signature, inputs: list[Handle]) -> Sequence[Handle] | None:
    """Makes a traced call afresh, since a tape may be watching now."""
    if not isinstance(signature.gradient, _NoGradient):
        return None
    function = signature.gradient.function
    pairs = zip(inputs[1 + function._inputs :], function._extra, strict=True)
    if any(own.dtype is dtypes.resource and given is not own for given, own in pairs):
        raise UnimplementedError(
            "cannot differentiate a model's call inside a traced branch or loop"
        )
    return function._call(inputs[1 : 1 + function._inputs])


REPLAYS[_OP] = _replay
