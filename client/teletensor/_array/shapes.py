"""Shape rules. They accept unknown dimensions and unknown rank, and never wait."""

from itertools import zip_longest

from teletensor._core.handle import Shape
from teletensor._wire.errors import InvalidArgumentError


def broadcast(name: str, *shapes: Shape) -> Shape:
    known = [shape for shape in shapes if shape is not None]
    result: list[int | None] = []
    for dims in zip_longest(*map(reversed, known), fillvalue=1):
        sizes = set(dims) - {1, None}
        if len(sizes) > 1:
            listed = " and ".join(map(str, known))
            raise InvalidArgumentError(f"{name}: shapes do not broadcast: {listed}")
        result.append(sizes.pop() if sizes else None if None in dims else 1)
    return tuple(reversed(result)) if len(known) == len(shapes) else None


def differ(first: int | None, second: int | None) -> bool:
    """Whether two dimensions are known to differ."""
    return first is not None and second is not None and first != second
