"""Runs a rule on symbols, and notes the ops that it queues."""

from collections.abc import Sequence

from teletensor._core.device import Device
from teletensor._core.dispatch import EAGER
from teletensor._core.handle import Handle, Shape, Symbol, literal
from teletensor._core.handler import Handler, Lowering
from teletensor._core.placement import place
from teletensor._core.scope import scoped
from teletensor._core.signature import Signature
from teletensor._core.tensor import wrap
from teletensor._sharding.calls import Call, NeedsValuesError
from teletensor._sharding.choosing import apply_rule
from teletensor._sharding.parts import is_split
from teletensor._sharding.plans import Recorded
from teletensor._sharding.tilings import Grid, ShardedHandle, Target, Tiling
from teletensor._wire import dtypes


class Recorder(Handler):
    """Notes the ops of a rule. One that is on the whole mesh is put through its own rule."""

    def __init__(self, grid: Grid) -> None:
        super().__init__(EAGER)
        self.lowering = Lowering()
        self._grid = grid
        self.arguments: list[Handle] = []
        self.ops: list[Recorded] = []
        self.gathers: list[tuple[str, int]] = []

    def argument(self, handle: Handle, is_static: bool) -> Handle:
        """Makes what the rule sees of an input. Only a static one has its value."""
        home, grid = handle.home, self._grid
        made: Handle
        if isinstance(home, Tiling):
            shapes = [()] * len(grid._ranks) if handle.dtype is dtypes.resource else home.shapes
            pairs = zip(grid._components, shapes, strict=True)
            parts = [self._symbol(device, handle.dtype, shape) for device, shape in pairs]
            self.arguments += parts
            made = ShardedHandle(home, parts, handle.dtype, handle.shape)
        else:
            made = self._symbol(home or grid._context.host_device, handle.dtype, handle.shape)
            self.arguments.append(made)
        if is_static and handle.value is not None:
            return literal(handle.value.copy(), handle.dtype)
        return made

    def _symbol(self, device: Device, dtype: dtypes.DType, shape: Shape) -> Symbol:
        return Symbol(self, "a shard", device, dtype, shape)

    def expand(
        self,
        target: Target | Grid,
        signature: Signature,
        inputs: Sequence[Handle],
        shapes: Sequence[Shape],
    ) -> list[ShardedHandle]:
        """Records the ops of one op's rule."""
        given = list(map(wrap, inputs))
        shapes_known = all(x.shape is not None and None not in x.shape for x in inputs)
        if not shapes_known and any(map(is_split, given)):
            raise NeedsValuesError

        def note_gather(op: str, size: int) -> None:
            self.gathers.append((op, size))

        with scoped(handler=self, device=self._grid):
            return apply_rule(Call(target, signature, given, shapes, note_gather, True))

    def run(
        self,
        signature: Signature,
        inputs: Sequence[Handle],
        shapes: Sequence[Shape],
        device: Device | str | None,
    ) -> Sequence[Handle]:
        driver = signature.driver
        where = place(signature.op, inputs, device, is_driven=driver is not None)
        if isinstance(where, Target | Grid) and driver is None:
            return self.expand(where, signature, inputs, shapes)
        homes = [where] * len(shapes) if driver is None else driver.homes
        outputs = list(map(self._symbol, homes, signature.outputs, shapes))
        self.ops.append(Recorded(where, signature, inputs, outputs))
        return outputs

    def check_write(self, handle: Handle) -> None:
        pass
