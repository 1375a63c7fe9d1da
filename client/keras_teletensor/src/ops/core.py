"""Control flow, slices, scatters and gradients."""

import builtins
import math
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from keras.src import tree
from keras.src.backend.common import KerasVariable
from keras.src.backend.common.backend_utils import standardize_argnums
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask

import teletensor as tt
from keras_teletensor.src.tensors import (
    as_tensors,
    cast,
    convert_to_numpy,
    convert_to_tensor,
    is_tensor,
    remote,
    shape,
)
from teletensor import Tensor

Function = Callable[..., Any]

_COMBINERS: dict[str, tuple[Function, Function]] = {
    "add": (tt.nn.segment_sum, tt.add),
    "mul": (tt.nn.segment_prod, tt.multiply),
    "max": (tt.nn.segment_max, tt.maximum),
    "min": (tt.nn.segment_min, tt.minimum),
}


def _giving_tensors(function: Function) -> Function:
    return lambda *args: as_tensors(function(*args))


def cond(pred: Any, true_fn: Function, false_fn: Function) -> Any:
    return tt.cond(remote(pred), true_fn, false_fn)


def switch(index: Any, branches: Sequence[Function], *operands: Any) -> Any:
    index, operands = cast(index, "int32"), as_tensors(operands)

    def choose(first: int, end: int) -> Any:
        if end - first == 1:
            return branches[first](*operands)
        middle = (first + end) // 2
        return tt.cond(index < middle, lambda: choose(first, middle), lambda: choose(middle, end))

    return choose(0, len(branches))


def while_loop(
    cond: Function, body: Function, loop_vars: Any, maximum_iterations: Any = None
) -> Any:
    is_unpacked = isinstance(loop_vars, list | tuple)

    def goes_on(count: Tensor, values: Any) -> Any:
        wanted = convert_to_tensor(cond(*values))
        return wanted if maximum_iterations is None else wanted & (count < maximum_iterations)

    def advance(count: Tensor, values: Any) -> Any:
        after = body(*values)
        is_whole = is_unpacked and isinstance(after, list | tuple)
        return count + 1, as_tensors(tuple(after) if is_whole else (after,))

    first = as_tensors(tuple(loop_vars) if is_unpacked else (loop_vars,))
    _, last = tt.while_loop(goes_on, advance, (0, first))
    return last if is_unpacked else last[0]


def fori_loop(lower: Any, upper: Any, body_fun: Function, init_val: Any) -> Any:
    def advance(count: Tensor, value: Any) -> Any:
        return as_tensors(body_fun(cast(count, "int32"), value))

    return tt.fori_loop(remote(lower), remote(upper), advance, as_tensors(init_val))


def scan(
    f: Function,
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int = 1,
) -> Any:
    if not callable(f):
        raise TypeError(f"`f` should be a callable, not {f!r}")
    if not isinstance(unroll, bool) and not (isinstance(unroll, int) and unroll > 0):
        raise ValueError(f"`unroll` must be an positive integer or boolean, not {unroll!r}")
    if xs is None and length is None:
        raise ValueError("Got no `xs` to scan over and no `length`")
    return tt.scan(_giving_tensors(f), as_tensors(init), as_tensors(xs), length, reverse)


def map(f: Function, xs: Any) -> Any:
    return scan(lambda _, x: (None, f(x)), None, xs)[1]


def vectorized_map(function: Function, elements: Any) -> Any:
    return tt.vmap(_giving_tensors(function))(as_tensors(elements))


def associative_scan(f: Function, elems: Any, reverse: bool = False, axis: int = 0) -> Any:
    """Scans the sums of neighbouring pairs, which gives every second result, and fills in."""
    if not callable(f):
        raise TypeError(f"`f` should be a callable, not {f!r}")
    elems = as_tensors(elems)
    lengths = {each.shape[axis] for each in tree.flatten(elems)}
    if len(lengths) > 1:
        raise ValueError(f"`elems` must have the same first dimension, not {sorted(lengths)}")

    def key(x: Tensor, *bounds: int | None) -> tuple[builtins.slice, ...]:
        return (*[builtins.slice(None)] * (axis % x.ndim), builtins.slice(*bounds))

    def part(nest: Any, *bounds: int | None) -> Any:
        return tree.map_structure(lambda x: x[key(x, *bounds)], nest)

    def woven(x: Tensor, odd: Tensor, even: Tensor | None = None) -> Tensor:
        x = x.copy()
        x[key(x, 1, None, 2)] = odd
        if even is not None:
            x[key(x, 2, None, 2)] = even
        return x

    def scanned(nest: Any, length: int) -> Any:
        if length < 2:
            return nest
        odd = scanned(f(part(nest, 0, -1, 2), part(nest, 1, None, 2)), length // 2)
        even = [f(part(odd, (length - 1) // 2), part(nest, 2, None, 2))] if length > 2 else []
        return tree.map_structure(woven, nest, odd, *even)

    step = -1 if reverse else 1
    return part(scanned(part(elems, None, None, step), lengths.pop()), None, None, step)


def _by_position(combine: Function, indices: Any, values: Tensor, dims: Sequence[int]) -> Tensor:
    """Combines the `values` that go to each position of a tensor of shape `dims`."""
    coordinates = tt.unstack(convert_to_tensor(indices), axis=-1)
    leading = tuple(dims[: len(coordinates)])
    numbers = tt.reshape(tt.arange(math.prod(leading)), leading)[coordinates]
    return tt.reshape(combine(values, numbers, math.prod(leading)), dims)


def scatter(indices: Any, values: Any, shape: Sequence[int]) -> Tensor:
    return _by_position(tt.nn.segment_sum, indices, convert_to_tensor(values), tuple(shape))


def scatter_update(inputs: Any, indices: Any, updates: Any, reduction: str | None = None) -> Tensor:
    x = convert_to_tensor(inputs).copy()
    updates = convert_to_tensor(updates, x.dtype)
    if reduction is None:
        x[tt.unstack(convert_to_tensor(indices), axis=-1)] = updates
        return x
    if reduction not in _COMBINERS:
        raise ValueError(f"Unsupported reduction: {reduction!r}. It is one of {list(_COMBINERS)}")
    by_segment, combine = _COMBINERS[reduction]
    result: Tensor = combine(x, _by_position(by_segment, indices, updates, x.shape))
    return result


def _starts(start_indices: Any, rank: int) -> list[Any]:
    if len(start_indices) != rank:
        raise ValueError(f"`start_indices` has length {len(start_indices)}, for {rank} axes")
    return [remote(start_indices[axis]) for axis in range(rank)]


def slice(inputs: Any, start_indices: Any, shape: Sequence[int]) -> Tensor:
    x = convert_to_tensor(inputs)
    starts = _starts(start_indices, len(shape))
    triples = zip(x.shape, starts, shape, strict=True)
    lengths = [size - int(start) if n == -1 else n for size, start, n in triples]
    return tt.dynamic_slice(x, starts, lengths)


def slice_update(inputs: Any, start_indices: Any, updates: Any) -> Tensor:
    x, updates = convert_to_tensor(inputs).copy(), convert_to_tensor(updates)
    pairs = zip(_starts(start_indices, x.ndim), updates.shape, strict=True)
    x[tuple(builtins.slice(start, start + length) for start, length in pairs)] = updates
    return x


def unstack(x: Any, num: int | None = None, axis: int = 0) -> list[Tensor]:
    return list(tt.unstack(convert_to_tensor(x), axis=axis))


def stop_gradient(variable: Any) -> Any:
    return tt.stop_gradient(convert_to_tensor(variable))


def _with_variables_read(nest: Any) -> Any:
    return tree.map_structure(
        lambda x: convert_to_tensor(x) if isinstance(x, KerasVariable) else x, nest
    )


def custom_gradient(fun: Function) -> Function:
    with_rule = tt.custom_gradient(fun)
    return wraps(fun)(lambda *args, **kwargs: with_rule(*_with_variables_read(args), **kwargs))


def grad(f: Function, argnums: int | Sequence[int] = 0) -> Function:
    def gradient(*args: Any, **kwargs: Any) -> Any:
        positions = standardize_argnums(argnums, len(args))

        def total(*sources: Any) -> Tensor:
            chosen = dict(zip(positions, sources, strict=True))
            result = f(*(chosen.get(n, each) for n, each in enumerate(args)), **kwargs)
            return tt.sum(convert_to_tensor(result))

        _, pullback = tt.vjp(total, *(as_tensors(args[each]) for each in positions))
        return pullback(1)[0] if isinstance(argnums, int) else pullback(1)

    return gradient


def remat(f: Function) -> Function:
    # A mask is an attribute of its tensor, and `tt.remat` gives new tensors both ways.
    @tt.remat
    def masked(given: Any, masks: list[Any]) -> Any:
        _set_masks(given, masks)
        args, kwargs = given
        returned = f(*args, **kwargs)
        return returned, _masks_of((given, returned))  # Attention removes its inputs' masks.

    @wraps(f)
    def run(*args: Any, **kwargs: Any) -> Any:
        given = args, kwargs
        returned, masks = masked(given, _masks_of(given))
        _set_masks((given, returned), masks)
        return returned

    return run


def _masks_of(nest: Any) -> list[Any]:
    return [get_keras_mask(each) for each in tree.flatten(nest)]


def _set_masks(nest: Any, masks: list[Any]) -> None:
    for each, mask in zip(tree.flatten(nest), masks, strict=True):
        if mask is not get_keras_mask(each):
            set_keras_mask(each, mask)


__all__ = [
    "associative_scan",
    "cast",
    "cond",
    "convert_to_numpy",
    "convert_to_tensor",
    "custom_gradient",
    "fori_loop",
    "grad",
    "is_tensor",
    "map",
    "remat",
    "scan",
    "scatter",
    "scatter_update",
    "shape",
    "slice",
    "slice_update",
    "stop_gradient",
    "switch",
    "unstack",
    "vectorized_map",
    "while_loop",
]
