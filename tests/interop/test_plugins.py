"""Passes and op libraries."""

import shutil
import subprocess

import numpy as np
import pytest

import teletensor as tt
from tests.support.workers import Daemon, run

pytestmark = pytest.mark.long

PLUGIN = """
seen = set()

def edit(function):
    assert function.signature.name not in seen, "seen twice"
    seen.add(function.signature.name)
    for node in function.node_def:
        if node.op == "Tan":
            raise RuntimeError("no tangents here")
        if node.op == "Floor":
            node.op = "Ceil"
        if node.op == "Sinh":
            node.op = "CopyHost"
"""
# With TensorFlow's C interface, which compiles in a moment.
OP = """
#include "tensorflow/c/kernels.h"
#include "tensorflow/c/ops.h"

static void first(void *kernel, TF_OpKernelContext *context) {
  TF_Status *status = TF_NewStatus();
  TF_Tensor *x;
  TF_GetInput(context, 0, &x, status);
  TF_SetOutput(context, 0, x, status);
  TF_DeleteTensor(x);
  TF_DeleteStatus(status);
}

__attribute__((constructor)) static void start(void) {
  TF_Status *status = TF_NewStatus();
  TF_OpDefinitionBuilder *op = TF_NewOpDefinitionBuilder("FirstOf");
  TF_OpDefinitionBuilderAddInput(op, "a: float");
  TF_OpDefinitionBuilderAddInput(op, "in: float");
  TF_OpDefinitionBuilderAddOutput(op, "first: float");
  TF_OpDefinitionBuilderAddAttr(op, "lambda: int = 1");
  TF_RegisterOpDefinition(op, status);
  TF_RegisterKernelBuilder("FirstOf", TF_NewKernelBuilder("FirstOf", "CPU", 0, first, 0), status);
}
"""


@pytest.fixture(scope="module")
def worker(tf, tmp_path_factory):
    folder = tmp_path_factory.mktemp("my plugins")
    (folder / "editing.py").write_text(PLUGIN)
    (about := folder / "editing-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: editing\nVersion: 1\n")
    (about / "entry_points.txt").write_text("[teletensor.passes]\nedit = editing:edit\n")
    flags = ["--pass", "edit", "--pass", "nan-check"]
    if shutil.which("c++"):
        library = tmp_path_factory.mktemp("my ops") / "first.so"
        command = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", library]
        command += [*tf.sysconfig.get_compile_flags(), *tf.sysconfig.get_link_flags()]
        subprocess.run(command, input=OP, text=True, check=True)
        flags += ["--op-library", library]
    with Daemon(*flags, env={"PYTHONPATH": str(folder)}) as daemon:
        yield daemon.address


@pytest.fixture
def ctx(worker):
    with tt.connect(worker) as context:
        yield context


def test_a_pass_rewrites_functions_once_and_leaves_lone_ops(ctx, tf):
    x, floor = tt.asarray(1.5), tt.function(tt.floor)
    assert [float(floor(x)) for _ in range(3)] == [2] * 3
    assert float(tt.from_tf(tf.function(tf.floor))(x)) == 2
    assert float(tt.floor(x)) == 1


def test_a_pass_that_raises_fails_only_that_function(ctx):
    x = tt.asarray(1.5)
    with pytest.raises(RuntimeError, match="the pass edit failed: no tangents here"):
        float(tt.function(tt.tan)(x))
    assert float(tt.function(tt.square)(x)) == 2.25


def test_the_policy_sees_what_a_pass_made(ctx):
    with pytest.raises(PermissionError, match="CopyHost"):
        float(tt.function(tt.sinh)(tt.asarray(1.5)))


def test_the_nan_check_names_the_first_op(ctx, tf, tmp_path):
    @tt.function
    def f(x):
        y = tt.log(x)
        return tt.cond(y > -np.inf, lambda: tt.sqrt(y), lambda: y) + 1

    assert float(f(tt.asarray(0.0))) == -np.inf
    line = f.python_function.__code__.co_firstlineno + 2
    with pytest.raises(ValueError, match=rf"(?s)Log \(.*gave a NaN.*test_plugins.py:{line} "):
        float(f(tt.asarray(-1.0)))
    with pytest.raises(ValueError, match=r"Sqrt \(.*gave a NaN"):
        float(f(tt.asarray(0.5)))
    model = tf.Module()
    model.f = tf.function(lambda x: tf.sqrt(x, name="root") * 2, [tf.TensorSpec([2])])
    tf.saved_model.save(model, str(tmp_path))
    model = tt.load_model(tmp_path)
    assert model.f([1, 4]).tolist() == [2, 4]
    with pytest.raises(ValueError, match=r"Sqrt \(root\) gave a NaN"):
        model.f([1, -1]).numpy()


@pytest.mark.skipif(not shutil.which("c++"), reason="it needs a compiler")
def test_a_librarys_ops_are_raw_ops(ctx):
    def first(x):
        return tt.raw_ops.FirstOf(a=x, in_=[3.0], lambda_=2)

    assert first([1.0]).tolist() == tt.function(first)(tt.asarray([1.0])).tolist() == [1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--op-library", "absent.so"], "absent.so is not a file"),
        (["--mount", "s3://bucket"], "write NAME=URI"),
        (["--mount", "a=/absent"], "/absent is not a folder"),
        pytest.param(["--pass", "nan_check"], "did you mean nan-check", marks=pytest.mark.slow),
        pytest.param(["--mount", "a=nowhere://x"], "nowhere", marks=pytest.mark.slow),
        pytest.param(["--op-library", __file__], "cannot load", marks=pytest.mark.slow),
    ],
)
def test_bad_settings(flags, message):
    result = run("serve", "--listen", "127.0.0.1:0", *flags)
    assert result.returncode == 1
    assert message in result.stderr
