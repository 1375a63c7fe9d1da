"""Queues TensorFlow's ops, for a caller that has worked out the shapes of their results.

`op` is the usual way. Here and in the other rules, a function that checks something takes the
public function's `name` first, so that an error can begin with it.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache, wraps
from typing import Any, TypeVar

import numpy as np

from teletensor._array.rules import layouts
from teletensor._core.attr_values import read_attr
from teletensor._core.device import Backend, Device
from teletensor._core.dispatch import current_handler, dispatch
from teletensor._core.handle import Constant, Handle, Shape, literal
from teletensor._core.nest import map_leaves
from teletensor._core.opdefs import InputCodes, bind
from teletensor._core.placement import place
from teletensor._core.raw_ops import current_catalog
from teletensor._core.scope import DeviceScope, current_scope, default_context
from teletensor._core.signature import Signature
from teletensor._core.tensor import Tensor, wrap
from teletensor._wire import dtypes
from teletensor._wire.dtypes import DType
from teletensor._wire.errors import CHECK_PREFIX, InvalidArgumentError, ValueOverflowError

Input = Tensor | list[Tensor]
Function = TypeVar("Function", bound=Callable[..., Any])


@lru_cache(maxsize=4096)
def signature_of(
    name: str, codes: InputCodes, attrs: tuple[tuple[str, Any], ...] = ()
) -> Signature:
    """Returns the signature of the op `name`, for these input dtype codes and attrs."""
    definition = current_catalog()[name]
    given = tuple((key, read_attr(name, definition.attrs[key], value)) for key, value in attrs)
    return bind(definition, codes, given)


def ops(
    name: str,
    *inputs: Input,
    shapes: Sequence[Shape],
    device: Device | str | None = None,
    **attrs: Any,
) -> list[Tensor]:
    """Queues the op `name`, and returns its results, for which the caller gives the `shapes`.

    A list input is given as a list, and a list attr as a tuple. Attrs that follow from the inputs,
    such as `T`, may be left out.
    """
    handles: list[Handle] = []
    codes: list[int | tuple[int, ...]] = []
    for each in inputs:
        if isinstance(each, list):
            handles += [tensor._handle for tensor in each]
            codes.append(tuple(tensor.dtype._code for tensor in each))
        else:
            handles.append(each._handle)
            codes.append(handles[-1].dtype._code)
    signature = signature_of(name, tuple(codes), tuple(attrs.items()))
    return list(map(wrap, dispatch(signature, handles, shapes, device)))


def op(name: str, *inputs: Input, shape: Shape, **attrs: Any) -> Tensor:
    """Queues the op `name`, as `ops` does, and returns its only result."""
    return ops(name, *inputs, shapes=(shape,), **attrs)[0]


def op_on(x: Tensor, name: str, operand: Tensor, shape: Shape) -> Tensor:
    """Queues an op that takes a tensor and its sizes or axes. It is a quicker form of `op`."""
    first, second = x._handle, operand._handle
    signature = signature_of(name, (first.dtype._code, second.dtype._code))
    return wrap(dispatch(signature, (first, second), (shape,))[0])


def known_shape(x: Tensor) -> Shape:
    """Returns as much of the shape as the client knows. Unlike `x.shape`, it never waits."""
    return x._handle.shape


def known_size(x: Tensor, axis: int) -> int | None:
    """Returns the size of an axis, or None if it is unknown. The rank must be known."""
    return (x._handle.shape or ())[axis]


def constant(value: Any, dtype: DType) -> Tensor:
    """Makes a constant for an op to take. It has no device, so do not return it to the program."""
    return wrap(literal(np.array(value, dtype.dtype), dtype))


@lru_cache(maxsize=4096)
def _ints(values: Any) -> Constant:
    try:
        return Constant(dtypes.int64, np.array(values, np.int64))
    except OverflowError:
        raise ValueOverflowError(f"a size does not fit in 64 bits: {values}") from None


def ints(values: int | Sequence[int]) -> Tensor:
    """Makes an int64 constant of axes, sizes or indices."""
    return wrap(_ints(values if isinstance(values, int) else tuple(values)))


@lru_cache(maxsize=256)
def _axis(axis: int) -> Constant:
    return Constant(dtypes.int32, np.array(axis, np.int32))


def axis_operand(axis: int) -> Tensor:
    """Makes an int32 constant of an axis, for a gather or a concatenation.

    A worker must check a gather's int64 axis, which would keep the op from being fused.
    """
    return wrap(_axis(axis))


def cast(x: Tensor, dtype: DType) -> Tensor:
    """Casts `x` to `dtype`, or returns `x` itself if it has that dtype."""
    handle = x._handle
    if handle.dtype is dtype:
        return x
    if handle.device is None and handle.value is not None:
        return wrap(literal(handle.value.astype(dtype.dtype), dtype))
    if dtype is dtypes.bool and handle.dtype._kind == "complex":  # Cast reads only the real part.
        return op("NotEqual", x, constant(0, handle.dtype), shape=handle.shape)
    return op("Cast", x, shape=handle.shape, DstT=dtype)


def context_of(*operands: Any) -> Backend:
    """Returns the context of the first operand that is on a device, or else the default one."""
    for each in operands:
        if isinstance(each, Tensor) and each._handle.device is not None:
            return each._handle.device._context
    return default_context()


def colocated(name: str, *tensors: Tensor) -> AbstractContextManager[None]:
    """Returns a scope for the device where a single op on `tensors` would run.

    It keeps all the steps of a function there, including those whose inputs are only constants.
    """
    handles, wanted = [each._handle for each in tensors], current_scope().device
    home = handles[0].device if handles and wanted is None else None
    for handle in handles:
        if handle.device is not home:
            home = None
    is_usual = home is not None and home._has_array_ops and not handles[0].is_variable
    return DeviceScope(home if is_usual else place(name, handles, wanted))


def composite(function: Function) -> Function:
    """Decorates a public function that queues several ops, so that it acts as one op does.

    Its steps are `colocated` with its tensor arguments. Its results are new plain tensors, even if
    the steps ended on a view, a constant or an argument; only `out` is returned as it is. If
    `layouts.RULES` has the function's name, the result gets NumPy's memory order.
    """
    name = function.__name__
    rule = layouts.RULES.get(name)

    @wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        tensors = []
        for each in (*args, *kwargs.values()):
            if isinstance(each, Tensor):
                tensors.append(each)
            elif isinstance(each, list | tuple):
                tensors += [item for item in each if isinstance(item, Tensor)]
        with colocated(name, *tensors):
            result = function(*args, **kwargs)
            if kwargs and result is kwargs.get("out"):
                return result
            if not isinstance(result, Tensor):
                return map_leaves(lambda x: _detached(x) if isinstance(x, Tensor) else x, result)
            result = _detached(result)
        if rule is not None and any(each._permuted for each in tensors):
            return layouts.ordered_by(result, rule, *args, **kwargs)
        return result

    return run  # type: ignore[return-value]


def _detached(x: Tensor) -> Tensor:
    """Returns a plain tensor on a device, with the value that `x` has now."""
    if x._handle.device is None:
        return op("Identity", x, shape=known_shape(x))
    return wrap(x._handle)


def require(
    x: Tensor,
    condition: Tensor,
    message: str,
    error: type[InvalidArgumentError] = InvalidArgumentError,
) -> Tensor:
    """Returns `x`, or an error in its place unless all of `condition` holds.

    The worker makes the check, so this does not wait, and the error is raised when the value is
    needed.
    """
    good, bad = (constant(value, dtypes.float32) for value in (0, np.nan))
    flags = op("SelectV2", condition, good, bad, shape=known_shape(condition))
    text = f"{CHECK_PREFIX}{error.__name__}: {message}"
    checked = op("CheckNumerics", flags, shape=known_shape(flags), message=text)
    return ops("IdentityN", [x, checked], shapes=(known_shape(x), known_shape(flags)))[0]


def goes_to_xla() -> bool:
    """Returns whether XLA will compile the ops queued now.

    It plans memory by itself, and takes far longer to compile many pieces than one.
    """
    return current_handler().lowering.for_xla
