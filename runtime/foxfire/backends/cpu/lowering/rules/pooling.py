"""Pools over sliding windows."""

import functools
import math

import numpy as np

from foxfire.backends.cpu.lowering.site import CpuSite, lowers
from foxfire.backends.cpu.lowering.sliding import MAX_UNROLLED, emit_sliding
from foxfire.backends.cpu.lowering.windows import (
    channels_last,
    emit_wide_pool,
    fixed_window,
)
from foxfire.compiler.ir.buffers import Derived
from foxfire.compiler.ir.constants import filled
from foxfire.compiler.ir.terms import load, source
from foxfire.compiler.ir.views import View
from foxfire.compiler.lower.site import Anchor, Finish
from foxfire.dtypes import Array
from foxfire.graph.symbolic import product
from foxfire.operators.kit.parameters import Window
from foxfire.operators.kit.windows import Axis
from foxfire.operators.layers.pooling import averaged_counts
from foxfire.operators.record import operator_of
from foxfire.operators.traits import Trait


def _counts(found: Window, includes_pads: bool, *dims: int) -> Array:
    """How many elements each window averages. `dims` are the size, outputs and two pads of each axis in turn."""
    axes = []
    for axis, (taps, stride, dilation) in enumerate(zip(found.kernel, found.strides, found.dilations, strict=True)):
        size, outputs, before, after = dims[4 * axis : 4 * axis + 4]
        assert isinstance(taps, int)
        axes.append(Axis(size, taps, stride, dilation, before, after, outputs))
    counts = (averaged_counts(axis, includes_pads).astype(np.float64) for axis in axes)
    return functools.reduce(np.multiply.outer, counts).astype(np.float32)


@lowers("MaxPool", "float32, float16 and 8-bit integers; the first output")
@lowers("AveragePool", "float32 and float16")
def pool(site: CpuSite) -> Anchor:
    site.require_types(("float32", "float16", "int8", "uint8"))
    found, outputs, is_max = (
        fixed_window(site, most_taps=math.inf),
        site.out_shape[2:],
        operator_of(site.node).has(Trait.MAXIMUM),
    )

    def emit(finish: Finish) -> None:
        image, result = channels_last(site.view()), source("float32")
        lowest = np.iinfo(site.dtype()).min if "int" in site.dtype() else -math.inf
        combine, start = ("max", lowest) if is_max else ("add", 0)
        if not is_max:
            dims = (
                dim for axis in zip(site.shape()[2:], outputs, found.begins, found.ends, strict=True) for dim in axis
            )
            make = functools.partial(_counts, found, bool(site.attribute("count_include_pad", 0)))
            result /= load(View.over(Derived(product(outputs) * 4, make, tuple(dims)), "float32", outputs))
        if math.prod(found.kernel) > MAX_UNROLLED:  # type: ignore[operator]
            return emit_wide_pool(site, site.emitter.along(image, -1, "float32"), found, combine, start, result, finish)
        filler = filled(image.dtype, image.shape[-1:], start)
        emit_sliding(site, site.emitter.along(image, -1, image.dtype), found, filler, combine, result, finish)

    return Anchor(emit)
