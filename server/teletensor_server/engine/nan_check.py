"""The pass `nan-check`: a function fails at the first op that gives a NaN."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import tensorflow as tf

from teletensor_server.engine import private
from teletensor_server.engine.nodes import outputs_of

_FLOATS = {
    each.as_datatype_enum
    for each in (tf.bfloat16, tf.float16, tf.float32, tf.float64, tf.complex64, tf.complex128)
}
# These only pass on what they are given, or mean a NaN that they hold.
_UNCHECKED = {"Const", "Empty", "Identity", "IdentityN", "_Recv"}


def nan_check(function: Any) -> None:
    """Adds an assertion after each op of a FunctionDef that gives floats.

    Infinities are left alone, since masks use them.
    """
    if any(node.op in ("Switch", "Merge") for node in function.node_def):
        return  # A check on a branch that is not taken would stop the rest.
    nodes, checks = list(function.node_def), {}
    for node in nodes:
        for number, (output, dtype) in enumerate(_outputs(node)):
            # Beyond its first, some of these outputs are scratch space.
            if dtype in _FLOATS and not (number and node.op.startswith("FusedBatchNorm")):
                checks[output] = _add_check(function, node, output, dtype, number)
    for node in nodes:  # Or an op downstream could be the first to be caught.
        node.input.extend(sorted({f"^{checks[each]}" for each in node.input if each in checks}))
    for number, check in enumerate(checks.values()):
        function.signature.is_stateful = True
        function.signature.control_output.append(name := f"nan_check_{number}")
        function.control_ret[name] = check


@cache
def _definitions() -> dict[str, Any]:
    return {op.name: op for op in private.op_definitions()}


def _outputs(node: Any) -> Iterator[tuple[str, int]]:
    """Yields the edge and dtype of each of a node's outputs that may need a check."""
    definition = _definitions().get(node.op)
    if definition is None or node.op in _UNCHECKED:
        return
    # A list of outputs comes from another function, which has its own checks.
    if not any(arg.type_list_attr for arg in definition.output_arg):
        yield from outputs_of(node, definition)


def _add_check(function: Any, node: Any, output: str, dtype: int, number: int) -> str:
    """Adds nodes that assert that `output` has no NaN, and returns the name of the Assert."""

    def add(name: str, op: str, *inputs: str) -> Any:
        return function.node_def.add(name=f"{node.name}/{name}_{number}", op=op, input=inputs)

    def constant(name: str, value: Any) -> str:
        made, tensor = add(name, "Const"), tf.make_tensor_proto(value)
        made.attr["dtype"].type = tensor.dtype
        made.attr["value"].tensor.CopyFrom(tensor)
        return f"{made.name}:output:0"

    flat = add("flat", "Reshape", output, constant("shape", [-1]))
    equal = add("equal", "Equal", *[f"{flat.name}:output:0"] * 2)
    flat.attr["T"].type = equal.attr["T"].type = dtype
    fine = add("fine", "All", f"{equal.name}:z:0", constant("axis", 0))
    flat.attr["Tshape"].type = fine.attr["Tidx"].type = tf.int32.as_datatype_enum
    message = constant("message", f"nan-check: {node.op} ({node.name}) gave a NaN")
    check = add("check", "Assert", f"{fine.name}:output:0", message)
    check.attr["T"].list.type.append(tf.string.as_datatype_enum)
    return str(check.name)
