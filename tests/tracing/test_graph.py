import numpy as np
import pytest

import teletensor as tt

pytestmark = pytest.mark.usefixtures("ctx")
X = np.arange(6, dtype=np.float32).reshape(2, 3)


def test_it_runs_only_what_is_needed(ctx):
    calls = tt.Variable(0)
    with tt.Graph() as graph:
        x, other = graph.placeholder(tt.float32, (None, 3), "x"), graph.placeholder(tt.float32, ())
        hidden = x @ x.T
        y = graph.name(hidden.sum(axis=1, keepdims=True), "y")
        z = y + other
        update = calls.assign_add(1)
        with pytest.raises(ValueError, match="do not broadcast"):
            x + tt.ones(4)
    assert (y.shape, y.name) == ((None, 1), "y:0")
    assert graph.run(y, {x: X}).tolist() == [[19], [64]]
    assert tt.fetch(graph.run({"y": "y:0"}, {"x": X[:1]}, targets=[update])) == {"y": 5}
    assert float(graph.run(z, {hidden: [[1, 2]], other: 1})) == 4
    graph.run([], targets=["AssignAddVariableOp"])
    assert int(calls) == 2
    for feeds, message in (
        ({x: X}, "'Placeholder' needs a value"),
        ({x: X.T, other: 1}, "was fed"),
    ):
        with pytest.raises(ValueError, match=message):
            graph.run(z, feeds)
    with pytest.raises(tt.errors.NotFoundError, match="did you mean Sum"):
        graph.run("Summ")
    total = graph.get_operation("Sum")
    assert (total.type, total.attrs["keep_dims"], total.attrs["T"]) == ("Sum", True, tt.float32)
    assert (total.inputs[0].name, total in graph.operations) == (hidden.name, True)


def test_tensorflow_imports_it(tf):
    weights = tt.Variable(X.T)
    with tt.Graph() as graph:
        x = graph.placeholder(tt.float32, (None, 3), "x")
        y = x @ weights + tt.asarray([1.0, 2.0])
        graph.name(tt.cond(y.sum() > 0, lambda: y, lambda: -y), "y")
    definition = tf.compat.v1.GraphDef.FromString(graph.to_graph_def())
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(definition, name="")
        np.testing.assert_array_equal(session.run("y:0", {"x:0": X}), X @ X.T + [1, 2])


def test_it_reads_a_frozen_graph(tf):
    with tf.Graph().as_default() as theirs:
        x = tf.compat.v1.placeholder(tf.float32, (None, 3), "input")
        tf.nn.relu(tf.matmul(x, X.T) - 6, name="output")
    graph = tt.Graph.from_graph_def(theirs.as_graph_def().SerializeToString())
    assert graph.get_tensor("output").shape == (None, 2)
    assert graph.run("output", {"input:0": X}).tolist() == [[0, 8], [8, 44]]
    with pytest.raises(ValueError, match="not a GraphDef"):
        tt.Graph.from_graph_def(b"\xff rubbish")


def test_a_frozen_graph_can_sum_and_transpose(tf):
    with tf.Graph().as_default() as theirs:
        x = tf.compat.v1.placeholder(tf.float32, (100_000, 2), "x")
        tf.reduce_sum(x, axis=0, name="sums")
        tf.matmul(tf.transpose(x, [1, 0]), x, name="products")
    graph, feeds = tt.Graph.from_graph_def(theirs.as_graph_def()), {"x": np.ones((100_000, 2))}
    assert graph.run("sums", feeds).tolist() == [100_000] * 2
    assert graph.run("products", feeds).tolist() == [[100_000] * 2] * 2


def test_raw_ops_have_shapes_too():
    with tt.Graph() as graph:
        x = graph.placeholder(tt.float32, (None, 3))
        assert tt.raw_ops.Tile(input=x, multiples=[1, 2]).shape == (None, 6)
        assert tt.raw_ops.Neg(x=graph.placeholder(tt.int32)).shape is None
        with pytest.raises(ValueError, match=r"^MatMul: Dimensions must be equal.*\[2,3\]"):
            tt.raw_ops.MatMul(a=x, b=X)
    assert [each.type for each in graph.operations] == ["Placeholder", "Tile", "Placeholder", "Neg"]
