"""Stores weights as codes, and leaves all arithmetic in floats."""

import numpy as np

from foxfire.dtypes import Array
from foxfire.quantization.edits.blocks import in_blocks
from foxfire.quantization.edits.codings import coding_for, extremes
from foxfire.quantization.edits.editor import Editor
from foxfire.quantization.edits.products import by_channel, left_rows, replace_product
from foxfire.quantization.edits.storing import CodeStore
from foxfire.quantization.edits.weights import Weight, worth_coding


def quantize_weights(editor: Editor, bits: int, block_size: int | None) -> None:
    """Only matrices have `bits` and blocks. Tables, what is tied to them, and filters have 8 bits by channel."""
    store = CodeStore(editor)
    for weight, array in worth_coding(editor):
        if block_size and weight.is_right_matrix and not weight.is_tied:
            _multiply_by_blocks(editor, store, weight, array, bits, block_size)
            continue
        # A table's zero points would need a lookup of their own.
        schema = "symmetric" if weight.is_table or weight.is_tied else "asymmetric"
        axis = weight.scale_axis
        store.decode_when_read(weight, coding_for(*extremes(array, axis), np.dtype(np.int8), schema, axis))


def _multiply_by_blocks(editor: Editor, store: CodeStore, weight: Weight, array: Array, bits: int, size: int) -> None:
    node, matrix = weight.node, by_channel(weight.node, array)
    parts = in_blocks(matrix, bits, size)._asdict()
    stored = [store.shared(node, f"{weight.value.name}/{role}", part) for role, part in parts.items()]
    sizes = {"N": matrix.shape[0], "K": matrix.shape[1], "bits": bits, "block_size": size}
    rows = left_rows(editor, node)
    replace_product(
        editor, node, editor.add(node, f"{node.name}/blocks", "com.microsoft.MatMulNBits", rows, *stored, **sizes)
    )
