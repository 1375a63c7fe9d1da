"""An op that a library queues is blamed on the program's line."""

import pytest
import xarray

import teletensor as tt
from tests.support.ops import this_line
from tests.support.workers import run_python

PROGRAM = """
import os, sys
os.environ["SCIPY_ARRAY_API"] = "1"
import scipy.special, sklearn.preprocessing, teletensor as tt, xarray
sklearn.set_config(array_api_dispatch=True)
with tt.connect(sys.argv[1], numpy="remote"):
    x = tt.ones((4, 3))
    with tt.profile() as profile:
        scipy.special.softmax(x, axis=1).numpy()
        sklearn.preprocessing.MinMaxScaler().fit_transform(x).numpy()
        xarray.DataArray(x, dims=["a", "b"]).std("a").data.numpy()
print(*sorted({f"{each.file}:{each.line}" for each in (*profile.ops, *profile.waits)}))
"""


@pytest.mark.long
def test_the_ops_and_waits_of_scipy_scikit_learn_and_xarray(cluster):
    done = run_python(PROGRAM, cluster[0])
    assert done.stdout.split() == [f"<string>:{line}" for line in (10, 11, 9)], done.stderr


def test_an_error_inside_xarray(ctx):
    values = xarray.DataArray(tt.asarray([2, 3]))
    powers, line = values ** xarray.DataArray(tt.asarray([1, -1])), this_line()
    with pytest.raises(ValueError, match=f"queued at {__file__}:{line} "):
        powers.data.numpy()
