"""Turns a signature (an op and its attrs) into a `Kernel`, which an executor can run.

All that follows from the signature is worked out once, in `prepare`: the attrs in TensorFlow's
form, the checks, any host kernel, and the facts that the planner and the meter ask about. A kernel
runs as an eager op where it can. A traced function, an op with a tensor or a function for an attr,
and an op that the policy must look into run as functions. So does an op that needs help on a GPU.
"""

import math
import re
from collections.abc import Sequence
from typing import Any

from teletensor._wire import dtypes, worker_pb2 as pb
from teletensor._wire.attrs import FunctionAttr, ShapeAttr, TensorAttr
from teletensor._wire.errors import Error, InvalidArgumentError
from teletensor._wire.graphs import CALL, one_op, placeholder_node
from teletensor._wire.limits import check_signature
from teletensor_server.engine import compilable, private, summation, views
from teletensor_server.engine.engine import Engine
from teletensor_server.engine.functions import OVERWRITE_FIRST_INPUT, find_op, node_def, read_attrs
from teletensor_server.engine.gpu import rewriting
from teletensor_server.engine.gpu.placing import Site, site_of
from teletensor_server.engine.guards.eager import EagerChecks, has_checks
from teletensor_server.engine.guards.handles import note_made
from teletensor_server.engine.host.kernel import HostKernel
from teletensor_server.engine.host.table import ANY, host_kernel
from teletensor_server.engine.private import EagerTensor
from teletensor_server.engine.resources import Resources
from teletensor_server.engine.sizing import Sizer, function_bytes
from teletensor_server.engine.traced import Traced
from teletensor_server.engine.views import ALIASES, GIVES_ELEMENTS, HAND_BACK, VIEWS, Backing

# Ops that can wait for another op, for as long as that takes.
_BLOCKING = re.compile(
    r"Queue(En|De)queue|BarrierTakeMany|MutexLock|TakeGradient|ReaderRead|GetNext|^Collective"
    r"|^Recv$|^(Ordered)?(Map)?(Stage|Unstage|Peek|StagePeek)(NoKey)?$"
)
# No value makes these loop for long.
_QUICK = re.compile(
    "Add(V2)?|Sub|Mul|(Real|Floor)(Div|Mod)|Pow|M(ax|in)imum|(Not)?Equal|(Less|Greater)(Equal)?|"
    "Logical.*|Bitwise.*|Neg|Abs|Exp|Log|Sqrt|Square|Sin|Cos|Tanh|Relu|Sigmoid|Is(Nan|Inf|Finite)|"
    "Cast|Identity|Reshape|Squeeze|ExpandDims|StridedSlice|GatherV2|SelectV2|MatMul|"
    "Sum|Mean|Prod|Max|Min|Any|All|Arg(Max|Min)"
)
# They wait for a dataset's elements, which may never come or never end.
_READS_DATASET = re.compile("GetNext|^DatasetToSingleElement|^InitializeTableFromDataset")


class Kernel:
    """Runs one op with fixed attrs, and tells the planner and the meter what kind of op it is."""

    plain = False  # It has one output, and no effect, resource or wait: the common, cheap case.
    host: HostKernel | None = None  # What runs in its place on a CPU, unless that declines.
    in_tensorflow = True  # `run` works, for when the host kernel declines.
    is_write = False  # Its result replaces its first input, as if a REPLACE had said so.
    # For an op that XLA may compile with others, and the inputs that it has to know for that.
    add_to_graph: compilable.AddToGraph | None = None
    fixed_inputs: Sequence[int] = ()
    immediates = 0  # Integers that follow its inputs in an instruction.
    quick = False  # It is plain, and takes microseconds if its inputs are small.
    blocking = False  # It can wait for another op, for as long as that takes.
    repeatable = False  # Running it again changes nothing.
    # For an op that makes a variable: its shared name, which is empty if it has none.
    variable_name: bytes | None = None
    variable_bytes = 0
    # The same for any other resource. It lasts until its context ends.
    resource_name: bytes | None = None
    takes_resource = False
    gives_variant = False  # Such as a list or a dataset, which may keep its inputs' buffers.
    # What it does to each input that is a variable, for its runner to set.
    uses: Sequence[int] = ()
    traits: Any = None  # What a worker with a state folder has to know of it.
    # The input whose memory the results may share.
    source: int | None = None
    is_view: bool = False  # They share it as a rule, not just when the op has nothing to do.
    # It gives one array of numbers, which nothing else has unless it is in an input's memory.
    allocates = False
    backing: Sequence[Backing] = ()  # For a function: whose buffers its results may be in.
    # For a plain op: the bytes of an element of its result, and what to multiply the product of
    # its inputs' counts by for a bound on that result.
    itemsize = scale = 0
    site = Site.GPU  # Where it runs if it is given a GPU. A function is placed node by node.

    def __init__(self, op: str, inputs: int, outputs: int) -> None:
        self.op = op
        self.label = b""  # Its name in the journal, for whoever runs it to set.
        self.inputs = inputs
        self.outputs = outputs
        self.effect = not outputs  # Its failure is for the next wait to raise.
        self.attrs: tuple[Any, ...] = ()

    def run(self, device: str, inputs: list[EagerTensor], canceller: Any) -> list[EagerTensor]:
        """Runs the op on `device`, and returns its results."""
        raise NotImplementedError

    @property
    def fallbacks(self) -> rewriting.Fallbacks:
        """What of it a GPU leaves to the CPU."""
        return rewriting.Fallbacks()

    def origin_of(self, error: Exception) -> tuple[str, pb.Site] | None:
        """Returns the op inside a function that raised `error`, and where that was traced."""
        return None

    def guess_bytes(self, inputs: list[EagerTensor]) -> int:
        """Returns a quick, generous figure for the memory that running it takes."""
        return 0

    def known_bytes(self, inputs: list[EagerTensor]) -> int:
        """Returns the memory that running it is sure to take. Finding that may be slow."""
        return 0


class RefusedKernel(Kernel):
    """Stands in for an op that cannot run, so that it fails in its turn like any other."""

    def __init__(self, op: str, inputs: int, outputs: int, reason: Exception) -> None:
        super().__init__(op, inputs, outputs)
        self._reason = reason

    def run(self, device: str, inputs: list[EagerTensor], canceller: Any) -> list[EagerTensor]:
        raise self._reason.with_traceback(None)


class _OpKernel(Kernel):
    """Runs one of TensorFlow's ops, or a traced function."""

    def __init__(self, engine: Engine, resources: Resources, signature: pb.Signature) -> None:
        super().__init__(signature.op, signature.inputs, signature.outputs)
        definition = find_op(engine, self.op)
        engine.screen.policy.check(self.op)
        attrs = read_attrs(definition, signature.attrs)
        input_types = _arg_types(definition, definition.input_arg, attrs)
        output_types = _arg_types(definition, definition.output_arg, attrs)
        if (len(input_types), len(output_types)) != (self.inputs, self.outputs):
            raise InvalidArgumentError(
                f"takes {len(input_types)} inputs and gives {len(output_types)} outputs, "
                f"not {self.inputs} and {self.outputs}"
            )

        self._engine = engine
        self._execute: summation.Execute = engine.runtime.execute
        self._resources = resources
        self._makes_named = self._needs_fresh_name = False  # `_scope_name` sets these.
        self.blocking = bool(_BLOCKING.search(self.op))
        self.takes_resource = dtypes.resource._code in input_types
        self.gives_variant = dtypes.variant._code in output_types
        self._function: Traced | None = None
        self._sizer: Sizer | None = None
        self._checks: EagerChecks | None = None  # Of its inputs. A function makes its own.
        self._function_bytes = 0
        self._on_gpu: Traced | None = None  # The op as a function, if a GPU cannot run it as it is.

        def as_function() -> Traced:
            inputs = [placeholder_node(dtypes.from_code(code), None) for code in input_types]
            outputs = [pb.TensorType(dtype=code) for code in output_types]
            graph = one_op(inputs, self.op, signature.attrs, outputs)
            return Traced(engine, resources, graph, lone_op=True)

        if self.op == CALL:
            graph = pb.Graph.FromString(attrs["f"].message)
            self._function = Traced(engine, resources, graph, lone_op=False)
            self._function_bytes = function_bytes(graph)
        elif any(map(_needs_graph, attrs.values())) or engine.screen.policy.has_conditions(self.op):
            self._function = as_function()
        else:
            self._prepare_eager(signature, definition, attrs, input_types, output_types)
            if engine.has_gpu:
                node, definitions = node_def(engine, signature), engine.catalog.registered
                if rewriting.needs_rewriting(node, definitions):
                    self._on_gpu = as_function()
                else:
                    self.site = site_of(node, definitions)
        if self._function is not None:
            self.blocking = any(map(_BLOCKING.search, self._function.ops))
            self.backing = self._function.call.backing
        self._classify(signature, definition, attrs, input_types, output_types)

    def _prepare_eager(
        self,
        signature: pb.Signature,
        definition: Any,
        attrs: dict[str, Any],
        input_types: list[int],
        output_types: list[int],
    ) -> None:
        """Sets the op up to run by itself: its checks, its attrs and its results' size."""
        engine = self._engine
        if has_checks(self.op):
            node = node_def(engine, signature)
            checks = EagerChecks(engine.guards, engine.runtime, node)
            if checks.looks_at_inputs:
                self._checks = checks
        if any(attr.name == "shared_name" for attr in definition.attr):
            self._scope_name(attrs, dtypes.resource._code in output_types)
        self.attrs = tuple(
            part for name, value in attrs.items() for part in (name, _eager_form(value))
        )
        self._sizer = sizer = Sizer(engine, signature, definition, attrs, output_types)
        self.itemsize = max((dtypes.from_code(t).itemsize for t in output_types), default=0)
        self.scale = sizer.itemsize if sizer.bounded else 1 << 62
        self.is_view = self.op in ALIASES | VIEWS
        converts = self.op == "Cast" and input_types != output_types
        if self.is_view or (self.op in HAND_BACK and not converts):
            self.source = views.source_position(self.op)
        if output_types and summation.is_sum(self.op, output_types[0]):
            dtype, keep_dims = attrs["T"], attrs.get("keep_dims", False)
            self._execute = summation.accurate_execute(self._execute, dtype, keep_dims)

    def _classify(
        self,
        signature: pb.Signature,
        definition: Any,
        attrs: dict[str, Any],
        input_types: list[int],
        output_types: list[int],
    ) -> None:
        """Works out how the op may be run, and finds its host kernel and its node for XLA."""
        # Nothing would be charged for the buffer that these results are a part of.
        self._copies_results = self._function is None and (
            bool(GIVES_ELEMENTS.fullmatch(self.op))
            or (self.op in VIEWS and dtypes.string._code in output_types)
        )
        self._reads_dataset = bool(_READS_DATASET.search(self.op))
        self._cancelable = self.blocking or self._reads_dataset
        self.plain = (
            self.outputs == 1
            and self._function is None
            and self._checks is None
            and not (self._cancelable or self._copies_results or signature.effect)
            and not self.gives_variant
            and self.op not in OVERWRITE_FIRST_INPUT
            and dtypes.resource._code not in input_types + output_types
            and dtypes.string._code not in output_types  # Their size takes an op to find.
        )
        numeric = not {dtypes.string._code, dtypes.variant._code} & {*input_types, *output_types}
        self.quick = self.plain and numeric and bool(_QUICK.fullmatch(self.op))
        if self._sizer is not None and self._checks is None and not signature.effect:
            self.host = host_kernel(
                self._engine, self.op, attrs, self.attrs, input_types, output_types
            )
        self.repeatable = self._function is None and (
            self.op == "ReadVariableOp"
            or not (definition.is_stateful or self.takes_resource or signature.effect)
        )
        self.allocates = (
            self.outputs == 1
            and self._function is None
            and all(dtypes.from_code(code).name in ANY for code in (*input_types, *output_types))
        )

        if self.plain and self.allocates and input_types:
            result, given = map(dtypes.from_code, (output_types[0], input_types[0]))
            self.add_to_graph = compilable.plain_node(signature, result, given)
            self.fixed_inputs = compilable.fixed_inputs(definition, self.inputs)

    @property
    def fallbacks(self) -> rewriting.Fallbacks:
        if function := self._function or self._on_gpu:
            return function.call.fallbacks
        return rewriting.Fallbacks(frozenset({self.op} if self.site is Site.CPU else ()))

    def origin_of(self, error: Exception) -> tuple[str, pb.Site] | None:
        return self._function.origin_of(error) if self._function else None

    def guess_bytes(self, inputs: list[EagerTensor]) -> int:
        guess = self._sizer.guess(inputs) if self._sizer else self._function_bytes
        return max(guess, self._checks.bytes_needed(inputs)) if self._checks else guess

    def known_bytes(self, inputs: list[EagerTensor]) -> int:
        checked = self._checks.bytes_needed(inputs) if self._checks else 0
        return max(checked, self._sizer.infer(inputs) if self._sizer else self._function_bytes)

    def _scope_name(self, attrs: dict[str, Any], makes_resource: bool) -> None:
        """Replaces the attr `shared_name` with one that no other context can use."""
        name = attrs.pop("shared_name", b"")
        if name == private.ANONYMOUS_NAME:
            name = b""
        if self.op == "VarHandleOp":
            self.variable_name = name
            self.variable_bytes = attrs["dtype"].itemsize * math.prod(
                n or 0 for n in attrs["shape"].dims or ()
            )
            if not name:  # Freed with its last handle, and leaves no kernel in the cache.
                attrs["shared_name"] = private.ANONYMOUS_NAME
                return
        self._makes_named = makes_resource
        if makes_resource:
            self.resource_name = name
        if makes_resource and not name:
            self._needs_fresh_name = True
        else:
            attrs["shared_name"] = self._resources.scoped(name)

    def run(self, device: str, inputs: list[EagerTensor], canceller: Any) -> list[EagerTensor]:
        runtime, attrs, function = self._engine.runtime, self.attrs, self._function
        if self._checks is not None:
            self._checks.run(inputs)
        if on_gpu := "CPU" not in device:
            if self.site is not Site.GPU or self._is_too_long_to_sort(inputs):
                device = self._engine.host
            elif self._on_gpu is not None:
                return self._on_gpu.call.run(device, inputs, canceller)
        if self._needs_fresh_name:
            attrs += ("shared_name", self._resources.fresh_name())
        if function is not None:
            for node in function.makers:
                self._resources.track_maker(device, node)
        if self.op in OVERWRITE_FIRST_INPUT:
            element = ("T", private.dtype_code(inputs[0]))
            inputs = runtime.execute(device, "DeepCopy", inputs[:1], element, 1) + inputs[1:]
        if function is not None:
            return function.call.run(device, inputs, canceller)
        if self._cancelable:
            results = runtime.execute_cancelable(
                device, self.op, inputs, attrs, self.outputs, canceller
            )
        else:
            results = self._execute(device, self.op, inputs, attrs, self.outputs)
        if self._reads_dataset:  # One that is cancelled may only seem to end.
            canceller.check()
        if self._copies_results:
            results = [views.copy(self._engine, each) for each in results]
        elif on_gpu and self.op in VIEWS:
            source = inputs[views.source_position(self.op)]
            results = [views.detached_on_gpu(self._engine, each, source) for each in results]
        if self._makes_named:
            self._resources.track_handle((device, self.op, repr(attrs)), results[0])
            note_made(self.op, attrs, results[0])
        return results or []

    def _is_too_long_to_sort(self, inputs: list[EagerTensor]) -> bool:
        """A GPU sorts only with int32 indices."""
        return self.op == "TopKV2" and private.count_of(inputs[0]) > rewriting.LONGEST_INT32


def prepare(engine: Engine, resources: Resources, signature: pb.Signature) -> Kernel:
    """Returns the kernel for `signature`. If that is refused, the kernel raises when it is run."""
    kernel: Kernel
    try:
        check_signature(signature)
        kernel = _OpKernel(engine, resources, signature)
    except Exception as error:
        reason = error.with_traceback(None)
        if not isinstance(error, Error) and private.status_of(error) is None:
            reason = InvalidArgumentError(str(error))
        kernel = RefusedKernel(signature.op, signature.inputs, signature.outputs, reason)
    kernel.effect |= signature.effect
    return kernel


def _arg_types(definition: Any, args: Any, attrs: dict[str, Any]) -> list[int]:
    """Returns the dtype of each tensor in `args`, with lists laid flat."""
    defaults = {attr.name: attr.default_value for attr in definition.attr}
    types: list[int] = []
    for arg in args:
        if name := arg.type_list_attr:
            types += _eager_form(attrs[name]) if name in attrs else defaults[name].list.type
            continue
        code, count = arg.type, 1
        if name := arg.type_attr:
            code = attrs[name]._code if name in attrs else defaults[name].type
        if name := arg.number_attr:
            count = attrs.get(name, defaults[name].i)
        types += [code] * min(count, 1 << 20)  # The caller refuses so many; don't build them.
    return types


def _needs_graph(value: Any) -> bool:
    """Returns whether an attr is one that only a function's node can take, and no eager op."""
    elements = value if isinstance(value, tuple) else (value,)
    return any(isinstance(element, TensorAttr | FunctionAttr) for element in elements)


def _eager_form(value: Any) -> Any:
    """Converts a decoded attr to what `Runtime.execute` takes."""
    match value:
        case tuple():
            return [_eager_form(element) for element in value]
        case dtypes.DType():
            return value._code
        case ShapeAttr(dims):
            return None if dims is None else list(dims)
    return value
