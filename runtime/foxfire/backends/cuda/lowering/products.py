"""What matrix products and convolutions share: their weights, their epilogue and their step."""

from collections.abc import Callable

from foxfire.backends.cuda.codegen.product import Left, MatrixRows, multiply
from foxfire.backends.cuda.lowering.site import CudaSite
from foxfire.compiler.ir.constants import is_constant
from foxfire.compiler.ir.terms import Term, source
from foxfire.compiler.ir.views import View
from foxfire.compiler.lower.emitter import with_innermost
from foxfire.compiler.lower.products import behind_cast
from foxfire.compiler.lower.site import SINGLE, Finish
from foxfire.graph.symbolic import Dim


def weights_of(site: CudaSite) -> Callable[[], View]:
    """Gives the second input's view, once steps are emitted. Stored float16 that the model widens stays narrow."""
    site.require_types(SINGLE, 0, 1)
    narrow = behind_cast(site, 1)
    if narrow is not None:
        site.read_instead(1, narrow)
    return lambda: site.view(1) if narrow is None else site.view_of(narrow)


def arranged(term: Term, out: View, arrange: Callable[[View], View]) -> tuple[Term, View]:
    """An epilogue and its result, with each view of the output's shape put in the kernel's order of axes."""
    return term.rearrange(lambda view: arrange(view.broadcast_to(out.shape))), arrange(out)


def packed(site: CudaSite, right: View) -> View:
    """Constant weights with their depth side by side. In any other order, float32 is turned at each step."""
    is_stored = is_constant(right) and not right.is_broadcast
    return site.emitter.dense(right, with_innermost(range(right.rank), right.rank - 2)) if is_stored else right


def may_round(site: CudaSite) -> bool:
    """Whether the node is to be computed in tf32, which is then reported."""
    is_rounded = site.emitter.may_round and site.dtype() == "float32"
    if is_rounded:
        site.emitter.rounded_nodes.append(site.node)
    return is_rounded


def emit_product(site: CudaSite, left: Left, right: View, term: Term, out: View, run: Dim | None = None) -> None:
    """`run` is the length of the pieces in which `left` reads the depth, if not in one."""
    run = right.shape[-2] if run is None else run
    site.emitter.launch(multiply(left, right, term, out, dtype=site.dtype(), may_round=may_round(site), run=run), out)


def emit_matmul(site: CudaSite, left: View, right: View, finish: Finish) -> None:
    """Operands that are computed are read as they lie."""
    is_row, is_column = left.rank == 1, right.rank == 1
    left, right = left.pad_rank(before=is_row), packed(site, right.pad_rank(after=is_column))

    def as_matrices(view: View) -> View:
        view = view.pad_rank(after=is_column)
        return view.split(view.rank - 1, 1, view.shape[-1]) if is_row else view

    term, out = arranged(*finish(source("float32")), as_matrices)
    # Against one matrix, all the rows of the left operand make one product.
    batch = out.shape[:-2] if right.rank > 2 else ()
    rows = MatrixRows(left.broadcast_to((*out.shape[:-1], left.shape[-1])), len(batch))
    emit_product(site, rows, right.broadcast_to((*batch, *right.shape[-2:])), term, out)
