"""Operators on quantized activations."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from foxfire.passes.decompose.parts import Fused, decomposition, op, permuted, plus, require, times
from foxfire.passes.driver import Replacement


def _scalar(fused: Fused, parameter: ir.Value | None) -> ir.Value | None:
    """A scale or zero point that the shape rule has found to have one element."""
    return parameter and (op.Reshape(parameter, np.zeros(0, np.int64)) if fused.shape(parameter) else parameter)


def _real(fused: Fused, x: ir.Value, scale: ir.Value, zero: ir.Value | None) -> ir.Value:
    return op.DequantizeLinear(x, _scalar(fused, scale), _scalar(fused, zero))


def _coded(fused: Fused, y: ir.Value, scale: ir.Value, zero: ir.Value | None) -> ir.Value:
    dtype = fused.shapes[fused.node.outputs[0]].dtype
    assert dtype is not None
    return op.QuantizeLinear(y, _scalar(fused, scale), _scalar(fused, zero) or np.zeros((), dtype.numpy()))


def _in_layout(fused: Fused, function: Callable[[ir.Value], ir.Value], x: ir.Value) -> ir.Value:
    if not fused.attribute("channels_last") and fused.node.op_type != "NhwcMaxPool":
        return function(x)
    last = len(fused.shape(fused.node.outputs[0])) - 1
    return permuted(function(permuted(x, [0, last, *range(1, last)])), [0, *range(2, last + 1), 1])


@decomposition("QuantizeLinear DequantizeLinear QLinearConv NhwcMaxPool")
def standard(fused: Fused) -> Replacement:
    x, *others = fused.node.inputs
    assert x is not None
    apply = getattr(op, fused.node.op_type.removeprefix("Nhwc"))
    return _in_layout(fused, lambda each: apply(each, *others, **fused.attributes_but("channels_last")), x)


@decomposition("QLinearSigmoid QLinearLeakyRelu QLinearSoftmax QLinearAveragePool QLinearGlobalAveragePool")
def unary(fused: Fused) -> Replacement:
    *x, scale, zero = fused.inputs(5)
    if fused.node.op_type == "QLinearSoftmax" and fused.attribute("opset") < 13:  # It then spans all later axes.
        require(fused.attribute("axis", -1) in (-1, len(fused.shape(x[0])) - 1))
    apply, attributes = (
        getattr(op, fused.node.op_type.removeprefix("QLinear")),
        fused.attributes_but("channels_last", "opset"),
    )
    return _coded(fused, _in_layout(fused, lambda each: apply(each, **attributes), _real(fused, *x)), scale, zero)


@decomposition("QLinearAdd QLinearMul QLinearWhere")
def binary(fused: Fused) -> Replacement:
    inputs = fused.inputs(9 if fused.node.op_type == "QLinearWhere" else 8)
    operands = *inputs[:-8], _real(fused, *inputs[-8:-5]), _real(fused, *inputs[-5:-2])
    return _coded(fused, getattr(op, fused.node.op_type.removeprefix("QLinear"))(*operands), *inputs[-2:])


@decomposition("QLinearConcat")
def concat(fused: Fused) -> Replacement:
    scale, zero, *inputs = fused.inputs(len(fused.node.inputs))
    require(len(inputs) % 3 == 0)
    parts = [_real(fused, *inputs[start : start + 3]) for start in range(0, len(inputs), 3)]
    return _coded(fused, op.Concat(*parts, axis=fused.attribute("axis")), scale, zero)


def scaled_product(
    a: ir.Value,
    b: ir.Value,
    a_scale: ir.Value,
    b_scale: ir.Value,
    a_zero: ir.Value | None,
    b_zero: ir.Value | None,
    bias: ir.Value | None,
) -> ir.Value:
    sums = op.Cast(op.MatMulInteger(a, b, a_zero, b_zero), to=ir.DataType.FLOAT)
    return plus(op.Mul(sums, op.Mul(a_scale, b_scale)), bias)


@decomposition("MatMulIntegerToFloat")
def integer_product(fused: Fused) -> Replacement:
    return scaled_product(*fused.inputs(7))


@decomposition("DynamicQuantizeMatMul")
def dynamic_product(fused: Fused) -> Replacement:
    a, b, b_scale, b_zero, bias = fused.inputs(5)
    codes, scale, zero = op.node("DynamicQuantizeLinear", a, outputs=3).outputs
    return scaled_product(codes, b, scale, b_scale, zero, b_zero, bias)


@decomposition("QGemm")
def quantized_gemm(fused: Fused) -> Replacement:
    a, a_scale, a_zero, b, b_scale, b_zero, bias, scale, zero = fused.inputs(9)
    a, b = (op.Transpose(x) if fused.attribute(name) else x for x, name in ((a, "transA"), (b, "transB")))
    sums = op.Cast(plus(op.MatMulInteger(a, b, a_zero, b_zero), bias), to=ir.DataType.FLOAT)
    y = op.Mul(sums, op.Mul(times(a_scale, fused.attribute("alpha", 1)), b_scale))
    return y if scale is None else _coded(fused, y, scale, zero)
