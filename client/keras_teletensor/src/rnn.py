"""Recurrent layers' loops."""

from collections.abc import Callable, Sequence
from inspect import isfunction
from typing import Any, NoReturn

from keras.src import tree
from keras.src.backend.common import StatelessScope

import teletensor as tt
from keras_teletensor.src.layer import running_layer
from keras_teletensor.src.tensors import as_tensors, cast
from teletensor import Tensor

Step = Callable[[Any, Any], tuple[Any, Any]]


def _where(is_live: Tensor, new: Any, old: Any) -> Any:
    """Takes each example's part of a nest from `new` if its step is live, and else from `old`."""

    def choose(a: Tensor, b: Any) -> Any:
        return tt.where(is_live[(..., *[None] * (a.ndim - is_live.ndim))], a, b)

    return tree.pack_sequence_as(new, list(map(choose, tree.flatten(new), tree.flatten(old))))


def _unrolled(step: Step, carry: Any, xs: Any) -> tuple[Any, Any]:
    """Does as `tt.scan`, with the ops of every turn spelled out."""
    columns = [tt.unstack(each) for each in tree.flatten(xs)]
    ys = []
    for rows in zip(*columns, strict=True):
        carry, y = step(carry, tree.pack_sequence_as(xs, list(rows)))
        ys.append(y)
    return carry, tree.map_structure(lambda *rows: tt.stack(rows), *ys)


def _updates_variables(step: Step, carry: Any, xs: Any) -> bool:
    """Whether a step assigns to a variable, as one with a `Dropout` layer does to its seed."""
    with StatelessScope() as scope:
        step(carry, tree.map_structure(lambda x: tt.zeros(x.shape[1:], x.dtype), xs))
    return bool(scope.state_mapping)


def rnn(
    step_function: Callable[..., Any],
    inputs: Any,
    initial_states: Any,
    go_backwards: bool = False,
    mask: Any = None,
    constants: Sequence[Any] | None = None,
    unroll: bool = False,
    input_length: int | None = None,
    time_major: bool = False,
    zero_output_for_mask: bool = False,
    return_all_outputs: bool = True,
) -> tuple[Any, Any, Any]:
    """Returns the last output, all the outputs in the order that they came, and the last states."""

    def by_time(x: Tensor) -> Tensor:
        x = x if time_major else tt.swapaxes(x, 0, 1)
        return x[::-1] if go_backwards else x

    def step(states: Any, row: Any) -> tuple[Any, Any]:
        given = states if constants is None else (*states, *constants)
        output, after = as_tensors(step_function(row[0], given))
        after = tree.pack_sequence_as(states, tree.flatten(after))
        # A state keeps its dtype, which under mixed precision may not be the cell's.
        after = tree.map_structure(lambda new, old: cast(new, old.dtype), after, states)
        return after if mask is None else _where(row[1], after, states), output

    xs = [tree.map_structure(by_time, as_tensors(inputs))]
    if mask is not None:
        xs.append(by_time(cast(mask, "bool")))
    states = as_tensors(initial_states)
    # The gradient of a traced loop runs it again, which would repeat a cell's updates.
    unroll = unroll or _updates_variables(step, states, xs)
    loop: Callable[..., Any] = _unrolled if unroll else tt.scan
    states, outputs = loop(step, states, xs)
    if mask is not None:
        outputs = tree.map_structure(lambda y: _masked(y, xs[1], zero_output_for_mask), outputs)
    last = tree.map_structure(lambda y: y[-1], outputs)
    outputs = tree.map_structure(lambda y: y if return_all_outputs else y[-1:], outputs)
    return (
        last,
        tree.map_structure(lambda y: y if time_major else y.swapaxes(0, 1), outputs),
        states,
    )


def _masked(outputs: Tensor, is_live: Tensor, with_zeros: bool) -> Any:
    """Replaces the output of each masked step with zeros, or with that of the last live step."""
    if with_zeros:
        return _where(is_live, outputs, 0)
    is_live = tt.reshape(is_live, outputs.shape[:2])
    steps, examples = (tt.arange(size) for size in is_live.shape)
    latest = tt.maximum.accumulate(tt.where(is_live, steps[:, None], -1), axis=0)
    return _where(latest >= 0, outputs[latest, examples], 0)


def _fused(
    function: Callable[..., Any],
    inputs: Any,
    state: Any,
    mask: Any,
    *,
    kernel: Any,
    recurrent_kernel: Any,
    bias: Any,
    activation: Any,
    recurrent_activation: Any,
    return_sequences: bool = False,
    go_backwards: bool = False,
    unroll: bool = False,
    reset_after: bool = True,
) -> tuple[Any, Any, Any]:
    """Gives what `rnn` would, by `tt.nn.lstm` or `tt.nn.gru`. Keras falls back if it raises."""
    layer = running_layer.get()  # Keras does not pass on what a masked step is to output.
    is_known = getattr(getattr(layer, "cell", None), "recurrent_kernel", None) is recurrent_kernel
    has_weights = not (isfunction(activation) and isfunction(recurrent_activation))
    if unroll or has_weights or not (is_known and reset_after):
        raise NotImplementedError
    x, mask, *weights = as_tensors([inputs, mask, kernel, recurrent_kernel, bias])
    if go_backwards:
        x, mask = x[:, ::-1], None if mask is None else mask[:, ::-1]
    activations = {"activation": activation, "recurrent_activation": recurrent_activation}
    outputs, states = function(x, *weights, as_tensors(state), mask=mask, **activations)
    if mask is not None:
        # A masked step has repeated the state, and before the first live one there is no output.
        is_shown = mask if layer.zero_output_for_mask else tt.cumsum(mask, 1)
        outputs = _where(cast(is_shown, "bool"), outputs, 0)
    return outputs[:, -1], outputs if return_sequences else outputs[:, -1:], tree.flatten(states)


def lstm(inputs: Any, initial_state_h: Any, initial_state_c: Any, mask: Any, **options: Any) -> Any:
    return _fused(tt.nn.lstm, inputs, (initial_state_h, initial_state_c), mask, **options)


def gru(inputs: Any, initial_state: Any, mask: Any, **options: Any) -> Any:
    return _fused(tt.nn.gru, inputs, initial_state, mask, **options)


def _one_direction_at_a_time(*_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError


bidirectional_lstm = bidirectional_gru = _one_direction_at_a_time


def cudnn_ok(*_: Any, **__: Any) -> bool:
    return False
