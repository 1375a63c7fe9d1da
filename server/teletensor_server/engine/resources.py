"""Keeps one context's named resources apart from every other's."""

import contextlib
import itertools
from collections.abc import Hashable, Iterable
from typing import Any

from teletensor._wire import dtypes
from teletensor_server.engine import private
from teletensor_server.engine.engine import Engine
from teletensor_server.engine.private import EagerTensor


class Resources:
    """Gives a context's resources names of their own, and destroys them when it ends.

    TensorFlow's `shared_name`s are global to the process, and a named resource outlives its
    handles.
    """

    def __init__(self, engine: Engine, context: int | str) -> None:
        self._engine = engine
        self._prefix = f"context{context}".encode()
        self._numbers = itertools.count()
        self._handles: dict[Hashable, EagerTensor] = {}
        self._makers: dict[tuple[str, str, bytes], Any] = {}  # By device, op and shared name.

    def scoped(self, name: bytes) -> bytes:
        """Returns the `shared_name` that stands for `name` in this context."""
        return self._prefix + b"/" + name

    def fresh_name(self) -> bytes:
        """Returns a `shared_name` that nothing else has."""
        return self._prefix + b".%d" % next(self._numbers)

    def apart(self) -> "Resources":
        """Returns a separate scope for one model or pipeline, whose names meet no others."""
        return Resources(self._engine, self.fresh_name().decode().removeprefix("context"))

    def name_in_function(self, op: str, name: bytes) -> bytes:
        """Returns the `shared_name` that a function's node is to have in place of `name`."""
        if name and name != private.ANONYMOUS_NAME:
            return self.scoped(name)
        if op == "VarHandleOp":
            return private.ANONYMOUS_NAME
        # Ops that share a store, and make no handle to it, find it by an empty name too.
        return self.fresh_name() if makes_resource(self._engine, op) else self.scoped(b"")

    def track_handle(self, key: Hashable, handle: EagerTensor) -> None:
        """Keeps a resource's handle, so that `destroy` can delete the resource."""
        self._handles[key] = handle

    def track_maker(self, device: str, node: Any) -> None:
        """Keeps a NodeDef that makes a resource inside a function, where its handle stays.

        `destroy` runs the node again to get the handle.
        """
        key = device, node.op, node.attr["shared_name"].s
        if key not in self._makers:
            self._makers[key] = type(node).FromString(node.SerializeToString())

    def destroy(self) -> None:
        """Deletes every resource that has been tracked."""
        while self._makers:
            key, node = self._makers.popitem()
            device, op, _ = key
            with contextlib.suppress(Exception):  # Running it again finds the resource by its name.
                attrs = private.eager_attrs(node)
                self.track_handle(key, self._engine.runtime.execute(device, op, [], attrs, 1)[0])
        while self._handles:
            _, handle = self._handles.popitem()
            with contextlib.suppress(Exception):  # One that cannot go must not keep the rest.
                self._engine.runtime.execute(
                    handle.device, "DestroyResourceOp", [handle], ("ignore_lookup_error", True), 0
                )


def named_makers(engine: Engine, nodes: Iterable[Any]) -> list[Any]:
    """Returns those of `nodes` that make a resource which outlives its handles."""
    return [
        node
        for node in nodes
        if "shared_name" in node.attr
        and node.attr["shared_name"].s != private.ANONYMOUS_NAME
        and makes_resource(engine, node.op)
    ]


def makes_resource(engine: Engine, op: str) -> bool:
    """Whether an op gives the handle of a resource."""
    definition = engine.catalog.definitions.get(op)
    return definition is not None and any(
        arg.type == dtypes.resource._code for arg in definition.output_arg
    )
