"""Derivatives as functions: `grad`, `value_and_grad`, `vjp` and `jvp`."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from teletensor._array.creation import zeros_like
from teletensor._array.rules.conversion import as_tensor, asarray
from teletensor._array.rules.ops import known_shape, op
from teletensor._array.rules.shapes import incompatible
from teletensor._autodiff.rules import is_differentiable
from teletensor._autodiff.tape import GradientTape
from teletensor._core.nest import aligned, flatten, leaves, map_leaves
from teletensor._core.tensor import Tensor, snapshot
from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError

Positions = int | Sequence[int]


def _as_source(value: Any) -> Tensor:
    """Gives a value a handle of its own, so that one value passed twice gets two gradients."""
    x = as_tensor(value)
    if not is_differentiable(x.dtype):
        raise InvalidTypeError(f"cannot differentiate with respect to {x.dtype}; give floats")
    return op("Identity", x, shape=known_shape(x))


def read_positions(name: str, argnums: Positions, args: Sequence[Any]) -> list[int]:
    """Reads `argnums` as a list of positions in `args`."""
    positions = [argnums] if isinstance(argnums, int) else list(argnums)
    if not all(-len(args) <= each < len(args) for each in positions):
        raise InvalidArgumentError(f"{name}: argnums is {argnums}, for {len(args)} arguments")
    return positions


def _split_aux(returned: Any, has_aux: bool) -> tuple[Any, Any]:
    """Returns what is to be differentiated, and what only comes with it."""
    if not has_aux:
        return returned, None
    if not (isinstance(returned, tuple | list) and len(returned) == 2):
        raise InvalidTypeError(
            "with has_aux=True the function must return a pair, (value, aux), and not "
            + (f"{len(returned)} items" if isinstance(returned, tuple | list) else "one value")
        )
    return returned[0], returned[1]


def value_and_grad(
    function: Callable[..., Any], argnums: Positions = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Returns a function that gives `function`'s result, and the gradient of its sum.

    The gradient is with respect to the argument at `argnums`, which may be a nest. A sequence of
    positions gives a tuple of gradients. With `has_aux` the result is `(value, aux)`, and only
    `value` is differentiated.
    """

    @wraps(function)
    def run(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        given, positions = list(args), read_positions("grad", argnums, args)
        for position in positions:
            given[position] = map_leaves(_as_source, given[position])
        sources = tuple(given[position] for position in positions)
        with GradientTape() as tape:
            tape.watch(sources)
            returned = function(*given, **kwargs)
        gradients = tape.gradient(_split_aux(returned, has_aux)[0], sources)
        return returned, gradients[0] if isinstance(argnums, int) else gradients

    return run


def grad(
    function: Callable[..., Any], argnums: Positions = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Returns a function that gives the gradient of the sum of `function`'s result.

    The arguments are as for `value_and_grad`. With `has_aux` it gives `(gradient, aux)`.
    """
    both = value_and_grad(function, argnums, has_aux)

    @wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        returned, gradients = both(*args, **kwargs)
        return (gradients, returned[1]) if has_aux else gradients

    return run


def _vectors_for(name: str, what: str, nest: Any, vectors: Any) -> list[Tensor]:
    """Converts `vectors`, which must be a nest like `nest`, to a tensor like each of its leaves."""
    like = leaves(nest)
    given = [vectors] if isinstance(nest, Tensor) else leaves(aligned(nest, vectors))
    if len(given) != len(like):
        raise InvalidArgumentError(f"{name}: {len(given)} {what}s for {len(like)} tensors")
    found = []
    for x, vector in zip(like, given, strict=True):
        found.append(zeros_like(x) if vector is None else asarray(vector, x.dtype))
        if incompatible(known_shape(found[-1]), known_shape(x)):
            raise InvalidArgumentError(
                f"{name}: a {what} has shape {known_shape(found[-1])}, for {known_shape(x)}"
            )
    return found


def vjp(function: Callable[..., Any], /, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Calls `function(*primals)`. Returns its value and a pullback, and with `has_aux` its `aux`.

    The pullback takes a nest like the value, and returns its product with the Jacobian: a tuple
    with a nest like each primal. It can be called many times, and holds the call's intermediates.
    """
    sources = tuple(map_leaves(_as_source, each) for each in primals)
    with GradientTape(persistent=True) as tape:
        tape.watch(sources)
        value, aux = _split_aux(function(*map_leaves(snapshot, sources)), has_aux)
        value = map_leaves(lambda leaf: snapshot(as_tensor(leaf)), value)
    targets = map_leaves(snapshot, value)  # The program may write to its own.

    def pullback(cotangent: Any) -> tuple[Any, ...]:
        weights = _vectors_for("vjp", "cotangent", targets, cotangent)
        wanted, structure = flatten(sources)
        found = zip(tape.gradient(leaves(targets), wanted, weights), wanted, strict=True)
        return tuple(structure.fill(zeros_like(x) if each is None else each for each, x in found))

    return (value, pullback, aux) if has_aux else (value, pullback)


def pushforward_of(value: Any, pullback: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Returns the function from a tuple of tangents to the tangent of `value`.

    A pullback is linear, so this is its own pullback, at any point. An integer's tangent is 0.
    """
    outputs, structure = flatten(value)
    floats = [each for each in outputs if is_differentiable(each.dtype)]

    def with_zeros(vectors: Sequence[Tensor]) -> Any:
        left = iter(vectors)
        return structure.fill(
            next(left) if is_differentiable(x.dtype) else zeros_like(x) for x in outputs
        )

    _, transposed = vjp(lambda *each: pullback(with_zeros(each)), *map(zeros_like, floats))
    return lambda tangents: with_zeros(transposed(tangents))


def jvp(
    function: Callable[..., Any],
    primals: Sequence[Any],
    tangents: Sequence[Any],
    has_aux: bool = False,
) -> tuple[Any, ...]:
    """Returns `function(*primals)`, its derivative along `tangents`, and with `has_aux` its `aux`.

    `primals` and `tangents` are tuples or lists of the same form.
    """
    if not (isinstance(primals, tuple | list) and isinstance(tangents, tuple | list)):
        raise InvalidTypeError("jvp: primals and tangents are tuples, as in jvp(f, (x,), (v,))")
    primals = tuple(map_leaves(as_tensor, each) for each in primals)
    if len(primals) != len(tangents):
        raise InvalidArgumentError(f"jvp: {len(tangents)} tangents for {len(primals)} primals")
    vectors = [
        _vectors_for("jvp", "tangent", *pair) for pair in zip(primals, tangents, strict=True)
    ]
    value, pullback, *aux = vjp(function, *primals, has_aux=has_aux)
    pushforward = pushforward_of(value, pullback)
    return value, pushforward(flatten(primals)[1].fill(iter(leaves(vectors)))), *aux
