from teletensor._wire import worker_pb2 as _worker_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Block(_message.Message):
    __slots__ = ("name", "size", "crc32c", "past_cache")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    CRC32C_FIELD_NUMBER: _ClassVar[int]
    PAST_CACHE_FIELD_NUMBER: _ClassVar[int]
    name: str
    size: int
    crc32c: int
    past_cache: bool
    def __init__(self, name: _Optional[str] = ..., size: _Optional[int] = ..., crc32c: _Optional[int] = ..., past_cache: bool = ...) -> None: ...

class Value(_message.Message):
    __slots__ = ("dtype", "shape", "strides", "offset", "shift", "memory", "data", "block", "lost")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    STRIDES_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SHIFT_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    BLOCK_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    dtype: int
    shape: _containers.RepeatedScalarFieldContainer[int]
    strides: _containers.RepeatedScalarFieldContainer[int]
    offset: int
    shift: int
    memory: int
    data: bytes
    block: str
    lost: str
    def __init__(self, dtype: _Optional[int] = ..., shape: _Optional[_Iterable[int]] = ..., strides: _Optional[_Iterable[int]] = ..., offset: _Optional[int] = ..., shift: _Optional[int] = ..., memory: _Optional[int] = ..., data: _Optional[bytes] = ..., block: _Optional[str] = ..., lost: _Optional[str] = ...) -> None: ...

class Variable(_message.Message):
    __slots__ = ("id", "signature", "device", "declared", "made", "uninitialized", "value", "lost")
    ID_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    DECLARED_FIELD_NUMBER: _ClassVar[int]
    MADE_FIELD_NUMBER: _ClassVar[int]
    UNINITIALIZED_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    id: str
    signature: _worker_pb2.Signature
    device: str
    declared: int
    made: bool
    uninitialized: bool
    value: Value
    lost: _worker_pb2.Error
    def __init__(self, id: _Optional[str] = ..., signature: _Optional[_Union[_worker_pb2.Signature, _Mapping]] = ..., device: _Optional[str] = ..., declared: _Optional[int] = ..., made: bool = ..., uninitialized: bool = ..., value: _Optional[_Union[Value, _Mapping]] = ..., lost: _Optional[_Union[_worker_pb2.Error, _Mapping]] = ...) -> None: ...

class Recipe(_message.Message):
    __slots__ = ("op", "device", "inputs", "answer")
    OP_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    op: str
    device: str
    inputs: _containers.RepeatedScalarFieldContainer[int]
    answer: bytes
    def __init__(self, op: _Optional[str] = ..., device: _Optional[str] = ..., inputs: _Optional[_Iterable[int]] = ..., answer: _Optional[bytes] = ...) -> None: ...

class Slot(_message.Message):
    __slots__ = ("value", "error", "done", "variable", "order", "bundle", "recipe", "lost_payload", "fallback", "restorable", "constant", "number")
    VALUE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    VARIABLE_FIELD_NUMBER: _ClassVar[int]
    ORDER_FIELD_NUMBER: _ClassVar[int]
    BUNDLE_FIELD_NUMBER: _ClassVar[int]
    RECIPE_FIELD_NUMBER: _ClassVar[int]
    LOST_PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    FALLBACK_FIELD_NUMBER: _ClassVar[int]
    RESTORABLE_FIELD_NUMBER: _ClassVar[int]
    CONSTANT_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    value: Value
    error: _worker_pb2.Error
    done: bool
    variable: str
    order: int
    bundle: _containers.RepeatedScalarFieldContainer[int]
    recipe: Recipe
    lost_payload: str
    fallback: int
    restorable: bool
    constant: bytes
    number: int
    def __init__(self, value: _Optional[_Union[Value, _Mapping]] = ..., error: _Optional[_Union[_worker_pb2.Error, _Mapping]] = ..., done: bool = ..., variable: _Optional[str] = ..., order: _Optional[int] = ..., bundle: _Optional[_Iterable[int]] = ..., recipe: _Optional[_Union[Recipe, _Mapping]] = ..., lost_payload: _Optional[str] = ..., fallback: _Optional[int] = ..., restorable: bool = ..., constant: _Optional[bytes] = ..., number: _Optional[int] = ...) -> None: ...

class Order(_message.Message):
    __slots__ = ("anonymous", "last")
    class LastEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    ANONYMOUS_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    anonymous: bool
    last: _containers.ScalarMap[int, int]
    def __init__(self, anonymous: bool = ..., last: _Optional[_Mapping[int, int]] = ...) -> None: ...

class Slots(_message.Message):
    __slots__ = ("slots", "variables", "orders", "count")
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    VARIABLES_FIELD_NUMBER: _ClassVar[int]
    ORDERS_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    slots: _containers.RepeatedCompositeFieldContainer[Slot]
    variables: _containers.RepeatedCompositeFieldContainer[Variable]
    orders: _containers.RepeatedCompositeFieldContainer[Order]
    count: int
    def __init__(self, slots: _Optional[_Iterable[_Union[Slot, _Mapping]]] = ..., variables: _Optional[_Iterable[_Union[Variable, _Mapping]]] = ..., orders: _Optional[_Iterable[_Union[Order, _Mapping]]] = ..., count: _Optional[int] = ...) -> None: ...

class Snapshot(_message.Message):
    __slots__ = ("format", "user", "blocks", "slots", "context", "shared")
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    format: int
    user: str
    blocks: _containers.RepeatedCompositeFieldContainer[Block]
    slots: Slots
    context: Context
    shared: Shared
    def __init__(self, format: _Optional[int] = ..., user: _Optional[str] = ..., blocks: _Optional[_Iterable[_Union[Block, _Mapping]]] = ..., slots: _Optional[_Union[Slots, _Mapping]] = ..., context: _Optional[_Union[Context, _Mapping]] = ..., shared: _Optional[_Union[Shared, _Mapping]] = ...) -> None: ...

class Context(_message.Message):
    __slots__ = ("incarnation", "number", "opened", "gives_way", "devices", "shared_generation", "definitions", "handles", "exports", "refused_uploads", "named_variables", "hidden_state", "executors", "signatures", "sites", "copies", "questions", "timed", "received", "acknowledged", "replies", "untold")
    class HandlesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    class ExportsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: bytes
        def __init__(self, key: _Optional[int] = ..., value: _Optional[bytes] = ...) -> None: ...
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    OPENED_FIELD_NUMBER: _ClassVar[int]
    GIVES_WAY_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    SHARED_GENERATION_FIELD_NUMBER: _ClassVar[int]
    DEFINITIONS_FIELD_NUMBER: _ClassVar[int]
    HANDLES_FIELD_NUMBER: _ClassVar[int]
    EXPORTS_FIELD_NUMBER: _ClassVar[int]
    REFUSED_UPLOADS_FIELD_NUMBER: _ClassVar[int]
    NAMED_VARIABLES_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_STATE_FIELD_NUMBER: _ClassVar[int]
    EXECUTORS_FIELD_NUMBER: _ClassVar[int]
    SIGNATURES_FIELD_NUMBER: _ClassVar[int]
    SITES_FIELD_NUMBER: _ClassVar[int]
    COPIES_FIELD_NUMBER: _ClassVar[int]
    QUESTIONS_FIELD_NUMBER: _ClassVar[int]
    TIMED_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_FIELD_NUMBER: _ClassVar[int]
    ACKNOWLEDGED_FIELD_NUMBER: _ClassVar[int]
    REPLIES_FIELD_NUMBER: _ClassVar[int]
    UNTOLD_FIELD_NUMBER: _ClassVar[int]
    incarnation: int
    number: int
    opened: _worker_pb2.OpenRequest
    gives_way: bool
    devices: _containers.RepeatedScalarFieldContainer[str]
    shared_generation: int
    definitions: _worker_pb2.Batch
    handles: _containers.ScalarMap[int, int]
    exports: _containers.ScalarMap[int, bytes]
    refused_uploads: _containers.RepeatedScalarFieldContainer[int]
    named_variables: _containers.RepeatedCompositeFieldContainer[NamedVariable]
    hidden_state: _containers.RepeatedScalarFieldContainer[bytes]
    executors: _containers.RepeatedCompositeFieldContainer[Executor]
    signatures: _containers.RepeatedCompositeFieldContainer[_worker_pb2.Signature]
    sites: _containers.RepeatedCompositeFieldContainer[_worker_pb2.Site]
    copies: _containers.RepeatedCompositeFieldContainer[Copy]
    questions: _containers.RepeatedCompositeFieldContainer[Question]
    timed: bool
    received: int
    acknowledged: int
    replies: _containers.RepeatedScalarFieldContainer[bytes]
    untold: _worker_pb2.Reply
    def __init__(self, incarnation: _Optional[int] = ..., number: _Optional[int] = ..., opened: _Optional[_Union[_worker_pb2.OpenRequest, _Mapping]] = ..., gives_way: bool = ..., devices: _Optional[_Iterable[str]] = ..., shared_generation: _Optional[int] = ..., definitions: _Optional[_Union[_worker_pb2.Batch, _Mapping]] = ..., handles: _Optional[_Mapping[int, int]] = ..., exports: _Optional[_Mapping[int, bytes]] = ..., refused_uploads: _Optional[_Iterable[int]] = ..., named_variables: _Optional[_Iterable[_Union[NamedVariable, _Mapping]]] = ..., hidden_state: _Optional[_Iterable[bytes]] = ..., executors: _Optional[_Iterable[_Union[Executor, _Mapping]]] = ..., signatures: _Optional[_Iterable[_Union[_worker_pb2.Signature, _Mapping]]] = ..., sites: _Optional[_Iterable[_Union[_worker_pb2.Site, _Mapping]]] = ..., copies: _Optional[_Iterable[_Union[Copy, _Mapping]]] = ..., questions: _Optional[_Iterable[_Union[Question, _Mapping]]] = ..., timed: bool = ..., received: _Optional[int] = ..., acknowledged: _Optional[int] = ..., replies: _Optional[_Iterable[bytes]] = ..., untold: _Optional[_Union[_worker_pb2.Reply, _Mapping]] = ...) -> None: ...

class NamedVariable(_message.Message):
    __slots__ = ("device", "name", "slot")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    device: str
    name: bytes
    slot: int
    def __init__(self, device: _Optional[str] = ..., name: _Optional[bytes] = ..., slot: _Optional[int] = ...) -> None: ...

class Executor(_message.Message):
    __slots__ = ("id", "stop_on_error", "halt", "returned", "retired", "queue", "last_effect", "last_write", "writes")
    ID_FIELD_NUMBER: _ClassVar[int]
    STOP_ON_ERROR_FIELD_NUMBER: _ClassVar[int]
    HALT_FIELD_NUMBER: _ClassVar[int]
    RETURNED_FIELD_NUMBER: _ClassVar[int]
    RETIRED_FIELD_NUMBER: _ClassVar[int]
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    LAST_EFFECT_FIELD_NUMBER: _ClassVar[int]
    LAST_WRITE_FIELD_NUMBER: _ClassVar[int]
    WRITES_FIELD_NUMBER: _ClassVar[int]
    id: int
    stop_on_error: bool
    halt: _worker_pb2.Error
    returned: int
    retired: bool
    queue: _containers.RepeatedCompositeFieldContainer[Step]
    last_effect: int
    last_write: int
    writes: _containers.RepeatedCompositeFieldContainer[Write]
    def __init__(self, id: _Optional[int] = ..., stop_on_error: bool = ..., halt: _Optional[_Union[_worker_pb2.Error, _Mapping]] = ..., returned: _Optional[int] = ..., retired: bool = ..., queue: _Optional[_Iterable[_Union[Step, _Mapping]]] = ..., last_effect: _Optional[int] = ..., last_write: _Optional[int] = ..., writes: _Optional[_Iterable[_Union[Write, _Mapping]]] = ...) -> None: ...

class Step(_message.Message):
    __slots__ = ("ops", "credit", "wait", "clear", "halt")
    OPS_FIELD_NUMBER: _ClassVar[int]
    CREDIT_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    CLEAR_FIELD_NUMBER: _ClassVar[int]
    HALT_FIELD_NUMBER: _ClassVar[int]
    ops: Ops
    credit: int
    wait: int
    clear: bool
    halt: _worker_pb2.Error
    def __init__(self, ops: _Optional[_Union[Ops, _Mapping]] = ..., credit: _Optional[int] = ..., wait: _Optional[int] = ..., clear: bool = ..., halt: _Optional[_Union[_worker_pb2.Error, _Mapping]] = ...) -> None: ...

class Ops(_message.Message):
    __slots__ = ("words",)
    WORDS_FIELD_NUMBER: _ClassVar[int]
    words: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, words: _Optional[_Iterable[int]] = ...) -> None: ...

class Write(_message.Message):
    __slots__ = ("new", "old", "operand", "handle", "began")
    NEW_FIELD_NUMBER: _ClassVar[int]
    OLD_FIELD_NUMBER: _ClassVar[int]
    OPERAND_FIELD_NUMBER: _ClassVar[int]
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    BEGAN_FIELD_NUMBER: _ClassVar[int]
    new: int
    old: int
    operand: int
    handle: int
    began: int
    def __init__(self, new: _Optional[int] = ..., old: _Optional[int] = ..., operand: _Optional[int] = ..., handle: _Optional[int] = ..., began: _Optional[int] = ...) -> None: ...

class Copy(_message.Message):
    __slots__ = ("opcode", "id", "failed", "imports", "own", "offer", "part")
    class Import(_message.Message):
        __slots__ = ("handle", "slot", "ticket")
        HANDLE_FIELD_NUMBER: _ClassVar[int]
        SLOT_FIELD_NUMBER: _ClassVar[int]
        TICKET_FIELD_NUMBER: _ClassVar[int]
        handle: int
        slot: int
        ticket: _worker_pb2.Ticket
        def __init__(self, handle: _Optional[int] = ..., slot: _Optional[int] = ..., ticket: _Optional[_Union[_worker_pb2.Ticket, _Mapping]] = ...) -> None: ...
    OPCODE_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    FAILED_FIELD_NUMBER: _ClassVar[int]
    IMPORTS_FIELD_NUMBER: _ClassVar[int]
    OWN_FIELD_NUMBER: _ClassVar[int]
    OFFER_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    opcode: _worker_pb2.Opcode
    id: int
    failed: bool
    imports: _containers.RepeatedCompositeFieldContainer[Copy.Import]
    own: int
    offer: int
    part: _worker_pb2.Part
    def __init__(self, opcode: _Optional[_Union[_worker_pb2.Opcode, str]] = ..., id: _Optional[int] = ..., failed: bool = ..., imports: _Optional[_Iterable[_Union[Copy.Import, _Mapping]]] = ..., own: _Optional[int] = ..., offer: _Optional[int] = ..., part: _Optional[_Union[_worker_pb2.Part, _Mapping]] = ...) -> None: ...

class Question(_message.Message):
    __slots__ = ("opcode", "request", "slot", "executor", "task")
    OPCODE_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    EXECUTOR_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    opcode: _worker_pb2.Opcode
    request: int
    slot: int
    executor: int
    task: _worker_pb2.GraphTask
    def __init__(self, opcode: _Optional[_Union[_worker_pb2.Opcode, str]] = ..., request: _Optional[int] = ..., slot: _Optional[int] = ..., executor: _Optional[int] = ..., task: _Optional[_Union[_worker_pb2.GraphTask, _Mapping]] = ...) -> None: ...

class OpKey(_message.Message):
    __slots__ = ("context", "op")
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    OP_FIELD_NUMBER: _ClassVar[int]
    context: str
    op: int
    def __init__(self, context: _Optional[str] = ..., op: _Optional[int] = ...) -> None: ...

class Shared(_message.Message):
    __slots__ = ("clock", "published", "values", "queues", "through")
    class Item(_message.Message):
        __slots__ = ("description", "slots", "expires")
        DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
        SLOTS_FIELD_NUMBER: _ClassVar[int]
        EXPIRES_FIELD_NUMBER: _ClassVar[int]
        description: str
        slots: _containers.RepeatedScalarFieldContainer[int]
        expires: float
        def __init__(self, description: _Optional[str] = ..., slots: _Optional[_Iterable[int]] = ..., expires: _Optional[float] = ...) -> None: ...
    class Queue(_message.Message):
        __slots__ = ("capacity", "items", "clients", "closed")
        CAPACITY_FIELD_NUMBER: _ClassVar[int]
        ITEMS_FIELD_NUMBER: _ClassVar[int]
        CLIENTS_FIELD_NUMBER: _ClassVar[int]
        CLOSED_FIELD_NUMBER: _ClassVar[int]
        capacity: int
        items: _containers.RepeatedCompositeFieldContainer[Shared.Item]
        clients: _containers.RepeatedScalarFieldContainer[str]
        closed: bool
        def __init__(self, capacity: _Optional[int] = ..., items: _Optional[_Iterable[_Union[Shared.Item, _Mapping]]] = ..., clients: _Optional[_Iterable[str]] = ..., closed: bool = ...) -> None: ...
    class PublishedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Shared.Item
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Shared.Item, _Mapping]] = ...) -> None: ...
    class ValuesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Shared.Item
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Shared.Item, _Mapping]] = ...) -> None: ...
    class QueuesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Shared.Queue
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Shared.Queue, _Mapping]] = ...) -> None: ...
    CLOCK_FIELD_NUMBER: _ClassVar[int]
    PUBLISHED_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    QUEUES_FIELD_NUMBER: _ClassVar[int]
    THROUGH_FIELD_NUMBER: _ClassVar[int]
    clock: float
    published: _containers.MessageMap[str, Shared.Item]
    values: _containers.MessageMap[str, Shared.Item]
    queues: _containers.MessageMap[str, Shared.Queue]
    through: _containers.RepeatedCompositeFieldContainer[OpKey]
    def __init__(self, clock: _Optional[float] = ..., published: _Optional[_Mapping[str, Shared.Item]] = ..., values: _Optional[_Mapping[str, Shared.Item]] = ..., queues: _Optional[_Mapping[str, Shared.Queue]] = ..., through: _Optional[_Iterable[_Union[OpKey, _Mapping]]] = ...) -> None: ...

class Record(_message.Message):
    __slots__ = ("blocks", "slots", "batch", "reply", "upload", "imported", "outcome", "cancel", "interruption", "ended", "turn")
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    REPLY_FIELD_NUMBER: _ClassVar[int]
    UPLOAD_FIELD_NUMBER: _ClassVar[int]
    IMPORTED_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    INTERRUPTION_FIELD_NUMBER: _ClassVar[int]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    TURN_FIELD_NUMBER: _ClassVar[int]
    blocks: _containers.RepeatedCompositeFieldContainer[Block]
    slots: Slots
    batch: bytes
    reply: bytes
    upload: Arrival
    imported: Arrival
    outcome: Outcome
    cancel: Cancel
    interruption: Interruption
    ended: str
    turn: Turn
    def __init__(self, blocks: _Optional[_Iterable[_Union[Block, _Mapping]]] = ..., slots: _Optional[_Union[Slots, _Mapping]] = ..., batch: _Optional[bytes] = ..., reply: _Optional[bytes] = ..., upload: _Optional[_Union[Arrival, _Mapping]] = ..., imported: _Optional[_Union[Arrival, _Mapping]] = ..., outcome: _Optional[_Union[Outcome, _Mapping]] = ..., cancel: _Optional[_Union[Cancel, _Mapping]] = ..., interruption: _Optional[_Union[Interruption, _Mapping]] = ..., ended: _Optional[str] = ..., turn: _Optional[_Union[Turn, _Mapping]] = ...) -> None: ...

class Arrival(_message.Message):
    __slots__ = ("handle", "slots")
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    handle: int
    slots: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, handle: _Optional[int] = ..., slots: _Optional[_Iterable[int]] = ...) -> None: ...

class Outcome(_message.Message):
    __slots__ = ("op", "outputs", "error", "cancelled", "repeat")
    OP_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    CANCELLED_FIELD_NUMBER: _ClassVar[int]
    REPEAT_FIELD_NUMBER: _ClassVar[int]
    op: int
    outputs: _containers.RepeatedScalarFieldContainer[int]
    error: _worker_pb2.Error
    cancelled: bool
    repeat: bool
    def __init__(self, op: _Optional[int] = ..., outputs: _Optional[_Iterable[int]] = ..., error: _Optional[_Union[_worker_pb2.Error, _Mapping]] = ..., cancelled: bool = ..., repeat: bool = ...) -> None: ...

class Cancel(_message.Message):
    __slots__ = ("executor", "dropped", "running")
    EXECUTOR_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    executor: int
    dropped: _containers.RepeatedScalarFieldContainer[int]
    running: int
    def __init__(self, executor: _Optional[int] = ..., dropped: _Optional[_Iterable[int]] = ..., running: _Optional[int] = ...) -> None: ...

class Interruption(_message.Message):
    __slots__ = ("op", "alone", "crowded")
    OP_FIELD_NUMBER: _ClassVar[int]
    ALONE_FIELD_NUMBER: _ClassVar[int]
    CROWDED_FIELD_NUMBER: _ClassVar[int]
    op: int
    alone: bool
    crowded: bool
    def __init__(self, op: _Optional[int] = ..., alone: bool = ..., crowded: bool = ...) -> None: ...

class Turn(_message.Message):
    __slots__ = ("op", "clock", "call", "variables", "barrier", "dropped_queue")
    class Call(_message.Message):
        __slots__ = ("verb", "request", "tensors")
        VERB_FIELD_NUMBER: _ClassVar[int]
        REQUEST_FIELD_NUMBER: _ClassVar[int]
        TENSORS_FIELD_NUMBER: _ClassVar[int]
        verb: str
        request: str
        tensors: int
        def __init__(self, verb: _Optional[str] = ..., request: _Optional[str] = ..., tensors: _Optional[int] = ...) -> None: ...
    class Access(_message.Message):
        __slots__ = ("updated",)
        UPDATED_FIELD_NUMBER: _ClassVar[int]
        updated: _containers.RepeatedScalarFieldContainer[str]
        def __init__(self, updated: _Optional[_Iterable[str]] = ...) -> None: ...
    class Opening(_message.Message):
        __slots__ = ("through",)
        THROUGH_FIELD_NUMBER: _ClassVar[int]
        through: _containers.RepeatedCompositeFieldContainer[OpKey]
        def __init__(self, through: _Optional[_Iterable[_Union[OpKey, _Mapping]]] = ...) -> None: ...
    OP_FIELD_NUMBER: _ClassVar[int]
    CLOCK_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    VARIABLES_FIELD_NUMBER: _ClassVar[int]
    BARRIER_FIELD_NUMBER: _ClassVar[int]
    DROPPED_QUEUE_FIELD_NUMBER: _ClassVar[int]
    op: OpKey
    clock: float
    call: Turn.Call
    variables: Turn.Access
    barrier: Turn.Opening
    dropped_queue: str
    def __init__(self, op: _Optional[_Union[OpKey, _Mapping]] = ..., clock: _Optional[float] = ..., call: _Optional[_Union[Turn.Call, _Mapping]] = ..., variables: _Optional[_Union[Turn.Access, _Mapping]] = ..., barrier: _Optional[_Union[Turn.Opening, _Mapping]] = ..., dropped_queue: _Optional[str] = ...) -> None: ...
