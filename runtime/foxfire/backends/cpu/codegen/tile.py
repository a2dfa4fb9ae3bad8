"""The register tile, where nearly all arithmetic happens: some rows times one panel of columns.

Rows come as a table of addresses, [tap][row], so that a convolution needs no copy of its patches. A panel is
[depth][panel width] words. A word is a float32, or a pair of int16 for integer products. Each result is summed in
order of depth whatever the tile's height, so it depends neither on other rows nor on how the work is cut.
"""

from typing import Any, NamedTuple

from foxfire.backends.cpu.machine.builder import Builder, Val, Variable
from foxfire.backends.cpu.machine.calls import Routine

TILE_ROWS = 6
WORD = 4
_UNROLL = 4
_LINE = 64


class TileArguments(NamedTuple):
    """`start` is in bytes along each row. With `resume`, the sums go on from what `out` holds.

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


def _add_pair_products(k: Builder, left: Val, right: Val, total: Val) -> Val:
    left, right = left.bits_as("i16"), right.bits_as("i16")
    name = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[k.lanes]
    if k.target.is_x86 and (k.lanes != 8 or k.target.has("avx2")):
        return total + k.call(f"llvm.x86.{name}", left, right, lanes=k.lanes)
    products = left.to("i32") * right.to("i32")
    return total + products.shuffle(range(0, products.lanes, 2)) + products.shuffle(range(1, products.lanes, 2))


def _tile(k: Builder, given: TileArguments, first: Val, height: int, ahead: Variable, pace: Val, element: str) -> None:
    vector_bytes, vectors = k.lanes * WORD, k.target.panel_vectors
    panel_bytes = vectors * vector_bytes
    places = [
        [given.out + (first + row) * given.out_stride + v * vector_bytes for v in range(vectors)]
        for row in range(height)
    ]
    sums = [[k.variable(k.constant(0, element, k.lanes)) for _ in row] for row in places]
    cells = [pair for row in zip(places, sums, strict=True) for pair in zip(*row, strict=True)]
    with k.when(given.resume.ne(0)):
        for place, total in cells:
            total.set(k.load(place, element, k.lanes))

    def accumulate(rows: list[Val], panel: Val, position: Val) -> None:
        weights = [k.load(panel + position * panel_bytes + v * vector_bytes, element, k.lanes) for v in range(vectors)]
        for row, totals in zip(rows, sums, strict=True):
            word = k.load(row + position * WORD, element).splat(k.lanes)
            for weight, total in zip(weights, totals, strict=True):
                add = k.fma if element == "float" else lambda a, b, c: _add_pair_products(k, a, b, c)
                total.set(add(word, weight, total.get()))

    # A short tile is likely the only one, and so must fetch the whole of the next panel itself.
    prefetches = panel_bytes // _LINE * (_UNROLL if height <= TILE_ROWS // 2 else _UNROLL // 2)
    stride = (pace + prefetches - 1) // prefetches
    whole = given.depth - given.depth % _UNROLL
    with k.loop(0, given.taps) as tap:
        entries = given.table + (tap * given.rows + first) * 8
        rows = [k.load(entries + row * 8, "ptr") + given.start for row in range(height)]
        panel = given.panel + tap * given.depth * panel_bytes
        with k.loop(0, whole, _UNROLL) as position:
            for _ in range(prefetches):
                k.prefetch(ahead.get())
                ahead.set(ahead.get() + stride)
            for extra in range(_UNROLL):
                accumulate(rows, panel, position + extra)
        with k.loop(whole, given.depth) as position:
            accumulate(rows, panel, position)
    for place, total in cells:
        k.store(place, total.get())


def _rows_times_panel(k: Builder, *arguments: Any) -> None:
    given, element = TileArguments(*arguments[:-1]), arguments[-1]
    # Tiles of nearly equal height: a very short last one would wait on its few accumulators.
    tiles = (given.rows + TILE_ROWS - 1) // TILE_ROWS
    least, taller = given.rows // tiles, given.rows % tiles
    pace = (given.ahead_bytes * _UNROLL + tiles - 1) // tiles
    first, ahead = k.variable(0), k.variable(given.ahead)
    with k.loop(0, tiles) as tile:
        rows = least + (tile < taller).to("i64")
        for height in range(1, TILE_ROWS + 1):
            with k.when(rows.eq(height)):
                _tile(k, given, first.get(), height, ahead, pace, element)
        first.set(first.get() + rows)


def tile_routine(integer: bool) -> Routine:
    abi = TileArguments("ptr", "i64", "i64", "i64", "i64", "ptr", "ptr", "i64", "i64", "ptr", "i64")
    return Routine(_rows_times_panel, tuple(abi), ("i32" if integer else "float",))
