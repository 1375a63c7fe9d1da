"""Reads and adds the nodes of a FunctionDef, and follows their calls."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from teletensor_server.engine import private


def node_of(edge: str) -> str:
    """Returns the name of the node or argument that an edge comes from."""
    return edge.lstrip("^").partition(":")[0]


def data_inputs(node: Any) -> list[str]:
    """Returns the edges whose values a node takes."""
    return [each for each in node.input if not each.startswith("^")]


def control_inputs(node: Any) -> list[str]:
    """Returns the edges that a node only waits for."""
    return [each for each in node.input if each.startswith("^")]


def is_seeded(node: Any, definition: Any) -> bool:
    """Whether it is a random op with a seed, whose kernel knows how far its sequence has got."""
    has_seed = any(node.attr[name].i for name in ("seed", "seed2") if name in node.attr)
    return has_seed and definition is not None and bool(definition.is_stateful)


def function_attrs(attrs: Mapping[str, Any]) -> Iterator[Any]:
    """Yields the NameAttrLists by which `attrs` name functions, at any depth."""
    for attr in attrs.values():
        for each in [attr.func] if attr.HasField("func") else attr.list.func:
            if each.name:
                yield each
            yield from function_attrs(each.attr)


def callees_of(functions: Container[str], node: Any) -> list[str]:
    """Returns the names of the functions that `node` itself calls."""
    named = [each.name for each in function_attrs(node.attr)]
    return [node.op, *named] if node.op in functions else named


def called_by(functions: Mapping[str, Any], nodes: Iterable[Any]) -> set[str]:
    """Returns the names of all the functions that `nodes` lead to."""
    found: set[str] = set()
    waiting = list(nodes)
    while waiting:
        for name in set(callees_of(functions, waiting.pop())) - found:
            found.add(name)
            waiting += functions[name].node_def
    return found


def reachable(functions: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Returns the function `name` and all that it leads to, by name."""
    return {key: functions[key] for key in {name, *called_by(functions, functions[name].node_def)}}


class Builder:
    """Adds the worker's own nodes to functions. The op policy need not see them.

    Keep it for as long as they may run, since it holds their callbacks.
    """

    def __init__(self, prefix: str = "teletensor") -> None:
        self._prefix = prefix  # Of its nodes' names. Builders that share a function need their own.
        self._callbacks: list[Callable[..., Any]] = []
        self._count = 0

    @property
    def has_callbacks(self) -> bool:
        return bool(self._callbacks)

    def add(self, function: Any, op: str, inputs: Sequence[str], **attrs: Any) -> Any:
        """Adds a node, and returns it. A list among the attrs is one of dtypes."""
        self._count += 1
        node = function.node_def.add(name=f"{self._prefix}_{self._count}", op=op, input=inputs)
        for name, value in attrs.items():
            _set_attr(node.attr[name], value)
        return node

    def constant(
        self, function: Any, value: Any, after: Sequence[str] = (), dtype: Any = np.int64
    ) -> str:
        """Adds a constant that waits for the control edges `after`, and returns its edge."""
        node = self.add(function, "Const", after, dtype=tf.as_dtype(dtype))
        node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(np.array(value, dtype)))
        return f"{node.name}:output:0"

    def any(self, function: Any, edge: str) -> str:
        """Adds nodes that tell whether any element of `edge` is true, and returns their edge."""
        inputs = [edge, self.constant(function, [-1])]
        flat = self.add(function, "Reshape", inputs, T=tf.bool, Tshape=tf.int64)
        inputs = [f"{flat.name}:output:0", self.constant(function, 0)]
        return f"{self.add(function, 'Any', inputs, Tidx=tf.int64, keep_dims=False).name}:output:0"

    def callback(
        self,
        function: Any,
        python: Callable[..., Any],
        inputs: Sequence[str],
        takes: list[Any],
        gives: list[Any],
    ) -> Any:
        """Adds a node that calls `python`, whose dtypes are `takes` and `gives`.

        It runs on one of TensorFlow's few threads, so it must not wait.
        """
        self._callbacks.append(python)
        token = private.register_callback(python)
        return self.add(function, "PyFunc", inputs, token=token, Tin=takes, Tout=gives)

    def filter(self, function: Any, edge: str, change: Callable[[bytes], bytes]) -> Any:
        """Adds a node that passes a string through `change`, and returns it."""

        def python(text: Any) -> Any:
            return np.array(change(np.asarray(text, object).item()), object)

        return self.callback(function, python, [edge], [tf.string], [tf.string])


def _set_attr(attr: Any, value: Any) -> None:
    match value:
        case list():
            attr.list.SetInParent()
            attr.list.type.extend(each.as_datatype_enum for each in value)
        case tf.DType():
            attr.type = value.as_datatype_enum
        case bool():
            attr.b = value
        case int():
            attr.i = value
        case str():
            attr.s = value.encode()


def redirect(function: Any, readers: Iterable[Any], old: str, new: str) -> None:
    """Gives `readers`, and the function's results, the edge `new` in place of `old`."""
    for node in readers:
        if old in node.input:
            node.input[:] = [new if edge == old else edge for edge in node.input]
    for name in [name for name, edge in function.ret.items() if edge == old]:
        function.ret[name] = new


def outputs_of(node: Any, definition: Any) -> Iterator[tuple[str, int]]:
    """Yields the edge and the dtype of each output of a function's node."""
    attrs = {each.name: each.default_value for each in definition.attr} | dict(node.attr)
    for arg in definition.output_arg:
        if arg.type_list_attr:
            types = list(attrs[arg.type_list_attr].list.type)
        else:
            count = min(attrs[arg.number_attr].i, 1 << 20) if arg.number_attr else 1
            types = [attrs[arg.type_attr].type if arg.type_attr else arg.type] * count
        for index, dtype in enumerate(types):
            yield f"{node.name}:{arg.name}:{index}", dtype
