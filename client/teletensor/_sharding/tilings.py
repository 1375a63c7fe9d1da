"""Which device of a mesh has which block of a tensor."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, cast
from weakref import WeakValueDictionary

from teletensor._core.device import Device, Expansion
from teletensor._core.handle import Handle, Shape, new_local_ref
from teletensor._core.signature import Signature
from teletensor._sharding.regions import Bounds, Region, even_bounds, is_empty, shape_of
from teletensor._wire.codec import Array
from teletensor._wire.dtypes import DType

Axes = tuple[int, ...]  # Some of a mesh's axes, by number. The first varies most slowly.
Spec = tuple[Axes, ...]  # The axes that split each dimension of a tensor.

# Where the program has not chosen, a tensor up to this size is replicated and a larger one split.
SMALL_BYTES = 1 << 20


class Grid(Device):
    """The geometry of a mesh. A device's *rank* is its place in the mesh's list."""

    _is_custom = _divides_work = True
    _plural = "meshes"
    _components: tuple[Device, ...]
    _sizes: tuple[int, ...]

    def _arrange(self, devices: Sequence[Device], sizes: Sequence[int]) -> None:
        self._components, self._sizes = tuple(devices), tuple(sizes)
        self._ranks = range(len(devices))
        self._tilings: WeakValueDictionary[Any, Tiling] = WeakValueDictionary()

    def _members(self) -> Sequence[Device]:
        return self._components

    def _ways(self, axes: Axes) -> int:
        """Returns the number of blocks into which `axes` cut a dimension."""
        return math.prod(self._sizes[axis] for axis in axes)

    def _index(self, rank: int, axes: Axes) -> int:
        """Returns which of those blocks a device has."""
        index = 0
        for axis in axes:
            size = self._sizes[axis]
            index = index * size + rank // math.prod(self._sizes[axis + 1 :]) % size
        return index

    def _groups(self, axes: Axes) -> list[list[int]]:
        """Returns the sets of ranks that differ only along `axes`, each in its blocks' order."""
        others = tuple(axis for axis in range(len(self._sizes)) if axis not in axes)
        groups = [[0] * self._ways(axes) for _ in range(self._ways(others))]
        for rank in self._ranks:
            groups[self._index(rank, others)][self._index(rank, axes)] = rank
        return groups

    def _group(self, rank: int, axes: Axes) -> list[int]:
        """Returns the one of `_groups` that has `rank`."""
        return next(group for group in self._groups(axes) if rank in group)

    def _tiling(self, spec: Sequence[Axes], bounds: Sequence[Bounds]) -> "Tiling":
        """Returns the tiling with these bounds. There is only one, so they compare by identity."""
        key = tuple(spec), tuple(bounds)
        return self._tilings.get(key) or self._tilings.setdefault(key, Tiling(self, *key))

    def _even(self, shape: Sequence[int], spec: Sequence[Axes] = ()) -> "Tiling":
        """Returns the tiling whose blocks are as equal as can be. With no `spec`, it replicates."""
        spec = (*spec, *[()] * len(shape))[: len(shape)]
        pairs = zip(shape, spec, strict=True)
        return self._tiling(spec, [even_bounds(size, self._ways(axes)) for size, axes in pairs])

    def _made_once(self, shape: Sequence[int], rank: int) -> "Tiling":
        """Returns the tiling of a replicated tensor that so far only one device has."""
        if (made := self._tilings.get(key := (tuple(shape), rank))) is None:
            full = self._even(shape)
            made = self._tilings.setdefault(key, Tiling(self, full.spec, full.bounds, rank))
        return made

    def _tiling_for(self, shape: Sequence[int], dtype: DType) -> "Tiling":
        """Returns the tiling for a tensor that the library makes for its own use."""
        if math.prod(shape) * dtype.itemsize <= SMALL_BYTES:
            return self._even(shape)
        dim = next((dim for dim, size in enumerate(shape) if size >= self._sizes[0]), 0)
        return self._even(shape, [*[()] * dim, (0,)])

    # What a `Mesh` does for itself and for its targets. `target` is the one that was asked for.

    def _run(
        self,
        target: "Target | Grid",
        executor: Any,
        signature: Signature,
        inputs: Sequence[Handle],
        shapes: Sequence[Shape],
    ) -> Sequence[Handle]:
        raise NotImplementedError

    def _expand(
        self,
        target: "Target | Grid",
        signature: Signature,
        inputs: Sequence[Handle],
        shapes: Sequence[Shape],
    ) -> Expansion | None:
        raise NotImplementedError

    def _upload(
        self, target: "Target | Grid", executor: Any, arrays: Sequence[tuple[Array, DType]]
    ) -> Sequence[Handle]:
        raise NotImplementedError


class Target(Device):
    """A mesh, with a wish for how tensors lie on it.

    It is a device so that all that takes one takes this. What is put there is on the mesh.
    """

    _is_custom = _divides_work = True
    _plural = Grid._plural

    def __init__(self, grid: Grid) -> None:
        self._grid, self._context = grid, grid._context
        self._name, self._parsed = grid._name, grid._parsed

    def _tiling_for(self, shape: Sequence[int], dtype: DType) -> "Tiling":
        """Returns the tiling for a tensor that is put here."""
        raise NotImplementedError

    def _preferred(self, shape: Sequence[int]) -> "Tiling | None":
        """Returns the tiling that it would like a result of this shape to have, if any."""
        raise NotImplementedError

    @property
    def _whole(self) -> Device:
        return self._grid

    def _holds(self, handle: Handle) -> bool:
        home = handle.home
        if not isinstance(home, Tiling) or home._grid is not self._grid:
            return False
        return home is self._tiling_for(home.shape, handle.dtype)

    def _members(self) -> Sequence[Device]:
        return self._grid._components

    def _execute(
        self, executor: Any, signature: Signature, inputs: Sequence[Handle], shapes: Sequence[Shape]
    ) -> Sequence[Handle]:
        return self._grid._run(self, executor, signature, inputs, shapes)

    def _foresee(
        self, signature: Signature, inputs: Sequence[Handle], shapes: Sequence[Shape]
    ) -> Expansion | None:
        return self._grid._expand(self, signature, inputs, shapes)

    def _put(self, executor: Any, array: Array, dtype: DType) -> Handle:
        return self._grid._upload(self, executor, [(array, dtype)])[0]

    def _put_all(self, executor: Any, arrays: Sequence[tuple[Array, DType]]) -> Sequence[Handle]:
        return self._grid._upload(self, executor, arrays)

    __eq__, __hash__ = object.__eq__, object.__hash__


class Tiling(Target):
    """Exactly how a tensor of one shape lies: the axes that split each dimension, and where.

    Blocks need not be equal. A slice leaves each element where it was, so some may be empty. With
    `only`, a rank, the tensor is replicated, but the other devices get copies as they need them.
    """

    def __init__(
        self, grid: Grid, spec: Spec, bounds: tuple[Bounds, ...], only: int | None = None
    ) -> None:
        super().__init__(grid)
        self.spec, self.bounds, self.only = spec, bounds, only
        self.shape = tuple(each[-1] for each in bounds)
        self.axes: Axes = sum(spec, ())  # All that split it. Along the others it is replicated.

    @cached_property
    def regions(self) -> list[Region]:
        """Each device's block."""
        return [
            tuple(
                cast(tuple[int, int], bounds[(at := self._grid._index(rank, axes)) : at + 2])
                for axes, bounds in zip(self.spec, self.bounds, strict=True)
            )
            for rank in self._grid._ranks
        ]

    @cached_property
    def shapes(self) -> list[tuple[int, ...]]:
        """The shape of each device's block."""
        return list(map(shape_of, self.regions))

    @cached_property
    def holders(self) -> dict[Region, list[int]]:
        """The ranks that have each block, for the blocks that are not empty."""
        found: dict[Region, list[int]] = {}
        for rank, region in enumerate(self.regions):
            if not is_empty(region) and self.only in (None, rank):
                found.setdefault(region, []).append(rank)
        return found

    def with_dim(self, dim: int, axes: Axes, bounds: Bounds | None = None) -> "Tiling":
        """Returns this with `dim` split by `axes`, evenly unless `bounds` are given."""
        spec, all_bounds = list(self.spec), list(self.bounds)
        spec[dim] = axes
        all_bounds[dim] = bounds or even_bounds(self.shape[dim], self._grid._ways(axes))
        return self._grid._tiling(spec, all_bounds)

    def _tiling_for(self, shape: Sequence[int], dtype: DType) -> "Tiling":
        return self._preferred(shape) or self._grid._tiling_for(shape, dtype)

    def _preferred(self, shape: Sequence[int]) -> "Tiling | None":
        return self._grid._tiling(self.spec, self.bounds) if tuple(shape) == self.shape else None


class ShardedHandle(Handle):
    """A tensor's handle on a mesh. `parts` has a handle for each device's block.

    An empty block is a constant, and so needs nothing of its worker. A variable's resource has its
    value's tiling. If a size is unknown then the tensor is replicated, and `home` is the mesh.
    If just one device has it so far, all the parts are that one's.
    """

    __slots__ = ("home", "parts")

    device: Grid
    home: "Tiling | Grid"

    def __init__(
        self, home: "Tiling | Grid", parts: Sequence[Handle], dtype: DType, shape: Shape
    ) -> None:
        self.home, self.parts, self.dtype, self.shape = home, parts, dtype, shape
        self.device = cast(Grid, home._whole)
        self.value = self.mirrors = None
        self.ref = new_local_ref()
