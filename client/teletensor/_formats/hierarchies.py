"""Where each tensor of a nest goes in a tree of groups, as Zarr and HDF5 have."""

import itertools
import json
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping

from teletensor._formats.arrays import Entry
from teletensor._formats.conventions import NOTE
from teletensor._formats.conversions import portable

MAX_DEPTH = 64  # Of groups. Links in a circle have no end.
_MAX_STEP_BYTES = 200
# The steps of a path that a format cannot have. Zarr keeps some, and makes the others into folders.
UNFIT_FOR_HDF5 = re.compile(r"^\.?$|_nc4_non_coord_")
UNFIT_FOR_ZARR = re.compile(
    r"(?i)^$|^\.|^__|^zarr\.json$|\\" + (r'|[. ]$|[<>:"|?*]' if os.name == "nt" else "")
)


def placed(
    entries: Mapping[str, Entry], unfit: re.Pattern[str]
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yields each tensor's path, and attributes that say what the format cannot.

    The path is the name, unless that is unfit, or another tensor needs it. Then it is a number.
    """
    ignores_case = unfit is UNFIT_FOR_ZARR and sys.platform != "linux"
    fold = str.casefold if ignores_case else str
    folded = Counter(map(fold, entries))
    groups = {name[: slash.start()] for name in folded for slash in re.finditer("/", name)}
    numbered = (f"tensor_{number}" for number in itertools.count())
    spare = (path for path in numbered if path not in folded and path not in groups)
    for name, entry in entries.items():
        note, path = {}, name
        if not is_fit(name, unfit) or folded[fold(name)] > 1 or fold(name) in groups:
            note["name"], path = name, next(spare)
        if portable(entry.dtype) != entry.dtype.dtype or entry.dtype._kind == "quantized":
            note["dtype"] = entry.dtype.name
        yield path, {NOTE: json.dumps(note)} if note else {}


def is_fit(name: str, unfit: re.Pattern[str]) -> bool:
    """Whether a name can be a path as it stands."""
    steps = name.split("/")
    return (
        name.isprintable()
        and len(steps) < MAX_DEPTH
        and not any(unfit.search(step) or len(step.encode()) > _MAX_STEP_BYTES for step in steps)
    )
