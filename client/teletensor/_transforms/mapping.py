"""`tt.vmap`."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from teletensor._array.rules.conversion import as_tensor
from teletensor._array.rules.ops import known_shape, require
from teletensor._array.rules.shapes import read_axis
from teletensor._array.rules.sizes import Size, moved, reshaped, sizes
from teletensor._core.nest import aligned, flatten, leaves, split
from teletensor._core.scope import scoped
from teletensor._core.tensor import Tensor, snapshot
from teletensor._transforms import rules as rules
from teletensor._transforms.batching import Batching
from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError


def _axis_of_each_leaf(what: str, axes: Any, nest: Any) -> list[Any]:
    """Returns an axis or None for each leaf. `axes` is a nest like the outer levels of `nest`."""
    if (given := split(axes)) is None:
        return [None if leaf is None else axes for leaf in leaves(nest)]
    level = split(nest)
    if level is None or len(level.items) != len(given.items):
        count = "one tensor" if level is None else f"{len(level.items)} items"
        raise InvalidArgumentError(f"vmap: {what} has {axes!r} for {count}")
    items = given.items
    if level.keys is not None and given.keys is not None:
        aligned(dict.fromkeys(level.keys), dict.fromkeys(given.keys))  # It checks the keys.
        items = [dict(given.keyed())[key] for key in level.keys]
    pairs = zip(items, level.items, strict=True)
    return [axis for pair in pairs for axis in _axis_of_each_leaf(what, *pair)]


def _batch_size(batches: list[Tensor]) -> Size:
    """Returns the length that the batches share. Any that only the worker knows, it checks."""
    if not batches:
        raise InvalidArgumentError("vmap: in_axes maps none of the arguments")
    lengths = [each.shape[0] for each in batches]
    known = list(dict.fromkeys(each for each in lengths if each is not None))
    if len(known) > 1:
        raise InvalidArgumentError(f"vmap: the mapped axes differ in size: {known}")
    size = known[0] if known else sizes(batches[0])[0]
    for index, batch in enumerate(batches):
        if lengths[index] is None:
            checked = require(
                batch, sizes(batch)[0] == size, "vmap: the mapped axes differ in size"
            )
            batches[index] = reshaped(checked, [size, *sizes(batch)[1:]])
    return size


def vmap(function: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """Returns a function that applies `function` to each example of a batch, all at once.

    The result is that of a loop over the examples, stacked. `function` runs once, on tensors that
    have one example's shape and no values, and each of its ops becomes an op on the batch.

    Args:
        in_axes: The axis that has the examples, or None for an argument that they share. It is one
            for all positional arguments, or a tuple with one for each. That may in turn be a nest
            like its argument. Keyword arguments are mapped along their first axis.
        out_axes: Where the examples go in the results, in the same way. None is for a result that
            does not depend on the example.
    """
    if not callable(function):
        raise InvalidTypeError(f"vmap: {function!r:.60} is not callable")

    @wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        given, structure = flatten((args, kwargs))
        axes = _axis_of_each_leaf("in_axes", (in_axes, 0), (args, kwargs))
        places = [place for place, axis in enumerate(axes) if axis is not None]
        batches = [_with_examples_first(given[place], axes[place]) for place in places]
        handler = Batching(_batch_size(batches))
        for place, batch in zip(places, batches, strict=True):
            given[place] = handler.example_of(batch)
        args, kwargs = structure.fill(iter(given))
        with scoped(handler=handler):
            returned = function(*args, **kwargs)
            results, structure = flatten(returned)
            results = [None if each is None else snapshot(as_tensor(each)) for each in results]
        pairs = zip(results, _axis_of_each_leaf("out_axes", out_axes, returned), strict=True)
        return structure.fill(_placed(handler, *pair) for pair in pairs)

    return run


def _with_examples_first(leaf: Any, axis: Any) -> Tensor:
    x = as_tensor(leaf)
    if not x.ndim:
        raise InvalidArgumentError("vmap: a scalar has no axis to map; give it None in in_axes")
    return moved(snapshot(x), read_axis("vmap: in_axes", axis, x.ndim), 0)


def _placed(handler: Batching, result: Tensor | None, axis: Any) -> Tensor | None:
    """Returns all examples of a result, along `axis`."""
    if result is None or axis is None:
        if result is not None and handler.is_example(result):
            raise InvalidArgumentError("vmap: out_axes is None for a result that is mapped")
        return result
    batch = handler.batch_of(result)
    if axis == 0 and known_shape(batch) is None:
        return batch
    return moved(batch, 0, read_axis("vmap: out_axes", axis, batch.ndim))
