"""What convolutions and pools share: images are [batch, *spatial, channel] inside their kernels."""

from collections.abc import Sequence

from foxfire.backends.cpu.codegen.channelwise import channelwise, wide_pool
from foxfire.backends.cpu.codegen.rows import WindowAxis, WindowRows
from foxfire.backends.cpu.codegen.sweep import Tiling
from foxfire.backends.cpu.codegen.tile import WORD
from foxfire.backends.cpu.lowering.emitter import Scratch, chunk_count
from foxfire.backends.cpu.lowering.site import CpuSite
from foxfire.backends.cpu.machine.calls import Fixed
from foxfire.compiler.ir.constants import filled
from foxfire.compiler.ir.terms import Term
from foxfire.compiler.ir.views import View
from foxfire.compiler.lower.site import Finish
from foxfire.compiler.lower.windows import channels_last, last_order
from foxfire.graph.symbolic import Dim, maximum, minimum, product
from foxfire.operators.kit.parameters import Window

CHUNK_VALUES = 1 << 18


def window_axes(image: View, found: Window, outputs: Sequence[Dim]) -> list[WindowAxis]:
    """Of an image whose spatial axes come just before its last."""
    spatial = slice(-1 - len(outputs), -1)
    columns = (image.shape[spatial], outputs, image.strides[spatial], found.strides, found.dilations, found.begins)
    return [WindowAxis(Fixed(taps), *rest) for taps, *rest in zip(found.kernel, *columns, strict=True)]


def window_rows(image: View, axes: Sequence[WindowAxis], filler: View | None = None) -> WindowRows:
    """Of an image that is [*groups, batch, *spatial, channel]. Outside it, a tap reads `filler` or else zeros."""
    *groups, image_stride = image.strides[: -1 - len(axes)]
    filler = filler or filled(image.dtype, image.shape[-1:], 0)
    return WindowRows(image.address, tuple(groups), image_stride, tuple(axes), filler.address)


def emit_channelwise(site: CpuSite, rows: WindowRows, weights: View | None, result: Term, finish: Finish) -> None:
    term, out = finish(result, last_order(len(site.out_shape)))
    channels, scratch = out.shape[1], Scratch()
    block_rows = maximum(8, minimum(256, CHUNK_VALUES // (channels * rows.taps)))
    tiling = Tiling(product(channels_last(out).shape[:-1]), channels, block_rows, channels)
    scratch.take(channels * WORD)
    table = scratch.take(rows.table_bytes(block_rows))
    site.emitter.step(
        channelwise,
        out,
        chunk_count(tiling),
        scratch.size,
        rows=rows,
        weights=weights and weights.address,
        tiling=tiling,
        finish=site.sweep(term, out, channels_last),
        table=table,
    )


def emit_wide_pool(
    site: CpuSite, image: View, found: Window, combine: str, start: float, result: Term, finish: Finish
) -> None:
    term, out = finish(result, last_order(len(site.out_shape)))
    channels = out.shape[1]
    taps = product(minimum(*pair) for pair in zip(found.kernel, image.shape[1:-1], strict=True))
    tiling = Tiling(
        product(channels_last(out).shape[:-1]), channels, 1 + CHUNK_VALUES // (1 + channels * taps), channels
    )
    site.emitter.step(
        wide_pool,
        out,
        chunk_count(tiling),
        channels * WORD,
        image=image.address,
        image_stride=image.strides[0],
        axes=tuple(window_axes(image, found, out.shape[2:])),
        combine=combine,
        start=float(start),
        tiling=tiling,
        finish=site.sweep(term, out, channels_last),
    )
