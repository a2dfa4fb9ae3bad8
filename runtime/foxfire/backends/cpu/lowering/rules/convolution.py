"""Convolutions: direct, depthwise, by Winograd's method, and transposed."""

from foxfire.backends.cpu.codegen.rows import MatrixRows, WindowRows
from foxfire.backends.cpu.lowering import winograd
from foxfire.backends.cpu.lowering.operands import Operands
from foxfire.backends.cpu.lowering.products import emit_product, matrix_rows
from foxfire.backends.cpu.lowering.site import CpuSite, lowers
from foxfire.backends.cpu.lowering.weights import Matrices
from foxfire.backends.cpu.lowering.windows import (
    channels_last,
    emit_channelwise,
    fixed_window,
    last_order,
    window_axes,
    window_rows,
)
from foxfire.backends.cpu.machine.calls import Fixed
from foxfire.compiler.ir.constants import is_constant, reader
from foxfire.compiler.ir.terms import load, source
from foxfire.compiler.ir.views import View
from foxfire.compiler.lower.rules.movement import padded
from foxfire.compiler.lower.site import Anchor, Finish
from foxfire.graph.symbolic import Dim, product
from foxfire.operators.kit.parameters import Window

# With fewer channels a tap is too short for the tile, and the taps of a kernel row are read as one.
_FEW_CHANNELS = 16


def _by_group(view: View, groups: int) -> View:
    """From [batch, channel, *spatial] to [group, batch, *spatial, channel]."""
    return view.split(1, groups, view.shape[1] // groups).permute([1, 0, *range(3, view.rank + 1), 2])


def _merged_rows(operands: Operands, image: View, found: Window) -> tuple[WindowRows, Dim]:
    """Copies the image with zeros at both ends of its rows, so that each kernel row is one run of memory."""
    site, channels = operands.site, image.shape[-1]
    amounts = [*[(0, 0)] * (image.rank - 2), (found.begins[-1], found.ends[-1]), (0, 0)]
    held = operands.words(channels) * operands.packing
    copy = View.fresh(operands.dtype, (*image.shape[:-2], image.shape[-2] + found.begins[-1] + found.ends[-1], held))
    padded(site.emitter, operands.held(image), copy.slice(copy.rank - 1, 0, channels), amounts, operands.zero())
    *axes, last = window_axes(copy, found, site.out_shape[2:])
    depth = operands.words(held) * found.kernel[-1]
    return window_rows(copy, [*axes, last._replace(taps=Fixed(1), padding=0)], operands.filler(depth)), depth


def _rows(operands: Operands, image: View, found: Window) -> tuple[MatrixRows | WindowRows, Dim]:
    """The left-hand side, and the words in each of its taps."""
    outputs, channels = operands.site.out_shape[2:], image.shape[-1]
    if product(found.kernel) == 1 and not any(found.begins + found.ends):
        for axis, (count, stride) in enumerate(zip(outputs, found.strides, strict=True), 2):
            image = image.slice(axis, 0, count, stride)
        return matrix_rows(operands.widened(image), 1), operands.words(channels)
    if isinstance(channels, int) and channels < _FEW_CHANNELS and found.dilations[-1] == 1 and found.kernel[-1] != 1:
        return _merged_rows(operands, image, found)
    image, depth = operands.widened(image), operands.words(channels)
    return window_rows(image, window_axes(image, found, outputs), operands.filler(depth)), depth


def _depthwise(operands: Operands, found: Window, finish: Finish) -> None:
    """Sums of 8-bit products are exact in float32 too, for as many taps as are admitted here."""
    site, emitter, sums = operands.site, operands.site.emitter, source("float32")
    image = channels_last(operands.input())
    if operands.left and operands.right:
        image, sums = (
            emitter.compute(operands.held(image).cast("float32"), image.shape, range(image.rank)),
            sums.cast("int32"),
        )
        weights = site.values.view(operands.right.codes)
        centred = load(weights).cast("float32")
        if zero := operands.right.zero:
            centred -= operands.by_column(zero).rearrange(lambda view: view.pad_rank(after=1)).cast("float32")
        weights = emitter.compute(centred, weights.shape, [*range(1, weights.rank), 0])
    else:
        image = emitter.along(image, -1, "float32")
        weights = emitter.copy(site.view(1), [*range(1, image.rank), 0], "float32")
    rows = window_rows(image, window_axes(image, found, site.out_shape[2:]))
    emit_channelwise(site, rows, "add", weights, operands.result(sums), finish)


@lowers("Conv", "float32 and float16; constant 4- and 8-bit weights stay narrow")
@lowers("ConvInteger QLinearConv", "constant 8-bit weights")
def conv(site: CpuSite) -> Anchor:
    found, groups, rank = fixed_window(site), site.attribute("group", 1), len(site.shape())
    operands = Operands(site, column_axis=0, trailing=rank - 2)
    is_exact = not operands.left or product(found.kernel) <= 256  # type: ignore[operator]
    if groups > 1 and groups == site.shape()[1] == site.out_shape[1] and is_exact:
        return Anchor(lambda finish: _depthwise(operands, found, finish))
    operands.look_behind()

    def filters(view: View) -> View:
        return view.split(0, groups, view.shape[0] // groups).permute([0, *range(3, rank + 1), 2, 1])

    def emit(finish: Finish) -> None:
        right = operands.matrices(filters)
        term, out = finish(operands.result(), last_order(rank))
        is_plain = groups == 1 and not operands.right and is_constant(site.view(1))
        scheme = winograd.choose(site, found) if is_plain else None
        if scheme and not (site.emitter.may_read_weights and winograd.has_exact_sums(reader(site.view(1))())):
            return winograd.emit_winograd(site, found, scheme, right, term, out)
        rows, depth = _rows(operands, _by_group(operands.input(), groups), found)
        sweep = site.sweep(term, out, lambda view: _by_group(view, groups))
        pixels = product(channels_last(out).shape[:-1])
        emit_product(site.emitter, rows, pixels, depth, right, (groups,), sweep, out)

    return Anchor(emit)


def _contributions(site: CpuSite, operands: Operands, taps: Dim) -> View:
    """What each input pixel adds to the output through each tap: [batch, *spatial, tap, channel]."""
    groups, emitter, weights = site.attribute("group", 1), site.emitter, site.view(1)
    image, (channels, filters, *_) = operands.widened(_by_group(site.view(), groups)), weights.shape
    pixels, rank = product(image.shape[1:-1]), weights.rank
    arranged = weights.split(0, groups, channels // groups).permute([0, 1, *range(3, rank + 1), 2])
    right = Matrices(emitter.reshape(arranged, (groups, channels // groups, taps * filters)))
    out = View.fresh("float32", (groups, pixels, taps * filters))
    sweep = site.sweep(source("float32"), out)
    emit_product(emitter, matrix_rows(image, 1), pixels, image.shape[-1], right, (groups,), sweep, out)
    joined = emitter.reshape(
        out.split(2, taps, filters).permute((1, 2, 0, 3)), (*image.shape[1:-1], taps, groups * filters)
    )
    return emitter.along(joined, -1, "float32")


@lowers("ConvTranspose", "float32 and float16")
def conv_transpose(site: CpuSite) -> Anchor:
    found = fixed_window(site)
    operands = Operands(site, column_axis=1, trailing=len(found.kernel))

    def emit(finish: Finish) -> None:
        parts = _contributions(site, operands, product(found.kernel))
        image = parts.permute([*range(parts.rank - 2), parts.rank - 1])
        axes = [
            axis._replace(step=Fixed(axis.step), tap_stride=parts.strides[-2] * product(found.kernel[index + 1 :]))
            for index, axis in enumerate(window_axes(image, found, site.out_shape[2:]))
        ]
        emit_channelwise(site, window_rows(image, axes), "add", None, operands.result(), finish)

    return Anchor(emit)
