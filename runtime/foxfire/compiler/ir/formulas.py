"""Formulas as a backend is given them: straight-line code over one element, which may also reduce along a row.

A result has the instruction's type: integers wrap around, and float16 is rounded.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

# The element types that steps work on, and their sizes in bytes.
ITEM_SIZES = {
    name: np.dtype(name).itemsize
    for name in ("bool", "int8", "uint8", "int16", "uint16", "int32", "int64", "float16", "float32", "float64")
}

# What an Emitter must compute. max and min keep a NaN from either side; at_least and at_most, of (x, bound), keep
# only one in x. Integer div truncates, and fails on zero. round goes to even. exp_nonpositive is exp, where x <= 0.
OPERATION_NAMES = frozenset().union(
    ("add", "sub", "mul", "div", "neg", "abs", "max", "min", "at_least", "at_most"),
    ("less", "less_equal", "equal", "and", "or", "xor", "not", "where"),
    ("round", "floor", "ceil", "sqrt", "pow", "sin", "cos", "exp", "exp_nonpositive", "log", "erf", "tanh"),
)

# A reduction along a row: its operation, and the sign of the infinity that it starts from (zero for a sum).
REDUCTIONS = {
    "row_sum": ("add", 0),
    "row_max": ("max", -1),
    "row_min": ("min", 1),
    "row_max_ignoring_nan": ("at_least", -1),
}


def identity_of(reduction: str, dtype: str) -> float:
    _, sign = REDUCTIONS[reduction]
    if sign == 0:
        return 0
    if dtype.startswith("float"):
        return sign * math.inf
    bounds = np.iinfo(dtype)
    return bounds.max if sign > 0 else bounds.min


class Instruction(NamedTuple):
    """Besides those of OPERATION_NAMES and REDUCTIONS there are cast and four leaves.

    constant: `detail`. source: the row that the kernel computed. position: the operand numbered `detail`, taken as
    a number. load: what that operand holds, further along its `lookups` by the indices in `inputs`.
    """

    op: str
    dtype: str
    inputs: tuple[int, ...]
    detail: Any


@dataclass(frozen=True)
class Formula:
    """Instructions in order of use; the last is the result."""

    instructions: tuple[Instruction, ...]

    def kept_rows(self) -> list[int]:
        """What a reduction computes and a later pass needs again: it is stored, not computed twice."""
        code = self.instructions
        reduced = {each.inputs[0] for each in code if each.op in REDUCTIONS}
        reused = {index for each in code if each.op not in REDUCTIONS for index in each.inputs}
        return sorted(index for index in reduced & reused if code[index].inputs)
