"""Matrix products."""

from foxfire.backends.cuda.lowering.products import emit_matmul, weights_of
from foxfire.backends.cuda.lowering.site import CudaSite, lowers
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
        is_turned = site.attribute(attribute, 0) and view.rank > 1
        return view.permute((*range(view.rank - 2), view.rank - 1, view.rank - 2)) if is_turned else view

    def emit(finish: Finish) -> None:
        """From opset 29, A may have any rank."""
        left, right = turned(site.view(0), "transA"), turned(weights(), "transB")
        emit_matmul(site, left, right, lambda result, order=None: finish(gemm_result(site, result), order))

    return Anchor(emit)
