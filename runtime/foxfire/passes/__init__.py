"""Rewrites that keep a model's meaning, whichever backend runs it. Private."""

from collections.abc import Collection

from foxfire.graph.copying import copy_function
from foxfire.graph.function import Function, all_graphs
from foxfire.passes import folding, fusing, inlining, labels, recomposing, reshaping, simplifying
from foxfire.passes.driver import Rewriter, remove_dead_code
from foxfire.passes.gradients import expand_gradients
from foxfire.passes.narrow import narrow
from foxfire.passes.scan_outputs import declare_scan_outputs

__all__ = ["optimize"]

# Knowing a dimension can settle an If or a Reshape, and so make more dimensions known.
_MAX_ROUNDS = 4


def optimize(function: Function, keep: Collection[str] = ()) -> Function:
    """A Function with the same inputs and outputs, whose nodes keep the names of their `origins`.

    It reads no large weight, so a model without its weights is rewritten in the same way. The nodes named in
    `keep` are not merged with others.
    """
    rewriter = Rewriter(copy_function(expand_gradients(function)), keep)
    result = rewriter.function
    remove_dead_code(result.graph)
    inlining.inline_functions(rewriter)
    budget = folding.Budget(result)
    rules = [
        inlining.lift_constant,
        inlining.take_branch,
        inlining.expand_operator,
        simplifying.skip_identity,
        simplifying.skip_cast,
        simplifying.skip_dropout,
        simplifying.resolve_cast,
        recomposing.recompose_log_softmax,
        folding.fold_constants(budget),
        reshaping.keep_dimensions,
        fusing.fold_batch_norm,
        labels.number_labels,
    ]
    rewriter.sweep(rules)
    for _ in range(_MAX_ROUNDS):
        if not _reads_dimensions(result) or not rewriter.sweep([folding.fold_known_contents(budget)]):
            break
        if not rewriter.sweep(rules):
            break
    simplifying.merge_twins(rewriter)
    narrow(result)
    remove_dead_code(result.graph)
    declare_scan_outputs(result)
    return result


def _reads_dimensions(function: Function) -> bool:
    return any(node.op_type in ("Shape", "Size") for graph in all_graphs(function.graph) for node in graph)
