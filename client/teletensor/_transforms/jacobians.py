"""`tt.jacobian`."""

import itertools
from collections.abc import Callable
from functools import wraps
from typing import Any

from teletensor._array.rules.conversion import as_tensor
from teletensor._array.rules.ops import cast
from teletensor._array.rules.sizes import iota, moved, reshaped, with_axis
from teletensor._array.slicing import along
from teletensor._autodiff.functional import Positions, pushforward_of, read_positions, vjp
from teletensor._core.nest import flatten, leaves, map_leaves
from teletensor._core.tensor import Tensor
from teletensor._transforms.mapping import vmap
from teletensor._wire.errors import InvalidTypeError


def _by_unit_vectors(linear: Callable[[Any], Any], like: Any) -> list[list[Tensor]]:
    """Applies a linear function to each unit vector of a nest, all at once.

    Returns a row for each leaf of `like`, and in it each leaf of the results, with the examples
    along its first axis.
    """
    tensors, structure = flatten(like)
    ends = list(itertools.accumulate(each.size for each in tensors))
    numbers = with_axis(iota(ends[-1]), 1)
    basis = [
        reshaped(cast(numbers == iota(x.size) + (end - x.size), x.dtype), [ends[-1], *x.shape])
        for x, end in zip(tensors, ends, strict=True)
    ]
    results = leaves(vmap(linear)(structure.fill(iter(basis))))
    spans = itertools.pairwise([0, *ends])
    return [[along(each, 0, start, end) for each in results] for start, end in spans]


def jacobian(
    function: Callable[..., Any], argnums: Positions = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Returns a function that gives the derivative of each element of `function`'s result.

    For a result `y` and an argument `x` that has the shape `y.shape + x.shape`. If they are nests,
    it is a nest like `y` of nests like `x`. `argnums` and `has_aux` are as for `grad`. It makes one
    batched pass, backward or forward, whichever has fewer vectors.
    """

    @wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        positions = read_positions("jacobian", argnums, args)

        def of_sources(*sources: Any) -> Any:
            given = list(args)
            for position, source in zip(positions, sources, strict=True):
                given[position] = source
            return function(*given, **kwargs)

        primals = tuple(map_leaves(as_tensor, args[each]) for each in positions)
        value, pullback, *aux = vjp(of_sources, *primals, has_aux=has_aux)
        (ys, outer), (xs, inner) = flatten(value), flatten(primals)
        if wrong := [each.dtype for each in (*ys, *xs) if each.dtype._kind != "float"]:
            raise InvalidTypeError(f"jacobian: needs real floats, not {wrong[0]}")
        if sum(each.size for each in ys) <= sum(each.size for each in xs):
            blocks = _by_unit_vectors(pullback, value)
        else:
            columns = _by_unit_vectors(pushforward_of(value, pullback), primals)
            blocks = [[moved(each, 0, -1) for each in row] for row in zip(*columns, strict=True)]

        def row_for(y: Tensor, row: list[Tensor]) -> Any:
            pairs = zip(row, xs, strict=True)
            nests = inner.fill(cast(reshaped(d, [*y.shape, *x.shape]), x.dtype) for d, x in pairs)
            return nests[0] if isinstance(argnums, int) else nests

        result = outer.fill(map(row_for, ys, blocks))
        return (result, *aux) if has_aux else result

    return run
