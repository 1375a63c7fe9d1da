"""Which ops can be run again after a crash, and which must have their results logged instead."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.protocol import is_native
from teletensor_server.engine import private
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
    r"Empty|GuaranteeConst|DeviceIndex|SyncDevice|StatelessRandomGetAlg"
)
_OWN_DETERMINISTIC = ("Array.", "Bundle.", "Shared.")  # The last keep their order by turns.
_TAKE_SPILLED = ("File.Save", "File.WriteParts", "Shared.Publish", "Shared.Put")
# TensorFlow calls some of these stateless, although they have state or draw random numbers.
_NOT_DETERMINISTIC = re.compile("Dataset|Iterator|^Fractional(Max|Avg)Pool$|^SdcaOptimizer")


class Traits(NamedTuple):
    """What follows from a kernel's signature."""

    signature: pb.Signature
    # A second run might differ, touch a file, or need an object that cannot be restored.
    is_recorded: bool
    has_updates: bool  # It or its function has an op that changes a variable.
    # A digest of the signature, if it has state that a new engine would silently begin afresh:
    # a table or the like that it names, or its place in a seed's sequence.
    maker: bytes
    has_name: bool = False  # It is the first of those.
    # It reads its inputs after the first wherever they are, so they need not fit in memory.
    takes_spilled: bool = False


def traits_of(engine: Engine, signature: pb.Signature) -> Traits:
    kept = pb.Signature.FromString(signature.SerializeToString())  # Apart from its batch.
    if is_native(signature.op):
        is_recorded = not signature.op.startswith(_OWN_DETERMINISTIC)
        return Traits(kept, is_recorded, False, b"", takes_spilled=signature.op in _TAKE_SPILLED)
    inner = list(_nodes_in(signature.attrs))
    ops = {signature.op, *(node.op for node in inner)}
    # We keep track of an eager variable, whether or not it has a name.
    own: list[pb.Node | pb.Signature] = [] if signature.op == "VarHandleOp" else [signature]
    nodes, maker = (*own, *inner), b""
    has_name = any(_has_name(each.attrs) for each in nodes)
    if has_name or any(_is_seeded(engine, each) for each in nodes):
        attrs = pb.Signature(op=signature.op, attrs=signature.attrs)
        maker = hashlib.sha256(attrs.SerializeToString(deterministic=True)).digest()[:16]
    is_recorded = bool(maker) or not all(_is_deterministic(engine, op) for op in ops)
    return Traits(kept, is_recorded, has_updates(ops), maker, has_name)


def has_updates(ops: Iterable[str]) -> bool:
    """Whether any of these ops changes a variable."""
    return any(map(_UPDATES.fullmatch, ops))


def _is_deterministic(engine: Engine, op: str) -> bool:
    definition = engine.catalog.registered.get(op)
    if definition is None or _UPDATES.fullmatch(op) or _DETERMINISTIC.fullmatch(op):
        return True
    if op in PATH_INPUTS or op in PATH_ATTRS:  # TensorFlow calls even `ReadFile` stateless.
        return False
    return not (definition.is_stateful or _NOT_DETERMINISTIC.search(op))


def _nodes_in(attrs: Iterable[pb.Attr]) -> Iterator[pb.Node]:
    for graph in (each for attr in attrs for each in attr.funcs):
        for node in graph.nodes:
            yield node
            yield from _nodes_in(node.attrs)


def _is_seeded(engine: Engine, node: pb.Node | pb.Signature) -> bool:
    has_seed = any(any(each.ints) for each in node.attrs if each.name in ("seed", "seed2"))
    definition = engine.catalog.registered.get(node.op)
    return has_seed and definition is not None and bool(definition.is_stateful)


def _has_name(attrs: Iterable[pb.Attr]) -> bool:
    names = (name for each in attrs if each.name == "shared_name" for name in each.strings)
    return any(name not in (b"", private.ANONYMOUS_NAME) for name in names)
