"""Runs an elementwise function, given its entry in the table in `kernels.py`.

The first call takes the general path, which promotes, casts and broadcasts. If that comes to a
single op, its signature is cached, and later calls with the same dtype go straight to `dispatch`.
Loops of small ops spend their time on that fast path, so it is written out with few calls.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from teletensor._array.rules.conversion import as_tensor
from teletensor._array.rules.layouts import elementwise_rule, keeping_order, ordered_by
from teletensor._array.rules.ops import (
    cast,
    colocated,
    constant,
    context_of,
    known_shape,
    op,
    signature_of,
)
from teletensor._array.rules.promotion import (
    OPERAND_TYPES,
    cached_scalar,
    numpy_loop,
    operands,
    promote,
    scalar_operand,
)
from teletensor._array.rules.shapes import broadcast
from teletensor._array.rules.sizes import MAX_BROADCAST_RANK, broadcast_op, needs_tiling
from teletensor._core.convert import PYTHON_KINDS
from teletensor._core.dispatch import dispatch
from teletensor._core.handle import Handle, Shape
from teletensor._core.signature import Signature
from teletensor._core.tensor import Tensor
from teletensor._wire.dtypes import DType, float64
from teletensor._wire.errors import InvalidTypeError

# An op's name, or a function of tensors that all have the dtype.
Kernel = str | Callable[..., Tensor]
# The kernel for each dtype name or kind of dtype. A key may list several, with spaces between.
Kernels = Mapping[str, Kernel]

_MAX_PLANS = 1024
_KIND_NAMES = {"int": "integer", "uint": "integer", "float": "real floating"}
_new = object.__new__


class _Elementwise:
    """An elementwise function: its kernels, and the signatures that it has cached."""

    def __init__(self, name: str, kernels: Kernels, *, floating: bool = False) -> None:
        """Takes the kernels by dtype.

        With `floating`, integers and booleans become floats first.
        """
        self.name = name
        self._floating = floating
        self._kernels = {key: kernel for keys, kernel in kernels.items() for key in keys.split()}
        # The signature and the result's shape, by each input's dtype code and shape. They are
        # kept only where the function is one op with no cast.
        self._plans: dict[tuple[Any, ...], tuple[Signature, tuple[Shape]]] = {}
        self._signatures: dict[int, Signature] = {}  # By the dtype's code alone.

    def _kernel_for(self, dtype: DType) -> Kernel | None:
        return self._kernels.get(dtype.name) or self._kernels.get(dtype._kind)

    def op_for(self, dtype: DType) -> str | None:
        """Returns the name of the op that is its kernel for `dtype`, if that is only one op."""
        kernel = self._kernel_for(dtype)
        return kernel if isinstance(kernel, str) else None

    def _dtype_for_exact(self, inputs: list[Tensor], dtype: DType) -> DType:
        """Returns the dtype to compute in, for inputs whose common one is an integer or boolean."""
        context = context_of(*inputs)
        if context.has_numpy_dtypes:
            if self._floating and self.name != "divide":  # NumPy picks a float for each input.
                dtype = promote(self.name, *(numpy_loop(self.name, each.dtype) for each in inputs))
            dtype = numpy_loop(self.name, dtype) if dtype._kind != "float" else dtype
            if self.name == "reciprocal":
                return dtype
        if self._floating and dtype._kind != "float":
            return context.default_float
        return context.default_float if dtype is float64 else dtype

    def _run(self, inputs: list[Tensor], dtype: DType) -> Tensor:
        """Casts `inputs` to `dtype` and queues its kernel. A single op is cached for next time."""
        if dtype._kind in ("bool", "int", "uint"):
            dtype = self._dtype_for_exact(inputs, dtype)
        kernel = self._kernel_for(dtype)
        if kernel is None:
            kinds = [key.rstrip("0123456789").replace("bfloat", "float") for key in self._kernels]
            accepted = " or ".join(dict.fromkeys(_KIND_NAMES.get(kind, kind) for kind in kinds))
            raise InvalidTypeError(f"{self.name}: the dtype must be {accepted}, not {dtype}")
        shape = broadcast(self.name, *map(known_shape, inputs))
        cast_first = any(each.dtype is not dtype for each in inputs)
        if cast_first or not isinstance(kernel, str) or needs_tiling(inputs, shape):
            with colocated(self.name, *inputs):
                inputs = [cast(each, dtype) for each in inputs]
                result = (
                    broadcast_op(kernel, *inputs) if isinstance(kernel, str) else kernel(*inputs)
                )
                return result if result._handle.device else unchanged(result)
        if len(self._plans) >= _MAX_PLANS:
            self._plans.clear()
        key = tuple(part for each in inputs for part in (dtype._code, known_shape(each)))
        signature = signature_of(kernel, (dtype._code,) * len(inputs))
        self._plans[key], self._signatures[dtype._code] = (signature, (shape,)), signature
        return op(kernel, *inputs, shape=shape)


class Unary(_Elementwise):
    """An elementwise function of one operand."""

    def apply(self, x: Any) -> Tensor:
        """Calls the function on a tensor, an array or a scalar."""
        if isinstance(x, Tensor):
            handle = x._handle
            if signature := self._signatures.get(handle.dtype._code):
                result = _new(Tensor)
                result._handle = dispatch(signature, (handle,), (handle.shape,))[0]
                return ordered_by(result, elementwise_rule, x) if x._permuted else result
        x = as_tensor(x)
        return keeping_order(self._run([x], x.dtype), x)


class Binary(_Elementwise):
    """An elementwise function of two operands. `operator` and `reflected` are Tensor's methods."""

    def __init__(self, name: str, kernels: Kernels, *, floating: bool = False) -> None:
        super().__init__(name, kernels, floating=floating)
        # Plain functions, so that they can be Tensor's methods with no call in between.
        self.operator = self._make_operator(swap=False)
        self.reflected = self._make_operator(swap=True)

    def apply(self, x1: Any, x2: Any) -> Tensor:
        """Calls the function on tensors, arrays or scalars."""
        result: Tensor = self.operator(x1, x2) if isinstance(x1, Tensor) else NotImplemented
        if result is NotImplemented and isinstance(x2, Tensor):
            result = self.reflected(x2, x1)
        return self._general(x1, x2) if result is NotImplemented else result

    def _general(self, x1: Any, x2: Any) -> Tensor:
        """Handles any operands, including those that need a conversion or a cast."""
        return keeping_order(self._run(*operands(self.name, x1, x2)), x1, x2)

    def _make_operator(self, *, swap: bool) -> Callable[[Tensor, Any], Any]:
        """Builds a method such as `__add__`, or with `swap` its reflection, `__radd__`."""
        plans, signatures, general = self._plans, self._signatures, self._general

        def operator(self: Tensor, other: Any) -> Any:
            first = self._handle
            second: Handle | None = None
            permuted = self._permuted
            if isinstance(other, Tensor):
                second = other._handle
                permuted |= other._permuted
            elif type(other) in PYTHON_KINDS:
                second = cached_scalar(other, first.dtype)
            elif isinstance(other, np.number):
                if first.dtype == other.dtype or not context_of(self).has_numpy_dtypes:
                    second = scalar_operand(other, first.dtype)
            elif not isinstance(other, OPERAND_TYPES):
                return NotImplemented
            if second is not None and second.dtype is first.dtype:
                if swap:
                    first, second = second, first
                code, left, right = first.dtype._code, first.shape, second.shape
                if right == () or (left == right and left and len(left) <= MAX_BROADCAST_RANK):
                    signature, shapes = signatures.get(code), (left,)
                elif left == ():
                    signature, shapes = signatures.get(code), (right,)
                else:
                    signature, shapes = plans.get((code, left, code, right), (None, (None,)))
                if signature is not None:
                    result = _new(Tensor)
                    result._handle = dispatch(signature, (first, second), shapes)[0]
                    return ordered_by(result, elementwise_rule, self, other) if permuted else result
            return general(other, self) if swap else general(self, other)

        return operator


class Guarded(Binary):
    """A function whose kernel does not give NumPy's result for some integers on its right.

    With NumPy's dtypes, `mend` takes the operands and the plain function, and gives that result.
    """

    def __init__(self, name: str, kernels: Kernels, mend: Callable[..., Tensor]) -> None:
        super().__init__(name, kernels)
        self._mend = mend

    def _make_operator(self, *, swap: bool) -> Callable[[Tensor, Any], Any]:
        plain, general = super()._make_operator(swap=swap), self._general

        def operator(self: Tensor, other: Any) -> Any:
            is_safe = self.dtype._kind == "float" or (type(other) is int and other > 0 and not swap)
            if (
                is_safe
                or not isinstance(other, OPERAND_TYPES)
                or not context_of(self).has_numpy_dtypes
            ):
                return plain(self, other)
            return general(other, self) if swap else general(self, other)

        return operator

    def _run(self, inputs: list[Tensor], dtype: DType) -> Tensor:
        plain, known = super()._run, inputs[1]._handle.value
        needs_guard = (
            dtype._kind in ("bool", "int", "uint") and context_of(*inputs).has_numpy_dtypes
        )
        if not needs_guard or (known is not None and (known > 0).all()):
            return plain(inputs, dtype)
        with colocated(self.name, *inputs):
            return self._mend(*inputs, lambda *operands: plain(list(operands), dtype))


def through(dtype: DType, name: str, *, back: bool = True) -> Kernel:
    """Makes a kernel that runs the op `name` in `dtype`, for a dtype that the op does not take.

    With `back`, the result is cast back to the dtype of the inputs.
    """

    def kernel(*inputs: Tensor) -> Tensor:
        result = broadcast_op(name, *(cast(each, dtype) for each in inputs))
        return cast(result, inputs[0].dtype) if back else result

    return kernel


def unchanged(x: Tensor) -> Tensor:
    """Returns a new tensor with the value of `x`. It is the kernel of `floor` for integers, say."""
    return op("Identity", x, shape=known_shape(x))


def select(condition: Tensor, x1: Any, x2: Any) -> Tensor:
    """Picks `x1` where `condition` is true, and `x2` elsewhere.

    Unlike `where`, it does not promote: it takes two tensors of one dtype, or a tensor and a
    number.
    """
    x1 = x1 if isinstance(x1, Tensor) else constant(x1, x2.dtype)
    x2 = x2 if isinstance(x2, Tensor) else constant(x2, x1.dtype)
    return broadcast_op("SelectV2", condition, x1, x2)
