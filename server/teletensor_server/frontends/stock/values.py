"""A stock client's tensors: its names for them, and their way in and out of slots."""

import secrets
from typing import NamedTuple
from weakref import WeakValueDictionary

from teletensor._wire import dtypes
from teletensor._wire.errors import InvalidArgumentError, NotFoundError
from teletensor._wire.protocol import MAX_ARITY
from teletensor_server.engine import private
from teletensor_server.engine.stock import tensors
from teletensor_server.frontends.stock import stock_pb2 as spb
from teletensor_server.frontends.stock.cluster import Cluster
from teletensor_server.state.context import Context
from teletensor_server.state.memory.slots import Slot


class RemoteValue(NamedTuple):
    """The `payload` of a slot whose value is on another task. TensorFlow is never shown it."""

    device: str
    dtype: int
    input: spb.Input  # What that task knows it by.


def handle_of(op: int, output: int) -> int:
    """Returns the handle under which an op's output is kept."""
    return op * MAX_ARITY + output + 1


class Values:
    """Converts between the tensors in a stock client's messages and the context's slots."""

    def __init__(self, context: Context, cluster: Cluster) -> None:
        self.cluster = cluster  # Replaced when the client changes it.
        self._context, self._engine = context, context.engine
        # A resource handle leaves as a secret, so that none that comes back can be forged.
        self._resources: WeakValueDictionary[str, Slot] = WeakValueDictionary()

    def find(self, given: spb.Input) -> Slot:
        """Returns the slot for an op's input, whether that is a tensor or a handle."""
        if given.HasField("tensor"):
            return self.load(given.tensor, self._engine.host)
        handle = given.handle
        if handle.device in self.cluster.local or self.cluster.is_own(handle.device):
            slot = self._context.handles.slots.get(handle_of(handle.op, handle.output))
            if slot is None:
                raise InvalidArgumentError(  # TensorFlow's coordinator looks for these words.
                    "Unable to find the relevant tensor remote_handle: "
                    f"Op ID: {handle.op}, Output num: {handle.output}"
                )
            return slot
        return self._remote(RemoteValue(handle.device, handle.dtype, spb.Input(handle=handle)))

    def _remote(self, remote: RemoteValue) -> Slot:
        slot = Slot()
        slot.value, slot.payload = tensors.stand_in(self._engine), remote
        return slot

    def load(self, data: bytes, device: str) -> Slot:
        """Puts a serialized tensor in a slot on `device`. A resource gets its old slot back."""
        incoming = tensors.Incoming(data)
        if incoming.dtype is dtypes.resource:
            home, name = incoming.resource()
            if not self.cluster.is_own(home):
                return self._remote(
                    RemoteValue(home, dtypes.resource._code, spb.Input(tensor=data))
                )
            if (known := self._resources.get(name)) is None:
                raise NotFoundError("that resource handle is not one that this context has given")
            return known
        charge = self._context.meter.admit(incoming.size)
        self._context.meter.fill(slot := Slot(), incoming.tensor(self._engine, device), charge)
        return slot

    def dump(self, slot: Slot) -> bytes:
        """Serializes a slot's value."""
        if isinstance(slot.payload, RemoteValue):
            if not slot.payload.input.HasField("tensor"):
                raise InvalidArgumentError(f"that tensor is on {slot.payload.device}")
            return slot.payload.input.tensor
        if private.dtype_code(slot.value) != dtypes.resource._code:
            return tensors.serialize(self._engine, slot.value)
        name = next((key for key, each in self._resources.items() if each is slot), None)
        self._resources[name := name or secrets.token_hex(16)] = slot
        return tensors.serialize_resource(self.device_of(slot), name)

    def device_of(self, slot: Slot) -> str:
        """Returns the client's name for the device that a slot's value is on."""
        many = len(self.cluster.local) > 1
        return self.cluster.public_name(slot.value.device) if many else self.cluster.host

    def home_of(self, slot: Slot) -> str | None:
        """Returns the device of a resource, or None for any other value."""
        if isinstance(slot.payload, RemoteValue):
            return slot.payload.device if slot.payload.dtype == dtypes.resource._code else None
        is_resource = private.dtype_code(slot.value) == dtypes.resource._code
        return self.device_of(slot) if is_resource else None
