"""The Context class."""

import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

from teletensor._core.callers import warn
from teletensor._core.device import Device
from teletensor._core.handle import Handle
from teletensor._core.notebook import html_table
from teletensor._core.opdefs import Catalog
from teletensor._core.placement import resolve
from teletensor._core.scope import contexts, current_scope, scoped
from teletensor._core.signature import Signature
from teletensor._remote.cluster.members import Members
from teletensor._remote.cluster.options import Options
from teletensor._remote.cluster.targets import Target, read_target
from teletensor._remote.link.encoder import Instruction
from teletensor._remote.link.ids import new_id
from teletensor._remote.link.lane import Lane
from teletensor._remote.link.link import Link
from teletensor._remote.link.stalls import recorders
from teletensor._remote.link.waits import Question, Waits
from teletensor._remote.tensors import fetching
from teletensor._remote.tensors.copies import Copies
from teletensor._remote.tensors.devices import RemoteDevice
from teletensor._remote.tensors.executor import Executor
from teletensor._remote.tensors.futures import Futures
from teletensor._remote.tensors.handles import RemoteHandle
from teletensor._remote.tensors.worker import Opened, Worker
from teletensor._wire import worker_pb2 as pb
from teletensor._wire.codec import Array
from teletensor._wire.credentials import TLS, Credentials
from teletensor._wire.errors import (
    DeadlineExceededError,
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
    UnknownDeviceError,
    WorkerLostError,
    decode_error,
)
from teletensor._wire.protocol import MAX_MESSAGE_BYTES
from teletensor._wire.summary import format_bytes

# How long `close` lets queued ops run, so that their errors are not lost. It is short, so that an
# endless loop is stopped within a second.
_LAST_OPS_SECONDS = 0.5
_COPY_SECONDS = 2.0  # How long it waits for a copy that an update needs, once that can begin.


@dataclass(frozen=True)
class Stats:
    """A context's totals since it opened."""

    ops: int
    round_trips: int  # The times that the program waited for a reply.
    bytes_sent: int
    bytes_received: int


class _Listener:
    def __init__(self, waits: Waits, copies: Copies) -> None:
        self.op_failed = waits.failures.record
        self.write_undone = waits.failures.record_undone
        self.import_reported = copies.reported
        self.any_lost = False
        self._copies = copies

    def context_lost(self, link: Link) -> None:
        self.any_lost = True
        self._copies.target_lost(link)


class Context:
    """A connection to a set of workers, and the tensors on them. It is thread-safe.

    `connect` and `local` make one. `with context:` closes it at the end of the block.
    """

    _make_sharing: ClassVar[Callable[["Context"], Any]]  # The package `_sharing` sets it.

    def __init__(self, opened: Sequence[Opened], catalog: Catalog, options: Options) -> None:
        self.catalog = Catalog.latest = catalog
        self.default_float = options.default_float
        self._placement = options.placement
        self._waits = Waits(options.reconnect_timeout)
        self._copies = Copies()
        self._executor = Executor()
        self._spare_executors: list[Executor] = []
        self._known_lost: set[Worker] = set()
        self._futures = Futures()
        self.warned_of_fetch = False
        self._closed: Callable[[], Error] | None = None
        self._closing = threading.RLock()
        self._on_close: list[Callable[[], None]] = []
        self._listener = _Listener(self._waits, self._copies)
        self._options = options
        self._members = members = Members(self, options)
        members.begin(opened)
        try:
            if options.device is not None:
                members.default = members.find(str(options.device))
            if members.default is members.host:
                raise UnknownDeviceError(f"{members.host} runs no ops, so it cannot be the default")
        except Error:
            self.close()
            raise
        contexts.open.append(self)
        for recorder in recorders[:]:
            recorder._join(self._waits)

    @property
    def devices(self) -> list[Device]:
        """Every worker's devices, in task order."""
        return list(self._devices)

    @property
    def default_device(self) -> Device:
        """Where an op runs when neither its inputs nor a `device` block say otherwise."""
        return self._members.default

    @property
    def host_device(self) -> Device:
        """The client's own device. It holds data and runs no ops."""
        return self._members.host

    @property
    def host_address_space(self) -> str:
        return self._members.host.address_space

    @property
    def addresses(self) -> list[str]:
        """Each worker's `host:port`, in task order."""
        return [worker.link.address for worker in self._workers]

    def as_default(self) -> AbstractContextManager[None]:
        """Makes this the default context of a `with` block, in this thread or task."""
        return scoped(context=self)

    def sync(self) -> None:
        """Waits for every op queued so far, and raises, once, the first error nobody has seen.

        That error says how many more there were, and they are not raised again.
        """
        self._check_open()
        workers = [each for each in self._workers if each not in self._known_lost] or self._workers
        copies_ended = self._copies.ended
        try:
            self._wait_for(workers)
            if self._copies.ended != copies_ended:  # Their sources have only now been let go.
                self._wait_for(workers)
        except WorkerLostError as error:  # Say it once, so that the others can still be waited for.
            self._known_lost |= {
                each for each in workers if each.link.ended and each.link.address == error.address
            }
            raise
        self._waits.failures.raise_first(self._lanes(), of_any_executor=True)

    def cancel(self) -> None:
        """Does `Executor.cancel` for every executor, the default one included."""
        self._check_open()
        for lane in self._lanes():
            lane.cancels += 1
        for link in self._waits.links:
            link.post(Instruction(pb.CANCEL, (0,)))
        self._waits.flush()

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
        self._check_open()
        given, old = Credentials.find(token, tls), self._options.credentials
        credentials = Credentials(
            old.token if token is None else given.token, old.tls if tls is None else given.tls
        )
        options = replace(self._options, timeout=timeout, credentials=credentials)
        self._members.update(read_target(target, timeout), options)

    def check_alive(self, device: Device | str, timeout: float = 5) -> bool:
        """Whether the worker of `device` answers within `timeout` seconds, and is serving."""
        self._check_open()
        replace(self._options, timeout=timeout)  # It checks the value.
        device = resolve(device, self)
        if isinstance(device, RemoteDevice):
            return device._worker.answers(min(timeout, 3600))
        return all(self.check_alive(each, timeout) for each in device._members())

    def register_device(self, device: Device, name: str) -> None:
        """Gives a `CustomDevice` a full name, by which `tt.device` and others then find it."""
        self._check_open()
        self._members.register(device, name, keep=True)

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
        return list(self._sharing.published())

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
        workers = self._workers
        return Stats(
            ops=sum(each.link.ops for each in workers),
            round_trips=self._waits.round_trips,
            bytes_sent=sum(each.link.bytes_sent + each.bulk.bytes_sent for each in workers),
            bytes_received=sum(
                each.link.bytes_received + each.bulk.bytes_received for each in workers
            ),
        )

    def close(self) -> None:
        """Frees the context's tensors, and stops any workers that it started.

        It waits for queued ops that have no output, such as writing a file, unless they are
        blocked or in a loop. Others get half a second.
        An error that nobody has seen becomes a warning.
        """
        self._close(patient=True)

    def _close(self, *, patient: bool) -> None:
        with self._closing:
            if self._closed is not None:
                return
            self._closed = lambda: FailedPreconditionError(
                "the context is closed, and its tensors are gone"
            )
            with contextlib.suppress(ValueError):
                contexts.open.remove(self)
            with contextlib.ExitStack() as stack:
                for action in self._on_close:
                    stack.callback(action)
                for worker in self._workers:
                    stack.callback(worker.close, self._closed)
                complete = self._drain(patient)
        if patient and not complete:
            warn("the context closed before its ops with no output had all run; sync first")
        if unseen := self._waits.failures.take_unseen():
            more = f" (and {len(unseen) - 1} more)" if len(unseen) > 1 else ""
            name = type(unseen[0]).__name__
            warn(f"the context closed with an error that nobody saw{more}: {name}: {unseen[0]}")

    def _drain(self, patient: bool) -> bool:
        """Returns whether the ops with no output are known to have finished."""
        live = [each for each in self._workers if not (each.link.ended or each.link.down)]
        fences = [Question(each.link, pb.SETTLE, 0) for each in live if each.link.has_effects]
        complete = not fences
        with contextlib.suppress(Error):
            if patient:
                complete = self._finish_effects(live, fences)
            self._waits.ask([Question(each.link, pb.WAIT, 0) for each in live], _LAST_OPS_SECONDS)
            complete = True
        return complete

    def _finish_effects(self, workers: list[Worker], fences: list[Question]) -> bool:
        """Returns False if they are blocked on something that no worker is working toward."""
        # The SETTLE says that we are closing, so that a loop does not hold up the FINISH.
        everything = [Question(w.link, ask, 0) for w in workers for ask in (pb.SETTLE, pb.FINISH)]
        while any(answer.blocked for answer in self._waits.ask(fences)):
            if not any(each.link.awaited for each in workers):
                return False
            # One may be waiting for a result that another is still computing.
            copies = self._copies.ended
            self._waits.ask(everything)
            with contextlib.suppress(DeadlineExceededError):
                waits = [question._replace(opcode=pb.WAIT) for question in fences]
                self._waits.ask(waits, _COPY_SECONDS)
                return True
            if self._copies.ended == copies:
                return False
        return True

    def __enter__(self) -> Self:
        self._check_open()
        return self

    def __exit__(self, error_type: object, *rest: object) -> None:
        self._close(patient=error_type is None)

    def __repr__(self) -> str:
        return f"<Context of {', '.join(self.addresses)}{' (closed)' if self._closed else ''}>"

    def _repr_html_(self) -> str:
        def state(link: Link) -> str:
            lost = link.ended or link.lost
            return "closed" if self._closed else "lost" if lost else link.down or "connected"

        rows = [
            (
                device,
                device._link.address,
                state(device._link),
                "default" * (device is self.default_device),
            )
            for device in self._devices
        ]
        stats = self.stats()
        totals = (
            f"{stats.ops:,} ops, {stats.round_trips:,} round trips, "
            f"{format_bytes(stats.bytes_sent)} sent, {format_bytes(stats.bytes_received)} received"
        )
        return html_table(("device", "address", "state", ""), rows, text=totals)

    @property
    def has_lost(self) -> bool:
        return self._listener.any_lost or self._members.changed

    def is_lost(self, handle: Handle) -> bool:
        if not isinstance(handle, RemoteHandle):
            return handle.device is not None and any(
                map(self.is_lost, handle.device._parts(handle))
            )
        loss = handle.device._link.loss
        return handle.device._removed or (loss is not None and loss.took(handle.ref))

    @property
    def closed(self) -> bool:
        return self._closed is not None

    def settle(self, timeout: float | None = None) -> float | None:
        from teletensor._remote.cluster.requests import settle

        return settle(self, timeout)

    def _check_open(self) -> None:
        if self._closed is not None:
            raise self._closed()

    def _wait_for(self, workers: Sequence[Worker]) -> None:
        questions = [Question(worker.link, pb.WAIT, 0) for worker in workers]
        lanes = [lane for lane in self._lanes() if lane.worker in workers]
        self._waits.finish(questions, lanes)

    @property
    def _workers(self) -> list[Worker]:
        return self._members.workers

    @property
    def _devices(self) -> list[RemoteDevice]:
        return self._members.devices

    def find_device(self, name: str) -> Device:
        return self._members.find(name)

    def adopt(self, device: Device, name: str) -> None:
        self._members.register(device, name, keep=False)

    @cached_property
    def _sharing(self) -> Any:
        return type(self)._make_sharing(self)

    def _lanes(self) -> list[Lane]:
        return [lane for link in self._waits.links for lane in link.live_lanes()]

    def _current_lanes(self) -> list[Lane]:
        executor: Executor = current_scope().executor or self._executor
        return executor._lanes_of(self._waits)

    def fetch(self, handles: Sequence[Handle], timeout: float | None = None) -> list[Array]:
        self._check_open()
        lanes = self._current_lanes()
        if timeout is None and len(handles) == 1 and type(only := handles[0]) is RemoteHandle:
            array = fetching.fetch_one(self._waits, lanes, only)
            if array is not None:
                return [array]
        fetch = fetching.Fetch(self._waits, lanes, _plain(handles), timeout)
        fetch.inquiry.wait()
        return fetch.finish()

    def fetch_async(
        self, handles: Sequence[Handle], timeout: float | None, then: Callable[[list[Array]], Any]
    ) -> Future[Any]:
        self._check_open()
        fetch = fetching.Fetch(self._waits, self._current_lanes(), _plain(handles), timeout)
        return self._futures.start(fetch, then)

    def learn_shape(self, handle: Handle) -> None:
        if handle.device is not None and handle.device._is_custom:
            handle.device._learn_shape(handle)
        else:
            fetching.learn_shape(self._waits, self._current_lanes(), handle)

    def _analyst(self) -> Link:
        """A worker to do graph tasks. Any will do."""
        links = self._waits.links
        return next((link for link in links if not (link.ended or link.down)), links[0])

    def analyze(self, task: pb.GraphTask) -> pb.Answer:
        if task.ByteSize() > MAX_MESSAGE_BYTES // 2:
            raise InvalidArgumentError(
                f"the graph takes {task.ByteSize()} bytes; the limit is {MAX_MESSAGE_BYTES // 2}"
            )
        answer = self._waits.ask([Question(self._analyst(), pb.ANALYZE, task)])[0]
        if answer.value.HasField("error"):
            raise decode_error(answer.value.error)
        return answer

    def analyze_later(self, task: pb.GraphTask, then: Callable[[pb.Answer], None]) -> None:
        link, request = self._analyst(), new_id()
        link.requests[request] = then
        link.post(Instruction(pb.ANALYZE, (request,), task=task))

    def drop(self, signature: Signature) -> None:
        """Frees what workers have made of it. A finalizer may call this."""
        for link in self._waits.links:
            link.post(signature)

    def summarize(self, handle: Handle) -> str:
        if handle.device is not None and handle.device._is_custom:
            return handle.device._summarize(handle)
        return fetching.summary(self._waits, handle)

    def _disown(self) -> None:
        """In a forked child: refuses all use, and leaves the parent's workers alone."""
        self._closing = threading.RLock()
        self._closed = lambda: FailedPreconditionError(
            "this context belongs to the process that forked this one: start processes with "
            'multiprocessing\'s "spawn" method, and connect in each'
        )
        for link in self._waits.links:
            link.end(self._closed)


def _plain(handles: Sequence[Handle]) -> list[Handle]:
    return [each if each.device is None else each.device._plain(each, None) for each in handles]


def _close_all() -> None:
    for context in reversed(contexts.open):
        if isinstance(context, Context):
            context._close(patient=not hasattr(sys, "last_value"))  # Set by an uncaught error.


def _disown_all() -> None:
    while contexts.open:
        if isinstance(context := contexts.open.pop(), Context):
            context._disown()


atexit.register(_close_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
