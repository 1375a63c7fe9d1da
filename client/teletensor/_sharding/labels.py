"""The rule behind most others, for an op that can be described as `einsum` describes a product.

Each dimension of each input and output has a label. Dimensions with one label are split alike, and
then each device runs the op on its blocks. A label that the output lacks leaves partial results,
which are combined. A dimension labelled None is one that the op needs whole.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from teletensor._core.scope import DeviceScope
from teletensor._core.tensor import Tensor
from teletensor._sharding.calls import Call
from teletensor._sharding.combining import combined
from teletensor._sharding.fallback import whole_on
from teletensor._sharding.parts import from_parts, nothing, parts_of, spec_of, tiling_of
from teletensor._sharding.regions import Bounds, even_bounds
from teletensor._sharding.resharding import Blocks, retiled
from teletensor._sharding.tilings import Axes, Tiling

Term = Sequence[Hashable]  # A label for each dimension.
Dims = Sequence[int]
# Runs the op for one device. It takes the rank, the inputs' blocks and the outputs' shapes.
Local = Callable[[int, list[Tensor], list[tuple[int, ...]]], Sequence[Tensor]]

BROADCAST = object()  # The label of a dimension of size 1 that meets a longer one.


class Alignment:
    """Chooses the mesh axes that split each label, so that as little as possible has to move.

    Args:
        call: The op.
        operands: Each input with its term. A term of None is for one that every device needs
            whole, such as an axis.
        result: The first output's term and size in bytes, if some labels are to be summed over.
    """

    def __init__(
        self,
        call: Call,
        operands: Sequence[tuple[Tensor, Term | None]],
        result: tuple[Term, int] | None = None,
    ) -> None:
        self._call, self.grid = call, call.grid
        self.sizes: dict[Hashable, int] = {}
        for x, term in operands:
            for label, size in zip(term or (), x.shape if term else (), strict=True):
                if self.sizes.get(label, 1) == 1:
                    self.sizes[label] = size
        self.operands = [(x, term and self._marked(x, term)) for x, term in operands]
        # The largest first, as it is the one to leave where it is.
        self._labelled = sorted(
            [(x, term) for x, term in self.operands if term], key=lambda each: -each[0].nbytes
        )
        self._result = result
        self.axes: dict[Hashable, Axes] = {}
        self.bounds: dict[Hashable, Bounds] = {}
        for axis in dict.fromkeys(
            a for x, _ in self._labelled for axes in spec_of(x) for a in axes
        ):
            if (label := self._label_for(axis)) is not None:
                self.axes[label] = (*self.axes.get(label, ()), axis)
        for label, axes in self.axes.items():
            self.bounds[label] = self._bounds_for(label, axes)

    def _marked(self, x: Tensor, term: Term) -> Term:
        return [
            BROADCAST if label is not None and size == 1 != self.sizes[label] else label
            for label, size in zip(term, x.shape, strict=True)
        ]

    def _split_by(self, axis: int) -> list[tuple[Tensor, Term, Hashable]]:
        """Returns the inputs that `axis` splits, with their terms and the label that it splits."""
        return [
            (x, term, label)
            for x, term in self._labelled
            for label, axes in zip(term, spec_of(x), strict=True)
            if axis in axes
        ]

    def _label_for(self, axis: int) -> Hashable:
        split, ways = self._split_by(axis), self.grid._sizes[axis]
        choices = [label for _, _, label in split if label not in (None, BROADCAST)]
        if not choices or self._result is not None:
            # The split can move to another dimension that is long enough.
            choices += [
                label
                for _, term, old in split
                for label in term
                if old is not BROADCAST and label not in (None, BROADCAST)
                if self.sizes[label] >= ways * self.grid._ways(self.axes.get(label, ()))
            ]
        if not choices:
            return None
        if self._result is None:
            return choices[0]
        return min(dict.fromkeys(choices), key=lambda label: self._cost(label, split, ways))

    def _cost(
        self, label: Hashable, split: list[tuple[Tensor, Term, Hashable]], ways: int
    ) -> float:
        """Estimates the bytes that each device receives if `label` is the one that is split."""
        assert self._result is not None
        term, size = self._result
        cost = sum(
            x.nbytes / ways if label in its else x.nbytes for x, its, old in split if old != label
        )
        # Partial results are each as large as the whole, so they cost memory too.
        return cost if label in term else cost + size * 1.01

    def _bounds_for(self, label: Hashable, axes: Axes) -> Bounds:
        """Returns the bounds of the largest input that is already split so, or else even ones."""
        for x, term in self._labelled:
            tiling = tiling_of(x)
            if tiling and label in term and tiling.spec[dim := list(term).index(label)] == axes:
                return tiling.bounds[dim]
        return even_bounds(self.sizes[label], self.grid._ways(axes))

    def follow(self, term: Term, tiling: Tiling) -> None:
        """Splits the labels of `term` as `tiling` splits its dimensions, whatever the inputs do."""
        split = [dim for dim, axes in enumerate(tiling.spec) if axes]
        self.axes = {term[dim]: tiling.spec[dim] for dim in split}
        self.bounds = {term[dim]: tiling.bounds[dim] for dim in split}

    def tiling(self, term: Term, shape: Dims) -> Tiling:
        """Returns how a tensor with these labels lies."""
        spec = [self.axes.get(label, ()) for label in term]
        pairs = zip(term, shape, strict=True)
        return self.grid._tiling(spec, [self.bounds.get(label, (0, size)) for label, size in pairs])

    def is_copied(self, x: Tensor, term: Term) -> bool:
        """Whether some axis that splits an input will no longer do so, and copies it instead."""
        kept = {axis for label in term for axis in self.axes.get(label, ())}
        lost = {axis for axes in spec_of(x) for axis in axes} - kept
        return self.grid._ways(tuple(lost)) > 1

    def blocks(self) -> list[list[Tensor]]:
        """Moves what has to move, and returns each device's inputs."""
        columns = [self._blocks_of(x, term) for x, term in self.operands]
        return [[column[rank] for column in columns] for rank in self.grid._ranks]

    def _blocks_of(self, x: Tensor, term: Term | None) -> list[Tensor]:
        grid = self.grid
        if not term:
            return [whole_on(grid, x, rank) for rank in grid._ranks]
        is_needed_whole = any(
            axes for label, axes in zip(term, spec_of(x), strict=True) if label is None
        )
        if is_needed_whole and x.size and self.is_copied(x, term):
            self._call.note_gather(self._call.op, x.nbytes)
        # A label that is there twice, as for a diagonal, makes this no true tiling.
        wanted = self.tiling(term, x.shape)
        if tiling_of(x) is not None and len(set(wanted.axes)) == len(wanted.axes):
            return parts_of(retiled(x, wanted))
        blocks = Blocks.of(grid, x)
        return [blocks.for_op(rank, region) for rank, region in enumerate(wanted.regions)]

    def run(
        self,
        results: Sequence[tuple[Term, Dims]],
        local: Local | None = None,
        combine: str = "AddV2",
    ) -> list[Tensor]:
        """Runs the op on each device, and returns its outputs, which have these terms and shapes.

        `local` stands for the op itself if that needs other inputs there, such as its own sizes.
        """
        call = self._call
        tilings = [self.tiling(term, shape) for term, shape in results]
        made: list[Sequence[Any]] = []
        for rank, inputs in enumerate(self.blocks()):
            shapes = [each.shapes[rank] for each in tilings]
            if shapes and all(0 in shape for shape in shapes):
                made.append([*map(nothing, shapes, call.signature.outputs[: len(shapes)])])
                continue
            with DeviceScope(self.grid._components[rank]):
                made.append(
                    call.run(inputs, *shapes) if local is None else local(rank, inputs, shapes)
                )
        outputs = []
        for (term, shape), tiling, parts in zip(
            results, tilings, zip(*made, strict=True), strict=True
        ):
            summed = sum((axes for label, axes in self.axes.items() if label not in term), ())
            if summed:
                outputs.append(combined(parts, tiling, summed, combine, call.preferred(shape)))
            else:
                outputs.append(from_parts(tiling, parts))
        return outputs


def by_labels(
    call: Call,
    terms: Sequence[Term | None],
    *results: tuple[Term, Dims],
    local: Local | None = None,
) -> list[Tensor]:
    """Runs an op whose inputs have `terms`. Any further inputs are needed whole."""
    padded = [*terms, *[None] * (len(call.inputs) - len(terms))]
    return Alignment(call, list(zip(call.inputs, padded, strict=True))).run(results, local)


def from_the_end(rank: int) -> list[Hashable]:
    """Returns labels that line dimensions up as broadcasting does."""
    return list(range(-rank, 0))


def all_but(rank: int, dims: Sequence[int]) -> list[Hashable]:
    """Returns a term in which `dims` are needed whole."""
    whole = {dim % rank for dim in dims}
    return [None if dim in whole else dim for dim in range(rank)]
