"""Derivatives of the operators that move, repeat and look up elements."""

import onnx_ir as ir

from foxfire.passes.gradients.step import Step, attribute, derivative, dimension, op, shaped_like


@derivative("Flatten", "Reshape", "Squeeze", "Unsqueeze")
def _reshape(step: Step) -> list[ir.Value]:
    return [shaped_like(step.dy, step.x)]


@derivative("Transpose")
def _transpose(step: Step) -> list[ir.Value]:
    order = attribute(step.node, "perm")
    return [op.Transpose(step.dy, perm=sorted(range(len(order)), key=order.__getitem__) if order else None)]


@derivative("Concat")
def _concat(step: Step) -> list[ir.Value]:
    axis = attribute(step.node, "axis", 1)
    sizes = op.Concat(*(dimension(x, axis) for x in step.inputs), axis=0)
    return list(op.node("Split", step.dy, sizes, axis=axis, outputs=len(step.inputs)).outputs)


@derivative("Split")
def _split(step: Step) -> list[ir.Value]:
    return [op.Concat(*step.gradients, axis=attribute(step.node, "axis", 0))]


@derivative("DepthToSpace", "Gather", "GatherElements", "GatherND", "Slice", "SpaceToDepth", "Tile")
def _select(step: Step) -> list[ir.Value]:
    """The same operator, applied to the positions of x's elements, tells where each element of y came from."""
    positions = shaped_like(op.Range(0, op.Size(step.x), 1), step.x)
    return [add_at(step.x, step.again(positions).outputs[0], step.dy)]


def add_at(like: ir.Value, positions: ir.Value, amounts: ir.Value) -> ir.Value:
    """Zeros in the shape of `like`, with each of `amounts` added at its flat position."""
    zeros = op.Expand(op.CastLike(0.0, amounts), op.Unsqueeze(op.Size(like), [0]))
    flat = op.ScatterElements(zeros, op.Reshape(positions, [-1]), op.Reshape(amounts, [-1]), reduction="add")
    return shaped_like(flat, like)


@derivative("SparseLengthsSum", "SparseLengthsWeightedSum", domain="ai.foxfire")
def _segment_sum(step: Step) -> list[ir.Value]:
    data, *weights, indices, lengths = step.inputs
    table, dy = op.Flatten(data), op.Flatten(step.dy)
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
