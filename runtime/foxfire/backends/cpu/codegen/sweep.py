"""The one generator of elementwise code: a formula, swept along a row of its result.

It serves alone and as the epilogue of products, convolutions and pools. A formula may reduce along the row, which
makes Softmax and the normalisations, and may load at computed indices, which makes the gathers. Whatever does not
vary along the row is computed once for the row. Short rows are swept down instead, a strip of columns at a time, and
then whatever does not vary down the strip is computed once. Every column takes the same operations, so a result does
not depend on its place.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from foxfire.backends.cpu.codegen.byte_tables import ByteTable
from foxfire.backends.cpu.codegen.operations import OPERATIONS, TYPES
from foxfire.backends.cpu.codegen.strips import Strip, in_widths, strips
from foxfire.backends.cpu.codegen.tile import LINE, WORD
from foxfire.backends.cpu.machine.builder import Builder, Index, Val
from foxfire.compiler.ir.faults import Fault
from foxfire.compiler.ir.formulas import REDUCTIONS, Formula, Instruction, identity_of

# Long sums are added in blocks of this many elements, which keeps their rounding error small.
_SUM_BLOCK = 1024
KEPT_ELEMENT_BYTES = 8
# Rows that are swept down together, and stay in the first cache from one strip to the next.
_BAND = 32


class Operand(NamedTuple):
    """`strides` lead to a row and `step` along it. `lookups` are the (stride, size) of each indexed axis."""

    start: Any
    strides: tuple[Any, ...]
    step: Any
    lookups: tuple[tuple[Any, Any], ...] = ()


class Sweep(NamedTuple):
    """`dims` number the rows. With no `out`, the result replaces the source. `even` rows are whole vectors."""

    formula: Formula
    dims: tuple[Any, ...]
    operands: tuple[Operand, ...]
    out: Operand | None
    even: bool
    is_short: bool

    def emit(
        self, k: Builder, row: Val, first: Index, count: Index, source: Val | None = None, spare: Val | None = None
    ) -> None:
        """Compute `count` columns of a row from column `first`. `spare` is room for the formula's kept rows."""
        if self.out is not None or self.formula.instructions[-1].op != "source":
            _Row(k, self, row, first, count, source, spare).emit()

    def emit_rows(
        self, k: Builder, first_row: Val, rows: Index, first: Index, count: Index, source: Val | None, stride: Index
    ) -> None:
        """As `emit`, for some rows that are `stride` bytes apart in `source`. Short ones are taken in bands."""
        if not self.is_short or not self.is_plain or not self.dims or self.out is None:
            with k.loop(0, rows) as row:
                self.emit(k, first_row + row, first, count, None if source is None else source + row * stride)
            return
        for done, height in self.bands(k, first_row, rows):
            band_source = None if source is None else source + done * stride
            _Row(k, self, first_row + done, first, count, band_source, None).emit_band(height, stride)

    def prefetch(self, k: Builder, first_row: Val, rows: Index, first: Index, size: int) -> None:
        """Start to fetch `size` bytes, from column `first`, of each operand that has rows of its own."""
        loaded = (self.operands[each.detail] for each in self.formula.instructions if each.op == "load")
        floats = (operand for operand in loaded if _is_fixed(operand.step, WORD))
        streams = [operand for operand in floats if operand.strides and not _is_fixed(operand.strides[-1], 0)]
        with k.loop(0, rows) as row:
            coordinates = k.unravel(first_row + row, self.dims)
            for operand in streams:
                start = operand.start + k.offset([*coordinates, first], [*operand.strides, operand.step])
                for line in range(0, size, LINE):
                    k.prefetch(start + line)

    def bands(self, k: Builder, first_row: Val, rows: Index) -> Iterator[tuple[Val, Val]]:
        """Use in a `for`: the number of rows before a band, and in it. An operand's rows in one are evenly spaced."""
        done = k.variable(0)
        with k.repeat(lambda: done.get() < rows):
            start = done.get()
            height = k.min(rows - start, _BAND)
            if len(self.dims) > 1:
                height = k.min(height, self.dims[-1] - (first_row + start) % self.dims[-1])
            yield start, height
            done.set(start + height)

    def locate(self, k: Builder, row: Val) -> Val:
        """Where a row of the result starts."""
        assert self.out is not None
        return self.out.start + k.offset(k.unravel(row, self.dims), self.out.strides)

    @property
    def is_plain(self) -> bool:
        """Whether it only reads and writes whole strips, and could not fail on what a mask leaves out."""
        for op, dtype, inputs, detail in self.formula.instructions:
            if op in REDUCTIONS or (op == "div" and not dtype.startswith("float")):
                return False
            if op == "load" and (inputs or not isinstance(self.operands[detail].step, int)):
                return False
        return self.out is None or (isinstance(self.out.step, int) and self.out.step != 0)


def _is_fixed(step: Index, number: int) -> bool:
    return isinstance(step, int) and step == number


class _Row:
    def __init__(
        self, k: Builder, sweep: Sweep, row: Val, first: Index, count: Index, source: Val | None, spare: Val | None
    ) -> None:
        self.k, self.sweep, self.count, self.source, self.spare = k, sweep, count, source, spare
        self.code = sweep.formula.instructions
        coordinates = k.unravel(row, sweep.dims)

        def row_start(operand: Operand) -> Val:
            return operand.start + k.offset([*coordinates, first], [*operand.strides, operand.step])

        self.starts = [row_start(operand) for operand in sweep.operands]
        self.out = None if sweep.out is None else row_start(sweep.out)
        self.uniform: dict[int, Val] = {}
        self.kept: dict[int, Val] = {}
        self.tables = {each.detail: ByteTable(k, self.starts[each.detail]) for each in self.code if each.op == "table"}
        self.one = Strip(k.constant(0), 1)

    def _strips(self) -> Iterator[Strip]:
        k, even = self.k, self.sweep.even
        if self.sweep.is_plain:
            return strips(k, self.count, even)
        return in_widths(k, 0, self.count, [k.lanes] if even else [k.lanes, 1])

    def emit(self) -> None:
        for index, instruction in enumerate(self.code):
            if instruction.op in REDUCTIONS:
                self.uniform[index] = self._reduce(instruction)
            elif self._is_uniform(instruction):
                self.uniform[index] = self._evaluate(index, self.one)
        result, kind = len(self.code) - 1, TYPES[self.code[-1].dtype]
        start, step = (self.source, kind.size) if self.sweep.out is None else (self.out, self.sweep.out.step)
        assert start is not None
        if _is_fixed(step, 0):
            self.k.store(start, self._evaluate(result, self.one).to(kind.stored))
            return
        for strip in self._strips():
            value = self._evaluate(result, strip).splat(strip.lanes).to(kind.stored)
            if _is_fixed(step, kind.size):
                strip.store(start, value)
            else:
                for lane in range(strip.lanes):
                    each = value if strip.lanes == 1 else value.shuffle([lane])
                    self.k.store(start + (strip.column + lane) * step, each)

    def emit_band(self, height: Val, source_stride: Index) -> None:
        assert self.out is not None and self.sweep.out is not None
        steady = self._steady()
        for strip in self._strips():
            for row, value in self._down(strip, steady, height, source_stride):
                strip.store(self.out + row * self.sweep.out.strides[-1], value.to(TYPES[self.code[-1].dtype].stored))

    def fold_band(self, height: Val, op: str, totals: Val) -> None:
        """Combine each column's results with its number in `totals`."""
        steady, kind = self._steady(), TYPES[self.code[-1].dtype]
        for strip in self._strips():
            total = self.k.variable(kind.from_memory(strip.load(totals, kind.stored)))
            for _, value in self._down(strip, steady, height, 0):
                total.set(OPERATIONS[op](value.splat(strip.lanes), total.get()))
            strip.store(totals, total.get().to(kind.stored))

    def _steady(self) -> list[int]:
        """The instructions that do not vary down a band. Those that do not vary along it either are computed."""
        steady: list[int] = []
        for index, instruction in enumerate(self.code):
            has_operand = instruction.op in ("load", "position")
            strides = self.sweep.operands[instruction.detail].strides if has_operand else ()
            moves = instruction.op == "source" or (strides and not _is_fixed(strides[-1], 0))
            if not moves and all(each in steady for each in instruction.inputs):
                steady.append(index)
                if self._is_uniform(instruction):
                    self.uniform[index] = self._evaluate(index, self.one)
        return steady

    def _down(self, strip: Strip, steady: list[int], height: Val, source_stride: Index) -> Iterator[tuple[Val, Val]]:
        """Use in a `for`: each row of a band, and its result in one strip."""
        known, starts, source = dict(self.uniform), self.starts, self.source
        for index in steady:
            self._evaluate(index, strip, known)
        with self.k.loop(0, height) as row:
            pairs = zip(starts, self.sweep.operands, strict=True)
            self.starts = [start + row * each.strides[-1] if each.strides else start for start, each in pairs]
            self.source = None if source is None else source + row * source_stride
            yield row, self._evaluate(len(self.code) - 1, strip, known)
        self.starts, self.source = starts, source

    def _is_uniform(self, instruction: Instruction) -> bool:
        if instruction.op in ("load", "position") and not _is_fixed(self.sweep.operands[instruction.detail].step, 0):
            return False
        return instruction.op != "source" and all(index in self.uniform for index in instruction.inputs)

    def _reduce(self, instruction: Instruction) -> Val:
        k, (index,), kind = self.k, instruction.inputs, TYPES[instruction.dtype]
        combine = OPERATIONS[REDUCTIONS[instruction.op][0]]
        identity = k.constant(identity_of(instruction.op, instruction.dtype), kind.held)
        kept_rows, keep = self.sweep.formula.kept_rows(), None
        if index in kept_rows and self.spare is not None:
            keep = self.spare + k.value(self.count) * (kept_rows.index(index) * KEPT_ELEMENT_BYTES)
        # In float32, the total of very many blocks would drift.
        wide = "double" if instruction.op == "row_sum" and kind.held == "float" else kind.held
        total = k.variable(identity.to(wide))
        with k.loop(0, self.count, _SUM_BLOCK) as block:
            k.leave_if_cancelled()
            # With nothing to compute, one accumulator would wait on itself.
            widths = [4 * k.lanes] * (not self.code[index].inputs) + [k.lanes] + [1] * (not self.sweep.even)
            parts = {lanes: k.variable(identity.splat(lanes)) for lanes in widths}
            for strip in in_widths(k, block, k.min(block + _SUM_BLOCK, self.count), widths):
                value = self._evaluate(index, strip).splat(strip.lanes)
                parts[strip.lanes].set(combine(parts[strip.lanes].get(), value))
                if keep is not None:
                    strip.store(keep, value.to(kind.stored))
            for part in parts.values():
                total.set(combine(total.get(), part.get().fold(combine).to(wide)))
        if keep is not None:
            self.kept[index] = keep
        return kind.narrowed(total.get().to(kind.held))

    def _evaluate(self, index: int, strip: Strip, known: dict[int, Val] | None = None) -> Val:
        """An instruction, after those that it needs. A formula can be deeper than Python's stack."""
        known, pending = dict(self.uniform) if known is None else known, [index]
        while index not in known:
            current = pending[-1]
            inputs = () if current in self.kept else self.code[current].inputs
            missing = next((each for each in inputs if each not in known), None)
            if missing is None:
                known[pending.pop()] = self._compute(current, strip, known)
            else:
                pending.append(missing)
        return known[index]

    def _compute(self, index: int, strip: Strip, known: dict[int, Val]) -> Val:
        op, dtype, inputs, detail = self.code[index]
        kind = TYPES[dtype]
        row = self.source if op == "source" else self.kept.get(index)
        if row is not None:
            return kind.from_memory(strip.load(row, kind.stored))
        if op == "constant":
            return self.k.constant(detail, kind.held)
        if op == "position":
            return self.starts[detail] + self._ramp(strip) * self.sweep.operands[detail].step
        values = [known[each] for each in inputs]
        if op == "load":
            return kind.from_memory(self._load(detail, dtype, values, strip))
        if op == "table":
            return kind.from_memory(self.tables[detail].at(values[0]))
        return kind.narrowed(kind.cast(values[0]) if op == "cast" else OPERATIONS[op](*values))

    def _ramp(self, strip: Strip) -> Val:
        return strip.column + self.k.constant(list(range(strip.lanes)))

    def _load(self, number: int, dtype: str, indices: list[Val], strip: Strip) -> Val:
        k, operand, kind, lanes = self.k, self.sweep.operands[number], TYPES[dtype], strip.lanes
        address = self.starts[number]
        for index, (stride, size) in zip(indices, operand.lookups, strict=True):
            given = index.to("i64")
            wrapped = k.select(given < 0, given + size, given)
            k.fail_if(~wrapped.within(size), Fault.INDEX, given, size)
            address += wrapped * stride
        if address.lanes > 1:
            return k.load(address + self._ramp(strip) * operand.step, kind.stored)
        if _is_fixed(operand.step, kind.size):
            return strip.load(address, kind.stored)
        address += strip.column * operand.step
        if lanes == 1 or _is_fixed(operand.step, 0):
            return k.load(address, kind.stored)
        # A step known only at run time is most often a dimension that might have been broadcast, and is not.
        value = k.variable(k.constant(0, "i8", lanes * kind.size).bits_as(kind.stored))
        dense = k.value(operand.step).eq(kind.size)
        with k.when(dense):
            value.set(k.load(address, kind.stored, lanes))
        with k.when(~dense):
            value.set(k.vector([k.load(address + operand.step * lane, kind.stored) for lane in range(lanes)]))
        return value.get()


class Tiling(NamedTuple):
    """Cuts `rows` by `width` elements into chunks of `block_rows` by `block_width`."""

    rows: Any
    width: Any
    block_rows: Any
    block_width: Any

    def locate(self, k: Builder, chunk: Val) -> tuple[Val, Val, Val, Val, Val]:
        """The repetition of the whole that a chunk is in, its first row and row count, and the same for columns."""
        down = (self.rows + self.block_rows - 1) // self.block_rows
        across = k.max(1, (self.width + self.block_width - 1) // self.block_width)
        repetition, row, column = k.unravel(chunk, (0, down, across))
        row, column = row * self.block_rows, column * self.block_width
        return (
            repetition,
            row,
            k.min(self.block_rows, self.rows - row),
            column,
            k.min(self.block_width, self.width - column),
        )


def elementwise(k: Builder, chunk: Val, scratch: Val, *, sweep: Sweep, tiling: Tiling) -> None:
    _, first_row, rows, first, count = tiling.locate(k, chunk)
    with k.loop(first_row, first_row + rows) as row:
        sweep.emit(k, row, first, count, spare=scratch)


def elementwise_in_bands(k: Builder, chunk: Val, scratch: Val, *, sweep: Sweep, tiling: Tiling) -> None:
    _, first_row, rows, first, count = tiling.locate(k, chunk)
    sweep.emit_rows(k, first_row, rows, first, count, None, 0)


def reduce_down(
    k: Builder, chunk: Val, scratch: Val, *,
    start: Sweep, fold: Sweep, op: str, finish: Sweep, tiling: Tiling, depth: Val,
) -> None:  # fmt: skip
    """Reduce across rows: each row of the result combines `depth` rows of `fold` in scratch."""
    _, first_row, rows, first, count = tiling.locate(k, chunk)
    with k.loop(first_row, first_row + rows) as row:
        start.emit(k, row, first, count, scratch)
        for done, height in fold.bands(k, row * depth, depth):
            k.leave_if_cancelled()
            _Row(k, fold, row * depth + done, first, count, None, None).fold_band(height, op, scratch)
        finish.emit(k, row, first, count, scratch)
