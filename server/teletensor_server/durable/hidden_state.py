"""State that an op reaches without a handle: by a name, or in its own kernel.

A new engine would begin such state afresh in silence. So a context notes the keys of what it has
made, and after a restart refuses the ops that would reach it.
"""

import hashlib
import re
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from teletensor._wire import worker_pb2 as pb
from teletensor_server.durable.saving import NOT_RESTORED
from teletensor_server.engine import private
from teletensor_server.engine.engine import Engine
from teletensor_server.engine.model_functions import Function
from teletensor_server.engine.resources import makes_resource

Node = pb.Node | pb.Signature

VARIABLE = "VarHandleOp"
_LEARNING_OPS = re.compile("(Learned|ThreadUnsafe)UnigramCandidateSampler")
_STATE_OPS = re.compile(f"Table|Iterator|Queue|TensorsMap|{VARIABLE}|{_LEARNING_OPS.pattern}")


class Loss(NamedTuple):
    """The words of an error."""

    what: str
    why: str


_OBJECT = Loss("an object", f"{NOT_RESTORED}, with a new shared_name")
_VARIABLE = Loss(
    "a variable",
    "it restarted, and cannot restore one that a function made by name. Make it outside the "
    "function, with a new shared_name",
)
_SEQUENCE = Loss(
    "a seeded op's place in its sequence",
    "it restarted, and cannot restore that, so the op would repeat its numbers. Give it another "
    "seed, or use tt.random",
)
_COUNTS = Loss(
    "what a sampler had learned", "it restarted, and cannot restore that. Give it another seed"
)


class HiddenState(NamedTuple):
    """One piece of such state. Its `key` is the same for every op that reaches it."""

    key: bytes
    loss: Loss
    variable: bytes = b""  # Its name, if it is a variable.
    is_made_here: bool = True  # An eager op's variable is not, as that one is kept like any other.


def hidden_state_in(
    engine: Engine, signature: pb.Signature, inner: Sequence[pb.Node]
) -> list[HiddenState]:
    """Lists what an op reaches, by itself or through the `inner` nodes of its functions."""

    @cache
    def in_kernel(loss: Loss) -> HiddenState:
        attrs = pb.Signature(op=signature.op, attrs=signature.attrs)
        return HiddenState(_key(b"kernel", attrs.SerializeToString(deterministic=True)), loss)

    found = []
    nodes: list[Node] = [signature, *inner]
    for node in nodes:
        if (definition := engine.catalog.registered.get(node.op)) is None:
            continue
        name, is_inner = _name_of(node), node is not signature
        if node.op == VARIABLE:
            if name:
                found.append(HiddenState(_key(b"variable", name), _VARIABLE, name, is_inner))
        elif any(attr.name == "shared_name" for attr in definition.attr):
            # A store that has no handle, such as a map of sparse tensors, may have an empty name.
            if name or not makes_resource(engine, node.op):
                found.append(HiddenState(_key(b"name", name), _OBJECT))
            elif is_inner:  # It lasts from one call to the next.
                found.append(in_kernel(_OBJECT))
        elif _LEARNING_OPS.fullmatch(node.op):
            found.append(in_kernel(_COUNTS))
        elif definition.is_stateful and _has_seed(node):
            found.append(in_kernel(_SEQUENCE))
    return list(dict.fromkeys(found))


def has_hidden_state(function: Function) -> bool:
    """Whether a function from TensorFlow may have any. Of its nodes, only the ops are at hand."""
    return function.has_seeded_op or any(map(_STATE_OPS.search, function.call().ops))


def _key(kind: bytes, content: bytes) -> bytes:
    return hashlib.sha256(kind + b"/" + content).digest()[:16]


def _name_of(node: Node) -> bytes:
    names = (name for each in node.attrs if each.name == "shared_name" for name in each.strings)
    return next((name for name in names if name != private.ANONYMOUS_NAME), b"")


def _has_seed(node: Node) -> bool:
    return any(any(each.ints) for each in node.attrs if each.name in ("seed", "seed2"))
