"""Keeps 8-bit activations as codes for as long as they are only moved."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from foxfire.graph.building import Builder
from foxfire.graph.function import small_constant
from foxfire.operators.record import operator_of
from foxfire.operators.traits import Trait
from foxfire.passes.driver import (
    Replacement,
    Rewriter,
    has_one_reader,
    is_operator,
    is_used,
    producer,
    rule,
    with_inputs,
)

_BYTES = (ir.DataType.INT8, ir.DataType.UINT8)
# Within these, a code times the scale and divided by it again is that code.
_LEAST_SCALE, _GREATEST_SCALE = 1e-30, 1e30


class Coding(NamedTuple):
    """One scale and zero point for a whole tensor of bytes."""

    dtype: ir.DataType
    scale: float
    zero: int


def number(value: ir.Value | None) -> float | None:
    """That of a constant with one element, also behind a DequantizeLinear, where quantizers put a Pad's value."""
    if (node := producer(value, "DequantizeLinear")) and (found := coding(node)):
        code = small_constant(node.inputs[0])
        return 0.0 if code is not None and code.size == 1 and code.item() == found.zero else None
    given = small_constant(value)
    return given.item() if given is not None and given.shape in ((), (1,)) else None


def coding(node: ir.Node) -> Coding | None:
    """Of a QuantizeLinear or DequantizeLinear, between bytes and float32."""
    (given, scale, zero), made = (*node.inputs, None)[:3], node.outputs[0]
    codes, floats = (made, given) if node.op_type == "QuantizeLinear" else (given, made)
    assert codes and floats and scale
    if codes.dtype is None or codes.dtype not in _BYTES or {floats.dtype, scale.dtype} != {ir.DataType.FLOAT}:
        return None
    if node.attributes.get_int("block_size") or node.attributes.get_int("precision"):
        return None
    step, point = number(scale), 0 if zero is None else number(zero)
    if step is None or point is None or not _LEAST_SCALE < step < _GREATEST_SCALE:
        return None
    return Coding(codes.dtype, step, int(point))


def dequantized(value: ir.Value | None) -> ir.Node | None:
    """The DequantizeLinear that makes a value of an activation's codes, if it has a Coding."""
    node = producer(value, "DequantizeLinear")
    codes = node.inputs[0] if node else None
    return node if node and codes and codes.const_value is None and coding(node) else None


def applied_to(node: ir.Node, x: ir.Value | None) -> ir.Node:
    """A new node like this one, with another first input."""
    return with_inputs(node, [x, *node.inputs[1:]])


def _keeps_codes(node: ir.Node, found: Coding | None, opset: int) -> bool:
    if node.op_type == "Resize":
        crops = node.attributes.get_string("coordinate_transformation_mode") == "tf_crop_and_resize"
        return node.attributes.get_string("mode", "nearest") == "nearest" and not crops
    if node.op_type == "MaxPool":  # A window of nothing but padding is minus infinity, until it is quantized.
        result = node.outputs[0]
        is_quantized = all(is_operator(each, "QuantizeLinear") and coding(each) == found for each in result.consumers())
        return opset >= 12 and is_quantized and not result.is_graph_output() and len(node.outputs) == 1
    return True


@rule("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "DepthToSpace", "Resize", "MaxPool")
def move_codes(node: ir.Node, rewriter: Rewriter) -> Replacement:
    """Move(Dequantize(x)) -> Dequantize(Move(x))."""
    source = dequantized(node.inputs[0])
    if source is None or not _keeps_codes(node, coding(source), rewriter.opset(node)):
        return None
    moved = zip(node.outputs, applied_to(node, source.inputs[0]).outputs, strict=True)
    return [applied_to(source, new).outputs[0] if is_used(old) else None for old, new in moved]


@rule("Pad")
def pad_codes(node: ir.Node, rewriter: Rewriter) -> Replacement:
    """Pad(Dequantize(x), 0) -> Dequantize(Pad(x, the zero point))."""
    x, pads, value, axes = (*node.inputs, None, None, None)[:4]
    source = dequantized(x)
    if source is None or pads is None or (value is not None and number(value) != 0):
        return None
    found = coding(source)
    assert found
    zero = np.array(found.zero, found.dtype.numpy())
    padded = Builder(rewriter.opset(node)).Pad(source.inputs[0], pads, zero, *[axes] * bool(axes), **node.attributes)
    return applied_to(source, padded)


@rule("QuantizeLinear")
def skip_requantize(node: ir.Node, rewriter: Rewriter) -> Replacement:
    """Quantize(Dequantize(x)) -> x, if both have one Coding."""
    source = dequantized(node.inputs[0])
    return source.inputs[0] if source and coding(source) == coding(node) else None


@rule("QuantizeLinear")
def join_codes(node: ir.Node, rewriter: Rewriter) -> Replacement:
    """Quantize(Concat(parts)) -> Concat(Quantize(each))."""
    concat = producer(node.inputs[0], "Concat")
    if concat is None or concat.graph is not node.graph or not has_one_reader(concat.outputs[0]) or not coding(node):
        return None
    if not any(map(dequantized, concat.inputs)):
        return None
    return with_inputs(concat, [applied_to(node, part).outputs[0] for part in concat.inputs])


@rule()
def dequantize_for_each_reader(node: ir.Node, rewriter: Rewriter) -> Replacement:
    """A reader that can work from the codes gets a DequantizeLinear of its own, so that no floats are stored."""
    if not operator_of(node).has(Trait.ELEMENTWISE, Trait.CONVERSION):
        return None
    sources = {value: dequantized(value) for value in node.inputs if value and len(value.consumers()) > 1}
    own = {value: with_inputs(source, source.inputs).outputs[0] for value, source in sources.items() if source}
    return with_inputs(node, [value and own.get(value, value) for value in node.inputs]) if own else None
