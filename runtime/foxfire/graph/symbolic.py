"""Integer expressions in the dimensions of a model's inputs.

An `Expr` is a polynomial with integer coefficients whose variables are atoms: symbols, which are never negative,
and the operations that a polynomial cannot express. `==` means proved equal, so `!=` only means not proved.
"""

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias, Union

from foxfire.forking import fork_safe_lock

Dim: TypeAlias = Union[int, "Expr"]
Bounds: TypeAlias = tuple[float, float]  # Integers, or infinite.
Monomial: TypeAlias = tuple["Atom", ...]
Terms: TypeAlias = dict[Monomial, int]

# A result past these is kept as one atom, so that no graph can make an expression grow exponentially.
_MAX_TERMS = 64
_MAX_DEGREE = 12
_HUGE = 1 << 200


class Atom:
    """Interned, so compared by identity. An atom's `serial` is above those of the atoms inside it."""

    __slots__ = ("__weakref__", "bounds", "kind", "name", "operands", "serial")

    def __init__(self, kind: str, operands: tuple[Dim, ...], name: str, bounds: Bounds) -> None:
        self.kind, self.operands, self.name, self.bounds = kind, operands, name, bounds
        self.serial = next(_SERIALS)

    def __reduce__(self) -> tuple[object, ...]:
        return _interned, (self.kind, self.operands, self.bounds, self.name)


_SERIALS = itertools.count()
_ATOMS: weakref.WeakValueDictionary[object, Atom] = weakref.WeakValueDictionary()
_LOCK = fork_safe_lock()


class Expr:
    """A dimension that is not a constant. Division rounds down, and x // 0 is 0."""

    __slots__ = ("_hash", "bounds", "terms")

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self.bounds = _polynomial_bounds(terms)
        self._hash = hash(frozenset(terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[object, ...]:
        return _reordered, (list(self.terms.items()),)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __add__(self, other: Dim) -> Dim:
        terms = dict(self.terms)
        for monomial, coefficient in terms_of(other).items():
            terms[monomial] = terms.get(monomial, 0) + coefficient
        if len(terms) > _MAX_TERMS:
            (low, high), (other_low, other_high) = self.bounds, _bounds(other)
            return _atom("add", (self, other), (low + other_low, high + other_high))
        return _polynomial(terms)

    def __mul__(self, other: Dim) -> Dim:
        if other == 1:
            return self
        terms: Terms = {}
        for (left, a), (right, b) in itertools.product(self.terms.items(), terms_of(other).items()):
            monomial = tuple(sorted(left + right, key=_serial)) if left and right else left + right
            terms[monomial] = terms.get(monomial, 0) + a * b
            if len(terms) > _MAX_TERMS or len(monomial) > _MAX_DEGREE:
                return _atom("mul", (self, other), _product_bounds(self.bounds, _bounds(other)))
        return _polynomial(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return 0 if self == other else self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floor_div(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floor_div(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - other * _floor_div(self, other)

    def __rmod__(self, other: Dim) -> Dim:
        return other - self * _floor_div(other, self)

    def __repr__(self) -> str:
        return _describe(self, 3)


def terms_of(dim: Dim) -> Terms:
    return dim.terms if isinstance(dim, Expr) else {(): int(dim)} if dim else {}


def as_atom(dim: Dim) -> Atom | None:
    """The atom, if the expression is nothing more."""
    if isinstance(dim, Expr) and len(dim.terms) == 1:
        ((monomial, coefficient),) = dim.terms.items()
        if coefficient == 1 and len(monomial) == 1:
            return monomial[0]
    return None


def operands_of(dim: Dim, kind: str) -> tuple[Dim, ...]:
    """The operands of a "min", "max" or "broadcast"; any other expression is its own only operand."""
    atom = as_atom(dim)
    return atom.operands if atom is not None and atom.kind == kind else (dim,)


def _serial(atom: Atom) -> int:
    return atom.serial


def _polynomial(terms: Terms) -> Dim:
    terms = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
    return Expr(terms) if any(terms) else terms.get((), 0)


def _atom(kind: str, operands: tuple[Dim, ...], bounds: Bounds, name: str = "") -> Expr:
    return Expr({(_interned(kind, operands, bounds, name),): 1})


def _interned(kind: str, operands: tuple[Dim, ...], bounds: Bounds, name: str) -> Atom:
    key = kind, name, operands if kind in ("div", "if_zero") else frozenset(operands)
    with _LOCK:
        atom = _ATOMS.get(key)
        if atom is None:
            atom = _ATOMS[key] = Atom(kind, operands, name, _widened(*bounds))
    return atom


def _reordered(terms: Iterable[tuple[Monomial, int]]) -> Expr:
    """Of terms from another process, where the atoms had other serials."""
    return Expr({tuple(sorted(monomial, key=_serial)): coefficient for monomial, coefficient in terms})


def _bounds(dim: Dim) -> Bounds:
    return dim.bounds if isinstance(dim, Expr) else _widened(dim, dim)


def _widened(low: float, high: float) -> Bounds:
    """Keeps finite bounds small enough to be added to an infinite one."""
    return -math.inf if low < -_HUGE else min(low, _HUGE), math.inf if high > _HUGE else max(high, -_HUGE)


def _product_bounds(first: Bounds, second: Bounds) -> Bounds:
    corners = [a * b if a and b else 0 for a in first for b in second]
    return _widened(min(corners), max(corners))


def _polynomial_bounds(terms: Terms) -> Bounds:
    low: float = 0
    high: float = 0
    for monomial, coefficient in terms.items():
        term = _widened(coefficient, coefficient)
        for atom in monomial:
            term = _product_bounds(term, atom.bounds)
        low, high = low + term[0], high + term[1]
    return _widened(low, high)


def lower_bound(dim: Dim) -> float:
    """An integer that the dimension is never below, or minus infinity."""
    return dim.bounds[0] if isinstance(dim, Expr) else dim


def upper_bound(dim: Dim) -> float:
    return dim.bounds[1] if isinstance(dim, Expr) else dim


def is_nonnegative(dim: Dim, effort: int = 2) -> bool:
    """Whether it is proved never to be negative, looking inside up to `effort` levels of min, max and division."""
    if lower_bound(dim) >= 0:
        return True
    if not isinstance(dim, Expr) or not effort or len(dim.terms) > 6:
        return False
    for monomial, coefficient in dim.terms.items():
        if len(monomial) != 1 or monomial[0].kind not in ("min", "max", "div") or len(monomial[0].operands) > 4:
            continue
        atom, rest = monomial[0], dim - Expr({monomial: coefficient})
        if atom.kind != "div":
            cases = (is_nonnegative(rest + coefficient * each, effort - 1) for each in atom.operands)
            if any(cases) if (atom.kind == "max") == (coefficient > 0) else all(cases):
                return True
        elif isinstance(divisor := atom.operands[1], int):
            worst = atom.operands[0] - (divisor - 1 if coefficient > 0 else 0)
            if is_nonnegative(rest * divisor + coefficient * worst + divisor - 1, effort - 1):
                return True
    return False


def symbol(name: str) -> Expr:
    """An unknown that is zero or more. Symbols with the same name are the same."""
    return _atom("symbol", (), (0, math.inf), name)


def _atoms_in(dims: Iterable[Dim]) -> list[Atom]:
    """Each after the atoms inside it."""
    found: set[Atom] = set()
    pending = list(dims)
    while pending:
        for atom in itertools.chain.from_iterable(terms_of(pending.pop())):
            if atom not in found:
                found.add(atom)
                pending += atom.operands
    return sorted(found, key=_serial)


def symbols_of(*dims: Dim) -> frozenset[Expr]:
    return frozenset(Expr({(atom,): 1}) for atom in _atoms_in(dims) if atom.kind == "symbol")


def product(dims: Iterable[Dim]) -> Dim:
    constant, rest = 1, list[Dim]()
    for dim in dims:
        if isinstance(dim, Expr):
            rest.append(dim)
        else:
            constant *= dim
    return math.prod(rest, start=constant)


@functools.lru_cache(4096)  # The layers of a model ask the same again and again.
def _extreme(kind: str, dims: tuple[Dim, ...]) -> Dim:
    choose, sign = (min, -1) if kind == "min" else (max, 1)
    kept: list[Dim] = []
    for dim in dict.fromkeys(each for given in dims for each in operands_of(given, kind)):
        if len(kept) > 8:  # Comparing every pair would be quadratic.
            return _extreme_atom(kind, choose, dims)
        if not any(is_nonnegative(sign * (other - dim)) for other in kept):
            kept = [other for other in kept if not is_nonnegative(sign * (dim - other))] + [dim]
    return kept[0] if len(kept) == 1 else _extreme_atom(kind, choose, tuple(kept))


def _extreme_atom(kind: str, choose: Callable[[Iterable[float]], float], dims: tuple[Dim, ...]) -> Expr:
    return _atom(kind, dims, (choose(map(lower_bound, dims)), choose(map(upper_bound, dims))))


def minimum(*dims: Dim) -> Dim:
    return _extreme("min", dims)


def maximum(*dims: Dim) -> Dim:
    return _extreme("max", dims)


def broadcast(*dims: Dim) -> Dim:
    """The one size other than 1 among dimensions that are compatible, which the caller must guard."""
    members = tuple(dict.fromkeys(each for dim in dims for each in operands_of(dim, "broadcast") if each != 1))
    for member in members:
        if isinstance(member, int):
            return member
    if len(members) < 2:
        return members[0] if members else 1
    lows = [lower_bound(member) for member in members]
    return _atom("broadcast", members, (max(lows) if min(lows) > 0 else 0, max(1, *map(upper_bound, members))))


def if_zero(test: Dim, then: Dim, otherwise: Dim) -> Dim:
    if test == 0 or then == otherwise:
        return then
    if lower_bound(test) > 0 or upper_bound(test) < 0 or (then == 0 and otherwise == test):
        return otherwise
    bounds = min(lower_bound(then), lower_bound(otherwise)), max(upper_bound(then), upper_bound(otherwise))
    return _atom("if_zero", (test, then, otherwise), bounds)


def ceil_div(a: Dim, b: Dim) -> Dim:
    if isinstance(b, int) and b > 0:
        return (a + (b - 1)) // b
    return -_floor_div(-a, b)


def exact_div(a: Dim, b: Dim) -> Dim | None:
    """The polynomial q for which a == q * b, if there is one. It is a // b wherever b is not zero."""
    if b == 0:
        return None
    divisor, divisor_coefficient = _leading(b)
    quotient: Dim = 0
    for _ in range(_MAX_TERMS):
        if a == 0:
            return quotient
        monomial, coefficient = _leading(a)
        atoms = list(monomial)
        for atom in divisor:
            if atom not in atoms:
                return None
            atoms.remove(atom)
        if coefficient % divisor_coefficient:
            return None
        term = _polynomial({tuple(atoms): coefficient // divisor_coefficient})
        quotient, a = quotient + term, a - term * b
    return None


def _leading(dim: Dim) -> tuple[Monomial, int]:
    return max(terms_of(dim).items(), key=lambda term: (len(term[0]), [atom.serial for atom in reversed(term[0])]))


def _floor_div(a: Dim, b: Dim) -> Dim:
    if a == 0 or b == 0:
        return 0
    if isinstance(b, int):
        return _divide_by_constant(a, b) if b > 0 else _divide_by_constant(-a, -b)
    if lower_bound(b) > 0 and (quotient := exact_div(a, b)) is not None:
        return quotient
    nonnegative = lower_bound(a) >= 0 and lower_bound(b) >= 0
    return _atom("div", (a, b), (0, upper_bound(a)) if nonnegative else (-math.inf, math.inf))


def _divide_by_constant(a: Dim, divisor: int) -> Dim:
    terms = terms_of(a)
    whole = _polynomial({m: c // divisor for m, c in terms.items() if not m or c % divisor == 0})
    rest = {m: c for m, c in terms.items() if m and c % divisor}
    if not rest:
        return whole
    common = math.gcd(divisor, *rest.values())
    rest[()] = terms.get((), 0) % divisor
    remainder, divisor = _polynomial({m: c // common for m, c in rest.items()}), divisor // common
    for monomial, coefficient in terms_of(remainder).items():
        if coefficient == 1 and len(monomial) == 1 and monomial[0].kind == "div":
            numerator, inner = monomial[0].operands
            if isinstance(inner, int) and inner < 1 << 32:  # (x // m + y) // n is (x + y * m) // (m * n).
                return whole + _floor_div(numerator + (remainder - Expr({monomial: 1})) * inner, inner * divisor)
    low, high = (bound if math.isinf(bound) else bound // divisor for bound in _bounds(remainder))
    return whole + (int(low) if low == high else _atom("div", (remainder, divisor), (low, high)))


def _spell(dim: Dim, name: Callable[[Atom], str]) -> str:
    terms = sorted(terms_of(dim).items(), key=lambda term: not term[0])
    factors = ([str(c)] * (c != 1 or not m) + [name(atom) for atom in m] for m, c in terms)
    return " + ".join("*".join(each) for each in factors).replace("+ -", "- ") or "0"


def _describe(dim: Dim, depth: int) -> str:
    def name(atom: Atom) -> str:
        inside = ", ".join(_describe(each, depth - 1) for each in atom.operands) if depth else "..."
        return atom.name or f"{atom.kind}({inside})"

    return _spell(dim, name)


_SOURCE: dict[str, Callable[[list[str]], str]] = {
    "add": " + ".join,
    "mul": " * ".join,
    "div": lambda x: f"{x[0]} // {x[1]} if {x[1]} else 0",
    "min": lambda x: f"min({', '.join(x)})",
    "max": lambda x: f"max({', '.join(x)})",
    "broadcast": lambda x: f"max({', '.join(x)}) if min({', '.join(x)}) > 0 else 0",
    "if_zero": lambda x: f"{x[2]} if {x[0]} else {x[1]}",
}


def compile_dims(dims: Iterable[Dim], symbols: Sequence[Expr]) -> Callable[[Sequence[int]], tuple[int, ...]]:
    """One function from the values of `symbols`, as Python integers, to the values of `dims`."""
    dims = list(dims)
    positions = {as_atom(each): index for index, each in enumerate(symbols)}
    lines = ["def evaluate(values):"]
    variables: dict[Dim, str] = {}

    # Only integers and names made here reach the source: nothing that a model spells does.
    def variable(dim: Dim) -> str:
        if not isinstance(dim, Expr):
            return f"({int(dim)})"
        if dim not in variables:
            variables[dim] = f"d{len(variables)}"
            lines.append(f" {variables[dim]} = {_spell(dim, lambda atom: f'a{atom.serial}')}")
        return variables[dim]

    for atom in _atoms_in(dict.fromkeys(dims)):
        operands = [variable(each) for each in atom.operands]
        source = f"values[{positions[atom]}]" if atom.kind == "symbol" else _SOURCE[atom.kind](operands)
        lines.append(f" a{atom.serial} = {source}")
        if atom.kind != "symbol" and not -_HUGE < atom.bounds[0] <= atom.bounds[1] < _HUGE:
            # Squaring again and again would never end. A guard against overflow has failed long before this acts.
            lines.append(f" if abs(a{atom.serial}) > {_HUGE}: a{atom.serial} = {_HUGE}")
    results = "".join(f"{variable(dim)}, " for dim in dims)
    namespace: dict[str, Callable[[Sequence[int]], tuple[int, ...]]] = {}
    exec("\n".join([*lines, f" return ({results})"]), namespace)
    return namespace["evaluate"]
