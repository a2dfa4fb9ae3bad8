"""Arithmetic, comparison and logic, element by element."""

import functools
from collections.abc import Callable

import numpy as np

from foxfire.dtypes import Array
from foxfire.kernels.common import (
    check_broadcast,
    check_choice,
    highest,
    in_float32,
    invalid_value,
    lowest,
    scalar,
    widen,
)
from foxfire.kernels.registry import kernel

# Operator: its first opset here (legacy.py has the older forms), and the NumPy function with the same meaning.
_UNARY = {
    "Abs": (6, np.abs),
    "Acos": (7, np.arccos),
    "Acosh": (9, np.arccosh),
    "Asin": (7, np.arcsin),
    "Asinh": (9, np.arcsinh),
    "Atan": (7, np.arctan),
    "Atanh": (9, np.arctanh),
    "BitwiseNot": (18, np.invert),
    "Ceil": (6, np.ceil),
    "Cos": (7, np.cos),
    "Cosh": (9, np.cosh),
    "Exp": (6, np.exp),
    "Expm1": (29, np.expm1),
    "Floor": (6, np.floor),
    "IsNaN": (9, np.isnan),
    "Log": (6, np.log),
    "Log1p": (29, np.log1p),
    "Neg": (6, np.negative),
    "Not": (1, np.logical_not),
    "Reciprocal": (6, np.reciprocal),
    "Round": (11, np.rint),
    "Sign": (9, np.sign),
    "Sin": (7, np.sin),
    "Sinh": (9, np.sinh),
    "Sqrt": (6, np.sqrt),
    "Tan": (7, np.tan),
    "Tanh": (6, np.tanh),
}
_BINARY = {
    "Add": (7, np.add),
    "BitwiseAnd": (18, np.bitwise_and),
    "BitwiseOr": (18, np.bitwise_or),
    "BitwiseXor": (18, np.bitwise_xor),
    "Mul": (7, np.multiply),
    "Sub": (7, np.subtract),
}
_PREDICATES = {
    "And": (7, np.logical_and),
    "Equal": (7, np.equal),
    "Greater": (7, np.greater),
    "GreaterOrEqual": (12, np.greater_equal),
    "Less": (7, np.less),
    "LessOrEqual": (12, np.less_equal),
    "Or": (7, np.logical_or),
    "Xor": (7, np.logical_xor),
}


def _unary(function: np.ufunc) -> Callable[[Array], Array]:
    return in_float32(lambda x: function(x))


def _binary(function: np.ufunc, itemsize: int | None = None) -> Callable[[Array, Array], Array]:
    def apply(a: Array, b: Array) -> Array:
        check_broadcast(a, b, itemsize=itemsize)
        return function(a, b)

    return apply


for _name, (_since, _function) in _UNARY.items():
    kernel(_name, since=_since)(_unary(_function))
for _name, (_since, _operation) in _BINARY.items():
    kernel(_name, since=_since)(_binary(_operation))
for _name, (_since, _predicate) in _PREDICATES.items():
    kernel(_name, since=_since)(_binary(_predicate, itemsize=1))


def _check_divisor(a: Array, b: Array) -> None:
    check_broadcast(a, b)
    if b.dtype.kind in "iu" and a.size and not b.all():
        raise invalid_value("integer division by zero")


@kernel("Div", since=7)
def div(a: Array, b: Array) -> Array:
    _check_divisor(a, b)
    if a.dtype.kind not in "iu":
        return a / b
    # NumPy rounds down and ONNX towards zero. They agree once the remainder is taken away.
    return (a - np.fmod(a, b)) // b


@kernel("Mod", since=10)
@in_float32
def mod(a: Array, b: Array, *, fmod: int = 0) -> Array:
    _check_divisor(a, b)
    return np.fmod(a, b) if fmod else np.mod(a, b)


@kernel("Pow", since=7)
@in_float32
def power(x: Array, y: Array) -> Array:
    check_broadcast(y, x)
    y = widen(y)
    if x.dtype.kind == "i" and y.dtype.kind in "iu":
        return _integer_power(x, y)
    if y.size == 1 and y.ndim <= x.ndim and y.item() in (2, 3):  # Far quicker than pow(), and common.
        return x * x if y.item() == 2 else x * x * x
    return np.power(x, y).astype(x.dtype, copy=False)


def _integer_power(x: Array, y: Array) -> Array:
    negative = y < 0
    if (negative & (x == 0)).any():
        raise invalid_value("zero to a negative integer power")
    # Unsigned arithmetic wraps as signed does. A negative power truncates to 0 unless the base is 1 or -1.
    result = np.power(x.astype(np.uint64), y.astype(np.uint64)).astype(x.dtype)
    return np.where(negative & (np.abs(x) != 1), 0, result)


@kernel("BitShift", since=11)
def bit_shift(x: Array, y: Array, *, direction: str) -> Array:
    check_choice("direction", direction, ("LEFT", "RIGHT"))
    check_broadcast(x, y)
    return np.left_shift(x, y) if direction == "LEFT" else np.right_shift(x, y)


def _fold(function: np.ufunc, inputs: tuple[Array, ...]) -> Array:
    check_broadcast(*inputs)
    return functools.reduce(function, inputs)


@kernel("Max", since=6)
def maximum(*inputs: Array) -> Array:
    return _fold(np.maximum, inputs)


@kernel("Min", since=6)
def minimum(*inputs: Array) -> Array:
    return _fold(np.minimum, inputs)


@kernel("Sum", since=6)
@in_float32
def total(*inputs: Array) -> Array:
    return _fold(np.add, inputs)


@kernel("Mean", since=6)
@in_float32
def mean(*inputs: Array) -> Array:
    return _fold(np.add, inputs) / len(inputs)


@kernel("Clip", since=11)
@in_float32
def clip(x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    """If the bounds cross, everything becomes the upper one."""
    least = lowest(x.dtype) if low is None else scalar(low, "min")
    most = highest(x.dtype) if high is None else scalar(high, "max")
    return x.clip(x.dtype.type(least), x.dtype.type(most))  # With both bounds it is quicker than np.maximum.


@kernel("Where", since=9)
def where(condition: Array, x: Array, y: Array) -> Array:
    check_broadcast(condition, x, y)
    return np.where(condition, x, y)


@kernel("IsInf", since=10)
def is_inf(x: Array, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    return np.isinf(x) & np.where(np.signbit(x), bool(detect_negative), bool(detect_positive))
