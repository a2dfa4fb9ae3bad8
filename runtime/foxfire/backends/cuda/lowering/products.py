"""What matrix products and convolutions share: their weights, their epilogue and their step."""

from collections.abc import Callable

from foxfire.backends.cuda.codegen.product import Left, multiply
from foxfire.backends.cuda.lowering.site import CudaSite
from foxfire.compiler.ir.terms import Term
from foxfire.compiler.ir.views import View
from foxfire.compiler.lower.products import behind_cast
from foxfire.compiler.lower.site import SINGLE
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


def emit_product(site: CudaSite, left: Left, right: View, term: Term, out: View, run: Dim | None = None) -> None:
    """`run` is the length of the pieces in which `left` reads the depth, if not in one."""
    emitter, dtype = site.emitter, site.dtype()
    may_round = emitter.may_round and dtype == "float32"
    if may_round:
        emitter.rounded_nodes.append(site.node)
    run = right.shape[-2] if run is None else run
    emitter.launch(multiply(left, right, term, out, dtype=dtype, may_round=may_round, run=run), out)
