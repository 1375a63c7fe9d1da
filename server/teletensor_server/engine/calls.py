"""Registers and calls a function, whether it is traced, a stock client's or a model's.

A call can be cancelled, leaves no result in a larger buffer of its own making, and shares what XLA
compiles with every other function that has the same content.
"""

import hashlib
import itertools
import time
import weakref
from collections.abc import Hashable, Mapping
from typing import Any, Literal, NamedTuple

import tensorflow as tf
from tensorflow.core.framework import function_pb2

from teletensor._wire import dtypes
from teletensor._wire.errors import CancelledError
from teletensor._wire.graphs import Shape
from teletensor_server.engine import private, read_order, views, xla_loops, xla_marks
from teletensor_server.engine.engine import Engine
from teletensor_server.engine.gpu import rewriting
from teletensor_server.engine.guards.at_call import ArgumentChecks
from teletensor_server.engine.nodes import callees_of, function_attrs
from teletensor_server.engine.private import Cancellation, EagerTensor
from teletensor_server.engine.xla_constants import constant_arguments

_MAX_CONSTANT = 128  # Elements of an argument whose value is a part of a program's key.
_function_numbers = itertools.count()  # Function names are global to the process.
_MAY_NEVER_END = {*xla_marks.LOOPS, "LoopCond", "For", "ReduceDataset"}
_loop_starts: dict[Cancellation, float] = {}  # When each running call that has a loop began.


def seconds_looping(canceller: Cancellation) -> float:
    """Returns how long a function with a loop has run under `canceller`, or 0 if none is."""
    now = time.monotonic()
    return now - _loop_starts.get(canceller, now)


_VersionKind = Literal["plain", "compiled", "stoppable"]


class _Version(NamedTuple):
    """One way to run the function, as TensorFlow has it registered."""

    name: str
    takes_flags: bool = False  # And gives a probe as its last result. See `xla_loops`.
    copies_results: bool = True  # XLA gives each result a buffer of its own.
    failures: Mapping[int, str] = {}  # The messages of its compiled checks, by their numbers.


class Call:
    """The function `name` of `functions`, made ready to call.

    `functions` have passed the op policy, and are changed in place. `owner` is their context.
    `declared` tells apart functions that differ only in their variables' shapes. `registered` says
    that TensorFlow has them already, under their own names. `shapes` are what a trace found, by
    edge.

    A function that uses XLA has up to three versions, each registered when it is first needed:
    "compiled", as it was given; "stoppable", whose compiled loops and checks `xla_loops` has
    rewritten; and "plain", without XLA, for when the cache of programs is full. Any other function
    has only the plain one. A GPU has versions of its own, which `gpu.rewriting` has changed.
    """

    def __init__(
        self,
        engine: Engine,
        owner: Hashable,
        functions: Mapping[str, Any],
        name: str,
        *,
        attrs: tuple[Any, ...] = (),
        declared: Hashable = None,
        registered: bool = False,
        shapes: Mapping[str, Shape] | None = None,
    ) -> None:
        self._engine, self._owner, self._attrs, self._declared = engine, owner, attrs, declared
        self._root, self._outputs = name, len(functions[name].signature.output_arg)
        self._versions: dict[tuple[_VersionKind, bool], _Version] = {}  # And if it is for a GPU.
        self._checks = ArgumentChecks(engine.guards, functions, name, shapes or {})
        self.backing = views.backing_of_results(functions, name)
        self._may_need_copies = any(each.loose or each.sliced for each in self.backing)
        self.ops = ops = {node.op for each in functions.values() for node in each.node_def}
        self._reads_datasets = any(map(views.GIVES_ELEMENTS.fullmatch, ops))
        self._has_loop = not ops.isdisjoint(_MAY_NEVER_END)
        self._shapes, marked = shapes or {}, xla_marks.compiled_functions(functions)
        changed = xla_marks.unmark_unwatched(functions)
        loops = xla_loops.has_compiled_loop(functions)
        unstoppable = loops and not xla_loops.can_be_stopped(functions)
        if unstoppable or xla_marks.has_size_from_values(functions):
            changed |= xla_marks.unmark(functions.values())
        if changed:
            engine.screen.kernel_guards.guard_uncompiled(functions, marked, self._shapes)
        self._uses_xla = bool(xla_marks.compiled_functions(functions))
        self._fallbacks = rewriting.Fallbacks()
        if engine.has_gpu:
            self._fallbacks = rewriting.fallbacks_of(functions, name, engine.catalog.registered)
        # Kept only if it has several versions: then each is made when it is first needed.
        self._functions = functions if self._uses_xla or engine.has_gpu else None
        if self._uses_xla:
            checks = xla_loops.has_compiled_check(functions) and xla_loops.can_be_stopped(functions)
            self._cpu_kind: _VersionKind = "stoppable" if loops or checks else "compiled"
            self._gpu_kind: _VersionKind = "stoppable" if checks else "compiled"
            self._constants = sorted(constant_arguments(engine, functions, name))
        elif not engine.has_gpu:
            changed |= _copy_before_storing(functions)
            if changed or not registered:
                name = self._register(functions, name)
            self._versions["plain", False] = _Version(name)

    @property
    def fallbacks(self) -> rewriting.Fallbacks:
        """What a GPU leaves to the CPU. XLA leaves no op, which is known after a first call."""
        is_compiled = self._uses_xla and (self._gpu_kind, True) in self._versions
        return self._fallbacks._replace(ops=frozenset()) if is_compiled else self._fallbacks

    def run(
        self, device: str, inputs: list[EagerTensor], canceller: Cancellation
    ) -> list[EagerTensor]:
        """Checks the arguments, calls the function on `device`, and returns its results."""
        self._checks.run(self._engine.runtime, inputs)
        if not self._has_loop:
            return self._run(device, inputs, canceller)
        _loop_starts[canceller] = time.monotonic()
        try:
            return self._run(device, inputs, canceller)
        finally:
            del _loop_starts[canceller]
            # A loop may have gathered many small blocks, which the C library keeps until asked.
            if canceller.is_cancelled:
                self._engine.cleanups_due += 1

    def _run(
        self, device: str, inputs: list[EagerTensor], canceller: Cancellation
    ) -> list[EagerTensor]:
        """Chooses the version to run, and accounts for it in XLA's cache."""
        on_gpu, cache = "CPU" not in device, self._engine.xla_cache
        if not self._uses_xla or (on_gpu and not self._engine.gpus.can_compile):
            return self._execute(self._version("plain", on_gpu), device, inputs, canceller)
        if on_gpu:  # It keeps its programs.
            with cache.held():
                return self._execute(self._version(self._gpu_kind, True), device, inputs, canceller)
        version = self._version(self._cpu_kind)
        key = version.name, device, self._declared, self._compilation_key(inputs)
        if (program := cache.enter(self._owner, self, key)) is None:
            return self._execute(self._version("plain"), device, inputs, canceller)
        start = time.monotonic()
        try:
            return self._execute(version, device, inputs, canceller)
        finally:
            cache.leave(program, time.monotonic() - start)

    def _compilation_key(self, inputs: list[EagerTensor]) -> Hashable:
        """Returns all that makes XLA compile the function again: shapes, and a few values."""
        if not self._constants:
            return tuple(map(private.shape_of, inputs))
        constants = (inputs[position] for position in self._constants)
        values = [
            private.view(each).tobytes()
            for each in constants
            if private.count_of(each) <= _MAX_CONSTANT
            and dtypes.from_code(private.dtype_code(each))._kind not in ("opaque", "string")
        ]
        return *map(private.shape_of, inputs), *values

    def _execute(
        self, version: _Version, device: str, inputs: list[EagerTensor], canceller: Cancellation
    ) -> list[EagerTensor]:
        engine, (name, takes_flags, copies_results, failures) = self._engine, version
        outputs = self._outputs
        if takes_flags:
            inputs = [*inputs, *canceller.flags_on(device if "CPU" in device else engine.host)]
            outputs += 1
        results = engine.runtime.execute_cancelable(
            device, name, inputs, self._attrs, outputs, canceller
        )
        if takes_flags and (probe := int(private.view(results.pop()))):
            if probe == private.STOP:
                raise CancelledError("cancelled")
            raise tf.errors.InvalidArgumentError(None, None, failures[probe])
        if self._reads_datasets:  # One that is cancelled may only seem to end.
            canceller.check()
        if not (copies_results and self._may_need_copies):
            return results or []
        return [views.detached(engine, *pair) for pair in zip(results, self.backing, strict=True)]

    def _version(self, kind: _VersionKind, on_gpu: bool = False) -> _Version:
        """Returns one version of the function, and registers it on first use."""
        if (kind, on_gpu) not in self._versions:
            assert self._functions is not None
            functions = {name: _copy_of(each) for name, each in self._functions.items()}
            root = self._root
            if kind == "plain":
                marked = xla_marks.compiled_functions(functions)
                xla_marks.unmark(functions.values())
                self._engine.screen.kernel_guards.guard_uncompiled(functions, marked, self._shapes)
            _copy_before_storing(functions)
            copies_results = not xla_marks.is_marked(functions[root])
            if self._shapes and not copies_results:  # It was traced, and XLA gets all of it.
                read_order.finish_reads_in_loops(functions)
            failures: dict[int, str] = {}
            if kind == "stoppable":
                functions, root, failures = xla_loops.make_stoppable(functions, root)
            if on_gpu:
                rewriting.rewrite(functions, root, self._engine.catalog.registered, self._shapes)
            name = self._register(functions, root)
            self._versions[kind, on_gpu] = _Version(
                name, kind == "stoppable", copies_results, failures
            )
        return self._versions[kind, on_gpu]

    def _register(self, functions: Mapping[str, Any], root: str) -> str:
        """Adds `functions` to TensorFlow for as long as this lives. Returns `root`'s new name.

        XLA knows a function by its name, so what it compiles is named after its content, and
        TensorFlow counts how often each name was added. Any other function has a name of its own,
        since its kernels hold state, such as the counter of a seeded random op.
        """
        shared = xla_marks.compiled_functions(functions) - _run_outside_xla(functions, root)
        return self._add(functions, root, shared, {})

    def _add(
        self, functions: Mapping[str, Any], name: str, shared: set[str], names: dict[str, str]
    ) -> str:
        """Adds one function, after those that it calls. `names` has the new names so far."""
        if name in names:
            return names[name]
        function, runtime = functions[name], self._engine.runtime
        if name not in shared:  # Named first, as it may call itself.
            names[name] = f"teletensor_function_{next(_function_numbers)}"
        for node in function.node_def:
            if node.op in functions:
                node.op = self._add(functions, node.op, shared, names)
            for callee in function_attrs(node.attr):
                callee.name = self._add(functions, callee.name, shared, names)
        if name in shared:
            names[name] = _name_after_content(function)
        function.signature.name = names[name]
        runtime.add_function(function)
        weakref.finalize(self, runtime.remove_function, names[name]).atexit = False
        return names[name]


def _run_outside_xla(functions: Mapping[str, Any], root: str) -> set[str]:
    """Returns the names of the functions that `root` reaches without entering XLA."""
    found: set[str] = set()
    waiting = [root]
    while waiting:
        if (name := waiting.pop()) not in found and not xla_marks.is_marked(functions[name]):
            found.add(name)
            nodes = (node for node in functions[name].node_def if not xla_marks.is_marked(node))
            waiting += (callee for node in nodes for callee in callees_of(functions, node))
    return found


def _name_after_content(function: Any) -> str:
    """Returns a name made from a hash of the function.

    It first drops what differs between two traces of the same code, which changes no result.
    """
    function.signature.name = ""
    for node in function.node_def:
        node.ClearField("experimental_debug_info")
        node.attr.pop("_gradient_op_type", None)
    digest = hashlib.sha256(function.SerializeToString(deterministic=True)).hexdigest()
    return f"teletensor_compiled_{digest[:32]}"


def _copy_before_storing(functions: Mapping[str, Any]) -> bool:
    """Makes the uncompiled functions copy a slice before storing it. Returns whether any changed.

    XLA has no kernel for the copy, and needs none: it stores only buffers of the right size.
    """
    plain = functions.keys() - xla_marks.compiled_functions(functions)
    changes = [views.copy_before_storing(functions, functions[name]) for name in plain]
    return any(changes)


def _copy_of(function: Any) -> Any:
    return function_pb2.FunctionDef.FromString(function.SerializeToString())


def call_of_registered(engine: Engine, owner: Hashable, name: str) -> Call:
    """Returns a `Call` of a function that TensorFlow has loaded itself.

    The function must stay registered for as long as the call lives.
    """
    functions: dict[str, Any] = {}
    waiting = {name}
    while waiting:
        key = waiting.pop()
        functions[key] = function = engine.runtime.function_def(key)
        for node in function.node_def:
            waiting.update(each.name for each in function_attrs(node.attr))
            if node.op not in engine.catalog.registered:
                waiting.add(node.op)
        waiting -= functions.keys()
    return Call(engine, owner, functions, name, attrs=engine.runtime.call_attrs(), registered=True)
