"""Optimizers. Their state is variables beside the ones that they update."""

import math
from typing import Any

from teletensor._array.creation import zeros_like
from teletensor._array.rules.conversion import asarray
from teletensor._array.rules.ops import cast, constant, known_shape, ops
from teletensor._array.rules.shapes import incompatible
from teletensor._array.variable import Variable
from teletensor._autodiff.masters import update_through_master
from teletensor._autodiff.optimizer_state import State, name_of, state_dtype
from teletensor._core.device import Device
from teletensor._core.dispatch import current_handler
from teletensor._core.nest import Keys, aligned, keyed_leaves, leaves
from teletensor._core.scope import DeviceScope, scoped
from teletensor._core.tensor import Tensor
from teletensor._wire import dtypes
from teletensor._wire.dtypes import DType
from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError


def _checked_setting(name: str, value: Any, below: float = math.inf) -> float:
    number = float(value)
    if not 0 <= number < below:
        limit = "" if below == math.inf else f" and below {below:g}"
        raise InvalidArgumentError(f"{name} must be at least 0{limit}, not {value}")
    return number


class Optimizer:
    """The base of the optimizers. It pairs gradients with variables, and keeps the state.

    A subclass names the *slots* that it keeps for each variable, and queues its kernel in
    `_update`.
    """

    _slot_names: tuple[str, ...] = ()  # Of the state that it keeps for each variable.

    def __init__(self, learning_rate: float) -> None:
        self.state = State()
        self._numbers: dict[Any, int] = {}  # Each variable's number in the state, by its `ref`.
        # A variable for each device and dtype, so that a traced function reads it at each call.
        self._rates: dict[tuple[int, DType], Variable] = {}
        self.learning_rate = learning_rate

    @property
    def learning_rate(self) -> float:
        """It can be assigned between steps, and traced functions follow without retracing."""
        return self._learning_rate

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        """The step size. Assign it between steps, and traced functions follow without retracing."""
        if hasattr(self, "_learning_rate"):
            current_handler().check_immediate("assign learning_rate outside the traced function")
        self._learning_rate = _checked_setting("learning_rate", value)
        with scoped(handler=None):
            for rate in self._rates.values():
                rate.assign(self._learning_rate)

    def apply(self, gradients: Any, variables: Any) -> None:
        """Queues one update. The two are nests of one form, and a gradient of None is skipped."""
        keyed = list(keyed_leaves(variables))
        paths = [keys for keys, _ in keyed]
        given = _in_order(gradients, variables, paths)
        targets = [
            each._update_target("apply", gradient)
            if isinstance(each, Variable) and gradient is not None
            else each
            for gradient, (_, each) in zip(given, keyed, strict=True)
        ]
        for gradient, variable in zip(given, targets, strict=True):  # Before any is updated.
            _check_pair(gradient, variable)
        self._number_variables(targets, paths)
        updates = [
            (variable, gradient, [self._slot(variable, name) for name in self._slot_names])
            for gradient, variable in zip(given, targets, strict=True)
            if gradient is not None
        ]
        if not updates:
            raise InvalidArgumentError(
                "apply: every gradient is None; did the tape see the variables?"
            )
        scalars: dict[tuple[int, DType], list[Tensor]] = {}
        step = self._count_step(targets[0].device)
        for variable, gradient, slots in updates:
            dtype = state_dtype(variable.dtype)
            key = (id(variable.device), dtype)
            with DeviceScope(variable.device):
                if key not in self._rates:
                    self._rates[key] = Variable(self._learning_rate, trainable=False, dtype=dtype)
                if key not in scalars:
                    scalars[key] = self._scalars(self._rates[key].read_value(), step)
                gradient = asarray(gradient, dtype)
                if dtype is variable.dtype:
                    self._update(variable._resource, slots, gradient, scalars[key])
                else:
                    with update_through_master(variable, self._master(variable)) as master:
                        self._update(master._resource, slots, gradient, scalars[key])

    def _number_variables(self, variables: list[Variable], paths: list[Keys]) -> None:
        """Gives a number to each variable that is new here."""
        names: dict[Any, str] = {}
        for variable, keys in zip(variables, paths, strict=True):
            if (ref := variable._handle.ref) not in self._numbers:
                name = name_of(keys)
                names[ref] = min(name, names.get(ref, name))  # Tied weights have several.
        if names:
            numbers = self.state._number_new(list(names.values()))
            self._numbers.update(zip(names, numbers, strict=True))

    def _slot(self, variable: Variable, name: str) -> Tensor:
        """Returns the resource of one of a variable's slots, which it makes if need be."""
        key = f"{self._numbers[variable._handle.ref]}/{name}"
        slot = self.state.get(key)
        if slot is not None and not _fits(slot, variable):
            raise InvalidArgumentError(
                f"apply: the state {key!r} is {slot.dtype} {slot.shape}, and its variable "
                f"{variable.dtype} {variable.shape}; pass the variables in their first order"
            )
        slot = self.state[key] = _slot_beside(variable, slot)
        return slot._resource

    def _master(self, variable: Variable) -> Variable:
        """Returns the float32 copy of a 16-bit variable, which it makes if need be."""
        masters, number = self.state._masters, self._numbers[variable._handle.ref]
        master = masters.get(number)
        usable = master is not None and _fits(master, variable)
        masters[number] = _slot_beside(variable, master if usable else None)
        return masters[number]

    def _count_step(self, device: Device) -> Any:
        """Counts this step and returns its number, in an optimizer that needs one."""

    def _scalars(self, rate: Tensor, step: Any) -> list[Tensor]:
        """Returns the kernel's scalar inputs, made once a step for each device and dtype."""
        return [rate]

    def _update(
        self, target: Tensor, slots: list[Tensor], gradient: Tensor, scalars: list[Tensor]
    ) -> None:
        """Queues the kernel. `target` and `slots` are resources."""
        raise NotImplementedError


def _in_order(gradients: Any, variables: Any, paths: list[Keys]) -> list[Any]:
    """Returns each variable's gradient: by their keys if both have the same, else by position."""
    by_keys = dict(keyed_leaves(gradients))
    if by_keys.keys() == set(paths):
        return [by_keys[keys] for keys in paths]
    given = leaves(aligned(variables, gradients))
    if len(given) != len(paths):
        raise InvalidArgumentError(f"apply: {len(given)} gradients for {len(paths)} variables")
    return given


def _fits(slot: Variable, variable: Variable) -> bool:
    """Whether a slot, which may have been loaded from a file, can belong to `variable`."""
    same_shape = slot._handle.shape == variable._handle.shape
    return same_shape and state_dtype(slot.dtype) is state_dtype(variable.dtype)


def _slot_beside(variable: Variable, slot: Variable | None) -> Variable:
    """Returns `slot`, or zeros if there is none, lying as the variable does and in its state dtype.

    A slot is elsewhere if it was loaded before its variable was known.
    """
    dtype, home = state_dtype(variable.dtype), variable._handle.home
    if slot is not None and slot._handle.home is home and slot.dtype is dtype:
        return slot
    with scoped(handler=None), DeviceScope(variable.device):
        value = zeros_like(variable, dtype) if slot is None else slot
        return Variable(value, home, trainable=False, dtype=dtype)


def _check_pair(gradient: Any, variable: Any) -> None:
    """Raises unless `variable` is a Variable, and `gradient` may have its shape."""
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
        self._momentum = _checked_setting("momentum", momentum, below=1)
        self._nesterov = bool(nesterov)
        if self._momentum:
            self._slot_names = ("velocity",)
            self.state.pattern = r"\d+/velocity"

    def _update(
        self, target: Tensor, slots: list[Tensor], gradient: Tensor, scalars: list[Tensor]
    ) -> None:
        (rate,) = scalars
        if not self._momentum:
            ops("ResourceApplyGradientDescent", target, rate, gradient, shapes=[], use_locking=True)
            return
        ops(
            "ResourceApplyKerasMomentum",
            target,
            *slots,
            rate,
            gradient,
            constant(self._momentum, rate.dtype),
            shapes=[],
            use_locking=True,
            use_nesterov=self._nesterov,
        )


class Adam(Optimizer):
    """Adam, with Keras's defaults."""

    _slot_names = ("m", "v")

    def __init__(
        self,
        learning_rate: float = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
    ) -> None:
        super().__init__(learning_rate)
        self._betas = (
            _checked_setting("beta_1", beta_1, below=1),
            _checked_setting("beta_2", beta_2, below=1),
        )
        self._epsilon = _checked_setting("epsilon", epsilon)
        self.state.pattern = r"step|\d+/[mv]"

    def _count_step(self, device: Device) -> Tensor:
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

    def _update(
        self, target: Tensor, slots: list[Tensor], gradient: Tensor, scalars: list[Tensor]
    ) -> None:
        ops("ResourceApplyAdam", target, *slots, *scalars, gradient, shapes=[], use_locking=True)


__all__ = ["SGD", "Adam"]
