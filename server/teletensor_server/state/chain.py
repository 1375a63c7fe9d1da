"""A run of elementwise ops and reductions on large arrays of one shape, and where its results go.

It works from two stated facts: each slot's `holds`, which tell whether anything outside the chain
will read it, and each `Buffer`'s sharers.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from teletensor_server.engine.host.blocks import BLOCK_ELEMENTS
from teletensor_server.engine.host.chains import Step
from teletensor_server.engine.host.kernel import Array, Kind, Shape, is_dense, order_of
from teletensor_server.engine.host.reductions import is_worth_blocks, read_axes
from teletensor_server.state.buffers import is_same_view, overlap
from teletensor_server.state.ops import Op
from teletensor_server.state.slots import Slot

MAX_OPS = 64


def joint_shape(shapes: Iterable[Shape]) -> Shape:
    distinct = set(shapes) - {()}
    return distinct.pop() if len(distinct) == 1 else np.broadcast_shapes(*distinct)


def count_uses(ops: Iterable[Op]) -> Counter[Slot]:
    """The holds on each slot that end with these ops, given that they succeed."""
    uses: Counter[Slot] = Counter()
    for _, _, inputs, output, *_ in ops:
        uses.update(inputs)
        if (write := output.write) is not None:
            uses[write.old] += 1
    return uses


def may_overwrite(slot: Slot, region: Array, uses: Mapping[Slot, int]) -> bool:
    """Whether a plan with these `uses` may write to that part of the slot's array."""
    buffer = slot.buffer
    return buffer is not None and slot.holds <= uses[slot] and not buffer.is_needed(region, uses)


class Link(NamedTuple):
    op: Op
    step: Step
    output: Slot


class Store(NamedTuple):
    """A write of one of the chain's values to a part of an array."""

    op: Op
    value: Link
    region: Array


class Placement(NamedTuple):
    """The values that outlive the chain. The rest never exist in full."""

    fresh: list[Link]
    reusing: list[tuple[Link, Slot]]  # Each with the input whose memory it takes over.
    store: Store | None


class Chain:
    def __init__(self) -> None:
        self.shape: Shape = ()
        self.order: Shape = ()
        self.links: list[Link] = []
        self._made: dict[Slot, Link] = {}
        self._last_read: dict[Slot, int] = {}  # For each input from outside, by which link.

    def link_for(self, op: Op) -> Link | None:
        """None unless the op can join. It raises what a host kernel does to decline."""
        kernel, _, inputs, output, *_ = op
        host = kernel.host
        if host is None or host.kind not in (Kind.MAP, Kind.REDUCE):
            return None
        operands: list[Any] = []
        for slot in inputs:
            if (link := self._made.get(slot)) is not None and not link.step.axes:
                operands.append(link.step)
            elif slot.ok:
                operands.append(slot.as_array())
            else:
                return None
        axes: Shape = ()
        if host.kind is Kind.REDUCE:
            given = operands.pop()
            rank = len(self.shape) if isinstance(operands[0], Step) else operands[0].ndim
            axes = read_axes(given, rank)
        elif host.check is not None:
            if isinstance(operands[-1], Step):
                return None
            host.check(operands[-1])
        shape, order = self._layout(operands)
        if math.prod(shape) <= BLOCK_ELEMENTS:
            return None
        if axes:
            in_memory = tuple(shape[axis] for axis in order), tuple(sorted(map(order.index, axes)))
            if not is_worth_blocks(*in_memory):
                return None
        if not self.links:
            self.shape, self.order = shape, order
        fits = (shape, order) == (self.shape, self.order)
        return Link(op, Step(host, operands, axes), output) if fits else None

    def _layout(self, operands: Sequence[Any]) -> tuple[Shape, Shape]:
        """A result keeps the order of its full-size inputs if they agree, as in NumPy."""
        shape = joint_shape(self.shape if type(x) is Step else x.shape for x in operands)
        orders = {
            self.order if type(each) is Step else order_of(each)
            for each in operands
            if type(each) is Step or each.shape == shape
        }
        return shape, orders.pop() if len(orders) == 1 else tuple(range(len(shape)))

    def add(self, link: Link) -> None:
        for slot in link.op[2]:
            if slot not in self._made:
                self._last_read[slot] = len(self.links)
        self._made[link.output] = link
        self.links.append(link)

    def result_bytes(self, link: Link) -> int:
        kept = (size for axis, size in enumerate(self.shape) if axis not in link.step.axes)
        return math.prod(kept) * link.step.kernel.dtype.itemsize

    def place(self, following: Op | None, *, reuses: bool) -> Placement:
        """`following` is the next op, which is a part of the placement if it stores a value."""
        ops = [link.op for link in self.links]
        store = None if following is None else self._store(following, ops)
        uses = count_uses([*ops, store.op] if store else ops)
        placement = Placement([], [], store)
        taken = [store.op[2][0].buffer] if store else []
        for position, link in enumerate(self.links):
            if link.step.axes:
                placement.fresh.append(link)
            elif link.output.holds > uses[link.output]:
                spent = (slot for slot in self._last_read if reuses and slot.buffer not in taken)
                donor = next((x for x in spent if self._can_reuse(x, position, uses)), None)
                if donor is None:
                    placement.fresh.append(link)
                else:
                    placement.reusing.append((link, donor))
                    taken.append(donor.buffer)
        return placement

    def _can_reuse(self, slot: Slot, position: int, uses: Counter[Slot]) -> bool:
        array = slot.array
        return (
            slot.buffer is not None
            and slot.holds <= uses[slot]
            and (array.shape, array.nbytes) == (self.shape, slot.buffer.size)
            and array.dtype == self.links[position].step.kernel.dtype
            and array.transpose(self.order).flags.c_contiguous
            and self._is_read_in_time(slot, array, position)
            and may_overwrite(slot, array, uses)
        )

    def _is_read_in_time(self, owner: Slot, region: Array, position: int) -> bool:
        """Whether the chain is done with each element of `region` when this link writes it."""
        return all(
            (last <= position and is_same_view(slot.array, region))
            or not overlap(slot.array, region)
            for slot, last in self._last_read.items()
            if slot.buffer is owner.buffer
        )

    def _store(self, op: Op, ops: list[Op]) -> Store | None:
        kernel, _, (base, *others), *_ = op
        host = kernel.host
        if host is None or host.kind is not Kind.WRITE or not host.exact:
            return None
        values = [self._made[slot] for slot in others if slot in self._made]
        if len(values) != 1 or values[0].step.axes or base.buffer is None:
            return None
        value, uses = values[0], count_uses([*ops, op])
        if value.output.holds > uses[value.output] or not is_dense(base.array):
            return None
        outline = np.broadcast_to(base.array.dtype.type(0), self.shape)
        try:
            key, given = host.run(
                base.array, *[outline if x is value.output else x.as_array() for x in others]
            )
            region = base.array[key]
        except Exception:  # It will have its error in its own turn.
            return None
        is_safe = (
            given is outline
            and region.shape == self.shape
            and self._is_read_in_time(base, region, self.links.index(value))
            and may_overwrite(base, region, uses)
        )
        return Store(op, value, region) if is_safe else None
