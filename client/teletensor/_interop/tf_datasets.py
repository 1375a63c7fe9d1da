"""A `tf.data` pipeline that runs on a worker."""

import hashlib
import secrets
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

import tensorflow as tf

from teletensor._core.fetch import fetch_async
from teletensor._core.raw_ops import find
from teletensor._core.scope import scoped
from teletensor._core.tensor import Tensor, wrap
from teletensor._interop.folders import put_bytes
from teletensor._interop.paths import check_immediate
from teletensor._remote.cluster.requests import ask, pick
from teletensor._remote.tensors.devices import RemoteDevice
from teletensor._wire import dtypes
from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError, UnimplementedError

_PREFETCHED = 2
_SALT = secrets.token_bytes(16)  # So that pinned seeds differ from one run to the next.
# The random ops of a pipeline, each with the attr that says whether every pass differs.
_VARIES_EACH_PASS = {
    "ShuffleDatasetV3": "reshuffle_each_iteration",
    "RandomDatasetV2": "rerandomize_each_iteration",
}
_CALLS_PYTHON = (
    "from_tf: the pipeline calls Python, through tf.py_function, tf.numpy_function or "
    "from_generator, and a worker never runs a client's Python code. Use TensorFlow's ops, or "
    "iterate here and send the batches with tt.prefetch"
)


def calls_python(graph: Any) -> bool:
    """Whether a `GraphDef`, or one of its functions, has an op that calls Python."""
    nodes = [*graph.node, *(node for each in graph.library.function for node in each.node_def)]
    return any("PyFunc" in node.op for node in nodes)


class RemoteDataset:
    """A `tf.data` pipeline on a worker, as `from_tf` returns it. It yields nests of tensors.

    Each pass over it starts the pipeline again. Paths in the pipeline are the worker's.
    """

    def __init__(self, dataset: Any, device: RemoteDevice) -> None:
        self.element_spec = dataset.element_spec
        self._device = device
        self._length = int(dataset.cardinality())
        specs = tf.nest.flatten(self.element_spec)
        for spec in specs:
            if not isinstance(spec, (tf.TensorSpec, tf.NoneTensorSpec)):
                kind = type(spec).__name__.removesuffix("Spec")
                raise UnimplementedError(
                    f"from_tf: the pipeline yields a {kind}; map that to dense tensors"
                )
        specs = [spec for spec in specs if isinstance(spec, tf.TensorSpec)]
        self._shapes = [None if s.shape.rank is None else tuple(s.shape.as_list()) for s in specs]
        self._attrs = {
            "output_types": [dtypes.as_dtype(spec.dtype) for spec in specs],
            "output_shapes": self._shapes,
        }
        data = put_bytes(device, _serialize(dataset.prefetch(_PREFETCHED)))
        _, bundle = ask(device, "Model.Dataset", [data])
        self._dataset = wrap(pick(device, bundle, 0, dtypes.variant, ()))

    def __len__(self) -> int:
        if self._length < 0:
            raise InvalidTypeError("the dataset's length is unknown or infinite")
        return self._length

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        check_immediate("a dataset")
        iterator = self._run("AnonymousIteratorV3", **self._attrs)
        self._run("MakeIterator", dataset=self._dataset, iterator=iterator)
        # A wait, so that a lost dataset raises its own error, and no op finds the iterator blank.
        self._run("DatasetCardinality", input_dataset=self._dataset).numpy()
        optional, present = self._ask_for_next(iterator)
        while present.result():
            tensors = self._run("OptionalGetValue", optional=optional, **self._attrs)
            # Before the program queues its work on this element, so that it need not wait for that.
            optional, present = self._ask_for_next(iterator)
            for tensor, shape in zip(tensors, self._shapes, strict=True):
                tensor._handle.shape = shape
            yield self._element(tensors)

    def _element(self, tensors: list[Tensor]) -> Any:
        """Puts one element's tensors in the nest of `element_spec`."""
        return tf.nest.map_structure(
            lambda spec: tensors.pop(0) if isinstance(spec, tf.TensorSpec) else None,
            self.element_spec,
        )

    def _ask_for_next(self, iterator: Tensor) -> tuple[Tensor, Future[Any]]:
        """Queues the next element. Returns its optional, and a future of whether it has a value."""
        optional = self._run("IteratorGetNextAsOptional", iterator=iterator, **self._attrs)
        return optional, fetch_async(self._run("OptionalHasValue", optional=optional))

    def _run(self, op: str, **arguments: Any) -> Any:
        with scoped(device=self._device, handler=None):
            return find(op)(**arguments)


def _serialize(dataset: Any) -> bytes:
    """Returns a pipeline as a serialized `GraphDef`, or raises if a worker could not run it."""
    try:
        data: bytes = tf.raw_ops.DatasetToGraphV2(
            input_dataset=tf.data.experimental.to_variant(dataset),
            external_state_policy=1,  # Ops with state, such as random ones, go too.
            strip_device_assignment=True,
        ).numpy()
    except tf.errors.OpError as error:
        if "Generator" in error.message or "PyFunc" in error.message:
            raise InvalidArgumentError(_CALLS_PYTHON) from None
        raise InvalidArgumentError(f"from_tf: cannot send the pipeline: {error.message}") from None
    graph = tf.compat.v1.GraphDef.FromString(data)
    if calls_python(graph):
        raise InvalidArgumentError(_CALLS_PYTHON)
    return bytes(graph.SerializeToString()) if _pin_seeds(graph) else data


def _pin_seeds(graph: Any) -> bool:
    """Gives a seed to each unseeded shuffle that is not to change. Returns whether there was one.

    Such a shuffle must have one order wherever it is used, as in a split. Its seed is in a resource
    that stays in this process, so one is made of that resource's name.
    """
    nodes = {node.name: node for node in graph.node}
    pinned = False
    for node in graph.node:
        varies = _VARIES_EACH_PASS.get(node.op)
        if varies and not node.attr[varies].b:
            # Its last inputs are two seeds and the resource.
            constants = [nodes.get(name) for name in node.input[-3:]]
            if any(each is None or each.op != "Const" for each in constants):
                continue
            *seeds, generator = (nodes[name].attr["value"].tensor for name in node.input[-3:])
            if not any(map(tf.make_ndarray, seeds)):
                digest = hashlib.sha256(_SALT + generator.SerializeToString()).digest()
                seeds[0].CopyFrom(tf.make_tensor_proto(int.from_bytes(digest[:7]) + 1, tf.int64))
                pinned = True
    return pinned
