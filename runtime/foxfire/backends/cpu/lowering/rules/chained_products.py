"""A product, a formula along its rows and a second product, as one step."""

from collections.abc import Callable

from foxfire.backends.cpu.codegen.product import Block, chained_products
from foxfire.backends.cpu.codegen.sweep import KEPT_ELEMENT_BYTES, Tiling
from foxfire.backends.cpu.codegen.tile import TILE_ROWS, WORD
from foxfire.backends.cpu.lowering import products
from foxfire.backends.cpu.lowering.emitter import Scratch, chunk_count, make_sweep
from foxfire.backends.cpu.lowering.site import CPU_LOWERINGS, CpuSite
from foxfire.backends.cpu.machine.memory import ALIGNMENT
from foxfire.compiler.ir.terms import Term, source
from foxfire.compiler.ir.views import Shape
from foxfire.compiler.lower.emitter import with_innermost
from foxfire.compiler.lower.site import Finish
from foxfire.graph.symbolic import Dim, ceil_div, maximum, minimum, product

# The scores of one chunk stay in the second cache.
_MAX_SCORES = 64 << 10


@CPU_LOWERINGS.lowers_chained_products
def emit_chained_products(first: CpuSite, weigh: Callable[[Term], Term], second: CpuSite, finish: Finish) -> None:
    """Everything is broadcast to the shape of the second product, in case a mask widens the scores."""
    emitter, target = first.emitter, first.emitter.target
    *batch_dims, row_count, width = second.out_shape
    batch: Shape = tuple(batch_dims)
    depth, key_count = first.shape(0)[-1], second.shape(0)[-1]
    queries = emitter.along(first.view(0), -1, "float32").broadcast_to((*batch, row_count, depth))
    keys = first.view(1)
    keys = keys.broadcast_to((*keys.shape[:-1], key_count))
    weighing = make_sweep(weigh(source("float32")).cast("float32"), (*batch, row_count, key_count), None, target.lanes)
    # Laid out as the queries are, the heads can be joined without a copy.
    term, out = finish(source("float32"), with_innermost(queries.order(), queries.rank - 1))

    most_rows = minimum(products.MAX_BLOCK_ROWS, TILE_ROWS + _MAX_SCORES // (key_count + 1))
    wanted = products.wanted_chunks(emitter.threads, product(batch) * row_count * key_count * (depth + width))
    shared = minimum(products.block_count(wanted, maximum(product(batch), 1)), 1 + row_count // (4 * TILE_ROWS))
    down = maximum(products.block_count(row_count, most_rows), shared)
    tiling = Tiling(row_count, 1, products.even_blocks(row_count, down, TILE_ROWS), 1)
    scratch = Scratch()

    def block(columns: Dim) -> Block:
        # The extra line keeps rows in different cache sets.
        stride = ceil_div(columns, target.panel_width) * target.panel_width * WORD + ALIGNMENT
        return Block(scratch.take(tiling.block_rows * stride), stride, columns)

    parameters = {
        "queries": products.matrix_rows(queries, len(batch)),
        "keys": products.strided_factor(emitter, scratch, keys, batch, depth),
        "values": products.strided_factor(emitter, scratch, second.view(1), batch, key_count),
        "table": scratch.take(tiling.block_rows * 8),
        "scores": block(key_count),
        "mixed": block(width),
        "spare": scratch.take(key_count * len(weighing.formula.kept_rows()) * KEPT_ELEMENT_BYTES),
    }
    chunks = product(batch) * chunk_count(tiling)
    sweeps = {"weigh": weighing, "finish": second.sweep(term, out)}
    emitter.step(chained_products, out, chunks, scratch.size, batch_dims=batch, tiling=tiling, **sweeps, **parameters)
