"""ONNX Runtime lacks these operators, so the oracle is ONNX's reference evaluator."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from onnx.reference.ops.op_dequantize_packed import GGUF_BLOCK_SIZES, GGUF_FORMATS

from tests.support.graphs import node_model, run_model, run_node


def checked(op_type, inputs, attributes):
    model, feed = node_model(op_type, inputs, attributes, opset=29)
    with np.errstate(all="ignore"):
        (expected,) = ReferenceEvaluator(model).run(None, feed)
    np.testing.assert_array_equal(run_model(model, feed)[0], expected, strict=True)
    return expected


@pytest.mark.parametrize("name", GGUF_FORMATS)
def test_random_blocks_decode_exactly(name):
    elements, size = GGUF_BLOCK_SIZES[GGUF_FORMATS[name]]
    count = 256 if elements < 256 else 16
    blocks = np.random.default_rng(0).integers(0, 256, (count, size), np.uint8)
    blocks[:, 0] = np.arange(count)  # Every scale of the formats whose scale is one byte.
    checked("DequantizePacked", [blocks.ravel()], {"format": name, "shape": [count, elements]})


@pytest.mark.parametrize("output_type", [2, 12])
@pytest.mark.parametrize(("radix", "group_size"), [(2, 1), (8, 1), (256, 1), (3, 5), (5, 7), (11, 17), (2, 62)])
def test_unpack_undoes_pack(radix, group_size, output_type):
    grouping = {"radix": radix, "group_size": group_size, "axis": 1}
    for length in (0, 1, 67):
        codes = np.random.default_rng(length).integers(0, radix, (2, length, 3)).astype(np.uint8)
        words = checked("Pack", [codes], grouping | {"output_type": output_type})
        (unpacked,) = run_node("Unpack", [words, np.array(length)], grouping, opset=29)
        np.testing.assert_array_equal(unpacked, codes, strict=True)
