"""The ops by which a worker keeps things for all the clients of one name."""

import json
import math
import numbers
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from teletensor._core.device import Device
from teletensor._core.handle import Handle, literal
from teletensor._core.scope import current_scope
from teletensor._core.signature import Signature
from teletensor._remote.context import Context
from teletensor._remote.executor import Executor
from teletensor._remote.fetching import Fetch
from teletensor._wire import dtypes
from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError
from teletensor._wire.protocol import SHARED_PREFIX

_MAX_NAME_BYTES = 512


def check_name(what: str, name: object) -> str:
    if not isinstance(name, str):
        raise InvalidTypeError(f"{what}: a name is a str, not {type(name).__name__}")
    if not 0 < len(name.encode(errors="replace")) <= _MAX_NAME_BYTES:
        raise InvalidArgumentError(f"{what}: a name has from 1 to {_MAX_NAME_BYTES} bytes")
    return name


def check_seconds(what: str, seconds: Any) -> float | None:
    if seconds is not None and not (isinstance(seconds, numbers.Real) and float(seconds) >= 0):
        raise InvalidArgumentError(f"{what} must be None or seconds from 0, not {seconds!r}")
    return None if seconds is None or seconds == math.inf else float(seconds)


@lru_cache(maxsize=256)
def signature_for(verb: str, inputs: int, outputs: tuple[dtypes.DType, ...]) -> Signature:
    return Signature(SHARED_PREFIX + verb, {}, inputs, outputs)


def text(data: bytes) -> Handle:
    return literal(np.array(data, object), dtypes.string)


def call_all(
    devices: Sequence[Device], verb: str, inputs: Sequence[Handle] = (), **request: Any
) -> list[tuple[Any, Handle]]:
    """Each worker's answer, and a handle to the tensors that came with it.

    It has an executor to itself, so that waiting holds up no other thread's ops.
    """
    context = devices[0]._context
    assert isinstance(context, Context)
    context._check_open()
    handler = current_scope().handler
    if handler is not None and handler.tracing:
        raise InvalidArgumentError("what clients share cannot be used inside a traced function")
    try:
        executor = context._spare_executors.pop()  # A new one costs the worker a thread.
    except IndexError:
        executor = Executor()
    given = [text(json.dumps(request).encode()), *inputs]
    signature = signature_for(verb, len(given), (dtypes.string, dtypes.bool))
    try:
        made = [device._execute(executor, signature, given, [(), ()]) for device in devices]
        fetch = Fetch(context._waits, (), [answer for answer, _ in made], None)
        fetch.inquiry.wait()
        answers = fetch.finish()
    except BaseException:
        executor.cancel()
        raise
    context._spare_executors.append(executor)
    return [(json.loads(x.item()), bundle) for x, (_, bundle) in zip(answers, made, strict=True)]


def call(device: Device, verb: str, inputs: Sequence[Handle] = (), **request: Any) -> Any:
    return call_all([device], verb, inputs, **request)[0][0]


def settle(context: Context) -> None:
    """Waits for this thread's updates, so that whoever is told of something also sees those."""
    context._waits.values([], context._current_lanes())
