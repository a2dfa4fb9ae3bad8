"""Sums of many equal terms, which a float32 total gets wrong by a thousandth or more."""

import ml_dtypes
import numpy as np
import pytest

from tests.support.graphs import run_node

N = 600_000
TERM = float(np.float32(0.1))
COLUMNS = np.full((N, 2), TERM, np.float32)
IMAGE, FIRST = COLUMNS.reshape(1, 1, N, 2), np.array([0])
ROWS, ONES = np.zeros((N, 1), np.int64), np.ones(2, np.float32)
# The operator, its inputs and attributes, and the last element of its result.
SUMS = {
    "ReduceSum": ("ReduceSum", [COLUMNS, FIRST], {}, N * TERM),
    "ReduceMean": ("ReduceMean", [COLUMNS, FIRST], {}, TERM),
    "ReduceL2": ("ReduceL2", [COLUMNS, FIRST], {}, N**0.5 * TERM),
    "CumSum": ("CumSum", [COLUMNS, np.array(0)], {}, N * TERM),
    "CumSum, exclusive": ("CumSum", [COLUMNS, np.array(0)], {"exclusive": 1}, (N - 1) * TERM),
    "AveragePool": ("AveragePool", [IMAGE], {"kernel_shape": [N, 1]}, TERM),
    "LpNormalization": ("LpNormalization", [COLUMNS], {"axis": 0, "p": 1}, 1 / N),
    "Softmax": ("Softmax", [np.vstack([np.log(COLUMNS), 0 * ONES])], {"axis": 0}, 1 / (1 + N * TERM)),
    "MeanVarianceNormalization": (
        *("MeanVarianceNormalization", [np.resize(np.float32([[0.1, 0.1], [0.3, 0.3]]), (N, 2))], {"axes": [0]}),
        1,
    ),
    "Einsum of one": ("Einsum", [COLUMNS], {"equation": "ij->j"}, N * TERM),
    "Einsum of two": ("Einsum", [COLUMNS, ONES], {"equation": "ij,j->j"}, N * TERM),
    "MatMul": ("MatMul", [np.ones(N, np.float32), COLUMNS], {}, N * TERM),
    "ScatterND": ("ScatterND", [ONES[None], ROWS, COLUMNS], {"reduction": "add"}, 1 + N * TERM),
    "ScatterND, into few of many": (
        *("ScatterND", [np.ones((3 * N, 2), np.float32), ROWS - 1, COLUMNS], {"reduction": "add"}),
        1 + N * TERM,
    ),
}


@pytest.mark.parametrize(("op_type", "inputs", "attributes", "expected"), SUMS.values(), ids=SUMS)
def test_float32(op_type, inputs, attributes, expected):
    (y,) = run_node(op_type, inputs, attributes)
    assert y.dtype == np.float32
    np.testing.assert_allclose(y.flat[-1], expected, rtol=3e-5)


def test_segments():
    (y,) = run_node("LengthsSum", [COLUMNS, np.int32([3, 0, N - 3])], domain="ai.foxfire")
    np.testing.assert_allclose(y[:, 0], [3 * TERM, 0, (N - 3) * TERM], rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_types_count_beyond_their_precision(dtype):
    ones = np.ones(4096, dtype)
    scattered = run_node("ScatterElements", [np.zeros(1, dtype), np.zeros(4096, np.int64), ones], {"reduction": "add"})
    assert scattered[0].tolist() == [4096]
    assert run_node("CumSum", [ones, np.array(0)])[0][-1] == 4096
