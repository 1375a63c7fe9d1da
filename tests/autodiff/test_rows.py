"""The gradient of an embedding is dense to the program, and costs SGD only its rows."""

import pickle

import numpy as np
import pytest

import teletensor as tt
from teletensor._autodiff import records
from tests.support.workers import Daemon

pytestmark = pytest.mark.usefixtures("ctx")

rng = np.random.default_rng(0)
TABLE = rng.normal(size=(4096, 64)).astype(np.float32)
IDS = np.array([[7, 7, -1, 4095], [0, 7, 12, 7]])


def gradient_of(table, ids=IDS, tied=False):
    with tt.GradientTape() as tape:
        loss = tt.sin(table[ids]).sum() + (tt.take(table, ids[0], axis=0) ** 2).sum()
        loss = loss + (table * table).sum() if tied else loss
    return tape.gradient(loss, table)


def dense_gradient():
    expected = np.zeros_like(TABLE)
    np.add.at(expected, IDS, np.cos(TABLE[IDS]))
    np.add.at(expected, IDS[0], 2 * TABLE[IDS[0]])
    return expected


def test_the_program_sees_an_ordinary_tensor():
    table, expected = tt.Variable(TABLE), dense_gradient()
    gradient = gradient_of(table)
    assert (gradient.shape, gradient.dtype, gradient.device) == (
        TABLE.shape,
        tt.float32,
        table.device,
    )
    assert repr(gradient).startswith("Tensor(")
    doubled = 2 * gradient
    for found in (gradient, doubled / 2, gradient.T.T, pickle.loads(pickle.dumps(gradient))):
        np.testing.assert_allclose(found.numpy(), expected, atol=1e-5)
    np.testing.assert_allclose(
        gradient_of(table, tied=True).numpy(), expected + 2 * TABLE, atol=1e-5
    )
    gradient[100] = 1
    gradient[101:103][0] += 2
    tt.optim.SGD(1).apply(gradient, table)
    np.testing.assert_allclose((TABLE - table.numpy())[100:103, 0], [1, 2, 0], atol=1e-5)
    assert not doubled[100].any()


@pytest.mark.parametrize("wrap", [lambda f: f, tt.function])
@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: tt.optim.SGD(0.1),
        lambda: tt.optim.SGD(lambda step: 0.3 / (1 + step)),
        lambda: tt.optim.SGD(0.1, momentum=0.9),
        lambda: tt.optim.SGD(0.1, global_clipnorm=1),
        lambda: tt.optim.Adam(),
    ],
)
def test_optimizers_give_the_bits_of_the_dense_gradient(monkeypatch, optimizer, wrap):
    def trained():
        table, chosen = tt.Variable(TABLE), optimizer()
        before = table.read_value()
        step = wrap(lambda ids: chosen.apply(gradient_of(table, ids), table))
        for shift in range(3):
            step(tt.asarray(IDS - shift))
        assert bool((before == TABLE).all())
        return table.numpy()

    by_rows = trained()
    monkeypatch.setattr(records, "is_small_lookup", lambda *_: False)
    np.testing.assert_array_equal(by_rows, trained())


@pytest.mark.parametrize("wrap", [lambda f: f, tt.function])
@pytest.mark.long
def test_a_step_needs_no_room_for_a_second_table(wrap):
    with Daemon("--max-memory", "150MiB") as daemon, tt.connect(daemon.address):
        table = tt.Variable(tt.zeros((49152, 576)))
        optimizer = tt.optim.SGD(0.5)
        step = wrap(lambda ids: optimizer.apply(gradient_of(table, ids), table))
        step(tt.asarray(IDS))
        table -= 0.5 * gradient_of(table, IDS + 100)
        assert table[[7, 12, 13, 112], 0].tolist() == [-2, -0.5, 0, -0.5]


def test_updates_of_rows_compile():
    table, optimizer = tt.Variable(TABLE), tt.optim.SGD(0.5)

    @tt.function(jit_compile=True)
    def step(ids):
        optimizer.apply(gradient_of(table, ids), table)
        table[ids[0] + 100] = 1

    step(tt.asarray(IDS % 1000))
    expected = tt.Variable(TABLE)
    optimizer.apply(gradient_of(expected, IDS % 1000), expected)
    expected[IDS[0] % 1000 + 100] = 1
    np.testing.assert_allclose(table.numpy(), expected.numpy(), atol=1e-5)


def test_a_bad_index_changes_nothing():
    table = tt.Variable(TABLE)
    with tt.GradientTape() as tape:
        loss = table[tt.asarray([3, 4096]) + 0].sum()
    tt.optim.SGD(1).apply(tape.gradient(loss, table), table)
    with pytest.raises((IndexError, ValueError), match="out of range"):
        tt.fetch(table)
    with pytest.raises(IndexError):
        loss.numpy()
    np.testing.assert_array_equal(table.numpy(), TABLE)


def test_second_derivatives_and_branches_see_the_whole():
    inner = tt.grad(lambda table: (table[IDS[1, 2:3]] ** 3).sum())
    second = tt.grad(lambda table: (inner(table) * 2.0).sum())(TABLE).numpy()
    np.testing.assert_allclose(second[12], 12 * TABLE[12], rtol=1e-5)

    @tt.function
    def step(table, flag):
        gradient = inner(table)
        return tt.cond(flag, lambda: gradient + 1, lambda: gradient) + gradient

    np.testing.assert_allclose(step(TABLE, np.True_)[12].numpy(), 6 * TABLE[12] ** 2 + 1, 1e-5)
