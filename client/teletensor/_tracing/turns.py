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
    program: Program  # Like a `Step`, and it takes what it captures as its last arguments.
    carried: int
    scanned: int
    reverse: bool

    @property
    def captures(self) -> list[Handle]:
        return self.split(self.program.arguments[1:])[2]

    @property
    def ys(self) -> Sequence[Handle]:
        return self.program.results[self.carried :]

    def split(self, items: Sequence[Item]) -> tuple[list[Item], list[Item], list[Item]]:
        """Those of `items` that belong to the carry, to `xs` and to the captures."""
        end = self.carried + self.scanned
        return list(items[: self.carried]), list(items[self.carried : end]), list(items[end:])

    def run(
        self, count: Tensor, carry: Tensors, rows: Tensors, captures: Tensors
    ) -> tuple[Tensors, Tensors]:
        inputs = [each._handle for each in (count, *carry, *rows, *captures)]
        results = list(map(wrap, self.program.replay(inputs)))
        return results[: self.carried], results[self.carried :]

    def with_captures(self, captures: Tensors) -> Step:
        return lambda count, carry, rows: self.run(count, carry, rows, captures)
