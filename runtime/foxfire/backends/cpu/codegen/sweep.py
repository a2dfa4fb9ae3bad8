"""The one generator of elementwise code: a formula, swept along a row of its result.

It serves alone and as the epilogue of products, convolutions and pools. A formula may reduce along the row, which
makes Softmax and the normalisations, and may load at computed indices, which makes the gathers. Whatever does not
vary along the row is computed once for the row. The last few columns take the same operations as scalars, so no
access leaves its buffer and a result does not depend on its column.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from foxfire.backends.cpu.codegen.operations import OPERATIONS, TYPES
from foxfire.backends.cpu.machine.builder import Builder, Index, Val
from foxfire.compiler.ir.faults import Fault
from foxfire.compiler.ir.formulas import REDUCTIONS, Formula, Instruction, identity_of

# Long sums are added in blocks of this many elements, which keeps their rounding error small.
_SUM_BLOCK = 1024
KEPT_ELEMENT_BYTES = 8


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

    def emit(
        self, k: Builder, row: Val, first: Index, count: Index, source: Val | None = None, spare: Val | None = None
    ) -> None:
        """Compute `count` columns of a row from column `first`. `spare` is room for the formula's kept rows."""
        if self.out is not None or self.formula.instructions[-1].op != "source":
            _Row(k, self, row, first, count, source, spare).emit()


def _is_fixed(step: Index, number: int) -> bool:
    return isinstance(step, int) and step == number


def _in_widths(k: Builder, start: Index, stop: Index, widths: list[int]) -> Iterator[tuple[Val, int]]:
    for lanes in widths:
        end = stop if lanes == widths[-1] else k.value(stop) - (k.value(stop) - start) % lanes
        with k.loop(start, end, lanes) as column:
            yield column, lanes
        start = end


def columns(k: Builder, start: Index, stop: Index, even: bool) -> Iterator[tuple[Val, int]]:
    """Use in a `for`: the column and number of lanes, in a loop of vectors and then in one of scalars."""
    return _in_widths(k, start, stop, [k.lanes] if even else [k.lanes, 1])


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

    def emit(self) -> None:
        for index, instruction in enumerate(self.code):
            if instruction.op in REDUCTIONS:
                self.uniform[index] = self._reduce(instruction)
            elif self._is_uniform(instruction):
                self.uniform[index] = self._evaluate(index, self.k.constant(0), 1)
        result, kind = len(self.code) - 1, TYPES[self.code[-1].dtype]
        start, step = (self.source, kind.size) if self.sweep.out is None else (self.out, self.sweep.out.step)
        assert start is not None
        if _is_fixed(step, 0):
            self.k.store(start, self._evaluate(result, self.k.constant(0), 1).to(kind.stored))
            return
        for column, lanes in columns(self.k, 0, self.count, self.sweep.even):
            value = self._evaluate(result, column, lanes).splat(lanes).to(kind.stored)
            if lanes == 1 or _is_fixed(step, kind.size):
                self.k.store(start + column * step, value)
            else:
                for lane in range(lanes):
                    self.k.store(start + (column + lane) * step, value.shuffle([lane]))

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
            for column, lanes in _in_widths(k, block, k.min(block + _SUM_BLOCK, self.count), widths):
                value = self._evaluate(index, column, lanes).splat(lanes)
                parts[lanes].set(combine(parts[lanes].get(), value))
                if keep is not None:
                    k.store(keep + column * kind.size, value.to(kind.stored))
            for part in parts.values():
                total.set(combine(total.get(), part.get().fold(combine).to(wide)))
        if keep is not None:
            self.kept[index] = keep
        return kind.narrowed(total.get().to(kind.held))

    def _evaluate(self, index: int, column: Val, lanes: int) -> Val:
        """An instruction, after those that it needs. A formula can be deeper than Python's stack."""
        known, pending = dict(self.uniform), [index]
        while index not in known:
            current = pending[-1]
            inputs = () if current in self.kept else self.code[current].inputs
            missing = next((each for each in inputs if each not in known), None)
            if missing is None:
                known[pending.pop()] = self._compute(current, column, lanes, known)
            else:
                pending.append(missing)
        return known[index]

    def _compute(self, index: int, column: Val, lanes: int, known: dict[int, Val]) -> Val:
        op, dtype, inputs, detail = self.code[index]
        kind = TYPES[dtype]
        row = self.source if op == "source" else self.kept.get(index)
        if row is not None:
            return kind.from_memory(self.k.load(row + column * kind.size, kind.stored, lanes))
        if op == "constant":
            return self.k.constant(detail, kind.held)
        if op == "position":
            return self.starts[detail] + self._ramp(column, lanes) * self.sweep.operands[detail].step
        values = [known[each] for each in inputs]
        if op == "load":
            return kind.from_memory(self._load(detail, dtype, values, column, lanes))
        return kind.narrowed(kind.cast(values[0]) if op == "cast" else OPERATIONS[op](*values))

    def _ramp(self, column: Val, lanes: int) -> Val:
        return column + self.k.constant(list(range(lanes)))

    def _load(self, number: int, dtype: str, indices: list[Val], column: Val, lanes: int) -> Val:
        k, operand, kind = self.k, self.sweep.operands[number], TYPES[dtype]
        address = self.starts[number]
        for index, (stride, size) in zip(indices, operand.lookups, strict=True):
            given = index.to("i64")
            wrapped = k.select(given < 0, given + size, given)
            k.fail_if(~wrapped.within(size), Fault.INDEX, given, size)
            address += wrapped * stride
        if address.lanes > 1:
            return k.load(address + self._ramp(column, lanes) * operand.step, kind.stored)
        address += column * operand.step
        if lanes == 1 or _is_fixed(operand.step, kind.size):
            return k.load(address, kind.stored, lanes)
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


def reduce_down(
    k: Builder, chunk: Val, scratch: Val, *, start: Sweep, fold: Sweep, finish: Sweep, tiling: Tiling, depth: Val
) -> None:
    """Reduce across rows: each row of the result accumulates `depth` rows of the input in scratch."""
    _, first_row, rows, first, count = tiling.locate(k, chunk)
    with k.loop(first_row, first_row + rows) as row:
        start.emit(k, row, first, count, scratch)
        with k.loop(row * depth, (row + 1) * depth) as part:
            k.leave_if_cancelled()
            fold.emit(k, part, first, count, scratch)
        finish.emit(k, row, first, count, scratch)
