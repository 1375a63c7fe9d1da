"""Optimizers on 16-bit variables, and state that follows its variables' names through a file."""

import dataclasses
import pickle
import threading
import uuid
from collections import namedtuple
from functools import partial

import numpy as np
import pytest

import teletensor as tt

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

OPTIMIZERS = {
    "adam": partial(tt.optim.Adam, 1e-3),
    "sgd": partial(tt.optim.SGD, 1e-4),
    "momentum": partial(tt.optim.SGD, 1e-4, 0.99),
}
WRAPS = {"eager": lambda f: f, "traced": tt.function, "xla": tt.function(jit_compile=True)}
FORMATS = ["run", "run.safetensors", "run.npz"]

each_dtype = pytest.mark.parametrize("dtype", [tt.bfloat16, tt.float16], ids=str)
each_optimizer = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)


@pytest.fixture
def folder(data_root):
    return data_root / uuid.uuid4().hex


def assert_rounded(narrow, wide):
    expected = wide.numpy().astype(narrow.dtype.dtype)
    np.testing.assert_array_equal(narrow.numpy().astype("f"), expected.astype("f"))


@pytest.mark.long
@each_dtype
@each_optimizer
@pytest.mark.parametrize("wrap", WRAPS.values(), ids=WRAPS)
def test_a_16_bit_variable_is_the_float32_one_rounded(ctx, dtype, make, wrap):
    rng = np.random.default_rng(0)
    start = tt.asarray([1, -np.inf, 0, *rng.normal(size=200) * 0.01, *rng.normal(size=200)], dtype)
    gradient = tt.asarray([1, 1, 1e-6, *rng.normal(size=400)], dtype)
    narrow, wide = tt.Variable(start), tt.Variable(start, dtype=tt.float32)
    optimizer = make()
    step = wrap(lambda: optimizer.apply([gradient, gradient], [narrow, wide]))
    for number in range(50):
        optimizer.learning_rate *= 1 - 0.5 * (number == 40)
        step()
    assert 0.8 < float(narrow[0]) < 1
    assert_rounded(narrow, wide)
    slots = {key: each.dtype for key, each in optimizer.state.items() if key != "step"}
    assert set(slots.values()) <= {tt.float32}
    assert {key[2:] for key in slots} in (set(), {"velocity"}, {"m", "v"})


@each_dtype
def test_adam_takes_fifty_steps_of_its_rate(ctx, dtype):
    w, optimizer = tt.Variable(1.0, dtype=dtype), tt.optim.Adam(1e-3)
    for _ in range(50):
        optimizer.apply(1.0, w)
    assert float(w) == float(np.array(0.95, dtype.dtype))
    assert pickle.loads(pickle.dumps(tt.fetch(optimizer.state)))["step"] == 50


@pytest.mark.parametrize("wrap", WRAPS.values(), ids=WRAPS)
def test_a_write_from_outside_is_the_new_start(ctx, wrap):
    w, optimizer = tt.Variable([256.0, 256.0], dtype=tt.bfloat16), tt.optim.SGD(0.375)
    step = wrap(lambda: optimizer.apply(tt.ones(2), w))
    step()
    w[0] = 1.0
    step()
    assert w.astype(tt.float32).tolist() == [0.625, 255]


def test_a_step_loses_no_addition_made_meanwhile(ctx):
    w, optimizer = tt.Variable(0.0, dtype=tt.float16), tt.optim.SGD(1)
    step = tt.function(lambda: optimizer.apply(-1.0, w))
    step()
    ctx.publish(name := uuid.uuid4().hex, w)

    def add():
        with tt.connect(ctx.addresses) as other:
            theirs = other.lookup(name)
            for _ in range(100):
                float(theirs.assign_add(1.0))

    (thread := threading.Thread(target=add)).start()
    steps = 1
    while thread.is_alive() and steps < 1900:
        step()
        ctx.sync()
        steps += 1
    thread.join()
    ctx.unpublish(name)
    assert float(w) == steps + 100


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("wrap", [lambda f: f, tt.function], ids=["eager", "traced"])
def test_16_bits_on_a_parallel_device(ctx, packed, wrap):
    parallel = tt.ParallelDevice(ctx.devices[:2])
    parts = [tt.Variable(1.0, each, dtype=tt.bfloat16) for each in parallel.devices]
    w = tt.pack(parts) if packed else tt.Variable(parallel.pack(parts))
    gradient, optimizer = parallel.pack([1.0, -1.0]), tt.optim.Adam(1e-3)
    step = wrap(lambda: optimizer.apply(gradient, w))
    for _ in range(50):
        step()
    found = parts if packed else parallel.unpack(w)
    assert [float(each) for each in found] == pytest.approx([0.95, 1.05], abs=2**-8)


@pytest.mark.parametrize("started", [False, True], ids=["new", "started"])
@pytest.mark.parametrize("remote", [False, True], ids=["own", "remote"])
@pytest.mark.parametrize("name", FORMATS)
def test_16_bit_state_is_widened_as_it_loads(ctx, folder, name, remote, started):
    """Release 0.1.0 stored state in its variable's dtype."""
    dtype = tt.float16 if name.endswith("npz") else tt.bfloat16
    w, m, v = (tt.asarray([each], dtype) for each in (1, 0.5, 0.25))
    tt.save(folder / name, {"w": w, "opt": {"step": 9, "0/m": m, "0/v": v}})
    w, optimizer = tt.Variable(w), tt.optim.Adam(0.125)
    step = tt.function(lambda: optimizer.apply([tt.ones(1)], [w]))
    if started:
        step()
    tt.load(folder / name, remote=remote, into={"w": w, "opt": optimizer.state})
    assert optimizer.state["0/m"].dtype == optimizer.state["0/v"].dtype == tt.float32
    step()
    expected = 1 - 0.125 * (0.55 / (1 - 0.9**10)) / np.sqrt(0.25075 / (1 - 0.999**10))
    assert float(w[0]) == float(np.array(expected, dtype.dtype))
    with pytest.raises(ValueError, match=f"w: the file has {dtype}"):
        tt.load(folder / name, remote=remote, into={"w": tt.Variable([1.0]), "opt": optimizer})


class Run:
    """Trains variables that `arrange` puts in a nest for each call of `apply`."""

    def __init__(self, arrange, make=OPTIMIZERS["adam"], dtype=tt.float32):
        self.weights = {name: tt.Variable(tt.ones(16, dtype=dtype)) for name in "qkvo"}
        self.optimizer, self.arrange, self.frozen = make(), arrange, ""
        self.state = {"weights": self.weights, "opt": self.optimizer.state}

    def train(self, *seeds):
        for seed in seeds:
            rows = np.random.default_rng(seed).normal(1, size=(4, 16)).astype("f")
            gradients = dict(zip("qkvo", rows, strict=True)) | dict.fromkeys(self.frozen)
            for pair in zip(self.arrange(**gradients), self.arrange(**self.weights), strict=True):
                self.optimizer.apply(*pair)
        return {name: each.astype(tt.float32).tolist() for name, each in self.weights.items()}


QK, KQ = namedtuple("QK", "q k"), namedtuple("KQ", "k q")
Holder = dataclasses.make_dataclass("Holder", ["inner"])


def in_order(q, k, v, o):
    return [{"q": q, "k": k, "v": v, "o": o}]


def rotated(q, k, v, o):
    return [{"k": k, "v": v, "o": o, "q": q}]


def in_two_calls(q, k, v, o):
    return [{"q": q, "k": k}, {"v": v, "o": o}]


# How the run that saves arranges its variables, and how the one that loads does.
ARRANGEMENTS = {
    "dict": (in_order, rotated),
    "nested": (
        lambda q, k, v, o: [{"a": [{"q": q, "k": k}, v], "b": Holder(o)}],
        lambda q, k, v, o: [{"b": Holder(o), "a": [{"k": k, "q": q}, v]}],
    ),
    "named tuples": (lambda q, k, **_: [QK(q, k)], lambda q, k, **_: [KQ(k, q)]),
    "int keys": (lambda q, k, **_: [{0: q, 1: k}], lambda q, k, **_: [{1: k, 0: q}]),
    "tied": (
        lambda q, k, **_: [{"in": q, "k": k, "out": q}],
        lambda q, k, **_: [{"k": k, "out": q, "in": q}],
    ),
    "calls that repeat names": (
        lambda q, k, v, o: [{"w": q, "b": k}, {"w": v, "b": o}],
        lambda q, k, v, o: [{"b": k, "w": q}, {"b": o, "w": v}],
    ),
    "calls in another order": (in_two_calls, lambda q, k, v, o: [{"o": o, "v": v}, KQ(k, q)]),
    "calls joined": (in_two_calls, rotated),
    "other names": (in_order, lambda q, k, v, o: [{"k": q, "q": k, "v": v, "new": o}]),
    "names to a list": (in_order, lambda q, k, v, o: [[q, k, v, o]]),
    "a list to names": (lambda q, k, v, o: [[k, v, o, q]], rotated),
}


@pytest.mark.parametrize("started", [False, True], ids=["new", "started"])
@pytest.mark.parametrize(("saving", "loading"), ARRANGEMENTS.values(), ids=ARRANGEMENTS)
def test_state_follows_the_names_or_else_the_positions(ctx, tmp_path, saving, loading, started):
    first, second = (Run(each, OPTIMIZERS["momentum"]) for each in (saving, loading))
    first.train(1, 2)
    tt.save(tmp_path / "run.safetensors", first.state)
    second.train(*[9] * started)
    tt.load(tmp_path / "run.safetensors", into=second.state)
    assert second.optimizer.state.keys() == first.optimizer.state.keys()
    assert second.train(3, 4) == first.train(3, 4)


@pytest.mark.parametrize("started", [False, True], ids=["new", "started"])
@pytest.mark.parametrize("remote", [False, True], ids=["own", "remote"])
@pytest.mark.parametrize(("name", "make"), list(zip(FORMATS, OPTIMIZERS.values(), strict=True)))
def test_a_16_bit_run_resumes_exactly(ctx, folder, name, make, remote, started):
    first, second = (Run(each, make, tt.float16) for each in (in_order, rotated))
    first.frozen = second.frozen = "k"
    first.train(1, 2)
    tt.save(folder / name, first.state, remote=remote)
    second.train(*[9] * started)
    tt.load(folder / name, remote=remote, into=second.state)
    first.frozen = second.frozen = ""
    assert second.train(3, 4, 5) == first.train(3, 4, 5)


def test_names_last_through_a_run_that_takes_no_step(ctx, tmp_path):
    first, idle, last = Run(in_order), Run(rotated), Run(rotated)
    first.train(1)
    tt.save(tmp_path / "a.npz", first.state)
    for _ in range(2):
        tt.load(tmp_path / "a.npz", into=idle.state)
    tt.save(tmp_path / "b.npz", idle.state)
    tt.load(tmp_path / "b.npz", into=last.state)
    assert last.train(2) == first.train(2)


def test_the_stored_form(ctx, tmp_path):
    run = Run(lambda q, k, **_: [{"q": q, "k": k}], OPTIMIZERS["momentum"], tt.float16)
    run.train(1)
    tt.save(tmp_path / "run.npz", {"opt": run.optimizer})
    stored = dict(np.load(tmp_path / "run.npz"))
    assert stored.pop("opt.names").tobytes() == b'[[0, "q"], [0, "k"]]'
    assert {name: each.dtype for name, each in stored.items()} == dict.fromkeys(
        ["opt/0/velocity", "opt/1/velocity", "opt.master/0", "opt.master/1"], np.float32
    )
    np.savez(tmp_path / "run.npz", **stored, **{"opt.names": np.arange(3)})
    with pytest.raises(ValueError, match="'opt.names' does not hold the names"):
        tt.load(tmp_path / "run.npz", into={"opt": run.optimizer})


@pytest.mark.parametrize(
    ("gradients", "arrange"),
    [
        (KQ(k=2.0, q=1.0), QK),
        ({"k": 2.0, "q": 1.0}, QK),
        (Holder({"k": 2.0, "q": 1.0}), lambda q, k: Holder({"q": q, "k": k})),
        ([1.0, 2.0], lambda q, k: {"q": q, "k": k}),
    ],
)
def test_gradients_pair_up_by_name(ctx, gradients, arrange):
    q, k = tt.Variable(0.0), tt.Variable(0.0)
    tt.optim.SGD(1).apply(gradients, arrange(q, k))
    assert (float(q), float(k)) == (-1, -2)


def test_state_that_does_not_fit_stops_the_whole_step(ctx, tmp_path):
    a, b, c = (tt.Variable(tt.zeros(size)) for size in (1, 2, 3))
    (first := tt.optim.Adam()).apply([a + 1, b + 1], [a, b])
    tt.save(tmp_path / "run.npz", first)
    before = a.tolist()
    tt.load(tmp_path / "run.npz", into=(second := tt.optim.Adam()))
    with pytest.raises(ValueError, match=r"the state '1/m' is float32 \(2,\)"):
        second.apply([a + 1, c + 1], [a, c])
    assert (a.tolist(), int(second.state["step"])) == (before, 1)
