"""Formulas as they are built: expressions over views that broadcast against each other."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from foxfire.compiler.ir.buffers import Buffer
from foxfire.compiler.ir.formulas import REDUCTIONS, Formula, Instruction
from foxfire.compiler.ir.views import Shape, View
from foxfire.graph.symbolic import Dim

Operable: TypeAlias = "Term | float"

_COMPARISONS = ("less", "less_equal", "equal")
_NOWHERE = Buffer(0)


def _operator(op: str, swap: bool = False) -> Callable[["Term", Operable], "Term"]:
    return lambda self, other: apply(op, other, self) if swap else apply(op, self, other)


@dataclass(frozen=True, eq=False)
class Term:
    """See `Instruction`; here the `detail` of a load or position is a View."""

    op: str
    dtype: str
    inputs: tuple["Term", ...] = ()
    detail: Any = None

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swap=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swap=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swap=True)
    __lt__, __gt__ = _operator("less"), _operator("less", swap=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swap=True)
    __and__, __or__ = _operator("and"), _operator("or")

    def __neg__(self) -> "Term":
        return apply("neg", self)

    def cast(self, dtype: str) -> "Term":
        return self if dtype == self.dtype else Term("cast", dtype, (self,))

    def widened(self) -> "Term":
        """float16 is computed in float32, and rounded once at the end of an operator."""
        return self.cast("float32") if self.dtype == "float16" else self

    def clamp(self, low: float, high: float) -> "Term":
        return apply("at_most", apply("at_least", self, low), high)

    def parts(self) -> list["Term"]:
        """Every term inside, once, each after its inputs."""
        done: dict[Term, None] = {}
        pending: list[tuple[Term, Iterator[Term]]] = [(self, iter(self.inputs))]
        while pending:
            following = next((each for each in pending[-1][1] if each not in done), None)
            if following is None:
                done[pending.pop()[0]] = None
            else:
                pending.append((following, iter(following.inputs)))
        return list(done)

    def substitute(self, change: Callable[["Term"], "Term"]) -> "Term":
        """Rebuild from the leaves up, passing each term through `change`."""
        rebuilt: dict[Term, Term] = {}
        for part in self.parts():
            rebuilt[part] = change(Term(part.op, part.dtype, tuple(rebuilt[each] for each in part.inputs), part.detail))
        return rebuilt[self]

    def views(self) -> list[View]:
        return [part.detail for part in self.parts() if isinstance(part.detail, View)]

    def rearrange(self, change: Callable[[View], View]) -> "Term":
        return self.substitute(
            lambda part: replace(part, detail=change(part.detail)) if isinstance(part.detail, View) else part
        )

    @property
    def reduces(self) -> bool:
        return any(part.op in REDUCTIONS for part in self.parts())


def constant(number: float, dtype: str) -> Term:
    return Term("constant", dtype, detail=number)


def load(view: View, *indices: Term) -> Term:
    return Term("load", view.dtype, indices, view)


def source(dtype: str) -> Term:
    return Term("source", dtype)


def position(shape: Shape, steps: Shape, start: Dim = 0) -> Term:
    """start + the sum of each coordinate times its step, as int64."""
    return Term("position", "int64", detail=View(_NOWHERE, "int64", shape, steps, start))


def size_term(dim: Dim, dtype: str) -> Term:
    return position((), (), dim).cast(dtype)


def apply(op: str, *inputs: Operable) -> Term:
    """Plain numbers take the type of the other inputs."""
    dtype = next(each.dtype for each in reversed(inputs) if isinstance(each, Term))
    terms = tuple(each if isinstance(each, Term) else constant(each, dtype) for each in inputs)
    return Term(op, "bool" if op in _COMPARISONS else dtype, terms)


def where(condition: Term, then: Operable, otherwise: Operable) -> Term:
    return apply("where", condition, then, otherwise)


def formula_of(term: Term) -> tuple[Formula, list[tuple[str, View]]]:
    """Equal parts become one instruction, and equal views one operand: "load" or "position", and the view."""
    operands: dict[tuple[str, View], int] = {}
    known: dict[tuple[Any, ...], int] = {}
    instructions: list[Instruction] = []
    numbers: dict[Term, int] = {}
    for part in term.parts():
        is_operand = isinstance(part.detail, View)
        detail = operands.setdefault((part.op, part.detail), len(operands)) if is_operand else part.detail
        instruction = Instruction(part.op, part.dtype, tuple(numbers[each] for each in part.inputs), detail)
        numbers[part] = known.setdefault((*instruction[:3], repr(detail)), len(known))  # -0.0 == 0.0, but not in repr.
        if numbers[part] == len(instructions):
            instructions.append(instruction)
    return Formula(tuple(instructions)), list(operands)
