"""Pow, less the case that needs more precision than a GPU has."""

from foxfire.backends.cuda.lowering.site import CudaSite, lowers
from foxfire.compiler.lower.rules.elementwise import power
from foxfire.compiler.lower.site import SINGLE, Fusible


@lowers("Pow", "a float32 or float16 base")
def single_power(site: CudaSite) -> Fusible:
    """The kernel goes through a float64 logarithm, which would leave a float64 result some digits short."""
    site.require_types(SINGLE)
    return power(site)
