"""`tt.CheckpointReader`: reads the tensors of a file by name.

The client reads its own .safetensors, .npy and .npz files. A worker reads the rest. For a
checkpoint of the client's, the index is uploaded at once, and the data when it is first needed.
"""

import threading
from collections.abc import Sequence
from contextlib import closing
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
from teletensor._remote.cluster.requests import ask, pick
from teletensor._wire import dtypes
from teletensor._wire.errors import MissingNameError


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
        device: Where the tensors go, and so which worker reads the file.
    """

    def __init__(
        self, path: PathLike, remote: bool = False, *, device: Device | str | None = None
    ) -> None:
        self._path = path_text("CheckpointReader", path, remote)
        self._wanted_device = device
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
        self._wanted_device = target_device(self._wanted_device)
        self._home = worker_device(self._wanted_device)
        answer, self._opened = ask(self._home, "File.Open", folder, path=path, list_unreadable=True)
        self._format = answer["format"]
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

    def _read(self, names: Sequence[str]) -> list[Tensor]:
        """Reads the named tensors onto the wanted device, and returns them in order."""
        target = target_device(self._wanted_device)
        with scoped(handler=None):
            if self._array_file is not None:
                with closing(self._array_file.read(names)) as arrays:
                    return [
                        asarray(next(arrays), self._entries[name].dtype, target) for name in names
                    ]
            with self._lock:
                if self._unsent is not None:
                    with self._unsent.reading():
                        self._folder.upload(self._unsent.data)
                    self._unsent = None
            _, bundle = ask(self._home, "File.Read", [self._opened], names=list(names))
            handles = (
                pick(self._home, bundle, number, *self._entries[name])
                for number, name in enumerate(names)
            )
            return [as_array(asarray(wrap(each), device=target)) for each in handles]

    def __repr__(self) -> str:
        return f"<CheckpointReader of {self._path}: {len(self._listed)} tensors>"
