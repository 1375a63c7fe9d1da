"""Devices, and what the core needs of the context that they belong to."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

from teletensor._core.handle import Handle, Shape
from teletensor._core.opdefs import Catalog
from teletensor._core.signature import Signature
from teletensor._wire import worker_pb2 as pb
from teletensor._wire.codec import Array
from teletensor._wire.device_names import parse_device_name
from teletensor._wire.dtypes import DType


class Backend(Protocol):
    """The working part of a context, as the library sees it. A program sees only `Context`."""

    default_float: DType
    catalog: Catalog  # The definitions of its workers' ops.
    warned_of_fetch: bool  # NumPy has been seen to fetch a large tensor.

    @property
    def closed(self) -> bool: ...

    @property
    def devices(self) -> Sequence["Device"]: ...

    @property
    def default_device(self) -> "Device": ...

    @property
    def host_device(self) -> "Device": ...

    @property
    def has_lost(self) -> bool:
        """Whether any tensor or device may have gone. If not, `is_lost` need not be asked."""

    def is_lost(self, handle: Handle) -> bool:
        """Whether the value went with a worker that restarted or was removed."""

    def find_device(self, name: str) -> "Device":
        """The first device that a full or partial name matches."""

    def adopt(self, device: "Device", name: str) -> None:
        """Gives a custom device a name, for as long as the program keeps it."""

    def fetch(self, handles: Sequence[Handle], timeout: float | None = None) -> list[Array]:
        """Waits for the values, in one round trip."""

    def fetch_async(
        self, handles: Sequence[Handle], timeout: float | None, then: Callable[[list[Array]], Any]
    ) -> Future[Any]:
        """A future of what `then` makes of the values."""

    def learn_shape(self, handle: Handle) -> None:
        """Waits for the shape, and sets it on `handle`."""

    def summarize(self, handle: Handle) -> str:
        """The values in short, or why there are none. It neither raises nor waits for long."""

    def settle(self, timeout: float | None = None) -> float | None:
        """Waits for the current executor's updates, and returns what is left of `timeout`."""

    def analyze(self, task: pb.GraphTask) -> pb.Answer:
        """Has a worker do what needs TensorFlow's graph code, and waits for it."""

    def analyze_later(self, task: pb.GraphTask, then: Callable[[pb.Answer], None]) -> None:
        """As `analyze`, without waiting. `then` runs on a link's thread, and must not block."""

    def drop(self, signature: Signature) -> None:
        """Frees what workers have made of a signature. A finalizer may call this."""


class Device:
    """A place where tensors live. `str(device)` is its full name, and devices compare by that."""

    _runs_ops = True
    _is_custom = False
    _removed = False
    # Those that a worker has besides TensorFlow's. Then `_execute` also takes their integers.
    _has_array_ops = False
    _memory_limit = 0  # In bytes, or 0 if there is none.

    def __init__(self, context: Backend, name: str) -> None:
        self._context = context
        self._name = name
        self._parsed = parse_device_name(name)

    @property
    def address_space(self) -> str:
        """The part of the name before `/device:`. Devices that share it are in one process."""
        return self._name.partition("/device:")[0]

    def _execute(
        self, executor: Any, signature: Signature, inputs: Sequence[Handle], shapes: Sequence[Shape]
    ) -> Sequence[Handle]:
        """Queues an op here, and returns its outputs. Only dispatch and other devices call it."""
        raise NotImplementedError

    def _put(self, executor: Any, array: Array, dtype: DType) -> Handle:
        """Puts a snapshot of `array` here, as `dtype`."""
        raise NotImplementedError

    def _guard_write(self, old: Handle, new: Handle, operand: Handle | None, began: int) -> None:
        """Has a write undone if it fails: `new` falls back to `old`, unless `operand` had failed.

        The ops that made `new` of the two have ids above `began`.
        """
        operands = iter(() if operand is None else self._parts(operand))
        for device, before, after in zip(
            self._members(), self._parts(old), self._parts(new), strict=False
        ):
            device._guard_write(before, after, next(operands, None), began)

    def _note_guarded(self, new: Handle) -> None:
        """Notes that `new` is the result of a write which the worker will undo if it fails."""
        raise NotImplementedError

    def _plain(self, handle: Handle, device: "Device | None") -> Handle:
        """`handle`, or for a custom device's, an ordinary copy. That is on `device` if given."""
        return handle

    def _parts(self, handle: Handle) -> Sequence[Handle]:
        """The handles that a custom device's is known to be made of."""
        return ()

    def _members(self) -> Sequence["Device"]:
        """The devices that a custom device is known to be made of."""
        return ()

    def _learn_shape(self, handle: Handle) -> None:
        """Sets the shape of a custom device's handle. For other handles the context does that."""
        raise NotImplementedError

    def _summarize(self, handle: Handle) -> str:
        """What `repr` shows of a custom device's handle."""
        raise NotImplementedError

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Device) and (self._removed or other._removed):
            return self is other  # Another may have taken its name.
        return self._name == str(other) if isinstance(other, Device | str) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._name)

    def __deepcopy__(self, memo: object) -> "Device":
        return self

    def __str__(self) -> str:
        return self._name

    def __repr__(self) -> str:
        return f'Device("{self._name}")'
