"""The primitive operations of formulas as Triton expressions, which mean the same compiled and interpreted.

Triton's interpreter has no libdevice, so round, tanh and pow are spelt in other operations.
"""

import math
from collections.abc import Callable

import numpy as np

from foxfire.compiler.ir.terms import Term, apply, constant, where

_TEMPLATES = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "neg": "-{}",
    "max": "tl.maximum({}, {}, propagate_nan=tl.PropagateNan.ALL)",
    "min": "tl.minimum({}, {}, propagate_nan=tl.PropagateNan.ALL)",
    "at_least": "tl.where({0} < {1}, {1}, {0})",
    "at_most": "tl.where({0} > {1}, {1}, {0})",
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "equal": "{} == {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "not": "~{}",
    "where": "tl.where({}, {}, {})",
    "exp_nonpositive": "tl.exp({})",
    **{name: f"tl.{name}({{}})" for name in ("abs", "floor", "ceil", "sqrt", "sin", "cos", "exp", "log", "erf")},
}
# In float32, `/` and `tl.sqrt` are approximate once compiled, which would move ties in what is rounded next.
_ROUNDED = {"div": "tl.div_rn({}, {})", "sqrt": "tl.sqrt_rn({})"}
# tanh(x) / x in x^2, lowest power first.
_TANH_SERIES = (1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835)


def type_of(dtype: str) -> str:
    return "tl.int1" if dtype == "bool" else f"tl.{dtype}"


def literal(number: float, dtype: str) -> str:
    """A Python number, as `dtype` holds it."""
    if not dtype.startswith("float"):
        return str(int(np.array(int(number)).astype(dtype)))
    with np.errstate(over="ignore"):
        held = float(np.array(number).astype(dtype))
    return repr(held) if math.isfinite(held) else f'float("{held}")'


def filled(number: float, dtype: str, shape: str = "") -> str:
    return f"tl.full([{shape}], {literal(number, dtype)}, {type_of(dtype)})"


def operation(op: str, dtype: str, *inputs: str) -> str:
    """The inputs are names. Dividing integers is left to the caller, who must check the divisor."""
    return ((dtype == "float32" and _ROUNDED.get(op)) or _TEMPLATES[op]).format(*inputs)


def converted(value: str, source: str, target: str) -> str:
    if target == "bool":
        return f"{value} != 0"
    if source.startswith("float") and not target.startswith("float"):
        # Out of range, LLVM gives poison and a GPU saturates. This is what NumPy gives on x86-64.
        whole = "int64" if target == "int64" else "int32"
        bound = -float(np.iinfo(whole).min)
        value = f"{value}.to(tl.float32)" if source == "float16" else value
        value = f"tl.where(tl.abs({value}) < {bound}, {value}, {-bound}).to(tl.{whole})"
    return f"{value}.to({type_of(target)})"


def _round(x: Term) -> Term:
    """Adding a number that has no room for a fraction rounds to even."""
    size, large = apply("abs", x), 2.0 ** np.finfo(x.dtype).nmant
    whole = size + large - large
    return where((size > 0) & (size < large), where(x < 0, -whole, whole), x)


def _tanh(x: Term) -> Term:
    """Near zero the quotient would cancel, and the series takes over."""
    size, square = apply("abs", x), x * x
    series = constant(_TANH_SERIES[-1], x.dtype)
    for coefficient in reversed(_TANH_SERIES[:-1]):
        series = series * square + coefficient
    decay = apply("exp", size * -2)
    far = (1 - decay) / (1 + decay)
    return where(size < (0.25 if x.dtype == "float32" else 0.03), x * series, where(x < 0, -far, far))


def _is_whole(x: Term) -> Term:
    return apply("equal", apply("floor", x), x)


def _pow(x: Term, y: Term) -> Term:
    """C's pow. The logarithm is in float64, so that a float32 result that should be exact is."""
    size = apply("abs", x)
    power = apply("exp", y.cast("float64") * apply("log", size.cast("float64"))).cast(x.dtype)
    is_one = apply("equal", y, 0) | apply("equal", x, 1)
    is_one |= apply("equal", size, 1) & apply("equal", apply("abs", y), math.inf)
    is_odd = _is_whole(y) & apply("not", _is_whole(y * 0.5))
    has_sign = (x < 0) | (1 / x < 0)
    is_complex = (x < 0) & (x > -math.inf) & apply("not", _is_whole(y))
    return where(is_one, 1, where(is_complex, math.nan, where(has_sign & is_odd, -power, power)))


_SPELT_OUT: dict[str, Callable[..., Term]] = {"round": _round, "tanh": _tanh, "pow": _pow}


def _primitive(part: Term) -> Term:
    if part.op not in ("load", "cast", "where") and any(each.dtype == "float16" for each in part.inputs):
        wide = Term(part.op, part.widened().dtype, tuple(each.widened() for each in part.inputs))
        return _primitive(wide).cast(part.dtype)
    return _SPELT_OUT[part.op](*part.inputs) if part.op in _SPELT_OUT else part


def in_primitives(term: Term) -> Term:
    """The same formula in what `operation` has, with no arithmetic in float16."""
    return term.substitute(_primitive)
