"""Brings values to the memory in which an op runs, and charges for them there.

TensorFlow would do the copying by itself, but it keeps each copy for as long as the original lives,
where no limit sees it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from teletensor._wire import codec, dtypes, worker_pb2 as pb
from teletensor._wire.dtypes import DType
from teletensor_server.engine import private
from teletensor_server.engine.engine import Engine, is_out_of_memory
from teletensor_server.engine.gpu.devices import HOST_MEMORY
from teletensor_server.state.memory.quotas import Account, Charge
from teletensor_server.state.memory.slots import Slot

_Result = TypeVar("_Result")


class Staging:
    """Moves one context's values between the host and GPUs. `admit` charges for new bytes."""

    def __init__(
        self, engine: Engine, account: Account, admit: Callable[[int, int], Charge | None]
    ) -> None:
        self._engine, self._gpus, self._account, self._admit = engine, engine.gpus, account, admit

    def brought(self, slots: Sequence[Slot], device: str) -> list[Slot]:
        """Returns the same values, in slots where `device` can use them as they are."""
        made = {slot: self._bring(slot, device) for slot in set(slots) if slot.charge is not None}
        return [made.get(slot, slot) for slot in slots]

    def _bring(self, slot: Slot, device: str) -> Slot:
        gpus, (dtype, _) = self._gpus, slot.describe()
        source = HOST_MEMORY if slot.array is not None else gpus.memory_of(slot.tensor)
        if dtype._kind not in dtypes.NUMERIC_KINDS:
            return slot
        made = Slot()
        made.count, made.charge = slot.count, slot.charge
        if dtype is dtypes.int32 and gpus.memory_at(device):  # Each kernel knows where it wants it.
            made.value = private.alias(slot.value)
            return made
        if (memory := gpus.memory_for(dtype, device)) == source:
            return slot
        made.charge = self._admit(self._engine.size_of(value := slot.value), memory)
        target = device if memory else self._engine.host
        made.value = self.making_room(memory, partial(gpus.copy, value, target))
        return made

    def check_upload(self, header: pb.Header) -> None:
        """Raises if values that are about to come would not fit in the GPU that they are for."""
        device, needed = self._engine.device(header.device), 0
        for value in header.pack or [header.value]:
            if value.dtype and self._gpus.memory_for(
                dtype := dtypes.from_code(value.dtype), device
            ):
                needed += codec.least_size(dtype, tuple(value.shape))
        if needed:
            self._account.check_room(needed, self._gpus.memory_at(device))

    def adopt(
        self, array: codec.Array, dtype: DType, device: str, charge: Charge | None
    ) -> private.EagerTensor:
        """Makes a tensor on `device` of an array on the host, whose charge moves with it."""
        memory = self._gpus.memory_for(dtype, device)
        if charge is not None and charge.memory != memory:
            self._account.check_room(charge.size, memory)
            self._account.move(charge, memory)
        return self.making_room(memory, partial(self._engine.adopt, array, dtype, device))

    def making_room(
        self, memory: int, work: Callable[[], _Result], *, is_repeatable: bool = True
    ) -> _Result:
        """Calls `work`. If a GPU turns out to be full, a long silent client gives way.

        That can happen within the limit, as a GPU's memory has gaps, and kernels' scratch space.
        """
        while True:
            try:
                return work()
            except Exception as error:
                is_full = memory != HOST_MEMORY and is_out_of_memory(error)
                has_room = is_full and self._account.make_room(self._account.memories[memory], 1)
                if not (has_room and is_repeatable):
                    raise
