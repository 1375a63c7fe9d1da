"""The cluster as one client has described it, and this worker's place in it."""

import re
from collections.abc import Sequence

from teletensor._wire.errors import InvalidArgumentError, UnavailableError
from teletensor._wire.summary import printable
from teletensor_server.engine.stock.splitting import task_of
from teletensor_server.frontends.stock import stock_pb2 as spb

_PART = re.compile(r"/(job|replica|task):([\w-]+)|/(?:device:)?(\w+):(\d+|\*)|/device:(\w+)")


def _fields(name: str) -> dict[str, str]:
    """Splits a full or partial device name into the parts that it gives."""
    fields: dict[str, str] = {}
    for key, value, kind, index, bare in _PART.findall(name):
        fields |= {key: value} if key else {"type": (kind or bare).upper(), "index": index}
    return {key: value for key, value in fields.items() if value not in ("", "*")}


class Cluster:
    """Knows each task's address, and finds the device that a client's name selects."""

    def __init__(
        self, server: spb.ServerDef, devices: Sequence[spb.Device], own: dict[str, str]
    ) -> None:
        """Reads a description. `own` maps names such as `CPU:0` to TensorFlow's local ones."""
        self.task = f"/job:{server.job}/replica:{server.replica}/task:{server.task}"
        self.local = {f"{self.task}/device:{name}": local for name, local in own.items()}
        self._public = {local: name for name, local in self.local.items()}
        self.host = next(iter(self.local))
        self.addresses = {
            f"/job:{job.name}/replica:0/task:{number}": address
            for job in server.cluster.jobs
            for number, address in job.tasks.items()
        }
        names = dict.fromkeys([*self.local, *sorted(each.name for each in devices)])
        self._devices = {name: _fields(name) for name in names}
        # A client lists its own devices last.
        self.client = spb.Device.FromString(devices[-1].SerializeToString()) if devices else None

    def address_of(self, task: str) -> str:
        if task not in self.addresses:
            raise UnavailableError(f"{printable(task)} is not in the cluster")
        return self.addresses[task]

    def is_own(self, device: str) -> bool:
        return task_of(device) == self.task

    def public_name(self, local: str) -> str:
        """Returns the client's name for one of this worker's devices."""
        return self._public.get(local, self.host)

    def choose(self, wish: str, default: str) -> str:
        """Returns the device that a name selects. Among several, the one most like `default`."""
        if not wish or wish == default:
            return default
        wanted, near = _fields(wish), self._devices.get(default, {})
        on_task = {key: value for key, value in wanted.items() if key not in ("type", "index")}
        for fields in (wanted, on_task):  # As with soft placement, when it has no such device.
            found = [name for name, each in self._devices.items() if fields.items() <= each.items()]
            if found:
                return max(found, key=lambda name: _likeness(self._devices[name], near))
        return default

    def local_name(self, wish: str) -> str | None:
        """Returns the local name of the device that `wish` selects, or None for another task's."""
        return self.local.get(self.choose(wish, self.host))

    def resolve(self, device: str) -> str:
        """Returns the local name of an op's device, and raises if it is another task's."""
        if (local := self.local.get(device) or self.local_name(device)) is None:
            raise InvalidArgumentError(f"{printable(device)} is an unknown device for {self.task}")
        return local


def _likeness(a: dict[str, str], b: dict[str, str]) -> tuple[bool, ...]:
    """Scores how alike two devices are: by task, then by type, then by index."""
    same = {key for key in a if a[key] == b.get(key)}
    return {"job", "task"} <= same, "type" in same, "index" in same
