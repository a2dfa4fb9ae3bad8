"""Finds the tensors that a model stores, wherever they are in its proto."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import onnx


class StoredTensor(NamedTuple):
    """A tensor that is no weight is an operator's attribute, or a part of a sparse tensor."""

    name: str
    proto: onnx.TensorProto
    is_weight: bool


def stored_tensors(model: onnx.ModelProto) -> Iterator[StoredTensor]:
    """Initializers and attributes, dense and sparse, of the main graph, its subgraphs and the local functions."""
    yield from _in_graph(model.graph)
    for function in model.functions:
        yield from _in_nodes(function.node)
        for default in function.attribute_proto:
            yield from _in_attribute(default)


def _in_graph(graph: onnx.GraphProto) -> Iterator[StoredTensor]:
    yield from (StoredTensor(tensor.name, tensor, True) for tensor in graph.initializer)
    for sparse in graph.sparse_initializer:
        yield from _in_sparse(sparse, sparse.values.name)
    yield from _in_nodes(graph.node)


def _in_sparse(sparse: onnx.SparseTensorProto, name: str) -> Iterator[StoredTensor]:
    yield from (StoredTensor(name, part, False) for part in (sparse.values, sparse.indices))


def _in_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[StoredTensor]:
    for node in nodes:
        is_constant = node.op_type == "Constant" and node.domain in ("", "ai.onnx") and len(node.output) == 1
        for attribute in node.attribute:
            yield from _in_attribute(attribute, node.output[0] if is_constant else None)


def _in_attribute(attribute: onnx.AttributeProto, constant_name: str | None = None) -> Iterator[StoredTensor]:
    name = constant_name or attribute.name
    if attribute.HasField("t"):
        yield StoredTensor(name, attribute.t, constant_name is not None)
    yield from (StoredTensor(name, tensor, False) for tensor in attribute.tensors)
    if attribute.HasField("sparse_tensor"):
        yield from _in_sparse(attribute.sparse_tensor, name)
    for sparse in attribute.sparse_tensors:
        yield from _in_sparse(sparse, name)
    if attribute.HasField("g"):
        yield from _in_graph(attribute.g)
    for graph in attribute.graphs:
        yield from _in_graph(graph)
