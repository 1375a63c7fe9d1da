"""The checks before an op that runs by itself."""

from collections.abc import Sequence
from typing import Any

from teletensor_server.engine.guards import handles, table
from teletensor_server.engine.guards.finder import Guards
from teletensor_server.engine.private import EagerTensor, Runtime


def has_checks(op: str) -> bool:
    return bool(table.conditions_of(op) or handles.check_for(op))


class EagerChecks:
    """Making this checks the attrs of the NodeDef `node`. It is true if inputs need checking."""

    def __init__(self, guards: Guards, runtime: Runtime, node: Any) -> None:
        self._runtime, self._guard = runtime, guards.alone(node)
        self._of_handles = handles.check_for(node.op)
        self._opaque = [n for n, code in enumerate(self._guard.types) if code in handles.OPAQUE]
        self._of_tensors = bool(self._guard.measures or self._guard.reads)
        if not self._of_tensors:
            self._guard.check({}, {})

    def __bool__(self) -> bool:
        return self._of_tensors or self._of_handles is not None

    def bytes_needed(self, inputs: Sequence[EagerTensor]) -> int:
        """Raises as `run` does, but looks at no handle."""
        return self._guard.check_tensors(self._runtime, inputs) if self._of_tensors else 0

    def run(self, inputs: Sequence[EagerTensor]) -> None:
        self.bytes_needed(inputs)
        if self._of_handles is not None:
            self._of_handles(self._runtime, self._guard.attrs, [inputs[n] for n in self._opaque])
