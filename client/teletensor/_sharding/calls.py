"""What a rule is given, and the table of rules."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from teletensor._core.dispatch import dispatch
from teletensor._core.handle import Shape, Symbol
from teletensor._core.signature import Signature
from teletensor._core.tensor import Tensor, wrap
from teletensor._sharding.tilings import Grid, Target, Tiling
from teletensor._wire.codec import Array
from teletensor._wire.dtypes import DType


class NeedsValuesError(Exception):
    """A rule that is being recorded has to see a value, so it can only be run directly."""


@dataclass
class Call:
    """One op on a mesh. Its inputs may be sharded, ordinary or constants, and their sizes known."""

    target: Target | Grid
    signature: Signature
    inputs: list[Tensor]
    shapes: Sequence[Shape]  # What the caller knows of the outputs.
    note_gather: Callable[[str, int], None]  # Takes the op and the bytes.
    is_recorded: bool = False
    numbers: Sequence[int] = field(default=())  # For one of the worker's own ops.

    @property
    def grid(self) -> Grid:
        return cast(Grid, self.target._whole)

    @property
    def op(self) -> str:
        return self.signature.op

    @property
    def dtype(self) -> DType:
        """That of the first output."""
        return self.signature.outputs[0]

    def attr(self, name: str, default: Any = None) -> Any:
        return self.signature.attrs.get(name, default)

    def needs_values(self) -> None:
        """Says that the rule is about to wait for values. Call it before any costly step."""
        if self.is_recorded:
            raise NeedsValuesError

    def value(self, index: int) -> Array:
        """Returns the value of an input, and waits for it if the client does not have it.

        The rule must list the input as `static`, so that its plans are told apart by that value.
        """
        handle = self.inputs[index]._handle
        if handle.value is None or isinstance(handle, Symbol):
            self.needs_values()
            return self.inputs[index].numpy()
        return handle.value

    def ints(self, index: int) -> list[int]:
        """Returns an input's value as a flat list."""
        return cast(list[int], self.value(index).ravel().tolist())

    def preferred(self, shape: Sequence[int]) -> Tiling | None:
        """Returns how the program or a gradient wants a result of this shape to lie."""
        return self.target._preferred(shape) if isinstance(self.target, Target) else None

    def tiling_for_new(self, shape: Sequence[int]) -> Tiling:
        """Returns the tiling for a result that has no input to follow."""
        return self.preferred(shape) or self.grid._tiling_for(shape, self.dtype)

    def run(self, inputs: Sequence[Tensor], *shapes: Shape) -> list[Tensor]:
        """Queues this same op on other inputs, on the scope's device."""
        return list(map(wrap, dispatch(self.signature, [x._handle for x in inputs], shapes)))


RuleFunction = Callable[[Call], Tensor | Sequence[Tensor]]


class Rule(NamedTuple):
    """How an op runs on a mesh."""

    run: RuleFunction
    static: tuple[int, ...] = ()  # The inputs whose values it reads, such as axes.
    # Whether it is also for inputs of which none is split. Otherwise each device runs the op alike.
    always: bool = False


RULES: dict[str, Rule] = {}


def rule(
    ops: str, *, static: tuple[int, ...] = (), always: bool = False
) -> Callable[[RuleFunction], RuleFunction]:
    """Decorates the rule for `ops`, whose names have spaces between. It returns the outputs.

    Its scope's device is the mesh, so an op that it queues on whole tensors goes to that op's rule.
    """

    def register(function: RuleFunction) -> RuleFunction:
        RULES.update(dict.fromkeys(ops.split(), Rule(function, static, always)))
        return function

    return register
