"""Activation functions, and the Softmax family."""

import math
from collections.abc import Callable

import numpy as np

from foxfire.dtypes import Array
from foxfire.kernels.common import check_choice, in_float32, mismatch, normalize_axis
from foxfire.kernels.elementwise import clip
from foxfire.kernels.registry import kernel
from foxfire.kernels.special import erf
from foxfire.kernels.sums import sum_along


@kernel("Relu", since=6)
def relu(x: Array) -> Array:
    return clip(x, np.zeros((), x.dtype))


@kernel("LeakyRelu", since=6)
@in_float32
def leaky_relu(x: Array, *, alpha: float = 0.01) -> Array:
    return np.where(x < 0, x * alpha, x)


@kernel("PRelu", since=7)
def prelu(x: Array, slope: Array) -> Array:
    if slope.ndim > x.ndim or any(s not in (1, d) for s, d in zip(slope.shape[::-1], x.shape[::-1], strict=False)):
        raise mismatch(f"slope of shape {list(slope.shape)} does not broadcast to {list(x.shape)}")
    return np.where(x < 0, x * slope, x)


@kernel("ThresholdedRelu", since=1)
@in_float32
def thresholded_relu(x: Array, *, alpha: float = 1.0) -> Array:
    return np.where(x > alpha, x, 0)


@kernel("Elu", since=6)
@in_float32
def elu(x: Array, *, alpha: float = 1.0) -> Array:
    return np.where(x < 0, alpha * np.expm1(x), x)


@kernel("Selu", since=6)
@in_float32
def selu(x: Array, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Array:
    return gamma * elu(x, alpha=alpha)


@kernel("Celu", since=12)
@in_float32
def celu(x: Array, *, alpha: float = 1.0) -> Array:
    return np.where(x < 0, alpha * np.expm1(x / alpha), x)


@kernel("Sigmoid", since=6)
@in_float32
def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


@kernel("HardSigmoid", since=6)
@in_float32
def hard_sigmoid(x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return np.clip(alpha * x + beta, 0, 1)


@kernel("HardSwish", since=14)
@in_float32
def hard_swish(x: Array) -> Array:
    return x * hard_sigmoid(x, alpha=1 / 6, beta=0.5)


@kernel("Swish", since=24)
@in_float32
def swish(x: Array, *, alpha: float = 1.0) -> Array:
    return x * sigmoid(alpha * x)


@kernel("Softplus")
@in_float32
def softplus(x: Array) -> Array:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


@kernel("Softsign")
@in_float32
def softsign(x: Array) -> Array:
    return x / (1 + np.abs(x))


@kernel("Mish", since=18)
@in_float32
def mish(x: Array) -> Array:
    return x * np.tanh(softplus(x))


@kernel("Gelu", since=20)
@in_float32
def gelu(x: Array, *, approximate: str = "none") -> Array:
    check_choice("approximate", approximate, ("none", "tanh"))
    if approximate == "tanh":
        gate = np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))
    else:
        gate = erf(x * math.sqrt(0.5))
    gate += 1
    gate *= 0.5
    gate *= x
    return gate


@kernel("Shrink", since=9)
@in_float32
def shrink(x: Array, *, bias: float = 0.0, lambd: float = 0.5) -> Array:
    return np.where(x < -lambd, x + bias, np.where(x > lambd, x - bias, 0)).astype(x.dtype)


def _below_maximum(x: Array, axis: int) -> Array:
    # Subtracting the maximum keeps exp() finite; `initial` admits an empty axis.
    return x - x.max(normalize_axis(axis, x.ndim), keepdims=True, initial=-np.inf)


@kernel("Softmax", since=13)
@in_float32
def softmax(x: Array, *, axis: int = -1) -> Array:
    weights = _below_maximum(x, axis)
    np.exp(weights, out=weights)
    weights /= sum_along(weights, axis)
    return weights


@kernel("LogSoftmax", since=13)
@in_float32
def log_softmax(x: Array, *, axis: int = -1) -> Array:
    shifted = _below_maximum(x, axis)
    # The maximum's own term is 1. Added to the others, it would round away a sum that is tiny.
    peaks = shifted == 0
    others = sum_along(np.exp(shifted) - peaks, axis)
    return shifted - np.log1p(others + (peaks.sum(axis, keepdims=True) - 1).astype(x.dtype))


@kernel("Hardmax", since=13)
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


kernel("Softmax")(_flattened(softmax))
kernel("LogSoftmax")(_flattened(log_softmax))
kernel("Hardmax")(_flattened(hardmax))


def _gate(activated: Array, value: Array) -> Array:
    if activated.shape != value.shape:
        raise mismatch(f"the gate and the value differ in shape: {list(activated.shape)} and {list(value.shape)}")
    return activated * value


@kernel("SwiGLU", since=28)
@in_float32
def swish_gated(gate: Array, value: Array, *, alpha: float = 1.0) -> Array:
    return _gate(swish(gate, alpha=alpha), value)


@kernel("GeGLU", since=29)
@in_float32
def gelu_gated(gate: Array, value: Array, *, approximate: str = "none") -> Array:
    return _gate(gelu(gate, approximate=approximate), value)
