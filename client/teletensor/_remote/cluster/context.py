"""The Context class: all that a program sees of a context."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

from teletensor._core.arguments import check_duration
from teletensor._core.device import Device
from teletensor._core.notebook import html_table
from teletensor._core.placement import resolve
from teletensor._core.scope import scoped
from teletensor._remote.cluster.backend import RemoteBackend
from teletensor._remote.cluster.targets import Target, read_target
from teletensor._remote.link.link import Link
from teletensor._remote.tensors.devices import RemoteDevice
from teletensor._wire.credentials import TLS, Credentials
from teletensor._wire.summary import format_bytes

_LONGEST_CHECK_SECONDS = 3600


@dataclass(frozen=True)
class Stats:
    """A context's totals since it opened, with those of workers that have been removed."""

    ops: int
    round_trips: int  # The times that the program waited for a reply.
    bytes_sent: int
    bytes_received: int


class SharedNames(Protocol):
    """What clients share by name. `_sharing` has it, as that needs the array functions."""

    @property
    def kv(self) -> Any: ...

    def publish(self, name: str, value: Any, ttl: float | None, replace: bool) -> None: ...

    def lookup(self, name: str) -> Any: ...

    def unpublish(self, name: str) -> None: ...

    def published(self) -> list[str]: ...

    def barrier(self, name: str, parties: int, timeout: float | None) -> None: ...


class Context:
    """A connection to a set of workers, and the tensors on them. It is thread-safe.

    `connect` and `local` make one. `with context:` closes it at the end of the block.
    """

    def __init__(self, backend: RemoteBackend, sharing: SharedNames) -> None:
        self._backend = backend
        self._sharing = sharing

    @property
    def devices(self) -> list[Device]:
        """Every worker's devices, in task order."""
        return list(self._backend.devices)

    @property
    def default_device(self) -> Device:
        """Where an op runs when neither its inputs nor a `device` block say otherwise."""
        return self._backend.members.default

    @property
    def host_device(self) -> Device:
        """The client's own device. It holds data and runs no ops."""
        return self._backend.members.host

    @property
    def host_address_space(self) -> str:
        return self._backend.members.host.address_space

    @property
    def addresses(self) -> list[str]:
        """Each worker's `host:port`, in task order."""
        return [link.address for link in self._backend.waits.links]

    def as_default(self) -> AbstractContextManager[None]:
        """Makes this the default context of a `with` block, in this thread or task."""
        return scoped(context=self._backend)

    def sync(self) -> None:
        """Waits for every op queued so far, and raises, once, the first error nobody has seen.

        That error says how many more there were, and they are not raised again.
        """
        self._backend.sync()

    def cancel(self) -> None:
        """Does `Executor.cancel` for every executor, the default one included."""
        self._backend.cancel()

    def update_cluster(
        self,
        target: Target,
        *,
        timeout: float = 10,
        token: str | None = None,
        tls: TLS | None = None,
    ) -> None:
        """Makes `target`, in any form that `connect` takes, the context's workers.

        A worker whose address is still there keeps its tensors, under its new name if it has one.
        If a new one cannot be reached within `timeout` seconds, nothing changes. `token` and `tls`
        are for the new ones, if they differ from the context's.
        """
        self._backend.check_open()
        given, old = Credentials.find(token, tls), self._backend.options.credentials
        credentials = Credentials(
            old.token if token is None else given.token, old.tls if tls is None else given.tls
        )
        options = replace(self._backend.options, timeout=timeout, credentials=credentials)
        self._backend.members.update(read_target(target, timeout), options)

    def check_alive(self, device: Device | str, timeout: float = 5) -> bool:
        """Whether the worker of `device` answers within `timeout` seconds, and is serving."""
        self._backend.check_open()
        check_duration("timeout", timeout)
        device = resolve(device, self._backend)
        if isinstance(device, RemoteDevice):
            return device._worker.answers(min(timeout, _LONGEST_CHECK_SECONDS))
        return all(self.check_alive(each, timeout) for each in device._members())

    def register_device(self, device: Device, name: str) -> None:
        """Gives a `CustomDevice` a full name, by which `tt.device` and others then find it."""
        self._backend.check_open()
        self._backend.members.register(device, name, keep=True)

    def publish(
        self, name: str, value: Any, ttl: float | None = None, *, replace: bool = False
    ) -> None:
        """Keeps a tensor, a variable or a nest of them on its worker, for other clients to look up.

        It waits for the value. That stays until it is unpublished, `ttl` seconds pass or the worker
        restarts. Names are private to the token's name. A taken one is an error unless `replace`.
        """
        self._sharing.publish(name, value, ttl, replace)

    def lookup(self, name: str) -> Any:
        """What is published as `name`. No data moves, and a variable is the very same one."""
        return self._sharing.lookup(name)

    def unpublish(self, name: str) -> None:
        """Frees the name. Those who have looked it up keep what they have."""
        self._sharing.unpublish(name)

    def published(self) -> list[str]:
        """The names on all workers, sorted."""
        return self._sharing.published()

    def barrier(self, name: str, parties: int, timeout: float | None = None) -> None:
        """Waits until `parties` callers have come, each with its updates finished.

        After `timeout` seconds it raises `DeadlineExceededError`, with how many came.
        """
        self._sharing.barrier(name, parties, timeout)

    @property
    def kv(self) -> Any:
        """A small key-value store on the first worker, with `set`, `get` and `delete`."""
        return self._sharing.kv

    def stats(self) -> Stats:
        """Counts of ops, waits and bytes. It does not wait."""
        traffic = self._backend.members.traffic
        return Stats(
            ops=sum(each.ops for each in traffic),
            round_trips=self._backend.waits.round_trips,
            bytes_sent=sum(each.bytes_sent for each in traffic),
            bytes_received=sum(each.bytes_received for each in traffic),
        )

    def close(self) -> None:
        """Frees the context's tensors, and stops any workers that it started.

        It waits for queued ops that have no output, such as writing a file, unless they are
        blocked or in a loop. Others get half a second.
        An error that nobody has seen becomes a warning.
        """
        self._backend.close(finish_effects=True)

    def __enter__(self) -> Self:
        self._backend.check_open()
        return self

    def __exit__(self, error_type: object, *rest: object) -> None:
        self._backend.close(finish_effects=error_type is None)

    def __repr__(self) -> str:
        closed = " (closed)" if self._backend.closed else ""
        return f"<Context of {', '.join(self.addresses)}{closed}>"

    def _repr_html_(self) -> str:
        def state(link: Link) -> str:
            if self._backend.closed:
                return "closed"
            if link.is_ended or link.is_lost:
                return "lost"
            return fault.reason if (fault := link.status.fault) else "connected"

        rows = [
            (
                device,
                device._link.address,
                state(device._link),
                "default" if device is self.default_device else "",
            )
            for device in self._backend.devices
        ]
        stats = self.stats()
        totals = (
            f"{stats.ops:,} ops, {stats.round_trips:,} round trips, "
            f"{format_bytes(stats.bytes_sent)} sent, {format_bytes(stats.bytes_received)} received"
        )
        return html_table(("device", "address", "state", ""), rows, text=totals)
