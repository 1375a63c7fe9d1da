"""A run of ops as one function."""

import weakref
from collections.abc import Mapping, Sequence

from teletensor._wire import dtypes
from teletensor._wire.graphs import Rewriter, placeholder_node
from teletensor_server.engine import summation, views
from teletensor_server.engine.engine import Engine
from teletensor_server.engine.functions import Library
from teletensor_server.engine.kernels import Kernel
from teletensor_server.engine.private import EagerTensor

# With no config, TensorFlow does not run its optimiser, so the kernels are those of eager ops.
_ATTRS = ("executor_type", "SINGLE_THREADED_EXECUTOR")


class Fused:
    """Values are numbered through the arguments, and then through the kernels' outputs."""

    def __init__(
        self,
        engine: Engine,
        arguments: Sequence[int],
        steps: Sequence[tuple[Kernel, Sequence[int]]],
        results: Sequence[int],
        sums: Mapping[int, summation.LongSum],
    ) -> None:
        """`arguments` are dtypes, and each step has the numbers of its inputs.

        `sums` has the steps that are long sums, so the function is for those sizes alone.
        """
        writer = Rewriter()
        values = [writer.add(placeholder_node(dtypes.from_code(t), None))[0] for t in arguments]
        for number, (kernel, inputs) in enumerate(steps):
            assert kernel.node is not None
            given = [values[each] for each in inputs]
            if number in sums:
                values.append(summation.add_to_graph(writer, kernel.node, given[0], sums[number]))
            else:
                values += writer.add(kernel.node, given)
        graph = writer.graph
        graph.results.extend(values[each] for each in results)
        library = Library(engine, scope_name=None)
        self._name = library.define(graph)
        (function,) = library.functions
        for node in function.node_def:  # An op that nothing needs may still have an error to give.
            function.signature.control_output.append(node.name + "_ran")
            function.control_ret[node.name + "_ran"] = node.name
        self.backing = views.backing_of_results({self._name: function}, self._name)
        self._execute, self._count = engine.runtime.execute, len(results)
        engine.runtime.add_function(function)
        engine.own_functions.add(self)
        weakref.finalize(self, engine.runtime.remove_function, self._name).atexit = False

    def run(self, device: str, arguments: list[EagerTensor]) -> list[EagerTensor]:
        return self._execute(device, self._name, arguments, _ATTRS, self._count) or []
