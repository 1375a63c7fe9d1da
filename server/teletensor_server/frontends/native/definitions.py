"""The signatures, call sites, constants and routes that a client defines once, and then numbers."""

from functools import partial
from typing import Any

from teletensor._wire import dtypes, worker_pb2 as pb
from teletensor._wire.errors import InvalidArgumentError, ResourceExhaustedError
from teletensor._wire.graphs import CALL
from teletensor._wire.protocol import MAX_ARITY
from teletensor_server.engine.engine import explain
from teletensor_server.engine.kernels import Kernel, RefusedKernel
from teletensor_server.policy.limits import MAX_DEFINITION_BYTES, MAX_DEFINITIONS
from teletensor_server.requests.array_ops import ArrayKernel
from teletensor_server.requests.op_table import kernel_for
from teletensor_server.requests.request import RequestKernel
from teletensor_server.state.context import Context
from teletensor_server.state.execution.variable_uses import EXCLUSIVE, Use, uses_of
from teletensor_server.state.journal import CallSite, op_label
from teletensor_server.state.memory.slots import Slot


class Definitions:
    """Holds one link's definitions. Constants go in the handle table, as ops read them there."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.kernels: dict[int, Kernel] = {}  # By the id of the signature.
        self.sites: dict[int, CallSite] = {}
        self.routes: dict[int, pb.Route] = {}
        self._constants = context.handles.constants
        self._defined_bytes = 0

    def add(self, batch: pb.Batch) -> None:
        """Takes in a batch's definitions, after dropping all the earlier ones if it says so."""
        context = self._context
        if batch.forget:
            self.kernels.clear()
            self.sites.clear()
            self.routes.clear()
            self._defined_bytes = 0
            while self._constants:
                context.handles.slots.pop(self._constants.pop(), None)
        if not (batch.signatures or batch.sites or batch.constants or batch.routes):
            return
        definitions: Any = [*batch.signatures, *batch.sites, *batch.constants, *batch.routes]
        self._defined_bytes += sum(each.ByteSize() for each in definitions)
        count = sum(map(len, (definitions, self.kernels, self.sites, self._constants, self.routes)))
        if count > MAX_DEFINITIONS or self._defined_bytes > MAX_DEFINITION_BYTES:
            raise ResourceExhaustedError(
                f"its definitions are over the limit of {MAX_DEFINITIONS}, or of "
                f"{MAX_DEFINITION_BYTES} bytes"
            )
        for signature in batch.signatures:
            self.kernels[signature.id] = self.make_kernel(signature)
        for site in batch.sites:
            self.sites[site.id] = CallSite(site)
        for route in batch.routes:  # A copy, or it would keep its whole batch in memory.
            self.routes[route.id] = pb.Route.FromString(route.SerializeToString())
        for constant in batch.constants:
            self._constants.append(-constant.id)
            # They are shared by ops to come, so a refusal would outlast its cause.
            slot = load_value(context, Slot(), constant.value, context.engine.host, charged=False)
            slot.constant = constant.value.data
            context.handles.slots[-constant.id] = slot

    def make_kernel(self, signature: pb.Signature) -> Kernel:
        if max(signature.inputs, signature.outputs, signature.immediates) > MAX_ARITY:
            raise InvalidArgumentError(f"an op may have at most {MAX_ARITY} inputs or outputs")
        kernel = kernel_for(self._context, signature)
        if signature.immediates and not isinstance(kernel, ArrayKernel | RefusedKernel):
            raise InvalidArgumentError(f"{signature.op} takes no integers in its instruction")
        kernel.immediates = signature.immediates
        kernel.label = op_label("traced function" if kernel.op == CALL else kernel.op)
        if not (kernel.plain or isinstance(kernel, RequestKernel | RefusedKernel)):
            kernel.uses = uses_of(signature)
            if kernel.fallbacks.moves_variables:
                kernel.uses = [
                    use | EXCLUSIVE if Use.UPDATE in Use(use) else use for use in kernel.uses
                ]
        return kernel


def load_value(
    context: Context, slot: Slot, value: pb.Value, device: str, *, charged: bool = True
) -> Slot:
    """Gives `slot` a value that came in a batch, or the error of loading it, and returns it."""
    meter, data = context.meter, value.data
    try:
        memory = context.engine.gpus.memory_for(dtypes.from_code(value.dtype), device)
        charge = meter.admit(len(data), memory) if charged else None
        load = partial(context.engine.load, value, data, device)
        meter.fill(slot, meter.staging.making_room(memory, load), charge)
    except Exception as error:
        slot.fail(explain(error))
    return slot
