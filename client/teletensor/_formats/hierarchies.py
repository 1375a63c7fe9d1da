"""Where each tensor of a nest goes in a tree of groups, as Zarr and HDF5 have."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping

from teletensor._formats.arrays import Entry
from teletensor._formats.conventions import NOTE
from teletensor._formats.conversions import portable

MAX_DEPTH = 64  # Of groups. Links in a circle have no end.
_MAX_STEP_BYTES = 200
# Zarr keeps some names for itself, and makes the others into folders, on any system.
_UNFIT = re.compile(r'^$|^\.|^__|^zarr\.json$|[. ]$|[\\<>:"|?*%#]', re.I)


def placed(entries: Mapping[str, Entry]) -> Iterator[tuple[str, dict[str, str]]]:
    """Yields each tensor's path, and attributes that say what the format cannot.

    The path is the name, unless that is unfit, or another tensor needs it. Then it is a number.
    """
    folded = Counter(name.casefold() for name in entries)
    groups = {name[: slash.start()] for name in folded for slash in re.finditer("/", name)}
    numbered = (f"tensor_{number}" for number in itertools.count())
    spare = (path for path in numbered if path not in folded and path not in groups)
    for name, entry in entries.items():
        note, path = {}, name
        if not is_fit(name) or folded[name.casefold()] > 1 or name.casefold() in groups:
            note["name"], path = name, next(spare)
        if portable(entry.dtype) != entry.dtype.dtype or entry.dtype._kind == "quantized":
            note["dtype"] = entry.dtype.name
        yield path, {NOTE: json.dumps(note)} if note else {}


def is_fit(name: str) -> bool:
    """Whether a name can be a path as it stands."""
    steps = name.split("/")
    return (
        name.isprintable()
        and len(steps) < MAX_DEPTH
        and not any(_UNFIT.search(step) or len(step.encode()) > _MAX_STEP_BYTES for step in steps)
    )
