"""Reads a SavedModel's graph file, and describes what its signatures take and give."""

from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf
from google.protobuf import text_format
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf import meta_graph_pb2, saved_model_pb2

from teletensor._formats.formats import damaged
from teletensor._formats.model_files import GRAPH_FILES
from teletensor._wire.errors import DataLossError, InvalidArgumentError, UnimplementedError
from teletensor._wire.summary import cut

# How TensorFlow starts every such file: the schema's version, and then a graph.
_BINARY_START = b"\x08\x01\x12"
_TEXT_START = "saved_model_schema_version"
_MAX_REASON = 300  # The text parser quotes a whole line.


def read_meta_graph(folder: Path, shown: str) -> Any:
    """Returns the MetaGraphDef of the model in `folder`: the one for serving, if it has several."""
    binary, text = GRAPH_FILES
    if (folder / binary).exists():
        model = _parse_binary((folder / binary).read_bytes(), f"{shown}/{binary}")
    else:
        model = _parse_text((folder / text).read_bytes(), f"{shown}/{text}")
    return min(model.meta_graphs, key=lambda each: list(each.meta_info_def.tags) != ["serve"])


def _parse_binary(data: bytes, shown: str) -> Any:
    """Parses a saved_model.pb. If the bytes are something else, the error says what."""
    try:
        model = saved_model_pb2.SavedModel.FromString(data)
    except DecodeError as error:
        if "MaxDepth" in str(error):
            raise UnimplementedError(f"{shown} is nested deeper than protobuf can read") from None
        why = "it cannot be parsed"
    else:
        if any(each.HasField("graph_def") for each in model.meta_graphs):
            return model
        why = "it has no graph"
    if _BINARY_START.startswith(data[: len(_BINARY_START)]):
        raise damaged(shown, why)
    if any(node.op for node in _parse_or_empty(tf.compat.v1.GraphDef, data).node):
        raise InvalidArgumentError(
            f"{shown} holds a GraphDef, such as a frozen graph, and not a SavedModel: "
            "tt.Graph.from_graph_def reads one"
        )
    if _parse_or_empty(meta_graph_pb2.MetaGraphDef, data).graph_def.node:
        raise InvalidArgumentError(
            f"{shown} holds a MetaGraphDef, as a checkpoint's .meta file does, and not a "
            "SavedModel: restore it in TensorFlow, and export that"
        )
    raise DataLossError(f"{shown} is not in a SavedModel's format: it starts with {data[:16]!r}")


def _parse_or_empty(message: Any, data: bytes) -> Any:
    try:
        return message.FromString(data)
    except DecodeError:
        return message()


def _parse_text(data: bytes, shown: str) -> Any:
    text = data.decode("utf-8-sig", "replace")
    try:
        model = text_format.Parse(text, saved_model_pb2.SavedModel())
    except text_format.ParseError as error:
        why = cut(str(error), _MAX_REASON)
        # A newer TensorFlow may write names that this one does not know.
        if text.startswith(_TEXT_START) and text.count("{") > text.count("}"):
            raise damaged(shown, why) from None
        raise InvalidArgumentError(
            f"TensorFlow {tf.__version__} cannot read {shown} as a SavedModel: {why}"
        ) from None
    if not model.meta_graphs:
        raise damaged(shown, "it has no graph")
    return model


def public_signatures(meta_graph: Any) -> dict[str, Any]:
    """Returns the SignatureDefs by name, less those that only name ops for the loader to run."""
    signatures = sorted(meta_graph.signature_def.items())
    return {name: each for name, each in signatures if not name.startswith("__")}


def describe_signatures(meta_graph: Any) -> dict[str, Any]:
    """Returns JSON with the dtype's code and the shape of each signature's inputs and outputs."""

    def describe(info: Any) -> list[Any]:
        shape = tf.TensorShape(info.tensor_shape)
        code = info.dtype % 100  # From 101 on, the codes are of references.
        return [code, None if shape.rank is None else shape.as_list()]

    def side(tensors: Any) -> dict[str, Any]:
        return {name: describe(tensors[name]) for name in sorted(tensors)}

    return {
        name: {"inputs": side(each.inputs), "outputs": side(each.outputs)}
        for name, each in public_signatures(meta_graph).items()
    }


class NameField(NamedTuple):
    """A field of a message that holds a tensor's name."""

    message: Any
    field: str

    def get(self) -> str:
        return str(getattr(self.message, self.field))

    def set(self, name: str) -> None:
        setattr(self.message, self.field, name)


def tensor_names(info: Any) -> list[NameField]:
    """Returns the places where a TensorInfo names tensors."""
    sparse = ("values_tensor_name", "indices_tensor_name", "dense_shape_tensor_name")
    places = [NameField(info, "name"), *(NameField(info.coo_sparse, field) for field in sparse)]
    places += (place for part in info.composite_tensor.components for place in tensor_names(part))
    return [place for place in places if place.get()]
