"""GroupQueryAttention: causal attention over a cache in which each sequence has its own length."""

import functools
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from foxfire.dtypes import Array
from foxfire.graph.symbolic import maximum, product
from foxfire.operators.attention.heads import (
    by_head,
    check_heads,
    merge_heads,
    split_heads,
)
from foxfire.operators.attention.rotary import angles_at, rotate, token_positions
from foxfire.operators.attention.softmax import Scoring, Sight, attend, attention_weights, weights_beside
from foxfire.operators.kit.arrays import check_choice, full, in_float32, invalid_value, mismatch, scalar
from foxfire.operators.kit.checks import check_broadcasts_to, check_range, check_rank, check_shape, check_type
from foxfire.operators.kit.shapes import ShapeSite
from foxfire.operators.microsoft.fused import simplified_layer_normalization
from foxfire.operators.record import MICROSOFT, PRIVATE, operator
from foxfire.operators.traits import Role, Trait


class _Spans(NamedTuple):
    """For each sequence: where its first query stands, how many tokens it had, and how many it has afterwards."""

    starts: Array
    held: Array
    ends: Array


def _ends(last_keys: Array, total: int, batch: int) -> Array:
    check_shape("seqlens_k", last_keys.ravel(), batch)
    return check_range("seqlens_k", last_keys.ravel(), total).astype(np.int64) + 1


def _spans(ends: Array, length: int, total: int, query_lengths: Array | None, *, appends: bool) -> _Spans:
    if query_lengths is not None:  # A chunk that is padded on the right.
        check_shape("query_seqlens", check_range("query length", query_lengths, length + 1), len(ends))
        starts = ends - query_lengths
    elif length == total:  # A first prompt, whose sequences are padded on the right and have no past.
        starts = np.zeros_like(ends)
    else:
        starts = ends - length
    check_range("past length", starts, total + 1)
    # A layer that brings no keys reads another's cache, which has this step's tokens already.
    return _Spans(starts, starts if appends else ends, ends)


class _Coding(NamedTuple):
    """How a cache stores its numbers: as they are, or as multiples of `scale`, in a byte or in half of one."""

    scale: Array | None
    bits: int

    def encode(self, x: Array) -> Array:
        if self.scale is None:
            return x
        limit = 1 << self.bits - 1
        codes = np.clip(np.rint(np.where(self.scale == 0, 0, x / self.scale)), -limit, limit - 1).astype(np.int8)
        if self.bits == 8:
            return codes
        nibbles = (codes + limit).astype(np.uint8)
        return nibbles[..., ::2] | nibbles[..., 1::2] << 4

    def decode(self, stored: Array) -> Array:
        if self.scale is None:
            return stored
        if self.bits == 8:
            return stored * self.scale
        nibbles = np.stack([stored & 15, stored >> 4], -1).reshape(*stored.shape[:3], 2 * stored.shape[3])
        return (nibbles.astype(np.int8) - 8) * self.scale


def _coding(side: str, kind: str, scale: Array | None, bits: int, new: Array) -> _Coding:
    check_choice(f"{side}_quant_type", kind, ("NONE", "PER_TENSOR", "PER_CHANNEL"))
    if kind == "NONE":
        return _Coding(None, 0)
    check_choice("kv_cache_bit_width", bits, (4, 8))
    shape = (1, 1, 1) if kind == "PER_TENSOR" else (new.shape[1], 1, new.shape[3])
    if scale is None or scale.size != shape[0] * shape[2]:
        raise mismatch(f"{side}_quant_type {kind} needs a {side}_scale of {shape[0] * shape[2]} elements")
    return _Coding(scale.reshape(shape), bits)


def _written_cache(past: Array | None, new: Array, held: Array, room: int) -> Array:
    """A cache with each sequence's past, then its new tokens, then zeros."""
    batch, heads, length, size = new.shape
    check_shape("a past cache", past, batch, heads, None, size)
    check_type("a past cache", past, new.dtype)
    capacity = 0 if past is None else past.shape[2]
    check_range("past length", held, capacity + 1)
    cache = full((batch, heads, max(room, capacity), size), 0, new.dtype)
    check_range("the end of the new tokens,", held + length, cache.shape[2] + 1)
    for row, count in enumerate(held):
        if past is not None:
            cache[row, :, :count] = past[row, :, :count]
        cache[row, :, count : count + length] = new[row]
    return cache


def _evicted(lengths: Array, capacity: int, window: int) -> Array:
    """How many first tokens a window-sized cache has dropped. When full, it drops all that the window has left."""
    at_once = capacity - window + 1
    return -(-np.maximum(lengths - capacity, 0) // at_once) * at_once


def _shifted(cache: Array, firsts: Array, ends: Array, capacity: int) -> Array:
    """Each sequence's tokens from its first to its end, moved to the front."""
    y = np.zeros((*cache.shape[:2], capacity, cache.shape[3]), cache.dtype)
    for row, (first, end) in enumerate(zip(firsts, ends, strict=True)):
        y[row, :, : end - first] = cache[row, :, first:end]
    return y


def _bias_of_keys(bias: Array, firsts: Array, count: int, total: int) -> Array:
    """The columns of `count` keys from each sequence's first one. Those beyond `total` are never seen."""
    check_rank("attention_bias", bias, 4)
    if not firsts.any() and count == total:
        return bias[..., :total]
    return np.take_along_axis(bias, np.minimum(firsts.reshape(-1, 1, 1, 1) + np.arange(count), total - 1), 3)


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
    query_lengths: Array | None = None,
    *,
    kv_num_heads: int,
    num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float | None = None,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float | None = None,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> tuple[Array, ...]:
    check_choice("qk_output", qk_output, [0])
    if key is None or value is None:
        q, k, v = np.split(split_heads("query", query, num_heads + 2 * kv_num_heads), [num_heads, -kv_num_heads], 1)
    else:
        q = split_heads("query", query, num_heads)
        k, v = split_heads("key", key, kv_num_heads), split_heads("value", value, kv_num_heads)
    check_heads(q, k, v)
    length, total, appends = q.shape[2], scalar(total_length, "total_sequence_length"), k.shape[2] > 0
    if appends and k.shape[2] != length:
        raise mismatch(f"expected a key for each of {length} queries, or none, got {k.shape[2]}")
    ends = _ends(last_keys, total, len(q))
    spans = _spans(ends, length, total, query_lengths, appends=appends)

    if q_norm is not None and k_norm is not None:
        q = simplified_layer_normalization(q, q_norm, epsilon=q_norm_epsilon or qk_norm_epsilon)[0]
        k = simplified_layer_normalization(k, k_norm, epsilon=k_norm_epsilon or qk_norm_epsilon)[0]
    if do_rotary:
        if cos is None or sin is None:
            raise invalid_value("do_rotary needs cos_cache and sin_cache")
        places = spans.starts[:, None] + np.arange(length)
        is_padding = places >= ends[:, None]
        if positions is not None:
            is_first_prompt = length == total and query_lengths is None
            places = token_positions(positions.ravel()[:1] if is_first_prompt else positions[..., :length], length)
        # Padding may stand beyond the last angle, and what it gives is never read.
        angles = angles_at(cos, sin, np.where(is_padding & (places >= len(cos)), 0, places))
        q, k = rotate(q, *angles, rotary_interleaved), rotate(k, *angles, rotary_interleaved) if appends else k

    # From here on, positions count from the first token that the past cache holds.
    room, firsts = total, np.zeros_like(ends)
    if sliding_window_cache:
        if past_key is None or not 0 < local_window_size <= past_key.shape[2] or not appends:
            raise invalid_value("sliding_window_cache needs new keys, and a past that holds local_window_size tokens")
        room, firsts = past_key.shape[2] + length, _evicted(spans.held, past_key.shape[2], local_window_size)
    starts, held, ends = (each - firsts for each in spans)
    key_coding = _coding("k", k_quant_type, k_scale, kv_cache_bit_width, k)
    value_coding = _coding("v", v_quant_type, v_scale, kv_cache_bit_width, v)
    keys = _written_cache(past_key, key_coding.encode(k), held, room)
    values = _written_cache(past_value, value_coding.encode(v), held, room)

    masks = [] if attention_bias is None else [_bias_of_keys(attention_bias, firsts, room, total)]
    for bias in masks:
        check_broadcasts_to("attention_bias", bias, (*q.shape[:3], room))
    check_shape("head_sink", head_sink, num_heads)
    sinks = np.zeros(1) if head_sink is None and smooth_softmax == 1 else head_sink
    weigh = attention_weights if sinks is None else functools.partial(weights_beside, sinks)
    scoring = Scoring(scale or None, softcap, local_window_size - 1, 0 if causal else -1)
    seen = key_coding.decode(keys[:, :, :room]), value_coding.decode(values[:, :, :room])
    y = merge_heads(attend(q, *seen, scoring, Sight(starts, ends, masks), weigh))
    if sliding_window_cache:
        capacity = room - length
        dropped = _evicted(spans.ends, capacity, local_window_size) - firsts
        keys, values = _shifted(keys, dropped, ends, capacity), _shifted(values, dropped, ends, capacity)
    return y, keys, values


def _group_query_attention_shape(site: ShapeSite) -> None:
    """The node is described but has no rule: the operators that it is rewritten to check its inputs."""
    heads, shared = site.attribute("num_heads"), site.attribute("kv_num_heads")
    batch, _, length, size = by_head(site, 0, heads if site.has(1) else heads + 2 * shared)
    value = by_head(site, 2, shared)[3] if site.has(2) else size
    site.output_like(0, (batch, length, heads * value))
    for width, past_at, side in ((size, 3, "k"), (value, 4, "v")):
        if site.attribute(f"{side}_quant_type", "NONE") == "NONE":
            site.output((batch, shared, None, width), dtype=site.info(0).dtype)
        else:
            site.output((batch, shared, None, None), dtype=site.info(past_at).dtype)
    site.mark_incomplete()


operator(
    "GroupQueryAttention",
    MICROSOFT,
    kernels={1: group_query_attention},
    inputs=(*[Role.DATA] * 3, Role.PAST, Role.PAST, Role.LAST_POSITION, Role.TOTAL_LENGTH),
    shape=_group_query_attention_shape,
)


def append_cache(past: Array | None, new: Array, last_keys: Array, total_length: Array, length: Array) -> Array:
    """One of GroupQueryAttention's two caches. `new` is [batch, head, position, size], for `length` queries."""
    check_rank("the new keys or values", new, 4)
    total = scalar(total_length, "total_sequence_length")
    spans = _spans(_ends(last_keys, total, len(new)), scalar(length, "length"), total, None, appends=new.shape[2] > 0)
    return _written_cache(past, new, spans.held, total)


def _append_cache_shape(site: ShapeSite) -> None:
    """All is assumed: where that fails, the model as it was written runs, or names the fault."""
    batch, heads, length, size = site.shape(1, 4)
    past = site.shape(0, 4) if site.has(0) else (batch, heads, 0, size)
    given = (*past[:2], past[3], product(site.shape(2)), *site.contents(4))
    for dim, wanted in zip(given, (batch, heads, size, batch, length), strict=True):
        site.assume_equal(dim, wanted, "a size and the one that the new keys need")
    (total,) = site.contents(3)
    site.assume_nonnegative(total, "a total length cannot be {}", total)
    site.output_like(1, (batch, heads, maximum(total, past[2]), size))


operator("AppendCache", PRIVATE, kernels={1: append_cache}, shape=_append_cache_shape)


def total_as_shape(total_length: Array) -> Array:
    """An empty tensor whose first axis has the total length, on which the shapes of the caches depend."""
    total = scalar(check_range("total_sequence_length", total_length, 1 << 48), "total_sequence_length")
    return np.empty((total, 0), bool)


def _empty_shape(site: ShapeSite) -> None:
    site.output((None, 0), dtype=ir.DataType.BOOL)


operator("TotalAsShape", PRIVATE, kernels={1: total_as_shape}, traits=Trait.SIZING, shape=_empty_shape)
