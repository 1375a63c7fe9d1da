"""Recognises `x[key] += y` as one statement.

Python runs it as three calls: a read, an in-place operator, and a store. Each leaves a note on its
result, so that the store can tell that it ends such a statement. That matters in two ways:

- The right-hand side is `y`. If the read or the operator fails, the write is undone like any other.
- On a shared variable, storing what was read would undo the updates that came in between. So the
  operator is repeated on the latest value, in one atomic step.
"""

from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

from teletensor._core.callers import calling_frame
from teletensor._core.tensor import Tensor


class Statement(NamedTuple):
    """The note on a tensor that may be a step of `x[key] += y`."""

    target: int  # The id of `x`, which the statement keeps alive. A note must not do that.
    key: int  # Likewise.
    line: tuple[CodeType, int]
    operate: Callable[[Tensor], Tensor] | None = None  # Applies the operator, once it is known.
    operand: Any = None  # `y`.


def _program_line() -> tuple[CodeType, int]:
    frame = calling_frame(1)
    return frame.f_code, frame.f_lineno


def note_read(part: Tensor, x: Tensor, key: Any) -> None:
    """Notes on `part` that it was read as `x[key]`, which may be the first step of a statement."""
    part._statement = Statement(id(x), id(key), _program_line())


def note_operator(
    part: Tensor, result: Tensor, operate: Callable[[Tensor], Tensor], operand: Any
) -> None:
    """Moves the note from `part` to the `result` of an in-place operator on the same line.

    `part` must have had a note.
    """
    statement: Statement | None = part._statement
    part._statement = None
    if statement is not None and statement.operate is None and statement.line == _program_line():
        result._statement = statement._replace(operate=operate, operand=operand)


def statement_ended_by(x: Tensor, key: Any, value: Any) -> Statement | None:
    """Returns the statement whose last step is `x[key] = value`, or None for a plain store."""
    statement: Statement | None = getattr(value, "_statement", None)
    if statement is None or statement.operate is None:
        return None
    value._statement = None
    is_same = (statement.target, statement.key, statement.line) == (id(x), id(key), _program_line())
    return statement if is_same else None
