"""`tt.save`: writes a nest of tensors to a file.

The client writes its own files, but for TensorFlow's checkpoints. A worker writes those, and they
are then downloaded.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from teletensor._core.callers import warn
from teletensor._core.convert import to_array
from teletensor._core.device import Device
from teletensor._core.handle import Handle
from teletensor._core.placement import place
from teletensor._core.scope import contexts, current_scope, scoped
from teletensor._core.tensor import Tensor, move, wrap
from teletensor._formats.array_io import save_arrays
from teletensor._formats.arrays import Entry
from teletensor._formats.checkpoint_files import DATA, INDEX, replace_checkpoint
from teletensor._formats.formats import NEWER_SUFFIXES, ONLY_READ, format_to_write
from teletensor._formats.locations import PIECE_BYTES
from teletensor._interop.folders import WorkerFolder
from teletensor._interop.names import named_leaves
from teletensor._interop.optimizer_states import tensors_beside
from teletensor._interop.paths import (
    PathLike,
    check_immediate,
    own_location,
    path_text,
    worker_device,
)
from teletensor._interop.sharded_saving import can_save_in_parts, save_in_parts
from teletensor._remote.cluster.requests import ask
from teletensor._remote.tensors.devices import RemoteDevice
from teletensor._wire import dtypes
from teletensor._wire.codec import Array
from teletensor._wire.errors import Error, InvalidArgumentError, InvalidTypeError


def save(path: PathLike, nest: Any, remote: bool = False) -> None:
    """Writes a nest of tensors, and waits. If it fails, what was at `path` stays whole.

    Args:
        path: It ends in `.safetensors`, `.npy`, `.npz`, `.zarr`, `.h5` or `.parquet`, or is a
            TensorFlow checkpoint's prefix.
        nest: Each leaf is named by its keys and indices, joined with `/`.
        remote: Whether the path is the worker's: that of the `device` block, or else of the
            largest tensor. Then no tensor passes through this process. The workers of a sharded
            tensor each write their own part, in a folder that they must share.
    """
    text = path_text("save", path, remote)
    check_immediate("save")
    with scoped(handler=None):
        handles = {name: _leaf_handle(name, leaf) for name, leaf in _to_write(nest).items()}
        if not handles:
            raise InvalidArgumentError(f"save: there is no tensor to write to {text}")
        for context in {each.device._context for each in handles.values() if each.device}:
            context.settle()  # A failed update would leave a stale value to be saved.
        if ONLY_READ.search(text):
            warn(
                f"{text} gets a TensorFlow checkpoint, as save does not write that format. Name it "
                ".parquet for a table, or .zarr or .h5 for any tensors",
                UserWarning,
            )
        if remote:
            _save_on_workers(text, handles)
            return
        location = own_location(text)
        if (format := format_to_write(location)) != "checkpoint":
            entries = {name: Entry(each.dtype, _shape(each)) for name, each in handles.items()}
            save_arrays(
                location, format, entries, lambda names: _fetch_in_groups(map(handles.get, names))
            )
            return
        home, inputs = _gather(list(handles.values()))
        with location.parent.staging() as staged:
            folder = WorkerFolder(home)
            inputs.append(folder.handle)
            ask(home, "File.Save", inputs, path=text, names=list(handles), into_folder=True)
            for name in (INDEX, DATA):
                folder.download(name, staged / name)
            replace_checkpoint(location, staged)


def _save_on_workers(path: str, handles: dict[str, Handle]) -> None:
    split = {name: each for name, each in handles.items() if can_save_in_parts(each)}
    if split:
        home = worker_device(next(iter(split.values())).device)
        whole = {name: _on(home, each) for name, each in handles.items() if name not in split}
        if save_in_parts(path, home, whole, split):
            return
    home, inputs = _gather(list(handles.values()))
    format, _ = ask(home, "File.Save", inputs, path=path, names=list(handles), newer_formats=True)
    if format is None and path.lower().endswith(tuple(NEWER_SUFFIXES)):
        warn(
            f"{path} gets a TensorFlow checkpoint, as the worker is too old for that format",
            UserWarning,
        )


def _to_write(nest: Any) -> dict[str, Any]:
    """Returns the nest's leaves by name, and what its optimizers store beside their state."""
    found, states = named_leaves("save", nest)
    for start, state in states.items():
        for name, tensor in tensors_beside(start, state).items():
            if name in found:
                raise InvalidArgumentError(f"save: an optimizer needs the name {name!r}")
            found[name] = tensor
    return found


def _leaf_handle(name: str, leaf: Any) -> Handle:
    """Returns a leaf's present value, or raises if no file can hold it."""
    if not isinstance(leaf, Tensor):
        try:
            default_float = contexts.open[-1].default_float if contexts.open else dtypes.float32
            array, dtype = to_array(leaf, None, default_float)
        except Error as error:
            raise type(error)(f"save: {name!r}: {error}") from None
        return Handle(None, dtype, array.astype(dtype.dtype, copy=False))
    if leaf.dtype._kind == "opaque":
        raise InvalidTypeError(f"save: {name!r} is a {leaf.dtype}, which no file can hold")
    handle = leaf._handle.current()
    return handle if leaf.device._divides_work else leaf.device._plain(handle, None)


def _shape(handle: Handle) -> tuple[int, ...]:
    return wrap(handle).shape if handle.value is None else handle.value.shape


def _gather(handles: Sequence[Handle]) -> tuple[RemoteDevice, list[Handle]]:
    """Picks the worker that is to write the file, and copies the others' tensors to it."""
    largest = max(handles, key=lambda each: each.known_bytes).device
    if largest is not None and largest._divides_work:
        home = worker_device(largest)
    else:
        ordinary = [x for x in handles if x.device is None or not x.device._divides_work]
        home = worker_device(place("save", ordinary, current_scope().device))
    return home, [_on(home, each) for each in handles]


def _on(home: RemoteDevice, handle: Handle) -> Handle:
    """Returns `handle` if it is on the worker of `home`, and otherwise a copy there."""
    device: Device | None = handle.device
    if isinstance(device, RemoteDevice) and device._worker is home._worker:
        return handle
    if device is not None:
        device._before_leaving(handle, "save")
    return move(handle, home)


def _fetch_in_groups(handles: Any) -> Iterator[Array]:
    """Yields the values. Small tensors share a round trip, and large ones come one at a time."""
    group: list[Handle] = []
    size = 0
    for handle in [*handles, None]:  # None is to flush the last group.
        if group and (handle is None or handle.device is not group[0].device or size > PIECE_BYTES):
            device = group[0].device
            arrays: Any = device._context.fetch(group) if device else [x.value for x in group]
            group, size = [], 0
            while arrays:
                yield arrays.pop(0)
        if handle is not None:
            group.append(handle)
            size += handle.known_bytes
