"""Gives Tensor its operators."""

from collections.abc import Callable
from typing import Any

from teletensor._array import kernels as table
from teletensor._array.broadcasting import Unary
from teletensor._array.matmul import matmul
from teletensor._array.ops import cast
from teletensor._array.promotion import OPERAND_TYPES
from teletensor._array.shapes import incompatible
from teletensor._array.views import before_write, write
from teletensor._core.convert import fits
from teletensor._core.tensor import Tensor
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


def _matmul(self: Tensor, other: Any) -> Any:
    return matmul(self, other) if isinstance(other, OPERAND_TYPES) else NotImplemented


def _reflected_matmul(self: Tensor, other: Any) -> Any:
    return matmul(other, self) if isinstance(other, OPERAND_TYPES) else NotImplemented


def _in_place(name: str, operator: Operator) -> Operator:
    def update(self: Tensor, other: Any) -> Any:
        # NumPy gives a scalar for a sum or an element, and scalars do not change.
        if type(self) is Tensor and self._handle.shape == () and not hasattr(self, "_is_array"):
            return operator(self, other)
        before_write(self)
        result = operator(self, other)
        if result is NotImplemented:
            return result
        old, new = self._handle, result._handle
        if new.dtype is not old.dtype:
            if not fits(new.dtype._kind, old.dtype):
                raise InvalidTypeError(f"{name}: cannot store {new.dtype} in place in {old.dtype}")
            new = cast(result, old.dtype)._handle
        if new.shape != old.shape and incompatible(new.shape, old.shape):
            raise InvalidArgumentError(
                f"{name}: cannot store shape {new.shape} in place in shape {old.shape}"
            )
        write(self, new)
        return self

    return update


def _unary(function: Unary) -> Callable[[Tensor], Tensor]:
    return lambda self: function.apply(self)


def install() -> None:
    pairs = {key: (each.name, each.operator, each.reflected) for key, each in _BINARY.items()}
    pairs["matmul"] = ("matmul", _matmul, _reflected_matmul)
    methods: dict[str, Any] = {}
    for key, (name, forward, reflected) in pairs.items():
        methods |= {key: forward, f"r{key}": reflected, f"i{key}": _in_place(name, forward)}
    methods |= {key: function.operator for key, function in _COMPARISONS.items()}
    methods |= {key: _unary(function) for key, function in _UNARY.items()}
    for key, method in methods.items():
        setattr(Tensor, f"__{key}__", method)
