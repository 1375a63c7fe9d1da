"""Rewrites the _Send and _Recv nodes of a component function to use our rendezvous.

A send calls back with the serialized tensor. A receive calls back to ask for one, and then takes it
from a queue, whose kernel waits without holding a thread. A key names its iteration of each loop
around the node, which no op can see. So each loop gets one more variable, the *path*: the number of
the run, and then those iterations.
"""

import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from teletensor._wire import dtypes
from teletensor._wire.errors import InvalidArgumentError, UnimplementedError
from teletensor_server.engine import private
from teletensor_server.engine.engine import Engine
from teletensor_server.engine.nodes import Builder, control_inputs, data_inputs, node_of, redirect
from teletensor_server.engine.private import EagerTensor
from teletensor_server.engine.stock.tensors import Incoming, has_serializing_kernel

SENDS, RECEIVES = {"_Send", "_HostSend"}, {"_Recv", "_HostRecv"}

_Frame = tuple[str, ...]  # The names of the loops around a node, the outermost first.
_MASK = (1 << 64) - 1
_QUEUE_TYPES = [tf.string.as_datatype_enum, tf.bool.as_datatype_enum]
_numbers = itertools.count()


class Exchange(Protocol):
    """One run's side of the rendezvous. None stands for a tensor of a branch that was not taken."""

    def send(self, key: str, tensor: bytes | None) -> None: ...

    def receive(self, key: str, then: Callable[[bytes | None], None]) -> None:
        """Has `then` called with the tensor, and returns at once.

        If the tensor cannot be had, it calls `fail` in place of `then`.
        """

    def fail(self, error: Exception) -> None: ...


def key_prefix(attrs: Any) -> str:
    """Returns the start of a rendezvous key, from the attrs of a _Send or a _Recv."""
    source, target, name = (
        attrs[each].s.decode() for each in ("send_device", "recv_device", "tensor_name")
    )
    return f"{source};{attrs['send_device_incarnation'].i & _MASK:016x};{target};{name}"


def _combine(a: int, b: int) -> int:
    """Computes TensorFlow's Hash64Combine."""
    return (a ^ (b + 0x9E3779B97F4A7800 + (a << 10) + (a >> 4))) & _MASK


class _Edge(NamedTuple):
    """One end of a transfer between tasks, and the loops that it is in."""

    prefix: str
    frame: _Frame

    def key(self, path: Sequence[int]) -> str:
        """Returns the rendezvous key for one iteration.

        It ends with the id that TensorFlow's executor gives the frame, and the iteration.
        """
        frame_id = iteration = 0
        for name, inner in zip(self.frame, path[1:], strict=True):
            frame_id = _combine(frame_id, _combine(iteration, private.hash64(name)))
            iteration = int(inner)
        return f"{self.prefix};{frame_id}:{iteration}"


class Mailboxes:
    """A pool of the queues through which received tensors enter a running function.

    All functions reuse them, since each new one leaves a kernel in a cache for good.
    """

    def __init__(self, engine: Engine) -> None:
        self._run = partial(engine.runtime.execute, engine.host)
        self._host = engine.host
        self._free: list[EagerTensor] = []

    def take(self) -> EagerTensor:
        """Returns an empty queue, for one run to use."""
        try:
            return self._free.pop()
        except IndexError:
            attrs = ("component_types", _QUEUE_TYPES, "shared_name", f"mailbox{next(_numbers)}")
            return self._run("FIFOQueueV2", [], attrs, 1)[0]

    def put(self, queue: EagerTensor, tensor: bytes | None) -> None:
        """Enqueues a serialized tensor, or None for a branch that was not taken."""
        values = tensor or b"", np.array(tensor is not None)
        inputs = [queue, *(private.make_tensor(each, self._host) for each in values)]
        self._run("QueueEnqueueV2", inputs, ("Tcomponents", _QUEUE_TYPES), 0)

    def give_back(self, queues: list[EagerTensor], *, dirty: bool) -> None:
        """Returns queues to the pool. If they may be `dirty`, it empties them first."""
        if dirty:
            for queue in queues:
                for _ in range(private.view(self._run("QueueSizeV2", [queue], (), 1)[0])):
                    self._run("QueueDequeueV2", [queue], ("component_types", _QUEUE_TYPES), 2)
        self._free += queues


class _Run:
    """The state of one call of the function, which its callbacks find by the run's number."""

    def __init__(self, exchange: Exchange, queues: list[EagerTensor]) -> None:
        self.exchange = exchange
        self.queues = queues
        self.sent: set[str] = set()
        self.lock = threading.Lock()  # A late tensor must not reach a queue's next user.
        self.over = False


class Channels:
    """The sends and receives of one function.

    Making this rewrites `function`, which then also takes the inputs that `running` gives.
    """

    def __init__(self, function: Any, mailboxes: Mailboxes, host: str) -> None:
        self._mailboxes, self._host = mailboxes, host
        self._runs: dict[int, _Run] = {}
        self._queues = 0
        self._builder = Builder()
        loops = _Loops(function, self._builder)
        for node in list(function.node_def):
            if node.op in SENDS | RECEIVES:
                dtype = tf.as_dtype(node.attr["T" if node.op in SENDS else "tensor_type"].type)
                if not has_serializing_kernel(dtypes.as_dtype(dtype)):
                    raise UnimplementedError(f"a function cannot send {dtype.name} to another task")
                edge = _Edge(key_prefix(node.attr), loops.frames[node.name])
                rewrite = self._rewrite_send if node.op in SENDS else self._rewrite_receive
                rewrite(function, node, edge, dtype, loops)
        function.signature.is_stateful = True

    def _rewrite_send(
        self, function: Any, node: Any, edge: _Edge, dtype: Any, loops: "_Loops"
    ) -> None:
        builder, path = self._builder, loops.path(edge.frame)
        send, finish = (partial(each, self._runs, edge) for each in (_send, _finish_send))
        text = builder.add(function, "SerializeTensor", node.input, T=dtype)
        inputs = [path, f"{text.name}:serialized:0"]
        sent = builder.callback(function, send, inputs, [tf.int64, tf.string], [])
        # This op runs even after one that was skipped.
        anyway = builder.add(function, "ControlTrigger", [f"^{sent.name}"])
        builder.callback(function, finish, [path, f"^{anyway.name}"], [tf.int64], [])
        _replace(node, "NoOp", [f"^{sent.name}"])

    def _rewrite_receive(
        self, function: Any, node: Any, edge: _Edge, dtype: Any, loops: "_Loops"
    ) -> None:
        builder, argument = self._builder, f"teletensor_queue_{self._queues}"
        function.signature.input_arg.add(name=argument, type=tf.resource.as_datatype_enum)
        ask = partial(_ask, self._runs, edge, self._mailboxes, self._queues)
        self._queues += 1
        asked = builder.callback(function, ask, [loops.path(edge.frame)], [tf.int64], [])
        inputs = [loops.enter(argument, tf.resource, edge.frame), f"^{asked.name}"]
        taken = builder.add(
            function, "QueueDequeueV2", inputs, component_types=[tf.string, tf.bool]
        )
        parts = [f"{taken.name}:components:{index}" for index in range(2)]
        live = builder.add(function, "Switch", [*parts, *control_inputs(node)], T=tf.string)
        _replace(node, "ParseTensor", [f"{live.name}:output_true:0"])
        node.attr["out_type"].type = dtype.as_datatype_enum
        redirect(function, function.node_def, f"{node.name}:tensor:0", f"{node.name}:output:0")

    @contextmanager
    def running(self, exchange: Exchange) -> Iterator[list[EagerTensor]]:
        """Connects one call to `exchange`, and gives the extra inputs that the call takes."""
        queues = [self._mailboxes.take() for _ in range(self._queues)]
        run = self._runs[number := next(_numbers)] = _Run(exchange, queues)
        finished = False
        try:
            yield [private.make_tensor(np.array([number], np.int64), self._host), *queues]
            finished = True
        finally:
            del self._runs[number]
            with run.lock:
                run.over = True
            self._mailboxes.give_back(queues, dirty=not finished)


def _replace(node: Any, op: str, inputs: list[str]) -> None:
    node.op, node.input[:] = op, inputs
    node.ClearField("attr")
    node.ClearField("experimental_type")


def _send(runs: dict[int, _Run], edge: _Edge, path: Any, tensor: Any) -> list[Any]:
    run = runs[path[0]]
    run.sent.add(key := edge.key(path))
    run.exchange.send(key, np.asarray(tensor, object).item())
    return []


def _finish_send(runs: dict[int, _Run], edge: _Edge, path: Any) -> list[Any]:
    """Sends None if the send was skipped, as in a branch that was not taken."""
    run, key = runs[path[0]], edge.key(path)
    if key in run.sent:
        run.sent.remove(key)
    else:
        run.exchange.send(key, None)
    return []


def _ask(
    runs: dict[int, _Run], edge: _Edge, mailboxes: Mailboxes, index: int, path: Any
) -> list[Any]:
    """Asks for a tensor, which is checked and put in the receive's queue when it comes."""
    run = runs[path[0]]

    def deliver(tensor: bytes | None) -> None:
        try:
            checked = None if tensor is None else Incoming(tensor).checked()
            with run.lock:
                if not run.over:
                    mailboxes.put(run.queues[index], checked)
        except Exception as error:
            run.exchange.fail(error)

    run.exchange.receive(edge.key(path), deliver)
    return []


class _Loops:
    """Finds the loops of a graph with low-level control flow, and passes values into them."""

    def __init__(self, function: Any, builder: Builder) -> None:
        self._function, self._builder = function, builder
        self._nodes = {node.name: node for node in function.node_def}
        self._readers: dict[str, list[Any]] = defaultdict(list)
        for node in function.node_def:
            for edge in node.input:
                self._readers[node_of(edge)].append(node)
            if node.op == "Enter":  # So that a queue has one taker at a time.
                node.attr["parallel_iterations"].i = 1
        self.frames = self._find_frames()
        function.signature.input_arg.add(name="teletensor_run", type=tf.int64.as_datatype_enum)
        self._paths: dict[_Frame, str] = {(): "teletensor_run"}

    def _find_frames(self) -> dict[str, _Frame]:
        """Returns the frame that each node's outputs are in."""
        frames: dict[str, _Frame] = {}
        waiting: list[tuple[Any, _Frame]] = [
            (node, ())
            for node in self._nodes.values()
            if not node.input or any(node_of(edge) not in self._nodes for edge in node.input)
        ]
        while waiting:
            node, frame = waiting.pop()
            if node.name not in frames:
                if node.op == "Enter":
                    frame = (*frame, node.attr["frame_name"].s.decode())
                elif node.op == "Exit":
                    frame = frame[:-1]
                frames[node.name] = frame
                waiting += ((reader, frame) for reader in self._readers[node.name])
        if len(frames) != len(self._nodes):
            raise InvalidArgumentError("the function has a cycle that nothing enters")
        return frames

    def enter(self, edge: str, dtype: Any, frame: _Frame) -> str:
        """Brings `edge` from outside all loops into `frame`, and returns its edge there."""
        for name in frame:
            edge = self._enter(edge, dtype, name, constant=True)
        return edge

    def _enter(self, edge: str, dtype: Any, name: str, *, constant: bool) -> str:
        attrs = {"T": dtype, "frame_name": name, "is_constant": constant, "parallel_iterations": 1}
        return f"{self._builder.add(self._function, 'Enter', [edge], **attrs).name}:output:0"

    def path(self, frame: _Frame) -> str:
        """Returns the edge of the path in `frame`, and adds the loop variable if there is none.

        It has a value in each iteration, even of a loop that is in a branch not taken.
        """
        if frame not in self._paths:
            add = partial(self._builder.add, self._function, T=tf.int64)
            constant = partial(self._builder.constant, self._function)
            outer = self.path(frame[:-1])
            padding = constant([[0, 1]], [f"^{node_of(outer)}"])
            first = f"{add('Pad', [outer, padding], Tpaddings=tf.int64).name}:output:0"
            merge = add("Merge", [self._enter(first, tf.int64, frame[-1], constant=False)], N=2)
            path = self._paths[frame] = f"{merge.name}:output:0"
            going_on = f"{add('Switch', [path, self._condition(frame)]).name}:output_true:0"
            step = constant([0] * len(frame) + [1], [f"^{merge.name}"])
            following = add("NextIteration", [f"{add('AddV2', [going_on, step]).name}:z:0"])
            merge.input.append(f"{following.name}:output:0")
        return self._paths[frame]

    def _condition(self, frame: _Frame) -> str:
        """Returns the edge that decides whether the loop `frame` goes on."""

        def op_behind(edge: str) -> str:
            return str(self._nodes[name].op) if (name := node_of(edge)) in self._nodes else ""

        for name, merge in self._nodes.items():
            if self.frames[name] == frame and "NextIteration" in map(op_behind, merge.input):
                for reader in self._readers[name]:
                    if reader.op == "Switch" and node_of(reader.input[0]) == name:
                        return data_inputs(reader)[1]
        raise UnimplementedError(f"the loop {frame[-1]} has no condition that can be found")
