"""An op on a batch of examples, as its rule sees it, and the table of rules."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeVar

from teletensor._array.pieces import joined
from teletensor._array.rules.ops import cast, constant, known_shape
from teletensor._array.rules.sizes import Size, expanded, reshaped, sizes, static, vector
from teletensor._core.dispatch import dispatch
from teletensor._core.handle import Shape
from teletensor._core.signature import Signature
from teletensor._core.tensor import Tensor, wrap
from teletensor._wire.codec import Array


class NoRuleError(Exception):
    """A rule does not cover this call. It is raised before the rule queues anything costly."""


@lru_cache(maxsize=1024)
def _with_attrs(signature: Signature, changes: tuple[tuple[str, Any], ...]) -> Signature:
    attrs = {**signature.attrs, **dict(changes)}
    return Signature(signature.op, attrs, signature.message.inputs, signature.outputs)


@dataclass
class Call:
    """One op for `size` examples.

    An input that is `batched` has the examples along a new first axis. Any other is the same for
    all. `shapes` are those of one example's results. A rule returns each result batched.
    """

    signature: Signature
    inputs: list[Tensor]
    batched: list[bool]
    shapes: Sequence[Shape]
    size: Size

    @property
    def op(self) -> str:
        return self.signature.op

    def attr(self, name: str, default: Any = None) -> Any:
        return self.signature.attrs.get(name, default)

    def rank(self, index: int) -> int:
        """Returns the rank of one example of an input."""
        return self.inputs[index].ndim - self.batched[index]

    def for_all(self, index: int) -> Tensor:
        """Returns an input with the examples along its first axis, repeating it if need be."""
        x = self.inputs[index]
        return x if self.batched[index] else expanded(x, [self.size, *sizes(x)])

    def at_rank(self, index: int, rank: int) -> Tensor:
        """Returns an input so that it broadcasts against batched ones with examples of `rank`."""
        x = self.inputs[index]
        if not self.batched[index] or self.rank(index) == rank:
            return x
        return reshaped(x, [self.size, *[1] * (rank - self.rank(index)), *sizes(x)[1:]])

    def shared(self, index: int) -> Tensor:
        """Returns an input that the rule needs to be the same for all examples."""
        if self.batched[index]:
            raise NoRuleError
        return self.inputs[index]

    def value(self, index: int) -> Array:
        """Returns the value of an input, which the rule needs the client to know."""
        value = self.shared(index)._handle.value
        if value is None:
            raise NoRuleError
        return value

    def like(self, index: int, value: Any) -> Tensor:
        """Makes a constant to take an input's place."""
        return constant(value, self.inputs[index].dtype)

    def shifted(self, index: int) -> Tensor:
        """Returns an input that names axes, with those counted from the front moved up by one."""
        axes = self.shared(index)
        if (known := axes._handle.value) is not None:
            return self.like(index, known + (known >= 0))
        return axes + cast(axes >= 0, axes.dtype)

    def prefixed(self, index: int, first: Size) -> Tensor:
        """Returns an input that has a number for each axis, with `first` for the new one."""
        x = self.shared(index)
        if x._handle.value is not None:
            return cast(vector([first, *x._handle.value.reshape(-1).tolist()]), x.dtype)
        length = (known_shape(x) or (None,))[0]
        parts = [cast(vector([first]), x.dtype), x]
        return joined(parts, 0, None if length is None else length + 1)

    @property
    def batched_shapes(self) -> list[Shape]:
        return [None if each is None else (*static([self.size]), *each) for each in self.shapes]

    def run(self, *inputs: Tensor, shapes: Sequence[Shape] = (), **attrs: Any) -> list[Tensor]:
        """Queues the same op on other inputs of the same dtypes, with some `attrs` changed."""
        signature = _with_attrs(self.signature, tuple(attrs.items())) if attrs else self.signature
        handles = [each._handle for each in inputs]
        return list(map(wrap, dispatch(signature, handles, shapes or self.batched_shapes)))


Rule = Callable[[Call], Sequence[Tensor]]
_Rule = TypeVar("_Rule", bound=Rule)

rules: dict[str, Rule] = {}


def rule(names: str) -> Callable[[_Rule], _Rule]:
    """A decorator that makes a function the rule of the ops whose `names` are between spaces."""

    def register(function: _Rule) -> _Rule:
        rules.update(dict.fromkeys(names.split(), function))
        return function

    return register
