"""One context's log: what is written in it besides the link's messages, and what a replay reads."""

import threading
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.errors import Error, decode_error
from teletensor._wire.protocol import CHUNK_BYTES
from teletensor_server.durable import state_pb2 as sp
from teletensor_server.durable.disk import Block
from teletensor_server.durable.hidden_state import VARIABLE
from teletensor_server.durable.history import History
from teletensor_server.durable.saving import Saver
from teletensor_server.durable.services import Services
from teletensor_server.durable.sharing import DurableShared
from teletensor_server.durable.slot_graphs import Decoder, Encoder, Recipe
from teletensor_server.durable.stored import Loader
from teletensor_server.durable.variables import Variable
from teletensor_server.durable.weak_group import WeakGroup
from teletensor_server.engine import private
from teletensor_server.requests.op_table import kernel_for
from teletensor_server.state.context import Context
from teletensor_server.state.execution.native_kernel import NativeKernel
from teletensor_server.state.memory.slots import Slot


class Entry(NamedTuple):
    """A record that is ready for the log. Its blocks have been written."""

    record: sp.Record
    blocks: Collection[Block]


class Ledger:
    """What a context's executors, link and copies have in common."""

    def __init__(
        self, context: Context, history: History, loader: Loader, services: Services
    ) -> None:
        assert isinstance(context.shared, DurableShared)
        self._context, self.history, self.loader, self.services = context, history, loader, services
        self.fingerprint, self.shared = context.identity.fingerprint, context.shared
        self.executors: WeakGroup[Any] = WeakGroup()  # Even those that are freed, and finishing.
        self.is_member = False  # Of `shared`.
        self.has_run = False  # An executor has been at work since the last snapshot.
        self.hidden_state: set[bytes] = set()  # The keys of all that its ops have made.
        # The rest is for a context that has been restored.
        self.lost_state: frozenset[bytes] = frozenset()
        self.is_loading = False  # Its log is being applied, and no executor runs yet.
        self.has_client = threading.Event()  # Only that has the token to show to other workers.
        self.outcomes: dict[int, sp.Record] = {}  # By op. Each is used in place of running that.
        self.imports: dict[int, sp.Record] = {}  # By handle.
        self.interrupted: Counter[int] = Counter()  # By op, the engines that died during it.
        self.interrupted_alone: Counter[int] = Counter()
        self.crowded: Counter[int] = Counter()  # By op, the replays in which it was not alone.

    def join_shared(self) -> None:
        if not self.is_member:
            self.shared.join(self.fingerprint, self._context)
            self.is_member = True

    def variables_named(self, name: bytes) -> list[Variable]:
        """Returns the context's variables that have this `shared_name`, one at most per device."""
        table, devices = self._context.resource_table.contents, self.loader.engine.devices
        found = (table.get((device, VARIABLE, name)) for device in devices if name)
        return [x.kept for x in found if x and x.kept is not None and x.kept.handle is not None]

    def entry(
        self,
        record: sp.Record,
        slots: Sequence[Slot],
        number: Callable[[list[int]], object],
        variables: Collection[Variable] = (),
    ) -> Entry:
        """Saves values and variables in a record, and gives `number` the numbers of the slots."""
        saver = Saver(self.loader.engine, self.loader.disk, CHUNK_BYTES)
        encoder = Encoder(saver, record.slots, variables.__contains__)
        number(encoder.numbers(slots))
        for variable in variables:
            encoder.add_variable(variable)
        with self.services.spiller.emptying:  # A variable that is not pinned may be going.
            encoder.finish()
        saver.write()
        return Entry(record, saver.blocks)

    def decoder(self, slots: sp.Slots) -> Decoder:
        variables, resources = self.services.variables, self._context.resources
        return Decoder(slots, self.loader, variables, resources, self._remake)

    def _remake(self, recipe: Recipe) -> object:
        """Serves a request again, and returns its payload if nothing has changed."""
        signature = pb.Signature(op=recipe.op, inputs=len(recipe.inputs), outputs=2)
        kernel, (answer, bundle) = kernel_for(self._context, signature), (Slot(), Slot())
        assert isinstance(kernel, NativeKernel)
        why = "the file has changed since it was opened, before the worker restarted"
        try:
            inputs = [each.readable() for each in recipe.inputs]
            kernel.perform(recipe.device, inputs, (answer, bundle), self._context.lifetime)
            if private.view(answer.value) == recipe.answer:
                return bundle.payload
        except Error as error:
            why = f"it restarted, and cannot make it again: {error}"
        raise decode_error(self.loader.loss(why, "an open file or a function"))
