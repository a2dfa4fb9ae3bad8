"""Operators that work element by element."""

import functools
import math
from collections.abc import Callable, Container

import numpy as np

from foxfire.compiler.ir.formulas import ITEM_SIZES
from foxfire.compiler.ir.terms import Term, apply, constant, load, position, where
from foxfire.compiler.lower.site import FLOATS, Fusible, LoweringSite, require
from foxfire.compiler.lower.table import lowers
from foxfire.graph.function import small_constant
from foxfire.operators.kit.parameters import operand_shapes, slice_steps

_NUMBERS = tuple(name for name in ITEM_SIZES if name != "bool")
_INTEGERS = tuple(name for name in _NUMBERS if name not in FLOATS)
# Each is an operand of one formula, which must stay quick to compile.
_MAX_INPUTS = 128


def _operands(site: LoweringSite) -> tuple[Container[int], Callable[[], list[Term]]]:
    """Which inputs may be inlined, and the function that gives them all. Old opsets broadcast from other axes."""
    shapes = operand_shapes(site.node, site.shapes)
    usual = {
        index for index, shape in enumerate(shapes) if shape[len(shape) - len(site.shape(index)) :] == site.shape(index)
    }

    def operand(index: int) -> Term:
        return site.term(index) if index in usual else load(site.emitter.reshape(site.view(index), shapes[index]))

    return usual, lambda: [operand(index).widened() for index in range(len(shapes))]


def _register(op_type: str, types: Container[str], formula: Callable[..., Term], **defaults: object) -> None:
    """`formula` takes the inputs, and by keyword the attributes named in `defaults`."""

    @lowers(op_type, "floats" if types is FLOATS else "")
    def lower(site: LoweringSite) -> Fusible:
        site.require_types(types)
        require(site.opset >= 6 or op_type not in ("Selu", "PRelu"), "opset 6 or later")
        require(len(site.node.inputs) <= _MAX_INPUTS, f"at most {_MAX_INPUTS} inputs")
        inlines, operands = _operands(site)
        attributes = {name: site.attribute(name, default) for name, default in defaults.items()}
        return Fusible(lambda: formula(*operands(), **attributes), inlines)


def _chain(op: str) -> Callable[..., Term]:
    return lambda *inputs: functools.reduce(functools.partial(apply, op), inputs)


def _exp(x: Term) -> Term:
    return apply("exp", x)


def _expm1(x: Term) -> Term:
    """Near zero, exp(x) - 1 would cancel."""
    half = apply("tanh", x * 0.5)
    return where(apply("abs", x) < 0.5, 2 * half / (1 - half), _exp(x) - 1)


def log1p(x: Term) -> Term:
    """The quotient undoes the rounding of the sum (Goldberg, 1991)."""
    total = 1 + x
    exact = apply("equal", total, 1) | apply("equal", x, math.inf)
    return where(exact, x, apply("log", total) * (x / (total - 1)))


def _sigmoid(x: Term) -> Term:
    return 1 / (1 + _exp(-x))


def _softplus(x: Term) -> Term:
    return apply("at_least", x, 0) + log1p(_exp(-apply("abs", x)))


def _gelu(x: Term, approximate: str) -> Term:
    if approximate == "tanh":
        gate = apply("tanh", math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))
    else:
        gate = apply("erf", x * math.sqrt(0.5))
    return (gate + 1) * 0.5 * x


def _is_inf(x: Term, detect_negative: int, detect_positive: int) -> Term:
    low, high = (
        sign * math.inf if wanted else math.nan for sign, wanted in ((-1, detect_negative), (1, detect_positive))
    )
    return apply("equal", x, low) | apply("equal", x, high)


for _op_type, _op in {
    "Add": "add",
    "Sub": "sub",
    "Mul": "mul",
    "Div": "div",
    "Sum": "add",
    "Max": "max",
    "Min": "min",
}.items():
    _register(_op_type, _NUMBERS, _chain(_op))
for _op_type in ("And", "Or", "Xor"):
    _register(_op_type, ("bool",), _chain(_op_type.lower()))
    _register("Bitwise" + _op_type, _INTEGERS, _chain(_op_type.lower()))
for _op_type in ("Sqrt", "Floor", "Ceil", "Round", "Sin", "Cos", "Exp", "Log", "Erf", "Tanh"):
    _register(_op_type, FLOATS, functools.partial(apply, _op_type.lower()))
_register("Abs", _NUMBERS, functools.partial(apply, "abs"))
_register("Neg", _NUMBERS, lambda x: -x)
_register("Not", ("bool",), functools.partial(apply, "not"))
_register("BitwiseNot", _INTEGERS, functools.partial(apply, "not"))
_register("Equal", ITEM_SIZES, functools.partial(apply, "equal"))
_register("Less", _NUMBERS, lambda a, b: a < b)
_register("LessOrEqual", _NUMBERS, lambda a, b: a <= b)
_register("Greater", _NUMBERS, lambda a, b: a > b)
_register("GreaterOrEqual", _NUMBERS, lambda a, b: a >= b)
_register("Where", ("bool",), where)
_register("Sign", _NUMBERS, lambda x: where(x > 0, constant(1, x.dtype), where(x < 0, -1, apply("abs", x))))
_register("Relu", _NUMBERS, lambda x: apply("at_least", x, 0))
_register("PRelu", _NUMBERS, lambda x, slope: where(x < 0, x * slope, x))
_register("Mean", FLOATS, lambda *inputs: _chain("add")(*inputs) / len(inputs))
_register("Reciprocal", FLOATS, lambda x: 1 / x)
_register("IsNaN", FLOATS, lambda x: apply("not", apply("equal", x, x)))
_register("IsInf", FLOATS, _is_inf, detect_negative=1, detect_positive=1)
_register("Expm1", FLOATS, _expm1)
_register("Log1p", FLOATS, log1p)
_register("LeakyRelu", FLOATS, lambda x, alpha: where(x < 0, x * alpha, x), alpha=0.01)
_register("ThresholdedRelu", FLOATS, lambda x, alpha: where(x > alpha, x, 0), alpha=1.0)
_register("Elu", FLOATS, lambda x, alpha: where(x < 0, alpha * _expm1(x), x), alpha=1.0)
_register("Celu", FLOATS, lambda x, alpha: where(x < 0, alpha * _expm1(x / alpha), x), alpha=1.0)
_register(
    "Selu",
    FLOATS,
    lambda x, alpha, gamma: gamma * where(x < 0, alpha * _expm1(x), x),
    alpha=1.6732631921768188,
    gamma=1.0507010221481323,
)
_register("Sigmoid", FLOATS, _sigmoid)
_register("HardSigmoid", FLOATS, lambda x, alpha, beta: (alpha * x + beta).clamp(0, 1), alpha=0.2, beta=0.5)
_register("HardSwish", FLOATS, lambda x: x * (x * (1 / 6) + 0.5).clamp(0, 1))
_register("Swish", FLOATS, lambda x, alpha: x * _sigmoid(alpha * x), alpha=1.0)
_register("Softplus", FLOATS, _softplus)
_register("Softsign", FLOATS, lambda x: x / (1 + apply("abs", x)))
_register("Mish", FLOATS, lambda x: x * apply("tanh", _softplus(x)))


@lowers("Gelu", "floats")
def gelu(site: LoweringSite) -> Fusible:
    site.require_types(FLOATS)
    approximate = site.attribute("approximate", "none")
    require(approximate in ("none", "tanh"), "a known approximation")
    return Fusible(lambda: _gelu(site.term().widened(), approximate))


@lowers("Pow", "a float base")
def power(site: LoweringSite) -> Fusible:
    site.require_types(FLOATS)
    inlines, operands = _operands(site)
    known = small_constant(site.input(1))
    exponent = known.item() if known is not None and known.size == 1 else None

    def build() -> Term:
        x, y = operands()
        if exponent in (2, 3):
            return x * x if exponent == 2 else x * x * x
        dtype = np.promote_types(x.dtype, y.dtype).name
        return apply("pow", x.cast(dtype), y.cast(dtype))

    return Fusible(build, inlines)


@lowers("Clip")
def clip(site: LoweringSite) -> Fusible:
    site.require_types(FLOATS if site.opset < 11 else _NUMBERS)

    def build() -> Term:
        x = site.term().widened()
        if site.opset < 11:
            largest = float(np.finfo(np.float32).max) if site.opset >= 6 else math.inf
            return x.clamp(site.attribute("min", -largest), site.attribute("max", largest))
        for index, (op, quick) in enumerate((("max", "at_least"), ("min", "at_most")), 1):
            if site.has(index):
                bound = site.term(index)
                bound = bound.rearrange(lambda view: view.permute(()))
                x = apply(quick if bound.op == "constant" and not math.isnan(bound.detail) else op, x, bound.widened())
        return x

    return Fusible(build)


@lowers("Cast CastLike")
def cast(site: LoweringSite) -> Fusible:
    site.read_instead(1)
    # Going through float32 would round twice.
    require((site.dtype(), site.out_dtype) != ("float64", "float16"), "a narrower source than float64")
    return Fusible(site.term)


@lowers("ConstantOfShape")
def constant_of_shape(site: LoweringSite) -> Fusible:
    site.read_instead(0)
    value = site.attribute("value")
    require(value is None or value.size == 1, "a single value")
    return Fusible(lambda: constant(0 if value is None else value.numpy().item(), site.out_dtype))


@lowers("Range", "whole numbers that follow from shapes")
def range_of(site: LoweringSite) -> Fusible:
    ((start, delta),) = slice_steps(site.node, site.shapes)
    site.reads = []
    return Fusible(lambda: position(site.out_shape, (delta,), start))


@lowers("Trilu")
def trilu(site: LoweringSite) -> Fusible:
    def build() -> Term:
        diagonal = position(site.shape()[-2:], (-1, 1))
        limit = site.term(1).rearrange(lambda view: view.permute(())) if site.has(1) else 0
        return where(diagonal >= limit if site.attribute("upper", 1) else diagonal <= limit, site.term(), 0)

    require(not site.has(1) or site.shape(1) in ((), (1,)), "a single k")
    return Fusible(build)
