"""What the convolutions and pools of every backend share: the window, and images with their channels last."""

import functools
import math

import numpy as np

from foxfire.compiler.ir.buffers import Derived
from foxfire.compiler.ir.terms import Term, load
from foxfire.compiler.ir.views import View
from foxfire.compiler.lower.site import LoweringSite, require
from foxfire.dtypes import Array
from foxfire.graph.symbolic import product
from foxfire.operators.kit.parameters import Window, window
from foxfire.operators.kit.windows import Axis
from foxfire.operators.layers.pooling import averaged_counts

# A kernel may keep an address for each tap of each row.
_MAX_TAPS = 4096


def last_order(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def channels_last(view: View) -> View:
    return view.permute(last_order(view.rank))


def by_group(view: View, groups: int) -> View:
    """From [batch, channel, *spatial] to [group, batch, *spatial, channel]."""
    return view.split(1, groups, view.shape[1] // groups).permute([1, 0, *range(3, view.rank + 1), 2])


def fixed_window(site: LoweringSite, most_taps: float = _MAX_TAPS) -> Window:
    found = window(site.node, site.shapes)
    site.pin(site.shape()[1])  # Some exporters leave even the channels of an image free.
    sizes = (*found.kernel, site.shape()[1], site.out_shape[1])
    require(all(isinstance(each, int) and each > 0 for each in sizes), "a fixed window and number of channels")
    require(math.prod(found.kernel) <= most_taps, f"a window of at most {most_taps} elements")  # type: ignore[operator]
    amounts = [
        each for each in (*found.kernel, *found.strides, *found.dilations, *found.begins) if isinstance(each, int)
    ]
    require(max(amounts) < 1 << 31, "a window, strides and pads below 2^31")
    return found


def _counts(found: Window, includes_pads: bool, *dims: int) -> Array:
    """`dims` are the size, outputs and two pads of each axis in turn."""
    axes = []
    for axis, (taps, stride, dilation) in enumerate(zip(found.kernel, found.strides, found.dilations, strict=True)):
        size, outputs, before, after = dims[4 * axis : 4 * axis + 4]
        assert isinstance(taps, int)
        axes.append(Axis(size, taps, stride, dilation, before, after, outputs))
    counts = (averaged_counts(axis, includes_pads).astype(np.float64) for axis in axes)
    return functools.reduce(np.multiply.outer, counts).astype(np.float32)


def averaged_count(site: LoweringSite, found: Window) -> Term:
    """How many elements each window of an AveragePool averages, as float32."""
    outputs = site.out_shape[2:]
    dims = (dim for axis in zip(site.shape()[2:], outputs, found.begins, found.ends, strict=True) for dim in axis)
    make = functools.partial(_counts, found, bool(site.attribute("count_include_pad", 0)))
    return load(View.over(Derived(product(outputs) * 4, make, tuple(dims)), "float32", outputs))
