"""The loop behind `fori_loop` and `scan`, on flat lists of tensors.

It counts from `lower` up to `upper`, or down. Each turn takes the count, the *carry* and one row of
each of `xs`, and gives the next carry and one row of each of `ys`. Eagerly the client drives it. In
a trace it is one op, a call of a function that holds a `While`, so that it has a gradient of its
own and can be replayed as a whole.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from teletensor._array.dynamic_slices import Part
from teletensor._array.pieces import joined, split
from teletensor._array.positions import limits, position
from teletensor._array.rules.conversion import asarray
from teletensor._array.rules.ops import cast, constant, goes_to_xla, ints, known_shape, op, ops
from teletensor._array.rules.shapes import is_partly_unknown
from teletensor._array.rules.sizes import Size, filled, larger, reshaped, scalar, static, with_axis
from teletensor._array.slicing import gathered
from teletensor._array.updates import scattered
from teletensor._core import formulas
from teletensor._core.device import Device
from teletensor._core.dispatch import dispatch
from teletensor._core.handle import Handle
from teletensor._core.placement import place
from teletensor._core.scope import current_scope, scoped
from teletensor._core.signature import Signature
from teletensor._core.tensor import Tensor, snapshot, wrap
from teletensor._tracing import counted_gradients
from teletensor._tracing.control import while_loop
from teletensor._tracing.program import CONTROL_OPS, Program, free_handles, subprograms
from teletensor._tracing.trace import SymbolOwner, Trace, current_trace
from teletensor._tracing.turns import Step, Tensors, Turn
from teletensor._wire import dtypes
from teletensor._wire.attrs import FunctionAttr
from teletensor._wire.graphs import CALL

_MAX_ROWS = 4096  # The most that one op takes apart or joins.
_LONG_ROW_BYTES = 4096


@dataclass(eq=False)
class LoopProgram(Program):
    """A traced loop. It takes the two bounds, the carry, `xs` and what its turn captures."""

    turn: Turn


def run_loop(
    lower: Size, upper: Size, step: Step, carry: Tensors, xs: Tensors, *, reverse: bool = False
) -> tuple[Tensors, Tensors]:
    """Runs or traces a loop, and returns the last carry and `ys`.

    Row 0 belongs to the count `lower`, even in reverse.
    """
    trace = current_trace()
    if trace is None:
        lower, upper = operator.index(lower), operator.index(upper)
    given = [each._handle for each in (scalar(lower), scalar(upper), *carry, *xs)]
    device = place("loop", given, current_scope().device)
    counts = range(lower, upper) if {type(lower), type(upper)} == {int} else None
    if trace is None and counts:
        return _run_eagerly(counts, step, carry, xs, reverse, device)
    turn = _trace_turn(trace, (lower, upper), step, carry, xs, reverse, device)
    if counts is not None and not counts:  # It was traced only for the dtypes and shapes of `ys`.
        with scoped(device=device):
            return carry, [_no_rows(each) for each in turn.ys]
    loop = _trace_loop(trace, turn, given, device)
    made = list(map(wrap, _call(loop.attr(), [*given, *turn.captures])))
    return made[: len(carry)], made[len(carry) :]


def _run_eagerly(
    counts: range, step: Step, carry: Tensors, xs: Tensors, reverse: bool, device: Device
) -> tuple[Tensors, Tensors]:
    """Runs the loop from the client, queuing each turn's ops."""
    # Taking rows one by one would give each a gradient as large as the whole.
    columns = [_unstacked(each, len(counts)) for each in xs]
    made = []
    for count in reversed(counts) if reverse else counts:
        rows = [column.pop(-1 if reverse else 0) for column in columns]
        carry, ys = step(snapshot(asarray(count, dtypes.int64, device)), carry, rows)
        made.append(ys)
    if reverse:
        made.reverse()
    return carry, [_stacked(each) for each in zip(*made, strict=True)]


def _unstacked(x: Tensor, length: int) -> Tensors:
    """Cuts `x` into its `length` rows."""
    if length <= _MAX_ROWS:
        return ops("Unpack", x, shapes=[(known_shape(x) or ())[1:]] * length, num=length)
    lengths = [min(_MAX_ROWS, length - start) for start in range(0, length, _MAX_ROWS)]
    pieces = zip(split(x, lengths, 0)[::-1], lengths, strict=True)
    return [row for piece, rows in pieces for row in _unstacked(piece, rows)]


def _stacked(rows: Sequence[Tensor]) -> Tensor:
    """Joins rows along a new first axis."""
    dtype, shape = rows[-1].dtype, known_shape(rows[-1])
    pieces = []
    for start in range(0, len(rows), _MAX_ROWS):
        # An early row has another dtype if it was made from a Python number in the first carry.
        group = [cast(each, dtype) for each in rows[start : start + _MAX_ROWS]]
        pieces.append(op("Pack", group, shape=None if shape is None else (len(group), *shape)))
    return pieces[0] if len(pieces) == 1 else joined(pieces, 0, len(rows))


def _no_rows(row: Handle) -> Tensor:
    """Makes the empty stack of rows like `row`, for a loop with no turns."""
    return filled([0, *(size or 0 for size in row.shape or ())], 0, row.dtype)


def _trace_turn(
    parent: SymbolOwner | None,
    bounds: tuple[Size, Size],
    step: Step,
    carry: Tensors,
    xs: Tensors,
    reverse: bool,
    device: Device,
) -> Turn:
    """Traces `step` once. The count carries its limits, which can spare indices their checks."""
    trace = Trace(parent)
    count = trace.argument(device, dtypes.int64, ())
    lower, upper = bounds
    least, _ = limits(lower)
    _, most = limits(upper)
    count.formula = formulas.only(formulas.Unknown(count.ref, least, most - 1))
    carried = [trace.argument(x.device, x.dtype, known_shape(x)) for x in carry]
    rows = [trace.argument(x.device, x.dtype, (known_shape(x) or ())[1:]) for x in xs]
    with scoped(handler=trace):
        after, ys = step(wrap(count), list(map(wrap, carried)), list(map(wrap, rows)))
        results = [trace.admit(each._handle.current(), device) for each in (*after, *ys)]
    own = [count, *carried, *rows]
    captures = free_handles(trace.nodes, results, own)
    return Turn(Program([*own, *captures], trace.nodes, results), len(carry), len(xs), reverse)


def _trace_loop(
    parent: SymbolOwner | None, turn: Turn, given: list[Handle], device: Device
) -> LoopProgram:
    """Traces a `while_loop` that runs `turn` for each count, and collects the rows of `ys`."""
    trace = Trace(parent)
    arguments = [trace.argument(each.device or device, each.dtype, each.shape) for each in given]
    lower, upper = (
        wrap(symbol) if handle.value is None else int(handle.value)
        for handle, symbol in zip(given[:2], arguments, strict=False)
    )
    carry, xs, _ = turn.split(list(map(wrap, arguments[2:])))
    captures = list(map(wrap, turn.captures))
    with scoped(handler=trace, device=device):
        length = larger(upper - lower, 0)

        def advance(count: Tensor, carry: Tensors, outputs: Tensors) -> Any:
            row = count if isinstance(lower, int) and lower == 0 else count - lower
            carry, ys = turn.run(count, carry, [gathered(x, row, 0) for x in xs], captures)
            outputs = [_with_row(*each, row) for each in zip(outputs, ys, strict=True)]
            return count - 1 if turn.reverse else count + 1, carry, outputs

        def goes_on(count: Tensor, *_: Any) -> Any:
            return count >= lower if turn.reverse else count < upper

        empty = [_room_for(each, length) for each in turn.ys]
        first = upper - 1 if turn.reverse else lower
        _, carry, outputs = while_loop(goes_on, advance, (first, carry, empty))
        ys = [_finished(*each, length, turn.reverse) for each in zip(outputs, turn.ys, strict=True)]
    results = [each._handle for each in (*carry, *ys)]
    return LoopProgram([*arguments, *turn.captures], trace.nodes, results, turn)


def _needs_list(row: Handle) -> bool:
    """Whether such rows go into one of TensorFlow's lists, and not into an array."""
    if is_partly_unknown(row.shape) or row.dtype._kind in ("string", "opaque"):
        return True  # No array can be made beforehand.
    # The kernel that writes a slice copies element by element, five times as slowly as a list.
    is_long = row.dtype._kind == "float" and row.known_bytes >= _LONG_ROW_BYTES
    return is_long and not goes_to_xla() and not (row.device and row.device._is_custom)


def _room_for(row: Any, length: Size) -> Tensor:
    """Makes the array or list that will collect `length` rows like `row`."""
    if not _needs_list(row):
        return filled([length, *row.shape], 0, row.dtype)
    limit = cast(scalar(length), dtypes.int32)
    return op("EmptyTensorList", _any_shape(), limit, shape=(), element_dtype=row.dtype)


def _any_shape() -> Tensor:
    return constant(-1, dtypes.int32)


def _with_row(output: Tensor, y: Tensor, row: Tensor) -> Tensor:
    """Returns `output` with `y` as its row numbered `row`, or if it is a list, at its end."""
    if output.dtype is dtypes.variant:
        return op("TensorListPushBack", output, y, shape=())
    if 0 in (known_shape(y) or ()):
        return output
    if goes_to_xla():
        return scattered(output, reshaped(row, [1, 1]), with_axis(y, 0))
    return Part(output, (row,)).replaced(y)  # Without XLA, a scatter copies the whole tensor.


def _finished(output: Tensor, row: Handle, length: Size, reverse: bool) -> Tensor:
    """Turns the collected rows into one tensor, in the order of their counts."""
    if not _needs_list(row):
        return output
    shape = None if row.shape is None else (*static([length]), *row.shape)
    # An empty list needs to be told the shape of its rows.
    each = _any_shape() if is_partly_unknown(row.shape) else constant(row.shape, dtypes.int32)
    stack = op("TensorListStack", output, each, shape=shape, element_dtype=row.dtype)
    return op("ReverseV2", stack, ints([0]), shape=shape) if reverse else stack


def _call(function: FunctionAttr, inputs: list[Handle]) -> Sequence[Handle]:
    """Dispatches a traced loop as one op, which has the loop's gradient."""
    loop: LoopProgram = function.source
    takes = tuple(each.dtype for each in inputs)
    gives = tuple(each.dtype for each in loop.results)
    attrs: dict[str, Any] = {"Tin": takes, "Tout": gives, "f": function}
    gradient = counted_gradients.loop_gradient(run_loop, loop.turn, inputs)
    signature = Signature(CALL, attrs, len(inputs), gives, gradient=gradient)
    device = loop.nodes[-1].device
    return dispatch(signature, inputs, [each.shape for each in loop.results], device)


def _replay(signature: Signature, inputs: list[Handle]) -> Sequence[Handle]:
    """Replays a traced loop: as the same op inside a trace, or else through `run_loop`."""
    (loop,) = subprograms(signature)
    assert isinstance(loop, LoopProgram)
    # A gradient replays it with values in place of variables, and so needs another function.
    takes_the_same = tuple(each.dtype for each in inputs) == signature.attrs["Tin"]
    if current_trace() is not None and takes_the_same:
        return _call(signature.attrs["f"], inputs)  # type: ignore[arg-type]
    lower, upper, *rest = map(wrap, inputs)
    carry, xs, captures = loop.turn.split(rest)
    step = loop.turn.with_captures(captures)
    bounds = position(lower), position(upper)
    carry, ys = run_loop(*bounds, step, carry, xs, reverse=loop.turn.reverse)
    return [each._handle for each in (*carry, *ys)]


CONTROL_OPS[CALL] = _replay
