"""Short texts for values of any size."""

import math

import numpy as np

from teletensor._wire.codec import Array

MAX_BYTES = 1200
_WHOLE = 100  # An array of up to this many elements is shown whole.
_STRING_BYTES = 40


def summarize(array: Array) -> str:
    """What NumPy would print, cut to `MAX_BYTES`. It reads only the elements that it shows."""
    edge = next((edge for edge in (3, 2, 1) if _shown(array, edge) <= _WHOLE), None)
    if array.size == 0:
        return "[]"
    if edge is None:  # So many axes that even the corners are too much.
        return summarize(array.flat[:_WHOLE])[:-1] + ", ...]"
    text = np.array2string(
        array,
        max_line_width=88,
        threshold=_WHOLE,
        edgeitems=edge,
        separator=", ",
        prefix="Tensor(",
        formatter={"object": _short_string},
    )
    return cut(text, MAX_BYTES)


def cut(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[:limit] + " ..."


def format_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def _shown(array: Array, edge: int) -> int:
    return math.prod(min(dim, 2 * edge) for dim in array.shape)


def _short_string(value: object) -> str:
    assert isinstance(value, bytes)
    return repr(value[:_STRING_BYTES]) + ("..." if len(value) > _STRING_BYTES else "")


def printable(text: str, limit: int = 200) -> str:
    """Another party's `text` as one short line, with nothing in it that a terminal would obey."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in cut(text, limit))
