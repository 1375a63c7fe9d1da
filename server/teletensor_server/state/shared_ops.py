"""Sharing as ops, so that executors give it their order, their errors and cancelling."""

import json
from collections.abc import Sequence

import numpy as np

from teletensor._wire import dtypes, worker_pb2 as pb
from teletensor._wire.errors import InvalidArgumentError, NotFoundError, PermissionDeniedError
from teletensor._wire.protocol import SHARED_PREFIX
from teletensor_server.engine import private
from teletensor_server.engine.engine import Engine
from teletensor_server.engine.kernels import Kernel, RefusedKernel
from teletensor_server.engine.private import EagerTensor
from teletensor_server.state.shared import Call, Client, Parcel, Shared
from teletensor_server.state.slots import CancelToken, Slot

_VERBS = ("Publish", "Lookup", "Unpublish", "Set", "Get", "Delete", "Barrier")
_METHODS = {verb: verb.lower() for verb in (*_VERBS, "Put", "Take", "Close", "Size")}
_METHODS |= {"List": "names", "Await": "await_"}


class SharedKernel(Kernel):
    """It works on slots, where other kernels work on their values."""

    def perform(
        self, inputs: Sequence[Slot], outputs: Sequence[Slot], token: CancelToken
    ) -> list[EagerTensor]:
        raise NotImplementedError


class _Request(SharedKernel):
    """From a JSON request and tensors, to a JSON answer and a bundle of tensors."""

    blocking = True

    def __init__(self, signature: pb.Signature, engine: Engine, shared: Shared, client: Client):
        super().__init__(signature.op, signature.inputs, 2)
        self._method = _METHODS[signature.op.removeprefix(SHARED_PREFIX)]
        self._engine, self._shared, self._client = engine, shared, client

    def perform(
        self, inputs: Sequence[Slot], outputs: Sequence[Slot], token: CancelToken
    ) -> list[EagerTensor]:
        for slot in inputs[1:]:
            kind = dtypes.from_code(private.dtype_code(slot.value))._kind
            # Any other resource, and a variable with a name, ends with its context.
            if kind == "opaque" and not (slot.variable is not None and slot.variable.anonymous):
                raise PermissionDeniedError("only tensors and unnamed variables can be shared")
        try:
            request = json.loads(private.view(inputs[0].value))
            call = Call(self._client, token, inputs[1:])
            answer = self._shared.perform(self._method, call, request)
        except (TypeError, json.JSONDecodeError, UnicodeError, RecursionError) as error:
            raise InvalidArgumentError(f"a bad request: {error}") from None
        if isinstance(answer, Parcel):
            outputs[1].bundle, answer = answer.slots, answer.description
        values = json.dumps(answer).encode(), np.array(True)
        return [private.make_tensor(each, self._engine.host) for each in values]


class _Pick(SharedKernel):
    """From a bundle and a number, to that tensor or variable."""

    def __init__(self, signature: pb.Signature) -> None:
        super().__init__(signature.op, 2, 1)
        if signature.op.endswith("Variable"):
            self.variable_name = b""

    def perform(
        self, inputs: Sequence[Slot], outputs: Sequence[Slot], token: CancelToken
    ) -> list[EagerTensor]:
        bundle, number = inputs[0].bundle, int(private.view(inputs[1].value))
        if not 0 <= number < len(bundle):
            raise InvalidArgumentError(f"the bundle has no tensor {number}")
        source, output = bundle[number], outputs[0]
        output.count, output.charge, output.contents = source.count, source.charge, source.contents
        return [source.value]


def prepare_shared(
    signature: pb.Signature, engine: Engine, shared: Shared, client: Client
) -> Kernel:
    verb, arity = signature.op.removeprefix(SHARED_PREFIX), (signature.inputs, signature.outputs)
    if verb in ("Tensor", "Variable") and arity == (2, 1):
        return _Pick(signature)
    if verb in _METHODS and signature.inputs and signature.outputs == 2:
        return _Request(signature, engine, shared, client)
    return RefusedKernel(signature.op, *arity, NotFoundError("there is no such op of this arity"))
