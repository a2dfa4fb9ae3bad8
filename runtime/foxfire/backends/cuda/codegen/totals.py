"""The kernel of running totals along an axis. A program takes some rows, strip by strip, and carries their sums."""

from foxfire.backends.cuda.codegen.blocks import lanes
from foxfire.backends.cuda.codegen.formulas import Index, Region
from foxfire.backends.cuda.codegen.operations import converted, filled
from foxfire.backends.cuda.codegen.rows import Rows
from foxfire.backends.cuda.codegen.writer import Writer
from foxfire.backends.cuda.machine.calls import Call, Integer
from foxfire.compiler.ir.terms import load
from foxfire.compiler.ir.views import View
from foxfire.graph.symbolic import ceil_div


def running_totals(x: View, out: View, rows: Rows) -> Call:
    """Floats are added in float64, as a long chain of them would drift."""
    k, (height, columns) = Writer("running_totals"), rows.block()
    held = "float64" if x.dtype.startswith("float") else x.dtype
    row = k.let(f"tl.program_id(0) * {height} + {lanes(height, 0, 2)}")
    down = Index(row, rows.kept, k.let(f"{row} < {k.size(rows.height)}"))
    carried = k.let(filled(0, held, f"{height}, 1"))
    with k.block(f"for strip in range({k.size(ceil_div(rows.width, columns))}):"):
        column = k.let(f"strip * {columns} + {lanes(columns, 1, 2)}")
        strip = Region(k, rows.shape, [down, Index(column, rows.reduced, k.let(f"{column} < {k.size(rows.width)}"))])
        values = k.let(f"tl.where({strip.mask}, {strip.compute(load(x).cast(held))}, 0)")
        totals = k.let(f"{carried} + tl.cumsum({values}, 1)")
        strip.write(k.let(converted(totals, held, out.dtype)), out)
        k.line(f"{carried} += tl.sum({values}, 1, keep_dims=True)")
    k.argument("programs", Integer(ceil_div(rows.height, height)))
    return k.call(lambda values: (values["programs"],))
