"""Rules for convolutions, pools and other operators on images."""

import math
from fractions import Fraction

import numpy as np

from foxfire.graph.shapes.elementwise import require_scalars
from foxfire.graph.shapes.facts import Shape
from foxfire.graph.shapes.parameters import Window
from foxfire.graph.shapes.site import Site, UnknownError, rule, static
from foxfire.graph.symbolic import Dim, ceil_div, maximum, minimum, product


def _given_window(site: Site, kernel: Shape) -> Window:
    """The window as the attributes give it, before `auto_pad`."""
    rank = len(kernel)
    strides, dilations = (tuple(site.attribute(name) or [1] * rank) for name in ("strides", "dilations"))
    pads = tuple(site.attribute("pads") or [0] * 2 * rank)
    if (len(strides), len(dilations), len(pads)) != (rank, rank, 2 * rank):
        site.refuse(f"strides, dilations and pads do not fit {rank} spatial axes")
    mode = _auto_pad(site)
    if min(strides + dilations) < 1 or min(pads) < 0 or (mode != "NOTSET" and any(pads)):
        raise UnknownError
    for size in kernel:
        site.require_nonnegative(size - 1, "the kernel is empty")
    return Window(kernel, strides, dilations, pads[:rank], pads[rank:])


def _auto_pad(site: Site) -> str:
    mode = site.attribute("auto_pad") or "NOTSET"
    if mode not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise UnknownError
    return mode


def slide(site: Site, image: Shape, kernel: Shape) -> Shape:
    """The number of window positions along each axis."""
    window, mode, ceil = _given_window(site, kernel), _auto_pad(site), site.attribute("ceil_mode", 0)
    axes = []
    for size, taps, stride, dilation, begin, end in zip(image, *window, strict=True):
        reach = (taps - 1) * dilation + 1
        if mode.startswith("SAME"):
            site.assume_nonnegative(size - 1, "the image is empty")
            count = ceil_div(size, stride)
            total = maximum((count - 1) * stride + reach - size, 0)
            begin = (total + (mode == "SAME_LOWER")) // 2
            end = total - begin
        else:
            spare = size + begin + end - reach + (stride - 1 if ceil and mode == "NOTSET" else 0)
            message = "a window of {} does not fit an axis of {} with its padding"
            site.assume_nonnegative(spare, message, reach, size)
            count = spare // stride + 1
            if isinstance(count, int) and count < 1:
                raise UnknownError
            if ceil and mode == "NOTSET":  # The last window may not start in the padding.
                site.assume_nonnegative(minimum(reach - 1 - end, size - 1), message, reach, size)
                count = minimum(count, ceil_div(size + begin, stride))
        axes.append((count, begin, end))
    counts, begins, ends = zip(*axes, strict=True)
    site.parameters["window"] = window._replace(begins=begins, ends=ends)
    return counts


def _filter(site: Site, index: int) -> Shape:
    weights = site.shape(index, len(site.shape(0, min_rank=3)))
    if given := site.attribute("kernel_shape"):
        site.equal_shapes(tuple(given), weights[2:], "kernel_shape and the weights' shape")
    return weights


@rule("Conv ConvInteger QLinearConv")
@rule("FusedConv", "com.microsoft")
def conv(site: Site) -> None:
    weights_at, bias_at = {"QLinearConv": (3, 8), "ConvInteger": (1, 4)}.get(site.node.op_type, (1, 2))
    (filters, depth, *kernel), group = _filter(site, weights_at), site.attribute("group", 1)
    batch, channels, *image = site.shape(0)
    site.divide(filters, group, "the number of filters")
    site.equal(channels, depth * group, "the input's and the weights' channels")
    if site.has(bias_at):
        site.equal_shapes(site.shape(bias_at), (filters,), "the bias's size and the number of filters")
    if site.node.op_type in ("ConvInteger", "QLinearConv"):
        require_scalars(site, *((2,) if weights_at == 1 else (1, 2, 6, 7)))
        for index in filter(site.has, (3,) if weights_at == 1 else (4, 5)):
            site.broadcast_to((product(site.shape(index)),), (filters,))
    dtype = site.info(0).dtype if site.node.domain else None
    shape = (batch, filters, *slide(site, tuple(image), tuple(kernel)))
    if site.node.op_type == "FusedConv" and site.has(3):
        site.equal_shapes(site.shape(3), shape, "the addend's and the result's shapes")
    site.output(shape, dtype=dtype)


@rule("ConvTranspose")
def conv_transpose(site: Site) -> None:
    (depth, filters, *kernel), group = _filter(site, 1), site.attribute("group", 1)
    batch, channels, *image = site.shape(0)
    site.divide(site.equal(channels, depth, "the input's and the weights' channels"), group, "the channels")
    if site.has(2):
        site.equal_shapes(site.shape(2), (filters * group,), "the bias's size and the number of filters")
    window, mode, rank = _given_window(site, tuple(kernel)), _auto_pad(site), len(image)
    extras = site.attribute("output_padding") or [0] * rank
    wanted = (site.attribute("output_shape") or [None] * rank)[-rank:]
    axes = []
    for size, extra, count, taps, stride, dilation, begin, end in zip(image, extras, wanted, *window, strict=True):
        site.assume_nonnegative(minimum(size - 1, extra), "the image is empty, or output_padding is negative")
        full = (size - 1) * stride + (taps - 1) * dilation + 1 + extra
        if count is None and not mode.startswith("SAME"):
            count = full - begin - end
        else:
            count = size * stride if count is None else count
            begin = (maximum(full - count, 0) + (mode != "SAME_UPPER")) // 2
            end = full - count - begin
        axes.append((site.size(count), begin, end))
    counts, begins, ends = zip(*axes, strict=True)
    site.parameters["window"] = window._replace(begins=begins, ends=ends)
    site.output([batch, filters * group, *counts])


@rule("MaxPool AveragePool LpPool")
def pool(site: Site) -> None:
    kernel = tuple(site.attribute("kernel_shape"))
    shape = site.shape(0, len(kernel) + 2)
    result = shape[:2] + slide(site, shape[2:], kernel)
    site.output(result)
    site.output(result)


@rule("GlobalAveragePool GlobalMaxPool GlobalLpPool")
def global_pool(site: Site) -> None:
    shape = site.shape(0, min_rank=2)
    ones, zeros = (1,) * len(shape[2:]), (0,) * len(shape[2:])
    site.assume_nonnegative(product(shape[2:]) - 1, "the image is empty")
    site.parameters.update(window=Window(shape[2:], ones, ones, zeros, zeros), axes=tuple(range(2, len(shape))))
    site.output(shape[:2] + ones)


def _scaled(site: Site, size: Dim, scale: float) -> Dim | None:
    """The kernel multiplies in float32. For a size that is not known, that product must be exact."""
    if not 0 < scale < math.inf:
        raise UnknownError
    if scale == 1:
        return size
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(scale))
    ratio = Fraction(scale)
    if ratio.denominator > 256:
        return None
    site.assume_nonnegative(2**24 - size * ratio.numerator, "an axis of {} is too long to scale exactly", size)
    return size * ratio.numerator // ratio.denominator


@rule("Resize Upsample")
def resize(site: Site) -> None:
    shape = site.shape(0)
    axes = site.axes(site.attribute("axes") or range(len(shape)), len(shape))
    sizes = list[Dim | None]([None] * len(axes))
    scaled: set[int] = set()  # A scale of 1.2 moves the samples of an axis of 3, though its length stays.
    if site.has(3) and site.info(3).shape != (0,):
        if not site.is_dynamic(3) and site.attribute("keep_aspect_ratio_policy", "stretch") == "stretch":
            sizes = list(map(site.size, site.contents(3)))
    else:
        scales = site.attribute("scales", site.constant(1 if site.opset < 11 else 2))
        if scales is not None:
            sizes = [_scaled(site, shape[axis], float(scale)) for axis, scale in zip(axes, scales, strict=True)]
            scaled = {axis for axis, scale in zip(axes, scales, strict=True) if scale != 1}
    result = list[Dim | None](shape)
    for axis, size in zip(axes, sizes, strict=True):
        result[axis] = size
        if size is not None and size != shape[axis]:
            site.assume_nonnegative(minimum(shape[axis], size) - 1, "cannot resize {} to {}", shape[axis], size)
    site.parameters["axes"] = tuple(axis for axis, dim in enumerate(shape) if axis in scaled or result[axis] != dim)
    site.output(result)


@rule("GridSample")
def grid_sample(site: Site) -> None:
    shape = site.shape(0, min_rank=3)
    grid = site.shape(1, len(shape))
    site.equal(grid[-1], len(shape) - 2, "the grid's coordinates and the spatial axes")
    site.assume_nonnegative(product(shape[2:]) - 1, "the image is empty")
    site.output([site.equal(shape[0], grid[0], "the batch sizes"), shape[1], *grid[1:-1]])


@rule("AffineGrid")
def affine_grid(site: Site) -> None:
    if site.is_dynamic(1):
        return
    image = [site.size(dim) for dim in site.contents(1)[2:]]
    site.expect(0, site.contents(1)[0], len(image), len(image) + 1)
    site.output([site.shape(0)[0], *image, len(image)])


@rule("RoiAlign MaxRoiPool")
def roi_pool(site: Site) -> None:
    size = site.attribute("pooled_shape") or [site.attribute("output_height", 1), site.attribute("output_width", 1)]
    site.expect(1, None, 4 if site.node.op_type == "RoiAlign" else 5)
    site.expect(2, site.shape(1)[0])
    site.assume_nonnegative(product(site.shape(0)[2:]) - 1, "the image is empty")
    site.output([site.shape(1)[0], site.shape(0, 4)[1], *map(site.size, size)])


@rule("DeformConv")
def deform_conv(site: Site) -> None:
    (filters, depth, *kernel), (batch, channels, *image) = _filter(site, 1), site.shape(0)
    group, offset_group = site.attribute("group", 1), site.attribute("offset_group", 1)
    site.divide(filters, group, "the number of filters")
    site.divide(
        site.equal(channels, depth * group, "the input's and the weights' channels"), offset_group, "the channels"
    )
    counts, taps = slide(site, tuple(image), tuple(kernel)), offset_group * product(kernel)
    site.expect(2, batch, taps * len(image), *counts)
    site.expect(3, filters)
    site.expect(4, batch, taps, *counts)
    site.output([batch, filters, *counts])


@rule("MaxUnpool")
def max_unpool(site: Site) -> None:
    site.output_of_rank(len(site.shape(0)))


@rule("Col2Im")
def col2im(site: Site) -> None:
    (batch, columns, blocks), image = site.shape(0, 3), tuple(map(site.size, site.contents(1)))
    block = static(site.contents(2))
    site.equal(blocks, product(slide(site, image, block)), "the numbers of blocks given and needed")
    site.output([batch, site.divide(columns, math.prod(block), "the columns"), *image])


@rule("Crop")
def crop(site: Site) -> None:
    (batch, channels, height, width), (left, top, right, bottom) = site.shape(0, 4), site.attribute("border")
    rows, columns = map(site.size, site.attribute("scale") or (height - top - bottom, width - left - right))
    for spare in (left, top, right, bottom, height - top - rows, width - left - columns):
        site.require_nonnegative(spare, "the border does not fit an image of {} by {}", height, width)
    site.output((batch, channels, rows, columns), dtype=site.info(0).dtype)
