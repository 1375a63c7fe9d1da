"""Loading a SavedModel. TensorFlow's loader is shown only a copy that has passed the policy."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf import text_format
from google.protobuf.message import DecodeError
from tensorflow.core.framework import variable_pb2
from tensorflow.core.protobuf import meta_graph_pb2, saved_model_pb2

from teletensor._wire.errors import Error
from teletensor._wire.files.arrays import Entry
from teletensor._wire.files.formats import damaged
from teletensor._wire.files.model_files import GRAPH_FILES
from teletensor_server.engine import checkpoints, private, ref_variables
from teletensor_server.engine.engine import Engine, explain
from teletensor_server.engine.foreign import Intake, by_name, needed_functions
from teletensor_server.engine.resources import Resources

_INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op", "table_initializer")


def read_meta_graph(folder: Path, shown: str) -> Any:
    """The one for serving, if there are several."""
    binary, text = (folder / name for name in GRAPH_FILES)
    model = saved_model_pb2.SavedModel()
    try:
        if binary.exists():
            model.ParseFromString(binary.read_bytes())
        else:
            text_format.Parse(text.read_text("utf-8-sig"), model)
    except (DecodeError, text_format.ParseError, UnicodeError):
        raise damaged(f"{shown}/saved_model.pb", "it cannot be parsed") from None
    if not model.meta_graphs:
        raise damaged(f"{shown}/saved_model.pb", "it has no graph")
    return min(model.meta_graphs, key=lambda each: list(each.meta_info_def.tags) != ["serve"])


def describe_signatures(meta_graph: Any) -> dict[str, Any]:
    def side(tensors: Any) -> dict[str, Any]:
        shapes = {name: tf.TensorShape(info.tensor_shape) for name, info in tensors.items()}
        return {
            name: [tensors[name].dtype, None if shape.rank is None else shape.as_list()]
            for name, shape in sorted(shapes.items())
        }

    return {
        name: {"inputs": side(each.inputs), "outputs": side(each.outputs)}
        for name, each in sorted(meta_graph.signature_def.items())
        if not name.startswith("__")
    }


class SavedModel:
    """`folder` holds its files, or links to them. Making this runs nothing of the model's."""

    root: Any

    def __init__(self, engine: Engine, resources: Resources, folder: Path, shown: str) -> None:
        self._engine, self._folder, self._shown = engine, folder, shown
        self._resources = resources.apart()
        graph = read_meta_graph(folder, shown)
        size = graph.ByteSize()
        self._intake = Intake(engine, self._resources, engine.screen.for_graph(size, folder))
        self._weights = f"{shown}/variables/variables"
        entries: dict[str, Entry] = {}
        if (folder / "variables").exists():
            entries = checkpoints.list_tensors(folder / "variables/variables", self._weights)
            checkpoints.check_only_data(entries, self._weights)
        elif any(node.HasField("variable") for node in graph.object_graph_def.nodes):
            raise damaged(shown, "its folder `variables` is missing")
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
        _keep(graph.node, [node.name in wanted for node in graph.node])
        library = by_name(graph.library)
        kept = needed_functions(library, graph.node, objects.concrete_functions).keys()
        _keep(graph.library.function, [f.signature.name in kept for f in graph.library.function])
        graph.library.ClearField("gradient")
        graph.library.ClearField("registered_gradients")
        ref_variables.convert(meta_graph, self._engine.catalog.registered)
        functions = by_name(graph.library)
        if len(functions) != len(graph.library.function):
            raise damaged("it", "two functions have one name")
        self._intake.functions(functions)
        self._intake.nodes(graph.node, functions)

    def load(self, device: str) -> None:
        try:
            with tf.device(device):
                self.root = tf.saved_model.load(str(self._folder))
        except Exception as error:
            found = explain(error)
            why = found.message.replace(str(self._folder), self._shown)
            if found.code == tf.errors.PERMISSION_DENIED:
                raise
            self._engine.models_freed += 1
            # What TensorFlow adds is a traceback, or advice that does not apply.
            why = why.partition("\n You may be trying")[0].strip().rpartition("\n\n")[2]
            if absent := re.search(r"(.*); No such file", why):
                why = f"{absent[1].strip()} is missing"
            weights = re.search("Read (less|fewer) bytes|Checksum does not match", why)
            culprit = f"{self._weights}.data-*" if weights else self._shown
            # An empty vocabulary gives the same message as weights that are cut short.
            empty = [each for each in self._folder.glob("assets/*") if not each.stat().st_size]
            if weights and empty and "Restore" not in found.message:
                culprit, why = f"{self._shown}/assets/{empty[0].name}", "it is empty"
            raise damaged(culprit, why) from None

    def variables(self) -> list[Any]:
        """In the model's own order, if it has one."""
        listed = getattr(self.root, "variables", ())
        parts = [*(listed if isinstance(listed, list) else ()), *private.parts_of(self.root)]
        return list({id(each): each for each in parts if isinstance(each, tf.Variable)}.values())

    def __del__(self) -> None:
        if hasattr(self, "root"):
            functions = list(getattr(self.root, "signatures", {}).values())
            for part in private.parts_of(self.root):
                if not isinstance(part, tf.Variable) and hasattr(part, "resource_handle"):
                    self._resources.keep(id(part), part.resource_handle)
            graphs = [self.root.graph] if hasattr(self.root, "prune") and functions else []
            for op in (op for graph in graphs for op in graph.get_operations()):
                if "Table" in op.type and "shared_name" in op.node_def.attr:
                    self._resources.expect(self._engine.host, op.node_def)
            self._engine.models_freed += 1
        self._resources.destroy()


def _keep(messages: Any, wanted: list[bool]) -> None:
    for index in reversed(range(len(wanted))):
        if not wanted[index]:
            del messages[index]


def _roots_of_session(meta_graph: Any) -> Iterator[str]:
    """What TensorFlow 1's kind of model runs. This drops the collections that name the rest."""

    def names_in(info: Any) -> list[str]:
        sparse = info.coo_sparse
        names = [info.name, sparse.values_tensor_name, sparse.indices_tensor_name]
        names.append(sparse.dense_shape_tensor_name)
        return names + [
            name for part in info.composite_tensor.components for name in names_in(part)
        ]

    for signature in meta_graph.signature_def.values():
        for info in (*signature.inputs.values(), *signature.outputs.values()):
            yield from names_in(info)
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
    nodes = {node.name: node for node in graph.node}
    found: set[str] = set()
    waiting = list(roots)
    while waiting:
        name = waiting.pop().lstrip("^").partition(":")[0]
        if name in nodes and name not in found:
            found.add(name)
            waiting += nodes[name].input
            if "_class" in nodes[name].attr:
                waiting += (each.decode()[5:] for each in nodes[name].attr["_class"].list.s)
    return found


def _variable_ops(serialized: bytes) -> list[str]:
    about = variable_pb2.VariableDef.FromString(serialized)
    names = about.variable_name, about.initializer_name, about.snapshot_name
    return [*names, about.initial_value_name]
