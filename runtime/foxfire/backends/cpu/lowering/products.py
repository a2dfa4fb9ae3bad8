"""Cuts a product into chunks and lays out its scratch memory. MatMul and the convolutions both come here."""

import functools

from foxfire.backends.cpu.codegen import product as kernels
from foxfire.backends.cpu.codegen.panels import PACK, PackedPanels, StridedPanels
from foxfire.backends.cpu.codegen.product import COLUMN_BLOCK, Factor, depth_block
from foxfire.backends.cpu.codegen.rows import MatrixRows, WindowRows
from foxfire.backends.cpu.codegen.sweep import Sweep, Tiling
from foxfire.backends.cpu.codegen.tile import TILE_ROWS, WORD, tile_routines
from foxfire.backends.cpu.lowering.emitter import CpuEmitter, Scratch, chunk_count
from foxfire.backends.cpu.lowering.weights import Matrices, RoundedWeights, pack
from foxfire.compiler.ir.buffers import typical
from foxfire.compiler.ir.constants import is_constant
from foxfire.compiler.ir.views import Shape, View, collapse
from foxfire.graph.symbolic import Dim, ceil_div, maximum, minimum, product

# Rows that meet each slice of weights while it is in the first cache.
MAX_BLOCK_ROWS = 22 * TILE_ROWS
# Enough chunks that the last one to finish keeps the other threads waiting only briefly.
_CHUNKS_PER_THREAD = 6
# In multiply-adds.
_LEAST_CHUNK = 1 << 18
_RESIDENT_BYTES = 128 << 10
# With so few weights a rounded product waits for memory. What this many rows need can be prefetched at once.
_STREAMED_ROWS = 3 * TILE_ROWS


def even_blocks(total: Dim, count: Dim, multiple: int) -> Dim:
    """The size of a block, when `total` is cut into at most `count` of them."""
    return maximum(1, ceil_div(total, count * multiple)) * multiple


def block_count(total: Dim, most: Dim) -> Dim:
    return 1 + maximum(total - 1, 0) // most


def wanted_chunks(threads: int, work: Dim) -> Dim:
    return 1 if threads == 1 else minimum(threads * _CHUNKS_PER_THREAD, 1 + work // _LEAST_CHUNK)


@functools.lru_cache(256)  # Layers repeat, and symbolic arithmetic is slow.
def cut(threads: int, matrices: Dim, rows: Dim, depth: Dim, columns: Dim, most_rows: Dim = MAX_BLOCK_ROWS) -> Tiling:
    """Columns are divided among threads before rows are, so that each reads its own part of the weights."""
    # A few rows take as long as eight: they wait for the weights.
    wanted = wanted_chunks(threads, matrices * (rows + 8) * depth * columns)
    down = block_count(rows, most_rows)
    across = minimum(block_count(wanted, maximum(matrices, 1) * down), block_count(columns, COLUMN_BLOCK))
    if threads > 1:
        down = maximum(down, minimum(block_count(wanted, maximum(matrices, 1) * across), 1 + rows // (4 * TILE_ROWS)))
    return Tiling(rows, columns, even_blocks(rows, down, TILE_ROWS), even_blocks(columns, across, COLUMN_BLOCK))


def matrix_rows(view: View, batch_rank: int) -> MatrixRows:
    """Of a view that is [*batch, *rows, depth]."""
    dims, (strides,) = collapse(view.shape[batch_rank:-1], [view.strides[batch_rank:-1]])
    return MatrixRows(view.address, view.strides[:batch_rank], tuple(dims), tuple(strides))


def _factor(
    emitter: CpuEmitter,
    scratch: Scratch,
    panels: PackedPanels | StridedPanels,
    depth: Dim,
    columns: Dim,
    packing: int = 1,
) -> Factor:
    work = scratch.take(depth_block(emitter.target) * emitter.target.panel_width * WORD)
    return Factor(panels, tile_routines(emitter.target, packing, columns), depth, work)


def strided_factor(emitter: CpuEmitter, scratch: Scratch, view: View, batch: Shape, depth: Dim) -> Factor:
    """Of a view that is [*batch, depth, column], where `depth` is that of one tap."""
    view = (view if view.dtype == "float32" else emitter.copy(view, view.order(), "float32")).broadcast_to(
        (*batch, *view.shape[-2:])
    )
    panels = StridedPanels(view.address, view.strides[:-2], view.strides[-2], view.strides[-1], view.shape[-1], PACK)
    return _factor(emitter, scratch, panels, depth, view.shape[-1])


def packed_factor(emitter: CpuEmitter, scratch: Scratch, right: Matrices, batch_rank: int, depth: Dim) -> Factor:
    panels = emitter.once((pack, right, batch_rank), lambda: pack(right, emitter.target.panel_width, (1,) * batch_rank))
    return _factor(emitter, scratch, panels, depth, right.codes.shape[-1], right.packing)


def _prefetches_results(depth: Dim, columns: Dim, rows: Dim, finish: Sweep, out: View) -> bool:
    """Few weights stay in the cache from one chunk to the next, and then it is the results that wait for memory."""
    is_dense = finish.out is not None and finish.out.strides[-1:] == (columns * out.itemsize,)
    return is_dense and typical(depth * columns) * WORD <= _RESIDENT_BYTES and typical(rows) > MAX_BLOCK_ROWS


def emit_product(
    emitter: CpuEmitter,
    rows: MatrixRows | WindowRows,
    row_count: Dim,
    depth: Dim,
    right: Matrices | RoundedWeights | View,
    batch: Shape,
    finish: Sweep,
    out: View,
) -> None:
    """`depth` counts the words of one tap. Matrices go with a `batch` of at most one dimension."""
    scratch = Scratch()
    columns: Dim
    if isinstance(right, RoundedWeights):
        columns, tiles = right.columns, tile_routines(emitter.target, 2, right.columns, is_scaled=True)
        factor = Factor(right.panels, tiles, depth, 0, right.block)
    elif isinstance(right, Matrices) and is_constant(right.codes):
        factor, columns = packed_factor(emitter, scratch, right, len(batch), depth), right.codes.shape[-1]
    else:
        if isinstance(right, Matrices):
            right = emitter.reshape(right.codes, (*batch, rows.taps * depth, right.codes.shape[-1]))
        factor, columns = strided_factor(emitter, scratch, right, batch, depth), right.shape[-1]
    prefetches = _prefetches_results(rows.taps * depth, columns, row_count, finish, out)
    most_rows = _STREAMED_ROWS if prefetches and isinstance(right, RoundedWeights) else MAX_BLOCK_ROWS
    tiling = cut(emitter.threads, product(batch), row_count, rows.taps * depth, columns, most_rows)
    table, sums = map(scratch.take, (rows.table_bytes(tiling.block_rows), tiling.block_rows * COLUMN_BLOCK * WORD))
    emitter.step(
        kernels.product,
        out,
        product(batch) * chunk_count(tiling),
        scratch.size,
        rows=rows,
        factor=factor,
        batch_dims=batch,
        tiling=tiling,
        finish=finish,
        table=table,
        sums=sums,
        fetched=out.itemsize * prefetches,
    )
