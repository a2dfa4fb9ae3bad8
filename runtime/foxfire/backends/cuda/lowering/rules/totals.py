"""CumSum."""

from foxfire.backends.cuda.codegen.rows import Rows
from foxfire.backends.cuda.codegen.totals import running_totals
from foxfire.backends.cuda.lowering.site import CudaSite, lowers
from foxfire.compiler.ir.terms import constant
from foxfire.compiler.ir.views import View
from foxfire.compiler.lower.site import FLOATS, Standalone
from foxfire.graph.symbolic import maximum, minimum
from foxfire.operators.kit.parameters import axes_of


@lowers("CumSum", "floats, int32 and int64; a constant axis")
def cumulative_sum(site: CudaSite) -> Standalone:
    site.require_types((*FLOATS, "int32", "int64"))
    site.read_instead(1)

    def emit() -> list[View]:
        (axis,), x = axes_of(site.node, site.shapes), site.view()
        whole = out = View.fresh(x.dtype, x.shape, x.order())
        length, kept = x.shape[axis], [each for each in x.order() if each != axis]
        if site.attribute("reverse", 0):
            x, out = (each.slice(axis, length - 1, length, -1) for each in (x, out))
        if site.attribute("exclusive", 0):
            site.emitter.store(constant(0, x.dtype), out.slice(axis, 0, minimum(length, 1)))
            rest = maximum(length - 1, 0)
            x, out = x.slice(axis, 0, rest), out.slice(axis, 1, rest)
        site.emitter.launch(running_totals(x, out, Rows(x.shape, [axis], kept, x.order()[-1] != axis)), out)
        return [whole]

    return Standalone(emit)
