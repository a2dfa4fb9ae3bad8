"""Leaves padding to the convolution that reads it, which needs no copy for that."""

from typing import Any

import onnx_ir as ir

from foxfire.graph.building import Builder
from foxfire.graph.function import small_constant
from foxfire.operators.record import inputs_with
from foxfire.operators.traits import Role
from foxfire.passes.driver import Replacement, Rewriter, producer, rule
from foxfire.passes.streamlining.codes import applied_to, coding, dequantized, number


def _amounts(pad: ir.Node) -> list[int] | None:
    """Before each axis, and then after each."""
    if len(pad.inputs) == 1:
        return list(pad.attributes.get_ints("pads", [])) or None
    given = small_constant(pad.inputs[1])
    return given.tolist() if given is not None and given.ndim == 1 and not any(pad.inputs[3:]) else None


def _filler(pad: ir.Node) -> float | None:
    if pad.attributes.get_string("mode", "constant") != "constant":
        return None
    given = pad.inputs[2] if len(pad.inputs) > 2 else None
    return pad.attributes.get_float("value", 0) if given is None else number(given)


@rule("Pad")
def skip_pad(node: ir.Node, rewriter: Rewriter) -> Replacement:
    """Pad(x, nothing) -> x."""
    x, amounts = node.inputs[0], _amounts(node)
    if x is None or not amounts or any(amounts) or _filler(node) is None:
        return None
    return x if len(amounts) == 2 * len(rewriter.shapes[x].shape or ()) else None


@rule("Conv", "ConvInteger", "QLinearConv")
def fold_pad(node: ir.Node, rewriter: Rewriter) -> Replacement:
    """Conv(Pad(x, what stands for zero)) -> Conv(x), with larger pads."""
    source = dequantized(node.inputs[0])
    pad = producer((source or node).inputs[0], "Pad")
    automatic = node.attributes.get_string("auto_pad", "NOTSET")
    if pad is None or automatic not in ("NOTSET", "VALID") or not (amounts := _amounts(pad)):
        return None
    zeros = [number(node.inputs[index]) for index in inputs_with(node, Role.DATA_ZERO)]
    zero = found.zero if source and (found := coding(source)) else next(iter(zeros), 0)
    (weights,) = (node.inputs[index] for index in inputs_with(node, Role.WEIGHTS))
    rank = len(rewriter.shapes[weights].shape or ()) if weights else 0
    added = amounts[2:rank] + amounts[rank + 2 :]
    own = node.attributes.get_ints("pads", [0] * len(added))
    if zero is None or _filler(pad) != zero or len(amounts) != 2 * rank or len(own) != len(added):
        return None
    if min([*amounts, *own]) < 0 or sum(added) != sum(amounts) or (automatic == "VALID" and any(own)):
        return None
    x = applied_to(source, pad.inputs[0]).outputs[0] if source else pad.inputs[0]
    attributes: dict[str, Any] = {
        **node.attributes,
        "auto_pad": "NOTSET",
        "pads": [a + b for a, b in zip(added, own, strict=True)],
    }
    return Builder(rewriter.opset(node)).node(node.op_type, x, *node.inputs[1:], **attributes)
