"""A `tf.function` or Keras model that runs on a worker."""

import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from teletensor._array.rules.conversion import asarray
from teletensor._array.variable import Variable
from teletensor._core.convert import leaf_types, python_kind, to_array
from teletensor._core.fetch import fetch
from teletensor._core.handle import Handle, Shape
from teletensor._core.raw_ops import find
from teletensor._core.scope import scoped
from teletensor._core.tensor import Tensor
from teletensor._formats.tf_gradients import split_for_gradient
from teletensor._interop.binding import input_handle
from teletensor._interop.calls import Passes, RemoteFunction, Splitter
from teletensor._interop.folders import put_bytes
from teletensor._interop.tf_datasets import calls_python
from teletensor._interop.variables import named
from teletensor._remote.cluster.requests import ask
from teletensor._remote.tensors.devices import RemoteDevice
from teletensor._wire import dtypes
from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError, UnimplementedError

_MAX_CALL_FORMS = 256
_DATA = object()  # A tensor's place among the arguments.


def _spec(tensor: Any) -> tuple[dtypes.DType, Shape]:
    shape = None if tensor.shape.rank is None else tuple(tensor.shape.as_list())
    return dtypes.as_dtype(tensor.dtype), shape


def _is_data(leaf: Any) -> bool:
    """Whether a leaf is a tensor or an array, which is passed in, and not fixed in the trace."""
    return isinstance(leaf, Tensor | np.ndarray | np.generic) or tf.is_tensor(leaf)


def _converted_for(value: Any, spec: Any) -> Any:
    """Converts an argument for an input signature, as TensorFlow would."""
    if isinstance(spec, Mapping) and isinstance(value, Mapping):
        return {key: _converted_for(item, spec.get(key)) for key, item in value.items()}
    if type(spec) in (list, tuple) and type(value) in (list, tuple) and len(spec) == len(value):
        return type(spec)(map(_converted_for, value, spec))
    if not isinstance(spec, tf.TensorSpec):
        return value
    value = value.numpy() if tf.is_tensor(value) else value
    handle = input_handle(spec.name or "argument", value, *_spec(spec))
    if isinstance(value, Tensor) or handle.value is None:
        return value
    return handle.value.astype(handle.dtype.dtype, copy=False)


def _as_plain_data(leaf: Any) -> Any:
    """Converts a TensorFlow or NumPy value to an array. Other leaves stay as they are."""
    if isinstance(leaf, Tensor) or not _is_data(leaf):
        return leaf
    if not hasattr(leaf, "__array__") or isinstance(leaf, tf.RaggedTensor):
        raise UnimplementedError(f"from_tf: an input is a {type(leaf).__name__}; make it dense")
    return to_array(np.asarray(leaf), None, dtypes.float32)[0]


def _identity(leaf: Any) -> Any:
    """Returns what tells apart two arguments that print alike, such as models of one name."""
    if isinstance(leaf, float | complex):  # A NaN is not equal to itself.
        return None
    try:
        hash(leaf)
    except TypeError:
        return id(leaf)
    return leaf


def _serial_number(variable: Any) -> int:
    """Returns a number that is higher for a variable made later. TensorFlow has no public one."""
    return int(variable.handle._id)


def _listed_variables(source: Any) -> list[tuple[Any, bool]]:
    """Lists a model's or module's variables in its own order, each with whether it is trainable."""
    if isinstance(source, tf.types.experimental.ConcreteFunction):  # It keeps them in a set.
        return []
    listed = []
    for each in getattr(source, "variables", ()):
        variable = each if isinstance(each, tf.Variable) else each.value  # Keras 3 wraps them.
        if not isinstance(variable, tf.Variable):
            raise InvalidTypeError("from_tf: Keras must run with KERAS_BACKEND=tensorflow")
        listed.append((variable, each.trainable))
    return listed


class _Trace(NamedTuple):
    """One of TensorFlow's traces, and its copy on the worker."""

    concrete: Any
    function: RemoteFunction
    form: Any  # The call's arguments, kept so that no other object gets an id in the trace's key.


class MovedFunction:
    """A `tf.function` or Keras model on a worker, as `from_tf` returns it.

    TensorFlow traces it here, for each new form of call, and the worker runs the traces.

    Attributes:
        variables: The worker's copies, each with its `name`. Those that a model or module lists
            come first, in its order, and the rest in the order in which the program made them.
            The originals are not read again, and change only through `copy_back`.
    """

    def __init__(self, source: Any, device: RemoteDevice) -> None:
        self.device = device
        self.variables: list[Variable] = []
        self._copies: dict[int, tuple[Any, Handle]] = {}  # With each original, to keep its id.
        self._variable_copies: dict[int, Variable] = {}  # By `_serial_number`.
        self._originals: dict[int, Any] = {}  # Likewise.
        self._by_call: dict[Any, _Trace] = {}
        self._lock = threading.RLock()
        self._source = source
        if getattr(source, "input_signature", None) is not None:
            source = source.get_concrete_function()
        is_concrete = isinstance(source, tf.types.experimental.ConcreteFunction)
        self._specs: dict[str | int, Any] = {}  # By position, and by name.
        if is_concrete:
            positional, keywords = source.structured_input_signature
            names = zip(source.function_type.parameters, positional, strict=False)
            self._specs = dict([*enumerate(positional), *names, *keywords.items()])
        self._copy_variables(source.variables if is_concrete else ())
        self._is_keras = hasattr(source, "compute_output_shape")
        # A model that was built for any batch size need not be traced for each.
        built = tf.nest.flatten(getattr(source, "inputs", None)) if self._is_keras else [None]
        self._any_batch = all(each is not None and each.shape[:1] == (None,) for each in built)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        first = args[0] if args else None
        if self._is_keras and isinstance(first, list) and python_kind(leaf_types(first)):
            # A list of Python values is one array, and not several inputs.
            array, _ = to_array(first, None, dtypes.float32)
            args = array, *args[1:]
        given = (
            tuple(
                _converted_for(each, self._specs.get(number)) for number, each in enumerate(args)
            ),
            {name: _converted_for(each, self._specs.get(name)) for name, each in kwargs.items()},
        )
        inputs = tf.nest.map_structure(_as_plain_data, given)
        data = list(filter(_is_data, tf.nest.flatten(inputs)))
        form = tf.nest.map_structure(lambda leaf: _DATA if _is_data(leaf) else leaf, inputs)
        types: Any = tuple((dtypes.as_dtype(each.dtype), each.shape) for each in data)
        with self._lock:
            concrete, function, _ = self._trace_for(form, types)
        outputs = function([input_handle("", x, *t) for x, t in zip(data, types, strict=True)])

        def result(leaf: Any) -> Any:
            parts = [] if leaf is None else tf.nest.flatten(leaf, expand_composites=True)
            made = [outputs.pop(0) for _ in parts]
            return made[0] if isinstance(leaf, tf.Tensor) else tuple(made) or None

        return tf.nest.map_structure(result, concrete.structured_outputs)

    def _trace_for(self, form: Any, types: tuple[Any, ...]) -> _Trace:
        """Returns the trace for a call: if it can, one that takes any batch size."""
        if not self._any_batch:
            return self._trace_exactly(form, types)
        any_batch = tuple((dtype, shape and (None, *shape[1:])) for dtype, shape in types)
        try:
            return self._trace_exactly(form, any_batch)
        except (TypeError, ValueError):  # A layer may use the batch size as a number.
            pass
        trace = self._trace_exactly(form, types)
        self._any_batch = False
        return trace

    def _trace_exactly(self, form: Any, types: tuple[Any, ...]) -> _Trace:
        """Returns the trace for just these dtypes and shapes, making and sending it if new."""
        key, source = (repr(form), *map(_identity, tf.nest.flatten(form)), types), self._source

        def flat(*tensors: Any) -> Any:
            left = iter(tensors)
            args, kwargs = tf.nest.map_structure(lambda x: next(left) if x is _DATA else x, form)
            return source(*args, **kwargs)

        if key not in self._by_call:
            if len(self._by_call) >= _MAX_CALL_FORMS:
                self._by_call.clear()
            specs = (tf.TensorSpec(shape, dtype._code) for dtype, shape in types)
            concrete = tf.function(flat).get_concrete_function(*specs)
            function = self._send(concrete, _splitter(self._split, concrete))
            self._by_call[key] = _Trace(concrete, function, form)
        return self._by_call[key]

    def copy_back(self) -> None:
        """Waits for the worker's values of the variables, and assigns them to the originals."""
        with self._lock:
            for number, value in fetch(self._variable_copies).items():
                self._originals[number].assign(value)

    def _split(self, concrete: Any, inputs: list[int], captures: list[int]) -> Passes:
        """Sends a trace's two passes, for the gradients of some of its inputs and captures."""
        with self._lock:
            by_handle = {id(each.handle): each for each in self._originals.values()}
            variables = [by_handle[id(concrete.captured_inputs[each])] for each in captures]
            *passes, connected = split_for_gradient(concrete, inputs, variables)
            forward, backward = map(self._send, passes)
        return Passes(forward, backward, connected)

    def _send(self, concrete: Any, split: Splitter | None = None) -> RemoteFunction:
        """Sends a trace to the worker, with copies of what it captured."""
        graph = tf.compat.v1.GraphDef(library=concrete.graph.as_graph_def().library)
        graph.library.function.append(concrete.function_def)
        if calls_python(graph):
            raise InvalidArgumentError(
                "from_tf: the function calls Python, through tf.py_function or tf.numpy_function, "
                "and a worker never runs a client's Python code. Use TensorFlow's ops"
            )
        self._copy_variables(concrete.variables)
        captured = [self._captured(each, graph) for each in concrete.captured_inputs]
        data = put_bytes(self.device, graph.SerializeToString())
        _, handle = ask(self.device, "Model.Function", [data], name=concrete.name.decode())
        count, outputs = len(concrete.inputs) - len(captured), list(map(_spec, concrete.outputs))
        return RemoteFunction(self.device, handle, count, captured, outputs, split)

    def _copy_variables(self, used: Iterable[Any]) -> None:
        """Copies those that are new, among `used` and the source's own, and puts all in order.

        A list is saved by position, so the order must not depend on which call came first, or on
        whether a model had been built when it was moved.
        """
        listed = _listed_variables(self._source)
        copies = self._variable_copies
        for variable, trainable in [*listed, *((each, each.trainable) for each in used)]:
            if _serial_number(variable) not in copies:
                value, dtype = np.asarray(variable.numpy()), dtypes.as_dtype(variable.dtype)
                copy = Variable(value, self.device, trainable, dtype=dtype)
                self._copies[id(variable.handle)] = variable.handle, copy._resource._handle
                copies[_serial_number(variable)] = named(copy, variable.name)
                self._originals[_serial_number(variable)] = variable
        order = [*(_serial_number(variable) for variable, _ in listed), *sorted(copies)]
        self.variables[:] = [copies[number] for number in dict.fromkeys(order)]

    def _captured(self, tensor: Any, graph: Any) -> Handle:
        """Returns the worker's copy of a captured variable, table or constant, made only once."""
        if id(tensor) not in self._copies:
            with scoped(device=self.device, handler=None):
                if tensor.dtype == tf.resource:
                    copy = _copy_table(tensor, graph)
                elif tensor.dtype == tf.variant:
                    raise UnimplementedError("from_tf: the function has captured a variant tensor")
                else:
                    copy = asarray(tensor.numpy(), dtypes.as_dtype(tensor.dtype))
            self._copies[id(tensor)] = tensor, copy._handle
        _original, handle = self._copies[id(tensor)]
        return handle


def _splitter(split: Callable[..., Passes], concrete: Any) -> Splitter:
    """Binds a method weakly, since a cycle would keep the worker's copies after their last use."""
    method = weakref.WeakMethod(split)

    def passes(inputs: list[int], captures: list[int]) -> Passes:
        if (bound := method()) is None:
            raise UnimplementedError("what from_tf returned has been dropped, so keep it")
        return bound(concrete, inputs, captures)

    return passes


def _copy_table(handle: Any, graph: Any) -> Tensor:
    """Copies a lookup table to the worker.

    A handle does not tell its table's dtypes, so those of each lookup in `graph` are tried.
    """
    nodes = [node for function in graph.library.function for node in function.node_def]
    uses = [node for node in nodes if node.op in ("LookupTableFindV2", "LookupTableInsertV2")]
    for codes in sorted({(node.attr["Tin"].type, node.attr["Tout"].type) for node in uses}):
        key, value = map(tf.as_dtype, codes)
        try:  # Exporting with the wrong dtypes would abort the process.
            tf.raw_ops.LookupTableFindV2(
                table_handle=handle, keys=tf.zeros([0], key), default_value=tf.zeros([], value)
            )
        except tf.errors.OpError:
            continue
        contents = tf.raw_ops.LookupTableExportV2(table_handle=handle, Tkeys=key, Tvalues=value)
        if contents[0].shape.rank != 1:
            break
        mutable = _is_mutable(handle, key, value)
        make_table = find("AnonymousMutableHashTable" if mutable else "AnonymousHashTable")
        table: Tensor = make_table(key_dtype=key, value_dtype=value)
        keys, values = (asarray(each.numpy(), each.dtype) for each in contents)
        find("LookupTableImportV2")(table_handle=table, keys=keys, values=values)
        return table
    raise UnimplementedError(
        "from_tf: the function has captured a resource that is neither a variable nor a hash table "
        "of scalars. Save it with tf.saved_model.save, and use tt.load_model"
    )


def _is_mutable(handle: Any, key: Any, value: Any) -> bool:
    """Whether a table can be added to, which it finds out by inserting nothing."""
    try:
        tf.raw_ops.LookupTableInsertV2(
            table_handle=handle, keys=tf.zeros([0], key), values=tf.zeros([0], value)
        )
    except tf.errors.UnimplementedError:
        return False
    return True
