"""Turns a model's bytes into a ModelProto, or says what they are instead."""

import itertools
import re

import onnx
import onnx.parser
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError

from foxfire.errors import FoxfireError, Status
from foxfire.graph.protobuf import wire
from foxfire.graph.protobuf.storage import Storage
from foxfire.limits import LIMITS

MAX_TEXT_BYTES = 64 << 20
_MAX_BRACKETS = 200

_IMPOSTORS = {
    rb"version https://git-lfs": "a Git LFS pointer; fetch the model with `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml)": "an HTML or XML page; download the raw file",
    rb"PK\x03\x04": "a zip archive, such as a PyTorch or Keras checkpoint; unpack it, or export it to ONNX",
    rb"\x80[\x02-\x05]": "a Python pickle; export the model to ONNX",
    rb"\x1f\x8b": "a gzip archive; unpack it",
    rb"\x89HDF": "an HDF5 file, such as a Keras model; export it to ONNX",
    rb"GGUF": "a GGUF file; export the model to ONNX",
    rb"(?s).{4}TFL3": "a TensorFlow Lite model; convert it to ONNX",
    rb"(?s).{4}ORTM": "an ONNX Runtime .ort file; use the .onnx file that it was made from",
    rb'(?s).{4}\0{4}\{"': "a safetensors file, which holds weights but no graph; export the model to ONNX",
}
_STRINGS_AND_COMMENTS = re.compile(r'"(?:[^"\\]|\\.)*+"?|#[^\n]*', re.DOTALL)


def parse(storage: Storage) -> onnx.ModelProto:
    """The model, whose large weights are left in `storage` if it is binary."""
    if storage.size == 0:
        raise FoxfireError(Status.INVALID_SIZE, "the model is empty (0 bytes)")
    check_model_size(storage.size)
    head = storage.read(0, min(storage.size, 512)).tobytes()
    try:
        with storage.stream() as stream:
            proto = onnx.ModelProto.FromString(wire.strip_weights(stream, storage.size))
        if proto.HasField("graph"):
            return proto
        cause = "it holds no graph"
    except wire.CutOffError as error:
        cause = f"it is cut off: {error}"
    except (wire.MalformedError, DecodeError) as error:
        if "depth" in str(error).lower():
            raise wire.too_deep() from None
        cause = "it does not parse as protobuf, so it is damaged, cut off or of another format"
    for pattern, impostor in _IMPOSTORS.items():
        if re.match(pattern, head):
            raise _not_onnx(f"it is {impostor}")
    if not re.search(rb"[\x00-\x08\x0e-\x1f]", head):
        return _parse_text(storage)
    raise _not_onnx(cause)


def check_model_size(size: int) -> None:
    if size > LIMITS.max_model_bytes:
        message = f"the model needs {size} bytes; the limit max_model_bytes is {LIMITS.max_model_bytes}"
        raise FoxfireError(Status.NO_SYSTEM_MEMORY, message)


def _parse_text(storage: Storage) -> onnx.ModelProto:
    if storage.size > MAX_TEXT_BYTES:
        raise _not_onnx(f"it is text, and a model in a text format may have at most {MAX_TEXT_BYTES} bytes")
    try:
        text = storage.read(0, storage.size).tobytes().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise _not_onnx("it is neither protobuf nor UTF-8 text") from None
    code = _STRINGS_AND_COMMENTS.sub("", text).lstrip()
    # ONNX's parser recurses in C++, where running out of stack ends the process.
    depths = itertools.accumulate(1 if bracket in "{([" else -1 for bracket in re.findall(r"[][{}()]", code))
    if max(depths, default=0) > _MAX_BRACKETS:
        raise wire.too_deep()
    try:
        if code.startswith("{"):
            syntax = "JSON"
            proto = json_format.Parse(text, onnx.ModelProto())
        elif code.startswith("<") or "=>" in code:
            syntax = "ONNX's text syntax"
            proto = onnx.parser.parse_model(text)
        else:
            syntax = "protobuf text"
            proto = text_format.Parse(text, onnx.ModelProto())
    except Exception as error:  # Three parsers, one in C++, with no common error type.
        detail = error.args[0] if error.args else ""
        detail = detail.decode(errors="replace") if isinstance(detail, bytes) else str(detail)
        detail = "".join(filter(str.isprintable, " ".join(detail[:2000].split())))
        raise _not_onnx(f"it is text that does not parse as {syntax}: {detail[:300]}") from None
    if not proto.HasField("graph"):
        raise _not_onnx("it is text that holds no graph")
    return proto


def _not_onnx(cause: str) -> FoxfireError:
    return FoxfireError(Status.INVALID_PROTOBUF, f"not an ONNX model: {cause}")
