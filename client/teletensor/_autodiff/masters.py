"""Updating a 16-bit variable through its master: a float32 copy that keeps what rounding loses.

The bfloat16 number below 1 is 0.996, so a step of 0.001 taken on the variable would never move it.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from teletensor._array.rules.ops import cast, constant, known_shape, op
from teletensor._array.variable import Variable
from teletensor._core.tensor import Tensor


@contextmanager
def update_through_master(variable: Variable, master: Variable) -> Iterator[Variable]:
    """Gives `master` for a block to update, and then sets `variable` to its rounded value.

    An element of the master counts only while it rounds to the variable's. Any other is new, or the
    variable has been written from outside, so it starts from the variable's value.
    """
    before, kept = variable.read_value(), master.read_value()
    in_step = cast(kept, variable.dtype) == before
    master.assign(_select(in_step, kept, cast(before, master.dtype)))
    yield master
    after = cast(master.read_value(), variable.dtype)
    # Adding keeps what another client adds meanwhile, where assigning would not. The difference of
    # two numbers is rounded if they are far apart, and a second one makes up for that exactly.
    jump = _difference(after, before)
    variable.assign_add(jump)
    variable.assign_add(_difference(after, before + jump))


def _difference(a: Tensor, b: Tensor) -> Tensor:
    """Returns `a - b`, but 0 for equal infinities."""
    return _select(a == b, constant(0, a.dtype), a - b)


def _select(condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    return op("SelectV2", condition, if_true, if_false, shape=known_shape(if_false))
