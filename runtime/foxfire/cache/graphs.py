"""Pickles graphs as flat lists. Their own links would nest as deep as the graph is long."""

from typing import Any

import onnx_ir as ir

from foxfire.graph.tensors import DeferredTensor, is_large


def reduce_graph_part(part: object, *, with_weights: bool) -> Any:
    """A value knows nothing of its producer until that node is restored, nor a node of its graph."""
    if isinstance(part, ir.Value):
        tensor = part.const_value
        is_kept = tensor is None or with_weights or not is_large(tensor.shape.numpy())
        return _value, (part.name, part.type, part.shape, tensor if is_kept else None)
    if isinstance(part, ir.Node):
        operator = part.domain, part.op_type, part.inputs, [*part.attributes.values()]
        return _node, (operator, part.overload, [*part.outputs], part.version, part.name, dict(part.meta))
    if isinstance(part, ir.Graph):
        contents = [*part.inputs], [*part.initializers.values()], [*part], [*part.outputs]
        return _graph, (*contents, part.name, dict(part.opset_imports))
    if isinstance(part, DeferredTensor):
        return _deferred, (part.make, int(part.dtype), part.shape.numpy(), part.holds_memory)
    return NotImplemented


def _value(name: str, declared: Any, shape: ir.Shape | None, tensor: ir.TensorProtocol | None) -> ir.Value:
    return ir.Value(name=name, type=declared, shape=shape, const_value=tensor)


def _node(operator: Any, overload: str, outputs: Any, version: int | None, name: str, meta: dict[str, Any]) -> ir.Node:
    node = ir.Node(*operator, overload=overload, outputs=outputs, version=version, name=name)
    node.meta.update(meta)
    return node


def _graph(inputs: Any, constants: Any, nodes: Any, outputs: Any, name: str, opsets: dict[str, int]) -> ir.Graph:
    return ir.Graph(inputs, outputs, nodes=nodes, initializers=constants, name=name, opset_imports=opsets)


def _deferred(make: Any, code: int, shape: tuple[int, ...], holds_memory: bool) -> DeferredTensor:
    tensor = DeferredTensor(make, code, shape)
    tensor.holds_memory = holds_memory
    return tensor
