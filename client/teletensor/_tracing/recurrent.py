"""`tt.nn.lstm` and `tt.nn.gru`, with Keras's order of gates. They are here as they need `scan`.

All that does not depend on the last step is done for every step at once, outside the loop: the
inputs' product with the kernel, and the weights' gradients. So a step has one product each way,
where the gradient of a plain `scan` would have several.
"""

from collections.abc import Callable
from typing import Any

from teletensor._array import elementwise as xp
from teletensor._array.joining import concat
from teletensor._array.linalg.contractions import einsum
from teletensor._array.nn.activations import real_float, sigmoid
from teletensor._array.rules.broadcasting import select
from teletensor._array.rules.conversion import as_tensor
from teletensor._array.rules.ops import axis_operand, cast, composite, known_shape, ops
from teletensor._array.rules.shapes import incompatible
from teletensor._array.rules.sizes import filled, moved, sizes, static, with_axis
from teletensor._autodiff.functional import vjp
from teletensor._autodiff.rules import custom_gradient
from teletensor._core.tensor import Tensor
from teletensor._tracing.loops import scan
from teletensor._tracing.turns import Tensors
from teletensor._wire import dtypes
from teletensor._wire.errors import InvalidArgumentError

Activation = Callable[[Tensor], Tensor]
# From the gates' inputs, any further inputs and the states, to the next states. The first state is
# the output. It is elementwise.
Cell = Callable[[Tensor, Tensors, Tensors], Tensors]


def _gates(x: Tensor, count: int) -> Tensors:
    """Cuts the last axis into `count` equal parts."""
    *others, width = sizes(x)
    shapes = [static([*others, width // count])] * count
    return ops("Split", axis_operand(len(others)), x, shapes=shapes, num_split=count)


def _recur(
    cell: Cell, offsets: Tensor, extras: Tensors, states: Tensors, weights: Tensor, mask: Any
) -> tuple[Tensor, Tensors]:
    """Runs a cell whose gates' inputs are `output @ weights + offsets[step]`. Time is axis 0."""

    def advance(gates: Tensor, extra: Tensors, before: Tensors, is_live: Any) -> Tensors:
        after = cell(gates, extra, before)
        if is_live is None:
            return after
        return [select(is_live, new, old) for new, old in zip(after, before, strict=True)]

    @custom_gradient
    def run(offsets: Tensor, extras: Tensors, states: Tensors, weights: Tensor) -> Any:
        def step(before: Tensors, row: Any) -> Any:
            offset, extra, is_live = row
            gates = before[0] @ weights + offset
            after = advance(gates, extra, before, is_live)
            return after, (after[0], gates, before)

        last, (outputs, gates, befores) = scan(step, states, (offsets, extras, mask))

        transposed = moved(weights, 0, 1)

        def step_back(of_after: Tensors, row: Any) -> Any:
            of_output, *inputs, is_live = row
            _, pullback = vjp(lambda *given: advance(*given, is_live), *inputs)  # type: ignore[call-arg]
            of_gates, of_extra, of_before = pullback([of_after[0] + of_output, *of_after[1:]])
            of_before[0] = of_before[0] + of_gates @ transposed
            return of_before, (of_gates, of_extra)

        def gradient(of_outputs: Tensor, *of_last: Tensor) -> Any:
            rows = of_outputs, gates, extras, befores, mask
            of_states, (of_gates, of_extras) = scan(step_back, list(of_last), rows, reverse=True)
            return of_gates, of_extras, of_states, einsum("tbh,tbg->hg", befores[0], of_gates)

        return (outputs, last), gradient

    outputs, last = run(offsets, extras, states, weights)
    return moved(outputs, 0, 1), last


class _Arguments:
    """A recurrent function's arguments, checked, in the dtype of `x` and with time as axis 0."""

    def __init__(
        self, name: str, gates: int, x: Any, kernel: Any, recurrent_kernel: Any, mask: Any
    ) -> None:
        self._name, self._x = name, real_float(name, x)
        if self._x.ndim != 3:
            raise InvalidArgumentError(
                f"{name}: needs the three axes (batch, time, features), not {known_shape(self._x)}"
            )
        self._batch, steps, features = sizes(self._x)
        self.units = sizes(as_tensor(recurrent_kernel))[0]
        width = gates * self.units
        self.weights = self.checked("recurrent_kernel", recurrent_kernel, self.units, width)
        self.projected = moved(self._x, 1, 0) @ self.checked("kernel", kernel, features, width)
        self.mask = None
        if mask is not None:
            flags = cast(self.checked("mask", mask, self._batch, steps), dtypes.bool)
            self.mask = with_axis(moved(flags, 1, 0), 2)

    def checked(self, what: str, value: Any, *dims: Any) -> Tensor:
        """Converts an argument that must have the sizes `dims`. None gives zeros."""
        if value is None:
            return filled(dims, 0, self._x.dtype)
        given = cast(as_tensor(value), self._x.dtype)
        if incompatible(known_shape(given), static(dims)):
            raise InvalidArgumentError(
                f"{self._name}: {what} has shape {known_shape(given)}, and needs {static(dims)}"
            )
        return given

    def state(self, value: Any) -> Tensor:
        return self.checked("a state", value, self._batch, self.units)


@composite
def lstm(
    x: Tensor,
    kernel: Tensor,
    recurrent_kernel: Tensor,
    /,
    bias: Any = None,
    state: Any = (None, None),
    *,
    mask: Any = None,
    activation: Activation = xp.tanh,
    recurrent_activation: Activation = sigmoid,
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Runs an LSTM over (batch, time, features). Returns each step's output, and the last state.

    The kernels are (features, 4 * units) and (units, 4 * units), for the input, forget, cell and
    output gates. A state is the pair of the output and the cell, and starts as zeros. Where
    `mask`, which is (batch, time), is false, the state stays as it is.
    """
    given = _Arguments("lstm", 4, x, kernel, recurrent_kernel, mask)

    def cell(gates: Tensor, _: Tensors, before: Tensors) -> Tensors:
        admit, keep, candidate, emit = _gates(gates, 4)
        memory = recurrent_activation(keep) * before[1]
        memory = memory + recurrent_activation(admit) * activation(candidate)
        return [recurrent_activation(emit) * activation(memory), memory]

    offsets = given.projected + given.checked("bias", bias, 4 * given.units)
    states = list(map(given.state, state))
    outputs, (output, memory) = _recur(cell, offsets, [], states, given.weights, given.mask)
    return outputs, (output, memory)


@composite
def gru(
    x: Tensor,
    kernel: Tensor,
    recurrent_kernel: Tensor,
    /,
    bias: Any = None,
    state: Any = None,
    *,
    mask: Any = None,
    activation: Activation = xp.tanh,
    recurrent_activation: Activation = sigmoid,
) -> tuple[Tensor, Tensor]:
    """Does as `lstm`, for a GRU, whose state is its output.

    The kernels have the update, reset and candidate gates. `bias` is (2, 3 * units), with a row for
    each kernel, since the reset gate is applied after the product.
    """
    given = _Arguments("gru", 3, x, kernel, recurrent_kernel, mask)

    def cell(gates: Tensor, extra: Tensors, before: Tensors) -> Tensors:
        update, reset, recalled = _gates(gates, 3)
        candidate = activation(extra[0] + recurrent_activation(reset) * recalled)
        share = recurrent_activation(update)
        return [share * before[0] + (1 - share) * candidate]

    biases = given.checked("bias", bias, 2, 3 * given.units)
    update, reset, fresh = _gates(given.projected + biases[0], 3)
    offsets = concat([update, reset, filled(sizes(fresh), 0, fresh.dtype)], axis=-1) + biases[1]
    outputs, (last,) = _recur(
        cell, offsets, [fresh], [given.state(state)], given.weights, given.mask
    )
    return outputs, last


__all__ = ["gru", "lstm"]
