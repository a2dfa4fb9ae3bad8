"""Sums of bags of a table's rows. A bag's sum stays in registers, and later rows are fetched while it grows."""

from typing import NamedTuple

from foxfire.backends.cpu.codegen.operations import TYPES
from foxfire.backends.cpu.machine.builder import Builder, Val, Variable
from foxfire.compiler.ir.faults import Fault

EDGE_BYTES = 8
_LINE = 64
# How many cache lines are on their way at once.
_LINES_AHEAD = 48
# A longer bag is summed in runs of this many rows, or its total would drift.
_RUN = 512


class Column(NamedTuple):
    """Numbers that lie `stride` bytes apart."""

    start: Val
    stride: Val
    dtype: str

    def at(self, place: Val) -> Val:
        kind = TYPES[self.dtype]
        return kind.from_memory(place.k.load(self.start + place * self.stride, kind.stored))


class Table(NamedTuple):
    """`element` is a float type or "uint8" or "uint4". Codes have a scale and an offset for each row.

    A table that `is_small` fits the last cache, and its rows are fetched straight into the first.
    """

    start: Val
    rows: Val
    stride: Val
    columns: int
    element: str
    is_small: bool
    scales: Column | None = None
    offsets: Column | None = None

    @property
    def bits(self) -> int:
        return 4 if self.element == "uint4" else 8 * TYPES[self.element].size

    @property
    def held(self) -> str:
        """The type of a sum."""
        return "double" if self.element == "float64" else "float"

    def load(self, address: Val, lanes: int) -> Val:
        if self.element != "uint4":
            kind = TYPES[self.element]
            return kind.from_memory(address.k.load(address, kind.stored, lanes))
        pairs = address.k.load(address, "i8", lanes // 2).to("i16", signed=False)
        return ((pairs | pairs << 4) & 0x0F0F).bits_as("i8").to("i32", signed=False)


def edges_of_lengths(k: Builder, chunk: Val, scratch: Val, *, given: Column, bags: Val, count: Val, out: Val) -> None:
    """Writes where each bag starts among the `count` indices, and where the last ends."""
    total = k.variable(0)
    k.store(out, 0)
    with k.loop(0, bags) as bag:
        length = given.at(bag).to("i64")
        k.fail_if(~length.within(count - total.get() + 1), Fault.LENGTHS, length, count)
        total.set(total.get() + length)
        k.store(out + (bag + 1) * EDGE_BYTES, total.get())


def edges_of_offsets(
    k: Builder, chunk: Val, scratch: Val, *, given: Column, bags: Val, count: Val, out: Val, has_end: bool
) -> None:
    """As `edges_of_lengths`. From the first offset that falls, all bags are empty."""
    edge, has_fallen = k.variable(0), k.variable(k.constant(0, "i1"))
    with k.loop(0, bags + 1) as bag:
        offset = k.variable(count)
        with k.when(bag < bags + int(has_end)):
            offset.set(given.at(bag).to("i64"))
        k.fail_if(~offset.get().within(count + 1), Fault.LENGTHS, offset.get(), count)
        has_fallen.set(has_fallen.get() | (offset.get() < edge.get()))
        edge.set(k.select(has_fallen.get(), edge.get(), offset.get()))
        k.store(out + bag * EDGE_BYTES, edge.get())


def _vector_widths(k: Builder, width: int) -> list[int]:
    return [min(k.lanes, width - start) for start in range(0, width, k.lanes)]


class Lookup(NamedTuple):
    """Indices count from the end too if they `wrap`. With `rounds`, a sum is rounded to float16 after every term."""

    table: Table
    indices: Column
    size: Val
    weights: Column | None
    wrap: bool = False
    rounds: bool = False

    def _row(self, place: Val) -> tuple[Val, Val]:
        """The index at a place, and the row that it means."""
        index = self.indices.at(place).to("i64")
        return index, place.k.select(index < 0, index + self.table.rows, index) if self.wrap else index

    def _fetch_ahead(self, k: Builder, place: Val, column: Val, width: int) -> None:
        table, size = self.table, width * self.table.bits // 8
        _, row = self._row(k.min(place + max(4, _LINES_AHEAD // (size // _LINE + 1)), self.size - 1))
        start = table.start + row * table.stride + column * table.bits // 8
        # Asking twice for one line costs as much as the row, so rows of whole lines are taken to start on one.
        is_aligned = table.scales is None and table.columns * table.bits // 8 % _LINE == 0
        for offset in sorted({*range(0, size, _LINE), 0 if is_aligned else size - 1}):
            k.prefetch(start + offset, locality=3 if table.is_small else 2)
        if table.offsets is not None:
            k.prefetch(table.offsets.start + row * table.offsets.stride)

    def sums(self, k: Builder, first: Val, stop: Val, column: Val, width: int) -> list[Variable]:
        """Over the places from `first` to `stop`, for `width` columns, a vector at a time."""
        if self.rounds:
            return self._run_sums(k, first, stop, column, width)
        totals = [k.variable(k.constant(0, self.table.held, lanes)) for lanes in _vector_widths(k, width)]
        with k.loop(first, stop, _RUN) as start:
            parts = self._run_sums(k, start, k.min(start + _RUN, stop), column, width)
            for total, part in zip(totals, parts, strict=True):
                total.set(total.get() + part.get())
        return totals

    def _run_sums(self, k: Builder, first: Val, stop: Val, column: Val, width: int) -> list[Variable]:
        table, held, widths = self.table, self.table.held, _vector_widths(k, width)
        totals = [k.variable(k.constant(0, held, lanes)) for lanes in widths]
        with k.loop(first, stop) as place:
            self._fetch_ahead(k, place, column, width)
            index, row = self._row(place)
            k.fail_if(~row.within(table.rows), Fault.INDEX, index, table.rows)
            start = table.start + row * table.stride + column * table.bits // 8
            weight = None if self.weights is None else self.weights.at(place)
            coding = [each.at(row) for each in (table.scales, table.offsets) if each is not None]
            for number, (total, lanes) in enumerate(zip(totals, widths, strict=True)):
                value = table.load(start + number * k.lanes * table.bits // 8, lanes).to(held)
                if coding:
                    value = value * coding[0] + coding[1] if self.rounds else k.fma(value, *coding)
                if self.rounds:
                    narrowed = TYPES["float16"].narrowed
                    total.set(narrowed(total.get() + narrowed(value if weight is None else value * weight)))
                else:
                    total.set(total.get() + value if weight is None else k.fma(value, weight, total.get()))
        return totals


def sum_bags(
    k: Builder, chunk: Val, scratch: Val, *,
    lookup: Lookup, edges: Val | None, bags: Val, bags_in_chunk: Val, out: Val, dtype: str,
) -> None:  # fmt: skip
    """Without `edges`, the bags share the indices equally."""
    kind, columns = TYPES[dtype], lookup.table.columns
    block = 4 * k.target.panel_width // (2 if dtype == "float64" else 1)  # The sums take half of the registers.
    whole, length = columns - columns % block, lookup.size // bags
    with k.loop(chunk * bags_in_chunk, k.min(bags, (chunk + 1) * bags_in_chunk)) as bag:
        first, stop = (each * length if edges is None else k.load(edges + each * EDGE_BYTES) for each in (bag, bag + 1))
        for start, end, width in ((0, whole, block), (whole, columns, columns - whole)):
            if start < end:
                with k.loop(start, end, width) as column:
                    for number, total in enumerate(lookup.sums(k, first, stop, column, width)):
                        place = bag * columns + column + number * k.lanes
                        k.store(out + place * kind.size, total.get().to(kind.stored))
