"""Reads an HDF5 file's datasets as NetCDF's variables, where the file has NetCDF's marks."""

import posixpath
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from teletensor._formats.conventions import ATTRIBUTES, text_in

_ONLY_A_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
_NOT_A_COORDINATE = "_nc4_non_coord_"  # Starts the name of a variable that a dimension has too.
_DEFAULT_FILLS = {"f": 9.969209968386869e36, "i": -2147483647}  # Of what was never written.


class Variable(NamedTuple):
    name: str
    dataset: Any
    shape: tuple[int, ...] | None  # It may be larger than the dataset's.
    attributes: dict[str, Any]


def variables(root: Any, datasets: Mapping[str, Any]) -> Iterator[Variable]:
    """Yields each dataset, by name, that is more than a dimension."""
    attributes = {name: _attributes(each) for name, each in datasets.items()}
    dimensions = {name: _unlimited_dimensions(root, each) for name, each in datasets.items()}
    lengths: dict[Any, int] = {}
    for name, by_axis in dimensions.items():
        for axis, dimension in by_axis.items():
            lengths[dimension] = max(lengths.get(dimension, 0), datasets[name].shape[axis])
    for name, own in attributes.items():  # The bounds of times have the units of those times.
        bounds = posixpath.join(posixpath.dirname(name), text_in(own, "bounds"))
        if bounds in attributes and " since " in text_in(own, "units"):
            inherited = {key: own[key] for key in ("units", "calendar") if key in own}
            attributes[bounds] = inherited | attributes[bounds]
    for name, dataset in datasets.items():
        if text_in(attributes[name], "NAME").startswith(_ONLY_A_DIMENSION):
            continue
        if (shape := dataset.shape) is not None:
            shape = tuple(lengths.get(dimensions[name].get(n), x) for n, x in enumerate(shape))
        marks = _default_fill(dataset, attributes[name])
        yield Variable(
            name.replace(_NOT_A_COORDINATE, ""), dataset, shape, marks | attributes[name]
        )


def _attributes(dataset: Any) -> dict[str, Any]:
    given = set(dataset.attrs)
    return {key: dataset.attrs[key] for key in (*ATTRIBUTES, "NAME", "bounds") if key in given}


def _unlimited_dimensions(root: Any, dataset: Any) -> dict[int, Any]:
    """Returns what stands for each axis that can grow. NetCDF makes all that share one as long."""
    if dataset.shape is None or None not in dataset.maxshape or "_NCProperties" not in root.attrs:
        return {}
    growing = [axis for axis, limit in enumerate(dataset.maxshape) if limit is None]
    if "DIMENSION_LIST" not in dataset.attrs:  # It is a dimension itself.
        return {0: dataset.id} if 0 in growing else {}
    scales = dataset.attrs["DIMENSION_LIST"]
    return {axis: root[scales[axis][0]].id for axis in growing if len(scales[axis])}


def _default_fill(dataset: Any, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the `_FillValue` that NetCDF implies. For integers it counts only in times."""
    element = dataset.dtype
    is_time = element == np.int32 and " since " in text_in(attributes, "units")
    if (element.kind == "f" and element.itemsize >= 4) or is_time:
        mark = element.type(_DEFAULT_FILLS[element.kind])
        return {"_FillValue": mark} if dataset.fillvalue == mark else {}
    return {}
