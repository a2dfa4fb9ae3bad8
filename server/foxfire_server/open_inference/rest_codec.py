"""Inference requests and responses to and from HTTP bodies: JSON, and the binary extension that follows it."""

import itertools
import math
import operator
import reprlib
from collections.abc import Generator, Iterator, Sequence
from typing import Any

from foxfire.dtypes import Array, is_whole, numpy_type
from foxfire.errors import FoxfireError, Status
from foxfire_proto import codec
from foxfire_server.door.budgets import too_large
from foxfire_server.door.http import json_text
from foxfire_server.door.http.json_body import member, parse_object, typed
from foxfire_server.door.http.json_text import LongArray
from foxfire_server.door.visit import Visit
from foxfire_server.open_inference.tensors import Input, Output, Request, whole_number
from foxfire_server.repository.signature import CODES, Signature

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"


def _invalid(message: str) -> FoxfireError:
    return FoxfireError(Status.INVALID_VALUE, message)


def read_request(visit: Visit, body: bytes, json_length: int, max_json_bytes: int) -> Request:
    """`json_length` bytes of JSON, and then the binary tensors."""
    if json_length > len(body):
        raise FoxfireError(Status.INVALID_SIZE, f"{JSON_LENGTH_HEADER} is {json_length}, but the body has {len(body)}")
    fields, binary, inputs = parse_object(body[:json_length], max_json_bytes), memoryview(body)[json_length:], []
    visit.id = member(fields, "id", str)
    for index, entry in enumerate(member(fields, "inputs", list, required=True)):
        place = f"inputs[{index}]"
        try:
            name = member(typed(entry, dict, "it"), "name", str, required=True)
            place = f"input {name!r}"
            tensor, binary = _read_input(name, entry, binary)
        except FoxfireError as error:
            raise error.within(place) from None
        inputs.append(tensor)
    if binary:
        raise FoxfireError(Status.INVALID_SIZE, f"{len(binary)} bytes follow the last input's binary_data_size")
    try:
        entries = [typed(each, dict, "each") for each in member(fields, "outputs", list)]
        outputs = [(member(each, "name", str, required=True), member(each, "parameters", dict)) for each in entries]
    except FoxfireError as error:
        raise error.within("outputs") from None
    return Request(visit.model, visit.version, visit.id, member(fields, "parameters", dict), inputs, outputs)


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
    elif type(data) is LongArray:
        data = (_as_sent(datatype, run) for run in _flatten_long(data, shape))
    elif data is not None:
        data, nesting = _unnest(data)
        _check_nesting(nesting, shape)
        data = _as_sent(datatype, data)
    return Input(name, datatype, shape, parameters, data), binary


def _as_sent(datatype: str, elements: list[Any]) -> list[Any]:
    """JSON's strings become the bytes that gRPC carries."""
    if datatype != "BYTES":
        return elements
    return [each.encode(errors="surrogatepass") if type(each) is str else each for each in elements]


def _unnest(data: Any) -> tuple[list[Any], list[int]]:
    """The elements, and the length of each level of lists around them."""
    items, nesting = [data], list[int]()
    while items and type(items[0]) is list:
        length = len(items[0])
        if len(nesting) == codec.MAX_RANK:
            raise _invalid("'data' is nested too deeply")
        if set(map(type, items)) != {list} or set(map(len, items)) != {length}:
            raise _ragged()
        items = items[0] if len(items) == 1 else list(itertools.chain.from_iterable(items))
        nesting.append(length)
    return items, nesting


def _unnest_long(data: LongArray) -> Generator[list[Any], None, list[int]]:
    """Yields the elements in runs, and returns the nesting."""
    rows, row_nesting = 0, list[int]()
    for run in data.runs():
        if type(run[0]) is LongArray:
            nesting = yield from _unnest_long(run[0])
        else:
            elements, (_, *nesting) = _unnest(run)
            yield elements
        if rows and nesting != row_nesting:
            raise _ragged()
        rows, row_nesting = rows + len(run), nesting
    return [rows, *row_nesting]


def _flatten_long(data: LongArray, shape: tuple[int, ...]) -> Iterator[list[Any]]:
    nesting = yield from _unnest_long(data)
    _check_nesting(nesting, shape)


def _ragged() -> FoxfireError:
    return FoxfireError(Status.INVALID_SHAPE, "the rows of 'data' differ in length")


def _check_nesting(nesting: list[int], shape: tuple[int, ...]) -> None:
    """Nesting may leave out axes of `shape`, but not contradict it: that would silently move the values."""
    cuts, allowed = (set(itertools.accumulate(dims, operator.mul, initial=1)) for dims in (nesting, shape))
    if 0 < math.prod(nesting) == math.prod(shape) and not cuts <= allowed:
        raise FoxfireError(Status.INVALID_SHAPE, f"'data' is nested as {nesting}, but 'shape' is {list(shape)}")


def read_bare_request(visit: Visit, body: bytes, signature: Signature) -> Request:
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
    return Request(visit.model, visit.version, "", {"binary_data_output": True}, [tensor], [])


def write_response(
    request: Request, version: str, outputs: Sequence[Output], visit: Visit, max_text_bytes: int
) -> tuple[list[bytes], list[bytes]]:
    """The pieces of the JSON, and the binary tensors that follow it."""
    asked, entries, binaries, elements = dict(request.outputs), [], [], 0
    for output in outputs:
        entry: dict[str, Any] = {"name": output.name, "datatype": output.datatype, "shape": output.shape}
        parameters, array = dict(output.parameters), output.array
        if array is None:
            parameters = {}  # Triton's C++ client takes any output with parameters for a binary one.
        elif asked.get(output.name, {}).get("binary_data", request.parameters.get("binary_data_output")) is True:
            binaries.append(codec.encode(array))
            parameters["binary_data_size"], array = len(binaries[-1]), None
        else:
            elements += array.size
            array = _as_text(output.name, array) if output.datatype == "BYTES" else array
        entries.append((entry | {"parameters": parameters} if parameters else entry, array))
    fields = {"model_name": request.model, "model_version": version, **({"id": request.id} if request.id else {})}
    if not json_text.is_long(elements):
        whole = [entry if array is None else entry | {"data": array.ravel().tolist()} for entry, array in entries]
        return [json_text.dump({**fields, "outputs": whole})], binaries
    text, size = [], 0
    for piece in _long_json(fields, entries):
        size += len(piece)
        if max(size, 2 * elements) > max_text_bytes:  # An element takes at least a digit and a comma.
            raise too_large("the answer as JSON, rather than binary data,", "max_answer_bytes", max_text_bytes)
        visit.check_present()
        visit.hold_answer(size)
        text.append(piece)
    return text, binaries


def _as_text(name: str, strings: Array) -> Array:
    """A Python step gives bytes, which JSON holds only if they are text."""
    items = strings.ravel().tolist()
    try:
        return codec.decode_strings(strings.shape, items) if items and isinstance(items[0], bytes) else strings
    except FoxfireError as error:
        raise error.within(f"output {name!r} must be asked for with the parameter binary_data") from None


def _long_json(fields: dict[str, Any], entries: Sequence[tuple[dict[str, Any], Array | None]]) -> Iterator[bytes]:
    """Each object is written without its closing brace, so that a long member can follow."""
    yield json_text.dump(fields)[:-1] + b',"outputs":['
    for index, (entry, array) in enumerate(entries):
        yield (b"," if index else b"") + json_text.dump(entry)[:-1]
        if array is not None:
            yield b',"data":'
            yield from json_text.dump_elements(array)
        yield b"}"
    yield b"]}"
