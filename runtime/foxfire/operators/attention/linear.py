"""Layers that carry a state of fixed size from token to token."""

import math

import numpy as np

from foxfire.dtypes import Array
from foxfire.operators.attention.heads import check_heads, merge_heads, split_heads
from foxfire.operators.attention.softmax import shared_product
from foxfire.operators.elementwise.activations import swish
from foxfire.operators.kit.arrays import check_choice, full, in_float32, invalid_value, mismatch
from foxfire.operators.kit.checks import check_positive, check_rank, check_shape
from foxfire.operators.record import MICROSOFT, operator


def _gate(name: str, x: Array | None, wanted: bool, value: Array, widths: tuple[int, int]) -> Array | None:
    """A gate as [batch, head or 1, position, size or 1]."""
    if (x is not None) != wanted:
        raise invalid_value(f"this update_rule {'needs' if wanted else 'takes no'} {name}")
    if x is None:
        return None
    check_shape(name, x, len(value), value.shape[2], None)
    if x.shape[2] not in widths:
        raise mismatch(f"the last dimension of {name} must be {widths[0]} or {widths[1]}, got {x.shape[2]}")
    return split_heads(name, x.astype(np.float32), min(value.shape[1], x.shape[2]))


def linear_attention(
    query: Array,
    key: Array,
    value: Array,
    past_state: Array | None = None,
    decay: Array | None = None,
    beta: Array | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
    v_num_heads: int = 0,
    output_count: int = 2,
) -> tuple[Array, Array, Array]:
    check_choice("update_rule", update_rule, ("linear", "gated", "delta", "gated_delta"))
    q = split_heads("query", query.astype(np.float32), q_num_heads)
    k = split_heads("key", key.astype(np.float32), kv_num_heads)
    v = split_heads("value", value.astype(np.float32), v_num_heads or kv_num_heads)
    if v_num_heads:
        if q_num_heads != kv_num_heads or v_num_heads % kv_num_heads:
            raise mismatch(f"{v_num_heads} value heads cannot share {q_num_heads} query and {kv_num_heads} key heads")
        q, k = (each.repeat(v_num_heads // kv_num_heads, 1) for each in (q, k))
    check_heads(q, k, v)
    check_shape("key", key, *query.shape[:2], None)
    batch, heads, length, size = k.shape
    decay = _gate("decay", decay, "gated" in update_rule, v, (heads, heads * size))
    beta = _gate("beta", beta, "delta" in update_rule, v, (heads, 1))
    shape = (batch, heads, size, v.shape[3])
    check_shape("past_state", past_state, *shape)
    state_type = query.dtype if past_state is None else past_state.dtype
    state = full(shape, 0, q.dtype) if past_state is None else past_state.astype(np.float32)
    states = full((batch, length if output_count > 2 else 0, *shape[1:]), 0, state_type)
    y = full((*q.shape[:3], v.shape[3]), 0, q.dtype)
    for step in range(length):
        now = (slice(None), slice(None), slice(step, step + 1))
        if decay is not None:
            state *= np.exp(decay[now]).swapaxes(2, 3)
        update: Array = v[now]  # As one expression, this step takes mypy minutes.
        if beta is not None:
            recalled: Array = k[now] @ state
            update = beta[now] * (update - recalled)
        state += k[now].swapaxes(2, 3) * update
        y[now] = shared_product(q[now], state)
        if output_count > 2:
            states[:, step] = state
    y *= scale or 1 / math.sqrt(check_positive("the size of a key", size))
    return merge_heads(y).astype(query.dtype), state.astype(state_type), states


operator("LinearAttention", kernels={27: linear_attention})
operator("LinearAttention", MICROSOFT, kernels={1: linear_attention})


@in_float32
def causal_conv_with_state(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    past_state: Array | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> tuple[Array, Array]:
    check_choice("activation", activation, ("none", "silu", "swish"))
    check_rank("input", x, 3)
    batch, channels, length = x.shape
    check_shape("weight", weight, channels, 1, None)
    check_shape("bias", bias, channels)
    history = (check_positive("the kernel's size", weight.shape[2]) - 1) * check_positive("dilation", dilation)
    check_shape("past_state", past_state, batch, channels, history)
    joined = np.concatenate([full((batch, channels, history), 0, x.dtype) if past_state is None else past_state, x], 2)
    y = np.zeros_like(x)
    for tap in range(weight.shape[2]):
        y += weight[:, :, tap] * joined[:, :, tap * dilation : tap * dilation + length]
    if bias is not None:
        y += bias[:, None]
    return y if activation == "none" else swish(y), joined[:, :, length:]


operator("CausalConvWithState", kernels={27: causal_conv_with_state})


def causal_conv_in_layout(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    past_state: Array | None = None,
    *,
    activation: str = "none",
    channels_last: int = 0,
    dilation: int = 1,
    ndim: int = 1,
    state_window: int = 0,
) -> tuple[Array, ...]:
    """With `channels_last`, the positions come second, and any axes after them are the channels."""
    check_choice("ndim", ndim, [1])
    check_choice("state_window", state_window, [0])
    if not channels_last:
        return causal_conv_with_state(x, weight, bias, past_state, activation=activation, dilation=dilation)

    def channels_first(each: Array) -> Array:
        return each.reshape(*each.shape[:2], math.prod(each.shape[2:])).swapaxes(1, 2)

    past = None if past_state is None else channels_first(past_state)
    results = causal_conv_with_state(channels_first(x), weight, bias, past, activation=activation, dilation=dilation)
    return tuple(each.swapaxes(1, 2).reshape(len(x), each.shape[2], *x.shape[2:]) for each in results)


operator("CausalConvWithState", MICROSOFT, kernels={1: causal_conv_in_layout})
