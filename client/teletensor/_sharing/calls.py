"""The ops by which a worker keeps things for all the clients of one name."""

from collections.abc import Sequence
from typing import Any

from teletensor._core.device import Device
from teletensor._core.dispatch import current_handler
from teletensor._core.handle import Handle
from teletensor._remote.cluster.requests import ask_all
from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError

_MAX_NAME_BYTES = 512


def check_name(what: str, name: object) -> str:
    """Returns `name` if a worker can keep something under it."""
    if not isinstance(name, str):
        raise InvalidTypeError(f"{what}: a name is a str, not {type(name).__name__}")
    if not 0 < len(name.encode(errors="replace")) <= _MAX_NAME_BYTES:
        raise InvalidArgumentError(f"{what}: a name has from 1 to {_MAX_NAME_BYTES} bytes")
    return name


def call_all(
    devices: Sequence[Device], verb: str, inputs: Sequence[Handle] = (), **request: Any
) -> list[tuple[Any, Handle]]:
    """Makes a `Shared.` request on each device. Returns each answer, with its bundle."""
    current_handler().check_immediate("what clients share cannot be used inside a traced function")
    return ask_all(devices, f"Shared.{verb}", inputs, **request)


def call(device: Device, verb: str, inputs: Sequence[Handle] = (), **request: Any) -> Any:
    """Makes a `Shared.` request on one device, and returns its answer."""
    return call_all([device], verb, inputs, **request)[0][0]
