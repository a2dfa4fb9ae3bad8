"""The modes that need no ranges of activations: weight-only, and dynamic."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from foxfire.dtypes import Array
from foxfire.quantization.blocks import in_blocks
from foxfire.quantization.codings import Coding, coding_for, extremes
from foxfire.quantization.editing import Editor
from foxfire.quantization.roles import MATRIX_PRODUCTS, channel_axis
from foxfire.quantization.storing import CodeStore
from foxfire.quantization.weights import Weight, find_weights

# With fewer weights to a scale, little is saved.
_MIN_PER_SCALE = 4
# With more products than this, a sum could leave int32.
_MAX_INTEGER_DEPTH = 2**31 // (255 * 128)
_UNSIGNED_ZERO = 128


def quantize_weights(editor: Editor, bits: int, block_size: int | None) -> None:
    """Only matrices have `bits` and blocks. Tables, what is tied to them, and filters have 8 bits by channel."""
    store = CodeStore(editor)
    for weight, array in _worth_coding(editor):
        if block_size and _is_right_matrix(weight, array) and not weight.is_tied:
            _multiply_by_blocks(editor, store, weight, array, bits, block_size)
        else:
            _decode_when_read(store, weight, _signed_coding(weight, array))


def quantize_dynamically(editor: Editor) -> None:
    """Matrices multiply in 8 bits, with their input's range found in each run. Other weights are only stored so."""
    store, inputs = CodeStore(editor), dict[tuple[ir.Value | None, int], tuple[ir.Value, ...]]()
    for weight, array in _worth_coding(editor):
        # Without VNNI, ONNX Runtime's sums of products with signed weights saturate. Unsigned ones are exact.
        signed = _signed_coding(weight, array)
        coding = signed._replace(zero_point=np.full(signed.scale.shape, _UNSIGNED_ZERO, np.uint8))
        node = weight.node
        if not _is_right_matrix(weight, array) or _by_channel(node, array).shape[1] > _MAX_INTEGER_DEPTH:
            _decode_when_read(store, weight, coding)
            continue
        key = node.inputs[0], node.attributes.get_int("transA", 0)
        if key not in inputs:
            inputs[key] = _quantized_input(editor, node)
        _multiply_integers(editor, store, weight, coding.encode(array), coding.scale, *inputs[key])


def _worth_coding(editor: Editor) -> Iterator[tuple[Weight, Array]]:
    for weight in find_weights(editor).values():
        assert weight.value.const_value is not None
        array = weight.value.const_value.numpy()
        scales = 1 if weight.scale_axis is None else array.shape[weight.scale_axis]
        if array.size >= max(scales, 1) * _MIN_PER_SCALE and np.isfinite(array).all():
            yield weight, array


def _is_right_matrix(weight: Weight, array: Array) -> bool:
    return weight.node.op_type in MATRIX_PRODUCTS and weight.index == 1 and array.ndim == 2


def _by_channel(product: ir.Node, matrix: Array) -> Array:
    """The weights as [channels, depth]."""
    return matrix.T if channel_axis(product, 1, 2) else matrix


def _signed_coding(weight: Weight, array: Array) -> Coding:
    return coding_for(*extremes(array, weight.scale_axis), np.dtype(np.int8), "symmetric", weight.scale_axis)


def _decode_when_read(store: CodeStore, weight: Weight, coding: Coding) -> None:
    if weight.is_table:
        store.look_up(weight, coding)
    else:
        store.dequantize(weight.node, weight.index, coding)


def _multiply_by_blocks(editor: Editor, store: CodeStore, weight: Weight, array: Array, bits: int, size: int) -> None:
    node, matrix = weight.node, _by_channel(weight.node, array)
    parts = in_blocks(matrix, bits, size)._asdict()
    # The operator takes scales and zero points as vectors too, which cannot be taken for another's transpose.
    stored = [
        store.shared(node, f"{weight.value.name}/{role}", part if role == "codes" else part.ravel())
        for role, part in parts.items()
    ]
    sizes = {"N": matrix.shape[0], "K": matrix.shape[1], "bits": bits, "block_size": size}
    name = f"{node.name}/blocks"
    _finish_product(
        editor, node, editor.add(node, name, "com.microsoft.MatMulNBits", _left(editor, node), *stored, **sizes)
    )


def _quantized_input(editor: Editor, product: ir.Node) -> tuple[ir.Value, ...]:
    """The codes, scale and zero point of a product's first operand."""
    left = _left(editor, product)
    codes = editor.add(product, f"{left.name}/quantized", "DynamicQuantizeLinear", left)
    node = codes.producer()
    assert node is not None
    node.resize_outputs(3)
    for value, role in zip(node.outputs[1:], ("scale", "zero_point"), strict=True):
        value.name = editor.names.fresh(f"{left.name}/{role}")
    return tuple(node.outputs)


def _multiply_integers(
    editor: Editor, store: CodeStore, weight: Weight, codes: Array, scales: Array, *left: ir.Value
) -> None:
    node, name, (left_codes, left_scale, left_zero) = weight.node, weight.value.name, left
    right_codes = store.shared(node, f"{name}/quantized", _by_channel(node, codes).T)
    right_zero = editor.constant(f"{name}/zero_point", np.array(_UNSIGNED_ZERO, np.uint8))
    sums = editor.add(node, f"{node.name}/sums", "MatMulInteger", left_codes, right_codes, left_zero, right_zero)
    floats = editor.add(node, f"{node.name}/floats", "Cast", sums, to=ir.DataType.FLOAT)
    steps = editor.add(node, f"{node.name}/steps", "Mul", left_scale, store.shared(node, f"{name}/scale", scales))
    _finish_product(editor, node, editor.add(node, f"{node.name}/scaled", "Mul", floats, steps))


def _left(editor: Editor, product: ir.Node) -> ir.Value:
    left = product.inputs[0]
    assert left is not None
    if product.attributes.get_int("transA", 0):
        return editor.add(product, f"{left.name}/transposed", "Transpose", left, perm=[1, 0])
    return left


def _finish_product(editor: Editor, node: ir.Node, result: ir.Value) -> None:
    """Apply what Gemm does beyond the bare product, and put the result in the node's place."""

    def times(value: ir.Value, attribute: str) -> ir.Value:
        factor, name = node.attributes.get_float(attribute, 1.0), f"{node.name}/{attribute}"
        if factor == 1:
            return value
        return editor.add(node, f"{name}/applied", "Mul", value, editor.constant(name, np.array(factor, np.float32)))

    result, bias = times(result, "alpha"), (*node.inputs, None)[2]
    if bias is not None and node.attributes.get_float("beta", 1.0):
        result = editor.add(node, f"{node.name}/biased", "Add", result, times(bias, "beta"))
    editor.replace(node.outputs[0], result)
