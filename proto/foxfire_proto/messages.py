"""The messages of foxfire.v1.Onnxifi to and from the runtime's own types. The server and the client share these."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from foxfire.descriptors import Descriptor, Quantization, Result, SharedMemory, code_of, copy_value
from foxfire.dtypes import Array, ValueSpec, ValueType, numpy_type, type_code
from foxfire.errors import FoxfireError, Status
from foxfire.report import NodeReport, PartitionReport, Report, Support
from foxfire.state import Carried
from foxfire.tracing import Span, Trace, TraceLevel
from foxfire_proto import codec
from foxfire_proto import onnxifi_pb2 as _generated

# The generated type stubs reject plain integers as enum values, which protobuf accepts.
pb: Any = _generated
SERVICE = pb.DESCRIPTOR.services_by_name["Onnxifi"]

_KINDS: tuple[Any, ...] = ("tensor", "sequence", "map", "optional")
_SUPPORT = (None, Support.NATIVE, Support.EMULATED, Support.UNSUPPORTED)


def parse(message_class: Any, data: bytes) -> Any:
    try:
        return message_class.FromString(data)
    except DecodeError as error:
        raise FoxfireError(Status.INVALID_PROTOBUF, f"the request is not a {message_class.__name__}: {error}") from None


def _text(text: str) -> str:
    """Protobuf refuses lone surrogates, which a message may quote."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def read_status(value: int) -> Status:
    """A newer server may have a status that this side does not."""
    try:
        return Status(value)
    except ValueError:
        return Status.INTERNAL_ERROR


# Values are written in place, because building a message from another copies the tensor's bytes again.


def write_value(message: Any, value: Any) -> None:
    if isinstance(value, Descriptor):
        message.tensor.data_type = code_of(value)
        message.tensor.shape.extend(value.shape or ())
        _write_window(message.tensor.shared_memory, value.value)
    elif isinstance(value, Mapping):
        _write_map(message.map, value)
    elif isinstance(value, list | tuple):
        _write_sequence(message.sequence, value)
    elif value is not None:
        _write_tensor(message.tensor, np.asarray(value))


def read_value(message: Any) -> Any:
    match message.WhichOneof("kind"):
        case "tensor":
            return _read_tensor(message.tensor)
        case "sequence":
            return [read_value(each) for each in message.sequence.elements]
        case "map":
            return _read_map(message.map)
    return None


def _write_tensor(message: Any, array: Array) -> None:
    message.data_type = type_code(array.dtype)
    message.shape.extend(array.shape)
    message.data = codec.encode(array)


def _read_tensor(message: Any) -> Array:
    if message.HasField("shared_memory"):
        raise FoxfireError(Status.UNSUPPORTED_MEMORY_TYPE, "a tensor in a sequence or map cannot be in shared memory")
    if not message.HasField("data") and codec.element_count(message.data_type, message.shape):
        raise FoxfireError(Status.INVALID_MEMORY_LOCATION, "the tensor has elements but no data")
    return codec.decode(message.data_type, message.shape, message.data)


def _write_sequence(message: Any, elements: Any) -> None:
    message.SetInParent()
    for element in elements:
        write_value(message.elements.add(), element)


def _write_map(message: Any, value: Mapping[Any, Any]) -> None:
    _write_tensor(message.keys, _column(list(value)) if value else np.zeros(0, np.int64))
    if value and all(map(np.isscalar, value.values())):
        _write_tensor(message.scalars, _column(list(value.values())))
    else:
        _write_sequence(message.elements, value.values())


def _column(items: list[Any]) -> Array:
    return np.array(items, dtype=object if any(isinstance(item, str) for item in items) else None)


def _read_map(message: Any) -> dict[Any, Any]:
    keys = _read_tensor(message.keys)
    if keys.ndim != 1 or keys.dtype.kind not in "iuO":
        raise FoxfireError(Status.INVALID_VALUE, "a map's keys must be one dimension of integers or strings")
    if message.HasField("scalars"):
        values = _read_tensor(message.scalars).ravel().tolist()
    else:
        values = [read_value(each) for each in message.elements.elements]
    if not len(keys) == len(values) == len(set(keys.tolist())):
        message = f"a map needs one value for each key and no key twice; got {len(keys)} keys and {len(values)} values"
        raise FoxfireError(Status.INVALID_VALUE, message)
    return dict(zip(keys.tolist(), values, strict=True))


def _write_window(message: Any, window: SharedMemory) -> None:
    message.CopyFrom(pb.SharedMemory(region=window.region, offset=window.offset, byte_size=window.byte_size))


def _read_window(message: Any) -> SharedMemory:
    return SharedMemory(message.region, message.byte_size, message.offset)


def write_quantization(owner: Any, quantization: Quantization | None) -> None:
    if quantization is not None:
        owner.quantization.CopyFrom(pb.Quantization(**vars(quantization)))


def read_quantization(owner: Any) -> Quantization | None:
    if not owner.HasField("quantization"):
        return None
    return Quantization(list(owner.quantization.scales), list(owner.quantization.zero_points), owner.quantization.axis)


def write_input(message: Any, given: Descriptor) -> None:
    message.name, message.partial = given.name, given.partial
    write_value(message.value, given if isinstance(given.value, SharedMemory) else given.value)
    write_quantization(message, given.quantization)


def read_input(message: Any) -> Descriptor:
    try:
        return _read_named(message, message.partial)
    except FoxfireError as error:
        raise error.within(f"input {message.name!r}") from None


def _read_named(message: Any, partial: bool = False) -> Descriptor:
    """An Input or an Output."""
    tensor, quantization = message.value.tensor, read_quantization(message)
    if not tensor.HasField("shared_memory"):
        return Descriptor(message.name, read_value(message.value), quantization=quantization, partial=partial)
    window, dtype, shape = _read_window(tensor.shared_memory), numpy_type(tensor.data_type), tuple(tensor.shape)
    return Descriptor(message.name, window, dtype=dtype, shape=shape, quantization=quantization, partial=partial)


def write_carried(message: Any, pair: Carried) -> None:
    message.input, message.output, message.visible = pair.input, pair.output, pair.visible
    if pair.initial is not None:
        write_value(message.initial, np.asarray(pair.initial))
    if pair.appends_along is not None:
        message.appends_along = pair.appends_along


def read_carried(message: Any) -> Carried:
    axis = message.appends_along if message.HasField("appends_along") else None
    return Carried(message.input, message.output, read_value(message.initial), axis, message.visible)


def write_output_request(message: Any, wanted: Descriptor) -> None:
    message.name, message.data_type = wanted.name, code_of(wanted)
    write_quantization(message, wanted.quantization)
    if isinstance(wanted.value, SharedMemory):
        _write_window(message.shared_memory, wanted.value)
    elif wanted.value is not None:
        raise FoxfireError(Status.UNSUPPORTED_MEMORY_TYPE, "a server can write to SharedMemory, but not to an array")


def read_output_request(message: Any) -> Descriptor:
    try:
        window = _read_window(message.shared_memory) if message.HasField("shared_memory") else None
        dtype = numpy_type(message.data_type) if message.data_type else None
        return Descriptor(message.name, window, dtype=dtype, quantization=read_quantization(message))
    except FoxfireError as error:
        raise error.within(f"output {message.name!r}") from None


def write_result(message: Any, result: Result) -> None:
    message.SetInParent()
    message.status, message.message = result.status, _text(result.message)
    for name, value in result.outputs.items():
        output = message.outputs.add(name=name)
        write_value(output.value, value)
        write_quantization(output, result.quantization.get(name))
    if result.trace is not None:
        message.trace.level = result.trace.level
        for span in result.trace.spans:
            message.trace.spans.add(
                name=_text(span.name),
                level=span.level,
                start_ns=span.start_ns,
                duration_ns=max(span.duration_ns, 0),
                thread=span.thread,
                args={key: _text(str(text)) for key, text in span.args.items()},
            )


def read_result(message: Any) -> Result:
    """Its arrays are writable, as those of a run in process are."""
    outputs = [_read_named(each) for each in message.outputs]
    trace = None
    if message.HasField("trace"):
        spans = [
            Span(each.name, TraceLevel(each.level), each.start_ns, each.duration_ns, each.thread, dict(each.args))
            for each in message.trace.spans
        ]
        trace = Trace(TraceLevel(message.trace.level), spans)
    return Result(
        read_status(message.status),
        message.message,
        {each.name: each if isinstance(each.value, SharedMemory) else copy_value(each.value) for each in outputs},
        {each.name: each.quantization for each in outputs if each.quantization is not None},
        trace,
    )


def spec_message(spec: ValueSpec) -> Any:
    return pb.ValueSpec(name=spec.name, type=_type_message(spec.declared), required=spec.required)


def read_spec(message: Any) -> ValueSpec:
    return ValueSpec(message.name, _read_type(message.type), message.required)


def _type_message(declared: ValueType) -> Any:
    message = pb.ValueType(kind=_KINDS.index(declared.kind), data_type=declared.code)
    if declared.shape is not None:
        message.shape.SetInParent()
        for dim in declared.shape:
            message.shape.dimensions.add(**{"symbol" if isinstance(dim, str) else "size": dim})
    if declared.element is not None:
        message.element.CopyFrom(_type_message(declared.element))
    return message


def _read_type(message: Any) -> ValueType:
    dims = (getattr(dim, kind) if (kind := dim.WhichOneof("value")) else None for dim in message.shape.dimensions)
    shape = tuple(dims) if message.HasField("shape") else None
    element = _read_type(message.element) if message.HasField("element") else None
    return ValueType(_KINDS[message.kind], message.data_type, shape, element)


def report_message(report: Report) -> Any:
    message = pb.Report(
        status=report.status,
        message=_text(report.message),
        memory_bytes=_uint64(report.memory_bytes),
        batchable=report.batchable,
        batching_reason=_text(report.batching_reason),
    )
    for node in report.nodes:
        message.nodes.add(**vars(node) | {"support": _SUPPORT.index(node.support), "reason": _text(node.reason)})
    for partition in report.partitions:
        message.partitions.add(**vars(partition) | {"memory_bytes": _uint64(partition.memory_bytes)})
    return message


def _uint64(estimate: int) -> int:
    """The shapes in a hostile model can multiply to any size."""
    return min(max(estimate, 0), 2**64 - 1)


def read_report(message: Any) -> Report:
    nodes = tuple(
        NodeReport(
            node.name,
            node.op_type,
            _SUPPORT[node.support] or Support.UNSUPPORTED,
            node.device if node.HasField("device") else None,
            node.reason,
            node.domain,
            read_status(node.status),
            node.partition if node.HasField("partition") else None,
        )
        for node in message.nodes
    )
    partitions = tuple(
        PartitionReport(tuple(each.devices), each.memory_bytes, tuple(each.depends_on)) for each in message.partitions
    )
    status = read_status(message.status)
    return Report(
        status, message.message, nodes, partitions, message.memory_bytes, message.batchable, message.batching_reason
    )
