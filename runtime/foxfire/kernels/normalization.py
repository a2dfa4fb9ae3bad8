"""Normalisation layers."""

import math
from collections.abc import Sequence

import numpy as np

from foxfire.dtypes import Array, numpy_type
from foxfire.kernels.common import (
    along,
    broadcast_shape,
    check_choice,
    in_float32,
    invalid_value,
    mismatch,
    normalize_axes,
    normalize_axis,
    widen,
)
from foxfire.kernels.pooling import average_pool, spatial_axes
from foxfire.kernels.registry import kernel
from foxfire.kernels.sums import mean_along, sum_along


def _moments(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array, Array]:
    """The mean, a new array of the deviations from it, and the variance."""
    mean = mean_along(x, axes)
    deviations = x - mean
    return mean, deviations, mean_along(np.square(deviations), axes)


def _per_channel(vector: Array, x: Array) -> Array:
    channels = x.shape[1] if x.ndim > 1 else 1
    if vector.size != channels:
        raise mismatch(f"expected a value for each of {channels} channels, got shape {list(vector.shape)}")
    return along(widen(vector), 1, x.ndim)


def _fitting(parameter: Array, x: Array) -> Array:
    if parameter.shape != x.shape[-1:] and broadcast_shape(x.shape, parameter.shape) != x.shape:
        raise mismatch(f"shape {list(parameter.shape)} does not broadcast to {list(x.shape)}")
    return widen(parameter)


@kernel("BatchNormalization", since=14)
def batch_normalization(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> tuple[Array, ...]:
    """In training it also gives the running mean and variance, and then those of this batch."""
    gain, shift, old_mean, old_variance = (_per_channel(each, x) for each in (scale, bias, mean, variance))
    if training_mode:
        used_mean, y, used_variance = _moments(widen(x), (0, *range(2, x.ndim)))
    else:
        used_mean, y, used_variance = old_mean, widen(x) - old_mean, old_variance
    y *= gain / np.sqrt(used_variance + epsilon)
    y += shift
    if not training_mode:
        return (y.astype(x.dtype, copy=False),)
    running_mean = old_mean * momentum + used_mean * (1 - momentum)
    running_variance = old_variance * momentum + used_variance * (1 - momentum)
    statistics = (running_mean, running_variance, used_mean, used_variance)
    return y.astype(x.dtype, copy=False), *(each.reshape(mean.shape).astype(mean.dtype) for each in statistics)


@kernel("InstanceNormalization", since=6)
@in_float32
def instance_normalization(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    _, y, variance = _moments(x, spatial_axes(x))
    y *= _per_channel(scale, x) / np.sqrt(variance + epsilon)
    y += _per_channel(bias, x)
    return y


@kernel("GroupNormalization", since=21)
@in_float32
def group_normalization(
    x: Array, scale: Array, bias: Array, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Array:
    if x.ndim < 2 or num_groups < 1 or x.shape[1] % num_groups:
        raise mismatch(f"the channels of shape {list(x.shape)} do not make {num_groups} groups")
    _, y, variance = _moments(x.reshape(len(x), num_groups, math.prod(x.shape[1:]) // num_groups), (2,))
    y /= np.sqrt(variance + epsilon)
    return y.reshape(x.shape) * _per_channel(scale, x) + _per_channel(bias, x)


@kernel("GroupNormalization", since=18)
def group_normalization_by_group(
    x: Array, scale: Array, bias: Array, *, num_groups: int, epsilon: float = 1e-5
) -> Array:
    """Before opset 21 there is one scale and one bias for each group."""
    scale, bias = (each.repeat(x.shape[1] // num_groups) for each in (scale, bias))
    return group_normalization(x, scale, bias, num_groups=num_groups, epsilon=epsilon)


def _trailing_axes(x: Array, axis: int) -> tuple[int, ...]:
    return tuple(range(normalize_axis(axis, x.ndim), x.ndim))


@kernel("LayerNormalization", since=17)
def layer_normalization(
    x: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    output_count: int = 3,
) -> tuple[Array, Array, Array]:
    mean, y, variance = _moments(widen(x), _trailing_axes(x, axis))
    inverse = 1 / np.sqrt(variance + epsilon)
    y *= inverse
    y *= _fitting(scale, x)
    if bias is not None:
        y += _fitting(bias, x)
    stash = numpy_type(stash_type if stash_type and output_count > 1 else 1)  # It is only the statistics' type.
    return y.astype(x.dtype, copy=False), mean.astype(stash, copy=False), inverse.astype(stash, copy=False)


@kernel("RMSNormalization", since=23)
def rms_normalization(x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Array:
    x = widen(x)
    y = x / np.sqrt(mean_along(np.square(x), _trailing_axes(x, axis)) + epsilon)
    return (y * _fitting(scale, x)).astype(scale.dtype, copy=False)


@kernel("MeanVarianceNormalization", since=9)
@in_float32
def mean_variance_normalization(x: Array, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Array:
    _, deviations, variance = _moments(x, normalize_axes(axes or range(x.ndim), x.ndim))
    return deviations / (np.sqrt(variance) + epsilon)


@kernel("LpNormalization")
@in_float32
def lp_normalization(x: Array, *, axis: int = -1, p: int = 2) -> Array:
    check_choice("p", p, (1, 2))
    norm = sum_along(np.abs(x) ** p, normalize_axis(axis, x.ndim)) ** (1 / p)
    return np.where(norm == 0, 0, x / norm)


@kernel("LRN")
@in_float32
def local_response_normalization(
    x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Array:
    if size < 1:
        raise invalid_value(f"size must be positive, got {size}")
    # The channels become the first spatial axis of a pool.
    squares = np.square(x).reshape(len(x), 1, x.shape[1], math.prod(x.shape[2:]))
    means = average_pool(squares, kernel_shape=(size, 1), pads=((size - 1) // 2, 0, size // 2, 0), count_include_pad=1)
    return x / (bias + alpha * means.reshape(x.shape)) ** beta
