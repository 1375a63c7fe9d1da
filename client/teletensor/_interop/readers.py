"""`tt.CheckpointReader`: reads the tensors of a file by name.

The client reads its own .safetensors, .npy and .npz files. A worker reads the rest. For a
checkpoint of the client's, the index is uploaded at once, and the data when it is first needed.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self

from teletensor._array.rules.conversion import asarray, target_device
from teletensor._core.device import Device
from teletensor._core.handle import Handle
from teletensor._core.opdefs import suggestion
from teletensor._core.scope import scoped
from teletensor._core.tensor import Tensor, as_array, wrap
from teletensor._formats.array_io import open_arrays
from teletensor._formats.arrays import ArrayFile, Entry, Unreadable
from teletensor._formats.checkpoint_files import CheckpointFiles, find_checkpoint
from teletensor._formats.formats import format_to_read
from teletensor._interop.folders import WorkerFolder
from teletensor._interop.paths import PathLike, own_location, path_text, worker_device
from teletensor._interop.sharded_loading import from_own_file, from_workers, load_blocks
from teletensor._interop.shared_folders import expecting_to_share, not_shared
from teletensor._remote.cluster.requests import ask, pick
from teletensor._remote.tensors.devices import RemoteDevice
from teletensor._wire import dtypes
from teletensor._wire.errors import AbortedError, InvalidTypeError, MissingNameError

Destination = Device | str | Callable[[str, tuple[int, ...]], Device | str | None] | None


class _AlsoCallable:
    """Lets an attribute be called too, as TensorFlow's reader has methods in their place."""

    def __call__(self) -> Self:
        return self


class _Table(_AlsoCallable, dict[str, Any]):
    """A dict that returns itself when it is called."""


class _Text(_AlsoCallable, str):
    """A string that returns itself when it is called."""


class CheckpointReader:
    """Lists a file's tensors, and reads those that are asked for.

    Args:
        path: A TensorFlow checkpoint's prefix, `.index` file or folder, or a `.safetensors`,
            `.npy` or `.npz` file.
        remote: Whether the path is the worker's. Then no tensor passes through this process.
        device: Where the tensors go, and so which worker reads the file. With a mesh or a layout,
            each worker reads its own part. It may be a function from a name and a shape to those.
    """

    def __init__(self, path: PathLike, remote: bool = False, *, device: Destination = None) -> None:
        self._path = path_text("CheckpointReader", path, remote)
        self._choose = device if callable(device) else None
        device = self._wanted_device = None if callable(device) else device
        self._is_remote = remote
        self._array_file: ArrayFile | None = None  # Set if this process reads the file.
        self._unsent: CheckpointFiles | None = None  # Set until their data has been uploaded.
        self._lock = threading.Lock()
        if remote:
            self._open_on_worker(self._path)
            return
        location = own_location(self._path)
        format = format_to_read(location)
        self._format: str = format
        if format == "checkpoint":
            files = self._unsent = find_checkpoint(location)
            self._folder = WorkerFolder(worker_device(device))
            self._folder.upload(files.listing)
            self._open_on_worker(str(files.prefix), self._folder.handle)
        else:
            self._array_file = open_arrays(location, format)
            self._entries, self._unreadable = self._array_file.entries, self._array_file.unreadable

    def _open_on_worker(self, path: str, *folder: Handle) -> None:
        """Has a worker open the file, in `folder` if it was uploaded, and list its tensors."""
        self._wanted_device = target = target_device(self._wanted_device)
        self._home = worker_device(target)
        try:
            answer, self._opened = _open(self._home, path, *folder)
        except (FileNotFoundError, PermissionError) as error:
            others = target._members()[1:] if target._divides_work else ()
            if other := next((each for each in others if _can_open(each, path)), None):
                raise not_shared(path, other, self._home, f"the second says: {error}") from None
            raise
        self._format, self._stamp = answer["format"], answer.get("stamp")
        self._opened_on = {self._home.address_space: self._opened}
        self._entries = {
            name: Entry(dtypes.from_code(code), tuple(shape))
            for name, code, shape in answer["entries"]
        }
        self._unreadable = {
            name: Unreadable(dtype, None if shape is None else tuple(shape), message)
            for name, (dtype, shape, message) in answer.get("unreadable", {}).items()
        }

    @property
    def _listed(self) -> dict[str, Entry | Unreadable]:
        return {**self._entries, **self._unreadable}

    def has_tensor(self, name: str) -> bool:
        """Whether the file lists this tensor, even one that cannot be loaded."""
        return name in self._entries or name in self._unreadable

    @property
    def shapes(self) -> _Table:
        """Each tensor's shape, by name. The slices of a partitioned variable are one tensor."""
        return _Table({name: entry.shape for name, entry in self._listed.items()})

    @property
    def dtypes(self) -> _Table:
        """Each tensor's dtype, by name. One that TensorFlow lacks is the file's name for it."""
        return _Table({name: entry.dtype for name, entry in self._listed.items()})

    @property
    def debug_string(self) -> _Text:
        """A line for each tensor, with its name, dtype and shape."""
        return _Text(
            "".join(
                f"{name} ({each.dtype}) {'?' if each.shape is None else list(each.shape)}\n"
                for name, each in sorted(self._listed.items())
            )
        )

    def get_tensor(self, name: str) -> Tensor:
        """Reads one tensor, and waits until that is done."""
        if name in self._unreadable:
            raise self._unreadable[name].error()
        if name not in self._entries:
            first = ", ".join(list(self._entries)[:5]) or "none"
            longer = [each for each in self._entries if each.startswith(f"{name}/")]
            hint = (
                f"; did you mean {longer[0]!r}?" if longer else suggestion(str(name), self._entries)
            )
            raise MissingNameError(
                f"{self._path} has no tensor {name!r}{hint or f'; its first are {first}.'} "
                "`teletensor inspect` lists them all"
            )
        return self._read([name])[0]

    def _read(self, names: Sequence[str], homes: Mapping[str, Device] = {}) -> list[Tensor]:
        """Reads the named tensors, and returns them in order. `homes` overrides where they go."""
        default = target_device(self._wanted_device)
        targets = {name: homes.get(name) or self._chosen(name) or default for name in names}
        with scoped(handler=None):
            if self._array_file is not None:
                return load_blocks(self._entries, targets, partial(from_own_file, self._array_file))
            with self._lock:
                if self._unsent is not None:
                    with self._unsent.reading():
                        self._folder.upload(self._unsent.data)
                    self._unsent = None
            if self._choose or any(each._divides_work for each in targets.values()):
                read = partial(from_workers, self._path, self._entries, self._opened_for)
                return load_blocks(self._entries, targets, read)
            _, bundle = ask(self._home, "File.Read", [self._opened], names=list(names))
            handles = (
                pick(self._home, bundle, number, *self._entries[name])
                for number, name in enumerate(names)
            )
            return [as_array(asarray(wrap(each), device=default)) for each in handles]

    def _chosen(self, name: str) -> Device | None:
        """Asks the program's function where a tensor goes, if it gave one."""
        chosen = self._choose(name, self._entries[name].shape) if self._choose else None
        if not isinstance(chosen, Device | str | None):
            raise InvalidTypeError(
                f"load: for {name!r}, the function gave {chosen!r:.60}, not a layout or a device"
            )
        return None if chosen is None else target_device(chosen)

    def _opened_for(self, device: Device) -> tuple[Device, Handle]:
        """Returns the device that is to read for `device`, and the file as it has it open."""
        if not (self._is_remote and isinstance(device, RemoteDevice)):
            return self._home, self._opened
        if device.address_space not in self._opened_on:
            with expecting_to_share(self._path, self._home, device):
                answer, opened = _open(device, self._path)
            stamp = answer.get("stamp")  # An older worker gives none.
            if stamp and self._stamp and stamp != self._stamp:
                if _open(self._home, self._path)[0].get("stamp") != self._stamp:
                    raise AbortedError(
                        f"{self._path} has been replaced since it was opened: open it again"
                    )
                raise not_shared(self._path, self._home, device, "they have different files there")
            self._opened_on[device.address_space] = opened
        return device, self._opened_on[device.address_space]

    def __repr__(self) -> str:
        return f"<CheckpointReader of {self._path}: {len(self._listed)} tensors>"


def _open(device: Device, path: str, *folder: Handle) -> tuple[Any, Handle]:
    return ask(device, "File.Open", folder, path=path, list_unreadable=True)


def _can_open(device: Device, path: str) -> bool:
    try:
        _open(device, path)
    except (FileNotFoundError, PermissionError):
        return False
    return True
