"""Holds a stock client's functions, and makes kernels of them and of its ops."""

import math
import re
import threading
import weakref
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.framework import attr_value_pb2, function_pb2

from teletensor._wire import dtypes, worker_pb2 as pb
from teletensor._wire.attrs import split_kind
from teletensor._wire.errors import (
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
    ResourceExhaustedError,
    UnimplementedError,
)
from teletensor._wire.summary import printable
from teletensor_server.engine import foreign
from teletensor_server.engine.calls import Call
from teletensor_server.engine.catalog import convert_attr
from teletensor_server.engine.engine import Engine
from teletensor_server.engine.kernels import Kernel, prepare
from teletensor_server.engine.nodes import Builder, is_seeded, node_of, outputs_of, redirect
from teletensor_server.engine.private import EagerTensor
from teletensor_server.engine.resources import Resources
from teletensor_server.engine.stock.channels import RECEIVES, SENDS, Channels, Mailboxes
from teletensor_server.policy.limits import MAX_DEFINITIONS

_GIVE_HANDLES = {"IteratorToStringHandle", "MultiDeviceIteratorToStringHandle"}
_TAKE_HANDLES = {"IteratorFromStringHandleV2", "MultiDeviceIteratorFromStringHandle"}
# The op policy refuses these, since a string steers each. Here a callback checks that string.
_GUARDED = _GIVE_HANDLES | _TAKE_HANDLES | {"DatasetFromGraph", "RemoteCall"}
# What the client's optimiser makes of allowed ops.
_OPTIMISED = re.compile(r"_(Mkl|OneDnn|Fused|ParallelConcat)\w+|_(UnaryOpsComposition|SwitchN)")
_UNSUPPORTED = re.compile(r"Collective.*|Nccl.*|.*TPU.*|DataServiceDataset.*|RegisterDataset.*")
_FILLING = re.compile("Fill|Empty|(Stateless)?(Random|Truncated)(Uniform|(Standard)?Normal).*")


def read_attrs(entries: Iterable[bytes]) -> Any:
    """Parses the serialized entries of a map of AttrValues, and returns the map."""
    holder = attr_value_pb2.NameAttrList()
    entry_type = type(holder.attr.GetEntryClass()())
    for entry in map(entry_type.FromString, entries):
        holder.attr[entry.key].CopyFrom(entry.value)
    return holder.attr


class FunctionKernel(Kernel):
    """Runs a stock client's function, or an op that has to run as one."""

    blocking = takes_resource = True
    channels: Channels | None = None
    call: Call

    def __init__(self, name: str, function: Any, intake: foreign.Intake) -> None:
        signature = function.signature
        super().__init__(name, len(signature.input_arg), len(signature.output_arg))
        self._intake = intake
        self._bytes = _largest_result(function)
        self.keep: object = None  # What must live while it does, such as its callbacks.

    def run(self, device: str, inputs: list[EagerTensor], canceller: Any) -> list[EagerTensor]:
        self._intake.expect_resources(device)
        return self.call.run(device, inputs, canceller)

    def guess_bytes(self, inputs: list[EagerTensor]) -> int:
        return self._bytes

    known_bytes = guess_bytes


def _largest_result(function: Any) -> int:
    """Returns the bytes of the largest tensor that an op fills from a constant shape."""
    constants = {node.name: node for node in function.node_def if node.op == "Const"}
    largest = 0
    for node in function.node_def:
        if node.input and _FILLING.fullmatch(node.op) and node_of(node.input[0]) in constants:
            shape = constants[node_of(node.input[0])].attr["value"].tensor
            # Indexing would add the attr. One that was left out is float32.
            given = node.attr.get("T" if node.op == "Fill" else "dtype")
            code = dtypes.float32._code if given is None else given.type
            dims = shape.tensor_shape.dim
            if len(dims) == 1 and dims[0].size <= 64 and dtypes.is_known(code):
                count = math.prod(tf.make_ndarray(shape).tolist())
                largest = max(largest, int(count) * dtypes.from_code(code).itemsize)
    return largest


class Library:
    """The functions that one stock client has registered.

    A client sends each function to every worker, so none is screened until it is called here.

    `local_name` takes a device's name in the cluster, and gives ours for it or else None. `admit`
    charges the context for some bytes, until what it returns is dropped.
    """

    def __init__(
        self,
        engine: Engine,
        resources: Resources,
        mailboxes: Mailboxes,
        local_name: Callable[[str], str | None],
        admit: Callable[[int], object],
    ) -> None:
        self._engine, self._resources, self._mailboxes = engine, resources, mailboxes
        self._local_name, self._admit = local_name, admit
        self._functions: dict[str, Any] = {}
        # The functions that came with each one, for it alone to call.
        self._own_libraries: dict[str, dict[str, Any]] = {}
        self._charges: dict[str, object] = {}
        self._lock = threading.Lock()
        self._string_handles: set[bytes] = set()
        self._pipelines: list[object] = []  # Their datasets may last as long as the context.

    def add(self, definition: bytes, library: bytes) -> str:
        """Registers a serialized FunctionDef and the library sent with it. Returns its name."""
        try:
            function = function_pb2.FunctionDef.FromString(definition)
            others = function_pb2.FunctionDefLibrary.FromString(library)
        except DecodeError:
            raise InvalidArgumentError("the bytes are not a FunctionDef") from None
        name, size = str(function.signature.name), len(definition) + len(library)
        self.remove(name)
        charge = self._admit(size)
        with self._lock:
            if len(self._functions) >= MAX_DEFINITIONS:
                raise ResourceExhaustedError(f"a context may have {MAX_DEFINITIONS} functions")
            self._functions[name], self._own_libraries[name] = function, foreign.by_name(others)
            self._charges[name] = charge
        return name

    def remove(self, name: str) -> None:
        """Forgets a function, if there is one of that name."""
        with self._lock:
            if self._functions.pop(name, None) is not None:
                del self._own_libraries[name], self._charges[name]

    def reachable(self, name: str) -> dict[str, Any]:
        """Returns the function `name` and all that it calls, by name."""
        if name not in self._functions:
            raise NotFoundError(  # TensorFlow's coordinator looks for these words.
                f"{printable(name)} is neither a type of a primitive operation nor a name of a "
                "function registered on this worker"
            )
        visible = ChainMap(
            {name: self._functions[name]}, self._own_libraries[name], self._functions
        )
        return foreign.needed_functions(visible, names=[name])

    def has_outputs(self, name: str) -> bool:
        """Returns whether an op or a function gives results. An unknown one is taken to."""
        function = self._functions.get(name)
        definition = function.signature if function else self._engine.catalog.registered.get(name)
        return definition is None or bool(definition.output_arg)

    def op_kernel(self, op: str, entries: Sequence[bytes], types: Sequence[int]) -> Kernel:
        """Returns the kernel for an op, from its serialized attrs and its inputs' dtypes."""
        definition, attrs = self._engine.catalog.registered[op], read_attrs(entries)
        _check_supported(op)
        if op not in self._engine.catalog.definitions:
            raise UnimplementedError(f"this worker does not serve {op}, which is no public op")
        node = tf.compat.v1.NodeDef(name=op, op=op)
        for attr in definition.attr:
            if attr.name in attrs:
                node.attr[attr.name].CopyFrom(attrs[attr.name])
        outputs = list(outputs_of(node, definition))
        # A seeded op's counter is in its kernel, and only a function's kernels are its own.
        seeded = is_seeded(node, definition)
        if seeded or op in _GUARDED or any(True for _ in foreign.references(node.attr)):
            function = _function_of(node, types, outputs)
            callees = foreign.needed_functions(self._functions, [node])
            return self.function_kernel(op, callees | {"lone_op": function}, "lone_op")
        signature = pb.Signature(op=op, inputs=len(types), outputs=len(outputs))
        for attr in definition.attr:
            if attr.name in node.attr:
                signature.attrs.append(convert_attr(node.attr[attr.name], *split_kind(attr.type)))
                signature.attrs[-1].name = attr.name
        return prepare(self._engine, self._resources, signature)

    def function_kernel(
        self, title: str, originals: Mapping[str, Any], name: str, *, optimise: bool = False
    ) -> FunctionKernel:
        """Returns a kernel, called `title`, for a checked copy of the function `name`.

        `originals` has it and all that it calls. `optimise` has TensorFlow optimise its graph.
        """
        engine, builder = self._engine, Builder()
        functions = {
            key: function_pb2.FunctionDef.FromString(each.SerializeToString())
            for key, each in originals.items()
        }
        ops = {node.op for each in functions.values() for node in each.node_def} - functions.keys()
        for op in ops:
            _check_supported(op)
        screen = engine.screen.for_graph(sum(each.ByteSize() for each in functions.values()))
        intake = foreign.Intake(engine, self._resources, screen, self._device_for)
        exempt = _GUARDED | SENDS | RECEIVES | set(filter(_OPTIMISED.fullmatch, ops))
        intake.functions(functions, exempt)
        kernel = FunctionKernel(title, functions[name], intake)
        for key, function in functions.items():
            self._guard_strings(function, builder)
            if any(node.op in SENDS | RECEIVES for node in function.node_def):
                if key != name:
                    raise UnimplementedError("_Send and _Recv cannot be in a nested function")
                kernel.channels = Channels(function, self._mailboxes, engine.host)
        attrs = engine.runtime.call_attrs() if optimise else ()
        kernel.call = Call(engine, self._resources, functions, name, attrs=attrs)
        kernel.backing, kernel.keep = kernel.call.backing, builder
        if any("Dataset" in op for op in ops) and (builder.has_callbacks or screen.has_callbacks):
            self._pipelines.append((builder, screen))
        return kernel

    def _device_for(self, given: str) -> str:
        many = len(self._engine.devices) > 1
        return (self._local_name(given) or "") if many and ("device" in given.lower()) else ""

    def _guard_strings(self, function: Any, builder: Builder) -> None:
        """Adds a callback to each op that a string steers, or that makes such a string."""
        checks: dict[str, Callable[[bytes], bytes]] = {
            **dict.fromkeys(_TAKE_HANDLES, partial(_check_handle, self._string_handles)),
            "RemoteCall": partial(_check_target, self._local_name),
            "DatasetFromGraph": partial(_check_dataset, weakref.proxy(self)),
        }
        for node in list(function.node_def):
            if node.op in checks:
                check = builder.filter(function, node.input[0], checks[node.op])
                node.input[0] = f"{check.name}:output:0"
            elif node.op in _GIVE_HANDLES:
                inner = builder.add(function, node.op, node.input)
                note = partial(_note_handle, self._string_handles)
                noted = builder.filter(function, f"{inner.name}:string_handle:0", note)
                _become_identity(function, node, f"{noted.name}:output:0")

    def screen_dataset(self, data: bytes) -> bytes:
        """Checks a dataset's serialized graph, and returns what DatasetFromGraph may be given."""
        screen = self._engine.screen.for_graph(len(data))
        intake = foreign.Intake(self._engine, self._resources, screen)
        checked = foreign.screen_dataset(self._engine, intake, foreign.parse_graph(data))
        if screen.has_callbacks:
            self._pipelines.append(screen)
        return checked


def _check_supported(op: str) -> None:
    if _UNSUPPORTED.fullmatch(op):
        raise UnimplementedError(f"this worker does not serve {op} to TensorFlow's clients")


def _function_of(node: Any, types: Sequence[int], outputs: Sequence[tuple[str, int]]) -> Any:
    """Wraps one node in a FunctionDef."""
    function = function_pb2.FunctionDef(signature={"name": "lone_op", "is_stateful": True})
    for number, code in enumerate(types):
        node.input.append(function.signature.input_arg.add(name=f"x{number}", type=code).name)
    for number, (edge, code) in enumerate(outputs):
        function.ret[function.signature.output_arg.add(name=f"y{number}", type=code).name] = edge
    function.signature.control_output.append("op")
    function.control_ret["op"] = node.name
    function.node_def.append(node)
    return function


def _become_identity(function: Any, node: Any, source: str) -> None:
    """Turns a node that gave a string handle into an Identity of `source`."""
    old, new = f"{node.name}:string_handle:0", f"{node.name}:output:0"
    node.op, node.input[:] = "Identity", [source]
    node.attr["T"].type = dtypes.string._code
    redirect(function, function.node_def, old, new)


def _note_handle(known: set[bytes], handle: bytes) -> bytes:
    known.add(handle)
    return handle


def _check_handle(known: set[bytes], handle: bytes) -> bytes:
    if handle not in known:
        raise PermissionDeniedError("that string is the handle of no iterator of this context")
    return handle


def _check_target(local_name: Callable[[str], str | None], target: bytes) -> bytes:
    found = local_name(text := target.decode(errors="replace"))
    if found is None:
        raise UnimplementedError(f"RemoteCall cannot reach another task, {printable(text)}")
    return found.encode()


def _check_dataset(library: Library, data: bytes) -> bytes:
    return library.screen_dataset(data)
