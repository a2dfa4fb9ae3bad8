"""Replaces each long formula from one byte to another, such as a quantized activation, by a table of its results.

The table is filled by the formula itself, so every answer stays the same.
"""

from collections.abc import Hashable

from foxfire.backends.cpu.codegen.byte_tables import ENTRIES
from foxfire.backends.cpu.machine.target import Target
from foxfire.compiler.ir.formulas import REDUCTIONS
from foxfire.compiler.ir.terms import Term, position
from foxfire.compiler.ir.views import View
from foxfire.compiler.lower.emitter import Emitter
from foxfire.compiler.lower.rules.quantization import BYTES

# Only these cost more than fetching the entries one at a time.
_COSTLY = frozenset(("exp", "log", "erf", "tanh", "pow", "sin", "cos"))


def _identity(term: Term) -> Hashable:
    return term.detail if term.op == "load" and not term.inputs else term


def _is_one_number(view: View) -> bool:
    return all(dim == 1 or stride == 0 for dim, stride in zip(view.shape, view.strides, strict=True))


def _arguments(term: Term) -> dict[Term, set[Hashable]]:
    """For each part, what it is a function of: the earliest single byte, if there is one. Scalars do not count."""
    found: dict[Term, set[Hashable]] = {}
    starts: dict[Term, set[Hashable]] = {}
    bytes_seen: set[Hashable] = set()
    for part in term.parts():
        may_fail = part.op == "div" and not part.dtype.startswith("float")
        if isinstance(part.detail, View):
            found[part] = set() if _is_one_number(part.detail) and not part.inputs else {_identity(part)}
        elif part.op == "source" or part.op in REDUCTIONS or may_fail:
            found[part] = {part}
        else:
            found[part] = set().union(*(starts[each] for each in part.inputs))
        is_of_a_byte = len(found[part]) == 1 and found[part] <= bytes_seen
        starts[part] = found[part]
        if part.dtype in BYTES and found[part] and not is_of_a_byte:
            starts[part] = found[part] = {_identity(part)}
            bytes_seen.add(_identity(part))
    return {part: given for part, given in found.items() if len(given) == 1 and given <= bytes_seen}


def with_byte_tables(term: Term, emitter: Emitter, target: Target) -> Term:
    parts = term.parts()
    has_data = any(part.op == "source" or (part.op == "load" and not _is_one_number(part.detail)) for part in parts)
    if not has_data or sum(part.dtype in BYTES for part in parts) < 2:
        return term
    # Several terms may load one byte, and only the first comes before all that is made of it.
    arguments, named = _arguments(term), {_identity(part): part for part in reversed(parts)}
    rebuilt: dict[Term, Term] = {}

    def tabulated(part: Term, argument: Hashable) -> Term | None:
        filling: dict[Term, Term] = {}
        for each in part.parts():
            inputs = tuple(filling[given] for given in each.inputs)
            detail = each.detail.permute(()) if isinstance(each.detail, View) else each.detail
            filling[each] = Term(each.op, each.dtype, inputs, detail)
            if _identity(each) == argument:
                filling[each] = position((ENTRIES,), (1,)).cast(each.dtype)
        operations = {each.op for each in filling[part].parts()}
        if "div" not in operations or (operations.isdisjoint(_COSTLY) and not target.permutes_bytes):
            return None
        table = emitter.store(filling[part], View.fresh(part.dtype, (ENTRIES,)))
        return Term("table", part.dtype, (rebuilt[named[argument]],), table.permute(()))

    # The step of a table that a later one makes needless is dropped with all else that nothing reads.
    for part in parts:
        (argument,) = arguments.get(part, [_identity(part)])
        table = tabulated(part, argument) if part.dtype in BYTES and argument != _identity(part) else None
        rebuilt[part] = table or Term(part.op, part.dtype, tuple(rebuilt[each] for each in part.inputs), part.detail)
    return rebuilt[term]
