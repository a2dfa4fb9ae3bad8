"""Matrix products, direct convolution and chained products: the blocking around the tile."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from foxfire.backends.cpu.codegen.panels import PackedPanels, Slice, StridedPanels
from foxfire.backends.cpu.codegen.rows import MatrixRows, WindowRows
from foxfire.backends.cpu.codegen.sweep import Sweep, Tiling
from foxfire.backends.cpu.codegen.tile import WORD, TileArguments, call_tile
from foxfire.backends.cpu.machine.builder import Builder, Index, Val
from foxfire.backends.cpu.machine.target import Target

_SLICE_BYTES = 24 << 10
_FEW_ROWS, _NEAR_BYTES = 3, 2048
# Columns summed in scratch before the epilogue takes them.
COLUMN_BLOCK = 64


def depth_block(target: Target) -> int:
    """Steps of depth taken at a time, so that a panel's slice stays in the first cache and the rows' in the second."""
    return _SLICE_BYTES // (target.panel_width * WORD)


class Factor(NamedTuple):
    """Panels, the tiles that multiply by them, the depth of one tap, and the offset of scratch for a slice.

    Rounded rows have a scale after every `scaled_block` words.
    """

    panels: PackedPanels | StridedPanels
    tiles: tuple[Any, ...]
    depth: Any
    work: Any
    scaled_block: Any = None

    def multiply(
        self,
        k: Builder,
        scratch: Val,
        rows: tuple[Val, Val, int],
        batch: Sequence[Val],
        columns: tuple[Index, Index],
        out: tuple[Val, Index],
        wanted: tuple[Val, Val] | None = None,
    ) -> None:
        """`rows` is (table, count, taps), `columns` (first, count), and `out` (address, row stride).

        `wanted` is an address, and bytes for each step of depth of a panel. Unless those are none, they are prefetched
        in place of the weights.
        """
        (table, row_count, taps), width = rows, k.target.panel_width
        origin = k.offset(batch, self.panels.strides)
        first, count = k.value(columns[0]) // width, (k.value(columns[1]) + width - 1) // width
        depth = k.max(self.depth, 1)  # With no depth, one pass still writes the zeros.
        block = depth_block(k.target)
        group = k.max(block // depth, 1)
        if self.scaled_block is not None:
            block, group = self.scaled_block, k.select(depth > self.scaled_block, 1, group)
        with k.loop(0, taps, group) as tap, k.loop(0, depth, block) as start, k.loop(0, count) as panel:
            k.leave_if_cancelled()
            tap_count, span = k.min(group, taps - tap), k.min(block, self.depth - start)
            part = Slice(origin, first + panel, tap * self.depth + start, tap_count * span)
            end = part.position + part.steps
            goes_deeper = (panel + 1).eq(count) & (end < self.depth * taps)
            next_position = k.select(goes_deeper, end, k.select((panel + 1).eq(count), 0, part.position))
            upcoming = Slice(origin, k.select(goes_deeper, first, part.panel + 1), next_position, 0)
            ahead = self.panels.locate(k, upcoming)
            if width == COLUMN_BLOCK and self.panels.step_bytes(k) == width * WORD:
                # The slices are one unbroken stream, which few rows read fastest if it is fetched only just ahead.
                ahead = k.select(row_count <= _FEW_ROWS, self.panels.locate(k, part) + _NEAR_BYTES, ahead)
            ahead_bytes = k.value(self.panels.step_bytes(k))
            if wanted:
                other = wanted[0] + (panel * self.depth * taps + part.position) * wanted[1]
                ahead = k.select(wanted[1].eq(0), ahead, other)
                ahead_bytes = k.select(wanted[1].eq(0), ahead_bytes, wanted[1])
            arguments = TileArguments(
                table=table + tap * row_count * 8,
                rows=row_count,
                taps=tap_count,
                start=(start if self.scaled_block is None else start + start // block) * WORD,
                depth=span,
                panel=self.panels.fetch(k, part, scratch + self.work),
                out=out[0] + panel * (width * WORD),
                out_stride=out[1],
                resume=part.position,
                ahead=ahead,
                ahead_bytes=ahead_bytes,
            )
            call_tile(k, self.tiles, k.value(columns[1]) - panel * width, arguments)


def product(
    k: Builder, chunk: Val, scratch: Val, *,
    rows: MatrixRows | WindowRows, factor: Factor, batch_dims: tuple[Val, ...], tiling: Tiling, finish: Sweep,
    table: Val, sums: Val, fetched: Val,
) -> None:  # fmt: skip
    """`table` and `sums` are offsets in scratch. While it multiplies, `fetched` bytes of the next chunk's results are
    prefetched for each of its own, so that storing them will not wait for memory."""
    matrix, first_row, row_count, first_column, column_count = tiling.locate(k, chunk)
    batch, table, sums = k.unravel(matrix, batch_dims), scratch + table, scratch + sums
    rows.fill(k, table, batch, first_row, row_count)
    end, stride = first_column + column_count, COLUMN_BLOCK * WORD
    following = finish.locate(k, matrix * tiling.rows + first_row + row_count)
    steps = k.max(factor.depth * rows.taps, 1)
    with k.loop(first_column, end, COLUMN_BLOCK) as column:
        count = k.min(COLUMN_BLOCK, end - column)
        pace = (k.min(count, k.target.panel_width) * row_count * fetched + steps - 1) // steps
        wanted = following + column * row_count * fetched, pace
        if factor.scaled_block is not None:
            with k.when(fetched.ne(0)):  # Such chunks have few rows.
                finish.prefetch(k, matrix * tiling.rows + first_row, row_count, column, stride)
        factor.multiply(k, scratch, (table, row_count, rows.taps), batch, (column, count), (sums, stride), wanted)
        if factor.scaled_block is None or len(finish.dims) > 1:
            finish.emit_rows(k, matrix * tiling.rows + first_row, row_count, column, count, sums, stride)
        else:  # Rounded products are wide, and a band of long rows would crowd a few sets of the first cache.
            with k.loop(0, row_count) as row:
                finish.emit(k, matrix * tiling.rows + first_row + row, column, count, sums + row * stride)


class Block(NamedTuple):
    """A matrix in scratch: its offset, the bytes between its rows, and its columns."""

    offset: Any
    stride: Any
    columns: Any


def chained_products(
    k: Builder, chunk: Val, scratch: Val, *,
    queries: MatrixRows, keys: Factor, values: Factor, batch_dims: tuple[Val, ...], tiling: Tiling,
    weigh: Sweep, finish: Sweep, table: Val, scores: Block, mixed: Block, spare: Val,
) -> None:  # fmt: skip
    """finish(weigh(queries @ keys) @ values) for some queries of one head. The scores never leave scratch."""
    head, first_row, row_count, _, _ = tiling.locate(k, chunk)
    batch, table = k.unravel(head, batch_dims), scratch + table
    queries.fill(k, table, batch, first_row, row_count)
    for factor, block, sweep in ((keys, scores, weigh), (values, mixed, finish)):
        start = scratch + block.offset
        factor.multiply(k, scratch, (table, row_count, 1), batch, (0, block.columns), (start, block.stride))
        with k.loop(0, row_count) as row:
            source = start + row * block.stride
            sweep.emit(k, head * tiling.rows + first_row + row, 0, block.columns, source, scratch + spare)
            k.store(table + row * 8, source)
