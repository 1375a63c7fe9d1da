"""Optimizers. Their state is variables beside the ones that they update."""

import math
from typing import Any

from teletensor._array.conversion import asarray
from teletensor._array.creation import zeros_like
from teletensor._array.ops import cast, constant, known_shape, ops
from teletensor._array.shapes import incompatible
from teletensor._array.variable import Variable
from teletensor._core.device import Device
from teletensor._core.nest import aligned, leaves
from teletensor._core.scope import DeviceScope, current_scope, scoped
from teletensor._core.tensor import Tensor
from teletensor._wire import dtypes
from teletensor._wire.dtypes import DType
from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError


def _setting(name: str, value: Any, below: float = math.inf) -> float:
    if not 0 <= (number := float(value)) < below:
        limit = "" if below == math.inf else f" and below {below:g}"
        raise InvalidArgumentError(f"{name} must be at least 0{limit}, not {value}")
    return number


class State(dict[str, Variable]):
    """An optimizer's variables. They are made when first needed, so `load` may add to them."""

    pattern = ""  # What their names match. Empty: it has none.


class Optimizer:
    def __init__(self, learning_rate: float) -> None:
        # The optimizer's own variables, by name. A variable's slots start with its number, which
        # counts the variables in the order that `apply` first saw them.
        self.state = State()
        self._numbers: dict[Any, int] = {}
        # A variable for each device and dtype, so that a traced function reads it at each call.
        self._rates: dict[tuple[int, DType], Variable] = {}
        self.learning_rate = learning_rate

    @property
    def learning_rate(self) -> float:
        """It can be assigned between steps, and traced functions follow without retracing."""
        return self._learning_rate

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        handler = current_scope().handler
        if handler is not None and handler.tracing and hasattr(self, "_learning_rate"):
            raise InvalidArgumentError("assign learning_rate outside the traced function")
        self._learning_rate = _setting("learning_rate", value)
        with scoped(handler=None):
            for rate in self._rates.values():
                rate.assign(self._learning_rate)

    def apply(self, gradients: Any, variables: Any) -> None:
        """Queues one update. The two are nests of one form, and a gradient of None is skipped."""
        given, targets = leaves(aligned(variables, gradients)), leaves(variables)
        if len(given) != len(targets):
            raise InvalidArgumentError(
                f"apply: {len(given)} gradients for {len(targets)} variables"
            )
        targets = [
            each._here("apply", gradient)
            if isinstance(each, Variable) and gradient is not None
            else each
            for gradient, each in zip(given, targets, strict=True)
        ]
        for gradient, variable in zip(given, targets, strict=True):  # Before any is updated.
            _check_pair(gradient, variable)
            self._numbers.setdefault(variable._handle.ref, len(self._numbers))
        if all(gradient is None for gradient in given):
            raise InvalidArgumentError(
                "apply: every gradient is None; did the tape see the variables?"
            )
        shared: dict[tuple[int, DType], list[Tensor]] = {}
        step = self._advance(targets[0].device)
        for gradient, variable in zip(given, targets, strict=True):
            if gradient is not None:
                key = (id(variable.device), variable.dtype)
                with DeviceScope(variable.device):
                    if key not in self._rates:
                        self._rates[key] = Variable(
                            self._learning_rate, trainable=False, dtype=variable.dtype
                        )
                    if key not in shared:
                        shared[key] = self._scalars(self._rates[key].read_value(), step)
                    self._update(variable, asarray(gradient, variable.dtype), shared[key])

    def _slot(self, variable: Variable, name: str) -> Tensor:
        key = f"{self._numbers[variable._handle.ref]}/{name}"
        if key not in self.state:
            with scoped(handler=None):
                self.state[key] = Variable(zeros_like(variable), trainable=False)
        slot = self.state[key]
        if slot._handle.shape != variable._handle.shape or slot.dtype is not variable.dtype:
            raise InvalidArgumentError(
                f"apply: the state {key!r} is {slot.dtype} {slot.shape}, and its variable "
                f"{variable.dtype} {variable.shape}; pass the variables in their first order"
            )
        if slot.device is not variable.device:  # It was loaded before its variable was known.
            slot = self.state[key] = Variable(slot, variable.device, trainable=False)
        return slot._resource

    def _advance(self, device: Device) -> Any:
        """The number of this step, for those that need it."""

    def _scalars(self, rate: Tensor, step: Any) -> list[Tensor]:
        return [rate]

    def _update(self, variable: Variable, gradient: Tensor, scalars: list[Tensor]) -> None:
        raise NotImplementedError


def _check_pair(gradient: Any, variable: Any) -> None:
    if not isinstance(variable, Variable):
        raise InvalidTypeError(
            f"apply(gradients, variables): {type(variable).__name__} is no Variable"
        )
    shape = (
        known_shape(gradient) if isinstance(gradient, Tensor) else getattr(gradient, "shape", None)
    )
    if incompatible(shape, variable.shape):
        raise InvalidArgumentError(
            f"apply: a gradient of shape {shape} for a variable of {variable.shape}"
        )


class SGD(Optimizer):
    """Gradient descent, with momentum as Keras defines it."""

    def __init__(self, learning_rate: float = 0.01, momentum: float = 0.0, nesterov: bool = False):
        super().__init__(learning_rate)
        self._momentum = _setting("momentum", momentum, below=1)
        self._nesterov = bool(nesterov)
        self.state.pattern = r"\d+/velocity" if self._momentum else ""

    def _update(self, variable: Variable, gradient: Tensor, scalars: list[Tensor]) -> None:
        target, (rate,) = variable._resource, scalars
        if not self._momentum:
            ops("ResourceApplyGradientDescent", target, rate, gradient, shapes=[], use_locking=True)
            return
        inputs = (
            self._slot(variable, "velocity"),
            rate,
            gradient,
            constant(self._momentum, rate.dtype),
        )
        ops(
            "ResourceApplyKerasMomentum",
            target,
            *inputs,
            shapes=[],
            use_locking=True,
            use_nesterov=self._nesterov,
        )


class Adam(Optimizer):
    """Adam, with Keras's defaults."""

    def __init__(
        self,
        learning_rate: float = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
    ) -> None:
        super().__init__(learning_rate)
        self._betas = _setting("beta_1", beta_1, below=1), _setting("beta_2", beta_2, below=1)
        self._epsilon = _setting("epsilon", epsilon)
        self.state.pattern = r"step|\d+/[mv]"

    def _advance(self, device: Device) -> Tensor:
        if "step" not in self.state:
            self.state["step"] = Variable(0, device, trainable=False)
        return self.state["step"].assign_add(1).read_value()

    def _scalars(self, rate: Tensor, step: Tensor) -> list[Tensor]:
        step = cast(step.to_device(rate.device), dtypes.float64)
        powers = [cast(beta**step, rate.dtype) for beta in self._betas]
        return [
            *powers,
            rate,
            *(constant(each, rate.dtype) for each in (*self._betas, self._epsilon)),
        ]

    def _update(self, variable: Variable, gradient: Tensor, scalars: list[Tensor]) -> None:
        resources = variable._resource, self._slot(variable, "m"), self._slot(variable, "v")
        ops("ResourceApplyAdam", *resources, *scalars, gradient, shapes=[], use_locking=True)


__all__ = ["SGD", "Adam"]
