"""Removes the arithmetic with which exporters ask a Reshape to keep some of its dimensions."""

import numpy as np
import onnx_ir as ir

from foxfire.graph.building import Builder
from foxfire.graph.function import small_constant
from foxfire.passes.driver import Replacement, Rewriter, producer, rule


def _dimension_readers(piece: ir.Value | None, x: ir.Value | None, axis: int) -> list[ir.Node]:
    """The nodes of Unsqueeze(Gather(Shape(x), axis)), if that is what `piece` is."""
    unsqueeze = producer(piece, "Unsqueeze")
    gather = None if unsqueeze is None else producer(unsqueeze.inputs[0], "Gather")
    shape = None if gather is None else producer(gather.inputs[0], "Shape")
    if unsqueeze is None or gather is None or shape is None or shape.inputs[0] is not x or shape.attributes:
        return []
    index = small_constant(gather.inputs[1])
    return [unsqueeze, gather, shape] if index is not None and index.tolist() == axis else []


@rule("Reshape")
def keep_dimensions(node: ir.Node, rewriter: Rewriter) -> Replacement:
    """Reshape(x, Concat(x.shape[0], x.shape[1], 12, 32)) -> Reshape(x, [0, 0, 12, 32]), since 0 keeps a dimension."""
    concat = producer(node.inputs[1], "Concat") if len(node.inputs) > 1 else None
    if concat is None or node.attributes.get_int("allowzero"):
        return None
    dims: list[int] = []
    merged = [node, concat]
    for piece in concat.inputs:
        if (given := small_constant(piece)) is not None and given.ndim == 1:
            dims += given.tolist()
        elif readers := _dimension_readers(piece, node.inputs[0], len(dims)):
            dims.append(0)
            merged += readers
        else:
            return None
    if not rewriter.may_merge(*merged):
        return None
    return Builder(rewriter.opset(node)).Reshape(node.inputs[0], np.array(dims, np.int64))
