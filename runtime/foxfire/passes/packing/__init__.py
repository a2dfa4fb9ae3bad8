"""Gives a model of texts a second way to its outputs, which computes only the positions that its mask keeps.

Both ways are one Function, so that they share their weights. A run takes one by the outputs that it asks for.
"""

import onnx_ir as ir

from foxfire.analysis.padding.batches import TextBatch, is_attention
from foxfire.analysis.padding.proof import Proof
from foxfire.analysis.padding.scores import WIDE_MARGIN, hiding_margin
from foxfire.graph.copying import copy_function
from foxfire.graph.function import Function
from foxfire.graph.guards import Guard
from foxfire.graph.symbolic import Expr, symbols_of
from foxfire.operators.kit.facts import Shapes
from foxfire.passes.attention import FoundAttention, attention_at
from foxfire.passes.attention.found import private
from foxfire.passes.decompose import decompose
from foxfire.passes.driver import Replacement, Rewriter
from foxfire.passes.packing.joining import PackedForm, join
from foxfire.passes.simplifying import twins

__all__ = ["PackedForm", "with_packed_form"]


def with_packed_form(function: Function) -> PackedForm | None:
    """None if no output is proved to be free of the masked positions.

    It reads no large weight, but those of the queries and keys under a mask as mild as -10000.
    """
    if function.as_written or not any(node.op_type.endswith(("Softmax", "Attention")) for node in function.graph):
        return None
    if not TextBatch.fits(function):
        return None
    rewriter = Rewriter(copy_function(decompose(function)))
    before = TextBatch.of(rewriter.function)
    guards = _guards(before)
    attentions = _without_caches(rewriter.function.graph, before.shapes)
    rewriter.replace_together({node: _as_primitive(found) for node, found in attentions.items()})
    twins.merge_twins(rewriter)
    batch = TextBatch.of(rewriter.function)
    guards += _guards(batch)
    mask = batch.mask()
    sizes = [dim for dim in (batch.rows, batch.length) if isinstance(dim, Expr)]
    if mask is None or not symbols_of(*(guard.dim for guard in guards)) <= {*sizes}:
        return None
    depth = -max((found.filler for found in attentions.values()), default=-WIDE_MARGIN)
    primitives = filter(is_attention, batch.function.graph)
    if depth < WIDE_MARGIN and any(hiding_margin(node, batch) > depth for node in primitives):
        return None
    proof = Proof(batch, mask)
    return join(function, proof, guards) if proof.outputs() else None


def _guards(batch: TextBatch) -> list[Guard]:
    return [guard for node in batch.function.graph for guard in batch.shapes.guards(node)]


def _without_caches(graph: ir.Graph, shapes: Shapes) -> dict[ir.Node, FoundAttention]:
    attentions = {node: attention_at(node, shapes) for node in graph if len(node.outputs) == 1}
    return {
        node: found
        for node, found in attentions.items()
        if found and not (found.past or found.cos or found.key_lengths or found.last_keys)
    }


def _as_primitive(found: FoundAttention) -> Replacement:
    """That differs from the model where a query sees no key, but the conditions of a packed run rule this out."""
    inputs = *found.by_head(), None, None, found.sinks, *found.masks
    gives_nan = int(found.blind_gives_nan and not found.hides_by_filling)
    return found.as_result(private.BatchedAttention(*inputs, blind_gives_nan=gives_nan, **found.scoring))
