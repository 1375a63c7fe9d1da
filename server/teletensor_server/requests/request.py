"""Runs requests: ops that take and give JSON, and do the worker's own work.

As ops, they get an executor's order, errors and cancelling. Each is served by a function of a
context and a `Request`, which returns the answer. `op_table.py` lists those functions.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.errors import CancelledError, Error, InvalidArgumentError
from teletensor_server.engine import private
from teletensor_server.state.cancelling import CancelToken
from teletensor_server.state.context import Context
from teletensor_server.state.execution.native_kernel import NativeKernel
from teletensor_server.state.memory.slots import Slot

_Payload = TypeVar("_Payload")


@dataclass(frozen=True)
class Gone:
    """Stands for a payload that went with an earlier engine. `remake` gives it again, or raises."""

    remake: Callable[[], object]


def payload_of(slot: Slot, kind: type[_Payload]) -> _Payload:
    """Returns the object that a slot stands for, and checks that it is of this kind."""
    if isinstance(gone := slot.payload, Gone):
        slot.payload = gone.remake()
    if not isinstance(slot.payload, kind):
        raise InvalidArgumentError(f"an input is not a {kind.__name__}")
    return slot.payload


def charged_slot(context: Context, value: private.EagerTensor, device: str | None = None) -> Slot:
    """Puts a new tensor in a slot for a request's bundle, and charges the context for it.

    If `device` is a GPU and the tensor is not there, it is moved.
    """
    engine, meter = context.engine, context.meter
    charge = meter.admit(engine.size_of(value), engine.gpus.memory_of(value))
    meter.fill_own(slot := Slot(), value, charge)
    return meter.staging.brought([slot], device)[0] if device and engine.has_gpu else slot


@dataclass
class Request:
    """What a request's function is given, and where it leaves all but its JSON answer."""

    device: str
    inputs: Sequence[Slot]
    token: CancelToken
    fields: dict[str, Any]
    # What the answer comes with. Both live as long as the op's second output.
    bundle: Sequence[Slot] = field(default_factory=list)
    payload: object = None

    def check(self) -> None:
        """Raises if the request has been cancelled. Long work calls it between steps."""
        if self.token.cancelled:
            raise CancelledError("cancelled")


class RequestKernel(NativeKernel):
    """The kernel of a request: from JSON and tensors, to a JSON answer and a bundle."""

    blocking = True

    def __init__(self, signature: pb.Signature, host: str, serve: Callable[[Request], Any]) -> None:
        super().__init__(signature.op, signature.inputs, 2)
        self._host = host
        self._serve = serve

    def perform(
        self, device: str, inputs: Sequence[Slot], outputs: Sequence[Slot], token: CancelToken
    ) -> None:
        try:
            request = Request(device, inputs[1:], token, json.loads(private.view(inputs[0].value)))
            answer = self._serve(request)
        except Error:
            raise
        except (TypeError, LookupError, ValueError, RecursionError) as error:
            raise InvalidArgumentError(f"a bad request: {error!r}") from None
        outputs[1].bundle, outputs[1].payload = request.bundle, request.payload
        values = json.dumps(answer).encode(), np.array(True)
        for slot, value in zip(outputs, values, strict=True):
            slot.succeed(private.make_tensor(value, self._host))


class BundleItemKernel(NativeKernel):
    """The kernel of `Bundle.Tensor` and `Bundle.Variable`, which take one item from a bundle."""

    def __init__(self, signature: pb.Signature) -> None:
        super().__init__(signature.op, 2, 1)
        if signature.op.endswith("Variable"):
            self.variable_name = b""

    def perform(
        self, device: str, inputs: Sequence[Slot], outputs: Sequence[Slot], token: CancelToken
    ) -> None:
        bundle, number = inputs[0].bundle, int(private.view(inputs[1].value))
        if not 0 <= number < len(bundle):
            raise InvalidArgumentError(f"the bundle has no tensor {number}")
        source, output = bundle[number], outputs[0]
        output.contents, output.payload = source.contents, source.payload
        output.recipe = source.recipe
        output.take_value(source)
