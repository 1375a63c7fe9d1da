"""`tt.function`."""

import functools
import inspect
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from teletensor._array.pieces import goes_to_xla
from teletensor._array.rules.conversion import asarray
from teletensor._array.rules.shapes import common_shape, is_vague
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
_RECENT_CALLS, _FREQUENT_TRACES = 10, 5


class _Place:
    """Marks a tensor's place in a function's results."""

    def __init__(self, position: int) -> None:
        self.position = position


class _Identity:
    """An argument that can only be told from others by which object it is."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def _describe(value: Any, handles: list[Handle]) -> Any:
    """What a trace depends on in `value`, but for sizes. Its tensors are added to `handles`."""
    if isinstance(value, Variable):
        return Variable, value._handle.ref
    if isinstance(value, Tensor | np.ndarray | np.generic):
        tensor = value if isinstance(value, Tensor) else asarray(value)
        handle = tensor._handle
        if handle.shape is None:  # Too little to trace with, so this is worth a wait.
            tensor.device._context.learn_shape(handle)
        handles.append(handle)
        return handle.dtype._code, handle.shape and len(handle.shape), id(handle.device)
    if (level := split(value)) is not None:
        static = None if level.static is None else _describe(level.static, handles)
        return type(value), level.keys, static, *[_describe(item, handles) for item in level.items]
    if isinstance(value, float):
        return value.hex()  # It tells -0.0 from 0.0, and NaN equals itself.
    return type(value), value if getattr(value, "__hash__", None) else _Identity(value)


class _Key(NamedTuple):
    kind: Any  # All but sizes.
    shapes: tuple[Shape, ...]
    context: Any


class _Traced(NamedTuple):
    compiled: Compiled
    structure: Structure  # Of its results.
    results: list[Any]  # Their leaves, with a `_Place` for each tensor.
    context: Any
    captured: list[Handle]
    names: list[tuple[Device, str]]  # The devices that it runs on, as they were called.

    @property
    def usable(self) -> bool:
        """Only tracing can replace a constant that a worker has lost, or a device that has gone."""
        context = self.context
        return not context.has_lost or not (
            any(map(context.is_lost, self.captured))
            or any(device._removed or str(device) != name for device, name in self.names)
        )


def _of_unknown_size(handles: list[Handle]) -> list[Handle]:
    """Those whose sizes a worker could tell."""
    return [each for each in handles if is_vague(each.shape) and not isinstance(each, Symbol)]


def _relaxed(key: _Key, earlier: list[_Key]) -> _Key:
    """`key`, without the sizes that were different in an earlier trace of the same kind."""
    shapes = key.shapes
    for other in earlier:
        if other.context is key.context and other.kind == key.kind:
            shapes = tuple(map(common_shape, shapes, other.shapes))
    return key._replace(shapes=shapes)


class Function:
    """What `function` returns."""

    def __init__(
        self, python_function: Callable[..., Any], jit_compile: bool, reduce_retracing: bool = False
    ) -> None:
        functools.update_wrapper(self, python_function, updated=())
        self.python_function = python_function
        self._jit_compile, self._reduce_retracing = jit_compile, reduce_retracing
        self._needs_sizes = False  # Tracing it failed for arguments whose sizes were not known.
        self._traces: dict[Any, _Traced] = {}
        self._by_instance: dict[int, dict[Any, _Traced]] = {}
        self._lock = threading.RLock()
        self._recent: deque[bool] = deque(maxlen=_RECENT_CALLS)
        self._warned = False

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        if instance is None:
            return self
        if (
            id(instance) not in self._by_instance
        ):  # Its traces die with it, and so free its variables.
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
            for handle in _of_unknown_size(handles) if with_sizes else ():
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
        results = [wrap(made[x.position]) if type(x) is _Place else x for x in traced.results]
        return traced.structure.fill(iter(results))

    def _find(
        self,
        target: Callable[..., Any],
        traces: dict[Any, _Traced],
        key: _Key,
        inputs: Any,
        handles: list[Handle],
    ) -> _Traced:
        """The trace for these arguments, which it makes if there is none."""
        may_relax = self._reduce_retracing and key not in traces
        if may_relax and (relaxed := _relaxed(key, list(traces))) != key:
            try:
                return self._find_exactly(target, traces, relaxed, inputs, handles)
            except TypeError:  # The code needs a size, as `len(x)` does, so it is traced for each.
                self._recent.pop()
        return self._find_exactly(target, traces, key, inputs, handles)

    def _find_exactly(
        self,
        target: Callable[..., Any],
        traces: dict[Any, _Traced],
        key: _Key,
        inputs: Any,
        handles: list[Handle],
    ) -> _Traced:
        traced = traces.get(key)
        if traced is not None and not traced.usable:
            traces.pop(key, None)
            traced = None
        self._recent.append(traced is None)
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
        self._warn_if_frequent()
        context, trace = key.context, Trace(current_trace(), for_xla=self._jit_compile)
        arguments = [
            trace.argument(each.device, each.dtype, shape)
            for each, shape in zip(handles, key.shapes, strict=True)
        ]
        remaining = iter(arguments)

        def symbolic(leaf: Any) -> Any:
            is_value = isinstance(leaf, Tensor | np.ndarray | np.generic) and not isinstance(
                leaf, Variable
            )
            return wrap(next(remaining)) if is_value else leaf

        results: list[Handle] = []

        def place(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            results.append(trace.admit(leaf._handle.current(), leaf.device))
            return _Place(len(results) - 1)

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
        for old in [each for each, value in traces.items() if value.context.closed] + list(traces)[
            :-_MAX_TRACES
        ]:
            traces.pop(old, None)
        # One that uses tensors of the trace around it is of no use outside that.
        used = [*results, *(each for node in trace.nodes for each in node.inputs)]
        if all(getattr(each, "owner", trace.token) is trace.token for each in used):
            traces[key] = traced
        return traced

    def _warn_if_frequent(self) -> None:
        if sum(self._recent) >= _FREQUENT_TRACES and not self._warned:
            self._warned = True
            warn(
                f"{getattr(self, '__name__', 'a function')} was retraced in {sum(self._recent)} "
                f"of its last {len(self._recent)} calls. Each new shape, dtype or Python value "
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
