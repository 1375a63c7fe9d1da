"""Runs an op with no regard for what it does: alike on every device, or once on gathered inputs."""

import math
from collections.abc import Sequence
from typing import Any, cast

from teletensor._core.handle import Handle, Shape
from teletensor._core.scope import DeviceScope
from teletensor._core.signature import Signature
from teletensor._core.tensor import Tensor, wrap
from teletensor._remote.tensors.handles import RemoteHandle
from teletensor._sharding.calls import Call
from teletensor._sharding.parts import (
    from_parts,
    is_split,
    ordinary,
    parts_of,
    reachable,
    tiling_of,
)
from teletensor._sharding.regions import whole
from teletensor._sharding.resharding import Blocks, brought, retiled
from teletensor._sharding.tilings import Grid, ShardedHandle, Tiling
from teletensor._wire import dtypes
from teletensor._wire.errors import UnimplementedError

_CHEAP_BYTES = 64 << 10  # To copy so much costs little more than to copy nothing.


def whole_on(grid: Grid, x: Tensor, rank: int) -> Tensor:
    """Returns all of `x` for an op on one device."""
    x = ordinary(x)
    if not isinstance(x._handle, ShardedHandle):
        return reachable(grid, x, grid._components[rank])
    return Blocks.of(grid, x).on(rank, whole(x.shape)) if is_split(x) else parts_of(x)[rank]


def everywhere(call: Call) -> list[Tensor]:
    """Runs the op on every device, with inputs of which none is split."""
    made = []
    for rank, device in enumerate(call.grid._components):
        inputs = [whole_on(call.grid, x, rank) for x in call.inputs]
        with DeviceScope(device):
            made.append(call.run(inputs, *call.shapes))
    columns = zip(*made, strict=True)
    return [
        replicas(call.grid, each, shape) for each, shape in zip(columns, call.shapes, strict=True)
    ]


def sole_rank(call: Call) -> int | None:
    """Returns the device that should run an op for them all, if it is better run just once.

    That is so if it takes an ordinary tensor, or a value that was made once, and nothing split.
    Sending that input to every device would cost as much as sending the result, which may never be
    needed there.
    """
    grid, homes = call.grid, [x._handle.home for x in call.inputs]
    if not (call.shapes and any(isinstance(home, Tiling) for home in homes)):
        return None
    kinds = (*(x.dtype for x in call.inputs), *call.signature.outputs)
    if any(each._kind == "opaque" for each in kinds) or call.op.startswith(
        ("Shape", "Size", "Rank")
    ):
        return None
    shapes: Sequence[Any] = call.shapes
    if any(shape is None or None in shape for shape in shapes):
        return None
    if (wanted := call.preferred(shapes[0])) is not None and wanted.axes:
        return None
    held = [x._handle for x in map(ordinary, call.inputs) if x._handle.device in grid._components]
    if not held:
        return None
    largest = max(held, key=lambda each: each.known_bytes)
    size = sum(
        math.prod(x) * y.itemsize for x, y in zip(shapes, call.signature.outputs, strict=True)
    )
    is_cheap = size <= max(_CHEAP_BYTES, largest.known_bytes)
    return grid._components.index(largest.device) if is_cheap else None


def for_all(call: Call, rank: int) -> list[Tensor]:
    """Runs the op on one device, and leaves its results there until another needs them."""
    grid = call.grid
    inputs = [whole_on(grid, x, rank) for x in call.inputs]
    with DeviceScope(grid._components[rank]):
        made = call.run(inputs, *call.shapes)
    return [from_parts(grid._made_once(x.shape, rank), [x] * len(grid._ranks)) for x in made]


def on_sole_device(
    first: ShardedHandle,
    executor: Any,
    signature: Signature,
    inputs: Sequence[Handle],
    shape: Any,
    numbers: Sequence[int],
) -> Handle | None:
    """Does what `for_all` would, for a worker's own op whose inputs are all on one device already.

    It returns None for any other case. These ops are common, and quicker than TensorFlow's.
    """
    rank = getattr(first.home, "only", None)
    if rank is None or None in shape or math.prod(shape) * first.dtype.itemsize > _CHEAP_BYTES:
        return None
    grid, given = first.device, []
    device: Any = grid._components[rank]
    for each in inputs:
        if type(each) is ShardedHandle and getattr(each.home, "only", None) == rank:
            each = each.parts[rank]
        if type(each) is not RemoteHandle or each.device is not device:
            return None
        given.append(each)
    if not device._has_array_ops:
        return None
    made = device._execute(executor, signature, given, (shape,), numbers)
    return ShardedHandle(grid._made_once(shape, rank), made * len(grid._ranks), first.dtype, shape)


def replicas(grid: Grid, parts: Sequence[Tensor], shape: Shape) -> Tensor:
    """Makes a replicated tensor of each device's copy. Its shape need not be known."""
    home = grid if shape is None or None in shape else grid._even(cast(tuple[int, ...], shape))
    return wrap(ShardedHandle(home, [x._handle for x in parts], parts[0].dtype, shape))


def once(call: Call) -> list[Tensor]:
    """Runs the op on one device, gathering what is split, and spreads its results over the mesh."""
    grid = call.grid
    if any(x.dtype is dtypes.resource and tiling_of(x) for x in call.inputs):
        raise UnimplementedError(f"{call.op} cannot take a sharded variable")
    if size := sum(x.nbytes for x in call.inputs if is_divided(x)):
        call.note_gather(call.op, size)
    inputs = [whole_on(grid, x, 0) for x in call.inputs]
    with DeviceScope(grid._components[0]):
        made = call.run(inputs, *call.shapes)
    results = []
    for x, shape in zip(made, call.shapes, strict=True):
        if shape is None or None in shape or x.dtype._kind == "opaque":
            results.append(replicas(grid, [brought(x, each) for each in grid._components], shape))
        elif size:
            results.append(retiled(x, call.grid._tiling_for(x.shape, x.dtype)))
        else:
            results.append(retiled(x, grid._even(x.shape)))
    return results


def is_divided(x: Tensor) -> bool:
    """Whether `x` has elements and is split, by axes that have more than one device."""
    tiling = tiling_of(x)
    return tiling is not None and tiling._grid._ways(tiling.axes) > 1 and 0 not in tiling.shape
