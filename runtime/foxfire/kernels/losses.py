"""Classification losses."""

from typing import Any

import numpy as np

from foxfire.dtypes import Array
from foxfire.kernels.activations import log_softmax
from foxfire.kernels.checks import check_range, check_shape
from foxfire.kernels.common import check_choice, in_float32, mismatch
from foxfire.kernels.registry import kernel


@kernel("NegativeLogLikelihoodLoss", since=12)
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


@kernel("SoftmaxCrossEntropyLoss", since=12)
@in_float32
def softmax_cross_entropy(
    scores: Array, labels: Array, weights: Array | None = None, **attributes: Any
) -> tuple[Array, Array]:
    logs = log_softmax(scores, axis=1)
    return negative_log_likelihood(logs, labels, weights, **attributes), logs
