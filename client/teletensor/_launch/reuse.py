"""Finds the open context that an earlier call made with the same arguments."""

import contextlib
import threading
from collections.abc import Callable
from typing import NamedTuple

from teletensor._core.scope import contexts
from teletensor._remote.cluster.backend import RemoteBackend
from teletensor._remote.cluster.context import Context
from teletensor._wire.errors import InvalidTypeError


class _Made(NamedTuple):
    arguments: object
    addresses: list[str]  # `update_cluster` may have changed them since.
    context: Context


_made: dict[RemoteBackend, _Made] = {}
_reusing = threading.RLock()  # So that two threads get one context.


def context_for(arguments: object, make: Callable[[], Context], *, reuse: bool) -> Context:
    """Returns `make()`, or with `reuse` any open context that equal `arguments` have made."""
    if not isinstance(reuse, bool):
        raise InvalidTypeError(f"reuse must be True or False, not {reuse!r}")
    with _reusing if reuse else contextlib.nullcontext():
        for backend, made in reversed(_made.copy().items()) if reuse else ():
            is_same = made.arguments == arguments and made.addresses == made.context.addresses
            if is_same and not any(link.is_ended for link in backend.waits.links):
                contexts.make_default(backend)
                return made.context
        context = make()
        backend = context._backend
        _made[backend] = _Made(arguments, context.addresses, context)
        backend.on_close.append(lambda: _made.__delitem__(backend))
        return context
