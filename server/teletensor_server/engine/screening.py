"""Applies the op policy to TensorFlow's graphs, before TensorFlow sees them."""

import itertools
import re
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any

import numpy as np

from teletensor._wire import dtypes
from teletensor._wire.errors import (
    Error,
    InvalidArgumentError,
    PermissionDeniedError,
    ResourceExhaustedError,
    UnimplementedError,
)
from teletensor_server.engine import private
from teletensor_server.engine.catalog import Catalog
from teletensor_server.engine.guards.in_graphs import GraphGuards
from teletensor_server.engine.serialized import clean_tensor
from teletensor_server.policy.data_root import Use
from teletensor_server.policy.limits import MAX_CONSTANT_BYTES
from teletensor_server.policy.ops import DESERIALIZERS, PATH_ATTRS, OpPolicy

_REFUSALS = {
    each.__name__: each
    for each in (
        InvalidArgumentError,
        PermissionDeniedError,
        ResourceExhaustedError,
        UnimplementedError,
    )
}
_REFUSAL = re.compile(rf"\b({'|'.join(_REFUSALS)}): (.*)")

_OPAQUE = {dtypes.resource._code, dtypes.variant._code}
# They choose how a function runs, which is the operator's business.
_RUNTIME_ATTRS = ("config", "config_proto", "executor_type")


def refusal_in(message: str) -> Error | None:
    """The error that a guard's callback raised, from TensorFlow's report of it."""
    found = _REFUSAL.search(message)
    return _REFUSALS[found[1]](found[2]) if found else None


class Screen:
    def __init__(
        self,
        policy: OpPolicy,
        catalog: Catalog,
        kernel_guards: GraphGuards,
        constant_bytes: int = MAX_CONSTANT_BYTES,
    ) -> None:
        self.policy = policy
        self.kernel_guards = kernel_guards
        self._catalog = catalog
        self._definitions = catalog.definitions
        self._constant_bytes = constant_bytes
        self._guards: dict[Use, tuple[str, Callable[[Any], Any]]] = {}
        self._numbers = itertools.count()

    def for_graph(self, size: int, folder: Path | None = None) -> "Screen":
        """For a graph of `size` bytes, with its own files in `folder`. Keep it while that lives."""
        policy = self.policy if folder is None else self.policy.with_files(folder)
        return Screen(policy, self._catalog, self.kernel_guards, max(8 * size, MAX_CONSTANT_BYTES))

    @property
    def has_guards(self) -> bool:
        return bool(self._guards)

    def function(self, function: Any, exempt: Container[str] = ()) -> None:
        """Checks a FunctionDef that is to run. `exempt` are ops that the caller has seen to."""
        self.nodes(function.node_def, exempt, ":output:0")

    def nodes(self, nodes: Any, exempt: Container[str], output: str = "") -> None:
        """Each path gets a guard. `output` is what follows a PyFunc's name to mean its result."""
        for node in list(nodes):
            is_exempt = node.op in exempt or self.kernel_guards.is_guard(node)
            for position, use in () if is_exempt else self._check(node):
                guard = self._before(nodes, node, position, "PyFunc")
                node.input[position] += output
                guard.attr["token"].s = self._guard(use).encode()
                for name in ("Tin", "Tout"):
                    guard.attr[name].list.type.append(dtypes.string._code)

    def graph_def(self, graph: Any) -> None:
        """Checks a GraphDef that is only to be looked at.

        TensorFlow computes constants to infer shapes, so a stateful op is put before each path.
        """
        for function in graph.library.function:
            self.function(function)
        for node in list(graph.node):
            if node.op in self._definitions:  # Importing names any other.
                for position, _ in self._check(node):
                    barrier = self._before(graph.node, node, position, "DeepCopy")
                    barrier.attr["T"].type = dtypes.string._code
        self.kernel_guards.inspect(graph.node)

    def _before(self, nodes: Any, node: Any, position: int, op: str) -> Any:
        name = f"teletensor_path_{next(self._numbers)}"
        made = nodes.add(name=name, op=op, input=[node.input[position]])
        node.input[position] = name
        return made

    def _check(self, node: Any) -> list[tuple[int, Use]]:
        """Returns which inputs are paths."""
        op, policy = node.op, self.policy
        policy.check(op)
        for name, attr in node.attr.items():
            for tensor in [attr.tensor] if attr.HasField("tensor") else attr.list.tensor:
                clean_tensor(tensor, self._constant_bytes)
            if name in _RUNTIME_ATTRS:
                attr.s = b""
            if (
                op in DESERIALIZERS
                and name != "Tserialized"
                and _OPAQUE & {code % 100 for code in (attr.type, *attr.list.type)}
                and not policy.may_deserialize_anything(op)
            ):
                raise PermissionDeniedError(
                    f"{op} may not make a resource or a variant: it could forge a handle"
                )
            if name == PATH_ATTRS.get(op) and policy.confines(op):
                in_place = name == "descriptor_source" and attr.s.startswith(b"bytes://")
                if not in_place and attr.s != b"local://":
                    attr.s = policy.resolve(attr.s, Use.OPTIONAL)
        uses = policy.path_inputs(op)
        return [
            (position, uses[arg.name])
            for position, arg in enumerate(self._definitions[op].input_arg if uses else ())
            if arg.name in uses and position < len(node.input)
        ]

    def _guard(self, use: Use) -> str:
        """A path may be computed, so it is resolved as the graph runs, by a call back to here."""

        policy = self.policy

        def resolve(given: Any) -> Any:
            paths = np.array(given, object)
            for index, path in np.ndenumerate(paths):
                paths[index] = policy.resolve(path, use)
            return paths

        if use not in self._guards:
            self._guards.setdefault(use, (private.register_callback(resolve), resolve))
        return self._guards[use][0]
