"""Files of tensors that a worker has opened."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from functools import cached_property
from typing import IO, Any

from teletensor._formats.arrays import ArrayFile, Entry, Unreadable, fill_part
from teletensor._formats.checkpoint_files import INDEX, PREFIX, CheckpointFiles
from teletensor._formats.locations import reporting
from teletensor._formats.parts import Part, cut_part, part_shape
from teletensor._wire import codec
from teletensor_server.engine import checkpoints
from teletensor_server.engine.checkpoint_index import Index, checksum
from teletensor_server.engine.engine import Engine
from teletensor_server.engine.private import EagerTensor
from teletensor_server.requests.folders import Folder
from teletensor_server.requests.request import Request

Parts = Sequence[tuple[str, Part]]


class Reader:
    """An open file of tensors."""

    entries: dict[str, Entry]
    unreadable: Mapping[str, Unreadable] = {}
    stamp: object = None  # Workers that have the same file open have the same.

    def read(self, request: Request, names: list[str]) -> list[EagerTensor]:
        """Reads whole tensors."""
        whole = [(name, [(0, size) for size in self.entries[name].shape]) for name in names]
        return self.read_parts(request, whole)

    def read_parts(self, request: Request, parts: Parts) -> list[EagerTensor]:
        raise NotImplementedError

    def stored_checksum(self, name: str) -> int | None:
        """Returns a tensor's checksum in the file, if reading a part does not check it."""
        return None

    def checksum(self, name: str, start: int, stop: int) -> int:
        """Returns the checksum of some of the bytes of a tensor that has a `stored_checksum`."""
        raise NotImplementedError


class ArrayReader(Reader):
    """A .npy, .npz or .safetensors file."""

    def __init__(self, engine: Engine, file: ArrayFile) -> None:
        self._engine, self._file = engine, file
        self.entries, self.unreadable = file.entries, file.unreadable
        self.stamp = file.location.stamp(file.version)

    def read_parts(self, request: Request, parts: Parts) -> list[EagerTensor]:
        tensors = []
        with closing(self._file.read_parts(parts)) as arrays:
            for (name, _), array in zip(parts, arrays, strict=True):
                request.check()
                tensors.append(self._engine.adopt(array, self.entries[name].dtype, request.device))
        return tensors


class CheckpointReader(Reader):
    """A TensorFlow checkpoint."""

    def __init__(
        self, engine: Engine, folder: Folder, shown: str, files: CheckpointFiles | None = None
    ) -> None:
        self._engine, self._folder, self._shown = engine, folder, shown
        self._data = files.data if files else {}  # A mount's is not fetched until it is read.
        self._reading = files.reading if files else nullcontext
        self._lock = threading.Lock()
        self.entries = checkpoints.list_tensors(folder.path / PREFIX, shown)
        if files is not None:
            self.stamp = files.prefix.stamp(files.version)

    @contextmanager
    def _with_data(self) -> Iterator[None]:
        with self._reading():
            with self._lock:
                self._folder.add_files(self._data)
                self._data = {}
            yield

    def read(self, request: Request, names: list[str]) -> list[EagerTensor]:
        wanted = {name: self.entries[name] for name in names}
        with self._with_data():
            return checkpoints.restore(
                self._engine, self._folder.path / PREFIX, self._shown, wanted
            )

    def read_parts(self, request: Request, parts: Parts) -> list[EagerTensor]:
        tensors = []
        for name, part in parts:
            request.check()
            dtype, whole = self.entries[name]
            if (shape := part_shape(whole, part)) == whole:
                tensors += self.read(request, [name])
                continue
            if self._place(name) is None:
                array = cut_part(self._engine.elements(self.read(request, [name])[0], dtype), part)
            else:
                array = codec.aligned_array(shape, dtype.dtype)
                with self._opened(name) as (file, start):
                    fill_part(self._shown, file, start, whole, part, array)
            tensors.append(self._engine.adopt(array, dtype, request.device))
        return tensors

    def stored_checksum(self, name: str) -> int | None:
        place = self._place(name)
        return None if place is None else int(place.crc32c)

    def checksum(self, name: str, start: int, stop: int) -> int:
        with self._opened(name) as (file, offset):
            return checksum(file, offset + start, offset + min(stop, self.entries[name].size))

    @cached_property
    def _index(self) -> Index:
        """It is empty for a checkpoint in the old format, which has none."""
        path = self._folder.path / INDEX
        with self._reading(), reporting(self._shown):
            try:
                return Index(path.read_bytes() if path.exists() else None)
            except NotImplementedError:
                return Index()

    def _place(self, name: str) -> Any:
        """Returns a tensor's entry in the index, if its elements lie in a row as an array's do."""
        place, entry = self._index.entries.get(name.encode()), self.entries[name]
        if place is None or place.slices or self._index.header.endianness:
            return None
        is_plain = entry.dtype._kind not in ("string", "opaque") and place.size == entry.size
        return place if is_plain else None

    @contextmanager
    def _opened(self, name: str) -> Iterator[tuple[IO[bytes], int]]:
        """Opens the data file that has a tensor, and gives it with where the tensor starts."""
        place, count = self._place(name), self._index.header.num_shards
        path = self._folder.path / f"{PREFIX}.data-{place.shard_id:05}-of-{count:05}"
        with self._with_data(), reporting(f"{self._shown}{path.suffix}"), path.open("rb") as file:
            yield file, place.offset
