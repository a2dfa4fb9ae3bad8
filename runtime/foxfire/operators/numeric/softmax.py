"""Softmax, LogSoftmax and Hardmax."""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from foxfire.dtypes import Array
from foxfire.operators.kit.arrays import in_float32, normalize_axis
from foxfire.operators.kit.axes import other_axes
from foxfire.operators.kit.gradients import GradientSite, attribute, op, shaped_like
from foxfire.operators.kit.shapes import ShapeSite
from foxfire.operators.kit.sums import sum_along
from foxfire.operators.record import operator
from foxfire.operators.traits import Trait


def _below_maximum(x: Array, axis: int) -> Array:
    # Subtracting the maximum keeps exp() finite; `initial` admits an empty axis.
    return x - x.max(normalize_axis(axis, x.ndim), keepdims=True, initial=-np.inf)


@in_float32
def softmax(x: Array, *, axis: int = -1) -> Array:
    weights = _below_maximum(x, axis)
    np.exp(weights, out=weights)
    weights /= sum_along(weights, axis)
    return weights


@in_float32
def log_softmax(x: Array, *, axis: int = -1) -> Array:
    shifted = _below_maximum(x, axis)
    # The maximum's own term is 1. Added to the others, it would round away a sum that is tiny.
    peaks = shifted == 0
    others = sum_along(np.exp(shifted) - peaks, axis)
    return shifted - np.log1p(others + (peaks.sum(axis, keepdims=True) - 1).astype(x.dtype))


def hardmax(x: Array, *, axis: int = -1) -> Array:
    axis = normalize_axis(axis, x.ndim)
    y = np.zeros_like(x)
    if x.size:
        np.put_along_axis(y, x.argmax(axis, keepdims=True), 1, axis)
    return y


def _flattened(function: Callable[..., Array]) -> Callable[..., Array]:
    """Before opset 13, all dimensions from `axis` onwards are normalised together."""

    def apply(x: Array, *, axis: int = 1) -> Array:
        if axis != x.ndim:
            axis = normalize_axis(axis, x.ndim)
        matrix = x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))
        return function(matrix, axis=1).reshape(x.shape)

    return apply


def _softmax_shape(site: ShapeSite) -> None:
    shape = site.shape(0)
    axis = site.axis(len(shape), 1 if site.opset < 13 else -1)
    if site.opset < 13:
        site.parameters["axes"] = tuple(range(axis, len(shape)))
    site.output(shape)


def _softmax_gradient(site: GradientSite) -> list[ir.Value]:
    y, dy, axis = site.y, site.dy, attribute(site.node, "axis", -1 if site.opset >= 13 else 1)
    if site.opset < 13:  # All dimensions from `axis` onwards are normalised together.
        y, dy, axis = op.Flatten(y, axis=axis), op.Flatten(dy, axis=axis), 1
    if site.node.op_type == "Softmax":
        dx = op.Mul(y, op.Sub(dy, op.ReduceSum(op.Mul(dy, y), [axis])))
    else:
        dx = op.Sub(dy, op.Mul(op.Exp(y), op.ReduceSum(dy, [axis])))
    return [shaped_like(dx, site.x)]


operator(
    "Softmax",
    kernels={1: _flattened(softmax), 13: softmax},
    traits=Trait.NORMALIZATION,
    shape=_softmax_shape,
    batch_axes=other_axes,
    gradient=_softmax_gradient,
)
operator(
    "LogSoftmax",
    kernels={1: _flattened(log_softmax), 13: log_softmax},
    traits=Trait.NORMALIZATION,
    shape=_softmax_shape,
    batch_axes=other_axes,
    gradient=_softmax_gradient,
)
operator("Hardmax", kernels={1: _flattened(hardmax), 13: hardmax}, shape=_softmax_shape, batch_axes=other_axes)
