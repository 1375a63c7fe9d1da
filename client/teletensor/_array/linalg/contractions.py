"""Products that sum over shared axes."""

import math
import re
import string
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from teletensor._array import elementwise, reductions
from teletensor._array.destinations import into
from teletensor._array.linalg.matmul import matmul
from teletensor._array.rules.conversion import as_tensor
from teletensor._array.rules.ops import cast, colocated, composite, context_of, known_shape, op
from teletensor._array.rules.promotion import check_numeric, promoted, widened
from teletensor._array.rules.shapes import (
    count,
    differ,
    incompatible,
    is_partly_unknown,
    read_axes,
    read_axis,
)
from teletensor._array.rules.sizes import (
    flattened,
    moved,
    reshaped,
    sizes,
    static,
    transposed,
    with_axis,
)
from teletensor._core.tensor import Tensor, snapshot
from teletensor._wire import dtypes
from teletensor._wire.errors import InvalidArgumentError

_TERM = re.compile(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*")
_GUESSED_EXTENT = 64  # Stands for an unknown size when the order of contractions is chosen.

Extents = dict[str, int | None]  # The size of the axes that have each label.


class _Operand(NamedTuple):
    """An operand of `einsum`, or the result of one of its steps."""

    term: str  # A label for each axis.
    tensor: Tensor


@composite
def tensordot(x1: Tensor, x2: Tensor, /, axes: int | Sequence[Any] = 2) -> Tensor:
    """Sums the products of two tensors over pairs of axes.

    `axes` is two lists of them, or a number: so many last axes of `x1`, and first axes of `x2`.
    """
    a, b = promoted("tensordot", x1, x2)
    if not isinstance(axes, Sequence):
        number = count("tensordot", "axes", axes)
        axes = (range(-number, 0), range(number))
    left, right = read_axes("tensordot", axes[0], a.ndim), read_axes("tensordot", axes[1], b.ndim)
    first, second = sizes(a), sizes(b)
    inner = [first[axis] for axis in left]
    if incompatible(static(inner), static([second[axis] for axis in right])):
        raise InvalidArgumentError(
            f"tensordot: axes {left} of {known_shape(a)} and {right} of {known_shape(b)} differ"
        )
    rows = [axis for axis in range(a.ndim) if axis not in left]
    columns = [axis for axis in range(b.ndim) if axis not in right]
    if not (rows or columns):  # As two vectors, whose product is summed more accurately.
        return matmul(flattened(transposed(a, left)), flattened(transposed(b, right)))
    row_sizes, column_sizes = [first[axis] for axis in rows], [second[axis] for axis in columns]
    a = reshaped(transposed(a, [*rows, *left]), [math.prod(row_sizes), math.prod(inner)])
    b = reshaped(transposed(b, [*right, *columns]), [math.prod(inner), math.prod(column_sizes)])
    return reshaped(matmul(a, b), [*row_sizes, *column_sizes])


@composite
def outer(a: Any, b: Any, /, *, out: Any = None) -> Tensor:
    """Multiplies each element of `a` by each of `b`, to give a matrix. Both are flattened first."""
    first, second = map(flattened, promoted("outer", a, b))
    return into("outer", out, with_axis(first, 1) * second)


def paired_vectors(name: str, x1: Tensor, x2: Tensor, axis: int) -> list[Tensor]:
    """Returns two tensors in one dtype, with `axis` checked for equal size and moved last."""
    pair = [moved(x, read_axis(name, axis, x.ndim), -1) for x in promoted(name, x1, x2)]
    check_numeric(name, pair[0].dtype)
    first, second = (known_shape(x) or () for x in pair)
    if differ(first[-1], second[-1]):
        raise InvalidArgumentError(
            f"{name}: sizes along axis {axis} differ: {first[-1]} and {second[-1]}"
        )
    return pair


@composite
def vecdot(x1: Tensor, x2: Tensor, /, *, axis: int = -1) -> Tensor:
    """Returns the dot products of vectors along `axis`, with `x1` conjugated."""
    a, b = paired_vectors("vecdot", x1, x2, axis)
    a = elementwise.conj(a) if a.dtype._kind == "complex" else a
    products = widened(a) * widened(b)
    return cast(reductions.sum(products, axis=-1, dtype=products.dtype), a.dtype)


def dot(x1: Any, x2: Any, /) -> Tensor:
    """Sums products over the last axis of `x1` and the second last of `x2`, as `numpy.dot` does."""
    if isinstance(x1, Tensor) and isinstance(x2, Tensor):
        left, right = known_shape(x1), known_shape(x2)
        if left and right and len(right) <= 2 and left[-1] == right[0] and x1.dtype is x2.dtype:
            return matmul(x1, x2)
    with colocated("dot", *(each for each in (x1, x2) if isinstance(each, Tensor))):
        return snapshot(_dot(x1, x2))


def _dot(x1: Any, x2: Any) -> Tensor:
    if context_of(x1, x2).has_numpy_dtypes:  # To NumPy's `dot`, a Python number has a dtype.
        x1, x2 = as_tensor(x1), as_tensor(x2)
    a, b = promoted("dot", x1, x2)
    if 0 in (a.ndim, b.ndim):
        return a * b
    return matmul(a, b) if b.ndim <= 2 else tensordot(a, b, (-1, -2))


@composite
def einsum(subscripts: str, /, *operands: Any, optimize: Any = True) -> Tensor:
    """Sums products by Einstein's notation, as in NumPy: `einsum("ij,jk->ik", a, b)`.

    Three or more operands are always contracted in a cheap order, whatever `optimize` says.
    """
    if not operands or not isinstance(subscripts, str):
        raise InvalidArgumentError('einsum: takes subscripts such as "ij,jk->ik", and then tensors')
    tensors = promoted("einsum", *operands)
    dtype = tensors[0].dtype
    check_numeric("einsum", dtype)
    exact = dtype._kind not in ("float", "complex")
    tensors = [cast(each, dtypes.int64) if exact else widened(each) for each in tensors]
    terms, output = _parse(subscripts, tensors)
    extents = _extents(terms, tensors)
    pending = [_without_broadcast(*pair, extents) for pair in zip(terms, tensors, strict=True)]
    for positions in _contraction_order([each.term for each in pending], output, extents):
        chosen = [pending.pop(position) for position in sorted(positions, reverse=True)]
        needed = output + "".join(each.term for each in pending)
        labels = dict.fromkeys("".join(each.term for each in chosen))
        result = "".join(label for label in labels if label in needed) if pending else output
        pending.append(_Operand(result, _contracted(chosen, result, extents)))
    return cast(pending[0].tensor, dtype)


def _contracted(operands: list[_Operand], result: str, extents: Extents) -> Tensor:
    """Runs one step of `einsum`, which leaves the labels in `result`.

    A step that is only a sum, or a product of two vectors, is run as that, which is more accurate.
    """
    terms, tensors = [each.term for each in operands], [each.tensor for each in operands]
    labels = terms[0]
    if all(sorted(term) == sorted(set(labels)) for term in terms) and len(result) < len(labels):
        if len(terms) == 1:
            axes = [axis for axis, label in enumerate(labels) if label not in result]
            kept = [label for label in labels if label in result]
            return transposed(reductions.sum(tensors[0], axes), list(map(kept.index, result)))
        if not result and not any(is_partly_unknown(known_shape(x)) for x in tensors):
            return tensordot(
                tensors[0], tensors[1], (range(len(labels)), list(map(terms[1].index, labels)))
            )
    shape = tuple(extents[label] for label in result)
    return op("Einsum", tensors, shape=shape, equation=f"{','.join(terms)}->{result}")


def _parse(subscripts: str, tensors: list[Tensor]) -> tuple[list[str], str]:
    """Returns the inputs' labels and the output's, with letters in place of `...`."""
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if not all(map(_TERM.fullmatch, (*terms, output))):
        raise InvalidArgumentError(f"einsum: cannot read the subscripts {subscripts!r}")
    if len(terms) != len(tensors):
        raise InvalidArgumentError(
            f"einsum: {subscripts!r} is for {len(terms)} operands, not {len(tensors)}"
        )
    spare = "".join(letter for letter in string.ascii_letters if letter not in subscripts)
    widest = 0
    for position, (term, tensor) in enumerate(zip(terms, tensors, strict=True)):
        if "..." not in term and known_shape(tensor) is None:
            continue
        extra = tensor.ndim - len(term.replace("...", ""))
        if extra < 0 or (extra and "..." not in term):
            raise InvalidArgumentError(f"einsum: {term!r} does not fit shape {known_shape(tensor)}")
        terms[position], widest = term.replace("...", spare[:extra][::-1]), max(widest, extra)
    if not arrow:
        once = [label for label, uses in Counter(inputs).items() if uses == 1 and label.isalpha()]
        output = "..." + "".join(sorted(once))
    if widest and "..." not in output:
        raise InvalidArgumentError(f"einsum: the output of {subscripts!r} needs a ... too")
    output = output.replace("...", spare[:widest][::-1])
    if len(set(output)) < len(output) or not set(output) <= set("".join(terms)):
        raise InvalidArgumentError(
            f"einsum: each output label of {subscripts!r} must be an input's, and appear once"
        )
    return terms, output


def _extents(terms: list[str], tensors: list[Tensor]) -> Extents:
    """Returns the size for each label, and checks that the operands agree on it."""
    seen: dict[str, set[int | None]] = {}
    for term, tensor in zip(terms, tensors, strict=True):
        for label, size in zip(term, known_shape(tensor) or [None] * len(term), strict=True):
            seen.setdefault(label, set()).add(size)
    for label, found in seen.items():
        if len(found - {1, None}) > 1:
            shapes = " and ".join(str(known_shape(tensor)) for tensor in tensors)
            raise InvalidArgumentError(f"einsum: the sizes for {label!r} differ: {shapes}")
    # A known size other than 1, if there is one. Failing that, an unknown size, and then 1.
    return {
        label: next(iter(found - {1, None} or found - {1} or found))
        for label, found in seen.items()
    }


def _without_broadcast(term: str, x: Tensor, extents: Extents) -> _Operand:
    """Drops the axes of size 1 that broadcast, which the kernel does not do by label."""
    shape = known_shape(x) or [None] * len(term)
    kept = [i for i, label in enumerate(term) if shape[i] != 1 or extents[label] == 1]
    if len(kept) == len(term):
        return _Operand(term, x)
    dims = sizes(x)
    return _Operand("".join(term[i] for i in kept), reshaped(x, [dims[i] for i in kept]))


def _contraction_order(terms: list[str], output: str, extents: Extents) -> list[Any]:
    """Returns, for each step, the positions of its operands. A step's result goes last."""
    if len(terms) <= 2:
        return [range(len(terms))]
    shapes = [[extents[label] or _GUESSED_EXTENT for label in term] for term in terms]
    stand_ins = [np.broadcast_to(0, shape) for shape in shapes]
    path, _ = np.einsum_path(f"{','.join(terms)}->{output}", *stand_ins, optimize=("greedy", 2**62))
    path = path[1:]  # It starts with the word "einsum_path".
    return path if all(len(step) <= 2 for step in path) else [(0, 1)] * (len(terms) - 1)


__all__ = ["outer", "tensordot"]
