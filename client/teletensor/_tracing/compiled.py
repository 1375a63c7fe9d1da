"""Runs a program as functions on workers."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import NamedTuple

from teletensor._core.device import Device
from teletensor._core.dispatch import current_handler, dispatch
from teletensor._core.handle import Handle, Shape
from teletensor._core.signature import Signature
from teletensor._core.tensor import move
from teletensor._tracing.program import Program, free_handles
from teletensor._tracing.trace import Node
from teletensor._wire.attrs import AttrValue, FunctionAttr
from teletensor._wire.dtypes import DType
from teletensor._wire.graphs import CALL


class _Segment(NamedTuple):
    """A run of a program's nodes that is one function on one device, or that the client drives."""

    program: Program
    device: Device
    signature: Signature | None  # None: the client drives it.
    shapes: list[Shape]
    moved: list[int]  # The arguments that the program asked to have copied to the device.
    on_mesh: Callable[[Sequence[Handle]], list[Handle]] | None = None  # In place of a signature.


def _sole_device(node: Node) -> Device | None:
    """Returns the device that can run a node by itself.

    That is None if the client must drive the node, as for a branch or loop that spans devices.
    """
    if node.device._divides_work:
        return node.device._whole if node.expansion else None
    alone = Program((), [node], ())
    return node.device if len(alone.devices) == 1 and not alone.driven else None


def _runners(nodes: Sequence[Node]) -> list[Device | None]:
    """Returns each node's `_sole_device`, or a mesh that can run it along with its own nodes."""
    runners = list(map(_sole_device, nodes))
    mesh = next((each for each in runners if each is not None and each._divides_work), None)
    if mesh is None:
        return runners
    return [
        mesh if runner and not runner._is_custom and mesh._can_take_along(node.inputs) else runner
        for node, runner in zip(nodes, runners, strict=True)
    ]


def _copied_to(device: Device, nodes: list[Node]) -> set[Handle]:
    """Returns the values from elsewhere that `nodes` explicitly copy to `device`."""
    sources = (node.inputs[0] for node in nodes if node.signature.copies)
    return {each for each in sources if each.device is not device}


class Compiled:
    """A program that can be called on handles.

    Each run of nodes on one device is one function, so a program on one device is one instruction.
    A handler such as a tape may have the ops one by one instead.
    """

    def __init__(self, program: Program, *, jit_compile: bool = False) -> None:
        self.program = program
        self._jit_compile = jit_compile

    def __call__(self, values: Sequence[Handle]) -> list[Handle]:
        return current_handler().call(
            partial(self._call_whole, values), partial(self.program.replay, values)
        )

    def _call_whole(self, values: Sequence[Handle]) -> list[Handle]:
        known = dict(zip(self.program.arguments, values, strict=True))
        for part, device, signature, shapes, moved, on_mesh in self._segments:
            inputs = [known.get(each, each) for each in part.arguments]
            for index in moved:
                inputs[index] = move(inputs[index], device)
            made: Sequence[Handle]
            if signature is not None:
                made = dispatch(signature, inputs, shapes, device)
            else:
                made = (on_mesh or part.replay)(inputs)
            known.update(zip(part.results, made, strict=True))
        return [known.get(each, each) for each in self.program.results]

    @cached_property
    def _segments(self) -> list[_Segment]:
        """The program's segments. They are made last first, to know what each must return."""
        pairs = zip(_runners(self.program.nodes), self.program.nodes, strict=True)
        runs = [
            (device, [node for _, node in run])
            for device, run in itertools.groupby(pairs, lambda pair: pair[0])
        ]
        given, needed = set(self.program.arguments), set(self.program.results)
        segments = []
        for device, nodes in reversed(runs):
            made = [each for node in nodes for each in node.outputs]
            results = [each for each in made if each in needed and each not in given]
            # An argument comes from outside, even if a node here makes it too.
            fed = [each for each in made if each in given]
            part = Program([*fed, *free_handles(nodes, (), fed)], nodes, results)
            needed.update(part.arguments)
            if device is not None and device._divides_work:
                on_mesh = device._compile(part, jit_compile=self._jit_compile)
                segments.append(_Segment(part, device, None, [], [], on_mesh))
                continue
            signature = None if device is None else self._register(part, device)
            copied = set() if device is None else _copied_to(device, nodes)
            moved = [index for index, each in enumerate(part.arguments) if each in copied]
            shapes = [each.shape for each in results]
            segments.append(_Segment(part, nodes[0].device, signature, shapes, moved))
        return segments[::-1]

    def _register(self, part: Program, device: Device) -> Signature:
        """Makes the op that calls `part`. Workers free its function when this object dies."""
        inputs = tuple(each.dtype for each in part.arguments)
        outputs = tuple(each.dtype for each in part.results)
        graph = part.message()
        graph.compile = self._jit_compile and not part.is_sized_by_values
        signature = call_signature(
            graph.SerializeToString(), inputs, outputs, effect=part.has_effect
        )
        weakref.finalize(self, device._context.drop, signature).atexit = False
        return signature


def call_signature(
    graph: bytes, inputs: tuple[DType, ...], outputs: tuple[DType, ...], *, effect: bool
) -> Signature:
    """Makes the signature of the op that calls a serialized graph."""
    # Without its source: the link holds the signature, and must not hold what was captured.
    attrs: dict[str, AttrValue] = {"Tin": inputs, "Tout": outputs, "f": FunctionAttr(graph)}
    return Signature(CALL, attrs, len(inputs), outputs, effect=effect)
