import os
import sys

import numpy as np
import pytest

import teletensor as tt
from teletensor import raw_ops as ops
from teletensor._wire import worker_pb2 as pb
from teletensor.errors import PermissionDeniedError
from teletensor_server.policy import ops as policy
from teletensor_server.policy.settings import Settings
from tests.support.raw_client import SELECT, Client
from tests.support.workers import Daemon, run, run_python

STRINGS = {"output_types": [tt.string], "output_shapes": [[]]}


def first_line(path):
    lines = ops.TextLineDataset(filenames=path, compression_type="", buffer_size=0)
    first = ops.TakeDataset(input_dataset=lines, count=1, **STRINGS)
    return ops.DatasetToSingleElement(dataset=first, **STRINGS)[0]


def read_in_a_branch(path):
    def choose(name):
        return tt.cond(tt.ones(()) > 0, lambda: ops.ReadFile(filename=name), lambda: name)

    return tt.function(choose)(tt.asarray(path))


READERS = {
    "eager": lambda path: ops.ReadFile(filename=path),
    "computed": lambda path: ops.ReadFile(filename=ops.StringJoin(inputs=[path[:2], path[2:]])),
    "function": tt.function(lambda path: ops.ReadFile(filename=path)),
    "branch": read_in_a_branch,
    "dataset": first_line,
}


@pytest.fixture(scope="module")
def outside(data_root, cluster):
    secret = data_root.with_name(data_root.name + "-secret")
    secret.write_text("secret")
    (data_root / "dir").mkdir()
    (data_root / "dir/é b.txt").write_text("inside")
    (data_root / "link").symlink_to(secret)
    (data_root / "up").symlink_to(secret.parent)
    (data_root / "alias").symlink_to("dir")
    return secret


@pytest.mark.filterwarnings("ignore:.*retraced")
@pytest.mark.parametrize("reader", READERS)
def test_files_are_read_inside_the_data_root_only(ctx, data_root, outside, reader):
    read, inside = READERS[reader], "dir/é b.txt"
    for path in (inside, f"{data_root}/dir/../{inside}", f"file://{data_root}/alias/é b.txt"):
        assert read(path).numpy() == b"inside"
    for path in (
        str(outside),
        f"../{outside.name}",
        f"{data_root}/dir/../../{outside.name}",
        "link",
        f"up/{outside.name}",
        f"file://{outside}",
        "ram://x",
        f"{inside}\0x",
    ):
        with pytest.raises(PermissionDeniedError, match="outside this worker's data root"):
            read(path).numpy()
    with tt.device("/task:1"), pytest.raises(PermissionDeniedError, match="no --data-root"):
        read(inside).numpy()


def test_writes_patterns_and_checkpoints_stay_inside(ctx, data_root, outside):
    names = {"tensor_names": ["w"], "shape_and_slices": [""]}
    ops.SaveV2(prefix="run/model", tensors=[np.float32([1, 2])], **names)
    (restored,) = ops.RestoreV2(prefix="run/model", dtypes=[tt.float32], **names)
    assert restored.numpy().tolist() == [1, 2]
    assert ops.MatchingFiles(pattern="run/*.index").numpy() == [b"%b/run/model.index" % data_root]
    (data_root / "evil.index").symlink_to(outside)
    for attempt in (
        lambda: ops.WriteFile(filename="link", contents="changed"),
        lambda: ops.WriteFile(filename="up/new", contents=""),
        lambda: ops.SaveV2(prefix=str(data_root), tensors=[1.0], **names),
        lambda: ops.RestoreV2(prefix="evil", dtypes=[tt.float32], **names),
        lambda: ops.RestoreV2(prefix="run/model", dtypes=[tt.resource], **names),
        lambda: ops.MatchingFiles(pattern="u*/*"),
        lambda: ops.EncodeProto(
            sizes=np.zeros((1, 1), np.int32),
            values=[np.zeros((1, 1), np.int32)],
            field_names=["a"],
            message_type="M",
            descriptor_source=str(outside),
        ),
    ):
        with pytest.raises(PermissionDeniedError):
            print(attempt.__code__.co_firstlineno)
            attempt()
            ctx.sync()
    assert outside.read_text() == "secret"


def test_a_dataset_may_be_cached_in_memory_with_no_data_root(ctx):
    with tt.device("/task:1"):
        one = ops.TensorDataset(components=["a"], output_shapes=[[]])
        cached = ops.CacheDataset(input_dataset=one, filename="", **STRINGS)
        assert ops.DatasetToSingleElement(dataset=cached, **STRINGS)[0].numpy() == b"a"


REFUSED = {
    "Abort": lambda: ops.Abort(),
    "PrintV2": lambda: ops.PrintV2(input="a"),
    "PyFunc": lambda: ops.PyFunc(input=["a"], token="pyfunc_0", Tout=[tt.string]),
    "DatasetFromGraph": lambda: ops.DatasetFromGraph(graph_def=""),
    "DebugIdentityV2": lambda: ops.DebugIdentityV2(input=1.0),
    "IteratorFromStringHandleV2": lambda: ops.IteratorFromStringHandleV2(string_handle=""),
    "ImmutableConst": lambda: ops.ImmutableConst(dtype=tt.int8, shape=[1], memory_region_name="x"),
}


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("op", REFUSED)
def test_an_op_that_is_not_listed_is_refused(ctx, op, traced):
    with pytest.raises(PermissionDeniedError, match=f"--allow-op {op}"):
        (tt.function(REFUSED[op]) if traced else REFUSED[op])()
        ctx.sync()


def test_a_graph_is_checked_before_tensorflow_computes_its_shapes(ctx, tf, outside):
    outside.with_suffix(".n").write_text("7")
    with tf.Graph().as_default() as graph:
        text = tf.io.read_file(str(outside.with_suffix(".n")))
        tf.fill([tf.strings.to_number(text, tf.int32)], 1.0, name="leak")
    graph_def = graph.as_graph_def().SerializeToString()
    answer = ctx._backend.analyze(pb.GraphTask(from_graph_def=graph_def))
    assert list(answer.graph.nodes[-1].outputs[0].shape.dims) == [-1]
    with graph.as_default():
        tf.print("a")
    with pytest.raises(PermissionDeniedError, match="PrintV2"):
        ctx._backend.analyze(pb.GraphTask(from_graph_def=graph.as_graph_def().SerializeToString()))


def test_no_listed_op_has_a_path_or_an_address_that_goes_unchecked(tf):
    from teletensor_server.engine.catalog import Catalog

    definitions = Catalog(()).definitions
    allowed = policy.OpPolicy(Settings())._listed
    assert allowed <= definitions.keys()
    words = ("file", "path", "dir", "url", "address", "target_w", "prefix", "descriptor", "token")
    suspects = {
        op
        for op in allowed
        for name in [arg.name for arg in definitions[op].input_arg if arg.type == 7]
        + [attr.name for attr in definitions[op].attr if "string" in attr.type]
        if any(word in name for word in words) and name != "direction"
    }
    assert suspects == policy.PATH_ATTRS.keys()
    for op, inputs in policy.PATH_INPUTS.items():
        assert inputs.keys() <= {arg.name for arg in definitions[op].input_arg}


def test_a_resource_handle_cannot_be_forged(ctx, cluster, tf):
    from tensorflow.core.framework import tensor_pb2

    victim = ops.VarHandleOp(dtype=tt.float32, shape=[], shared_name="w")
    stolen = ops.SerializeTensor(tensor=victim).numpy().item()
    with pytest.raises(PermissionDeniedError, match="forge"):
        ops.ParseTensor(serialized=stolen, out_type=tt.resource)
        ctx.sync()
    numbers = tf.io.serialize_tensor([1.0]).numpy()
    assert ops.ParseTensor(serialized=numbers, out_type=tt.float32).numpy() == [1]

    inside = tensor_pb2.TensorProto(dtype=21)
    inside.variant_val.add(type_name="tensorflow::data::Optional").tensors.add().ParseFromString(
        stolen
    )
    element = inside.variant_val[0].SerializeToString()
    varint = tensor_pb2.TensorProto(version_number=len(element)).SerializeToString()[1:]
    packed = tensor_pb2.TensorProto(dtype=21, tensor_content=varint + element)
    for dtype, proto in ((20, stolen), (21, inside), (21, packed)):
        data = proto if dtype == 20 else proto.SerializeToString()
        attrs = [
            pb.Attr(name="dtype", types=[dtype]),
            pb.Attr(name="value", tensors=[pb.TensorAttr(proto=data)]),
        ]
        with Client(cluster[0]) as client:
            client.send(
                signatures=[pb.Signature(id=1, op="Const", attrs=attrs, outputs=1)],
                values=[pb.Value(dtype=21, data=data)],
                code=[*SELECT, 1, 0, 1, -pb.PUT, 2, 0],
            )
            for handle in (1, 2):
                assert "resource handle can only" in client.fetch(handle).error.message


@pytest.mark.long
def test_a_read_only_root_and_an_added_op(tmp_path):
    (tmp_path / "a").write_text("a")
    with (
        Daemon("--data-root", tmp_path, "--read-only", "--allow-op", "ImmutableConst") as daemon,
        tt.connect(daemon.address) as ctx,
    ):
        assert ops.ReadFile(filename="a").numpy() == b"a"
        ops.WriteFile(filename="b", contents="")
        with pytest.raises(PermissionDeniedError, match="--read-only"):
            ctx.sync()

        def mapped(path):
            return ops.ImmutableConst(dtype=tt.uint8, shape=[1], memory_region_name=str(path))

        assert mapped(tmp_path / "a").numpy() == [ord("a")]
        if "no Landlock" not in daemon.output():  # The policy does not look at this op's path.
            with pytest.raises(PermissionDeniedError, match="Permission denied"):
                mapped(__file__).numpy()


CONFINED = """
import os, sys
from pathlib import Path
from teletensor_server.daemon import landlock
root = Path(sys.argv[1])
if not landlock.confine({root / "read": landlock.READ, root / "write": landlock.WRITE}):
    sys.exit(77)
for name in ("read", "write", "other"):
    for act in (Path.read_text, lambda path: path.write_text("b"), Path.unlink):
        try:
            act(root / name / "a")
            print("y", end="")
        except PermissionError:
            print("n", end="")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Landlock is Linux's")
def test_landlock_gives_only_the_rights_that_are_named(tmp_path):
    for name in ("read", "write", "other"):
        os.mkdir(tmp_path / name)
        (tmp_path / name / "a").write_text("a")
    result = run_python(CONFINED, tmp_path, cwd=tmp_path)
    if result.returncode == 77:
        pytest.skip("this Linux has no Landlock")
    assert result.stdout == "ynn" + "yyy" + "nnn", result.stderr


@pytest.mark.long
def test_a_misspelt_op_stops_the_worker():
    result = run("serve", "--listen", "127.0.0.1:0", "--allow-op", "Printv2")
    assert (result.returncode, "did you mean PrintV2?" in result.stderr) == (1, True)


def test_limits_are_named(ctx):
    def nest(x, depth):
        return tt.cond(x > 0, lambda: nest(x, depth - 1), lambda: x) if depth else x

    assert float(tt.function(nest)(tt.ones(()), 10)) == 1
    with pytest.raises(tt.errors.InvalidArgumentError, match="nested deeper than the limit of 24"):
        tt.function(nest)(tt.ones(()), 40)
    with pytest.raises(tt.errors.InvalidArgumentError, match="limit of 33554432"):
        ops.CheckNumerics(tensor=1.0, message="a" * (33 << 20))
    with pytest.raises(tt.errors.InvalidArgumentError, match="limit of 64"):
        ops.Reshape(tensor=[1.0], shape=[1] * 65).numpy()
    with pytest.raises(tt.errors.InvalidArgumentError, match="a constant takes.*limit"):
        splat = "dtype: DT_FLOAT tensor_shape { dim { size: 1000000000 } } float_val: 1"
        ops.Const(value=splat, dtype=tt.float32).numpy()
    executors = []
    with pytest.raises(tt.errors.ResourceExhaustedError, match="4096 executors"):
        for _ in range(5000):
            executors.append(tt.Executor())
            executors[-1]._lane(ctx._backend.members.workers[0])
