"""Pools over sliding windows. The global ones are reductions."""

import math

import numpy as np

from foxfire.backends.cuda.codegen import pooling
from foxfire.backends.cuda.lowering.site import CudaSite, lowers
from foxfire.compiler.ir.terms import source
from foxfire.compiler.lower.site import Anchor, Finish, require
from foxfire.compiler.lower.windows import averaged_count, last_order
from foxfire.operators.kit.parameters import window
from foxfire.operators.record import operator_of
from foxfire.operators.traits import Trait

# One lane walks a whole window, padding and all, and a kernel cannot be cancelled.
_MAX_SIDE = 4096
_MAX_TAPS = 1 << 16


@lowers("MaxPool", "float32, float16 and 8-bit integers; the first output")
@lowers("AveragePool", "float32 and float16")
def pool(site: CudaSite) -> Anchor:
    site.require_types(("float32", "float16", "int8", "uint8"))
    found, is_max = window(site.node, site.shapes), operator_of(site.node).has(Trait.MAXIMUM)
    sides = [each for each in found.kernel if isinstance(each, int) and 0 < each <= _MAX_SIDE]
    is_small = len(sides) == len(found.kernel) and math.prod(sides) <= _MAX_TAPS
    require(is_small, f"a window of at most {_MAX_TAPS} elements, and {_MAX_SIDE} along an axis")
    spans = [side * dilation for side, dilation in zip(sides, found.dilations, strict=True)]
    amounts = [each for each in (*spans, *found.strides, *found.begins) if isinstance(each, int)]
    require(max(amounts) < 1 << 30, "a window, strides and pads below 2^30")

    def emit(finish: Finish) -> None:
        image, result = site.view(), source("float32")
        order = last_order(image.rank) if image.is_contiguous(1) and image.shape[1] != 1 else range(image.rank)
        lowest = np.iinfo(image.dtype).min if "int" in image.dtype else -math.inf
        combine, start = ("max", lowest) if is_max else ("add", 0)
        term, out = finish(result if is_max else result / averaged_count(site, found), order)
        site.emitter.launch(pooling.pool(image, found, combine, start, term, out, order), out)

    return Anchor(emit)
