"""Separates a model from its large weights."""

import onnx
import onnx_ir as ir
from onnx import numpy_helper

from foxfire.graph.loader import Source, open_model
from foxfire.graph.names import Names
from foxfire.graph.protobuf.stored import stored_tensors
from foxfire.graph.tensors import ABSENT_PREFIX, are_copies, is_large, text


def without_weights(source: Source) -> bytes:
    """The model with only the types and shapes of its large weights, which is all that a check needs."""
    return _split(source, weights=False)[0]


def split_weights(source: Source) -> tuple[bytes, dict[str, ir.TensorProtocol]]:
    """The model without its large weights, and those by the keys that they are supplied under. `.numpy()` reads one."""
    return _split(source, weights=True)


def _split(source: Source, *, weights: bool) -> tuple[bytes, dict[str, ir.TensorProtocol]]:
    proto, reader = open_model(source, weights=weights)
    if proto is source:
        proto = onnx.ModelProto()
        proto.CopyFrom(source)
    found: dict[str, ir.TensorProtocol] = {}
    keys = Names()
    for name, stored, is_weight in stored_tensors(proto):
        leaves = is_weight and is_large(stored.dims) and stored.data_type != onnx.TensorProto.STRING
        if not leaves and not stored.external_data:
            continue
        tensor = reader.read(stored, name, weight=leaves)
        if not leaves:
            stored.CopyFrom(numpy_helper.from_array(tensor.numpy(), stored.name))
            continue
        # The loader keeps one copy of a weight that is stored twice, so both must go by one key.
        key = name if name in found and are_copies(found[name], tensor) else keys.fresh(text(name))
        found[key] = tensor
        stub = onnx.TensorProto(name=stored.name, data_type=stored.data_type, dims=stored.dims)
        stub.data_location = onnx.TensorProto.EXTERNAL
        stub.external_data.add(key="location", value=ABSENT_PREFIX + key)
        stored.CopyFrom(stub)
    return proto.SerializeToString(), found
