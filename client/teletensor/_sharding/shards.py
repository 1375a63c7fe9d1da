"""Takes a sharded tensor apart into ordinary ones, and back, as ops that tapes and traces see."""

from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import Any, cast

from teletensor._array.creation import zeros_like
from teletensor._array.rules.conversion import asarray
from teletensor._autodiff.rules import ForwardOp
from teletensor._core.handle import Handle, Symbol
from teletensor._core.scope import DeviceScope
from teletensor._core.tensor import Tensor, copy_signature, move, wrap
from teletensor._remote.tensors.devices import RemoteDevice
from teletensor._sharding.drivers import Driver, drive
from teletensor._sharding.regions import bounds_of
from teletensor._sharding.tilings import Grid, ShardedHandle, Spec, Tiling
from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError


def known_tiling(x: Tensor, what: str) -> Tiling:
    """Returns how a tensor on a mesh lies. It waits if only the workers know its shape."""
    if not isinstance(x._handle.home, Tiling):
        if isinstance(x._handle, Symbol):
            raise InvalidArgumentError(
                f"{what} is not known while tracing, as it depends on values; "
                "give the tensor one with to_device"
            )
        x.shape  # noqa: B018
    home = cast(Tiling, x._handle.home)
    return home._grid._tiling(home.spec, home.bounds)


def unpack(x: Tensor) -> list[Tensor]:
    """Returns each device's block of `x`."""
    tiling = known_tiling(x, "the layout of x.shards")
    grid = tiling._grid

    def run(executor: Any, inputs: Sequence[Handle]) -> list[Handle]:
        # Copies, which share the memory, so that a tape can tell them from what was packed.
        parts = cast(ShardedHandle, _real(inputs)[0]).parts
        return [
            part  # A worker that has gone for good takes no op, and the others' shards are of use.
            if cast(RemoteDevice, device)._link.is_ended and part.device is device
            else device._execute(executor, copy_signature(part.dtype), [part], [shape])[0]
            for device, part, shape in zip(grid._components, parts, tiling.shapes, strict=True)
        ]

    def gradient(op: ForwardOp, *given: Tensor | None) -> list[Tensor]:
        with DeviceScope(None):
            pairs = zip(given, op.outputs, strict=True)
            parts = [zeros_like(y) if dy is None else dy for dy, y in pairs]
            for ranks in tiling.holders.values():  # Each replica's use counts.
                total = reduce(
                    add, [parts[rank].to_device(parts[ranks[0]].device) for rank in ranks]
                )
                for rank in ranks:
                    parts[rank] = total
            return [_packed(tiling, parts)]

    return drive("Shards", grid, Driver(grid._components, run), [x], tiling.shapes, gradient)


def pack(grid: Grid, spec: Spec, shards: Any) -> Tensor:
    """Makes a tensor whose blocks are `shards`, and checks that they fit together."""
    if isinstance(shards, Tensor) or len(shards := list(shards)) != len(grid._components):
        count = "one tensor" if isinstance(shards, Tensor) else f"{len(shards)} shards"
        raise InvalidArgumentError(
            f"pack takes a shard for each of {len(grid._components)} devices, not {count}"
        )
    with DeviceScope(None):
        parts = [asarray(x, device=at) for x, at in zip(shards, grid._components, strict=True)]
    if len(kinds := {each.dtype for each in parts}) > 1:
        raise InvalidTypeError(f"pack: the dtypes differ: {', '.join(sorted(map(str, kinds)))}")
    shapes = [each.shape for each in parts]
    rank = len(shapes[0])
    misfit = InvalidArgumentError(
        f"pack: shards of shapes {shapes} do not fit together in this layout"
    )
    if len(spec) > rank or any(len(shape) != rank or None in shape for shape in shapes):
        raise misfit
    spec = (*spec, *[()] * (rank - len(spec)))
    bounds = [
        bounds_of([shapes[each][dim] for each in grid._group(0, axes)])
        for dim, axes in enumerate(spec)
    ]
    tiling = grid._tiling(spec, bounds)
    if tiling.shapes != shapes:
        raise misfit
    return _packed(tiling, parts)


def _packed(tiling: Tiling, parts: Sequence[Tensor]) -> Tensor:
    grid = tiling._grid

    def run(_: Any, inputs: Sequence[Handle]) -> list[Handle]:
        return [ShardedHandle(tiling, list(_real(inputs)), inputs[0].dtype, tiling.shape)]

    def gradient(_: ForwardOp, given: Tensor) -> list[Tensor | None]:
        # Replicas are one value, which is taken to be that of the first.
        first = {ranks[0] for ranks in tiling.holders.values()}
        parts = unpack(wrap(move(given._handle, tiling)))
        return [
            part if rank in first else zeros_like(part, device=part.device)
            for rank, part in enumerate(parts)
        ]

    placed = [x.to_device(at) for x, at in zip(parts, grid._components, strict=True)]
    return drive("PackShards", grid, Driver([tiling], run), placed, [tiling.shape], gradient)[0]


def _real(inputs: Sequence[Handle]) -> Sequence[Handle]:
    for each in inputs:
        if isinstance(each, Symbol):
            raise each.no_value()
    return inputs
