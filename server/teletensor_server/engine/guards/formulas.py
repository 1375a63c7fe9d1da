"""Works out small values inside a function from its arguments, before it is called.

XLA takes no callback, so this is how a size such as `n * 2` is checked in a compiled function.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from teletensor._wire import dtypes
from teletensor_server.engine import private
from teletensor_server.engine.guards.edges import Edges
from teletensor_server.engine.guards.finder import Guards
from teletensor_server.engine.guards.guard import Guard
from teletensor_server.engine.nodes import data_inputs, outputs_of
from teletensor_server.engine.private import EagerTensor, Runtime

# A result has at most as many elements as their inputs' counts multiplied.
_ARITHMETIC = re.compile(
    "Add(V2|N)?|Sub|Mul|(Real|Floor|Truncate)?(Div|Mod)|Pow|M(ax|in)imum|Neg|Abs|Sign|Square|Sqrt|"
    "Exp|Log|Ceil|Floor|Round|Rint|ClipByValue|(Not)?Equal|(Less|Greater)(Equal)?|Logical.*|"
    "Bitwise.*|(Left|Right)Shift|Select(V2)?|Cast|Pack|ConcatV2|Reshape|Squeeze|ExpandDims|"
    "(Zeros|Ones)Like|StopGradient|EnsureShape|Unpack|GatherV2"
)
# Their results are usually far smaller than their first input, so that may have any size.
_PICKING = re.compile(
    "Shape|Size|Rank|(Strided)?Slice|Sum|Prod|Max|Min|Any|All|Arg(Max|Min)|ReadVariableOp"
)
_WRITES_VARIABLE = re.compile("Assign.*VariableOp|Resource(?!Gather).*")
_MAX_ELEMENTS = 1 << 16
_MAX_STEPS = 32  # In a chain from an argument.
_HOST = "/device:CPU:0"


class _Constant(NamedTuple):
    code: int
    shape: tuple[int, ...]
    data: bytes


class _Step(NamedTuple):
    """One output of an op, whose inputs are the formulas with these numbers."""

    guard: Guard  # It has the op and its attrs.
    inputs: tuple[int, ...]
    output: int
    outputs: int


class Formulas:
    """The formulas of one call, by number. A formula is an argument, a constant or a `_Step`.

    The first `arguments` numbers stand for the arguments themselves.
    """

    def __init__(self, guards: Guards, functions: Mapping[str, Any], arguments: int) -> None:
        self.guards, self.arguments = guards, arguments
        self._numbers: dict[_Constant | _Step, int] = {}
        self._listed: list[_Constant | _Step] = []
        ops = {node.op for function in functions.values() for node in function.node_def}
        self.variables_change = any(map(_WRITES_VARIABLE.fullmatch, ops))

    def number_of(self, formula: _Constant | _Step) -> int:
        """Returns the number of `formula`, and adds it if it is new."""
        if formula not in self._numbers:
            self._numbers[formula] = self.arguments + len(self._listed)
            self._listed.append(formula)
        return self._numbers[formula]

    def evaluate(
        self, runtime: Runtime, number: int, found: dict[int, EagerTensor | None]
    ) -> EagerTensor | None:
        """Returns the value of a formula, or None if that is large or cannot be computed.

        `found` starts with the arguments, and gets each value that is computed.
        """
        if number not in found:
            formula = self._listed[number - self.arguments]
            if isinstance(formula, _Constant):
                array = np.frombuffer(formula.data, dtypes.from_code(formula.code).dtype)
                found[number] = private.make_tensor(array.reshape(formula.shape).copy(), _HOST)
            else:
                inputs = [self.evaluate(runtime, each, found) for each in formula.inputs]
                known = all(each is not None for each in inputs)
                found[number] = _run(runtime, formula, inputs) if known else None
        return found[number]


class Scope:
    """Finds the formulas of one function's edges. `passed` has those of its arguments, by name."""

    def __init__(self, formulas: Formulas, edges: Edges, passed: Mapping[str, int | None]) -> None:
        self._formulas, self._edges, self._found = formulas, edges, dict(passed)

    def argument(self, edge: str) -> int | None:
        """Returns which of the outermost function's arguments `edge` is, if any."""
        number = self._found.get(self._edges.source(edge))
        return number if number is not None and number < self._formulas.arguments else None

    def formula(self, edge: str, steps: int = 0) -> int | None:
        """Returns the number of the formula for `edge`, or None if it has none."""
        edge = self._edges.source(edge)
        if edge not in self._found and steps < _MAX_STEPS:
            made = self._make(edge, steps)
            self._found[edge] = None if made is None else self._formulas.number_of(made)
        return self._found.get(edge)

    def _make(self, edge: str, steps: int) -> _Constant | _Step | None:
        node, guards = self._edges.node(edge), self._formulas.guards
        if node is None or node.op not in guards.definitions:
            return None
        inputs = data_inputs(node)
        if node.op == "Const":
            shape = self._edges.shapes([edge], [0]).get(0)
            small = shape is not None and math.prod(shape) <= _MAX_ELEMENTS
            return _constant(self._edges.values([edge], [0]).get(0)) if small else None
        if node.op == "Shape" and inputs and (known := self._edges.shapes(inputs, [0])):
            wide = guards.in_graph(node).attrs["out_type"] == dtypes.int64._code
            return _constant(np.array(known[0], np.int64).astype(np.int64 if wide else np.int32))
        if not (_ARITHMETIC.fullmatch(node.op) or _PICKING.fullmatch(node.op)):
            return None
        if node.op == "ReadVariableOp" and self._formulas.variables_change:
            return None
        outputs = [name for name, _ in outputs_of(node, guards.definitions[node.op])]
        numbers = []
        for each in inputs:
            if (number := self.formula(each, steps + 1)) is None:
                return None
            numbers.append(number)
        if edge not in outputs:
            return None
        return _Step(guards.in_graph(node), tuple(numbers), outputs.index(edge), len(outputs))


def _constant(value: Any) -> _Constant | None:
    if value is None or value.dtype.kind not in "biuf":
        return None
    return _Constant(dtypes.as_dtype(value.dtype)._code, value.shape, value.tobytes())


def _run(runtime: Runtime, step: _Step, inputs: Sequence[EagerTensor]) -> EagerTensor | None:
    """Runs one step on the CPU. It returns None if the result may be large, or the op fails."""
    op = step.guard.node.op
    sizes = [math.prod(size or 1 for size in private.shape_of(each)) for each in inputs]
    if inputs and _PICKING.fullmatch(op) and private.count_of(inputs[0]):
        sizes[0] = 1
    if math.prod(sizes) > _MAX_ELEMENTS:
        return None
    try:
        step.guard.check_tensors(runtime, inputs)
        attrs = private.eager_attrs(step.guard.node)
        return runtime.execute(_HOST, op, list(inputs), attrs, step.outputs)[step.output]
    except Exception:  # If the function gets that far, it gives the same error.
        return None
