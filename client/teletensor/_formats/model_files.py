"""Finds the files that make up a SavedModel."""

from collections.abc import Iterator

from teletensor._formats.checkpoint_files import PREFIX, find_checkpoint
from teletensor._formats.formats import check_file, refuse_keras_folder
from teletensor._formats.locations import Location
from teletensor._wire.errors import InvalidArgumentError, UnimplementedError

GRAPH_FILES = ("saved_model.pb", "saved_model.pbtxt")
_FROZEN_GRAPHS = "tt.Graph.from_graph_def reads a frozen GraphDef"
_MAX_DEPTH = 8  # Links may form a loop.


def is_model(location: Location) -> bool:
    """Whether `location` is a SavedModel's folder, or its graph file."""
    if location.kind() == "folder":
        return bool(set(GRAPH_FILES) & set(location.names()))
    return location.name in GRAPH_FILES


def find_model(location: Location, *, graph_only: bool = False) -> dict[str, Location]:
    """Finds and checks a SavedModel's files, and returns them by their paths in its folder."""
    if location.kind() != "folder":
        check_file(location)
        if location.name not in GRAPH_FILES:
            frozen = location.name.endswith(".pb")
            raise InvalidArgumentError(
                f"{location} is a file, and a SavedModel is a folder with a saved_model.pb. "
                + (_FROZEN_GRAPHS if frozen else "tt.load reads files of tensors")
            )
        location = location.parent
    names = location.names()
    graph = next((name for name in GRAPH_FILES if name in names), None)
    if graph is None:
        refuse_keras_folder(location, names)
        if "saved_model.cpb" in names:
            raise UnimplementedError(
                f"{location} has its graph in chunks, in saved_model.cpb, which a worker cannot "
                "read. Save it without experimental_image_format"
            )
        inner = next((location / name for name in names[:16] if is_model(location / name)), None)
        advice = f"did you mean {inner}?" if inner else "Keras writes one with model.export(folder)"
        raise InvalidArgumentError(
            f"{location} is not a SavedModel, as it has no saved_model.pb: {advice}"
        )
    check_file(location / graph)
    files = {graph: location / graph}
    if graph_only:
        return files
    if (location / "variables").names():
        weights = find_checkpoint(location / "variables" / "variables.index")
        for name, file in (weights.listing | weights.data).items():
            files["variables/variables" + name.removeprefix(PREFIX)] = file
    return files | dict(_walk(location / "assets", "assets"))


def _walk(folder: Location, path: str) -> Iterator[tuple[str, Location]]:
    """Yields every file under `folder`, with its path in the model. `path` is the folder's."""
    if path.count("/") >= _MAX_DEPTH:
        return
    for name in folder.names():
        child, inside = folder / name, f"{path}/{name}"
        if child.kind() == "folder":
            yield from _walk(child, inside)
        else:
            check_file(child, any_format=True)
            yield inside, child
