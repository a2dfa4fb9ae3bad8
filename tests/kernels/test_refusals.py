"""A bad index, value or size is refused with the precise status, in a message that names the node."""

import numpy as np
import pytest

from foxfire import Status
from tests.support.graphs import refused, run_node

X, IMAGE, HUGE = np.ones((2, 3), np.float32), np.ones((1, 1, 4, 4), np.float32), 2**40
BYTES = np.array([255], np.uint8)


def f32(values):
    return np.array(values, np.float32)


def i64(values):
    return np.array(values, np.int64)


BAD_VALUES = {
    "Gather": ([X, i64([-3])], {}),
    "GatherElements": ([X, i64([[0, 0, 2]])], {}),
    "GatherND": ([X, i64([[0, 3]])], {}),
    "ScatterElements": ([X, i64([[2]]), f32([[1]])], {}),
    "ScatterND": ([X, i64([[1, -4]]), f32([1])], {}),
    "TensorScatter": ([IMAGE, IMAGE[:, :, :2], i64([3])], {}),
    "GroupedMatMul": ([X, np.ones((1, 3, 1), np.float32), i64([[0], [-1]])], {}),
    "MaxUnpool": ([IMAGE, np.full(IMAGE.shape, 25)], {"kernel_shape": [2, 2]}),
    "Compress": ([X, np.ones(3, bool)], {"axis": 0}),
    "ReverseSequence": ([X, i64([1, 2, 3])], {}),
    "Mod": ([i64([1]), i64([0])], {}),
    "Pow": ([i64([0]), i64([-1])], {}),
    "Range": ([i64(0), i64(1), i64(0)], {}),
    "Slice": ([X, i64([0]), i64([1]), i64([0]), i64([0])], {}),
    "ReduceSum": ([X, i64([2])], {}),
    "CumSum": ([X, i64(-3)], {}),
    "Unsqueeze": ([X, i64([1, 1])], {}),
    "Resize": ([X, None, f32([1, np.nan])], {}),
    "TopK": ([X, i64([4])], {}),
    "Cast": ([np.array(["one"], object)], {"to": 1}),
    "Pack": ([BYTES], {"bits": 3}),
    "Unpack": ([BYTES, i64(5)], {"radix": 3, "group_size": 5}),
    "SplitToSequence": ([X, i64(0)], {}),
}
MISMATCHES = {
    "Add": ([X, X.T], {}),
    "MatMul": ([X, X], {}),
    "Concat": ([X, X.T], {"axis": 0}),
    "Reshape": ([X, i64([4, -1])], {}),
    "Expand": ([X, i64([2, 2])], {}),
    "Squeeze": ([X, i64([0])], {}),
    "Conv": ([IMAGE, np.ones((1, 2, 1, 1), np.float32)], {}),
    "MaxPool": ([IMAGE], {"kernel_shape": [9, 9]}),
    "Pad": ([X, i64([1, 1])], {}),
    "Resize": ([X, None, f32([2])], {}),
    "LayerNormalization": ([X, f32([1, 1])], {}),
    "Einsum": ([X, X], {"equation": "ij,jk"}),
    "SwiGLU": ([X, X[:1]], {}),
    "DequantizePacked": ([BYTES], {"format": "gguf:q4_0", "shape": [32]}),
}
TOO_LARGE = {
    "ConstantOfShape": ([i64([HUGE, HUGE])], {}),
    "Expand": ([X, i64([HUGE, 1, 1])], {}),
    "Tile": ([X, i64([HUGE, HUGE])], {}),
    "Pad": ([X, i64([0, 0, 0, 2**62])], {"mode": "edge"}),
    "CenterCropPad": ([X, i64([HUGE, 1])], {}),
    "Resize": ([X, None, f32([1e15, 1e15])], {}),
    "Range": ([i64(0), i64(HUGE), i64(1)], {}),
    "OneHot": ([i64([0]), i64(HUGE), f32([0, 1])], {}),
    "Add": ([np.ones((10**5, 1), np.float32), np.ones(10**5, np.float32)], {}),
    "MatMul": ([np.ones((10**6, 0), np.float32), np.ones((0, 10**6), np.float32)], {}),
    "Gather": ([np.ones((1, 10**5), np.float32), np.zeros(10**5, np.int64)], {}),
    "Conv": ([IMAGE, IMAGE], {"pads": [10**6] * 4, "strides": [10**6] * 2}),
    "ConvTranspose": ([IMAGE, IMAGE], {"strides": [10**6] * 2}),
    "MaxUnpool": ([IMAGE, np.zeros(IMAGE.shape, np.int64), i64([1, 1, HUGE, 1])], {"kernel_shape": [2, 2]}),
    "SplitToSequence": ([np.ones((HUGE, 0), np.float32)], {}),
}
CASES = {
    f"{status.name} {op_type}": (status, op_type, *case)
    for status, cases in {
        Status.INVALID_VALUE: BAD_VALUES,
        Status.MISMATCHING_SHAPE: MISMATCHES,
        Status.NO_SYSTEM_MEMORY: TOO_LARGE,
    }.items()
    for op_type, case in cases.items()
}


@pytest.mark.parametrize(("status", "op_type", "inputs", "attributes"), CASES.values(), ids=CASES)
def test_refusal(backend, status, op_type, inputs, attributes):
    with refused(status, f"node 'node' ({op_type})"):
        run_node(op_type, inputs, attributes, backend=backend, opset=29, dynamic=True, outputs=1 + (op_type == "TopK"))
