"""Splits a TensorFlow function in two, a forward and a backward one, for a client's tape.

A client does this for `from_tf`, as only it has the function's custom gradients, and a worker does
it for a SavedModel. The forward function runs once, so dropout and updates are not repeated.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from teletensor._wire.errors import UnimplementedError


class Passes(NamedTuple):
    """Two concrete functions, which capture what the original did."""

    forward: Any  # Takes the original's inputs. Gives its outputs, and then what `backward` needs.
    backward: Any  # Takes that, and a gradient for each inexact output. Gives those of the sources.
    connected: list[bool]  # For each source, whether `backward` gives a gradient.


def split_for_gradient(concrete: Any, inputs: Sequence[int], variables: Sequence[Any]) -> Passes:
    """Makes the passes for the sources: the `inputs` at these positions, and then `variables`."""
    count = len(concrete.inputs) - len(concrete.captured_inputs)
    specs = [tf.TensorSpec(each.shape, each.dtype) for each in concrete.inputs[:count]]
    captured = {id(each) for each in concrete.captured_inputs}
    made: dict[str, list[Any]] = {}

    def both(*given: Any) -> None:
        results = concrete._call_flat(list(given), concrete.captured_inputs)
        flat = tf.nest.flatten(results, expand_composites=True)
        outputs = [each for each in flat if isinstance(each, tf.Tensor)]
        inexact = [each for each in outputs if each.dtype.is_floating or each.dtype.is_complex]
        incoming = [tf.compat.v1.placeholder(each.dtype, each.shape) for each in inexact]
        graph = tf.compat.v1.get_default_graph()
        sources = [given[each] for each in inputs]
        sources += [
            graph.capture(x.handle) if id(x.handle) in captured else None for x in variables
        ]
        used = [each for each in sources if each is not None]
        found = iter(tf.gradients(inexact, used, incoming) if inexact and used else ())
        gradients = [None if each is None else next(found, None) for each in sources]
        # Converting makes an embedding's gradient dense.
        gradients = [
            None if each is None else tf.identity(tf.convert_to_tensor(each)) for each in gradients
        ]
        made.update(given=list(given), outputs=outputs, incoming=incoming, gradients=gradients)

    try:
        whole = tf.compat.v1.wrap_function(both, specs)
    except (LookupError, NotImplementedError, TypeError, ValueError) as error:
        raise UnimplementedError(f"TensorFlow cannot differentiate it: {error}") from None
    gradients = [each for each in made["gradients"] if each is not None]
    kept = _needed_from_forward(whole.graph, made["outputs"], made["given"], gradients)
    return Passes(
        whole.prune(made["given"], [*made["outputs"], *kept]),
        whole.prune([*kept, *made["incoming"]], gradients),
        [each is not None for each in made["gradients"]],
    )


def _needed_from_forward(
    graph: Any, outputs: list[Any], given: list[Any], gradients: list[Any]
) -> list[Any]:
    """Returns the inputs, and the results of the forward ops, that the gradients are made from."""
    forward = _ancestors([each.op for each in outputs], set()) | {each.op for each in given}
    forward -= {each.op for each in graph.internal_captures}  # Both functions capture them.
    backward = _ancestors([each.op for each in gradients], forward)
    crossing = (x for op in graph.get_operations() if op in backward for x in op.inputs)
    return list({x.ref(): x for x in crossing if x.op in forward}.values())


def _ancestors(ops: list[Any], stop: set[Any]) -> set[Any]:
    """Returns `ops` and those that they take values from, short of any in `stop`."""
    found = set()
    while ops:
        if (op := ops.pop()) not in found and op not in stop:
            found.add(op)
            ops += (each.op for each in op.inputs)
    return found
