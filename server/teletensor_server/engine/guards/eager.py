"""Checks the arguments of an op that runs by itself, outside any graph."""

from collections.abc import Sequence
from typing import Any

from teletensor_server.engine.guards import handles, table
from teletensor_server.engine.guards.finder import Guards
from teletensor_server.engine.private import EagerTensor, Runtime


def has_checks(op: str) -> bool:
    """Returns whether any condition may apply to `op`."""
    return bool(table.conditions_of(op) or handles.check_for(op))


class EagerChecks:
    """The checks of the NodeDef `node`. If only attrs have conditions, making this checks them."""

    def __init__(self, guards: Guards, runtime: Runtime, node: Any) -> None:
        self._runtime, self._guard = runtime, guards.eager(node)
        self._of_handles = handles.check_for(node.op)
        self._opaque = [n for n, code in enumerate(self._guard.types) if code in handles.OPAQUE]
        self._of_tensors = bool(self._guard.measures or self._guard.reads)
        if not self._of_tensors:
            self._guard.check({}, {})

    @property
    def looks_at_inputs(self) -> bool:
        """Whether `run` has anything to check."""
        return self._of_tensors or self._of_handles is not None

    def bytes_needed(self, inputs: Sequence[EagerTensor]) -> int:
        """Returns the bytes that the op is known to take. It checks all but the handles."""
        return self._guard.check_tensors(self._runtime, inputs) if self._of_tensors else 0

    def run(self, inputs: Sequence[EagerTensor]) -> None:
        """Raises unless the op may run on `inputs`."""
        self.bytes_needed(inputs)
        if self._of_handles is not None:
            self._of_handles(self._runtime, self._guard.attrs, [inputs[n] for n in self._opaque])
