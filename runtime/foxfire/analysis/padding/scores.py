"""Bounds an attention's scores from its weights, to tell whether a mask such as -10000 hides a key whatever the text.

Queries and keys are mostly projections of a normalised vector, whose length is known.
"""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from foxfire.analysis.padding.batches import TextBatch, masks_of
from foxfire.analysis.sources import element_sources
from foxfire.dtypes import Array
from foxfire.graph.function import small_constant
from foxfire.operators.kit.parameters import axes_of, slice_steps

# Beyond any score, so that it needs no bound.
WIDE_MARGIN = 1e30
# A score this far below the highest has a weight of exactly 0 in float32.
_VANISHING = 104
# The scores are themselves rounded.
_SPARE = 1.1
# A longer chain is no projection, and each Add may double the work.
_MOST_STEPS = 8


class _UnboundedError(Exception):
    pass


class _Ellipsoid(NamedTuple):
    """Each vector along the last axis is `u @ axes + centre`, for some u of length 1 at most.

    If `axes` is a vector, it is the diagonal of that matrix.
    """

    axes: Array
    centre: Array

    def columns(self, first: int, count: int) -> "_Ellipsoid":
        return _Ellipsoid(self.axes[..., first : first + count], self.centre[first : first + count])

    def reach(self) -> float:
        """No vector is longer."""
        if not np.isfinite(self.axes).all():
            raise _UnboundedError
        squares = self.axes**2 if self.axes.ndim == 1 else np.linalg.eigvalsh(self.axes.T @ self.axes)
        return math.sqrt(squares.max(initial=0)) + float(np.linalg.norm(self.centre))


def hiding_margin(attention: ir.Node, batch: TextBatch) -> float:
    """How much less must be added to a key's score than to another's, for it to have no weight."""
    try:
        queries, keys = (_longest_head(value, batch) for value in attention.inputs[:2])
    except _UnboundedError:
        return WIDE_MARGIN
    highest = queries * keys * abs(attention.attributes.get_float("scale", 1.0))
    return min(WIDE_MARGIN, 2 * _SPARE * highest + _VANISHING)


def has_mild_mask(attention: ir.Node) -> bool:
    """Whether the margin seems worth reading the weights for. It is a guess, on which no answer depends."""
    constants = (small_constant(value) for value in element_sources(masks_of(attention)))
    numbers = (
        float(each.item()) for each in constants if each is not None and each.size == 1 and each.dtype.kind == "f"
    )
    return any(_VANISHING < abs(number) < WIDE_MARGIN for number in numbers)


def _producer(value: ir.Value | None, batch: TextBatch) -> ir.Node:
    node = value.producer() if value else None
    if node is None or node.domain or not batch.shapes.has_rule(node):
        raise _UnboundedError
    return node


def _longest_head(value: ir.Value | None, batch: TextBatch) -> float:
    """Of [row, head, position, size], made by Transpose(Reshape([row, position, head * size]))."""
    swap = _producer(value, batch)
    if swap.op_type != "Transpose" or axes_of(swap, batch.shapes) != (0, 2, 1, 3):
        raise _UnboundedError
    split, (_, heads, _, size) = _producer(swap.inputs[0], batch), batch.shape(value)
    if not (isinstance(heads, int) and isinstance(size, int) and heads * size):
        raise _UnboundedError
    if split.op_type != "Reshape" or batch.shape(split.inputs[0])[-1:] != (heads * size,):
        raise _UnboundedError
    whole = _ellipsoid(split.inputs[0], batch, _MOST_STEPS)
    return float(np.max([whole.columns(head * size, size).reach() for head in range(heads)]))


def _weights(value: ir.Value | None, *ranks: int) -> Array:
    tensor = value.const_value if value else None
    if tensor is None or len(tensor.shape) not in ranks or not tensor.dtype.is_floating_point():
        raise _UnboundedError
    return tensor.numpy().astype(np.float64)


def _ball(radius: float, width: int) -> _Ellipsoid:
    return _Ellipsoid(np.full(width, radius), np.zeros(width))


def _ellipsoid(value: ir.Value | None, batch: TextBatch, steps: int) -> _Ellipsoid:
    node, shape = _producer(value, batch), batch.shape(value)
    if not steps or len(shape) < 2 or not isinstance(width := shape[-1], int):
        raise _UnboundedError
    first, second, third = (*node.inputs, None, None)[:3]
    axis = node.attributes.get_int("axis")

    def of(source: ir.Value | None) -> _Ellipsoid:
        return _ellipsoid(source, batch, steps - 1)

    def by_column(constant: ir.Value | None) -> Array:
        return np.broadcast_to(_weights(constant, 0, 1), width)

    match node.op_type:
        case "LayerNormalization" if axis in (None, -1, len(shape) - 1) and value is node.outputs[0]:
            if node.attributes.get_float("epsilon", 0) >= 0:
                return _Ellipsoid(by_column(second) * math.sqrt(width), by_column(third) if third else np.zeros(width))
        case "MatMul":
            (axes, centre), matrix = of(first), _weights(second, 2)
            return _Ellipsoid(axes[:, None] * matrix if axes.ndim == 1 else axes @ matrix, centre @ matrix)
        case "Add" if first and second and {batch.shape(first)[-1:], batch.shape(second)[-1:]} == {(width,)}:
            x, addend = (second, first) if first.const_value is not None else (first, second)
            if addend.const_value is None:
                return _ball(of(x).reach() + of(addend).reach(), width)
            axes, centre = of(x)
            return _Ellipsoid(axes, centre + by_column(addend))
        case "Split" if axis in (-1, len(shape) - 1):
            sizes = [batch.shape(part)[-1] for part in node.outputs[: node.outputs.index(value)]]
            if isinstance(start := sum(sizes), int):
                return of(first).columns(start, width)
        case "Reshape" | "Squeeze" | "Unsqueeze" if batch.shape(first)[-1:] == (width,):
            return of(first)
        case "Slice" if batch.shape(first)[-1] == width and slice_steps(node, batch.shapes)[-1] == (0, 1):
            return of(first)
        case "Gather" if axis == 1 and len(batch.shape(first)) > 2:
            return of(first)
        case "Gather" if not axis:
            return _ball(float(np.linalg.norm(_weights(first, 2), axis=1).max(initial=0)), width)
    raise _UnboundedError
