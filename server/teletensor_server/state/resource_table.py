"""Ties each handle to a variable, queue or table to what the context knows of that resource."""

from collections.abc import Hashable, Sequence

from teletensor_server.engine.kernels import Kernel
from teletensor_server.state.execution.executor import Executor
from teletensor_server.state.execution.ops import OpExtras
from teletensor_server.state.memory.quotas import Contents
from teletensor_server.state.memory.slots import Slot, VariableOrder


class ResourceTable:
    """Keeps the order of ops and the charge of each resource that a context has named.

    Two handles with one name are to one resource, so their slots must share both.
    """

    def __init__(self) -> None:
        self.orders: dict[tuple[str, bytes], VariableOrder] = {}  # By device and name.
        self.contents: dict[tuple[str, str, Hashable], Contents] = {}  # By device, op and name.

    def extras_for(
        self, executor: Executor, kernel: Kernel, device: str, inputs: Sequence[Slot], id: int
    ) -> OpExtras:
        """Makes the outputs of an op that is not plain, and orders it among its variables' ops."""
        extras = OpExtras(self.outputs_for(kernel, device, inputs, id), (), Slot())
        if kernel.effect:
            executor.last_effect = extras.finished
        for variable in {slot.variable for slot in inputs if slot.variable is not None}:
            extras.after = (*extras.after, *variable.append(executor.id, extras.finished))
        return extras

    def outputs_for(
        self, kernel: Kernel, device: str, inputs: Sequence[Slot], id: Hashable
    ) -> list[Slot]:
        """Makes an op's output slots, each tied to any resource in it. `id` is this op's alone."""
        outputs = [Slot() for _ in range(kernel.outputs)]
        if kernel.variable_name is not None:
            order = VariableOrder(anonymous=not kernel.variable_name)
            if kernel.variable_name:
                order = self.orders.setdefault((device, kernel.variable_name), order)
            outputs[0].variable = order
        if kernel.variable_name is not None or kernel.resource_name is not None:
            contents = Contents(kernel.variable_bytes)
            if kernel.resource_name is not None:  # It outlives its handles.
                key = (device, kernel.op, kernel.resource_name or id)
                contents = self.contents.setdefault(key, contents)
            outputs[0].contents = contents
        elif kernel.op in ("Identity", "IdentityN"):
            for output, slot in zip(outputs, inputs, strict=False):
                output.variable, output.contents = slot.variable, slot.contents
        return outputs
