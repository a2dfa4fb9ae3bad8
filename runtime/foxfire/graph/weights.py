"""Separates a model from its large weights."""

from collections.abc import Iterable, Iterator

import onnx
import onnx_ir as ir
from onnx import numpy_helper

from foxfire.graph.loader import Source, open_model
from foxfire.graph.names import Names
from foxfire.graph.tensors import ABSENT_PREFIX, is_large, text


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
    in_functions = (each for function in proto.functions for each in _in_nodes(function.node))
    for name, stored, is_weight in (*_in_graph(proto.graph), *in_functions):
        leaves = is_weight and is_large(stored.dims) and stored.data_type != onnx.TensorProto.STRING
        if not leaves and not stored.external_data:
            continue
        tensor = reader.read(stored, name, weight=leaves)
        if not leaves:
            stored.CopyFrom(numpy_helper.from_array(tensor.numpy(), stored.name))
            continue
        found[key := keys.fresh(text(name))] = tensor
        stub = onnx.TensorProto(name=stored.name, data_type=stored.data_type, dims=stored.dims)
        stub.data_location = onnx.TensorProto.EXTERNAL
        stub.external_data.add(key="location", value=ABSENT_PREFIX + key)
        stored.CopyFrom(stub)
    return proto.SerializeToString(), found


# A stored tensor's name, its proto, and whether it is a weight rather than an operator's attribute.
_Stored = tuple[str, onnx.TensorProto, bool]


def _in_graph(graph: onnx.GraphProto) -> Iterator[_Stored]:
    yield from ((tensor.name, tensor, True) for tensor in graph.initializer)
    for sparse in graph.sparse_initializer:
        yield from ((sparse.values.name, part, False) for part in (sparse.values, sparse.indices))
    yield from _in_nodes(graph.node)


def _in_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[_Stored]:
    for node in nodes:
        is_constant = node.op_type == "Constant" and node.domain in ("", "ai.onnx") and len(node.output) == 1
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield node.output[0] if is_constant else attribute.name, attribute.t, is_constant
            if attribute.HasField("g"):
                yield from _in_graph(attribute.g)
