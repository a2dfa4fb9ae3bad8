"""Walks a binary model without parsing its weights.

Protobuf would copy every weight twice and cannot parse more than 2 GB. So each large `raw_data` is cut out first,
and its tensor is given an `external_data` entry that says where in the model's own bytes it lies.
"""

from typing import BinaryIO

import onnx

from foxfire.errors import FoxfireError, Status
from foxfire.limits import LIMITS, SMALL_TENSOR_ELEMENTS

SPAN_KEY = "foxfire.span"

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
# For each message, the numbers of the fields that can lead to a weight.
_CHILDREN: dict[str, dict[int, str]] = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {},
}
_RAW_DATA = 9
_SHORT = SMALL_TENSOR_ELEMENTS // 4  # No shorter message holds a large tensor, even of 2-bit elements.
_MAX_DEPTH = 100  # Protobuf's own.
_MAX_FIELDS = 4096  # A node, attribute or tensor with more is a long list of scalars, and is passed through whole.


class MalformedError(Exception):
    """The bytes are not a protobuf message."""


class CutOffError(MalformedError):
    """The model's graph runs past the end of the bytes."""


def strip_weights(stream: BinaryIO, size: int) -> bytes:
    """The model in `stream`, with spans in place of its large weights."""
    stream.seek(0)
    return _message(stream, size, "model", 0)


def _message(stream: BinaryIO, end: int, kind: str, depth: int) -> bytes:
    if depth > _MAX_DEPTH:
        raise too_deep()
    pieces: list[bytes] = []
    kept_from = position = stream.tell()
    children = _CHILDREN[kind]
    # Besides its nodes, a graph lists their weights and the types of their values.
    allowed = _MAX_FIELDS + (4 * LIMITS.max_nodes if kind in ("model", "function", "graph") else 0)
    for _ in range(allowed):
        if position >= end:
            break
        start = position
        tag = _read_varint(stream)
        number, length = tag >> 3, _payload_length(stream, tag)
        payload = stream.tell()
        position = payload + length
        if position > end:
            if depth == 0 and start > 0 and number in children:
                raise CutOffError(f"it has {end} bytes, and needs at least {position}")
            raise MalformedError
        if length > _SHORT and (number in children or (kind == "tensor" and number == _RAW_DATA)):
            if kind == "tensor":
                entry = onnx.StringStringEntryProto(key=SPAN_KEY, value=f"{payload}:{length}")
                field = onnx.TensorProto(external_data=[entry]).SerializeToString()
            else:
                body = _message(stream, position, children[number], depth + 1)
                field = _varint(tag) + _varint(len(body)) + body
            stream.seek(kept_from)
            pieces += (stream.read(start - kept_from), field)
            kept_from = position
        stream.seek(position)
    else:
        if allowed > _MAX_FIELDS:
            message = f"the {kind} has over {allowed} parts; the limit max_nodes is {LIMITS.max_nodes}"
            raise FoxfireError(Status.NO_SYSTEM_RESOURCES, message)
    stream.seek(kept_from)
    pieces.append(stream.read(end - kept_from))
    return b"".join(pieces)


def too_deep() -> FoxfireError:
    message = f"graphs, functions or types are nested too deeply; the limit max_nesting is {LIMITS.max_nesting}"
    return FoxfireError(Status.NO_SYSTEM_RESOURCES, message)


def _payload_length(stream: BinaryIO, tag: int) -> int:
    wire_type = tag & 7
    if tag < 8 or wire_type not in (_VARINT, _FIXED64, _DELIMITED, _FIXED32):
        raise MalformedError
    if wire_type == _DELIMITED:
        return _read_varint(stream)
    if wire_type == _VARINT:
        _read_varint(stream)
        return 0
    return 8 if wire_type == _FIXED64 else 4


def _read_varint(stream: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := stream.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise MalformedError


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
