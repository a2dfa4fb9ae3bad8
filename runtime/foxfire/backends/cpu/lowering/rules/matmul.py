"""Matrix products."""

from collections.abc import Callable

from foxfire.backends.cpu.lowering.block_products import emit_block_product
from foxfire.backends.cpu.lowering.block_weights import from_dequantized
from foxfire.backends.cpu.lowering.operands import Operands
from foxfire.backends.cpu.lowering.products import emit_product, matrix_rows
from foxfire.backends.cpu.lowering.site import CpuSite, lowers
from foxfire.backends.cpu.lowering.weights import Matrices, RoundedWeights
from foxfire.compiler.ir.terms import Term
from foxfire.compiler.ir.views import View
from foxfire.compiler.lower.products import gemm_result
from foxfire.compiler.lower.site import Anchor, Finish, require
from foxfire.graph.symbolic import product
from foxfire.operators.traits import Role


def _by_one_matrix(
    operands: Operands,
    left: View,
    right: Matrices | RoundedWeights,
    result: Term,
    finish: Finish,
    is_vector: bool = False,
) -> None:
    """All the rows of `left`, whatever its rank, make one product."""
    site, (term, out) = operands.site, finish(result)
    sweep = site.sweep(term, out, lambda view: view.pad_rank(after=int(is_vector)))
    if isinstance(right, Matrices) and right.scales is not None:
        weights = site.emitter.once((from_dequantized, right), lambda: from_dequantized(right))
        return emit_block_product(site.emitter, left, weights, sweep, out)
    rows, depth = matrix_rows(operands.widened(left), 0), operands.words(left.shape[-1])
    emit_product(site.emitter, rows, product(left.shape[:-1]), depth, right, (), sweep, out)


def _batched(site: CpuSite, operands: Operands, finish: Finish) -> None:
    left, is_row = operands.widened(site.view(0)), len(site.shape(0)) == 1
    batch = site.out_shape[: -1 if is_row else -2]
    left = left.broadcast_to((*batch, *left.pad_rank(before=1).shape[-2:]))
    term, out = finish(operands.result())
    rows = matrix_rows(left, len(batch))
    emit_product(site.emitter, rows, left.shape[-2], left.shape[-1], site.view(1), batch, site.sweep(term, out), out)


@lowers("MatMul", "float32 and float16; constant 4- and 8-bit weights stay narrow")
@lowers("MatMulInteger QLinearMatMul", "a constant 8-bit matrix; one zero point for the input")
def matmul(site: CpuSite) -> Anchor:
    rank = len(site.shape(site.position(Role.WEIGHTS)))
    operands = Operands(site, column_axis=rank - 1)
    require(rank == 2 or not operands.left, "one matrix of weights")
    if rank == 2:
        operands.look_behind(depth_axis=0)

    def emit(finish: Finish) -> None:
        if rank > 2:
            return _batched(site, operands, finish)
        matrices = operands.matrices(lambda view: view.pad_rank(before=1, after=2 - rank))
        right = operands.rounded(matrices, 0) or matrices
        _by_one_matrix(operands, operands.input(), right, operands.result(), finish, is_vector=rank == 1)

    is_plain = not operands.right and min(rank, len(site.shape())) >= 2 and site.input(1).const_value is None
    return Anchor(emit, is_plain)


def _turned(is_turned: int) -> Callable[[View], View]:
    return lambda view: view.permute([*range(view.rank - 2), -1, -2]) if is_turned and view.rank > 1 else view


@lowers("Gemm", "float32 and float16; constant 4- and 8-bit weights stay narrow")
def gemm(site: CpuSite) -> Anchor:
    turns_right = site.attribute("transB", 0)
    operands = Operands(site, column_axis=0 if turns_right else 1)
    operands.look_behind(depth_axis=1 - operands.column_axis)

    def emit(finish: Finish) -> None:
        matrices = operands.matrices(lambda view: _turned(turns_right)(view).pad_rank(before=1))
        right = operands.rounded(matrices, 0) or matrices
        y = gemm_result(site, operands.result(adds_bias=False))  # Its bias may have rows too.
        _by_one_matrix(operands, _turned(site.attribute("transA", 0))(operands.input()), right, y, finish)

    return Anchor(emit)
