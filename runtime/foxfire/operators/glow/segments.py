"""Operators on sparse features, which come as one list of values and the lengths of its segments."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from foxfire.dtypes import Array
from foxfire.errors import FoxfireError, Status
from foxfire.forking import import_module
from foxfire.limits import check_tensor_size
from foxfire.operators.glow import FLOATS, INTEGERS
from foxfire.operators.kit.arrays import HALF_TYPES, full, invalid_value, mismatch, widen, zero_of
from foxfire.operators.kit.axes import first_axis
from foxfire.operators.kit.checks import check_range, check_rank, check_shape, check_type
from foxfire.operators.kit.ragged import joined_ranges, run_numbers, run_starts
from foxfire.operators.kit.shapes import ShapeSite
from foxfire.operators.kit.sums import SHORT_SUM, combine_at
from foxfire.operators.record import FOXFIRE, operator

_INT32_STOP = 2**31


def rows_of(name: str, x: Array) -> int:
    if not x.ndim:
        raise mismatch(f"{name} must have at least one dimension")
    return len(x)


def checked_lengths(lengths: Array, total: int | None = None) -> Array:
    """As int64, in which no sum of them overflows."""
    check_type("Lengths", lengths, *INTEGERS)
    check_rank("Lengths", lengths, 1)
    lengths = check_range("length", lengths, _INT32_STOP).astype(np.int64)
    if total not in (None, lengths.sum()):
        raise invalid_value(f"the lengths must add up to {total}, got {lengths.sum()}")
    return lengths


def sum_segments(x: Array, lengths: Array, rows: Array | None = None, weights: Array | None = None) -> Array:
    """Sum consecutive segments of x[rows] * weights, and round once to x's type. The arguments are trusted."""
    csr_array = import_module("scipy.sparse").csr_array
    rows, shape = np.arange(len(x)) if rows is None else rows, (len(lengths), *x.shape[1:])
    if x.dtype in HALF_TYPES:
        check_tensor_size((len(rows), *x.shape[1:]), 4)
        return sum_segments(widen(x[rows]), lengths, None, widen(weights)).astype(x.dtype)
    if x.dtype == np.float32 and lengths.max(initial=0) > SHORT_SUM:
        # Long segments are summed in short pieces, and the pieces in float64.
        counts = -(-lengths // SHORT_SUM)
        pieces = np.minimum(np.repeat(lengths, counts) - joined_ranges(0, counts) * SHORT_SUM, SHORT_SUM)
        return sum_segments(sum_segments(x, pieces, rows, weights).astype(np.float64), counts).astype(x.dtype)
    check_tensor_size(shape, x.itemsize)
    weights = np.ones(len(rows), x.dtype) if weights is None else weights
    bags = csr_array((weights, rows, np.append(0, np.cumsum(lengths))), (len(lengths), len(x)))
    return (bags @ x.reshape(len(x), math.prod(x.shape[1:]))).reshape(shape)


def lengths_sum(x: Array, lengths: Array) -> Array:
    check_type("Data", x, *FLOATS)
    return sum_segments(x, checked_lengths(lengths, rows_of("Data", x)))


def _lengths_sum_shape(site: ShapeSite) -> None:
    site.output_like(0, site.shape(1, 1) + site.shape(0, min_rank=1)[1:])


operator("LengthsSum", FOXFIRE, kernels={1: lengths_sum}, shape=_lengths_sum_shape)


def lengths_to_ranges(lengths: Array) -> Array:
    lengths = checked_lengths(lengths)
    return np.stack([check_range("start", run_starts(lengths), _INT32_STOP), lengths], 1).astype(np.int32)


def _lengths_to_ranges_shape(site: ShapeSite) -> None:
    site.output([*site.shape(0, 1), 2], dtype=ir.DataType.INT32)


operator("LengthsToRanges", FOXFIRE, kernels={1: lengths_to_ranges}, shape=_lengths_to_ranges_shape)


def _room(name: str, size: int, lengths: Array, dtype: np.dtype) -> Array:
    """The zeroed output of a fixed size that the segments are written into."""
    if lengths.sum() > size:
        raise invalid_value(f"the lengths add up to {lengths.sum()}, which is more than {name} ({size})")
    return full([size], zero_of(dtype), dtype)


def lengths_range_fill(lengths: Array, *, size: int) -> Array:
    lengths = checked_lengths(lengths)
    y = _room("size", size, lengths, np.dtype(np.int32))
    y[: lengths.sum()] = joined_ranges(0, lengths)
    return y


def _lengths_range_fill_shape(site: ShapeSite) -> None:
    site.expect(0, None)
    site.output([site.size(site.attribute("size"))], dtype=ir.DataType.INT32)


operator("LengthsRangeFill", FOXFIRE, kernels={1: lengths_range_fill}, shape=_lengths_range_fill_shape)


def gather_ranges(x: Array, ranges: Array, *, maxOutputSize: int) -> tuple[Array, Array]:
    check_rank("Data", x, 1)
    check_shape("Ranges", ranges, None, None, 2)
    check_type("Ranges", ranges, *INTEGERS)
    starts = check_range("start", ranges[..., 0].ravel(), len(x) + 1)
    lengths = checked_lengths(ranges[..., 1].ravel())
    check_range("the end of a range,", starts + lengths, len(x) + 1)
    y = _room("maxOutputSize", maxOutputSize, lengths, x.dtype)
    y[: lengths.sum()] = x[joined_ranges(starts, lengths)]
    return y, ranges[..., 1].sum(1, dtype=ranges.dtype)


def _gather_ranges_shape(site: ShapeSite) -> None:
    site.expect(0, None)
    site.expect(1, None, None, 2)
    site.output_like(0, (site.size(site.attribute("maxOutputSize")),))
    site.output(site.shape(1)[:1], dtype=site.info(1).dtype)


operator("GatherRanges", FOXFIRE, kernels={1: gather_ranges}, shape=_gather_ranges_shape)


def batch_one_hot(x: Array, lengths: Array, values: Array) -> Array:
    check_rank("Data", x, 2)
    check_rank("Values", values, 1)
    check_type("Values", values, x.dtype)
    check_shape("Lengths", lengths, x.shape[1])
    check_tensor_size((len(x), len(values)), x.itemsize)
    return (x[:, run_numbers(checked_lengths(lengths, len(values)))] == values).astype(x.dtype, order="C")


def _batch_one_hot_shape(site: ShapeSite) -> None:
    site.expect(1, site.shape(0, 2)[1])
    site.output_like(0, site.shape(0)[:1] + site.shape(2, 1))


operator("BatchOneHot", FOXFIRE, kernels={1: batch_one_hot}, shape=_batch_one_hot_shape, batch_axes=first_axis)


def sparse_to_dense(indices: Array, values: Array, like: Array) -> Array:
    check_type("Indices", indices, *INTEGERS)
    check_type("Values", values, *FLOATS, *INTEGERS)
    indices = indices[:, 0] if indices.shape[1:] == (1,) else indices
    check_shape("Indices", indices, rows_of("Values", values))
    y = full((rows_of("DataToInferDim", like), *values.shape[1:]), 0, values.dtype)
    combine_at(np.add, y, (check_range("index", indices, len(y)),), values)
    return y


def _sparse_to_dense_shape(site: ShapeSite) -> None:
    count, *entry = site.shape(1, min_rank=1)
    site.expect(0, count, *[1] * (len(site.shape(0)) == 2))
    site.output([site.shape(2, min_rank=1)[0], *entry], dtype=site.info(1).dtype)


operator("SparseToDense", FOXFIRE, kernels={1: sparse_to_dense}, shape=_sparse_to_dense_shape)


def last_of_each(slots: Array) -> Array:
    """The positions whose slots no later position has. NumPy does not say which of two writes to a slot wins."""
    return len(slots) - 1 - np.unique(slots[::-1], return_index=True)[1]


def sparse_to_dense_mask(
    ids: Array, values: Array, default: Array, lengths: Array | None = None, *, mask: Sequence[int]
) -> Array:
    known, slots = np.unique(np.array(mask, np.int64), return_index=True)
    if len(known) < len(mask):
        raise FoxfireError(Status.INVALID_MODEL, "mask names an ID twice")
    check_type("Indices", ids, *INTEGERS)
    check_type("DefaultValue", default, values.dtype)
    check_shape("Indices", ids, rows_of("Values", values))
    check_shape("DefaultValue", default, *values.shape[1:])
    lengths = np.array(len(ids)) if lengths is None else lengths
    segments = run_numbers(checked_lengths(np.atleast_1d(lengths), len(ids)))
    y = full((lengths.size * len(mask), *default.shape), default, values.dtype)
    wanted = np.flatnonzero(np.isin(ids, known))
    cells = segments[wanted] * len(mask) + slots[np.searchsorted(known, ids[wanted])]
    last = last_of_each(cells)
    y[cells[last]] = values[wanted[last]]
    return y.reshape(*lengths.shape, len(mask), *default.shape)


def _sparse_to_dense_mask_shape(site: ShapeSite) -> None:
    count, *entry = site.shape(1, min_rank=1)
    site.expect(0, count)
    site.expect(2, *entry)
    segments = site.shape(3, 1) if site.has(3) and site.shape(3) else ()
    site.output([*segments, len(site.attribute("mask")), *entry], dtype=site.info(1).dtype)


operator("SparseToDenseMask", FOXFIRE, kernels={1: sparse_to_dense_mask}, shape=_sparse_to_dense_mask_shape)
