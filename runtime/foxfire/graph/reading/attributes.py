"""Decodes the attributes and declared types of a model."""

from typing import cast

import numpy as np
import onnx
import onnx_ir as ir

from foxfire.errors import FoxfireError, Status
from foxfire.graph.protobuf.wire import too_deep
from foxfire.graph.schemas import MapType, tensor_type
from foxfire.graph.tensors import MAX_RANK, TensorReader, constant_tensor, text
from foxfire.limits import LIMITS

_Kind = ir.AttributeType
# Before IR version 2, only the field that was set told an attribute's type.
_KINDS_BY_FIELD = {
    "f": _Kind.FLOAT,
    "i": _Kind.INT,
    "s": _Kind.STRING,
    "t": _Kind.TENSOR,
    "g": _Kind.GRAPH,
    "floats": _Kind.FLOATS,
    "ints": _Kind.INTS,
    "strings": _Kind.STRINGS,
}
_CONSTANT_FORMS = {
    "value_float": (_Kind.FLOAT, np.float32),
    "value_floats": (_Kind.FLOATS, np.float32),
    "value_int": (_Kind.INT, np.int64),
    "value_ints": (_Kind.INTS, np.int64),
    "value_string": (_Kind.STRING, object),
    "value_strings": (_Kind.STRINGS, object),
}


def attribute_kind(proto: onnx.AttributeProto) -> ir.AttributeType:
    if proto.type or proto.ref_attr_name:
        return _Kind(proto.type)
    for field, _ in proto.ListFields():
        if field.name in _KINDS_BY_FIELD:
            return _KINDS_BY_FIELD[field.name]
    raise FoxfireError(Status.INVALID_MODEL, f"attribute {proto.name!r} has no type")


def read_attribute(proto: onnx.AttributeProto, tensors: TensorReader, constant: str | None = None) -> ir.Attr:
    """Any attribute but a graph. `constant` is the output's name if it belongs to a Constant node."""
    name, kind = text(proto.name), attribute_kind(proto)
    value: object
    match kind:
        case _ if proto.ref_attr_name:
            return ir.Attr(name, kind, None, text(proto.ref_attr_name))
        case _Kind.INT:
            value = proto.i
        case _Kind.FLOAT:
            value = proto.f
        case _Kind.INTS:
            value = proto.ints
        case _Kind.FLOATS:
            value = proto.floats
        case _Kind.STRING:
            value = _text_or_bytes(proto.s)
        case _Kind.STRINGS:
            value = [text(each) for each in proto.strings]
        case _Kind.TENSOR:
            value = tensors.read(proto.t, constant or name, weight=constant is not None)
        case _Kind.TENSORS:
            value = [tensors.read(each, name, weight=False) for each in proto.tensors]
        case _Kind.SPARSE_TENSOR:
            value = tensors.read_sparse(proto.sparse_tensor, constant or name)
            name, kind = "value" if constant is not None else name, _Kind.TENSOR
        case _Kind.TYPE_PROTO:
            value = ir.TypeAndShape(*read_type(proto.tp))
        case _:
            raise FoxfireError(Status.UNSUPPORTED_ATTRIBUTE, f"attribute {name!r} is of type {kind.name}")
    return ir.Attr(name, kind, value)


def _text_or_bytes(data: bytes) -> str | bytes:
    """Operators outside the standard keep binary data in string attributes."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def constant_of(attributes: list[ir.Attr]) -> ir.TensorProtocol:
    """The tensor that a Constant node stands for."""
    if len(attributes) == 1:
        (attribute,) = attributes
        if (attribute.name, attribute.type) == ("value", _Kind.TENSOR):
            return attribute.as_tensor()
        kind, dtype = _CONSTANT_FORMS.get(attribute.name, (None, None))
        if attribute.type == kind and not isinstance(attribute.value, bytes):
            return constant_tensor(np.array(attribute.value, dtype))
    got = [(each.name, each.type.name) for each in attributes]
    raise FoxfireError(Status.INVALID_MODEL, f"expected one attribute that gives the value, got {got}")


def read_type(proto: onnx.TypeProto, depth: int = 0) -> tuple[ir.TypeProtocol | None, ir.Shape | None]:
    """A declared type and shape. Either is None if the model leaves it out."""
    if depth > LIMITS.max_nesting:
        raise too_deep()
    kind = proto.WhichOneof("value")
    if kind is None:
        return None, None
    if kind == "tensor_type":
        declared = proto.tensor_type
        shape = _read_shape(declared.shape) if declared.HasField("shape") else None
        return (tensor_type(declared.elem_type) if declared.elem_type else None), shape
    if kind == "map_type":
        element, _ = read_type(proto.map_type.value_type, depth + 1)
        return cast(ir.TypeProtocol, element and MapType(tensor_type(proto.map_type.key_type).dtype, element)), None
    if kind not in ("sequence_type", "optional_type"):
        raise FoxfireError(Status.UNSUPPORTED_DATATYPE, f"values of {kind} are not supported")
    element, shape = read_type(getattr(proto, kind).elem_type, depth + 1)
    return element and (ir.SequenceType if kind == "sequence_type" else ir.OptionalType)(element), shape


def _read_shape(proto: onnx.TensorShapeProto) -> ir.Shape:
    if len(proto.dim) > MAX_RANK:
        raise FoxfireError(Status.UNSUPPORTED_SHAPE, f"it has {len(proto.dim)} dimensions; the limit is {MAX_RANK}")
    # Some exporters write -1 for a dimension that may vary.
    return ir.Shape(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else text(dim.dim_param) or None
        for dim in proto.dim
    )
