"""Inference requests and responses to and from their protobuf messages."""

from collections.abc import Iterator, Sequence
from typing import Any

from foxfire.errors import FoxfireError, Status
from foxfire_proto import codec
from foxfire_server.door.visit import Visit
from foxfire_server.open_inference.tensors import Input, Output, Parameters, Request

_TYPED_FIELDS = {
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    **{name: f"{name.lower()}_contents" for name in ("BOOL", "INT64", "UINT64", "FP32", "FP64", "BYTES")},
}
_NO_PARAMETERS: Parameters = {}
_RUN_ELEMENTS = 1 << 14


def read_parameters(parameters: Any) -> Parameters:
    if not parameters:
        return _NO_PARAMETERS
    choices = ((key, value, value.WhichOneof("parameter_choice")) for key, value in parameters.items())
    return {key: getattr(value, choice) for key, value, choice in choices if choice}


def read_request(message: Any, visit: Visit) -> Request:
    visit.model, visit.version, visit.id = message.model_name, message.model_version, message.id
    raw, used, inputs = message.raw_input_contents, 0, []
    for tensor in message.inputs:
        parameters = read_parameters(tensor.parameters)
        data: Any = None
        if tensor.HasField("contents") and tensor.contents.ListFields():
            if raw:
                raise FoxfireError(Status.INVALID_VALUE, "a request has either raw_input_contents or typed contents")
            data = _typed_contents(tensor)
        elif "shared_memory_region" not in parameters:
            data = raw[used] if used < len(raw) else None if raw else []
            used += 1
        inputs.append(Input(tensor.name, tensor.datatype, tuple(tensor.shape), parameters, data))
    if raw and used != len(raw):
        raise FoxfireError(Status.INVALID_SIZE, f"expected {used} entries in raw_input_contents, got {len(raw)}")
    outputs = [(each.name, read_parameters(each.parameters)) for each in message.outputs]
    parameters = read_parameters(message.parameters)
    return Request(visit.model, visit.version, visit.id, parameters, inputs, outputs)


def _typed_contents(tensor: Any) -> list[Any] | Iterator[list[Any]]:
    fields = {field.name: values for field, values in tensor.contents.ListFields()}
    expected = _TYPED_FIELDS.get(tensor.datatype, "raw_input_contents")
    if fields.keys() != {expected}:
        message = f"input {tensor.name!r}: {tensor.datatype!r} data belongs in {expected}, got {', '.join(fields)}"
        raise FoxfireError(Status.INVALID_DATATYPE, message)
    values = fields[expected]
    if len(values) <= _RUN_ELEMENTS:
        return list(values)
    return (values[start : start + _RUN_ELEMENTS] for start in range(0, len(values), _RUN_ELEMENTS))


def write_response(message: Any, request: Request, version: str, outputs: Sequence[Output]) -> None:
    """Always raw: tritonclient cannot read typed contents."""
    message.model_name, message.model_version, message.id = request.model, version, request.id
    for output in outputs:
        tensor = message.outputs.add(name=output.name, datatype=output.datatype, shape=output.shape)
        for key, value in output.parameters.items():
            setattr(tensor.parameters[key], "string_param" if isinstance(value, str) else "int64_param", value)
        message.raw_output_contents.append(b"" if output.array is None else codec.encode(output.array))
