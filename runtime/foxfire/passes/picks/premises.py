"""The shapes on which moving a pick may rest.

Attention splits its heads with Reshape(x, [batch, length, -1, 64]), where `batch` and `length` are read from one input
and x's own are broadcast from several. That the -1 is the number of heads is then only an assumption. But a product
with weights follows, which refuses any other number, and so the assumption holds in every run that gives an answer.
"""

import onnx_ir as ir

from foxfire.analysis.shapes import analyze
from foxfire.graph.guards import Guard
from foxfire.graph.symbolic import Dim, Expr, operands_of, terms_of
from foxfire.operators.kit.facts import Shapes
from foxfire.passes.driver import Rewriter, producer


def dependable_shapes(rewriter: Rewriter) -> Shapes:
    """The rewriter's shapes, sharpened by the assumptions that the model checks for itself."""
    shapes = rewriter.shapes
    filled = _checked_fillers(rewriter.function.graph, shapes)
    if not filled:
        return shapes
    sharper = analyze(rewriter.function, wary=True, trusted=filled.keys())
    # A 1 would pass the check by broadcasting with another size, and so would that size.
    may_broadcast = any((sharper[node.outputs[0]].shape or ())[axis] == 1 for node, axis in filled.items())
    return shapes if may_broadcast or sharper.contradictions() else sharper


def _checked_fillers(graph: ir.Graph, shapes: Shapes) -> dict[ir.Node, int]:
    """Each Reshape, with the axis of its -1, whose result is refused unless that comes to one particular number."""
    fixed = [dim for node in graph for guard in shapes.guards(node) for dim in _fixed_by(guard)]
    found: dict[ir.Node, int] = {}
    while fixed:
        for size in operands_of(fixed.pop(), "broadcast"):
            if not isinstance(size, Expr) or size not in shapes.sources:
                continue
            value, axis = shapes.sources[size]
            node = producer(value, "Reshape")
            if node is None or node in found:
                continue
            data, target = (shapes[each] for each in node.inputs if each is not None)
            if target.contents is not None and target.contents[axis] == -1:
                found[node] = axis
                fixed += data.shape or ()  # The -1 grows with each of these.
    return found


def _fixed_by(guard: Guard) -> list[Dim]:
    """The x of a requirement that a * x + b is zero."""
    variables = [monomial for monomial in terms_of(guard.dim) if monomial]
    if guard.assumed or guard.kind != "zero" or len(variables) != 1:
        return []
    return [Expr({variables[0]: 1})]
