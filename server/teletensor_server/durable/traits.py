"""Which ops can be run again after a crash, and which must have their results logged instead."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from teletensor._wire import dtypes, worker_pb2 as pb
from teletensor._wire.protocol import is_native
from teletensor_server.durable.hidden_state import VARIABLE, HiddenState, Node, hidden_state_in
from teletensor_server.engine.engine import Engine
from teletensor_server.policy.ops import PATH_ATTRS, PATH_INPUTS

_UPDATES = re.compile(
    r"Assign\w*Variable\w*|Resource(Apply|SparseApply|Scatter|StridedSlice|CountUpTo)\w*|Rng\w*Skip|"
    r"Stateful(Random|Standard|Truncated|Uniform)\w*|DestroyResourceOp"
)
# TensorFlow calls these stateful too, but their results follow from their inputs and variables.
_DETERMINISTIC = re.compile(
    r"ReadVariable\w*|ResourceGather\w*|VarHandleOp|VariableShape|VarIsInitializedOp|"
    r"DisableCopyOnRead|StatefulPartitionedCall|If|Case|While|For|Assert|CheckNumerics\w*|DeepCopy|"
    r"GuaranteeConst|DeviceIndex|SyncDevice|StatelessRandomGetAlg"
)
# These draw random numbers although they are called stateless, or let threads race for a row.
_UNREPEATABLE = re.compile(
    r"Fractional(Max|Avg)Pool|SdcaOptimizer\w*|ResourceScatter(Add|Sub|Mul|Div|Update)"
)
_SIMPLE = re.compile("ReadVariableOp|Assign(Add|Sub)VariableOp|ResourceApplyGradientDescent")
_OWN_DETERMINISTIC = ("Array.", "Bundle.", "Shared.")  # The last keep their order by turns.
_TAKE_SPILLED = ("File.Save", "File.WriteParts", "Shared.Publish", "Shared.Put")
_PIPELINES = re.compile("Dataset|Iterator")
# A handle that these are given comes out as itself, if at all.
_PASS_HANDLES_ON = re.compile(
    r"Placeholder|IdentityN?|(Stateless)?(If|Case|While)|(Stateful)?PartitionedCall"
)


class Traits(NamedTuple):
    """What follows from a kernel's signature."""

    signature: pb.Signature
    # A second run might differ, touch a file, or need an object that cannot be restored.
    is_recorded: bool
    has_updates: bool = False  # It, or a function that it runs, may change a variable.
    # Its ops run side by side, so when one fails, it is chance which of the others have run.
    is_function: bool = False
    hidden_state: Sequence[HiddenState] = ()
    # A result may be the handle of a variable that it takes or names.
    may_give_handles: bool = False
    hides_handles: bool = False  # It treats handles as data, as by putting one in a list.
    # It reads its inputs after the first wherever they are, so they need not fit in memory.
    takes_spilled: bool = False
    is_simple: bool = False  # It only reads or updates the variable that is its first input.


def traits_of(engine: Engine, signature: pb.Signature) -> Traits:
    kept = pb.Signature.FromString(signature.SerializeToString())  # Apart from its batch.
    if is_native(signature.op):
        return Traits(
            kept,
            is_recorded=not signature.op.startswith(_OWN_DETERMINISTIC),
            may_give_handles=signature.op == "Model.Call",
            takes_spilled=signature.op in _TAKE_SPILLED,
        )
    inner = list(_nodes_in(signature.attrs))
    nodes: list[Node] = [signature, *inner]
    ops, hidden = {node.op for node in nodes}, hidden_state_in(engine, signature, inner)
    is_repeatable = all(_is_deterministic(engine, op) for op in ops)
    return Traits(
        kept,
        is_recorded=not is_repeatable or any(each.is_made_here for each in hidden),
        has_updates=has_updates(ops) or any(map(_PIPELINES.search, ops)),
        is_function=bool(inner),
        is_simple=bool(_SIMPLE.fullmatch(signature.op)),
        hidden_state=hidden,
        may_give_handles=(signature.op == VARIABLE and bool(hidden))
        or _has_handle_type(each for each in signature.attrs if each.name != "Tin"),
        hides_handles=any(
            _has_handle_type(x.attrs) and not _PASS_HANDLES_ON.fullmatch(x.op) for x in nodes
        ),
    )


def has_updates(ops: Iterable[str]) -> bool:
    """Whether any of these ops changes a variable."""
    return any(map(_UPDATES.fullmatch, ops))


def _is_deterministic(engine: Engine, op: str) -> bool:
    # TensorFlow calls even `ReadFile` stateless.
    if op in PATH_INPUTS or op in PATH_ATTRS or _UNREPEATABLE.fullmatch(op):
        return False
    definition = engine.catalog.registered.get(op)
    if definition is None or _UPDATES.fullmatch(op) or _DETERMINISTIC.fullmatch(op):
        return True
    return not (definition.is_stateful or _PIPELINES.search(op))


def _nodes_in(attrs: Iterable[pb.Attr]) -> Iterator[pb.Node]:
    for graph in (each for attr in attrs for each in attr.funcs):
        for node in graph.nodes:
            yield node
            yield from _nodes_in(node.attrs)


def _has_handle_type(attrs: Iterable[pb.Attr]) -> bool:
    return any(dtypes.resource._code in each.types for each in attrs)
