"""Optimizers. Their state is variables beside the ones that they update."""

import math
from collections.abc import Callable
from typing import Any

from teletensor._array.creation import zeros_like
from teletensor._array.rows import RowTensor, rows_for
from teletensor._array.rules.conversion import asarray
from teletensor._array.rules.ops import cast, constant, known_shape, ops
from teletensor._array.rules.shapes import incompatible
from teletensor._array.variable import Variable
from teletensor._autodiff.clipping import Clipping
from teletensor._autodiff.masters import update_through_master
from teletensor._autodiff.optimizer_state import State, name_of, state_dtype
from teletensor._core.device import Device
from teletensor._core.dispatch import current_handler
from teletensor._core.nest import Keys, aligned, keyed_leaves, leaves
from teletensor._core.scope import DeviceScope, scoped
from teletensor._core.tensor import Tensor
from teletensor._wire import dtypes
from teletensor._wire.dtypes import DType
from teletensor._wire.errors import FailedPreconditionError, InvalidArgumentError, InvalidTypeError

LearningRate = float | Callable[[Tensor], Any]

_NO_CLIPPING = Clipping(None, None, None)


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
    _needs_step = False  # Whether its kernel takes the number of the step.

    def __init__(self, learning_rate: LearningRate, clipping: Clipping = _NO_CLIPPING) -> None:
        self.state = State()
        self._numbers: dict[Any, int] = {}  # Each variable's number in the state, by its `ref`.
        # A variable for each device and dtype, so that a traced function reads it at each call.
        self._rates: dict[tuple[int, DType], Variable] = {}
        self._clipping = clipping.checked()
        self._is_traced = False
        self._set_learning_rate(learning_rate)

    @property
    def learning_rate(self) -> Any:
        """The step size, or a schedule: a function from the number of steps so far to that.

        Assign a number between steps, and traced functions follow without retracing.
        """
        return self._learning_rate

    @learning_rate.setter
    def learning_rate(self, value: LearningRate) -> None:
        current_handler().check_immediate("assign learning_rate outside the traced function")
        if self._is_traced and (callable(value) or callable(self._learning_rate)):
            raise FailedPreconditionError(
                "learning_rate: a schedule cannot come or go once a step has been traced, as the "
                "trace would keep the old rate. Have the schedule read a tt.Variable"
            )
        self._set_learning_rate(value)

    def _set_learning_rate(self, value: LearningRate) -> None:
        self._learning_rate = value if callable(value) else _checked_setting("learning_rate", value)
        slots = [rf"\d+/{name}" for name in self._slot_names]
        counts = self._needs_step or callable(value) or "step" in self.state
        self.state.pattern = "|".join(["step"] * counts + slots)
        if not callable(value):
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
        self._is_traced |= current_handler().lowering.as_function
        clipped = self._clipping.apply([gradient for _, gradient, _ in updates])
        step, scheduled = self._next_step(targets[0].device)
        scalars: dict[tuple[int, DType], list[Tensor]] = {}
        for (variable, _, slots), gradient in zip(updates, clipped, strict=True):
            dtype = state_dtype(variable.dtype)
            key = (id(variable.device), dtype)
            with DeviceScope(variable.device):
                if key not in scalars:
                    scalars[key] = self._scalars(self._rate(key, scheduled), step)
                gradient = asarray(gradient, dtype)
                if dtype is variable.dtype:
                    self._update(variable, slots, gradient, scalars[key])
                else:
                    with update_through_master(variable, self._master(variable)) as master:
                        self._update(master, slots, gradient, scalars[key])

    def _next_step(self, device: Device) -> tuple[Any, Any]:
        """Counts this step if need be. Returns its number from 1, and the schedule's rate."""
        schedule = self._learning_rate if callable(self._learning_rate) else None
        if not (schedule or self._needs_step):
            return None, None
        if "step" not in self.state:
            self.state["step"] = Variable(0, device, trainable=False)
        counter = self.state["step"]
        rate: Any = schedule(counter.read_value()) if schedule else None  # First, as it may raise.
        if schedule and (rate is None or getattr(rate, "shape", ()) != ()):
            raise InvalidArgumentError(f"learning_rate must return one number, not {rate!r:.60}")
        return counter.assign_add(1).read_value(), rate

    def _rate(self, key: tuple[int, DType], scheduled: Any) -> Tensor:
        """Returns this step's rate, on the scope's device and in the dtype that `key` has."""
        _, dtype = key
        if scheduled is not None:
            return asarray(scheduled, dtype)
        if key not in self._rates:
            self._rates[key] = Variable(self._learning_rate, trainable=False, dtype=dtype)
        return self._rates[key].read_value()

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

    def _scalars(self, rate: Tensor, step: Any) -> list[Tensor]:
        """Returns the kernel's scalar inputs, made once a step for each device and dtype."""
        return [rate]

    def _update(
        self, target: Variable, slots: list[Tensor], gradient: Tensor, scalars: list[Tensor]
    ) -> None:
        """Queues the kernel. `slots` are resources."""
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
    may_wait = isinstance(gradient, Tensor) and type(gradient) is not RowTensor
    shape = known_shape(gradient) if may_wait else getattr(gradient, "shape", None)
    if incompatible(shape, variable.shape):
        raise InvalidArgumentError(
            f"apply: a gradient of shape {shape} for a variable of {variable.shape}"
        )


class SGD(Optimizer):
    """Gradient descent, with momentum as Keras defines it.

    Every optimizer takes one of `clipnorm`, for each gradient's norm, `global_clipnorm`, for that
    of all together, and `clipvalue`, for each element.
    """

    def __init__(
        self,
        learning_rate: LearningRate = 0.01,
        momentum: float = 0.0,
        nesterov: bool = False,
        *,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        global_clipnorm: float | None = None,
    ) -> None:
        self._momentum = _checked_setting("momentum", momentum, below=1)
        self._nesterov = bool(nesterov)
        self._slot_names = ("velocity",) if self._momentum else ()
        super().__init__(learning_rate, Clipping(clipnorm, clipvalue, global_clipnorm))

    def _update(
        self, target: Variable, slots: list[Tensor], gradient: Tensor, scalars: list[Tensor]
    ) -> None:
        (rate,), resource = scalars, target._resource
        if self._momentum:
            inputs = *slots, rate, gradient, constant(self._momentum, rate.dtype)
            ops(
                "ResourceApplyKerasMomentum",
                resource,
                *inputs,
                shapes=[],
                use_locking=True,
                use_nesterov=self._nesterov,
            )
        elif rows_for(resource._handle, gradient):
            target.assign_sub(gradient * rate)
        else:
            ops(
                "ResourceApplyGradientDescent",
                resource,
                rate,
                gradient,
                shapes=[],
                use_locking=True,
            )


class Adam(Optimizer):
    """Adam, with Keras's defaults. It clips as `SGD` does."""

    _slot_names = ("m", "v")
    _needs_step = True

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        *,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        global_clipnorm: float | None = None,
    ) -> None:
        super().__init__(learning_rate, Clipping(clipnorm, clipvalue, global_clipnorm))
        self._betas = (
            _checked_setting("beta_1", beta_1, below=1),
            _checked_setting("beta_2", beta_2, below=1),
        )
        self._epsilon = _checked_setting("epsilon", epsilon)

    def _scalars(self, rate: Tensor, step: Tensor) -> list[Tensor]:
        step = cast(step.to_device(rate.device), dtypes.float64)
        powers = [cast(beta**step, rate.dtype) for beta in self._betas]
        return [
            *powers,
            rate,
            *(constant(each, rate.dtype) for each in (*self._betas, self._epsilon)),
        ]

    def _update(
        self, target: Variable, slots: list[Tensor], gradient: Tensor, scalars: list[Tensor]
    ) -> None:
        inputs = target._resource, *slots, *scalars, gradient
        ops("ResourceApplyAdam", *inputs, shapes=[], use_locking=True)


class AdamW(Adam):
    """Adam that first shrinks each variable by `learning_rate * weight_decay`, as Keras's does."""

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        weight_decay: float = 0.004,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        *,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        global_clipnorm: float | None = None,
    ) -> None:
        super().__init__(
            learning_rate,
            beta_1,
            beta_2,
            epsilon,
            clipnorm=clipnorm,
            clipvalue=clipvalue,
            global_clipnorm=global_clipnorm,
        )
        self._weight_decay = _checked_setting("weight_decay", weight_decay)

    def _scalars(self, rate: Tensor, step: Tensor) -> list[Tensor]:
        return [rate * self._weight_decay, *super()._scalars(rate, step)]

    def _update(
        self, target: Variable, slots: list[Tensor], gradient: Tensor, scalars: list[Tensor]
    ) -> None:
        share, *rest = scalars
        if self._weight_decay:
            target.assign_sub(target * share)
        super()._update(target, slots, gradient, rest)


__all__ = ["SGD", "Adam", "AdamW"]
