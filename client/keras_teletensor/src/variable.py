"""Keras's variables, whose values are `tt.Variable`s."""

import contextlib
from typing import Any

import numpy as np
from keras.src.backend.common import KerasVariable, global_state, in_stateless_scope

import teletensor as tt
from keras_teletensor.src.distribution_lib import backend_layout
from keras_teletensor.src.tensors import convert_to_tensor


class Variable(KerasVariable):
    """`value` is the `tt.Variable` itself, so that a tape can be asked for its gradient."""

    _value: Any
    _layout: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with tt.init_scope():  # Metrics and optimizers make theirs during the first traced step.
            super().__init__(*args, **kwargs)

    def _placement(self) -> tt.Layout | None:
        """Returns how the current distribution lays this variable out, if there is one."""
        distribution = global_state.get_global_attribute("distribution")
        if self._layout is None and distribution is not None:
            self._layout = distribution.get_variable_layout(self)
        return None if self._layout is None else backend_layout(self._layout)

    def _initialize(self, value: tt.Tensor) -> None:
        self._shape = self._validate_shape(value.shape)
        self._value = tt.Variable(value, self._placement(), self._trainable, dtype=self._dtype)

    def _initialize_with_initializer(self, initializer: Any) -> None:
        layout = self._placement()
        # On a mesh, no one worker has to hold the whole first value.
        with tt.init_scope(), tt.device(layout.mesh) if layout else contextlib.nullcontext():
            value = convert_to_tensor(initializer(self._shape, dtype=self._dtype))
        with tt.init_scope():
            self._initialize(value)

    def _convert_to_tensor(self, value: Any, dtype: Any = None) -> tt.Tensor:
        return convert_to_tensor(value, dtype)

    def _direct_assign(self, value: tt.Tensor) -> None:
        self._value.assign(value)

    def assign_add(self, value: Any) -> Any:
        if in_stateless_scope():
            return super().assign_add(value)
        return self._value.assign_add(convert_to_tensor(value, self._dtype))

    def assign_sub(self, value: Any) -> Any:
        if in_stateless_scope():
            return super().assign_sub(value)
        return self._value.assign_sub(convert_to_tensor(value, self._dtype))

    @property
    def trainable(self) -> bool:
        return bool(self._trainable)

    @trainable.setter
    def trainable(self, value: bool) -> None:
        self._trainable = bool(value)
        if self._value is not None:
            self._value.trainable = value

    def __getitem__(self, key: Any) -> tt.Tensor:
        return convert_to_tensor(self)[key]  # A view of the variable would follow its updates.

    def __teletensor__(self) -> Any:
        return self.value

    def __array__(self, dtype: Any = None, *, copy: bool | None = None) -> Any:
        return np.asarray(self.value.numpy(), dtype)
