"""A context's workers and devices, and changes to them."""

import contextlib
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from teletensor._core.device import Device
from teletensor._remote.cluster import catalogs
from teletensor._remote.cluster.options import Options
from teletensor._remote.link.reconnect import POLL_SECONDS
from teletensor._remote.tensors.devices import HostDevice, RemoteDevice
from teletensor._remote.tensors.worker import Opened, Worker
from teletensor._remote.transport.grpc_calls import open_all
from teletensor._wire.addresses import Address
from teletensor._wire.device_names import parse_device_name
from teletensor._wire.errors import (
    AlreadyExistsError,
    Error,
    InvalidArgumentError,
    InvalidTypeError,
    UnknownDeviceError,
    WorkerLostError,
)

if TYPE_CHECKING:
    from teletensor._remote.cluster.context import Context


def check_names(cluster: Mapping[str, Address], options: Options) -> None:
    if options.host_address_space in cluster:
        raise InvalidArgumentError(
            f"{options.host_address_space} names both this client and a worker: "
            "pass another job= or task="
        )


class Members:
    """Its lists are replaced and never changed, so that readers need no lock."""

    def __init__(self, context: "Context", options: Options) -> None:
        self.workers: list[Worker] = []
        self.devices: list[RemoteDevice] = []
        self.host = HostDevice(context, f"{options.host_address_space}/device:CPU:0")
        self.default: Device = self.host
        self.changed = False  # A worker has been removed or renamed.
        self.lock = threading.RLock()
        self._context = context
        self._custom: WeakValueDictionary[str, Device] = WeakValueDictionary()
        self._found: dict[str, Device] = {}

    def begin(self, opened: Sequence[Opened]) -> None:
        self._arrange([self._start(each) for each in opened])

    def _start(self, opened: Opened) -> tuple[Worker, list[RemoteDevice]]:
        context = self._context
        worker = Worker(opened, context._waits, context._listener)
        names = (f"{opened.address_space}/device:{name}" for name in opened.reply.devices)
        return worker, [RemoteDevice(context, name, worker, i) for i, name in enumerate(names)]

    def _arrange(self, members: list[tuple[Worker, list[RemoteDevice]]]) -> None:
        self.workers = [worker for worker, _ in members]
        self.devices = [device for _, devices in members for device in devices]
        self._context._waits.links = [worker.link for worker in self.workers]
        self._found = {}
        if not (self.default._is_custom or any(each is self.default for each in self.devices)):
            first = members[0][1]
            self.default = next((each for each in first if each._parsed.type == "GPU"), first[0])

    def of(self, worker: Worker) -> list[RemoteDevice]:
        return [device for device in self.devices if device._worker is worker]

    def find(self, name: str) -> Device:
        found = self._found
        device = found.get(name)
        if device is None:
            wanted = parse_device_name(name)
            candidates = (*self.devices, self.host, *self._custom.values())
            device = next((each for each in candidates if wanted.matches(each._parsed)), None)
            if device is None:
                known = ", ".join(map(str, self.devices[:8])) + ", ..." * (len(self.devices) > 8)
                raise UnknownDeviceError(f"unknown device {name!r}; the devices are {known}")
            found[name] = device
        return device

    def register(self, device: Device, name: str, *, keep: bool) -> None:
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
        with self.lock:
            if full in self._custom or full in (*self.devices, self.host):
                raise AlreadyExistsError(f"there is already a device named {full}")
            state = vars(device)
            if (
                state.get("_registered")
                or state.get("_context", self._context) is not self._context
            ):
                raise AlreadyExistsError(f"this device is already registered, as {device}")
            self._custom.pop(state.get("_name", ""), None)
            Device.__init__(device, self._context, full)
            self._custom[full], self._found = device, {}
            if keep:
                state["_registered"] = True
                self._context._on_close.append(lambda: setattr(device, "_registered", False))

    def update(self, cluster: Mapping[str, Address], options: Options) -> None:
        check_names(cluster, options)
        with self.lock:
            spare = [each for each in self.workers if each.link.ended is None]
            kept: dict[str, Worker] = {}
            for exact in (True, False):  # A worker whose place in the list has changed stays too.
                for name, address in cluster.items():
                    for worker in spare if name not in kept else ():
                        if worker.link.address == str(address) and exact <= (
                            worker.link.name == name
                        ):
                            kept[name] = worker
                            spare.remove(worker)
                            break
            new = {name: address for name, address in cluster.items() if name not in kept}
            opened = dict(zip(new, open_all(new, options, catalogs.known_hashes()), strict=True))
            removed = [each for each in self.workers if each not in kept.values()]
            with contextlib.suppress(KeyboardInterrupt):  # It is too late to change nothing.
                self._finish_copies(removed, list(kept.values()), options.timeout)
            for name, worker in kept.items():
                self._rename(worker, name)
            self.changed |= bool(removed)
            for device in (device for worker in removed for device in self.of(worker)):
                device._removed = True
            self._arrange(
                [
                    (kept[name], self.of(kept[name])) if name in kept else self._start(opened[name])
                    for name in cluster
                ]
            )
            for worker in removed:
                worker.removed = True
                worker.close(_removal(worker))

    def _finish_copies(self, removed: list[Worker], kept: list[Worker], seconds: float) -> None:
        """What is queued on a kept worker may still need a removed one's tensors."""
        self._context._waits.flush()
        sources = {each.link for each in removed}
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and any(
            source in sources and not (source.down or source.ended)
            for worker in kept
            for source in list(worker.link.awaited.values())
        ):
            time.sleep(POLL_SECONDS / 10)

    def _rename(self, worker: Worker, name: str) -> None:
        if worker.link.name != name:
            self.changed = True
            worker.rename(name)
            for device in self.of(worker):
                Device.__init__(device, self._context, f"{name}/device:{device._local_name}")


def _removal(worker: Worker) -> Callable[[], Error]:
    name, address = worker.link.name, worker.link.address
    message = f"worker {name} at {address} was removed by update_cluster, and its tensors are gone"
    return lambda: WorkerLostError(message, address)
