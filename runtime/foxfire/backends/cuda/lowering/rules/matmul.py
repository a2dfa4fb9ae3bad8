"""Matrix products."""

from foxfire.backends.cuda.codegen.product import MatrixRows
from foxfire.backends.cuda.lowering.products import emit_matmul, emit_product, packed, weights_of
from foxfire.backends.cuda.lowering.site import CudaSite, lowers
from foxfire.compiler.ir.terms import source
from foxfire.compiler.ir.views import View
from foxfire.compiler.lower.products import behind_cast, gemm_result
from foxfire.compiler.lower.site import Anchor, Finish


@lowers("MatMul", "float32 and float16")
def matmul(site: CudaSite) -> Anchor:
    weights = weights_of(site)
    is_computed = site.input(1).const_value is None and behind_cast(site, 1) is None
    is_plain = is_computed and min(len(site.shape(0)), len(site.shape(1))) >= 2
    return Anchor(lambda finish: emit_matmul(site, site.view(0), weights(), finish), is_plain)


@lowers("Gemm", "float32 and float16")
def gemm(site: CudaSite) -> Anchor:
    weights = weights_of(site)

    def turned(view: View, attribute: str) -> View:
        return view.permute((1, 0)) if site.attribute(attribute, 0) else view

    def emit(finish: Finish) -> None:
        left, right = turned(site.view(0), "transA"), packed(site, turned(weights(), "transB"))
        emit_product(site, MatrixRows(left, 0), right, *finish(gemm_result(site, source("float32"))))

    return Anchor(emit)
