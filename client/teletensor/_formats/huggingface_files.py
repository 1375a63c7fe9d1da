"""A Hugging Face model: .safetensors shards, and a JSON index that says which has each tensor."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager

from teletensor._formats.arrays import ArrayFile, Budget, FillNamed, decoding
from teletensor._formats.formats import damaged, format_to_read, weights_in, wrong_kind
from teletensor._formats.locations import Location
from teletensor._formats.parts import Part
from teletensor._formats.safetensors_files import SafetensorsFile
from teletensor._formats.tiles import Storage
from teletensor._wire.codec import Array
from teletensor._wire.errors import InvalidArgumentError

_MAX_INDEX_BYTES = 64 << 20


def open_model(location: Location, names: Collection[str] | None) -> ArrayFile:
    """Opens a model's folder or its index. With `names`, only the shards that have those."""
    if location.kind() != "file":
        location = weights_in(location) or location
    return ShardedModel(location, names) if location.name.endswith(".json") else _shard(location)


def _shard(location: Location) -> SafetensorsFile:
    if format_to_read(location) != "safetensors":
        raise wrong_kind(location, "a .safetensors file")
    return SafetensorsFile(location)


class ShardedModel(ArrayFile):
    """The tensors that an index lists."""

    def __init__(self, index: Location, names: Collection[str] | None) -> None:
        super().__init__(index)
        self._watch(index)
        with self._opened() as file, decoding(index):
            files: dict[str, str] = dict(json.loads(file.read(_MAX_INDEX_BYTES))["weight_map"])
        if names is not None and files.keys() >= set(names):
            files = {name: files[name] for name in names}
        opened = {each: _shard(self._beside(each)) for each in dict.fromkeys(files.values())}
        self._shards = {name: opened[file] for name, file in files.items()}
        for name, shard in self._shards.items():
            if name in shard.unreadable:
                self.unreadable[name] = shard.unreadable[name]
            elif name in shard.entries:
                self.entries[name] = shard.entries[name]
            else:
                raise damaged(index, f"it says that {shard.location} has {name!r}, which it lacks")

    def _beside(self, file: object) -> Location:
        """Returns a shard's location. An index is data, and may not lead anywhere else."""
        if not isinstance(file, str) or not re.fullmatch(r"\w[\w .+=()-]*", file):
            raise InvalidArgumentError(f"{self.location} names {file!r}, which is not beside it")
        return self.location.parent / file

    def _storage(self, name: str) -> Storage:
        return self._shards[name]._storage(name)

    @contextmanager
    def _reading(self, budget: Budget) -> Iterator[FillNamed]:
        self._check_unchanged()
        fills: dict[SafetensorsFile, FillNamed] = {}  # Of the one shard that is open.

        def fill(name: str, part: Part, out: Array) -> None:
            if (shard := self._shards[name]) not in fills:
                stack.close()
                fills.clear()
                fills[shard] = stack.enter_context(shard._reading(budget))
            fills[shard](name, part, out)

        with ExitStack() as stack:
            yield fill
