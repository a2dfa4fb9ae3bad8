"""Rewrites that keep a model's meaning, whichever backend runs it. Private."""

from collections.abc import Collection

from foxfire.graph.copying import copy_function
from foxfire.graph.function import Function, all_graphs
from foxfire.operators.record import operator_of
from foxfire.operators.traits import Trait
from foxfire.passes.driver import Rewriter, remove_dead_code
from foxfire.passes.expanding import inlining
from foxfire.passes.expanding.float16 import carry_float32
from foxfire.passes.expanding.gradients import expand_gradients
from foxfire.passes.expanding.scan_outputs import declare_scan_outputs
from foxfire.passes.picks import hoist_picks
from foxfire.passes.simplifying import batch_norm, folding, no_ops, recomposing, reshaping, string_labels, twins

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
    allowance = folding.Allowance(result)
    rules = [
        inlining.take_branch,
        inlining.expand_operator,  # Some bodies need the types that only a branch taken shows.
        no_ops.skip_identity,
        no_ops.skip_cast,
        no_ops.skip_dropout,
        no_ops.resolve_cast,
        recomposing.recompose_log_softmax,
        folding.fold_constants(allowance),
        reshaping.keep_dimensions,
        batch_norm.fold_batch_norm,
        string_labels.number_labels,
        string_labels.gather_labels,
        string_labels.name_labels,
    ]
    rewriter.sweep(rules)
    for _ in range(_MAX_ROUNDS):
        if not _reads_dimensions(result) or not rewriter.sweep([folding.fold_known_contents(allowance)]):
            break
        if not rewriter.sweep(rules):
            break
    twins.merge_twins(rewriter)
    hoist_picks(rewriter)
    remove_dead_code(result.graph)


def _reads_dimensions(function: Function) -> bool:
    return any(operator_of(node).has(Trait.MEASUREMENT) for graph in all_graphs(function.graph) for node in graph)
