"""Adds the nodes that guard one node of a graph.

Its inputs come by way of a callback that checks them:

    x ──┬─ Shape ─ PyFunc ─┐
        └──────────────── Reshape ─ the op

The Reshape changes nothing and copies nothing. It is there because TensorFlow folds constants and
infers shapes straight past a control edge, and that would run the kernel unchecked.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from teletensor._wire import dtypes
from teletensor_server.engine.guards.guard import Guard
from teletensor_server.engine.nodes import data_inputs

_INT64, _STRING = dtypes.int64._code, dtypes.string._code
_RESOURCE, _VARIANT = dtypes.resource._code, dtypes.variant._code


class GuardAdder:
    """Adds nodes before `node`. They are named after it, so an error is traced to its line."""

    def __init__(self, nodes: Any, node: Any, guard: Guard, in_function: bool) -> None:
        self._nodes, self._node, self._guard = nodes, node, guard
        self._in_function = in_function
        self._prefix = f"{node.name}/guard{len(nodes)}"  # A graph may be guarded twice.

    def copy_input(self, n: int) -> None:
        """Gives the node a copy of its input `n`, for it to write over."""
        made = self._add(f"copy{n}", "DeepCopy", [self._node.input[n]], T=self._guard.types[n])
        self._node.input[n] = f"{made.name}:y:0" if self._in_function else made.name

    def require_scalars(self, positions: Iterable[int]) -> None:
        """Reshapes these inputs to scalars, which fails unless each has one element.

        That costs far less than a callback.
        """
        for n in positions:
            shape = self._constant(f"scalar{n}", np.zeros(0, np.int64), beside=n)
            self._reshape(n, shape)

    def add_callback(self, token: bytes, *, name_op: bool) -> None:
        """Makes the node wait for the callback `token`, which checks its inputs.

        `name_op` starts any error with the op's name.
        """
        guard, inputs = self._guard, data_inputs(self._node)
        shapes = [
            self._add(f"shape{n}", "VariableShape", [edge], out_type=_INT64)
            if code == _RESOURCE and n in guard.measures
            else self._add(f"shape{n}", "Shape", [edge], T=code, out_type=_INT64)
            for n, (edge, code) in enumerate(zip(inputs, guard.types, strict=True))
        ]
        for each in shapes:  # A variable must be measured when the op would have read it.
            each.input.extend(self._node.input[len(inputs) :])
        label = f"{guard.node.op}: ".encode() if name_op else b""
        text = self._constant(
            "op", [guard.node.SerializeToString(deterministic=True), label], beside=0
        )
        reads = [inputs[n] for n in guard.reads]
        check = self._add("check", "PyFunc", [text, *map(self._output, shapes), *reads])
        sizes, read_types = [_INT64] * len(shapes), [guard.types[n] for n in guard.reads]
        check.attr["token"].s = token
        check.attr["Tin"].list.type.extend([_STRING, *sizes, *read_types])
        check.attr["Tout"].list.type.extend(sizes)
        for n, code in enumerate(guard.types):
            if code not in (_RESOURCE, _VARIANT):
                self._reshape(n, self._output(check, n))
        self._node.input.append(f"^{check.name}")

    def _reshape(self, n: int, shape: str) -> None:
        inputs, code = [self._node.input[n], shape], self._guard.types[n]
        made = self._add(f"input{n}", "Reshape", inputs, T=code, Tshape=_INT64)
        self._node.input[n] = self._output(made)

    def _constant(self, label: str, value: Any, beside: int) -> str:
        """Adds a constant in the same loop and branch as the input `beside`. Returns its edge."""
        tensor, code = tf.make_tensor_proto(value), self._guard.types[beside]
        anchor = self._add(f"{label}_anchor", "Identity", [self._node.input[beside]], T=code)
        made = self._add(label, "Const", [f"^{anchor.name}"], dtype=tensor.dtype)
        made.attr["value"].tensor.CopyFrom(tensor)
        return self._output(made)

    def _add(self, label: str, op: str, inputs: list[str], **types: int) -> Any:
        made = self._nodes.add(name=f"{self._prefix}_{label}", op=op, input=inputs)
        for name, code in types.items():
            made.attr[name].type = code
        return made

    def _output(self, made: Any, index: int = 0) -> str:
        return f"{made.name}:output:{index}" if self._in_function else f"{made.name}:{index}"
