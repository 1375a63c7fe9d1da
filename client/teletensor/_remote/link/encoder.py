"""Packs what the program queued into batches."""

import itertools
from dataclasses import dataclass
from types import CodeType
from typing import Any, Protocol

from teletensor._core.signature import Signature
from teletensor._wire import worker_pb2 as pb
from teletensor._wire.errors import wire_text
from teletensor._wire.protocol import MESSAGE_TARGET_BYTES

# Past these, both ends forget all definitions, so that a long program's memory stays flat.
_MAX_DEFINITIONS = 8192
_MAX_DEFINITION_BYTES = 16 << 20
_MAX_WORDS = MESSAGE_TARGET_BYTES // 8
_NO_BATCH = pb.Batch()


class Selectable(Protocol):
    id: int
    stop_on_error: bool


@dataclass(slots=True)
class Instruction:
    """Anything but an op. The index of `value`, `ticket` or `task` becomes its last operand."""

    opcode: int
    operands: tuple[int, ...]
    selection: tuple[Selectable, int] | None = None  # Executor and device.
    value: pb.Value | None = None
    ticket: pb.Ticket | None = None
    task: pb.GraphTask | None = None


# Executor, device, signature, code and offset of the call, id, inputs' refs.
Op = tuple[Selectable, int, Signature, CodeType, int, int, list[Any]]
# An int or a signature is freed, a list belongs together, and None only wakes the sender.
Item = Op | Instruction | list[Instruction] | int | Signature | None


class Encoder:
    """Numbers signatures, call sites and constants, and sends each once."""

    def __init__(self) -> None:
        self._signatures: dict[Signature, int] = {}
        # By the code's id, since its hash is slow. Holding the code keeps the id its own.
        self._sites: dict[tuple[int, int], int] = {}
        self._codes: list[CodeType] = []
        self._constants: dict[tuple[int, tuple[int, ...], bytes], int] = {}
        self._signature_ids = itertools.count(1)
        self._defined_bytes = 0
        self._batch = _NO_BATCH
        self._size = 0

    def encode(self, items: list[Item]) -> list[pb.Batch]:
        batches = []
        remaining = iter(items)
        more = any(each is not None for each in items)
        while more:
            self._start_batch()
            more = self._fill(remaining)
            batches.append(self._batch)
        self._batch = _NO_BATCH
        return batches

    def _start_batch(self) -> None:
        self._batch, self._size = pb.Batch(), 0
        most = max(len(self._signatures), len(self._sites), len(self._constants))
        if most > _MAX_DEFINITIONS or self._defined_bytes > _MAX_DEFINITION_BYTES:
            self._batch.forget = True
            self._defined_bytes = 0
            for table in (self._signatures, self._sites, self._codes, self._constants):
                table.clear()

    def _fill(self, items: Any) -> bool:
        """Returns whether it stopped because the batch is full."""
        signatures, sites = self._signatures, self._sites
        code: list[int] = []
        frees: list[int] = []
        selected_lane, selected_device = None, 0
        full = False
        for item in items:
            if type(item) is int:
                frees.append(item)
                continue
            if type(item) is tuple:
                lane, device, signature, caller, offset, op_id, refs = item
                if lane is not selected_lane or device != selected_device:
                    selected_lane, selected_device = lane, device
                    code += (-pb.SELECT, lane.id, int(lane.stop_on_error), device)
                code += (
                    signatures.get(signature) or self._define_signature(signature),
                    sites.get((id(caller), offset)) or self._define_site(caller, offset),
                    op_id,
                )
                for ref in refs:
                    code.append(ref if type(ref) is int else self._constant(ref))
            elif type(item) is Signature:
                if item in signatures:
                    self._batch.dropped_signatures.append(signatures.pop(item))
            elif item is not None:
                for instruction in item if type(item) is list else (item,):
                    if instruction.selection is not None:
                        selected_lane, selected_device = lane, device = instruction.selection
                        code += (-pb.SELECT, lane.id, int(lane.stop_on_error), device)
                    code += self._words(instruction)
            if self._size >= MESSAGE_TARGET_BYTES or len(code) >= _MAX_WORDS:
                full = True
                break
        self._batch.code.extend(code)
        self._batch.frees.extend(frees)
        return full

    def _words(self, instruction: Instruction) -> list[int]:
        words = [-instruction.opcode, *instruction.operands]
        if instruction.value is None and instruction.ticket is None and instruction.task is None:
            return words
        batch = self._batch
        payloads: Any = (instruction.value, instruction.ticket, instruction.task)
        tables: Any = (batch.values, batch.tickets, batch.tasks)
        for payload, table in zip(payloads, tables, strict=True):
            if payload is not None:
                words.append(len(table))
                table.append(payload)
                self._size += payload.ByteSize()
        return words

    def _count(self, size: int) -> None:
        self._size += size
        self._defined_bytes += size

    def _define_signature(self, signature: Signature) -> int:
        number = self._signatures[signature] = next(self._signature_ids)
        self._batch.signatures.append(signature.message)
        self._batch.signatures[-1].id = number
        self._count(signature.message.ByteSize())
        return number

    def _define_site(self, caller: CodeType, offset: int) -> int:
        number = self._sites[id(caller), offset] = len(self._sites) + 1
        self._codes.append(caller)
        line = next((line for start, end, line in caller.co_lines() if start <= offset < end), 0)
        file, function = wire_text(caller.co_filename), wire_text(caller.co_name)
        self._batch.sites.add(id=number, file=file, line=line or 0, function=function)
        return number

    def _constant(self, key: tuple[int, tuple[int, ...], bytes]) -> int:
        number = self._constants.get(key)
        if number is None:
            number = self._constants[key] = len(self._constants) + 1
            dtype, shape, data = key
            self._batch.constants.add(
                id=number, value=pb.Value(dtype=dtype, shape=shape, data=data)
            )
            self._count(len(data))
        return -number
