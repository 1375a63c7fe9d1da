import numpy as np
import pytest

import teletensor as tt
from teletensor._autodiff import rules
from tests.support.workers import live

pytestmark = pytest.mark.usefixtures("ctx")


@pytest.fixture(autouse=True)
def empty_registry():
    yield
    rules.registered.clear()


def test_a_matrix_product():
    a, b = tt.asarray([[1.0, 2], [3, 4]]), tt.Variable([[0.5, -1], [1, 1]])
    frozen, unused, count = tt.Variable(1.0, trainable=False), tt.Variable(1.0), tt.asarray(1)
    with tt.GradientTape() as tape:
        tape.watch([a, count])
        total = tt.sum(a @ b) * frozen * count.astype(tt.float32)
    found = tape.gradient(total, {"a": a, "rest": (b, frozen, unused, count)})
    assert found["a"].tolist() == [[-0.5, 2], [-0.5, 2]]
    assert found["rest"][0].tolist() == [[4, 4], [6, 6]]
    assert found["rest"][1:] == (None, None, None)
    with pytest.raises(RuntimeError, match="persistent=True"):
        tape.gradient(total, a)


def test_persistence_weights_and_stopping():
    x = tt.Variable([1.0, 2.0])
    with tt.GradientTape(persistent=True) as tape:
        y, stopped = x * x, tt.stop_gradient(x) * x
        with tape.stop_recording():
            hidden = x * 3
    assert tape.gradient([y, y], x, [np.array([1.0, 0]), None]).tolist() == [4, 4]
    assert tape.gradient(stopped, x).tolist() == [1, 2]
    assert tape.gradient(hidden, x) is None


def test_higher_derivatives_and_repeated_arguments():
    x = tt.asarray(2.0)
    assert float(tt.grad(tt.grad(tt.grad(lambda x: x**4)))(x)) == pytest.approx(48)
    value, found = tt.value_and_grad(lambda a, b: a * b * b, argnums=(0, 1))(x, x)
    assert tt.fetch([value, *found]) == [8, 4, 8]


def test_gradients_cross_workers_and_end_beside_their_sources(cluster):
    with tt.connect(cluster, placement="explicit") as ctx:
        x = tt.Variable([1.0, 2.0], ctx.devices[1])
        with tt.GradientTape() as tape:
            y = ((x * 3).to_device(ctx.devices[0]) ** 2).sum()
        found = tape.gradient(y, x)
        assert (found.device, found.tolist()) == (x.device, [18, 36])


def test_no_gradient_differs_from_an_absent_one():
    assert tt.grad(tt.floor)(1.5) is None
    with pytest.raises(tt.errors.NotFoundError, match="RFFT3D has no gradient"):
        tt.grad(lambda x: abs(tt.raw_ops.RFFT3D(input=x, fft_length=[2, 2, 2])))(tt.ones((2, 2, 2)))


def test_registering_a_gradient():
    @tt.register_gradient("LeakyRelu")
    def rule(op, incoming):
        assert (op.name, len(op.outputs)) == ("LeakyRelu", 1)
        return incoming * op.attrs["alpha"] * op.inputs[0]

    assert float(tt.grad(lambda x: tt.raw_ops.LeakyRelu(features=x, alpha=0.5))(3.0)) == 1.5
    with pytest.raises(tt.errors.AlreadyExistsError):
        tt.register_gradient("LeakyRelu")(rule)


@tt.custom_gradient
def doubled_exp(x, scale):
    y = tt.exp(x * scale)
    return y, lambda dy: 2 * dy * y


@pytest.mark.parametrize("wrap", [lambda f: f, tt.function])
def test_a_custom_gradient(wrap):
    assert float(tt.grad(wrap(lambda x: doubled_exp(x, 1)))(tt.asarray(0.0))) == 2
    assert float(wrap(tt.grad(lambda x: doubled_exp(x, 1)))(tt.asarray(0.0))) == 2


def test_a_custom_gradient_cannot_hide_a_variable():
    v = tt.Variable(1.0)
    with pytest.raises(ValueError, match="pass the variable as an argument"):
        tt.custom_gradient(lambda x: (x * v, lambda dy: dy))(tt.ones(()))


def test_the_checker_names_the_worst_element():
    assert tt.check_gradients(tt.tanh, [tt.ones(3)]).error < 1e-8
    with pytest.raises(AssertionError, match=r"argument 0 at index \(\d,\)"):
        tt.check_gradients(lambda x: doubled_exp(x, 1), [tt.asarray([-9.0, 1.0])])


def test_the_tape_keeps_only_what_it_needs_and_releases_it(ctx):
    x = tt.ones(1000)
    for _ in range(2):  # The second time, the client knows each gradient.
        with tt.GradientTape() as tape:
            tape.watch(x)
            y = x
            for _ in range(20):
                y = (y + 1) * 2
            y = tt.exp(y * 0).sum()
        ctx.sync()
        held = live(ctx.addresses)[0]
        tape.gradient(y, x)
    assert held == 3  # x, y and the result of exp.
    ctx.sync()
    assert live(ctx.addresses)[0] == 2


def test_every_gradient_that_tensorflow_has_for_the_raw_op_table(tf):
    from teletensor._core.nest import leaves, map_leaves
    from tests.core.raw_op_cases import CASES

    def gradients(library, convert, op, arguments):
        given = map_leaves(lambda x: convert(x) if isinstance(x, np.ndarray) else x, arguments)

        def inexact(nest):
            return [
                x
                for x in leaves(nest)
                if getattr(x, "ndim", None) is not None
                and ("float" in str(x.dtype) or "complex" in str(x.dtype))
            ]

        with library.GradientTape() as tape:
            tape.watch(inexact(given))
            outputs = inexact(getattr(library.raw_ops, op)(**given))
            if op == "Svd":  # The signs of its vectors are the kernel's choice.
                outputs = [each * each * each * each for each in outputs]
        return tape.gradient(outputs, inexact(given)) if outputs and inexact(given) else []

    compared = 0
    for op, arguments in CASES:
        if arguments.get("shape", ()) is None:  # EnsureShape refuses this in any graph.
            continue
        try:
            expected = gradients(tf, tf.constant, op, arguments)
        except (LookupError, NotImplementedError, tf.errors.InvalidArgumentError):
            with pytest.raises(tt.errors.Error):
                tt.fetch(gradients(tt, tt.asarray, op, arguments))
            continue
        for ours, theirs in zip(gradients(tt, tt.asarray, op, arguments), expected, strict=True):
            assert (ours is None) == (theirs is None), op
            if theirs is not None:
                compared += 1
                dense = tf.convert_to_tensor(theirs)
                np.testing.assert_allclose(ours.numpy(), dense, rtol=1e-4, atol=1e-5, err_msg=op)
    assert compared > 150
