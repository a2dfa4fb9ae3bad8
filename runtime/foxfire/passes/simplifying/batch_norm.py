"""Folds a BatchNormalization into the weights of the convolution before it."""

import numpy as np
import onnx_ir as ir

from foxfire.graph.building import Builder
from foxfire.passes.driver import Replacement, Rewriter, has_one_reader, producer, rule


@rule("BatchNormalization")
def fold_batch_norm(node: ir.Node, rewriter: Rewriter) -> Replacement:
    """BatchNormalization(Conv(x, w, b)) -> Conv(x, w * f, (b - mean) * f + bias), f = scale / sqrt(var + epsilon)."""
    x, scale, bias, mean, variance = node.inputs
    conv = producer(x, "Conv")
    if conv is None or conv.graph is not node.graph or not has_one_reader(conv.outputs[0]):
        return None
    is_training = len(node.outputs) > 1 or node.attributes.get_int("training_mode") or rewriter.opset(node) < 7
    if is_training or not node.attributes.get_int("spatial", 1) or not rewriter.may_merge(conv, node):
        return None
    image, filters, own_bias = (*conv.inputs, None)[:3]
    weights = filters.const_value if filters else None
    # Rounding the new weights to 16 bits would lose more than the nodes themselves do.
    if weights is None or weights.dtype not in (ir.DataType.FLOAT, ir.DataType.DOUBLE) or len(weights.shape) < 3:
        return None
    for each in filter(None, (scale, bias, mean, variance, own_bias)):
        if each.const_value is None or each.dtype != weights.dtype or each.shape != weights.shape[:1]:
            return None
    op = Builder(rewriter.opset(conv))
    epsilon = np.array(node.attributes.get_float("epsilon", 1e-5), weights.dtype.numpy())
    factor = op.Div(scale, op.Sqrt(op.Add(variance, epsilon)))
    scaled = op.Mul(filters, op.Reshape(factor, [-1] + [1] * (len(weights.shape) - 1)))
    shift = op.Neg(mean) if own_bias is None else op.Sub(own_bias, mean)
    return op.Conv(image, scaled, op.Add(op.Mul(shift, factor), bias), **conv.attributes)
