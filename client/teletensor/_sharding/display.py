"""How a sharded tensor is printed, and drawn in a notebook."""

import html
from typing import Any, cast

from teletensor._array.slicing import along
from teletensor._core.scope import scoped
from teletensor._core.tensor import Tensor, wrap
from teletensor._remote.tensors.fetching import REPR_SECONDS, Fetch, pending, shown
from teletensor._sharding.parts import is_split
from teletensor._sharding.regions import Region, is_empty
from teletensor._sharding.resharding import concatenated
from teletensor._sharding.tilings import ShardedHandle, Tiling
from teletensor._sharding.transfers import best_replica, to_fetch
from teletensor._wire.summary import SHOWN_WHOLE, edge_shown, summarize


def summary(handle: ShardedHandle) -> str:
    """Returns the values in short, or why there are none. Only those shown leave their workers."""
    context = handle.device._context
    waits = cast(Any, context).waits
    try:
        if not is_split(wrap(handle)):
            return context.summarize(best_replica(handle.parts))
        with scoped(handler=None, device=None):
            corners = _corners(wrap(handle))
        if corners is None:
            return "[...]"
        parts, join = to_fetch(cast(ShardedHandle, corners._handle))
        fetch = Fetch(waits, (), parts, REPR_SECONDS)
        fetch.inquiry.wait()
        for answer in fetch.inquiry.answers():
            if answer.value.HasField("error"):
                return shown(waits.failures.show(answer.value.error))
        return summarize(join(fetch.finish()), wrap(handle).size)
    except TimeoutError:
        return pending(waits, handle.parts)
    except Exception as error:  # Printing never raises.
        return shown(error)


def _corners(x: Tensor) -> Tensor | None:
    """Cuts out all but the ends of each long dimension, and one element to stand for the rest."""
    if x.size <= SHOWN_WHOLE:
        return x
    if (edge := edge_shown(x.shape)) is None:
        return None
    for dim in sorted(range(x.ndim), key=lambda dim: -x.shape[dim]):
        if x.shape[dim] > 2 * edge + 1:
            x = concatenated([along(x, dim, None, edge + 1), along(x, dim, -edge)], dim)
    return x


def drawing(tiling: Tiling) -> str:
    """Returns a table with a cell for each block, which names the devices that have it."""
    grid = tiling._grid
    blocks: dict[tuple[int, int], list[int]] = {}
    down, across = sum(tiling.spec[:1], ()), sum(tiling.spec[1:], ())
    for rank in grid._ranks:
        blocks.setdefault((grid._index(rank, down), grid._index(rank, across)), []).append(rank)
    workers = list(dict.fromkeys(each.address_space for each in grid._components))

    def cell(ranks: list[int]) -> str:
        devices = [grid._components[rank] for rank in ranks]
        hue = 360 * workers.index(devices[0].address_space) // len(workers)
        lines = [_written(tiling.regions[ranks[0]]), *map(str, devices)]
        style = f"text-align:center;border:1px solid gray;background:hsla({hue},70%,60%,0.25)"
        return f'<td style="{style}">{"<br>".join(map(html.escape, lines))}</td>'

    rows = (
        "".join(cell(blocks[row, column]) for column in range(grid._ways(across)))
        for row in range(grid._ways(down))
    )
    return "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>"


def _written(region: Region) -> str:
    """Writes a region as the key that takes it."""
    key = "[" + (", ".join(f"{start}:{stop}" for start, stop in region) or "()") + "]"
    return f"{key} (empty)" if is_empty(region) else key
