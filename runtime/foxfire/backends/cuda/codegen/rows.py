"""The kernel of a formula that reduces along rows.

A program takes some whole rows. If a row is known to fit in registers it is read once. Otherwise the program passes
along it in strips: once for each set of reductions that need only earlier ones, and once more to store a whole row.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from foxfire.backends.cuda.codegen.blocks import BLOCK_ELEMENTS, WARP, lanes, power_of_two
from foxfire.backends.cuda.codegen.formulas import Index, Region, Value
from foxfire.backends.cuda.codegen.operations import filled, in_primitives, literal, operation
from foxfire.backends.cuda.codegen.writer import Writer
from foxfire.backends.cuda.machine.calls import Call, Integer, Tile
from foxfire.compiler.ir.buffers import typical
from foxfire.compiler.ir.formulas import REDUCTIONS, identity_of
from foxfire.compiler.ir.terms import Term
from foxfire.compiler.ir.views import Shape, View
from foxfire.graph.symbolic import Dim, ceil_div, product, upper_bound

_MAX_HELD = 8192
_UNKNOWN_COLUMNS = 256
_LONG_COLUMNS = 4096
# A lane adds this many strips before it adds their sum to its total, which keeps the rounding error small.
_SUM_STRIPS = 256


class Rows(NamedTuple):
    """A row runs through the axes `reduced` of `shape`. If it `is_strided`, neighbours in memory are in other rows."""

    shape: Shape
    reduced: Sequence[int]
    kept: Sequence[int]
    is_strided: bool = False

    @property
    def height(self) -> Dim:
        return product(self.shape[axis] for axis in self.kept)

    @property
    def width(self) -> Dim:
        return product(self.shape[axis] for axis in self.reduced)

    def block(self) -> tuple[int, int]:
        """How many rows and columns a program has at hand."""
        widest = upper_bound(self.width)
        most_rows = power_of_two(self.height) if isinstance(self.height, int) else BLOCK_ELEMENTS
        if self.is_strided:
            columns = power_of_two(int(min(widest, 2 * BLOCK_ELEMENTS // min(most_rows, WARP))))
        elif widest <= _MAX_HELD:
            columns = power_of_two(int(widest))
        elif isinstance(self.width, int) or most_rows == 1 or typical(self.width) > _MAX_HELD:
            columns = _LONG_COLUMNS
        else:
            columns = _UNKNOWN_COLUMNS
        return min(most_rows, max(BLOCK_ELEMENTS // columns, WARP if self.is_strided else 1)), columns


def _passes(term: Term) -> list[list[Term]]:
    """The reductions, each in the first pass that has all that it needs."""
    depths: dict[Term, int] = {}
    passes: dict[int, list[Term]] = {}
    for part in term.parts():
        depths[part] = max((depths[each] for each in part.inputs), default=0) + (part.op in REDUCTIONS)
        if part.op in REDUCTIONS:
            passes.setdefault(depths[part], []).append(part)
    return [passes[depth] for depth in sorted(passes)]


def _identity(reduction: Term) -> float:
    return identity_of(reduction.op, reduction.dtype)


class _Program:
    def __init__(self, k: Writer, rows: Rows, parts: Dim) -> None:
        self.k, self.rows = k, rows
        self.block_rows, self.columns = rows.block()
        # The dimension of a block that rows run along. The last is the one whose lanes are neighbours.
        self.axis = 0 if rows.is_strided else 1
        self.dims = f"{self.columns}, {self.block_rows}" if rows.is_strided else f"{self.block_rows}, {self.columns}"
        self.is_held = parts == 1 and upper_bound(rows.width) <= self.columns
        self.is_split = parts != 1
        self.strips = ceil_div(ceil_div(rows.width, self.columns), parts)
        row = k.let(f"tl.program_id(0) * {self.block_rows} + {lanes(self.block_rows, 1 - self.axis, 2)}")
        self.row = Index(row, rows.kept, k.let(f"{row} < {k.size(rows.height)}"))
        self.known: dict[Term, Value] = {}
        self._held = self._strip("0") if self.is_held else None

    def _strip(self, number: str) -> Region:
        k = self.k
        column = k.let(f"{number} * {self.columns} + {lanes(self.columns, self.axis, 2)}")
        along = Index(column, self.rows.reduced, k.let(f"{column} < {k.size(self.rows.width)}"))
        return Region(k, self.rows.shape, [self.row, along])

    @contextmanager
    def along(self, first: str = "0", last: str | None = None) -> Iterator[tuple[Region, dict[Term, Value]]]:
        """Each strip in turn, and the values that are known in it."""
        if self._held is not None:
            yield self._held, self.known
            return
        number = self.k.fresh("strip")
        with self.k.block(f"for {number} in range({first}, {last or self.k.size(self.strips)}):"):
            yield self._strip(number), dict(self.known)

    def reduce(self, reductions: Sequence[Term]) -> None:
        if self._held is not None:
            totals = [self._elements(each, self._held, self.known) for each in reductions]
        else:
            totals = self._fold(reductions)
        for reduction, total in zip(reductions, totals, strict=True):
            assert self.row.mask is not None
            self.known[reduction] = Value(self._across(reduction, total), (self.row.mask,))

    def _elements(self, reduction: Term, strip: Region, known: dict[Term, Value]) -> str:
        value = strip.evaluate(reduction.inputs[0], known).name
        return self.k.let(f"tl.where({strip.mask}, {value}, {filled(_identity(reduction), reduction.dtype)})")

    def _started(self, reductions: Sequence[Term]) -> list[str]:
        return [self.k.let(filled(_identity(each), each.dtype, self.dims)) for each in reductions]

    def _add(self, reductions: Sequence[Term], totals: Sequence[str], values: Sequence[str]) -> None:
        for reduction, total, value in zip(reductions, totals, values, strict=True):
            self.k.line(f"{total} = {operation(REDUCTIONS[reduction.op][0], reduction.dtype, total, value)}")

    def _fold(self, reductions: Sequence[Term]) -> list[str]:
        """Each lane's own result over this program's strips."""
        k, totals = self.k, self._started(reductions)
        first, last = "0", k.size(self.strips)
        if self.is_split:
            first = k.let(f"tl.program_id(1) * {last}")
            last = k.let(f"tl.minimum({first} + {last}, {k.size(ceil_div(self.rows.width, self.columns))})")

        def add_strips(sums: Sequence[str], start: str, end: str) -> None:
            with self.along(start, end) as (strip, known):
                self._add(reductions, sums, [self._elements(each, strip, known) for each in reductions])

        rounds = any(each.op == "row_sum" and each.dtype == "float32" for each in reductions)
        if not rounds or upper_bound(self.strips) <= _SUM_STRIPS:
            add_strips(totals, first, last)
            return totals
        start = k.fresh("start")
        with k.block(f"for {start} in range({first}, {last}, {_SUM_STRIPS}):"):
            subtotals = self._started(reductions)
            add_strips(subtotals, start, k.let(f"tl.minimum({start} + {_SUM_STRIPS}, {last})"))
            self._add(reductions, totals, subtotals)
        return totals

    def _across(self, reduction: Term, block: str) -> str:
        """Triton's own max and min pass over a NaN, so it is looked for apart."""
        k, dtype, how = self.k, reduction.dtype, f"{self.axis}, keep_dims=True"
        function = {"row_sum": "tl.sum", "row_min": "tl.min"}.get(reduction.op, "tl.max")
        if reduction.op == "row_sum" or not dtype.startswith("float"):
            return k.let(f"{function}({block}, {how}).to(tl.{dtype})")
        is_nan = k.let(f"{block} != {block}")
        extreme = k.let(f"{function}(tl.where({is_nan}, {literal(_identity(reduction), dtype)}, {block}), {how})")
        if reduction.op == "row_max_ignoring_nan":
            return extreme
        return k.let(f'tl.where(tl.max({is_nan}.to(tl.int32), {how}) > 0, float("nan"), {extreme})')


def along_rows(term: Term, rows: Rows, out: View, parts: Dim = 1) -> Call:
    """`out` has the shape of `rows`, or size 1 along the reduced axes.

    With several `parts`, each is a program that takes a share of the strips, and `out` has a first axis for them.
    """
    k, term = Writer("rows"), in_primitives(term)
    program = _Program(k, rows, parts)
    for reductions in _passes(term):
        program.reduce(reductions)
    if program.is_split:
        row = program.row._replace(axes=[axis + 1 for axis in rows.kept])
        Region(k, out.shape, [Index("tl.program_id(1)", [0]), row]).write(program.known[term].name, out)
    elif all(out.shape[axis] == 1 for axis in rows.reduced):
        each_row = Region(k, rows.shape, [program.row])
        each_row.write(each_row.evaluate(term, program.known).name, out)
    else:
        with program.along() as (strip, known):
            strip.write(strip.evaluate(term, known).name, out)
    k.argument("programs", Integer(ceil_div(rows.height, program.block_rows)))
    k.argument("parts", Integer(parts))
    warps = max(4, program.block_rows * program.columns // (16 * WARP))
    return k.call(lambda values: (values["programs"], values["parts"]), [Tile(warps=warps)])
