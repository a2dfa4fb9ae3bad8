"""Removes nodes that do nothing."""

import onnx_ir as ir

from foxfire.graph.function import small_constant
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
