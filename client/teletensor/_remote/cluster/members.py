"""A context's workers and devices, and changes to them."""

import contextlib
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from weakref import WeakValueDictionary

from teletensor._core.device import Device
from teletensor._remote.cluster import catalogs
from teletensor._remote.cluster.options import Options
from teletensor._remote.link.link import Link, Traffic
from teletensor._remote.link.waits import Waits, wait_on_links
from teletensor._remote.tensors.device_context import DeviceContext
from teletensor._remote.tensors.devices import RemoteDevice
from teletensor._remote.tensors.host import HostDevice
from teletensor._remote.tensors.worker import Worker
from teletensor._remote.transport.grpc_calls import Opened, open_all
from teletensor._wire import worker_pb2 as pb
from teletensor._wire.addresses import Address
from teletensor._wire.credentials import Credentials
from teletensor._wire.device_names import parse_device_name
from teletensor._wire.errors import (
    AlreadyExistsError,
    Error,
    InvalidArgumentError,
    InvalidTypeError,
    UnknownDeviceError,
    WorkerLostError,
)

_DEVICES_SHOWN = 8


def check_names(cluster: Mapping[str, Address], options: Options) -> None:
    """Raises if a worker would have the client's own name."""
    if options.host_address_space in cluster:
        raise InvalidArgumentError(
            f"{options.host_address_space} names both this client and a worker: "
            "pass another job= or task="
        )


def open_workers(
    cluster: Mapping[str, Address], options: Options, own: Mapping[str, Credentials] | None = None
) -> list[Opened]:
    """Opens a context on each of the workers, by name. Some may have credentials of their `own`."""
    credentials = dict.fromkeys(cluster, options.credentials) | dict(own or {})
    settings = pb.OpenRequest(
        lease_seconds=options.lease, compile=options.compile, known_catalogs=catalogs.known_hashes()
    )
    return open_all(cluster, settings, credentials, options.timeout)


class Members:
    """A context's workers and devices. It is also the `Listener` of their links.

    Its lists are replaced and never changed, so that readers need no lock.
    """

    def __init__(
        self, context: DeviceContext, waits: Waits, opened: Sequence[Opened], options: Options
    ) -> None:
        self.workers: list[Worker] = []
        self.devices: list[RemoteDevice] = []
        self.host = HostDevice(context, f"{options.host_address_space}/device:CPU:0")
        self.default: Device = self.host
        self.has_lost = False  # A worker has lost its context, or been removed or renamed.
        self.traffic: list[Traffic] = []  # Of every worker that it has ever had.
        self._context, self._waits = context, waits
        self._shared_memory = options.shared_memory
        self._lock = threading.RLock()
        self._custom: WeakValueDictionary[str, Device] = WeakValueDictionary()
        self._registered: list[Device] = []  # The custom devices that the program has named.
        self._found: dict[str, Device] = {}
        self._arrange([self._start(each) for each in opened])

    def import_reported(self, report: pb.ImportReport) -> None:
        self._context.copies.reported(report)

    def copies_ended(self, handles: Sequence[int]) -> None:
        self._context.copies.end(handles)

    def context_lost(self, link: Link) -> None:
        self.has_lost = True
        self._context.copies.target_lost(link)

    def _start(self, opened: Opened) -> tuple[Worker, list[RemoteDevice]]:
        worker = Worker(opened, self._waits, self, shared_memory=self._shared_memory)
        link = worker.link
        self.traffic = [*self.traffic, link.traffic]
        if self.workers and (listeners := self.workers[0].link.timing_listeners):
            link.set_timing_listeners(listeners)  # It joins the open profiles.
        return worker, [
            RemoteDevice(self._context, f"{link.name}/device:{name}", worker, index)
            for index, name in enumerate(opened.reply.devices)
        ]

    def _arrange(self, members: list[tuple[Worker, list[RemoteDevice]]]) -> None:
        """Makes these the workers, and picks another default device if the last has gone."""
        self.workers = [worker for worker, _ in members]
        self.devices = [device for _, devices in members for device in devices]
        self._waits.links = [worker.link for worker in self.workers]
        self._found = {}
        if not (self.default._is_custom or any(each is self.default for each in self.devices)):
            first = self.devices_of(self.workers[0])
            self.default = next((each for each in first if each._parsed.type == "GPU"), first[0])

    def devices_of(self, worker: Worker) -> list[RemoteDevice]:
        return [device for device in self.devices if device._worker is worker]

    def find(self, name: str) -> Device:
        """The first device that a full or partial name matches."""
        found = self._found
        device = found.get(name)
        if device is None:
            wanted = parse_device_name(name)
            candidates = (*self.devices, self.host, *self._custom.values())
            device = next((each for each in candidates if wanted.matches(each._parsed)), None)
            if device is None:
                known = ", ".join(map(str, self.devices[:_DEVICES_SHOWN]))
                more = ", ..." if len(self.devices) > _DEVICES_SHOWN else ""
                raise UnknownDeviceError(f"unknown device {name!r}; the devices are {known}{more}")
            found[name] = device
        return device

    def register(self, device: Device, name: str, *, keep: bool) -> None:
        """Names a custom device. With `keep`, it has that name until `release_names`."""
        if not (isinstance(device, Device) and device._is_custom):
            raise InvalidTypeError(f"register_device takes a CustomDevice, not {device!r:.80}")
        if not isinstance(name, str):
            raise InvalidTypeError(f"register_device: a name is a str, not {name!r:.80}")
        job, replica, task, kind, ordinal = parsed = parse_device_name(name)
        if None in parsed:
            raise InvalidArgumentError(
                f"register_device: {name!r} is not a full name, such as "
                f"{self.host.address_space}/device:CUSTOM:0"
            )
        full = f"/job:{job}/replica:{replica}/task:{task}/device:{kind}:{ordinal}"
        with self._lock:
            if full in self._custom or full in (*self.devices, self.host):
                raise AlreadyExistsError(f"there is already a device named {full}")
            state = vars(device)  # Reading a missing attribute would make it join a context.
            is_elsewhere = state.get("_context", self._context) is not self._context
            if state.get("_registered") or is_elsewhere:
                raise AlreadyExistsError(f"this device is already registered, as {device}")
            self._custom.pop(state.get("_name", ""), None)
            Device.__init__(device, self._context, full)
            self._custom[full], self._found = device, {}
            if keep:
                state["_registered"] = True
                self._registered.append(device)

    def release_names(self) -> None:
        """Lets go of the registered devices, as the context closes."""
        while self._registered:
            vars(self._registered.pop())["_registered"] = False

    def update(self, cluster: Mapping[str, Address], options: Options) -> None:
        """Makes `cluster` the workers. If a new one cannot be reached, nothing changes."""
        check_names(cluster, options)
        with self._lock:
            kept = self._staying(cluster)
            new = {name: address for name, address in cluster.items() if name not in kept}
            opened = dict(zip(new, open_workers(new, options), strict=True))
            removed = [each for each in self.workers if each not in kept.values()]
            with contextlib.suppress(KeyboardInterrupt):  # It is too late to change nothing.
                self._finish_copies(removed, list(kept.values()), options.timeout)
            for name, worker in kept.items():
                self._rename(worker, name)
            for worker in removed:
                self.has_lost = True
                for device in self.devices_of(worker):
                    device._removed = True
            members = {name: (each, self.devices_of(each)) for name, each in kept.items()}
            members |= {name: self._start(each) for name, each in opened.items()}
            self._arrange([members[name] for name in cluster])
            for worker in removed:
                worker.removed = True
                worker.close(_removal(worker))

    def _staying(self, cluster: Mapping[str, Address]) -> dict[str, Worker]:
        """The workers whose addresses are in `cluster`, by the names that they have there.

        An address may be listed twice, so those that keep their name are matched first.
        """
        unmatched = [each for each in self.workers if not each.link.is_ended]
        kept: dict[str, Worker] = {}
        for must_keep_name in (True, False):
            for name, address in cluster.items():
                matches = [each for each in unmatched if each.link.address == str(address)]
                if must_keep_name:
                    matches = [each for each in matches if each.link.name == name]
                if matches and name not in kept:
                    kept[name] = matches[0]
                    unmatched.remove(matches[0])
        return kept

    def _finish_copies(self, removed: list[Worker], kept: list[Worker], seconds: float) -> None:
        """Waits, for `seconds` at most, until the kept workers have pulled from the removed."""
        self._waits.flush()
        sources, deadline = {each.link for each in removed}, time.monotonic() + seconds

        def is_done() -> bool:
            awaited = {link for worker in kept for link in worker.link.sources}
            is_late = time.monotonic() >= deadline
            return is_late or not any(link.is_connected for link in awaited & sources)

        wait_on_links(self._waits.links, is_done, lambda: None)

    def _rename(self, worker: Worker, name: str) -> None:
        if worker.link.name != name:
            self.has_lost = True
            worker.link.name = name
            for device in self.devices_of(worker):
                Device.__init__(device, self._context, f"{name}/device:{device._local_name}")


def _removal(worker: Worker) -> Callable[[], Error]:
    """Makes the error for any use of a worker that was removed."""
    name, address = worker.link.name, worker.link.address
    message = f"worker {name} at {address} was removed by update_cluster, and its tensors are gone"
    return lambda: WorkerLostError(message, address)
