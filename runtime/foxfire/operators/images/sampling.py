"""Operators that read an image between its pixels: GridSample, RoiAlign and DeformConv."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from foxfire.dtypes import Array
from foxfire.graph.symbolic import product
from foxfire.limits import check_tensor_size
from foxfire.operators.kit.arrays import along, check_choice, full, in_float32, ints, invalid_value, mismatch, widen
from foxfire.operators.kit.axes import first_axis_of_all
from foxfire.operators.kit.checks import check_positive, check_range, check_rank, check_shape
from foxfire.operators.kit.shapes import ShapeSite
from foxfire.operators.kit.windows import WindowAttributes, slide, window_counts
from foxfire.operators.layers.convolution import conv_cost, filters_shape
from foxfire.operators.numeric.linalg import matmul
from foxfire.operators.record import MICROSOFT, operator
from foxfire.operators.traits import Role, Trait

# Along one axis, the pixels that each position is made of, and their weights. Padding of zeros is pixel -1.
Taps: TypeAlias = list[tuple[Array, Array]]

FAR = 2.0**40  # Outside any image, and safe to convert to an integer.
_CUBIC = -0.75
_SAMPLES_AT_ONCE = 1 << 21


def _taps(position: Array, size: int, mode: str = "linear", padding: str = "zeros", align_corners: int = 0) -> Taps:
    position = np.fmin(np.fmax(position, -FAR), FAR)
    first = np.rint(position) if mode == "nearest" else np.floor(position)
    taps = []
    for offset, weight in tap_weights(position - first, mode).items():
        index = first.astype(np.int64) + offset
        if padding == "reflection":
            period = max(2 * (size - 1), 1) if align_corners else 2 * size
            index %= period
            index = np.minimum(index, period - index - (not align_corners))
        inside = np.clip(index, 0, size - 1)
        is_read = (inside == index) | (padding != "zeros")
        taps.append((np.where(is_read, inside, -1), weight * is_read))
    return taps


def tap_weights(t: Any, mode: str) -> dict[int, Any]:
    """By offset from the pixel that a position lies `t` beyond. `t` is an array, or a formula of the compiler's."""
    if mode == "nearest":
        return {0: t * 0 + 1}
    if mode == "linear":
        return {0: 1 - t, 1: t}
    return {-1: _CUBIC * t * ((1 - t) * (1 - t)), 0: _near(t), 1: _near(1 - t), 2: _CUBIC * (1 - t) * (t * t)}


def _near(t: Any) -> Any:
    """The cubic convolution weight of a pixel at a distance of at most 1."""
    return ((_CUBIC + 2) * t - (_CUBIC + 3)) * t * t + 1


def _pixels(x: Array) -> Array:
    """A row of channels for each pixel of each image."""
    if 0 in x.shape[2:]:
        raise mismatch(f"cannot sample an empty image of shape {list(x.shape)}")
    return np.ascontiguousarray(np.moveaxis(x, 1, -1)).reshape(len(x) * math.prod(x.shape[2:]), x.shape[1])


def _corners(pixels: Array, sizes: Sequence[int], images: Array, axes: Sequence[Taps]) -> Iterator[Array]:
    """The terms [..., channel] whose sum is the interpolated value."""
    for corner in itertools.product(*axes):
        rows, weight, is_padding = images, np.ones((), corner[0][1].dtype), np.zeros((), bool)
        for size, (index, factor) in zip(sizes, corner, strict=True):
            rows, weight = rows * size + np.maximum(index, 0), weight * factor
            is_padding = is_padding | (index < 0)
        taken = pixels.take(rows, 0)
        if taken.dtype.kind in "fc":  # A weight of zero would not hide a NaN.
            taken[np.broadcast_to(is_padding, rows.shape)] = 0
        yield taken * weight[..., None]


def grid_sample(
    x: Array, grid: Array, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Array:
    mode = mode.removeprefix("bi")  # Opset 16 has bilinear and bicubic.
    check_choice("mode", mode, ("linear", "nearest", "cubic"))
    check_choice("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    if x.ndim < 3:
        raise mismatch(f"X must have a batch, channels and a spatial axis, got shape {list(x.shape)}")
    check_shape("grid", grid, len(x), *[None] * (x.ndim - 2), x.ndim - 2)
    check_tensor_size((x.shape[1], *grid.shape[:-1]), max(x.itemsize, 4))
    axes = []
    for size, unit in zip(x.shape[2:], np.moveaxis(widen(grid), -1, 0)[::-1], strict=True):
        position = (unit + 1) / 2 * (size - 1) if align_corners else ((unit + 1) * size - 1) / 2
        axes.append(_taps(position, size, mode, padding_mode, align_corners))
    if mode == "nearest":  # Weights of 0 and 1 in a type that keeps integers and strings exact.
        axes = [[(index, weight.astype(bool))] for ((index, weight),) in axes]
    terms = _corners(_pixels(widen(x)), x.shape[2:], along(np.arange(len(x)), 0, x.ndim - 1), axes)
    return np.moveaxis(sum(terms, next(terms)), -1, 1).astype(x.dtype, order="C")


def _grid_sample_shape(site: ShapeSite) -> None:
    shape = site.shape(0, min_rank=3)
    grid = site.shape(1, len(shape))
    site.equal(grid[-1], len(shape) - 2, "the grid's coordinates and the spatial axes")
    site.assume_nonnegative(product(shape[2:]) - 1, "the image is empty")
    site.output([site.equal(shape[0], grid[0], "the batch sizes"), shape[1], *grid[1:-1]])


operator("GridSample", kernels={16: grid_sample}, shape=_grid_sample_shape, batch_axes=first_axis_of_all)
operator("GridSample", MICROSOFT, kernels={1: grid_sample})


@in_float32
def affine_grid(theta: Array, size: Array, *, align_corners: int = 0) -> Array:
    dims = ints(size)
    if len(dims) not in (4, 5):
        raise mismatch(f"size must have 4 or 5 elements, got {dims}")
    batch, _, *sizes = dims
    check_shape("theta", theta, batch, len(sizes), len(sizes) + 1)
    check_tensor_size((max(batch, 1), *sizes, len(sizes) + 1), 8)
    centres = [np.linspace(-1, 1, n) * (1 if align_corners or not n else (n - 1) / n) for n in sizes]
    points = np.stack([*np.meshgrid(*centres, indexing="ij")[::-1], np.ones(sizes)], -1).reshape(-1, len(sizes) + 1)
    return (points @ theta.swapaxes(1, 2)).reshape(batch, *sizes, len(sizes)).astype(theta.dtype)


def _affine_grid_shape(site: ShapeSite) -> None:
    if site.is_dynamic(1):
        return
    image = [site.size(dim) for dim in site.contents(1)[2:]]
    site.expect(0, site.contents(1)[0], len(image), len(image) + 1)
    site.output([site.shape(0)[0], *image, len(image)])


operator("AffineGrid", kernels={20: affine_grid}, shape=_affine_grid_shape)


def _bin_taps(start: Array, step: Array, bins: int, samples: int, size: int) -> Taps:
    """Taps [region, bin, sample]. A sample within one pixel of the image takes the edge, and any other is 0."""
    start, step = start[:, None, None], step[:, None, None]
    position = start + np.arange(bins, dtype=step.dtype)[:, None] * step
    position = position + (np.arange(samples, dtype=step.dtype) + 0.5) * step / samples
    near = (position >= -1) & (position <= size)
    return [(index, weight * near) for index, weight in _taps(np.clip(position, 0, size - 1), size)]


@in_float32
def roi_align(
    x: Array,
    rois: Array,
    images: Array,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Array:
    check_choice("mode", mode, ("avg", "max"))
    check_choice("coordinate_transformation_mode", coordinate_transformation_mode, ("half_pixel", "output_half_pixel"))
    check_rank("X", x, 4)
    check_shape("rois", rois, None, 4)
    check_shape("batch_indices", images, len(rois))
    check_range("batch index", images, len(x))
    bins = check_positive("output_height", output_height), check_positive("output_width", output_width)
    y, pixels = full((len(rois), x.shape[1], *bins), 0, x.dtype), _pixels(x)
    shifted = coordinate_transformation_mode == "half_pixel"
    boxes = finite_boxes(rois[:, [1, 0, 3, 2]] * spatial_scale - 0.5 * shifted)
    extents = boxes[:, 2:] - boxes[:, :2]
    steps = (extents if shifted else np.maximum(extents, 1)) / np.array(bins, x.dtype)
    grids = np.full(steps.shape, sampling_ratio) if sampling_ratio > 0 else np.ceil(steps)
    # Regions that take the same number of samples in a bin are computed together.
    for grid in np.unique(grids[(grids > 0).all(1)], axis=0):
        group, samples = np.flatnonzero((grids == grid).all(1)), ints(grid)
        check_tensor_size((max(x.shape[1], 2), *bins, *samples), x.itemsize)
        at_once = max(1, _SAMPLES_AT_ONCE // math.prod((x.shape[1] or 1, *bins, *samples)))
        for chosen in np.split(group, range(at_once, len(group), at_once)):
            rows, columns = (
                _bin_taps(boxes[chosen, axis], steps[chosen, axis], bins[axis], samples[axis], x.shape[2 + axis])
                for axis in (0, 1)
            )
            rows = [(index[..., None, None], weight[..., None, None]) for index, weight in rows]
            columns = [(index[:, None, None], weight[:, None, None]) for index, weight in columns]
            terms = list(_corners(pixels, x.shape[2:], along(images[chosen], 0, 5), [rows, columns]))
            # The standard's maximum is over the four weighted terms, and not over their sum.
            pooled = sum(terms[1:], terms[0]).mean((2, 4), np.float64) if mode == "avg" else np.max(terms, (0, 3, 5))
            y[chosen] = np.moveaxis(pooled, -1, 1)
    return y


def finite_boxes(boxes: Array) -> Array:
    if not np.isfinite(boxes).all():
        raise invalid_value("a region of interest has a coordinate that is not finite")
    return boxes


def roi_align_unshifted(x: Array, rois: Array, images: Array, **attributes: Any) -> Array:
    return roi_align(x, rois, images, coordinate_transformation_mode="output_half_pixel", **attributes)


def roi_pool_shape(site: ShapeSite) -> None:
    size = site.attribute("pooled_shape") or [site.attribute("output_height", 1), site.attribute("output_width", 1)]
    site.expect(1, None, 4 if site.node.op_type == "RoiAlign" else 5)
    site.expect(2, site.shape(1)[0])
    site.assume_nonnegative(product(site.shape(0)[2:]) - 1, "the image is empty")
    site.output([site.shape(1)[0], site.shape(0, 4)[1], *map(site.size, size)])


operator("RoiAlign", kernels={10: roi_align_unshifted, 16: roi_align}, shape=roi_pool_shape)


@in_float32
def deform_conv(
    x: Array,
    w: Array,
    offset: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    window: WindowAttributes,
    group: int = 1,
    offset_group: int = 1,
) -> Array:
    axes = slide(window, x.shape[2:], window.kernel_shape or w.shape[2:])
    (batch, channels), rank = x.shape[:2], len(axes)
    if min(group, offset_group) < 1 or channels % group or len(w) % group or channels % offset_group:
        raise mismatch(f"{channels} channels and {len(w)} filters do not form {group} and {offset_group} groups")
    kernels, counts = [axis.kernel for axis in axes], [axis.count for axis in axes]
    cells, places, images = math.prod(kernels), math.prod(counts), batch * offset_group
    check_shape("W", w, None, channels // group, *kernels)
    check_shape("offset", offset, batch, offset_group * cells * rank, *counts)
    check_shape("mask", mask, batch, offset_group * cells, *counts)
    check_shape("B", bias, len(w))
    check_tensor_size((batch, channels, cells, places), x.itemsize)
    offsets = offset.reshape(images, cells, rank, places)
    cell_at, place_at = np.indices(kernels).reshape(rank, cells, 1), np.indices(counts).reshape(rank, places)
    taps = []
    for i, axis in enumerate(axes):
        regular = cell_at[i] * axis.dilation + place_at[i] * axis.stride - axis.before
        taps.append(_taps(regular.astype(x.dtype) + offsets[:, :, i], axis.size))
    pixels = _pixels(x.reshape(images, channels // offset_group, *x.shape[2:]))
    terms = _corners(pixels, x.shape[2:], along(np.arange(images), 0, 3), taps)
    sampled = sum(terms, next(terms))
    if mask is not None:
        sampled *= mask.reshape(images, cells, places, 1)
    depth = channels // group * cells
    y = matmul(
        w.reshape(group, len(w) // group, depth), np.moveaxis(sampled, -1, 1).reshape(batch, group, depth, places)
    )
    y = y.reshape(batch, len(w), *counts)
    return y if bias is None else y + along(bias, 1, y.ndim)


def _deform_conv_shape(site: ShapeSite) -> None:
    (filters, depth, *kernel), (batch, channels, *image) = filters_shape(site, 1), site.shape(0)
    group, offset_group = site.attribute("group", 1), site.attribute("offset_group", 1)
    site.divide(filters, group, "the number of filters")
    site.divide(
        site.equal(channels, depth * group, "the input's and the weights' channels"), offset_group, "the channels"
    )
    counts, taps = window_counts(site, tuple(image), tuple(kernel)), offset_group * product(kernel)
    site.expect(2, batch, taps * len(image), *counts)
    site.expect(3, filters)
    site.expect(4, batch, taps, *counts)
    site.output([batch, filters, *counts])


operator(
    "DeformConv",
    kernels={19: deform_conv},
    attributes={"window": WindowAttributes},
    inputs=(Role.DATA, Role.WEIGHTS, Role.DATA, Role.BIAS),
    traits=Trait.PRODUCT | Trait.WINDOW,
    shape=_deform_conv_shape,
    cost=conv_cost,
)
