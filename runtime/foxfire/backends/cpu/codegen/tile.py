"""The register tile, where nearly all arithmetic happens: some rows times one panel of columns.

Rows come as a table of addresses, [tap][row], so that a convolution needs no copy of its patches. A panel is
[depth][panel width] words. A word is a float32 or, for integer products, two int16 or four bytes. Each result is
summed in order of depth whatever the tile's size, so it depends neither on other rows nor on how the work is cut.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from foxfire.backends.cpu.machine.builder import Builder, Val, Variable
from foxfire.backends.cpu.machine.calls import Routine
from foxfire.backends.cpu.machine.target import Target
from foxfire.graph.symbolic import Dim

TILE_ROWS = 6
WORD = 4
_UNROLL = 4
LINE = 64


class TileArguments(NamedTuple):
    """`start` is in bytes along each row. With `resume`, the sums are added to what `out` holds.

    Meanwhile the next panel, at `ahead` with `ahead_bytes` for each step of depth, is prefetched at an even pace.
    """

    table: Any
    rows: Any
    taps: Any
    start: Any
    depth: Any
    panel: Any
    out: Any
    out_stride: Any
    resume: Any
    ahead: Any
    ahead_bytes: Any


def pair_sums(k: Builder, left: Val, right: Val) -> Val:
    name = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[k.lanes]
    if k.target.is_x86 and (k.lanes != 8 or k.target.has("avx2")):
        return k.call(f"llvm.x86.{name}", left, right, lanes=k.lanes)
    products = left.to("i32") * right.to("i32")
    return products.shuffle(range(0, products.lanes, 2)) + products.shuffle(range(1, products.lanes, 2))


def _add_pairs(k: Builder, left: Val, right: Val, total: Val) -> Val:
    return total + pair_sums(k, left.bits_as("i16"), right.bits_as("i16"))


def byte_pair_sums(k: Builder, unsigned: Val, signed: Val) -> Val:
    """Of words that hold bytes: each two products, summed to an int16, which saturates. It needs AVX2."""
    name = {8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}[k.lanes]
    return k.call(f"llvm.x86.{name}", unsigned.bits_as("i8"), signed.bits_as("i8"), returns="i16", lanes=2 * k.lanes)


def _add_quads(k: Builder, left: Val, right: Val, total: Val) -> Val:
    """Unsigned bytes times signed ones. Without VNNI each two products must sum to an int16."""
    if k.target.has_vnni:
        left, right = left.bits_as("i8"), right.bits_as("i8")
        return k.call(f"llvm.x86.avx512.vpdpbusd.{32 * k.lanes}", total, left, right, lanes=k.lanes)
    return total + pair_sums(k, byte_pair_sums(k, left, right), k.constant(1, "i16", 2 * k.lanes))


# By the number of elements in a word.
MULTIPLY_ADDS = {1: Builder.fma, 2: _add_pairs, 4: _add_quads}


def _in_order(k: Builder, value: Val) -> Val:
    """The same value, from an empty instruction that LLVM will neither move nor see through."""
    return k.assign(value.element, value.lanes, f'call {value.type} asm sideeffect "", "=v,0"({value})')


def _add_row(k: Builder, packing: int, word: Val, weights: list[Val], totals: list[Variable]) -> None:
    multiply_add = MULTIPLY_ADDS[packing]
    if packing == 1 or k.target.has_vnni or not k.target.is_x86:
        for weight, total in zip(weights, totals, strict=True):
            total.set(multiply_add(k, word, weight, total.get()))
        return
    # Here adding is an instruction of its own. Left alone, LLVM regroups such sums and runs out of registers.
    parts = [_in_order(k, multiply_add(k, word, weight, k.constant(0, "i32", k.lanes))) for weight in weights]
    for part, total in zip(parts, totals, strict=True):
        total.set(_in_order(k, total.get() + part))


def _fetch_ahead(k: Builder, ahead: Variable, pace: Val) -> None:
    """Few tiles must each fetch much. Many fetch little, and the instructions would only be in their way."""
    start, most = ahead.get(), k.target.panel_width * WORD * _UNROLL // LINE
    k.prefetch(start)
    with k.when(pace > LINE):
        for line in range(1, min(most, 4)):
            k.prefetch(start + line * LINE)
        with k.when(pace > 4 * LINE):
            for line in range(4, most):
                k.prefetch(start + line * LINE)
    ahead.set(start + pace)


def _add_scaled(k: Builder, scales: list[Val], sums: list[list[Variable]], places: list[list[Val]], adds: Val) -> None:
    """Turn each row's integer sums into floats, by the scale at its address, and start them again."""
    for is_added, condition in ((True, adds), (False, ~adds)):
        with k.when(condition):
            for address, totals, row in zip(scales, sums, places, strict=True):
                scale = k.load(address, "float")
                for total, place in zip(totals, row, strict=True):
                    part = total.get().to("float")
                    k.store(place, k.fma(part, scale, k.load(place, "float", k.lanes)) if is_added else part * scale)
    for totals in sums:
        for total in totals:
            total.set(0)


def _tile(
    k: Builder, given: TileArguments, first: Val, height: int, ahead: Variable, pace: Val, form: tuple[int, ...]
) -> None:
    packing, vectors, panel_bytes, is_scaled = form
    element, vector_bytes = "float" if packing == 1 else "i32", k.lanes * WORD
    places = [
        [given.out + (first + row) * given.out_stride + v * vector_bytes for v in range(vectors)]
        for row in range(height)
    ]
    sums = [[k.variable(k.constant(0, element, k.lanes)) for _ in row] for row in places]
    cells = [pair for row in zip(places, sums, strict=True) for pair in zip(*row, strict=True)]

    def accumulate(rows: list[Val], panel: Val, position: Val) -> None:
        weights = [k.load(panel + position * panel_bytes + v * vector_bytes, element, k.lanes) for v in range(vectors)]
        for row, totals in zip(rows, sums, strict=True):
            _add_row(k, packing, k.load(row + position * WORD, element).splat(k.lanes), weights, totals)

    whole = given.depth - given.depth % _UNROLL
    with k.loop(0, given.taps) as tap:
        entries = given.table + (tap * given.rows + first) * 8
        rows = [k.load(entries + row * 8, "ptr") + given.start for row in range(height)]
        panel = given.panel + tap * given.depth * panel_bytes
        with k.loop(0, whole, _UNROLL) as position:
            _fetch_ahead(k, ahead, pace)
            for extra in range(_UNROLL):
                accumulate(rows, panel, position + extra)
        with k.loop(whole, given.depth) as position:
            accumulate(rows, panel, position)
        if is_scaled:
            _add_scaled(k, [row + given.depth * WORD for row in rows], sums, places, (given.resume | tap).ne(0))
    if is_scaled:
        return
    # Adding each slice's sum to the earlier ones rounds less than one long sum would.
    with k.when(given.resume.ne(0)):
        for place, total in cells:
            total.set(total.get() + k.load(place, element, k.lanes))
    for place, total in cells:
        k.store(place, total.get())


def _rows_times_panel(k: Builder, *arguments: Any) -> None:
    given, form = TileArguments(*arguments[:-4]), arguments[-4:]
    # Tiles of nearly equal height: a very short last one would wait on its few accumulators.
    tiles = (given.rows + TILE_ROWS - 1) // TILE_ROWS
    least, taller = given.rows // tiles, given.rows % tiles
    pace = (given.ahead_bytes * _UNROLL + tiles - 1) // tiles
    first, ahead = k.variable(0), k.variable(given.ahead)
    with k.loop(0, tiles) as tile:
        rows = least + (tile < taller).to("i64")
        for height in range(1, TILE_ROWS + 1):
            with k.when(rows.eq(height)):
                _tile(k, given, first.get(), height, ahead, pace, form)
        first.set(first.get() + rows)


def tile_routines(
    target: Target, packing: int, columns: Dim | None, step_bytes: int | None = None, is_scaled: bool = False
) -> tuple[Routine, ...]:
    """The routines for a panel of one vector, of two, and so on. Only those that `columns` can need are distinct.

    `step_bytes` lead from one step of depth to the next, in a panel that is part of something wider. If it
    `is_scaled`, each row's words are followed by their scale, and the integer sums are given as floats.
    """
    abi = tuple(TileArguments("ptr", "i64", "i64", "i64", "i64", "ptr", "ptr", "i64", "i64", "ptr", "i64"))
    widths = list(range(1, target.panel_vectors + 1))
    if isinstance(columns, int):
        last = (columns - 1) % target.panel_width // target.lanes + 1
        widths = [each if each == widths[-1] and columns > target.panel_width else last for each in widths]
    step_bytes = step_bytes or target.panel_width * WORD
    return tuple(Routine(_rows_times_panel, abi, (packing, vectors, step_bytes, is_scaled)) for vectors in widths)


def call_tile(k: Builder, routines: Sequence[Val], columns_left: Val, arguments: TileArguments) -> None:
    chosen = routines[0]
    for vectors, routine in enumerate(routines[1:], 1):
        chosen = k.select(columns_left > vectors * k.lanes, routine, chosen)
    k.call(chosen, *arguments)
