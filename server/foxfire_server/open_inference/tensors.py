"""Requests and responses as both protocols hand them over, and the way between their tensors and arrays."""

import functools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from foxfire.dtypes import Array, Value, describe, is_whole, numpy_type, type_code
from foxfire.errors import FoxfireError, Status
from foxfire_proto import codec
from foxfire_server.door.http.json_text import LongArray
from foxfire_server.door.shared_memory import SharedRegion, SharedRegions
from foxfire_server.door.turns import in_turns
from foxfire_server.repository.signature import CODES, DATATYPES, Signature, Tensor, check_input, reshape

Parameters = Mapping[str, Any]

_SPAN_KEYS = ("shared_memory_region", "shared_memory_byte_size", "shared_memory_offset")
_ELEMENT_TYPES: dict[str, set[type]] = {"b": {bool, int}, "i": {int}, "u": {int}, "O": {bytes}}
_FLOAT_ELEMENT_TYPES = {int, float, type(None)}  # JSON has no NaN, so null is how a missing value is sent.


@dataclass(slots=True)
class Input:
    """`data` is the raw form, a flat list of Python values, lazy runs of a long one, or None for shared memory."""

    name: str
    datatype: str
    shape: tuple[int, ...]
    parameters: Parameters
    data: bytes | memoryview | list[Any] | Iterator[list[Any]] | None


@dataclass(slots=True)
class Request:
    """`outputs` pairs each requested name with its parameters; if there are none, all are meant."""

    model: str
    version: str
    id: str
    parameters: Parameters
    inputs: list[Input]
    outputs: Sequence[tuple[str, Parameters]]


@dataclass(slots=True)
class Output:
    """`array` is None if the data went to shared memory."""

    name: str
    datatype: str
    shape: tuple[int, ...]
    parameters: dict[str, Any]
    array: Array | None


@dataclass(frozen=True, slots=True)
class RegionSpan:
    region: SharedRegion
    offset: int
    byte_size: int


@dataclass(slots=True)
class Wanted:
    """A requested output, and how it is to be returned."""

    tensor: Tensor
    top: int = 0
    span: RegionSpan | None = None


def whole_number(parameters: Parameters, key: str) -> int:
    """A parameter that is 0 when it is absent."""
    value = parameters.get(key, 0)
    if type(value) is not int or not 0 <= value < 1 << 64:
        raise FoxfireError(Status.INVALID_VALUE, f"parameter {key!r} must be a whole number from 0, got {value!r:.60}")
    return value


def find_span(parameters: Parameters, regions: SharedRegions) -> RegionSpan | None:
    if not any(key in parameters for key in _SPAN_KEYS):
        return None
    name = parameters.get(_SPAN_KEYS[0])
    if not isinstance(name, str) or _SPAN_KEYS[1] not in parameters:
        message = f"shared memory needs both {_SPAN_KEYS[0]}, a string, and {_SPAN_KEYS[1]}"
        raise FoxfireError(Status.INVALID_MEMORY_LOCATION, message)
    byte_size, offset = (whole_number(parameters, key) for key in _SPAN_KEYS[1:])
    region = regions.get(name)
    region.locate(offset, byte_size)
    return RegionSpan(region, offset, byte_size)


def _find(kind: str, name: str, tensors: Mapping[str, Tensor], so_far: Mapping[str, object]) -> Tensor:
    tensor = tensors.get(name)
    if tensor is None:
        message = f"the model has no {kind} {name!r}; it has {', '.join(map(repr, tensors)) or 'none'}"
        raise FoxfireError(Status.UNIDENTIFIED_NAME, message)
    if name in so_far:
        raise FoxfireError(Status.INVALID_NAME, f"{kind} {name!r} is given twice")
    if not tensor.travels:
        raise _no_wire_form(f"{kind} {name!r} is {tensor.onnx_type}")
    return tensor


def _no_wire_form(what: str) -> FoxfireError:
    message = f"{what}, which Open Inference cannot carry; use the ONNXIFI service"
    return FoxfireError(Status.UNSUPPORTED_DATATYPE, message)


@functools.lru_cache
def _datatype(dtype: np.dtype[Any]) -> str | None:
    return DATATYPES.get(type_code(dtype))


def read_inputs(inputs: Sequence[Input], signature: Signature, regions: SharedRegions) -> dict[str, Array]:
    arrays: dict[str, Array] = {}
    for each in inputs:
        tensor = _find("input", each.name, signature.inputs, arrays)
        try:
            arrays[each.name] = _read(each, tensor, signature.max_rows, regions)
        except FoxfireError as error:
            raise error.within(f"input {each.name!r}") from None
    return arrays


def _read(given: Input, tensor: Tensor, max_rows: int, regions: SharedRegions) -> Array:
    if given.datatype != tensor.datatype:
        status = Status.MISMATCHING_DATATYPE if given.datatype in CODES else Status.INVALID_DATATYPE
        raise FoxfireError(status, f"expected datatype {tensor.datatype}, got {given.datatype!r}")
    code, shape, data = CODES[given.datatype], given.shape, given.data
    if given.parameters and (span := find_span(given.parameters, regions)):
        if data is not None:
            raise FoxfireError(Status.INVALID_VALUE, "it has both data and a shared memory region")
        data = span.region.read(span.offset, span.byte_size)
    if data is None:
        raise FoxfireError(Status.INVALID_SIZE, "it has no data")
    if isinstance(data, (bytes, memoryview)):
        array = codec.decode(code, shape, data, not tensor.is_binary)
    else:
        array = _from_elements(given.datatype, shape, data, not tensor.is_binary)
    check_input(tensor, shape, max_rows)
    return array if tensor.model_shape is None else reshape(array, tensor.shape or (), tensor.model_shape)


def _from_elements(
    datatype: str, shape: tuple[int, ...], elements: list[Any] | Iterator[list[Any]], as_text: bool
) -> Array:
    count = codec.element_count(CODES[datatype], shape)
    if isinstance(elements, list):
        flat = _convert(datatype, elements, as_text)
    else:
        flat = np.concatenate(list(in_turns(_convert(datatype, run, as_text) for run in elements)))
    if flat.size != count:
        raise FoxfireError(Status.INVALID_SIZE, f"shape {list(shape)} needs {count} elements, got {flat.size}")
    return flat.reshape(shape)


def _convert(datatype: str, elements: list[Any], as_text: bool) -> Array:
    """NumPy alone would turn 1.5 into 1, and "2" into 2."""
    dtype = numpy_type(CODES[datatype])
    allowed = _ELEMENT_TYPES.get(dtype.kind, _FLOAT_ELEMENT_TYPES)
    if not set(map(type, elements)) <= allowed or dtype.kind == "b":
        for element in elements:
            whole = dtype.kind in "iu" and is_whole(element) and abs(element) < 2**53
            if not (type(element) in allowed or whole) or (dtype.kind == "b" and element not in (0, 1)):
                shown = element.decode(errors="replace") if isinstance(element, bytes) else element
                raise FoxfireError(Status.INVALID_VALUE, f"{_sketch(shown)} is not a {datatype} value")
        elements = list(map(int, elements)) if dtype.kind in "iu" else elements
    if dtype.kind == "O":
        return codec.decode_strings([len(elements)], elements, as_text)
    try:
        with np.errstate(over="raise"):
            return np.array(elements, np.float32 if datatype == "BF16" else dtype).astype(dtype, copy=False)
    except (OverflowError, FloatingPointError):
        raise FoxfireError(Status.INVALID_VALUE, f"a value is out of the range of {datatype}") from None


def _sketch(element: object) -> str:
    containers: dict[type, str] = {list: "a list", LongArray: "a list", dict: "an object"}
    return containers.get(type(element)) or json.dumps(element)[:60]


def select_outputs(
    requested: Sequence[tuple[str, Parameters]], signature: Signature, regions: SharedRegions
) -> list[Wanted]:
    if not requested:
        everything = [Wanted(tensor) for tensor in signature.outputs.values() if tensor.travels]
        if everything:
            return everything
        requested = [(name, {}) for name in signature.outputs]  # To say why none can travel.
    wanted: dict[str, Wanted] = {}
    for name, parameters in requested:
        each = wanted[name] = Wanted(_find("output", name, signature.outputs, wanted))
        if parameters:
            try:
                each.top, each.span = whole_number(parameters, "classification"), find_span(parameters, regions)
                if each.top and each.span:
                    raise FoxfireError(Status.INVALID_VALUE, "classification cannot go to shared memory")
            except FoxfireError as error:
                raise error.within(f"output {name!r}") from None
    return list(wanted.values())


def write_output(wanted: Wanted, value: Value, batched: bool) -> Output:
    tensor, parameters = wanted.tensor, dict[str, Any]()
    array = value
    if tensor.classes is not None and isinstance(value, list):
        array = tensor.as_table(value)
        parameters["labels"] = json.dumps(tensor.classes)
    if not isinstance(array, np.ndarray) or (datatype := _datatype(array.dtype)) is None:
        raise _no_wire_form(f"output {tensor.name!r} is a {describe(array)}")
    try:
        if tensor.model_shape is not None:
            array = reshape(array, tensor.model_shape, tensor.shape or ())
        if wanted.top:
            array, datatype = _classify(array, wanted.top, tensor.labels, batched and array.ndim > 0), "BYTES"
        if (span := wanted.span) is None:
            return Output(tensor.name, datatype, array.shape, parameters, array)
        data = codec.encode(array)
        span.region.write(span.offset, span.byte_size, data)
    except FoxfireError as error:
        raise error.within(f"output {tensor.name!r}") from None
    parameters |= zip(_SPAN_KEYS, (span.region.name, len(data), span.offset), strict=True)
    return Output(tensor.name, datatype, array.shape, parameters, None)


def _classify(scores: Array, top: int, labels: Sequence[str], batched: bool) -> Array:
    """The `top` largest of each row as "value:index" or "value:index:label". Ties go to the lower index, NaN last."""
    if scores.dtype.kind == "O":
        raise FoxfireError(Status.INVALID_VALUE, "classification needs numbers, not strings")
    rows = scores.reshape(len(scores), math.prod(scores.shape[1:])) if batched else scores.reshape(1, scores.size)
    if rows.dtype.kind in "iub":
        descending, spec = ~rows, "d"
    else:
        rows = rows.astype(np.float64)
        descending, spec = -rows, "f"
    order = np.argsort(descending, axis=1, kind="stable")[:, : min(top, rows.shape[1])]
    texts = [
        f"{value:{spec}}:{index}" + (f":{labels[index]}" if index < len(labels) and labels[index] else "")
        for value, index in zip(
            np.take_along_axis(rows, order, 1).ravel().tolist(), order.ravel().tolist(), strict=True
        )
    ]
    return np.array(texts, object).reshape(order.shape if batched else order.shape[1:])
