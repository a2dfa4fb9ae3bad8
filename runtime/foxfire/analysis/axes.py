"""The axes along which a node treats each position alone."""

from collections.abc import Sequence

import onnx_ir as ir

from foxfire.operators.kit.axes import OPAQUE, AxesSite, Flow, Labels
from foxfire.operators.kit.facts import Shapes
from foxfire.operators.record import operator_of


def flow(node: ir.Node, shapes: Shapes) -> Flow:
    """An operator of which nothing is known has no labels."""
    record = operator_of(node)
    if record.batch_axes is None or not shapes.has_rule(node):
        return OPAQUE
    site = AxesSite(node, record.inputs, shapes)
    inputs, outputs = record.batch_axes(site)
    output_ranks = [len(shapes[value].shape or ()) for value in node.outputs]
    return Flow(_within(inputs, site.ranks), _within(outputs, output_ranks))


def _within(labels: Sequence[Labels], ranks: Sequence[int]) -> list[Labels]:
    """Rules also label the values that a node leaves out, and the axes that a value lacks."""
    return [each[:rank] for each, rank in zip(labels, ranks, strict=False)]
