"""Inference requests and responses to and from HTTP bodies: JSON, and the binary extension that follows it."""

import itertools
import json
import math
import operator
import reprlib
import zlib
from collections.abc import Sequence
from typing import Any, TypeVar

from foxfire.dtypes import is_whole, numpy_type
from foxfire.errors import FoxfireError, Status
from foxfire_proto import codec
from foxfire_server.open_inference.tensors import Input, Output, Request, whole_number
from foxfire_server.repository.signature import CODES, Signature

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
WINDOW_BITS = {"gzip": zlib.MAX_WBITS | 16, "deflate": zlib.MAX_WBITS}

_Kind = TypeVar("_Kind")
_KINDS = {dict: "an object", list: "an array", str: "a string", bool: "true or false", type(None): "null"}


def _invalid(message: str) -> FoxfireError:
    return FoxfireError(Status.INVALID_VALUE, message)


def too_large(what: str, limit: str, size: int) -> FoxfireError:
    return FoxfireError(Status.NO_SYSTEM_MEMORY, f"{what} is too large: the limit {limit} is {size}")


def parse_object(data: bytes, max_bytes: int) -> dict[str, Any]:
    """A JSON object; an empty body counts as an empty one."""
    if len(data) > max_bytes:
        raise too_large("the JSON", "max_json_bytes", max_bytes)
    try:
        value = json.loads(data) if data.strip() else {}
    except RecursionError:
        raise _invalid("the JSON is nested too deeply") from None
    except ValueError as error:
        raise _invalid(f"the body is not JSON: {error}") from None
    return _typed(value, dict, "the body")


def _typed(value: Any, kind: type[_Kind], place: str) -> _Kind:
    if type(value) is not kind:
        raise _invalid(f"{place} must be {_KINDS[kind]}, got {_KINDS.get(type(value), 'a number')}")
    return value


def member(holder: dict[str, Any], key: str, kind: type[_Kind], *, required: bool = False) -> _Kind:
    """A member of a JSON object. One that is null or absent is empty, unless it is required."""
    value = holder.get(key)
    if value is None and required:
        raise _invalid(f"{key!r} is missing; found only {', '.join(map(repr, itertools.islice(holder, 8))) or '{}'}")
    return kind() if value is None else _typed(value, kind, repr(key))


def read_request(model: str, version: str, body: bytes, json_length: int, max_json_bytes: int) -> Request:
    """`json_length` bytes of JSON, and then the binary tensors."""
    if json_length > len(body):
        raise FoxfireError(Status.INVALID_SIZE, f"{JSON_LENGTH_HEADER} is {json_length}, but the body has {len(body)}")
    fields, binary, inputs = parse_object(body[:json_length], max_json_bytes), memoryview(body)[json_length:], []
    for index, entry in enumerate(member(fields, "inputs", list, required=True)):
        place = f"inputs[{index}]"
        try:
            name = member(_typed(entry, dict, "it"), "name", str, required=True)
            place = f"input {name!r}"
            tensor, binary = _read_input(name, entry, binary)
        except FoxfireError as error:
            raise error.within(place) from None
        inputs.append(tensor)
    if binary:
        raise FoxfireError(Status.INVALID_SIZE, f"{len(binary)} bytes follow the last input's binary_data_size")
    try:
        entries = [_typed(each, dict, "each") for each in member(fields, "outputs", list)]
        outputs = [(member(each, "name", str, required=True), member(each, "parameters", dict)) for each in entries]
    except FoxfireError as error:
        raise error.within("outputs") from None
    return Request(model, version, member(fields, "id", str), member(fields, "parameters", dict), inputs, outputs)


def _read_input(name: str, entry: dict[str, Any], binary: memoryview) -> tuple[Input, memoryview]:
    """One input, and the binary data that is left after it."""
    datatype, parameters = member(entry, "datatype", str, required=True), member(entry, "parameters", dict)
    dims = member(entry, "shape", list, required=True)
    if len(dims) > codec.MAX_RANK or not all(is_whole(dim) and abs(dim) < 1 << 64 for dim in dims):
        message = f"'shape' must be at most {codec.MAX_RANK} whole numbers of 64 bits, got {reprlib.repr(dims)}"
        raise FoxfireError(Status.INVALID_SHAPE, message)
    shape = tuple(map(int, dims))
    data = entry.get("data")
    if "binary_data_size" in parameters:
        size = whole_number(parameters, "binary_data_size")
        if data is not None:
            raise _invalid("it has both 'data' and binary_data_size")
        if size > len(binary):
            message = f"binary_data_size is {size}, but {len(binary)} bytes are left after {JSON_LENGTH_HEADER}"
            raise FoxfireError(Status.INVALID_SIZE, message)
        data, binary = binary[:size], binary[size:]
    elif data is not None:
        data = _flatten(data, shape)
        if datatype == "BYTES":
            data = [each.encode(errors="surrogatepass") if type(each) is str else each for each in data]
    return Input(name, datatype, shape, parameters, data), binary


def _flatten(data: Any, shape: tuple[int, ...]) -> list[Any]:
    """Nesting may leave out axes of `shape`, but not contradict it: that would silently move the values."""
    items, nesting = [data], list[int]()
    while items and type(items[0]) is list:
        length = len(items[0])
        if len(nesting) == codec.MAX_RANK:
            raise _invalid("'data' is nested too deeply")
        if any(type(each) is not list or len(each) != length for each in items):
            raise FoxfireError(Status.INVALID_SHAPE, "the rows of 'data' differ in length")
        items = items[0] if len(items) == 1 else list(itertools.chain.from_iterable(items))
        nesting.append(length)
    cuts, allowed = (set(itertools.accumulate(dims, operator.mul, initial=1)) for dims in (nesting, shape))
    if items and len(items) == math.prod(shape) and not cuts <= allowed:
        raise FoxfireError(Status.INVALID_SHAPE, f"'data' is nested as {nesting}, but 'shape' is {list(shape)}")
    return items


def read_bare_request(model: str, version: str, body: bytes, signature: Signature) -> Request:
    """A body that is only the bytes of the model's one input: one row of it, if the model takes rows."""
    required = [each for each in signature.inputs.values() if each.required]
    if len(required) != 1 or (datatype := required[0].datatype) is None:
        raise _invalid(f"a {JSON_LENGTH_HEADER} of 0 needs a model with one tensor input")
    shape = [-1] if required[0].shape is None else list(required[0].shape)
    shape[: signature.batched] = [1] * signature.batched
    if shape.count(-1) > 1:
        raise _invalid(f"a {JSON_LENGTH_HEADER} of 0 needs an input with at most one variable size, not {shape}")
    count = 1 if datatype == "BYTES" else len(body) // numpy_type(CODES[datatype]).itemsize
    dims = tuple(count // (-math.prod(shape) or 1) if dim == -1 else dim for dim in shape)
    tensor = Input(required[0].name, datatype, dims, {}, [body] if datatype == "BYTES" else body)
    return Request(model, version, "", {"binary_data_output": True}, [tensor], [])


def write_response(request: Request, version: str, outputs: Sequence[Output]) -> tuple[bytes, int | None]:
    """The body and, if binary tensors follow its JSON, the length of that JSON."""
    asked, entries, binaries = dict(request.outputs), [], []
    for output in outputs:
        entry: dict[str, Any] = {"name": output.name, "datatype": output.datatype, "shape": output.shape}
        parameters = dict(output.parameters)
        if output.array is None:
            parameters = {}  # Triton's C++ client takes any output with parameters for a binary one.
        elif asked.get(output.name, {}).get("binary_data", request.parameters.get("binary_data_output")) is True:
            binaries.append(codec.encode(output.array))
            parameters["binary_data_size"] = len(binaries[-1])
        else:
            entry["data"] = output.array.ravel().tolist()
        entries.append(entry | {"parameters": parameters} if parameters else entry)
    fields = {"model_name": request.model, "model_version": version, **({"id": request.id} if request.id else {})}
    head = dump({**fields, "outputs": entries})
    return (b"".join([head, *binaries]), len(head)) if binaries else (head, None)


def dump(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
