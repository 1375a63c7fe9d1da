"""How a convolution's or a pool's window moves over its input, in one, two or three dimensions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from teletensor._array.rules.ops import constant, known_shape, op
from teletensor._array.rules.shapes import count, integers
from teletensor._array.rules.sizes import Size, larger, reshaped, sizes, static, vector
from teletensor._core.tensor import Tensor
from teletensor._wire import dtypes
from teletensor._wire.errors import InvalidArgumentError

PerAxis = int | Sequence[int]
Padding = str | int | Sequence[int | Sequence[int]]
Margins = list[tuple[Size, Size]]  # What comes before and after each spatial axis.

_SPACE = {1: "length", 2: "height, width", 3: "depth, height, width"}
_COUNTS = {1: "one", 2: "one or two", 3: "one or three"}
_AXES = {1: "three", 2: "four", 3: "five"}


def per_axis(name: str, what: str, value: PerAxis, rank: int) -> tuple[int, ...]:
    """Reads an argument that is a positive number for each spatial axis, or one for all."""
    numbers = integers(name, what, value)
    if len(numbers) == rank + 2 and numbers[0] == numbers[-1] == 1:  # As TensorFlow writes them.
        numbers = numbers[1:-1]
    if len(numbers) not in (1, rank) or min(numbers) < 1:
        raise InvalidArgumentError(
            f"{name}: {what} must be {_COUNTS[rank]} positive integers, not {value}"
        )
    return numbers * (rank // len(numbers))


def checked_axes(name: str, x: Tensor, rank: int, layout: str) -> Sequence[int | None]:
    """Checks that `x` has `rank` spatial axes and two more, and returns what is known of them.

    `layout` names the axes for an error, with `{}` for the spatial ones.
    """
    shape = known_shape(x)
    if shape is not None and len(shape) != rank + 2:
        raise InvalidArgumentError(
            f"{name}: needs the {_AXES[rank]} axes ({layout.format(_SPACE[rank])}), "
            f"not shape {shape}"
        )
    return shape or (None,) * (rank + 2)


def read_padding(name: str, padding: Padding, rank: int) -> str | Margins:
    """Reads `padding` as "SAME", "VALID" or margins."""
    if isinstance(padding, str):
        if padding.upper() not in ("SAME", "VALID"):
            raise InvalidArgumentError(
                f'{name}: padding is "same", "valid" or a width, not {padding!r}'
            )
        return padding.upper()
    given = padding if isinstance(padding, list | tuple) else integers(name, "padding", padding)
    widths = [
        [count(name, "padding", each, bits=32) for each in integers(name, "padding", item)]
        for item in given
    ]
    if len(widths) not in (1, rank) or any(len(each) not in (1, 2) for each in widths):
        raise InvalidArgumentError(f"{name}: padding takes {_COUNTS[rank]} widths, not {padding}")
    return [(each[0], each[-1]) for each in widths] * (rank // len(widths))


class Windows(NamedTuple):
    """A window's extent and stride along each spatial axis, and the input's padding."""

    extents: Sequence[int | None]
    strides: Sequence[int]
    padding: str | Margins

    def margins(self, space: Sequence[Size]) -> Margins:
        """Returns the padding as numbers, for an input of these spatial sizes."""
        if self.padding != "SAME":
            return [(0, 0)] * len(space) if isinstance(self.padding, str) else self.padding
        totals = [
            larger((size - 1) // stride * stride + extent - size, 0)
            for size, extent, stride in zip(space, self.extents, self.strides, strict=True)
        ]
        return [(total // 2, total - total // 2) for total in totals]

    def counts(self, name: str, space: Sequence[int | None]) -> list[int | None]:
        """Returns how many windows fit along each axis, as far as that is known."""
        # "SAME" pads so that a window fits wherever a single element would.
        same = self.padding == "SAME"
        plain = Windows([1] * len(space), self.strides, "VALID") if same else self
        counts: list[int | None] = []
        for size, extent, stride, margin in zip(
            space, plain.extents, self.strides, plain.margins(space), strict=True
        ):
            if size is None or extent is None:
                counts.append(None)
            elif size + sum(margin) < extent:
                raise InvalidArgumentError(
                    f"{name}: the window {tuple(self.extents)} is larger than the image "
                    f"{tuple(space)}"
                )
            else:
                counts.append((size + sum(margin) - extent) // stride + 1)
        return counts

    def attrs(self) -> dict[str, Any]:
        """Returns a kernel's attrs for the strides and the padding."""
        attrs: dict[str, Any] = {"strides": (1, *self.strides, 1), "padding": self.padding}
        if isinstance(self.padding, str):
            return attrs
        margins = (0, 0, *(width for pair in self.padding for width in pair), 0, 0)
        return attrs | {"padding": "EXPLICIT", "explicit_paddings": margins}

    def as_one_row(self) -> "Windows":
        """Returns these 1-D windows as 2-D ones, for an image of height 1."""
        padding = self.padding if isinstance(self.padding, str) else [(0, 0), *self.padding]
        return Windows((1, *self.extents), (1, *self.strides), padding)


def margin_table(margins: Margins) -> Tensor:
    """Returns margins as the matrix that a kernel takes."""
    widths = [width for pair in margins for width in pair]
    if None not in static(widths):
        return constant(margins, dtypes.int64)
    return reshaped(vector(widths), [len(margins), 2])


def padded(x: Tensor, margins: Margins, value: Any = 0) -> Tensor:
    """Surrounds the spatial axes of `x` with `value`."""
    if not any(isinstance(width, Tensor) or width for pair in margins for width in pair):
        return x
    margins = [(0, 0), *margins, (0, 0)]
    dims = [size + sum(pair) for size, pair in zip(sizes(x), margins, strict=True)]
    return op("PadV2", x, margin_table(margins), constant(value, x.dtype), shape=static(dims))
