"""The `Model.*` ops, which load and call TensorFlow's models, functions and datasets."""

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from teletensor._formats.model_files import find_model, is_model
from teletensor._wire import worker_pb2 as pb
from teletensor._wire.errors import InvalidArgumentError
from teletensor_server.engine import foreign, meta_graphs, private, saved_models
from teletensor_server.engine.calls import Call, call_of_registered
from teletensor_server.engine.model_functions import Describer, Function
from teletensor_server.engine.nodes import is_seeded
from teletensor_server.requests.file_ops import bytes_in, open_upload
from teletensor_server.requests.folders import Folder
from teletensor_server.requests.request import Request, payload_of
from teletensor_server.state.cancelling import CancelToken
from teletensor_server.state.context import Context
from teletensor_server.state.execution.native_kernel import NativeKernel
from teletensor_server.state.memory.quotas import Contents
from teletensor_server.state.memory.slots import Slot


class _Loaded(NamedTuple):
    """What a loaded model's functions keep alive."""

    model: saved_models.SavedModel
    folder: Folder
    charges: object


def _folder(context: Context, request: Request, *, graph_only: bool = False) -> Folder:
    """Returns a folder with the model's files: the client's upload, or one made from the path."""
    if request.inputs:
        upload = open_upload(request.inputs[0])
        upload.closed = True
        return upload
    location = context.engine.places.find(request.fields["path"])
    (folder := Folder(context.disk)).add_files(find_model(location, graph_only=graph_only))
    return folder


def describe(context: Context, request: Request) -> dict[str, Any] | None:
    """Serves `Model.Describe`, which lists a model's signatures without loading it.

    It answers None if the path is no SavedModel.
    """
    path = request.fields["path"]
    if not (request.inputs or is_model(context.engine.places.find(path))):
        return None
    folder = _folder(context, request, graph_only=True)
    return meta_graphs.describe_signatures(meta_graphs.read_meta_graph(folder.path, path))


def _slot_with_payload(context: Context, payload: object) -> Slot:
    slot = Slot()
    slot.value, slot.payload = private.make_tensor(np.array(True), context.engine.host), payload
    return slot


def load(context: Context, request: Request) -> dict[str, Any]:
    """Serves `Model.Load`. The bundle has the model's variables, and then its functions."""
    folder, path = _folder(context, request), request.fields["path"].rstrip("/")
    model = saved_models.SavedModel(context.engine, context.resources, folder.path, path)
    gpus = context.engine.gpus
    reserved = context.meter.admit(model.size, gpus.memory_at(request.device))
    request.check()
    with context.engine.xla_cache.held():  # Its initializers may be compiled.
        model.load(request.device)
    folder.discard("variables/")
    del reserved
    slots, variables, names, rest = [], [], [], model.size
    for variable in model.variables():
        names.append(variable.name)
        slots.append(slot := Slot())
        shape = variable.shape.as_list() if variable.shape.is_fully_defined() else None
        size = (variable.shape.num_elements() or 0) * variable.dtype.size
        slot.value, slot.contents = variable.handle, Contents(size, variable.dtype.as_datatype_enum)
        slot.contents.hold(context.meter.admit(size, gpus.memory_at(variable.handle.device)))
        variables.append([variable.dtype.as_datatype_enum, shape, bool(variable.trainable)])
        rest -= size
    charges = context.meter.admit(max(rest, 0)), [slot.contents for slot in slots]
    call_of = partial(call_of_registered, context.engine, context.resources)
    describer = Describer(call_of, keep=_Loaded(model, folder, charges))
    answer = describer.model(model.root)
    request.bundle = [*slots, *(_slot_with_payload(context, each) for each in describer.functions)]
    return answer | {"variables": variables, "variable_names": names}


def gradient(context: Context, request: Request) -> dict[str, Any]:
    """Serves `Model.Gradient`. The bundle has a function's forward and backward versions."""
    function = payload_of(request.inputs[0], Function)
    if function.concrete is None or not isinstance(function.keep, _Loaded):
        raise InvalidArgumentError("it is not a function of a loaded model")
    sources = request.fields["inputs"], request.fields["variables"]
    passes, answer = function.keep.model.gradient_passes(function, *sources)
    request.bundle = [_slot_with_payload(context, each) for each in passes]
    return answer


def _take_graph(context: Context, request: Request) -> tuple[Any, foreign.Intake, object]:
    """Parses the request's graph. Returns it, its intake, and what must live while it does."""
    engine, data = context.engine, bytes_in(request.inputs[0]).tobytes()
    resources = context.resources.apart()
    intake = foreign.Intake(engine, resources, engine.screen.for_graph(len(data)))
    weakref.finalize(intake, resources.destroy).atexit = False
    return foreign.parse_graph(data), intake, (intake, context.meter.admit(len(data)))


def define_function(context: Context, request: Request) -> None:
    """Serves `Model.Function`, which takes in one of a GraphDef's functions.

    What the function has captured comes with each call.
    """
    graph, intake, keep = _take_graph(context, request)
    name = request.fields["name"]
    functions = foreign.needed_functions(foreign.by_name(graph.library), names=[name])
    intake.functions(functions)
    intake.expect_resources(request.device)
    signature = functions[name].signature
    inputs = [(arg.name, None) for arg in signature.input_arg]
    attrs = context.engine.runtime.call_attrs()
    nodes = (node for each in functions.values() for node in each.node_def)
    seeded = any(is_seeded(x, context.engine.catalog.registered.get(x.op)) for x in nodes)
    call = Call(context.engine, context.resources, functions, name, attrs=attrs)
    outputs = len(signature.output_arg)
    request.payload = Function(lambda: call, inputs, (), outputs, keep, has_seeded_op=seeded)


def define_dataset(context: Context, request: Request) -> None:
    """Serves `Model.Dataset`, which makes a dataset from its serialized graph."""
    graph, intake, keep = _take_graph(context, request)
    slot = Slot()
    slot.value, slot.payload = foreign.make_dataset(context.engine, intake, graph), keep
    request.bundle = [slot]


class CallKernel(NativeKernel):
    """The kernel of `Model.Call`, whose inputs are a function and then its arguments.

    Any more inputs are variables, which are given only to keep the order of their ops.
    """

    def __init__(self, signature: pb.Signature, context: Context) -> None:
        super().__init__(signature.op, signature.inputs, signature.outputs)
        self.effect |= signature.effect
        self._engine, self._meter = context.engine, context.meter

    def perform(
        self, device: str, inputs: Sequence[Slot], outputs: Sequence[Slot], token: CancelToken
    ) -> None:
        function = payload_of(inputs[0], Function)
        if self._engine.has_gpu:
            inputs = self._meter.staging.brought(inputs, device)
        values = [slot.value for slot in inputs[1 : 1 + len(function.inputs)]]
        if (len(values), len(outputs)) != (len(function.inputs), function.outputs):
            raise InvalidArgumentError("the function takes other numbers of inputs and outputs")
        function.check(values)
        call = function.call()
        results = call.run(device, [*values, *function.captured], token.kernels)
        for slot, value, backing in zip(outputs, results, call.backing, strict=True):
            slot.count, size = private.count_of(value) or Slot.count, self._engine.size_of(value)
            # What it has captured comes last, and is charged with the model.
            given = tuple(n for n in backing.arguments if n < len(values))
            slot.charge = self._meter.charge_for_result(
                backing._replace(arguments=given), inputs[1:], value, size
            )
        for slot, value in zip(outputs, results, strict=True):
            slot.succeed(value)
