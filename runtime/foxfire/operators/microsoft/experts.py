"""Mixtures of experts: each token goes through the few feed-forward layers that its router scores highest."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from foxfire.dtypes import Array
from foxfire.operators.elementwise import activations
from foxfire.operators.kit.arrays import check_choice, in_float32, invalid_value, mismatch, widen
from foxfire.operators.kit.checks import check_rank, check_shape, check_type
from foxfire.operators.kit.shapes import ShapeSite
from foxfire.operators.microsoft.blocks import sliced_product, unpacked
from foxfire.operators.numeric import softmax
from foxfire.operators.numeric.linalg import matmul
from foxfire.operators.record import MICROSOFT, operator

# One linear layer of every expert: it takes an expert's number and that expert's tokens.
Layer = Callable[[int, Array], Array]

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "identity": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: activations.gelu(x, approximate="tanh"),
    "silu": activations.swish,
}


def _float_layer(name: str, weights: Array, bias: Array | None, experts: int) -> Layer:
    """Only the experts in use are widened to float32."""
    check_shape(f"{name}_experts_weights", weights, experts, None, None)
    check_shape(f"{name}_experts_bias", bias, *weights.shape[:2])
    return lambda expert, x: matmul(x, widen(weights[expert]).T) + (0 if bias is None else widen(bias[expert]))


def _quantized_layer(
    name: str, codes: Array, scales: Array | None, bias: Array | None, zeros: Array | None, experts: int, bits: int
) -> Layer:
    """A row of weights has one scale, or one for each of its blocks."""
    check_choice("expert_weight_bits", bits, (2, 4, 8))
    check_type(f"{name}_experts_weights", codes, "uint8")
    check_type(f"{name}_zero_points", zeros, "uint8")
    check_shape(f"{name}_experts_weights", codes, experts, None, None)
    if scales is None:
        raise invalid_value(f"{name}_scales is missing")
    check_rank(f"{name}_scales", scales, 2, 3)
    width, depth, blocks = codes.shape[1], codes.shape[2] * 8 // bits, math.prod(scales.shape[2:])
    if scales.shape[:2] != (experts, width) or not blocks or depth % blocks:
        raise mismatch(f"{name}_scales of shape {list(scales.shape)} do not fit weights of {[experts, width, depth]}")
    check_shape(f"{name}_experts_bias", bias, experts, width)

    def apply(expert: int, x: Array) -> Array:
        steps = scales[expert].reshape(width, blocks, 1)
        if zeros is None:
            origins = np.broadcast_to(np.float32(1 << bits - 1), steps.shape)
        else:
            origins = unpacked(zeros[expert], bits)[..., : scales.shape[-1]].reshape(steps.shape)

        def weights(rows: slice) -> Array:
            by_block = unpacked(codes[expert, rows], bits).reshape(-1, blocks, depth // blocks)
            return ((by_block - origins[rows]) * steps[rows]).reshape(-1, depth)

        return sliced_product(x, weights, depth, width) + (0 if bias is None else bias[expert])

    return apply


def _routes(logits: Array, given_weights: Array | None, k: int, normalize: int) -> tuple[Array, Array]:
    """Each token's `k` experts, and the weight of each."""
    if not 0 < k <= logits.shape[1]:
        raise invalid_value(f"k must be from 1 to the number of experts, {logits.shape[1]}, got {k}")
    check_shape("router_weights", given_weights, *logits.shape)
    chosen = np.argsort(-logits, 1, kind="stable")[:, :k]
    weights = np.take_along_axis(softmax.softmax(logits) if given_weights is None else given_weights, chosen, 1)
    if normalize:
        totals = weights.sum(1, keepdims=True)
        weights = np.where(totals == 0, 0, weights / totals)
    return chosen, weights


def _mixture(
    x: Array,
    logits: Array,
    given_weights: Array | None,
    up: Layer,
    down: Layer,
    linear: Layer | None,
    *,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: str = "relu",
    k: int = 1,
    normalize_routing_weights: int = 0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: int = 0,
    use_sparse_mixer: int = 0,
) -> Array:
    """`linear`, if there is one, is multiplied with the activation of `up`. SwiGLU may find both halves in `up`."""
    check_choice("activation_type", activation_type, (*_ACTIVATIONS, "swiglu"))
    check_choice("swiglu_fusion", swiglu_fusion, range(3))
    check_choice("use_sparse_mixer", use_sparse_mixer, [0])
    check_rank("input", x, 2, 3)
    tokens = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    check_shape("router_probs", logits, len(tokens), None)

    def hidden(expert: int, rows: Array) -> Array:
        gate = up(expert, rows)
        if activation_type != "swiglu":
            return _ACTIVATIONS[activation_type](gate) * (1 if linear is None else linear(expert, rows))
        if linear is not None:
            factor = linear(expert, rows)
        else:
            gate, factor = np.split(gate, 2, 1) if swiglu_fusion == 2 else (gate[:, ::2], gate[:, 1::2])
        if swiglu_limit_after_activation:
            gate = np.minimum(activations.swish(gate, alpha=activation_alpha), swiglu_limit)
        else:
            gate = activations.swish(np.minimum(gate, swiglu_limit), alpha=activation_alpha)
        return gate * (np.clip(factor, -swiglu_limit, swiglu_limit) + activation_beta)

    chosen, weights = _routes(logits, given_weights, k, normalize_routing_weights)
    y = np.zeros_like(tokens)
    for expert in np.unique(chosen).tolist():
        rows, ranks = np.nonzero(chosen == expert)
        result = down(expert, hidden(expert, tokens[rows]))
        check_shape("an expert's result", result, None, y.shape[1])
        y[rows] += weights[rows, ranks, None] * result
    return y.reshape(x.shape)


def mixture_of_experts(
    x: Array,
    logits: Array,
    up: Array,
    up_bias: Array | None,
    down: Array,
    down_bias: Array | None = None,
    linear: Array | None = None,
    linear_bias: Array | None = None,
    **attributes: Any,
) -> Array:
    check_rank("router_probs", logits, 2)
    experts = logits.shape[1]
    layers = _float_layer("fc1", up, up_bias, experts), _float_layer("fc2", down, down_bias, experts)
    third = None if linear is None else _float_layer("fc3", linear, linear_bias, experts)
    return _mixture(widen(x), widen(logits), None, *layers, third, **attributes).astype(x.dtype, copy=False)


@in_float32
def quantized_mixture_of_experts(
    x: Array,
    logits: Array,
    up: Array,
    up_scales: Array | None,
    up_bias: Array | None,
    down: Array,
    down_scales: Array | None = None,
    down_bias: Array | None = None,
    linear: Array | None = None,
    linear_scales: Array | None = None,
    linear_bias: Array | None = None,
    up_zeros: Array | None = None,
    down_zeros: Array | None = None,
    linear_zeros: Array | None = None,
    router_weights: Array | None = None,
    *,
    accuracy_level: int = 0,
    block_size: int = 0,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    quant_type: str = "int",
    weights_prepacked: int = -1,
    **attributes: Any,
) -> Array:
    """The scales' shape tells the blocks' size, and `accuracy_level` only permits less precision."""
    check_choice("quant_type", quant_type, ["int"])
    check_choice("weights_prepacked", weights_prepacked, (-1, 0))
    check_rank("router_probs", logits, 2)

    def layer(
        name: str, codes: Array, scales: Array | None, bias: Array | None, zeros: Array | None, bits: int
    ) -> Layer:
        return _quantized_layer(name, codes, scales, bias, zeros, logits.shape[1], bits or expert_weight_bits)

    first = layer("fc1", up, up_scales, up_bias, up_zeros, fc1_expert_weight_bits)
    second = layer("fc2", down, down_scales, down_bias, down_zeros, fc2_expert_weight_bits)
    third = None
    if linear is not None:
        third = layer("fc3", linear, linear_scales, linear_bias, linear_zeros, fc3_expert_weight_bits)
    return _mixture(x, logits, router_weights, first, second, third, **attributes)


def _mixture_of_experts_shape(site: ShapeSite) -> None:
    """Only the kernel checks that the experts' layers fit each other."""
    site.output_like(0, site.shape(0))
    site.mark_incomplete()


operator("MoE", MICROSOFT, kernels={1: mixture_of_experts}, shape=_mixture_of_experts_shape)
operator("QMoE", MICROSOFT, kernels={1: quantized_mixture_of_experts}, shape=_mixture_of_experts_shape)
