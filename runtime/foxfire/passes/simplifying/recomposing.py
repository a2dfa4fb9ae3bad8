"""Puts back together the operators that exporters spell out."""

import math
from collections.abc import Iterator
from typing import Any, TypeAlias

import onnx_ir as ir

from foxfire.graph.building import Builder
from foxfire.graph.copying import copy_function
from foxfire.graph.function import Function, small_constant
from foxfire.passes.driver import Replacement, Rewriter, producer, rule

# A name, which stands for one value wherever it recurs; a constant scalar; or an operator and its first inputs.
# In a match, "Operator:name" leads to the output of that node.
Pattern: TypeAlias = str | float | tuple[Any, ...]
Match: TypeAlias = dict[str, ir.Value]


def _number(value: ir.Value) -> float | None:
    given = small_constant(value)
    return None if given is None or given.ndim or given.dtype.kind not in "fi" else float(given)


def _matches(value: ir.Value | None, pattern: Pattern, found: Match) -> Iterator[Match]:
    """Each way to extend `found` so that `value` has the form of `pattern`."""
    if value is None:
        return
    if isinstance(pattern, str):
        if found.get(pattern, value) is value:
            yield found | {pattern: value}
    elif isinstance(pattern, float):
        if (number := _number(value)) is not None and math.isclose(number, pattern, rel_tol=1e-7):
            yield found
    elif node := producer(value, pattern[0].partition(":")[0]):
        # Before opset 7, `broadcast` changes how inputs line up.
        if "broadcast" in node.attributes or found.get(pattern[0], value) is not value:
            return
        for inputs in (node.inputs, node.inputs[::-1])[: 1 + (node.op_type in ("Add", "Mul"))]:
            partial = [found | {pattern[0]: value}]
            for operand, part in zip(inputs, pattern[1:], strict=False):
                partial = [each for known in partial for each in _matches(operand, part, known)]
            yield from partial


def _match(node: ir.Node, rewriter: Rewriter, *patterns: Pattern) -> Match | None:
    found = next((each for pattern in patterns for each in _matches(node.outputs[0], pattern, {})), {})
    parts = [part for name, value in found.items() if ":" in name and (part := value.producer())]
    return found if found and rewriter.may_merge(*parts) else None


def _kept_axis(*results: ir.Value) -> int | None:
    """The one axis that all of these reductions reduce, if they keep its dimension."""
    seen = set()
    for node in filter(None, (value.producer() for value in results)):
        given = small_constant(node.inputs[1]) if len(node.inputs) > 1 else None
        axes = node.attributes.get_ints("axes", []) if given is None else given.ravel().tolist()
        seen.add(axes[0] if len(axes) == 1 and node.attributes.get_int("keepdims", 1) != 0 else None)
    return seen.pop() if len(seen) == 1 else None


_SHIFTED = ("Sub:shift", "x", ("ReduceMax:peak", "x"))
_LOG_SOFTMAX = ("Sub:", _SHIFTED, ("Log:", ("ReduceSum:total", ("Exp:", _SHIFTED))))


@rule("Sub")
def recompose_log_softmax(node: ir.Node, rewriter: Rewriter) -> Replacement:
    """As spelled out, a log-probability close to zero rounds to zero; the operator keeps it."""
    found = _match(node, rewriter, _LOG_SOFTMAX)
    if found is None or (axis := _kept_axis(found["ReduceMax:peak"], found["ReduceSum:total"])) is None:
        return None
    return Builder(13).LogSoftmax(found["x"], axis=axis)


_DEVIATION = ("Sub:", "x", ("ReduceMean:mean", "x"))
_SPREAD = ("Sqrt:", ("Add:epsilon", ("ReduceMean:variance", ("Pow:", _DEVIATION, 2.0)), "epsilon"))
_LAYER_NORMALIZATION = ("Add:", ("Mul:", ("Div:", _DEVIATION, _SPREAD), "scale"), "bias")


@rule("Add")
def _recompose_layer_normalization(node: ir.Node, rewriter: Rewriter) -> Replacement:
    found = _match(node, rewriter, _LAYER_NORMALIZATION)
    if found is None or _kept_axis(found["ReduceMean:mean"], found["ReduceMean:variance"]) != -1:
        return None
    x, scale, bias, epsilon = found["x"], found["scale"], found["bias"], _number(found["epsilon"])
    row = (rewriter.shapes[x].shape or ())[-1:]
    fits = row and isinstance(row[0], int) and rewriter.shapes[scale].shape == rewriter.shapes[bias].shape == row
    if not fits or epsilon is None or x.dtype != ir.DataType.FLOAT:
        return None
    return Builder(17).LayerNormalization(x, scale, bias, epsilon=epsilon)


_GATE = ("Add:", ("Erf:", ("Div:", "x", math.sqrt(2))), 1.0)
_GELUS = (("Mul:", ("Mul:inner", "x", _GATE), 0.5), ("Mul:", ("Mul:inner", "x", 0.5), _GATE))


@rule("Mul")
def _recompose_gelu(node: ir.Node, rewriter: Rewriter) -> Replacement:
    found = _match(node, rewriter, *_GELUS)
    return Builder(20).Gelu(found["x"]) if found and found["x"].dtype == ir.DataType.FLOAT else None


def recompose(function: Function) -> Function:
    """The same Function in fewer nodes, for a backend whose cost goes with their number."""
    if function.as_written or not any(node.op_type in ("Erf", "Sqrt") for node in function.graph):
        return function
    rewriter = Rewriter(copy_function(function))
    rewriter.sweep([_recompose_layer_normalization, _recompose_gelu])
    return rewriter.function
