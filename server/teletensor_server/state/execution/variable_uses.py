"""Works out what an op, or a function, does to each variable that it is given."""

import re
from collections.abc import Iterator
from enum import IntFlag

from teletensor._wire import dtypes, worker_pb2 as pb
from teletensor._wire.graphs import CALL


class Use(IntFlag):
    """What an op does to a variable that it is given."""

    NONE = 0
    READ = 1
    UPDATE = 2
    OVERWRITE = 4  # It is an update, too.


_READS = re.compile("ReadVariableOp|ResourceGather.*")
_INSPECTS = re.compile("VariableShape|VarIsInitializedOp|IdentityN?")
_OVERWRITES = re.compile("AssignVariableOp|ResourceScatter(Nd)?Update")
EXCLUSIVE = Use.READ | Use.OVERWRITE  # An op that does both needs the variable to itself.


def _use_by(op: str) -> Use:
    if _READS.fullmatch(op):
        return Use.READ
    if op == "ResourceStridedSliceAssign":  # It takes no lock, and crashes beside an update.
        return EXCLUSIVE | Use.UPDATE
    if _OVERWRITES.fullmatch(op):
        return Use.UPDATE | Use.OVERWRITE
    return Use.NONE if _INSPECTS.fullmatch(op) else Use.UPDATE


def uses_of(signature: pb.Signature) -> list[Use]:
    """Returns, for each input of an op, what the op does to it if it is a variable."""
    functions = [each for attr in signature.attrs for each in attr.funcs]
    if signature.op == CALL and functions:
        return _uses_in(functions[0])
    return [_use_by(signature.op)] * signature.inputs


def _uses_in(graph: pb.Graph) -> list[Use]:
    """Returns what a function does to each of its arguments."""
    uses: list[Use] = []
    arguments: dict[int, int] = {}  # For each value that is a resource argument, which one.
    number = 0
    for node in graph.nodes:
        if node.op == "Placeholder":
            if node.outputs[0].dtype == dtypes.resource._code:
                arguments[number] = len(uses)
            uses.append(Use.NONE)
        elif not arguments.keys().isdisjoint(node.inputs):
            for value, use in _uses_at(node):
                if value in arguments:
                    uses[arguments[value]] |= use
            if node.op in ("Identity", "IdentityN", "While"):  # They hand their inputs on.
                for offset, value in enumerate(node.inputs):
                    if value in arguments:
                        arguments[number + offset] = arguments[value]
        number += len(node.outputs)
    return uses


def _uses_at(node: pb.Node) -> Iterator[tuple[int, Use]]:
    """Yields each input of a node, with what the node does to it."""
    functions = [each for attr in node.attrs for each in attr.funcs]
    for function in functions:
        # A branch's arguments are the last inputs, after its condition.
        yield from zip(reversed(node.inputs), reversed(_uses_in(function)), strict=False)
    if not functions:
        yield from ((value, _use_by(node.op)) for value in node.inputs)
