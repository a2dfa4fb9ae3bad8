"""The kernel of a formula that does not reduce."""

from foxfire.backends.cuda.codegen.blocks import WARP, Blocks, Cut, in_rows
from foxfire.backends.cuda.codegen.writer import Writer
from foxfire.backends.cuda.machine.calls import Call
from foxfire.compiler.ir.buffers import typical
from foxfire.compiler.ir.terms import Term
from foxfire.compiler.ir.views import View

# Along a shorter axis, the few passes of a warp over the same lines are served by the cache.
_MIN_TRANSPOSED = 8


def _transposed_axis(term: Term, out: View) -> int | None:
    """The axis along which an operand lies in memory, if the operand is strided along the result's last."""
    for part in term.parts():
        if part.op == "load" and abs(typical(part.detail.strides[-1])) > part.detail.itemsize:
            for axis, dim in enumerate(out.shape[:-1]):
                if part.detail.is_contiguous(axis) and min(typical(dim), typical(out.shape[-1])) >= _MIN_TRANSPOSED:
                    return axis
    return None


def elementwise(term: Term, out: View) -> Call:
    """Every view has the shape of `out`, whose last axis is its innermost."""
    *outer, last = range(out.rank)
    across = _transposed_axis(term, out)
    if across is None:
        cuts = in_rows(out.shape, outer, [last])
    else:
        # In a square block both the reads and the writes fill their lines. Triton turns it in shared memory.
        cuts = [Cut([axis for axis in outer if axis != across], 1), Cut([across], WARP), Cut([last], WARP)]
    blocks = Blocks(Writer("elementwise"), out.shape, cuts)
    blocks.store(term, out)
    return blocks.call()
