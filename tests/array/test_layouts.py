"""Which results NumPy holds out of row-major order decides which of their reshapes are views."""

import copy
import itertools

import numpy as np
import pytest

import teletensor as tt

pytestmark = pytest.mark.usefixtures("ctx")
CASES = """
x * 2; 2 - x; -x; x + x; x + c; x + x[0]; x > 1; x // 2; xp.exp(x); np.exp(x); x[::-1] * 2
x.astype(xp.float32); x.astype(x.dtype); x.copy(); copy.copy(x); xp.zeros_like(x)
xp.asarray(x, copy=True); xp.asarray(x, dtype=xp.float32); xp.asarray(fortran); c * fortran
xp.where(x > 1, x, 0); xp.clip(x, 0, 1); xp.round(x, 1); xp.tril(x); xp.pad(x, 1)
x.sum(axis=0); x.mean(2); x.max(axis=1, keepdims=True); x.argmax(axis=0); xp.linalg.norm(x, axis=0)
xp.cumsum(x, axis=0); xp.sort(x, axis=1); xp.diff(x, axis=0); xp.vecdot(x, x); xp.fft.fft(x)
xp.concat([x, x], axis=1); xp.stack([x, x]); xp.roll(x, 1, axis=0); xp.roll(x, 1)
x[[0, 1]]; x[:, [0, 1]]; x[0, :, [0, 1]]; x[:, np.arange(x.shape[1]) > 0]; x[np.array(1)]
"""


@pytest.mark.parametrize("case", CASES.strip().replace("\n", "; ").split("; "))
def test_a_reshape_is_a_view_where_numpys_is(case):
    def run(xp, order):
        x = xp.asarray(np.arange(24.0).reshape(2, 3, 4) % 5).transpose(order)
        names = {"xp": xp, "np": np, "copy": copy, "x": x, "c": x.copy()}
        result = eval(case, names | {"fortran": np.ones(x.shape, order="F")})
        for number, axes in enumerate(itertools.permutations(range(result.ndim))):
            result.transpose(axes).reshape(-1)[-1 - number] = 0 if result.dtype == xp.bool else 99
        return result

    for order in (0, 1, 2), (2, 1, 0), (1, 2, 0):
        np.testing.assert_allclose(run(tt, order).numpy(), run(np, order), atol=1e-9)


def test_results_of_unknown_size():
    m = tt.ones((2, 3))
    flat, columns = m[m > 0], m[:, m[0] > 0]
    flat.T.ravel()[0] = columns.reshape(-1)[0] = 9
    assert (float(flat.max()), float(columns.max())) == (9, 1)


def test_a_0d_array_index_gives_a_copy_and_a_scalar_a_view():
    indices = tt.asarray([1])
    for index, is_view in (
        (np.array(1), False),
        (tt.asarray(1), False),
        (indices[0, ...], False),
        (np.int64(1), True),
        (indices[0], True),
    ):
        m = tt.zeros((2, 2))
        row = m[index]
        row += 2
        assert float(m.sum()) == 4 * is_view
