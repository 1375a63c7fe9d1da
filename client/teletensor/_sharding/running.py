"""Runs an op on a mesh: by a plan if it can, and otherwise by calling its rule on real parts."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from teletensor._core.handle import Constant, Handle, Shape, Symbol
from teletensor._core.placement import on_two_devices, place
from teletensor._core.scope import current_scope, scoped
from teletensor._core.signature import Signature
from teletensor._core.tensor import wrap
from teletensor._remote.link.ids import new_id
from teletensor._sharding.calls import RULES, Call, NeedsValuesError
from teletensor._sharding.choosing import NO_RULE, apply_rule, calls_function
from teletensor._sharding.fallback import on_sole_device
from teletensor._sharding.gathering import report_gather
from teletensor._sharding.parts import is_split
from teletensor._sharding.plans import Plan, make_plan
from teletensor._sharding.recording import Recorder
from teletensor._sharding.spans import note_one_op, spans_of
from teletensor._sharding.tilings import Grid, ShardedHandle, Target
from teletensor._wire.protocol import is_native

_MAX_PLANS = 4096
_AS_ON_ONE_DEVICE = ("Array.Read", "Array.MatMul")  # For a value that was made once.


class Runner:
    """Runs one mesh's ops, and keeps their plans."""

    def __init__(self, grid: Grid) -> None:
        self._grid, self._spans = grid, spans_of(grid)
        self._plans: dict[Any, Plan | None] = {}  # None: the rule needs values.

    def run(
        self,
        target: Target | Grid,
        executor: Any,
        signature: Signature,
        inputs: Sequence[Handle],
        shapes: Sequence[Shape],
    ) -> Sequence[Handle]:
        """Queues an op, and returns its outputs."""
        if signature.driver is not None:
            return signature.driver.run(executor, inputs)
        key: list[Any] = [signature, target, *shapes]
        values: list[Handle] = []
        for each in inputs:
            if type(each) is ShardedHandle:
                key.append(each.home)
                values += each.parts
            else:
                key += id(each.device), each.shape, type(each)
                values.append(each)
        if static := RULES.get(signature.op, NO_RULE).static:
            key += [_bytes_of(inputs[index]) for index in static]
        plan = self._plans.get(tuple(key)) or self._first_plan(
            tuple(key), target, signature, inputs, shapes
        )
        if plan is None:
            return self.run_directly(target, executor, signature, inputs, shapes)
        for gather in plan.gathers:
            report_gather(self._grid, *gather)
        before = new_id()
        made = plan.replay(executor, values)
        self._spans.append((before, new_id()))
        return made

    def _first_plan(
        self,
        key: Any,
        target: Target | Grid,
        signature: Signature,
        inputs: Sequence[Handle],
        shapes: Sequence[Shape],
    ) -> Plan | None:
        """Makes and keeps an op's plan, or returns None if its rule has to be run directly."""
        for each in inputs:
            if isinstance(each, Symbol):
                raise each.no_value()
        # Such a signature is made for one call, and may hold the program's tensors.
        if signature.gradient is not None and signature.op == "IdentityN":
            return None
        if not self._can_plan(signature, inputs) or key in self._plans:
            return None
        if len(self._plans) >= _MAX_PLANS:
            self._plans.clear()
        plan = self._plans[key] = self._record(target, signature, inputs, shapes)
        return plan

    def foresee(
        self,
        target: Target | Grid,
        signature: Signature,
        inputs: Sequence[Handle],
        shapes: Sequence[Shape],
    ) -> Plan | None:
        """Returns the plan of a traced op, or None if the client must run it at each call."""
        if signature.driver is not None or not self._can_plan(signature, inputs):
            return None
        plan = self._record(target, signature, inputs, shapes)
        for gather in plan.gathers if plan else ():
            report_gather(self._grid, *gather)
        return plan

    def _can_plan(self, signature: Signature, inputs: Sequence[Handle]) -> bool:
        """Whether all is known of how the inputs lie. It raises if one is on another mesh."""
        for each in inputs:
            device = each.device
            if device is not None and device._is_custom and device is not self._grid:
                if not signature.copies:
                    raise on_two_devices(signature.op, device, self._grid)
                return False
            if each.shape is None or None in each.shape or each.home is self._grid:
                return False
        return not calls_function(signature) and signature.op != "Placeholder"

    def _record(
        self,
        target: Target | Grid,
        signature: Signature,
        inputs: Sequence[Handle],
        shapes: Sequence[Shape],
    ) -> Plan | None:
        """Runs the op's rule on symbols, and returns its plan, or None if it needs values."""
        recorder = Recorder(self._grid)
        static = {index % len(inputs) for index in RULES.get(signature.op, NO_RULE).static}
        given = [recorder.argument(each, index in static) for index, each in enumerate(inputs)]
        try:
            results = recorder.expand(target, signature, given, shapes)
        except NeedsValuesError:
            return None
        return make_plan(self._grid, recorder.arguments, recorder.ops, results, recorder.gathers)

    def try_array_op(
        self, signature: Signature, inputs: Sequence[Handle], shape: Shape, numbers: Sequence[int]
    ) -> Handle | None:
        """Queues one of a worker's own array ops, or returns None to have TensorFlow's instead."""
        scope, first = current_scope(), inputs[0]
        if signature.op not in RULES:
            is_simple = signature.op in _AS_ON_ONE_DEVICE and scope.device in (None, self._grid)
            if is_simple and type(first) is ShardedHandle:
                return on_sole_device(first, scope.executor, signature, inputs, shape, numbers)
            return None
        if any(isinstance(each, Symbol) for each in inputs):
            return None
        if place(signature.op, inputs, scope.device)._whole is not self._grid:
            return None
        values = [each.current() for each in inputs]
        return self.run_directly(self._grid, scope.executor, signature, values, [shape], numbers)[0]

    def run_directly(
        self,
        target: Target | Grid,
        executor: Any,
        signature: Signature,
        inputs: Sequence[Handle],
        shapes: Sequence[Shape],
        numbers: Sequence[int] = (),
    ) -> list[ShardedHandle]:
        """Runs the op's rule on the inputs' real parts, so that it can wait for values."""
        grid, before = self._grid, new_id()
        with scoped(handler=None, device=grid, executor=executor):
            given = [wrap(_ordinary_or_sharded(each)) for each in inputs]
            if signature.copies or is_native(signature.op) or any(map(is_split, given)):
                for each in given:
                    if each.dtype._kind != "opaque":
                        each.shape  # noqa: B018 - Rules need sizes, and this waits for them.
            call = Call(target, signature, given, shapes, partial(report_gather, grid))
            call.numbers = numbers
            made = apply_rule(call)
        note_one_op(grid, before)
        return made


def _bytes_of(handle: Handle) -> Any:
    if type(handle) is Constant:
        return handle.ref
    return None if handle.value is None else handle.value.tobytes()


def _ordinary_or_sharded(handle: Handle) -> Handle:
    """Returns `handle`, or if it is on a custom device that is no mesh, an ordinary copy."""
    device = handle.device
    return handle if device is None or isinstance(device, Grid) else device._plain(handle, None)
