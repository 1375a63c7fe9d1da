"""A run of elementwise ops and reductions on large arrays of one shape, and where its results go.

It works from two stated facts: each slot's `holds`, which tell whether anything outside the chain
will read it, and each `Buffer`'s sharers.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, cast

import numpy as np

from teletensor_server.engine.host.blocks import WHOLE_ELEMENTS
from teletensor_server.engine.host.chains import Step, map_step
from teletensor_server.engine.host.kernel import Array, Kind, Shape, is_dense, order_of
from teletensor_server.engine.host.reductions import (
    Reducer,
    is_worth_blocks,
    read_axes,
    spans_blocks,
)
from teletensor_server.state.execution.ops import (
    Op,
    inputs_of,
    kernel_of,
    target_of,
)
from teletensor_server.state.execution.window import Window
from teletensor_server.state.memory.buffers import is_same_view, overlap
from teletensor_server.state.memory.slots import Slot

MAX_OPS = 64
# A matrix of this many elements is multiplied by a vector in blocks. BLAS's threads start sooner.
BLOCKED_PRODUCT = 1 << 22


def joint_shape(shapes: Iterable[Shape]) -> Shape:
    """Returns the shape that these broadcast to."""
    distinct = set(shapes) - {()}
    return distinct.pop() if len(distinct) == 1 else np.broadcast_shapes(*distinct)


def _in_memory(shape: Shape, order: Shape, axes: Shape) -> tuple[Shape, Shape]:
    """Returns `shape` and `axes` as they are once the axes are put in memory order."""
    return tuple(shape[axis] for axis in order), tuple(sorted(map(order.index, axes)))


def count_uses(ops: Iterable[Op]) -> Counter[Slot]:
    """Counts the holds on each slot that end with these ops, given that they succeed."""
    held: list[Slot] = []
    for _, _, inputs, output, _, _, _ in ops:
        held += inputs
        if (write := output.write) is not None:
            held.append(write.old)
    return Counter(held)


def may_overwrite(slot: Slot, region: Array, uses: Mapping[Slot, int]) -> bool:
    """Whether a plan with these `uses` may write to that part of the slot's array."""
    buffer = slot.buffer
    return buffer is not None and slot.holds <= uses[slot] and not buffer.is_needed(region, uses)


def is_a_store(op: Op) -> bool:
    """Whether it writes to a part of an array that is a view."""
    host = kernel_of(op).host
    return host is not None and host.kind is Kind.WRITE and host.exact


def base_of(write: Op) -> Slot:
    """Returns the slot of the array that a write op writes to."""
    return inputs_of(write)[0]


@lru_cache(maxsize=64)
def _outline(shape: Shape, dtype: np.dtype[Any]) -> Array:
    """Returns a stand-in, which takes no memory, for a value that is yet to be computed."""
    return np.broadcast_to(dtype.type(0), shape)


def region_for(store: Op, value: Slot, shape: Shape, uses: Mapping[Slot, int]) -> Array | None:
    """Returns the part of its array in which `store` would put `value`.

    It returns None unless `value` can be computed straight into that part, with nothing else to
    read it.
    """
    kernel, _, (base, *others), _, _, _, _ = store
    if base.buffer is None or value.holds > uses[value] or not is_dense(base.array):
        return None
    assert kernel.host is not None
    outline = _outline(shape, base.array.dtype)
    try:
        key, given = kernel.host.run(
            base.array, *[outline if each is value else each.as_array() for each in others]
        )
        region = base.array[key]
    except Exception:  # It will have its error in its own turn.
        return None
    return region if given is outline and region.shape == shape else None


class Node(NamedTuple):
    """One op of a chain, with the step that computes a block of its result."""

    op: Op
    step: Step
    output: Slot


class Store(NamedTuple):
    """A write of one of the chain's values to a part of an array."""

    op: Op
    value: Node
    region: Array


class Placement(NamedTuple):
    """Says where the values that outlive a chain go. The rest never exist in full."""

    fresh: list[Node]
    reusing: list[tuple[Node, Slot]]  # Each with the input whose memory it takes over.
    store: Store | None


class Chain:
    """Gathers ops that can run together block by block, and decides where their results go."""

    def __init__(self) -> None:
        self.shape: Shape = ()
        self.order: Shape = ()
        self.nodes: list[Node] = []
        self._made: dict[Slot, Node] = {}
        self._last_read: dict[Slot, int] = {}  # For each input from outside, by which node.

    def node_for(self, op: Op) -> Node | None:
        """Returns a node to `add` for `op`, or None if the op cannot join.

        It raises what a host kernel raises to decline.
        """
        kernel, _, inputs, output, *_ = op
        host = kernel.host
        if host is None or not (host.kind in (Kind.MAP, Kind.REDUCE) or host.by_vector):
            return None
        operands = list(map(self._operand, inputs))
        if any(each is None for each in operands):
            return None
        axes: Shape = ()
        if host.by_vector is not None:
            if (product := self._product(*operands)) is None:
                return None
            host, (operands, axes) = host.by_vector, product
        elif host.kind is Kind.REDUCE:
            axes = read_axes(operands.pop(), len(self._shape_of(operands[0])))
        elif host.check is not None:
            if isinstance(operands[-1], Step):
                return None
            host.check(operands[-1])
        shape, order = self._layout(operands)
        if math.prod(shape) <= WHOLE_ELEMENTS:
            return None
        if axes and not is_worth_blocks(*_in_memory(shape, order, axes)):
            return None
        if not self.nodes:
            self.shape, self.order = shape, order
        if (shape, order) != (self.shape, self.order):
            return None
        return Node(op, Step(host, operands, axes) if axes else map_step(host, operands), output)

    def _operand(self, slot: Slot) -> Any:
        """Returns the slot's array, or the step that makes it. None if a block would come late."""
        if (node := self._made.get(slot)) is None:
            return slot.as_array() if slot.ok else None
        step = node.step
        if step.axes:
            is_late = spans_blocks(*_in_memory(self.shape, self.order, step.axes))
            if is_late or len(self.result_shape(step)) < len(self.shape):
                return None
        return step

    def result_shape(self, step: Step) -> Shape:
        if not step.axes:
            return self.shape
        return cast(Reducer, step.kernel.run).result_shape(self.shape, step.axes)

    def _shape_of(self, operand: Any) -> Shape:
        return self.result_shape(operand) if type(operand) is Step else cast(Shape, operand.shape)

    def _product(self, a: Any, b: Any, _: object) -> tuple[list[Any], Shape] | None:
        """Recasts a large matrix times a vector as two 2-D operands and the axis to sum."""
        left, right = self._shape_of(a), self._shape_of(b)
        if len(left) == 2 and right == left[1:] and math.prod(left) >= BLOCKED_PRODUCT:
            return None if type(b) is Step else ([a, b[None]], (1,))
        if len(right) == 2 and left == right[:1] and math.prod(right) >= BLOCKED_PRODUCT:
            return None if type(a) is Step else ([b, a[:, None]], (0,))
        return None

    def _layout(self, operands: Sequence[Any]) -> tuple[Shape, Shape]:
        """Returns a result's shape and order of axes.

        It keeps the order of its full-size inputs if they agree, as in NumPy.
        """
        shapes = list(map(self._shape_of, operands))
        shape = joint_shape(shapes)
        orders = {
            (tuple(range(len(shape))) if each.axes else self.order)
            if type(each) is Step
            else order_of(each)
            for each, own in zip(operands, shapes, strict=True)
            if own == shape
        }
        return shape, orders.pop() if len(orders) == 1 else tuple(range(len(shape)))

    def add(self, node: Node) -> None:
        for slot in inputs_of(node.op):
            if slot not in self._made:
                self._last_read[slot] = len(self.nodes)
        self._made[node.output] = node
        self.nodes.append(node)

    def shorten(self, length: int) -> None:
        """Keeps only the first `length` nodes."""
        nodes, self.nodes, self._made, self._last_read = self.nodes[:length], [], {}, {}
        for node in nodes:
            self.add(node)

    def end_at_reduction(self, following: Op | None) -> bool:
        """Drops the nodes after the last reduction, if they are better run with `following`.

        That op waits for a reduction here, so what it reads of them would have to be made in full.
        Returns whether it dropped any.
        """
        ends = [number + 1 for number, node in enumerate(self.nodes) if node.step.axes]
        if following is None or not ends or ends[-1] == len(self.nodes):
            return False
        host, earlier = kernel_of(following).host, {node.output for node in self.nodes[: ends[-1]]}
        if host is None or host.kind is not Kind.MAP or earlier.isdisjoint(inputs_of(following)):
            return False
        if any(slot in earlier for node in self.nodes[ends[-1] :] for slot in inputs_of(node.op)):
            return False
        self.shorten(ends[-1])
        return True

    def result_bytes(self, node: Node) -> int:
        return math.prod(self.result_shape(node.step)) * node.step.kernel.dtype.itemsize

    def place(self, window: Window | None, *, reuses: bool) -> Placement:
        """Decides which results need memory, and whether an input's can be reused for each.

        The next op in `window` is a part of the placement if it stores one of the chain's values.
        """
        uses, store = count_uses(node.op for node in self.nodes), None
        if window is not None and (following := window.peek()) is not None:
            if is_a_store(following):
                base, with_store = base_of(following).array, uses + count_uses([following])
                is_contiguous = base is not None and base.flags.c_contiguous
                if write := window.write_behind(target_of(following), is_contiguous, 1):
                    with_store[write.old] += 1
                if store := self._store(following, with_store):
                    uses = with_store
            elif write := window.write_behind(self.nodes[-1].output, self._is_row_major()):
                uses[write.old] += 1
        placement = Placement([], [], store)
        taken = [base_of(store.op).buffer] if store else []
        for position, node in enumerate(self.nodes):
            if node.step.axes:
                placement.fresh.append(node)
            elif node.output.holds > uses[node.output]:
                spent = (slot for slot in self._last_read if reuses and slot.buffer not in taken)
                donor = next((x for x in spent if self._can_reuse(x, position, uses)), None)
                if donor is None:
                    placement.fresh.append(node)
                else:
                    placement.reusing.append((node, donor))
                    taken.append(donor.buffer)
        return placement

    def _is_row_major(self) -> bool:
        return self.order == tuple(range(len(self.shape)))

    def _can_reuse(self, slot: Slot, position: int, uses: Counter[Slot]) -> bool:
        """Whether the result of the node at `position` can take over this input's memory."""
        array = slot.array
        return (
            slot.buffer is not None
            and slot.holds <= uses[slot]
            and (array.shape, array.nbytes) == (self.shape, slot.buffer.size)
            and array.dtype == self.nodes[position].step.kernel.dtype
            and array.transpose(self.order).flags.c_contiguous
            and self._is_read_in_time(slot, array, position)
            and may_overwrite(slot, array, uses)
        )

    def _is_read_in_time(self, owner: Slot, region: Array, position: int) -> bool:
        """Whether the chain is done with each element of `region` when this node writes it."""
        return all(
            (last <= position and is_same_view(slot.array, region))
            or not overlap(slot.array, region)
            for slot, last in self._last_read.items()
            if slot.buffer is owner.buffer
        )

    def _store(self, op: Op, uses: Counter[Slot]) -> Store | None:
        """Returns how the write `op` can end the chain in place, or None if it cannot."""
        base, *others = inputs_of(op)
        values = [self._made[slot] for slot in others if slot in self._made]
        if len(values) != 1 or values[0].step.axes:
            return None
        value = values[0]
        region = region_for(op, value.output, self.shape, uses)
        is_safe = (
            region is not None
            and self._is_read_in_time(base, region, self.nodes.index(value))
            and may_overwrite(base, region, uses)
        )
        return Store(op, value, region) if is_safe else None
