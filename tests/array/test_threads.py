import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import teletensor as tt

pytestmark = pytest.mark.usefixtures("ctx")


@pytest.fixture(autouse=True)
def eager_switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def assign(out, i):
    out[i] = tt.full(8, i + 1.0)


def assign_an_array(out, i):
    out[[i]] = np.full(8, i + 1.0)


def add_through_a_view(out, i):
    row = out.T[:, i]
    row += i + 1


def add_to_an_item(out, i):
    out[i] += i + 1


def add_to_the_whole(out, i):
    out += (tt.arange(64) == i)[:, None] * (i + 1.0)


def mixed(out, i):
    (assign, add_to_the_whole)[i % 2](out, i)


@pytest.mark.parametrize("make", [lambda x: x, tt.Variable], ids=["tensor", "variable"])
@pytest.mark.parametrize(
    "write", [assign, assign_an_array, add_through_a_view, add_to_an_item, add_to_the_whole, mixed]
)
def test_threads_that_write_their_own_rows_lose_none(make, write):
    out = make(tt.zeros((64, 8)))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: write(out, i), range(64)))
    assert out.tolist() == [[i + 1] * 8 for i in range(64)]
