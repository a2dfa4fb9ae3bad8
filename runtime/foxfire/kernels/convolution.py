"""Convolution, its transpose, and Col2Im."""

import math
from collections.abc import Sequence

import numpy as np

from foxfire.dtypes import Array
from foxfire.kernels.common import along, check_choice, full, in_float32, index_on, ints, mismatch, zero_of
from foxfire.kernels.linalg import matmul
from foxfire.kernels.registry import kernel
from foxfire.kernels.windows import AUTO_PADS, Axis, Ints, extent, inside, padded, patches, per_axis, slide, taps
from foxfire.limits import check_tensor_size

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


@kernel("Conv")
@in_float32
def conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    """For each group, the matrix of filters times the matrix that has a column for each window."""
    _check_filters(x, w, kernel_shape, group, math.prod(w.shape[1:2]) * group)
    axes = slide(x.shape[2:], w.shape[2:], strides, dilations, pads, auto_pad)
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


def _overlap_add(columns: Array, axes: Sequence[Axis]) -> Array:
    """The adjoint of taking windows: sum [batch, channel, *kernel, *positions] into [batch, channel, *sizes]."""
    dims = [max(axis.reach, axis.before + axis.size) for axis in axes]
    y = full((*columns.shape[:2], *dims), zero_of(columns.dtype), columns.dtype)
    for offsets, tap in taps(axes) if columns.size else ():
        y[(..., *tap)] += columns[:, :, *offsets]  # type: ignore[arg-type]
    return y[inside(axes)]


@kernel("ConvTranspose")
@in_float32
def conv_transpose(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    _check_filters(x, w, kernel_shape, group, len(w))
    axes = _transposed_axes(x.shape[2:], w.shape[2:], strides, dilations, pads, auto_pad, output_padding, output_shape)
    filters = w.reshape(group, len(w) // group, math.prod(w.shape[1:])).swapaxes(1, 2)
    columns = matmul(filters, x.reshape(len(x), group, len(w) // group, math.prod(x.shape[2:])))
    return _add_bias(_overlap_add(columns.reshape(len(x), group * w.shape[1], *w.shape[2:], *x.shape[2:]), axes), bias)


def _transposed_axes(
    counts: Sequence[int],
    kernels: Sequence[int],
    strides: Ints,
    dilations: Ints,
    pads: Ints,
    auto_pad: str,
    output_padding: Ints,
    output_shape: Ints,
) -> list[Axis]:
    """The windows of the convolution that leads from the output back to the input."""
    rank, auto_pad = len(counts), auto_pad or "NOTSET"
    check_choice("auto_pad", auto_pad, AUTO_PADS)
    strides, dilations = per_axis("strides", strides, rank, 1), per_axis("dilations", dilations, rank, 1)
    pads = per_axis("pads", pads if auto_pad == "NOTSET" else None, 2 * rank, 0)
    extra = per_axis("output_padding", output_padding, rank, 0)
    # Some exporters put the batch and the channels in front.
    wanted = per_axis("output_shape", output_shape[-rank:], rank, 0) if output_shape else None
    axes = []
    for i, (count, width) in enumerate(zip(counts, kernels, strict=True)):
        whole = strides[i] * (count - 1) + extra[i] + extent(width, dilations[i])
        before, size = pads[i], whole - pads[i] - pads[rank + i]
        if wanted or auto_pad.startswith("SAME"):
            size = wanted[i] if wanted else count * strides[i]
            total = max(0, whole - size)  # An output that is too long for the windows ends in zeros.
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        if size < 0:
            raise mismatch(f"pads {list(pads)} remove more than a dimension of {whole}")
        axes.append(Axis(size, width, strides[i], dilations[i], before, whole - size - before, count))
    return axes


@kernel("Col2Im", since=18)
@in_float32
def col2im(
    x: Array, image_shape: Array, block_shape: Array, *, dilations: Ints = None, pads: Ints = None, strides: Ints = None
) -> Array:
    block = ints(block_shape)
    axes = slide(ints(image_shape), block, strides, dilations, pads)
    counts = [axis.count for axis in axes]
    if x.ndim != 3 or x.shape[1] % math.prod(block) or x.shape[2] != math.prod(counts):
        raise mismatch(f"shape {list(x.shape)} does not hold {counts} blocks of {block}")
    return _overlap_add(x.reshape(len(x), x.shape[1] // math.prod(block), *block, *counts), axes)
