"""Devices, and what the core needs of the context that they belong to."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from operator import itemgetter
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
    numpy_mode: str  # `connect`'s `numpy`.
    has_numpy_dtypes: bool  # Whether that mode has NumPy's rules for dtypes in place of ours.
    warned_lines: set[tuple[str, int]]  # The program's, at which NumPy was seen to fetch.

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


class Expansion(Protocol):
    """The ops on ordinary devices that one traced op stands for."""

    @property
    def homes(self) -> Sequence["Device"]:
        """The `home` of each of the op's outputs."""


class Device:
    """A place where tensors live. `str(device)` is its full name, and devices compare by that."""

    _runs_ops = True
    _is_custom = False
    _removed = False
    # Those that a worker has besides TensorFlow's. Then `_execute` also takes their integers.
    _has_array_ops = False
    _memory_limit = 0  # In bytes, or 0 if there is none.
    # It divides each op among workers by itself, so an array function should not cut one in pieces.
    _divides_work = False
    _plural = "custom devices"  # For the error when an op's inputs are on two.

    def __init__(self, context: Backend, name: str) -> None:
        self._context = context
        self._name = name
        self._parsed = parse_device_name(name)

    @property
    def address_space(self) -> str:
        """The part of the name before `/device:`. Devices that share it are in one process."""
        return self._name.partition("/device:")[0]

    @property
    def _whole(self) -> "Device":
        """The device that a tensor reports once it is put here. For a layout, that is its mesh."""
        return self

    def _as_target(self) -> "Device":
        """Where a new tensor goes when the program names this device for it."""
        return self

    def _as_scope(self) -> "Device":
        """Where new tensors of any rank go when the program names this device for them all."""
        return self

    def _holds(self, handle: Handle) -> bool:
        """Whether a value is here already, so that moving it here would change nothing."""
        return handle.device is self

    def _execute(
        self, executor: Any, signature: Signature, inputs: Sequence[Handle], shapes: Sequence[Shape]
    ) -> Sequence[Handle]:
        """Queues an op here, and returns its outputs. Only dispatch and other devices call it."""
        raise NotImplementedError

    def _try_array_op(
        self, signature: Signature, inputs: Sequence[Handle], shape: Shape, numbers: Sequence[int]
    ) -> Handle | None:
        """Queues one of a worker's own array ops, if this device has that one but not them all."""
        return None

    def _foresee(
        self, signature: Signature, inputs: Sequence[Handle], shapes: Sequence[Shape]
    ) -> "Expansion | None":
        """What a traced op will become here, if that is ops on other devices and can be told."""
        return None

    def _compile(
        self, program: Any, *, jit_compile: bool
    ) -> Callable[[Sequence[Handle]], list[Handle]]:
        """Makes a function of a traced program whose ops were foreseen here, or are taken along."""
        raise NotImplementedError

    def _can_take_along(self, inputs: Sequence[Handle]) -> bool:
        """Whether `_compile` can take an op on an ordinary device that has these inputs."""
        return False

    def _put(self, executor: Any, array: Array, dtype: DType) -> Handle:
        """Puts a snapshot of `array` here, as `dtype`."""
        raise NotImplementedError

    def _put_all(self, executor: Any, arrays: Sequence[tuple[Array, DType]]) -> Sequence[Handle]:
        """Does `_put` for each array."""
        return [self._put(executor, array, dtype) for array, dtype in arrays]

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

    def _to_fetch(self, handle: Handle) -> tuple[Sequence[Handle], Callable[[list[Array]], Array]]:
        """The ordinary handles to fetch for a custom device's, and what makes its value of them."""
        return [self._plain(handle, None)], itemgetter(0)

    def _before_leaving(self, handle: Handle, op: str) -> None:
        """Hears that an op elsewhere takes a custom device's value, which nobody asked to move."""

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

    def _in_words(self) -> str:
        """What an error calls it, for a reader to tell it from others of its kind."""
        return str(self)

    def _describe(self, handle: Handle) -> str:
        """What `repr` says of where a value is."""
        return f'device="{self}"'

    def _draw(self, handle: Handle) -> str:
        """HTML that shows a notebook how a value lies here, or "" if there is nothing to show."""
        return ""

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
