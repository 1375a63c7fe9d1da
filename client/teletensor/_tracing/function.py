"""`tt.function`: traces a Python function once for each kind of call, and reuses the trace.

A call describes its arguments as a `_Key`, and finds the trace for that or makes one. It runs the
trace on the arguments' tensors, and puts the results in the nest that the function returned.
"""

import functools
import inspect
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from teletensor._array.rules.conversion import asarray
from teletensor._array.rules.ops import goes_to_xla
from teletensor._array.rules.shapes import common_shape, is_partly_unknown
from teletensor._array.variable import Variable
from teletensor._core.callers import warn
from teletensor._core.device import Device
from teletensor._core.handle import Handle, Shape, Symbol
from teletensor._core.nest import Structure, flatten, map_leaves, split
from teletensor._core.scope import current_scope, default_context, scoped
from teletensor._core.tensor import Tensor, wrap
from teletensor._tracing.compiled import Compiled
from teletensor._tracing.lost_writes import warn_of_lost_writes
from teletensor._tracing.program import Program, free_handles
from teletensor._tracing.trace import Trace, current_trace
from teletensor._wire.errors import InvalidTypeError

_MAX_TRACES = 128
# It warns once this many of the recent calls have needed a new trace.
_FREQUENT_TRACES = 5
_RECENT_CALLS = 10


class _ResultIndex:
    """Marks a tensor's place in a function's results."""

    def __init__(self, position: int) -> None:
        self.position = position


class _ByIdentity:
    """An argument that can only be told from others by which object it is."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.value is self.value


def _describe(value: Any, handles: list[Handle]) -> Any:
    """Returns what a trace depends on in `value`, but for sizes. Adds its tensors to `handles`."""
    if isinstance(value, Variable):
        return Variable, value._handle.ref
    if isinstance(value, Tensor | np.ndarray | np.generic):
        tensor = value if isinstance(value, Tensor) else asarray(value)
        handle = tensor._handle
        if handle.shape is None:  # Too little to trace with, so this is worth a wait.
            tensor.device._context.learn_shape(handle)
        handles.append(handle)
        return handle.dtype._code, handle.shape and len(handle.shape), id(handle.home)
    if (level := split(value)) is not None:
        static = None if level.static is None else _describe_fixed(level.static)
        return type(value), level.keys, static, *[_describe(item, handles) for item in level.items]
    return _describe_fixed(value)


def _describe_fixed(value: Any) -> Any:
    """Returns a key for data that a trace has built in, which equals another's if the data does."""
    if (level := split(value)) is not None:
        items = map(_describe_fixed, level.items)
        return type(value), level.keys, _describe_fixed(level.static), *items
    if isinstance(value, np.generic):
        return value.dtype, value.tobytes()
    if isinstance(value, float):
        return value.hex()  # It tells -0.0 from 0.0, and NaN equals itself.
    return type(value), value if getattr(value, "__hash__", None) else _ByIdentity(value)


class _Key(NamedTuple):
    """What picks a trace among those of one function."""

    kind: Any  # All but sizes.
    shapes: tuple[Shape, ...]
    context: Any


class _Traced(NamedTuple):
    """One trace of a function, with what is needed to rebuild its results."""

    compiled: Compiled
    structure: Structure  # Of its results.
    results: list[Any]  # Their leaves, with a `_ResultIndex` for each tensor.
    context: Any
    captured: list[Handle]
    names: list[tuple[Device, str]]  # The devices that it runs on, as they were called.

    @property
    def usable(self) -> bool:
        """Whether all that it captured, and every device that it runs on, is still there.

        Only tracing again can replace one that has gone.
        """
        context = self.context
        return not context.has_lost or not (
            any(map(context.is_lost, self.captured))
            or any(device._removed or str(device) != name for device, name in self.names)
        )


def _of_unknown_size(handles: list[Handle]) -> list[Handle]:
    """Returns the handles whose sizes are not known here, but which a worker could tell."""
    return [
        each for each in handles if is_partly_unknown(each.shape) and not isinstance(each, Symbol)
    ]


def _relaxed(key: _Key, earlier: list[_Key]) -> _Key:
    """Returns `key` without the sizes that were different in an earlier trace of the same kind."""
    shapes = key.shapes
    for other in earlier:
        if other.context is key.context and other.kind == key.kind:
            shapes = tuple(map(common_shape, shapes, other.shapes))
    return key._replace(shapes=shapes)


def _drop_old_traces(traces: dict[Any, _Traced]) -> None:
    """Drops the traces of closed contexts, and the oldest if there are too many."""
    closed = [key for key, traced in traces.items() if traced.context.closed]
    for key in closed + list(traces)[:-_MAX_TRACES]:
        traces.pop(key, None)


class Function:
    """A Python function with its traces, as `function` returns it."""

    def __init__(
        self, python_function: Callable[..., Any], jit_compile: bool, reduce_retracing: bool = False
    ) -> None:
        functools.update_wrapper(self, python_function, updated=())
        self.python_function = python_function
        self._jit_compile = jit_compile
        self._reduce_retracing = reduce_retracing
        self._needs_sizes = False  # Tracing it failed for arguments whose sizes were not known.
        self._traces: dict[Any, _Traced] = {}
        self._by_instance: dict[int, dict[Any, _Traced]] = {}  # A method's traces, by `id(self)`.
        self._lock = threading.RLock()
        self._recently_traced: deque[bool] = deque(maxlen=_RECENT_CALLS)
        self._warned = False

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        if instance is None:
            return self
        if id(instance) not in self._by_instance:
            # Its traces die with it, and so free its variables.
            weakref.finalize(instance, self._by_instance.pop, id(instance), None)
        traces = self._by_instance.setdefault(id(instance), {})
        method = functools.partial(self.python_function, instance)
        return lambda *args, **kwargs: self._call(method, traces, args, kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(self.python_function, self._traces, args, kwargs)

    def _call(
        self, target: Callable[..., Any], traces: dict[Any, _Traced], args: Any, kwargs: Any
    ) -> Any:
        if kwargs:  # So that how an argument is passed makes no difference.
            bound = inspect.signature(target).bind(*args, **kwargs)
            args, kwargs = bound.args, bound.kwargs
        handles: list[Handle] = []
        # Apart, since most calls have no keywords and each container costs a microsecond.
        described = [_describe(each, handles) for each in args]
        keywords = _describe(kwargs, handles) if kwargs else None
        context = handles[0].device._context if handles and handles[0].device else default_context()
        kind = *described, keywords, current_scope().device, goes_to_xla()

        def find(with_sizes: bool) -> _Traced:
            if with_sizes:
                for handle in _of_unknown_size(handles):
                    context.learn_shape(handle)
            key = _Key(kind, tuple([each.shape for each in handles]), context)
            return self._find(target, traces, key, (args, kwargs), handles)

        try:
            traced = find(self._needs_sizes)
        except Exception:
            # A slice with tensors as bounds has unknown sizes, and the code may need them.
            if self._needs_sizes or not _of_unknown_size(handles):
                raise
            traced = find(with_sizes=True)
            self._needs_sizes = True
        made = traced.compiled(handles)
        results = [wrap(made[x.position]) if type(x) is _ResultIndex else x for x in traced.results]
        return traced.structure.fill(iter(results))

    def _find(
        self,
        target: Callable[..., Any],
        traces: dict[Any, _Traced],
        key: _Key,
        inputs: Any,
        handles: list[Handle],
    ) -> _Traced:
        """Returns a trace for these arguments: with `reduce_retracing`, a more general one."""
        may_relax = self._reduce_retracing and key not in traces
        if may_relax and (relaxed := _relaxed(key, list(traces))) != key:
            try:
                return self._find_exactly(target, traces, relaxed, inputs, handles)
            except TypeError:  # The code needs a size, as `len(x)` does, so it is traced for each.
                self._recently_traced.pop()
        return self._find_exactly(target, traces, key, inputs, handles)

    def _find_exactly(
        self,
        target: Callable[..., Any],
        traces: dict[Any, _Traced],
        key: _Key,
        inputs: Any,
        handles: list[Handle],
    ) -> _Traced:
        """Returns the trace for just this key, which it makes if there is none."""
        traced = traces.get(key)
        if traced is not None and not traced.usable:
            traces.pop(key, None)
            traced = None
        self._recently_traced.append(traced is None)
        if traced is not None:
            return traced
        with self._lock:
            return traces.get(key) or self._trace(target, traces, key, inputs, handles)

    def _trace(
        self,
        target: Callable[..., Any],
        traces: dict[Any, _Traced],
        key: _Key,
        inputs: Any,
        handles: list[Any],
    ) -> _Traced:
        """Runs the Python function on symbols, and keeps the trace if it can be used again."""
        self._warn_if_frequent()
        context = key.context
        trace = Trace(current_trace(), for_xla=self._jit_compile)
        arguments = [
            trace.argument(each.home, each.dtype, shape)
            for each, shape in zip(handles, key.shapes, strict=True)
        ]
        remaining = iter(arguments)

        def symbolic(leaf: Any) -> Any:
            if isinstance(leaf, Variable) or not isinstance(leaf, Tensor | np.ndarray | np.generic):
                return leaf
            return wrap(next(remaining))

        results: list[Handle] = []

        def place(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            results.append(trace.admit(leaf._handle.current(), leaf.device))
            return _ResultIndex(len(results) - 1)

        args, kwargs = map_leaves(symbolic, inputs)
        with scoped(handler=trace, context=context):
            returned, structure = flatten(target(*args, **kwargs))
            returned = list(map(place, returned))
        warn_of_lost_writes(getattr(self, "__name__", repr(target)), trace, results)
        program = Program(arguments, trace.nodes, results)
        compiled = Compiled(program, jit_compile=self._jit_compile)
        captured = free_handles(trace.nodes, results, arguments)
        names = [(device, str(device)) for device in program.devices]
        traced = _Traced(compiled, structure, returned, context, captured, names)
        _drop_old_traces(traces)
        # One that uses tensors of the trace around it is of no use outside that.
        used = [*results, *(each for node in trace.nodes for each in node.inputs)]
        if all(getattr(each, "owner", trace.token) is trace.token for each in used):
            traces[key] = traced
        return traced

    def _warn_if_frequent(self) -> None:
        traces, calls = sum(self._recently_traced), len(self._recently_traced)
        if traces >= _FREQUENT_TRACES and not self._warned:
            self._warned = True
            warn(
                f"{getattr(self, '__name__', 'a function')} was retraced in {traces} "
                f"of its last {calls} calls. Each new shape, dtype or Python value "
                "needs a new trace: pass numbers as tensors, and keep shapes fixed or set "
                "reduce_retracing",
                UserWarning,
            )


def function(
    python_function: Callable[..., Any] | None = None,
    /,
    *,
    jit_compile: bool = False,
    reduce_retracing: bool = False,
) -> Any:
    """A decorator that turns a function's ops into one call on the worker.

    The Python code runs once for each combination of its tensor arguments' dtypes, shapes and
    devices and its other arguments' values. Variables are read at each call. `jit_compile`
    compiles the ops with XLA. With `reduce_retracing`, a dimension that has changed between calls
    is traced as unknown, so that one trace serves all its sizes.
    """
    if python_function is None:
        return functools.partial(
            function, jit_compile=jit_compile, reduce_retracing=reduce_retracing
        )
    if not callable(python_function):
        raise InvalidTypeError(f"function: {python_function!r:.60} is not callable")
    return Function(python_function, jit_compile, reduce_retracing)
