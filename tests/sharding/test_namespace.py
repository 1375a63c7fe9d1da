"""The table of the namespace's calls, with its inputs on a mesh."""

import re
import warnings

import numpy as np
import pytest

import teletensor as tt
from teletensor._core.nest import leaves
from teletensor._sharding import tilings
from teletensor._sharding.rules import contractions
from tests.array.namespace_cases import INPUTS, single_calls
from tests.autodiff import test_namespace_gradients as gradients

# The functions that may gather. Any other call fails its test if it does.
MAY_GATHER = re.compile(
    r"fft|tile|conv2d|linalg\.(cholesky|det|slogdet|inv|solve|eig|matrix_(power|rank|norm))"
)
WAYS = ["rows", "columns", "large", "traced"]


def layout_for(way, request, monkeypatch):
    if way in ("rows", "traced"):
        return lambda _: request.getfixturevalue("mesh")
    if way == "large":  # Every tensor takes the paths that are for large ones.
        monkeypatch.setattr(tilings, "SMALL_BYTES", 0)
        monkeypatch.setattr(contractions, "STREAMED_BYTES", 0)
    if way == "columns":
        mesh = request.getfixturevalue("mesh")
        return lambda rank: mesh.layout(*[None] * (rank - 1), "x")
    square = request.getfixturevalue("square")
    return lambda rank: square.layout(*("model", "data")[:rank])


def names_in(call):
    return sorted(set(re.findall(r"\w+", call)) & INPUTS.keys())


@pytest.fixture
def strict(call):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore" if MAY_GATHER.search(call) else "error", ".* gathers a")
        yield


@pytest.mark.parametrize(
    "way", [WAYS[0], *(pytest.param(x, marks=pytest.mark.long) for x in WAYS[1:])]
)
@pytest.mark.parametrize("call", list(single_calls()), ids=lambda call: call[:48])
def test_results_are_those_of_one_device(call, way, request, monkeypatch, strict):
    layout, names = layout_for(way, request, monkeypatch), names_in(call)

    def function(*tensors):
        return leaves(eval(call, {"xp": tt, "np": np, **dict(zip(names, tensors, strict=True))}))

    with tt.device(layout(1)):
        given = [tt.asarray(INPUTS[name], device=layout(INPUTS[name].ndim)) for name in names]
        run = tt.function(function) if way == "traced" and can_trace(function, names) else function
        if not names:
            actual = run()
    if names:
        actual = run(*given)
    expected = function(*(tt.asarray(INPUTS[name]) for name in names))
    for ours, theirs in zip(tt.fetch(actual), tt.fetch(expected), strict=True):
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if re.search("qr|svd", call):  # Each vector's sign is open.
            ours, theirs = abs(ours), abs(theirs)
        tolerance = 1e-5 if "t" in names else 1e-9
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance / 10)


def can_trace(function, names):
    try:
        tt.function(function)(*(tt.asarray(INPUTS[name]) for name in names))
    except (TypeError, tt.errors.InvalidArgumentError):  # It needs a value.
        return False
    return True


@pytest.mark.long
@pytest.mark.parametrize("way", ["large", "traced"])
@pytest.mark.parametrize("call", gradients.CALLS, ids=lambda call: call[:48])
def test_gradients_are_those_of_one_device_and_lie_as_their_sources(
    call, way, request, monkeypatch, strict
):
    layout, names = layout_for(way, request, monkeypatch), names_in(call)
    wanted = [name for name in names if name in gradients.FLOATS]

    def differentiate(given):
        sources = [given[name] for name in wanted]
        with tt.GradientTape() as tape:
            tape.watch(sources)
            copies = {name: x.copy() for name, x in given.items()}
            results = eval(call, {"xp": tt, "np": np, "assigned": gradients.assigned, **copies})
            floats = [y for y in leaves(results) if y.dtype.dtype.kind in "fc"]
            loss = sum(tt.sum(tt.sin(abs(y))).astype(tt.float64) for y in floats)
        return tape.gradient(loss, sources)

    given = {name: tt.asarray(INPUTS[name], device=layout(INPUTS[name].ndim)) for name in names}
    plain = {name: tt.asarray(INPUTS[name]) for name in names}
    expected = differentiate(plain)
    if way == "traced" and not can_trace(
        lambda *_: differentiate(dict(zip(names, _, strict=True))), names
    ):
        pytest.skip("it cannot be traced on one device either")
    actual = (tt.function(differentiate) if way == "traced" else differentiate)(given)
    for name, ours, theirs in zip(wanted, actual, expected, strict=True):
        assert (ours is None) == (theirs is None)
        if ours is not None:
            assert ours.layout == given[name].layout
            np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=1e-4, atol=1e-6)
