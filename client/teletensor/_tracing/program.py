"""Programs: traced nodes with their arguments and results, to replay or to send to a worker."""

import contextvars
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from teletensor._core.device import Device
from teletensor._core.dispatch import current_handler, dispatch
from teletensor._core.handle import Constant, Handle, Shape, Symbol
from teletensor._core.scope import DeviceScope, scoped
from teletensor._core.signature import Signature
from teletensor._core.tensor import Tensor, wrap
from teletensor._tracing.trace import Node, SymbolOwner, current_trace, replayed_site
from teletensor._wire import dtypes, graphs, worker_pb2 as pb
from teletensor._wire.attrs import FunctionAttr
from teletensor._wire.protocol import is_native

_RANDOM = re.compile(r"Random|Multinomial|(Parameterized)?TruncatedNormal")
# The inputs that are a slice's begin, end and strides.
_SIZING_INPUTS = dict.fromkeys(
    ("StridedSlice", "StridedSliceGrad", "TensorStridedSliceUpdate"), slice(1, 4)
)

# How to replay each op that holds programs. `control` and `counted` fill this in.
CONTROL_OPS: dict[str, Callable[[Signature, list[Handle]], Sequence[Handle]]] = {}
# How to replay other ops whose form depends on the handlers. None means as any op.
REPLAYS: dict[str, Callable[[Signature, list[Handle]], Sequence[Handle] | None]] = {}


def is_embedded(handle: Handle) -> bool:
    """Whether a value is written into a function as a constant, and not passed to it.

    Small integers are, as they may be shapes and axes, which compilers need to see. Floats on a
    device are not, as a tape may be watching them.
    """
    known = handle.value is not None and handle.device is not None and handle.device._runs_ops
    return type(handle) is Constant or (known and handle.dtype._kind == "int")


def free_handles(
    nodes: Iterable[Node], results: Sequence[Handle], bound: Sequence[Handle] = ()
) -> list[Handle]:
    """Returns what `nodes` and `results` use from outside, but for `bound` and embedded values."""
    inside = set(bound)
    found: dict[Handle, None] = {}
    for node in nodes:
        found.update((each, None) for each in node.inputs if each not in inside)
        inside.update(node.outputs)
    found.update((each, None) for each in results if each not in inside)
    return [each for each in found if not is_embedded(each)]


def subprograms(signature: Signature) -> list["Program"]:
    """Returns the programs in an op's attrs, such as a loop's test and body."""
    return [each.source for each in signature.attrs.values() if isinstance(each, FunctionAttr)]


def draws(op: str) -> bool:
    """Whether an op advances a stream of random numbers, and so gives new ones each time."""
    return bool(_RANDOM.match(op)) or op == "RngReadAndSkip"


def has_effect(node: Node) -> bool:
    """Whether a node does more than give results, as by assigning or drawing random numbers."""
    takes_resource = any(each.dtype is dtypes.resource for each in node.inputs)
    if inner := subprograms(node.signature):
        return any(each.has_effect for each in inner)
    if draws(node.signature.op):
        return True
    return not node.outputs or (takes_resource and node.signature.op != "ReadVariableOp")


@dataclass(eq=False)
class Program:
    """Nodes in order, which compute `results` from `arguments`.

    An argument may be any handle, even one that a node makes. Whatever uses it takes the value that
    is given for it.
    """

    arguments: Sequence[Handle]
    nodes: Sequence[Node]
    results: Sequence[Handle]

    @cached_property
    def has_effect(self) -> bool:
        return any(map(has_effect, self.nodes))

    @cached_property
    def devices(self) -> set[Device]:
        """Every device that it runs on, its branches and loops included."""
        inner = (each.devices for node in self.nodes for each in subprograms(node.signature))
        return {node.device._whole for node in self.nodes}.union(*inner)

    @cached_property
    def driven(self) -> bool:
        """Whether the client has to run some of it."""
        return any(
            node.signature.driver
            or is_native(node.signature.op)
            or any(each.driven for each in subprograms(node.signature))
            for node in self.nodes
        )

    @cached_property
    def is_sized_by_values(self) -> bool:
        """Whether the bounds of a slice follow from the values of its inputs.

        XLA would compile again for each value, or else pad the result, and many of its ops then
        take the padding for data.
        """
        fixed: set[Handle] = set()  # They follow from shapes and constants alone.
        for node in self.nodes:
            is_fixed = [each in fixed or is_embedded(each) for each in node.inputs]
            sizing = _SIZING_INPUTS.get(node.signature.op)
            if sizing is not None and not all(is_fixed[sizing]):
                return True
            if any(each.is_sized_by_values for each in subprograms(node.signature)):
                return True
            if all(is_fixed) or node.signature.op in ("Shape", "Size", "Const"):
                fixed.update(node.outputs)
        return False

    def pruned(self) -> "Program":
        """Returns a copy without the nodes that neither a result nor an effect needs."""
        live, nodes = set(self.results), []
        for node in reversed(self.nodes):
            if has_effect(node) or not live.isdisjoint(node.outputs):
                nodes.append(node)
                live.update(node.inputs)
        return Program(self.arguments, nodes[::-1], self.results)

    def replay(self, values: Sequence[Handle]) -> list[Handle]:
        """Dispatches the nodes one by one, so that a tape or an outer trace sees them."""
        # In a copy of the context, so that not even Ctrl-C can leave `replayed_site` set.
        return contextvars.copy_context().run(self._replay, values)

    def _replay(self, values: Sequence[Handle]) -> list[Handle]:
        known = dict(zip(self.arguments, values, strict=True))
        given = set(known)
        for node in self.nodes:
            replayed_site.set(node.site)
            made = _replay_node(node, [known.get(each, each) for each in node.inputs], known)
            for symbol, value in zip(node.outputs, made, strict=True):
                if symbol not in given:
                    known[symbol] = value
        return [known.get(each, each) for each in self.results]

    def message(self, *, named: bool = False) -> pb.Graph:
        """Encodes it as a `Graph` message. With `named`, the nodes keep their names."""
        graph = pb.Graph()
        numbers: dict[Handle, int] = {}
        count = 0

        def add(node: pb.Node, outputs: Sequence[Handle]) -> None:
            nonlocal count
            graph.nodes.append(node)
            for each in outputs:
                numbers.setdefault(each, count)
                count += 1

        def number(handle: Handle) -> int:
            if handle not in numbers:
                assert handle.value is not None
                add(graphs.constant_node(handle.value, handle.dtype), [handle])
            return numbers[handle]

        for each in self.arguments:
            add(graphs.placeholder_node(each.dtype, each.shape), [each])
        for node in self.nodes:
            made = pb.Node(
                op=node.signature.op,
                attrs=node.signature.message.attrs,
                inputs=[number(each) for each in node.inputs],
                outputs=[graphs.tensor_type(each.dtype, each.shape) for each in node.outputs],
                name=node.name if named else "",
                site=node.site,
            )
            add(made, node.outputs)
        graph.results.extend([number(each) for each in self.results])
        return graph

    def attr(self) -> FunctionAttr:
        """Returns it as the function attr of another op."""
        return FunctionAttr(self.message().SerializeToString(), self)


def _replay_node(node: Node, inputs: list[Handle], known: dict[Handle, Handle]) -> Sequence[Handle]:
    """Dispatches one node on `inputs`. `known` maps the trace's handles to this replay's values."""
    signature = node.signature
    if signature.op == "ReadVariableOp" and inputs[0].dtype is not dtypes.resource:
        return inputs  # A gradient replays with the value that the variable had.
    if signature.op in CONTROL_OPS:
        with DeviceScope(node.device):
            return CONTROL_OPS[signature.op](signature, inputs)
    if signature.op in REPLAYS and (made := REPLAYS[signature.op](signature, inputs)) is not None:
        return made
    if signature.gradient is not None and signature.driver is None:
        gradient = _substituted(signature.gradient, known)
        signature = Signature(
            signature.op, signature.attrs, len(inputs), signature.outputs, gradient=gradient
        )
    return dispatch(signature, inputs, [each.shape for each in node.outputs], node.device)


class _Substituting(SymbolOwner):
    """Replaces each op's traced inputs with their values in a replay.

    A branch or loop that uses those inputs is traced, and takes them as it would in their trace.
    """

    def __init__(self, known: dict[Handle, Handle]) -> None:
        super().__init__(current_handler(), current_trace(), strict=False)
        self.visible |= {each.owner for each in known if isinstance(each, Symbol)}
        self._known = known

    def run(
        self,
        signature: Signature,
        inputs: Sequence[Handle],
        shapes: Sequence[Shape],
        device: Device | str | None,
    ) -> Sequence[Handle]:
        values = [self._known.get(each, each) for each in inputs]
        if signature.op in CONTROL_OPS:
            with scoped(handler=self.outer):
                return CONTROL_OPS[signature.op](signature, values)
        return super().run(signature, values, shapes, device)


def _substituted(rule: Callable[..., Any], known: dict[Handle, Handle]) -> Callable[..., Any]:
    """Wraps a custom gradient, so that the traced tensors it closes over get a replay's values."""

    def gradient(*args: Any) -> list[Any]:
        with scoped(handler=_Substituting(known)):
            found = rule(*args)
        return [
            wrap(known.get(x._handle, x._handle)) if isinstance(x, Tensor) else x for x in found
        ]

    return gradient
