"""Glow's operators on dense tensors."""

import math
from collections.abc import Sequence

import numpy as np

from foxfire.dtypes import Array
from foxfire.kernels.checks import check_positive, check_range, check_rank, check_shape, check_type
from foxfire.kernels.common import (
    along,
    check_broadcast,
    in_float32,
    invalid_value,
    mismatch,
    normalize_axes,
    normalize_axis,
    widen,
)
from foxfire.kernels.glow import FLOATS, INTEGERS, foxfire_kernel
from foxfire.kernels.glow.quantized import requantize, valid_scale
from foxfire.kernels.glow.segments import last_of_each, sum_segments
from foxfire.kernels.linalg import matmul
from foxfire.kernels.ragged import joined_ranges
from foxfire.kernels.sums import combine_at, sum_along
from foxfire.kernels.windows import per_axis
from foxfire.limits import check_tensor_size


@foxfire_kernel("FullyConnected")
@in_float32
def fully_connected(x: Array, weights: Array, bias: Array, *, axis: int = 1) -> Array:
    check_type("the input", x, *FLOATS)
    check_type("the weights", weights, x.dtype)
    check_rank("the weights", weights, 2)
    check_shape("the bias", bias, weights.shape[1])
    y = matmul(x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])), weights)
    y += bias
    return y


@foxfire_kernel("BatchMatMul")
def batch_matmul(a: Array, b: Array, *, trans_a: int = 0, trans_b: int = 0) -> Array:
    check_type("the second input", b, a.dtype)
    return matmul(a.swapaxes(-1, -2) if trans_a else a, b.swapaxes(-1, -2) if trans_b else b)


@foxfire_kernel("BatchedAdd")
def batched_add(batch: Array, row: Array) -> Array:
    check_type("the slice", row, batch.dtype)
    check_shape("the batch", batch, None, *row.shape)
    return batch + row


@foxfire_kernel("DotProduct")
@in_float32
def dot_product(a: Array, b: Array) -> Array:
    check_rank("the first input", a, 1, 2)
    check_shape("the second input", b, *a.shape)
    check_type("the second input", b, a.dtype)
    return a * b if a.ndim == 1 else sum_along(a * b, 1)[:, 0].astype(a.dtype)


@foxfire_kernel("BatchBoxCox")
@in_float32
def batch_box_cox(x: Array, power: Array, shift: Array) -> Array:
    check_type("the input", x, *FLOATS)
    check_rank("the input", x, 2)
    check_shape("Lambda1", power, x.shape[1])
    check_shape("Lambda2", shift, x.shape[1])
    logs = np.log(np.maximum(x + shift, 1e-6))
    return np.where(power == 0, logs, np.expm1(power * logs) / power).astype(x.dtype)


@foxfire_kernel("ReplaceNaN")
def replace_nan(x: Array, *, value: float = 0.0) -> Array:
    return np.where(np.isnan(x), x.dtype.type(value), x)


@foxfire_kernel("CmpLTE")
def less_or_equal(a: Array, b: Array) -> Array:
    check_type("the second input", b, a.dtype)
    check_broadcast(a, b, itemsize=1)
    return a <= b


@foxfire_kernel("Select")
def select(condition: Array, a: Array, b: Array) -> Array:
    check_type("the condition", condition, "bool")
    check_type("the third input", b, a.dtype)
    check_broadcast(condition, a, b)
    return np.where(condition, a, b)


@foxfire_kernel("Modulo")
def modulo(x: Array, *, divisor: int, sign_follow_divisor: int = 0) -> Array:
    check_type("the input", x, *INTEGERS)
    if not divisor:
        raise invalid_value("the divisor cannot be 0")
    remainders = np.fmod(x, divisor)
    return np.where(remainders < 0, remainders + divisor, remainders) if sign_follow_divisor else remainders


@foxfire_kernel("ExpandDims")
def expand_dims(x: Array, *, dims: Sequence[int]) -> Array:
    return np.expand_dims(x, normalize_axes(dims, x.ndim + len(dims)))


@foxfire_kernel("Flip")
def flip(x: Array, *, axis: int = 0) -> Array:
    return np.flip(x, normalize_axis(axis, x.ndim))


@foxfire_kernel("InsertTensor")
def insert_tensor(big: Array, small: Array, *, start: Sequence[int], axis: int = 0, count: int = 1) -> Array:
    check_type("the small tensor", small, big.dtype)
    check_rank("the small tensor", small, big.ndim)
    repeats = [1] * big.ndim
    repeats[normalize_axis(axis, big.ndim)] = check_positive("count", count)
    starts = per_axis("start", start, big.ndim, 0)
    stops = [first + size * times for first, size, times in zip(starts, small.shape, repeats, strict=True)]
    if any(stop > size for stop, size in zip(stops, big.shape, strict=True)):
        raise mismatch(f"the inserted tensor ends at {stops}, outside shape {list(big.shape)}")
    y = big.copy()
    y[tuple(map(slice, starts, stops))] = np.tile(small, repeats)
    return y


@foxfire_kernel("ScatterData")
def scatter_data(x: Array, indices: Array, slices: Array, *, cumulative: int = 0) -> Array:
    check_type("Indices", indices, *INTEGERS)
    check_type("Slices", slices, x.dtype)
    check_rank("Indices", indices, 1, 2)
    columns = np.atleast_2d(indices.T)
    if not 0 < len(columns) <= x.ndim:
        raise mismatch(f"indices of {len(columns)} coordinates do not address shape {list(x.shape)}")
    outer, inner = x.shape[: len(columns)], x.shape[len(columns) :]
    check_shape("Slices", slices, len(indices), *inner)
    cells = np.ravel_multi_index([check_range("index", *each) for each in zip(columns, outer, strict=True)], outer)
    y = x.copy().reshape(math.prod(outer), *inner)
    if cumulative:
        combine_at(np.add, y, (cells,), slices)
    else:
        last = last_of_each(cells)
        y[cells[last]] = slices[last]
    return y.reshape(x.shape)


@foxfire_kernel("CrossEntropyLoss")
@in_float32
def cross_entropy_loss(probabilities: Array, labels: Array) -> Array:
    check_type("P", probabilities, *FLOATS)
    check_type("Labels", labels, *INTEGERS)
    check_rank("P", probabilities, 2)
    check_shape("Labels", labels, len(probabilities))
    chosen = probabilities[np.arange(len(labels)), check_range("label", labels, probabilities.shape[1])]
    return -np.log(chosen).sum(keepdims=True)


def _adaptive_sums(x: Array, axis: int, count: int) -> tuple[Array, Array]:
    """The sums of `count` windows that cover an axis and may overlap, and the windows' sizes."""
    edges = np.arange(count + 1) * x.shape[axis]
    starts = edges[:-1] // count
    lengths = -(-edges[1:] // count) - starts
    sums = sum_segments(np.moveaxis(x, axis, 0), lengths, joined_ranges(starts, lengths))
    return np.moveaxis(sums, 0, axis), along(lengths, axis, x.ndim).astype(x.dtype)


@foxfire_kernel("AdaptiveAvgPool")
def adaptive_average_pool(
    x: Array,
    *,
    output_size: Sequence[int],
    input_offset: int = 0,
    input_scale: float | None = None,
    out_offset: int = 0,
    out_scale: float | None = None,
) -> Array:
    check_rank("the input", x, 4)
    height, width = per_axis("output_size", output_size, 2, 1)
    check_tensor_size((len(x) or 1, height, width, x.shape[3] or 1), 8)
    is_float = x.dtype.name in FLOATS
    sums, heights = _adaptive_sums(widen(x) if is_float else x.astype(np.float64) - input_offset, 1, height)
    sums, widths = _adaptive_sums(sums, 2, width)
    means = sums / (heights * widths)
    if is_float:
        return means.astype(x.dtype, order="C")
    real = means * valid_scale("input_scale", input_scale)
    return requantize(real, *((input_scale, input_offset) if out_scale is None else (out_scale, out_offset)), x.dtype)
