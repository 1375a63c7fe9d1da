"""Picks what runs an op on a mesh: its rule, a copy, or a fallback."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

from teletensor._core.signature import Signature
from teletensor._core.tensor import Tensor, wrap
from teletensor._sharding import rules as rules
from teletensor._sharding.calls import RULES, Call, Rule
from teletensor._sharding.fallback import everywhere, for_all, once, sole_rank
from teletensor._sharding.parts import is_split, ordinary
from teletensor._sharding.resharding import retiled
from teletensor._sharding.tilings import ShardedHandle, Target
from teletensor._wire import dtypes
from teletensor._wire.attrs import FunctionAttr
from teletensor._wire.protocol import is_native

# These must run once even if nothing is split, or the replicas could differ: random ops, and those
# whose vectors' signs may depend on the machine.
_NOT_REPEATABLE = re.compile(
    r"Random|Multinomial|(Parameterized)?TruncatedNormal|Timestamp|Print"
    r"|.*CandidateSampler|Svd|Qr|Eig|SelfAdjointEig"
)
NO_RULE = Rule(once)


def calls_function(signature: Signature) -> bool:
    """Whether an op holds a function, as a branch, a loop or a call does."""
    return any(isinstance(attr, FunctionAttr) for attr in signature.attrs.values())


def apply_rule(call: Call) -> list[ShardedHandle]:
    """Runs an op on a mesh, and returns its outputs."""
    made = _choose(call)(call)
    return [cast(ShardedHandle, x._handle) for x in ([made] if isinstance(made, Tensor) else made)]


def _choose(call: Call) -> Callable[[Call], Tensor | Sequence[Tensor]]:
    """Picks the function that runs an op."""
    if call.signature.copies:
        return _copy
    found = RULES.get(call.op, NO_RULE)
    has_split = any(map(is_split, call.inputs))
    if not (has_split or is_native(call.op)) and (rank := sole_rank(call)) is not None:
        return partial(for_all, rank=rank)
    call.inputs = list(map(ordinary, call.inputs))
    if has_split:
        return found.run
    shapes = [x._handle.shape for x in call.inputs]
    if found.always and all(each is not None and None not in each for each in shapes):
        return found.run
    takes_resource = any(x.dtype is dtypes.resource for x in call.inputs)
    may_differ = _NOT_REPEATABLE.match(call.op) or calls_function(call.signature)
    return once if may_differ and not takes_resource else everywhere


def _copy(call: Call) -> Tensor:
    """The rule of `to_device`. A tensor that is on the mesh already keeps its layout there."""
    (x,), target = call.inputs, call.target
    if x.device is target:
        return wrap(_twin(x._handle))
    tiling = cast(Target, target._as_target())._tiling_for(x.shape, x.dtype)
    return wrap(_twin(retiled(x, tiling)._handle))


def _twin(handle: Any) -> ShardedHandle:
    """Returns another handle with the same parts, which a tape can tell from the first."""
    return ShardedHandle(handle.home, handle.parts, handle.dtype, handle.shape)
