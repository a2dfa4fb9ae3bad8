"""This backend's table of lowerings, and the site that they are given."""

from collections.abc import Callable

from foxfire.backends.cpu.codegen.sweep import Sweep
from foxfire.backends.cpu.lowering.emitter import CpuEmitter
from foxfire.compiler.ir.terms import Term
from foxfire.compiler.ir.views import View
from foxfire.compiler.lower.site import LoweringSite
from foxfire.compiler.lower.table import NEUTRAL, Lowerings


class CpuSite(LoweringSite):
    emitter: CpuEmitter

    def sweep(self, term: Term, out: View, arrange: Callable[[View], View] = lambda view: view) -> Sweep:
        """An epilogue. `arrange` puts a view of the output's shape in the kernel's order of rows and columns."""
        arranged = term.rearrange(lambda view: arrange(view.broadcast_to(out.shape)))
        return self.emitter.sweep(arranged, arrange(out).shape, arrange(out))


CPU_LOWERINGS = Lowerings(NEUTRAL, CpuSite)
lowers, shortcut = CPU_LOWERINGS.lowers, CPU_LOWERINGS.shortcut
