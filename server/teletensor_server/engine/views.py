"""Finds the values of a function that may keep a larger buffer alive than their own elements.

A slice on the first axis is a part of its source's buffer, and keeps all of that alive. So does
what is computed from it, since a kernel writes its result over an input that nothing else needs.
TensorFlow does not tell which buffer a tensor is in, so this is worked out from the graph.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from teletensor._wire import dtypes
from teletensor_server.engine import private
from teletensor_server.engine.engine import Engine
from teletensor_server.engine.nodes import Builder, called_by, data_inputs, node_of
from teletensor_server.engine.private import EagerTensor

# Their result is their first input's memory.
ALIASES = {
    "Bitcast",
    "EnsureShape",
    "ExpandDims",
    "Identity",
    "PreventGradient",
    "Reshape",
    "Squeeze",
    "StopGradient",
}
# Theirs may be a part of it, and then keeps all of it alive.
VIEWS = {"Slice", "Split", "SplitV", "StridedSlice", "Unpack"}
# Given nothing to do, such as an axis of one element to reduce, they hand back an input.
HAND_BACK = {
    *("All", "Any", "Max", "Mean", "Min", "Prod", "Sum", "AccumulateNV2", "AddN", "Einsum"),
    *("BroadcastTo", "Cast", "Pack", "Tile", "TileGrad", "Transpose", "MatrixBandPart", "Select"),
    *("MirrorPad", "MirrorPadGrad", "Pad", "PadV2", "RandomShuffle", "StatelessShuffle"),
    *("BatchToSpace", "BatchToSpaceND", "SpaceToBatch", "SpaceToBatchND", "CheckNumerics"),
    *("CheckNumericsV2", "GuaranteeConst", "IdentityN", "PlaceholderWithDefault", "Switch"),
    *("Merge", "Enter", "Exit", "NextIteration", "ConjugateTranspose", "QuantizedReshape"),
    *("SparseReorder", "SparseReshape", "SparseFillEmptyRows", "RaggedFillEmptyRows"),
}
# A dataset's element may be a slice of a tensor that the dataset holds.
GIVES_ELEMENTS = re.compile(
    ".*IteratorGetNext.*|OptionalGetValue|DatasetToSingleElement|ReduceDataset|GetElementAtIndex"
)
# Their results are always in buffers of their own.
ALLOCATES = re.compile(
    "(Batch)?MatMul(V.)?|Conv[23]D.*|(Resource)?Gather.*|Arg(Max|Min)|Shape|ShapeN|Size|Rank|Fill|"
    "Range|OneHot|(Not)?Equal|(Less|Greater)(Equal)?|DeepCopy|ReadVariableOp"
)
# They keep inputs' buffers in a resource: the first one's position, and the attr of their dtypes.
STORES = {
    "AssignVariableOp": (1, "dtype"),
    "QueueEnqueueV2": (1, "Tcomponents"),
    "StackPushV2": (1, "T"),
    "TensorArrayWriteV3": (2, "T"),
}
# These keep them in the variant that they give.
_WRAPS = {
    "OptionalFromValue": (0, "Toutput_types"),
    "TensorDataset": (0, "Toutput_types"),
    "TensorSliceDataset": (0, "Toutput_types"),
    "ListDataset": (0, "Tinput_types"),
    "TensorListPushBack": (1, "element_dtype"),
    "TensorListSetItem": (2, "element_dtype"),
    "TensorMapInsert": (2, "value_dtype"),
    "RaggedTensorToVariant": (-1, "Tvalues"),
}

# What is known of a value is a set of bits: these two, and then one for each argument.
_LOOSE, _SLICED, _FIRST_ARGUMENT = 1, 2, 4


class Backing(NamedTuple):
    """Whose buffer a function's result may be in."""

    loose: bool  # A larger one that no argument stands for, so the result has to be copied.
    sliced: bool  # It may be a part of an argument, and not the whole.
    arguments: tuple[int, ...]


def backing_of_results(functions: Mapping[str, Any], name: str) -> list[Backing]:
    """Returns, for each result of the function `name`, whose buffer it may be in."""
    function = functions[name]
    known, count = _buffer_bits(functions, function), len(function.signature.input_arg)
    found = []
    for output in function.signature.output_arg:
        bits = known[node_of(function.ret.get(output.name, ""))]
        # Whether two tensors of strings overlap cannot be seen.
        loose = bits & _LOOSE or (bits & _SLICED and output.type == dtypes.string._code)
        arguments = tuple(n for n in range(count) if bits & _FIRST_ARGUMENT << n)
        found.append(Backing(bool(loose), bool(bits & _SLICED), arguments))
    return found


def copy_before_storing(functions: Mapping[str, Any], function: Any) -> bool:
    """Makes `function` store a copy of what may be a slice. Returns whether that changed it."""
    stores = [node for node in function.node_def if node.op in STORES or node.op in _WRAPS]
    if any(node.op in _WRAPS for node in stores) and not _variant_may_outlive(functions):
        stores = [node for node in stores if node.op in STORES]  # A loop's lists are spared a copy.
    if not stores:
        return False
    known, builder, changed = _buffer_bits(functions, function), Builder("teletensor_copy"), False
    nodes = {node.name: node for node in function.node_def}
    for node in stores:
        for position, edge, code in _kept_inputs(node):
            # The caller may have given a slice. A call that gives a variant has copied it already.
            suspect = known[node_of(edge)] & _SLICED or (
                node.op in STORES and _is_argument(nodes, edge, ALIASES | HAND_BACK)
            )
            if suspect and _has_copying_kernel(code):
                made = builder.add(function, "DeepCopy", [edge])
                made.attr["T"].type = code
                node.input[position], changed = f"{made.name}:y:0", True
    return changed


def _kept_inputs(node: Any) -> list[tuple[int, str, int]]:
    """Returns the position, edge and dtype of each input whose buffer the node keeps."""
    first, name = STORES.get(node.op) or _WRAPS[node.op]
    inputs, attr = list(enumerate(data_inputs(node)))[first:], node.attr[name]
    pairs = zip(inputs, attr.list.type or [attr.type], strict=False)
    return [(position, edge, code) for (position, edge), code in pairs]


def _variant_may_outlive(functions: Mapping[str, Any]) -> bool:
    """Returns whether a call of the outermost function gives a variant, or stores one."""
    nodes = [node for function in functions.values() for node in function.node_def]
    outermost = functions.keys() - called_by(functions, nodes)
    types = [arg.type for name in outermost for arg in functions[name].signature.output_arg]
    types += (code for node in nodes if node.op in STORES for *_, code in _kept_inputs(node))
    return dtypes.variant._code in types


def detached(engine: Engine, result: EagerTensor, backing: Backing) -> EagerTensor:
    """Returns a function's result, copied if it may be in a buffer that nothing is charged for."""
    # An empty slice keeps its source too. Neither it nor one on a GPU can be seen to do so.
    unseen = backing.sliced and (engine.gpus.memory_of(result) or not private.count_of(result))
    return copy(engine, result) if backing.loose or unseen else result


def detached_on_gpu(engine: Engine, result: EagerTensor, source: EagerTensor) -> EagerTensor:
    """Returns a slice, copied if it may keep a larger source alive on a GPU.

    Only a cut of the first axis can, and nothing shows whether it does.
    """
    inner, shape = private.shape_of(source)[1:], private.shape_of(result)
    is_part = private.count_of(result) < private.count_of(source) and inner in (shape, shape[1:])
    return copy(engine, result) if is_part and engine.gpus.memory_of(result) else result


def copy(engine: Engine, tensor: EagerTensor) -> EagerTensor:
    """Copies a tensor into a buffer of its own. A resource or a variant is returned as it is."""
    code = private.dtype_code(tensor)
    if _has_copying_kernel(code):
        given = private.alias(tensor) if engine.has_gpu else tensor
        return engine.runtime.execute(given.device, "DeepCopy", [given], ("T", code), 1)[0]
    if (dtype := dtypes.from_code(code))._kind == "opaque":
        return tensor
    return engine.adopt(np.array(engine.elements(tensor, dtype)), dtype, tensor.device)


def _has_copying_kernel(code: int) -> bool:
    if not dtypes.is_known(code):
        return False
    dtype = dtypes.from_code(code)
    if dtype.itemsize == 1:  # Leaves out the narrow floats and integers.
        return dtype in (dtypes.bool, dtypes.int8, dtypes.uint8)
    return dtype._kind not in ("opaque", "quantized")


def _buffer_bits(functions: Mapping[str, Any], function: Any) -> dict[str, int]:
    """Returns the bits of each argument and each node, by name. They spread to every reader."""
    nodes = {node.name: node for node in function.node_def}
    known: dict[str, int] = defaultdict(int)
    for number, argument in enumerate(function.signature.input_arg):
        known[argument.name] = _FIRST_ARGUMENT << number
    readers = defaultdict(list)
    for node in function.node_def:
        if ALLOCATES.fullmatch(node.op):
            continue
        inputs = data_inputs(node)
        if node.op in ALIASES | VIEWS:
            inputs = [_source_edge(node)]
        for edge in inputs:
            readers[node_of(edge)].append(node.name)
        if node.op in VIEWS and _is_argument(nodes, inputs[0], ALIASES | VIEWS):
            known[node.name] = _SLICED  # The caller holds it, so no kernel writes over it.
        elif _may_slice(node) or any(
            _may_slice(inner)
            for name in called_by(functions, [node])
            for inner in functions[name].node_def
        ):
            known[node.name] = _SLICED | _LOOSE
    waiting = list(known)
    while waiting:
        bits = known[source := waiting.pop()]
        for reader in readers[source]:
            if bits & ~known[reader]:
                known[reader] |= bits
                waiting.append(reader)
    return known


def _may_slice(node: Any) -> bool:
    return node.op in VIEWS or bool(GIVES_ELEMENTS.fullmatch(node.op))


def source_position(op: str) -> int:
    """Returns which input of a view or an alias has the memory that its results share."""
    return 1 if op == "Split" else 0


def _source_edge(node: Any) -> str:
    return str(node.input[source_position(node.op)])


def _is_argument(nodes: Mapping[str, Any], edge: str, through: set[str]) -> bool:
    """Returns whether `edge` is an argument, or comes from one by the ops in `through` alone."""
    for _ in range(len(nodes) + 1):  # A bad graph may have a cycle.
        node = nodes.get(node_of(edge))
        if node is None or node.op not in through:
            return node is None
        edge = _source_edge(node)
    return False
