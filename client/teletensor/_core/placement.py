"""Which device an op runs on."""

from collections.abc import Sequence

from teletensor._core.device import Backend, Device
from teletensor._core.handle import Handle
from teletensor._core.scope import check_device_type, default_context
from teletensor._wire import dtypes
from teletensor._wire.errors import InvalidArgumentError

_HOW_TO_MIX = (
    "If they share a worker, x.to_device(y.device) moves one without a download. tt.connect "
    "returns an open context only for the same arguments and reuse=True, the default for ssh://"
)


def place(
    op: str, inputs: Sequence[Handle], wanted: Device | str | None, *, is_driven: bool = False
) -> Device:
    """Picks an op's device by the first of these that there is.

    1. The device of a resource among its inputs, since a resource cannot move.
    2. `wanted`, from the call or a `device` block.
    3. The custom device of an input. Only an op that the client drives may mix two of those.
    4. The device of its largest input.
    5. The context's default.
    """
    context: Backend | None = None
    pinned: Device | None = None
    custom: Device | None = None
    for handle in inputs:
        device = handle.device
        if device is None:
            continue
        if context is not None and device._context is not context:
            raise InvalidArgumentError(
                f"{op}: its inputs belong to two different contexts. {_HOW_TO_MIX}"
            )
        context = device._context
        if handle.dtype is dtypes.resource and pinned is None:
            pinned = device
        if device._is_custom and not is_driven:
            if custom is not None and device is not custom:
                raise on_two_devices(op, custom, device)
            custom = device
    if pinned is not None:
        return pinned
    if wanted is not None:
        return resolve(wanted, context)
    if custom is not None:
        return custom
    largest, most = None, -2
    for handle in inputs:
        if handle.device is not None and handle.device._runs_ops:
            size = -1 if handle.follows_op else handle.known_bytes
            if size > most:
                largest, most = handle.device, size
    return largest or (context or default_context()).default_device


def on_two_devices(op: str, first: Device, second: Device) -> InvalidArgumentError:
    """The error for an op whose inputs are on two custom devices."""
    kinds = first._plural if first._plural == second._plural else Device._plural
    return InvalidArgumentError(
        f"{op}: its inputs are on two {kinds}, {first._in_words()} and {second._in_words()}; "
        "move one with to_device"
    )


def resolve(device: Device | str, context: Backend | None = None) -> Device:
    """The device that a name selects, in `context` or else the default one."""
    if isinstance(device, str):
        return (context or default_context()).find_device(device)
    check_device_type(device)
    if context is not None and device._context is not context:
        raise InvalidArgumentError(
            f"{device} belongs to a different context than the tensor. {_HOW_TO_MIX}"
        )
    return device


def destination(device: Device | str, context: Backend | None) -> Device:
    """As `resolve`, for a move, which may be to a device of another context."""
    return resolve(device, context if isinstance(device, str) else None)
