"""Lays out the step of a depthwise or narrow grouped convolution, or of a pool."""

import math

import numpy as np

from foxfire.backends.cpu.codegen.sliding import Slider, sliding
from foxfire.backends.cpu.codegen.sweep import Tiling
from foxfire.backends.cpu.codegen.tile import WORD
from foxfire.backends.cpu.lowering.emitter import Scratch, chunk_count
from foxfire.backends.cpu.lowering.site import CpuSite
from foxfire.backends.cpu.lowering.windows import CHUNK_VALUES, window_axes, window_rows
from foxfire.compiler.ir.terms import Term
from foxfire.compiler.ir.views import View
from foxfire.compiler.lower.site import Finish
from foxfire.compiler.lower.windows import channels_last, last_order
from foxfire.dtypes import Array
from foxfire.graph.symbolic import Dim, product
from foxfire.operators.kit.parameters import Window

# The code for a line is unrolled: over its taps, and over the channels of a group.
MAX_UNROLLED = 64
_MAX_PIXELS = 8
# Sums that wait for the epilogue in the first cache.
_SEGMENT_VALUES = 2048


def _block_pixels(width: Dim) -> int:
    """As many as there are registers for, and as evenly as they can cover a line."""
    if not isinstance(width, int) or width > 4 * _MAX_PIXELS or width < 1:
        return _MAX_PIXELS
    return math.ceil(width / math.ceil(width / _MAX_PIXELS))


def rotated(weights: Array) -> Array:
    """From [channel, channel of its group, *taps] to [*taps, rotation, channel]."""
    channels, group = np.arange(len(weights))[:, None], weights.shape[1]
    return weights[channels, (channels + np.arange(group)) % group].transpose(*range(2, weights.ndim), 1, 0)


def unrotated(stored: Array, channels: int, group: int) -> Array:
    """The inverse of `rotated`, with the taps along one axis."""
    numbers = np.arange(channels)[:, None]
    return stored.reshape(-1, group, channels).T[numbers, (np.arange(group) - numbers) % group]


def emit_sliding(
    site: CpuSite, image: View, found: Window, filler: View, combine: str | View, result: Term, finish: Finish
) -> None:
    """`combine` is "add", "max", or the rotated weights. Outside the image a tap reads `filler`."""
    term, out = finish(result, last_order(len(site.out_shape)))
    weights, channels, width = None if isinstance(combine, str) else combine, out.shape[1], out.shape[-1]
    group, taps = weights.shape[-2] if weights else 1, found.kernel[-1]
    assert isinstance(channels, int) and isinstance(group, int) and isinstance(taps, int)
    slider = Slider(
        image.dtype,
        combine if isinstance(combine, str) else "multiply",
        group,
        channels % site.emitter.target.lanes == 0,
        _block_pixels(width),
        taps,
        found.strides[-1],
        found.dilations[-1],
    )
    segment = slider.pixels * max(1, _SEGMENT_VALUES // (channels * slider.pixels))
    pixel_work, lines, scratch = channels * group * product(found.kernel), product(found.kernel[:-1]), Scratch()
    block_width = segment * (1 + CHUNK_VALUES // (segment * pixel_work))
    tiling = Tiling(
        product(channels_last(out).shape[:-2]), width, 1 + CHUNK_VALUES // (1 + width * pixel_work), block_width
    )
    offsets = tuple(map(scratch.take, (lines * 8, lines * slider.table_bytes, segment * channels * WORD)))
    line_step = found.strides[-2] if len(found.strides) > 1 else 0
    rows = window_rows(image, window_axes(image, found, out.shape[2:]), filler)
    site.emitter.step(
        sliding,
        out,
        chunk_count(tiling),
        scratch.size,
        # Given as sizes, so that windows of all shapes share the kernel.
        image=rows._replace(axes=tuple(axis._replace(taps=axis.taps.value) for axis in rows.axes)),
        slide=slider.routine(),
        weights=weights and weights.address,
        channels=channels,
        tiling=tiling,
        segment=segment,
        finish=site.sweep(term, out, channels_last),
        offsets=offsets,
        fresh=lines - line_step,
        ahead=image.strides[-3] * line_step,
        result_bytes=out.itemsize,
    )
