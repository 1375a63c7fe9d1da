"""Published tensors, barriers and the key-value store. `Context`'s methods come here."""

import base64
import json
from typing import Any

from teletensor._core.nest import leaves
from teletensor._core.tensor import Tensor
from teletensor._remote.context import Context
from teletensor._remote.devices import RemoteDevice
from teletensor._remote.options import check_count
from teletensor._sharing.calls import call, call_all, check_name, check_seconds, settle
from teletensor._sharing.parcels import unwrap, wrap_up
from teletensor._wire.errors import AlreadyExistsError, InvalidTypeError, NotFoundError


class KeyValueStore:
    """Small values on the first worker, shared by the clients of one token name."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def set(self, key: str, value: Any) -> None:
        """`value` is bytes, or anything that JSON can hold. It replaces any other."""
        try:
            form = {"bytes": base64.b64encode(value).decode()} if isinstance(value, bytes) else None
            form = form or {"json": json.dumps(value)}
        except (TypeError, ValueError) as error:
            raise InvalidTypeError(f"kv.set: {error}; to share a tensor, use publish") from None
        settle(self._context)
        call(self._context._devices[0], "Set", name=check_name("kv.set", key), value=form)

    def get(self, key: str, timeout: float | None = None) -> Any:
        """Waits until `key` is set. After `timeout` seconds it raises `DeadlineExceededError`."""
        request = {"name": check_name("kv.get", key), "timeout": check_seconds("timeout", timeout)}
        form = call(self._context._devices[0], "Get", (), **request)
        return base64.b64decode(form["bytes"]) if "bytes" in form else json.loads(form["json"])

    def delete(self, key: str) -> None:
        """Removes `key`, if it is set."""
        call(self._context._devices[0], "Delete", name=check_name("kv.delete", key))


class Sharing:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.kv = KeyValueStore(context)

    def _homes(self) -> list[RemoteDevice]:
        """A device of each worker."""
        return [each for each in self._context._devices if each._index == 0]

    def publish(self, name: str, value: Any, ttl: float | None, replace: bool) -> None:
        context, homes = self._context, self._homes()
        request = {"name": check_name("publish", name), "ttl": check_seconds("ttl", ttl)}
        places = [each.device for each in leaves(value) if isinstance(each, Tensor)]
        ours = (
            each for each in places if isinstance(each, RemoteDevice) and each._context is context
        )
        home = next(ours, homes[0])
        description, handles = wrap_up("publish", value, home)
        others = [
            each for each in homes if each._link.key.incarnation != home._link.key.incarnation
        ]
        if others and not replace and any(name in names for names, _ in call_all(others, "List")):
            raise AlreadyExistsError(f"{name!r} is already published; pass replace=True")
        settle(context)
        call(home, "Publish", handles, description=description, replace=bool(replace), **request)
        if others and replace:
            call_all(others, "Unpublish", name=name)

    def lookup(self, name: str) -> Any:
        homes = self._homes()
        answers = call_all(homes, "Lookup", name=check_name("lookup", name))
        for home, (description, bundle) in zip(homes, answers, strict=True):
            if description is not None:
                return unwrap(description, bundle, self._context._devices_of(home._worker))
        raise NotFoundError(f"nothing is published as {name!r}")

    def unpublish(self, name: str) -> None:
        answers = call_all(self._homes(), "Unpublish", name=check_name("unpublish", name))
        if not any(found for found, _ in answers):
            raise NotFoundError(f"nothing is published as {name!r}")

    def published(self) -> list[str]:
        return sorted({name for names, _ in call_all(self._homes(), "List") for name in names})

    def barrier(self, name: str, parties: int, timeout: float | None) -> None:
        check_count("parties", parties, least=1)
        name, timeout = check_name("barrier", name), check_seconds("timeout", timeout)
        settle(self._context)
        call(self._context._devices[0], "Barrier", name=name, parties=int(parties), timeout=timeout)


def install() -> None:
    Context._make_sharing = Sharing
