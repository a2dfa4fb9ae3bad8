"""Pools over sliding windows and over whole images."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from foxfire.dtypes import Array
from foxfire.kernels.common import along, check_indices, full, in_float32, index_on, ints, lowest, mismatch
from foxfire.kernels.registry import kernel
from foxfire.kernels.sums import accumulator, mean_along, sum_along
from foxfire.kernels.windows import Axis, Ints, padded, patches, per_axis, slide
from foxfire.limits import check_tensor_size

_ELEMENTS_AT_ONCE = 1 << 20

_slide = functools.partial(slide, may_overhang=True)


def _pool(function: np.ufunc, x: Array, axes: Sequence[Axis], fill: Any) -> Array:
    """Reduce each window. A box separates into its axes, which takes a sum of steps and not a product."""
    if not x.size:
        return full((*x.shape[:2], *(axis.count for axis in axes)), fill, x.dtype)
    for position, axis in enumerate(axes, 2):
        x = _pool_along(function, x, position, axis, fill)
    return x


def _pool_along(function: np.ufunc, x: Array, position: int, axis: Axis, fill: Any) -> Array:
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


def _taps_within(axis: Axis, low: int, high: int) -> tuple[Array, Array]:
    """For each window, the position of its first element in [low, high), and how many it has there."""
    starts = np.arange(axis.count) * axis.stride - axis.before
    # The number of a window's elements that lie before each bound.
    below_low, below_high = (np.clip(-((starts - bound) // axis.dilation), 0, axis.kernel) for bound in (low, high))
    return starts + below_low * axis.dilation, below_high - below_low


def _places_inside(axis: Axis, lines: int) -> Iterator[tuple[slice, Array, Array]]:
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


@kernel("MaxPool")
@in_float32
def max_pool(
    x: Array,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
    output_count: int = 1,
) -> Array | tuple[Array, Array]:
    axes = _slide(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    y = _pool(np.maximum, x, axes, lowest(x.dtype))
    return y if output_count == 1 else (y, _first_positions(x, axes, storage_order))


def _first_positions(x: Array, axes: Sequence[Axis], storage_order: int) -> Array:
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


def _first_maxima(x: Array, positions: Array, position: int, axis: Axis) -> tuple[Array, Array]:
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


@kernel("AveragePool", since=19)
@in_float32
def average_pool(
    x: Array,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    axes = _slide(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    sums = _pool(np.add, x, axes, 0)
    if not sums.size:
        return sums
    counts = (along(_counted(axis, count_include_pad).astype(np.float64), i, len(axes)) for i, axis in enumerate(axes))
    return sums / functools.reduce(np.multiply, counts).astype(x.dtype)


@kernel("AveragePool")
@in_float32
def average_pool_of_whole_windows(x: Array, *, ceil_mode: int = 0, count_include_pad: int = 0, **window: Any) -> Array:
    """Before opset 19, ONNX Runtime counts as padding the part of a window that is too long for the input."""
    if ceil_mode or not count_include_pad:
        return average_pool(x, ceil_mode=ceil_mode, count_include_pad=count_include_pad, **window)
    axes = _slide(x.shape[2:], **window)
    return _pool(np.add, x, axes, 0) / float(math.prod(axis.kernel for axis in axes))


def _counted(axis: Axis, include_pad: int) -> Array:
    """How many elements each window averages. What `ceil_mode` adds beyond the padding never counts."""
    low, high = (-axis.before, axis.size + axis.after) if include_pad else (0, axis.size)
    return _taps_within(axis, low, high)[1]


@kernel("LpPool")
@in_float32
def lp_pool(
    x: Array,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    p: float = 2,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    axes = _slide(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return _pool(np.add, np.abs(x) ** p, axes, 0) ** (1 / p)


def spatial_axes(x: Array) -> tuple[int, ...]:
    if x.ndim < 2:
        raise mismatch(f"expected a batch and a channel dimension, got shape {list(x.shape)}")
    return tuple(range(2, x.ndim))


@kernel("GlobalAveragePool")
@in_float32
def global_average_pool(x: Array) -> Array:
    return mean_along(x, spatial_axes(x))


@kernel("GlobalMaxPool")
@in_float32
def global_max_pool(x: Array) -> Array:
    return x.max(spatial_axes(x), keepdims=True, initial=-np.inf)


@kernel("GlobalLpPool")
@in_float32
def global_lp_pool(x: Array, *, p: float = 2) -> Array:
    return sum_along(np.abs(x) ** p, spatial_axes(x)) ** (1 / p)


@kernel("MaxUnpool", since=9)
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
    kernels, strides = per_axis("kernel_shape", kernel_shape, rank, 1), per_axis("strides", strides, rank, 1)
    pads = per_axis("pads", pads, 2 * rank, 0)
    dims = [(x.shape[2 + i] - 1) * strides[i] + kernels[i] - pads[i] - pads[rank + i] for i in range(rank)]
    y = full((*x.shape[:2], *dims) if output_shape is None else ints(output_shape), 0, x.dtype)
    check_indices(indices, y.size)
    y.reshape(-1)[indices] = x
    return y
