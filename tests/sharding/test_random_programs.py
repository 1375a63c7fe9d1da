"""Seeded random programs over random layouts equal NumPy, and gather nothing."""

import numpy as np
import pytest

import teletensor as tt
from teletensor._sharding import tilings
from teletensor._sharding.rules import contractions

pytestmark = pytest.mark.filterwarnings("error:.* gathers a")
STEPS = 25


class Program:
    """Runs each random statement on NumPy's arrays and on tensors, which share names."""

    def __init__(self, mesh, seed):
        self.mesh, self.rng = mesh, np.random.default_rng(seed)
        self.theirs, self.ours, self.lines = {"xp": np}, {"xp": tt}, []

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def layout(self, rank):
        names = [[] for _ in range(rank)]
        for axis in self.rng.permutation(list(self.mesh.axes)).tolist():
            if rank and self.rng.random() < 0.8:
                self.pick(names).append(axis)
        return self.mesh.layout(*map(tuple, names))

    def given(self, array):
        """Names an array that is sharded, or now and then ordinary or left in NumPy."""
        name, array = f"v{len(self.theirs)}", np.asarray(array)
        device = self.pick([*[self.layout(array.ndim)] * 4, self.mesh.devices[-1], None])
        self.theirs[name] = array.copy()
        self.ours[name] = array.copy() if device is None else tt.asarray(array, device=device)
        self.lines.append(f"{name} = {array.dtype}{array.shape} on {device}")
        return name

    def numbers(self, shape):
        return self.given(self.rng.integers(-4, 5, shape).astype(float))

    def start(self):
        shape = self.rng.choice([1, 2, 3, 5, 8, 12], self.rng.integers(1, 4))
        array, name = self.rng.integers(-4, 5, shape).astype(float), f"x{len(self.lines)}"
        self.theirs[name] = array
        tensor = tt.asarray(array, device=self.layout(array.ndim))
        self.ours[name] = tt.Variable(tensor) if self.rng.random() < 0.2 else tensor
        self.lines.append(f"{name} = {type(self.ours[name]).__name__}{array.shape} {tensor.layout}")

    def key(self, shape):
        items = []
        for size in shape[: self.rng.integers(1, len(shape) + 1)]:
            start, stop = (
                self.pick([None, int(self.rng.integers(-size - 1, size + 2))]) for _ in "ab"
            )
            item = slice(start, stop, self.pick([1, 1, 1, 2, -1, -3]))
            items.append(
                int(self.rng.integers(-size, size)) if size and self.rng.random() < 0.25 else item
            )
            if self.rng.random() < 0.1:
                items.append(None)
        return (*items, ...)

    def broadcasting_to(self, shape):
        shape = shape[self.rng.integers(len(shape) + 1) :] if self.rng.random() < 0.5 else shape
        return self.numbers([self.pick([size, size, size, 1]) for size in shape])

    def expression(self, x, array):
        shape, axis = array.shape, int(self.rng.integers(array.ndim))
        size, key = shape[axis], self.key(shape)
        other = [*shape[:axis], self.rng.integers(5), *shape[axis + 1 :]]
        choices = [
            lambda: f"{x} {self.pick('+-*')} {self.broadcasting_to(shape)}",
            lambda: f"xp.where({x} > 0, {self.broadcasting_to(shape)}, {x})",
            lambda: f"{x}.sum(axis={axis}, keepdims={self.pick([True, False])})",
            lambda: f"{x}[{key}]",
            lambda: f"{x}[{key}]",
            lambda: f"xp.permute_dims({x}, {self.rng.permutation(array.ndim).tolist()})",
            lambda: f"xp.cumsum({x}, axis={axis})",
            lambda: f"xp.sort({x}, axis={axis})",
            lambda: f"xp.argsort({x}, axis={axis}, stable=True).astype(xp.float64)",
            lambda: f"xp.concat([{x}, {self.numbers(other)}, {x}], axis={axis})",
            lambda: f"xp.stack([{x}, {self.numbers(shape)}], axis={axis})",
            lambda: f"xp.roll({x}, {self.rng.integers(-5, 5)}, axis={axis})",
            lambda: f"{x} @ {self.numbers((shape[-1], self.rng.integers(1, 7)))}",
            lambda: f"xp.tensordot({self.numbers((3, shape[0]))}, {x}, axes=1)",
            lambda: f"xp.einsum('...i,...i->...', {x}, {self.numbers(shape)})",
            lambda: f"{x}[{x} > 0]",
            lambda: f"{x}[{self.given(self.rng.random(shape[0]) < 0.5)}]",
        ]
        if array.size:
            factors = self.rng.permutation([each for n in shape for each in factors_of(n)])
            cuts = np.split(factors, np.sort(self.rng.integers(0, len(factors) + 1, 2)))
            indices = self.rng.integers(-size, size, self.rng.integers(1, 9, self.rng.integers(3)))
            pairs = [self.rng.integers(0, n, 6) for n in shape[:2]]
            choices += [
                lambda: f"xp.reshape({x}, {[int(each.prod()) for each in cuts]}, copy=True)",
                lambda: f"xp.{self.pick(['max', 'min', 'mean'])}({x}, axis={axis}).round(3)",
                lambda: f"xp.argmax({x}, axis={self.pick([axis, None])}).astype(xp.float64)",
                lambda: f"xp.take({x}, {self.given(indices)}, axis={axis})",
                lambda: f"{x}[{', '.join(map(self.given, pairs))}]",
                lambda: f"xp.pad({x}, {self.rng.integers(0, 3, (array.ndim, 2)).tolist()})",
            ]
        return self.pick(choices)()

    def write(self, x, array):
        shape, key = array.shape, self.key(array.shape)
        mask = self.rng.random(shape[: self.rng.integers(1, array.ndim + 1)]) < 0.5
        rows = self.rng.integers(0, max(shape[0], 1), min(shape[0], 4))
        choices = [
            lambda: f"{x}[{key}] = {self.broadcasting_to(array[key].shape)}",
            lambda: f"{x}[{key}] += {self.broadcasting_to(array[key].shape)}",
            lambda: f"{x} -= {self.broadcasting_to(shape)}",
            lambda: f"{x}[{self.given(mask)}] = 3",
            lambda: f"{x}[{self.given(mask)}] = {self.numbers(array[mask].shape)}",
            lambda: f"{x}[{self.given(rows)}] = {self.numbers(array[rows].shape)}",
        ]
        return self.pick(choices)()

    def step(self):
        names = [
            name
            for name, array in self.theirs.items()
            if name[0] == "x" and name != "xp" and array.ndim and array.size < 3000
        ]
        x = self.pick(names)
        array = self.theirs[x]
        is_write = self.rng.random() < 0.3
        line = (
            self.write(x, array)
            if is_write
            else f"x{len(self.lines)} = {self.expression(x, array)}"
        )
        if not is_write and isinstance(self.ours[x], tt.Variable):
            line = line.replace(" = ", " = (", 1) + ").copy()"  # A variable's views are snapshots.
        self.lines.append(line)
        layout = self.ours[x].layout
        for names in (self.theirs, self.ours):
            exec(line, {}, names)
        assert self.ours[x].layout == layout

    def check(self):
        names = [name for name in self.theirs if name != "xp"]
        for name, value in tt.fetch({name: self.ours[name] for name in names}).items():
            np.testing.assert_allclose(
                value, self.theirs[name], atol=1e-6, err_msg=name, strict=True
            )


def factors_of(number):
    return {1: [1], 8: [2, 2, 2], 12: [2, 2, 3], 4: [2, 2], 6: [2, 3]}.get(number, [number])


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(n, marks=pytest.mark.long) for n in range(12, 72))]
)
def test_random_programs_equal_numpy(request, monkeypatch, seed):
    if seed % 4 > 1:  # Every tensor takes the paths that are for large ones.
        monkeypatch.setattr(tilings, "SMALL_BYTES", 0)
        monkeypatch.setattr(contractions, "STREAMED_BYTES", 0)
    program = Program(request.getfixturevalue("square" if seed % 2 else "mesh"), seed)
    try:
        for _ in range(3):
            program.start()
        for _ in range(STEPS):
            program.step()
        program.check()
    except Exception as error:
        error.add_note("\n".join(program.lines))
        raise
