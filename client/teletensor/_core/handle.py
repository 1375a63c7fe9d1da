"""Handles: the immutable values that tensors point at."""

import itertools
import math
from typing import TYPE_CHECKING, Any, NamedTuple

from teletensor._wire import codec
from teletensor._wire.codec import Array
from teletensor._wire.dtypes import DType
from teletensor._wire.errors import TracedValueError

# The one circle of imports: a handle names its device, and a device takes and makes handles.
if TYPE_CHECKING:
    from teletensor._core.device import Device

# What is known of a shape. None stands for an unknown dimension, or an unknown rank.
Dims = tuple[int | None, ...]
Shape = Dims | None

# The client remembers a value up to this size, and may send it inside an op.
SMALL_BYTES = 1024


# For handles that no worker knows. Theirs are positive.
new_local_ref = itertools.count(-1, -1).__next__


class VariableInfo(NamedTuple):
    """What the client knows of the variable behind a resource."""

    dtype: DType
    shape: Shape
    trainable: bool
    shared: bool = False  # Other clients may be updating it.


class Handle:
    """A value on a device, or one that was written in the program and has no device yet."""

    __slots__ = ("__weakref__", "device", "dtype", "mirrors", "ref", "shape", "value", "variable")

    device: "Device | None"
    dtype: DType
    shape: Shape  # It may become better known, but never changes.
    value: Array | None
    mirrors: dict[Any, Any] | None  # Copies on other workers, which die with this handle.
    ref: Any  # What an instruction calls it. Unless it is a Constant, no other handle has it.
    variable: "VariableInfo"  # Set only on the resource of a Variable.
    is_variable = False  # It stands for a variable, which an op reads with `current`.
    follows_op = False  # It is on several devices, and an op takes the `part_for` its own.

    def __init__(self, device: "Device | None", dtype: DType, value: Array) -> None:
        self.device = device
        self.dtype = dtype
        self.shape = value.shape
        self.value = value
        self.mirrors = None
        self.ref = new_local_ref()

    @property
    def home(self) -> "Device":
        """Where to put another value for it to lie as this one does.

        That is its device, but on a mesh it also says which worker has which block.
        """
        return self.device  # type: ignore[return-value]

    def current(self) -> "Handle":
        """The handle of its value now: itself, unless it stands for a variable."""
        return self

    def part_for(self, where: "Device | str | None") -> "Handle":
        """What an op on that device uses. Only for a handle that `follows_op` is that another."""
        return self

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


class Symbol(Handle):
    """Stands for a value while a function or graph is traced."""

    __slots__ = ("formula", "home", "name", "owner")

    formula: Any  # Set on some integer scalars; see `formulas.py`.

    home: "Device"

    def __init__(self, owner: object, name: str, home: "Device", dtype: DType, shape: Shape):
        self.owner = owner  # A token of its trace. The trace itself would form a cycle.
        self.name = name
        self.home, self.device, self.dtype, self.shape = home, home._whole, dtype, shape
        self.value = self.mirrors = None
        self.ref = new_local_ref()

    def no_value(self) -> TracedValueError:
        """The error for asking a traced tensor for its value."""
        return TracedValueError(
            f"{self.name} is a traced tensor, which has no value here. For `if` or `while` on it, "
            "use tt.cond, tt.where or tt.while_loop. For its value, return it from the tt.function "
            "or fetch it with graph.run"
        )


def literal(value: Array, dtype: DType) -> Handle:
    """An operand from the program's own memory. A large one is sent when an op takes it."""
    if codec.wire_size(value, dtype) <= SMALL_BYTES:
        return Constant(dtype, value)
    return Handle(None, dtype, value)
