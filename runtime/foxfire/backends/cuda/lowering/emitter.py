"""Makes steps of kernel calls, and arranges the axes of formulas and reductions for their kernels."""

from collections.abc import Sequence

from foxfire.backends.cuda.codegen.elementwise import elementwise
from foxfire.backends.cuda.codegen.rows import Rows, along_rows
from foxfire.backends.cuda.machine.calls import Call
from foxfire.compiler.ir.buffers import typical
from foxfire.compiler.ir.terms import Term, load
from foxfire.compiler.ir.views import Shape, View
from foxfire.compiler.lower.emitter import Emitter, main_order, merged, reduction_layout, with_innermost
from foxfire.graph.symbolic import Dim, ceil_div, maximum, minimum
from foxfire.report import ROUNDED_TO_TF32

# Enough programs to keep a large card busy, and the fewest strips that are worth one.
_BUSY_PROGRAMS = 512
_PART_STRIPS = 8
_MIN_PARTS = 4


def _parts(rows: Rows) -> Dim:
    """Among how many programs to share a row. Any number but 1 takes a second step, so it must be able to pay."""
    height, columns = rows.block()
    wanted = _BUSY_PROGRAMS // maximum(1, ceil_div(rows.height, height))
    possible = rows.width // (columns * _PART_STRIPS)
    if typical(possible) < _MIN_PARTS or (isinstance(wanted, int) and wanted < _MIN_PARTS):
        return 1
    return maximum(1, minimum(wanted, possible, _BUSY_PROGRAMS))


class CudaEmitter(Emitter):
    rounding = ROUNDED_TO_TF32

    def launch(self, call: Call, out: View) -> View:
        self.add_step(call, call.buffers, out)
        return out

    def store(self, term: Term, out: View) -> View:
        term, (flat,) = merged(term, [out], out.shape, [out.order()])
        return self.launch(elementwise(term, flat), out)

    def store_rows(self, term: Term, shape: Shape, out: View) -> View:
        *kept, last = with_innermost(out.order(), out.rank - 1)
        return self.launch(along_rows(term, Rows(shape, [last], kept), out), out)

    def reduce(self, op: str, term: Term, shape: Shape, axes: Sequence[int]) -> View:
        order = main_order(term, shape)
        out, moving, kept, reduced = reduction_layout(term, shape, order, axes)
        if not reduced:
            return self.store(term, out)
        rows = Rows(shape, reduced, kept, is_strided=moving[-1] in kept)
        parts = _parts(rows)
        if parts == 1:
            return self.launch(along_rows(Term(op, term.dtype, (term,)), rows, out), out)
        wide = term.widened()
        partial = View.fresh(wide.dtype, (parts, *out.shape), [0, *(axis + 1 for axis in order)])
        self.launch(along_rows(Term(op, wide.dtype, (wide,)), rows, partial, parts), partial)
        shares = Rows(partial.shape, [0], [axis + 1 for axis in kept], is_strided=bool(kept))
        total = Term(op, wide.dtype, (load(partial),)).cast(term.dtype)
        return self.launch(along_rows(total, shares, out.pad_rank(before=1)), out)
