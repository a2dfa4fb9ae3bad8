"""Matrix products. Operands are read as they lie, and constant weights are stored with their depth side by side."""

from foxfire.backends.cuda.codegen.product import MatrixRows
from foxfire.backends.cuda.lowering.products import arranged, emit_product, weights_of
from foxfire.backends.cuda.lowering.site import CudaSite, lowers
from foxfire.compiler.ir.constants import is_constant
from foxfire.compiler.ir.terms import source
from foxfire.compiler.ir.views import View
from foxfire.compiler.lower.emitter import with_innermost
from foxfire.compiler.lower.products import gemm_result
from foxfire.compiler.lower.site import Anchor, Finish


def _packed(site: CudaSite, right: View) -> View:
    """The tensor cores take float32 only in this order, so any other is turned in shared memory at each step."""
    is_stored = is_constant(right) and not right.is_broadcast
    return site.emitter.dense(right, with_innermost(range(right.rank), right.rank - 2)) if is_stored else right


@lowers("MatMul", "float32 and float16")
def matmul(site: CudaSite) -> Anchor:
    weights = weights_of(site)

    def emit(finish: Finish) -> None:
        left, right = site.view(0), weights()
        is_row, is_column = left.rank == 1, right.rank == 1
        left, right = left.pad_rank(before=is_row), _packed(site, right.pad_rank(after=is_column))

        def as_matrices(view: View) -> View:
            view = view.pad_rank(after=is_column)
            return view.split(view.rank - 1, 1, view.shape[-1]) if is_row else view

        term, out = arranged(*finish(source("float32")), as_matrices)
        # Against one matrix, all the rows of the left operand make one product.
        batch = out.shape[:-2] if right.rank > 2 else ()
        rows = MatrixRows(left.broadcast_to((*out.shape[:-1], left.shape[-1])), len(batch))
        emit_product(site, rows, right.broadcast_to((*batch, *right.shape[-2:])), term, out)

    return Anchor(emit)


@lowers("Gemm", "float32 and float16")
def gemm(site: CudaSite) -> Anchor:
    weights = weights_of(site)

    def turned(view: View, attribute: str) -> View:
        return view.permute((1, 0)) if site.attribute(attribute, 0) else view

    def emit(finish: Finish) -> None:
        left, right = turned(site.view(0), "transA"), _packed(site, turned(weights(), "transB"))
        emit_product(site, MatrixRows(left, 0), right, *finish(gemm_result(site, source("float32"))))

    return Anchor(emit)
