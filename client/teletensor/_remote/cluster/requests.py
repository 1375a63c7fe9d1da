"""Ops that are the worker's own: a JSON request in, and a JSON answer and a bundle out."""

import json
import time
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from teletensor._core.device import Device
from teletensor._core.dispatch import dispatch_request
from teletensor._core.handle import Handle, Shape, literal
from teletensor._core.scope import current_scope
from teletensor._core.signature import Signature
from teletensor._remote.cluster.context import Context
from teletensor._remote.tensors.executor import Executor
from teletensor._remote.tensors.fetching import Fetch
from teletensor._wire import dtypes
from teletensor._wire.errors import DeadlineExceededError

_SETTLE_SECONDS = 0.01  # Between one look at a blocked worker and the next.


@lru_cache(maxsize=256)
def _signature(op: str, inputs: int, outputs: tuple[dtypes.DType, ...]) -> Signature:
    return Signature(op, {}, inputs, outputs)


def text(data: bytes) -> Handle:
    return literal(np.array(data, object), dtypes.string)


def ask_all(
    devices: Sequence[Device], op: str, inputs: Sequence[Handle] = (), /, **request: Any
) -> list[tuple[Any, Handle]]:
    """Each worker's answer, and a handle to the bundle of things that came with it.

    It has an executor to itself, so that waiting holds up no other thread's ops.
    """
    context = devices[0]._context
    assert isinstance(context, Context)
    context._check_open()
    try:
        executor = context._spare_executors.pop()  # A new one costs the worker a thread.
    except IndexError:
        executor = Executor()
    given = [text(json.dumps(request).encode()), *inputs]
    signature = _signature(op, len(given), (dtypes.string, dtypes.bool))
    try:
        made = [
            dispatch_request(signature, given, [(), ()], device, executor) for device in devices
        ]
        fetch = Fetch(context._waits, (), [answer for answer, _ in made], None)
        fetch.inquiry.wait()
        answers = fetch.finish()
    except BaseException:
        executor.cancel()
        raise
    context._spare_executors.append(executor)
    return [(json.loads(x.item()), bundle) for x, (_, bundle) in zip(answers, made, strict=True)]


def ask(
    device: Device, op: str, inputs: Sequence[Handle] = (), /, **request: Any
) -> tuple[Any, Handle]:
    return ask_all([device], op, inputs, **request)[0]


def pick(device: Device, bundle: Handle, number: int, dtype: dtypes.DType, shape: Shape) -> Handle:
    """One of a bundle's things. A resource is that of an unnamed variable."""
    op = "Bundle.Variable" if dtype is dtypes.resource else "Bundle.Tensor"
    inputs = [bundle, literal(np.array(number, np.int64), dtypes.int64)]
    signature = _signature(op, 2, (dtype,))
    return dispatch_request(signature, inputs, [shape], device, current_scope().executor)[0]


def settle(context: Context, timeout: float | None = None) -> float | None:
    """Waits for this thread's updates, so that whoever is told of something also sees those.

    Returns what is left of `timeout`.
    """
    lanes, started = context._current_lanes(), time.monotonic()
    owed = [(lane, lane.effects) for lane in lanes]
    while True:
        # A worker answers early while it is blocked, as when it waits for another worker.
        context._waits.values([], lanes)
        left = None if timeout is None else max(started + timeout - time.monotonic(), 0)
        if all(lane.settled >= effects for lane, effects in owed):
            return left
        if left == 0:
            raise DeadlineExceededError(f"the updates queued before it took over {timeout:g} s")
        time.sleep(_SETTLE_SECONDS)
