"""`tt.Graph`: a trace that stays open, of which any part can be run, or exported."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from teletensor._array.rules.conversion import asarray, target_device
from teletensor._array.rules.shapes import incompatible
from teletensor._array.variable import Variable, value_of
from teletensor._core.attr_values import read_attr
from teletensor._core.convert import fits
from teletensor._core.device import Device
from teletensor._core.handle import Handle, Symbol
from teletensor._core.nest import leaves, map_leaves
from teletensor._core.opdefs import suggestion
from teletensor._core.raw_ops import written_attrs
from teletensor._core.scope import Block, enter_scope, scoped
from teletensor._core.signature import Signature
from teletensor._core.tensor import Tensor, copy_signature, wrap
from teletensor._tracing.compiled import Compiled
from teletensor._tracing.program import Program, free_handles, has_effect
from teletensor._tracing.trace import Node, Trace
from teletensor._wire import dtypes, worker_pb2 as pb
from teletensor._wire.attrs import decode_shape
from teletensor._wire.errors import (
    InvalidArgumentError,
    InvalidTypeError,
    NotFoundError,
    UnimplementedError,
)

_NAME = re.compile(r"[A-Za-z0-9.][\w./-]*", re.ASCII)
_MAX_PLANS = 64


class Operation:
    """One op of a graph."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self.name = node.name
        self.type = node.signature.op
        self.device = node.device
        self.outputs = list(map(wrap, node.outputs))

    @property
    def inputs(self) -> list[Any]:
        """Tensors, and NumPy arrays for the constants written in the program."""
        return [each.value if each.device is None else wrap(each) for each in self._node.inputs]

    @property
    def attrs(self) -> dict[str, Any]:
        return written_attrs(self._node.signature)

    def __repr__(self) -> str:
        return f"<Operation {self.name!r} of type {self.type}>"


class Graph(Block):
    """Ops to run later. In `with graph:`, ops are added to it and do not run."""

    def __init__(self) -> None:
        self._trace = Trace(strict=True)
        self._operations: dict[str, Operation] = {}
        self._plans: dict[Any, Compiled] = {}

    def __enter__(self) -> Self:
        enter_scope(handler=self._trace)
        return self

    def placeholder(
        self, dtype: Any, shape: Sequence[int | None] | None = None, name: str | None = None
    ) -> Tensor:
        """Adds an input, which `run` is fed. None stands for an unknown size or rank."""
        device = target_device(None)
        kinds = device._context.catalog["Placeholder"].attrs
        attrs: Any = {
            key: read_attr("placeholder", kinds[key], each)
            for key, each in (("dtype", dtype), ("shape", shape))
        }
        return self._add(
            Signature("Placeholder", attrs, 0, (attrs["dtype"],)),
            (),
            attrs["shape"].dims,
            device,
            name,
        )

    def name(self, tensor: Tensor, name: str) -> Tensor:
        """Returns a tensor with the same value, that `run` and other programs find as `name`."""
        handle = self._symbol(tensor)
        return self._add(copy_signature(handle.dtype), (handle,), handle.shape, tensor.device, name)

    def _add(
        self,
        signature: Signature,
        inputs: Sequence[Handle],
        shape: Any,
        device: Device,
        name: str | None,
    ) -> Tensor:
        """Adds an op that has one output, under a name that the program may have chosen."""
        if name is not None and not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise InvalidArgumentError(f"{name!r} is not a name: use letters, digits and _ . / -")
        return wrap(self._trace.add(signature, inputs, (shape,), device, name).outputs[0])

    @property
    def operations(self) -> list[Operation]:
        """Every op, in the order that they were added."""
        return list(self._by_name().values())

    def _by_name(self) -> dict[str, Operation]:
        """Returns the operations by name, first adding those of any new nodes."""
        for node in self._trace.nodes[len(self._operations) :]:
            self._operations[node.name] = Operation(node)
        return self._operations

    def get_operation(self, name: str) -> Operation:
        """Returns the operation with this name."""
        operations = self._by_name()
        if name not in operations:
            raise NotFoundError(
                f"the graph has no operation {name!r}{suggestion(name, operations)}"
            )
        return operations[name]

    def get_tensor(self, name: str) -> Tensor:
        """Returns the tensor named `op:index`. The index is 0 if it is left out."""
        op, _, index = name.partition(":")
        outputs = self.get_operation(op).outputs
        if not (index or "0").isdecimal() or int(index or 0) >= len(outputs):
            raise NotFoundError(f"there is no tensor {name!r}: {op} has {len(outputs)} outputs")
        return outputs[int(index or 0)]

    def _symbol(self, key: Any) -> Symbol:
        """Returns the symbol of one of this graph's tensors, given that or its name."""
        handle = getattr(self.get_tensor(key) if isinstance(key, str) else key, "_handle", None)
        if not isinstance(handle, Symbol) or handle.owner is not self._trace.token:
            raise InvalidArgumentError(
                f"this {type(key).__name__} is not a tensor of the graph, or its name"
            )
        return handle

    def _target_nodes(self, target: Any) -> list[Node]:
        """Returns the nodes that one of `run`'s targets stands for."""
        if isinstance(target, Variable):
            resource = target._resource._handle
            return [
                node for node in self._trace.nodes if resource in node.inputs and has_effect(node)
            ]
        if isinstance(target, str):
            name = target
        elif isinstance(target, Operation):
            name = target.name
        else:
            name = self._symbol(target).name
        return [self.get_operation(name.partition(":")[0])._node]

    def run(
        self, fetches: Any, feeds: Mapping[Any, Any] | None = None, targets: Iterable[Any] = ()
    ) -> Any:
        """Queues what `fetches` and `targets` need, and returns the fetches as remote tensors.

        Args:
            fetches: A nest of this graph's tensors, or their names.
            feeds: Values for placeholders, or for any other tensors, by tensor or by name.
            targets: Operations to run for their effects, or their names. A variable stands for
                every op that updates it.
        """
        wanted = tuple(map(self._symbol, leaves(fetches)))
        fed = {self._symbol(key): value for key, value in (feeds or {}).items()}
        listed = [targets] if isinstance(targets, str | Tensor | Operation) else targets
        forced = tuple(node for target in listed for node in self._target_nodes(target))
        key = (wanted, tuple(fed), forced)
        plan = self._plans.get(key)
        if plan is None:
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            plan = self._plans[key] = Compiled(
                Program(tuple(fed), self._needed(wanted, fed, forced), wanted)
            )
        with scoped(handler=None):
            results = iter(plan([_feed(symbol, value) for symbol, value in fed.items()]))
        return map_leaves(lambda _: wrap(next(results)), fetches)

    def _needed(
        self, wanted: Sequence[Symbol], fed: Mapping[Symbol, Any], forced: Sequence[Node]
    ) -> list[Node]:
        """Returns the `forced` nodes and those that they or `wanted` need, given what is `fed`."""
        live: set[Handle] = set(wanted)
        nodes = []
        for node in reversed(self._trace.nodes):
            if node in forced or any(each in live and each not in fed for each in node.outputs):
                if node.signature.op == "Placeholder":
                    raise InvalidArgumentError(
                        f"run: the placeholder {node.name!r} needs a value in feeds"
                    )
                nodes.append(node)
                live.update(node.inputs)
        return nodes[::-1]

    def to_graph_def(self) -> bytes:
        """Returns a serialized `GraphDef`, with captured tensors and variables frozen as of now."""
        nodes = self._trace.nodes
        context = (nodes[0].device if nodes else target_device(None))._context
        captures = free_handles(nodes, ())
        with scoped(handler=None):
            current = [value_of(each) if hasattr(each, "variable") else each for each in captures]
            values = zip(captures, current, context.fetch(current), strict=True)
            frozen = {each: Handle(None, now.dtype, value) for each, now, value in values}
        program = Program((), [_frozen_node(node, frozen) for node in nodes], ())
        return context.analyze(pb.GraphTask(to_graph_def=program.message(named=True))).value.data

    @classmethod
    def from_graph_def(cls, graph_def: Any) -> "Graph":
        """Makes the graph of a frozen `GraphDef`, given as bytes or as TensorFlow's message."""
        if hasattr(graph_def, "SerializeToString"):
            graph_def = graph_def.SerializeToString()
        if not isinstance(graph_def, bytes | bytearray):
            raise InvalidTypeError(
                f"from_graph_def takes a GraphDef's bytes, not {type(graph_def).__name__}"
            )
        graph, device = cls(), target_device(None)
        context = device._context
        values: list[Handle] = []
        for node in context.analyze(pb.GraphTask(from_graph_def=bytes(graph_def))).graph.nodes:
            inputs = [values[number] for number in node.inputs]
            shapes = [decode_shape(each.shape) for each in node.outputs]
            values += graph._trace.add(
                context.catalog.signature(node), inputs, shapes, device, node.name
            ).outputs
        return graph


def _feed(symbol: Symbol, value: Any) -> Handle:
    """Converts a value that is fed for `symbol`, and checks its dtype and shape."""
    own = getattr(value, "dtype", None)
    if own is not None and not fits(dtypes.as_dtype(own)._kind, symbol.dtype):
        raise InvalidTypeError(f"run: {symbol.name} is {symbol.dtype}, and was fed {own}")
    handle = asarray(value, symbol.dtype, symbol.home)._handle.current()
    wanted, given = symbol.shape, handle.shape
    if incompatible(wanted, given):
        raise InvalidArgumentError(f"run: {symbol.name} has shape {wanted}, and was fed {given}")
    return handle


def _frozen_node(node: Node, frozen: Mapping[Handle, Handle]) -> Node:
    """Returns a node with constants for what it captured. A variable's read becomes a copy."""
    signature = node.signature
    if any(hasattr(each, "variable") for each in node.inputs):
        if signature.op != "ReadVariableOp":
            raise UnimplementedError(
                f"to_graph_def: {node.name} needs a variable, which cannot be frozen"
            )
        signature = copy_signature(signature.outputs[0])
    return Node(
        node.name,
        signature,
        [frozen.get(each, each) for each in node.inputs],
        node.outputs,
        node.device,
        node.site,
    )
