"""Helps to put other nodes in the place of a MatMul or Gemm by a constant matrix."""

import numpy as np
import onnx_ir as ir

from foxfire.dtypes import Array
from foxfire.quantization.edits.editor import Editor
from foxfire.quantization.edits.roles import channel_axis


def by_channel(product: ir.Node, matrix: Array) -> Array:
    """The second operand as [channels, depth]."""
    return matrix.T if channel_axis(product, 1, 2) else matrix


def left_rows(editor: Editor, product: ir.Node) -> ir.Value:
    """The first operand as [..., depth]."""
    left = product.inputs[0]
    assert left is not None
    if product.attributes.get_int("transA", 0):
        return editor.add(product, f"{left.name}/transposed", "Transpose", left, perm=[1, 0])
    return left


def replace_product(editor: Editor, node: ir.Node, result: ir.Value) -> None:
    """Apply what Gemm does beyond the bare product, and put the result in the node's place."""

    def times(value: ir.Value, attribute: str) -> ir.Value:
        factor, name = node.attributes.get_float(attribute, 1.0), f"{node.name}/{attribute}"
        if factor == 1:
            return value
        return editor.add(node, f"{name}/applied", "Mul", value, editor.constant(name, np.array(factor, np.float32)))

    result, bias = times(result, "alpha"), (*node.inputs, None)[2]
    if bias is not None and node.attributes.get_float("beta", 1.0) != 0:
        result = editor.add(node, f"{node.name}/biased", "Add", result, times(bias, "beta"))
    editor.replace(node.outputs[0], result)
