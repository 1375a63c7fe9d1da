"""Warning of writes to a traced function's arguments that change nothing."""

import warnings
from collections.abc import Sequence

from teletensor._core.handle import Handle
from teletensor._tracing.program import has_effect
from teletensor._tracing.trace import Trace


def warn_of_lost_writes(name: str, trace: Trace, results: Sequence[Handle]) -> None:
    """Warns of each write to an argument that leads to neither a result nor an effect.

    Arguments are passed by value, so the caller would see nothing of it.
    """
    if not trace.argument_writes:
        return
    needed = set(results)
    for node in reversed(trace.nodes):
        if has_effect(node) or not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
    lost = (write for write in trace.argument_writes if needed.isdisjoint(write.values))
    for file, line in dict.fromkeys((write.file, write.line) for write in lost):
        warnings.warn_explicit(
            f"the write at {file}:{line} has no effect: it changes an argument of the traced "
            f"function {name}, which the caller does not see. Use a tt.Variable, or return the "
            "new value",
            UserWarning,
            file,
            line,
        )
