"""The Tensor class, and fetching."""

import math
from functools import cache
from typing import TYPE_CHECKING, Any, NoReturn, cast

import numpy as np

from teletensor._core.device import Backend, Device
from teletensor._core.dispatch import dispatch, resolve
from teletensor._core.handle import Handle
from teletensor._core.nest import leaves, map_leaves
from teletensor._core.signature import Signature
from teletensor._wire import dtypes
from teletensor._wire.codec import Array
from teletensor._wire.dtypes import DType
from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError

if TYPE_CHECKING:
    from teletensor._core.tensor_api import TensorApi
else:
    TensorApi = object


class Tensor(TensorApi):
    """An array that lives on a device. Make one with `asarray`.

    Operations on it are queued and return at once. `.numpy()` waits for its value.
    """

    __slots__ = ("__weakref__", "_handle")
    __hash__ = None  # type: ignore[assignment]

    _handle: Handle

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
        """The size of each axis. This waits if only the worker knows them."""
        handle = self._handle
        if handle.shape is None or None in handle.shape:
            self.device._context._learn_shape(handle)
        return cast(tuple[int, ...], handle.shape)

    @property
    def ndim(self) -> int:
        shape = self._handle.shape
        return len(self.shape if shape is None else shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of the elements. A string counts as 8 bytes, like an object in NumPy."""
        return self.size * self.dtype.itemsize

    def numpy(self) -> Array:
        """Waits for the value, and returns it as a new array."""
        return self.device._context._fetch([self._handle])[0]

    def to_device(self, device: Device | str, /, *, stream: None = None) -> "Tensor":
        """A copy on `device`. Between workers it travels directly, and this does not wait."""
        if stream is not None:
            raise InvalidArgumentError("to_device: streams are not supported; use an Executor")
        return wrap(move(self._handle, resolve(device, self.device._context)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise InvalidArgumentError("a tensor cannot become a NumPy array without a copy")
        return np.asarray(self.numpy(), dtype)

    def _scalar(self, target: str) -> Any:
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

    def __copy__(self) -> "Tensor":
        return wrap(self._handle)  # Handles never change, so the copy can share this one.

    def __deepcopy__(self, memo: object) -> "Tensor":
        return self.__copy__()

    def __reduce__(self) -> NoReturn:
        raise InvalidTypeError(
            "a Tensor cannot be pickled, as its value lives on a worker: pickle x.numpy() or "
            "tt.fetch(nest), and call tt.asarray after loading"
        )

    def __repr__(self) -> str:
        handle = self._handle
        values = self.device._context._summarize(handle)
        shape = "<unknown>" if handle.shape is None else handle.shape
        return f'Tensor({values}, shape={shape}, dtype={handle.dtype}, device="{handle.device}")'


def wrap(handle: Handle) -> Tensor:
    tensor = object.__new__(Tensor)
    tensor._handle = handle
    return tensor


@cache
def copy_signature(dtype: DType) -> Signature:
    return Signature("Identity", {"T": dtype}, 1, (dtype,), copies=True)


def move(handle: Handle, device: Device) -> Handle:
    if handle.device is device:
        return handle
    if handle.dtype is dtypes.resource:
        raise InvalidArgumentError(f"a resource stays where it was made, on {handle.device}")
    return dispatch(copy_signature(handle.dtype), (handle,), (handle.shape,), device)[0]


def fetch(nest: Any) -> Any:
    """The nest with each tensor replaced by its NumPy value, in one round trip.

    A nest is a tensor, or lists, tuples, dicts and dataclasses of nests. Other leaves stay.
    """
    wanted: dict[Backend, dict[Handle, None]] = {}
    handles = []
    for leaf in leaves(nest):
        if isinstance(leaf, Tensor):
            handles.append(leaf._handle)
            wanted.setdefault(leaf.device._context, {})[handles[-1]] = None
    values: dict[Handle, Array] = {}
    for context, group in wanted.items():
        values.update(zip(group, context._fetch(list(group)), strict=True))
    order = iter(handles)
    return map_leaves(lambda leaf: values[next(order)] if isinstance(leaf, Tensor) else leaf, nest)
