from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Opcode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    OPCODE_UNSPECIFIED: _ClassVar[Opcode]
    SELECT: _ClassVar[Opcode]
    PUT: _ClassVar[Opcode]
    SPEND: _ClassVar[Opcode]
    EXPORT: _ClassVar[Opcode]
    IMPORT: _ClassVar[Opcode]
    CANCEL: _ClassVar[Opcode]
    CLEAR: _ClassVar[Opcode]
    FETCH: _ClassVar[Opcode]
    DESCRIBE: _ClassVar[Opcode]
    SUMMARIZE: _ClassVar[Opcode]
    WAIT: _ClassVar[Opcode]
    SETTLE: _ClassVar[Opcode]
    ANALYZE: _ClassVar[Opcode]
    PROFILE: _ClassVar[Opcode]
    FINISH: _ClassVar[Opcode]
    HALT: _ClassVar[Opcode]
    REDIRECT: _ClassVar[Opcode]
    REPLACE: _ClassVar[Opcode]
    RESTORE: _ClassVar[Opcode]
    OFFER: _ClassVar[Opcode]
    RECEIVE: _ClassVar[Opcode]
    COLLECT: _ClassVar[Opcode]
    ABANDON: _ClassVar[Opcode]
    ACTIVITY: _ClassVar[Opcode]
OPCODE_UNSPECIFIED: Opcode
SELECT: Opcode
PUT: Opcode
SPEND: Opcode
EXPORT: Opcode
IMPORT: Opcode
CANCEL: Opcode
CLEAR: Opcode
FETCH: Opcode
DESCRIBE: Opcode
SUMMARIZE: Opcode
WAIT: Opcode
SETTLE: Opcode
ANALYZE: Opcode
PROFILE: Opcode
FINISH: Opcode
HALT: Opcode
REDIRECT: Opcode
REPLACE: Opcode
RESTORE: Opcode
OFFER: Opcode
RECEIVE: Opcode
COLLECT: Opcode
ABANDON: Opcode
ACTIVITY: Opcode

class OpenRequest(_message.Message):
    __slots__ = ("min_version", "max_version", "key", "lease_seconds", "address_space", "address", "known_catalogs", "peer_ca", "release", "client", "compile")
    MIN_VERSION_FIELD_NUMBER: _ClassVar[int]
    MAX_VERSION_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    LEASE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_SPACE_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    KNOWN_CATALOGS_FIELD_NUMBER: _ClassVar[int]
    PEER_CA_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    COMPILE_FIELD_NUMBER: _ClassVar[int]
    min_version: int
    max_version: int
    key: bytes
    lease_seconds: float
    address_space: str
    address: str
    known_catalogs: _containers.RepeatedScalarFieldContainer[str]
    peer_ca: bytes
    release: str
    client: str
    compile: bool
    def __init__(self, min_version: _Optional[int] = ..., max_version: _Optional[int] = ..., key: _Optional[bytes] = ..., lease_seconds: _Optional[float] = ..., address_space: _Optional[str] = ..., address: _Optional[str] = ..., known_catalogs: _Optional[_Iterable[str]] = ..., peer_ca: _Optional[bytes] = ..., release: _Optional[str] = ..., client: _Optional[str] = ..., compile: bool = ...) -> None: ...

class OpenReply(_message.Message):
    __slots__ = ("version", "incarnation", "context", "lease_seconds", "devices", "advertised_address", "credit", "catalog_hash", "catalog", "error", "give_way_seconds", "memory_limit", "machine", "listen")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    LEASE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    ADVERTISED_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    CREDIT_FIELD_NUMBER: _ClassVar[int]
    CATALOG_HASH_FIELD_NUMBER: _ClassVar[int]
    CATALOG_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    GIVE_WAY_SECONDS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_LIMIT_FIELD_NUMBER: _ClassVar[int]
    MACHINE_FIELD_NUMBER: _ClassVar[int]
    LISTEN_FIELD_NUMBER: _ClassVar[int]
    version: int
    incarnation: int
    context: int
    lease_seconds: float
    devices: _containers.RepeatedScalarFieldContainer[str]
    advertised_address: str
    credit: int
    catalog_hash: str
    catalog: bytes
    error: Error
    give_way_seconds: float
    memory_limit: int
    machine: str
    listen: str
    def __init__(self, version: _Optional[int] = ..., incarnation: _Optional[int] = ..., context: _Optional[int] = ..., lease_seconds: _Optional[float] = ..., devices: _Optional[_Iterable[str]] = ..., advertised_address: _Optional[str] = ..., credit: _Optional[int] = ..., catalog_hash: _Optional[str] = ..., catalog: _Optional[bytes] = ..., error: _Optional[_Union[Error, _Mapping]] = ..., give_way_seconds: _Optional[float] = ..., memory_limit: _Optional[int] = ..., machine: _Optional[str] = ..., listen: _Optional[str] = ...) -> None: ...

class ContextKey(_message.Message):
    __slots__ = ("incarnation", "key")
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    incarnation: int
    key: bytes
    def __init__(self, incarnation: _Optional[int] = ..., key: _Optional[bytes] = ...) -> None: ...

class CloseReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StatusReply(_message.Message):
    __slots__ = ("pid", "contexts", "live_tensors", "live_bytes", "devices", "release", "tensorflow", "uptime_seconds", "functions", "context_list", "max_memory", "restarts", "fused_ops", "failed_fusions", "machine", "listen", "gpus", "gpu_problem", "tf32", "state")
    PID_FIELD_NUMBER: _ClassVar[int]
    CONTEXTS_FIELD_NUMBER: _ClassVar[int]
    LIVE_TENSORS_FIELD_NUMBER: _ClassVar[int]
    LIVE_BYTES_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    TENSORFLOW_FIELD_NUMBER: _ClassVar[int]
    UPTIME_SECONDS_FIELD_NUMBER: _ClassVar[int]
    FUNCTIONS_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_LIST_FIELD_NUMBER: _ClassVar[int]
    MAX_MEMORY_FIELD_NUMBER: _ClassVar[int]
    RESTARTS_FIELD_NUMBER: _ClassVar[int]
    FUSED_OPS_FIELD_NUMBER: _ClassVar[int]
    FAILED_FUSIONS_FIELD_NUMBER: _ClassVar[int]
    MACHINE_FIELD_NUMBER: _ClassVar[int]
    LISTEN_FIELD_NUMBER: _ClassVar[int]
    GPUS_FIELD_NUMBER: _ClassVar[int]
    GPU_PROBLEM_FIELD_NUMBER: _ClassVar[int]
    TF32_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    pid: int
    contexts: int
    live_tensors: int
    live_bytes: int
    devices: _containers.RepeatedScalarFieldContainer[str]
    release: str
    tensorflow: str
    uptime_seconds: float
    functions: int
    context_list: _containers.RepeatedCompositeFieldContainer[ContextStatus]
    max_memory: int
    restarts: int
    fused_ops: int
    failed_fusions: int
    machine: str
    listen: str
    gpus: _containers.RepeatedCompositeFieldContainer[GpuStatus]
    gpu_problem: str
    tf32: bool
    state: StateStatus
    def __init__(self, pid: _Optional[int] = ..., contexts: _Optional[int] = ..., live_tensors: _Optional[int] = ..., live_bytes: _Optional[int] = ..., devices: _Optional[_Iterable[str]] = ..., release: _Optional[str] = ..., tensorflow: _Optional[str] = ..., uptime_seconds: _Optional[float] = ..., functions: _Optional[int] = ..., context_list: _Optional[_Iterable[_Union[ContextStatus, _Mapping]]] = ..., max_memory: _Optional[int] = ..., restarts: _Optional[int] = ..., fused_ops: _Optional[int] = ..., failed_fusions: _Optional[int] = ..., machine: _Optional[str] = ..., listen: _Optional[str] = ..., gpus: _Optional[_Iterable[_Union[GpuStatus, _Mapping]]] = ..., gpu_problem: _Optional[str] = ..., tf32: bool = ..., state: _Optional[_Union[StateStatus, _Mapping]] = ...) -> None: ...

class StateStatus(_message.Message):
    __slots__ = ("spilled_bytes", "disk_bytes", "max_disk", "snapshot_age_seconds", "recovering", "problem", "problem_age_seconds")
    SPILLED_BYTES_FIELD_NUMBER: _ClassVar[int]
    DISK_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_DISK_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RECOVERING_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    spilled_bytes: int
    disk_bytes: int
    max_disk: int
    snapshot_age_seconds: float
    recovering: bool
    problem: str
    problem_age_seconds: float
    def __init__(self, spilled_bytes: _Optional[int] = ..., disk_bytes: _Optional[int] = ..., max_disk: _Optional[int] = ..., snapshot_age_seconds: _Optional[float] = ..., recovering: bool = ..., problem: _Optional[str] = ..., problem_age_seconds: _Optional[float] = ...) -> None: ...

class GpuStatus(_message.Message):
    __slots__ = ("device", "model", "used_bytes", "limit")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    device: str
    model: str
    used_bytes: int
    limit: int
    def __init__(self, device: _Optional[str] = ..., model: _Optional[str] = ..., used_bytes: _Optional[int] = ..., limit: _Optional[int] = ...) -> None: ...

class ContextStatus(_message.Message):
    __slots__ = ("context", "user", "client", "live_tensors", "live_bytes", "connected", "silent_seconds", "path", "spilled_bytes")
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    LIVE_TENSORS_FIELD_NUMBER: _ClassVar[int]
    LIVE_BYTES_FIELD_NUMBER: _ClassVar[int]
    CONNECTED_FIELD_NUMBER: _ClassVar[int]
    SILENT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    SPILLED_BYTES_FIELD_NUMBER: _ClassVar[int]
    context: int
    user: str
    client: str
    live_tensors: int
    live_bytes: int
    connected: bool
    silent_seconds: float
    path: str
    spilled_bytes: int
    def __init__(self, context: _Optional[int] = ..., user: _Optional[str] = ..., client: _Optional[str] = ..., live_tensors: _Optional[int] = ..., live_bytes: _Optional[int] = ..., connected: bool = ..., silent_seconds: _Optional[float] = ..., path: _Optional[str] = ..., spilled_bytes: _Optional[int] = ...) -> None: ...

class EvictRequest(_message.Message):
    __slots__ = ("contexts", "user", "silent_seconds", "connected")
    CONTEXTS_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    SILENT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CONNECTED_FIELD_NUMBER: _ClassVar[int]
    contexts: _containers.RepeatedScalarFieldContainer[int]
    user: str
    silent_seconds: float
    connected: bool
    def __init__(self, contexts: _Optional[_Iterable[int]] = ..., user: _Optional[str] = ..., silent_seconds: _Optional[float] = ..., connected: bool = ...) -> None: ...

class EvictReply(_message.Message):
    __slots__ = ("evicted",)
    EVICTED_FIELD_NUMBER: _ClassVar[int]
    evicted: _containers.RepeatedCompositeFieldContainer[ContextStatus]
    def __init__(self, evicted: _Optional[_Iterable[_Union[ContextStatus, _Mapping]]] = ...) -> None: ...

class Value(_message.Message):
    __slots__ = ("dtype", "shape", "data", "bulk_size", "summary", "error")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    BULK_SIZE_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    dtype: int
    shape: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    bulk_size: int
    summary: str
    error: Error
    def __init__(self, dtype: _Optional[int] = ..., shape: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ..., bulk_size: _Optional[int] = ..., summary: _Optional[str] = ..., error: _Optional[_Union[Error, _Mapping]] = ...) -> None: ...

class Error(_message.Message):
    __slots__ = ("code", "message", "kind", "origin", "op", "inputs", "device", "address", "site")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        KIND_PLAIN: _ClassVar[Error.Kind]
        KIND_WORKER_UNREACHABLE: _ClassVar[Error.Kind]
        KIND_WORKER_LOST: _ClassVar[Error.Kind]
    KIND_PLAIN: Error.Kind
    KIND_WORKER_UNREACHABLE: Error.Kind
    KIND_WORKER_LOST: Error.Kind
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    OP_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    SITE_FIELD_NUMBER: _ClassVar[int]
    code: int
    message: str
    kind: Error.Kind
    origin: int
    op: str
    inputs: _containers.RepeatedScalarFieldContainer[str]
    device: str
    address: str
    site: Site
    def __init__(self, code: _Optional[int] = ..., message: _Optional[str] = ..., kind: _Optional[_Union[Error.Kind, str]] = ..., origin: _Optional[int] = ..., op: _Optional[str] = ..., inputs: _Optional[_Iterable[str]] = ..., device: _Optional[str] = ..., address: _Optional[str] = ..., site: _Optional[_Union[Site, _Mapping]] = ...) -> None: ...

class Batch(_message.Message):
    __slots__ = ("number", "ack", "attach", "forget", "signatures", "sites", "constants", "code", "frees", "values", "tickets", "tasks", "dropped_signatures", "losses", "routes")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    ACK_FIELD_NUMBER: _ClassVar[int]
    ATTACH_FIELD_NUMBER: _ClassVar[int]
    FORGET_FIELD_NUMBER: _ClassVar[int]
    SIGNATURES_FIELD_NUMBER: _ClassVar[int]
    SITES_FIELD_NUMBER: _ClassVar[int]
    CONSTANTS_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    FREES_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    TICKETS_FIELD_NUMBER: _ClassVar[int]
    TASKS_FIELD_NUMBER: _ClassVar[int]
    DROPPED_SIGNATURES_FIELD_NUMBER: _ClassVar[int]
    LOSSES_FIELD_NUMBER: _ClassVar[int]
    ROUTES_FIELD_NUMBER: _ClassVar[int]
    number: int
    ack: int
    attach: Attach
    forget: bool
    signatures: _containers.RepeatedCompositeFieldContainer[Signature]
    sites: _containers.RepeatedCompositeFieldContainer[Site]
    constants: _containers.RepeatedCompositeFieldContainer[Constant]
    code: _containers.RepeatedScalarFieldContainer[int]
    frees: _containers.RepeatedScalarFieldContainer[int]
    values: _containers.RepeatedCompositeFieldContainer[Value]
    tickets: _containers.RepeatedCompositeFieldContainer[Ticket]
    tasks: _containers.RepeatedCompositeFieldContainer[GraphTask]
    dropped_signatures: _containers.RepeatedScalarFieldContainer[int]
    losses: _containers.RepeatedCompositeFieldContainer[Loss]
    routes: _containers.RepeatedCompositeFieldContainer[Route]
    def __init__(self, number: _Optional[int] = ..., ack: _Optional[int] = ..., attach: _Optional[_Union[Attach, _Mapping]] = ..., forget: bool = ..., signatures: _Optional[_Iterable[_Union[Signature, _Mapping]]] = ..., sites: _Optional[_Iterable[_Union[Site, _Mapping]]] = ..., constants: _Optional[_Iterable[_Union[Constant, _Mapping]]] = ..., code: _Optional[_Iterable[int]] = ..., frees: _Optional[_Iterable[int]] = ..., values: _Optional[_Iterable[_Union[Value, _Mapping]]] = ..., tickets: _Optional[_Iterable[_Union[Ticket, _Mapping]]] = ..., tasks: _Optional[_Iterable[_Union[GraphTask, _Mapping]]] = ..., dropped_signatures: _Optional[_Iterable[int]] = ..., losses: _Optional[_Iterable[_Union[Loss, _Mapping]]] = ..., routes: _Optional[_Iterable[_Union[Route, _Mapping]]] = ...) -> None: ...

class Route(_message.Message):
    __slots__ = ("id", "sources")
    ID_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    id: int
    sources: _containers.RepeatedCompositeFieldContainer[Ticket]
    def __init__(self, id: _Optional[int] = ..., sources: _Optional[_Iterable[_Union[Ticket, _Mapping]]] = ...) -> None: ...

class Loss(_message.Message):
    __slots__ = ("below", "error")
    BELOW_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    below: int
    error: Error
    def __init__(self, below: _Optional[int] = ..., error: _Optional[_Union[Error, _Mapping]] = ...) -> None: ...

class Attach(_message.Message):
    __slots__ = ("context", "epoch")
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    context: ContextKey
    epoch: int
    def __init__(self, context: _Optional[_Union[ContextKey, _Mapping]] = ..., epoch: _Optional[int] = ...) -> None: ...

class Signature(_message.Message):
    __slots__ = ("id", "op", "attrs", "inputs", "outputs", "effect", "immediates")
    ID_FIELD_NUMBER: _ClassVar[int]
    OP_FIELD_NUMBER: _ClassVar[int]
    ATTRS_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    EFFECT_FIELD_NUMBER: _ClassVar[int]
    IMMEDIATES_FIELD_NUMBER: _ClassVar[int]
    id: int
    op: str
    attrs: _containers.RepeatedCompositeFieldContainer[Attr]
    inputs: int
    outputs: int
    effect: bool
    immediates: int
    def __init__(self, id: _Optional[int] = ..., op: _Optional[str] = ..., attrs: _Optional[_Iterable[_Union[Attr, _Mapping]]] = ..., inputs: _Optional[int] = ..., outputs: _Optional[int] = ..., effect: bool = ..., immediates: _Optional[int] = ...) -> None: ...

class Attr(_message.Message):
    __slots__ = ("name", "strings", "ints", "floats", "bools", "types", "shapes", "tensors", "funcs")
    NAME_FIELD_NUMBER: _ClassVar[int]
    STRINGS_FIELD_NUMBER: _ClassVar[int]
    INTS_FIELD_NUMBER: _ClassVar[int]
    FLOATS_FIELD_NUMBER: _ClassVar[int]
    BOOLS_FIELD_NUMBER: _ClassVar[int]
    TYPES_FIELD_NUMBER: _ClassVar[int]
    SHAPES_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    FUNCS_FIELD_NUMBER: _ClassVar[int]
    name: str
    strings: _containers.RepeatedScalarFieldContainer[bytes]
    ints: _containers.RepeatedScalarFieldContainer[int]
    floats: _containers.RepeatedScalarFieldContainer[float]
    bools: _containers.RepeatedScalarFieldContainer[bool]
    types: _containers.RepeatedScalarFieldContainer[int]
    shapes: _containers.RepeatedCompositeFieldContainer[Shape]
    tensors: _containers.RepeatedCompositeFieldContainer[TensorAttr]
    funcs: _containers.RepeatedCompositeFieldContainer[Graph]
    def __init__(self, name: _Optional[str] = ..., strings: _Optional[_Iterable[bytes]] = ..., ints: _Optional[_Iterable[int]] = ..., floats: _Optional[_Iterable[float]] = ..., bools: _Optional[_Iterable[bool]] = ..., types: _Optional[_Iterable[int]] = ..., shapes: _Optional[_Iterable[_Union[Shape, _Mapping]]] = ..., tensors: _Optional[_Iterable[_Union[TensorAttr, _Mapping]]] = ..., funcs: _Optional[_Iterable[_Union[Graph, _Mapping]]] = ...) -> None: ...

class Shape(_message.Message):
    __slots__ = ("unknown_rank", "dims")
    UNKNOWN_RANK_FIELD_NUMBER: _ClassVar[int]
    DIMS_FIELD_NUMBER: _ClassVar[int]
    unknown_rank: bool
    dims: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, unknown_rank: bool = ..., dims: _Optional[_Iterable[int]] = ...) -> None: ...

class TensorAttr(_message.Message):
    __slots__ = ("value", "proto", "text")
    VALUE_FIELD_NUMBER: _ClassVar[int]
    PROTO_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    value: Value
    proto: bytes
    text: str
    def __init__(self, value: _Optional[_Union[Value, _Mapping]] = ..., proto: _Optional[bytes] = ..., text: _Optional[str] = ...) -> None: ...

class Site(_message.Message):
    __slots__ = ("id", "file", "line", "function")
    ID_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    LINE_FIELD_NUMBER: _ClassVar[int]
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    id: int
    file: str
    line: int
    function: str
    def __init__(self, id: _Optional[int] = ..., file: _Optional[str] = ..., line: _Optional[int] = ..., function: _Optional[str] = ...) -> None: ...

class Constant(_message.Message):
    __slots__ = ("id", "value")
    ID_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    id: int
    value: Value
    def __init__(self, id: _Optional[int] = ..., value: _Optional[_Union[Value, _Mapping]] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("number", "ack", "failures", "progress", "imports", "answers", "lost", "timings", "received", "restoring")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    ACK_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    IMPORTS_FIELD_NUMBER: _ClassVar[int]
    ANSWERS_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_FIELD_NUMBER: _ClassVar[int]
    RESTORING_FIELD_NUMBER: _ClassVar[int]
    number: int
    ack: int
    failures: _containers.RepeatedCompositeFieldContainer[Failure]
    progress: _containers.RepeatedCompositeFieldContainer[Progress]
    imports: _containers.RepeatedCompositeFieldContainer[ImportReport]
    answers: _containers.RepeatedCompositeFieldContainer[Answer]
    lost: Error
    timings: _containers.RepeatedCompositeFieldContainer[Timings]
    received: _containers.RepeatedScalarFieldContainer[int]
    restoring: bool
    def __init__(self, number: _Optional[int] = ..., ack: _Optional[int] = ..., failures: _Optional[_Iterable[_Union[Failure, _Mapping]]] = ..., progress: _Optional[_Iterable[_Union[Progress, _Mapping]]] = ..., imports: _Optional[_Iterable[_Union[ImportReport, _Mapping]]] = ..., answers: _Optional[_Iterable[_Union[Answer, _Mapping]]] = ..., lost: _Optional[_Union[Error, _Mapping]] = ..., timings: _Optional[_Iterable[_Union[Timings, _Mapping]]] = ..., received: _Optional[_Iterable[int]] = ..., restoring: bool = ...) -> None: ...

class Timings(_message.Message):
    __slots__ = ("executor", "origins", "words")
    class Origin(_message.Message):
        __slots__ = ("op", "device", "site", "how")
        OP_FIELD_NUMBER: _ClassVar[int]
        DEVICE_FIELD_NUMBER: _ClassVar[int]
        SITE_FIELD_NUMBER: _ClassVar[int]
        HOW_FIELD_NUMBER: _ClassVar[int]
        op: str
        device: str
        site: Site
        how: str
        def __init__(self, op: _Optional[str] = ..., device: _Optional[str] = ..., site: _Optional[_Union[Site, _Mapping]] = ..., how: _Optional[str] = ...) -> None: ...
    EXECUTOR_FIELD_NUMBER: _ClassVar[int]
    ORIGINS_FIELD_NUMBER: _ClassVar[int]
    WORDS_FIELD_NUMBER: _ClassVar[int]
    executor: int
    origins: _containers.RepeatedCompositeFieldContainer[Timings.Origin]
    words: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, executor: _Optional[int] = ..., origins: _Optional[_Iterable[_Union[Timings.Origin, _Mapping]]] = ..., words: _Optional[_Iterable[int]] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("executor", "op", "error", "no_output", "undone")
    EXECUTOR_FIELD_NUMBER: _ClassVar[int]
    OP_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    NO_OUTPUT_FIELD_NUMBER: _ClassVar[int]
    UNDONE_FIELD_NUMBER: _ClassVar[int]
    executor: int
    op: int
    error: Error
    no_output: bool
    undone: bool
    def __init__(self, executor: _Optional[int] = ..., op: _Optional[int] = ..., error: _Optional[_Union[Error, _Mapping]] = ..., no_output: bool = ..., undone: bool = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("executor", "returned")
    EXECUTOR_FIELD_NUMBER: _ClassVar[int]
    RETURNED_FIELD_NUMBER: _ClassVar[int]
    executor: int
    returned: int
    def __init__(self, executor: _Optional[int] = ..., returned: _Optional[int] = ...) -> None: ...

class ImportReport(_message.Message):
    __slots__ = ("handle", "unreachable", "failed", "collect")
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    UNREACHABLE_FIELD_NUMBER: _ClassVar[int]
    FAILED_FIELD_NUMBER: _ClassVar[int]
    COLLECT_FIELD_NUMBER: _ClassVar[int]
    handle: int
    unreachable: str
    failed: bool
    collect: int
    def __init__(self, handle: _Optional[int] = ..., unreachable: _Optional[str] = ..., failed: bool = ..., collect: _Optional[int] = ...) -> None: ...

class Answer(_message.Message):
    __slots__ = ("request", "value", "blocked", "graph", "clock")
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    BLOCKED_FIELD_NUMBER: _ClassVar[int]
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    CLOCK_FIELD_NUMBER: _ClassVar[int]
    request: int
    value: Value
    blocked: bool
    graph: Graph
    clock: int
    def __init__(self, request: _Optional[int] = ..., value: _Optional[_Union[Value, _Mapping]] = ..., blocked: bool = ..., graph: _Optional[_Union[Graph, _Mapping]] = ..., clock: _Optional[int] = ...) -> None: ...

class Graph(_message.Message):
    __slots__ = ("nodes", "results", "compile")
    NODES_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    COMPILE_FIELD_NUMBER: _ClassVar[int]
    nodes: _containers.RepeatedCompositeFieldContainer[Node]
    results: _containers.RepeatedScalarFieldContainer[int]
    compile: bool
    def __init__(self, nodes: _Optional[_Iterable[_Union[Node, _Mapping]]] = ..., results: _Optional[_Iterable[int]] = ..., compile: bool = ...) -> None: ...

class Node(_message.Message):
    __slots__ = ("op", "attrs", "inputs", "outputs", "name", "site")
    OP_FIELD_NUMBER: _ClassVar[int]
    ATTRS_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    SITE_FIELD_NUMBER: _ClassVar[int]
    op: str
    attrs: _containers.RepeatedCompositeFieldContainer[Attr]
    inputs: _containers.RepeatedScalarFieldContainer[int]
    outputs: _containers.RepeatedCompositeFieldContainer[TensorType]
    name: str
    site: Site
    def __init__(self, op: _Optional[str] = ..., attrs: _Optional[_Iterable[_Union[Attr, _Mapping]]] = ..., inputs: _Optional[_Iterable[int]] = ..., outputs: _Optional[_Iterable[_Union[TensorType, _Mapping]]] = ..., name: _Optional[str] = ..., site: _Optional[_Union[Site, _Mapping]] = ...) -> None: ...

class TensorType(_message.Message):
    __slots__ = ("dtype", "shape")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    dtype: int
    shape: Shape
    def __init__(self, dtype: _Optional[int] = ..., shape: _Optional[_Union[Shape, _Mapping]] = ...) -> None: ...

class GraphTask(_message.Message):
    __slots__ = ("gradient", "to_graph_def", "from_graph_def", "infer_shapes")
    GRADIENT_FIELD_NUMBER: _ClassVar[int]
    TO_GRAPH_DEF_FIELD_NUMBER: _ClassVar[int]
    FROM_GRAPH_DEF_FIELD_NUMBER: _ClassVar[int]
    INFER_SHAPES_FIELD_NUMBER: _ClassVar[int]
    gradient: GradientTask
    to_graph_def: Graph
    from_graph_def: bytes
    infer_shapes: Graph
    def __init__(self, gradient: _Optional[_Union[GradientTask, _Mapping]] = ..., to_graph_def: _Optional[_Union[Graph, _Mapping]] = ..., from_graph_def: _Optional[bytes] = ..., infer_shapes: _Optional[_Union[Graph, _Mapping]] = ...) -> None: ...

class GradientTask(_message.Message):
    __slots__ = ("forward", "wanted", "present")
    FORWARD_FIELD_NUMBER: _ClassVar[int]
    WANTED_FIELD_NUMBER: _ClassVar[int]
    PRESENT_FIELD_NUMBER: _ClassVar[int]
    forward: Graph
    wanted: _containers.RepeatedScalarFieldContainer[bool]
    present: _containers.RepeatedScalarFieldContainer[bool]
    def __init__(self, forward: _Optional[_Union[Graph, _Mapping]] = ..., wanted: _Optional[_Iterable[bool]] = ..., present: _Optional[_Iterable[bool]] = ...) -> None: ...

class Chunk(_message.Message):
    __slots__ = ("data", "header")
    DATA_FIELD_NUMBER: _ClassVar[int]
    HEADER_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    header: Header
    def __init__(self, data: _Optional[bytes] = ..., header: _Optional[_Union[Header, _Mapping]] = ...) -> None: ...

class Header(_message.Message):
    __slots__ = ("value", "context", "handle", "device", "relayed", "offset", "probe", "pack")
    VALUE_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    RELAYED_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    PROBE_FIELD_NUMBER: _ClassVar[int]
    PACK_FIELD_NUMBER: _ClassVar[int]
    value: Value
    context: ContextKey
    handle: int
    device: int
    relayed: bool
    offset: int
    probe: bool
    pack: _containers.RepeatedCompositeFieldContainer[Value]
    def __init__(self, value: _Optional[_Union[Value, _Mapping]] = ..., context: _Optional[_Union[ContextKey, _Mapping]] = ..., handle: _Optional[int] = ..., device: _Optional[int] = ..., relayed: bool = ..., offset: _Optional[int] = ..., probe: bool = ..., pack: _Optional[_Iterable[_Union[Value, _Mapping]]] = ...) -> None: ...

class UploadReply(_message.Message):
    __slots__ = ("error", "received", "complete")
    ERROR_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_FIELD_NUMBER: _ClassVar[int]
    COMPLETE_FIELD_NUMBER: _ClassVar[int]
    error: Error
    received: int
    complete: bool
    def __init__(self, error: _Optional[_Union[Error, _Mapping]] = ..., received: _Optional[int] = ..., complete: bool = ...) -> None: ...

class DownloadRequest(_message.Message):
    __slots__ = ("context", "handles", "offset", "packed")
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    HANDLES_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    PACKED_FIELD_NUMBER: _ClassVar[int]
    context: ContextKey
    handles: _containers.RepeatedScalarFieldContainer[int]
    offset: int
    packed: bool
    def __init__(self, context: _Optional[_Union[ContextKey, _Mapping]] = ..., handles: _Optional[_Iterable[int]] = ..., offset: _Optional[int] = ..., packed: bool = ...) -> None: ...

class Ticket(_message.Message):
    __slots__ = ("incarnation", "context", "secret", "address", "offset", "name", "nearby", "part")
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    NEARBY_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    incarnation: int
    context: int
    secret: bytes
    address: str
    offset: int
    name: str
    nearby: bool
    part: Part
    def __init__(self, incarnation: _Optional[int] = ..., context: _Optional[int] = ..., secret: _Optional[bytes] = ..., address: _Optional[str] = ..., offset: _Optional[int] = ..., name: _Optional[str] = ..., nearby: bool = ..., part: _Optional[_Union[Part, _Mapping]] = ...) -> None: ...

class Part(_message.Message):
    __slots__ = ("axis", "start", "stop")
    AXIS_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    axis: int
    start: int
    stop: int
    def __init__(self, axis: _Optional[int] = ..., start: _Optional[int] = ..., stop: _Optional[int] = ...) -> None: ...

class Wants(_message.Message):
    __slots__ = ("wants", "unwanted")
    class Want(_message.Message):
        __slots__ = ("request", "ticket")
        REQUEST_FIELD_NUMBER: _ClassVar[int]
        TICKET_FIELD_NUMBER: _ClassVar[int]
        request: int
        ticket: Ticket
        def __init__(self, request: _Optional[int] = ..., ticket: _Optional[_Union[Ticket, _Mapping]] = ...) -> None: ...
    WANTS_FIELD_NUMBER: _ClassVar[int]
    UNWANTED_FIELD_NUMBER: _ClassVar[int]
    wants: _containers.RepeatedCompositeFieldContainer[Wants.Want]
    unwanted: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, wants: _Optional[_Iterable[_Union[Wants.Want, _Mapping]]] = ..., unwanted: _Optional[_Iterable[int]] = ...) -> None: ...

class Ready(_message.Message):
    __slots__ = ("answers",)
    ANSWERS_FIELD_NUMBER: _ClassVar[int]
    answers: _containers.RepeatedCompositeFieldContainer[Answer]
    def __init__(self, answers: _Optional[_Iterable[_Union[Answer, _Mapping]]] = ...) -> None: ...

class ConnectRequest(_message.Message):
    __slots__ = ("dialled_port",)
    DIALLED_PORT_FIELD_NUMBER: _ClassVar[int]
    dialled_port: int
    def __init__(self, dialled_port: _Optional[int] = ...) -> None: ...

class ConnectReply(_message.Message):
    __slots__ = ("declined", "for_now", "host", "port", "secret", "certificate", "sent", "received", "receiving")
    DECLINED_FIELD_NUMBER: _ClassVar[int]
    FOR_NOW_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    CERTIFICATE_FIELD_NUMBER: _ClassVar[int]
    SENT_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_FIELD_NUMBER: _ClassVar[int]
    RECEIVING_FIELD_NUMBER: _ClassVar[int]
    declined: str
    for_now: bool
    host: str
    port: int
    secret: bytes
    certificate: bytes
    sent: int
    received: int
    receiving: bool
    def __init__(self, declined: _Optional[str] = ..., for_now: bool = ..., host: _Optional[str] = ..., port: _Optional[int] = ..., secret: _Optional[bytes] = ..., certificate: _Optional[bytes] = ..., sent: _Optional[int] = ..., received: _Optional[int] = ..., receiving: bool = ...) -> None: ...

class ShortcutRequest(_message.Message):
    __slots__ = ("link", "upload", "download", "pull", "feed", "echo")
    LINK_FIELD_NUMBER: _ClassVar[int]
    UPLOAD_FIELD_NUMBER: _ClassVar[int]
    DOWNLOAD_FIELD_NUMBER: _ClassVar[int]
    PULL_FIELD_NUMBER: _ClassVar[int]
    FEED_FIELD_NUMBER: _ClassVar[int]
    ECHO_FIELD_NUMBER: _ClassVar[int]
    link: bool
    upload: bool
    download: DownloadRequest
    pull: Ticket
    feed: bool
    echo: bytes
    def __init__(self, link: bool = ..., upload: bool = ..., download: _Optional[_Union[DownloadRequest, _Mapping]] = ..., pull: _Optional[_Union[Ticket, _Mapping]] = ..., feed: bool = ..., echo: _Optional[bytes] = ...) -> None: ...

class ShortcutReply(_message.Message):
    __slots__ = ("socket", "secret", "uploaded")
    SOCKET_FIELD_NUMBER: _ClassVar[int]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    UPLOADED_FIELD_NUMBER: _ClassVar[int]
    socket: bytes
    secret: bytes
    uploaded: UploadReply
    def __init__(self, socket: _Optional[bytes] = ..., secret: _Optional[bytes] = ..., uploaded: _Optional[_Union[UploadReply, _Mapping]] = ...) -> None: ...

class Catalog(_message.Message):
    __slots__ = ("ops",)
    OPS_FIELD_NUMBER: _ClassVar[int]
    ops: _containers.RepeatedCompositeFieldContainer[OpDef]
    def __init__(self, ops: _Optional[_Iterable[_Union[OpDef, _Mapping]]] = ...) -> None: ...

class OpDef(_message.Message):
    __slots__ = ("name", "inputs", "outputs", "attrs", "summary")
    NAME_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    ATTRS_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    name: str
    inputs: _containers.RepeatedCompositeFieldContainer[ArgDef]
    outputs: _containers.RepeatedCompositeFieldContainer[ArgDef]
    attrs: _containers.RepeatedCompositeFieldContainer[AttrDef]
    summary: str
    def __init__(self, name: _Optional[str] = ..., inputs: _Optional[_Iterable[_Union[ArgDef, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[ArgDef, _Mapping]]] = ..., attrs: _Optional[_Iterable[_Union[AttrDef, _Mapping]]] = ..., summary: _Optional[str] = ...) -> None: ...

class ArgDef(_message.Message):
    __slots__ = ("name", "type", "type_attr", "type_list_attr", "number_attr", "is_ref")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    TYPE_ATTR_FIELD_NUMBER: _ClassVar[int]
    TYPE_LIST_ATTR_FIELD_NUMBER: _ClassVar[int]
    NUMBER_ATTR_FIELD_NUMBER: _ClassVar[int]
    IS_REF_FIELD_NUMBER: _ClassVar[int]
    name: str
    type: int
    type_attr: str
    type_list_attr: str
    number_attr: str
    is_ref: bool
    def __init__(self, name: _Optional[str] = ..., type: _Optional[int] = ..., type_attr: _Optional[str] = ..., type_list_attr: _Optional[str] = ..., number_attr: _Optional[str] = ..., is_ref: bool = ...) -> None: ...

class AttrDef(_message.Message):
    __slots__ = ("name", "keyword", "kind", "default", "allowed", "minimum")
    NAME_FIELD_NUMBER: _ClassVar[int]
    KEYWORD_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    DEFAULT_FIELD_NUMBER: _ClassVar[int]
    ALLOWED_FIELD_NUMBER: _ClassVar[int]
    MINIMUM_FIELD_NUMBER: _ClassVar[int]
    name: str
    keyword: str
    kind: str
    default: Attr
    allowed: Attr
    minimum: int
    def __init__(self, name: _Optional[str] = ..., keyword: _Optional[str] = ..., kind: _Optional[str] = ..., default: _Optional[_Union[Attr, _Mapping]] = ..., allowed: _Optional[_Union[Attr, _Mapping]] = ..., minimum: _Optional[int] = ...) -> None: ...
