"""Reads a file's tensors block by block, so that none is ever whole anywhere."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import NamedTuple, cast

from teletensor._core.device import Device
from teletensor._core.handle import Handle
from teletensor._core.scope import current_scope
from teletensor._core.tensor import Tensor, as_array, move, wrap
from teletensor._formats.arrays import ArrayFile, Budget, Entry
from teletensor._formats.selections import Selection
from teletensor._interop.shared_folders import byte_ranges, needing_parts
from teletensor._remote.cluster.requests import Question, ask, ask_each, pick
from teletensor._sharding.regions import Region, shape_of, whole
from teletensor._sharding.tilings import ShardedHandle, Target, Tiling
from teletensor._sharding.transfers import with_replicas
from teletensor._wire.errors import InvalidArgumentError


class Wanted(NamedTuple):
    """One block of what is selected from a tensor, and the device that is to have it."""

    name: str
    region: Region
    device: Device


# Gives a handle on its device for each block.
BlockReader = Callable[[list[Wanted]], list[Handle]]


def load_blocks(
    selections: Mapping[str, Selection], targets: Mapping[str, Device], read: BlockReader
) -> list[Tensor]:
    """Reads each selection onto its target. A block with replicas is read once, and copied."""
    tilings: dict[str, Tiling] = {}
    wanted = []
    for name, target in targets.items():
        dtype, shape = selections[name].dtype, selections[name].shape
        if target._divides_work:
            try:
                tiling = tilings[name] = cast(Target, target._as_target())._tiling_for(shape, dtype)
            except InvalidArgumentError as error:
                raise InvalidArgumentError(
                    f"load: {name!r}: {error}; device= takes a function from a name and a shape too"
                ) from None
            devices = target._members()
            wanted += [Wanted(name, at, devices[ranks[0]]) for at, ranks in tiling.holders.items()]
        else:
            wanted.append(Wanted(name, whole(shape), target))
    blocks, tensors = iter(read(wanted)), []
    for name in targets:
        dtype, shape = selections[name].dtype, selections[name].shape
        if name not in tilings:
            tensors.append(wrap(next(blocks)))
            continue
        tiling = tilings[name]
        found = {ranks[0]: next(blocks) for ranks in tiling.holders.values()}
        firsts = [found.get(rank) for rank in tiling._grid._ranks]
        parts = with_replicas(tiling, dtype, firsts, current_scope().executor)
        tensors.append(wrap(ShardedHandle(tiling, parts, dtype, shape)))
    return list(map(as_array, tensors))


def from_own_file(
    file: ArrayFile, selections: Mapping[str, Selection], wanted: list[Wanted]
) -> list[Handle]:
    """Reads blocks in this process, and uploads each before it reads the next."""
    blocks = [selections[name].within(region) for name, region, _ in wanted]
    with closing(file.read(blocks, Budget())) as arrays:
        return [
            device._put(current_scope().executor, next(arrays), selections[name].dtype)
            for name, _, device in wanted
        ]


def from_workers(
    path: str,
    entries: Mapping[str, Entry],
    selections: Mapping[str, Selection],
    opened_for: Callable[[Device], tuple[Device, Handle]],
    wanted: list[Wanted],
) -> list[Handle]:
    """Has workers read blocks. `opened_for` gives the device that reads for one, and its open file.

    Each reads its own blocks all at once, and those for others one at a time.
    """
    readers = {each.device: opened_for(each.device) for each in wanted}
    covering = [x for x in wanted if selections[x.name].is_whole(entries[x.name].shape)]
    ranges = _ranges(entries, covering)
    own = [each for each in wanted if readers[each.device][0] is each.device]
    rounds = [own] * bool(own) + [[x] for x in wanted if readers[x.device][0] is not x.device]
    blocks: dict[Wanted, Handle] = {}
    sums: dict[tuple[str, Device], int | None] = {}
    for round in rounds:
        shares: dict[Device, list[Wanted]] = {}
        for each in round:
            shares.setdefault(each.device, []).append(each)
        questions = []
        for device, its in shares.items():
            checked = [[x.name, *ranges[x.name][device]] for x in its if x.name in ranges]
            parts = [selections[x.name].within(x.region).to_json() for x in its]
            fields = {"parts": parts, "ranges": checked}
            questions.append(Question(readers[device][0], [readers[device][1]], fields))
        with needing_parts(path):
            answers = ask_each("File.ReadParts", questions)
        for (device, its), question, (found, bundle) in zip(
            shares.items(), questions, answers, strict=True
        ):
            sums |= {
                (x[0], device): crc for x, crc in zip(question.fields["ranges"], found, strict=True)
            }
            for number, each in enumerate(its):
                block = pick(
                    question.device,
                    bundle,
                    number,
                    selections[each.name].dtype,
                    shape_of(each.region),
                )
                blocks[each] = move(block, device)
        del answers, bundle, block
    checksums = {
        name: [(sums[name, device], stop - start) for device, (start, stop) in its.items()]
        for name, its in ranges.items()
        if sums[name, next(iter(its))] is not None
    }
    if checksums:
        device, opened = next(iter(readers.values()))
        ask(device, "File.Verify", [opened], path=path, checksums=checksums)
    return [blocks[each] for each in wanted]


def _ranges(
    entries: Mapping[str, Entry], wanted: Sequence[Wanted]
) -> dict[str, dict[Device, tuple[int, int]]]:
    """Shares out the bytes of each tensor that is read in parts, among its readers to check."""
    devices: dict[str, list[Device]] = {}
    for name, region, device in wanted:
        if region != whole(entries[name].shape):
            devices.setdefault(name, []).append(device)
    return {name: byte_ranges(entries[name].size, its) for name, its in devices.items()}
