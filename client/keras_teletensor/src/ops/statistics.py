"""Moments, batch normalization and attention."""

from typing import Any

import teletensor as tt
from keras_teletensor.src.tensors import (
    as_tensors,
    cast,
    floats,
    promoted_tensors,
    remote,
    widened,
)
from teletensor import Tensor


def moments(
    x: Any, axes: Any, keepdims: bool = False, synchronized: bool = False
) -> tuple[Tensor, Tensor]:
    """On a mesh the whole batch is one tensor, so its moments are always synchronized."""
    given = floats(x)
    x = widened(given)
    mean = tt.mean(x, axes, keepdims=True)
    # The mean's share of the variance's gradient is 0.
    variance = tt.mean(tt.square(x - tt.stop_gradient(mean)), axes, keepdims=keepdims)
    mean = tt.reshape(mean, variance.shape)
    if given.dtype == tt.float16:
        most = float(tt.finfo(tt.float16).max)
        mean, variance = tt.clip(mean, -most, most), tt.minimum(variance, most)
    return cast(mean, given.dtype), cast(variance, given.dtype)


def batch_normalization(
    x: Any,
    mean: Any,
    variance: Any,
    axis: int,
    offset: Any = None,
    scale: Any = None,
    epsilon: float = 1e-3,
) -> Tensor:
    x, *others = as_tensors([x, mean, variance, scale, offset])
    return tt.nn.batch_norm(x, *others, axis=axis, eps=epsilon)


def dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    scale: Any = None,
    is_causal: bool = False,
    flash_attention: bool | None = None,
    attn_logits_soft_cap: float | None = None,
) -> Tensor:
    if flash_attention:
        raise ValueError("Flash attention is not supported on the teletensor backend")
    query, key, value = promoted_tensors(query, key, value)
    if query.ndim != 4:
        raise ValueError(f"`dot_product_attention` only supports 4D inputs, not {query.shape}")
    return tt.nn.attention(
        query,
        key,
        value,
        mask=None if mask is None else cast(mask, "bool"),
        bias=remote(bias),
        causal=is_causal,
        scale=remote(scale),
    )


__all__ = [
    "batch_normalization",
    "dot_product_attention",
    "moments",
]
