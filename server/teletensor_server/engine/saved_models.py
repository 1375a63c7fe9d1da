"""Loads a SavedModel. TensorFlow's loader is shown only a copy that has passed the policy."""

import contextlib
import copy
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.framework import variable_pb2
from tensorflow.core.protobuf import meta_graph_pb2, saved_model_pb2

from teletensor._formats.arrays import Entry
from teletensor._formats.model_files import GRAPH_FILES
from teletensor._formats.tf_gradients import split_for_gradient
from teletensor._wire.errors import Error, InvalidArgumentError
from teletensor_server.engine import (
    checkpoints,
    load_errors,
    private,
    ref_variables,
    saved_optimizers,
)
from teletensor_server.engine.calls import Call
from teletensor_server.engine.engine import Engine, explain
from teletensor_server.engine.foreign import Intake, by_name, needed_functions
from teletensor_server.engine.meta_graphs import public_signatures, read_meta_graph, tensor_names
from teletensor_server.engine.model_functions import Function, describe_call
from teletensor_server.engine.nodes import node_of
from teletensor_server.engine.resources import Resources

_INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op", "table_initializer")


class SavedModel:
    """One model, whose files or links to them are in `folder`. Errors call it `shown`.

    Making this checks the graph, and writes the checked copy into `folder`. Nothing of the model's
    runs until `load`. `size` is the bytes of its graph and weights.
    """

    root: Any  # What `tf.saved_model.load` gave.

    def __init__(self, engine: Engine, resources: Resources, folder: Path, shown: str) -> None:
        self._engine, self._folder, self._shown = engine, folder, shown
        self._owner, self._resources = resources, resources.apart()
        self._splitting = threading.Lock()
        graph = read_meta_graph(folder, shown)
        size = graph.ByteSize()
        self._intake = Intake(engine, self._resources, engine.screen.for_graph(size, folder))
        weights = f"{shown}/variables/variables"
        entries: dict[str, Entry] = {}
        if (folder / "variables").exists():
            entries = checkpoints.list_tensors(folder / "variables/variables", weights)
            checkpoints.check_only_data(entries, weights)
        elif any(node.HasField("variable") for node in graph.object_graph_def.nodes):
            raise load_errors.incomplete(shown, "its folder `variables`")
        self.size = size + sum(entry.size for entry in entries.values())
        try:
            self._screen(graph)
        except Error as error:
            raise type(error)(f"{shown}: {error}") from None
        for name in GRAPH_FILES:
            (folder / name).unlink(missing_ok=True)  # It may be a link to the original.
        checked = saved_model_pb2.SavedModel(meta_graphs=[graph])
        (folder / GRAPH_FILES[0]).write_bytes(checked.SerializeToString())

    def _screen(self, meta_graph: Any) -> None:
        """Drops what a load does not use, such as the ops that save, and checks the rest."""
        graph, objects = meta_graph.graph_def, meta_graph.object_graph_def
        if meta_graph.HasField("object_graph_def"):
            wanted = {node.constant.operation for node in objects.nodes}
        else:
            wanted = _ancestors(graph, _roots_of_session(meta_graph))
        _keep_only(graph.node, [node.name in wanted for node in graph.node])
        library = by_name(graph.library)
        custom = [each.gradient_func for each in graph.library.registered_gradients]
        kept = needed_functions(library, graph.node, [*objects.concrete_functions, *custom]).keys()
        _keep_only(
            graph.library.function, [f.signature.name in kept for f in graph.library.function]
        )
        graph.library.ClearField("gradient")
        if meta_graph.HasField("object_graph_def"):
            saved_optimizers.replace(objects)
        else:
            served = _ancestors(graph, _tensors_of(public_signatures(meta_graph).values()))
            ref_variables.convert(meta_graph, self._engine.catalog.registered, served)
        functions = by_name(graph.library)
        if len(functions) != len(graph.library.function):
            raise InvalidArgumentError("two of its functions have one name")
        self._intake.functions(functions)
        self._intake.nodes(graph.node, functions)

    def load(self, device: str) -> None:
        """Has TensorFlow load the model onto `device`, as `root`."""
        try:
            with tf.device(device):
                self.root = tf.saved_model.load(str(self._folder))
        except Exception as error:
            if isinstance(error, MemoryError) or explain(error).code == tf.errors.PERMISSION_DENIED:
                raise
            self._engine.cleanups_due += 1
            raise load_errors.of_model(error, self._folder, self._shown) from None

    def variables(self) -> list[Any]:
        """Returns the variables: those that the model lists, the rest in file order, then slots."""
        listed = getattr(self.root, "variables", ())
        parts = [*(listed if isinstance(listed, list) else ()), *private.parts_of(self.root)]
        parts += saved_optimizers.slots_of(parts)
        return list({id(each): each for each in parts if isinstance(each, tf.Variable)}.values())

    def gradient_passes(
        self, function: Function, inputs: list[int], variables: list[int]
    ) -> tuple[list[Function], dict[str, Any]]:
        """Makes and describes the two functions for the gradients of some inputs and variables."""
        own = self.variables()
        if not (
            set(inputs) <= set(range(len(function.inputs)))
            and set(variables) <= set(range(len(own)))
        ):
            raise InvalidArgumentError(
                "the function has no such input, or the model no such variable"
            )
        sources = [own[each] for each in variables]
        with self._splitting:  # TensorFlow keeps a function's gradient with the function.
            *passes, connected = split_for_gradient(function.concrete, inputs, sources)
        described = [describe_call(each, number) for number, each in enumerate(passes)]
        made = [self._taken_in(each, function.keep) for each in passes]
        return made, {"passes": described, "connected": connected}

    def _taken_in(self, concrete: Any, keep: object) -> Function:
        """Checks a function that TensorFlow has derived from the model's, as it would a new one."""
        library = by_name(concrete.graph.as_graph_def().library)
        name = concrete.function_def.signature.name
        functions = needed_functions(library | {name: concrete.function_def}, names=[name])
        functions = {key: copy.deepcopy(each) for key, each in functions.items()}
        self._intake.functions(functions)
        attrs = self._engine.runtime.call_attrs()
        call = Call(self._engine, self._owner, functions, name, attrs=attrs)
        count = len(concrete.inputs) - len(concrete.captured_inputs)
        inputs = [(each.name, None) for each in concrete.inputs[:count]]
        return Function(lambda: call, inputs, concrete.captured_inputs, len(concrete.outputs), keep)

    def __del__(self) -> None:
        """Destroys the model's named resources, such as tables, which would outlive it."""
        if hasattr(self, "root"):
            functions = list(getattr(self.root, "signatures", {}).values())
            for part in private.parts_of(self.root):
                if not isinstance(part, tf.Variable) and hasattr(part, "resource_handle"):
                    self._resources.track_handle(id(part), part.resource_handle)
            if hasattr(self.root, "prune") and functions:  # It is TensorFlow 1's kind of model.
                for op in self.root.graph.get_operations():
                    if "Table" in op.type and "shared_name" in op.node_def.attr:
                        self._resources.track_maker(self._engine.host, op.node_def)
            self._engine.cleanups_due += 1
        self._resources.destroy()


def _keep_only(messages: Any, wanted: list[bool]) -> None:
    """Deletes from a repeated field the messages that are not `wanted`."""
    for index in reversed(range(len(wanted))):
        if not wanted[index]:
            del messages[index]


def _tensors_of(signatures: Iterable[Any]) -> Iterator[str]:
    for signature in signatures:
        for info in (*signature.inputs.values(), *signature.outputs.values()):
            yield from (place.get() for place in tensor_names(info))


def _roots_of_session(meta_graph: Any) -> Iterator[str]:
    """Yields the names of what a TensorFlow 1 model runs, and drops its other collections."""
    yield from _tensors_of(meta_graph.signature_def.values())
    saver = meta_graph.saver_def
    if meta_graph.HasField("saver_def"):
        saver.save_tensor_name = saver.filename_tensor_name
        yield from (saver.filename_tensor_name, saver.restore_op_name)
    yield from (asset.tensor_info.name for asset in meta_graph.asset_file_def)
    for key, collection in list(meta_graph.collection_def.items()):
        if key in _INIT_COLLECTIONS:
            yield from collection.node_list.value
        elif key in ref_variables.COLLECTIONS:
            yield from (n for each in collection.bytes_list.value for n in _variable_ops(each))
        elif key == "saved_model_assets":
            for each in collection.any_list.value:
                with contextlib.suppress(DecodeError):
                    yield meta_graph_pb2.AssetFileDef.FromString(each.value).tensor_info.name
        else:
            del meta_graph.collection_def[key]


def _ancestors(graph: Any, roots: Iterator[str]) -> set[str]:
    """Returns the names of `roots`, and of all nodes that they need or must be placed with."""
    nodes = {node.name: node for node in graph.node}
    found: set[str] = set()
    waiting = list(roots)
    while waiting:
        name = node_of(waiting.pop())
        if name in nodes and name not in found:
            found.add(name)
            waiting += nodes[name].input
            if "_class" in nodes[name].attr:  # Each is "loc:@" and a node's name.
                waiting += (each.decode()[5:] for each in nodes[name].attr["_class"].list.s)
    return found


def _variable_ops(serialized: bytes) -> list[str]:
    """Returns the names of the nodes that a serialized VariableDef refers to."""
    about = variable_pb2.VariableDef.FromString(serialized)
    names = about.variable_name, about.initializer_name, about.snapshot_name
    return [*names, about.initial_value_name]
