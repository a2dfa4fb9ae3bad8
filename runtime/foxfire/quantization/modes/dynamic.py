"""Multiplies by matrices in 8 bits, with the range of each row of the input found as the model runs.

DynamicQuantizeLinear has one range for a whole tensor, so one large token would blur the others, and a sample's
answer would depend on its batch. Here each row has its own scale and zero point. MatMulInteger does not take those
everywhere, so they are applied after it:

    row @ weights = (codes @ weight codes - zero point * column sums of the weight codes) * scale * weight scales
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from foxfire.dtypes import Array
from foxfire.quantization.edits.codings import Coding, coding_for, extremes
from foxfire.quantization.edits.editor import Editor
from foxfire.quantization.edits.products import by_channel, left_rows, replace_product
from foxfire.quantization.edits.storing import CodeStore
from foxfire.quantization.edits.weights import Weight, worth_coding

# With more products than this, a sum could leave int32.
_MAX_DEPTH = 2**31 // 255**2
# Without VNNI, ONNX Runtime's sums of products with signed weights saturate. With unsigned ones they are exact.
_WEIGHT_ZERO = 128
_FIRST_OPSET_WITH_AXES_AS_INPUT = 18


class _CodedRows(NamedTuple):
    codes: ir.Value
    scales: ir.Value
    zero_points: ir.Value


def quantize_dynamically(editor: Editor) -> None:
    """Weights other than matrices are only stored in 8 bits."""
    store, coded = CodeStore(editor), dict[object, _CodedRows]()
    for weight, array in worth_coding(editor):
        node, axis = weight.node, weight.scale_axis
        scales = coding_for(*extremes(array, axis), np.dtype(np.int8), "symmetric").scale
        coding = Coding(scales, np.full(scales.shape, _WEIGHT_ZERO, np.uint8), axis)
        if not weight.is_right_matrix or by_channel(node, array).shape[1] > _MAX_DEPTH:
            store.decode_when_read(weight, coding)
            continue
        key = node.inputs[0], node.attributes.get_int("transA", 0)
        if key not in coded:
            coded[key] = _code_rows(editor, store, node)
        _multiply(editor, store, weight, coded[key], by_channel(node, coding.encode(array)).T, scales)


def _builder(editor: Editor, store: CodeStore, product: ir.Node, name: str | None) -> Callable[..., ir.Value]:
    """Adds nodes before `product`. An input may be an array, and a bare number is a float32."""

    def as_value(given: Any) -> ir.Value | None:
        if given is None or isinstance(given, ir.Value):
            return given
        return store.shared(product, f"{name}/constant", np.asarray(given, getattr(given, "dtype", np.float32)))

    def add(op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        return editor.add(product, f"{name}/{op_type}", op_type, *map(as_value, inputs), **attributes)

    return add


def _code_rows(editor: Editor, store: CodeStore, product: ir.Node) -> _CodedRows:
    rows = left_rows(editor, product)
    op = _builder(editor, store, product, rows.name)

    def along_rows(op_type: str) -> ir.Value:
        if editor.function.model.opset_imports[""] < _FIRST_OPSET_WITH_AXES_AS_INPUT:
            return op(op_type, rows, axes=[-1])
        return op(op_type, rows, np.array([-1], np.int64))

    low, high = op("Min", along_rows("ReduceMin"), 0), op("Max", along_rows("ReduceMax"), 0)
    scales = op("Max", op("Div", op("Sub", high, low), 255), np.finfo(np.float32).tiny)
    zero_points = op("Round", op("Div", op("Neg", low), scales))
    codes = op("QuantizeLinear", op("Add", op("Div", rows, scales), zero_points), 1, np.uint8(0))
    return _CodedRows(codes, scales, zero_points)


def _multiply(editor: Editor, store: CodeStore, weight: Weight, rows: _CodedRows, codes: Array, scales: Array) -> None:
    """`codes` is [depth, channels]."""
    node = weight.node
    op = _builder(editor, store, node, node.name)
    stored = store.shared(node, f"{weight.value.name}/quantized", codes)
    column_sums = (codes.sum(0, np.int64) - _WEIGHT_ZERO * len(codes)).astype(np.float32)
    sums = op(
        "Cast", op("MatMulInteger", rows.codes, stored, np.uint8(0), np.uint8(_WEIGHT_ZERO)), to=ir.DataType.FLOAT
    )
    centred = op("Sub", sums, op("Mul", rows.zero_points, column_sums))
    replace_product(editor, node, op("Mul", op("Mul", centred, rows.scales), scales))
