"""Gives tensors of one context to another that is on the same worker. Their data stays there."""

import secrets
from collections.abc import Sequence

from teletensor._core.device import Device
from teletensor._core.dispatch import current_handler
from teletensor._core.handle import Handle
from teletensor._core.scope import current_scope
from teletensor._core.tensor import move, wrap
from teletensor._remote.tensors.devices import RemoteDevice
from teletensor._sharing.calls import call, call_all
from teletensor._sharing.nest_codec import pack_nest, unpack_nest
from teletensor._wire.errors import InvalidArgumentError

_TTL_SECONDS = 60  # In case this process dies before it has taken the name back.
_THROUGH_HERE = "copy it through this machine, with tt.asarray(x.numpy(), device=...)"


def hand_over(handles: Sequence[Handle], target: Device) -> list[Handle]:
    """Returns a handle on `target` for each of these, which belong to other contexts."""
    handler = current_handler()
    handler.check_immediate("to_device: a traced function cannot move a tensor to another context")
    if handler.lowering.differentiable:
        raise InvalidArgumentError(
            "to_device: no gradient can pass between two contexts, so move the tensor first"
        )
    made: dict[Handle, Handle] = {}
    by_source: dict[RemoteDevice, list[Handle]] = {}
    for handle in handles:
        source = handle.device
        assert source is not None
        if not (source._runs_ops and target._runs_ops):  # The data is here, or is wanted here.
            value = source._context.fetch([handle])[0]
            made[handle] = target._as_target()._put(current_scope().executor, value, handle.dtype)
        elif isinstance(source, RemoteDevice):
            by_source.setdefault(source, []).append(handle)
        else:
            raise InvalidArgumentError(
                f"to_device: a tensor on {source._in_words()} cannot move to another context: "
                f"move it to one device of its own first, or {_THROUGH_HERE}"
            )
    for source, its in by_source.items():
        taken = _through_a_name(its, source, _same_worker(source, target))
        made.update((old, move(new, target)) for old, new in zip(its, taken, strict=True))
    return [made[each] for each in handles]


def _same_worker(source: RemoteDevice, target: Device) -> RemoteDevice:
    """Returns a device of the target's context on the source's worker."""
    source._link.check()
    for each in (target, *target._context.devices):
        if isinstance(each, RemoteDevice) and _is_one_worker(each, source):
            return each
    hint = ". Two contexts share a worker over ssh only with keep=True" * _is_tunnelled(source)
    raise InvalidArgumentError(
        f"to_device: {target} belongs to a different context, which does not have the tensor's "
        f"worker at {source._link.address}: {_THROUGH_HERE}{hint}"
    )


def _is_tunnelled(device: RemoteDevice) -> bool:
    """Whether its address is only that of a host, which may have many workers."""
    return device._link.address.startswith("ssh://")


def _is_one_worker(first: RemoteDevice, second: RemoteDevice) -> bool:
    """A link learns of a restart only when it next works, and until then has only its address."""
    a, b = first._link, second._link
    is_same_address = a.address == b.address and not _is_tunnelled(first)
    return a.key.incarnation == b.key.incarnation or is_same_address


def _through_a_name(
    handles: Sequence[Handle], source: RemoteDevice, home: RemoteDevice
) -> list[Handle]:
    """Publishes the values from `source` for as long as it takes `home` to look them up."""
    name = f"to_device {secrets.token_hex(16)}"
    description, kept = pack_nest("to_device", [*map(wrap, handles)], source)
    call(
        source, "Publish", kept, name=name, description=description, replace=False, ttl=_TTL_SECONDS
    )
    try:
        found, bundle = call_all([home], "Lookup", name=name)[0]
    finally:
        call(source, "Unpublish", name=name)
    if not found:
        raise InvalidArgumentError(
            f"to_device: the worker at {home._link.address} knows the two contexts as different "
            f"users: {_THROUGH_HERE}"
        )
    return [each._handle for each in unpack_nest(found, bundle, home)]
