"""Activation functions."""

import math

import numpy as np

from foxfire.dtypes import Array
from foxfire.graph.symbolic import if_zero, maximum
from foxfire.operators.elementwise.arithmetic import clip
from foxfire.operators.elementwise.erf import erf
from foxfire.operators.elementwise.rules import broadcasting_axes, of_equal_rank, unary_operator
from foxfire.operators.kit.arrays import along, check_choice, in_float32, mismatch
from foxfire.operators.kit.gradients import op
from foxfire.operators.kit.legacy import with_memory_hint
from foxfire.operators.kit.shapes import ShapeSite
from foxfire.operators.record import operator
from foxfire.operators.traits import Role, Trait


def relu(x: Array) -> Array:
    return clip(x, np.zeros((), x.dtype))


unary_operator(
    "Relu",
    kernels=with_memory_hint(relu),
    traits=Trait.QUANTIZABLE | Trait.CLAMP,
    on_sizes=lambda site, a: maximum(a, 0),
    gradient=lambda x, y, dy: op.Where(op.Greater(y, 0.0), dy, 0.0),
)


@in_float32
def leaky_relu(x: Array, *, alpha: float = 0.01) -> Array:
    return np.where(x < 0, x * alpha, x)


unary_operator("LeakyRelu", kernels=with_memory_hint(leaky_relu), traits=Trait.QUANTIZABLE)


def prelu(x: Array, slope: Array) -> Array:
    if slope.ndim > x.ndim or any(s not in (1, d) for s, d in zip(slope.shape[::-1], x.shape[::-1], strict=False)):
        raise mismatch(f"slope of shape {list(slope.shape)} does not broadcast to {list(x.shape)}")
    return np.where(x < 0, x * slope, x)


def _early_prelu(x: Array, slope: Array) -> Array:
    """A vector of slopes has one for each channel."""
    by_channel = slope.ndim == 1 and x.shape[1:2] == slope.shape
    return prelu(x, along(slope, 1, x.ndim) if by_channel else slope)


def _prelu_shape(site: ShapeSite) -> None:
    shape, slope = site.shape(0), site.shape(1)
    if site.opset < 7 and len(slope) == 1 and len(shape) > 1:
        site.assume_nonnegative(
            -if_zero(slope[0] - 1, 0, if_zero(slope[0] - shape[1], 0, 1)), "expected a slope a channel"
        )
        slope += (1,) * (len(shape) - 2)
    else:
        site.broadcast_to(slope, shape)
    site.parameters["operands"] = of_equal_rank([shape, slope])
    site.output(shape)


operator(
    "PRelu",
    kernels=with_memory_hint(_early_prelu) | {7: prelu},
    inputs=(Role.DATA, Role.WEIGHTS),
    traits=Trait.ELEMENTWISE,
    shape=_prelu_shape,
    batch_axes=broadcasting_axes,
)


@in_float32
def thresholded_relu(x: Array, *, alpha: float = 1.0) -> Array:
    return np.where(x > alpha, x, 0)


unary_operator("ThresholdedRelu", kernels={1: thresholded_relu})


@in_float32
def elu(x: Array, *, alpha: float = 1.0) -> Array:
    return np.where(x < 0, alpha * np.expm1(x), x)


unary_operator("Elu", kernels=with_memory_hint(elu))


@in_float32
def selu(x: Array, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Array:
    return gamma * elu(x, alpha=alpha)


def _early_selu(x: Array, *, alpha: float = 1.6732, gamma: float = 1.0507, consumed_inputs: object = None) -> Array:
    return selu(x, alpha=alpha, gamma=gamma)


unary_operator("Selu", kernels={1: _early_selu, 6: selu})


@in_float32
def celu(x: Array, *, alpha: float = 1.0) -> Array:
    return np.where(x < 0, alpha * np.expm1(x / alpha), x)


unary_operator("Celu", kernels={12: celu})


@in_float32
def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


unary_operator(
    "Sigmoid",
    kernels=with_memory_hint(sigmoid),
    traits=Trait.QUANTIZABLE,
    gradient=lambda x, y, dy: op.Mul(dy, op.Mul(y, op.Sub(1.0, y))),
)


@in_float32
def hard_sigmoid(x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return np.clip(alpha * x + beta, 0, 1)


unary_operator("HardSigmoid", kernels=with_memory_hint(hard_sigmoid))


@in_float32
def hard_swish(x: Array) -> Array:
    return x * hard_sigmoid(x, alpha=1 / 6, beta=0.5)


unary_operator("HardSwish", kernels={14: hard_swish})


@in_float32
def swish(x: Array, *, alpha: float = 1.0) -> Array:
    return x * sigmoid(alpha * x)


unary_operator("Swish", kernels={24: swish})


@in_float32
def softplus(x: Array) -> Array:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


unary_operator("Softplus", kernels={1: softplus})


@in_float32
def softsign(x: Array) -> Array:
    return x / (1 + np.abs(x))


unary_operator("Softsign", kernels={1: softsign})


@in_float32
def mish(x: Array) -> Array:
    return x * np.tanh(softplus(x))


unary_operator("Mish", kernels={18: mish})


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


unary_operator("Gelu", kernels={20: gelu})


@in_float32
def shrink(x: Array, *, bias: float = 0.0, lambd: float = 0.5) -> Array:
    return np.where(x < -lambd, x + bias, np.where(x > lambd, x - bias, 0)).astype(x.dtype)


unary_operator("Shrink", kernels={9: shrink})


def _gate(activated: Array, value: Array) -> Array:
    if activated.shape != value.shape:
        raise mismatch(f"the gate and the value differ in shape: {list(activated.shape)} and {list(value.shape)}")
    return activated * value


@in_float32
def swish_gated(gate: Array, value: Array, *, alpha: float = 1.0) -> Array:
    return _gate(swish(gate, alpha=alpha), value)


@in_float32
def gelu_gated(gate: Array, value: Array, *, approximate: str = "none") -> Array:
    return _gate(gelu(gate, approximate=approximate), value)


def _gated_shape(site: ShapeSite) -> None:
    site.output(site.equal_shapes(site.shape(0), site.shape(1), "the gate's and the value's shapes"))


operator("SwiGLU", kernels={28: swish_gated}, shape=_gated_shape)
operator("GeGLU", kernels={29: gelu_gated}, shape=_gated_shape)
