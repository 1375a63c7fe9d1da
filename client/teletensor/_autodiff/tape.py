"""The gradient tape."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

from teletensor._array.creation import ones_like
from teletensor._array.rules.conversion import asarray, compute_device
from teletensor._array.rules.ops import known_shape
from teletensor._array.rules.shapes import check_broadcasts_to
from teletensor._array.rules.sizes import expanded
from teletensor._autodiff.lookups import Lookups, as_tensor_of_rows, in_full
from teletensor._autodiff.records import Record
from teletensor._autodiff.rules import is_differentiable, is_trainable, registered
from teletensor._autodiff.widening import Total
from teletensor._core.device import Device
from teletensor._core.dispatch import current_handler
from teletensor._core.handle import Handle, Shape
from teletensor._core.handler import Handler
from teletensor._core.nest import aligned, leaves, map_leaves
from teletensor._core.scope import Block, DeviceScope, enter_scope
from teletensor._core.signature import Signature
from teletensor._core.tensor import Tensor, unwrapped, wrap
from teletensor._wire import dtypes
from teletensor._wire.errors import FailedPreconditionError, InvalidArgumentError, InvalidTypeError


class _Recording(Handler):
    """The handler inside a tape's block. It passes each op on, and then shows it to the tape."""

    def __init__(self, outer: Handler, tape: "GradientTape") -> None:
        super().__init__(outer)
        self._tape = tape

    def run(
        self,
        signature: Signature,
        inputs: Sequence[Handle],
        shapes: Sequence[Shape],
        device: Device | str | None,
    ) -> Sequence[Handle]:
        outputs = super().run(signature, inputs, shapes, device)
        if not self._tape._paused:
            self._tape._record(signature, inputs, outputs)
        return outputs

    def watches(self, handle: Handle) -> bool:
        tape = self._tape
        is_open = not (tape._paused or tape._used)
        is_ours = handle.ref in tape._watched or is_trainable(getattr(handle, "resource", handle))
        return (is_open and is_ours) or super().watches(handle)

    def as_it_is_now(self) -> Handler:
        outer = self.outer.as_it_is_now() or self.outer
        return _LateRecording(outer, None if self._tape._paused else weakref.ref(self._tape))


class _LateRecording(Handler):
    """Records an op as the tape would have at an earlier moment.

    That is for a view's cut of what was written then. `tape` is None if it was paused.
    """

    def __init__(self, outer: Handler, tape: "weakref.ref[GradientTape] | None") -> None:
        super().__init__(outer)
        self._tape = tape

    def run(
        self,
        signature: Signature,
        inputs: Sequence[Handle],
        shapes: Sequence[Shape],
        device: Device | str | None,
    ) -> Sequence[Handle]:
        outputs = super().run(signature, inputs, shapes, device)
        if self._tape is not None and (tape := self._tape()) is not None:
            tape._record(signature, inputs, outputs)
        return outputs


class GradientTape(Block):
    """Records the ops of a `with` block, so that `gradient` can differentiate them.

    It records an op if one of its float or complex inputs is watched: a trainable variable, a
    tensor given to `watch`, or a result of a recorded op. Tapes nest, for higher derivatives.
    Unless it is `persistent`, `gradient` can be called once, and releases what the tape held.
    """

    def __init__(self, persistent: bool = False) -> None:
        self._persistent = persistent
        self._records: list[Record] = []
        self._watched: set[Any] = set()  # Refs of handles.
        # By the id of each tensor given to `watch`: that tensor, and the ref that it had then.
        self._watched_as: dict[int, tuple[weakref.ref[Tensor], Any]] = {}
        self._paused = False
        self._used = False

    def __enter__(self) -> Self:
        enter_scope(handler=_Recording(current_handler(), self))
        return self

    def watch(self, tensors: Any) -> None:
        """Watches a tensor, or a nest of them."""
        for tensor in _tensors("watch", tensors):
            about = getattr(tensor._handle, "variable", tensor)
            if is_differentiable(about.dtype):
                self._watched.add(tensor._handle.ref)
                self._watched_as[id(tensor)] = weakref.ref(tensor), tensor._handle.ref

    def _ref_of(self, source: Tensor) -> Any:
        """Returns a source's ref: if it was watched, the one it had then, despite later writes."""
        reference, ref = self._watched_as.get(id(source), (None, None))
        return ref if reference is not None and reference() is source else source._handle.ref

    @contextmanager
    def stop_recording(self) -> Iterator[None]:
        """Makes this tape ignore the ops of a `with` block."""
        paused, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = paused

    def _record(
        self, signature: Signature, inputs: Sequence[Handle], outputs: Sequence[Handle]
    ) -> None:
        """Records an op if one of its inputs is watched, and then watches its outputs."""
        if self._used:
            return
        watched = self._watched
        wanted = tuple(
            [
                each.ref in watched or (each.dtype is dtypes.resource and is_trainable(each))
                for each in inputs
            ]
        )
        stops = signature.op == "StopGradient" and signature.op not in registered
        if any(wanted) and not stops and any(map(is_differentiable, signature.outputs)):
            record = Record(signature, inputs, outputs, wanted)
            self._records.append(record)
            watched.update(ref for ref in record.outputs if ref is not None)

    def gradient(self, target: Any, sources: Any, output_gradients: Any = None) -> Any:
        """Returns the gradient of the sum of `target` with respect to `sources`, in their nest.

        A source that `target` does not depend on gives None. `output_gradients`, a nest like
        `target`, weights its elements.
        """
        if self._used:
            raise FailedPreconditionError(
                "gradient was already called on this tape; use GradientTape(persistent=True)"
            )
        # Reading a view's handle may record its cut.
        targets = [each for each in _tensors("gradient: the target", target) if each._handle]
        wanted = set(map(self._ref_of, _tensors("gradient: a source", sources)))
        if output_gradients is None:
            weights = [None] * len(targets)
        elif isinstance(target, Tensor):
            weights = [output_gradients]
        else:
            weights = leaves(aligned(target, output_gradients))
        if len(weights) != len(targets):
            raise InvalidArgumentError(
                f"gradient: {len(weights)} output gradients for {len(targets)} targets"
            )

        # Forward: keep only the records that a source leads to.
        records, reached = [], set(wanted)
        for record in self._records:
            if not reached.isdisjoint(record.inputs):
                records.append(record)
                reached.update(ref for ref in record.outputs if ref is not None)
        sums: dict[Any, Total | Lookups] = {}
        for tensor, weight in zip(targets, weights, strict=True):
            watched = tensor._handle.ref in self._watched or getattr(tensor, "trainable", False)
            if watched and tensor._handle.ref in reached:
                _accumulate(sums, tensor._handle.ref, _seed(tensor, weight))
        if not self._persistent:
            self._used, self._records, self._watched = True, [], set()

        # Backward: records are popped, so that what each holds can be freed as we go.
        while records:
            record = records.pop()
            # A gradient is complete by now, and is let go unless it was asked for.
            totals = [sums.get(r) if r in wanted else sums.pop(r, None) for r in record.outputs]
            if any(totals):
                needed = tuple([ref in reached for ref in record.inputs])
                for ref, part in zip(
                    record.inputs, _backward(record, totals, needed), strict=False
                ):
                    if part is not None:
                        _accumulate(sums, ref, part)

        def result(source: Tensor) -> Tensor | None:
            found = sums.get(self._ref_of(unwrapped(source)))
            if isinstance(found, tuple):
                return as_tensor_of_rows(found)
            return None if found is None else wrap(found.result())

        return map_leaves(result, sources)


def _tensors(what: str, nest: Any) -> list[Tensor]:
    """Returns a nest's leaves, which must all be tensors. `what` names it in the error."""
    found = list(map(unwrapped, leaves(nest)))
    for leaf in found:
        if not isinstance(leaf, Tensor):
            raise InvalidTypeError(
                f"{what} must be a tensor or a variable, not {type(leaf).__name__}"
            )
    return found


def _seed(target: Tensor, weight: Any) -> Handle:
    """Makes the gradient that a target starts with: ones, or `weight` in the target's shape."""
    device = compute_device(target.device)
    with DeviceScope(device):
        if weight is None:
            return ones_like(target)._handle
        seed, shape = asarray(weight, target.dtype, device), known_shape(target)
        if shape is not None and None not in shape:
            check_broadcasts_to("gradient: output_gradients", known_shape(seed), shape)
            seed = expanded(seed, shape)
        return seed._handle.current()


def _backward(
    record: Record, totals: list[Total | Lookups | None], needed: tuple[bool, ...]
) -> Sequence[Handle | Lookups | None]:
    """Returns the gradients of a record's inputs, or of its first, given those of its outputs."""
    if isinstance(totals[0], tuple) and record.passes_through:
        return [totals[0]]
    incoming = [None if each is None else _as_total(each).result() for each in totals]
    if incoming[0] is not None and (lookup := record.as_lookup(incoming[0])):
        return [(lookup,)]
    return record.backward(incoming, needed)


def _as_total(gradient: Total | Lookups) -> Total:
    return in_full(gradient) if isinstance(gradient, tuple) else gradient


def _accumulate(sums: dict[Any, Total | Lookups], ref: Any, part: Handle | Lookups) -> None:
    so_far = sums.get(ref)
    if so_far is None:
        sums[ref] = part if isinstance(part, tuple) else Total(part)
    elif isinstance(so_far, tuple) and isinstance(part, tuple) and len(part) == 1:
        sums[ref] = so_far + part
    else:
        total = sums[ref] = _as_total(so_far)
        total.add(in_full(part).result() if isinstance(part, tuple) else part)
