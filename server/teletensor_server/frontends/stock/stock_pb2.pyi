from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Device(_message.Message):
    __slots__ = ("name", "type", "memory_limit", "incarnation")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    MEMORY_LIMIT_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    name: str
    type: str
    memory_limit: int
    incarnation: int
    def __init__(self, name: _Optional[str] = ..., type: _Optional[str] = ..., memory_limit: _Optional[int] = ..., incarnation: _Optional[int] = ...) -> None: ...

class Devices(_message.Message):
    __slots__ = ("devices",)
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    devices: _containers.RepeatedCompositeFieldContainer[Device]
    def __init__(self, devices: _Optional[_Iterable[_Union[Device, _Mapping]]] = ...) -> None: ...

class ServerDef(_message.Message):
    __slots__ = ("cluster", "job", "task", "replica")
    class Job(_message.Message):
        __slots__ = ("name", "tasks")
        class TasksEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: int
            value: str
            def __init__(self, key: _Optional[int] = ..., value: _Optional[str] = ...) -> None: ...
        NAME_FIELD_NUMBER: _ClassVar[int]
        TASKS_FIELD_NUMBER: _ClassVar[int]
        name: str
        tasks: _containers.ScalarMap[int, str]
        def __init__(self, name: _Optional[str] = ..., tasks: _Optional[_Mapping[int, str]] = ...) -> None: ...
    class Cluster(_message.Message):
        __slots__ = ("jobs",)
        JOBS_FIELD_NUMBER: _ClassVar[int]
        jobs: _containers.RepeatedCompositeFieldContainer[ServerDef.Job]
        def __init__(self, jobs: _Optional[_Iterable[_Union[ServerDef.Job, _Mapping]]] = ...) -> None: ...
    CLUSTER_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    cluster: ServerDef.Cluster
    job: str
    task: int
    replica: int
    def __init__(self, cluster: _Optional[_Union[ServerDef.Cluster, _Mapping]] = ..., job: _Optional[str] = ..., task: _Optional[int] = ..., replica: _Optional[int] = ...) -> None: ...

class CreateContext(_message.Message):
    __slots__ = ("server", "keep_alive_seconds", "devices", "context", "view")
    SERVER_FIELD_NUMBER: _ClassVar[int]
    KEEP_ALIVE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    VIEW_FIELD_NUMBER: _ClassVar[int]
    server: ServerDef
    keep_alive_seconds: int
    devices: _containers.RepeatedCompositeFieldContainer[Device]
    context: int
    view: int
    def __init__(self, server: _Optional[_Union[ServerDef, _Mapping]] = ..., keep_alive_seconds: _Optional[int] = ..., devices: _Optional[_Iterable[_Union[Device, _Mapping]]] = ..., context: _Optional[int] = ..., view: _Optional[int] = ...) -> None: ...

class ContextCreated(_message.Message):
    __slots__ = ("devices",)
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    devices: _containers.RepeatedCompositeFieldContainer[Device]
    def __init__(self, devices: _Optional[_Iterable[_Union[Device, _Mapping]]] = ...) -> None: ...

class UpdateContext(_message.Message):
    __slots__ = ("server", "devices", "context", "view")
    SERVER_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    VIEW_FIELD_NUMBER: _ClassVar[int]
    server: ServerDef
    devices: _containers.RepeatedCompositeFieldContainer[Device]
    context: int
    view: int
    def __init__(self, server: _Optional[_Union[ServerDef, _Mapping]] = ..., devices: _Optional[_Iterable[_Union[Device, _Mapping]]] = ..., context: _Optional[int] = ..., view: _Optional[int] = ...) -> None: ...

class ContextName(_message.Message):
    __slots__ = ("context", "view")
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    VIEW_FIELD_NUMBER: _ClassVar[int]
    context: int
    view: int
    def __init__(self, context: _Optional[int] = ..., view: _Optional[int] = ...) -> None: ...

class View(_message.Message):
    __slots__ = ("view",)
    VIEW_FIELD_NUMBER: _ClassVar[int]
    view: int
    def __init__(self, view: _Optional[int] = ...) -> None: ...

class Handle(_message.Message):
    __slots__ = ("op", "output", "device", "op_device", "dtype")
    OP_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    OP_DEVICE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    op: int
    output: int
    device: str
    op_device: str
    dtype: int
    def __init__(self, op: _Optional[int] = ..., output: _Optional[int] = ..., device: _Optional[str] = ..., op_device: _Optional[str] = ..., dtype: _Optional[int] = ...) -> None: ...

class Input(_message.Message):
    __slots__ = ("handle", "tensor")
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    handle: Handle
    tensor: bytes
    def __init__(self, handle: _Optional[_Union[Handle, _Mapping]] = ..., tensor: _Optional[bytes] = ...) -> None: ...

class Operation(_message.Message):
    __slots__ = ("id", "name", "attrs", "device", "is_component", "step", "is_function", "inputs")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ATTRS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    IS_COMPONENT_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    IS_FUNCTION_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    id: int
    name: str
    attrs: _containers.RepeatedScalarFieldContainer[bytes]
    device: str
    is_component: bool
    step: int
    is_function: bool
    inputs: _containers.RepeatedCompositeFieldContainer[Input]
    def __init__(self, id: _Optional[int] = ..., name: _Optional[str] = ..., attrs: _Optional[_Iterable[bytes]] = ..., device: _Optional[str] = ..., is_component: bool = ..., step: _Optional[int] = ..., is_function: bool = ..., inputs: _Optional[_Iterable[_Union[Input, _Mapping]]] = ...) -> None: ...

class Item(_message.Message):
    __slots__ = ("free", "operation", "put", "register", "clean_up", "sync", "put_packed", "remove")
    class Tensors(_message.Message):
        __slots__ = ("op", "tensors", "device")
        OP_FIELD_NUMBER: _ClassVar[int]
        TENSORS_FIELD_NUMBER: _ClassVar[int]
        DEVICE_FIELD_NUMBER: _ClassVar[int]
        op: int
        tensors: _containers.RepeatedScalarFieldContainer[bytes]
        device: str
        def __init__(self, op: _Optional[int] = ..., tensors: _Optional[_Iterable[bytes]] = ..., device: _Optional[str] = ...) -> None: ...
    class Function(_message.Message):
        __slots__ = ("definition", "is_component", "library")
        DEFINITION_FIELD_NUMBER: _ClassVar[int]
        IS_COMPONENT_FIELD_NUMBER: _ClassVar[int]
        LIBRARY_FIELD_NUMBER: _ClassVar[int]
        definition: bytes
        is_component: bool
        library: bytes
        def __init__(self, definition: _Optional[bytes] = ..., is_component: bool = ..., library: _Optional[bytes] = ...) -> None: ...
    class Step(_message.Message):
        __slots__ = ("step",)
        STEP_FIELD_NUMBER: _ClassVar[int]
        step: int
        def __init__(self, step: _Optional[int] = ...) -> None: ...
    class Name(_message.Message):
        __slots__ = ("name",)
        NAME_FIELD_NUMBER: _ClassVar[int]
        name: str
        def __init__(self, name: _Optional[str] = ...) -> None: ...
    FREE_FIELD_NUMBER: _ClassVar[int]
    OPERATION_FIELD_NUMBER: _ClassVar[int]
    PUT_FIELD_NUMBER: _ClassVar[int]
    REGISTER_FIELD_NUMBER: _ClassVar[int]
    CLEAN_UP_FIELD_NUMBER: _ClassVar[int]
    SYNC_FIELD_NUMBER: _ClassVar[int]
    PUT_PACKED_FIELD_NUMBER: _ClassVar[int]
    REMOVE_FIELD_NUMBER: _ClassVar[int]
    free: Handle
    operation: Operation
    put: Item.Tensors
    register: Item.Function
    clean_up: Item.Step
    sync: Empty
    put_packed: Empty
    remove: Item.Name
    def __init__(self, free: _Optional[_Union[Handle, _Mapping]] = ..., operation: _Optional[_Union[Operation, _Mapping]] = ..., put: _Optional[_Union[Item.Tensors, _Mapping]] = ..., register: _Optional[_Union[Item.Function, _Mapping]] = ..., clean_up: _Optional[_Union[Item.Step, _Mapping]] = ..., sync: _Optional[_Union[Empty, _Mapping]] = ..., put_packed: _Optional[_Union[Empty, _Mapping]] = ..., remove: _Optional[_Union[Item.Name, _Mapping]] = ...) -> None: ...

class Enqueue(_message.Message):
    __slots__ = ("context", "items")
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    context: int
    items: _containers.RepeatedCompositeFieldContainer[Item]
    def __init__(self, context: _Optional[int] = ..., items: _Optional[_Iterable[_Union[Item, _Mapping]]] = ...) -> None: ...

class Outcome(_message.Message):
    __slots__ = ("shapes", "tensors", "devices")
    SHAPES_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    shapes: _containers.RepeatedScalarFieldContainer[bytes]
    tensors: _containers.RepeatedScalarFieldContainer[bytes]
    devices: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, shapes: _Optional[_Iterable[bytes]] = ..., tensors: _Optional[_Iterable[bytes]] = ..., devices: _Optional[_Iterable[str]] = ...) -> None: ...

class Outcomes(_message.Message):
    __slots__ = ("outcomes",)
    OUTCOMES_FIELD_NUMBER: _ClassVar[int]
    outcomes: _containers.RepeatedCompositeFieldContainer[Outcome]
    def __init__(self, outcomes: _Optional[_Iterable[_Union[Outcome, _Mapping]]] = ...) -> None: ...

class RunComponent(_message.Message):
    __slots__ = ("context", "operation", "outputs")
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    OPERATION_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    context: int
    operation: Operation
    outputs: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, context: _Optional[int] = ..., operation: _Optional[_Union[Operation, _Mapping]] = ..., outputs: _Optional[_Iterable[int]] = ...) -> None: ...

class RecvTensor(_message.Message):
    __slots__ = ("step", "key", "request")
    STEP_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    step: int
    key: str
    request: int
    def __init__(self, step: _Optional[int] = ..., key: _Optional[str] = ..., request: _Optional[int] = ...) -> None: ...

class Received(_message.Message):
    __slots__ = ("tensor", "dead")
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    DEAD_FIELD_NUMBER: _ClassVar[int]
    tensor: bytes
    dead: bool
    def __init__(self, tensor: _Optional[bytes] = ..., dead: bool = ...) -> None: ...
