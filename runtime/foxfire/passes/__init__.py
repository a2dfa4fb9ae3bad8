"""Rewrites that keep a model's meaning, whichever backend runs it. Private."""

from collections.abc import Collection

from foxfire.graph.copying import copy_function
from foxfire.graph.function import Function, all_graphs
from foxfire.passes import folding, fusing, inlining, labels, recomposing, reshaping, simplifying
from foxfire.passes.driver import Rewriter, remove_dead_code
from foxfire.passes.float16 import carry_float32
from foxfire.passes.gradients import expand_gradients
from foxfire.passes.picks import hoist_picks
from foxfire.passes.scan_outputs import declare_scan_outputs

__all__ = ["optimize"]

# Knowing a dimension can settle an If or a Reshape, and so make more dimensions known.
_MAX_ROUNDS = 4


def optimize(function: Function, keep: Collection[str] = (), *, round_float16: bool = True) -> Function:
    """A Function with the same inputs and outputs, whose nodes keep the names of their `origins`.

    It reads no large weight, so a model without its weights is rewritten in the same way. The nodes named in
    `keep` are not merged with others. Without `round_float16`, float16 passes from node to node as float32.
    A Function that is to run `as_written` only has its calls, and its operators without a kernel, spelled out.
    """
    rewriter = Rewriter(copy_function(expand_gradients(function)), keep)
    remove_dead_code(rewriter.function.graph)
    inlining.inline_functions(rewriter)
    rewriter.sweep([inlining.lift_constant, inlining.expand_operator])
    if not round_float16:
        carry_float32(rewriter)
    if not function.as_written:
        _simplify(rewriter)
    declare_scan_outputs(rewriter.function)
    return rewriter.function


def _simplify(rewriter: Rewriter) -> None:
    result = rewriter.function
    budget = folding.Budget(result)
    rules = [
        inlining.take_branch,
        inlining.expand_operator,  # Some bodies need the types that only a branch taken shows.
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
    hoist_picks(rewriter)
    remove_dead_code(result.graph)


def _reads_dimensions(function: Function) -> bool:
    return any(node.op_type in ("Shape", "Size") for graph in all_graphs(function.graph) for node in graph)
