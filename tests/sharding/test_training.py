"""Tapes, optimizers and traces on a mesh give what one worker does."""

import numpy as np
import pytest

import teletensor as tt

pytestmark = pytest.mark.filterwarnings("error:.* gathers a")
RNG = np.random.default_rng(0)
TOKENS, LABELS = RNG.integers(0, 11, (5, 14)), RNG.integers(0, 5, (5, 14))
START = {
    "table": RNG.normal(size=(11, 6)),
    "up": RNG.normal(size=(6, 9)),
    "bias": RNG.normal(size=9),
    "down": RNG.normal(size=(9, 5)),
}
# The names for the batch, and for each weight.
STYLES = {
    "data": (("data",), {}),
    "model": (
        (),
        {"table": ("model",), "up": (None, "model"), "bias": ("model",), "down": ("model",)},
    ),
    "both": (("data",), {"up": (None, "model"), "bias": ("model",), "down": (None, "model")}),
    "fully sharded": ((("data", "model"),), dict.fromkeys(START, (("data", "model"),))),
}


class Run:
    def __init__(self, mesh, style, optimizer):
        batch, weights = STYLES[style]
        self.batch = mesh and mesh.layout(*batch)
        self.weights = {
            name: tt.Variable(value, mesh and mesh.layout(*weights.get(name, ())))
            for name, value in START.items()
        }
        self.optimizer = optimizer

    def step(self, tokens, labels):
        w = self.weights
        with tt.GradientTape() as tape:
            hidden = tt.nn.gelu(tt.nn.layer_norm(w["table"][tokens]) @ w["up"] + w["bias"])
            loss = tt.nn.cross_entropy(hidden @ w["down"], labels)
        gradients = tape.gradient(loss, w)
        self.optimizer.apply(gradients, w)
        return loss, gradients

    def train(self, step):
        made = [step(*batch) for batch in tt.prefetch(zip(TOKENS, LABELS, strict=True), self.batch)]
        return [float(loss) for loss, _ in made], made[-1][1]


@pytest.mark.parametrize(
    "way", ["eager", "traced", pytest.param("compiled", marks=pytest.mark.long)]
)
@pytest.mark.parametrize("style", STYLES)
def test_a_network_has_one_workers_losses(square, style, way):
    plain, run = Run(None, style, tt.optim.Adam(0.1)), Run(square, style, tt.optim.Adam(0.1))
    step = run.step if way == "eager" else tt.function(run.step, jit_compile=way == "compiled")
    losses, gradients = run.train(step)
    np.testing.assert_allclose(losses, plain.train(plain.step)[0], rtol=1e-9)
    layouts = [each.layout for each in run.weights.values()]
    assert [each.layout for each in gradients.values()] == layouts
    for slot in "mv":
        assert [run.optimizer.state[f"{n}/{slot}"].layout for n in range(4)] == layouts


def test_a_traced_step_is_a_few_calls_and_never_waits(wide_ctx, square):
    run = Run(square, "data", tt.optim.SGD(0.1, momentum=0.5))
    traced, counts = tt.function(run.step), []
    batch = tt.to_device([TOKENS[0], LABELS[0]], run.batch)
    for step in (run.step, traced):
        step(*batch)
        before = wide_ctx.stats()
        step(*batch)
        counts.append(wide_ctx.stats().ops - before.ops)
        assert wide_ctx.stats().round_trips == before.round_trips
    assert counts[1] < counts[0] / 3


@pytest.mark.parametrize("file", ["run.safetensors", "run"])
def test_a_run_resumes_in_another_layout(square, tmp_path, file):
    first, second = (Run(square, x, tt.optim.Adam(0.1)) for x in ("fully sharded", "model"))
    first.train(first.step)
    path = f"{tmp_path.name}/{file}"
    tt.save(path, {"w": first.weights, "opt": first.optimizer.state}, remote=True)
    tt.load(path, remote=True, into={"w": second.weights, "opt": second.optimizer.state})
    np.testing.assert_allclose(second.train(second.step)[0], first.train(first.step)[0], rtol=1e-9)
    assert second.optimizer.state["1/m"].layout == square.layout(None, "model")


def test_sixteen_bit_variables_train_through_sharded_masters(mesh):
    def train(device):
        w, optimizer = tt.Variable(np.ones((4, 5)), device, dtype=tt.bfloat16), tt.optim.SGD(1e-3)
        for _ in range(20):
            optimizer.apply(tt.grad(lambda w: (w * w).sum())(w), w)
        return w.astype(tt.float32).numpy()

    np.testing.assert_array_equal(train(mesh), train(None))


def test_convolutions_split_by_batch_and_channel(square):
    images, filters = RNG.normal(size=(5, 6, 6, 3)), RNG.normal(size=(3, 3, 3, 5))

    def loss(pair):
        return (tt.nn.max_pool2d(tt.nn.conv2d(*pair, padding="same")) ** 2).sum()

    expected = tt.fetch(tt.grad(loss)([tt.asarray(images), tt.asarray(filters)]))
    for names in ((None, None, None, "model"), (None, None, "model"), ()):
        pair = [
            tt.asarray(images, device=square),
            tt.asarray(filters, device=square.layout(*names)),
        ]
        for ours, theirs in zip(tt.grad(loss)(pair), expected, strict=True):
            np.testing.assert_allclose(ours.numpy(), theirs, rtol=1e-9, atol=1e-9)


# Each takes volumes of shape (5, 4, 7, 6, 2), and filters of shape (2, 2, 3, 2, 2).
BY_BATCH = {
    "depthwise": lambda x, w: tt.nn.conv2d(x[:, 0], w[0, :, :, :1], padding="same", groups=2),
    "dilated": lambda x, w: tt.nn.conv2d(x[:, 0], w[0], padding="same", dilations=(3, 2)),
    "dilated sequence": lambda x, w: tt.nn.conv1d(x[:, 0, 0], w[0, 0], 2, [(4, 0)], 2),
    "volume": lambda x, w: tt.nn.max_pool3d(tt.nn.conv3d(x, w, padding="same", dilations=2), 2),
    "transposed volume": lambda x, w: tt.nn.avg_pool3d(tt.nn.conv_transpose3d(x, w, 2), 2),
    **{
        method: lambda x, w, method=method: tt.nn.resize(x[:, 0] @ w[0, 0, 0], (9, 4), method)
        for method in ("nearest", "bilinear", "bicubic", "lanczos3")
    },
}


@pytest.mark.parametrize("wrap", [lambda f: f, tt.function])
@pytest.mark.parametrize("name", BY_BATCH)
def test_other_convolutions_and_resizing_split_by_batch(square, name, wrap):
    x, w = RNG.normal(size=(5, 4, 7, 6, 2)), RNG.normal(size=(2, 2, 3, 2, 2))
    run = tt.value_and_grad(lambda x, w: tt.sin(BY_BATCH[name](x, w)), (0, 1))
    value, gradients = tt.fetch(run(tt.asarray(x), tt.asarray(w)))
    for names in (("data",), (("data", "model"),)):
        split = tt.asarray(x, device=square.layout(*names))
        ours, our_gradients = wrap(run)(split, tt.asarray(w, device=square.layout()))
        assert ours.layout == split.layout
        for found, expected in zip((ours, *our_gradients), (value, *gradients), strict=True):
            np.testing.assert_allclose(found.numpy(), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("traced", [False, True])
def test_gradients_pass_through_shards_moves_and_ordinary_tensors(square, traced):
    def function(x, w):
        squared = x.layout.pack([each * each for each in x.shards])
        return (tt.sin(squared.to_device(square.layout(None, "model"))) @ w).sum()

    x, w = tt.asarray(START["up"], device=square), tt.asarray(START["down"])
    with tt.GradientTape() as tape:
        tape.watch([x, w])
        total = (tt.function(function) if traced else function)(x, w)
    dx, dw = tape.gradient(total, [x, w])
    up, down = START["up"], START["down"]
    assert (dx.layout, dw.device) == (x.layout, w.device)
    np.testing.assert_allclose(dx.numpy(), 2 * up * np.cos(up**2) * down.sum(1))
    np.testing.assert_allclose(dw.numpy(), np.sin(up**2).sum(0)[:, None] * np.ones(5))


def test_traces_with_branches_loops_masks_and_moving_slices(mesh):
    def function(x, at):
        x = tt.cond(x.sum() > 0, lambda: x * 2, lambda: -x)
        x = tt.fori_loop(0, 3, lambda i, x: x - x.mean(0) * x[i], x)
        total, rows = tt.scan(lambda total, row: (total + row, total * row), x[0], x)
        rows[:, at : at + 1] = x[:, at][:, None]
        rows[at] += total
        return rows, x[x > 0].sum(), tt.while_loop(lambda y: y.max() < 99, lambda y: y + 50, x)

    traced = tt.function(function)
    for layout, at in ((mesh, 1), (mesh, 4), (mesh.layout(None, "x"), 2)):
        ours = traced(tt.asarray(START["down"], device=layout), tt.asarray(at))
        for found, expected in zip(ours, function(tt.asarray(START["down"]), at), strict=True):
            np.testing.assert_allclose(found.numpy(), expected.numpy())


def test_random_numbers_in_a_trace_differ_at_each_call_as_on_one_device(mesh):
    def draws(device, **options):
        rng = tt.random.default_rng(1)
        draw = tt.function(lambda: rng.random((7, 3), device=device), **options)
        return [draw().tolist() for _ in range(2)]

    assert draws(mesh) == draws(mesh, jit_compile=True) == draws(None)
