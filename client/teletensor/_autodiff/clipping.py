"""Clipping gradients, which keeps one bad batch from undoing the training."""

import math
from typing import Any, NamedTuple

from teletensor._array import elementwise as xp, reductions
from teletensor._array.rules.conversion import as_tensor
from teletensor._array.rules.ops import cast
from teletensor._array.rules.promotion import widened
from teletensor._core.nest import leaves, map_leaves
from teletensor._core.tensor import Tensor
from teletensor._wire.errors import InvalidArgumentError


def _checked_limit(name: str, limit: Any) -> float:
    if not 0 < float(limit) <= math.inf:
        raise InvalidArgumentError(f"{name} must be above 0, not {limit}")
    return float(limit)


def global_norm(gradients: Any) -> Tensor:
    """Returns the Euclidean norm of all the tensors in a nest together. None is skipped."""
    present = [widened(as_tensor(each)) for each in leaves(gradients) if each is not None]
    if not present:
        raise InvalidArgumentError("global_norm: every gradient is None")
    squares = [reductions.sum(xp.square(abs(each))) for each in present]
    return xp.sqrt(sum(squares[1:], start=squares[0]))


def clip_by_global_norm(gradients: Any, max_norm: float) -> Any:
    """Scales a nest of gradients down, all by one factor, until their `global_norm` fits."""
    factor = xp.minimum(_checked_limit("max_norm", max_norm) / global_norm(gradients), 1)

    def scaled(leaf: Any) -> Tensor | None:
        if leaf is None:
            return None
        gradient = as_tensor(leaf)
        wide = widened(gradient)
        return cast(wide * cast(factor, wide.dtype), gradient.dtype)

    return map_leaves(scaled, gradients)


class Clipping(NamedTuple):
    """An optimizer's settings for clipping, of which one at most is given."""

    clipnorm: float | None
    clipvalue: float | None
    global_clipnorm: float | None

    def checked(self) -> "Clipping":
        given = {name: each for name, each in self._asdict().items() if each is not None}
        if len(given) > 1:
            raise InvalidArgumentError(f"give only one of {' and '.join(given)}")
        return self._replace(**{name: _checked_limit(name, each) for name, each in given.items()})

    def apply(self, gradients: list[Any]) -> list[Any]:
        if self.global_clipnorm:
            return list(clip_by_global_norm(gradients, self.global_clipnorm))
        if self.clipnorm:
            return [clip_by_global_norm(each, self.clipnorm) for each in gradients]
        if self.clipvalue:
            return [xp.clip(as_tensor(each), -self.clipvalue, self.clipvalue) for each in gradients]
        return gradients


__all__ = ["clip_by_global_norm", "global_norm"]
