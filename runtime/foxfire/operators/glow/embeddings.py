"""Table lookups: each output row is the weighted sum of a bag of the table's rows."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from foxfire.dtypes import Array
from foxfire.graph.symbolic import Dim
from foxfire.limits import check_tensor_size
from foxfire.operators.glow import FLOATS, INTEGERS
from foxfire.operators.glow.quantized import dequantize, to_codes
from foxfire.operators.glow.segments import checked_lengths, rows_of, sum_segments
from foxfire.operators.glow.tables import table_kind, unfuse_table
from foxfire.operators.kit.arrays import HALF_TYPES, DType, along, full, invalid_value, widen
from foxfire.operators.kit.axes import first_axis_of_all
from foxfire.operators.kit.checks import check_range, check_rank, check_shape, check_type
from foxfire.operators.kit.gradients import GradientSite, op, shaped_like
from foxfire.operators.kit.ragged import run_numbers
from foxfire.operators.kit.shapes import ShapeSite
from foxfire.operators.numeric.linalg import matmul, swap_last_axes
from foxfire.operators.record import FOXFIRE, operator
from foxfire.operators.traits import QUANTIZED_DATA, Role, Trait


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


def sparse_lengths_sum(table: Array, indices: Array, lengths: Array, **scales: Any) -> Array:
    return sparse_lengths_weighted_sum(table, None, indices, lengths, **scales)


def embedding_bag(
    table: Array, weights: Array | None, indices: Array, offsets: Array, *, has_end_offset: int = 0
) -> Array:
    return _sum_floats(table, _by_offsets(table, weights, indices, offsets, has_end_offset))


def _bag_count(site: ShapeSite, weighted: bool) -> Dim:
    """The number of bags. The last inputs are the weights, if the operator has any, the indices and the bags."""
    last = len(site.inputs) - 1
    (indices,), (bags,) = site.shape(last - 1, 1), site.shape(last, 1)
    if weighted:
        site.expect(last - 2, indices)
    return site.size(bags - 1) if site.attribute("has_end_offset") else bags


def _lookup_shape(site: ShapeSite) -> None:
    site.output_like(0, (_bag_count(site, site.node.op_type != "SparseLengthsSum"), *site.shape(0, min_rank=1)[1:]))


def _segment_sum_gradient(site: GradientSite) -> list[ir.Value]:
    data, *weights, indices, lengths = site.inputs
    table, dy = op.Flatten(data), op.Flatten(site.dy)
    # A position's segment is the number of segments that end at or before it.
    ends = op.CumSum(op.Cast(lengths, to=ir.DataType.INT64), 0)
    marks = op.Expand(0, op.Add(op.Shape(indices), 1))
    marks = op.ScatterElements(marks, ends, op.Expand(1, op.Shape(ends)), reduction="add")
    segments = op.CumSum(op.Slice(marks, [0], [-1]), 0)
    # Positions after the last segment are padding: they read a row of zeros, and their indices may be anything.
    rows = op.Gather(op.Pad(dy, [0, 0, 1, 0]), segments)
    indices = op.Where(op.Less(segments, op.Size(lengths)), op.Cast(indices, to=ir.DataType.INT64), 0)
    amounts = op.Mul(rows, op.Unsqueeze(weights[0], [1])) if weights else rows
    zeros = op.Expand(op.CastLike(0.0, dy), op.Shape(table))
    gradient = op.ScatterND(zeros, op.Unsqueeze(indices, [1]), amounts, reduction="add")
    return [shaped_like(gradient, data), op.ReduceSum(op.Mul(rows, op.Gather(table, indices)), [1], keepdims=0)]


operator(
    "SparseLengthsWeightedSum",
    FOXFIRE,
    kernels={1: sparse_lengths_weighted_sum},
    inputs=(Role.DATA, Role.DATA, Role.INDICES, Role.INDICES),
    traits=Trait.LOOKUP | Trait.ONE_FLOAT_TYPE,
    shape=_lookup_shape,
    gradient=_segment_sum_gradient,
)
operator(
    "SparseLengthsSum",
    FOXFIRE,
    kernels={1: sparse_lengths_sum},
    inputs=(Role.DATA, Role.INDICES, Role.INDICES),
    traits=Trait.LOOKUP | Trait.ONE_FLOAT_TYPE,
    shape=_lookup_shape,
    gradient=_segment_sum_gradient,
)
operator(
    "EmbeddingBag",
    FOXFIRE,
    kernels={1: embedding_bag},
    inputs=(Role.DATA, Role.DATA, Role.INDICES, Role.INDICES),
    traits=Trait.LOOKUP | Trait.ONE_FLOAT_TYPE,
    shape=_lookup_shape,
)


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


def _rowwise_lookup_shape(site: ShapeSite) -> None:
    rows, *entry = site.shape(0, min_rank=1)
    site.expect(1, rows)
    site.expect(2, rows)
    site.output([_bag_count(site, True), *entry], dtype=site.info(3 if site.has(3) else 1).dtype)


operator(
    "RowwiseQuantizedSparseLengthsWeightedSum",
    FOXFIRE,
    kernels={1: rowwise_weighted_sum},
    inputs=(*QUANTIZED_DATA, Role.DATA, Role.INDICES, Role.INDICES),
    traits=Trait.LOOKUP,
    shape=_rowwise_lookup_shape,
)


def _sum_fused(table: Array, bags: _Bags, *, kind: str = "ui8fused", use_fp16_accumulation: int = 0) -> Array:
    real = table_kind(kind).real
    return _sum_decoded(table, bags, lambda rows: unfuse_table(table[rows], kind), real, use_fp16_accumulation)


def fused_weighted_sum(table: Array, weights: Array | None, indices: Array, lengths: Array, **layout: Any) -> Array:
    return _sum_fused(table, _by_lengths(table, weights, indices, lengths), **layout)


def fused_sum(table: Array, indices: Array, lengths: Array, **layout: Any) -> Array:
    return fused_weighted_sum(table, None, indices, lengths, **layout)


def fused_embedding_bag(
    table: Array, weights: Array | None, indices: Array, offsets: Array, *, has_end_offset: int = 0, **layout: Any
) -> Array:
    return _sum_fused(table, _by_offsets(table, weights, indices, offsets, has_end_offset), **layout)


# The bits of a code, and the type of the scale and the offset that end each row.
_FUSED_KINDS = {
    "ui8fused": (8, ir.DataType.FLOAT),
    "ui8fusedfp16": (8, ir.DataType.FLOAT16),
    "ui4fused": (4, ir.DataType.FLOAT),
    "ui4fusedfp16": (4, ir.DataType.FLOAT16),
}


def _fused_lookup_shape(site: ShapeSite) -> None:
    bits, real = _FUSED_KINDS[site.attribute("kind", "ui8fused")]
    weighted = site.node.op_type != "FusedRowwiseQuantizedSparseLengthsSum"
    columns = site.size(site.shape(0, 2)[1] - real.bitwidth // 4) * (8 // bits)
    site.output([_bag_count(site, weighted), columns], dtype=site.info(1).dtype if weighted and site.has(1) else real)


operator(
    "FusedRowwiseQuantizedSparseLengthsWeightedSum",
    FOXFIRE,
    kernels={1: fused_weighted_sum},
    inputs=(Role.DATA, Role.DATA, Role.INDICES, Role.INDICES),
    traits=Trait.LOOKUP,
    shape=_fused_lookup_shape,
)
operator(
    "FusedRowwiseQuantizedSparseLengthsSum",
    FOXFIRE,
    kernels={1: fused_sum},
    inputs=(Role.DATA, Role.INDICES, Role.INDICES),
    traits=Trait.LOOKUP,
    shape=_fused_lookup_shape,
)
operator(
    "EmbeddingBagByteRowwiseOffsets",
    FOXFIRE,
    kernels={1: fused_embedding_bag},
    inputs=(Role.DATA, Role.DATA, Role.INDICES, Role.INDICES),
    traits=Trait.LOOKUP,
    shape=_fused_lookup_shape,
)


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


def _pairwise_dot_product_shape(site: ShapeSite) -> None:
    shape, count = site.shape(0, 2), len(site.inputs)
    for index in range(1, count):
        shape = site.equal_shapes(shape, site.shape(index), "the inputs' shapes")
    site.output_like(0, (shape[0], count * (count - 1) // 2))


def _pairwise_products_definition(node: ir.Node, opset: int) -> ir.Value:
    stacked, count = op.Concat(*(op.Unsqueeze(x, [1]) for x in node.inputs), axis=1), len(node.inputs)
    products = op.Flatten(op.MatMul(stacked, swap_last_axes(stacked, 3)))
    below_diagonal = op.NonZero(op.Reshape(op.Trilu(op.Expand(1, [count, count]), -1, upper=0), [-1]))
    return op.Gather(products, op.Reshape(below_diagonal, [count * (count - 1) // 2]), axis=1)


operator(
    "BatchedPairwiseDotProduct",
    FOXFIRE,
    kernels={1: batched_pairwise_dot_product},
    traits=Trait.ONE_FLOAT_TYPE,
    shape=_pairwise_dot_product_shape,
    batch_axes=first_axis_of_all,
    definition=_pairwise_products_definition,
)

# Each lookup in a float table, with the operator that does the same in a fused one.
FUSED_LOOKUPS = {
    "SparseLengthsSum": "FusedRowwiseQuantizedSparseLengthsSum",
    "SparseLengthsWeightedSum": "FusedRowwiseQuantizedSparseLengthsWeightedSum",
    "EmbeddingBag": "EmbeddingBagByteRowwiseOffsets",
}
