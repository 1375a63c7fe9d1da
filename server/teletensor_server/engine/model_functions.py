"""Lists a loaded model's functions, and describes them so that a client can bind its arguments.

A description is JSON. Each function has `parameters`, `defaults` and `traces`, and each trace gives
its `inputs` and `results` as nests whose tensors are numbered. A tensor in a default also has its
elements, as `data`, in base64.
"""

import base64
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from teletensor._wire import codec, dtypes
from teletensor._wire.errors import InvalidArgumentError
from teletensor_server.engine import private
from teletensor_server.engine.calls import Call
from teletensor_server.engine.private import EagerTensor


class Function(NamedTuple):
    """One concrete function of a model or a graph, as the worker calls it."""

    call: Callable[[], Call]  # Made when it is first needed, as most of a model's never are.
    inputs: Sequence[tuple[str, Any]]  # Each one's name, and its TensorShape or None.
    captured: Sequence[EagerTensor]
    outputs: int
    keep: object  # What it needs alive.
    concrete: Any = None  # TensorFlow's own object, if it is a loaded model's.
    has_seeded_op: bool = False  # Found only for a function that a client has sent.

    def check(self, values: Sequence[EagerTensor]) -> None:
        """Raises unless `values` have the shapes that the function takes."""
        for (name, shape), value in zip(self.inputs, values, strict=True):
            if shape is not None and not shape.is_compatible_with(given := private.shape_of(value)):
                raise InvalidArgumentError(f"the input {name} has shape {given}, and needs {shape}")


class Describer:
    """Describes a model as JSON, in which a trace's `number` is its place in `functions`.

    `call_of` takes the name of a function in TensorFlow's library. Each function holds on to
    `keep`.
    """

    def __init__(self, call_of: Callable[[str], Call], keep: object) -> None:

        self._call_of = call_of
        self.functions: list[Function] = []
        self._keep = keep

    def model(self, root: Any) -> dict[str, Any]:
        """Describes the signatures and the `tf.function`s of a loaded model."""
        signatures = sorted(getattr(root, "signatures", {}).items())
        children = sorted(tf.train.TrackableView.children(root).items())
        return {
            "signatures": {name: self._signature(each) for name, each in signatures},
            "functions": {
                name: self._polymorphic(each)
                for name, each in children
                if hasattr(each, "concrete_functions")
            },
        }

    def _signature(self, concrete: Any) -> dict[str, Any]:
        names = private.keywords_of(concrete)
        inputs = {name: _tensor(n, concrete.inputs[n]) for n, name in enumerate(names)}
        return {
            "parameters": names,
            "defaults": {},
            "traces": [self._trace(concrete, inputs, names)],
        }

    def _polymorphic(self, function: Any) -> dict[str, Any]:
        """Describes a `tf.function`, which may have several traces."""
        spec = function.function_spec.fullargspec
        parameters = list(spec.args)
        defaults = dict(zip(parameters[::-1], (spec.defaults or ())[::-1], strict=False))
        for concrete in function.concrete_functions[:1]:  # Keras leaves its inputs' names out.
            for number, each in enumerate(concrete.structured_input_signature[0]):
                if parameters[number : number + 1] == [f"args_{number}"]:
                    parameters[number] = getattr(each, "name", None) or parameters[number]
        traces = []
        for concrete in function.concrete_functions:
            args, kwargs = concrete.structured_input_signature
            leaves: list[Any] = []
            keys = [*parameters, *(f"argument {n + 1}" for n in range(len(parameters), len(args)))]
            given = [*zip(keys, args, strict=False), *sorted(kwargs.items())]
            inputs = {}
            names: list[str] = []
            for key, value in given:
                inputs[key] = _describe(value, leaves)
                names += [key] * (len(leaves) - len(names))
            traces.append(self._trace(concrete, inputs, names))
        defaults |= spec.kwonlydefaults or {}
        described = {name: _describe(value, [], with_data=True) for name, value in defaults.items()}
        return {"parameters": parameters, "defaults": described, "traces": traces}

    def _trace(self, concrete: Any, inputs: dict[str, Any], names: list[str]) -> dict[str, Any]:
        """Describes one concrete function, and adds it to `functions`."""
        shapes = [(name, each.shape) for name, each in zip(names, concrete.inputs, strict=False)]
        concrete.add_to_graph()
        call, count = cache(partial(self._call_of, concrete.name.decode())), len(concrete.outputs)
        captured = concrete.captured_inputs
        self.functions.append(Function(call, shapes, captured, count, self._keep, concrete))
        return describe_call(concrete, len(self.functions) - 1) | {
            "inputs": inputs,
            "results": _describe(concrete.structured_outputs, []),
        }


def describe_call(concrete: Any, number: int) -> dict[str, Any]:
    """Describes how many inputs a function takes besides its captures, and what it gives."""
    return {
        "number": number,
        "count": len(concrete.inputs) - len(concrete.captured_inputs),
        "outputs": [_tensor(n, each)["tensor"] for n, each in enumerate(concrete.outputs)],
    }


def _tensor(number: int, spec: Any) -> dict[str, Any]:
    shape = None if spec.shape.rank is None else spec.shape.as_list()
    return {"tensor": [number, spec.dtype.as_datatype_enum, shape]}


def _describe(part: Any, leaves: list[Any], *, with_data: bool = False) -> dict[str, Any]:
    """Describes a nest, and adds its tensors to `leaves` in the order of `tf.nest.flatten`."""
    describe = partial(_describe, leaves=leaves, with_data=with_data)
    if isinstance(part, Mapping):
        return {"dict": [[key, describe(part[key])] for key in sorted(part)]}
    if isinstance(part, list | tuple):
        kind = "list" if isinstance(part, list) else "tuple"
        named = {"fields": part._fields} if hasattr(part, "_fields") else {}
        return {kind: list(map(describe, part)), **named}
    if isinstance(part, tf.Tensor | tf.TensorSpec):
        leaves.append(part)
        described = _tensor(len(leaves) - 1, part)
        if with_data and hasattr(part, "numpy"):
            dtype = dtypes.as_dtype(part.dtype)
            data = codec.encode(np.asarray(private.view(part), dtype.dtype), dtype)
            described["data"] = base64.b64encode(data).decode()
        return described
    if part is None or isinstance(part, bool | int | float | str):
        return {"value": part}
    components = tf.nest.flatten(part, expand_composites=True)  # Of a sparse or ragged tensor.
    if all(isinstance(each, tf.Tensor | tf.TensorSpec) for each in components):
        return describe(tuple(components))
    return {"value": repr(part)}
