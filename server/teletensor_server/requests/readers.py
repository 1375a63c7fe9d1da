"""Files of tensors that a worker has opened."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from functools import cached_property, partial
from typing import IO, Any

import numpy as np

from teletensor._formats.arrays import ArrayFile, Budget, Entry, Unreadable, fill_part
from teletensor._formats.checkpoint_files import INDEX, PREFIX, CheckpointFiles
from teletensor._formats.conversions import check_convertible
from teletensor._formats.locations import reporting
from teletensor._formats.parts import key_of
from teletensor._formats.selections import Selection
from teletensor._formats.tiles import Storage, TiledRead
from teletensor._wire import codec, dtypes
from teletensor_server.engine import checkpoints
from teletensor_server.engine.checkpoint_index import Index, checksum
from teletensor_server.engine.engine import Engine
from teletensor_server.engine.private import EagerTensor
from teletensor_server.requests.folders import Folder
from teletensor_server.requests.request import Request, charged_slot
from teletensor_server.state.context import Context
from teletensor_server.state.memory.slots import Slot


class RequestBudget(Budget):
    """Charges a context for a read, and stops the read when its request is cancelled."""

    def __init__(self, context: Context, request: Request) -> None:
        self._meter, self._request = context.meter, request

    def reserve(self, size: int) -> object:
        return self._meter.admit(size)

    def check(self) -> None:
        self._request.check()


class Reader:
    """An open file of tensors."""

    entries: dict[str, Entry]
    unreadable: Mapping[str, Unreadable] = {}
    stamp: object = None  # Workers that have the same file open have the same.

    def describe(self) -> dict[str, Any]:
        """Returns what a client is told about the file."""
        entries = [[name, dtype._code, shape] for name, (dtype, shape) in self.entries.items()]
        return {"entries": entries, "unreadable": self.unreadable, "stamp": self.stamp}

    def give(self, context: Context, request: Request, selections: Sequence[Selection]) -> None:
        """Reads tensors into a request's bundle. They are charged before they are read."""
        for each in selections:
            each.check(self.entries[each.name].shape)
        memory, slots = context.engine.gpus.memory_at(request.device), list[Slot]()
        with context.loading(slots):
            for step in _in_steps(selections, context.load_step(memory)):
                slots += self._charged(context, request, step, memory)
        request.bundle = slots

    def _charged(
        self, context: Context, request: Request, selections: Sequence[Selection], memory: int
    ) -> list[Slot]:
        self._prepare(selections)
        reserved = context.meter.admit(sum(each.size for each in selections), memory)
        tensors = self._read(selections, request.device, RequestBudget(context, request))
        del reserved
        return [charged_slot(context, each, request.device) for each in tensors]

    def _prepare(self, selections: Sequence[Selection]) -> None:
        """Gives up the charges that the results of a read will replace."""

    def _read(
        self, selections: Sequence[Selection], device: str, budget: Budget
    ) -> list[EagerTensor]:
        raise NotImplementedError

    def stored_checksum(self, name: str) -> int | None:
        """Returns a tensor's checksum in the file, if reading a part does not check it."""
        return None

    def checksum(self, name: str, start: int, stop: int) -> int:
        """Returns the checksum of some of the bytes of a tensor that has a `stored_checksum`."""
        raise NotImplementedError


def _in_steps(selections: Sequence[Selection], most: float) -> Iterator[list[Selection]]:
    """Cuts them into runs of at most `most` bytes, or else of one."""
    step, size = list[Selection](), 0
    for each in selections:
        if step and size + each.size > most:
            yield step
            step, size = [], 0
        step.append(each)
        size += each.size
    if step:
        yield step


class ArrayReader(Reader):
    """A file of any format that needs no TensorFlow."""

    def __init__(self, engine: Engine, file: ArrayFile) -> None:
        self._engine, self._file = engine, file
        self.entries, self.unreadable, self.stamp = file.entries, file.unreadable, file.stamp

    def describe(self) -> dict[str, Any]:
        file = self._file
        more = {"times": list(file.times), "warnings": file.warnings, "is_single": file.is_single}
        return super().describe() | more

    def _prepare(self, selections: Sequence[Selection]) -> None:
        self._file.prepare(selections)

    def _read(
        self, selections: Sequence[Selection], device: str, budget: Budget
    ) -> list[EagerTensor]:
        tensors, texts = [], []
        with closing(self._file.read(selections, budget)) as arrays:
            for each, array in zip(selections, arrays, strict=True):
                if each.dtype is dtypes.string:  # The array may have one object in many places.
                    texts.append(budget.reserve(sum(map(len, array.flat))))
                tensors.append(self._engine.adopt(array, each.dtype, device))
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

    def _restore(self, names: Iterable[str]) -> list[EagerTensor]:
        """Has TensorFlow read whole tensors, and check them."""
        wanted = {name: self.entries[name] for name in names}
        with self._with_data():
            return checkpoints.restore(
                self._engine, self._folder.path / PREFIX, self._shown, wanted
            )

    def _read(
        self, selections: Sequence[Selection], device: str, budget: Budget
    ) -> list[EagerTensor]:
        names = list(
            {each.name: None for each in selections if each.is_all_of(*self.entries[each.name])}
        )
        whole = dict(zip(names, self._restore(names) if names else [], strict=True))
        return [
            whole[each.name]
            if each.is_all_of(*self.entries[each.name])
            else self._engine.adopt(self._select(each, budget), each.dtype, device)
            for each in selections
        ]

    def _select(self, selection: Selection, budget: Budget) -> codec.Array:
        """Reads a part of a tensor, or converts it."""
        budget.check()
        name, shown = selection.name, f"{self._shown}: {selection.name!r}"
        dtype, shape = self.entries[name]
        check_convertible(shown, dtype, selection.dtype)
        read = TiledRead(shown, selection, dtype, Storage.plain(shape, dtype.itemsize))
        if self._place(name) is not None and not selection.is_whole(shape):
            with self._opened(name) as (file, start):
                return read.run(partial(fill_part, self._shown, file, start, shape))
        reserved = budget.reserve(self.entries[name].size)
        values = self._engine.elements(self._restore([name])[0], dtype)
        result = read.run(lambda part, out: np.copyto(out, values[key_of(part)]))
        del reserved
        return result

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
