"""`tt.Mesh` and its layouts, and what they add to `Tensor`."""

import itertools
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, cast
from weakref import WeakValueDictionary

from teletensor._array.rules.shapes import integer
from teletensor._core.device import Device, Expansion
from teletensor._core.handle import Handle, Shape, Symbol
from teletensor._core.opdefs import suggestion
from teletensor._core.placement import resolve
from teletensor._core.scope import scoped
from teletensor._core.signature import Signature
from teletensor._core.tensor import Tensor, move, wrap
from teletensor._remote.tensors.devices import RemoteDevice
from teletensor._sharding import display, transfers
from teletensor._sharding.fallback import is_divided
from teletensor._sharding.functions import MeshFunction
from teletensor._sharding.gathering import report_gather
from teletensor._sharding.regions import whole
from teletensor._sharding.resharding import Blocks
from teletensor._sharding.running import Runner
from teletensor._sharding.shards import known_tiling, pack as pack_shards, unpack
from teletensor._sharding.tilings import Grid, ShardedHandle, Spec, Target, Tiling
from teletensor._wire.codec import Array
from teletensor._wire.dtypes import DType
from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError
from teletensor._wire.summary import cut

Name = str | tuple[str, ...] | None  # What splits one dimension.

_ordinals = itertools.count()
_meshes: WeakValueDictionary[Any, "Mesh"] = WeakValueDictionary()
_making = threading.Lock()


class Mesh(Grid):
    """Devices in a grid with named axes, over which a tensor can be spread.

    It is a device. A tensor that is put on it has its first dimension split over the first axis,
    and `layout` gives other ways. The same devices and axes always give the same mesh.

    Args:
        devices: Those of workers, in row-major order.
        axes: The size of each axis, by name. By default there is one, named `"x"`.
    """

    _names: tuple[str, ...]
    _runner: Runner
    _layouts: dict[Any, "Layout"]

    def __new__(
        cls, devices: Sequence[Device | str], axes: Mapping[str, int] | None = None
    ) -> Self:
        members = _read_devices(devices)
        sizes = _read_axes(axes, len(members))
        key = cls, tuple(map(id, members)), tuple(sizes.items())
        with _making:
            if (mesh := _meshes.get(key)) is None:
                mesh = super().__new__(cls)
                mesh._arrange(members, list(sizes.values()))
                context = members[0]._context
                space = context.host_device.address_space
                context.adopt(mesh, f"{space}/device:MESH:{next(_ordinals)}")
                mesh._names, mesh._runner, mesh._layouts = tuple(sizes), Runner(mesh), {}
                _meshes[key] = mesh
        return cast(Self, mesh)

    def __init__(self, devices: Sequence[Device | str], axes: Mapping[str, int] | None = None):
        pass  # `__new__` has done it all, as it may return a mesh that exists.

    @property
    def devices(self) -> list[Device]:
        """The devices, in the order of a tensor's `shards`."""
        return list(self._components)

    @property
    def axes(self) -> dict[str, int]:
        """The size of each axis, by name."""
        return dict(zip(self._names, self._sizes, strict=True))

    def layout(self, *names: Name) -> "Layout":
        """Returns the layout in which each name's axis splits the dimension in its place.

        A dimension with None, or with no name, is whole on each device, so `layout()` replicates. A
        tuple of names splits one dimension over several axes.
        """
        listed = [
            () if x is None else tuple(x) if isinstance(x, tuple | list) else (x,) for x in names
        ]
        used = [name for each in listed for name in each]
        for name in used:
            if not isinstance(name, str) or name not in self._names:
                hint = suggestion(name, self._names) if isinstance(name, str) else ""
                known = ", ".join(map(repr, self._names))
                raise InvalidArgumentError(
                    f"layout: the mesh has no axis {name!r}; its axes are {known}{hint}"
                )
            if used.count(name) > 1:
                raise InvalidArgumentError(
                    f"layout: the axis {name!r} can split only one dimension"
                )
        return self._layout(tuple(tuple(map(self._names.index, each)) for each in listed))

    def _layout(self, spec: Spec, *, any_rank: bool = False) -> "Layout":
        while spec and not spec[-1]:
            spec = spec[:-1]
        key = spec, any_rank
        return self._layouts.get(key) or self._layouts.setdefault(key, Layout(self, *key))

    def __repr__(self) -> str:
        return f"Mesh({self.axes})"

    def __str__(self) -> str:
        return self._name

    def _in_words(self) -> str:
        devices = cut(", ".join(map(str, self._components)), 400)
        return f"{self!r} of {devices}"

    # ---- As a device ----

    def _as_target(self) -> "Layout":
        return self._layout(((0,),))

    _as_scope = _as_target

    def _execute(
        self, executor: Any, signature: Signature, inputs: Sequence[Handle], shapes: Sequence[Shape]
    ) -> Sequence[Handle]:
        return self._runner.run(self, executor, signature, inputs, shapes)

    def _run(
        self,
        target: Target | Grid,
        executor: Any,
        signature: Signature,
        inputs: Sequence[Handle],
        shapes: Sequence[Shape],
    ) -> Sequence[Handle]:
        return self._runner.run(target, executor, signature, inputs, shapes)

    def _try_array_op(
        self, signature: Signature, inputs: Sequence[Handle], shape: Shape, numbers: Sequence[int]
    ) -> Handle | None:
        return self._runner.try_array_op(signature, inputs, shape, numbers)

    def _foresee(
        self, signature: Signature, inputs: Sequence[Handle], shapes: Sequence[Shape]
    ) -> Expansion | None:
        return self._expand(self, signature, inputs, shapes)

    def _expand(
        self,
        target: Target | Grid,
        signature: Signature,
        inputs: Sequence[Handle],
        shapes: Sequence[Shape],
    ) -> Expansion | None:
        return self._runner.foresee(target, signature, inputs, shapes)

    def _compile(
        self, program: Any, *, jit_compile: bool
    ) -> Callable[[Sequence[Handle]], list[Handle]]:
        return MeshFunction(self, program, jit_compile=jit_compile)

    def _can_take_along(self, inputs: Sequence[Handle]) -> bool:
        homes = [each.home for each in inputs if each.device is not None and each.device._is_custom]
        return all(isinstance(x, Tiling) and x._whole is self and not x.axes for x in homes)

    def _put(self, executor: Any, array: Array, dtype: DType) -> Handle:
        return transfers.upload(self, executor, [(array, dtype)])[0]

    def _upload(
        self, target: Target | Grid, executor: Any, arrays: Sequence[tuple[Array, DType]]
    ) -> Sequence[Handle]:
        return transfers.upload(target, executor, arrays)

    def _parts(self, handle: Handle) -> Sequence[Handle]:
        return getattr(handle, "parts", ())

    def _guard_write(self, old: Handle, new: Handle, operand: Handle | None, began: int) -> None:
        if old.home is not new.home:  # Its parts would not be in each other's places.
            return
        # An ordinary operand is every device's operand.
        operands = getattr(operand, "parts", None) or [operand] * len(self._components)
        for device, before, after, given in zip(
            self._components, self._parts(old), self._parts(new), operands, strict=False
        ):
            device._guard_write(before, after, given, began)

    def _plain(self, handle: Handle, device: Device | None) -> Handle:
        if not isinstance(handle, ShardedHandle):
            return handle
        target = device or self._components[0]
        if isinstance(handle.home, Tiling) and handle.home.axes:
            with scoped(handler=None, device=None):
                return (
                    Blocks.of(self, wrap(handle))
                    .on_device(target, whole(handle.home.shape))
                    ._handle
                )
        own = next((part for part in handle.parts if part.device is target), None)
        if own is None:
            with scoped(handler=None):
                return move(transfers.best_replica(handle.parts), target)
        return own

    def _before_leaving(self, handle: Handle, op: str) -> None:
        if is_divided(wrap(handle)):
            report_gather(self, op, handle.known_bytes)

    def _to_fetch(self, handle: Handle) -> tuple[Sequence[Handle], Callable[[list[Array]], Array]]:
        if not isinstance(handle, ShardedHandle):
            return super()._to_fetch(handle)
        return transfers.to_fetch(handle)

    def _learn_shape(self, handle: Handle) -> None:
        if isinstance(handle, ShardedHandle):
            handle.shape = shape = wrap(transfers.best_replica(handle.parts)).shape
            handle.home = self._even(shape)
            for part in handle.parts:
                part.shape = shape

    def _summarize(self, handle: Handle) -> str:
        return display.summary(handle) if isinstance(handle, ShardedHandle) else "<traced>"

    def _describe(self, handle: Handle) -> str:
        home = handle.home
        if not isinstance(home, Tiling) and isinstance(handle, Symbol):
            return f"device={self!r}"
        return f"layout={self._layout(home.spec if isinstance(home, Tiling) else ())}"

    def _draw(self, handle: Handle) -> str:
        return display.drawing(handle.home) if isinstance(handle.home, Tiling) else ""


class Layout(Target):
    """Which of a mesh's axes split each dimension of a tensor. `Mesh.layout` makes one.

    Whatever takes a device takes a layout. Blocks are cut as `numpy.array_split` cuts them.
    """

    _grid: Mesh

    def __init__(self, mesh: Mesh, spec: Spec, any_rank: bool) -> None:
        super().__init__(mesh)
        self._spec = spec
        self._any_rank = any_rank  # A tensor with too few dimensions takes the first names.

    @property
    def mesh(self) -> Mesh:
        """The mesh whose axes it names."""
        return self._grid

    @property
    def names(self) -> tuple[Name, ...]:
        """What splits each dimension, up to the last that is split."""
        named = [tuple(self._grid._names[axis] for axis in axes) for axes in self._spec]
        return tuple(each if len(each) > 1 else each[0] if each else None for each in named)

    def pack(self, shards: Sequence[Any]) -> Tensor:
        """Makes a tensor of one shard for each of the mesh's devices, as `Tensor.shards` gives.

        Blocks may have any sizes that fit together. Shards that are replicas must be equal.
        """
        return pack_shards(self._grid, self._spec, shards)

    def _as_scope(self) -> "Layout":
        return self._grid._layout(self._spec, any_rank=True)

    def _tiling_for(self, shape: Sequence[int], dtype: DType) -> Tiling:
        if 0 < len(shape) < len(self._spec) and not self._any_rank:
            raise InvalidArgumentError(
                f"{self} splits dimension {len(self._spec) - 1}, which shape {tuple(shape)} lacks"
            )
        return self._preferred(shape)

    def _preferred(self, shape: Sequence[int]) -> Tiling:
        return self._grid._even(shape, self._spec)

    def __repr__(self) -> str:
        return f"{self._grid!r}.layout({', '.join(map(repr, self.names))})"

    __str__ = __repr__


def _read_devices(devices: Any) -> list[Device]:
    if isinstance(devices, str | Device) or not hasattr(devices, "__iter__"):
        raise InvalidTypeError(
            f"Mesh takes a list of devices, such as ctx.devices, not {devices!r:.80}"
        )
    if not (devices := list(devices)):
        raise InvalidArgumentError("Mesh takes a list of one or more devices")
    context = next((each._context for each in devices if isinstance(each, Device)), None)
    members = [resolve(each, context) for each in devices]
    for each in members:
        if not isinstance(each, RemoteDevice):
            raise InvalidArgumentError(f"Mesh: {each} is not a worker's device")
        if members.count(each) > 1:
            raise InvalidArgumentError(f"Mesh: {each} is listed twice")
    return members


def _read_axes(axes: Any, count: int) -> dict[str, int]:
    if axes is None:
        return {"x": count}
    if not (isinstance(axes, Mapping) and axes and all(isinstance(name, str) for name in axes)):
        raise InvalidTypeError(
            f'Mesh: axes gives each name a size, as in {{"data": {count}}}, not {axes!r:.80}'
        )
    sizes = {name: integer("Mesh", f"the size of {name!r}", size) for name, size in axes.items()}
    if min(sizes.values()) < 1:
        raise InvalidArgumentError(f"Mesh: each axis needs a size of at least 1: {sizes}")
    if math.prod(sizes.values()) != count:
        raise InvalidArgumentError(
            f"Mesh: the axes {sizes} multiply to {math.prod(sizes.values())}, "
            f"but there are {count} devices"
        )
    return sizes


def is_sharded(x: object, /) -> bool:
    """Whether `x` is a tensor on a mesh, even one that is replicated there."""
    return isinstance(x, Tensor) and isinstance(x.device, Mesh)


def _mesh_of(x: Tensor, attribute: str) -> Mesh:
    if not isinstance(x.device, Mesh):
        raise AttributeError(f"only a tensor on a mesh has {attribute}; this one is on {x.device}")
    return x.device


def _layout_of(x: Tensor) -> Layout:
    """The layout of a tensor on a mesh."""
    return _mesh_of(x, "a layout")._layout(known_tiling(x, "x.layout").spec)


def _shards_of(x: Tensor) -> list[Tensor]:
    """The block that each of the mesh's devices has, as ordinary tensors."""
    _mesh_of(x, "shards")
    return unpack(x)


def install() -> None:
    """Sets `layout` and `shards` on the class Tensor."""
    for name, getter in (("layout", _layout_of), ("shards", _shards_of)):
        setattr(Tensor, name, property(getter))
