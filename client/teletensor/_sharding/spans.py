"""Tells a context which ops stand for one on a mesh, so that their errors are raised as one."""

import contextlib
from collections import deque
from typing import cast

from teletensor._remote.cluster.backend import RemoteBackend
from teletensor._remote.link.ids import new_id
from teletensor._sharding.tilings import Grid


def spans_of(grid: Grid) -> deque[tuple[int, int]]:
    """Returns the record to which an op adds an id from before it and one from after."""
    return cast(RemoteBackend, grid._context).waits.failures.siblings.spans


def note_one_op(grid: Grid, before: int) -> None:
    """Notes that all since the id `before` was one op, in place of any that were inside it."""
    spans = spans_of(grid)
    with contextlib.suppress(IndexError):
        while spans[-1][0] > before:
            spans.pop()
    spans.append((before, new_id()))
