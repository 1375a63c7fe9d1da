"""Gradients where tensors are written to, copied, or of unknown shape."""

import numpy as np
import pytest

import teletensor as tt

pytestmark = pytest.mark.usefixtures("ctx")
BOTH = pytest.mark.parametrize("wrap", [lambda f: f, tt.function], ids=["eager", "traced"])


def repeated_index(v):
    y = tt.zeros(2, v.dtype)
    y[tt.asarray([0, 0])] = v[0]
    return y


def write_after_view(x):
    y = x * x
    flat = y.reshape(-1)
    y[0, 0] = x[1, 1]
    return flat


@BOTH
@pytest.mark.parametrize(
    "function",
    [
        lambda x: tt.raw_ops.Tanh(x=x).sum(),
        lambda x: tt.raw_ops.Tanh(x=x).mean(axis=0),
        lambda x: tt.sort(tt.raw_ops.Tanh(x=x)),
        lambda x: x[x > 0].max() + tt.prod(x[x > 0]),
        lambda x: x[x[:, 0] > 0].sum(axis=1),
        lambda x: tt.linalg.qr(tt.raw_ops.Tanh(x=x)).R,
        repeated_index,
        write_after_view,
    ],
)
def test_gradients_match_central_differences(wrap, function):
    assert tt.check_gradients(wrap(function), [[[1.0, -2.0], [0.5, 3.0]]]).error < 1e-6


def test_a_view_is_cut_again_while_the_tape_records():
    x = tt.asarray([1.0, 2.0])
    with tt.GradientTape() as tape:
        tape.watch(x)
        y = x * 1
        part = y[:1]
        y[0] = x[1] * 3
        with tape.stop_recording():
            assert float(part.sum()) == 6
    assert tape.gradient(part, x).tolist() == [0, 3]


def test_a_source_is_the_value_that_was_watched_and_not_its_copy():
    x = tt.asarray([1.0, 2.0])
    anchor = x.copy()
    with tt.GradientTape() as tape:
        tape.watch(x)
        x *= 2
        y = (x * anchor).sum()
    assert tape.gradient(y, x).tolist() == [2, 4]


@BOTH
def test_a_variable_counts_as_it_was_when_it_was_read(wrap):
    v = tt.Variable(2.0)

    @wrap
    def f(x):
        with tt.GradientTape() as tape:
            y = tt.cond(x > 0, lambda: v * v, lambda: x)
            y = tt.while_loop(lambda y: y < 5, lambda y: y * v, y)
        v.assign(10.0)
        return tape.gradient(y, v)

    assert float(f(tt.asarray(1.0))) == 12


def test_dicts_pair_up_by_key():
    a, b = tt.Variable(0.0), tt.Variable(0.0)
    tt.optim.SGD(1).apply({"b": tt.asarray(2.0), "a": tt.asarray(1.0)}, {"a": a, "b": b})
    assert tt.fetch([a, b]) == [-1, -2]
    with tt.GradientTape() as tape:
        targets = {"a": a * 1, "b": a * 10}
    assert float(tape.gradient(targets, a, {"b": 1.0, "a": 0.0})) == 10


def test_a_write_through_a_variables_old_slice_keeps_newer_values():
    v = tt.Variable([1, 2, 3])
    part = v[:2]
    v.assign([10, 20, 30])
    part[0] = 0
    assert v.tolist() == [0, 20, 30]


def test_a_loop_whose_size_becomes_unknown():
    shrink = tt.function(
        lambda x: tt.while_loop(lambda y: y.sum() > 4, lambda y: y[y < y.max()], x)
    )
    assert shrink(tt.arange(1, 5)).shape == (2,)


def test_what_a_trace_cannot_repeat_is_refused():
    outer, optimizer = tt.zeros(2), tt.optim.SGD(1)

    def noisy(x):
        return tt.cond(
            x > 0, lambda: x * tt.raw_ops.RandomUniform(shape=[], dtype="float32"), lambda: x
        )

    for body, message in (
        (lambda x: outer.__setitem__(0, x), "cannot write to a tensor from outside"),
        (lambda x: setattr(optimizer, "learning_rate", 2), "outside the traced function"),
        (tt.grad(noisy), "draws random numbers"),
    ):
        with pytest.raises(tt.errors.Error, match=message):
            tt.function(body)(tt.ones(()))
    own = tt.function(lambda x: tt.asarray([1.0, 2.0]).__iadd__(x))
    np.testing.assert_array_equal(own(tt.ones(())) + outer, [2, 3])
