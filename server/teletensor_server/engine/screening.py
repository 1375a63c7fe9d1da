"""Applies the op policy to TensorFlow's graphs, before TensorFlow sees them.

Ops and attrs are checked at once. A path may be computed, so each one is sent through a callback,
which confines it to the data root as the graph runs.
"""

import itertools
import re
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any, NamedTuple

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
    """Returns the error that one of our callbacks raised, from TensorFlow's report of it."""
    found = _REFUSAL.search(message)
    return _REFUSALS[found[1]](found[2]) if found else None


class _PathCallback(NamedTuple):
    token: str
    function: Callable[[Any], Any]  # The token is good only while this lives.


class Screen:
    """Checks graphs against the op policy. `constant_bytes` bounds each constant in them."""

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
        self._path_callbacks: dict[Use, _PathCallback] = {}
        self._numbers = itertools.count()

    def for_graph(self, size: int, folder: Path | None = None) -> "Screen":
        """Returns a screen for one graph of `size` bytes, which may read its files in `folder`.

        Keep it for as long as the graph may run, since it holds the callbacks.
        """
        policy = self.policy if folder is None else self.policy.with_files(folder)
        return Screen(policy, self._catalog, self.kernel_guards, max(8 * size, MAX_CONSTANT_BYTES))

    @property
    def has_callbacks(self) -> bool:
        """Whether any graph that it has checked calls back to it to resolve a path."""
        return bool(self._path_callbacks)

    def check_function(self, function: Any, exempt: Container[str] = ()) -> None:
        """Checks a FunctionDef that is to run. `exempt` are ops that the caller has seen to."""
        self.check_nodes(function.node_def, exempt, in_function=True)

    def check_nodes(self, nodes: Any, exempt: Container[str], *, in_function: bool) -> None:
        """Checks nodes that are to run, and puts a callback before each input that is a path."""
        for node in list(nodes):
            if node.op in exempt or self.kernel_guards.is_guard(node):
                continue
            for position, use in self._check_node(node):
                callback = self._insert_before(nodes, node, position, "PyFunc")
                if in_function:
                    node.input[position] += ":output:0"
                callback.attr["token"].s = self._path_token(use).encode()
                for name in ("Tin", "Tout"):
                    callback.attr[name].list.type.append(dtypes.string._code)

    def check_graph_def(self, graph: Any) -> None:
        """Checks a GraphDef that is only to be looked at.

        TensorFlow computes constants to infer shapes, so a stateful op is put before each path.
        """
        for function in graph.library.function:
            self.check_function(function)
        for node in list(graph.node):
            if node.op in self._definitions:  # Importing names any other.
                for position, _ in self._check_node(node):
                    barrier = self._insert_before(graph.node, node, position, "DeepCopy")
                    barrier.attr["T"].type = dtypes.string._code
        self.kernel_guards.check_known(graph.node)

    def _insert_before(self, nodes: Any, node: Any, position: int, op: str) -> Any:
        """Sends one input of `node` through a new node, and returns that."""
        name = f"teletensor_path_{next(self._numbers)}"
        made = nodes.add(name=name, op=op, input=[node.input[position]])
        node.input[position] = name
        return made

    def _check_node(self, node: Any) -> list[tuple[int, Use]]:
        """Checks a node's op and attrs. Returns the position and use of each path that it takes."""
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
        if not uses:
            return []
        return [
            (position, uses[arg.name])
            for position, arg in enumerate(self._definitions[op].input_arg)
            if arg.name in uses and position < len(node.input)
        ]

    def _path_token(self, use: Use) -> str:
        """Returns the token of the callback that resolves paths for this use."""
        policy = self.policy

        def resolve(given: Any) -> Any:
            paths = np.array(given, object)
            for index, path in np.ndenumerate(paths):
                paths[index] = policy.resolve(path, use)
            return paths

        if use not in self._path_callbacks:
            callback = _PathCallback(private.register_callback(resolve), resolve)
            self._path_callbacks.setdefault(use, callback)  # Another thread may have come first.
        return self._path_callbacks[use].token
