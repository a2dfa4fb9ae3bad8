"""Finds each attention of a graph, in whichever dialect, and describes all in one way."""

import onnx_ir as ir

from foxfire.graph.function import Function
from foxfire.operators.kit.facts import Shapes
from foxfire.operators.record import MICROSOFT, PRIVATE
from foxfire.passes.attention import fused, spelled
from foxfire.passes.attention.found import FoundAttention, UnrecognisedError

__all__ = ["FoundAttention", "attention_at", "find_attentions"]

_READERS = {
    ("", "Attention"): fused.standard,
    ("", "MatMul"): spelled.ending_in,
    (MICROSOFT, "Attention"): fused.self_attention,
    (MICROSOFT, "GroupQueryAttention"): fused.group_query,
    (MICROSOFT, "MultiHeadAttention"): fused.multi_head,
    (PRIVATE, "BatchedAttention"): fused.batched,
}


def attention_at(node: ir.Node, shapes: Shapes) -> FoundAttention | None:
    """The attention whose result this node gives, if the private operators can compute it."""
    read = _READERS.get((node.domain, node.op_type))
    try:
        return read(node, shapes) if read else None
    except UnrecognisedError:
        return None


def find_attentions(function: Function, shapes: Shapes) -> list[FoundAttention]:
    """Those of the main graph that can be packed, in order."""
    found = (attention_at(node, shapes) for node in function.graph)
    return [each for each in found if each is not None and each.key_lengths is None]
