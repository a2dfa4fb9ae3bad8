"""The fused forms of attention and rotary embedding."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from foxfire.dtypes import Array
from foxfire.errors import FoxfireError, Status
from foxfire.kernels.attention import (
    angles_at,
    attention_weights,
    check_heads,
    extend_cache,
    hide,
    merge_heads,
    rotate,
    shared_product,
    similarities,
    soft_cap,
    split_heads,
    within_window,
)
from foxfire.kernels.checks import check_broadcasts_to, check_range, check_rank, check_shape
from foxfire.kernels.common import check_choice, full, in_float32, invalid_value, mismatch, scalar
from foxfire.kernels.linalg import matmul
from foxfire.kernels.microsoft import microsoft_kernel
from foxfire.kernels.microsoft.fused import simplified_layer_normalization
from foxfire.kernels.microsoft.quantized import dynamic_product


def _refuse_inputs(**inputs: Array | None) -> None:
    for name, value in inputs.items():
        if value is not None:
            raise FoxfireError(Status.UNSUPPORTED_OPERATOR, f"the input {name} is not supported")


def _unpadded(mask: Array, batch: int, keys: int) -> Array:
    """Which keys count, from their numbers, from their ends and then their starts, or from ones and zeros."""
    check_rank("the mask", mask, 1, 2, 3)
    if mask.ndim > 1:
        return (mask[:, None, None] if mask.ndim == 2 else mask[:, None]) > 0
    if len(mask) not in (batch, 2 * batch):
        raise mismatch(f"a mask of lengths must have {batch} or {2 * batch} elements, got {len(mask)}")
    edges, places = mask.reshape(-1, 1, 1, 1), np.arange(keys)
    return (places < edges[:batch]) & (places >= (edges[batch:] if len(mask) > batch else 0))


def _attend(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    bias: Array | None,
    past: Sequence[Array | None],
    *,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Array, Array, Array, Array]:
    """The output, the keys and values with their past, and the scores."""
    check_heads(q, k, v)
    new_keys = k.shape[2]
    k, v = extend_cache(past[0], past[1], k, v)
    scores = similarities(q, k, scale or None)
    if bias is not None:
        check_broadcasts_to("attention_bias", bias, scores.shape)
        scores += bias
    if mask is not None:
        counted = _unpadded(mask, len(q), k.shape[2])
        check_broadcasts_to("the mask", counted, scores.shape)
        scores += np.where(counted, 0, mask_filter_value).astype(scores.dtype)
    if unidirectional and q.shape[2] > 1:
        scores = hide(scores, within_window(scores, k.shape[2] - new_keys, -1, 0))
    return merge_heads(shared_product(attention_weights(scores), v)), k, v, scores


def _self_attention(
    projected: Array,
    mask: Array | None,
    past: Array | None,
    bias: Array | None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    **options: Any,
) -> tuple[Array, Array]:
    check_choice("do_rotary", do_rotary, [0])
    check_choice("past_present_share_buffer", past_present_share_buffer, [0])
    check_rank("input", projected, 3)
    check_shape("past", past, 2, *[None] * 4)
    sizes = qkv_hidden_sizes or [projected.shape[2] // 3] * 3
    if len(sizes) != 3 or sum(sizes) != projected.shape[2]:
        raise mismatch(f"weights of {projected.shape[2]} columns do not split into {list(sizes)}")
    q, k, v = (split_heads("a projection", each, num_heads) for each in np.split(projected, np.cumsum(sizes[:2]), 2))
    y, k, v, _ = _attend(q, k, v, mask, bias, (None, None) if past is None else list(past), **options)
    # Keys and values of different sizes cannot be stacked, and such a node has no second output.
    return y, np.stack([k, v]) if k.shape == v.shape else np.empty(0, y.dtype)


@microsoft_kernel("Attention")
@in_float32
def attention(
    x: Array,
    weights: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    past: Array | None = None,
    attention_bias: Array | None = None,
    past_length: Array | None = None,
    **attributes: Any,
) -> tuple[Array, Array]:
    check_rank("weights", weights, 2)
    check_shape("bias", bias, weights.shape[1])
    projected = matmul(x, weights)
    return _self_attention(projected if bias is None else projected + bias, mask, past, attention_bias, **attributes)


@microsoft_kernel("QAttention")
def quantized_attention(
    x: Array,
    weights: Array,
    bias: Array,
    x_scale: Array,
    weight_scale: Array,
    mask: Array | None = None,
    x_zero: Array | None = None,
    weight_zero: Array | None = None,
    past: Array | None = None,
    **attributes: Any,
) -> tuple[Array, Array]:
    projected = dynamic_product(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _self_attention(projected, mask, past, None, **attributes)


@microsoft_kernel("MultiHeadAttention")
@in_float32
def multi_head_attention(
    query: Array,
    key: Array | None = None,
    value: Array | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
    attention_bias: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    past_length: Array | None = None,
    cache_indirection: Array | None = None,
    *,
    num_heads: int,
    **options: Any,
) -> tuple[Array, Array, Array, Array]:
    _refuse_inputs(past_sequence_length=past_length, cache_indirection=cache_indirection)
    parts = [each for each in (query, key, value) if each is not None]
    if len(parts) < 3:  # The last one holds those that are left out.
        check_shape("a packed input", parts[-1], None, None, num_heads, 4 - len(parts), None)
        parts[-1:] = map(merge_heads, parts[-1].transpose(3, 0, 2, 1, 4))
    if bias is not None:
        widths = [each.shape[-1] * (num_heads if each.ndim == 4 else 1) for each in parts]
        check_shape("bias", bias, sum(widths))
        # Keys and values that are already split into heads come from a cache, and have had their bias.
        biases = np.split(bias, np.cumsum(widths[:2]))
        parts = [each if each.ndim == 4 else each + own for each, own in zip(parts, biases, strict=True)]
    q, k, v = (split_heads("an input", each, num_heads) for each in parts)
    return _attend(q, k, v, mask, attention_bias, (past_key, past_value), **options)


def _token_positions(positions: Array, length: int) -> Array:
    """A single number is the position of the first token."""
    return positions.reshape(1, 1) + np.arange(length) if positions.size == 1 else positions


@microsoft_kernel("RotaryEmbedding")
@in_float32
def rotary_embedding(
    x: Array,
    positions: Array,
    cos: Array,
    sin: Array,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Array:
    check_rank("cos_cache", cos, 2)
    heads = split_heads("input", x, num_heads or x.shape[-1] // max(2 * cos.shape[1], 1))
    cos, sin = angles_at(cos, sin, _token_positions(positions, heads.shape[2]))
    pairs = slice(rotary_embedding_dim // 2 or None)
    y = rotate(heads, cos[..., pairs], sin[..., pairs], interleaved)
    return merge_heads(y) if x.ndim == 3 else y


def _written_cache(past: Array | None, new: Array, starts: Array, total: int) -> Array:
    """A cache with each sequence's past, then its new tokens, then zeros."""
    batch, heads, length, size = new.shape
    check_shape("a past cache", past, batch, heads, None, size)
    held = 0 if past is None else past.shape[2]
    check_range("past length", starts, held + 1)
    cache = full((batch, heads, max(total, held), size), 0, new.dtype)
    if past is not None:
        np.copyto(cache[:, :, :held], past, where=np.arange(held)[:, None] < starts.reshape(-1, 1, 1, 1))
    cache[np.arange(batch)[:, None], :, starts[:, None] + np.arange(length)] = new.swapaxes(1, 2)
    return cache


@microsoft_kernel("GroupQueryAttention")
@in_float32
def group_query_attention(
    query: Array,
    key: Array | None,
    value: Array | None,
    past_key: Array | None,
    past_value: Array | None,
    last_keys: Array,
    total_length: Array,
    cos: Array | None = None,
    sin: Array | None = None,
    positions: Array | None = None,
    attention_bias: Array | None = None,
    head_sink: Array | None = None,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    q_norm: Array | None = None,
    k_norm: Array | None = None,
    *,
    kv_num_heads: int,
    num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    local_window_size: int = -1,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    sliding_window_cache: int = 0,
) -> tuple[Array, ...]:
    _refuse_inputs(k_scale=k_scale, v_scale=v_scale)
    check_choice("the cache's quantization", (k_quant_type, v_quant_type), [("NONE", "NONE")])
    check_choice("sliding_window_cache", sliding_window_cache, [0])
    check_choice("qk_output", qk_output, [0])
    if key is None or value is None:
        q, k, v = np.split(split_heads("query", query, num_heads + 2 * kv_num_heads), [num_heads, -kv_num_heads], 1)
    else:
        q = split_heads("query", query, num_heads)
        k, v = split_heads("key", key, kv_num_heads), split_heads("value", value, kv_num_heads)
    check_heads(q, k, v)
    length, total = q.shape[2], scalar(total_length, "total_sequence_length")
    ends = check_range("seqlens_k", last_keys.ravel(), total).astype(np.int64) + 1
    check_shape("seqlens_k", ends, len(q))
    is_first_prompt = length == total  # Its sequences are padded on the right, and have no past.
    starts = np.zeros_like(ends) if is_first_prompt else ends - length
    if q_norm is not None and k_norm is not None:
        q = simplified_layer_normalization(q, q_norm, epsilon=qk_norm_epsilon)[0]
        k = simplified_layer_normalization(k, k_norm, epsilon=qk_norm_epsilon)[0]
    if do_rotary:
        if cos is None or sin is None:
            raise invalid_value("do_rotary needs cos_cache and sin_cache")
        places = starts[:, None] + np.arange(length) if positions is None else _token_positions(positions, length)
        q, k = (rotate(each, *angles_at(cos, sin, places), rotary_interleaved) for each in (q, k))
    keys, values = _written_cache(past_key, k, starts, total), _written_cache(past_value, v, starts, total)
    scores = soft_cap(similarities(q, keys[:, :, :total], scale or None), softcap)
    if attention_bias is not None:
        check_broadcasts_to("attention_bias", attention_bias[..., :total], scores.shape)
        scores += attention_bias[..., :total]
    window = within_window(scores, starts, local_window_size - 1, 0 if causal else -1)
    scores = hide(scores, window & (np.arange(total) < ends.reshape(-1, 1, 1, 1)))
    if head_sink is not None or smooth_softmax == 1:  # One more key, which takes weight and has no value.
        check_shape("head_sink", head_sink, num_heads)
        sink = np.zeros((), scores.dtype) if head_sink is None else head_sink[:, None, None]
        scores = np.concatenate([scores, np.broadcast_to(sink, (*scores.shape[:3], 1))], 3)
    return merge_heads(shared_product(attention_weights(scores)[..., :total], values[:, :, :total])), keys, values
