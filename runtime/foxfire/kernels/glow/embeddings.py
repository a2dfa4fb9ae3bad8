"""Table lookups: each output row is the weighted sum of a bag of the table's rows."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from foxfire.dtypes import Array
from foxfire.kernels.checks import check_range, check_rank, check_shape, check_type
from foxfire.kernels.common import HALF_TYPES, DType, along, full, invalid_value, widen
from foxfire.kernels.glow import FLOATS, INTEGERS, foxfire_kernel
from foxfire.kernels.glow.quantized import dequantize, to_codes
from foxfire.kernels.glow.segments import checked_lengths, rows_of, sum_segments
from foxfire.kernels.glow.tables import table_kind, unfuse_table
from foxfire.kernels.linalg import matmul
from foxfire.kernels.ragged import run_numbers
from foxfire.limits import check_tensor_size


class _Bags(NamedTuple):
    """The rows and weights of the positions that bags cover, and each bag's number of them."""

    rows: Array
    weights: Array | None
    lengths: Array


def _bags(table: Array, weights: Array | None, indices: Array, first: int, lengths: Array) -> _Bags:
    check_type("Indices", indices, *INTEGERS)
    check_rank("Indices", indices, 1)
    check_shape("Weights", weights, len(indices))
    covered = slice(first, first + int(lengths.sum()))
    rows = check_range("index", indices[covered], rows_of("Data", table))
    return _Bags(rows, None if weights is None else weights[covered], lengths)


def _by_lengths(table: Array, weights: Array | None, indices: Array, lengths: Array) -> _Bags:
    """The lengths may leave a tail of the indices unread."""
    lengths = checked_lengths(lengths)
    if lengths.sum() > indices.size:
        raise invalid_value(f"the lengths add up to {lengths.sum()}, but there are {indices.size} indices")
    return _bags(table, weights, indices, 0, lengths)


def _by_offsets(table: Array, weights: Array | None, indices: Array, offsets: Array, has_end_offset: int) -> _Bags:
    """A bag that starts beyond its end marks the start of padding: it and the later bags are empty."""
    check_type("Offsets", offsets, *INTEGERS)
    check_rank("Offsets", offsets, 1)
    edges = check_range("offset", offsets, indices.size + 1).astype(np.int64)
    edges = edges if has_end_offset else np.append(edges, indices.size)
    if not len(edges):
        raise invalid_value("with has_end_offset, Offsets cannot be empty")
    lengths = np.diff(edges)
    return _bags(table, weights, indices, int(edges[0]), lengths * np.logical_and.accumulate(lengths >= 0))


def _sum_floats(table: Array, bags: _Bags) -> Array:
    check_type("Data", table, *FLOATS)
    check_type("Weights", bags.weights, table.dtype)
    return sum_segments(table, bags.lengths, bags.rows, bags.weights)


def _sum_decoded(
    table: Array, bags: _Bags, decode: Callable[[Array], Array], dtype: DType, use_fp16_accumulation: int = 0
) -> Array:
    """`decode` gives the float32 values of the rows with some numbers. The result has the weights' type, if any."""
    check_type("Weights", bags.weights, *FLOATS)
    check_tensor_size((len(bags.rows), math.prod(table.shape[1:])), 8)
    terms, dtype = decode(bags.rows), dtype if bags.weights is None else bags.weights.dtype
    if bags.weights is not None:
        terms *= along(widen(bags.weights), 0, terms.ndim)
    if use_fp16_accumulation and dtype in HALF_TYPES:
        y = full((len(bags.lengths), *terms.shape[1:]), 0, dtype)
        np.add.at(y, run_numbers(bags.lengths), terms.astype(dtype))
        return y
    return sum_segments(terms, bags.lengths).astype(dtype, copy=False)


@foxfire_kernel("SparseLengthsWeightedSum")
def sparse_lengths_weighted_sum(
    table: Array,
    weights: Array | None,
    indices: Array,
    lengths: Array,
    *,
    input_offset: int = 0,
    input_scale: float | None = None,
    out_offset: int | None = None,
    out_scale: float | None = None,
    weights_offset: int = 0,
    weights_scale: float | None = None,
) -> Array:
    if input_scale is None:
        return _sum_floats(table, _by_lengths(table, weights, indices, lengths))
    if weights is not None and weights.dtype.name not in FLOATS:
        weights = dequantize(weights, input_scale=weights_scale, input_offset=weights_offset)

    def decode(rows: Array) -> Array:
        return dequantize(table[rows], input_scale=input_scale, input_offset=input_offset)

    sums = _sum_decoded(table, _by_lengths(table, weights, indices, lengths), decode, np.dtype(np.float32))
    if out_scale is None:
        return to_codes(sums, input_scale, input_offset, table.dtype)
    return to_codes(sums, out_scale, out_offset or 0, table.dtype)


@foxfire_kernel("SparseLengthsSum")
def sparse_lengths_sum(table: Array, indices: Array, lengths: Array, **scales: Any) -> Array:
    return sparse_lengths_weighted_sum(table, None, indices, lengths, **scales)


@foxfire_kernel("EmbeddingBag")
def embedding_bag(
    table: Array, weights: Array | None, indices: Array, offsets: Array, *, has_end_offset: int = 0
) -> Array:
    return _sum_floats(table, _by_offsets(table, weights, indices, offsets, has_end_offset))


@foxfire_kernel("RowwiseQuantizedSparseLengthsWeightedSum")
def rowwise_weighted_sum(
    table: Array,
    scales: Array,
    offsets: Array,
    weights: Array | None,
    indices: Array,
    lengths: Array,
    *,
    use_fp16_accumulation: int = 0,
) -> Array:
    bags = _by_lengths(table, weights, indices, lengths)
    check_type("Data", table, "uint8")
    for name, vector in (("Scales", scales), ("Offsets", offsets)):
        check_type(name, vector, "float32", "float16")
        check_shape(name, vector, len(table))

    def decode(rows: Array) -> Array:
        scale, offset = (along(widen(each[rows]), 0, table.ndim) for each in (scales, offsets))
        return table[rows] * scale + offset

    return _sum_decoded(table, bags, decode, scales.dtype, use_fp16_accumulation)


def _sum_fused(table: Array, bags: _Bags, *, kind: str = "ui8fused", use_fp16_accumulation: int = 0) -> Array:
    real = table_kind(kind).real
    return _sum_decoded(table, bags, lambda rows: unfuse_table(table[rows], kind), real, use_fp16_accumulation)


@foxfire_kernel("FusedRowwiseQuantizedSparseLengthsWeightedSum")
def fused_weighted_sum(table: Array, weights: Array | None, indices: Array, lengths: Array, **layout: Any) -> Array:
    return _sum_fused(table, _by_lengths(table, weights, indices, lengths), **layout)


@foxfire_kernel("FusedRowwiseQuantizedSparseLengthsSum")
def fused_sum(table: Array, indices: Array, lengths: Array, **layout: Any) -> Array:
    return fused_weighted_sum(table, None, indices, lengths, **layout)


@foxfire_kernel("EmbeddingBagByteRowwiseOffsets")
def fused_embedding_bag(
    table: Array, weights: Array | None, indices: Array, offsets: Array, *, has_end_offset: int = 0, **layout: Any
) -> Array:
    return _sum_fused(table, _by_offsets(table, weights, indices, offsets, has_end_offset), **layout)


@foxfire_kernel("BatchedPairwiseDotProduct")
def batched_pairwise_dot_product(first: Array, *others: Array) -> Array:
    check_type("an input", first, *FLOATS)
    check_rank("an input", first, 2)
    for other in others:
        check_type("an input", other, first.dtype)
        check_shape("an input", other, *first.shape)
    vectors = full((len(first), 1 + len(others), first.shape[1]), 0, widen(first[:0]).dtype)
    np.stack([first, *others], 1, out=vectors)
    later, earlier = np.tril_indices(1 + len(others), -1)
    return matmul(vectors, vectors.swapaxes(1, 2))[:, later, earlier].astype(first.dtype, order="C")
