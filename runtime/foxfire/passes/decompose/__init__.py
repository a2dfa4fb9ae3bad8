"""Writes fused operators as basic ones, and attention as a private one, for a backend that fuses in its own way."""

from foxfire.graph.copying import copy_function
from foxfire.graph.function import Function, all_graphs
from foxfire.passes.decompose import attention, einsum, fused, grams, quantized, rotary  # noqa: F401
from foxfire.passes.decompose.parts import RULES, TRUSTING, WIDENINGS
from foxfire.passes.driver import Rewriter, remove_dead_code
from foxfire.passes.picks import hoist_picks
from foxfire.passes.simplifying import folding, no_ops, twins

__all__ = ["decompose"]


def decompose(function: Function) -> Function:
    """A Function with the same answers, whose nodes keep their `origins`; `function` itself if nothing changes.

    It reads no large weight. A node stays as it is unless it computes in float32 and its shapes are known to fit.
    """
    nodes = [node for graph in all_graphs(function.graph) for node in graph]
    kinds, repeats_heads = {(node.domain, node.op_type) for node in nodes}, any(map(attention.repeats_heads, nodes))
    rules = [each for each in RULES if any(each.takes(*kind) for kind in kinds)]
    if function.as_written or not (rules or repeats_heads):
        return function
    rewriter = Rewriter(copy_function(function))
    rewriter.sweep(WIDENINGS)
    trusting = [each for each in TRUSTING if each in rules] + [attention.share_heads] * repeats_heads
    if not any([rewriter.sweep(trusting, wary=False), rewriter.sweep(rules)]):
        return function
    result = rewriter.function
    rewriter.sweep([no_ops.skip_identity, folding.fold_constants(folding.Allowance(result))])
    twins.merge_twins(rewriter)
    hoist_picks(rewriter)
    remove_dead_code(result.graph)
    return result
