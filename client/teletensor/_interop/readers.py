"""`tt.CheckpointReader`: reads the tensors of a file by name.

The client reads its own files, but for TensorFlow's checkpoints. Of those, the index is uploaded to
a worker at once, and the data when it is first needed.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any, Self

from teletensor._array.rules.conversion import asarray, target_device
from teletensor._core.callers import warn
from teletensor._core.device import Device
from teletensor._core.handle import Handle
from teletensor._core.opdefs import suggestion
from teletensor._core.scope import scoped
from teletensor._core.tensor import Tensor, as_array, wrap
from teletensor._formats.array_io import open_arrays
from teletensor._formats.arrays import ArrayFile, Budget, Entry, Unreadable
from teletensor._formats.checkpoint_files import CheckpointFiles, find_checkpoint
from teletensor._formats.formats import format_to_read, hides_file
from teletensor._formats.locations import Location
from teletensor._formats.options import Options
from teletensor._formats.selections import Selection
from teletensor._interop.folders import WorkerFolder
from teletensor._interop.paths import PathLike, own_location, path_text, worker_device
from teletensor._interop.sharded_loading import from_own_file, from_workers, load_blocks
from teletensor._interop.shared_folders import expecting_to_share, not_shared
from teletensor._remote.cluster.requests import ask, pick
from teletensor._remote.tensors.devices import RemoteDevice
from teletensor._wire import dtypes
from teletensor._wire.dtypes import DType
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
        path: A TensorFlow checkpoint's prefix, `.index` file or folder, or anything else that
            `load` reads.
        remote: Whether the path is the worker's. Then no tensor passes through this process.
        device: Where the tensors go, and so which worker reads the file. With a mesh or a layout,
            each worker reads its own part. It may be a function from a name and a shape to those.
    """

    def __init__(self, path: PathLike, remote: bool = False, *, device: Destination = None) -> None:
        self._open(path_text("CheckpointReader", path, remote), remote, device, Options())

    @classmethod
    def _with_options(cls, path: str, remote: bool, device: Destination, options: Options) -> Self:
        reader = cls.__new__(cls)
        reader._open(path, remote, device, options)
        return reader

    def _open(self, path: str, remote: bool, device: Destination, options: Options) -> None:
        self._path, self._options = path, options
        self._choose = device if callable(device) else None
        device = self._wanted_device = None if callable(device) else device
        self._is_remote = remote
        self._array_file: ArrayFile | None = None  # Set if this process reads the file.
        self._unsent: CheckpointFiles | None = None  # Set until their data has been uploaded.
        self._lock = threading.Lock()
        if remote:
            self._open_on_worker(path)
        else:
            self._open_here(own_location(path))
        if self._hides_file:
            warn(
                f"{path} is read as the checkpoint that was saved under this name. To read the "
                f"file itself, remove {path}.index",
                UserWarning,
            )
        options.check_format(path, self._format)

    def _open_here(self, location: Location) -> None:
        format = format_to_read(location, is_csv=bool(self._options.for_csv))
        if format == "checkpoint":
            files = self._unsent = find_checkpoint(location)
            self._folder = WorkerFolder(worker_device(self._wanted_device))
            self._folder.upload(files.listing)
            self._open_on_worker(str(files.prefix), self._folder.handle)
            self._hides_file: bool = hides_file(location)
            return
        file = self._array_file = open_arrays(location, format, self._options, Budget())
        self._format: str = format
        self._entries, self._unreadable = file.entries, file.unreadable
        self._times, self._warnings = file.times, file.warnings
        self._is_single, self._hides_file = file.is_single, False

    def _open_on_worker(self, path: str, *folder: Handle) -> None:
        """Has a worker open the file, in `folder` if it was uploaded, and list its tensors."""
        self._wanted_device = target = target_device(self._wanted_device)
        self._home = worker_device(target)
        try:
            answer, self._opened = self._ask_to_open(self._home, path, *folder)
        except (FileNotFoundError, PermissionError) as error:
            others = target._members()[1:] if target._divides_work else ()
            if other := next((each for each in others if self._can_open(each)), None):
                raise not_shared(path, other, self._home, f"the second says: {error}") from None
            raise
        self._format, self._stamp = answer["format"], answer.get("stamp")
        self._times, self._warnings = set(answer.get("times", ())), answer.get("warnings", {})
        self._is_single = answer.get("is_single", self._format == "npy")
        self._hides_file = answer.get("hides_file", False)
        self._opened_on = {self._home.address_space: self._opened}
        self._entries = {
            name: Entry(dtypes.from_code(code), tuple(shape))
            for name, code, shape in answer["entries"]
        }
        self._unreadable = {
            name: Unreadable(dtype, None if shape is None else tuple(shape), message)
            for name, (dtype, shape, message) in answer.get("unreadable", {}).items()
        }

    def _ask_to_open(self, device: Device, path: str, *folder: Handle) -> tuple[Any, Handle]:
        options = asdict(self._options)
        return ask(device, "File.Open", folder, path=path, list_unreadable=True, options=options)

    def _can_open(self, device: Device) -> bool:
        try:
            self._ask_to_open(device, self._path)
        except (FileNotFoundError, PermissionError):
            return False
        return True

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
        self._check_name(name)
        return self._read([name])[0]

    def _check_name(self, name: str) -> None:
        """Raises unless the file has this tensor, and it can be loaded."""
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

    def _dtype_to_give(self, name: str) -> DType:
        """Returns a tensor's dtype once `dtype=` has been applied."""
        stored = self._entries[name].dtype
        is_number = stored._kind in dtypes.NUMERIC_KINDS and name not in self._times
        wanted = self._options.dtypes.get(name, self._options.dtype if is_number else None)
        return stored if wanted is None else dtypes.as_dtype(wanted)

    def _read(self, names: Sequence[str], homes: Mapping[str, Device] = {}) -> list[Tensor]:
        """Reads the named tensors, and returns them in order. `homes` overrides where they go."""
        shapes = {name: self._entries[name].shape for name in names}
        whole = [
            Selection.of_whole(x, shape, self._dtype_to_give(x)) for x, shape in shapes.items()
        ]
        for name in names:
            if name in self._warnings:
                warn(self._warnings[name], UserWarning)
        return self._select(whole, homes)

    def _select(
        self, wanted: Sequence[Selection], homes: Mapping[str, Device] = {}
    ) -> list[Tensor]:
        """Reads a selection from each of some tensors."""
        default, selections = target_device(self._wanted_device), {x.name: x for x in wanted}
        targets = {x.name: homes.get(x.name) or self._chosen(x) or default for x in wanted}
        with scoped(handler=None):
            if self._array_file is not None:
                read = partial(from_own_file, self._array_file, selections)
                return load_blocks(selections, targets, read)
            with self._lock:
                if self._unsent is not None:
                    with self._unsent.reading():
                        self._folder.upload(self._unsent.data)
                    self._unsent = None
            is_split = self._choose or any(each._divides_work for each in targets.values())
            if is_split or not all(x.is_all_of(*self._entries[x.name]) for x in wanted):
                read = partial(
                    from_workers, self._path, self._entries, selections, self._opened_for
                )
                return load_blocks(selections, targets, read)
            _, bundle = ask(self._home, "File.Read", [self._opened], names=list(selections))
            handles = (
                pick(self._home, bundle, number, *self._entries[name])
                for number, name in enumerate(selections)
            )
            return [as_array(asarray(wrap(each), device=default)) for each in handles]

    def _chosen(self, selection: Selection) -> Device | None:
        """Asks the program's function where a tensor goes, if it gave one."""
        name = selection.name
        chosen = self._choose(name, selection.shape) if self._choose else None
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
                answer, opened = self._ask_to_open(device, self._path)
            stamp = answer.get("stamp")  # An older worker gives none.
            if stamp and self._stamp and stamp != self._stamp:
                if self._ask_to_open(self._home, self._path)[0].get("stamp") != self._stamp:
                    raise AbortedError(
                        f"{self._path} has been replaced since it was opened: open it again"
                    )
                raise not_shared(self._path, self._home, device, "they have different files there")
            self._opened_on[device.address_space] = opened
        return device, self._opened_on[device.address_space]

    def __repr__(self) -> str:
        return f"<CheckpointReader of {self._path}: {len(self._listed)} tensors>"
