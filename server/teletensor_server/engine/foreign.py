"""Makes graphs that another TensorFlow wrote safe to run beside other clients'.

They come from SavedModels, `tt.from_tf` and stock clients. Each goes through an `Intake`.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import tensorflow as tf
from google.protobuf.message import DecodeError

from teletensor._wire.errors import InvalidArgumentError, NotFoundError, PermissionDeniedError
from teletensor._wire.summary import printable
from teletensor_server.engine import private, xla_marks
from teletensor_server.engine.engine import Engine
from teletensor_server.engine.functions import OVERWRITE_FIRST_INPUT
from teletensor_server.engine.private import EagerTensor
from teletensor_server.engine.resources import Resources, named_makers
from teletensor_server.engine.screening import Screen

PYTHON_OPS = {"EagerPyFunc", "PyFunc", "PyFuncStateless"}


def references(attrs: Mapping[str, Any]) -> Iterator[Any]:
    """Yields the NameAttrLists by which `attrs` name functions, and refuses placeholders."""
    for attr in attrs.values():
        if attr.HasField("placeholder"):
            raise PermissionDeniedError("a function's attrs cannot be placeholders")
        for each in [attr.func] if attr.HasField("func") else attr.list.func:
            if each.name:
                yield each
            yield from references(each.attr)


def needed_functions(
    library: Mapping[str, Any], nodes: Iterable[Any] = (), names: Iterable[str] = ()
) -> dict[str, Any]:
    """Returns the FunctionDefs with these `names`, and all that they and `nodes` call."""

    def callees(nodes: Iterable[Any]) -> Iterator[str]:
        for node in nodes:
            if node.op in library:
                yield node.op
            yield from (each.name for each in references(node.attr))

    found: dict[str, Any] = {}
    waiting = [*names, *callees(nodes)]
    while waiting:
        if (name := waiting.pop()) not in found:
            if name not in library:
                raise NotFoundError(f"the graph calls {printable(name)}, which it does not define")
            found[name] = library[name]
            waiting += callees(library[name].node_def)
    return found


def by_name(library: Any) -> dict[str, Any]:
    """Returns the FunctionDefs of a FunctionDefLibrary, by name."""
    return {function.signature.name: function for function in library.function}


def _cpu_or_any(engine: Engine, given: str) -> str:
    """Keeps a node's device only if it asks for the CPU: the graph runs where it is called."""
    return "/device:CPU:0" if "cpu:" in given.lower() and engine.has_gpu else ""


class Intake:
    """Checks and rewrites one foreign graph. Keep it for as long as that may run.

    It runs the operator's passes, applies the op policy, adds guards, and moves the names of the
    graph's resources into its context. `device_for` gives what to put in place of a node's device.
    The methods' `exempt` are ops that the caller sees to.
    """

    def __init__(
        self,
        engine: Engine,
        resources: Resources,
        screen: Screen,
        device_for: Callable[[str], str] | None = None,
    ) -> None:

        self._device_for = device_for or partial(_cpu_or_any, engine)
        self._engine = engine
        self._resources = resources
        self._screen = screen
        self.makers: list[Any] = []  # The nodes that make named resources.

    def functions(self, functions: Mapping[str, Any], exempt: Container[str] = ()) -> None:
        """Checks and rewrites FunctionDefs in place. They must be all that any of them calls."""
        for name, function in functions.items():
            if name in self._engine.catalog.registered:
                raise InvalidArgumentError(f"a function has the name of the op {name}")
            self._engine.passes.run(function)
        needed_functions(functions, names=functions)  # A pass may have added calls.
        for function in functions.values():
            self.nodes(function.node_def, functions, exempt, in_function=True)
        self._screen.kernel_guards.guard_functions(functions, {})

    def nodes(
        self,
        nodes: Any,
        functions: Container[str],
        exempt: Container[str] = (),
        *,
        in_function: bool = False,
    ) -> None:
        """Checks and rewrites the nodes of a GraphDef, or of one function, in place."""
        unchecked = set()
        for node in list(nodes):
            node.device = self._device_for(node.device)
            if node.op in functions or node.op in exempt:
                unchecked.add(node.op)
                continue
            if self._screen.kernel_guards.is_guard(node):
                continue
            definition = self._definition(node.op)
            if any(attr.name == "shared_name" for attr in definition.attr):
                self._scope_name(node, in_function)
            if node.op in OVERWRITE_FIRST_INPUT and node.input:
                copy = nodes.add(name=f"{node.name}/copy", op="DeepCopy", input=node.input[:1])
                copy.attr["T"].type = node.attr["T"].type
                node.input[0] = f"{copy.name}:y:0" if in_function else copy.name
        self._screen.check_nodes(nodes, unchecked, in_function=in_function)
        if not in_function:
            self._screen.kernel_guards.guard_nodes(nodes)
        self.makers += (
            type(node).FromString(node.SerializeToString())  # Apart from its large message.
            for node in named_makers(self._engine, nodes)
        )

    def _definition(self, op: str) -> Any:
        if op in PYTHON_OPS:
            raise PermissionDeniedError(
                f"it calls Python through {op}, as tf.py_function and from_generator do, and a "
                "worker never runs a client's Python code: use TensorFlow's ops"
            )
        if op not in self._engine.catalog.registered:
            raise NotFoundError(
                f"TensorFlow {self._engine.version} has no op {printable(op)}; the worker's "
                "operator can load custom ops with --op-library"
            )
        return self._engine.catalog.registered[op]

    def _scope_name(self, node: Any, in_function: bool) -> None:
        """Gives a node a `shared_name` that no other context can use."""
        name = node.attr["shared_name"].s
        by_node = "use_node_name_sharing" in node.attr and node.attr["use_node_name_sharing"].b
        if not name and (by_node or not in_function):
            name = node.name.encode()
        node.attr["shared_name"].s = self._resources.name_in_function(node.op, name)

    def expect_resources(self, device: str) -> None:
        """Has the resources that the graph makes on `device` destroyed with their owner."""
        for node in self.makers:
            self._resources.track_maker(device, node)


def parse_graph(data: bytes) -> Any:
    """Parses a serialized GraphDef."""
    try:
        return tf.compat.v1.GraphDef.FromString(data)
    except DecodeError:
        raise InvalidArgumentError("the bytes are not a GraphDef") from None


def make_dataset(engine: Engine, intake: Intake, graph: Any) -> EagerTensor:
    """Checks a dataset's GraphDef, and returns the dataset."""
    text = private.make_tensor(screen_dataset(engine, intake, graph), engine.host)
    return engine.runtime.execute(engine.host, "DatasetFromGraph", [text], (), 1)[0]


def screen_dataset(engine: Engine, intake: Intake, graph: Any) -> bytes:
    """Checks a dataset's GraphDef, and returns the bytes that DatasetFromGraph may be given.

    The dataset has a function library of its own.
    """
    _forget_state(graph)
    functions = needed_functions(by_name(graph.library), graph.node)
    intake.functions(functions)
    intake.nodes(graph.node, functions, exempt=("_Retval",))
    marked = xla_marks.compiled_functions(functions)
    xla_marks.unmark_unwatched(functions, graph.node)
    engine.screen.kernel_guards.guard_uncompiled(functions, marked, {})
    checked = tf.compat.v1.GraphDef(node=graph.node, versions=graph.versions)
    checked.library.function.extend(functions.values())
    intake.expect_resources(engine.host)
    return bytes(checked.SerializeToString())


def _forget_state(graph: Any) -> None:
    """Makes each shuffle and cache start anew, since the state that it names is in the client."""
    nodes = {node.name: node for node in graph.node}
    for node in graph.node:
        for source in filter(None, map(nodes.get, node.input)):
            if source.op == "Const" and source.attr["dtype"].type == tf.resource.as_datatype_enum:
                source.op = "DummyMemoryCache" if "Cache" in node.op else "DummySeedGenerator"
                source.ClearField("attr")
