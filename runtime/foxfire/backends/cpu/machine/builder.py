"""Writes one function of LLVM IR, as text, from Python expressions and `with` blocks."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from foxfire.backends.cpu.machine.target import Target
from foxfire.compiler.ir.faults import Fault

# The first words of a run's buffer addresses hold the numbers that a fault's message shows. The next has the address
# of the run's cancel flag, and the last how many steps the walk is to jump, which is 0 between steps.
DETAIL_WORDS = 2
JUMP_WORD = DETAIL_WORDS + 1
RESERVED_WORDS = JUMP_WORD + 1

BITS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "ptr": 64, "half": 16, "float": 32, "double": 64}
FLOATS = {"half": np.float16, "float": np.float32, "double": np.float64}

Number: TypeAlias = "Val | int | float"
Index: TypeAlias = "Val | int"


def _arithmetic(integer: str, real: str = "", swap: bool = False) -> Callable[[Val, Number], Val]:
    def method(self: Val, other: Number) -> Val:
        instruction = real if self.is_float else integer
        return self.k.binary(instruction, *((other, self) if swap else (self, other)))

    return method


def _comparison(integer: str, real: str) -> Callable[[Val, Number], Val]:
    def method(self: Val, other: Number) -> Val:
        left, right = self.k.unify(self, other)
        test = f"fcmp {real}" if self.is_float else f"icmp {integer}"
        return self.k.assign("i1", left.lanes, f"{test} {left}, {right.ref}")

    return method


class Val:
    """A scalar or vector. Numbers and scalars widen to fit the other operand; a pointer adds bytes.

    `//`, `%` and `>>` are unsigned, for indices. Comparisons are signed, and false on NaN except for `ne`.
    """

    def __init__(self, k: Builder, element: str, lanes: int, ref: str) -> None:
        self.k, self.element, self.lanes, self.ref = k, element, lanes, ref

    @property
    def type(self) -> str:
        return _type(self.element, self.lanes)

    @property
    def suffix(self) -> str:
        """The type, as the names of intrinsics spell it."""
        return (f"v{self.lanes}" if self.lanes > 1 else "") + ("f" if self.is_float else "i") + str(BITS[self.element])

    @property
    def is_float(self) -> bool:
        return self.element in FLOATS

    def __str__(self) -> str:
        return f"{self.type} {self.ref}"

    def __bool__(self) -> bool:
        raise TypeError("a run-time value has no truth while code is generated; use Builder.when")

    def __add__(self, other: Number) -> Val:
        if self.element != "ptr":
            return self.k.binary("fadd" if self.is_float else "add", self, other)
        offset = self.k.value(other)
        return self.k.assign("ptr", max(self.lanes, offset.lanes), f"getelementptr i8, {self}, {offset}")

    def __neg__(self) -> Val:
        return self.k.assign(self.element, self.lanes, f"fneg {self}") if self.is_float else 0 - self

    def __invert__(self) -> Val:
        return self ^ -1

    __radd__ = _arithmetic("add", "fadd", swap=True)
    __sub__ = _arithmetic("sub", "fsub")
    __rsub__ = _arithmetic("sub", "fsub", swap=True)
    __mul__ = _arithmetic("mul", "fmul")
    __rmul__ = _arithmetic("mul", "fmul", swap=True)
    __truediv__ = _arithmetic("sdiv", "fdiv")
    __rtruediv__ = _arithmetic("sdiv", "fdiv", swap=True)
    __floordiv__ = _arithmetic("udiv")
    __rfloordiv__ = _arithmetic("udiv", swap=True)
    __mod__ = _arithmetic("urem")
    __and__ = _arithmetic("and")
    __or__ = _arithmetic("or")
    __xor__ = _arithmetic("xor")
    __lshift__ = _arithmetic("shl")
    __rshift__ = _arithmetic("lshr")
    __lt__ = _comparison("slt", "olt")
    __le__ = _comparison("sle", "ole")
    __gt__ = _comparison("sgt", "ogt")
    __ge__ = _comparison("sge", "oge")
    eq = _comparison("eq", "oeq")
    ne = _comparison("ne", "une")
    # 0 <= self < other, in one unsigned comparison.
    within = _comparison("ult", "")

    def to(self, element: str, signed: bool = True) -> Val:
        """Convert by value."""
        if element == self.element:
            return self
        wider = BITS[element] > BITS[self.element]
        signed = signed and self.element != "i1"
        if self.is_float:
            instruction = ("fpext" if wider else "fptrunc") if element in FLOATS else "fptosi"
        elif element in FLOATS:
            instruction = "sitofp" if signed else "uitofp"
        else:
            instruction = ("sext" if signed else "zext") if wider else "trunc"
        converted = self.k.assign(element, self.lanes, f"{instruction} {self} to {_type(element, self.lanes)}")
        # Out of range, fptosi gives poison, which would spread to addresses and branches.
        return self.k.assign(element, self.lanes, f"freeze {converted}") if instruction == "fptosi" else converted

    def bits_as(self, element: str) -> Val:
        lanes = self.lanes * BITS[self.element] // BITS[element]
        return self.k.assign(element, lanes, f"bitcast {self} to {_type(element, lanes)}")

    def splat(self, lanes: int) -> Val:
        if self.lanes == lanes:
            return self
        first = self.k.assign(self.element, lanes, f"insertelement {_type(self.element, lanes)} poison, {self}, i32 0")
        return first.shuffle([0] * lanes)

    def shuffle(self, picks: Sequence[int], other: Val | None = None) -> Val:
        """The chosen lanes of this vector followed by `other`."""
        if len(picks) == 1:
            return self.k.assign(self.element, 1, f"extractelement {self}, i32 {picks[0]}")
        mask = self.k.constant(list(picks), "i32")
        return self.k.assign(
            self.element, len(picks), f"shufflevector {self}, {self if other is None else other}, {mask}"
        )

    def fold(self, combine: Callable[[Val, Val], Val]) -> Val:
        """Combine all lanes into a scalar, by halves."""
        if self.lanes == 1:
            return self
        half = self.lanes // 2
        return combine(self.shuffle(range(half)), self.shuffle(range(half, self.lanes))).fold(combine)


class Variable:
    """A value that a loop or branch may change. LLVM keeps it in a register."""

    def __init__(self, initial: Val) -> None:
        self._k, self._element, self._lanes = initial.k, initial.element, initial.lanes
        self._cell = self._k.stack(initial.type)
        self.set(initial)

    def get(self) -> Val:
        return self._k.load(self._cell, self._element, self._lanes)

    def set(self, value: Number) -> None:
        self._k.store(self._cell, self._k.value(value, self._element).splat(self._lanes))


def _type(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def _literal(number: float, element: str) -> str:
    if element in FLOATS:
        with np.errstate(over="ignore"):
            return "0x" + struct.pack(">d", FLOATS[element](number)).hex().upper()
    if element == "i1":
        return "true" if number else "false"
    half_range = 1 << BITS[element] - 1
    return str((int(number) + half_range) % (2 * half_range) - half_range)


class Builder:
    """The function returns an i32: zero, or the code given to `fail_if`."""

    def __init__(self, target: Target, name: str, parameters: Sequence[str]) -> None:
        self.target, self.lanes = target, target.lanes
        self.parameters = [Val(self, element, 1, f"%p{index}") for index, element in enumerate(parameters)]
        self._name = name
        self._stack: list[str] = []
        self._lines: list[str] = []
        self._declarations: dict[str, str] = {}

    def text(self) -> str:
        width = self.lanes * 32
        attributes = f'nounwind "min-legal-vector-width"="{width}" "prefer-vector-width"="{width}"'
        head = f"define i32 @{self._name}({', '.join(map(str, self.parameters))}) {attributes} {{"
        return "\n".join([*self._declarations.values(), head, *self._stack, *self._lines, "ret i32 0", "}"])

    def emit(self, line: str) -> None:
        self._lines.append(line)

    def assign(self, element: str, lanes: int, instruction: str) -> Val:
        ref = f"%v{len(self._lines)}"
        self.emit(f"{ref} = {instruction}")
        return Val(self, element, lanes, ref)

    def constant(self, numbers: float | list[Any], element: str = "i64", lanes: int = 1) -> Val:
        each = numbers if isinstance(numbers, list) else [numbers] * lanes
        if len(each) == 1:
            return Val(self, element, 1, _literal(each[0], element))
        return Val(self, element, len(each), f"<{', '.join(f'{element} {_literal(n, element)}' for n in each)}>")

    def value(self, number: Number, element: str = "i64") -> Val:
        return number if isinstance(number, Val) else self.constant(number, element)

    def unify(self, *numbers: Number) -> list[Val]:
        values = [each for each in numbers if isinstance(each, Val)]
        element, lanes = (values[0].element, max(each.lanes for each in values)) if values else ("i64", 1)
        return [each.splat(lanes) if isinstance(each, Val) else self.constant(each, element, lanes) for each in numbers]

    def binary(self, instruction: str, left: Number, right: Number) -> Val:
        first, second = self.unify(left, right)
        return self.assign(first.element, first.lanes, f"{instruction} {first}, {second.ref}")

    def select(self, condition: Val, then: Number, otherwise: Number) -> Val:
        first, second = self.unify(then, otherwise)
        lanes = max(first.lanes, condition.lanes)
        return self.assign(first.element, lanes, f"select {condition}, {first.splat(lanes)}, {second.splat(lanes)}")

    def all(self, condition: Val) -> Val:
        """Whether it holds in every lane."""
        return self.call(f"llvm.vector.reduce.and.v{condition.lanes}i1", condition, returns="i1")

    def min(self, bound: Number, value: Number) -> Val:
        """The lesser; `value` if either is NaN."""
        first, second = self.unify(bound, value)
        return self.select(first < second, first, second)

    def max(self, bound: Number, value: Number) -> Val:
        """The greater; `value` if either is NaN."""
        first, second = self.unify(bound, value)
        return self.select(first > second, first, second)

    def call(self, function: str | Val, *arguments: Index, returns: str = "i32", lanes: int = 1) -> Val:
        """Call a C function or intrinsic by name, or a routine through its address."""
        values = [self.value(each) for each in arguments]
        result = _type(returns, lanes)
        if isinstance(function, str):
            self._declarations[function] = f"declare {result} @{function}({', '.join(each.type for each in values)})"
        callee = f"@{function}" if isinstance(function, str) else function.ref
        instruction = f"call {result} {callee}({', '.join(map(str, values))})"
        if returns != "void":
            return self.assign(returns, lanes, instruction)
        self.emit(instruction)
        return self.constant(0, "i32")

    def intrinsic(self, name: str, *numbers: Number) -> Val:
        """An LLVM intrinsic whose operands and result share one type, such as sqrt."""
        values = self.unify(*numbers)
        return self.call(f"llvm.{name}.{values[0].suffix}", *values, returns=values[0].element, lanes=values[0].lanes)

    def fma(self, left: Number, right: Number, addend: Number) -> Val:
        return self.intrinsic("fmuladd", left, right, addend)

    def stack(self, type_: str) -> Val:
        ref = f"%s{len(self._stack)}"
        self._stack.append(f"{ref} = alloca {type_}")
        return Val(self, "ptr", 1, ref)

    def variable(self, initial: Index) -> Variable:
        return Variable(self.value(initial))

    def load(self, address: Val, element: str = "i64", lanes: int = 1) -> Val:
        """Consecutive elements; or, from a vector of addresses, one from each."""
        if address.lanes == 1:
            return self.assign(element, lanes, f"load {_type(element, lanes)}, {address}, align 1")
        return self.vector([self.load(address.shuffle([lane]), element) for lane in range(address.lanes)])

    def vector(self, scalars: Sequence[Val]) -> Val:
        if len(scalars) == 1:
            return scalars[0]
        result = Val(self, scalars[0].element, len(scalars), "poison")
        for lane, scalar in enumerate(scalars):
            result = self.assign(result.element, result.lanes, f"insertelement {result}, {scalar}, i32 {lane}")
        return result

    def store(self, address: Val, value: Index) -> None:
        self.emit(f"store {self.value(value)}, {address}, align 1")

    def prefetch(self, address: Val, locality: int = 2) -> None:
        """Start to fetch a cache line: locality 3 into the first level, 2 into the second. It never faults."""
        read, data = self.constant(0, "i32"), self.constant(1, "i32")
        self.call("llvm.prefetch.p0", address, read, self.constant(locality, "i32"), data, returns="void")

    @contextmanager
    def when(self, condition: Val) -> Iterator[None]:
        label = f"b{len(self._lines)}"
        self.emit(f"br {condition}, label %{label}.then, label %{label}.end\n{label}.then:")
        yield
        self.emit(f"br label %{label}.end\n{label}.end:")

    @contextmanager
    def repeat(self, condition: Callable[[], Val]) -> Iterator[None]:
        """A while loop."""
        label = f"b{len(self._lines)}"
        self.emit(f"br label %{label}.test\n{label}.test:")
        self.emit(f"br {condition()}, label %{label}.body, label %{label}.end\n{label}.body:")
        yield
        self.emit(f"br label %{label}.test\n{label}.end:")

    @contextmanager
    def loop(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Val]:
        counter = self.variable(start)
        with self.repeat(lambda: counter.get() < stop):
            index = counter.get()
            yield index
            counter.set(self.binary("add nsw", index, step))

    def each(self, count: int, unroll_up_to: int) -> Iterator[Val]:
        """Use in a `for`: the indices below `count`, unrolled if they are few and otherwise as a loop."""
        if count <= unroll_up_to:
            yield from map(self.constant, range(count))
        else:
            with self.loop(0, count) as index:
                yield index

    def leave(self, code: Index = 0) -> None:
        self.emit(f"ret {self.value(code, 'i32')}\nb{len(self._lines)}.unreached:")

    def leave_if_cancelled(self) -> None:
        """For a kernel whose chunks can be long."""
        flag = self.load(self.parameters[1] + DETAIL_WORDS * 8, "ptr")
        with self.when(self.assign("i32", 1, f"load volatile i32, {flag}").ne(0)):
            self.leave()

    def fail_if(self, condition: Val, fault: Fault, *details: Index) -> None:
        """In a kernel, end the run if any lane holds. The fault's message shows the details."""
        with self.when(condition.fold(lambda left, right: left | right)):
            for position, detail in enumerate(details):
                culprit = self.select(condition, self.value(detail).to("i64"), -(1 << 63)).fold(self.max)
                self.store(self.parameters[1] + position * 8, culprit)
            self.leave(fault.code)

    def unravel(self, flat: Val, dims: Sequence[Index]) -> list[Val]:
        """The coordinates of a row-major position. The first dimension is not read."""
        coordinates = []
        for dim in reversed(dims[1:]):
            coordinates.append(flat % dim)
            flat = flat // dim
        return [flat, *reversed(coordinates)] if dims else []

    def offset(self, coordinates: Sequence[Index], strides: Sequence[Index]) -> Val:
        return sum((self.value(at) * stride for at, stride in zip(coordinates, strides, strict=True)), self.constant(0))
