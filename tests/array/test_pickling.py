"""Pickling tensors by value."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import teletensor as tt
from tests.support.workers import run_python

# `tt.asarray(np.array([1, 2], "i1"))`, as it was first pickled. Users keep such files.
STORED = b"cteletensor\n_unpickle\n(cnumpy\narray\n((I1\nI2\ntVi1\ntRVint8\nVarray\ntR."


@pytest.mark.parametrize(
    "value",
    [
        np.arange(6).reshape(2, 3),
        np.ones(2, ml_dtypes.bfloat16),
        np.array([b"a\0"], object),
        np.zeros((0, 2)),
    ],
)
def test_the_value_is_kept_and_the_copy_is_its_own(ctx, value):
    x = tt.asarray(value, device="/task:1").T
    copy = pickle.loads(pickle.dumps(x))
    assert copy.device is ctx.default_device and not tt.may_share_memory(copy, x)
    np.testing.assert_array_equal(copy.numpy(), value.T, strict=True)


def test_variables_scalars_and_meshes(ctx):
    sharded = tt.arange(5, device=tt.Mesh(ctx.devices))
    frozen, total, whole = pickle.loads(
        pickle.dumps([tt.Variable([1.0], trainable=False), sharded.sum(), sharded])
    )
    assert isinstance(frozen, tt.Variable) and not frozen.trainable
    alias = total
    total += 1
    assert (int(total), int(alias), whole.tolist()) == (11, 10, [0, 1, 2, 3, 4])
    assert pickle.loads(STORED).tolist() == [1, 2]


@pytest.mark.long
def test_with_no_context_it_uploads_at_its_first_use(cluster):
    done = run_python(
        f"""
import pickle, sys, numpy as np, teletensor as tt
x = pickle.loads(pickle.dumps(pickle.loads({STORED!r})))
print(x.shape, x.dtype, len(x), np.median(x), repr(x))
try:
    x + 1
except tt.errors.FailedPreconditionError as error:
    print(error)
with tt.connect(sys.argv[1]):
    x[0] = 5
    print((x + 1).tolist())
""",
        cluster[0],
    )
    first, second, third = done.stdout.splitlines()
    assert first.startswith("(2,) int8 2 1.5 Tensor([1, 2]"), done.stderr
    assert second.startswith("no context is open") and third == "[6, 3]"


@pytest.mark.long
def test_joblibs_processes_use_their_parents_workers():
    done = run_python(
        """
import os, pickle
os.environ["SCIPY_ARRAY_API"] = "1"
import joblib, numpy as np, sklearn, teletensor as tt
from sklearn.linear_model import Ridge
from sklearn.model_selection import cross_val_score

x = np.random.default_rng(0).normal(size=(60, 3))
y = x.sum(1) + np.sin(x[:, 0])
expected = cross_val_score(Ridge(solver="svd"), x, y)
sklearn.set_config(array_api_dispatch=True)
with tt.local(numpy="remote"):
    x, y = tt.asarray(x), tt.asarray(y)
    print(np.allclose(cross_val_score(Ridge(solver="svd"), x, y, n_jobs=2), expected))
    model = Ridge(solver="svd").fit(x, y)
    print(bool(tt.allclose(pickle.loads(pickle.dumps(model)).predict(x), model.predict(x))))
with tt.local():  # The same processes, and other workers.
    print(joblib.Parallel(2)(joblib.delayed(tt.sum)(tt.ones(n)) for n in range(4))[3].item())
"""
    )
    assert done.stdout.split() == ["True", "True", "3.0"], done.stderr
