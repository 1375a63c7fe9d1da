"""Masks that are large enough to be taken in pieces."""

import numpy as np
import pytest

import teletensor as tt
from tests.array.test_namespace import without_dimensions

pytestmark = pytest.mark.usefixtures("ctx")
CUBE = np.random.default_rng(0).integers(0, 256, (601, 500, 3), np.uint8)
KEYS = {
    "all axes": lambda x: x > 99,
    "leading axes": lambda x: x[..., 0] > 99,
    "and an integer": lambda x: (x[..., 0] > 99, 1),
    "trailing axes": lambda x: (slice(1, None), x[0] > 99),
    "apart": lambda x: (None, x[..., 0] > 99, None, 2),
    "nothing": lambda x: x > 255,
}


@pytest.mark.long
@pytest.mark.parametrize("way", ["eager", "traced", "unknown sizes", "a NumPy mask"])
@pytest.mark.parametrize("case", KEYS)
def test_reads_and_writes_are_numpys(way, case):
    def program(x):
        key = KEYS[case](CUBE if way == "a NumPy mask" else x)
        part, scaled, filled = x[key], x.copy(), x.copy()
        scaled[key] //= 2
        filled[key] = 7
        return part, scaled, filled

    x = without_dimensions(CUBE) if way == "unknown sizes" else tt.asarray(CUBE)
    found = (tt.function(program) if way == "traced" else program)(x)
    for actual, expected in zip(tt.fetch(found), program(CUBE), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("wrap", [lambda f: f, tt.function], ids=["eager", "traced"])
def test_gradients_pass_through_the_pieces(wrap):
    def loss(x):
        y = x * 1
        y[x > 0.5] *= 3
        return y[x > 0.25].sum()

    array = np.random.default_rng(0).random(600_000, np.float32)
    expected = (array > 0.25) * np.where(array > 0.5, 3, 1)
    np.testing.assert_array_equal(wrap(tt.grad(loss))(tt.asarray(array)).numpy(), expected)


AFTER_A_MASK = {
    "another mask": lambda xp, y: y[y < 200],
    "the last": lambda xp, y: y[-1],
    "roll": lambda xp, y: xp.roll(y, 3),
    "flip": lambda xp, y: y[::-1],
}


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("case", AFTER_A_MASK)
def test_ops_on_a_masked_tensor_see_its_true_size(case, jit_compile):
    then = AFTER_A_MASK[case]
    traced = tt.function(lambda x: then(tt, x[x > 99]), jit_compile=jit_compile)
    for x in (CUBE, CUBE[0, :300]):
        np.testing.assert_array_equal(traced(x).numpy(), then(np, x[x > 99]), strict=True)


@pytest.mark.parametrize("size", [10, 600_000])
def test_sizes_that_only_the_worker_knows_are_checked(size):
    x = tt.arange(size)
    with pytest.raises(IndexError, match="does not match axis 0"):
        x[x[x > 1] > 2].numpy()
    x[x > 1] = tt.arange(3)
    with pytest.raises(tt.errors.InvalidArgumentError):
        x.numpy()
    assert int(x[2]) == 2
