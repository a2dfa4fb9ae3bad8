"""Pools over sliding windows and over whole images."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from foxfire.dtypes import Array
from foxfire.kernels.common import along, check_indices, full, in_float32, index_on, ints, lowest, mismatch
from foxfire.kernels.registry import kernel
from foxfire.kernels.windows import Axis, Ints, padded, patches, per_axis, slide
from foxfire.limits import check_tensor_size


def _pool(function: np.ufunc, x: Array, axes: Sequence[Axis], fill: Any) -> Array:
    """Reduce each window. A box separates into its axes, which takes a sum of steps and not a product."""
    shape = (*x.shape[:2], *(axis.count for axis in axes))
    if not x.size:
        return full(shape, fill, x.dtype)
    x = padded(x, axes, fill)
    for position, axis in enumerate(axes, 2):
        if axis.kernel > max(axis.count, 8):  # Few long windows: NumPy's own loop runs along them.
            x = function.reduce(patches(x.swapaxes(position, -1), [axis]), -2).swapaxes(position, -1)
        else:
            x = functools.reduce(function, (x[index_on(position, axis.tap(offset))] for offset in range(axis.kernel)))
    return x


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
    axes = slide(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    y = _pool(np.maximum, x, axes, lowest(x.dtype))
    return y if output_count == 1 else (y, _first_positions(x, y, axes, storage_order))


def _first_positions(x: Array, maxima: Array, axes: Sequence[Axis], storage_order: int) -> Array:
    """Where in the flattened input each window first has its maximum; -1 for a window of padding alone."""
    if not x.size:
        return full(maxima.shape, -1, np.dtype(np.int64))
    rank, taps = len(axes), math.prod(axis.kernel for axis in axes)
    check_tensor_size((*maxima.shape, taps), 1)
    check_tensor_size((*maxima.shape[2:], taps), 8)
    image = np.arange(math.prod(x.shape[2:])).reshape(x.shape[2:], order="F" if storage_order else "C")
    values, positions = patches(padded(x, axes, 0), axes), patches(padded(image, axes, -1), axes)
    hits = (values == maxima[:, :, *[None] * rank]) | (values != values)
    hits &= positions >= 0
    first = hits.reshape(*x.shape[:2], taps, -1).argmax(2)
    found = positions.reshape(taps, -1)[first, np.arange(first.shape[-1])]
    starts = np.arange(0, x.size, image.size).reshape(*x.shape[:2], 1)
    return np.where(found < 0, -1, starts + found).reshape(maxima.shape)


@kernel("AveragePool")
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
    axes = slide(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    sums = _pool(np.add, x, axes, 0)
    if not sums.size:
        return sums
    counts = (along(_counted(axis, count_include_pad), i, len(axes)) for i, axis in enumerate(axes))
    return sums / functools.reduce(np.multiply, counts).astype(x.dtype)


def _counted(axis: Axis, include_pad: int) -> Array:
    """How many elements each window averages. What `ceil_mode` adds beyond the padding never counts."""
    low, high = (-axis.before, axis.size + axis.after) if include_pad else (0, axis.size)
    starts = np.arange(axis.count) * axis.stride - axis.before
    # The number of a window's elements that lie before each bound.
    below_low, below_high = (np.clip(-((starts - bound) // axis.dilation), 0, axis.kernel) for bound in (low, high))
    return below_high - below_low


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
    axes = slide(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return _pool(np.add, np.abs(x) ** p, axes, 0) ** (1 / p)


def spatial_axes(x: Array) -> tuple[int, ...]:
    if x.ndim < 2:
        raise mismatch(f"expected a batch and a channel dimension, got shape {list(x.shape)}")
    return tuple(range(2, x.ndim))


@kernel("GlobalAveragePool")
@in_float32
def global_average_pool(x: Array) -> Array:
    return x.sum(spatial_axes(x), keepdims=True) / math.prod(x.shape[2:])


@kernel("GlobalMaxPool")
@in_float32
def global_max_pool(x: Array) -> Array:
    return x.max(spatial_axes(x), keepdims=True, initial=-np.inf)


@kernel("GlobalLpPool")
@in_float32
def global_lp_pool(x: Array, *, p: float = 2) -> Array:
    return (np.abs(x) ** p).sum(spatial_axes(x), keepdims=True) ** (1 / p)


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
