"""Packs what the program posted into batches."""

import itertools
from collections.abc import Iterator
from types import CodeType
from typing import Any

from teletensor._core.signature import Signature
from teletensor._remote.link.items import Instruction, Item, Op, Route
from teletensor._remote.link.lane import Lane
from teletensor._wire import worker_pb2 as pb
from teletensor._wire.errors import wire_text
from teletensor._wire.protocol import MESSAGE_TARGET_BYTES

# Past these, both ends forget all definitions, so that a long program's memory stays flat.
_MAX_DEFINITIONS = 8192
_MAX_DEFINITION_BYTES = 16 << 20
_NO_BATCH = pb.Batch()


class Encoder:
    """Writes the batches of one context. It is the `BatchWriter` that instructions are given.

    It numbers signatures, call sites, constants and routes, and sends each once. It also notes the
    credit and the requests that go into batches, which are what a loss of the context would take.
    """

    def __init__(self, target_bytes: int = MESSAGE_TARGET_BYTES) -> None:
        self._target_bytes = target_bytes  # A batch is closed once it passes this size.
        self.unanswered: set[int] = set()  # The link removes each request as its answer comes.
        self._signatures: dict[Signature, int] = {}
        # By the code's id, since its hash is slow. Holding the code keeps the id its own.
        self._sites: dict[tuple[int, int], int] = {}
        self._codes: list[CodeType] = []
        self._constants: dict[tuple[int, tuple[int, ...], bytes], int] = {}
        self._routes: dict[Route, int] = {}
        self._signature_ids = itertools.count(1)
        self._defined_bytes = 0
        # The batch that is being filled.
        self._batch = _NO_BATCH
        self._words: list[int] = []
        self._size = 0
        self._selected: tuple[Lane | None, int] = (None, 0)

    def encode(self, items: list[Item]) -> list[pb.Batch]:
        """The batches that hold `items`, which is one unless they are very large."""
        batches = []
        remaining, more = iter(items), bool(items)
        while more:
            self._start_batch()
            more = self._fill(remaining)
            batches.append(self._batch)
            self._batch, self._words, self._selected = _NO_BATCH, [], (None, 0)
        return batches

    def write(self, opcode: int, *operands: int) -> None:
        self._words += (-opcode, *operands)

    def ask(self, opcode: int, request: int, subject: int) -> None:
        self._words += (-opcode, request, subject)
        self.unanswered.add(request)

    def spend(self, lane: Lane, device: int, credit: int) -> None:
        self._select(lane, device)
        if credit:
            self._words += (-pb.SPEND, credit)
            lane.sent += credit

    def attach(self, payload: pb.Value | pb.Ticket | pb.GraphTask) -> int:
        batch = self._batch
        tables: dict[type, Any] = {
            pb.Value: batch.values,
            pb.Ticket: batch.tickets,
            pb.GraphTask: batch.tasks,
        }
        table = tables[type(payload)]
        table.append(payload)
        self._size += payload.ByteSize()
        return len(table) - 1

    def drop(self, signature: Signature) -> None:
        if signature in self._signatures:
            self._batch.dropped_signatures.append(self._signatures.pop(signature))

    def route(self, route: Route) -> int:
        if (number := self._routes.get(route)) is None:
            number = self._routes[route] = len(self._routes) + 1
            self._count_definition(
                self._batch.routes.add(id=number, sources=route.sources).ByteSize()
            )
        return number

    def prepare(self, op: Op, credit: int) -> tuple[int, int, int]:
        if self._selected != (op.lane, op.device):
            self._select(op.lane, op.device)
        op.lane.sent += credit
        signature = self._signatures.get(op.signature) or self._define_signature(op.signature)
        site = self._sites.get((id(op.code), op.offset)) or self._define_site(op)
        if type(last := op.refs[-1]) is int:
            return signature, site, 0
        return signature, site, -(self._constants.get(last) or self._define_constant(last))

    def _start_batch(self) -> None:
        self._batch, self._size = pb.Batch(), 0
        most = max(len(self._signatures), len(self._sites), len(self._constants), len(self._routes))
        if most > _MAX_DEFINITIONS or self._defined_bytes > _MAX_DEFINITION_BYTES:
            self._batch.forget = True
            self._defined_bytes = 0
            for table in (
                self._signatures,
                self._sites,
                self._codes,
                self._constants,
                self._routes,
            ):
                table.clear()

    def _fill(self, items: Iterator[Item]) -> bool:
        """Adds items to the batch. Returns whether it stopped because that is full."""
        signatures, sites, words = self._signatures, self._sites, self._words
        constants = self._constants
        frees: list[int] = []
        selected_lane, selected_device = self._selected
        is_full, target_bytes, max_words = False, self._target_bytes, self._target_bytes // 8
        for item in items:
            if type(item) is int:
                frees.append(item)
                continue
            if type(item) is Op:
                lane = item.lane
                if lane is not selected_lane or item.device != selected_device:
                    selected_lane, selected_device = self._select(lane, item.device)
                lane.sent += 1
                words += (
                    signatures.get(item.signature) or self._define_signature(item.signature),
                    sites.get((id(item.code), item.offset)) or self._define_site(item),
                    item.id,
                )
                for ref in item.refs:
                    if type(ref) is not int:
                        ref = constants.get(ref) or self._define_constant(ref)
                    words.append(ref)
            else:
                assert isinstance(item, Instruction)
                item.encode(self)
                selected_lane, selected_device = self._selected
            if self._size >= target_bytes or len(words) >= max_words:
                is_full = True
                break
        self._batch.code.extend(words)
        self._batch.frees.extend(frees)
        return is_full

    def _select(self, lane: Lane, device: int) -> tuple[Lane, int]:
        self._words += (-pb.SELECT, lane.id, int(lane.stop_on_error), device)
        self._selected = selected = lane, device
        return selected

    def _count_definition(self, size: int) -> None:
        self._size += size
        self._defined_bytes += size

    def _define_signature(self, signature: Signature) -> int:
        number = self._signatures[signature] = next(self._signature_ids)
        self._batch.signatures.append(signature.message)
        self._batch.signatures[-1].id = number
        self._count_definition(signature.message.ByteSize())
        return number

    def _define_site(self, op: Op) -> int:
        caller, offset = op.code, op.offset
        number = self._sites[id(caller), offset] = len(self._sites) + 1
        self._codes.append(caller)
        line = next((line for start, end, line in caller.co_lines() if start <= offset < end), 0)
        file, function = wire_text(caller.co_filename), wire_text(caller.co_name)
        self._batch.sites.add(id=number, file=file, line=line or 0, function=function)
        return number

    def _define_constant(self, key: tuple[int, tuple[int, ...], bytes]) -> int:
        """Returns the word for a new constant, which is its number negated. `key` is its `ref`."""
        dtype, shape, data = key
        number = len(self._constants) + 1
        self._constants[key] = -number
        self._batch.constants.add(id=number, value=pb.Value(dtype=dtype, shape=shape, data=data))
        self._count_definition(len(data))
        return -number
