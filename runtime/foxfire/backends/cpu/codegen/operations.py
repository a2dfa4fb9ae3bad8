"""The element types and primitive operations of formulas."""

import operator
from collections.abc import Callable
from typing import NamedTuple

from foxfire.backends.cpu.codegen import vector_math
from foxfire.backends.cpu.machine.builder import BITS, Builder, Val
from foxfire.compiler.ir.faults import Fault


class ElementType(NamedTuple):
    """Narrow types are held in a wider register, and wrapped or rounded after each operation."""

    stored: str
    held: str
    signed: bool = True

    @property
    def size(self) -> int:
        return BITS[self.stored] // 8

    def from_memory(self, value: Val) -> Val:
        return value.ne(0) if self.held == "i1" else value.to(self.held, self.signed)

    def narrowed(self, value: Val) -> Val:
        return value if self.held == "i1" else self.from_memory(value.to(self.stored))

    def cast(self, value: Val) -> Val:
        return value.ne(0) if self.held == "i1" else value.to(self.held)


TYPES = {
    "bool": ElementType("i8", "i1", signed=False),
    "int8": ElementType("i8", "i32"),
    "uint8": ElementType("i8", "i32", signed=False),
    "int16": ElementType("i16", "i32"),
    "uint16": ElementType("i16", "i32", signed=False),
    "int32": ElementType("i32", "i32"),
    "int64": ElementType("i64", "i64"),
    "float16": ElementType("half", "float"),
    "float32": ElementType("float", "float"),
    "float64": ElementType("double", "double"),
}


def _divide(a: Val, b: Val) -> Val:
    if a.is_float:
        return a / b
    a.k.fail_if(b.eq(0), Fault.DIVISOR)
    # The processor traps on the lowest integer divided by -1.
    return a.k.select(b.eq(-1), -a, a / a.k.select(b.eq(-1), 1, b))


def _keeping_nan(choose: Callable[[Builder, Val, Val], Val]) -> Callable[[Val, Val], Val]:
    return lambda a, b: a.k.select(a.ne(a), a, choose(a.k, a, b)) if a.is_float else choose(a.k, a, b)


def _intrinsic(name: str) -> Callable[..., Val]:
    return lambda *values: values[0].k.intrinsic(name, *values)


def _approximated(name: str) -> Callable[[Val], Val]:
    """float64 goes to the C library, one element at a time."""

    def compute(x: Val) -> Val:
        if x.element == "float":
            return getattr(vector_math, name)(x)
        lanes = [x] if x.lanes == 1 else [x.shuffle([lane]) for lane in range(x.lanes)]
        return x.k.vector([x.k.call(name.removesuffix("_nonpositive"), each, returns="double") for each in lanes])

    return compute


OPERATIONS: dict[str, Callable[..., Val]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _divide,
    "neg": operator.neg,
    "abs": lambda x: x.k.intrinsic("fabs", x) if x.is_float else x.k.max(-x, x),
    "max": _keeping_nan(Builder.max),
    "min": _keeping_nan(Builder.min),
    # One instruction each: these keep a NaN in x but pass over one in the bound.
    "at_least": lambda x, bound: x.k.max(bound, x),
    "at_most": lambda x, bound: x.k.min(bound, x),
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": Val.eq,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "where": lambda condition, then, otherwise: condition.k.select(condition, then, otherwise),
    "round": _intrinsic("rint"),
    **{name: _intrinsic(name) for name in ("sqrt", "floor", "ceil", "sin", "cos", "pow")},
    **{name: _approximated(name) for name in ("exp", "exp_nonpositive", "log", "erf", "tanh")},
}
