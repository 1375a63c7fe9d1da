"""Gives ops' results to their slots, and charges the context for the memory that they keep."""

import math
import re
import sys
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from operator import attrgetter
from typing import Any

import numpy as np

from teletensor._wire import codec, dtypes
from teletensor_server.engine import private, views
from teletensor_server.engine.engine import Engine
from teletensor_server.engine.gpu.placing import Site
from teletensor_server.engine.host.kernel import Array, Shape, aligned, inverse, is_dense, order_of
from teletensor_server.engine.host.table import ANY, run_in_tensorflow
from teletensor_server.engine.kernels import Kernel
from teletensor_server.engine.private import EagerTensor
from teletensor_server.state.memory.buffer_pool import BufferPool
from teletensor_server.state.memory.buffers import TRACKED_BYTES, Buffer
from teletensor_server.state.memory.places import Place
from teletensor_server.state.memory.quotas import SMALL_BYTES, Account, Charge, Contents
from teletensor_server.state.memory.slots import Slot
from teletensor_server.state.memory.staging import Staging

_value_of = attrgetter("value")
_POOLED_BYTES = 4 << 20  # The C library reuses smaller blocks by itself.


class Meter:
    """Charges one context for the results of its ops, and refuses those that do not fit.

    A host kernel's result comes through `keep` or `allocate`. TensorFlow's kernels run inside
    `run`, which reserves memory first, and afterwards works out which results are new memory and
    what each resource now holds.

    `await_frees` waits until the frees that came with the running op have taken effect.
    """

    def __init__(
        self,
        engine: Engine,
        account: Account,
        buffer_pool: BufferPool,
        await_frees: Callable[[], None],
    ) -> None:
        self.engine = engine
        self.buffer_pool = buffer_pool
        self.account = account
        self._await_frees = await_frees
        self.staging = Staging(engine, account, partial(_admit, account, await_frees))
        self._memory_of = engine.gpus.memory_of
        self._lock = threading.Lock()  # Executors share queues and tables.

    def admit(self, size: int, memory: int = 0) -> Charge | None:
        """Charges for `size` new bytes, on the host or in a GPU's `memory`."""
        return _admit(self.account, self._await_frees, size, memory)

    def admit_tensor(self, value: EagerTensor, size: int) -> Charge | None:
        """Charges for a new tensor of `size` bytes, wherever it is."""
        return self.admit(size, self._memory_of(value)) if size > SMALL_BYTES else None

    def fill(self, slot: Slot, value: EagerTensor, charge: Charge | None) -> None:
        """Gives `slot` a value that no op made."""
        if charge is not None and charge.memory != (memory := self._memory_of(value)):
            charge.account.move(charge, memory)
        slot.count, slot.charge = private.count_of(value) or Slot.count, charge
        slot.succeed(value)

    def fill_own(self, slot: Slot, value: EagerTensor, charge: Charge | None) -> None:
        """Gives `slot` a tensor in memory that nothing else has, which may later be overwritten."""
        if (
            charge is not None
            and charge.size > TRACKED_BYTES
            and "CPU" in value.backing_device
            and dtypes.from_code(private.dtype_code(value)).name in ANY
        ):
            _own(slot, private.view(value), charge)
        else:
            self.fill(slot, value, charge)

    def fill_array(self, slot: Slot, array: Array, charge: Charge | None) -> None:
        """Does the same for an array that host kernels can take."""
        _own(slot, array, charge)

    def keep(self, slot: Slot, array: Array) -> None:
        """Gives `slot` a host kernel's result, which is in memory of its own."""
        size = array.nbytes
        charge = self.admit(size) if size > SMALL_BYTES or not self.account.quick else None
        _own(slot, array, charge)

    def keep_all(self, slots: Sequence[Slot], arrays: Sequence[Array]) -> None:
        """Gives several slots their results. Either all get their values, or none does."""
        charges = [self.admit(each.nbytes) for each in arrays]
        for slot, array, charge in zip(slots, arrays, charges, strict=True):
            _own(slot, array, charge)

    def allocate(self, shape: Shape, dtype: np.dtype[Any], order: Shape) -> Slot:
        """Makes a slot for others to `share`, with an uninitialized array laid out in `order`."""
        size, in_memory = math.prod(shape) * dtype.itemsize, tuple(shape[axis] for axis in order)
        charge = self.admit(size)
        if size >= _POOLED_BYTES:
            array = self.buffer_pool.take(size, self.account.limit).view(dtype).reshape(in_memory)
        else:
            array = aligned(in_memory, dtype)
        _own(slot := Slot(), array.transpose(inverse(order)), charge)
        slot.holds = 0
        return slot

    def contiguous(self, slot: Slot) -> Slot:
        """Copies a slot's array to a new slot, in row-major order and aligned for TensorFlow."""
        array = slot.as_array()
        if array.flags.c_contiguous or not is_dense(array) or array.nbytes <= TRACKED_BYTES:
            made = self.allocate(array.shape, array.dtype, tuple(range(array.ndim)))
            self.engine.cores.copy(made.array, array)
            return made
        # TensorFlow transposes tile by tile, which NumPy does not.
        charge, order = self.admit(array.nbytes), order_of(array)
        attrs = ("T", dtypes.as_dtype(array.dtype)._code, "Tperm", dtypes.int64._code)
        operands = array.transpose(order), np.array(inverse(order), np.int64)
        _own(made := Slot(), run_in_tensorflow(self.engine, "Transpose", attrs, *operands), charge)
        made.holds = 0
        return made

    def for_tensorflow(self, slots: Sequence[Slot]) -> list[Slot]:
        """Returns the same values, in slots whose `value` takes no uncounted memory."""
        return [
            self.contiguous(slot) if slot.tensor is None and _needs_copy(slot.array) else slot
            for slot in slots
        ]

    def run_and_keep(
        self,
        kernel: Kernel,
        place: Place,
        inputs: Sequence[Slot],
        outputs: Sequence[Slot],
        canceller: Any,
    ) -> None:
        """Runs TensorFlow's kernel, and gives `outputs` their values."""
        if kernel.op == "ReadVariableOp" and (contents := inputs[0].contents) is not None:
            (value,) = kernel.run(place.local, [inputs[0].tensor], canceller)
            self.fill(outputs[0], value, contents.charge)
            return
        for slot in inputs:
            if slot.tensor is None and slot.array.nbytes > TRACKED_BYTES:
                inputs = self.for_tensorflow(inputs)
                break
        if kernel.takes_resource:  # An array that was read from a variable makes its update a copy.
            private.release_arrays()
        results = self.run(kernel, place.local, inputs, outputs, canceller)
        if not outputs:
            return
        for slot, value in zip(outputs, results, strict=True):
            if kernel.allocates and slot.charge and _is_fresh(value, slot.charge, inputs, place):
                _own(slot, private.view(value), slot.charge)
            else:
                slot.succeed(value)

    def run(
        self,
        kernel: Kernel,
        device: str,
        inputs: Sequence[Slot],
        outputs: Sequence[Slot],
        canceller: Any,
    ) -> list[EagerTensor]:
        """Runs TensorFlow's kernel, and sets the outputs' counts and charges.

        It returns their values, for the caller to give to the slots.
        """
        memory = 0
        if self.engine.has_gpu:
            target = device if kernel.site is Site.GPU else self.engine.host
            inputs, memory = (
                self.staging.brought(inputs, target),
                self.engine.gpus.memory_at(target),
            )
        values = [*map(_value_of, inputs)]
        role = _role(kernel.op) if kernel.takes_resource else None
        contents = inputs[0].contents if role else None
        if role is None and kernel.takes_resource:
            for slot in inputs:
                if slot.variable is not None and slot.contents is not None:
                    self._unshare(slot.contents, memory)
        if kernel.op in views.STORES:
            inputs = [inputs[0], *map(self._compact, inputs[1:])]
            values = [slot.value for slot in inputs]
            if role == "assign" and _is_first_value(inputs[1], contents):
                # TensorFlow updates only memory of its own. Otherwise the first write would copy.
                values[1] = views.copy(self.engine, values[1])
        elif kernel.gives_variant:
            # Most of a large array, say a training set, is not worth a copy.
            inputs = [self._compact(slot, unless_within=2) for slot in inputs]
            values = [slot.value for slot in inputs]
        reserved, added = None, 0
        if role == "add":
            added = sum(map(self.engine.size_of, values[1:]))
            reserved = self.account.take(added)
        elif outputs and (role is None or role == "gather"):  # It may compute a large result.
            bound = kernel.scale
            for slot in inputs:
                bound *= slot.count
            if bound >= self.account.quick or not kernel.plain:
                reserved = self._reserve(kernel, values, memory)
        if memory:
            run = partial(kernel.run, device, values, canceller)
            results = self.staging.making_room(memory, run, is_repeatable=kernel.repeatable)
        else:
            results = kernel.run(device, values, canceller)
        del reserved

        removed = [*map(self.engine.size_of, results)] if role == "remove" else ()
        if contents is not None:
            self._update(role, contents, kernel, device, inputs, added - sum(removed))
        for number, value in enumerate(results):
            slot = outputs[number]
            slot.count = (count := private.count_of(value)) or Slot.count
            if role == "read" and contents is not None:
                slot.charge = contents.charge
            elif role == "remove":  # Refusing it would lose the item.
                slot.charge = self.account.take(removed[number], force=True)
            elif kernel.backing:
                backing, size = kernel.backing[number], self.engine.size_of(value, count)
                slot.charge = self.charge_for_result(backing, inputs, value, size)
            else:
                size = (
                    count * kernel.itemsize if kernel.plain else self.engine.size_of(value, count)
                )
                slot.charge = self.charge_for(kernel, inputs, value, size)
        return results

    def charge_for(
        self, kernel: Kernel, inputs: Sequence[Slot], value: EagerTensor, size: int
    ) -> Charge | None:
        """Returns the charge for an op's result. One in an input's buffer shares that charge."""
        if kernel.is_view and kernel.source is not None:
            source = inputs[kernel.source]
            if source.charge is not None and (
                source.charge.memory == self._memory_of(value)
                if kernel.op in views.ALIASES
                else _shares_buffer(value, source)
            ):
                return source.charge
        elif kernel.source is not None:
            for slot in inputs:
                if slot.charge is not None and _is_slice_handed_back(value, size, slot):
                    return slot.charge
        return self.admit_tensor(value, size)

    def charge_for_result(
        self, backing: views.Backing, arguments: Sequence[Slot], value: EagerTensor, size: int
    ) -> Charge | None:
        """Returns the charge for a function's result, which may be in an argument's buffer."""
        if not backing.loose:
            for position in backing.arguments:
                slot = arguments[position]
                if slot.charge is None:
                    continue
                if backing.sliced:
                    is_shared = private.overlaps(value, slot.value)
                else:
                    is_shared = _is_slice_handed_back(value, size, slot)
                if is_shared:
                    return slot.charge
        return self.admit_tensor(value, size)

    def _compact(self, slot: Slot, unless_within: int = 1) -> Slot:
        """Copies a slice that is about to be stored, so that its source can be freed.

        It is left as it is if its source is at most `unless_within` times as large.
        """
        if slot.charge is None:
            return slot
        if slot.charge.size <= unless_within * (size := self.engine.size_of(slot.value)):
            return slot
        charge = self.admit(size, slot.charge.memory)
        self.fill(compact := Slot(), views.copy(self.engine, slot.value), charge)
        return compact

    def _reserve(self, kernel: Kernel, values: list[EagerTensor], memory: int) -> Charge | None:
        """Sets aside the memory that a kernel is expected to take, unless that is little."""
        size, account = kernel.guess_bytes(values), self.account
        if size < account.quick:
            return None
        # A guess must not refuse this op, or crowd out another's.
        if size > account.room_in(memory) / 4:
            size = kernel.known_bytes(values) if size > SMALL_BYTES else 0
        return self.admit(size, memory)

    def _unshare(self, variable: Contents, memory: int) -> None:
        """Charges for the copy that TensorFlow makes to update a variable that a tensor shares."""
        if variable.charge is None:
            if variable.declared > SMALL_BYTES:
                variable.hold(self.admit(variable.declared, memory))
        elif sys.getrefcount(variable.charge) > 2:  # This call's argument is one of them.
            variable.hold(self.admit(variable.charge.size, variable.charge.memory))

    def _update(
        self,
        role: str | None,
        contents: Contents,
        kernel: Kernel,
        device: str,
        inputs: Sequence[Slot],
        change: int,
    ) -> None:
        """Updates a resource's charge after an op, which added `change` bytes to it."""
        if role == "assign":
            contents.hold(inputs[1].charge)
        elif role == "destroy":
            contents.charge = None
        elif role in ("add", "remove"):
            entries = 0
            if change and kernel.op.startswith("LookupTable"):  # An entry may replace another.
                entries = self.engine.table_size(device, inputs[0].value)
            with self._lock:
                size = change + (contents.charge.size if contents.charge else 0)
                if entries:
                    size = min(size, entries * change // inputs[1].count)
                contents.charge = None
                contents.charge = self.account.take(size, force=True)


def _admit(
    account: Account, await_frees: Callable[[], None], size: int, memory: int
) -> Charge | None:
    """Charges for new bytes. If they do not fit, it awaits frees and tries once more."""
    try:
        return account.admit(size, memory)
    except MemoryError:
        await_frees()
    return account.admit(size, memory)


def _own(slot: Slot, array: Array, charge: Charge | None) -> None:
    """Gives `slot` an array in memory that nothing else has."""
    slot.array, slot.count = array, array.size or Slot.count
    if charge is not None:
        slot.charge = charge
        if charge.size > TRACKED_BYTES:
            slot.buffer = Buffer(charge.size)
            slot.buffer.join(slot)
    slot.ok = True
    if slot.watchers:
        slot.notify()


def _is_first_value(value: Slot, variable: Contents | None) -> bool:
    """Whether it is a large array that a new variable is to take over."""
    is_new = variable is not None and variable.charge is None
    return is_new and value.buffer is not None and value.holds <= 1


def _needs_copy(array: Array) -> bool:
    """Whether TensorFlow would make a large copy of it, which nothing would count."""
    if array.nbytes <= TRACKED_BYTES:
        return False
    return not array.flags.c_contiguous or bool(array.ctypes.data % codec.ALIGNMENT)


def _is_fresh(value: EagerTensor, charge: Charge, inputs: Sequence[Slot], place: Place) -> bool:
    """Whether a large result is in none of its inputs' memory."""
    if charge.size <= TRACKED_BYTES or not place.is_cpu:
        return False
    array = private.view(value)
    return array.nbytes == charge.size and not any(
        np.may_share_memory(array, slot.as_array()) for slot in inputs
    )


def _shares_buffer(value: EagerTensor, source: Slot) -> bool:
    """An empty slice may keep its source too, and nothing shows whether it does."""
    return not private.count_of(value) or private.overlaps(value, source.value)


def _is_slice_handed_back(value: EagerTensor, size: int, given: Slot) -> bool:
    """Whether `given` is a part of a larger buffer, and `value` is that same memory."""
    return (
        given.charge is not None
        and given.charge.size > size
        and given.count == (private.count_of(value) or Slot.count)
        and _shares_buffer(value, given)
    )


# What an op does to the resource that is its first input. Any other op that takes a variable may
# update it.
_ROLES = {
    "assign": "AssignVariableOp",
    "read": "ReadVariableOp",
    "gather": "ResourceGather.*",
    "destroy": "DestroyResourceOp|StackCloseV2",
    "add": "QueueEnqueue.*|StackPushV2|LookupTable(Insert|Import)V2",
    "remove": "QueueDequeue.*|StackPopV2",
    "inspect": "VariableShape|VarIsInitializedOp|Identity",
}


@cache
def _role(op: str) -> str | None:
    """Looks up what `op` does to its resource in `_ROLES`."""
    return next((role for role, ops in _ROLES.items() if re.fullmatch(ops, op)), None)


def size_of(engine: Engine, slot: Slot) -> int:
    """Returns the bytes of a slot's elements, or 0 if it has no value."""
    array, tensor, stored = slot.array, slot.tensor, slot.stored  # No spill can come between.
    if array is not None:
        return int(array.nbytes)
    if stored is not None:
        return stored.size
    return 0 if tensor is None else engine.size_of(tensor)
