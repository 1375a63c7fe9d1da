"""Handles: the immutable values that tensors point at."""

import math
from typing import TYPE_CHECKING, Any

from teletensor._wire import codec
from teletensor._wire.codec import Array
from teletensor._wire.dtypes import DType

if TYPE_CHECKING:
    from teletensor._core.device import Device

# What is known of a shape. None stands for an unknown dimension, or an unknown rank.
Dims = tuple[int | None, ...]
Shape = Dims | None

# The client remembers a value up to this size, and may send it inside an op.
SMALL_BYTES = 1024


class Handle:
    """A value on a device, or one that was written in the program and has no device yet."""

    __slots__ = ("__weakref__", "device", "dtype", "mirrors", "ref", "shape", "value")

    device: "Device | None"
    dtype: DType
    shape: Shape  # It may become better known, but never changes.
    value: Array | None
    mirrors: dict[Any, Any] | None  # Copies on other workers, which die with this handle.
    ref: Any  # What an instruction calls it.

    def __init__(self, device: "Device | None", dtype: DType, value: Array) -> None:
        self.device = device
        self.dtype = dtype
        self.shape = value.shape
        self.value = value
        self.mirrors = self.ref = None

    @property
    def known_bytes(self) -> int:
        """Its size, or 0 if that is unknown."""
        if self.shape is None:
            return 0
        return math.prod(dim or 0 for dim in self.shape) * self.dtype.itemsize


class Constant(Handle):
    """A small value that any op on any device can take as it is."""

    __slots__ = ()

    def __init__(self, dtype: DType, value: Array) -> None:
        data = codec.encode(value, dtype)
        super().__init__(None, dtype, codec.decode(data, dtype, value.shape))
        self.ref = (dtype._code, value.shape, data)


def literal(value: Array, dtype: DType) -> Handle:
    """An operand from the program's own memory. A large one is sent when an op takes it."""
    if codec.wire_size(value, dtype) <= SMALL_BYTES:
        return Constant(dtype, value)
    return Handle(None, dtype, value)
