from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DataType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    DATA_TYPE_UNDEFINED: _ClassVar[DataType]
    DATA_TYPE_FLOAT32: _ClassVar[DataType]
    DATA_TYPE_UINT8: _ClassVar[DataType]
    DATA_TYPE_INT8: _ClassVar[DataType]
    DATA_TYPE_UINT16: _ClassVar[DataType]
    DATA_TYPE_INT16: _ClassVar[DataType]
    DATA_TYPE_INT32: _ClassVar[DataType]
    DATA_TYPE_INT64: _ClassVar[DataType]
    DATA_TYPE_STRING: _ClassVar[DataType]
    DATA_TYPE_BOOL: _ClassVar[DataType]
    DATA_TYPE_FLOAT16: _ClassVar[DataType]
    DATA_TYPE_FLOAT64: _ClassVar[DataType]
    DATA_TYPE_UINT32: _ClassVar[DataType]
    DATA_TYPE_UINT64: _ClassVar[DataType]
    DATA_TYPE_COMPLEX64: _ClassVar[DataType]
    DATA_TYPE_COMPLEX128: _ClassVar[DataType]
    DATA_TYPE_BFLOAT16: _ClassVar[DataType]
    DATA_TYPE_FLOAT8E4M3FN: _ClassVar[DataType]
    DATA_TYPE_FLOAT8E4M3FNUZ: _ClassVar[DataType]
    DATA_TYPE_FLOAT8E5M2: _ClassVar[DataType]
    DATA_TYPE_FLOAT8E5M2FNUZ: _ClassVar[DataType]
    DATA_TYPE_UINT4: _ClassVar[DataType]
    DATA_TYPE_INT4: _ClassVar[DataType]
    DATA_TYPE_FLOAT4E2M1: _ClassVar[DataType]
    DATA_TYPE_FLOAT8E8M0: _ClassVar[DataType]
    DATA_TYPE_UINT2: _ClassVar[DataType]
    DATA_TYPE_INT2: _ClassVar[DataType]
    DATA_TYPE_FLOAT6E2M3: _ClassVar[DataType]
    DATA_TYPE_FLOAT6E3M2: _ClassVar[DataType]

class Status(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    STATUS_SUCCESS: _ClassVar[Status]
    STATUS_FALLBACK: _ClassVar[Status]
    STATUS_INVALID_ID: _ClassVar[Status]
    STATUS_INVALID_SIZE: _ClassVar[Status]
    STATUS_INVALID_POINTER: _ClassVar[Status]
    STATUS_INVALID_PROTOBUF: _ClassVar[Status]
    STATUS_INVALID_MODEL: _ClassVar[Status]
    STATUS_INVALID_BACKEND: _ClassVar[Status]
    STATUS_INVALID_GRAPH: _ClassVar[Status]
    STATUS_INVALID_EVENT: _ClassVar[Status]
    STATUS_INVALID_STATE: _ClassVar[Status]
    STATUS_INVALID_NAME: _ClassVar[Status]
    STATUS_INVALID_SHAPE: _ClassVar[Status]
    STATUS_INVALID_DATATYPE: _ClassVar[Status]
    STATUS_INVALID_MEMORY_TYPE: _ClassVar[Status]
    STATUS_INVALID_MEMORY_LOCATION: _ClassVar[Status]
    STATUS_INVALID_FENCE_TYPE: _ClassVar[Status]
    STATUS_INVALID_PROPERTY: _ClassVar[Status]
    STATUS_UNSUPPORTED_TAG: _ClassVar[Status]
    STATUS_UNSUPPORTED_VERSION: _ClassVar[Status]
    STATUS_UNSUPPORTED_OPERATOR: _ClassVar[Status]
    STATUS_UNSUPPORTED_ATTRIBUTE: _ClassVar[Status]
    STATUS_UNSUPPORTED_SHAPE: _ClassVar[Status]
    STATUS_UNSUPPORTED_DATATYPE: _ClassVar[Status]
    STATUS_UNSUPPORTED_MEMORY_TYPE: _ClassVar[Status]
    STATUS_UNSUPPORTED_FENCE_TYPE: _ClassVar[Status]
    STATUS_UNSUPPORTED_PROPERTY: _ClassVar[Status]
    STATUS_UNIDENTIFIED_NAME: _ClassVar[Status]
    STATUS_MISMATCHING_SHAPE: _ClassVar[Status]
    STATUS_MISMATCHING_DATATYPE: _ClassVar[Status]
    STATUS_NO_SYSTEM_MEMORY: _ClassVar[Status]
    STATUS_NO_DEVICE_MEMORY: _ClassVar[Status]
    STATUS_NO_SYSTEM_RESOURCES: _ClassVar[Status]
    STATUS_NO_DEVICE_RESOURCES: _ClassVar[Status]
    STATUS_BACKEND_UNAVAILABLE: _ClassVar[Status]
    STATUS_INTERNAL_ERROR: _ClassVar[Status]
    STATUS_FATAL_ERROR: _ClassVar[Status]
    STATUS_DEADLINE_EXCEEDED: _ClassVar[Status]
    STATUS_CANCELLED: _ClassVar[Status]
    STATUS_PERMISSION_DENIED: _ClassVar[Status]
    STATUS_INVALID_VALUE: _ClassVar[Status]
DATA_TYPE_UNDEFINED: DataType
DATA_TYPE_FLOAT32: DataType
DATA_TYPE_UINT8: DataType
DATA_TYPE_INT8: DataType
DATA_TYPE_UINT16: DataType
DATA_TYPE_INT16: DataType
DATA_TYPE_INT32: DataType
DATA_TYPE_INT64: DataType
DATA_TYPE_STRING: DataType
DATA_TYPE_BOOL: DataType
DATA_TYPE_FLOAT16: DataType
DATA_TYPE_FLOAT64: DataType
DATA_TYPE_UINT32: DataType
DATA_TYPE_UINT64: DataType
DATA_TYPE_COMPLEX64: DataType
DATA_TYPE_COMPLEX128: DataType
DATA_TYPE_BFLOAT16: DataType
DATA_TYPE_FLOAT8E4M3FN: DataType
DATA_TYPE_FLOAT8E4M3FNUZ: DataType
DATA_TYPE_FLOAT8E5M2: DataType
DATA_TYPE_FLOAT8E5M2FNUZ: DataType
DATA_TYPE_UINT4: DataType
DATA_TYPE_INT4: DataType
DATA_TYPE_FLOAT4E2M1: DataType
DATA_TYPE_FLOAT8E8M0: DataType
DATA_TYPE_UINT2: DataType
DATA_TYPE_INT2: DataType
DATA_TYPE_FLOAT6E2M3: DataType
DATA_TYPE_FLOAT6E3M2: DataType
STATUS_SUCCESS: Status
STATUS_FALLBACK: Status
STATUS_INVALID_ID: Status
STATUS_INVALID_SIZE: Status
STATUS_INVALID_POINTER: Status
STATUS_INVALID_PROTOBUF: Status
STATUS_INVALID_MODEL: Status
STATUS_INVALID_BACKEND: Status
STATUS_INVALID_GRAPH: Status
STATUS_INVALID_EVENT: Status
STATUS_INVALID_STATE: Status
STATUS_INVALID_NAME: Status
STATUS_INVALID_SHAPE: Status
STATUS_INVALID_DATATYPE: Status
STATUS_INVALID_MEMORY_TYPE: Status
STATUS_INVALID_MEMORY_LOCATION: Status
STATUS_INVALID_FENCE_TYPE: Status
STATUS_INVALID_PROPERTY: Status
STATUS_UNSUPPORTED_TAG: Status
STATUS_UNSUPPORTED_VERSION: Status
STATUS_UNSUPPORTED_OPERATOR: Status
STATUS_UNSUPPORTED_ATTRIBUTE: Status
STATUS_UNSUPPORTED_SHAPE: Status
STATUS_UNSUPPORTED_DATATYPE: Status
STATUS_UNSUPPORTED_MEMORY_TYPE: Status
STATUS_UNSUPPORTED_FENCE_TYPE: Status
STATUS_UNSUPPORTED_PROPERTY: Status
STATUS_UNIDENTIFIED_NAME: Status
STATUS_MISMATCHING_SHAPE: Status
STATUS_MISMATCHING_DATATYPE: Status
STATUS_NO_SYSTEM_MEMORY: Status
STATUS_NO_DEVICE_MEMORY: Status
STATUS_NO_SYSTEM_RESOURCES: Status
STATUS_NO_DEVICE_RESOURCES: Status
STATUS_BACKEND_UNAVAILABLE: Status
STATUS_INTERNAL_ERROR: Status
STATUS_FATAL_ERROR: Status
STATUS_DEADLINE_EXCEEDED: Status
STATUS_CANCELLED: Status
STATUS_PERMISSION_DENIED: Status
STATUS_INVALID_VALUE: Status

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Handle(_message.Message):
    __slots__ = ("handle", "lifetime_seconds")
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    LIFETIME_SECONDS_FIELD_NUMBER: _ClassVar[int]
    handle: str
    lifetime_seconds: float
    def __init__(self, handle: _Optional[str] = ..., lifetime_seconds: _Optional[float] = ...) -> None: ...

class Handles(_message.Message):
    __slots__ = ("handles",)
    HANDLES_FIELD_NUMBER: _ClassVar[int]
    handles: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, handles: _Optional[_Iterable[str]] = ...) -> None: ...

class Option(_message.Message):
    __slots__ = ("name", "value")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    name: str
    value: str
    def __init__(self, name: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...

class GetBackendInfoRequest(_message.Message):
    __slots__ = ("backend_id", "keys")
    BACKEND_ID_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    backend_id: str
    keys: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, backend_id: _Optional[str] = ..., keys: _Optional[_Iterable[int]] = ...) -> None: ...

class BackendInfo(_message.Message):
    __slots__ = ("entries",)
    class Entry(_message.Message):
        __slots__ = ("key", "name", "number", "text")
        KEY_FIELD_NUMBER: _ClassVar[int]
        NAME_FIELD_NUMBER: _ClassVar[int]
        NUMBER_FIELD_NUMBER: _ClassVar[int]
        TEXT_FIELD_NUMBER: _ClassVar[int]
        key: int
        name: str
        number: int
        text: str
        def __init__(self, key: _Optional[int] = ..., name: _Optional[str] = ..., number: _Optional[int] = ..., text: _Optional[str] = ...) -> None: ...
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    entries: _containers.RepeatedCompositeFieldContainer[BackendInfo.Entry]
    def __init__(self, entries: _Optional[_Iterable[_Union[BackendInfo.Entry, _Mapping]]] = ...) -> None: ...

class InitBackendRequest(_message.Message):
    __slots__ = ("backend_id", "properties")
    class PropertiesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    BACKEND_ID_FIELD_NUMBER: _ClassVar[int]
    PROPERTIES_FIELD_NUMBER: _ClassVar[int]
    backend_id: str
    properties: _containers.ScalarMap[int, int]
    def __init__(self, backend_id: _Optional[str] = ..., properties: _Optional[_Mapping[int, int]] = ...) -> None: ...

class ModelPart(_message.Message):
    __slots__ = ("options", "model", "weight", "weight_data")
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DATA_FIELD_NUMBER: _ClassVar[int]
    options: GraphOptions
    model: bytes
    weight: Weight
    weight_data: bytes
    def __init__(self, options: _Optional[_Union[GraphOptions, _Mapping]] = ..., model: _Optional[bytes] = ..., weight: _Optional[_Union[Weight, _Mapping]] = ..., weight_data: _Optional[bytes] = ...) -> None: ...

class GraphOptions(_message.Message):
    __slots__ = ("backend", "properties", "plan", "carried")
    class PropertiesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    BACKEND_FIELD_NUMBER: _ClassVar[int]
    PROPERTIES_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    CARRIED_FIELD_NUMBER: _ClassVar[int]
    backend: str
    properties: _containers.ScalarMap[int, int]
    plan: str
    carried: _containers.RepeatedCompositeFieldContainer[Carried]
    def __init__(self, backend: _Optional[str] = ..., properties: _Optional[_Mapping[int, int]] = ..., plan: _Optional[str] = ..., carried: _Optional[_Iterable[_Union[Carried, _Mapping]]] = ...) -> None: ...

class Carried(_message.Message):
    __slots__ = ("input", "output", "initial", "appends_along", "visible")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    INITIAL_FIELD_NUMBER: _ClassVar[int]
    APPENDS_ALONG_FIELD_NUMBER: _ClassVar[int]
    VISIBLE_FIELD_NUMBER: _ClassVar[int]
    input: str
    output: str
    initial: Value
    appends_along: int
    visible: bool
    def __init__(self, input: _Optional[str] = ..., output: _Optional[str] = ..., initial: _Optional[_Union[Value, _Mapping]] = ..., appends_along: _Optional[int] = ..., visible: bool = ...) -> None: ...

class InitSequenceRequest(_message.Message):
    __slots__ = ("graph", "initial", "room")
    class InitialEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Value
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Value, _Mapping]] = ...) -> None: ...
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    INITIAL_FIELD_NUMBER: _ClassVar[int]
    ROOM_FIELD_NUMBER: _ClassVar[int]
    graph: str
    initial: _containers.MessageMap[str, Value]
    room: int
    def __init__(self, graph: _Optional[str] = ..., initial: _Optional[_Mapping[str, Value]] = ..., room: _Optional[int] = ...) -> None: ...

class Weight(_message.Message):
    __slots__ = ("name", "data_type", "shape", "quantization", "offline")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DATA_TYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    QUANTIZATION_FIELD_NUMBER: _ClassVar[int]
    OFFLINE_FIELD_NUMBER: _ClassVar[int]
    name: str
    data_type: DataType
    shape: _containers.RepeatedScalarFieldContainer[int]
    quantization: Quantization
    offline: bool
    def __init__(self, name: _Optional[str] = ..., data_type: _Optional[_Union[DataType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., quantization: _Optional[_Union[Quantization, _Mapping]] = ..., offline: bool = ...) -> None: ...

class GetGraphInfoRequest(_message.Message):
    __slots__ = ("graph", "model", "model_version")
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    graph: str
    model: str
    model_version: str
    def __init__(self, graph: _Optional[str] = ..., model: _Optional[str] = ..., model_version: _Optional[str] = ...) -> None: ...

class GraphInfo(_message.Message):
    __slots__ = ("graph", "lifetime_seconds", "inputs", "outputs", "report", "current_batch_size")
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    LIFETIME_SECONDS_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    CURRENT_BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    graph: str
    lifetime_seconds: float
    inputs: _containers.RepeatedCompositeFieldContainer[ValueSpec]
    outputs: _containers.RepeatedCompositeFieldContainer[ValueSpec]
    report: Report
    current_batch_size: int
    def __init__(self, graph: _Optional[str] = ..., lifetime_seconds: _Optional[float] = ..., inputs: _Optional[_Iterable[_Union[ValueSpec, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[ValueSpec, _Mapping]]] = ..., report: _Optional[_Union[Report, _Mapping]] = ..., current_batch_size: _Optional[int] = ...) -> None: ...

class ValueSpec(_message.Message):
    __slots__ = ("name", "type", "required")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    REQUIRED_FIELD_NUMBER: _ClassVar[int]
    name: str
    type: ValueType
    required: bool
    def __init__(self, name: _Optional[str] = ..., type: _Optional[_Union[ValueType, _Mapping]] = ..., required: bool = ...) -> None: ...

class ValueType(_message.Message):
    __slots__ = ("kind", "data_type", "shape", "element")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        KIND_TENSOR: _ClassVar[ValueType.Kind]
        KIND_SEQUENCE: _ClassVar[ValueType.Kind]
        KIND_MAP: _ClassVar[ValueType.Kind]
        KIND_OPTIONAL: _ClassVar[ValueType.Kind]
    KIND_TENSOR: ValueType.Kind
    KIND_SEQUENCE: ValueType.Kind
    KIND_MAP: ValueType.Kind
    KIND_OPTIONAL: ValueType.Kind
    class Dimension(_message.Message):
        __slots__ = ("size", "symbol")
        SIZE_FIELD_NUMBER: _ClassVar[int]
        SYMBOL_FIELD_NUMBER: _ClassVar[int]
        size: int
        symbol: str
        def __init__(self, size: _Optional[int] = ..., symbol: _Optional[str] = ...) -> None: ...
    class Shape(_message.Message):
        __slots__ = ("dimensions",)
        DIMENSIONS_FIELD_NUMBER: _ClassVar[int]
        dimensions: _containers.RepeatedCompositeFieldContainer[ValueType.Dimension]
        def __init__(self, dimensions: _Optional[_Iterable[_Union[ValueType.Dimension, _Mapping]]] = ...) -> None: ...
    KIND_FIELD_NUMBER: _ClassVar[int]
    DATA_TYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    ELEMENT_FIELD_NUMBER: _ClassVar[int]
    kind: ValueType.Kind
    data_type: DataType
    shape: ValueType.Shape
    element: ValueType
    def __init__(self, kind: _Optional[_Union[ValueType.Kind, str]] = ..., data_type: _Optional[_Union[DataType, str]] = ..., shape: _Optional[_Union[ValueType.Shape, _Mapping]] = ..., element: _Optional[_Union[ValueType, _Mapping]] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("status", "message", "nodes", "partitions", "memory_bytes", "batchable", "batching_reason")
    class Support(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        SUPPORT_UNSPECIFIED: _ClassVar[Report.Support]
        SUPPORT_NATIVE: _ClassVar[Report.Support]
        SUPPORT_EMULATED: _ClassVar[Report.Support]
        SUPPORT_UNSUPPORTED: _ClassVar[Report.Support]
    SUPPORT_UNSPECIFIED: Report.Support
    SUPPORT_NATIVE: Report.Support
    SUPPORT_EMULATED: Report.Support
    SUPPORT_UNSUPPORTED: Report.Support
    class Node(_message.Message):
        __slots__ = ("name", "op_type", "domain", "support", "device", "reason", "status", "partition")
        NAME_FIELD_NUMBER: _ClassVar[int]
        OP_TYPE_FIELD_NUMBER: _ClassVar[int]
        DOMAIN_FIELD_NUMBER: _ClassVar[int]
        SUPPORT_FIELD_NUMBER: _ClassVar[int]
        DEVICE_FIELD_NUMBER: _ClassVar[int]
        REASON_FIELD_NUMBER: _ClassVar[int]
        STATUS_FIELD_NUMBER: _ClassVar[int]
        PARTITION_FIELD_NUMBER: _ClassVar[int]
        name: str
        op_type: str
        domain: str
        support: Report.Support
        device: str
        reason: str
        status: Status
        partition: int
        def __init__(self, name: _Optional[str] = ..., op_type: _Optional[str] = ..., domain: _Optional[str] = ..., support: _Optional[_Union[Report.Support, str]] = ..., device: _Optional[str] = ..., reason: _Optional[str] = ..., status: _Optional[_Union[Status, str]] = ..., partition: _Optional[int] = ...) -> None: ...
    class Partition(_message.Message):
        __slots__ = ("devices", "memory_bytes", "depends_on")
        DEVICES_FIELD_NUMBER: _ClassVar[int]
        MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
        DEPENDS_ON_FIELD_NUMBER: _ClassVar[int]
        devices: _containers.RepeatedScalarFieldContainer[str]
        memory_bytes: int
        depends_on: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, devices: _Optional[_Iterable[str]] = ..., memory_bytes: _Optional[int] = ..., depends_on: _Optional[_Iterable[int]] = ...) -> None: ...
    STATUS_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    PARTITIONS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    BATCHABLE_FIELD_NUMBER: _ClassVar[int]
    BATCHING_REASON_FIELD_NUMBER: _ClassVar[int]
    status: Status
    message: str
    nodes: _containers.RepeatedCompositeFieldContainer[Report.Node]
    partitions: _containers.RepeatedCompositeFieldContainer[Report.Partition]
    memory_bytes: int
    batchable: bool
    batching_reason: str
    def __init__(self, status: _Optional[_Union[Status, str]] = ..., message: _Optional[str] = ..., nodes: _Optional[_Iterable[_Union[Report.Node, _Mapping]]] = ..., partitions: _Optional[_Iterable[_Union[Report.Partition, _Mapping]]] = ..., memory_bytes: _Optional[int] = ..., batchable: bool = ..., batching_reason: _Optional[str] = ...) -> None: ...

class RunRequest(_message.Message):
    __slots__ = ("graph", "model", "model_version", "inputs", "outputs", "options")
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    graph: str
    model: str
    model_version: str
    inputs: _containers.RepeatedCompositeFieldContainer[Input]
    outputs: _containers.RepeatedCompositeFieldContainer[OutputRequest]
    options: RunOptions
    def __init__(self, graph: _Optional[str] = ..., model: _Optional[str] = ..., model_version: _Optional[str] = ..., inputs: _Optional[_Iterable[_Union[Input, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[OutputRequest, _Mapping]]] = ..., options: _Optional[_Union[RunOptions, _Mapping]] = ...) -> None: ...

class SetGraphIORequest(_message.Message):
    __slots__ = ("graph", "inputs", "outputs")
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    graph: str
    inputs: _containers.RepeatedCompositeFieldContainer[Input]
    outputs: _containers.RepeatedCompositeFieldContainer[OutputRequest]
    def __init__(self, graph: _Optional[str] = ..., inputs: _Optional[_Iterable[_Union[Input, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[OutputRequest, _Mapping]]] = ...) -> None: ...

class RunGraphRequest(_message.Message):
    __slots__ = ("graph", "input_fence", "options")
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    INPUT_FENCE_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    graph: str
    input_fence: str
    options: RunOptions
    def __init__(self, graph: _Optional[str] = ..., input_fence: _Optional[str] = ..., options: _Optional[_Union[RunOptions, _Mapping]] = ...) -> None: ...

class RunOptions(_message.Message):
    __slots__ = ("priority", "timeout_ms", "trace", "trace_level", "sequence")
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_MS_FIELD_NUMBER: _ClassVar[int]
    TRACE_FIELD_NUMBER: _ClassVar[int]
    TRACE_LEVEL_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    priority: int
    timeout_ms: int
    trace: bool
    trace_level: int
    sequence: str
    def __init__(self, priority: _Optional[int] = ..., timeout_ms: _Optional[int] = ..., trace: bool = ..., trace_level: _Optional[int] = ..., sequence: _Optional[str] = ...) -> None: ...

class Input(_message.Message):
    __slots__ = ("name", "value", "quantization", "partial")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    QUANTIZATION_FIELD_NUMBER: _ClassVar[int]
    PARTIAL_FIELD_NUMBER: _ClassVar[int]
    name: str
    value: Value
    quantization: Quantization
    partial: bool
    def __init__(self, name: _Optional[str] = ..., value: _Optional[_Union[Value, _Mapping]] = ..., quantization: _Optional[_Union[Quantization, _Mapping]] = ..., partial: bool = ...) -> None: ...

class OutputRequest(_message.Message):
    __slots__ = ("name", "data_type", "quantization", "shared_memory")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DATA_TYPE_FIELD_NUMBER: _ClassVar[int]
    QUANTIZATION_FIELD_NUMBER: _ClassVar[int]
    SHARED_MEMORY_FIELD_NUMBER: _ClassVar[int]
    name: str
    data_type: DataType
    quantization: Quantization
    shared_memory: SharedMemory
    def __init__(self, name: _Optional[str] = ..., data_type: _Optional[_Union[DataType, str]] = ..., quantization: _Optional[_Union[Quantization, _Mapping]] = ..., shared_memory: _Optional[_Union[SharedMemory, _Mapping]] = ...) -> None: ...

class Output(_message.Message):
    __slots__ = ("name", "value", "quantization")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    QUANTIZATION_FIELD_NUMBER: _ClassVar[int]
    name: str
    value: Value
    quantization: Quantization
    def __init__(self, name: _Optional[str] = ..., value: _Optional[_Union[Value, _Mapping]] = ..., quantization: _Optional[_Union[Quantization, _Mapping]] = ...) -> None: ...

class Result(_message.Message):
    __slots__ = ("status", "message", "outputs", "trace")
    STATUS_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    TRACE_FIELD_NUMBER: _ClassVar[int]
    status: Status
    message: str
    outputs: _containers.RepeatedCompositeFieldContainer[Output]
    trace: Trace
    def __init__(self, status: _Optional[_Union[Status, str]] = ..., message: _Optional[str] = ..., outputs: _Optional[_Iterable[_Union[Output, _Mapping]]] = ..., trace: _Optional[_Union[Trace, _Mapping]] = ...) -> None: ...

class WaitEventRequest(_message.Message):
    __slots__ = ("event", "timeout_ms")
    EVENT_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_MS_FIELD_NUMBER: _ClassVar[int]
    event: str
    timeout_ms: int
    def __init__(self, event: _Optional[str] = ..., timeout_ms: _Optional[int] = ...) -> None: ...

class EventStatus(_message.Message):
    __slots__ = ("state", "result")
    class State(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        STATE_INVALID: _ClassVar[EventStatus.State]
        STATE_NONSIGNALLED: _ClassVar[EventStatus.State]
        STATE_SIGNALLED: _ClassVar[EventStatus.State]
    STATE_INVALID: EventStatus.State
    STATE_NONSIGNALLED: EventStatus.State
    STATE_SIGNALLED: EventStatus.State
    STATE_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    state: EventStatus.State
    result: Result
    def __init__(self, state: _Optional[_Union[EventStatus.State, str]] = ..., result: _Optional[_Union[Result, _Mapping]] = ...) -> None: ...

class Trace(_message.Message):
    __slots__ = ("level", "spans")
    LEVEL_FIELD_NUMBER: _ClassVar[int]
    SPANS_FIELD_NUMBER: _ClassVar[int]
    level: int
    spans: _containers.RepeatedCompositeFieldContainer[Span]
    def __init__(self, level: _Optional[int] = ..., spans: _Optional[_Iterable[_Union[Span, _Mapping]]] = ...) -> None: ...

class Span(_message.Message):
    __slots__ = ("name", "level", "start_ns", "duration_ns", "thread", "args")
    class ArgsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    LEVEL_FIELD_NUMBER: _ClassVar[int]
    START_NS_FIELD_NUMBER: _ClassVar[int]
    DURATION_NS_FIELD_NUMBER: _ClassVar[int]
    THREAD_FIELD_NUMBER: _ClassVar[int]
    ARGS_FIELD_NUMBER: _ClassVar[int]
    name: str
    level: int
    start_ns: int
    duration_ns: int
    thread: int
    args: _containers.ScalarMap[str, str]
    def __init__(self, name: _Optional[str] = ..., level: _Optional[int] = ..., start_ns: _Optional[int] = ..., duration_ns: _Optional[int] = ..., thread: _Optional[int] = ..., args: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Value(_message.Message):
    __slots__ = ("tensor", "sequence", "map")
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    MAP_FIELD_NUMBER: _ClassVar[int]
    tensor: Tensor
    sequence: Sequence
    map: Map
    def __init__(self, tensor: _Optional[_Union[Tensor, _Mapping]] = ..., sequence: _Optional[_Union[Sequence, _Mapping]] = ..., map: _Optional[_Union[Map, _Mapping]] = ...) -> None: ...

class Tensor(_message.Message):
    __slots__ = ("data_type", "shape", "data", "shared_memory")
    DATA_TYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    SHARED_MEMORY_FIELD_NUMBER: _ClassVar[int]
    data_type: DataType
    shape: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    shared_memory: SharedMemory
    def __init__(self, data_type: _Optional[_Union[DataType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ..., shared_memory: _Optional[_Union[SharedMemory, _Mapping]] = ...) -> None: ...

class Sequence(_message.Message):
    __slots__ = ("elements",)
    ELEMENTS_FIELD_NUMBER: _ClassVar[int]
    elements: _containers.RepeatedCompositeFieldContainer[Value]
    def __init__(self, elements: _Optional[_Iterable[_Union[Value, _Mapping]]] = ...) -> None: ...

class Map(_message.Message):
    __slots__ = ("keys", "scalars", "elements")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    SCALARS_FIELD_NUMBER: _ClassVar[int]
    ELEMENTS_FIELD_NUMBER: _ClassVar[int]
    keys: Tensor
    scalars: Tensor
    elements: Sequence
    def __init__(self, keys: _Optional[_Union[Tensor, _Mapping]] = ..., scalars: _Optional[_Union[Tensor, _Mapping]] = ..., elements: _Optional[_Union[Sequence, _Mapping]] = ...) -> None: ...

class SharedMemory(_message.Message):
    __slots__ = ("region", "offset", "byte_size")
    REGION_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    BYTE_SIZE_FIELD_NUMBER: _ClassVar[int]
    region: str
    offset: int
    byte_size: int
    def __init__(self, region: _Optional[str] = ..., offset: _Optional[int] = ..., byte_size: _Optional[int] = ...) -> None: ...

class Quantization(_message.Message):
    __slots__ = ("scales", "zero_points", "axis")
    SCALES_FIELD_NUMBER: _ClassVar[int]
    ZERO_POINTS_FIELD_NUMBER: _ClassVar[int]
    AXIS_FIELD_NUMBER: _ClassVar[int]
    scales: _containers.RepeatedScalarFieldContainer[float]
    zero_points: _containers.RepeatedScalarFieldContainer[int]
    axis: int
    def __init__(self, scales: _Optional[_Iterable[float]] = ..., zero_points: _Optional[_Iterable[int]] = ..., axis: _Optional[int] = ...) -> None: ...
