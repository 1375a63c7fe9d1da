"""Published tensors, barriers and the key-value store. `Context`'s methods come here."""

import base64
import json
import time
from typing import Any, NamedTuple

from teletensor._array.variable import Variable
from teletensor._core.arguments import check_count, check_seconds
from teletensor._core.handle import Handle
from teletensor._core.nest import leaves
from teletensor._core.tensor import Tensor
from teletensor._remote.cluster.backend import RemoteBackend
from teletensor._remote.tensors.devices import RemoteDevice
from teletensor._sharing.calls import call, call_all, check_name
from teletensor._sharing.nest_codec import pack_nest, unpack_nest
from teletensor._wire.errors import AlreadyExistsError, InvalidTypeError, NotFoundError


class _Found(NamedTuple):
    home: RemoteDevice
    description: Any
    bundle: Handle


class KeyValueStore:
    """Small values on the first worker, shared by the clients of one token name."""

    def __init__(self, context: RemoteBackend) -> None:
        self._context = context

    def set(self, key: str, value: Any) -> None:
        """`value` is bytes, or anything that JSON can hold. It replaces any other."""
        try:
            form = {"bytes": base64.b64encode(value).decode()} if isinstance(value, bytes) else None
            form = form or {"json": json.dumps(value)}
        except (TypeError, ValueError) as error:
            raise InvalidTypeError(f"kv.set: {error}; to share a tensor, use publish") from None
        self._context.settle()
        call(self._context.devices[0], "Set", name=check_name("kv.set", key), value=form)

    def get(self, key: str, timeout: float | None = None) -> Any:
        """Waits until `key` is set. After `timeout` seconds it raises `DeadlineExceededError`."""
        request = {"name": check_name("kv.get", key), "timeout": check_seconds("timeout", timeout)}
        form = call(self._context.devices[0], "Get", (), **request)
        return base64.b64decode(form["bytes"]) if "bytes" in form else json.loads(form["json"])

    def delete(self, key: str) -> None:
        """Removes `key`, if it is set."""
        self._context.settle()
        call(self._context.devices[0], "Delete", name=check_name("kv.delete", key))


class Sharing:
    """A context's `SharedNames`. `Context` documents each method."""

    def __init__(self, context: RemoteBackend) -> None:
        self._context = context
        self.kv = KeyValueStore(context)

    def _homes(self) -> list[RemoteDevice]:
        """A device of each worker."""
        return [each for each in self._context.devices if each._index == 0]

    def _found(self, name: str, homes: list[RemoteDevice]) -> list[_Found]:
        """What these workers have under `name`, newest first. Racing clients may each leave one."""
        answers = call_all(homes, "Lookup", name=name) if homes else []
        found = [_Found(home, *each) for home, each in zip(homes, answers, strict=True)]
        found = [each for each in found if each.description]
        return sorted(found, key=lambda each: each.description["stamp"], reverse=True)

    def _in_reach(self) -> list[RemoteDevice]:
        return [each for each in self._homes() if each._link.is_connected]

    def publish(self, name: str, value: Any, ttl: float | None, replace: bool) -> None:
        context = self._context
        request = {"name": check_name("publish", name), "ttl": check_seconds("ttl", ttl)}
        tensors = [each for each in leaves(value) if isinstance(each, Tensor)]
        places = [
            each.device for each in sorted(tensors, key=lambda x: not isinstance(x, Variable))
        ]
        ours = (each for each in places if isinstance(each, RemoteDevice))
        home = next((each for each in ours if each._context is context), context.devices[0])
        description, handles = pack_nest("publish", value, home)
        here = home._link.key.incarnation
        others = [each for each in self._in_reach() if each._link.key.incarnation != here]
        taken = f"{name!r} is already published; pass replace=True"
        if (earlier := self._found(name, others)) and not replace:
            raise AlreadyExistsError(taken)
        stamp = max([time.time(), *(each.description["stamp"] + 1e-3 for each in earlier)])
        description["stamp"] = stamp
        context.settle()
        call(home, "Publish", handles, description=description, replace=bool(replace), **request)
        for other, theirs, _ in self._found(name, others):
            if not replace:  # Another client has come in between.
                call(home, "Unpublish", name=name, description=description)
                raise AlreadyExistsError(taken)
            if theirs["stamp"] < stamp:
                call(other, "Unpublish", name=name, description=theirs)

    def lookup(self, name: str) -> Any:
        # A worker that is out of reach is waited for only if no other has the name.
        near = self._in_reach()
        far = [each for each in self._homes() if each not in near]
        found = self._found(check_name("lookup", name), near) or self._found(name, far)
        if not found:
            raise NotFoundError(f"nothing is published as {name!r}")
        home, description, bundle = found[0]
        return unpack_nest(description, bundle, home)

    def unpublish(self, name: str) -> None:
        self._context.settle()
        answers = call_all(self._homes(), "Unpublish", name=check_name("unpublish", name))
        if not any(found for found, _ in answers):
            raise NotFoundError(f"nothing is published as {name!r}")

    def published(self) -> list[str]:
        return sorted({name for names, _ in call_all(self._homes(), "List") for name in names})

    def barrier(self, name: str, parties: int, timeout: float | None) -> None:
        check_count("parties", parties, least=1)
        name, timeout = check_name("barrier", name), check_seconds("timeout", timeout)
        timeout = self._context.settle(timeout)
        call(self._context.devices[0], "Barrier", name=name, parties=int(parties), timeout=timeout)
