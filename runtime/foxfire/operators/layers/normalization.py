"""Normalisation layers."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from foxfire.dtypes import Array, numpy_type
from foxfire.operators.kit.arrays import (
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
from foxfire.operators.kit.axes import OPAQUE, AxesSite, Flow, aligned, first_axis, other_axes
from foxfire.operators.kit.checks import check_rank
from foxfire.operators.kit.facts import Shape
from foxfire.operators.kit.gradients import attribute, op
from foxfire.operators.kit.legacy import with_memory_hint
from foxfire.operators.kit.shapes import ShapeSite, along_axis_shape
from foxfire.operators.kit.sums import mean_along, sum_along
from foxfire.operators.kit.windows import WindowAttributes
from foxfire.operators.layers.pooling import average_pool, spatial_axes
from foxfire.operators.record import operator
from foxfire.operators.traits import Role, Trait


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


def _early_batch_normalization(
    x: Array,
    *parameters: Array,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    is_test: int = 0,
    consumed_inputs: object = None,
    output_count: int,
) -> tuple[Array, ...]:
    """Asking for the statistics selects training. Without `spatial`, each element of an example is a channel."""
    by_element = not spatial and parameters[0].size == math.prod(x.shape[1:])
    y, *statistics = batch_normalization(
        x.reshape(len(x), parameters[0].size) if by_element else x,
        *parameters,
        epsilon=epsilon,
        momentum=momentum,
        training_mode=output_count > 1 and not is_test,
    )
    return y.reshape(x.shape), *statistics


def _batch_norm_axes(site: AxesSite) -> Flow:
    training = site.flag("training_mode") or len(site.node.outputs) > 1 or not site.flag("is_test", 1)
    return OPAQUE if training else site.shared(site.all_but([1]))


def _require_per_channel(site: ShapeSite, shape: Shape) -> None:
    for index in filter(site.has, range(1, len(site.inputs))):
        site.equal_shapes(site.shape(index), shape, f"the channels and the size of input {index}")


def _batch_norm_shape(site: ShapeSite) -> None:
    shape = site.shape(0, min_rank=1)
    site.output(shape)
    if not site.attribute("spatial", 1):
        return site.mark_incomplete()
    _require_per_channel(site, shape[1:2] or (1,))
    for _ in range(4):
        site.output(shape[1:2] or (1,))


def _batch_norm_definition(node: ir.Node, opset: int) -> ir.Value:
    x = op.Reshape(node.inputs[0], [0, 0, -1])
    scale, bias, mean, variance = (op.Reshape(op.CastLike(each, x), [0, -1]) for each in node.inputs[1:])
    if attribute(node, "training_mode") or len(node.outputs) > 1:
        centred = op.Sub(x, op.ReduceMean(x, [0, 2]))
        variance = op.ReduceMean(op.Mul(centred, centred), [0, 2])
    else:
        centred = op.Sub(x, mean)
    factor = op.Div(scale, op.Sqrt(op.Add(variance, attribute(node, "epsilon", 1e-5))))
    return op.Reshape(op.Add(op.Mul(centred, factor), bias), op.Shape(node.inputs[0]), allowzero=1)


operator(
    "BatchNormalization",
    kernels={1: _early_batch_normalization, 14: batch_normalization},
    inputs=(Role.DATA, Role.WEIGHTS, Role.BIAS, Role.STATISTIC, Role.STATISTIC),
    traits=Trait.NORMALIZATION,
    shape=_batch_norm_shape,
    batch_axes=_batch_norm_axes,
    definition=_batch_norm_definition,
)


@in_float32
def instance_normalization(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    _, y, variance = _moments(x, spatial_axes(x))
    y *= _per_channel(scale, x) / np.sqrt(variance + epsilon)
    y += _per_channel(bias, x)
    return y


@in_float32
def group_normalization(
    x: Array, scale: Array, bias: Array, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Array:
    if x.ndim < 2 or num_groups < 1 or x.shape[1] % num_groups:
        raise mismatch(f"the channels of shape {list(x.shape)} do not make {num_groups} groups")
    _, y, variance = _moments(x.reshape(len(x), num_groups, math.prod(x.shape[1:]) // num_groups), (2,))
    y /= np.sqrt(variance + epsilon)
    return y.reshape(x.shape) * _per_channel(scale, x) + _per_channel(bias, x)


def group_normalization_by_group(
    x: Array, scale: Array, bias: Array, *, num_groups: int, epsilon: float = 1e-5
) -> Array:
    """Before opset 21 there is one scale and one bias for each group."""
    scale, bias = (each.repeat(x.shape[1] // num_groups) for each in (scale, bias))
    return group_normalization(x, scale, bias, num_groups=num_groups, epsilon=epsilon)


def _instance_norm_shape(site: ShapeSite) -> None:
    shape, groups = site.shape(0, min_rank=2), site.attribute("num_groups")
    if groups is not None:
        site.divide(shape[1], groups, "the channels")
    _require_per_channel(site, (groups,) if groups and site.opset < 21 else shape[1:2])
    site.parameters["axes"] = tuple(range(2, len(shape)))
    site.output(shape)


operator(
    "InstanceNormalization",
    kernels=with_memory_hint(instance_normalization),
    inputs=(Role.DATA, Role.WEIGHTS, Role.BIAS),
    traits=Trait.NORMALIZATION,
    shape=_instance_norm_shape,
    batch_axes=first_axis,
)
operator(
    "GroupNormalization",
    kernels={18: group_normalization_by_group, 21: group_normalization},
    inputs=(Role.DATA, Role.WEIGHTS, Role.BIAS),
    traits=Trait.NORMALIZATION,
    shape=_instance_norm_shape,
    batch_axes=first_axis,
)


def _trailing_axes(x: Array, axis: int) -> tuple[int, ...]:
    return tuple(range(normalize_axis(axis, x.ndim), x.ndim))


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


def rms_normalization(x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Array:
    x = widen(x)
    y = x / np.sqrt(mean_along(np.square(x), _trailing_axes(x, axis)) + epsilon)
    return (y * _fitting(scale, x)).astype(scale.dtype, copy=False)


def layer_norm_axes(site: AxesSite) -> Flow:
    labels = site.all_but(site.axes)
    return Flow([aligned(labels, rank) for rank in site.ranks], [labels] * 3)


def layer_norm_shape(site: ShapeSite) -> None:
    shape = site.shape(0)
    axis = site.axis(len(shape), -1)
    site.parameters["axes"] = tuple(range(axis, len(shape)))
    for index in filter(site.has, (1, 2)):
        site.broadcast_to(site.shape(index), shape)
    site.output(shape, dtype=site.info(0 if site.node.op_type == "LayerNormalization" else 1).dtype)
    for _ in range(2):
        site.output(shape[:axis] + (1,) * (len(shape) - axis), dtype=ir.DataType(site.attribute("stash_type", 1)))


def _layer_norm_definition(node: ir.Node, opset: int) -> ir.Value:
    x, scale, bias = (*node.inputs, None)[:3]
    rows = op.Flatten(x, axis=attribute(node, "axis", -1))
    centred = op.Sub(rows, op.ReduceMean(rows, [1]))
    deviation = op.Sqrt(op.Add(op.ReduceMean(op.Mul(centred, centred), [1]), attribute(node, "epsilon", 1e-5)))
    scaled = op.Mul(op.Reshape(op.Div(centred, deviation), op.Shape(x), allowzero=1), scale)
    return scaled if bias is None else op.Add(scaled, bias)


operator(
    "LayerNormalization",
    kernels={1: layer_normalization, 17: layer_normalization},
    inputs=(Role.DATA, Role.WEIGHTS, Role.BIAS),
    traits=Trait.NORMALIZATION,
    shape=layer_norm_shape,
    batch_axes=layer_norm_axes,
    definition=_layer_norm_definition,
)
operator(
    "RMSNormalization",
    kernels={23: rms_normalization},
    inputs=(Role.DATA, Role.WEIGHTS),
    traits=Trait.NORMALIZATION,
    shape=layer_norm_shape,
    batch_axes=layer_norm_axes,
)


@in_float32
def mean_variance_normalization(x: Array, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Array:
    _, deviations, variance = _moments(x, normalize_axes(axes or range(x.ndim), x.ndim))
    return deviations / (np.sqrt(variance) + epsilon)


@in_float32
def _early_mean_variance_normalization(x: Array, *, across_channels: int = 0, normalize_variance: int = 1) -> Array:
    check_rank("the image", x, 4)
    axes = (0, 1, 2, 3) if across_channels else (0, 2, 3)
    return mean_variance_normalization(x, axes=axes) if normalize_variance else x - mean_along(x, axes)


def _mean_variance_norm_shape(site: ShapeSite) -> None:
    default = (0, 1, 2, 3) if site.attribute("across_channels") else (0, 2, 3)
    site.parameters["axes"] = tuple(sorted(site.axes(site.attribute("axes", default), len(site.shape(0)))))
    site.output(site.shape(0))


operator(
    "MeanVarianceNormalization",
    kernels={1: _early_mean_variance_normalization, 9: mean_variance_normalization},
    traits=Trait.NORMALIZATION,
    shape=_mean_variance_norm_shape,
    batch_axes=other_axes,
)


@in_float32
def lp_normalization(x: Array, *, axis: int = -1, p: int = 2) -> Array:
    check_choice("p", p, (1, 2))
    norm = sum_along(np.abs(x) ** p, normalize_axis(axis, x.ndim)) ** (1 / p)
    return np.where(norm == 0, 0, x / norm)


operator(
    "LpNormalization",
    kernels={1: lp_normalization},
    traits=Trait.NORMALIZATION,
    shape=along_axis_shape,
    batch_axes=other_axes,
)


@in_float32
def local_response_normalization(
    x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Array:
    if size < 1:
        raise invalid_value(f"size must be positive, got {size}")
    # The channels become the first spatial axis of a pool.
    squares = np.square(x).reshape(len(x), 1, x.shape[1], math.prod(x.shape[2:]))
    window = WindowAttributes(kernel_shape=(size, 1), pads=((size - 1) // 2, 0, size // 2, 0))
    means = average_pool(squares, window=window, count_include_pad=1)
    return x / (bias + alpha * means.reshape(x.shape)) ** beta


def _local_response_norm_shape(site: ShapeSite) -> None:
    site.output(site.shape(0, min_rank=2))


def _local_response_definition(node: ir.Node, opset: int) -> ir.Value:
    (x,), size = node.inputs, attribute(node, "size")
    squares = op.Unsqueeze(op.Reshape(op.Mul(x, x), [0, 0, -1]), [1])
    pads = [(size - 1) // 2, 0, size // 2, 0]
    mean = op.AveragePool(squares, kernel_shape=[size, 1], pads=pads, count_include_pad=1)
    base = op.Add(op.Mul(mean, attribute(node, "alpha", 1e-4)), attribute(node, "bias", 1.0))
    return op.Mul(x, op.Reshape(op.Pow(base, -attribute(node, "beta", 0.75)), op.Shape(x), allowzero=1))


operator(
    "LRN",
    kernels={1: local_response_normalization},
    traits=Trait.NORMALIZATION | Trait.QUANTIZABLE,
    shape=_local_response_norm_shape,
    batch_axes=first_axis,
    definition=_local_response_definition,
)
