"""The working part of a context. Devices and the library use this, and programs use `Context`."""

import atexit
import contextlib
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from teletensor._core.callers import warn
from teletensor._core.device import Device
from teletensor._core.handle import Handle
from teletensor._core.opdefs import Catalog
from teletensor._core.scope import contexts, current_scope
from teletensor._core.signature import Signature
from teletensor._remote.cluster import catalogs
from teletensor._remote.cluster.draining import drain
from teletensor._remote.cluster.members import Members
from teletensor._remote.cluster.options import Options
from teletensor._remote.link.ids import new_id
from teletensor._remote.link.items import Analyze, Control, DropSignature
from teletensor._remote.link.link import Link
from teletensor._remote.link.waits import LinkLane, Waits, about_executor, graph_task
from teletensor._remote.tensors import fetching
from teletensor._remote.tensors.copies import Copies
from teletensor._remote.tensors.devices import RemoteDevice
from teletensor._remote.tensors.executor import Executor
from teletensor._remote.tensors.futures import Futures
from teletensor._remote.tensors.handles import RemoteHandle
from teletensor._remote.tensors.worker import Worker
from teletensor._remote.transport.grpc_calls import Opened
from teletensor._wire import worker_pb2 as pb
from teletensor._wire.codec import Array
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

_SETTLE_SECONDS = 0.01  # Between one look at a blocked worker and the next.

# Each is called with the waits of every new context. An open profile joins them in this way.
open_listeners: list[Callable[[Waits], None]] = []


class RemoteBackend:
    """The `Backend` of a context on workers. That protocol says what most of these methods do."""

    def __init__(self, opened: Sequence[Opened], options: Options) -> None:
        first = opened[0].reply
        self.catalog = Catalog.latest = catalogs.find_or_add(first.catalog_hash, first.catalog)
        self.options = options
        self.default_float, self.placement = options.default_float, options.placement
        self.numpy_mode, self.has_numpy_dtypes = options.numpy, options.numpy != "fetch"
        self.warned_lines: set[tuple[str, int]] = set()
        self.waits = Waits(options.reconnect_timeout)
        self.copies = Copies()
        self.default_executor = Executor()
        self.idle_executors: list[Executor] = []  # For requests.
        self.on_close: list[Callable[[], None]] = []
        self._futures = Futures()
        self._known_lost: set[Link] = set()  # Ended, and `sync` has said so.
        self._why_closed: str | None = None
        self._closing = threading.RLock()
        self.members = members = Members(self, self.waits, opened, options)
        try:
            if options.device is not None:
                members.default = members.find(str(options.device))
            if members.default is members.host:
                raise UnknownDeviceError(f"{members.host} runs no ops, so it cannot be the default")
        except Error:
            self.close(finish_effects=True)
            raise
        contexts.open.append(self)
        for listener in open_listeners[:]:
            listener(self.waits)

    # ---- Devices ----

    @property
    def devices(self) -> list[RemoteDevice]:
        return self.members.devices

    @property
    def default_device(self) -> Device:
        return self.members.default

    @property
    def host_device(self) -> Device:
        return self.members.host

    def devices_of(self, worker: Worker) -> list[RemoteDevice]:
        return self.members.devices_of(worker)

    def find_device(self, name: str) -> Device:
        return self.members.find(name)

    def adopt(self, device: Device, name: str) -> None:
        self.members.register(device, name, keep=False)

    @property
    def has_lost(self) -> bool:
        return self.members.has_lost

    def is_lost(self, handle: Handle) -> bool:
        if isinstance(handle, RemoteHandle):
            return handle.device._removed or handle.device._link.has_lost(handle.ref)
        return handle.device is not None and any(map(self.is_lost, handle.device._parts(handle)))

    # ---- Values ----

    def fetch(self, handles: Sequence[Handle], timeout: float | None = None) -> list[Array]:
        self.check_open()
        lanes = self._current_lanes()
        if timeout is None and len(handles) == 1 and type(only := handles[0]) is RemoteHandle:
            array = fetching.fetch_one(self.waits, lanes, only)
            if array is not None:
                return [array]
        plain, join = _to_fetch(handles)
        fetch = fetching.Fetch(self.waits, lanes, plain, timeout)
        fetch.inquiry.wait()
        return join(fetch.finish())

    def fetch_async(
        self, handles: Sequence[Handle], timeout: float | None, then: Callable[[list[Array]], Any]
    ) -> Future[Any]:
        self.check_open()
        plain, join = _to_fetch(handles)
        fetch = fetching.Fetch(self.waits, self._current_lanes(), plain, timeout)
        return self._futures.start(fetch, lambda arrays: then(join(arrays)))

    def learn_shape(self, handle: Handle) -> None:
        if handle.device is not None and handle.device._is_custom:
            handle.device._learn_shape(handle)
        else:
            fetching.learn_shape(self.waits, self._current_lanes(), handle)

    def summarize(self, handle: Handle) -> str:
        if handle.device is not None and handle.device._is_custom:
            return handle.device._summarize(handle)
        return fetching.summary(self.waits, handle)

    def _current_lanes(self) -> list[LinkLane]:
        executor: Executor = current_scope().executor or self.default_executor
        return executor._lanes_of(self.waits)

    # ---- Graphs ----

    def analyze(self, task: pb.GraphTask) -> pb.Answer:
        if task.ByteSize() > MAX_MESSAGE_BYTES // 2:
            raise InvalidArgumentError(
                f"the graph takes {task.ByteSize()} bytes; the limit is {MAX_MESSAGE_BYTES // 2}"
            )
        (answer,) = self.waits.ask([graph_task(self._any_link(), task)])
        if answer.value.HasField("error"):
            raise decode_error(answer.value.error)
        return answer

    def analyze_later(self, task: pb.GraphTask, then: Callable[[pb.Answer], None]) -> None:
        link, request = self._any_link(), new_id()
        link.requests[request] = then
        link.post(Analyze(request, task))

    def drop(self, signature: Signature) -> None:
        for link in self.waits.links:
            link.post(DropSignature(signature))

    def _any_link(self) -> Link:
        links = self.waits.links
        return next((link for link in links if link.is_connected), links[0])

    # ---- Queued work ----

    def settle(self, timeout: float | None = None) -> float | None:
        lanes, started = self._current_lanes(), time.monotonic()
        owed = [(lane, lane.effects) for _, lane in lanes]
        while True:
            # A worker answers early while it is blocked, as when it waits for another worker.
            self.waits.values([], lanes)
            left = None if timeout is None else max(started + timeout - time.monotonic(), 0)
            if all(lane.settled >= effects for lane, effects in owed):
                return left
            if left == 0:
                raise DeadlineExceededError(f"the updates queued before it took over {timeout:g} s")
            time.sleep(_SETTLE_SECONDS)

    def sync(self) -> None:
        """Waits for every executor, and raises the first error that nobody has seen."""
        self.check_open()
        waits, copies_ended = self.waits, self.copies.ended
        links = [link for link in waits.links if link not in self._known_lost] or waits.links
        try:
            self._wait_for(links)
            if self.copies.ended != copies_ended:  # Their sources have only now been let go.
                self._wait_for(links)
        except WorkerLostError as error:  # Say it once, so that the others can still be waited for.
            self._known_lost |= {x for x in links if x.is_ended and x.address == error.address}
            raise
        waits.failures.raise_first([lane for _, lane in waits.all_lanes()], of_any_executor=True)

    def _wait_for(self, links: Sequence[Link]) -> None:
        lanes = [lane for link in links for lane in link.live_lanes()]
        self.waits.finish([about_executor(link, pb.WAIT) for link in links], lanes)

    def cancel(self) -> None:
        """Cancels every executor."""
        self.check_open()
        for _, lane in self.waits.all_lanes():
            lane.cancels += 1
        for link in self.waits.links:
            link.post(Control(pb.CANCEL, 0))
        self.waits.flush()

    # ---- The end ----

    @property
    def closed(self) -> bool:
        return self._why_closed is not None

    def check_open(self) -> None:
        if self._why_closed is not None:
            raise self._closed_error()

    def _closed_error(self) -> Error:
        return FailedPreconditionError(self._why_closed)

    def close(self, *, finish_effects: bool) -> None:
        """Frees all that the workers hold, and warns of errors that nobody has seen."""
        with self._closing:
            if self.closed:
                return
            self._why_closed = "the context is closed, and its tensors are gone"
            with contextlib.suppress(ValueError):
                contexts.open.remove(self)
            with contextlib.ExitStack() as stack:
                for action in (*self.on_close, self.members.release_names):
                    stack.callback(action)
                for worker in self.members.workers:
                    stack.callback(worker.close, self._closed_error)
                is_complete = drain(self.waits, self.copies, finish_effects=finish_effects)
        if finish_effects and not is_complete:
            warn("the context closed before its ops with no output had all run; sync first")
        if unseen := self.waits.failures.take_unseen():
            more = f" (and {len(unseen) - 1} more)" if len(unseen) > 1 else ""
            name = type(unseen[0]).__name__
            warn(f"the context closed with an error that nobody saw{more}: {name}: {unseen[0]}")

    def disown(self) -> None:
        """In a forked child: refuses all use, and leaves the parent's workers alone."""
        self._closing = threading.RLock()
        self._why_closed = (
            "this context belongs to the process that forked this one: start processes with "
            'multiprocessing\'s "spawn" method, and connect in each'
        )
        for link in self.waits.links:
            link.end(self._closed_error)


def open_backends() -> list[RemoteBackend]:
    """Those of the open contexts, oldest first."""
    return [each for each in contexts.open if isinstance(each, RemoteBackend)]


def _to_fetch(
    handles: Sequence[Handle],
) -> tuple[Sequence[Handle], Callable[[list[Array]], list[Array]]]:
    """The ordinary handles to fetch for `handles`, and what makes the values of their arrays."""
    if not any(each.device is not None and each.device._is_custom for each in handles):
        return handles, list
    host = next(each.device for each in handles if each.device)._context.host_device
    found = [(each.device or host)._to_fetch(each) for each in handles]
    joins = [(len(plain), join) for plain, join in found]

    def join_all(arrays: list[Array]) -> list[Array]:
        remaining = iter(arrays)
        return [join([*itertools.islice(remaining, count)]) for count, join in joins]

    return [each for plain, _ in found for each in plain], join_all


def _close_all() -> None:
    has_failed = hasattr(sys, "last_value")  # An uncaught error sets it.
    for backend in reversed(open_backends()):
        backend.close(finish_effects=not has_failed)


def _disown_all() -> None:
    for backend in open_backends():
        backend.disown()
    contexts.open.clear()


atexit.register(_close_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
