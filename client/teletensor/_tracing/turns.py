"""One turn of a counted loop, once it is traced."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from teletensor._core.handle import Handle
from teletensor._core.tensor import Tensor, wrap
from teletensor._tracing.program import Program

Item = TypeVar("Item")
Tensors = list[Tensor]
# From the count, the carry and the rows of `xs`, to the next carry and the rows of `ys`.
Step = Callable[[Tensor, Tensors, Tensors], tuple[Tensors, Tensors]]


class Turn(NamedTuple):
    """A loop's traced body. Its arguments are the count, the carry, the rows and the captures."""

    program: Program  # Like a `Step`, and it takes what it captures as its last arguments.
    carried: int  # How many tensors the carry has.
    scanned: int  # How many `xs` has.
    reverse: bool

    @property
    def captures(self) -> list[Handle]:
        """What it uses from outside the loop."""
        _, _, captures = self.split(self.program.arguments[1:])
        return captures

    @property
    def ys(self) -> Sequence[Handle]:
        """The rows that it gives, after the next carry."""
        return self.program.results[self.carried :]

    def split(self, items: Sequence[Item]) -> tuple[list[Item], list[Item], list[Item]]:
        """Splits `items` into those that belong to the carry, to `xs` and to the captures."""
        end = self.carried + self.scanned
        return list(items[: self.carried]), list(items[self.carried : end]), list(items[end:])

    def run(
        self, count: Tensor, carry: Tensors, rows: Tensors, captures: Tensors
    ) -> tuple[Tensors, Tensors]:
        """Replays one turn, and returns the next carry and the rows of `ys`."""
        inputs = [each._handle for each in (count, *carry, *rows, *captures)]
        results = list(map(wrap, self.program.replay(inputs)))
        return results[: self.carried], results[self.carried :]

    def with_captures(self, captures: Tensors) -> Step:
        """Returns this turn as a `Step`, with `captures` in place of what it captured."""
        return lambda count, carry, rows: self.run(count, carry, rows, captures)
