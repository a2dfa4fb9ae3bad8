"""Puts back together what an exporter spelled out, where the one operator is more precise than its parts."""

import onnx_ir as ir

from foxfire.graph.function import small_constant
from foxfire.passes.driver import Replacement, Rewriter, producer, rule


def _kept_axis(reduction: ir.Node) -> int | None:
    """The axis of a reduction that has just one, and that keeps its dimension."""
    given = small_constant(reduction.inputs[1]) if len(reduction.inputs) > 1 else None
    axes = reduction.attributes.get_ints("axes", []) if given is None else given.ravel().tolist()
    return axes[0] if len(axes) == 1 and reduction.attributes.get_int("keepdims", 1) else None


@rule("Sub")
def recompose_log_softmax(node: ir.Node, rewriter: Rewriter) -> Replacement:
    """s - Log(ReduceSum(Exp(s))) -> LogSoftmax(x), where s = x - ReduceMax(x).

    As spelled out, a log-probability close to zero rounds to zero.
    """
    if (log := producer(node.inputs[1], "Log")) is None or rewriter.opset(node) < 13:
        return None
    total, shift = producer(log.inputs[0], "ReduceSum"), producer(node.inputs[0], "Sub")
    if total is None or shift is None:
        return None
    exp, peak = producer(total.inputs[0], "Exp"), producer(shift.inputs[1], "ReduceMax")
    if exp is None or peak is None or exp.inputs[0] is not node.inputs[0] or peak.inputs[0] is not shift.inputs[0]:
        return None
    axis = _kept_axis(total)
    if axis is None or axis != _kept_axis(peak) or not rewriter.may_merge(node, log, total, exp, shift, peak):
        return None
    return ir.node("LogSoftmax", shift.inputs[:1], {"axis": axis}, version=node.version)
