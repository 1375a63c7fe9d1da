"""Writes slots' values for the state folder: small ones into messages, and others to blocks."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from teletensor._wire import codec, dtypes
from teletensor_server.durable import state_pb2 as sp
from teletensor_server.durable.copy_buffer import CopyBuffer
from teletensor_server.durable.disk import Block, Disk, reason_of
from teletensor_server.engine import private
from teletensor_server.engine.engine import Engine
from teletensor_server.engine.serialized import clean_serialized
from teletensor_server.state.memory.quotas import Charge
from teletensor_server.state.memory.slots import Slot

_MOST_INLINE_BYTES = 16 << 20  # In one record.
_SMALLEST_BLOCK = 1024
# Smaller values gain nothing from the copy buffer, as the allocator reuses their memory, nor from
# skipping the page cache, as each write would wait for the disk.
_LARGE_BYTES = 1 << 20
NOT_RESTORED = (
    "it restarted, and cannot restore datasets, iterators, tables, TensorFlow's queues or other "
    "resources of raw ops. Make it again"
)


class Saved(NamedTuple):
    """A value's copy in the state folder. With no block, it is of a kind that can have none."""

    message: sp.Value
    block: Block | None


class Sizes(NamedTuple):
    """The bytes of values that have yet to be saved."""

    held: int = 0  # Which nothing can free or write over meanwhile.
    to_write: int = 0  # Fewer than those, for a view.
    to_copy: int = 0  # Of those, what is worth a place in the copy buffer.

    @classmethod
    def total(cls, parts: Iterable["Sizes"]) -> "Sizes":
        return cls(*map(sum, zip(*parts, strict=True)))


class _Wanted(NamedTuple):
    held: Slot
    into: sp.Value
    remember: Callable[[Saved], object]


class _Span(NamedTuple):
    """The addresses between which a value's elements lie."""

    low: int
    high: int
    array: codec.Array
    wanted: _Wanted


class _Unwritten(NamedTuple):
    """The bytes of a block, with the `into` and the `remember` of each value that is in them."""

    memory: codec.Bytes
    uses: list[tuple[sp.Value, Callable[[Saved], object]]]


class _Memory:
    """Shows NumPy the bytes between two addresses, which `owner` keeps alive."""

    def __init__(self, low: int, high: int, owner: object) -> None:
        self._owner = owner
        self.__array_interface__: dict[str, Any] = {
            "data": (low, True),
            "shape": (high - low,),
            "typestr": "|u1",
            "version": 3,
        }


class Saver:
    """Saves values in two steps. `add` is quick and fixes the value, and `write` does the rest.

    A value of up to `inline_bytes` goes in its message. Views of the same memory share a block.
    """

    def __init__(self, engine: Engine, disk: Disk, inline_bytes: int) -> None:
        self._engine, self._disk = engine, disk
        self._inline_bytes, self._inline_left = inline_bytes, _MOST_INLINE_BYTES
        self._wanted: dict[object, list[_Wanted]] = defaultdict(list)  # By charge.
        self._copied: list[_Unwritten] = []
        self.blocks: set[Block] = set()  # That the messages name.
        self.written_bytes = 0
        self.has_lost = False  # A value did not fit on the disk.

    def add(
        self, slot: Slot, into: sp.Value, remember: Callable[[Saved], object] | None = None
    ) -> None:
        """Has `write` describe the slot's value in `into`, and tell `remember` of any block.

        By default the slot remembers, so a value is written only once.
        """
        stored = slot.stored
        if saved := slot.saved or (stored and stored.saved):
            self.refer(saved, into)
        else:
            held = slot.readable()
            remember = remember or partial(_remember_in, weakref.ref(slot))
            into.SetInParent()
            self._wanted[held.charge or held].append(_Wanted(held, into, remember))
        if stored is not None:
            into.memory = stored.memory

    def refer(self, saved: Saved, into: sp.Value) -> None:
        """Describes a value that has been saved before."""
        into.CopyFrom(saved.message)
        if saved.block is not None:
            self.blocks.add(saved.block)

    def sizes(self) -> Sizes:
        """Measures what has been added, and not yet copied or written."""
        charges = (x for x in self._wanted if isinstance(x, Charge))
        return Sizes.total(_sizes_of(x, self._wanted[x]) for x in charges)

    def copy_out(self, buffer: CopyBuffer) -> Sizes:
        """Copies and lets go of the values that are worth it and fit. Measures those left."""
        left = []
        for charge in [x for x in self._wanted if isinstance(x, Charge)]:
            sizes = _sizes_of(charge, self._wanted[charge])
            if sizes.to_copy and buffer.has_room_for(sizes.to_copy):
                for memory, uses in self._blocks_for(self._wanted.pop(charge)):
                    self._copied.append(_Unwritten(buffer.copy(memory), uses))
            else:
                left.append(sizes)
        return Sizes.total(left)

    def write(self, *, past_cache: bool = False) -> None:
        """Writes all that has been added. What has no room is described as lost."""
        while self._wanted:
            for block in self._blocks_for(self._wanted.popitem()[1]):
                self._write_block(block, past_cache)
                del block  # And with it the memory.
        while self._copied:
            self._write_block(self._copied.pop(), past_cache)

    def _blocks_for(self, values: list[_Wanted]) -> list[_Unwritten]:
        """Describes values that may be in the same memory. Those that overlap go in one block."""
        runs: list[list[_Span]] = []
        for span in sorted(filter(None, map(self._span_of, values)), key=lambda each: each.low):
            if not runs or span.low >= max(each.high for each in runs[-1]):
                runs.append([])
            runs[-1].append(span)
        return list(filter(None, map(self._block_for, runs)))

    def _span_of(self, wanted: _Wanted) -> _Span | None:
        """Describes a value, and returns where its bytes are. None if it cannot be saved."""
        held, into, remember = wanted
        dtype, shape = held.describe()
        into.dtype, into.shape[:] = dtype._code, shape
        try:
            array = self._elements(held, dtype)
        except MemoryError:
            raise
        except Exception:  # A handle, or a variant that holds more than tensors.
            into.lost = NOT_RESTORED
            remember(Saved(_copy_of(into), None))
            return None
        if held.array is None and not into.memory:
            into.memory = self._engine.gpus.memory_of(held.tensor)
        into.strides[:] = array.strides
        low, high = byte_bounds(array) if array.size else (0, 0)
        return _Span(low, high, array, wanted)

    def _elements(self, held: Slot, dtype: dtypes.DType) -> codec.Array:
        if held.array is not None and dtype is not dtypes.string:
            return np.asarray(held.array)
        array, _ = self._engine.dump(held.value)
        if dtype is dtypes.variant:
            return np.frombuffer(clean_serialized(array.tobytes()), np.uint8)
        return (
            np.frombuffer(codec.encode(array, dtype), np.uint8) if array.dtype == object else array
        )

    def _block_for(self, run: list[_Span]) -> _Unwritten | None:
        """Says where in their bytes the values of a run lie. Few bytes go in the messages."""
        low, high = run[0].low, max(each.high for each in run)
        size = high - low
        memory = np.asarray(_Memory(low, high, run)) if size else np.empty(0, np.uint8)
        for _, _, array, (_, into, _) in run:
            into.offset = array.ctypes.data - low if size else 0
            into.shift = low % codec.ALIGNMENT
        fits = size <= self._inline_bytes and size * len(run) <= self._inline_left
        if fits or (size <= _SMALLEST_BLOCK and self._inline_bytes):
            self._inline_left -= size * len(run)
            for span in run:
                span.wanted.into.data = memory.tobytes()
            return None
        return _Unwritten(memory, [(x.wanted.into, x.wanted.remember) for x in run])

    def _write_block(self, unwritten: _Unwritten, past_cache: bool) -> None:
        past_cache &= unwritten.memory.size >= _LARGE_BYTES
        try:
            block = self._disk.write_block(unwritten.memory, past_cache=past_cache)
        except OSError as error:
            self.has_lost = True
            for into, _ in unwritten.uses:
                into.lost = (
                    f"it restarted, and its state folder had had no room for it: {reason_of(error)}"
                )
            return
        self.blocks.add(block)
        self.written_bytes += block.size
        for into, remember in unwritten.uses:
            into.block = block.name
            remember(Saved(_copy_of(into), block))


def _sizes_of(charge: Charge, values: list[_Wanted]) -> Sizes:
    size, slots = charge.size, [each.held for each in values]
    # Strings and variants must be encoded, which is too slow to do while ops wait.
    if size < _LARGE_BYTES or slots[0].describe()[0] in (dtypes.string, dtypes.variant):
        return Sizes(size, size)
    spanned = min(size, sum(map(_bytes_spanned, slots)))
    return Sizes(size, spanned, spanned if spanned >= _LARGE_BYTES and not charge.memory else 0)


def _bytes_spanned(slot: Slot) -> int:
    if not isinstance(slot.array, np.ndarray):
        return codec.least_size(*slot.describe())
    low, high = byte_bounds(slot.array)
    return high - low


def _remember_in(reference: weakref.ref[Slot], saved: Saved) -> None:
    if (slot := reference()) is not None:
        slot.saved = saved


def _copy_of(message: sp.Value) -> sp.Value:
    """Copies a message, since the original would keep its whole record in memory."""
    return sp.Value.FromString(message.SerializeToString())


def has_value(slot: Slot) -> bool:
    """Whether a slot has a tensor, in memory or not. Some that are done have none."""
    return slot.array is not None or slot.tensor is not None or slot.stored is not None


def is_resource(slot: Slot) -> bool:
    """Whether its value is a handle, such as a variable's."""
    tensor = slot.tensor
    return tensor is not None and private.dtype_code(tensor) == dtypes.resource._code
