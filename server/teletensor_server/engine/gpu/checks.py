"""Adds what a GPU's kernels leave out: errors for bad values, and an order for repeated writes.

Those kernels cannot fail. A gather gives 0 for a bad index, a scatter skips it, and a division by
zero gives any number. So the GPU works out whether all is well, and an `Assert` reads the answer.
"""

import re
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from teletensor_server.engine.gpu.writer import Edge, Writer

_END = 1 << 62  # Of any vector.
_MARK = "teletensor: "
_FAILURE = re.compile(rf"assertion failed: \[{_MARK}(.*?)\]((?: \[[-\d ]*\])*)$", re.S)
# A client knows an `IndexError` by the words of the CPU's kernels.
_BAD_INDEX = "the index {} is not in [0, {})"
_BAD_SEGMENT = "the segment {} is out of range [0, {})"
_BAD_POSITION = "the index {} does not index into leading axes of sizes ({})"
_WRITES = re.compile("(Tensor|Resource)Scatter(Nd)?Update")


def plain_message(message: str) -> str:
    """Returns the text that a failed check stands for. Any other message stays as it is."""
    if failure := _FAILURE.search(message):
        values = [each.replace(" ", ", ") for each in re.findall(r"\[(.*?)\]", failure[2])]
        return failure[1].format(*values) if failure[1].count("{}") == len(values) else failure[1]
    return message


def needs_checks(node: Any) -> bool:
    """Whether `add_checks` has something to add to a node."""
    return _check_for(node) is not None


def add_checks(writer: Writer, *, is_compiled: bool) -> None:
    """Has a node fail as it would on a CPU. XLA ignores an `Assert`, and has checks of its own."""
    if _WRITES.fullmatch(writer.node.op):
        _keep_last_writes(writer, is_compiled)
    if not is_compiled and (check := _check_for(writer.node)):
        check(writer)


def _check_for(node: Any) -> Callable[[Writer], None] | None:
    if "bad_indices_policy" in node.attr and node.attr["bad_indices_policy"].s == b"IGNORE":
        return None
    for pattern, check in _INDEXED:
        if pattern.fullmatch(node.op):
            return check
    if node.op in _ARITHMETIC and (dtype := tf.as_dtype(node.attr["T"].type)).is_integer:
        return None if node.op == "Pow" and dtype.is_unsigned else _ARITHMETIC[node.op]
    return None


def _refuse(writer: Writer, is_bad: Edge, message: str, *values: Edge) -> None:
    """Makes the node wait for a check that no element of `is_bad` is true."""
    any_bad = writer.op("Any", writer.reshaped(is_bad, -1), writer.constant(0, tf.int32))
    data = [writer.constant((_MARK + message).encode(), tf.string), *values]
    types = [each.dtype for each in data]
    made = writer.add("Assert", writer.op("LogicalNot", any_bad), *data, T=types, summarize=64)
    writer.node.input.append(f"^{made.name}")


def _require_inside(writer: Writer, indices: Edge, sizes: Edge, message: str) -> None:
    op, indices = writer.op, writer.cast(indices, tf.int64)
    is_bad = op(
        "LogicalOr", op("Less", indices, writer.constant(0)), op("GreaterEqual", indices, sizes)
    )
    _refuse(writer, is_bad, message, _largest(writer, indices, is_bad), sizes)


def _largest(writer: Writer, indices: Edge, where: Edge) -> Edge:
    """Returns the largest of some indices. It goes by floats, as a GPU has no maximum of int64."""
    op, lowest = writer.op, writer.constant(float("-inf"), tf.float64)
    some = writer.reshaped(op("SelectV2", where, writer.cast(indices, tf.float64), lowest), -1)
    return writer.cast(op("Max", some, writer.constant(0, tf.int32)), tf.int64)


def _check_axis(writer: Writer) -> None:
    """For an op whose second input has indices into one axis of its first."""
    node = writer.node
    if node.op == "GatherV2":
        axis = writer.reshaped(writer.cast(writer.input(2), tf.int64), 1)
    elif node.op == "SparseSoftmaxCrossEntropyWithLogits":
        axis = writer.constant([-1])
    else:
        axis = writer.constant([node.attr["batch_dims"].i if "batch_dims" in node.attr else 0])
    size = writer.cut(writer.cut(writer.shape(writer.input(0)), axis, _END), 0, 1)
    _require_inside(writer, writer.input(1), size, _BAD_INDEX)


def _check_segments(writer: Writer) -> None:
    """For an op that reduces into numbered segments. A negative number means none of them."""
    numbers = writer.cast(writer.input(1), tf.int64)
    count = writer.reshaped(writer.cast(writer.input(2), tf.int64), 1)
    is_bad = writer.op("GreaterEqual", numbers, count)
    _refuse(writer, is_bad, _BAD_SEGMENT, _largest(writer, numbers, is_bad), count)


def _table(writer: Writer, indices: Edge) -> tuple[Edge, Edge]:
    """Returns the indices as a matrix with a row for each position, and the length of a row."""
    op, shape = writer.op, writer.shape(indices)
    depth = writer.cut(shape, -1, _END)
    if writer.node.op == "ResourceScatterUpdate":
        depth = writer.constant([1])
    elif "Scatter" in writer.node.op:  # To a scatter, each element of a vector is a position.
        is_vector = op("Equal", op("Rank", indices), writer.constant(1, tf.int32))
        depth = op("SelectV2", is_vector, writer.constant([1]), depth)
    # A size of -1 could not be worked out beside one of 0.
    count = op(
        "FloorDiv", op("Size", indices, out_type=tf.int64), op("Maximum", depth, writer.constant(1))
    )
    return writer.reshaped(writer.cast(indices, tf.int64), count, depth), depth


def _check_leading_axes(writer: Writer) -> None:
    """For an op whose indices are rows of positions on the leading axes of a tensor."""
    if writer.node.op == "ScatterNd":
        indices, shape = writer.input(0), writer.cast(writer.input(2), tf.int64)
    else:
        indices, shape = writer.input(1), writer.shape(writer.input(0))
    table, depth = _table(writer, indices)
    _require_inside(writer, table, writer.cut(shape, 0, depth), _BAD_POSITION)


def _check_divisor(writer: Writer) -> None:
    divisor = writer.input(1)
    is_bad = writer.op("Equal", divisor, writer.constant(0, divisor.dtype))
    _refuse(writer, _if_any_result(writer, is_bad), "Integer division by zero")


def _check_exponent(writer: Writer) -> None:
    exponent = writer.input(1)
    is_bad = writer.op("Less", exponent, writer.constant(0, exponent.dtype))
    message = "Integers to negative integer powers are not allowed"
    _refuse(writer, _if_any_result(writer, is_bad), message)


def _if_any_result(writer: Writer, is_bad: Edge) -> Edge:
    size = writer.op("Size", writer.input(0), out_type=tf.int64)
    return writer.op("LogicalAnd", is_bad, writer.op("Greater", size, writer.constant(0)))


def _keep_last_writes(writer: Writer, is_compiled: bool) -> None:
    """Gives every write to a position the last one's value, so that their order is no matter."""
    op, values = writer.op, writer.input(2)
    table, depth = _table(writer, writer.input(1))
    shape = writer.shape(writer.input(0))
    leading, rows = writer.cut(shape, 0, depth), writer.cut(writer.shape(table), 0, 1)
    first, second = writer.constant(0, tf.int32), writer.constant(1, tf.int32)
    strides = op("Cumprod", leading, first, exclusive=True, reverse=True)
    groups, count = op("Sum", op("Mul", table, strides), second), op("Prod", leading, first)
    if not is_compiled:  # There may be far fewer writes than positions, but XLA needs fixed sizes.
        _, groups = writer.results(writer.add("Unique", groups, out_idx=tf.int64))
        count = writer.reshaped(rows, writer.constant([]))
    order = op(
        "Range", writer.constant(0), writer.reshaped(rows, writer.constant([])), writer.constant(1)
    )
    last = op("UnsortedSegmentMax", writer.cast(order, tf.float64), groups, count)
    winners = writer.cast(op("GatherV2", last, groups, first), tf.int64)
    if writer.node.op == "ResourceScatterUpdate":  # It may have one value for all the positions.
        whole = writer.joined(writer.shape(writer.input(1)), writer.cut(shape, 1, _END))
        values = op("BroadcastTo", values, whole)
    # Values of the wrong shape are left for the node itself to refuse.
    width = op(
        "FloorDiv", op("Size", values, out_type=tf.int64), op("Maximum", rows, writer.constant(1))
    )
    chosen = op("GatherV2", writer.reshaped(values, rows, width), winners, first)
    writer.node.input[2] = writer.reshaped(chosen, writer.shape(values)).name


_INDEXED = [
    (
        re.compile(
            "Gather(V2)?|ResourceGather|ResourceScatter(Update|Add|Sub|Mul|Div|Min|Max)|"
            "SparseSoftmaxCrossEntropyWithLogits|SparseSegment(Sum|Mean|SqrtN)(WithNumSegments)?"
        ),
        _check_axis,
    ),
    (re.compile("UnsortedSegment(Sum|Prod|Min|Max)"), _check_segments),
    (
        re.compile("(Gather|Scatter)Nd|Resource(Gather|Scatter)Nd.*|TensorScatter.*"),
        _check_leading_axes,
    ),
]
_ARITHMETIC = {"Pow": _check_exponent} | dict.fromkeys(
    ("Div", "Mod", "FloorDiv", "FloorMod", "TruncateDiv", "TruncateMod"), _check_divisor
)
