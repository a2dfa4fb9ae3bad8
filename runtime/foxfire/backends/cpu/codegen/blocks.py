"""Products with weights that are quantized in blocks of depth, and are multiplied from their packed form.

A first step cuts each row of the input into *groups*, which never straddle a block. Where the model allows it, it
rounds each group to 8 bits with a scale of its own. The product then goes down a panel of columns once, a group at a
time, and meets every row while that group's weights are in the first cache. A group's sum is taken without the
scales, which are applied as it joins the total. A row gets the same operations however many others there are.

    weights   [panel][block]: scales [width], zero points [width] if there are any, words of codes [word][width]
    rows      [group][row]: the group's numbers, and if they are rounded, their scale and their sum

A word holds consecutive codes of one column, as the model stores them. One shift and mask takes out every second,
fourth or eighth of them, so it is the rows' numbers that are reordered to match.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from foxfire.backends.cpu.codegen.product import COLUMN_BLOCK
from foxfire.backends.cpu.codegen.rows import MatrixRows
from foxfire.backends.cpu.codegen.sweep import Sweep, Tiling
from foxfire.backends.cpu.codegen.tile import LINE, MULTIPLY_ADDS, TILE_ROWS, WORD, byte_pair_sums, pair_sums
from foxfire.backends.cpu.machine.builder import BITS, Builder, Val
from foxfire.backends.cpu.machine.calls import Routine
from foxfire.backends.cpu.machine.target import Target

# Without VNNI, 32 products of 4 bits by 8 are the most that can be summed in pairs of int16.
GROUP_SIZES = (8, 16, 32)
_LARGEST_CODE = 127
_SUMS_STRIDE = COLUMN_BLOCK * WORD
# Far enough to cover the wait for memory. Weights lie in order of use, so this runs on into the next product's.
_PREFETCH_BYTES = 6 << 10
# Fewer than other tiles have, which leaves registers for unpacking the codes.
_INTEGER_TILE_ROWS = 4
# More float rows than this share one widening of the weights, through scratch memory.
_FEW_FLOAT_ROWS = 2
# With a code in its low bits, this float is 2 ** 23 plus the code.
_FLOAT_OF_CODE = 0x4B000000

# From a word and a shift, a vector of weights for each part of the panel.
_Weights = Callable[[Val, int], list[Val]]


class RowFormat(NamedTuple):
    """Groups of `group` numbers, for codes of `bits`. A word holds `packing` of them: a float, two int16 or four int8.

    A rounded group's sum is stored negated, to be multiplied by the zero points. Without `has_zeros` those are all the
    middle code, and the product itself is stored, as an integer.
    """

    bits: int
    group: int
    packing: int
    has_zeros: bool

    @property
    def shifts(self) -> int:
        """The words of a row that meet one word of codes."""
        return 32 // self.bits // self.packing

    @property
    def number_bytes(self) -> int:
        return self.group * WORD // self.packing

    @property
    def entry_bytes(self) -> int:
        return self.number_bytes + (0 if self.packing == 1 else 2 * WORD)


def rounded_packing(target: Target, bits: int) -> int:
    """Bytes where the processor multiplies them without saturating, and otherwise pairs of int16."""
    return 4 if target.has_vnni or (target.has("avx2") and bits < 8) else 2


class Groups(NamedTuple):
    """How a `depth` is cut: into `blocks` of `block`, each of which is `per_block` groups."""

    depth: Any
    block: Any
    blocks: Any
    per_block: Any


def _store_rounded(k: Builder, entry: Val, numbers: Val, form: RowFormat) -> None:
    # As integers, NaN is above infinity, so either becomes the scale and reaches every result of the row.
    largest = (numbers.bits_as("i32") & 0x7FFFFFFF).fold(k.max).bits_as("float")
    scale = largest / _LARGEST_CODE
    scaled = numbers / scale
    scaled = k.select(scaled.eq(scaled), scaled, numbers)  # Zero stays zero, and an infinity keeps its sign.
    clamped = k.max(k.min(scaled, _LARGEST_CODE), -_LARGEST_CODE)
    codes = (clamped + 1.5 * 2**23).bits_as("i32") - (_FLOAT_OF_CODE + 2**22)  # The addition rounds to even.
    run = form.shifts * form.packing
    order = [
        first + element * form.shifts + shift
        for first in range(0, form.group, run)
        for shift in range(form.shifts)
        for element in range(form.packing)
    ]
    k.store(entry, codes.to(f"i{32 // form.packing}").shuffle(order))
    total = -codes.fold(Val.__add__)
    k.store(entry + form.number_bytes, scale)
    k.store(entry + (form.number_bytes + WORD), total.to("float") if form.has_zeros else total << form.bits - 1)


def group_rows(
    k: Builder, chunk: Val, scratch: Val, *, rows: MatrixRows, tiling: Tiling, groups: Groups, form: RowFormat, out: Val
) -> None:
    """A group that is short is filled up with zeros, in scratch."""
    _, first_row, row_count, _, _ = tiling.locate(k, chunk)
    with k.loop(0, groups.blocks) as block, k.loop(0, groups.per_block) as part:
        start = block * groups.block + part * form.group
        count = k.min((block + 1) * groups.block, groups.depth) - start
        with k.loop(first_row, first_row + row_count) as row:
            source = k.variable(rows.locate(k, rows.address, row) + start * WORD)
            with k.when(count < form.group):
                k.store(scratch, k.constant(0, "float", form.group))
                with k.loop(0, count) as step:
                    k.store(scratch + step * WORD, k.load(source.get() + step * WORD, "float"))
                source.set(scratch)
            numbers = k.load(source.get(), "float", form.group)
            entry = out + ((block * groups.per_block + part) * tiling.rows + row) * form.entry_bytes
            if form.packing == 1:
                k.store(entry, numbers)
            else:
                _store_rounded(k, entry, numbers, form)


class WeightFormat(NamedTuple):
    """The element types of the scales, and of the zero points if there are any."""

    scale: str
    zero: str | None

    @property
    def header_bytes(self) -> int:
        """For one column of one block."""
        return (BITS[self.scale] + (BITS[self.zero] if self.zero else 0)) // 8


def _add_byte_pairs(k: Builder, codes: Val, numbers: Val, total: Val) -> Val:
    return total + byte_pair_sums(k, codes, numbers)


class _Group:
    """One group of one panel: the `header` of its block, and its `codes`."""

    def __init__(self, k: Builder, form: RowFormat, weights: WeightFormat, header: Val, codes: Val) -> None:
        self.k, self.form, self.weights, self.header, self.codes = k, form, weights, header, codes
        self.vectors, self.words = range(k.target.panel_vectors), form.group * form.bits // 32

    def _vector(self, start: Val, element: str, index: Any) -> Val:
        return self.k.load(start + index * (self.k.lanes * BITS[element] // 8), element, self.k.lanes)

    def _scales(self) -> list[Val]:
        return [self._vector(self.header, self.weights.scale, v).to("float") for v in self.vectors]

    def _zeros(self) -> list[Val]:
        k, element = self.k, self.weights.zero
        if element is None:
            return [k.constant(1 << self.form.bits - 1, "float", k.lanes) for _ in self.vectors]
        start = self.header + k.target.panel_width * BITS[self.weights.scale] // 8
        return [self._vector(start, element, v).to("float", signed=False) for v in self.vectors]

    def _codes(self, word: Val, shift: int) -> list[Val]:
        bits, packing = self.form.bits, self.form.packing
        mask = sum((1 << bits) - 1 << 32 // packing * element for element in range(packing))
        words = (self._vector(self.codes, "i32", word * len(self.vectors) + v) for v in self.vectors)
        return [each >> bits * shift & mask for each in words]

    def centred(self) -> _Weights:
        """The codes less their zero points, as floats."""
        is_whole = self.weights.zero != "float"
        zeros = [zero + 2**23 if is_whole else zero for zero in self._zeros()]

        def as_float(code: Val) -> Val:
            return (code | _FLOAT_OF_CODE).bits_as("float") if is_whole else code.to("float")

        return lambda word, shift: [as_float(c) - zero for c, zero in zip(self._codes(word, shift), zeros, strict=True)]

    def widen(self, work: Val) -> _Weights:
        """Like `centred`, from a copy that is made now."""
        k, shifts, centred = self.k, self.form.shifts, self.centred()

        def position(word: Val, shift: int, v: int) -> Val:
            return (word * shifts + shift) * len(self.vectors) + v

        with k.loop(0, self.words) as word:
            for shift in range(shifts):
                for v, vector in enumerate(centred(word, shift)):
                    k.store(work + position(word, shift, v) * (k.lanes * WORD), vector)
        return lambda word, shift: [self._vector(work, "float", position(word, shift, v)) for v in self.vectors]

    def _sums(
        self, entries: list[Val], starts: list[Val], weights: _Weights, add: Callable[..., Val]
    ) -> list[list[Val]]:
        """[row][vector]: each row's start, plus its products with the weights."""
        k, shifts = self.k, self.form.shifts
        sums = [[k.variable(start) for _ in self.vectors] for start in starts]
        # Unrolled, plain additions of integers would be regrouped by LLVM into more sums than there are registers.
        for word in k.each(self.words, unroll_up_to=8 // shifts if k.target.has_vnni else 1):
            for shift in range(shifts):
                vectors = weights(word, shift)
                for entry, totals in zip(entries, sums, strict=True):
                    number = k.load(entry + (word * shifts + shift) * WORD, vectors[0].element).splat(k.lanes)
                    for vector, total in zip(vectors, totals, strict=True):
                        total.set(add(k, vector, number, total.get()))
        return [[total.get() for total in totals] for totals in sums]

    def _add_scaled(self, out: Val, row: int, vectors: list[Val], scales: list[Val]) -> None:
        for v, (vector, scale) in enumerate(zip(vectors, scales, strict=True)):
            place = out + (row * _SUMS_STRIDE + v * self.k.lanes * WORD)
            self.k.store(place, self.k.fma(vector, scale, self.k.load(place, "float", self.k.lanes)))

    def add_floats(self, weights: _Weights, entries: list[Val], out: Val) -> None:
        zero = self.k.constant(0, "float", self.k.lanes)
        sums, scales = self._sums(entries, [zero] * len(entries), weights, Builder.fma), self._scales()
        for row, vectors in enumerate(sums):
            self._add_scaled(out, row, vectors, scales)

    def _integer_sums(self, entries: list[Val]) -> list[list[Val]]:
        k, form = self.k, self.form
        if form.has_zeros:
            starts = [k.constant(0, "i32", k.lanes)] * len(entries)
        else:
            starts = [k.load(entry + (form.number_bytes + WORD), "i32").splat(k.lanes) for entry in entries]
        if form.packing == 2 or k.target.has_vnni:
            return self._sums(entries, starts, self._codes, MULTIPLY_ADDS[form.packing])
        zero, one = (k.constant(number, "i16", 2 * k.lanes) for number in (0, 1))
        pairs = self._sums(entries, [zero] * len(entries), self._codes, _add_byte_pairs)
        return [[start + pair_sums(k, each, one) for each in row] for start, row in zip(starts, pairs, strict=True)]

    def add_integers(self, entries: list[Val], out: Val) -> None:
        k, form = self.k, self.form
        sums, scales, zeros = self._integer_sums(entries), self._scales(), self._zeros()
        for row, entry in enumerate(entries):
            vectors = [each.to("float") for each in sums[row]]
            if form.has_zeros:
                negated_sum = k.load(entry + (form.number_bytes + WORD), "float")
                vectors = [k.fma(zero, negated_sum, each) for zero, each in zip(zeros, vectors, strict=True)]
            own_scale = k.load(entry + form.number_bytes, "float")
            self._add_scaled(out, row, vectors, [scale * own_scale for scale in scales])


def _in_tiles(
    k: Builder, form: RowFormat, first: Val, count: Val, out: Val, height: int, add: Callable[[list[Val], Val], None]
) -> None:
    """Call `add` with the entries and the sums of `height` rows at a time, and then of the rest."""

    def tile(row: Val, rows: int) -> None:
        add([first + (row + each) * form.entry_bytes for each in range(rows)], out + row * _SUMS_STRIDE)

    rest = count % height
    with k.loop(0, count - rest, height) as row:
        tile(row, height)
    for rows in range(1, height):
        with k.when(rest.eq(rows)):
            tile(count - rest, rows)


def _rows_times_panel(
    k: Builder, entries: Val, group_stride: Val, rows: Val, panel: Val, blocks: Val, per_block: Val,
    out: Val, work: Val, form: RowFormat, weights: WeightFormat,
) -> None:  # fmt: skip
    width = k.target.panel_width
    header_bytes, code_bytes = width * weights.header_bytes, width * form.group * form.bits // 8
    with k.loop(0, rows) as row:
        k.store(out + row * _SUMS_STRIDE, k.constant(0, "float", width))
    with k.loop(0, blocks) as block, k.loop(0, per_block) as part:
        header = panel + block * (header_bytes + per_block * code_bytes)
        group = _Group(k, form, weights, header, header + header_bytes + part * code_bytes)
        for offset in range(0, header_bytes + code_bytes, LINE):
            k.prefetch(group.codes + (_PREFETCH_BYTES + offset))
        first = entries + (block * per_block + part) * group_stride
        if form.packing > 1:
            _in_tiles(k, form, first, rows, out, _INTEGER_TILE_ROWS, group.add_integers)
        else:
            with k.when(rows <= _FEW_FLOAT_ROWS):
                _in_tiles(k, form, first, rows, out, _FEW_FLOAT_ROWS, partial(group.add_floats, group.centred()))
            with k.when(rows > _FEW_FLOAT_ROWS):
                _in_tiles(k, form, first, rows, out, TILE_ROWS, partial(group.add_floats, group.widen(work)))


def panel_routine(form: RowFormat, weights: WeightFormat) -> Routine:
    return Routine(_rows_times_panel, ("ptr", "i64", "i64", "ptr", "i64", "i64", "ptr", "ptr"), (form, weights))


class BlockPanels(NamedTuple):
    """Packed weights, the bytes of each panel, and the routine that multiplies by one."""

    address: Any
    panel_bytes: Any
    multiply: Any


def block_product(
    k: Builder, chunk: Val, scratch: Val, *,
    entries: Val, entry_bytes: Val, groups: Groups, panels: BlockPanels, tiling: Tiling, finish: Sweep,
    sums: Val, work: Val,
) -> None:  # fmt: skip
    """`sums` and `work` are offsets in scratch."""
    _, first_row, row_count, first_column, column_count = tiling.locate(k, chunk)
    end, sums, width = first_column + column_count, scratch + sums, k.target.panel_width
    rows = (entries + first_row * entry_bytes, tiling.rows * entry_bytes, row_count)
    with k.loop(first_column, end, COLUMN_BLOCK) as column:
        k.leave_if_cancelled()
        count = k.min(COLUMN_BLOCK, end - column)
        with k.loop(0, count, width) as offset:
            panel = panels.address + (column + offset) // width * panels.panel_bytes
            k.call(panels.multiply, *rows, panel, groups.blocks, groups.per_block, sums + offset * WORD, scratch + work)
        with k.loop(0, row_count) as row:
            finish.emit(k, first_row + row, column, count, sums + row * _SUMS_STRIDE)
