"""Connectionist temporal classification: its loss, and decoding."""

from typing import Any

from keras.src.backend.common import (
    result_type,
)

import teletensor as tt
from keras_teletensor.src.tensors import (
    cast,
    convert_to_tensor,
)
from teletensor import Tensor

_IMPOSSIBLE = -1e5  # A log-probability. An infinite one would make NaNs of gradients.


def _as_logits(x: Any) -> Tensor:
    x = convert_to_tensor(x)
    return cast(x, result_type(x.dtype, "float32"))


def _delayed(x: Tensor, places: int, filler: Any) -> Tensor:
    """Moves each row's elements to the right."""
    return tt.pad(x, [(0, 0), (places, 0)], constant_values=filler)[:, : x.shape[1]]


def ctc_loss(
    target: Any, output: Any, target_length: Any, output_length: Any, mask_index: int = 0
) -> Tensor:
    """Runs the forward algorithm, whose states are the labels with a blank around each."""
    labels, logs = cast(target, "int64"), tt.nn.log_softmax(_as_logits(output))
    batch, frames, classes = logs.shape
    lengths, blank = cast(target_length, "int64")[:, None], mask_index % classes
    states = tt.full((batch, 2 * labels.shape[1] + 1), blank, "int64")
    states[:, 1::2] = tt.where(tt.arange(labels.shape[1]) < lengths, labels, blank)
    may_skip = states != _delayed(states, 2, -1)  # A blank, or a repeated label, may not.

    def advance(paths: Tensor, frame: tuple[Tensor, Tensor]) -> tuple[Tensor, None]:
        emitted, is_live = frame
        skipping = tt.where(may_skip, _delayed(paths, 2, _IMPOSSIBLE), _IMPOSSIBLE)
        arrivals = tt.stack([paths, _delayed(paths, 1, _IMPOSSIBLE), skipping])
        return tt.where(is_live, tt.special.logsumexp(arrivals, 0) + emitted, paths), None

    emissions = tt.moveaxis(tt.take_along_axis(logs, states[:, None, :], -1), 1, 0)
    is_live = tt.arange(frames)[:, None, None] < cast(output_length, "int64")[:, None]
    places = tt.broadcast_to(tt.arange(states.shape[1]), states.shape)
    paths, _ = tt.scan(advance, cast(places > 0, logs.dtype) * _IMPOSSIBLE, (emissions, is_live))
    is_end = (places == 2 * lengths) | (places == 2 * lengths - 1)
    return -tt.special.logsumexp(tt.where(is_end, paths, _IMPOSSIBLE), -1)


def _greedy(logits: Tensor, lengths: Tensor, merge_repeated: bool, blank: int) -> Any:
    best, is_live = tt.argmax(logits, -1), tt.arange(logits.shape[1]) < lengths[:, None]
    is_kept = is_live & (best != blank)
    if merge_repeated:
        is_kept = is_kept & (best != _delayed(best, 1, blank))
    labels = tt.take_along_axis(tt.where(is_kept, best, -1), tt.argsort(~is_kept), -1)
    scores = -tt.sum(tt.where(is_live, tt.max(logits, -1), 0), -1, keepdims=True)
    return cast(labels[None], "int32"), scores


def _beam_search(logits: Tensor, lengths: Tensor, width: int, paths: int, blank: int) -> Any:
    # The kernel's blank is the last class.
    classes = tt.asarray([*(n for n in range(logits.shape[-1]) if n != blank), blank])
    found = tt.raw_ops.CTCBeamSearchDecoder(
        inputs=tt.moveaxis(tt.take(logits, classes, -1), 1, 0),
        sequence_length=lengths,
        beam_width=width,
        top_paths=paths,
        merge_repeated=False,
    )
    labels = tt.full((paths, *logits.shape[:2]), -1, "int32")
    for path, (places, values) in enumerate(zip(found[0], found[1], strict=True)):
        labels[path, places[:, 0], places[:, 1]] = cast(classes[values], "int32")
    return labels, tt.reshape(found.log_probability, (logits.shape[0], paths))


def ctc_decode(
    inputs: Any,
    sequence_lengths: Any,
    strategy: str = "greedy",
    beam_width: int = 100,
    top_paths: int = 1,
    merge_repeated: bool = True,
    mask_index: int | None = 0,
) -> Any:
    logits, lengths = _as_logits(inputs), cast(sequence_lengths, "int32")
    blank = (-1 if mask_index is None else mask_index) % logits.shape[-1]
    if strategy == "greedy":
        return _greedy(logits, lengths, merge_repeated, blank)
    if strategy == "beam_search":
        return _beam_search(logits, lengths, beam_width, top_paths, blank)
    raise ValueError(f"Invalid strategy {strategy}. It is 'greedy' or 'beam_search'")


__all__ = [
    "ctc_decode",
    "ctc_loss",
]
