"""The Tensor class."""

import math
from collections.abc import Generator
from functools import cache
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np

from teletensor._core.device import Device
from teletensor._core.dispatch import current_handler, dispatch
from teletensor._core.handle import Handle, Symbol
from teletensor._core.implicit_fetches import refuse_if_strict, warn_of_fetch
from teletensor._core.notebook import html_table
from teletensor._core.placement import destination
from teletensor._core.scope import contexts
from teletensor._core.signature import Signature
from teletensor._wire import dtypes
from teletensor._wire.codec import Array
from teletensor._wire.dtypes import DType
from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError
from teletensor._wire.protocol import CHUNK_BYTES
from teletensor._wire.summary import format_bytes

if TYPE_CHECKING:
    from teletensor._core.tensor_api import TensorApi

    _Operators = TensorApi["Tensor"]
else:
    _Operators = object


class Tensor(_Operators):
    """An array that lives on a device. Make one with `asarray`.

    Operations on it are queued and return at once. `.numpy()` waits for its value.
    """

    __slots__ = (
        "__weakref__",
        "_handle",
        "_is_array",
        "_large_views",
        "_statement",
        "_views",
        "_writer",
    )

    _handle: Handle
    _is_array: bool  # Set if it was made as an array. Other 0-d tensors act as NumPy's scalars.
    _views: set[Any]  # Weak references. Set once it has had one.
    _large_views: set[Any]  # Those whose values share its memory.
    _writer: Any  # Set once it has been written to.
    _statement: Any  # Set on what may become `x[key] += y`; see `_array/augmented.py`.
    _permuted = False  # Whether NumPy might not hold it in row-major order.
    _kind = "Tensor"
    _can_be_scalar = True  # It is no view and no variable.

    def __init_subclass__(cls, *, can_be_scalar: bool = False) -> None:
        cls._can_be_scalar = can_be_scalar

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise InvalidTypeError("Tensor cannot be called: make a tensor with tt.asarray(data)")

    @property
    def dtype(self) -> DType:
        return self._handle.dtype

    @property
    def device(self) -> Device:
        return cast(Device, self._handle.device)

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis. This waits if only the worker knows them.

        In a traced tensor's shape, a size that is not known is None.
        """
        handle = self._handle
        if handle.shape is None or None in handle.shape:
            self.device._context.learn_shape(handle)
        return cast(tuple[int, ...], handle.shape)

    @property
    def ndim(self) -> int:
        shape = self._handle.shape
        if shape is None and isinstance(self._handle, Symbol):
            raise InvalidArgumentError(
                f"the rank of the traced tensor {self._handle.name} is unknown; reshape it first"
            )
        return len(self.shape if shape is None else shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of the elements. A string counts as 8 bytes, like an object in NumPy."""
        return self.size * self.dtype.itemsize

    @property
    def itemsize(self) -> int:
        """The bytes of one element."""
        return self.dtype.itemsize

    @property
    def name(self) -> str:
        """A traced tensor's name in its graph, such as `MatMul:0`."""
        if not isinstance(self._handle, Symbol):
            raise AttributeError("only a traced tensor has a name")
        return self._handle.name

    def _update_target(self, what: str, value: object) -> Self:
        """What an update with `value` goes to: itself, unless it is on several devices."""
        return self

    def __hash__(self) -> int:
        # By identity, as `asyncio.gather` and a graph's feeds need.
        return id(self)

    def numpy(self, *, timeout: float | None = None) -> Array:
        """Waits for the value, for `timeout` seconds at most, and returns it as a new array."""
        return self.device._context.fetch([self._handle.current()], timeout)[0]

    def item(self) -> Any:
        """Waits for the only element, and returns it as a Python value."""
        return self._scalar("a Python scalar")

    def tolist(self) -> Any:
        """Waits for the value, and returns it as nested lists."""
        return self.numpy().tolist()

    def copy(self) -> "Tensor":
        """A tensor with the same value, which later writes do not reach."""
        handle = self._handle
        if self.device._runs_ops and handle.dtype is not dtypes.resource:
            # It shares the memory, but a tape must be able to tell it from the original.
            (handle,) = dispatch(
                copy_signature(handle.dtype), (handle,), (handle.shape,), self.device
            )
        elif handle.value is not None:
            handle = current_handler().copy_on_host(handle)
        return as_array(wrap(handle))

    def __await__(self) -> Generator[Any, None, Array]:
        import asyncio

        future = self.device._context.fetch_async(
            [self._handle.current()], None, lambda arrays: arrays[0]
        )
        return asyncio.wrap_future(future).__await__()

    def to_device(self, device: Device | str, /, *, stream: None = None) -> "Tensor":
        """A copy on `device`. Between workers it travels directly, and this does not wait.

        `device` may belong to another context that has this tensor's worker. Then this waits for
        the value to be computed, and nothing is downloaded.
        """
        if stream is not None:
            raise InvalidArgumentError("to_device: streams are not supported; use an Executor")
        return wrap(move(self._handle, destination(device, self.device._context)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise InvalidArgumentError("a tensor cannot become a NumPy array without a copy")
        context, is_remote = self.device._context, self.device._runs_ops
        if is_remote:
            refuse_if_strict(context)
        value = self.numpy()
        if is_remote and value.nbytes > CHUNK_BYTES:
            warn_of_fetch(context, value.nbytes)
        return np.asarray(value, dtype)

    def _scalar(self, target: str) -> Any:
        """Waits for the only element. `target` says, for an error, what it was to become."""
        shape = self._handle.shape
        if shape is None or all(dim in (1, None) for dim in shape):
            value = self.numpy()
            if value.size == 1:
                return value.item()
        problem = InvalidArgumentError if target == "bool" else InvalidTypeError
        raise problem(
            f"only a tensor with one element converts to {target}; this one has shape {self.shape}"
        )

    def __bool__(self) -> bool:
        return bool(self._scalar("bool"))

    def __int__(self) -> int:
        return int(self._scalar("int"))

    def __float__(self) -> float:
        return float(self._scalar("float"))

    def __complex__(self) -> complex:
        return complex(self._scalar("complex"))

    def __index__(self) -> int:
        if self.dtype._kind not in ("int", "uint") or self.ndim:
            raise InvalidTypeError(
                f"only an integer scalar is an index, not a {self.dtype} tensor "
                f"of shape {self.shape}"
            )
        return int(self)

    def __format__(self, spec: str) -> str:
        if spec:
            return format(self._scalar("a formatted number"), spec)
        is_number = self._handle.shape == () and not isinstance(self._handle, Symbol)
        return str(self.numpy()[()]) if is_number and self.dtype._in_numpy else str(self)

    def __copy__(self) -> "Tensor":
        return self.copy()

    def __deepcopy__(self, memo: object) -> "Tensor":
        return self.__copy__()

    def __repr__(self) -> str:
        handle = self._handle
        values = self.device._context.summarize(handle.current())
        shape = "<unknown>" if handle.shape is None else handle.shape
        where = self.device._describe(handle)
        return f"{self._kind}({values}, shape={shape}, dtype={handle.dtype}, {where})"

    def _repr_html_(self) -> str:
        handle = self._handle
        values = self.device._context.summarize(handle.current()).replace(
            "\n" + " " * len("Tensor("), "\n"
        )
        shape = "unknown" if handle.shape is None else handle.shape
        size = format_bytes(handle.known_bytes) if handle.known_bytes else ""
        columns = ("shape", "dtype", "size", "device")
        table = html_table(columns, [(shape, handle.dtype, size, handle.device)], text=values)
        return table + self.device._draw(handle)


def wrap(handle: Handle) -> Tensor:
    """A new tensor with the value that `handle` has now."""
    tensor = object.__new__(Tensor)
    tensor._handle = handle.current()
    return tensor


def unwrapped(value: Any) -> Any:
    """The tensor that `value` stands for, if it has a `__teletensor__` method, and else `value`."""
    method = getattr(type(value), "__teletensor__", None)
    return value if method is None else method(value)


def snapshot(tensor: Tensor) -> Tensor:
    """A tensor with the very same value as `tensor`, which later writes to that do not reach."""
    return wrap(tensor._handle)


def as_array(tensor: Tensor) -> Tensor:
    """Marks a tensor as one that NumPy would hold as an array, even if it is 0-d."""
    tensor._is_array = True
    return tensor


def is_numpy_scalar(x: Tensor) -> bool:
    """Whether NumPy would have a scalar in its place, such as a sum, and not a 0-d array."""
    return x._can_be_scalar and x._handle.shape == () and not hasattr(x, "_is_array")


@cache
def copy_signature(dtype: DType) -> Signature:
    """The op that copies a value to its own device."""
    return Signature("Identity", {"T": dtype}, 1, (dtype,), copies=True)


def move(handle: Handle, device: Device) -> Handle:
    """`handle` if it is on `device`, and otherwise a copy there."""
    if handle.device is device or device._holds(handle):
        return handle
    if handle.dtype is dtypes.resource:
        raise InvalidArgumentError(f"a resource stays where it was made, on {handle.device}")
    if handle.device is not None and handle.device._context is not device._context:
        return contexts.hand_over([handle.current()], device)[0]
    return dispatch(copy_signature(handle.dtype), (handle,), (handle.shape,), device)[0]
