"""AdamW, clipping and schedules."""

import numpy as np
import pytest

import teletensor as tt

pytestmark = pytest.mark.usefixtures("ctx")

rng = np.random.default_rng(0)
FIRST = [rng.normal(size=shape).astype(np.float32) for shape in ((3, 2), (4,))]


@pytest.mark.parametrize("wrap", [lambda f: f, tt.function])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {}),
        ("AdamW", {"weight_decay": 0.5, "global_clipnorm": 0.7}),
        ("Adam", {"clipvalue": 0.5}),
        ("SGD", {"clipnorm": 2.0, "momentum": 0.5}),
        ("SGD", {"global_clipnorm": 1.0}),
    ],
)
@pytest.mark.parametrize("is_scheduled", [False, True])
def test_steps_are_kerass(tf, name, options, is_scheduled, wrap):
    decay = tf.keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)
    theirs = getattr(tf.keras.optimizers, name)(decay if is_scheduled else 0.1, **options)
    ours = getattr(tt.optim, name)((lambda n: 0.1 * 0.5**n) if is_scheduled else 0.1, **options)
    originals, variables = list(map(tf.Variable, FIRST)), list(map(tt.Variable, FIRST))
    step = wrap(lambda: ours.apply([2 * each for each in variables], variables))
    for _ in range(4):
        theirs.apply([2 * each for each in originals], originals)
        step()
    for found, expected in zip(tt.fetch(variables), originals, strict=True):
        np.testing.assert_allclose(found, expected.numpy(), rtol=1e-4, atol=1e-5)


def test_a_schedule_goes_on_from_a_saved_state(tmp_path):
    def trained(steps, path=None):
        state = {"w": tt.Variable(0.0), "optimizer": (sgd := tt.optim.SGD(lambda n: n + 1)).state}
        if path:
            tt.load(path, into=state)
        for _ in range(steps):
            sgd.apply(-1.0, state["w"])
        return state

    tt.save(tmp_path / "state", trained(2))
    assert float(trained(2, tmp_path / "state")["w"]) == 1 + 2 + 3 + 4


def test_small_decay_moves_a_16_bit_variable():
    w, optimizer = tt.Variable(tt.ones(2, "bfloat16")), tt.optim.AdamW(0.01, 0.1)
    for _ in range(100):
        optimizer.apply(tt.zeros_like(w), w)
    assert float(w[0]) == pytest.approx(0.999**100, abs=0.004)


def test_clipping_takes_nests_zeros_and_16_bits():
    big = {"a": tt.full(40_000, 300, "float16"), "b": None}
    assert float(tt.optim.global_norm(big)) == pytest.approx(60_000)
    clipped = tt.optim.clip_by_global_norm(big, 200)
    assert (float(clipped["a"][0]), clipped["a"].dtype, clipped["b"]) == (1, tt.float16, None)
    assert tt.optim.clip_by_global_norm(tt.zeros(2), 1).tolist() == [0, 0]


def test_mistakes_are_named():
    w = tt.Variable(1.0)
    with pytest.raises(ValueError, match="only one of clipnorm and clipvalue"):
        tt.optim.SGD(clipnorm=1, clipvalue=1)
    with pytest.raises(ValueError, match="global_clipnorm must be above 0"):
        tt.optim.Adam(global_clipnorm=0)
    with pytest.raises(ValueError, match="learning_rate must return one number"):
        tt.optim.SGD(lambda step: None).apply(1.0, w)
    optimizer = tt.optim.SGD(0.1)
    tt.function(lambda: optimizer.apply(1.0, w))()
    with pytest.raises(tt.errors.FailedPreconditionError, match="once a step has been traced"):
        optimizer.learning_rate = lambda step: 0.1
