"""Variables: tensors whose value changes in place, on the worker."""

import operator
from typing import Any, Self

from teletensor._array.rows import rows_for, update_rows
from teletensor._array.rules.conversion import asarray, compute_device
from teletensor._array.rules.ops import cast, known_shape, ops, signature_of
from teletensor._array.rules.shapes import check_broadcasts_to
from teletensor._array.rules.sizes import expanded
from teletensor._array.writes import updated_in_pieces, writer_of
from teletensor._core.convert import fits, to_array
from teletensor._core.device import Device
from teletensor._core.dispatch import VariableHandle
from teletensor._core.handle import Handle, Symbol, VariableInfo, literal
from teletensor._core.scope import DeviceScope, current_scope, scoped
from teletensor._core.tensor import Tensor, wrap
from teletensor._wire import dtypes
from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError


def _variable_handle(resource: Handle) -> VariableHandle:
    """Makes the handle that stands for a variable's value, and reads it for each op."""
    attrs = (("dtype", resource.variable.dtype),)
    return VariableHandle(resource, signature_of("ReadVariableOp", (dtypes.resource._code,), attrs))


def value_of(resource: Handle) -> Handle:
    """Reads the variable that owns `resource`."""
    return _variable_handle(resource).current()


def variable_of(resource: Handle, about: VariableInfo) -> "Variable":
    """Makes a `Variable` for one that already exists on a worker."""
    variable = object.__new__(Variable)
    resource.variable = about
    variable._stand_in = _variable_handle(resource)
    return variable


class Variable(Tensor):
    """A tensor that is updated in place. It stays on its device, and dies with its last reference.

    Each op that takes it reads its value afresh. Tapes watch it unless `trainable` is false.
    """

    __slots__ = ("_stand_in",)
    _kind = "Variable"

    def __init__(
        self,
        value: Any,
        device: Device | str | None = None,
        trainable: bool = True,
        *,
        dtype: Any = None,
    ) -> None:
        if isinstance(value, Tensor) and isinstance(value._handle, Symbol):
            raise InvalidArgumentError(
                "Variable: its first value cannot be a traced tensor; make it outside the trace"
            )
        with scoped(handler=None):  # It is made once, even in a function that is being traced.
            first = asarray(value, dtype, current_scope().device if device is None else device)
            if first.dtype._kind == "opaque":
                raise InvalidTypeError(f"Variable: cannot hold a {first.dtype}")
            home = compute_device(first._handle.home)
            (resource,) = ops(
                "VarHandleOp", shapes=[()], device=home, dtype=first.dtype, shape=first.shape
            )
            ops("AssignVariableOp", resource, first, shapes=[])
        resource._handle.variable = VariableInfo(first.dtype, first.shape, bool(trainable))
        self._stand_in = _variable_handle(resource._handle)

    @property
    def _handle(self) -> Handle:
        return self._stand_in

    @_handle.setter
    def _handle(self, value: Handle) -> None:
        self.assign(wrap(value))

    @property
    def _resource(self) -> Tensor:
        return wrap(self._stand_in.resource)

    @property
    def trainable(self) -> bool:
        """Whether tapes watch this variable without being asked."""
        return self._stand_in.resource.variable.trainable

    @trainable.setter
    def trainable(self, value: bool) -> None:
        resource = self._stand_in.resource
        resource.variable = resource.variable._replace(trainable=bool(value))

    def read_value(self) -> Tensor:
        """Returns the variable's value now, which later updates do not change."""
        return wrap(self._handle)

    def assign(self, value: Any) -> Self:
        """Replaces the value. Like every op, this is queued."""
        return self._update("assign", "AssignVariableOp", value, validate_shape=True)

    def assign_add(self, value: Any) -> Self:
        """Adds to the value, atomically."""
        if self._updated_by_rows("Add", value) or updated_in_pieces(self, operator.iadd, value):
            return self
        return self._update("assign_add", "AssignAddVariableOp", value)

    def assign_sub(self, value: Any) -> Self:
        """Subtracts from the value, atomically."""
        if self._updated_by_rows("Sub", value) or updated_in_pieces(self, operator.isub, value):
            return self
        return self._update("assign_sub", "AssignSubVariableOp", value)

    def __iadd__(self, other: Any) -> Self:
        return self.assign_add(other)

    def __isub__(self, other: Any) -> Self:
        return self.assign_sub(other)

    def _updated_by_rows(self, how: str, value: Any) -> bool:
        """Adds or subtracts just the rows of `value` that are not zero, if those are known."""
        if (rows := rows_for(self._stand_in.resource, value)) is not None:
            with writer_of(self).lock, DeviceScope(rows.device):
                update_rows(f"ResourceScatterNd{how}", self._resource, rows)
        return rows is not None

    def _update(self, name: str, kernel: str, value: Any, **attrs: Any) -> Self:
        """Checks and converts `value`, and queues the op `kernel`, which assigns or adds it."""
        default_float = self.device._context.default_float
        given = (
            value.dtype if isinstance(value, Tensor) else to_array(value, None, default_float)[1]
        )
        if given is not self.dtype and not fits(given._kind, self.dtype):
            raise InvalidTypeError(f"{name}: cannot store {given} in a {self.dtype} variable")
        if not isinstance(value, Tensor):
            value = wrap(literal(*to_array(value, self.dtype, default_float)))
        shape = known_shape(value)
        if shape is not None and shape != self.shape and None not in shape:
            if name == "assign" and shape:
                raise InvalidArgumentError(f"assign: shapes differ: {self.shape} and {shape}")
            check_broadcasts_to(name, shape, self.shape)
            with DeviceScope(self._resource._handle.home):
                value = expanded(value, self.shape)
        value = cast(value, self.dtype)
        with writer_of(self).lock:  # Or it could come between another thread's read and write.
            ops(kernel, self._resource, value, shapes=[], **attrs)
        return self

    def __deepcopy__(self, memo: object) -> "Variable":
        return Variable(self, self.device, self.trainable)
