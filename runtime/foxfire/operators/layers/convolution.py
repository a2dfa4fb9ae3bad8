"""Convolution, its transpose, and Col2Im."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from foxfire.dtypes import Array
from foxfire.graph.symbolic import product
from foxfire.limits import check_tensor_size
from foxfire.operators.kit.arrays import along, full, in_float32, index_on, ints, mismatch, zero_of
from foxfire.operators.kit.axes import first_axis
from foxfire.operators.kit.costs import CostSite
from foxfire.operators.kit.facts import Shape
from foxfire.operators.kit.gradients import GradientSite, attribute, dimension, op
from foxfire.operators.kit.patches import inside, padded, patches, taps
from foxfire.operators.kit.shapes import ShapeSite, require_scalars, static
from foxfire.operators.kit.windows import Axis, Ints, WindowAttributes, publish_window, slide, window_counts, window_of
from foxfire.operators.numeric.linalg import matmul
from foxfire.operators.record import operator
from foxfire.operators.traits import QUANTIZED_RESULT, Role, Trait

# A convolution copies about this many elements of its windows at a time, or one row of them if that is more.
_PATCH_ELEMENTS = 1 << 20


def _check_filters(x: Array, w: Array, kernel_shape: Ints, group: int, channels: int) -> None:
    if x.ndim < 3 or w.ndim != x.ndim or group < 1 or w.shape[0] % group or x.shape[1] != channels:
        raise mismatch(f"filters {list(w.shape)} with group {group} do not fit an input of shape {list(x.shape)}")
    if kernel_shape and tuple(kernel_shape) != w.shape[2:]:
        raise mismatch(f"kernel_shape {list(kernel_shape)} is not that of filters {list(w.shape)}")


def _add_bias(y: Array, bias: Array | None) -> Array:
    if bias is not None:
        if bias.size != y.shape[1]:
            raise mismatch(f"expected a bias of {y.shape[1]} elements, got shape {list(bias.shape)}")
        y += along(bias, 1, y.ndim)
    return y


@in_float32
def conv(x: Array, w: Array, bias: Array | None = None, *, window: WindowAttributes, group: int = 1) -> Array:
    """For each group, the matrix of filters times the matrix that has a column for each window."""
    _check_filters(x, w, window.kernel_shape, group, math.prod(w.shape[1:2]) * group)
    axes = slide(window, x.shape[2:], w.shape[2:])
    shape = (len(x), len(w), *(axis.count for axis in axes))
    if not x.size or 0 in shape:
        return _add_bias(full(shape, 0, x.dtype), bias)
    check_tensor_size(shape, x.itemsize)
    depth, rows, row = math.prod(w.shape[1:]), shape[2], math.prod(shape[3:])
    filters = np.ascontiguousarray(w).reshape(group, -1, depth)
    windows = patches(padded(x, axes, 0), axes)
    y = np.empty((len(x), group, len(w) // group, rows * row), x.dtype)
    check_tensor_size((group, depth, row), x.itemsize)
    band = max(1, _PATCH_ELEMENTS // (group * depth * row))
    images = max(1, band // rows)
    for image in range(0, len(x), images):
        for top in range(0, rows, band):
            block = windows[image : image + images][index_on(windows.ndim - x.ndim + 2, slice(top, top + band))]
            columns = np.ascontiguousarray(block).reshape(len(block), group, depth, -1)
            np.matmul(filters, columns, out=y[image : image + images, ..., top * row : (top + band) * row])
    return _add_bias(y.reshape(shape), bias)


def filters_shape(site: ShapeSite, index: int) -> Shape:
    weights = site.shape(index, len(site.shape(0, min_rank=3)))
    if given := site.attribute("kernel_shape"):
        site.equal_shapes(tuple(given), weights[2:], "kernel_shape and the weights' shape")
    return weights


def convolved_shape(site: ShapeSite) -> Shape:
    filters, depth, *kernel = filters_shape(site, site.position(Role.WEIGHTS))
    (batch, channels, *image), group = site.shape(0), site.attribute("group", 1)
    site.divide(filters, group, "the number of filters")
    site.equal(channels, depth * group, "the input's and the weights' channels")
    for index in site.given(Role.BIAS):
        site.equal_shapes(site.shape(index), (filters,), "the bias's size and the number of filters")
    require_scalars(site, *site.given(Role.DATA_SCALE, Role.DATA_ZERO, *QUANTIZED_RESULT))
    for index in site.given(Role.WEIGHT_SCALE, Role.WEIGHT_ZERO):
        site.broadcast_to((product(site.shape(index)),), (filters,))
    return batch, filters, *window_counts(site, tuple(image), tuple(kernel))


def conv_shape(site: ShapeSite) -> None:
    site.output(convolved_shape(site))


def conv_cost(site: CostSite) -> int:
    return math.prod(site.result) * math.prod(site.weights[1:])


class GradientWindow:
    """A sliding window over `rank` axes. Sizes are tensors, since they may be known only in the run."""

    def __init__(self, site: GradientSite, rank: int, kernel: ir.Value | Sequence[int]) -> None:
        self.axes = list(range(2, 2 + rank))
        window = WindowAttributes.of(site.node)
        self.strides, self.dilations, stated, _ = map(list, zip(*window.steps(rank), strict=True))
        self._sizes = op.Shape(site.x, start=2)
        last_start = op.Mul(op.Sub(op.Shape(site.y, start=2), 1), self.strides)
        reach = op.Add(last_start, op.Add(op.Mul(op.Sub(kernel, 1), self.dilations), 1))
        excess = op.Max(op.Sub(reach, self._sizes), 0)
        self._before = op.Div(op.Add(excess, window.odd_before), 2) if window.keeps_size else stated
        self._end = op.Add(self._sizes, self._before)
        self._after, self._unreached = op.Max(op.Sub(reach, self._end), 0), op.Max(op.Sub(self._end, reach), 0)

    def pad(self, x: ir.Value) -> ir.Value:
        """`x` with as much padding as the windows meet."""
        return op.Pad(x, op.Concat([0, 0], self._before, [0, 0], self._after, axis=0))

    def spread(self, dy: ir.Value, filters: ir.Value, group: int = 1) -> ir.Value:
        """Send each gradient back through the filters to the elements under its window."""
        reached = op.ConvTranspose(dy, filters, strides=self.strides, dilations=self.dilations, group=group)
        padded = op.Pad(reached, op.Concat([0] * (len(self.axes) + 4), self._unreached, axis=0))
        return op.Slice(padded, self._before, self._end, self.axes)


def _convolution_gradient(site: GradientSite) -> list[ir.Value]:
    x, filters, dy, group = site.x, site.inputs[1], site.dy, attribute(site.node, "group", 1)
    kernel = op.Shape(filters, start=2)
    window = GradientWindow(site, site.rank(filters) - 2, kernel)
    swap = [1, 0, *window.axes]
    # The filters' gradient is a convolution of x by dy, in which the batch and the channels change places.
    padded = window.pad(x)
    sizes, batch, channels = op.Shape(padded, start=2), dimension(x, 0), dimension(filters, 1)
    grouped = op.Reshape(padded, op.Concat(batch, [group], channels, sizes, axis=0), allowzero=1)
    swapped = op.Transpose(grouped, perm=[2, 1, 0, *(axis + 1 for axis in window.axes)])
    images = op.Reshape(swapped, op.Concat(channels, op.Mul(batch, group), sizes, axis=0), allowzero=1)
    taps = op.Conv(images, op.Transpose(dy, perm=swap), strides=window.dilations, dilations=window.strides, group=group)
    return [
        window.spread(dy, filters, group),
        op.Transpose(op.Slice(taps, [0] * len(window.axes), kernel, window.axes), perm=swap),
        op.ReduceSum(dy, [0, *window.axes], keepdims=0),
    ]


operator(
    "Conv",
    kernels={1: conv},
    attributes={"window": WindowAttributes},
    inputs=(Role.DATA, Role.WEIGHTS, Role.BIAS),
    traits=Trait.PRODUCT | Trait.WINDOW | Trait.QUANTIZABLE,
    shape=conv_shape,
    batch_axes=first_axis,
    channel_axis=lambda node, index, rank: 0,
    cost=conv_cost,
    gradient=_convolution_gradient,
)


def _overlap_add(columns: Array, axes: Sequence[Axis[int]]) -> Array:
    """The adjoint of taking windows: sum [batch, channel, *kernel, *positions] into [batch, channel, *sizes]."""
    dims = [max(axis.reach, axis.before + axis.size) for axis in axes]
    y = full((*columns.shape[:2], *dims), zero_of(columns.dtype), columns.dtype)
    for offsets, tap in taps(axes) if columns.size else ():
        y[(..., *tap)] += columns[:, :, *offsets]  # type: ignore[arg-type]
    return y[inside(axes)]


@in_float32
def conv_transpose(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    window: WindowAttributes,
    group: int = 1,
    output_padding: Ints = None,
    output_shape: Ints = None,
) -> Array:
    _check_filters(x, w, window.kernel_shape, group, len(w))
    axes = window.transposed(x.shape[2:], w.shape[2:], output_padding, output_shape)
    if any(axis.size < 0 for axis in axes):
        raise mismatch(f"pads {list(window.pads or ())} remove more than a whole dimension")
    filters = w.reshape(group, len(w) // group, math.prod(w.shape[1:])).swapaxes(1, 2)
    columns = matmul(filters, x.reshape(len(x), group, len(w) // group, math.prod(x.shape[2:])))
    return _add_bias(_overlap_add(columns.reshape(len(x), group * w.shape[1], *w.shape[2:], *x.shape[2:]), axes), bias)


def _conv_transpose_shape(site: ShapeSite) -> None:
    (depth, filters, *kernel), group = filters_shape(site, 1), site.attribute("group", 1)
    batch, channels, *image = site.shape(0)
    site.divide(site.equal(channels, depth, "the input's and the weights' channels"), group, "the channels")
    if site.has(2):
        site.equal_shapes(site.shape(2), (filters * group,), "the bias's size and the number of filters")
    window = window_of(site, tuple(kernel))
    axes = window.transposed(image, kernel, site.attribute("output_padding"), site.attribute("output_shape"))
    for size in image:
        site.assume_nonnegative(size - 1, "the image is empty")
    publish_window(site, axes)
    site.output([batch, filters * group, *(site.size(axis.size) for axis in axes)])


def _conv_transpose_cost(site: CostSite) -> int:
    return math.prod(site.shape(0)) * math.prod(site.weights[1:])


operator(
    "ConvTranspose",
    kernels={1: conv_transpose},
    attributes={"window": WindowAttributes},
    inputs=(Role.DATA, Role.WEIGHTS, Role.BIAS),
    traits=Trait.PRODUCT | Trait.WINDOW | Trait.QUANTIZABLE,
    shape=_conv_transpose_shape,
    batch_axes=first_axis,
    channel_axis=lambda node, index, rank: 1 if node.attributes.get_int("group", 1) == 1 else None,
    cost=_conv_transpose_cost,
)


@in_float32
def col2im(x: Array, image_shape: Array, block_shape: Array, *, window: WindowAttributes) -> Array:
    block = ints(block_shape)
    axes = slide(window, ints(image_shape), block)
    counts = [axis.count for axis in axes]
    if x.ndim != 3 or x.shape[1] % math.prod(block) or x.shape[2] != math.prod(counts):
        raise mismatch(f"shape {list(x.shape)} does not hold {counts} blocks of {block}")
    return _overlap_add(x.reshape(len(x), x.shape[1] // math.prod(block), *block, *counts), axes)


def _col2im_shape(site: ShapeSite) -> None:
    (batch, columns, blocks), image = site.shape(0, 3), tuple(map(site.size, site.contents(1)))
    block = static(site.contents(2))
    site.equal(blocks, product(window_counts(site, image, block)), "the numbers of blocks given and needed")
    site.output([batch, site.divide(columns, math.prod(block), "the columns"), *image])


operator(
    "Col2Im", kernels={18: col2im}, attributes={"window": WindowAttributes}, shape=_col2im_shape, batch_axes=first_axis
)
