"""Convolutions, which give their results with the channels last: dense or grouped, depthwise, and transposed."""

from foxfire.backends.cuda.codegen.convolution import WindowRows, depthwise, overlap_and_add
from foxfire.backends.cuda.codegen.product import LEAST_SIDE, MatrixRows
from foxfire.backends.cuda.lowering.products import arranged, emit_product, weights_of
from foxfire.backends.cuda.lowering.site import CudaSite, lowers
from foxfire.compiler.ir.buffers import typical
from foxfire.compiler.ir.terms import Term, load, source
from foxfire.compiler.ir.views import View
from foxfire.compiler.lower.site import Anchor, Finish
from foxfire.compiler.lower.windows import by_group, channels_last, fixed_window, last_order
from foxfire.graph.symbolic import product
from foxfire.operators.kit.parameters import Window


def _finished(site: CudaSite, finish: Finish) -> tuple[Term, View]:
    result, rank = source("float32"), len(site.out_shape)
    if site.has(2):
        result += load(site.view(2).pad_rank(after=rank - 2)).widened()
    return finish(result, last_order(rank))


def _groups_last(view: View, groups: int) -> View:
    """From [batch, channel, *spatial] to [batch, *spatial, group, channel]."""
    return channels_last(view).split(view.rank - 1, groups, view.shape[1] // groups)


def _depthwise(site: CudaSite, found: Window, weights: View, groups: int, finish: Finish) -> None:
    emitter, order = site.emitter, [*range(1, weights.rank), 0]
    image = _groups_last(emitter.along(site.view(), 1, site.dtype()), groups)
    by_tap = emitter.dense(weights, order).permute(order)
    by_tap = emitter.reshape(by_tap, (product(found.kernel), groups, weights.shape[0] // groups))
    term, out = arranged(*_finished(site, finish), lambda view: _groups_last(view, groups))
    emitter.launch(depthwise(image, found, by_tap, term, out), out)


def _as_product(site: CudaSite, found: Window, weights: View, groups: int, finish: Finish) -> None:
    emitter, image, channels = site.emitter, site.view(), site.shape()[1] // groups
    by_tap = typical(channels) >= LEAST_SIDE
    image = by_group(emitter.along(image, 1, image.dtype) if by_tap else image, groups)
    rows = WindowRows(image, found, site.out_shape[2:], by_tap)
    order = last_order(weights.rank) if rows.has_channels_last else list(range(weights.rank))
    shape = groups, weights.shape[0] // groups, product(found.kernel) * channels
    filters = emitter.reshape(emitter.dense(weights, order).permute(order), shape).permute((0, 2, 1))
    term, out = arranged(*_finished(site, finish), lambda view: by_group(view, groups))
    is_pointwise = {*found.kernel, *found.strides} == {1} and {*found.begins, *found.ends} == {0}
    left = MatrixRows(image, 1) if is_pointwise else rows
    emit_product(site, left, filters, term, out, run=channels if by_tap else None)


@lowers("Conv", "float32 and float16")
def conv(site: CudaSite) -> Anchor:
    weights, found, groups = weights_of(site), fixed_window(site), site.attribute("group", 1)
    emit = _depthwise if groups > 1 and site.shape()[1] == groups else _as_product
    return Anchor(lambda finish: emit(site, found, weights(), groups, finish))


@lowers("ConvTranspose", "float32 and float16")
def conv_transpose(site: CudaSite) -> Anchor:
    """A product gives what each pixel adds through each tap, and a second step adds up what falls on each output."""
    weights, found, groups = weights_of(site), fixed_window(site), site.attribute("group", 1)

    def emit(finish: Finish) -> None:
        emitter, given, taps = site.emitter, weights(), product(found.kernel)
        image, filters = by_group(site.view(), groups), site.out_shape[1] // groups
        order, columns = [*range(2, given.rank), 1, 0], taps * filters
        right = emitter.reshape(emitter.dense(given, order).permute(order), (columns, groups, image.shape[-1]))
        parts = View.fresh("float32", (*image.shape[:-1], columns))
        emit_product(site, MatrixRows(image, 1), right.permute((1, 2, 0)), source("float32"), parts)
        last = parts.rank - 1
        by_tap = parts.split(last, taps, filters).permute([*range(1, last), 0, last + 1, last])
        term, out = arranged(*_finished(site, finish), lambda view: _groups_last(view, groups))
        emitter.launch(overlap_and_add(by_tap, found, term, out), out)

    return Anchor(emit)
