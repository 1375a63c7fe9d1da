"""Gives Tensor its operators, including the reflected and the in-place ones."""

from collections.abc import Callable
from functools import partial
from typing import Any

from teletensor._array.augmented import note_operator
from teletensor._array.basic_indexing import update_small_view
from teletensor._array.linalg.matmul import matmul
from teletensor._array.rules import kernels as table
from teletensor._array.rules.broadcasting import Unary
from teletensor._array.rules.ops import cast, op
from teletensor._array.rules.promotion import OPERAND_TYPES
from teletensor._array.rules.shapes import incompatible, is_partly_unknown
from teletensor._array.rules.sizes import shape_vector
from teletensor._array.views import View
from teletensor._array.writes import Write, perform, updated_in_pieces
from teletensor._core.convert import fits
from teletensor._core.scope import is_out_of_place
from teletensor._core.tensor import Tensor, is_numpy_scalar, snapshot
from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError

Operator = Callable[[Tensor, Any], Any]

_BINARY = {
    "add": table.ADD,
    "sub": table.SUBTRACT,
    "mul": table.MULTIPLY,
    "truediv": table.DIVIDE,
    "floordiv": table.FLOOR_DIVIDE,
    "mod": table.REMAINDER,
    "pow": table.POW,
    "and": table.BITWISE_AND,
    "or": table.BITWISE_OR,
    "xor": table.BITWISE_XOR,
    "lshift": table.LEFT_SHIFT,
    "rshift": table.RIGHT_SHIFT,
}
_COMPARISONS = {
    "eq": table.EQUAL,
    "ne": table.NOT_EQUAL,
    "lt": table.LESS,
    "le": table.LESS_EQUAL,
    "gt": table.GREATER,
    "ge": table.GREATER_EQUAL,
}
_UNARY = {
    "neg": table.NEGATIVE,
    "pos": table.POSITIVE,
    "abs": table.ABS,
    "invert": table.BITWISE_INVERT,
}
_NEVER_FAIL = ("add", "subtract", "multiply", "divide")  # On floats, with the same dtype.
_FAIL_ON_INTEGERS = ("floor_divide", "remainder", "pow")  # By zero, or to a negative power.


def _matmul(self: Tensor, other: Any) -> Any:
    return matmul(self, other) if isinstance(other, OPERAND_TYPES) else NotImplemented


def _reflected_matmul(self: Tensor, other: Any) -> Any:
    return matmul(other, self) if isinstance(other, OPERAND_TYPES) else NotImplemented


def _in_place_operator(name: str, operator: Operator) -> Operator:
    """Builds a method such as `__iadd__` from the plain `operator`."""

    def update(self: Tensor, other: Any) -> Any:
        if not isinstance(other, OPERAND_TYPES):
            return NotImplemented
        if is_out_of_place.get() and not self._handle.is_variable:
            return operator(self, other)
        # Shortcuts first, and then the general write.
        if type(self) is View:
            if name in _NEVER_FAIL and update_small_view(self, operator, other):
                return self
        elif is_numpy_scalar(self) and not hasattr(self, "_statement"):
            return operator(self, other)
        elif name in _NEVER_FAIL and updated_in_pieces(self, update, other):
            return self
        if isinstance(other, Tensor) and type(other) is not Tensor and other is not self:
            other = snapshot(other)  # A view or a variable is read now, before the write.
        change = partial(_result_for_storing, name, operator, other)
        # NumPy gives a scalar for a sum or an element, and scalars do not change.
        if is_numpy_scalar(self):
            result = operator(self, other)
        else:
            risky = (
                name in _FAIL_ON_INTEGERS and self.dtype._kind != "float"
            ) or _has_unknown_shape(other)
            perform(self, Write(change, other, risky=risky))
            result = self
        if hasattr(self, "_statement"):
            note_operator(self, result, change, other)
        return result

    return update


def _has_unknown_shape(operand: Any) -> bool:
    """Returns whether only the worker can tell if the shape of `operand` fits."""
    return isinstance(operand, Tensor) and is_partly_unknown(operand._handle.shape)


def _result_for_storing(name: str, operator: Operator, other: Any, x: Tensor) -> Tensor:
    """Returns `operator(x, other)` with the dtype and shape of `x`, or raises an error."""
    result: Tensor = operator(x, other)
    old, new = x._handle, result._handle
    if new.dtype is not old.dtype:
        if not fits(new.dtype._kind, old.dtype):
            raise InvalidTypeError(f"{name}: cannot store {new.dtype} in place in {old.dtype}")
        result = cast(result, old.dtype)
    if new.shape != old.shape and incompatible(new.shape, old.shape):
        raise InvalidArgumentError(
            f"{name}: cannot store shape {new.shape} in place in shape {old.shape}"
        )
    if _has_unknown_shape(result) and isinstance(other, Tensor) and other._handle.shape != ():
        # The operand may have made it larger, and then this fails.
        result = op("BroadcastTo", result, shape_vector(x), shape=old.shape)
    return result


def _unary(function: Unary) -> Callable[[Tensor], Tensor]:
    return lambda self: function.apply(self)


def install() -> None:
    """Sets the operators on the class Tensor."""
    pairs = {key: (each.name, each.operator, each.reflected) for key, each in _BINARY.items()}
    pairs["matmul"] = ("matmul", _matmul, _reflected_matmul)
    methods: dict[str, Any] = {}
    for key, (name, forward, reflected) in pairs.items():
        methods |= {
            key: forward,
            f"r{key}": reflected,
            f"i{key}": _in_place_operator(name, forward),
        }
    methods |= {key: function.operator for key, function in _COMPARISONS.items()}
    methods |= {key: _unary(function) for key, function in _UNARY.items()}
    for key, method in methods.items():
        setattr(Tensor, f"__{key}__", method)
