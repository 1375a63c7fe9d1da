"""Makes one of our graphs into a function to call: a client's traced one, or a lone op."""

import re

from teletensor._wire import worker_pb2 as pb
from teletensor_server.engine import private
from teletensor_server.engine.calls import Call
from teletensor_server.engine.engine import Engine
from teletensor_server.engine.folding import with_folded_transposes
from teletensor_server.engine.functions import Library, Origin
from teletensor_server.engine.read_order import read_before_writing
from teletensor_server.engine.resources import Resources, named_makers
from teletensor_server.engine.summation import with_accurate_sums

_NODE = re.compile(r"\{\{node (\S+)\}\}")


def _rewritten(graph: pb.Graph) -> pb.Graph:
    return with_folded_transposes(with_accurate_sums(graph))


class Traced:
    """A graph that has been rewritten, converted and checked, and that `call` runs.

    `lone_op` says that `graph` only wraps one op, so the operator's passes do not see it.
    """

    def __init__(
        self, engine: Engine, resources: Resources, graph: pb.Graph, *, lone_op: bool
    ) -> None:
        library = Library(engine, resources.name_in_function, _rewritten)
        name = library.define(graph)
        functions = {function.signature.name: function for function in library.functions}
        for key, function in functions.items():
            read_before_writing(function, library.edge_shapes)
            if not (lone_op and key == name):
                engine.passes.run(function)
            engine.screen.check_function(function)
        engine.screen.kernel_guards.guard_functions(functions, library.edge_shapes)
        nodes = (node for function in library.functions for node in function.node_def)
        self.makers = named_makers(engine, nodes)  # Of resources that outlive the call.
        self.ops = {origin.op for origin in library.origins.values()}
        self._origins = library.origins
        self.call = Call(
            engine,
            resources,
            functions,
            name,
            declared=hash(tuple(library.shapes)),
            shapes=library.edge_shapes,
        )

    def origin_of(self, error: Exception) -> Origin | None:
        """Returns the op inside it that raised `error`, and where that was traced."""
        status = private.status_of(error)
        if status is None:
            return None
        # In a loop that TensorFlow has spelt out, a node's name comes after that of its loop.
        paths = (re.findall(r"(?<![a-z])n\d+", each) for each in _NODE.findall(status.message))
        origins = (self._origins.get(name) for path in paths for name in reversed(path))
        return next((each for each in origins if each and each.site.file), None)
