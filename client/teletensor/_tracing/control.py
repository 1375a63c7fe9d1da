"""`tt.cond` and `tt.while_loop`. Eagerly the client drives them; in a trace each is one op.

The branches, or a loop's test and body, are then traced as programs of their own. What they use
from outside is *captured*: it is passed in as further arguments.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from teletensor._array.rearranging import reshape
from teletensor._array.rules.conversion import as_tensor
from teletensor._array.rules.ops import cast, known_shape
from teletensor._array.rules.shapes import common_shape, differ, incompatible
from teletensor._core.dispatch import dispatch
from teletensor._core.handle import Handle
from teletensor._core.nest import aligned, leaves, map_leaves, registration_of, split
from teletensor._core.placement import place
from teletensor._core.scope import current_scope, scoped
from teletensor._core.signature import Signature
from teletensor._core.tensor import Tensor, snapshot, wrap
from teletensor._tracing import control_gradients
from teletensor._tracing.program import CONTROL_OPS, Program, free_handles, subprograms
from teletensor._tracing.trace import SymbolOwner, Trace, current_trace
from teletensor._wire import dtypes
from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError


def _predicate(name: str, value: Any) -> Tensor:
    """Converts a condition of one element to a bool scalar."""
    tensor = as_tensor(value)
    shape = known_shape(tensor)
    if any(differ(size, 1) for size in shape or ()):
        raise InvalidArgumentError(
            f"{name}: the condition must have one element, not shape {shape}"
        )
    return cast(tensor if shape == () else reshape(tensor, (), copy=True), dtypes.bool)


def form_of(nest: Any) -> Any:
    """Returns a nest's structure, for comparing and printing. Lists and tuples count alike."""
    if (level := split(nest)) is None:
        return None if nest is None else 1
    registered = registration_of(nest)
    if level.keys is not None and (registered or isinstance(nest, Mapping)):
        form: Any = {key: form_of(item) for key, item in level.keyed()}
    else:
        form = [form_of(item) for item in level.items]
    return form if registered is None else (registered.name, form, level.static)


def _leaf_tensors(nest: Any) -> list[Tensor]:
    """Returns the present value of each leaf that is not None."""
    return [snapshot(as_tensor(leaf)) for leaf in leaves(nest) if leaf is not None]


def nest_like(like: Any, handles: Sequence[Handle]) -> Any:
    """Makes a nest like `like`, with a tensor of `handles` for each leaf that is not None."""
    remaining = iter(handles)
    return map_leaves(lambda leaf: None if leaf is None else wrap(next(remaining)), like)


def _trace_inner(
    parent: SymbolOwner, like: Sequence[Handle], run: Callable[[list[Handle]], Any]
) -> tuple[Program, Any]:
    """Traces a branch, test or body inside `parent`, on arguments that resemble `like`.

    Returns its program, and the nest that `run` returned.
    """
    trace = Trace(parent)
    arguments: list[Handle] = [trace.argument(x.device, x.dtype, x.shape) for x in like]  # type: ignore[arg-type]
    with scoped(handler=trace):
        returned = run(arguments)
        results = [trace.admit(each._handle, each.device) for each in _leaf_tensors(returned)]
    return Program(arguments, trace.nodes, results), returned


def _captures(*programs: Program) -> list[Handle]:
    """Returns what any of the programs uses from outside, each once."""
    found = (free_handles(each.nodes, each.results, each.arguments) for each in programs)
    return list(dict.fromkeys(handle for handles in found for handle in handles))


def _check_same_dtypes(
    name: str, what: str, first: Sequence[Handle], second: Sequence[Handle]
) -> None:
    ours = [each.dtype.name for each in first]
    theirs = [each.dtype.name for each in second]
    if ours != theirs:
        raise InvalidTypeError(f"{name}: the dtypes of {what} differ: {ours} and {theirs}")


def cond(
    pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], *operands: Any
) -> Any:
    """Returns `true_fn(*operands)` if `pred` is true, and otherwise `false_fn(*operands)`.

    Eagerly this waits for `pred`. In a trace both functions are traced, must return nests of one
    form and the same dtypes, and only the chosen one runs.
    """
    trace = current_trace()
    if trace is None or not isinstance(pred, Tensor):
        return true_fn(*operands) if pred else false_fn(*operands)
    flag = _predicate("cond", pred)._handle.current()
    first, structure = _trace_inner(trace, (), lambda _: true_fn(*operands))

    def second_branch(_: object) -> Any:
        returned = false_fn(*operands)
        if form_of(returned) != form_of(structure):
            raise InvalidArgumentError(
                f"cond: the results differ in form: {form_of(structure)} and {form_of(returned)}"
            )
        return aligned(structure, returned)

    second, _ = _trace_inner(trace, (), second_branch)
    _check_same_dtypes("cond", "the branches' results", first.results, second.results)
    captures = _captures(first, second)
    outputs = tuple(each.dtype for each in first.results)
    attrs: dict[str, Any] = {
        "Tcond": dtypes.bool,
        "Tin": tuple(each.dtype for each in captures),
        "Tout": outputs,
    }
    for name, branch in (("then_branch", first), ("else_branch", second)):
        attrs[name] = Program(captures, branch.nodes, branch.results).attr()
    gradient = control_gradients.cond_gradient(
        cond, attrs["then_branch"].source, attrs["else_branch"].source
    )
    signature = Signature("If", attrs, 1 + len(captures), outputs, gradient=gradient)
    shapes = [
        common_shape(a.shape, b.shape) for a, b in zip(first.results, second.results, strict=True)
    ]
    return nest_like(structure, dispatch(signature, [flag, *captures], shapes))


def while_loop(cond: Callable[..., Any], body: Callable[..., Any], loop_vars: Any) -> Any:
    """Sets `loop_vars = body(*loop_vars)` while `cond(*loop_vars)`, and returns them.

    If `loop_vars` is not a list or tuple, it is the functions' one argument. Eagerly this waits for
    the condition at each turn. In a trace the dtypes and shapes must stay the same.
    """
    is_unpacked = isinstance(loop_vars, list | tuple)
    structure, trace = loop_vars, current_trace()
    start = [each._handle for each in _leaf_tensors(loop_vars)]

    def call(function: Callable[..., Any], handles: Sequence[Handle]) -> Any:
        nest = nest_like(structure, handles)
        return function(*nest) if is_unpacked else function(nest)

    def advance(handles: Sequence[Handle]) -> Any:
        returned = call(body, handles)
        if is_unpacked and len(structure) == 1 and form_of(returned) == form_of(structure[0]):
            returned = [returned]
        if form_of(returned) != form_of(structure):
            raise InvalidArgumentError(
                f"while_loop: the body must return a nest like its arguments, "
                f"{form_of(structure)}, not {form_of(returned)}"
            )
        return aligned(structure, returned)

    if trace is None:
        while call(cond, start):
            start = [each._handle for each in _leaf_tensors(advance(start))]
        return nest_like(structure, start)

    device = place("while_loop", start, current_scope().device)
    step = _trace_body(trace, start, advance)
    test, _ = _trace_inner(
        trace, step.arguments, lambda handles: _predicate("while_loop", call(cond, handles))
    )
    # What the two functions capture goes round the loop unchanged.
    captures = _captures(test, step)
    test = Program([*test.arguments, *captures], test.nodes, test.results)
    step = Program([*step.arguments, *captures], step.nodes, [*step.results, *captures])
    inputs = [*start, *captures]
    types = tuple(each.dtype for each in inputs)
    attrs: dict[str, Any] = {"T": types, "cond": test.attr(), "body": step.attr()}
    gradient = control_gradients.while_gradient(while_loop, test, step, len(start))
    signature = Signature("While", attrs, len(inputs), types, gradient=gradient)
    has_variables = any(each.dtype is dtypes.resource for each in captures)
    made = dispatch(
        signature,
        inputs,
        [each.shape for each in step.arguments],
        None if has_variables else device,
    )
    return nest_like(structure, made[: len(start)])


def _trace_body(
    trace: SymbolOwner, start: Sequence[Handle], body: Callable[[list[Handle]], Any]
) -> Program:
    """Traces a loop's body, with shapes that hold for every turn.

    While its results' shapes are less known than its arguments', it traces again with those.
    """
    while True:
        step, _ = _trace_inner(trace, start, body)
        _check_same_dtypes("while_loop", "the body's arguments and results", start, step.results)
        shapes = []
        for before, after in zip(start, step.results, strict=True):
            old, new = before.shape, after.shape
            if incompatible(old, new):
                raise InvalidArgumentError(f"while_loop: the body changes shape {old} to {new}")
            shapes.append(common_shape(old, new))
        if shapes == [each.shape for each in start]:
            return step
        start = step.arguments
        for argument, shape in zip(start, shapes, strict=True):
            argument.shape = shape


def _replay_cond(signature: Signature, inputs: list[Handle]) -> Sequence[Handle]:
    """Replays an `If` through `cond`, so that the current handlers see its branches' ops."""

    def branch(program: Program) -> Callable[[], list[Tensor]]:
        return lambda: list(map(wrap, program.replay(inputs[1:])))

    first, second = map(branch, subprograms(signature))
    return [each._handle for each in cond(wrap(inputs[0]), first, second)]


def loop_variable_count(test: Program, step: Program) -> int:
    """Counts a `While`'s variables. Its other inputs are captures, which both programs share."""
    return sum(a is not b for a, b in zip(test.arguments, step.arguments, strict=True))


def _replay_loop(signature: Signature, inputs: list[Handle]) -> Sequence[Handle]:
    """Replays a `While` through `while_loop`, so that the current handlers see its ops."""
    test, step = subprograms(signature)
    count = loop_variable_count(test, step)
    captures = inputs[count:]

    def run(program: Program, values: Sequence[Tensor]) -> list[Tensor]:
        return list(map(wrap, program.replay([*(each._handle for each in values), *captures])))

    start = list(map(wrap, inputs[:count]))
    final = while_loop(lambda *v: run(test, v)[0], lambda *v: run(step, v)[:count], start)
    return [*(each._handle for each in final), *captures]


CONTROL_OPS.update({"If": _replay_cond, "While": _replay_loop})
