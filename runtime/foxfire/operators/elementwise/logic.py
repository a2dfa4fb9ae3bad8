"""Comparisons, logic and bits."""

import numpy as np
import onnx_ir as ir

from foxfire.dtypes import Array
from foxfire.graph.symbolic import Dim, if_zero, maximum, minimum
from foxfire.operators.elementwise.rules import binary_kernel, broadcasting_operator, unary_kernel, unary_operator
from foxfire.operators.kit.arrays import check_broadcast, check_choice
from foxfire.operators.kit.gradients import GradientSite, op
from foxfire.operators.kit.legacy import with_explicit_broadcast
from foxfire.operators.traits import Trait


def _is_less(a: Dim, b: Dim) -> Dim:
    return minimum(1, maximum(0, b - a))


unary_operator("BitwiseNot", kernels={18: unary_kernel(np.invert)})
unary_operator("IsNaN", kernels={9: unary_kernel(np.isnan)})
unary_operator("Not", kernels={1: unary_kernel(np.logical_not)}, on_sizes=lambda site, a: 1 - a)
broadcasting_operator("BitwiseAnd", kernels={18: binary_kernel(np.bitwise_and)})
broadcasting_operator("BitwiseOr", kernels={18: binary_kernel(np.bitwise_or)})
broadcasting_operator("BitwiseXor", kernels={18: binary_kernel(np.bitwise_xor)})
broadcasting_operator(
    "And",
    kernels=with_explicit_broadcast(binary_kernel(np.logical_and, itemsize=1)),
    on_sizes=lambda site, a, b: minimum(a, b),
)
broadcasting_operator(
    "Equal",
    kernels=with_explicit_broadcast(binary_kernel(np.equal, itemsize=1)),
    on_sizes=lambda site, a, b: if_zero(a - b, 1, 0),
)
broadcasting_operator(
    "Greater",
    kernels=with_explicit_broadcast(binary_kernel(np.greater, itemsize=1)),
    on_sizes=lambda site, a, b: _is_less(b, a),
)
broadcasting_operator(
    "GreaterOrEqual",
    kernels={12: binary_kernel(np.greater_equal, itemsize=1)},
    on_sizes=lambda site, a, b: _is_less(b, a + 1),
)
broadcasting_operator(
    "Less",
    kernels=with_explicit_broadcast(binary_kernel(np.less, itemsize=1)),
    on_sizes=lambda site, a, b: _is_less(a, b),
)
broadcasting_operator(
    "LessOrEqual",
    kernels={12: binary_kernel(np.less_equal, itemsize=1)},
    on_sizes=lambda site, a, b: _is_less(a, b + 1),
)
broadcasting_operator(
    "Or",
    kernels=with_explicit_broadcast(binary_kernel(np.logical_or, itemsize=1)),
    on_sizes=lambda site, a, b: maximum(a, b),
)
broadcasting_operator(
    "Xor",
    kernels=with_explicit_broadcast(binary_kernel(np.logical_xor, itemsize=1)),
    on_sizes=lambda site, a, b: if_zero(a - b, 0, 1),
)


def bit_shift(x: Array, y: Array, *, direction: str) -> Array:
    check_choice("direction", direction, ("LEFT", "RIGHT"))
    check_broadcast(x, y)
    return np.left_shift(x, y) if direction == "LEFT" else np.right_shift(x, y)


broadcasting_operator("BitShift", kernels={11: bit_shift})


def where(condition: Array, x: Array, y: Array) -> Array:
    check_broadcast(condition, x, y)
    return np.where(condition, x, y)


def _where_gradient(site: GradientSite) -> list[ir.Value | None]:
    condition, a, b = site.inputs
    taken, other = op.Where(condition, site.dy, 0.0), op.Where(condition, 0.0, site.dy)
    return [None, site.unbroadcast(taken, a), site.unbroadcast(other, b)]


broadcasting_operator(
    "Where",
    kernels={9: where},
    traits=Trait.MOVEMENT,
    on_sizes=lambda site, condition, a, b: if_zero(condition, b, a),
    gradient=_where_gradient,
)


def is_inf(x: Array, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    return np.isinf(x) & np.where(np.signbit(x), bool(detect_negative), bool(detect_positive))


unary_operator("IsInf", kernels={10: is_inf})
