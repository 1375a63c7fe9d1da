"""Scaled dot-product attention."""

from typing import Any

from teletensor._array.data_types import finfo
from teletensor._array.linalg.matmul import matmul
from teletensor._array.nn.activations import real_float, softmax
from teletensor._array.rules.broadcasting import select
from teletensor._array.rules.conversion import as_tensor
from teletensor._array.rules.ops import cast, composite, known_shape, op
from teletensor._array.rules.promotion import promoted, widened
from teletensor._array.rules.shapes import check_broadcasts_to, differ, incompatible
from teletensor._array.rules.sizes import iota, moved, reshaped, sizes, static, with_axis
from teletensor._core.tensor import Tensor
from teletensor._wire import dtypes
from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError


def _check_shapes(query: Tensor, key: Tensor, value: Tensor) -> None:
    q, k, v = (static(sizes(each)) for each in (query, key, value))
    if len(q) < 3 or len(q) != len(k) or incompatible(k[:-1], v[:-1]):
        problem = "each needs the axes (..., length, heads, depth), alike in the keys and values"
    elif incompatible(q[:-3], k[:-3]) or differ(q[-1], k[-1]):
        problem = "the queries and keys differ in their batch or depth"
    elif q[-2] and k[-2] and q[-2] % k[-2]:
        problem = "the keys' heads do not divide the queries'"
    else:
        return
    raise InvalidArgumentError(f"attention: {problem}: {q}, {k} and {v}")


@composite
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    /,
    *,
    mask: Any = None,
    bias: Any = None,
    causal: bool = False,
    scale: Any = None,
) -> Tensor:
    """Returns `softmax(query @ key.T * scale + bias) @ value` for each head.

    All three are (..., length, heads, depth). The keys and values may have fewer heads, each for
    a run of the queries' heads.

    Args:
        mask: True where a query may see a key. A query that may see none gets the values' mean.
        bias: Like `mask`, it is broadcast to (..., heads, queries, keys).
        causal: Whether query `i` sees only the keys up to `i`.
        scale: By default, one over the root of the depth.
    """
    query, key, value = (
        real_float("attention", each) for each in promoted("attention", query, key, value)
    )
    _check_shapes(query, key, value)
    *batch, queries, heads, depth = sizes(query)
    keys, key_heads = sizes(key)[-3:-1]
    # The heads that share keys are the rows of one matrix, so that the keys are not copied.
    rows = [*batch, key_heads, heads // key_heads * queries]
    stacked = reshaped(moved(query, -2, -3), [*rows, depth])
    products = op(
        "BatchMatMulV2", stacked, moved(key, -2, -3), shape=static([*rows, keys]), adj_y=True
    )
    scores = reshaped(widened(products), [*batch, heads, queries, keys])
    scale = depth**-0.5 if scale is None else scale
    scores = scores * (cast(scale, scores.dtype) if isinstance(scale, Tensor) else scale)
    if bias is not None:
        bias = cast(as_tensor(bias), scores.dtype)
        check_broadcasts_to("attention: bias", known_shape(bias), known_shape(scores))
        scores = scores + bias
    if mask is not None:
        mask = as_tensor(mask)
        if mask.dtype is not dtypes.bool:
            raise InvalidTypeError(
                f"attention: mask must be bool, not {mask.dtype}; or give a bias"
            )
        check_broadcasts_to("attention: mask", known_shape(mask), known_shape(scores))
    if causal:
        earlier = with_axis(iota(queries), 1) >= iota(keys)
        mask = earlier if mask is None else mask & earlier
    if mask is not None:
        scores = select(mask, scores, float(finfo(scores.dtype).min) / 2)
    weights = reshaped(cast(softmax(scores), value.dtype), [*rows, keys])
    mixed = matmul(weights, moved(value, -2, -3))
    return moved(reshaped(mixed, [*batch, heads, queries, sizes(value)[-1]]), -3, -2)


__all__ = ["attention"]
