"""Reads the keywords that many of NumPy's functions share, and adds them to functions."""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import numpy as np

from teletensor._array import elementwise
from teletensor._array.destinations import into
from teletensor._array.rules.conversion import as_tensor
from teletensor._array.rules.ops import Function, cast, context_of
from teletensor._array.rules.promotion import complex_of, is_scalar, promoted
from teletensor._array.rules.shapes import Axes, read_axes, read_axis
from teletensor._array.rules.sizes import flattened, reshaped, sizes, transposed
from teletensor._core.convert import fits
from teletensor._core.tensor import Tensor
from teletensor._wire import dtypes
from teletensor._wire.dtypes import DType
from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError, NoRemoteFormError

# A tensor's values do not depend on its order in memory, and it has no subclasses to keep.
ANY_ORDER = ("K", "A", "C", "F", None)
SORT_KINDS = (None, "quicksort", "mergesort", "heapsort", "stable")  # Every sort here is stable.


def check_choice(name: str, what: str, value: Any, choices: Sequence[Any]) -> None:
    """Raises unless an argument is one of the values that NumPy has for it."""
    if not any(value is each or (isinstance(value, str) and value == each) for each in choices):
        listed = ", ".join(map(repr, choices))
        raise InvalidArgumentError(f"{name}: {what} must be one of {listed}, not {value!r:.60}")


def unsupported(name: str, what: str) -> NoRemoteFormError:
    return NoRemoteFormError(f"{name}: {what} has no remote form")


def check_casting(name: str, source: DType, target: DType, casting: Any) -> None:
    """Raises unless NumPy's rule `casting` allows this cast."""
    is_narrowed = casting == "same_kind" and source._kind == target._kind  # Such as to `bfloat16`.
    if source is not target and not (
        is_narrowed or np.can_cast(source.dtype, target.dtype, casting)
    ):
        raise InvalidTypeError(f"{name}: casting={casting!r} cannot make {source} into {target}")


def cast_operand(name: str, value: Any, dtype: DType, casting: Any = None) -> Tensor:
    """Casts an operand for a ufunc's `dtype`.

    With no `casting`, NumPy's dtypes bring its rule "same_kind", and ours allow all but to drop an
    imaginary part.
    """
    x = value if isinstance(value, Tensor) else promoted(name, np.asarray(value))[0]
    if casting is None and (context_of(x).has_numpy_dtypes or is_complex(x)):
        casting = "same_kind"
    is_weak = type(value) in (int, float, complex) and fits(x.dtype._kind, dtype)
    if casting is not None and not is_weak:
        check_casting(name, x.dtype, dtype, casting)
    return cast(x, dtype)


def extended(function: Function, *, out: bool = False, **harmless: Sequence[Any]) -> Function:
    """Gives a function the keyword `out`, and keywords that change nothing at the listed values.

    The first of a keyword's values is its default. Any that is not listed is an error.
    """
    name = function.__name__

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not kwargs:
            return function(*args)
        for key in harmless.keys() & kwargs.keys():
            if (value := kwargs.pop(key)) not in harmless[key]:
                raise unsupported(name, f"{key}={value!r:.60}")
        target = kwargs.pop("out", None) if out else None
        return into(name, target, function(*args, **kwargs))

    defaults: dict[str, Any] = {"out": [None]} if out else {}
    signature, keyword = inspect.signature(function), inspect.Parameter.KEYWORD_ONLY
    added = [inspect.Parameter(x, keyword, default=y[0]) for x, y in (defaults | harmless).items()]
    vars(call)["__signature__"] = signature.replace(
        parameters=[*signature.parameters.values(), *added]
    )
    return call  # type: ignore[return-value]


def is_inexact(x: Tensor) -> bool:
    return x.dtype._kind in ("float", "complex")


def is_complex(x: Tensor) -> bool:
    return x.dtype._kind == "complex"


def conjugated(value: Any) -> Tensor:
    """Returns the complex conjugate. Unlike the ufunc, it leaves booleans as they are."""
    return elementwise.conj(x) if is_complex(x := as_tensor(value)) else x


def operand(value: Any) -> Any:
    """Returns a number as it is, so that it takes another operand's dtype, or else a tensor."""
    return value if is_scalar(value) else as_tensor(value)


def precise(value: Any) -> Tensor:
    """Returns a tensor. Python's floats become `float64`, whatever the default float is."""
    from_python = not isinstance(value, Tensor) and not has_tensor(value)
    return as_tensor(np.asarray(value) if from_python else value)


def has_tensor(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(has_tensor, value))
    return isinstance(value, Tensor)


def doubles(value: Any) -> Tensor:
    """Returns a tensor of `float64` or `complex128`."""
    x = precise(value)
    return cast(x, dtypes.complex128 if is_complex(x) else dtypes.float64)


def as_default(result: Tensor, *inputs: Any) -> Tensor:
    """Narrows a result of doubles to the default float, unless an input tensor has doubles too."""
    wide = (dtypes.float64, dtypes.complex128)
    tensors = [each for each in inputs if isinstance(each, Tensor | np.ndarray)]
    if result.dtype not in wide or any(each.dtype in wide for each in tensors):
        return result
    default = context_of(result).default_float
    return cast(result, complex_of(default) if is_complex(result) else default)


def on_host(value: Any) -> Any:
    """Fetches an argument that decides a result's shape, such as where to split."""
    if isinstance(value, Tensor):
        return value.numpy()
    return type(value)(map(on_host, value)) if type(value) in (list, tuple) else value


def with_one_axis(name: str, a: Any, axis: Any) -> tuple[Tensor, int]:
    """Returns a tensor and its axis, counted from the front. With no axis it is flattened."""
    x = as_tensor(a)
    return (flattened(x), 0) if axis is None else (x, read_axis(name, axis, x.ndim))


def merged_last(name: str, x: Tensor, axis: Axes | None) -> tuple[Tensor, list[Any]]:
    """Merges the axes to reduce into a last one. It also returns the sizes for `keepdims`."""
    axes, dims = read_axes(name, axis, x.ndim), sizes(x)
    others = [each for each in range(x.ndim) if each not in axes]
    length = math.prod(dims[each] for each in axes)
    merged = reshaped(transposed(x, [*others, *axes]), [*(dims[each] for each in others), length])
    return merged, [1 if each in axes else size for each, size in enumerate(dims)]


def along_axis(vector: Tensor, axis: int, rank: int) -> Tensor:
    """Reshapes a vector so that it broadcasts along `axis` of a tensor of this rank."""
    return reshaped(vector, [*sizes(vector), *[1] * (rank - axis - 1)])


def one_or_all(function: Callable[[Tensor], Tensor], arrays: Sequence[Any]) -> Any:
    results = tuple(function(as_tensor(each)) for each in arrays)
    return results[0] if len(results) == 1 else results
