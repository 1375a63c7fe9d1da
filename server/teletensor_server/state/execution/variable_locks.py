"""Keeps other clients' updates out of a function that reads a variable and then overwrites it.

TensorFlow makes each update atomic, but not `v.assign(v * 2)`: an addition between the read and
the assignment would be lost. Such a function therefore has the variable to itself, and any other
update shares it with its like. Reads take no lock.
"""

import re
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntFlag

from teletensor._wire import dtypes, worker_pb2 as pb
from teletensor._wire.errors import CancelledError
from teletensor._wire.graphs import CALL
from teletensor_server.state.memory.quotas import Contents
from teletensor_server.state.memory.slots import CancelToken


class Use(IntFlag):
    """What an op does to a variable that it is given."""

    NONE = 0
    READ = 1
    UPDATE = 2
    OVERWRITE = 4  # It is an update, too.


_READS = re.compile("ReadVariableOp|ResourceGather.*")
_INSPECTS = re.compile("VariableShape|VarIsInitializedOp|IdentityN?")
_OVERWRITES = re.compile("AssignVariableOp|ResourceScatter(Nd)?Update")
_EXCLUSIVE = Use.READ | Use.OVERWRITE


def _use_by(op: str) -> Use:
    if _READS.fullmatch(op):
        return Use.READ
    if op == "ResourceStridedSliceAssign":  # It takes no lock, and crashes beside an update.
        return _EXCLUSIVE | Use.UPDATE
    if _OVERWRITES.fullmatch(op):
        return Use.UPDATE | Use.OVERWRITE
    return Use.NONE if _INSPECTS.fullmatch(op) else Use.UPDATE


def uses_of(signature: pb.Signature) -> list[Use]:
    """For each input of an op, what it does to it if that is a variable."""
    functions = [each for attr in signature.attrs for each in attr.funcs]
    if signature.op == CALL and functions:
        return _uses_in(functions[0])
    return [_use_by(signature.op)] * signature.inputs


def _uses_in(graph: pb.Graph) -> list[Use]:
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
    functions = [each for attr in node.attrs for each in attr.funcs]
    for function in functions:
        # A branch's arguments are the last inputs, after its condition.
        yield from zip(reversed(node.inputs), reversed(_uses_in(function)), strict=False)
    if not functions:
        yield from ((value, _use_by(node.op)) for value in node.inputs)


class VariableLocks:
    """All of an op's variables are taken at once, so no two ops can wait for each other."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._sharers: Counter[Contents] = Counter()
        self._owned: set[Contents] = set()
        # Oldest first. An op lets those before it go ahead, or updates could starve a function.
        self._waiting: list[_Claim] = []

    @contextmanager
    def holding(self, uses: Sequence[tuple[Contents, int]], token: CancelToken) -> Iterator[None]:
        claim = _Claim(uses)
        with token.interrupting(self._wake), self._changed:
            self._waiting.append(claim)
            self._changed.wait_for(lambda: token.cancelled or self._is_free(claim))
            self._waiting.remove(claim)
            self._changed.notify_all()
            if token.cancelled:
                raise CancelledError("cancelled")
            self._sharers.update(claim.shared)
            self._owned |= claim.owned
        try:
            yield
        finally:
            with self._changed:
                self._sharers -= Counter(claim.shared)
                self._owned -= claim.owned
                self._changed.notify_all()

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _is_free(self, claim: "_Claim") -> bool:
        earlier = self._waiting[: self._waiting.index(claim)]
        return not (
            claim.conflicts(self._owned, set(self._sharers))
            or any(claim.conflicts(each.owned, each.shared) for each in earlier)
        )


class _Claim:
    def __init__(self, uses: Sequence[tuple[Contents, int]]) -> None:
        total: dict[Contents, Use] = {}
        for variable, use in uses:  # One variable may be several arguments.
            total[variable] = total.get(variable, Use.NONE) | use
        self.owned = {each for each, use in total.items() if _EXCLUSIVE in use}
        self.shared = {each for each, use in total.items() if Use.UPDATE in use} - self.owned

    def conflicts(self, owned: set[Contents], shared: set[Contents]) -> bool:
        return bool(self.owned & (owned | shared) or self.shared & owned)


locks = VariableLocks()  # Variables are shared among all of the process's contexts.
