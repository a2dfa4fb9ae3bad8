"""This backend's table of lowerings, and the site that they are given."""

from foxfire.backends.cuda.lowering.emitter import CudaEmitter
from foxfire.compiler.lower.site import LoweringSite
from foxfire.compiler.lower.table import NEUTRAL, Lowerings


class CudaSite(LoweringSite):
    emitter: CudaEmitter


CUDA_LOWERINGS = Lowerings(NEUTRAL, CudaSite)
lowers, shortcut = CUDA_LOWERINGS.lowers, CUDA_LOWERINGS.shortcut
