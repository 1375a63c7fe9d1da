"""Makes short texts for people to read, from arrays, sizes and strings of any length."""

import math

import numpy as np

from teletensor._wire.codec import Array

MAX_BYTES = 1200
SHOWN_WHOLE = 100  # An array of up to this many elements is shown whole.
_STRING_BYTES = 40


def edge_shown(shape: tuple[int, ...]) -> int | None:
    """Returns how many elements are shown at each end of an axis, or None if even one is many."""
    return next((edge for edge in (3, 2, 1) if _elements_shown(shape, edge) <= SHOWN_WHOLE), None)


def summarize(array: Array, whole_size: int = 0) -> str:
    """Returns what NumPy would print, cut to `MAX_BYTES`. It reads only the elements shown.

    `array` may be just the corners of one that has `whole_size` elements, with something between.
    """
    edge = edge_shown(array.shape)
    if array.size == 0:
        return "[]"
    if edge is None:  # So many axes that even the corners are too much.
        return summarize(array.flat[:SHOWN_WHOLE])[:-1] + ", ...]"
    text = np.array2string(
        array,
        max_line_width=88,
        threshold=0 if whole_size > SHOWN_WHOLE else SHOWN_WHOLE,
        edgeitems=edge,
        separator=", ",
        prefix="Tensor(",
        formatter={"object": _short_string},
    )
    return cut(text, MAX_BYTES)


def cut(text: str, limit: int) -> str:
    """Cuts `text` to `limit` characters, and marks the cut with an ellipsis."""
    return text if len(text) <= limit else text[:limit] + " ..."


def format_bytes(size: float) -> str:
    """Writes a size with a binary unit, such as `1.5 MiB`."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def _elements_shown(shape: tuple[int, ...], edge: int) -> int:
    """Counts the elements that are printed with `edge` of them at each end of every axis."""
    return math.prod(min(dim, 2 * edge) for dim in shape)


def _short_string(value: object) -> str:
    assert isinstance(value, bytes)
    return repr(value[:_STRING_BYTES]) + ("..." if len(value) > _STRING_BYTES else "")


def printable(text: str, limit: int = 200) -> str:
    """Makes another party's `text` one short line, with nothing that a terminal would obey."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in cut(text, limit))
