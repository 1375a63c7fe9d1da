"""Rewrites a function so that what XLA compiles for it can be stopped, and makes its checks.

XLA never looks at a cancellation manager, but it reads its arguments in place. So a call gets two
more: the *flags*, a few integers that turn from 0 to `STOP` when it is cancelled, and a *probe*,
which starts at 0. Each turn of a loop sets `probe = flags[probe]`, and the loop ends on `STOP`.
The read depends on the one before it, so no compiler can move it out of the loop.

A function gives its probe as one more result. Once a loop has been cut short, what follows it
computes nonsense, so the compiled function ends by putting its variables back as they were, and a
caller inside the graph fails before it uses the results.

XLA also drops the nodes by which a client checks values, such as that an index is in range. So each
of those raises the probe, if it fails, to its own number above `STOP`. That ends the loops too.
"""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.core.framework import function_pb2

from teletensor._wire.errors import CHECK_PREFIX
from teletensor_server.engine.nodes import (
    Builder,
    callees_of,
    control_inputs,
    data_inputs,
    node_of,
    reachable,
)
from teletensor_server.engine.private import STOP
from teletensor_server.engine.xla_marks import (
    CALLS,
    CONTROL,
    LOOPS,
    MUST_COMPILE,
    compiled_functions,
    is_call,
    is_marked,
)

_FLAGS, _PROBE = "teletensor_flags", "teletensor_probe"
_INT32 = tf.int32.as_datatype_enum
_READS = {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"}
# These list a shape for each input or output, and are only hints.
_SHAPE_HINTS = ("_input_shapes", "_output_shapes")
_FIRST_CHECK = 1 << 30  # Later checks get lower numbers, so that the first to fail is reported.


class Stoppable(NamedTuple):
    """A function and its callees, as `make_stoppable` rewrote them."""

    functions: dict[str, Any]
    root: str  # The one to call. It also takes the flags and 0, and gives its probe.
    failures: dict[int, str]  # For each check's number, what TensorFlow's own kernel would say.


def _is_check(node: Any) -> bool:
    """Returns whether a node is one by which a client checks values."""
    message: bytes = node.attr["message"].s if node.op == "CheckNumerics" else b""
    return message.startswith(CHECK_PREFIX.encode())


def has_compiled_check(functions: Mapping[str, Any]) -> bool:
    """Returns whether XLA would be given one of a client's checks."""
    compiled = (functions[name] for name in compiled_functions(functions))
    return any(_is_check(node) for function in compiled for node in function.node_def)


def has_compiled_loop(functions: Mapping[str, Any]) -> bool:
    """Returns whether XLA would be given a loop."""
    nodes = (node for name in compiled_functions(functions) for node in functions[name].node_def)
    return any(node.op in LOOPS or node.op == "LoopCond" for node in nodes)


def can_be_stopped(functions: Mapping[str, Any]) -> bool:
    """Returns whether `make_stoppable` can rewrite the functions.

    Arguments cannot simply be passed into the frames and branches of low-level control flow.
    """
    return not any(node.op == "Switch" for each in functions.values() for node in each.node_def)


def make_stoppable(functions: Mapping[str, Any], name: str) -> Stoppable:
    """Returns the function `name` and its callees, rewritten to take the flags and give a probe."""
    rewriter = _Rewriter(functions)
    root = rewriter.compiled(name) if is_marked(functions[name]) else rewriter.with_flags(name)
    return Stoppable(reachable(rewriter.functions, root), root, rewriter.failures)


class _Rewriter:
    """Rewrites functions. Each public method adds a version to `functions`, and gives its name."""

    def __init__(self, functions: Mapping[str, Any]) -> None:
        self.functions = dict(functions)
        self.failures: dict[int, str] = {}
        # Putting variables back costs a copy of each, which a check alone is not worth.
        self._restores = has_compiled_loop(functions)
        self._builder = Builder("teletensor_stop")
        self._has_probe: dict[tuple[str, bool], bool] = {}

    def with_flags(self, name: str, *, in_xla: bool = False, role: str = "call") -> str:
        """Adds a version that passes the flags on to its loops and checks.

        Its `role` is "call", or a loop's "cond" or "body".
        """
        new_name = f"{name}_{role}_{'xla' if in_xla else 'plain'}"
        function = self._new_version(new_name, name)
        if function is not None:
            function.attr.pop(MUST_COMPILE, None)
            probes = [
                self._check_probe(function, node)
                if _is_check(node)
                else self._pass_flags(node, in_xla)
                for node in list(function.node_def)
                if self._needs_probe(node, in_xla)
            ]
            probe = reduce(lambda a, b: self._add(function, "Maximum", [a, b], "z"), probes, _PROBE)
            if role == "body":
                _add_result(function, _FLAGS)
                probe = self._read_flag(function, probe) if in_xla else probe
            if role != "cond":
                _add_result(function, probe)
            elif in_xla:
                output = function.signature.output_arg[0].name
                inputs = [function.ret[output], self._may_continue(function, _PROBE)]
                both = self._builder.add(function, "LogicalAnd", inputs)
                function.ret[output] = f"{both.name}:z:0"
        return new_name

    def compiled(self, name: str) -> str:
        """Adds the version that XLA is given. If it is stopped, it puts its variables back."""
        function = self._new_version(f"{name}_compiled", name, empty=True)
        if function is not None:
            function.attr[MUST_COMPILE].b = True
            arguments, add = function.signature.input_arg, self._builder.add
            changed = self._written_variables(name) if self._restores else {}
            written = [(arguments[position].name, dtype) for position, dtype in changed.items()]
            before = [add(function, "ReadVariableOp", [v], dtype=dtype) for v, dtype in written]
            call, probe = self._call(function, self.with_flags(name, in_xla=True), before)
            _add_result(function, probe := self._read_flag(function, probe))
            finished = self._may_continue(function, probe)
            for (variable, dtype), old in zip(written, before, strict=True):
                new = add(function, "ReadVariableOp", [variable, f"^{call.name}"], dtype=dtype)
                choices = [finished, f"{new.name}:value:0", f"{old.name}:value:0"]
                kept = self._add(function, "SelectV2", choices, "output", dtype)
                _must_run(
                    function, add(function, "AssignVariableOp", [variable, kept], dtype=dtype)
                )
        return f"{name}_compiled"

    def checked(self, name: str) -> str:
        """Adds a version that calls the compiled one from outside XLA, and fails on a stop."""
        function = self._new_version(f"{name}_checked", name, empty=True)
        if function is not None:
            call, probe = self._call(function, self.compiled(name), [])
            call.attr[MUST_COMPILE].b = True
            inputs = [self._may_continue(function, probe), probe]
            check = self._builder.add(function, "Assert", inputs, T=[tf.int32])
            _must_run(function, check)
            for output in function.signature.output_arg:
                inputs = [function.ret[output.name], f"^{check.name}"]
                dtype = tf.as_dtype(output.type)
                function.ret[output.name] = self._add(function, "Identity", inputs, "output", dtype)
            _add_result(function, probe)
        return f"{name}_checked"

    def _new_version(self, new_name: str, name: str, *, empty: bool = False) -> Any:
        """Adds a copy that also takes the flags and the probe. Returns None if there is one."""
        if new_name in self.functions:
            return None
        function = self.functions[new_name] = function_pb2.FunctionDef()
        if empty:
            function.signature.CopyFrom(self.functions[name].signature)
            function.signature.ClearField("control_output")
        else:
            function.CopyFrom(self.functions[name])
        function.signature.name = new_name
        for hint in _SHAPE_HINTS:
            function.attr.pop(hint, None)
        for argument in (_FLAGS, _PROBE):
            function.signature.input_arg.add(name=argument, type=_INT32)
        return function

    def _call(self, function: Any, callee: str, after: Sequence[Any]) -> tuple[Any, str]:
        """Makes `function` give what `callee` gives. Returns the node, and the callee's probe."""
        signature = function.signature
        inputs = [each.name for each in signature.input_arg] + [f"^{n.name}" for n in after]
        takes = [tf.as_dtype(each.type) for each in signature.input_arg]
        gives = [*(tf.as_dtype(each.type) for each in signature.output_arg), tf.int32]
        call = self._builder.add(function, "StatefulPartitionedCall", inputs, Tin=takes, Tout=gives)
        call.attr["f"].func.name = callee
        _must_run(function, call)
        for index, output in enumerate(signature.output_arg):
            function.ret[output.name] = f"{call.name}:output:{index}"
        return call, f"{call.name}:output:{len(gives) - 1}"

    def _enters_xla(self, node: Any) -> bool:
        marks = [node, *(self.functions[name] for name in callees_of(self.functions, node))]
        return is_call(self.functions, node) and any(map(is_marked, marks))

    def _needs_probe(self, node: Any, in_xla: bool) -> bool:
        """Returns whether a node is a compiled loop or check, or leads to one."""
        if node.op not in CONTROL and node.op not in self.functions:
            return in_xla and _is_check(node)
        if in_xla and node.op in LOOPS:
            return True
        in_xla = in_xla or self._enters_xla(node)
        for name in callees_of(self.functions, node):
            if (name, in_xla) not in self._has_probe:
                nodes = self.functions[name].node_def
                self._has_probe[name, in_xla] = any(
                    self._needs_probe(each, in_xla) for each in nodes
                )
            if self._has_probe[name, in_xla]:
                return True
        return False

    def _pass_flags(self, node: Any, in_xla: bool) -> str:
        """Gives the flags and the probe to the functions of `node`. Returns the probe after it."""
        enters_xla = not in_xla and self._enters_xla(node)

        def version(name: str, role: str = "call") -> str:
            if enters_xla:
                return self.checked(name)
            return self.with_flags(name, in_xla=in_xla, role=role)

        node.input[:] = [*data_inputs(node), _FLAGS, _PROBE, *control_inputs(node)]
        node.ClearField("experimental_type")
        for name in (MUST_COMPILE, *_SHAPE_HINTS):
            node.attr.pop(name, None)
        if node.op in self.functions:
            node.op = version(node.op)
            return f"{node.name}:{self.functions[node.op].signature.output_arg[-1].name}:0"
        for key, attr in node.attr.items():
            for callee in [attr.func] if attr.HasField("func") else attr.list.func:
                callee.name = version(callee.name, key if node.op in LOOPS else "call")
        if node.op in LOOPS:
            outputs, shapes = node.attr["T"].list.type, [[STOP + 1], []]
        else:
            node.attr["Tin"].list.type.extend([_INT32, _INT32])
            outputs, shapes = node.attr["Tout"].list.type, [[]]
        if node.op not in CALLS and node.attr["output_shapes"].list.shape:
            node.attr["output_shapes"].list.shape.extend(
                tf.TensorShape(s).as_proto() for s in shapes
            )
        elif node.op not in CALLS:
            del node.attr["output_shapes"]
        outputs.extend([_INT32] * len(shapes))
        return f"{node.name}:output:{len(outputs) - 1}"

    def _check_probe(self, function: Any, node: Any) -> str:
        """Returns an edge that is 0, or the check's number if its input has a NaN and so failed."""
        number = _FIRST_CHECK - len(self.failures)
        message = node.attr["message"].s.decode(errors="replace")
        self.failures[number] = f"{message} : Tensor had NaN values [[{{{{node {node.name}}}}}]]"
        constant = self._builder.constant
        failed = self._add(function, "IsNan", node.input[:1], "y", tf.as_dtype(node.attr["T"].type))
        choices = [constant(function, each, dtype=np.int32) for each in (number, 0)]
        inputs = [self._builder.any(function, failed), *choices]
        return self._add(function, "SelectV2", inputs, "output")

    def _written_variables(self, name: str) -> dict[int, Any]:
        """Returns the positions and dtypes of the variables that the function may change."""
        function, written = self.functions[name], {}
        nodes = {node.name: node for node in function.node_def}
        variables = {
            each.name: position
            for position, each in enumerate(function.signature.input_arg)
            if each.type == tf.resource.as_datatype_enum
        }
        for node in function.node_def:
            inputs = data_inputs(node)
            changed: dict[int, Any] = {}
            for callee in callees_of(self.functions, node):
                first = CONTROL.get(node.op, 0)
                changed |= {
                    first + n: dtype for n, dtype in self._written_variables(callee).items()
                }
            if node.op.startswith(("Rng", "Stateful")) and node.op not in CONTROL:
                changed = {0: tf.int64}  # The state of a random generator.
            elif node.op.startswith(("Assign", "Resource")) and node.op not in _READS:
                code = node.attr["dtype" if "dtype" in node.attr else "T"].type
                changed = dict.fromkeys(range(len(inputs)), tf.as_dtype(code))
            for position, dtype in changed.items():
                if (argument := _origin(nodes, inputs[position])) in variables:
                    written[variables[argument]] = dtype
        return written

    def _add(
        self, function: Any, op: str, inputs: Sequence[str], output: str, dtype: Any = tf.int32
    ) -> str:
        return f"{self._builder.add(function, op, inputs, T=dtype).name}:{output}:0"

    def _read_flag(self, function: Any, probe: str) -> str:
        """Returns the edge of the next probe, which is `flags[probe]`."""
        inputs = [_FLAGS, probe, self._builder.constant(function, 0)]
        types = {"Tparams": tf.int32, "Tindices": tf.int32, "Taxis": tf.int64}
        flag = f"{self._builder.add(function, 'GatherV2', inputs, **types).name}:output:0"
        # XLA reads the last flag for a check's number, which has to stay.
        return self._add(function, "Maximum", [flag, probe], "z")

    def _may_continue(self, function: Any, probe: str) -> str:
        """Returns an edge that is true while nothing has stopped or failed.

        It is not `probe == 0`, from which a compiler could tell the index of the next read.
        """
        limit = self._builder.constant(function, STOP, dtype=np.int32)
        return self._add(function, "Less", [probe, limit], "z")


def _origin(nodes: Mapping[str, Any], edge: str) -> str:
    """Returns the edge that a variable's handle comes from.

    A loop gives each handle back in the place where it took it.
    """
    node = nodes.get(node_of(edge))
    if node is not None and (node.op in LOOPS or node.op in ("Identity", "IdentityN")):
        return _origin(nodes, node.input[int(edge.rpartition(":")[2])])
    return edge


def _add_result(function: Any, edge: str) -> None:
    name = f"teletensor_result_{len(function.signature.output_arg)}"
    function.signature.output_arg.add(name=name, type=_INT32)
    function.ret[name] = edge


def _must_run(function: Any, node: Any) -> None:
    """Keeps `node` from being pruned, though no result needs it."""
    function.signature.is_stateful = True
    function.signature.control_output.append(f"{node.name}_ran")
    function.control_ret[f"{node.name}_ran"] = node.name
