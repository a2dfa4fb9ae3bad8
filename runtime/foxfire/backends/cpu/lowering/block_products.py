"""The two steps of a product with weights in blocks: one cuts the rows into groups, and the other multiplies."""

from foxfire.backends.cpu.codegen import blocks as kernels
from foxfire.backends.cpu.codegen.blocks import GROUP_SIZES, Groups, RowFormat
from foxfire.backends.cpu.codegen.product import COLUMN_BLOCK
from foxfire.backends.cpu.codegen.sweep import Sweep, Tiling
from foxfire.backends.cpu.codegen.tile import TILE_ROWS, WORD
from foxfire.backends.cpu.lowering.block_weights import BlockWeights, pack_blocks
from foxfire.backends.cpu.lowering.emitter import CpuEmitter, Scratch, chunk_count
from foxfire.backends.cpu.lowering.products import MAX_BLOCK_ROWS, cut, matrix_rows
from foxfire.backends.cpu.machine.calls import Fixed
from foxfire.compiler.ir.views import View
from foxfire.graph.symbolic import product

# The sums of this many rows stay in the first cache. Float rows are slow enough not to need that.
_MOST_ROUNDED_ROWS = 10 * TILE_ROWS
# Longer groups are scaled less often. One of these, widened, still fits the first cache.
_LONG_FLOAT_GROUP = 64
_ROWS_GROUPED_AT_ONCE = 16


def _group_size(weights: BlockWeights, rounds: bool) -> int:
    """As a rule, the shortest that holds a block, and whose codes fill a word."""
    if not rounds and weights.block % _LONG_FLOAT_GROUP == 0:
        return _LONG_FLOAT_GROUP
    least = max(weights.block, 8 * WORD // weights.bits)
    return next((size for size in GROUP_SIZES if size >= least), GROUP_SIZES[-1])


def _grouped(emitter: CpuEmitter, x: View, groups: Groups, form: RowFormat) -> View:
    count = product(x.shape[:-1])
    out = View.fresh("uint8", (groups.blocks * groups.per_block, count, form.entry_bytes))
    rows, tiling = matrix_rows(emitter.along(x, -1, "float32"), 0), Tiling(count, 1, _ROWS_GROUPED_AT_ONCE, 1)
    parameters = {"rows": rows, "tiling": tiling, "groups": groups, "form": Fixed(form), "out": out.address}
    with emitter.shared():
        emitter.step(kernels.group_rows, out, chunk_count(tiling), form.group * WORD, **parameters)
    return out


def emit_block_product(
    emitter: CpuEmitter, x: View, weights: BlockWeights, finish: Sweep, out: View, *, rounds: bool = False
) -> None:
    """`x` is [*rows, depth]. If it `rounds`, that is to 8 bits. Products of the same `x` share the first step."""
    (columns, blocks, _), width = weights.codes.shape, emitter.target.panel_width
    group, most_rows = _group_size(weights, rounds), _MOST_ROUNDED_ROWS if rounds else MAX_BLOCK_ROWS
    packing = kernels.rounded_packing(emitter.target, weights.bits) if rounds else 1
    form = RowFormat(weights.bits, group, packing, weights.zeros is not None)
    groups = Groups(weights.depth, weights.block, blocks, -(-weights.block // group))
    panels = emitter.once((weights, form), lambda: pack_blocks(weights, form, width))
    entries = emitter.once((x, groups, form), lambda: _grouped(emitter, x, groups, form))
    tiling, scratch = cut(emitter.threads, 1, entries.shape[1], weights.depth, columns, most_rows), Scratch()
    sums, work = map(scratch.take, (tiling.block_rows * COLUMN_BLOCK * WORD, group * width * WORD))
    emitter.step(
        kernels.block_product,
        out,
        chunk_count(tiling),
        scratch.size,
        entries=entries.address,
        entry_bytes=form.entry_bytes,
        groups=groups,
        panels=panels,
        tiling=tiling,
        finish=finish,
        sums=sums,
        work=work,
    )
