"""Removes nodes that do nothing, and nodes that repeat another's work."""

from collections import ChainMap, defaultdict
from collections.abc import Hashable

import onnx_ir as ir

from foxfire.graph.function import origins, small_constant, subgraphs
from foxfire.graph.tensors import is_large
from foxfire.operators.record import is_repeatable
from foxfire.passes.driver import Replacement, Rewriter, is_used, rule


@rule("Identity")
def skip_identity(node: ir.Node, rewriter: Rewriter) -> Replacement:
    """Identity(x) -> x, unless it is there to give an output its name."""
    return None if node.outputs[0].is_graph_output() else node.inputs[0]


@rule("Cast")
def skip_cast(node: ir.Node, rewriter: Rewriter) -> Replacement:
    """Cast(x) -> x, if x has that type. Saturation changes an infinity even between equal 8-bit types."""
    (x,), (y,) = node.inputs, node.outputs
    same = x is not None and isinstance(x.type, ir.TensorType) and x.type == y.type
    return x if same and not str(y.dtype).startswith("FLOAT8") else None


@rule("CastLike")
def resolve_cast(node: ir.Node, rewriter: Rewriter) -> Replacement:
    """CastLike(x, y) -> Cast(x, to=the type of y)."""
    to = node.outputs[0].dtype
    if to is None:
        return None
    return ir.node("Cast", node.inputs[:1], {**node.attributes, "to": int(to)}, version=node.version)


@rule("Dropout")
def skip_dropout(node: ir.Node, rewriter: Rewriter) -> Replacement:
    """Dropout(x) -> x, outside training and if nothing reads the mask."""
    if rewriter.opset(node) < 7 or any(map(is_used, node.outputs[1:])):
        return None
    training = node.inputs[2] if len(node.inputs) > 2 else None
    if training is not None and ((flag := small_constant(training)) is None or flag.any()):
        return None
    return node.inputs[0]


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
