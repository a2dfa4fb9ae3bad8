"""The error function."""

import math

import numpy as np

from foxfire.dtypes import Array
from foxfire.forking import import_module
from foxfire.operators.elementwise.rules import unary_operator
from foxfire.operators.kit.arrays import in_float32
from foxfire.operators.kit.gradients import op

# erf(x) = tanh(x P(x²)), with P fitted for the least relative error, 3e-7 in float32. Its highest power comes first,
# and being positive takes large arguments to exactly 1.
_POLYNOMIAL = np.array(
    [1.41855226e-7, -5.66852094e-6, 8.76375529e-5, -6.19785099e-4, -1.91830505e-4, 0.102769056, 1.12837927], np.float32
)
# The passes over a block find it in the cache.
_BLOCK = 1 << 15


@in_float32
def erf(x: Array) -> Array:
    if x.dtype != np.float32:
        special = import_module("scipy.special")  # Exact, but slow to import and to run.
        return np.asarray(special.erf(x)).astype(x.dtype, copy=False)
    flat, y = x.reshape(-1), np.empty(x.size, np.float32)
    for start in range(0, x.size, _BLOCK):
        block, result = flat[start : start + _BLOCK], y[start : start + _BLOCK]
        squares = np.square(block)
        np.multiply(squares, _POLYNOMIAL[0], out=result)
        for coefficient in _POLYNOMIAL[1:-1]:
            result += coefficient
            result *= squares
        result += _POLYNOMIAL[-1]
        result *= block
        np.tanh(result, out=result)
    return y.reshape(x.shape)


unary_operator(
    "Erf",
    kernels={9: erf},
    gradient=lambda x, y, dy: op.Mul(op.Mul(dy, 2 / math.sqrt(math.pi)), op.Exp(op.Neg(op.Mul(x, x)))),
)
