"""`v[key] += x` on a variable that other clients update too, as one atomic step.

Python runs that statement as three calls: a read, an in-place operator, and a store. Storing what
was read would undo the updates that came in between. So each call leaves a note on its result, and
a store that finds its own statement's note repeats the operator on the variable's latest value.
"""

from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

from teletensor._core.callers import program_frame
from teletensor._core.tensor import Tensor


class Statement(NamedTuple):
    variable: Tensor
    key: Any
    line: tuple[CodeType, int]
    operate: Callable[[Tensor], Tensor] | None = None


def _line() -> tuple[CodeType, int]:
    frame = program_frame(1)
    return frame.f_code, frame.f_lineno


def note_read(part: Tensor, variable: Tensor, key: Any) -> None:
    part._statement = Statement(variable, key, _line())


def note_operator(part: Tensor, result: Tensor, operate: Callable[[Tensor], Tensor]) -> None:
    """Call it for a `part` that has a note."""
    statement: Statement = part._statement
    del part._statement
    if statement.operate is None and statement.line == _line():
        result._statement = statement._replace(operate=operate)


def operator_before(variable: Tensor, key: Any, value: Any) -> Callable[[Tensor], Tensor] | None:
    """What made `value` of `variable[key]`, if storing it ends an augmented assignment."""
    statement: Statement | None = getattr(value, "_statement", None)
    if statement is None or statement.variable is not variable or statement.key is not key:
        return None
    del value._statement
    return statement.operate if statement.line == _line() else None
