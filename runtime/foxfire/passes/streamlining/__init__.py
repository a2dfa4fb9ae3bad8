"""Spares a compiling backend the copies and conversions that exporters put between operators."""

from foxfire.graph.copying import copy_function
from foxfire.graph.function import Function, all_graphs
from foxfire.passes.driver import Rewriter, is_operator
from foxfire.passes.streamlining import codes, groups, pads

__all__ = ["streamline"]


def streamline(function: Function) -> Function:
    """A Function with the same answers, whose nodes keep their `origins`; `function` itself if nothing changes."""
    nodes = (node for graph in all_graphs(function.graph) for node in graph)
    has_work = any(
        is_operator(node, "Pad", "InstanceNormalization") or codes.dequantized(node.outputs[0]) for node in nodes
    )
    if function.as_written or not has_work or len(function.graph) == 1:
        return function
    rewriter = Rewriter(copy_function(function))
    rules = [
        groups.recompose_group_normalization,
        pads.skip_pad,
        codes.move_codes,
        codes.pad_codes,
        codes.skip_requantize,
        codes.join_codes,
        pads.fold_pad,
    ]
    changes = [rewriter.sweep(rules), rewriter.sweep([codes.dequantize_for_each_reader])]
    return rewriter.function if any(changes) else function
