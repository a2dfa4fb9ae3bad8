"""How far two answers are apart."""

import math
from typing import Any

import numpy as np

from foxfire.dtypes import Array

TOLERANCE = 1e-4


def relative_error(got: Any, expected: Any) -> float:
    """The largest difference as a share of the largest expected magnitude; of several tensors, the worst.

    It is infinite where structure, shape, type, text, an integer of 32 bits or more, or the position of a NaN or an
    infinity differs. Narrower integers may be the codes of rounded floats.
    """
    if isinstance(expected, dict):
        if not isinstance(got, dict) or got.keys() != expected.keys():
            return math.inf
        if all(np.isscalar(each) for each in got.values()):  # An ONNX map, whose values share one scale.
            return _tensor_error(np.array([got[key] for key in expected]), np.array([*expected.values()]))
        return relative_error([got[key] for key in expected], list(expected.values()))
    if isinstance(expected, list):
        if not isinstance(got, list) or len(got) != len(expected):
            return math.inf
        return max(map(relative_error, got, expected), default=0.0)
    if got is None or expected is None:
        return 0.0 if got is expected else math.inf
    got, expected = np.asarray(got), np.asarray(expected)
    return _tensor_error(got, expected) if got.dtype == expected.dtype else math.inf


def _tensor_error(got: Array, expected: Array) -> float:
    if got.shape != expected.shape:
        return math.inf
    if expected.dtype.kind in "OUST" or (expected.dtype.kind in "iu" and expected.itemsize >= 4):
        return 0.0 if np.array_equal(got, expected) else math.inf
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    got, expected = got.astype(wide), expected.astype(wide)
    finite = np.isfinite(expected)
    if not np.isfinite(got[finite]).all() or not np.array_equal(got[~finite], expected[~finite], equal_nan=True):
        return math.inf
    difference = float(np.abs(got[finite] - expected[finite]).max(initial=0))
    return difference / (float(np.abs(expected[finite]).max(initial=0)) or 1.0)
