"""Variables. Each device has one for its block, and an update brings it only its own part."""

from typing import cast

from teletensor._array.rules.ops import ops
from teletensor._core.scope import DeviceScope
from teletensor._core.tensor import Tensor, wrap
from teletensor._sharding.calls import Call, rule
from teletensor._sharding.fallback import whole_on
from teletensor._sharding.parts import built, parts_of, tiling_of
from teletensor._sharding.regions import shape_of
from teletensor._sharding.resharding import Blocks, retiled
from teletensor._sharding.rules.scatters import deliveries
from teletensor._sharding.tilings import ShardedHandle, Tiling
from teletensor._wire import dtypes
from teletensor._wire.errors import InvalidArgumentError

_UPDATES = """AssignVariableOp AssignAddVariableOp AssignSubVariableOp DisableCopyOnRead
ResourceApplyAdaMax ResourceApplyAdadelta ResourceApplyAdagrad ResourceApplyAdagradV2
ResourceApplyAdam ResourceApplyAdamWithAmsgrad ResourceApplyAddSign ResourceApplyCenteredRMSProp
ResourceApplyGradientDescent ResourceApplyKerasMomentum ResourceApplyMomentum
ResourceApplyPowerSign ResourceApplyRMSProp"""


@rule("VarHandleOp", always=True)
def _new_variable(call: Call) -> Tensor | list[Tensor]:
    shape = call.attr("shape").dims
    if shape is None or None in shape or call.attr("shared_name"):
        raise InvalidArgumentError("a variable on a mesh needs a known shape, and has no name")
    tiling, dtype = call.preferred(shape) or call.grid._even(shape), call.attr("dtype")
    parts = [
        ops("VarHandleOp", shapes=[()], device=device, dtype=dtype, shape=own)[0]._handle
        for device, own in zip(call.grid._components, tiling.shapes, strict=True)
    ]
    return wrap(ShardedHandle(tiling, parts, dtypes.resource, ()))


@rule("ReadVariableOp", always=True)
def _read(call: Call) -> Tensor:
    parts = parts_of(call.inputs[0])
    tiling = cast(Tiling, tiling_of(call.inputs[0]))
    return built(tiling, call.dtype, lambda rank, at: call.run([parts[rank]], shape_of(at))[0])


@rule(_UPDATES, always=True)
def _update(call: Call) -> list[Tensor]:
    """Each input is a variable that lies as the first does, a scalar, or a value of that shape."""
    grid, tiling = call.grid, cast(Tiling, tiling_of(call.inputs[0]))
    columns = []
    for x in call.inputs:
        if x.dtype is dtypes.resource:
            if tiling_of(x) is not tiling:
                raise InvalidArgumentError(f"{call.op}: its variables' layouts differ")
            columns.append(parts_of(x))
        elif x.shape == () and not call.op.startswith("Assign"):
            columns.append([whole_on(grid, x, rank) for rank in grid._ranks])
        elif x.shape != tiling.shape:
            raise InvalidArgumentError(f"{call.op}: shapes differ: {tiling.shape} and {x.shape}")
        elif tiling_of(x) is not None:
            columns.append(parts_of(retiled(x, tiling)))
        else:
            blocks = Blocks.of(grid, x)
            columns.append([blocks.for_op(*each) for each in enumerate(tiling.regions)])
    for rank, inputs in enumerate(zip(*columns, strict=True)):
        if 0 not in tiling.shapes[rank]:  # An empty block is never read.
            call.run(inputs)
    return []


@rule("ResourceScatterNdUpdate ResourceScatterNdAdd ResourceScatterNdSub")
def _scatter(call: Call) -> list[Tensor]:
    resource, indices, updates = call.inputs
    tiling = cast(Tiling, tiling_of(resource))
    if updates.size:
        deliver = deliveries(call, tiling, indices, updates)
        for rank, part in enumerate(parts_of(resource)):
            if 0 not in tiling.shapes[rank]:
                with DeviceScope(part.device):
                    ops(call.op, part, *deliver(rank), shapes=[], use_locking=True)
    return []
