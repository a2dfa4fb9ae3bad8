"""Pools over sliding windows."""

import math

import numpy as np

from foxfire.backends.cpu.lowering.site import CpuSite, lowers
from foxfire.backends.cpu.lowering.sliding import MAX_UNROLLED, emit_sliding
from foxfire.backends.cpu.lowering.windows import emit_wide_pool
from foxfire.compiler.ir.constants import filled
from foxfire.compiler.ir.terms import source
from foxfire.compiler.lower.site import Anchor, Finish
from foxfire.compiler.lower.windows import averaged_count, channels_last, fixed_window
from foxfire.operators.record import operator_of
from foxfire.operators.traits import Trait


@lowers("MaxPool", "float32, float16 and 8-bit integers; the first output")
@lowers("AveragePool", "float32 and float16")
def pool(site: CpuSite) -> Anchor:
    site.require_types(("float32", "float16", "int8", "uint8"))
    found, is_max = fixed_window(site, most_taps=math.inf), operator_of(site.node).has(Trait.MAXIMUM)

    def emit(finish: Finish) -> None:
        image, result = channels_last(site.view()), source("float32")
        lowest = np.iinfo(site.dtype()).min if "int" in site.dtype() else -math.inf
        combine, start = ("max", lowest) if is_max else ("add", 0)
        if not is_max:
            result /= averaged_count(site, found)
        if math.prod(found.kernel) > MAX_UNROLLED:  # type: ignore[operator]
            return emit_wide_pool(site, site.emitter.along(image, -1, "float32"), found, combine, start, result, finish)
        filler = filled(image.dtype, image.shape[-1:], start)
        emit_sliding(site, site.emitter.along(image, -1, image.dtype), found, filler, combine, result, finish)

    return Anchor(emit)
