"""Glow's operators on dense tensors."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from foxfire.dtypes import Array
from foxfire.graph.symbolic import product
from foxfire.limits import check_tensor_size
from foxfire.operators.glow import FLOATS, INTEGERS
from foxfire.operators.glow.quantized import requantize, valid_scale
from foxfire.operators.glow.segments import last_of_each, sum_segments
from foxfire.operators.kit.arrays import (
    along,
    check_broadcast,
    in_float32,
    invalid_value,
    mismatch,
    normalize_axes,
    normalize_axis,
    widen,
)
from foxfire.operators.kit.axes import every_axis, first_axis, first_axis_of_all
from foxfire.operators.kit.checks import check_positive, check_range, check_rank, check_shape, check_type
from foxfire.operators.kit.costs import CostSite, matrix_product_cost
from foxfire.operators.kit.gradients import GradientSite, attribute, op
from foxfire.operators.kit.ragged import joined_ranges
from foxfire.operators.kit.shapes import ShapeSite, same_shape
from foxfire.operators.kit.sums import combine_at, sum_along
from foxfire.operators.kit.windows import per_axis
from foxfire.operators.numeric.linalg import matmul, product_shape, transposed
from foxfire.operators.record import FOXFIRE, operator
from foxfire.operators.traits import Role, Trait


@in_float32
def fully_connected(x: Array, weights: Array, bias: Array, *, axis: int = 1) -> Array:
    check_type("the input", x, *FLOATS)
    check_type("the weights", weights, x.dtype)
    check_rank("the weights", weights, 2)
    check_shape("the bias", bias, weights.shape[1])
    y = matmul(x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])), weights)
    y += bias
    return y


def _fully_connected_cost(site: CostSite) -> int:
    return math.prod(site.result) * math.prod(site.weights[:1])


def _fully_connected_shape(site: ShapeSite) -> None:
    shape, axis = site.shape(0), site.attribute("axis", 1)
    site.expect(2, site.shape(1, 2)[1])
    site.output_like(0, product_shape(site, (product(shape[:axis]), product(shape[axis:])), site.shape(1)))


def _fully_connected_definition(node: ir.Node, opset: int) -> ir.Value:
    x, *weights = node.inputs
    return op.Gemm(op.Flatten(x, axis=attribute(node, "axis", 1)), *weights)


operator(
    "FullyConnected",
    FOXFIRE,
    kernels={1: fully_connected},
    inputs=(Role.DATA, Role.WEIGHTS, Role.BIAS),
    traits=Trait.PRODUCT | Trait.ONE_FLOAT_TYPE,
    shape=_fully_connected_shape,
    batch_axes=first_axis,
    cost=_fully_connected_cost,
    definition=_fully_connected_definition,
)


def batch_matmul(a: Array, b: Array, *, trans_a: int = 0, trans_b: int = 0) -> Array:
    check_type("the second input", b, a.dtype)
    return matmul(a.swapaxes(-1, -2) if trans_a else a, b.swapaxes(-1, -2) if trans_b else b)


def _batch_matmul_shape(site: ShapeSite) -> None:
    a, b = (transposed(site.shape(index, min_rank=2), site.attribute(f"trans_{x}")) for index, x in enumerate("ab"))
    site.output_like(0, product_shape(site, a, b))


def _batched_definition(node: ir.Node, opset: int) -> ir.Value:
    return (op.MatMul if node.op_type == "BatchMatMul" else op.Add)(*node.inputs)


operator(
    "BatchMatMul",
    FOXFIRE,
    kernels={1: batch_matmul},
    inputs=(Role.DATA, Role.WEIGHTS),
    traits=Trait.PRODUCT,
    shape=_batch_matmul_shape,
    cost=matrix_product_cost,
    definition=_batched_definition,
)


def batched_add(batch: Array, row: Array) -> Array:
    check_type("the slice", row, batch.dtype)
    check_shape("the batch", batch, None, *row.shape)
    return batch + row


@in_float32
def dot_product(a: Array, b: Array) -> Array:
    check_rank("the first input", a, 1, 2)
    check_shape("the second input", b, *a.shape)
    check_type("the second input", b, a.dtype)
    return a * b if a.ndim == 1 else sum_along(a * b, 1)[:, 0].astype(a.dtype)


def _dot_product_shape(site: ShapeSite) -> None:
    shape = site.shape(0, 1 if len(site.shape(0)) == 1 else 2)
    site.output_like(0, site.equal_shapes(shape, site.shape(1), "the inputs' shapes")[:1])


operator("DotProduct", FOXFIRE, kernels={1: dot_product}, shape=_dot_product_shape, batch_axes=first_axis_of_all)


@in_float32
def batch_box_cox(x: Array, power: Array, shift: Array) -> Array:
    check_type("the input", x, *FLOATS)
    check_rank("the input", x, 2)
    check_shape("Lambda1", power, x.shape[1])
    check_shape("Lambda2", shift, x.shape[1])
    logs = np.log(np.maximum(x + shift, 1e-6))
    return np.where(power == 0, logs, np.expm1(power * logs) / power).astype(x.dtype)


def _with_each_row_shape(site: ShapeSite) -> None:
    shape = site.shape(0, 2 if site.node.op_type == "BatchBoxCox" else None, min_rank=1)
    site.expect(1, *shape[1:])
    site.expect(2, *shape[1:])
    site.output_like(0, shape)


operator(
    "BatchedAdd",
    FOXFIRE,
    kernels={1: batched_add},
    shape=_with_each_row_shape,
    batch_axes=first_axis,
    definition=_batched_definition,
)
operator("BatchBoxCox", FOXFIRE, kernels={1: batch_box_cox}, shape=_with_each_row_shape, batch_axes=first_axis)


def replace_nan(x: Array, *, value: float = 0.0) -> Array:
    return np.where(np.isnan(x), x.dtype.type(value), x)


operator(
    "ReplaceNaN", FOXFIRE, kernels={1: replace_nan}, traits=Trait.ELEMENTWISE, shape=same_shape, batch_axes=every_axis
)


def less_or_equal(a: Array, b: Array) -> Array:
    check_type("the second input", b, a.dtype)
    check_broadcast(a, b, itemsize=1)
    return a <= b


operator("CmpLTE", FOXFIRE, kernels={1: less_or_equal})


def select(condition: Array, a: Array, b: Array) -> Array:
    check_type("the condition", condition, "bool")
    check_type("the third input", b, a.dtype)
    check_broadcast(condition, a, b)
    return np.where(condition, a, b)


operator("Select", FOXFIRE, kernels={1: select})


def modulo(x: Array, *, divisor: int, sign_follow_divisor: int = 0) -> Array:
    check_type("the input", x, *INTEGERS)
    if not divisor:
        raise invalid_value("the divisor cannot be 0")
    remainders = np.fmod(x, divisor)
    return np.where(remainders < 0, remainders + divisor, remainders) if sign_follow_divisor else remainders


operator("Modulo", FOXFIRE, kernels={1: modulo}, traits=Trait.ELEMENTWISE, shape=same_shape, batch_axes=every_axis)


def expand_dims(x: Array, *, dims: Sequence[int]) -> Array:
    return np.expand_dims(x, normalize_axes(dims, x.ndim + len(dims)))


operator("ExpandDims", FOXFIRE, kernels={1: expand_dims})


def flip(x: Array, *, axis: int = 0) -> Array:
    return np.flip(x, normalize_axis(axis, x.ndim))


operator("Flip", FOXFIRE, kernels={1: flip})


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


operator("InsertTensor", FOXFIRE, kernels={1: insert_tensor})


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


operator("ScatterData", FOXFIRE, kernels={1: scatter_data})


@in_float32
def cross_entropy_loss(probabilities: Array, labels: Array) -> Array:
    check_type("P", probabilities, *FLOATS)
    check_type("Labels", labels, *INTEGERS)
    check_rank("P", probabilities, 2)
    check_shape("Labels", labels, len(probabilities))
    chosen = probabilities[np.arange(len(labels)), check_range("label", labels, probabilities.shape[1])]
    return -np.log(chosen).sum(keepdims=True)


def _cross_entropy_definition(node: ir.Node, opset: int) -> ir.Value:
    probabilities, labels = node.inputs
    chosen = op.GatherElements(probabilities, op.Reshape(labels, [-1, 1]), axis=1)
    return op.Neg(op.Reshape(op.ReduceSum(op.Log(chosen)), [1]))


operator("CrossEntropyLoss", FOXFIRE, kernels={1: cross_entropy_loss}, definition=_cross_entropy_definition)


def _adaptive_sums(x: Array, axis: int, count: int) -> tuple[Array, Array]:
    """The sums of `count` windows that cover an axis and may overlap, and the windows' sizes."""
    edges = np.arange(count + 1) * x.shape[axis]
    starts = edges[:-1] // count
    lengths = -(-edges[1:] // count) - starts
    sums = sum_segments(np.moveaxis(x, axis, 0), lengths, joined_ranges(starts, lengths))
    return np.moveaxis(sums, 0, axis), along(lengths, axis, x.ndim).astype(x.dtype)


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


def _adaptive_pool_shape(site: ShapeSite) -> None:
    (batch, _, _, channels), (height, width) = site.shape(0, 4), site.attribute("output_size")
    site.output_like(0, (batch, site.size(height), site.size(width), channels))


def _adaptive_pool_gradient(site: GradientSite) -> list[ir.Value]:
    def shares(axis: int) -> ir.Value:
        """How much of each input row, or column, goes into each of the output's."""
        size, count = (op.Gather(op.Shape(each), axis) for each in (site.x, site.y))
        cells, windows = op.Range(0, size, 1), op.Unsqueeze(op.Range(0, count, 1), [1])
        first = op.Div(op.Mul(windows, size), count)
        last = op.Div(op.Sub(op.Mul(op.Add(windows, 1), size), 1), count)
        inside = op.CastLike(op.And(op.LessOrEqual(first, cells), op.LessOrEqual(cells, last)), site.x)
        return op.Div(inside, op.ReduceSum(inside, [1]))

    rows = op.Einsum(site.dy, shares(1), equation="nabc,ah->nhbc")
    return [op.Einsum(rows, shares(2), equation="nhbc,bw->nhwc")]


operator(
    "AdaptiveAvgPool",
    FOXFIRE,
    kernels={1: adaptive_average_pool},
    traits=Trait.WINDOW,
    shape=_adaptive_pool_shape,
    batch_axes=first_axis,
    gradient=_adaptive_pool_gradient,
)
