"""Says where a node runs when it is asked to run on a GPU. TensorFlow's registry has the facts."""

import re
from collections.abc import Mapping
from enum import Enum, auto
from functools import cache
from typing import Any

import tensorflow as tf

from teletensor_server.engine import private

_RESOURCE = tf.resource.as_datatype_enum
# These only hand a variable's buffer on, so they work wherever it is.
_HANDLES_VARIABLE = re.compile(
    "VarHandleOp|(Assign|Read)VariableOp|VarIsInitializedOp|VariableShape|DisableCopyOnRead|"
    "DestroyResourceOp|_ReadVariablesOp|_VarHandlesOp"
)
_USES_ELEMENTS = re.compile(
    "Assign(Add|Sub)VariableOp|Resource(Apply|Sparse|Gather|Scatter|Strided|Count).*|"
    "Rng.*Skip|Stateful(Uniform|Standard|Truncated|Random).*"
)
_OF_DATASETS = re.compile("Dataset|Iterator|Optional")


class Site(Enum):
    """Where a node runs."""

    GPU = auto()
    CPU = auto()  # It has no kernel for a GPU, so its inputs are copied to the host.
    CPU_WITH_VARIABLES = auto()  # So are its variables, and they are copied back afterwards.
    BY_CPU_RESOURCE = auto()  # It belongs with a queue, table, dataset or variable on the host.


def site_of(node: Any, definitions: Mapping[str, Any]) -> Site:
    """Returns where a NodeDef runs. `definitions` has the OpDefs, by name."""
    if _USES_ELEMENTS.fullmatch(node.op):
        if not has_kernel(node_with("VarHandleOp", dtype=variable_dtype(node))):
            return Site.BY_CPU_RESOURCE
        # A kernel that is registered for any device is the CPU's, and would read a GPU's memory.
        return Site.GPU if has_kernel(node, ("GPU",)) else Site.CPU_WITH_VARIABLES
    if _HANDLES_VARIABLE.fullmatch(node.op):
        is_on_gpu = "dtype" not in node.attr or has_kernel(
            node_with("VarHandleOp", dtype=variable_dtype(node))
        )
        return Site.GPU if is_on_gpu else Site.BY_CPU_RESOURCE
    definition = definitions[node.op]
    arguments = (*definition.input_arg, *definition.output_arg)
    # Some of these have GPU kernels, but their elements would then be read as the host's.
    if _OF_DATASETS.search(node.op) or any(each.type == _RESOURCE for each in arguments):
        return Site.BY_CPU_RESOURCE
    return Site.GPU if has_kernel(node) else Site.CPU


def variable_dtype(node: Any) -> int:
    """Returns the dtype of the variables that a node uses."""
    if node.op.startswith(("Rng", "Stateful")):  # A generator's state.
        return int(tf.int64.as_datatype_enum)
    return int(node.attr["dtype" if "dtype" in node.attr else "T"].type)


def node_with(op: str, **types: int) -> Any:
    """Returns a NodeDef with these dtype attrs, to ask `has_kernel` about."""
    node = tf.compat.v1.NodeDef(op=op)
    for name, code in types.items():
        node.attr[name].type = code
    return node


def has_kernel(node: Any, device_types: tuple[str, ...] = ("GPU", "DEFAULT")) -> bool:
    """Whether a kernel for one of these devices takes the node's attrs. One that it lacks fits."""
    return any(
        all(_meets(node, constraint) for constraint in kernel.constraint)
        for kernel in _kernels(node.op)
        if kernel.device_type in device_types and not kernel.label
    )


@cache
def _kernels(op: str) -> list[Any]:
    return private.kernel_definitions(op)


def _meets(node: Any, constraint: Any) -> bool:
    if constraint.name not in node.attr:
        return True
    attr, allowed = node.attr[constraint.name], constraint.allowed_values.list
    if attr.HasField("list"):
        return all(each in allowed.type for each in attr.list.type)
    field = attr.WhichOneof("value")
    return getattr(attr, field) in getattr(allowed, field)
