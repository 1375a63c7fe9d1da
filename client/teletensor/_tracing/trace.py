"""The handler that notes ops in place of running them."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

from teletensor._core import formulas
from teletensor._core.callers import program_frame
from teletensor._core.device import Device, Expansion
from teletensor._core.dispatch import EAGER, current_handler
from teletensor._core.handle import SMALL_BYTES, Constant, Handle, Shape, Symbol, new_local_ref
from teletensor._core.handler import Handler, Lowering
from teletensor._core.placement import place
from teletensor._core.scope import current_scope
from teletensor._core.signature import Signature
from teletensor._remote.link.ids import new_id
from teletensor._wire import dtypes, graphs, worker_pb2 as pb
from teletensor._wire.attrs import FunctionAttr, decode_shape
from teletensor._wire.dtypes import DType
from teletensor._wire.errors import AlreadyExistsError, InvalidArgumentError, wire_text
from teletensor._wire.protocol import CHUNK_BYTES, is_native

# Set while a node is replayed, so that another trace keeps the line that first made it.
replayed_site: ContextVar[pb.Site | None] = ContextVar("replayed_site", default=None)


@dataclass(eq=False, slots=True)
class Node:
    """One op that a trace has noted."""

    name: str
    signature: Signature
    inputs: Sequence[Handle]  # Symbols of this trace or an outer one, and real handles.
    outputs: Sequence[Symbol]
    device: Device
    site: pb.Site  # The program's line that made it.
    expansion: Expansion | None = None  # Set if it is on a mesh, and its sizes are all known.


class ArgumentWrite(NamedTuple):
    """A write to one of a traced function's arguments, which `lost_writes.py` may warn of."""

    values: tuple[Handle, Handle]  # The argument's new value, and that of the view written to.
    file: str
    line: int


class SymbolOwner(Handler):
    """A handler whose tensors have no values, so that a branch or loop inside it must be traced.

    `parent` is the one around it, whose symbols it may use.
    """

    def __init__(self, outer: Handler, parent: "SymbolOwner | None", *, strict: bool) -> None:
        super().__init__(outer)
        self.token = object()  # The `owner` of its symbols.
        self.visible: set[object] = {self.token} | (parent.visible if parent else set())
        self._strict: bool = strict or (parent is not None and parent._strict)


class Trace(SymbolOwner):
    """Notes each op as a `Node`, and gives symbols in place of its results.

    Args:
        parent: The trace around this one, whose symbols it may use.
        strict: Whether a raw op whose shapes do not fit raises here, and not when it runs.
        for_xla: Whether XLA will compile the ops.
    """

    def __init__(
        self, parent: SymbolOwner | None = None, *, strict: bool = False, for_xla: bool = False
    ) -> None:
        # It keeps every op. Only requests go on, and so run just once.
        super().__init__(EAGER, parent, strict=strict)
        for_xla = for_xla or (parent is not None and parent.lowering.for_xla)
        self.lowering = Lowering(differentiable=True, as_function=True, for_xla=for_xla)
        self.nodes: list[Node] = []
        self.argument_writes: list[ArgumentWrite] = []
        self._argument_values: set[Handle] = set()  # As they came, and after each write.
        # Local refs count down and workers' ids count up, so older handles lie between these two.
        self._first_local_ref = new_local_ref()
        self._first_id = new_id()
        self._updates = 0  # How many of its ops may have changed a variable.
        self._names: set[str] = set()
        self._counts: Counter[str] = Counter()

    def argument(self, home: Device, dtype: DType, shape: Shape) -> Symbol:
        """Makes the symbol for one of the traced code's arguments."""
        symbol = Symbol(self.token, f"{self._fresh_name('argument')}:0", home, dtype, shape)
        self._argument_values.add(symbol)
        return symbol

    def run(
        self,
        signature: Signature,
        inputs: Sequence[Handle],
        shapes: Sequence[Shape],
        device: Device | str | None,
    ) -> Sequence[Handle]:
        target = place(signature.op, inputs, device, is_driven=signature.driver is not None)
        if None in shapes and _can_infer_shapes(signature):
            try:
                found = _ask_shapes(signature, inputs, target)
                shapes = [a if a is not None else b for a, b in zip(shapes, found, strict=True)]
            except InvalidArgumentError:
                if self._strict:
                    raise
        return self.add(signature, inputs, shapes, target).outputs

    def check_write(self, handle: Handle) -> None:
        if isinstance(handle, Symbol):
            own = handle.owner is self.token
        else:
            own = not self._first_local_ref <= handle.ref <= self._first_id
        if not own:
            raise InvalidArgumentError(
                "traced code cannot write to a tensor from outside it: use a tt.Variable, a loop "
                "variable, or a .copy()"
            )

    def check_immediate(self, complaint: str) -> None:
        raise InvalidArgumentError(complaint)

    def could_write_under(self, view: Handle, base: Handle) -> bool:
        return self.may_update_view(view, base)  # A function writes to any tensor in place.

    def may_update_view(self, view: Handle, base: Handle) -> bool:
        # A trace that merely reads a real view must not leave a symbol in it.
        return isinstance(view, Symbol) or isinstance(base, Symbol)

    def finish_write(
        self, old: Handle, new: Handle, part: Handle, free_old_views: Callable[[], None]
    ) -> None:
        if old in self._argument_values:
            self._argument_values.add(new)
            frame = program_frame(1)
            write = ArgumentWrite((new, part), frame.f_code.co_filename, frame.f_lineno)
            self.argument_writes.append(write)

    def add(
        self,
        signature: Signature,
        inputs: Sequence[Handle],
        shapes: Sequence[Shape],
        device: Device,
        name: str | None = None,
    ) -> Node:
        """Notes an op whose device and shapes are settled. With no `name`, it makes one up."""
        if not device._runs_ops:
            raise InvalidArgumentError(
                f"{signature.op}: a traced op cannot run on the host, {device}"
            )
        if name in self._names:
            raise AlreadyExistsError(f"the graph already has an operation named {name!r}")
        name = name or self._fresh_name(signature.op)
        self._names.add(name)
        admitted = [self.admit(each, device._whole) for each in inputs]
        expansion = device._foresee(signature, admitted, shapes)
        knows_homes = expansion or signature.driver
        homes = knows_homes.homes if knows_homes else [device._whole] * len(shapes)
        outputs = [
            Symbol(self.token, f"{name}:{index}", *each)
            for index, each in enumerate(zip(homes, signature.outputs, shapes, strict=True))
        ]
        self._note_formula(signature.op, inputs, outputs)
        site = replayed_site.get() or _site_in_program()
        node = Node(name, signature, admitted, outputs, device, site, expansion)
        self.nodes.append(node)
        return node

    def _note_formula(self, op: str, inputs: Sequence[Handle], outputs: list[Symbol]) -> None:
        """Gives an op's result a formula, if it is an integer that `formulas.py` can follow."""
        if op == "ReadVariableOp":  # Two reads are one unknown, unless an update came between.
            key = self.token, inputs[0].ref, self._updates
            outputs[0].formula = formulas.only(formulas.Unknown(key))
        elif any(each.dtype is dtypes.resource for each in inputs):
            self._updates += 1
        elif len(outputs) == 1:
            outputs[0].formula = formulas.of_result(op, inputs, outputs[0])

    def admit(self, handle: Handle, device: Device) -> Handle:
        """Returns `handle` in a form that this trace can keep. Another trace's symbol raises."""
        if isinstance(handle, Symbol) and handle.owner not in self.visible:
            raise InvalidArgumentError(
                f"{handle.name} belongs to another traced function or graph; pass it as an "
                "argument, or return it from there"
            )
        if handle.device is None and type(handle) is not Constant and handle.value is not None:
            # A snapshot. A small upload is refused only later, so it stays here to be sent again.
            home = device._context.host_device if handle.known_bytes <= CHUNK_BYTES else device
            return home._put(current_scope().executor, handle.value, handle.dtype)
        return handle

    def _fresh_name(self, base: str) -> str:
        while True:
            name = f"{base}_{self._counts[base]}" if self._counts[base] else base
            self._counts[base] += 1
            if name not in self._names:
                return name


def _site_in_program() -> pb.Site:
    """Returns the line of the user's program that is running now."""
    frame = program_frame(1)
    file, function = map(wire_text, (frame.f_code.co_filename, frame.f_code.co_name))
    return pb.Site(file=file, line=frame.f_lineno, function=function)


def _can_infer_shapes(signature: Signature) -> bool:
    """Whether the op is one of TensorFlow's and holds no function."""
    if signature.driver or is_native(signature.op):
        return False
    return not any(isinstance(attr, FunctionAttr) for attr in signature.attrs.values())


def _ask_shapes(signature: Signature, inputs: Sequence[Handle], device: Device) -> list[Shape]:
    """Has a worker infer the shapes of an op's results, where the client has no rule for them."""
    nodes = [
        graphs.constant_node(x.value, x.dtype)
        if x.value is not None and x.known_bytes <= SMALL_BYTES
        else graphs.placeholder_node(x.dtype, x.shape)
        for x in inputs
    ]
    graph = graphs.one_op(nodes, signature.op, signature.message.attrs)
    answer = device._context.analyze(pb.GraphTask(infer_shapes=graph))
    return [decode_shape(each.shape) for each in answer.graph.nodes[0].outputs]


def current_trace() -> SymbolOwner | None:
    """Returns the innermost trace or `vmap`, or None if tensors have values.

    It is for a function, branch or loop, which is traced inside that one.
    """
    handler = current_handler()
    while not isinstance(handler, SymbolOwner):
        if handler is EAGER:
            return None
        handler = handler.outer
    return handler
