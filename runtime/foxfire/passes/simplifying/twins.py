"""Removes nodes that repeat another's work."""

from collections import ChainMap, defaultdict
from collections.abc import Hashable

import onnx_ir as ir

from foxfire.graph.function import origins, subgraphs
from foxfire.graph.tensors import is_large
from foxfire.operators.record import is_repeatable
from foxfire.passes.driver import Rewriter


def merge_twins(rewriter: Rewriter) -> None:
    """Keep the first of the nodes that apply one deterministic operator to the same inputs."""
    merged: dict[ir.Node, list[str]] = defaultdict(list)

    def visit(graph: ir.Graph, seen: ChainMap[Hashable, ir.Node]) -> None:
        for node in graph:
            for inner in subgraphs(node).values():
                visit(inner, seen.new_child())
            key = _identity(node, rewriter.opset(node))
            first = node if key is None or not rewriter.may_merge(node) else seen.setdefault(key, node)
            if first is not node and not any(value.is_graph_output() for value in node.outputs):
                if first.graph is graph:
                    merged[first] += origins(node)
                rewriter.replace(node, first.outputs)

    visit(rewriter.function.graph, ChainMap())
    for node, names in merged.items():
        node.meta["origins"] = tuple(dict.fromkeys([*origins(node), *names]))


def _identity(node: ir.Node, opset: int) -> Hashable | None:
    """Equal for two nodes only if their results always are."""
    if not is_repeatable(node, opset):
        return None
    attributes = []
    for name, each in sorted(node.attributes.items()):
        if each.type in (ir.AttributeType.GRAPH, ir.AttributeType.TENSORS):
            return None
        # As text, 0.0 differs from -0.0.
        attributes.append((name, _contents(each.value) if each.type == ir.AttributeType.TENSOR else repr(each.value)))
    inputs = tuple(
        value if value is None or value.const_value is None else _contents(value.const_value) for value in node.inputs
    )
    return node.domain, node.op_type, opset, inputs, tuple(attributes), len(node.outputs)


def _contents(tensor: ir.TensorProtocol) -> Hashable:
    shape = tensor.shape.numpy()
    if is_large(shape) or tensor.dtype == ir.DataType.STRING:
        return id(tensor)
    return tensor.dtype, shape, tensor.numpy().tobytes()
