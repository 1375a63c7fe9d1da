"""Requests: the ops by which a worker serves files, models and sharing.

Each takes a JSON object and any tensors. It gives a JSON answer and a bundle, which is a handle to
the things that came with the answer. `ask` makes a request, and `pick` takes from a bundle.
"""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from teletensor._core.device import Device
from teletensor._core.dispatch import dispatch_request
from teletensor._core.handle import Handle, Shape, literal
from teletensor._core.scope import current_scope
from teletensor._core.signature import Signature
from teletensor._remote.cluster.backend import RemoteBackend
from teletensor._remote.link.ids import new_id
from teletensor._remote.tensors.executor import Executor
from teletensor._remote.tensors.fetching import Fetch
from teletensor._wire import dtypes


@lru_cache(maxsize=256)
def _signature(op: str, inputs: int, outputs: tuple[dtypes.DType, ...]) -> Signature:
    return Signature(op, {}, inputs, outputs)


def text(data: bytes) -> Handle:
    """A string operand."""
    return literal(np.array(data, object), dtypes.string)


class Question(NamedTuple):
    """What one device is asked."""

    device: Device
    inputs: Sequence[Handle]
    fields: dict[str, Any]


def ask_all(
    devices: Sequence[Device], op: str, inputs: Sequence[Handle] = (), /, **request: Any
) -> list[tuple[Any, Handle]]:
    """Makes the same request on each device, and waits for each one's answer and bundle."""
    return ask_each(op, [Question(device, inputs, request) for device in devices])


def ask_each(op: str, questions: Sequence[Question]) -> list[tuple[Any, Handle]]:
    """Makes requests that workers serve side by side, and waits for each answer and bundle.

    It has an executor to itself, so that waiting holds up no other thread's ops.
    """
    context = questions[0].device._context
    assert isinstance(context, RemoteBackend)
    context.check_open()
    try:
        executor = context.idle_executors.pop()  # A new one costs the worker a thread.
    except IndexError:
        executor = Executor()
    try:
        made, before = [], new_id()
        for device, inputs, fields in questions:
            given = [text(json.dumps(fields).encode()), *inputs]
            signature = _signature(op, len(given), (dtypes.string, dtypes.bool))
            made.append(dispatch_request(signature, given, [(), ()], device, executor))
        if len(made) > 1:  # If they all fail alike, that is one error.
            context.waits.failures.siblings.spans.append((before, new_id()))
        fetch = Fetch(context.waits, (), [answer for answer, _ in made], None)
        fetch.inquiry.wait()
        answers = fetch.finish()
    except BaseException:
        executor.cancel()
        raise
    context.idle_executors.append(executor)
    return [(json.loads(x.item()), bundle) for x, (_, bundle) in zip(answers, made, strict=True)]


def ask(
    device: Device, op: str, inputs: Sequence[Handle] = (), /, **request: Any
) -> tuple[Any, Handle]:
    """Makes a request on one device, and waits for its answer and bundle."""
    return ask_all([device], op, inputs, **request)[0]


def pick(device: Device, bundle: Handle, number: int, dtype: dtypes.DType, shape: Shape) -> Handle:
    """One of a bundle's things. A resource is that of an unnamed variable."""
    op = "Bundle.Variable" if dtype is dtypes.resource else "Bundle.Tensor"
    inputs = [bundle, literal(np.array(number, np.int64), dtypes.int64)]
    signature = _signature(op, 2, (dtype,))
    return dispatch_request(signature, inputs, [shape], device, current_scope().executor)[0]
