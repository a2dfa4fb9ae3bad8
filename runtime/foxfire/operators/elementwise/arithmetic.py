"""Arithmetic, element by element."""

import functools

import numpy as np
import onnx_ir as ir

from foxfire.dtypes import Array
from foxfire.graph.symbolic import Dim, if_zero, is_nonnegative, lower_bound, maximum, minimum, upper_bound
from foxfire.operators.elementwise.rules import (
    binary_kernel,
    broadcasting_operator,
    each_input,
    unary_kernel,
    unary_operator,
)
from foxfire.operators.kit.arrays import check_broadcast, highest, in_float32, invalid_value, lowest, scalar, widen
from foxfire.operators.kit.axes import every_axis
from foxfire.operators.kit.facts import INTEGER_RANGES
from foxfire.operators.kit.gradients import GradientSite, op
from foxfire.operators.kit.legacy import with_explicit_broadcast, with_memory_hint
from foxfire.operators.kit.shapes import ShapeSite, UnknownError, require_scalars
from foxfire.operators.record import operator
from foxfire.operators.traits import Trait


def _add_gradient(site: GradientSite) -> list[ir.Value]:
    return [site.unbroadcast(site.dy, x) for x in site.inputs]


def _multiply_gradient(site: GradientSite) -> list[ir.Value]:
    return each_input(site, op.Mul(site.dy, site.inputs[1]), op.Mul(site.dy, site.x))


def _subtract_gradient(site: GradientSite) -> list[ir.Value]:
    return each_input(site, site.dy, op.Neg(site.dy))


unary_operator(
    "Abs",
    kernels=with_memory_hint(unary_kernel(np.abs)),
    traits=Trait.INFALLIBLE,
    on_sizes=lambda site, a: site.unwrapped(maximum(a, -a)),
    gradient=lambda x, y, dy: op.Mul(dy, op.Sign(x)),
)
unary_operator("Acos", kernels={7: unary_kernel(np.arccos)})
unary_operator("Acosh", kernels={9: unary_kernel(np.arccosh)})
unary_operator("Asin", kernels={7: unary_kernel(np.arcsin)})
unary_operator("Asinh", kernels={9: unary_kernel(np.arcsinh)})
unary_operator("Atan", kernels={7: unary_kernel(np.arctan)})
unary_operator("Atanh", kernels={9: unary_kernel(np.arctanh)})
unary_operator("Ceil", kernels=with_memory_hint(unary_kernel(np.ceil)), gradient=lambda x, y, dy: None)
unary_operator("Cos", kernels={7: unary_kernel(np.cos)}, gradient=lambda x, y, dy: op.Neg(op.Mul(dy, op.Sin(x))))
unary_operator("Cosh", kernels={9: unary_kernel(np.cosh)})
unary_operator(
    "Exp",
    kernels=with_memory_hint(unary_kernel(np.exp)),
    traits=Trait.INFALLIBLE,
    gradient=lambda x, y, dy: op.Mul(dy, y),
)
unary_operator("Expm1", kernels={29: unary_kernel(np.expm1)})
unary_operator("Floor", kernels=with_memory_hint(unary_kernel(np.floor)), gradient=lambda x, y, dy: None)
unary_operator("Log", kernels=with_memory_hint(unary_kernel(np.log)), gradient=lambda x, y, dy: op.Div(dy, x))
unary_operator("Log1p", kernels={29: unary_kernel(np.log1p)})
unary_operator(
    "Neg",
    kernels=with_memory_hint(unary_kernel(np.negative)),
    traits=Trait.INFALLIBLE,
    on_sizes=lambda site, a: site.unwrapped(-a),
    gradient=lambda x, y, dy: op.Neg(dy),
)
unary_operator(
    "Reciprocal",
    kernels=with_memory_hint(unary_kernel(np.reciprocal)),
    traits=Trait.INFALLIBLE,
    gradient=lambda x, y, dy: op.Neg(op.Mul(dy, op.Mul(y, y))),
)
unary_operator("Round", kernels={11: unary_kernel(np.rint)}, gradient=lambda x, y, dy: None)
unary_operator("Sign", kernels={9: unary_kernel(np.sign)}, gradient=lambda x, y, dy: None)
unary_operator("Sin", kernels={7: unary_kernel(np.sin)}, gradient=lambda x, y, dy: op.Mul(dy, op.Cos(x)))
unary_operator("Sinh", kernels={9: unary_kernel(np.sinh)})
unary_operator(
    "Sqrt",
    kernels=with_memory_hint(unary_kernel(np.sqrt)),
    traits=Trait.INFALLIBLE,
    gradient=lambda x, y, dy: op.Div(dy, op.Add(y, y)),
)
unary_operator("Tan", kernels={7: unary_kernel(np.tan)})
unary_operator(
    "Tanh",
    kernels=with_memory_hint(unary_kernel(np.tanh)),
    traits=Trait.QUANTIZABLE,
    gradient=lambda x, y, dy: op.Mul(dy, op.Sub(1.0, op.Mul(y, y))),
)
broadcasting_operator(
    "Add",
    kernels=with_explicit_broadcast(binary_kernel(np.add)),
    traits=Trait.INFALLIBLE | Trait.QUANTIZABLE,
    on_sizes=lambda site, a, b: site.unwrapped(a + b),
    gradient=_add_gradient,
)
broadcasting_operator(
    "Mul",
    kernels=with_explicit_broadcast(binary_kernel(np.multiply)),
    traits=Trait.INFALLIBLE | Trait.QUANTIZABLE,
    on_sizes=lambda site, a, b: site.unwrapped(a * b),
    gradient=_multiply_gradient,
)
broadcasting_operator(
    "Sub",
    kernels=with_explicit_broadcast(binary_kernel(np.subtract)),
    traits=Trait.INFALLIBLE | Trait.QUANTIZABLE,
    on_sizes=lambda site, a, b: site.unwrapped(a - b),
    gradient=_subtract_gradient,
)


def _check_divisor(a: Array, b: Array) -> None:
    check_broadcast(a, b)
    if b.dtype.kind in "iu" and a.size and not b.all():
        raise invalid_value("integer division by zero")


def div(a: Array, b: Array) -> Array:
    _check_divisor(a, b)
    if a.dtype.kind not in "iu":
        return a / b
    # NumPy rounds down and ONNX towards zero. They agree once the remainder is taken away.
    return (a - np.fmod(a, b)) // b


def _truncated(a: Dim, b: Dim) -> Dim:
    if upper_bound(b) < 0:
        a, b = -a, -b
    if b == 0 or not is_nonnegative(b):
        raise UnknownError
    return a // b if is_nonnegative(a) or a % b == 0 else maximum(a, 0) // b - maximum(-a, 0) // b


def _assume_nonzero(site: ShapeSite, divisor: Dim) -> None:
    site.assume_nonnegative(if_zero(divisor, -1, 0), "a size is divided by zero")


def _divide_sizes(site: ShapeSite, a: Dim, b: Dim) -> Dim:
    _assume_nonzero(site, b)
    return site.unwrapped(_truncated(a, b))


def _remainder_of_sizes(site: ShapeSite, a: Dim, b: Dim) -> Dim:
    _assume_nonzero(site, b)
    return a - b * _truncated(a, b) if site.attribute("fmod") else a % b


def _divide_gradient(site: GradientSite) -> list[ir.Value]:
    quotient = op.Div(site.dy, site.inputs[1])
    return each_input(site, quotient, op.Neg(op.Mul(quotient, site.y)))


broadcasting_operator("Div", kernels=with_explicit_broadcast(div), on_sizes=_divide_sizes, gradient=_divide_gradient)


@in_float32
def mod(a: Array, b: Array, *, fmod: int = 0) -> Array:
    _check_divisor(a, b)
    return np.fmod(a, b) if fmod else np.mod(a, b)


broadcasting_operator("Mod", kernels={10: mod}, on_sizes=_remainder_of_sizes)


@in_float32
def power(x: Array, y: Array) -> Array:
    check_broadcast(y, x)
    y = widen(y)
    if x.dtype.kind == "i" and y.dtype.kind in "iu":
        return _integer_power(x, y)
    if y.size == 1 and y.ndim <= x.ndim and y.item() in (2, 3):  # Far quicker than pow(), and common.
        return x * x if y.item() == 2 else x * x * x
    return np.power(x, y).astype(x.dtype, copy=False)


def _power_gradient(site: GradientSite) -> list[ir.Value]:
    x, exponent = site.x, op.CastLike(site.inputs[1], site.x)
    # At x = 0, the general formulas give 0 times infinity.
    slope = op.Where(op.Equal(exponent, 0.0), 0.0, op.Mul(exponent, op.Pow(x, op.Sub(exponent, 1.0))))
    growth = op.Where(op.Equal(x, 0.0), 0.0, op.Mul(site.y, op.Log(x)))
    return each_input(site, op.Mul(site.dy, slope), op.CastLike(op.Mul(site.dy, growth), site.inputs[1]))


broadcasting_operator("Pow", kernels=with_explicit_broadcast(power), gradient=_power_gradient)


def _integer_power(x: Array, y: Array) -> Array:
    negative = y < 0
    if (negative & (x == 0)).any():
        raise invalid_value("zero to a negative integer power")
    # Unsigned arithmetic wraps as signed does. A negative power truncates to 0 unless the base is 1 or -1.
    result = np.power(x.astype(np.uint64), y.astype(np.uint64)).astype(x.dtype)
    return np.where(negative & (np.abs(x) != 1), 0, result)


def _fold(function: np.ufunc, inputs: tuple[Array, ...]) -> Array:
    check_broadcast(*inputs)
    return functools.reduce(function, inputs)


def max_of(*inputs: Array) -> Array:
    return _fold(np.maximum, inputs)


def _select_gradient(site: GradientSite) -> list[ir.Value | None]:
    """The gradient goes to the first input that equals the result."""
    left = site.dy
    gradients: list[ir.Value | None] = []
    for x in site.inputs:
        chosen = x and op.Equal(x, site.y)
        gradients.append(chosen and site.unbroadcast(op.Where(chosen, left, 0.0), x))
        left = op.Where(chosen, 0.0, left) if chosen else left
    return gradients


broadcasting_operator(
    "Max",
    kernels=with_memory_hint(max_of),
    traits=Trait.QUANTIZABLE,
    on_sizes=lambda site, *sizes: maximum(*sizes),
    gradient=_select_gradient,
)


def min_of(*inputs: Array) -> Array:
    return _fold(np.minimum, inputs)


broadcasting_operator(
    "Min",
    kernels=with_memory_hint(min_of),
    traits=Trait.QUANTIZABLE,
    on_sizes=lambda site, *sizes: minimum(*sizes),
    gradient=_select_gradient,
)


@in_float32
def total(*inputs: Array) -> Array:
    return _fold(np.add, inputs)


broadcasting_operator("Sum", kernels=with_memory_hint(total), gradient=_add_gradient)


@in_float32
def mean(*inputs: Array) -> Array:
    return _fold(np.add, inputs) / len(inputs)


broadcasting_operator("Mean", kernels=with_memory_hint(mean))


@in_float32
def clip(x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    """If the bounds cross, everything becomes the upper one."""
    least = lowest(x.dtype) if low is None else scalar(low, "min")
    most = highest(x.dtype) if high is None else scalar(high, "max")
    return x.clip(x.dtype.type(least), x.dtype.type(most))  # With both bounds it is quicker than np.maximum.


_LARGEST_FLOAT = float(np.finfo(np.float32).max)


def _early_clip(x: Array, *, min: float = -_LARGEST_FLOAT, max: float = _LARGEST_FLOAT) -> Array:
    return clip(x, np.array(min), np.array(max))


def _clip_shape(site: ShapeSite) -> None:
    require_scalars(site, 1, 2)
    contents = None
    if not site.is_dynamic(0, 1, 2):
        low, high = INTEGER_RANGES[site.info(0).dtype]
        contents = site.contents(0)
        if site.has(1) and lower_bound(site.contents(1)[0]) != low:
            contents = tuple(maximum(each, site.contents(1)[0]) for each in contents)
        if site.has(2) and lower_bound(site.contents(2)[0]) != high:
            contents = tuple(minimum(each, site.contents(2)[0]) for each in contents)
    site.output(site.shape(0), contents)


operator(
    "Clip",
    kernels=with_memory_hint(_early_clip) | {11: clip},
    traits=Trait.ELEMENTWISE | Trait.CLAMP,
    shape=_clip_shape,
    batch_axes=every_axis,
    gradient=_select_gradient,
)
