"""A model or checkpoint that does not load is called corrupt only if it is."""

import shutil

import numpy as np
import pytest

import teletensor as tt


def refusal(load, path):
    with pytest.raises(tt.errors.Error) as caught:
        load(path)
    message = str(caught.value).partition("\n  on /")[0].replace(str(path), "PATH")
    assert "PATH" in message
    assert "truncated" not in message
    assert "corrupt" not in message
    return message


@pytest.fixture(scope="module")
def saved(tf, tmp_path_factory):
    module, folder = tf.Module(), tmp_path_factory.mktemp("saved")
    module.weights = tf.Variable(np.arange(50.0))
    module.__call__ = tf.function(lambda: module.weights + 1, input_signature=[])
    tf.saved_model.save(module, str(folder))
    return folder


@pytest.fixture
def model(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


def read_graph(model):
    from tensorflow.core.protobuf import saved_model_pb2

    return saved_model_pb2.SavedModel.FromString((model / "saved_model.pb").read_bytes())


def test_another_kind_of_graph(ctx, model):
    meta_graph = read_graph(model).meta_graphs[0]
    for message, cause in [(meta_graph.graph_def, "a GraphDef"), (meta_graph, "a MetaGraphDef")]:
        (model / "saved_model.pb").write_bytes(message.SerializeToString())
        assert cause in refusal(tt.load_model, model)
    (model / "frozen.pb").write_bytes(meta_graph.graph_def.SerializeToString())
    assert "from_graph_def" in refusal(tt.load_model, model / "frozen.pb")
    (model / "saved_model.pb").write_bytes(b"Salted__" + bytes(range(99)))
    assert "starts with b'Salted__" in refusal(tt.load_model, model)
    (model / "saved_model.pb").rename(model / "saved_model.cpb")
    assert "in chunks" in refusal(tt.load_model, model)


def test_a_graph_as_text(ctx, model):
    from google.protobuf import text_format

    text, file = text_format.MessageToString(read_graph(model)), model / "saved_model.pbtxt"
    (model / "saved_model.pb").unlink()
    file.write_text(text)
    assert tt.load_model(model)().tolist() == list(range(1, 51))
    file.write_text(text + "added_later: 1")
    assert "added_later" in refusal(tt.load_model, model)
    file.write_text(text[: len(text) // 2])
    with pytest.raises(tt.errors.DataLossError, match="pbtxt is truncated or corrupt"):
        tt.load_model(model)


def test_a_graph_that_is_too_deep_for_protobuf(ctx, model):
    graph = read_graph(model)
    attr = graph.meta_graphs[0].graph_def.node[0].attr["deep"]
    for _ in range(60):
        attr = attr.func.attr["deep"]
    (model / "saved_model.pb").write_bytes(graph.SerializeToString())
    assert "nested deeper" in refusal(tt.load_model, model)


def test_a_model_of_a_later_tensorflow(ctx, model):
    graph = read_graph(model)
    graph.meta_graphs[0].object_graph_def.nodes.add()  # Of a kind that this one does not know.
    (model / "saved_model.pb").write_bytes(graph.SerializeToString())
    assert "cannot load PATH: Unknown SavedObject type" in refusal(tt.load_model, model)


def test_a_signature_that_lacks_an_input(ctx, tf, tmp_path):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        x, keep = v1.placeholder(tf.float32, []), v1.placeholder(tf.float32, [], name="keep_prob")
        v1.saved_model.simple_save(session, str(tmp_path / "m"), {"x": x}, {"y": x * keep})
    message = refusal(tt.load_model, tmp_path / "m")
    assert "a placeholder which is not an input" in message
    assert "keep_prob" in message


def test_weights_that_are_missing_or_another_models(ctx, tf, model):
    (model / "variables/variables.data-00000-of-00001").unlink()
    for load in (tt.load_model, tt.load):
        assert "data-00000-of-00001 is missing" in refusal(load, model)
    shutil.rmtree(model / "variables")
    assert "`variables` is missing" in refusal(tt.load_model, model)
    tf.train.Checkpoint(weights=tf.Variable(np.zeros(7))).write(str(model / "variables/variables"))
    message = refusal(tt.load_model, model)
    assert "(7,)" in message
    assert "(50,)" in message


def test_one_wrong_bit_in_the_weights_is_corruption(ctx, model):
    file = model / "variables/variables.data-00000-of-00001"
    data = bytearray(file.read_bytes())
    data[100] ^= 1
    file.write_bytes(data)
    for load in (tt.load_model, tt.load):
        with pytest.raises(tt.errors.DataLossError, match=r"or corrupt \(Checksum does not match"):
            load(model)
