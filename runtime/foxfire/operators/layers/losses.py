"""Classification losses."""

from typing import Any

import numpy as np

from foxfire.dtypes import Array
from foxfire.operators.kit.arrays import check_choice, in_float32, mismatch
from foxfire.operators.kit.checks import check_range, check_shape
from foxfire.operators.kit.shapes import ShapeSite
from foxfire.operators.numeric.softmax import log_softmax
from foxfire.operators.record import operator


@in_float32
def negative_log_likelihood(
    x: Array, target: Array, weight: Array | None = None, *, ignore_index: int | None = None, reduction: str = "mean"
) -> Array:
    check_choice("reduction", reduction, ("none", "sum", "mean"))
    if x.ndim < 2:
        raise mismatch(f"the scores must have a batch and classes, got shape {list(x.shape)}")
    check_shape("the labels", target, len(x), *x.shape[2:])
    check_shape("the weights", weight, x.shape[1])
    counted = target != ignore_index
    check_range("label", target[counted], x.shape[1])
    labels = np.where(counted, target, 0)
    factors = counted.astype(x.dtype) if weight is None else weight[labels] * counted
    losses = np.where(counted, -np.take_along_axis(x, labels[:, None], 1)[:, 0] * factors, 0)
    if reduction == "none":
        return losses
    divisor = factors.sum(dtype=np.float64) if reduction == "mean" else 1
    return np.asarray(losses.sum(dtype=np.float64) / divisor, x.dtype)


@in_float32
def softmax_cross_entropy(
    scores: Array, labels: Array, weights: Array | None = None, **attributes: Any
) -> tuple[Array, Array]:
    logs = log_softmax(scores, axis=1)
    return negative_log_likelihood(logs, labels, weights, **attributes), logs


def _loss_shape(site: ShapeSite) -> None:
    shape = site.shape(0, min_rank=2)
    labels = site.equal_shapes(shape[:1] + shape[2:], site.shape(1), "the scores' and the labels' shapes")
    site.expect(2, shape[1])
    site.output(labels if site.attribute("reduction") == "none" else ())
    site.output(shape)


operator("NegativeLogLikelihoodLoss", kernels={12: negative_log_likelihood}, shape=_loss_shape)
operator("SoftmaxCrossEntropyLoss", kernels={12: softmax_cross_entropy}, shape=_loss_shape)
