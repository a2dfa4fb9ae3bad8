"""Convolutions: direct, depthwise, by Winograd's method, and transposed."""

import functools

from foxfire.backends.cpu.codegen.rows import MatrixRows, WindowRows
from foxfire.backends.cpu.lowering import winograd
from foxfire.backends.cpu.lowering.operands import Operands, scalar
from foxfire.backends.cpu.lowering.products import emit_product, matrix_rows
from foxfire.backends.cpu.lowering.site import CpuSite, lowers
from foxfire.backends.cpu.lowering.sliding import MAX_UNROLLED, emit_sliding, rotated, unrotated
from foxfire.backends.cpu.lowering.weights import Matrices
from foxfire.backends.cpu.lowering.windows import emit_channelwise, window_axes, window_rows
from foxfire.backends.cpu.machine.calls import Fixed
from foxfire.compiler.ir.constants import constant_view, filled, is_constant, reader, rearranged
from foxfire.compiler.ir.terms import load, source
from foxfire.compiler.ir.views import View
from foxfire.compiler.lower.rules.movement import padded
from foxfire.compiler.lower.site import Anchor, Finish
from foxfire.compiler.lower.windows import by_group, channels_last, fixed_window, last_order
from foxfire.graph.symbolic import Dim, product
from foxfire.operators.kit.parameters import Window
from foxfire.operators.traits import Role

# With fewer channels a tap is too short for the tile, and the taps of a kernel row are read as one.
_FEW_CHANNELS = 16
_NARROW_GROUP = 8
# So many products of bytes still sum exactly in float32.
_EXACT_PRODUCTS = 256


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
    return window_rows(image, window_axes(image, found, outputs), operands.left and operands.filler(depth)), depth


def _is_narrow(operands: Operands, found: Window) -> bool:
    """Whether the groups are so narrow that several should share a vector."""
    site, groups = operands.site, operands.site.attribute("group", 1)
    width = site.shape()[1] // groups
    if (
        groups == 1
        or site.shape()[1] != site.out_shape[1]
        or width > _NARROW_GROUP
        or site.emitter.target.lanes % width
    ):
        return False
    if operands.left and width * product(found.kernel) > _EXACT_PRODUCTS:
        return False
    is_stored = operands.right is not None or site.input(1).const_value is not None
    return width == 1 or (is_stored and width * found.kernel[-1] <= MAX_UNROLLED)


def _rotated_weights(operands: Operands) -> View:
    """As float32, [*taps, rotation, channel]."""
    site = operands.site
    channels, width, *taps = site.shape(site.position(Role.WEIGHTS))
    assert isinstance(channels, int) and isinstance(width, int)
    shape = (*taps, width, channels)
    if operands.right:
        read = operands.stored_floats()
        return constant_view("float32", shape, lambda: rotated(read()))
    given = site.view(1)
    if width == 1:
        order = [*range(2, given.rank), 1, 0]
        return site.emitter.copy(given, order, "float32").permute(order)
    read, undo = reader(given), functools.partial(unrotated, channels=channels, group=width)
    origins = rearranged(given, undo) if given.dtype == "float32" else []
    return constant_view("float32", shape, lambda: rotated(read()), origins=origins)


def _narrow(operands: Operands, found: Window, finish: Finish) -> None:
    site, emitter, sums = operands.site, operands.site.emitter, source("float32")
    image, weights = channels_last(operands.input()), _rotated_weights(operands)
    channels = image.shape[-1:]
    if operands.left:
        zero, read = scalar(site, operands.left.zero), reader(weights)
        totals = constant_view("float32", channels, lambda: read().sum(tuple(range(weights.rank - 1))))
        sums = (sums - zero.cast("float32") * load(totals.pad_rank(after=operands.trailing))).cast("int32")
        filler = emitter.compute(zero.cast(image.dtype), channels)
    else:
        filler = filled(image.dtype, channels, 0)
    result = operands.result(sums)
    if found.kernel[-1] <= MAX_UNROLLED:  # type: ignore[operator]
        return emit_sliding(site, emitter.along(image, -1, image.dtype), found, filler, weights, result, finish)
    image, filler = (emitter.along(each, -1, "float32") for each in (image, filler))
    rows = window_rows(image, window_axes(image, found, site.out_shape[2:]), filler)
    emit_channelwise(site, rows, weights, result, finish)


@lowers("Conv", "float32 and float16; constant 4- and 8-bit weights stay narrow")
@lowers("ConvInteger QLinearConv", "constant 8-bit weights")
def conv(site: CpuSite) -> Anchor:
    found, groups, rank = fixed_window(site), site.attribute("group", 1), len(site.shape())
    operands = Operands(site, column_axis=0, trailing=rank - 2)
    operands.look_behind()
    if _is_narrow(operands, found):
        return Anchor(lambda finish: _narrow(operands, found, finish))

    def filters(view: View) -> View:
        return view.split(0, groups, view.shape[0] // groups).permute([0, *range(3, rank + 1), 2, 1])

    def emit(finish: Finish) -> None:
        right = operands.matrices(filters)
        weights = site.values.view(operands.right.codes) if operands.right and right.form is None else None
        weights = weights if operands.right else site.view(1)
        scheme = winograd.choose(site, found) if weights and is_constant(weights) else None
        rounded = None if scheme and winograd.beats_rounding(scheme) else operands.rounded(right, 1)
        term, out = finish(operands.result(), last_order(rank))
        scheme = None if rounded else scheme
        if scheme and weights and not (site.emitter.may_read_weights and winograd.has_exact_sums(reader(weights)())):
            return winograd.emit_winograd(site, found, scheme, weights, right, term, out)
        rows, depth = _rows(operands, by_group(operands.input(), groups), found)
        sweep = site.sweep(term, out, lambda view: by_group(view, groups))
        pixels = product(channels_last(out).shape[:-1])
        emit_product(site.emitter, rows, pixels, depth, rounded or right, (groups,), sweep, out)

    return Anchor(emit)


def _contributions(site: CpuSite, operands: Operands, taps: Dim) -> View:
    """What each input pixel adds to the output through each tap: [batch, *spatial, tap, channel]."""
    groups, emitter, weights = site.attribute("group", 1), site.emitter, site.view(1)
    image, (channels, filters, *_) = operands.widened(by_group(site.view(), groups)), weights.shape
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


def _side_by_side(site: CpuSite, operands: Operands, found: Window, finish: Finish) -> None:
    """Where windows neither overlap nor leave gaps, each tap is a product that writes its own pixels of the output."""
    image, weights, taps = operands.widened(channels_last(site.view())), site.view(1), product(found.kernel)
    term, out = finish(operands.result(), last_order(image.rank))

    def by_tap(view: View) -> View:
        for axis in reversed(range(2, image.rank)):
            view = view.split(axis, image.shape[axis - 1], found.kernel[axis - 2])
        return view.permute([*range(3, view.rank, 2), 0, *range(2, view.rank, 2), 1])

    right = Matrices(site.emitter.reshape(weights, (*weights.shape[:2], taps)).permute((2, 0, 1)))
    rows, sweep = matrix_rows(image.broadcast_to((taps, *image.shape)), 1), site.sweep(term, out, by_tap)
    emit_product(site.emitter, rows, product(image.shape[:-1]), image.shape[-1], right, (taps,), sweep, out)


@lowers("ConvTranspose", "float32 and float16")
def conv_transpose(site: CpuSite) -> Anchor:
    found = fixed_window(site)
    operands = Operands(site, column_axis=1, trailing=len(found.kernel))

    def emit(finish: Finish) -> None:
        sizes = zip(site.shape()[2:], site.out_shape[2:], found.kernel, strict=True)
        is_tiled = found.kernel == found.strides and set(found.dilations) == {1} and set(found.begins) == {0}
        if is_tiled and site.attribute("group", 1) == 1 and all(given * taps == made for given, made, taps in sizes):
            return _side_by_side(site, operands, found, finish)
        parts = _contributions(site, operands, product(found.kernel))
        image = parts.permute([*range(parts.rank - 2), parts.rank - 1])
        axes = [
            axis._replace(step=Fixed(axis.step), tap_stride=parts.strides[-2] * product(found.kernel[index + 1 :]))
            for index, axis in enumerate(window_axes(image, found, site.out_shape[2:]))
        ]
        emit_channelwise(site, window_rows(image, axes), None, operands.result(), finish)

    return Anchor(emit)
