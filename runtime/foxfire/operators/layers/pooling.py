"""Pools over sliding windows and over whole images."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from foxfire.dtypes import Array
from foxfire.graph.symbolic import product
from foxfire.limits import check_tensor_size
from foxfire.operators.kit.arrays import along, check_indices, full, in_float32, index_on, ints, lowest, mismatch
from foxfire.operators.kit.axes import AxesSite, Flow, first_axis
from foxfire.operators.kit.gradients import GradientSite, add_at, attribute, op, shaped_like
from foxfire.operators.kit.parameters import Window
from foxfire.operators.kit.patches import padded, patches
from foxfire.operators.kit.shapes import ShapeSite
from foxfire.operators.kit.sums import accumulator, mean_along, sum_along
from foxfire.operators.kit.windows import Axis, Ints, WindowAttributes, per_axis, slide, window_counts
from foxfire.operators.layers.convolution import GradientWindow
from foxfire.operators.numeric.reductions import mean_gradient
from foxfire.operators.record import operator
from foxfire.operators.traits import Trait

_ELEMENTS_AT_ONCE = 1 << 20

_slide = functools.partial(slide, may_overhang=True)


def _pool(function: np.ufunc, x: Array, axes: Sequence[Axis[int]], fill: Any) -> Array:
    """Reduce each window. A box separates into its axes, which takes a sum of steps and not a product."""
    if not x.size:
        return full((*x.shape[:2], *(axis.count for axis in axes)), fill, x.dtype)
    for position, axis in enumerate(axes, 2):
        x = _pool_along(function, x, position, axis, fill)
    return x


def _pool_along(function: np.ufunc, x: Array, position: int, axis: Axis[int], fill: Any) -> Array:
    wide = accumulator(x.dtype, min(axis.kernel, axis.size)) if function is np.add else x.dtype
    if axis.reach > 2 * axis.size + 8:  # Most of what the windows span is padding, which is never made.
        lines = x.swapaxes(position, -1)
        y = full((*lines.shape[:-1], axis.count), fill, x.dtype)
        for windows, places, real in _places_inside(axis, x.size // axis.size):
            y[..., windows] = function.reduce(lines[..., places], -1, wide, where=real, initial=fill)
        return y.swapaxes(position, -1)
    untouched = [Axis(size, 1, 1, 1, 0, 0, size) for size in x.shape[position + 1 :]]
    x = padded(x, [axis, *untouched], fill)
    if axis.kernel > max(axis.count, 8) or wide != x.dtype:  # Long windows: NumPy's own loop runs along them.
        y = function.reduce(patches(x.swapaxes(position, -1), [axis]), -2, wide)
        return y.swapaxes(position, -1).astype(x.dtype, copy=False)
    return functools.reduce(function, (x[index_on(position, axis.tap(offset))] for offset in range(axis.kernel)))


def _taps_within(axis: Axis[int], low: int, high: int) -> tuple[Array, Array]:
    """For each window, the position of its first element in [low, high), and how many it has there."""
    starts = np.arange(axis.count) * axis.stride - axis.before
    # The number of a window's elements that lie before each bound.
    below_low, below_high = (np.clip(-((starts - bound) // axis.dilation), 0, axis.kernel) for bound in (low, high))
    return starts + below_low * axis.dilation, below_high - below_low


def _places_inside(axis: Axis[int], lines: int) -> Iterator[tuple[slice, Array, Array]]:
    """Some windows at a time: the positions [window, tap] that they meet in the input, and which of those are real.

    A window that meets fewer than the others is filled up with its own first position.
    """
    check_tensor_size([axis.count], 8)
    firsts, counts = _taps_within(axis, 0, axis.size)
    firsts = np.where(counts > 0, firsts, 0)
    offsets = np.arange(max(counts.max(), 1))
    at_once = max(1, _ELEMENTS_AT_ONCE // (lines * len(offsets)))
    for start in range(0, axis.count, at_once):
        windows = slice(start, start + at_once)
        real = offsets < counts[windows, None]
        yield windows, firsts[windows, None] + offsets * real * axis.dilation, real


@in_float32
def max_pool(
    x: Array, *, window: WindowAttributes, storage_order: int = 0, output_count: int = 1
) -> Array | tuple[Array, Array]:
    axes = _slide(window, x.shape[2:])
    y = _pool(np.maximum, x, axes, lowest(x.dtype))
    return y if output_count == 1 else (y, _first_positions(x, axes, storage_order))


def _first_positions(x: Array, axes: Sequence[Axis[int]], storage_order: int) -> Array:
    """Where in the flattened input each window first has its maximum; -1 for a window of padding alone."""
    if not x.size:
        return full((*x.shape[:2], *(axis.count for axis in axes)), -1, np.dtype(np.int64))
    check_tensor_size(x.shape, 8)
    shape, positions = x.shape, np.arange(x.size).reshape(x.shape)
    # The last axis goes first, so that of equal values the one in the earliest row wins.
    for position, axis in reversed(list(enumerate(axes, 2))):
        x, positions = _first_maxima(x, positions, position, axis)
    if not storage_order:
        return positions
    image, *coordinates = np.unravel_index(np.maximum(positions, 0), (shape[0] * shape[1], *shape[2:]))
    by_columns = image * math.prod(shape[2:]) + np.ravel_multi_index(coordinates, shape[2:], order="F")
    return np.where(positions < 0, -1, by_columns)


def _first_maxima(x: Array, positions: Array, position: int, axis: Axis[int]) -> tuple[Array, Array]:
    """Each window's first maximum along one axis, and its entry in `positions`."""
    shape = (*x.shape[:position], axis.count, *x.shape[position + 1 :])
    maxima, found = full(shape, 0, x.dtype), full(shape, 0, positions.dtype)
    for windows, places, real in _places_inside(axis, x.size // axis.size):
        values, sources = x.take(places.T, position), positions.take(places.T, position)
        peaks = values.max(position, keepdims=True)
        # Along one axis positions only grow, so the least is the first.
        firsts = np.where((values == peaks) | (values != values), sources, np.iinfo(np.int64).max).min(position)
        maxima[index_on(position, windows)] = peaks.squeeze(position)
        found[index_on(position, windows)] = np.where(along(real[:, 0], position, x.ndim), firsts, -1)
    return maxima, found


@in_float32
def average_pool(x: Array, *, window: WindowAttributes, count_include_pad: int = 0) -> Array:
    axes = _slide(window, x.shape[2:])
    sums = _pool(np.add, x, axes, 0)
    if not sums.size:
        return sums
    counts = (
        along(averaged_counts(axis, count_include_pad).astype(np.float64), i, len(axes)) for i, axis in enumerate(axes)
    )
    return sums / functools.reduce(np.multiply, counts).astype(x.dtype)


@in_float32
def average_pool_of_whole_windows(x: Array, *, window: WindowAttributes, count_include_pad: int = 0) -> Array:
    """Before opset 19, ONNX Runtime counts as padding the part of a window that is too long for the input."""
    if window.ceil_mode or not count_include_pad:
        return average_pool(x, window=window, count_include_pad=count_include_pad)
    axes = _slide(window, x.shape[2:])
    return _pool(np.add, x, axes, 0) / float(math.prod(axis.kernel for axis in axes))


def averaged_counts(axis: Axis[int], include_pad: int) -> Array:
    """How many elements each window averages. What `ceil_mode` adds beyond the padding never counts."""
    low, high = (-axis.before, axis.size + axis.after) if include_pad else (0, axis.size)
    return _taps_within(axis, low, high)[1]


@in_float32
def lp_pool(x: Array, *, window: WindowAttributes, p: float = 2) -> Array:
    axes = _slide(window, x.shape[2:])
    return _pool(np.add, np.abs(x) ** p, axes, 0) ** (1 / p)


def _max_pool_axes(site: AxesSite) -> Flow:
    return Flow([[0]], [[0]])  # The indices count from the start of the batch.


def pool_shape(site: ShapeSite) -> None:
    kernel = tuple(site.attribute("kernel_shape"))
    shape = site.shape(0, len(kernel) + 2)
    result = shape[:2] + window_counts(site, shape[2:], kernel)
    site.output(result)
    site.output(result)


def _max_pool_gradient(site: GradientSite) -> list[ir.Value]:
    attributes = {**site.node.attributes, "storage_order": 0}
    return [add_at(site.x, op.node("MaxPool", site.x, outputs=2, **attributes).outputs[1], site.dy)]


def _average_pool_gradient(site: GradientSite) -> list[ir.Value]:
    kernel, one = list(attribute(site.node, "kernel_shape")), op.CastLike(1.0, site.x)
    window = GradientWindow(site, len(kernel), kernel)
    box, ones = op.Expand(one, [1, 1, *kernel]), op.Expand(one, op.Concat([1, 1], op.Shape(site.x, start=2), axis=0))
    # Pooling ones gives each window's number of elements over its divisor, whatever the attributes make that.
    counts = op.Conv(window.pad(ones), box, strides=window.strides, dilations=window.dilations)
    shares = op.Mul(site.dy, op.Div(site.again(ones).outputs[0], op.Max(counts, 1.0)))
    planes = op.Reshape(shares, op.Concat([-1, 1], op.Shape(site.y, start=2), axis=0))
    return [shaped_like(window.spread(planes, box), site.x)]


operator(
    "MaxPool",
    kernels={1: max_pool},
    attributes={"window": WindowAttributes},
    traits=Trait.WINDOW | Trait.MAXIMUM | Trait.QUANTIZABLE,
    shape=pool_shape,
    batch_axes=_max_pool_axes,
    gradient=_max_pool_gradient,
)
operator(
    "AveragePool",
    kernels={1: average_pool_of_whole_windows, 19: average_pool},
    attributes={"window": WindowAttributes},
    traits=Trait.WINDOW | Trait.QUANTIZABLE,
    shape=pool_shape,
    batch_axes=first_axis,
    gradient=_average_pool_gradient,
)
operator(
    "LpPool",
    kernels={1: lp_pool},
    attributes={"window": WindowAttributes},
    traits=Trait.WINDOW,
    shape=pool_shape,
    batch_axes=first_axis,
)


def spatial_axes(x: Array) -> tuple[int, ...]:
    if x.ndim < 2:
        raise mismatch(f"expected a batch and a channel dimension, got shape {list(x.shape)}")
    return tuple(range(2, x.ndim))


@in_float32
def global_average_pool(x: Array) -> Array:
    return mean_along(x, spatial_axes(x))


@in_float32
def global_max_pool(x: Array) -> Array:
    return x.max(spatial_axes(x), keepdims=True, initial=-np.inf)


@in_float32
def global_lp_pool(x: Array, *, p: float = 2) -> Array:
    return sum_along(np.abs(x) ** p, spatial_axes(x)) ** (1 / p)


def global_pool_shape(site: ShapeSite) -> None:
    shape = site.shape(0, min_rank=2)
    ones, zeros = (1,) * len(shape[2:]), (0,) * len(shape[2:])
    site.assume_nonnegative(product(shape[2:]) - 1, "the image is empty")
    site.parameters.update(window=Window(shape[2:], ones, ones, zeros, zeros), axes=tuple(range(2, len(shape))))
    site.output(shape[:2] + ones)


operator(
    "GlobalAveragePool",
    kernels={1: global_average_pool},
    traits=Trait.WINDOW | Trait.QUANTIZABLE,
    shape=global_pool_shape,
    batch_axes=first_axis,
    gradient=mean_gradient,
)
operator(
    "GlobalMaxPool",
    kernels={1: global_max_pool},
    traits=Trait.WINDOW | Trait.MAXIMUM | Trait.QUANTIZABLE,
    shape=global_pool_shape,
    batch_axes=first_axis,
)
operator(
    "GlobalLpPool", kernels={1: global_lp_pool}, traits=Trait.WINDOW, shape=global_pool_shape, batch_axes=first_axis
)


def max_unpool(
    x: Array,
    indices: Array,
    output_shape: Array | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    if indices.shape != x.shape:
        raise mismatch(f"expected indices of shape {list(x.shape)}, got {list(indices.shape)}")
    rank = len(spatial_axes(x))
    window = WindowAttributes(strides=strides, pads=pads)
    dims = [
        axis.size
        for axis in window.transposed(x.shape[2:], per_axis("kernel_shape", kernel_shape, rank, 1), None, None)
    ]
    y = full((*x.shape[:2], *dims) if output_shape is None else ints(output_shape), 0, x.dtype)
    check_indices(indices, y.size)
    y.reshape(-1)[indices] = x
    return y


def _max_unpool_shape(site: ShapeSite) -> None:
    site.output_of_rank(len(site.shape(0)))


operator("MaxUnpool", kernels={9: max_unpool}, shape=_max_unpool_shape)
