"""Orders a function's reads of a tensor before its write to it, so that the write is in place.

TensorFlow and XLA write over a tensor only if nothing else still needs it, and otherwise copy all
of it. Neither tries to finish the reads first. Nothing here changes a result.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import reduce
from operator import or_
from typing import Any

import tensorflow as tf

from teletensor._wire import dtypes
from teletensor._wire.graphs import Shape
from teletensor_server.engine.nodes import Builder, called_by, data_inputs, node_of, redirect
from teletensor_server.engine.views import ALIASES
from teletensor_server.engine.xla_marks import LOOPS

# Each may write over its first input, or the variable that it stands for.
_WRITES = {"TensorStridedSliceUpdate", "ScatterNdNonAliasingAdd"}
_ASSIGNS = {"ResourceScatterNdUpdate"}
_WRITES_IN_XLA = {"TensorStridedSliceUpdate", "TensorScatterUpdate", "TensorScatterAdd"}
_READS = {"GatherNd", "GatherV2", "StridedSlice"}


def _is_number(code: int) -> bool:
    kinds = ("bool", "int", "uint", "float", "complex")
    return dtypes.is_known(code) and dtypes.from_code(code)._kind in kinds


def read_before_writing(function: Any, shapes: dict[str, Shape]) -> None:
    """Makes each write wait for the reads. A node must come after its inputs, as in a trace.

    `shapes` has those of the function's edges, and gets those of any new ones.
    """
    if any(node.op in _WRITES or node.op in _ASSIGNS for node in function.node_def):
        _ReadOrderer(function, shapes).run()


class _ReadOrderer:
    """Adds control edges from the reads of a tensor to the write that follows them."""

    def __init__(self, function: Any, shapes: dict[str, Shape]) -> None:
        self._function, self._shapes = function, shapes
        self._builder = Builder("teletensor_order")
        self._nodes = _live_nodes(function)  # Waiting for any other would make it run.
        self._readers: dict[str, list[Any]] = defaultdict(list)  # By edge.
        for node in self._nodes:
            for edge in data_inputs(node):
                self._readers[edge].append(node)
        self._last_write = _last_writes(self._nodes, _WRITES | _ASSIGNS)

    def run(self) -> None:
        origins: dict[str, str] = {}  # For an alias, the edge whose memory it is.
        values: dict[str, list[str]] = defaultdict(list)  # Read from a variable since its write.
        for place, node in enumerate(self._nodes):
            first = next(iter(data_inputs(node)), "")
            first = origins.get(first, first)
            if node.op in ALIASES:
                origins[f"{node.name}:output:0"] = first
            elif node.op == "ReadVariableOp":
                values[first].append(f"{node.name}:value:0")
            elif node.op in _WRITES | _ASSIGNS:
                sources = values.pop(first, []) if node.op in _ASSIGNS else [first]
                awaited = [name for edge in sources for name in self._awaited(edge, place)]
                node.input.extend(f"^{name}" for name in dict.fromkeys(awaited))

    def _awaited(self, source: str, place: int) -> list[str]:
        """Returns the nodes that the write at `place` can wait for, to have `source`'s memory."""
        awaited = []
        readers, _ = self._users(source, ALIASES)
        for reader in readers:
            if self._last_write[reader.name] >= place:
                continue
            if reader.op != "StridedSlice":
                awaited.append(reader.name)
                continue
            # A slice may share the memory, which is then in use for as long as the slice is.
            users, is_result = self._users(f"{reader.name}:output:0", ALIASES | {"StridedSlice"})
            if not is_result and all(self._last_write[each.name] < place for each in users):
                awaited += (each.name for each in users)
            elif _is_number(reader.attr["T"].type):
                awaited.append(self._copy(reader))
        return awaited

    def _users(self, source: str, through: set[str]) -> tuple[list[Any], bool]:
        """Returns the readers of `source`, and whether it is among the function's results.

        What the ops in `through` make of it counts as `source` too.
        """
        users, edges = [], [source]
        for edge in edges:
            for reader in self._readers[edge]:
                if reader.op in through and reader.input[0] == edge:
                    edges.append(f"{reader.name}:output:0")
                else:
                    users.append(reader)
        return users, not set(edges).isdisjoint(self._function.ret.values())

    def _copy(self, node: Any) -> str:
        """Gives a slice's readers a copy, and returns the name of the node that makes it.

        The kernel copies nothing if the slice shares no memory.
        """
        old = f"{node.name}:output:0"
        copy = self._builder.add(self._function, "Snapshot", [old])
        copy.attr["T"].type = node.attr["T"].type
        new = f"{copy.name}:output:0"
        self._readers[new], self._readers[old] = self._readers[old], [copy]
        redirect(self._function, self._readers[new], old, new)
        self._last_write[copy.name] = self._last_write[node.name]
        self._shapes[new] = self._shapes.get(old)
        return str(copy.name)


def _live_nodes(function: Any) -> list[Any]:
    """Returns the nodes that the function's results and effects need, in order."""
    needed = {*map(node_of, function.ret.values()), *function.control_ret.values()}
    for node in reversed(function.node_def):
        if node.name in needed:
            needed.update(map(node_of, node.input))
    return [node for node in function.node_def if node.name in needed]


def _last_writes(nodes: Sequence[Any], writes: set[str]) -> dict[str, int]:
    """Returns, by name, the place in `nodes` of the last write that each is or follows from.

    A write is made to wait only for nodes that follow from earlier ones, so no cycle can form.
    """
    after: dict[str, int] = defaultdict(lambda: -1)
    for place, node in enumerate(nodes):
        earlier = max((after[node_of(edge)] for edge in node.input), default=-1)
        after[node.name] = place if node.op in writes else earlier
    return after


def finish_reads_in_loops(functions: Mapping[str, Any]) -> None:
    """Orders reads before writes in the loops of traced functions that XLA is to compile.

    XLA ignores control edges, and fuses a read into whatever uses it, even if that comes after the
    write. So such a read goes through a barrier, and the written value is made to depend on it.
    (XLA's own remedy, `xla_cpu_copy_insertion_use_region_analysis`, gives wrong results.)
    """
    nodes = (node for function in functions.values() for node in function.node_def)
    for name in called_by(functions, [node for node in nodes if node.op in LOOPS]):
        function, builder = functions[name], Builder("teletensor_barrier")
        for write, reads in _outliving_reads(function):
            _make_depend(function, builder, write, [_finished(function, builder, r) for r in reads])
        # A write that is fused into a read of its result would need the old tensor too.
        sources = {node.input[0] for node in function.node_def if node.op in _READS}
        for write in [node for node in function.node_def if node.op in _WRITES_IN_XLA]:
            if f"{write.name}:output:0" in sources:
                _behind_barrier(function, builder, write)


def _outliving_reads(function: Any) -> list[tuple[Any, list[Any]]]:
    """Returns each write, with the reads of its tensor that reach a result by another way."""
    nodes = _live_nodes(function)
    after = _last_writes(nodes, _WRITES_IN_XLA)
    origins: dict[str, str] = {}
    reads: dict[str, list[int]] = defaultdict(list)  # Their places, by the edge that they read.
    for place, node in enumerate(nodes):
        first = origins.get(node.input[0], node.input[0]) if node.input else ""
        if node.op in ("Identity", "EnsureShape"):
            origins[f"{node.name}:output:0"] = first
        elif node.op in _READS and _is_number(_dtype_of(node).as_datatype_enum):
            reads[first].append(place)
    found: list[tuple[Any, list[int]]] = []
    reached: dict[str, int] = defaultdict(int)  # A bit for each read that a node follows from.
    for place, node in enumerate(nodes):
        bits = reduce(or_, (reached[node_of(edge)] for edge in data_inputs(node)), 0)
        if node.op in _READS:
            bits |= 1 << place
        elif node.op in _WRITES_IN_XLA:
            own = reads.pop(origins.get(node.input[0], node.input[0]), [])
            found.append((node, [each for each in own if after[nodes[each].name] < place]))
            bits &= ~sum(1 << each for each in own)
        reached[node.name] = 0 if node.op in ("Shape", "Size") else bits
    needed = reduce(or_, (reached[node_of(edge)] for edge in function.ret.values()), 0)
    pairs = ((write, [nodes[n] for n in own if needed >> n & 1]) for write, own in found)
    return [(write, outliving) for write, outliving in pairs if outliving]


def _dtype_of(node: Any) -> Any:
    return tf.as_dtype(node.attr["Tparams" if "Tparams" in node.attr else "T"].type)


def _barrier(function: Any, builder: Builder, edge: str, dtype: Any) -> str:
    """Adds a node that XLA cannot optimise across, and returns its edge."""
    return f"{builder.add(function, 'XlaOptimizationBarrier', [edge], T=[dtype]).name}:output:0"


def _behind_barrier(function: Any, builder: Builder, node: Any) -> str:
    """Puts a barrier between a node and its users, and returns the edge that they now take."""
    old, users = f"{node.name}:output:0", list(function.node_def)
    new = _barrier(function, builder, old, _dtype_of(node))
    redirect(function, users, old, new)
    return new


def _finished(function: Any, builder: Builder, read: Any) -> str:
    """Returns a boolean edge that depends on `read`, which XLA then cannot fuse into its users."""
    new, dtype = _behind_barrier(function, builder, read), _dtype_of(read)
    zeros = builder.add(function, "ZerosLike", [new], T=dtype)
    same = builder.add(function, "Equal", [new, f"{zeros.name}:y:0"], T=dtype)
    return builder.any(function, f"{same.name}:z:0")


def _make_depend(function: Any, builder: Builder, write: Any, booleans: list[str]) -> None:
    """Makes the value that `write` stores depend on `booleans`, without changing it.

    The value is replaced only if they all hold, and so does a False that XLA cannot see through.
    """
    never = _barrier(function, builder, builder.constant(function, False, dtype=bool), tf.bool)
    for each in booleans:
        never = f"{builder.add(function, 'LogicalAnd', [never, each]).name}:z:0"
    place, dtype = len(data_inputs(write)) - 1, _dtype_of(write)
    zeros = builder.add(function, "ZerosLike", [write.input[place]], T=dtype)
    choices = [never, f"{zeros.name}:y:0", write.input[place]]
    write.input[place] = f"{builder.add(function, 'SelectV2', choices, T=dtype).name}:output:0"
